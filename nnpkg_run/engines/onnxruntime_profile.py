"""Attributing the kernels in an onnxruntime profile to the tensors of the original model.

The profile names the nodes of the optimized graph, in which operators may be fused or replaced. A fused node often
keeps the name of one of its sources, so each node is named after its operator index before the model is profiled.
"""

import json
import re
from pathlib import Path
from typing import Any

from ..model.graph import Node, TensorId
from ..model.onnx.graph import OnnxGraph
from ..model.onnx.schema import messages, parse_message
from .base import Kernel

_OPERATOR_INDEX = re.compile(r"operator<(\d+)>")
# A kernel that uses onnxruntime's channel-blocked NCHWc layout is named after its output tensor, plus this suffix.
_NCHWC_SUFFIX = re.compile(r"(_bn|_mul)?_nchwc(_token_\d+)?$")
# These only convert to and from NCHWc, so they implement no operator of the model.
_LAYOUT_CONVERSION_OPS = ("ReorderInput", "ReorderOutput")


def serialize_with_indexed_names(graph: OnnxGraph, adapted_model: bytes | None) -> bytes:
    """Return the model with each node renamed to `operator<INDEX>`, after its operator index in `graph`.

    If `adapted_model`, an edited serialization of `graph`, is given, its nodes are renamed instead. Those that the
    edit added are named `added<POSITION>`.
    """
    model = parse_message(messages.ModelProto, adapted_model) if adapted_model else graph.load_full_model()
    producer_indices = {
        tensor_id: operator.index
        for node, operator in graph.operators_by_node.items()
        for tensor_id in node.outputs
        if tensor_id
    }
    for position, node in enumerate(model.graph.node):
        operator_index = next((producer_indices[name] for name in node.output if name in producer_indices), None)
        node.name = f"added<{position}>" if operator_index is None else f"operator<{operator_index}>"
    return bytes(model.SerializeToString())


def read_kernels(graph: OnnxGraph, optimized_model_path: Path, profile_path: Path) -> list[Kernel]:
    """Return the kernels of the main graph in execution order. The time of a Loop or an If includes its body."""
    optimized_model = parse_message(messages.ModelProto, optimized_model_path.read_bytes())
    optimized_nodes = {node.name: node for node in optimized_model.graph.node}
    original_nodes = list(graph.operators_by_node)
    kernels: dict[str, Kernel] = {}
    for event in json.loads(profile_path.read_text(errors="replace")):
        name = event["name"].removesuffix("_kernel_time")
        if event.get("cat") != "Node" or name not in optimized_nodes:
            continue
        if name not in kernels:
            node = optimized_nodes[name]
            kernels[name] = Kernel(node.op_type, _find_computed_tensors(node, graph, original_nodes), times=[])
        kernels[name].times.append(event["dur"] / 1000)  # microseconds to milliseconds
    return list(kernels.values())


def _find_computed_tensors(optimized_node: Any, graph: OnnxGraph, original_nodes: list[Node]) -> list[TensorId]:
    """Return the tensors of `graph` that the outputs or the name of `optimized_node` refer to."""
    if optimized_node.op_type in _LAYOUT_CONVERSION_OPS:
        return []
    candidates: list[TensorId] = [*optimized_node.output, _NCHWC_SUFFIX.sub("", optimized_node.name)]
    for operator_index in _OPERATOR_INDEX.findall(optimized_node.name):
        candidates += original_nodes[int(operator_index)].outputs
    return [tensor_id for tensor_id in candidates if tensor_id in graph.producers]
