"""The onnxruntime engine, which runs ONNX models.

Its variant is empty, `unoptimized`, or the short name of an execution provider (onnxruntime's term for a hardware
backend), such as `cuda` for CUDAExecutionProvider.
"""

import os
import re
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import (
    InferenceError,
    ModelError,
    UsageError,
    convert_exceptions,
    format_exception_message,
    is_library_exception,
)
from ..model.graph import Graph, TensorId, Value
from ..model.onnx.editor import adapt_for_onnxruntime, get_float32_input_name
from ..model.onnx.graph import OnnxGraph
from ..model.onnx.schema import messages
from ..system.temporary_files import make_temporary_directory
from ..tensor.dtypes import BY_ONNX, Array, DType, upcast_bfloat16
from .base import MAX_ERROR_LENGTH, EngineSettings, Kernel
from .model_file import is_utf8_path
from .onnxruntime_profile import read_kernels, serialize_with_indexed_names

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this while it is imported
import onnxruntime as ort

_CPU_PROVIDER = "CPUExecutionProvider"
_LOG_SEVERITY_FATAL = 4
_OPTIMIZED_MODEL_NAME = "optimized.onnx"
# The parts of an error message that do not help a user: status prefixes, and C++ source locations and signatures.
_ERROR_BOILERPLATE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.(?:cc|h|cpp):\d+ [^(]*::.*?\)(?: const)?(?: \[with .*?\])? |\S+\.(?:cc|h|cpp):\d+ \w+ "
)
_FAILED_NODE = re.compile(r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: ")
# The type names of the outputs that onnxruntime can return as numpy arrays.
_ARRAY_TYPES = {"tensor(float)", "tensor(double)"} | {
    f"tensor({dtype.name.lower()})" for dtype in BY_ONNX.values() if dtype is not DType.BFLOAT16
}

_SEED_LOCK = threading.Lock()  # the seed is global to the process, and a session reads it while it is created


def _format_error(error: Exception) -> str:
    """Return the message of an onnxruntime exception on one line, without boilerplate."""

    def format_failed_node(match: re.Match[str]) -> str:
        op_type, node_name = match.groups()
        return f"{op_type} node {node_name!r}: " if node_name else f"{op_type} node: "

    message = _FAILED_NODE.sub(format_failed_node, format_exception_message(error))
    return _ERROR_BOILERPLATE.sub("", message).strip()[:MAX_ERROR_LENGTH]


@contextmanager
def _convert_onnxruntime_errors(error_type: type[ModelError], context: str) -> Iterator[None]:
    """Raise `error_type`, with `context` before the cause, for an exception that onnxruntime raises in the block."""
    try:
        yield
    except Exception as error:  # onnxruntime's exceptions share no base class
        if not is_library_exception(error):
            raise
        raise error_type(f"{context}: {_format_error(error)}") from error


def _get_short_name(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider").lower()


def _select_provider(variant: str) -> str:
    """Return the full name of the execution provider for `variant`.

    Raise ModelError for a provider that this build of onnxruntime lacks, and UsageError for an unknown name.
    """
    if variant in ("", "unoptimized"):
        return _CPU_PROVIDER
    providers: dict[str, str] = {_get_short_name(provider): provider for provider in ort.get_all_providers()}
    available_names = [name for name, provider in providers.items() if provider in ort.get_available_providers()]
    if variant.lower() not in available_names:
        error_type = ModelError if variant.lower() in providers else UsageError
        hint = f"use one of unoptimized, {', '.join(available_names)}"
        raise error_type(f"this onnxruntime has no provider {variant!r}", hint)
    return providers[variant.lower()]


def _create_session(
    model: str | bytes,
    settings: EngineSettings,
    weights_directory: Path | None = None,
    profile_directory: Path | None = None,
) -> Any:
    """Return an `InferenceSession` for `model`, which is a path or a serialized model.

    `weights_directory` contains the external weights of a serialized model. If `profile_directory` is given,
    profiling is enabled, and onnxruntime writes the profile and the optimized model there.
    """
    provider = _select_provider(settings.variant)
    options = ort.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.log_severity_level = _LOG_SEVERITY_FATAL
    if settings.variant == "unoptimized":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if provider != _CPU_PROVIDER:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if weights_directory:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", os.fsencode(weights_directory)
        )
    if profile_directory:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile_directory / "profile")
        options.optimized_model_filepath = str(profile_directory / _OPTIMIZED_MODEL_NAME)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    with _SEED_LOCK:
        ort.set_seed(settings.seed)
        return ort.InferenceSession(model, options, providers=[provider], enable_fallback=0)


