"""Finding the quantized and float16 constants (weights and biases) of each operator, and their rounding noise.

A step is a quantization step: the distance between two adjacent representable values, which is the scale.
"""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..model.activation_graph import ActivationGraph
from ..model.graph import Graph, Node, TensorId
from ..model.op_categories import DATA_MOVEMENT_OPS, parse_op_types
from ..tensor.dtypes import Array, DType
from ..tensor.info import get_static_shape
from . import thresholds


class _OperandIndices(NamedTuple):
    values: int
    scale: int | None
    zero_point: int


# The operators that take quantized weights and their parameters as separate operands.
QUANTIZED_WEIGHT_OPERANDS = {
    **dict.fromkeys(["QLinearConv", "QLinearConvTranspose", "QLinearMatMul", "QGemm"], _OperandIndices(3, 4, 5)),
    **dict.fromkeys(["MatMulInteger", "ConvInteger"], _OperandIndices(1, None, 3)),
    **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulNBits"], _OperandIndices(1, 2, 3)),
    "MatMulIntegerToFloat": _OperandIndices(1, 3, 5),
    "GatherBlockQuantized": _OperandIndices(0, 2, 3),
}
# These may lie between a stored constant and the operator that uses it.
_CONSTANT_FORWARDING_OPS = DATA_MOVEMENT_OPS | parse_op_types("Gather Slice Expand")
_FLOAT16_RELATIVE_STEP = 2**-10


def compute_rounding_variance(step: float) -> float:
    """Return the variance of the uniform error that rounding to multiples of `step` adds."""
    return step**2 / 12


@dataclass(frozen=True)
class QuantizedConstant:
    steps: Array  # one for the tensor, or one for each channel or block
    mean_square: float  # of its dequantized values
    shape: tuple[int, ...]  # as the operator receives it, after any Transpose or Reshape
    is_dequantized: bool  # other operators, normally a dequantization, lie between the stored values and the operator

    @property
    def noise_variance(self) -> float:
        rms_step = math.sqrt(np.mean(np.square(self.steps)))
        return compute_rounding_variance(rms_step)

    def compute_variance_margin(self, channel_count: int) -> float:
        """Return the factor on `noise_variance` that allows for few channels, whose errors do not average out.

        With per-channel steps, the channels with the largest steps dominate, so fewer channels count.
        """
        effective_count: float = channel_count
        if self.steps.size != 1:
            variances = np.square(self.steps)
            effective_count = float(variances.sum() ** 2 / (np.square(variances).sum() or 1))
        margin = thresholds.NOISE_MARGIN + thresholds.SINGLE_CHANNEL_NOISE_MARGIN / math.sqrt(max(effective_count, 1))
        return (margin / thresholds.NOISE_MARGIN) ** 2


@dataclass(frozen=True)
class _StoredConstant:
    """The tensors of the graph that hold a quantized constant of `node`."""

    node: Node
    operand: TensorId  # what the node reads: `values`, or a tensor computed from it
    values: TensorId
    scale: TensorId
    zero_point: TensorId


def load_quantized_constants(activation_graph: ActivationGraph) -> dict[Node, list[QuantizedConstant]]:
    """Return the quantized constants of each node that has any, in the order of its operands."""
    graph = activation_graph.graph
    stored_constants = [
        stored
        for node in graph.main_nodes
        if not activation_graph.input_dependent_tensors.isdisjoint(node.outputs)
        for stored in _find_stored_constants(graph, activation_graph.input_dependent_tensors, node)
    ]
    arrays = graph.load_constants(tensor for stored in stored_constants for tensor in (stored.values, stored.scale))
    constants: dict[Node, list[QuantizedConstant]] = {}
    for stored in stored_constants:
        values = next(arrays)
        scale = next(arrays)
        constants.setdefault(stored.node, []).append(_summarize_constant(graph, stored, values, scale))
    return constants


