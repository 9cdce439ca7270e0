"""The LiteRT (formerly TensorFlow Lite) engine. It runs tflite models, and circle models after converting them."""

import re
from collections.abc import Sequence
from typing import Any

import ai_edge_litert
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from ..errors import InferenceError, ModelError, UsageError, format_exception_message
from ..model.graph import Graph
from ..model.tflite.file import get_tensor_indices
from ..model.tflite.graph import TfliteGraph
from ..tensor.dtypes import Array, DType
from ..tensor.info import StaticShape
from ..tensor.tensors import encode_strings, to_native_array
from .base import MAX_ERROR_LENGTH, EngineSettings
from .model_file import is_utf8_path

_RESOLVERS_BY_VARIANT = {
    "": OpResolverType.BUILTIN,  # with the XNNPACK delegate
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}
_LITERT_ERRORS = (RuntimeError, ValueError)
# The parts of an error message that do not help a user, such as C++ source locations and links.
_ERROR_BOILERPLATE = re.compile(r"\S+\.(?:cc|h):\d+ |See instructions: \S+?(?=Node|\s|$)|Found builtin operator .*")
# LiteRT concatenates its messages, often without a separator.
_SENTENCE_BOUNDARY = re.compile(r"\n|(?<=\.)(?=[A-Z][a-z])|(?<=true\.)|(?=Node number)")
_MAX_ERROR_SENTENCES = 4  # LiteRT may report the same problem once for every tensor
# Group 1 is the name of a custom operator, and group 2 that of a TensorFlow operator.
_UNSUPPORTED_OPERATOR = re.compile(
    r"unresolved custom op: (\S+?)\.(?:\s|See)|Select TensorFlow op.*?Node number \d+ \((\w+)\)"
)


def _format_error(error: Exception) -> str:
    """Return the message of a LiteRT exception on one line, without boilerplate or repeated sentences."""
    fragments = _SENTENCE_BOUNDARY.split(_ERROR_BOILERPLATE.sub("", str(error)))
    sentences = list(dict.fromkeys(fragment.strip() for fragment in fragments if fragment.strip()))
    if len(sentences) > _MAX_ERROR_SENTENCES:
        sentences = [*sentences[: _MAX_ERROR_SENTENCES - 1], "...", sentences[-1]]
    return " ".join(sentences)[:MAX_ERROR_LENGTH]