def _has_int8_overflow() -> bool:
    """Return True if onnxruntime miscomputes a product of the largest uint8 and int8 values on this processor.

    Without the VNNI instructions, x86 adds pairs of 8-bit products in 16 bits, which 2 * 255 * 127 overflows.
    """
    inputs = np.full((4, 16), 255, np.uint8)
    weights = np.full((16, 16), 127, np.int8)
    model = messages.ModelProto(ir_version=10, opset_import=[{"version": 21}])
    model.graph.node.add(op_type="MatMulInteger", input=["x", "w"], output=["y"])
    model.graph.input.add(name="x", type={"tensor_type": {"elem_type": DType.UINT8.onnx}})
    model.graph.initializer.add(name="w", data_type=DType.INT8.onnx, dims=weights.shape, raw_data=weights.tobytes())
    model.graph.output.add(name="y")
    session = _create_session(model.SerializeToString(), EngineSettings(variant="", threads=1, seed=1))
    (actual,) = session.run(None, {"x": inputs})
    return not np.array_equal(actual, inputs.astype(np.int32) @ weights)


def _find_values_to_convert(graph: Graph, tensor_ids: Sequence[TensorId]) -> dict[int, Value]:
    """Return the tensors that onnxruntime does not exchange as plain arrays, keyed by their index in `tensor_ids`."""
    return {
        index: value
        for index, value in enumerate(map(graph.get_value, tensor_ids))
        if value.is_sequence or value.is_optional or value.dtype is DType.BFLOAT16
    }


def _convert_input(array: Array, value: Value) -> Any:
    """Return `array` as onnxruntime accepts it: None if absent, a list for a sequence, and float32 for bfloat16."""
    if value.is_optional and array.shape == (0,):
        return None
    if value.is_sequence:
        return [np.asarray(item) for item in array]
    return upcast_bfloat16(array)


def _convert_output(output: Any, value: Value, model_name: str) -> Array:
    """Return `output` as one array of the declared dtype. This is the inverse of `_convert_input`."""
    assert isinstance(value.dtype, DType)
    if output is None:
        output = []
    if value.is_sequence and len({item.shape for item in output}) > 1:
        raise ModelError(f"output {value.name!r} of {model_name} is a sequence of tensors of different shapes")
    return np.array(output, value.dtype.dtype)


