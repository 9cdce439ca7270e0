"""Infer the scale and zero point of a tensor in an ONNX graph.

ONNX does not attach them to the tensor. They are operands of the nodes that produce and consume it, where each scale is
directly followed by its zero point.
"""

import numpy as np

from ...tensor.info import Quantization
from ..graph import Graph, Node, TensorId
from ..op_categories import parse_op_types

# The index of the operand that holds the scale of the operator's output.
_OUTPUT_SCALE_INDEX = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    "QGemm": 7,
    "QLinearWhere": 7,
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"], 6),
    **dict.fromkeys(["QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"], 3),
    **dict.fromkeys(["QLinearAveragePool", "QLinearGlobalAveragePool"], 3),
}
# The channel axis of per-channel weights, for the operators that have no `axis` attribute.
_IMPLICIT_CHANNEL_AXIS = {"QLinearConv": 0, "QLinearMatMul": -1}
_DEFAULT_CHANNEL_AXIS = 1  # the default of QuantizeLinear and DequantizeLinear
# Operators that can run directly on quantized values, so that their output has the scale of their first operand.
_SCALE_PRESERVING_OPS = parse_op_types(
    "MaxPool Reshape Flatten Squeeze Unsqueeze Transpose Pad Slice Gather Resize Identity"
)


def infer_quantization(graph: Graph, tensor_id: TensorId) -> Quantization | None:
    """Return the tensor's quantization, searching backward through operators that preserve the scale."""
    while True:
        if quantization := find_adjacent_quantization(graph, tensor_id):
            return quantization
        producer = graph.producers.get(tensor_id)
        if producer is None or producer.op not in _SCALE_PRESERVING_OPS or tensor_id != producer.outputs[0]:
            return None
        tensor_id = producer.inputs[0]


def find_adjacent_quantization(graph: Graph, tensor_id: TensorId) -> Quantization | None:
    """Return the quantization that the tensor's producer specifies, or else the one that its consumers agree on."""
    producer = graph.producers.get(tensor_id)
    if producer and producer.op in _OUTPUT_SCALE_INDEX:
        return _read_quantization(graph, producer, _OUTPUT_SCALE_INDEX[producer.op])
    candidates = {
        _read_quantization(graph, node, operand_index + 1)
        for node, operand_index in graph.consumers.get(tensor_id, ())
        if _is_quantized_operand(node, operand_index)
    }
    return candidates.pop() if len(candidates) == 1 else None


def _is_quantized_operand(node: Node, operand_index: int) -> bool:
    """Return True if the operand starts a (quantized tensor, scale, zero point) triple."""
    if node.op == "DequantizeLinear":
        return operand_index == 0
    if node.op == "QLinearConcat":  # the triples follow the output's scale and zero point
        return operand_index % 3 == 2
    if node.op in _OUTPUT_SCALE_INDEX:  # the triples precede the output's scale
        return operand_index % 3 == 0 and operand_index + 3 <= _OUTPUT_SCALE_INDEX[node.op]
    return False


def _read_quantization(graph: Graph, node: Node, scale_index: int) -> Quantization | None:
    """Return the scale at operand `scale_index` of `node`, with its zero point.

    Return None if either is not constant, if a scale is zero, or if the quantization is blockwise.
    """
    scale = graph.get_constant(node.get_input(scale_index))
    zero_point_id = node.get_input(scale_index + 1)
    zero_point = np.zeros(1, int) if zero_point_id is None else graph.get_constant(zero_point_id)
    attributes = graph.get_attributes(node)
    if scale is None or zero_point is None or attributes.get("block_size") or not scale.size or not scale.all():
        return None
    axis = attributes.get("axis", _IMPLICIT_CHANNEL_AXIS.get(node.op, _DEFAULT_CHANNEL_AXIS))
    return Quantization.from_lists(scale.ravel().tolist(), zero_point.ravel().tolist(), axis, "even")