def _find_stored_constants(graph: Graph, input_dependent: Container[TensorId], node: Node) -> list[_StoredConstant]:
    if indices := QUANTIZED_WEIGHT_OPERANDS.get(node.op):
        values = node.get_input(indices.values)
        if values in input_dependent:
            return []
        scale = None if indices.scale is None else node.get_input(indices.scale)
        zero_point = node.get_input(indices.zero_point)
        return [_StoredConstant(node=node, operand=values, values=values, scale=scale, zero_point=zero_point)]
    operands = node.inputs[:1] if node.canonical_op in DATA_MOVEMENT_OPS else node.inputs
    candidates = (_trace_operand(graph, input_dependent, node, operand) for operand in operands)
    return [stored for stored in candidates if _is_quantized_constant(graph, stored)]


def _trace_operand(
    graph: Graph, input_dependent: Container[TensorId], node: Node, operand: TensorId
) -> _StoredConstant:
    """Follow `operand` back through conversions and rearrangements to the tensor that stores its values."""
    values = operand
    scale = None
    zero_point = None
    while values not in input_dependent:
        producer = graph.producers.get(values)
        if not producer or producer.canonical_op not in _CONSTANT_FORWARDING_OPS:
            break
        if producer.op == "DequantizeLinear":
            scale = producer.get_input(1)
            zero_point = producer.get_input(2)
        values = producer.inputs[0]
    return _StoredConstant(node=node, operand=operand, values=values, scale=scale, zero_point=zero_point)


def _is_quantized_constant(graph: Graph, stored: _StoredConstant) -> bool:
    value = graph.get_value(stored.values)
    if not value.is_constant:
        return False
    if stored.scale or graph.get_quantization(stored.values):
        return True
    if value.dtype in (DType.INT8, DType.UINT8):
        return math.prod(get_static_shape(value.shape) or ()) > thresholds.MAX_NON_WEIGHT_ELEMENTS
    return value.dtype is DType.FLOAT16 and stored.values != stored.operand


def _summarize_constant(
    graph: Graph, stored: _StoredConstant, values: Array | None, scale: Array | None
) -> QuantizedConstant:
    """Return the statistics of a constant. `values` and `scale` are its arrays, or None if they cannot be loaded."""
    value = graph.get_value(stored.values)
    zero_point = graph.get_constant(stored.zero_point)
    quantization = graph.get_quantization(stored.values)
    if scale is None and quantization:
        scale = np.asarray(quantization.scale)
        zero_point = np.asarray(quantization.zero_point)
    steps = np.ones(1) if scale is None else np.ravel(scale).astype(np.float64)
    if values is None or stored.node.op == "MatMulNBits":
        # The values are unavailable or bit-packed. Their RMS is typically a third of their limit, 2**bits / 2.
        bits = graph.get_attributes(stored.node).get("bits", 4)
        mean_square_in_steps = (2.0**bits / 2 / 3) ** 2
    else:
        stride = values.size // thresholds.WEIGHT_SAMPLE_SIZE | 1  # odd, since channel counts are usually even
        sampled = values.ravel()[::stride].astype(np.float64)
        offset = 0 if zero_point is None else zero_point.mean()
        mean_square_in_steps = float(np.mean(np.square(sampled - offset)))
    mean_square = mean_square_in_steps * float(np.mean(np.square(steps)))
    if value.dtype is DType.FLOAT16:
        steps = np.array([math.sqrt(mean_square) * _FLOAT16_RELATIVE_STEP])
    return QuantizedConstant(
        steps=steps,
        mean_square=mean_square,
        shape=_infer_operand_shape(graph, stored.operand, stored.values),
        is_dequantized=stored.values != stored.operand,
    )


def _infer_operand_shape(graph: Graph, operand: TensorId, stored_values: TensorId) -> tuple[int, ...]:
    """Return the shape of `operand`, which is computed from the constant `stored_values` and may declare none."""
    declared_shape = get_static_shape(graph.get_value(operand).shape)
    if declared_shape or operand == stored_values:
        return declared_shape or ()
    producer = graph.producers[operand]
    input_shape = _infer_operand_shape(graph, producer.inputs[0], stored_values)
    placeholder = np.broadcast_to(0, input_shape)  # it takes no memory
    if producer.op == "Transpose":
        return placeholder.transpose(graph.get_attributes(producer).get("perm")).shape
    if producer.op == "Reshape" and (sizes := graph.get_constant(producer.get_input(1))) is not None:
        return placeholder.reshape([size or input_shape[axis] for axis, size in enumerate(sizes)]).shape
    return input_shape
