"""Add nodes to an ONNX model that expose its run-time behavior: the sizes of tensors, and the branches taken.

The functions modify the ModelProto `model` in place.
"""

from collections.abc import Sequence
from typing import Any

from ...tensor.dtypes import DType
from ...tensor.info import TensorInfo
from ..graph import Graph, Node, TensorId
from .protos import get_bodies, make_cast_node
from .schema import make_type_proto

_NOT_EXECUTED = -1  # the value of a branch condition if the If node is in a branch that is not taken


def serialize_size_probe(model: Any, tensor_ids: Sequence[TensorId]) -> bytes:
    """Return `model` serialized with the element counts of `tensor_ids` as its only outputs, as int64 scalars."""
    del model.graph.output[:]
    # onnxruntime schedules nodes backward from the last one. This order lets it free each tensor early.
    for tensor_id in reversed(tensor_ids):
        model.graph.node.add(op_type="Size", input=[tensor_id], output=[f"{tensor_id}/count"])
    for tensor_id in tensor_ids:
        model.graph.output.add(name=f"{tensor_id}/count", type=make_type_proto(TensorInfo("", DType.INT64, ())))
    return bytes(model.SerializeToString())


def serialize_branch_probe(model: Any, graph: Graph) -> tuple[bytes, list[str]]:
    """Return `model` serialized with an int32 main graph tensor for each of `graph.branches`, and the tensors' names.

    `graph` is the view of the unmodified model. `Graph.build_branch_probe` describes the values of the tensors.
    """
    names = []
    for index, if_node in enumerate(graph.branches):
        body, enclosing_ifs = _find_containing_body(model, graph, if_node)
        name = f"decision {index}"
        body.node.append(make_cast_node(if_node.source.input[0], name, DType.INT32))
        for if_proto, branch_name in reversed(enclosing_ifs):
            name = _export_from_branch(if_proto, branch_name, name)
        names.append(name)
    return bytes(model.SerializeToString()), names


def _find_containing_body(model: Any, graph: Graph, node: Node) -> tuple[Any, list[tuple[Any, str]]]:
    """Return the GraphProto of `model` that contains `node`, and the (If NodeProto, branch name) pairs leading to it.

    `node.source` belongs to another copy of the model, so each If is located by its index among its siblings.
    """
    body = model.graph
    enclosing_ifs = []
    for depth, (enclosing_node, branch_name) in enumerate(node.scope):
        assert branch_name is not None  # `Graph.branches` excludes the nodes in functions
        siblings = [sibling for sibling in graph.nodes_in_file_order if sibling.scope == node.scope[:depth]]
        if_proto = body.node[siblings.index(enclosing_node)]
        enclosing_ifs.append((if_proto, branch_name))
        body = get_bodies(if_proto)[branch_name]
    return body, enclosing_ifs


def _export_from_branch(if_proto: Any, source_branch: str, name: str) -> str:
    """Make the int32 tensor `name` of `source_branch` an output of the If, and return the name of that output.

    The other branch returns _NOT_EXECUTED instead.
    """
    for branch_name, body in get_bodies(if_proto).items():
        if branch_name != source_branch:
            tensor = {"data_type": DType.INT32.onnx, "int32_data": [_NOT_EXECUTED]}
            attribute = {"name": "value", "type": "TENSOR", "t": tensor}
            body.node.add(op_type="Constant", output=[name], attribute=[attribute])
        body.output.add(name=name, type={"tensor_type": {"elem_type": DType.INT32.onnx}})
    output_name = f"{name} outside"
    if_proto.output.append(output_name)
    return output_name
