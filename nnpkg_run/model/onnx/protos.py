"""Query and create parts of ONNX messages: nodes, declared types and nested graphs.

A *body* is a graph that is an attribute of a node, such as a branch of an If. It may read tensors of the enclosing
graphs by name, without listing them as operands of the node.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...tensor.dtypes import DType
from ..graph import Value
from .schema import decode_element_type, messages

# onnxruntime's other operators either have a name that ONNX does not use, or the same meaning as ONNX's operator.
_AMBIGUOUS_MICROSOFT_OPS = ("Attention", "MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding")
# Some exporters name an unknown dimension like this. Unlike a real name, it does not make two dimensions equal.
_PLACEHOLDER_DIMENSION_NAMES = ("", "?", "-1", "None")


def get_qualified_op_type(node_proto: Any) -> str:
    """Return the node's operator type, prefixed with its domain if it could be mistaken for a standard operator."""
    domain: str = node_proto.domain
    op_type: str = node_proto.op_type
    if domain in ("", "ai.onnx", "ai.onnx.ml"):
        return op_type
    if domain == "com.microsoft" and op_type not in _AMBIGUOUS_MICROSOFT_OPS:
        return op_type
    return f"{domain}.{op_type}"


def get_bodies(node_proto: Any) -> dict[str, Any]:
    """Return the node's bodies by name: "then" and "else" for an If, "body" for a Loop or a Scan."""
    return {
        attribute.name.removesuffix("_branch"): attribute.g
        for attribute in node_proto.attribute
        if attribute.HasField("g")
    }


def iter_referenced_names(node_proto: Any) -> Iterator[str]:
    """Yield the names that a node reads from the graph that contains it: as operands, or from within its bodies."""
    yield from filter(None, node_proto.input)
    for body in get_bodies(node_proto).values():
        local_names = collect_local_names(body)
        used_names = [name for body_node in body.node for name in iter_referenced_names(body_node)]
        used_names += [output.name for output in body.output]
        yield from (name for name in used_names if name not in local_names)


def collect_local_names(graph_proto: Any) -> set[str]:
    """Return the names of the tensors that a graph defines: its inputs, initializers and node outputs."""
    names = {value.name for value in (*graph_proto.input, *graph_proto.initializer)}
    for node_proto in graph_proto.node:
        names.update(node_proto.output)
    return names


def iter_nested_graphs(graph_proto: Any) -> Iterator[Any]:
    """Yield the branches and loop bodies of a graph, at any depth."""
    for node_proto in graph_proto.node:
        for body in get_bodies(node_proto).values():
            yield body
            yield from iter_nested_graphs(body)


def iter_tensor_protos(graph_proto: Any) -> Iterator[Any]:
    """Yield the initializers and tensor attributes of a graph and of all graphs nested in it."""
    yield from graph_proto.initializer
    for node_proto in graph_proto.node:
        for attribute in node_proto.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("g"):
                yield from iter_tensor_protos(attribute.g)


def parse_type_proto(name: str, type_proto: Any) -> Value:
    """Return a Value named `name` with the type and shape in `type_proto`, which is None if nothing is declared."""
    type_field = None if type_proto is None else type_proto.WhichOneof("value")
    match type_field:
        case "tensor_type":
            tensor_type = type_proto.tensor_type
            shape = tuple(map(_parse_dimension, tensor_type.shape.dim)) if tensor_type.HasField("shape") else None
            return Value(name, decode_element_type(tensor_type.elem_type), shape)
        case "optional_type":
            return replace(parse_type_proto(name, type_proto.optional_type.elem_type), is_optional=True)
        case "sequence_type":
            element = parse_type_proto(name, type_proto.sequence_type.elem_type)
            if element.is_sequence:  # a sequence of sequences is unsupported
                return Value(name, "sequence", None)
            stacked_shape = None if element.shape is None else (None, *element.shape)
            return replace(element, shape=stacked_shape, is_sequence=True)
        case _:
            return Value(name, (type_field or "unknown").removesuffix("_type"), None)


def _parse_dimension(dimension: Any) -> int | str | None:
    """Return a dimension's size, its symbolic name, or None if it has neither."""
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return int(dimension.dim_value)
    return None if dimension.dim_param in _PLACEHOLDER_DIMENSION_NAMES else dimension.dim_param


def make_cast_node(input_name: str, output_name: str, dtype: DType) -> Any:
    attribute = {"name": "to", "type": "INT", "i": dtype.onnx}
    return messages.NodeProto(op_type="Cast", input=[input_name], output=[output_name], attribute=[attribute])
