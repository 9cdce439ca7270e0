"""Infer which inputs and outputs of an ONNX graph are channels-first (NCHW) images.

ONNX does not record layouts, but it defines convolution, pooling and similar *image operators* on channels-first data.
A tensor that is connected to one of them through operators that keep the axis order is therefore channels-first too.
"""

from collections.abc import Iterable, Iterator, Sequence

from .graph import Graph, Node, TensorId, find_reachable
from .op_categories import CONVOLUTIONS, parse_op_types

# Image operators: their first operand and their first output are channels-first.
_RANK_4_IMAGE_OPS = parse_op_types("DepthToSpace SpaceToDepth RoiAlign MaxRoiPool")
_ANY_RANK_IMAGE_OPS = CONVOLUTIONS | parse_op_types("""
    AveragePool MaxPool LpPool MaxUnpool GlobalAveragePool GlobalMaxPool GlobalLpPool QLinearAveragePool
    QLinearGlobalAveragePool BatchNormalization InstanceNormalization GroupNormalization LRN GridSample
""")
_IMAGE_OPS = _RANK_4_IMAGE_OPS | _ANY_RANK_IMAGE_OPS
# Operators whose output has the axis order of their first operand.
_FIRST_OPERAND_LAYOUT_OPS = _IMAGE_OPS | parse_op_types("""
    Identity Cast CastLike QuantizeLinear DequantizeLinear DynamicQuantizeLinear Dropout Clip Pad Slice Split Resize
    Upsample Tile Softmax LogSoftmax Relu LeakyRelu PRelu Elu Selu Celu Gelu Mish Swish Sigmoid HardSigmoid HardSwish
    Tanh Softplus Softsign ThresholdedRelu Abs Neg Sign Exp Log Sqrt Reciprocal Erf Sin Cos Floor Ceil Round Not
    LpNormalization MeanVarianceNormalization QLinearSigmoid QLinearLeakyRelu QLinearSoftmax ImageScaler
""")
# Operators whose output has the axis order of all their operands.
_ALL_OPERANDS_LAYOUT_OPS = parse_op_types("""
    Add Sub Mul Div Pow Max Min Sum Mean Concat Where Greater GreaterOrEqual Less LessOrEqual Equal And Or
    QLinearAdd QLinearMul QLinearConcat
""")
# These keep the axis order of their first operand if `keepdims` is set.
_REDUCTION_OPS = parse_op_types("ReduceMean ReduceMax ReduceMin ReduceSum ReduceL2 ArgMax ArgMin")


def find_images(graph: Graph, rank: int = 4) -> set[TensorId]:
    """Return the inputs and outputs of `graph` that have `rank` axes and are channels-first.

    An input may declare no rank, and an output no rank or a wrong one. The operators then determine the rank.
    """
    if graph.format != "onnx":
        return set()

    image_operands: set[TensorId] = set()
    known_rank_operands: set[TensorId] = set()  # those whose operator requires exactly `rank` axes
    image_outputs: set[TensorId] = set()
    for node in graph.nodes:
        if node.canonical_op not in _IMAGE_OPS or graph.get_attributes(node).get("channels_last"):
            continue
        required_rank = _infer_operand_rank(graph, node)
        if required_rank in (None, rank):
            image_operands.add(node.get_input(0))
            image_outputs.update(node.outputs[:1])
        if required_rank == rank:
            known_rank_operands.add(node.get_input(0))
    if not image_operands:
        return set()

    downstream_images = _propagate_layout_forward(graph, image_outputs)
    inputs = set()
    for tensor_id in graph.inputs:
        shape = graph.get_value(tensor_id).shape
        if shape is None:
            known_images = known_rank_operands
        elif len(shape) == rank:
            # The input is an image if it reaches an image operator, or is combined with the output of one.
            known_images = image_operands | downstream_images
        else:
            continue
        if not known_images.isdisjoint(_propagate_layout_forward(graph, [tensor_id])):
            inputs.add(tensor_id)

    images = downstream_images | _propagate_layout_forward(graph, inputs)
    images |= _propagate_layout_backward(graph, image_operands)
    outputs = images.intersection(graph.outputs)
    unconfirmed_outputs = {tensor_id for tensor_id in outputs if len(graph.get_value(tensor_id).shape or ()) != rank}
    if unconfirmed_outputs:
        unconfirmed_outputs -= _propagate_layout_forward(graph, inputs | known_rank_operands)
    return inputs | (outputs - unconfirmed_outputs)


def _infer_operand_rank(graph: Graph, node: Node) -> int | None:
    """Return the rank that an image operator requires of its first operand, or None if the node does not fix it."""
    attributes = graph.get_attributes(node)
    if "kernel_shape" in attributes:
        return 2 + len(attributes["kernel_shape"])  # the batch, the channels and the spatial axes
    if node.canonical_op in _RANK_4_IMAGE_OPS:
        return 4
    if node.canonical_op in CONVOLUTIONS and (weights_shape := graph.get_weights_shape(node)):
        return len(weights_shape)
    return None


def _get_same_layout_operands(graph: Graph, node: Node) -> Sequence[TensorId]:
    """Return the operands of `node` that have the same axis order as its output."""
    if node.canonical_op in _ALL_OPERANDS_LAYOUT_OPS:
        return node.inputs
    if node.canonical_op in _FIRST_OPERAND_LAYOUT_OPS:
        return node.inputs[:1]
    if node.canonical_op in _REDUCTION_OPS and graph.get_attributes(node).get("keepdims", 1):
        return node.inputs[:1]
    return ()


def _propagate_layout_forward(graph: Graph, tensor_ids: Iterable[TensorId]) -> set[TensorId]:
    """Return `tensor_ids` and the tensors that are computed from them with the same axis order."""

    def iter_successors(tensor_id: TensorId) -> Iterator[TensorId]:
        yield from graph.subgraph_edges.get(tensor_id, ())
        for node, _ in graph.consumers.get(tensor_id, ()):
            if tensor_id in _get_same_layout_operands(graph, node):
                yield from node.outputs if node.canonical_op == "Split" else node.outputs[:1]

    return find_reachable(tensor_ids, iter_successors)


def _propagate_layout_backward(graph: Graph, tensor_ids: Iterable[TensorId]) -> set[TensorId]:
    """Return `tensor_ids` and the tensors that they are computed from with the same axis order."""

    def get_predecessors(tensor_id: TensorId) -> Sequence[TensorId]:
        producer = graph.producers.get(tensor_id)
        return _get_same_layout_operands(graph, producer) if producer else ()

    return find_reachable(tensor_ids, get_predecessors)
