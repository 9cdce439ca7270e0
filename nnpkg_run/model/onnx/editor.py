"""Edit a copy of an ONNX model so that onnxruntime's Python API can load and run it."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ...tensor.dtypes import DType
from ..graph import TensorId
from .graph import OnnxGraph
from .protos import iter_nested_graphs, iter_tensor_protos, make_cast_node


def adapt_for_onnxruntime(graph: OnnxGraph, resized_input_ids: Collection[TensorId]) -> bytes | None:
    """Return the serialized model with the changes that onnxruntime needs, or None if it needs none.

    The inputs in `resized_input_ids` accept any shape, bfloat16 inputs and outputs become float32, and ZipMap outputs
    become tensors. External weights stay in their files, and their paths become relative to
    `graph.linked_weights_directory` if that is set.
    """
    bfloat16_names = {name for name in (*graph.inputs, *graph.outputs) if graph.get_value(name).dtype is DType.BFLOAT16}
    weights_directory = graph.linked_weights_directory
    if not (resized_input_ids or bfloat16_names or weights_directory or graph.zipmap_outputs):
        return None
    model = graph.load_full_model()  # this also removes the ZipMap nodes
    if weights_directory:
        _rewrite_weight_locations(model.graph, graph.weight_files, weights_directory)
    if resized_input_ids:
        _clear_declared_shapes(model.graph, resized_input_ids)
    _expose_bfloat16_as_float32(model.graph, bfloat16_names)
    return bytes(model.SerializeToString())


def _rewrite_weight_locations(graph_proto: Any, weight_files: Mapping[str, Path], directory: Path) -> None:
    """Replace each external data location with the file's real path, relative to `directory`."""
    for tensor in iter_tensor_protos(graph_proto):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = weight_files[entry.value].resolve().relative_to(directory).as_posix()


def _clear_declared_shapes(graph_proto: Any, input_names: Collection[TensorId]) -> None:
    """Remove the declared shapes of the inputs in `input_names`, and of all intermediate tensors and outputs."""
    del graph_proto.value_info[:]
    inputs = [value for value in graph_proto.input if value.name in input_names]
    for value in (*graph_proto.output, *inputs):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    # onnxruntime would fold a stale shape of a branch or a loop body into constants. It needs their ranks, though.
    for nested_graph in iter_nested_graphs(graph_proto):
        del nested_graph.value_info[:]
        for value in (*nested_graph.input, *nested_graph.output):
            for dimension in value.type.tensor_type.shape.dim:
                dimension.Clear()


def get_float32_input_name(name: TensorId) -> str:
    """Return the name of the float32 input that replaces the bfloat16 input `name`."""
    return f"{name} as input"


def _expose_bfloat16_as_float32(graph_proto: Any, names: Collection[TensorId]) -> None:
    """Replace the bfloat16 inputs and outputs in `names` with float32 ones, which are connected by Cast nodes."""
    for value in graph_proto.input:
        if value.name in names:
            float_name = get_float32_input_name(value.name)
            graph_proto.node.insert(0, make_cast_node(float_name, value.name, DType.BFLOAT16))
            value.name = float_name
            value.type.tensor_type.elem_type = DType.FLOAT32.onnx
    for value in graph_proto.output:
        if value.name in names:
            float_name = f"{value.name} as output"
            graph_proto.node.append(make_cast_node(value.name, float_name, DType.FLOAT32))
            value.name = float_name
            value.type.tensor_type.elem_type = DType.FLOAT32.onnx