class LiteRT:
    version = ai_edge_litert.__version__
    backends: Sequence[str] = ("cpu",)

    def __init__(self, graph: Graph, settings: EngineSettings) -> None:
        assert isinstance(graph, TfliteGraph)
        if settings.variant not in _RESOLVERS_BY_VARIANT:
            hint = "use litert, litert:builtin or litert:reference"
            raise UsageError(f"unknown engine litert:{settings.variant}", hint)
        self._graph = graph
        self._settings = settings
        self._subgraph_index = graph.main_subgraph
        self.notes: Sequence[str] = []
        # The keyword argument that passes the model to `Interpreter`.
        self._model_argument: dict[str, Any] = {"model_path": str(graph.source.path)}
        if graph.source.content is not None or not is_utf8_path(graph.source.path):
            self._model_argument = {"model_content": bytes(graph.source.read_data())}
        with graph.convert_parse_errors():
            if graph.format == "circle" or graph.is_random:
                self._rewrite_model()
            # `reset_all_variables` resets neither random generators nor resources, and covers only subgraph 0.
            self._resets_by_reloading = graph.is_random or graph.has_resources or self._subgraph_index != 0
            self.is_stateful = graph.is_stateful
        self.outputs = graph.outputs
        self._input_indices = get_tensor_indices(graph.inputs)
        self._output_indices = get_tensor_indices(graph.outputs)
        io_values = map(graph.get_value, (*graph.inputs, *graph.outputs))
        self._has_strings = any(value.dtype is DType.STRING for value in io_values)
        self._create_interpreter()
        self._allocate_for_stored_shapes()

    def _rewrite_model(self) -> None:
        """Convert circle to tflite and seed the random operators, in memory."""
        from ..model.tflite.rewrite import rewrite_for_litert

        content, fallback_count = rewrite_for_litert(self._graph, self._settings.seed)
        self._model_argument = {"model_content": content}
        if fallback_count:
            subject = "1 operator runs" if fallback_count == 1 else f"{fallback_count} operators run"
            self.notes = [f"{subject} in float between DEQUANTIZE and QUANTIZE, because LiteRT has no quantized kernel"]

    def _create_interpreter(self) -> None:
        try:
            self._interpreter = Interpreter(
                **self._model_argument,
                num_threads=self._settings.threads,
                experimental_op_resolver_type=_RESOLVERS_BY_VARIANT[self._settings.variant],
            )
        except _LITERT_ERRORS as error:
            raise ModelError(f"LiteRT cannot load {self._graph.display_name}: {_format_error(error)}") from error
        # We call the private C++ binding, because the public methods access only subgraph 0, and the signature runner
        # reallocates its tensors on every call.
        self._binding = self._interpreter._interpreter
        self._input_shapes = [
            tuple(self._binding.TensorSize(index, self._subgraph_index).tolist()) for index in self._input_indices
        ]
        self._is_allocated = False

    def _allocate_for_stored_shapes(self) -> None:
        """Allocate the tensors for the input shapes in the file. Raise ModelError if no other shapes could work."""
        graph = self._graph
        try:
            self._allocate_tensors(self._input_shapes)
        except _LITERT_ERRORS as error:
            if match := _UNSUPPORTED_OPERATOR.search(format_exception_message(error)):
                engine_name = f"litert:{self._settings.variant}" if self._settings.variant else "LiteRT"
                message = f"{graph.display_name} uses the custom operator {match[1] or match[2]}"
                raise ModelError(f"{message}, which {engine_name} lacks") from error
            has_dynamic_inputs = any(None in (graph.get_value(tensor_id).shape or ()) for tensor_id in graph.inputs)
            if not has_dynamic_inputs and not self._settings.resized_inputs:
                cause = graph.find_invalid_constant() or _format_error(error)
                raise ModelError(f"LiteRT cannot prepare {graph.display_name}: {cause}") from error
            # The stored shapes are only placeholders. `run` allocates again, for the shapes of its inputs.
            self._create_interpreter()

    def _allocate_tensors(self, input_shapes: list[StaticShape]) -> None:
        for index, old_shape, new_shape in zip(self._input_indices, self._input_shapes, input_shapes):
            if new_shape != old_shape:
                is_strict = False  # strict mode resizes only the dimensions that are declared dynamic
                self._binding.ResizeInputTensor(index, np.array(new_shape, np.int32), is_strict, self._subgraph_index)
        self._binding.AllocateTensors(self._subgraph_index)
        self._input_shapes = input_shapes
        self._is_allocated = True

    def reset(self) -> None:
        if self._resets_by_reloading:
            self._create_interpreter()
        elif self._is_allocated:
            self._interpreter.reset_all_variables()

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        input_shapes = [array.shape for array in arrays]
        try:
            if input_shapes != self._input_shapes or not self._is_allocated:
                self._allocate_tensors(input_shapes)
            if self._has_strings:
                arrays = [encode_strings(array) if array.dtype == object else array for array in arrays]
            for index, array in zip(self._input_indices, arrays):
                if array.size:
                    self._binding.SetTensor(index, array, self._subgraph_index)
            self._binding.Invoke(self._subgraph_index)
            outputs = [self._read_tensor(index) for index in self._output_indices]
        except _LITERT_ERRORS as error:
            raise self._handle_inference_failure(error) from error
        if self._has_strings:
            return [to_native_array(array, "an output") for array in outputs]
        return outputs

    def _read_tensor(self, index: int) -> Array:
        try:
            array: Array = self._binding.GetTensor(index, self._subgraph_index)
        except ValueError:  # GetTensor also fails for a tensor with no elements
            shape = self._binding.TensorSize(index, self._subgraph_index)
            if 0 not in shape:
                raise
            array = np.empty(shape, self._binding.TensorType(index, self._subgraph_index))
        return array

    def invoke(self) -> None:
        try:
            self._binding.Invoke(self._subgraph_index)
        except _LITERT_ERRORS as error:
            raise self._handle_inference_failure(error) from error

    def _handle_inference_failure(self, error: Exception) -> InferenceError:
        """Replace the interpreter, which `error` may have left partly resized, and return the exception to raise."""
        self._create_interpreter()
        return InferenceError(f"LiteRT failed on {self._graph.display_name}: {_format_error(error)}")