class OnnxRuntime:
    version = ort.__version__

    def __init__(self, graph: Graph, settings: EngineSettings) -> None:
        assert isinstance(graph, OnnxGraph)
        self._graph = graph
        self._settings = settings
        self._provider = _select_provider(settings.variant)
        self._last_inputs: dict[Any, Array] = {}
        self.backends: Sequence[str] = [_get_short_name(self._provider)]
        self.notes: Sequence[str] = []
        self.is_stateful = graph.is_random
        self.reset()
        self._input_names = [
            get_float32_input_name(tensor_id) if graph.get_value(tensor_id).dtype is DType.BFLOAT16 else tensor_id
            for tensor_id in graph.inputs
        ]
        self.outputs: list[TensorId] = []
        self._output_names: list[str] = []
        for tensor_id, output in zip(graph.outputs, self._session.get_outputs()):
            # An intermediate tensor with no declared type may prove to be a sequence or bfloat16. It is omitted.
            if isinstance(graph.get_value(tensor_id).dtype, DType) or output.type in _ARRAY_TYPES:
                self.outputs.append(tensor_id)
                self._output_names.append(output.name)
        self._inputs_to_convert = _find_values_to_convert(graph, graph.inputs)
        self._outputs_to_convert = _find_values_to_convert(graph, self.outputs)

    def reset(self) -> None:
        """Create a new session, which is the only way to reseed the random operators."""
        source = self._graph.source
        adapted_model = self._adapt_model()
        # From a path, onnxruntime selects the format by the suffix, and needs a name that is valid UTF-8.
        is_loadable_path = (
            source.content is None and source.path.suffix.lower() == ".onnx" and is_utf8_path(source.path)
        )
        with _convert_onnxruntime_errors(ModelError, f"onnxruntime cannot load {self._graph.display_name}"):
            if adapted_model is None and is_loadable_path:
                self._session = _create_session(str(source.path), self._settings)
            else:
                content = adapted_model or bytes(source.read_data())
                self._session = _create_session(content, self._settings, self._weights_directory)
        if self._provider != _CPU_PROVIDER:
            self._check_cpu_fallback()

    def _adapt_model(self) -> bytes | None:
        """Return the serialized model with the edits that onnxruntime needs, or None if it needs none."""
        resized_ids = [self._graph.inputs[index] for index in self._settings.resized_inputs]
        return adapt_for_onnxruntime(self._graph, resized_ids)

    @property
    def _weights_directory(self) -> Path:
        return self._graph.linked_weights_directory or self._graph.source.path.parent

    def _check_cpu_fallback(self) -> None:
        """Raise ModelError if the requested provider runs no node, and add a note if it runs only some.

        onnxruntime silently assigns to the CPU every node that the provider cannot run, and all of them if the
        provider fails to initialize.
        """
        node_counts = Counter[str]()
        for assignment in self._session.get_provider_graph_assignment_info():
            node_counts[assignment.ep_name] += len(assignment.get_nodes())
        if not node_counts[self._provider]:
            message = f"{self._provider} runs no part of {self._graph.display_name}, so the CPU would run it all"
            raise ModelError(message)
        if cpu_count := node_counts[_CPU_PROVIDER]:
            self.notes = [f"{cpu_count} of {node_counts.total()} operators run on the CPU, not on {self._provider}"]

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        self._last_inputs = dict(zip(self._input_names, arrays))
        for index, value in self._inputs_to_convert.items():
            self._last_inputs[self._input_names[index]] = _convert_input(arrays[index], value)
        outputs = self.invoke()
        for index, value in self._outputs_to_convert.items():
            outputs[index] = _convert_output(outputs[index], value, self._graph.display_name)
        return outputs

    def invoke(self) -> list[Array]:
        try:
            outputs: list[Array] = self._session.run(self._output_names, self._last_inputs)
        except Exception:
            # Benchmarks time this method, so the context manager is entered only after a failure.
            with _convert_onnxruntime_errors(InferenceError, f"onnxruntime failed on {self._graph.display_name}"):
                raise
        return outputs

    def profile_kernels(self, runs: int) -> list[Kernel]:
        with (
            make_temporary_directory() as directory,
            convert_exceptions(ModelError, f"onnxruntime cannot profile {self._graph.display_name}"),
        ):
            model = serialize_with_indexed_names(self._graph, self._adapt_model())
            session = _create_session(model, self._settings, self._weights_directory, profile_directory=directory)
            for _ in range(runs):
                session.run(self._output_names, self._last_inputs)
            return read_kernels(self._graph, directory / _OPTIMIZED_MODEL_NAME, Path(session.end_profiling()))

    def find_caveat(self) -> str | None:
        if self._provider == _CPU_PROVIDER and self._graph.is_quantized and _has_int8_overflow():
            return (
                "on this processor, onnxruntime can overflow with int8 weights, "
                "unless they were quantized with reduce_range"
            )
        return None
