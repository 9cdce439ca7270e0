"""Cheap estimates of the rank and the sizes that a graph expects of one input, read from the nodes that consume it.

They provide the initial sizes, which the solver corrects if an operator rejects them. Unlike shape inference, they
use plain ints, and they also work across operators that have no shape rule.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...model.graph import Graph, Node, TensorId
from ...model.op_categories import FORWARD_CONVOLUTIONS, parse_op_types
from ...tensor.info import get_static_shape
from ..constraints.operand_context import SHAPE_PRESERVING_OPS

_WINDOW_OPS = FORWARD_CONVOLUTIONS | parse_op_types("MaxPool AveragePool LpPool SpaceToDepth SPACE_TO_DEPTH")
_BROADCASTING_OPS = parse_op_types("Add Sub Mul Div Max Min Pow PRelu")
# After these operators, the spatial sizes are no longer a downsampling of the input's.
_RESIZING_OPS = parse_op_types("""
    Shape Size ConvTranspose TRANSPOSE_CONV Resize Upsample GlobalAveragePool GlobalMaxPool
""")
_MAX_VISITED_TENSORS = 32  # bounds the search for an input's consumers; preprocessing takes far fewer nodes


class RequiredSize(NamedTuple):
    size: int
    node: Node  # the consumer that requires it


class ReceptiveField(NamedTuple):
    """How a tensor's spatial positions relate to those of the model input, in input positions."""

    size: int  # the minimum input size for which the tensor is not empty
    stride: int  # the product of the strides so far


def _iter_shape_preserving_uses(graph: Graph, tensor_id: TensorId) -> Iterator[tuple[Node, int]]:
    """Yield (node, operand index) for each use of `tensor_id`, or of a tensor derived from it with the same shape."""
    pending = [tensor_id]
    visited = {tensor_id}
    while pending and len(visited) < _MAX_VISITED_TENSORS:
        for node, operand in graph.consumers.get(pending.pop(), ()):
            yield node, operand
            if _is_shape_preserved(graph, node, operand) and node.outputs[0] not in visited:
                visited.add(node.outputs[0])
                pending.append(node.outputs[0])


def _is_shape_preserved(graph: Graph, node: Node, operand: int) -> bool:
    if node.canonical_op in _BROADCASTING_OPS:  # such as the subtraction of a mean
        return any(graph.get_value(input_id).is_constant for input_id in node.inputs)
    return node.canonical_op in SHAPE_PRESERVING_OPS and operand == 0


def infer_input_rank(graph: Graph, tensor_id: TensorId) -> int | None:
    """Return the rank of the weights of a convolution that consumes the input `tensor_id`, or None."""
    for node, operand in _iter_shape_preserving_uses(graph, tensor_id):
        if node.canonical_op in FORWARD_CONVOLUTIONS and operand == 0:
            weights_shape = graph.get_weights_shape(node)
            if weights_shape:
                return len(weights_shape)
    return None


def find_required_sizes(graph: Graph, tensor_id: TensorId, rank: int) -> dict[int, RequiredSize]:
    """Return, by axis, the sizes of the input `tensor_id` that the other operands of its consumers determine."""
    required_sizes: dict[int, RequiredSize] = {}
    for node, operand in _iter_shape_preserving_uses(graph, tensor_id):
        if node.canonical_op in _BROADCASTING_OPS or node.canonical_op == "Concat":
            sizes = _get_sizes_from_operands(graph, node, rank)
        elif operand == 0:
            sizes = _get_sizes_from_weights(graph, node)
        else:
            continue
        for axis, size in sizes.items():
            if isinstance(size, int) and -rank <= axis < rank:  # an invalid `group` attribute may be a float
                required_sizes.setdefault(axis % rank, RequiredSize(size=size, node=node))
    return required_sizes


def _get_sizes_from_operands(graph: Graph, node: Node, rank: int) -> dict[int, int]:
    """Return, by negative axis, the static sizes above 1 that the operands of a broadcast or a Concat declare."""
    sizes = {}
    for input_id in node.inputs:
        shape = graph.get_value(input_id).shape or ()
        for axis, size in enumerate(shape, start=-len(shape)):
            if isinstance(size, int) and size > 1:
                sizes[axis] = size
    if node.canonical_op == "Concat" and rank:
        concat_axis = graph.get_attributes(node).get("axis", 0) % rank
        sizes.pop(concat_axis - rank, None)
    return sizes


