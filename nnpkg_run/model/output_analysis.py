"""Derive from a graph the properties of its outputs that affect how they are checked and compared."""

from ..tensor.dtypes import DType
from ..tensor.quantize import dequantize
from .graph import Graph, TensorId
from .op_categories import WEIGHT_DECODING_OPS, parse_op_types

_PROBABILITY_OPS = parse_op_types("Softmax Sigmoid")
# Operators whose output holds only elements of their first operand.
_ELEMENT_SELECTING_OPS = parse_op_types("""
    Identity Cast Reshape Flatten Squeeze Unsqueeze Transpose Slice SLICE Split Gather GatherElements GatherND TopK
    ReduceMax
""")
# A probability that is within a few float32 rounding errors of 1 counts as saturated.
_PROBABILITY_LIMITS = (0, 1 - 1e-6)


def is_probability(graph: Graph, tensor_id: TensorId) -> bool:
    """Return True if every element of the tensor is the result of a softmax or a sigmoid."""
    pending = [tensor_id]
    visited = {tensor_id}
    while pending:
        node = graph.producers.get(pending.pop())
        if node is None:
            return False
        if node.canonical_op in _PROBABILITY_OPS:
            continue
        if node.canonical_op == "Concat":
            operands = set(node.inputs)
        elif node.canonical_op in _ELEMENT_SELECTING_OPS:
            operands = set(node.inputs[:1])
        else:
            return False
        pending += operands - visited
        visited |= operands
    return True


def get_saturation_limits(graph: Graph, tensor_id: TensorId) -> tuple[float, float] | None:
    """Return (low, high) such that values <= low or >= high are saturated, or None if the tensor cannot saturate.

    A quantized tensor and its dequantized form saturate at the limits of the integer type, a probability at 0 and 1.
    """
    value = graph.get_value(tensor_id)
    if value.quantization and isinstance(value.dtype, DType):
        return value.dtype.limits

    producer = graph.producers.get(tensor_id)
    if producer and producer.canonical_op == "DequantizeLinear":
        quantized = graph.get_value(producer.inputs[0])
        if quantized.quantization and not quantized.is_per_channel and isinstance(quantized.dtype, DType):
            type_min, type_max = quantized.dtype.limits
            # The margin of half a quantization step absorbs the rounding error of dequantization.
            low, high = dequantize([type_min + 0.5, type_max - 0.5], quantized.quantization)
            return float(low), float(high)

    return _PROBABILITY_LIMITS if is_probability(graph, tensor_id) else None


def find_half_precision_tensors(graph: Graph) -> set[TensorId]:
    """Return the tensors that are computed from 16-bit floats.

    Weights that are stored as 16-bit floats but converted to a wider type before use do not count.
    """
    direct_results: list[TensorId] = []
    for tensor_id in graph.list_half_precision_sources():
        is_weight = graph.get_value(tensor_id).is_constant
        for node, _ in graph.consumers.get(tensor_id, ()):
            if not (is_weight and node.canonical_op in WEIGHT_DECODING_OPS):
                direct_results += node.outputs
    return graph.find_downstream(direct_results)
