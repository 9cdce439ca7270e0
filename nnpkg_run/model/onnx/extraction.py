"""Reduce an ONNX model to a subgraph, or make it a self-contained file.

The functions modify `model` in place. It is a ModelProto with weights, and `graph` is the view of the unmodified model.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from ..graph import Graph, Node
from .loader import load_external_tensor
from .protos import iter_tensor_protos


def serialize_subgraph(
    model: Any, graph: Graph, nodes: set[Node], inputs: Sequence[Any], outputs: Sequence[Any]
) -> bytes:
    """Return `model` serialized with only `nodes`, and the weights and declarations that they use.

    `inputs` and `outputs` are the ValueInfoProtos of the new inputs and outputs. External weights stay in their files.
    """
    graph_proto = model.graph
    input_names = {value.name for value in inputs}
    output_names = {value.name for value in outputs}
    computed_names = {name for node in nodes for name in node.outputs}
    _filter_repeated_field(graph_proto.node, [node in nodes for node in graph.operators_by_node])

    # ONNX defines each name once, so a node output that is also a new input needs another name.
    new_names = {name: f"{name}/computed" for name in computed_names if name in input_names}
    for node_proto in graph_proto.node:
        node_proto.output[:] = [new_names.get(name, name) for name in node_proto.output]

    operand_names = {name for node in nodes for name in graph.get_node_inputs(node)}
    used_names = (operand_names | output_names) - input_names
    _filter_repeated_field(graph_proto.initializer, [tensor.name in used_names for tensor in graph_proto.initializer])
    _filter_repeated_field(
        graph_proto.sparse_initializer, [tensor.values.name in used_names for tensor in graph_proto.sparse_initializer]
    )
    intermediate_names = computed_names - input_names - output_names
    _filter_repeated_field(
        graph_proto.value_info, [value.name in intermediate_names for value in graph_proto.value_info]
    )

    # Old models also list their initializers as inputs, and those entries must stay.
    _filter_repeated_field(graph_proto.input, [value.name in used_names for value in graph_proto.input])
    graph_proto.input.extend(inputs)
    del graph_proto.output[:]
    graph_proto.output.extend(outputs)
    for output in graph_proto.output:
        output.name = new_names.get(output.name, output.name)
    return bytes(model.SerializeToString())


def make_self_contained(model: Any, graph: Graph) -> None:
    """Move the external weights into `model`, and remove its unused functions and its metadata."""
    for tensor in iter_tensor_protos(model.graph):
        if tensor.external_data:
            tensor.CopyFrom(load_external_tensor(tensor, graph.weight_files))
    used_operators = {(node.source.domain, node.op) for node in graph.nodes}
    _filter_repeated_field(
        model.functions, [(function.domain, function.name) in used_operators for function in model.functions]
    )
    for field in ("metadata_props", "doc_string", "training_info"):
        model.ClearField(field)


def _filter_repeated_field(field: Any, keep_mask: Iterable[bool]) -> None:
    """Delete the items of a repeated protobuf field whose entry in `keep_mask` is false, without copying the others."""
    for index, is_kept in reversed(list(enumerate(keep_mask))):
        if not is_kept:
            del field[index]
