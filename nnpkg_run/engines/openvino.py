"""The OpenVINO engine, which runs ONNX and tflite models. Its name has the form `openvino[:DEVICE][:PRECISION]`."""

import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from ..errors import InferenceError, ModelError, UsageError, format_exception_message
from ..model.graph import Graph, TensorId
from ..system.temporary_files import make_temporary_directory
from ..tensor.dtypes import Array, DType
from ..tensor.info import Role
from ..tensor.tensors import to_native_array
from .base import MAX_ERROR_LENGTH, EngineSettings, Kernel
from .model_file import ModelFile

_CONVERTER_MODULE = "openvino.tools.ovc"
_PRECISION_NAMES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_ACCELERATOR_NAME = re.compile(r"[GN]PU[.\d]*")  # valid names, such as GPU.1, of devices that may be absent
# The parts of an error message that do not help a user, such as C++ source locations.
_ERROR_BOILERPLATE = re.compile(r"Exception from \S+|Check '.*?' failed at \S+|at \S+\.[ch]pp:\d+:|To facilitate .*")
_NON_COMPUTING_NODE_TYPES = ("Parameter", "Constant", "Result")


def _import_without_telemetry() -> Any:
    """Return the `openvino` module, imported without its model converter.

    The converter sends a telemetry event when it is imported. `openvino` imports it, but tolerates an ImportError.
    """
    if _CONVERTER_MODULE in sys.modules:
        return import_module("openvino")
    sys.modules[_CONVERTER_MODULE] = None  # type: ignore[assignment]  # importing it now raises ImportError
    try:
        return import_module("openvino")
    finally:
        del sys.modules[_CONVERTER_MODULE]


ov = _import_without_telemetry()


def _format_error(error: Exception) -> str:
    """Return the message of an OpenVINO exception on one line, without boilerplate."""
    message = _ERROR_BOILERPLATE.sub("", format_exception_message(error))
    return " ".join(message.split())[:MAX_ERROR_LENGTH]


def _parse_variant(variant: str) -> tuple[str, str]:
    """Return the device and the precision in `variant`, such as "gpu:f16". The defaults are CPU and f32."""
    fields = [field for field in variant.split(":") if field]
    precision = "f32"
    if fields and fields[-1] in _PRECISION_NAMES:
        precision = fields.pop()
    return ":".join(fields).upper() or "CPU", precision


def _check_device(core: Any, device: str) -> None:
    """Reject any `device` that is not installed hardware.

    OpenVINO would also accept AUTO, which falls back to the CPU, or the path of a library to load.
    """
    if device == "CPU":
        return
    available_devices = core.available_devices
    if device not in available_devices:
        error_type = ModelError if _ACCELERATOR_NAME.fullmatch(device) else UsageError
        hint = f"use openvino[:DEVICE][:bf16|:f16], where the devices are {', '.join(available_devices)}"
        raise error_type(f"OpenVINO has no device {device}", hint)