def _get_sizes_from_weights(graph: Graph, node: Node) -> dict[int, int]:
    """Return {axis: size} for the channel or feature axis of the node's first operand, or {} if it has no weights."""
    weights_shape = get_static_shape(graph.get_weights_shape(node))
    if not weights_shape:
        return {}
    attributes = graph.get_attributes(node)
    if node.canonical_op in FORWARD_CONVOLUTIONS and graph.format == "onnx":
        return {1: weights_shape[1] * attributes.get("group", 1)}
    if node.canonical_op == "MatMul" and graph.format == "onnx":
        return {-1: weights_shape[-2] if len(weights_shape) > 1 else weights_shape[0]}
    if node.canonical_op == "Gemm":
        return {1 - attributes.get("transA", 0): weights_shape[attributes.get("transB", 0)]}
    if node.canonical_op in ("LSTM", "GRU", "RNN", "FULLY_CONNECTED") or node.op == "CONV_2D":
        return {-1: weights_shape[-1]}
    return {}


def compute_reshape_multiple(graph: Graph, tensor_id: TensorId) -> int:
    """Return the number that must divide the product of the input's dynamic sizes for its Reshapes to succeed."""
    declared_shape = graph.get_value(tensor_id).shape or ()
    static_count = math.prod(size for size in declared_shape if isinstance(size, int)) or 1
    multiple = 1
    for node, operand in _iter_shape_preserving_uses(graph, tensor_id):
        if node.canonical_op == "Reshape" and operand == 0:
            target_shape = graph.get_constant(node.get_input(1))
            if target_shape is not None and target_shape.all():  # a 0 would copy a size that may be dynamic
                explicit_count = int(target_shape[target_shape > 0].prod())
                multiple = math.lcm(multiple, explicit_count // math.gcd(explicit_count, static_count))
    return multiple


def estimate_receptive_field(graph: Graph, tensor_id: TensorId) -> ReceptiveField:
    """Return the maximum size and stride over the receptive fields of all tensors computed from `tensor_id`."""
    fields = {tensor_id: ReceptiveField(size=1, stride=1)}
    for node in graph.nodes:
        input_fields = [fields[input_id] for input_id in node.inputs if input_id in fields]
        if not input_fields or node.canonical_op in _RESIZING_OPS:
            continue
        size = max(field.size for field in input_fields)
        # Where paths merge, the finer one sets the resolution: the coarser is a pooled summary, or attention's keys.
        stride = min(field.stride for field in input_fields)
        if node.canonical_op in _WINDOW_OPS and node.inputs[0] in fields:
            shrinkage, window_stride = _measure_window(graph, node)
            size += shrinkage * stride
            stride *= window_stride
        output_field = ReceptiveField(size=size, stride=stride)
        for input_id in node.inputs:
            fields.update(dict.fromkeys(graph.subgraph_edges.get(input_id, ()), output_field))
        fields.update(dict.fromkeys(node.outputs, output_field))
    return ReceptiveField(
        size=max(field.size for field in fields.values()),
        stride=max(field.stride for field in fields.values()),
    )


def _measure_window(graph: Graph, node: Node) -> tuple[int, int]:
    """Return how much a convolution or pool shrinks its input before striding, and its stride; maxima over axes."""
    attributes = graph.get_attributes(node)
    block_size = attributes.get("blocksize") or attributes.get("blockSize")
    if block_size:
        return block_size - 1, block_size
    stride = max([1, *attributes.get("strides", [])])
    if attributes.get("auto_pad", b"").startswith(b"SAME"):
        return 0, stride
    weights_shape = graph.get_weights_shape(node) or ()
    kernel_shape = attributes.get("kernel_shape") or get_static_shape(weights_shape[2:]) or [1]
    rank = len(kernel_shape)
    pads = attributes.get("pads", [0] * 2 * rank)
    dilations = attributes.get("dilations", [1] * rank)
    shrinkage = 0
    for kernel_size, dilation, leading_pad, trailing_pad in zip(kernel_shape, dilations, pads, pads[rank:]):
        shrinkage = max(shrinkage, (kernel_size - 1) * dilation - leading_pad - trailing_pad)
    return shrinkage, stride