class OpenVino:
    version = str(ov.__version__).partition("-")[0]

    def __init__(self, graph: Graph, settings: EngineSettings) -> None:
        self._graph = graph
        self._core = ov.Core()
        self._device, precision = _parse_variant(settings.variant)
        _check_device(self._core, self._device)
        self._config: dict[str, Any] = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
        if self._device == "CPU":
            self._config["INFERENCE_NUM_THREADS"] = settings.threads
            self._config["ENABLE_CPU_PINNING"] = False
            # By default, OpenVINO quantizes the float activations that are multiplied by quantized weights.
            self._config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
        self.outputs = graph.outputs
        self.is_stateful = graph.is_stateful
        self.backends: Sequence[str] = (self._device.lower(),)
        self._last_inputs: dict[int, Array] = {}  # keyed by port index
        self._model = self._read_model(settings.resized_inputs)
        self.reset()
        actual_precision = self._compiled_model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        if actual_precision != precision:
            raise ModelError(f"OpenVINO cannot compute in {_PRECISION_NAMES[precision]} on this {self._device}")
        self.notes: Sequence[str] = [f"OpenVINO computes in {_PRECISION_NAMES[precision]}, on the {self._device}"]
        self._input_ports = self._find_port_indices(graph.inputs, self._model.inputs, Role.INPUT)
        self._output_ports = self._find_port_indices(graph.outputs, self._model.outputs, Role.OUTPUT)

    def _read_model(self, resized_inputs: Sequence[int]) -> Any:
        """Return the `ov.Model`, in which every dimension of the inputs at `resized_inputs` is dynamic."""
        graph = self._graph
        for value in map(graph.get_value, (*graph.inputs, *graph.outputs)):
            if value.is_sequence or value.is_optional or value.dtype is DType.BFLOAT16:
                raise ModelError(
                    f"OpenVINO does not support {value.name!r} of {graph.display_name}: "
                    "inputs and outputs must not be sequences, optional or bfloat16"
                )
        try:
            with make_temporary_directory() as directory:
                model = self._core.read_model(ModelFile(graph).ensure_path(directory))
            if resized_inputs:
                model.reshape({index: [-1] * len(model.input(index).partial_shape) for index in resized_inputs})
        except RuntimeError as error:
            raise ModelError(f"OpenVINO cannot load {graph.display_name}: {_format_error(error)}") from error
        return model

    def _compile_model(self, **extra_config: Any) -> Any:
        try:
            return self._core.compile_model(self._model, self._device, self._config | extra_config)
        except RuntimeError as error:
            raise ModelError(f"OpenVINO cannot load {self._graph.display_name}: {_format_error(error)}") from error

    def reset(self) -> None:
        self._compiled_model = self._compile_model()
        self._request = self._compiled_model.create_infer_request()

    def _find_port_indices(self, tensor_ids: Sequence[TensorId], ports: Sequence[Any], role: Role) -> list[int | None]:
        """Return the index in `ports`, OpenVINO's inputs or outputs, of each tensor in `tensor_ids`.

        OpenVINO may reorder them, and may drop an input that no operator reads. The index of such an input is None.
        """
        graph = self._graph
        indices_by_name = {name: index for index, port in enumerate(ports) for name in port.names}
        port_indices: list[int | None] = []
        for tensor_id in tensor_ids:
            name = graph.get_value(tensor_id).name
            signature_name = graph.get_signature_name(tensor_id, role)
            port_indices.append(indices_by_name.get(name, indices_by_name.get(signature_name)))
        is_matched_by_name = len(set(port_indices) - {None}) == len(tensor_ids)
        if len(ports) == len(tensor_ids) and (graph.format == "onnx" or not is_matched_by_name):
            return list(range(len(tensor_ids)))  # assume that the order is unchanged
        if role == Role.OUTPUT and None in port_indices:
            raise ModelError(f"OpenVINO returns {len(ports)} of the {len(tensor_ids)} outputs of {graph.display_name}")
        return port_indices

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        self._last_inputs = {
            port_index: array.astype(str) if array.dtype == object else array
            for port_index, array in zip(self._input_ports, arrays)
            if port_index is not None
        }
        try:
            outputs = self._request.infer(self._last_inputs, share_inputs=False)
        except RuntimeError as error:
            raise InferenceError(f"OpenVINO failed on {self._graph.display_name}: {_format_error(error)}") from error
        return [to_native_array(np.asarray(outputs[port_index]), "an output") for port_index in self._output_ports]

    def invoke(self) -> None:
        self._request.infer(share_outputs=True)

    def profile_kernels(self, runs: int) -> list[Kernel]:
        """Return the kernels in execution order. Each has a single time, because OpenVINO reports only the mean."""
        compiled_model = self._compile_model(PERF_COUNT=True)
        request = compiled_model.create_infer_request()
        for _ in range(runs):
            request.infer(self._last_inputs)
        # For each node of the compiled model, the names of the original nodes that were fused into it.
        fused_names = {
            node.friendly_name: node.rt_info["originalLayersNames"].astype(str).split(",")
            for node in compiled_model.get_runtime_model().get_ordered_ops()
        }
        tensor_ids_by_name = self._index_tensors_by_name()
        kernels = []
        for entry in request.profiling_info:
            if entry.node_name not in fused_names or entry.node_type in _NON_COMPUTING_NODE_TYPES:
                continue
            tensor_ids: list[TensorId] = []
            for name in (entry.node_name, *fused_names[entry.node_name]):
                # OpenVINO adds this suffix to the name of an operator when it splits off the bias.
                tensor_ids += tensor_ids_by_name.get(name.partition("/WithoutBiases")[0], ())
            kernels.append(Kernel(entry.node_type, tensor_ids, times=[1000 * entry.real_time.total_seconds()]))
        return kernels

    def _index_tensors_by_name(self) -> dict[str, list[TensorId]]:
        """Map each name that OpenVINO may give a node, a tensor's or an operator's, to the tensors it stands for."""
        graph = self._graph
        by_tensor_name = {
            graph.get_value(tensor_id).name: [tensor_id] for node in graph.main_nodes for tensor_id in node.outputs
        }
        by_operator_name = {operator.name: list(node.outputs) for node, operator in graph.operators_by_node.items()}
        return by_tensor_name | by_operator_name
