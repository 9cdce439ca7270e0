"""The range of real values that a quantized layer (intermediate tensor) can represent."""

from dataclasses import dataclass

import numpy as np

from ..model.graph import Graph, TensorId
from ..session.activations import Activations
from ..tensor.dtypes import Array, DType
from . import thresholds


@dataclass(frozen=True)
class QuantizedRange:
    """A quantization step (the scale), and the lowest and highest dequantized value."""

    step: float
    low: float
    high: float

    @property
    def mask_magnitude(self) -> float:
        """The magnitude from which a value is an attention mask or padding, which is meant to be clipped."""
        return thresholds.MIN_MASK_TO_RANGE_RATIO * abs(self.high - self.low) or 1

    @property
    def is_wider_than_8_bits(self) -> bool:
        return self.high - self.low > 2**8 * self.step

    def compute_saturation(self, values: Array) -> float:
        """Return the fraction of `values` that are at a limit of the range, not counting a limit of zero."""
        is_at_limit = (values <= self.low + self.step / 2) | (values >= self.high - self.step / 2)
        return float(np.count_nonzero(is_at_limit & (values != 0))) / max(values.size, 1)

    def compute_clipped_fraction(self, values: Array) -> float:
        """Return the fraction of `values` that are more than one step outside the range."""
        overshoot = np.abs(values - np.clip(values, self.low, self.high))
        return int(np.count_nonzero(overshoot > self.step)) / max(values.size, 1)

    def compute_usage(self, values: Array, is_before_relu: bool) -> float:
        """Return how far `values` extend from zero, as a fraction of the limit on that side. Above 1, some clip.

        Mask values are ignored. So is the clipping of negative values if `is_before_relu`, or if the range starts at
        zero, which is how quantizers fuse a Relu.
        """
        minimum = float(values.min(initial=0))
        maximum = float(values.max(initial=0))
        if not -self.mask_magnitude < minimum <= maximum < self.mask_magnitude:
            return self.compute_usage(values[np.abs(values) < self.mask_magnitude], is_before_relu)
        positive_usage = maximum / self.high if self.high > 0 else 0
        negative_usage = minimum / self.low if self.low < 0 else 0
        if is_before_relu:
            negative_usage = min(negative_usage, 1)
        return max(positive_usage, negative_usage)


def get_quantized_range(activations: Activations, layer: TensorId) -> QuantizedRange | None:
    """Return the range of `layer`, or None if it is not quantized.

    A result that is requantized several times has the coarsest of the steps, and the intersection of the ranges.
    """
    graph = activations.activation_graph.graph
    ranges = []
    for tensor in activations.activation_graph.list_representations(layer):
        quantization = graph.get_quantization(tensor)
        dtype = activations.infos[tensor].dtype if tensor in activations else _infer_dtype(graph, tensor)
        if quantization and dtype and dtype.kind in "iu":
            scales = np.ravel(quantization.scale)
            zero_points = np.ravel(quantization.zero_point)
            lows, highs = ((limit - zero_points) * scales for limit in dtype.limits)
            ranges.append(QuantizedRange(step=float(scales.max()), low=float(lows.min()), high=float(highs.max())))
    if not ranges:
        return None
    return QuantizedRange(
        step=max(value_range.step for value_range in ranges),
        low=max(value_range.low for value_range in ranges),
        high=min(value_range.high for value_range in ranges),
    )


def _infer_dtype(graph: Graph, tensor: TensorId) -> DType | None:
    """Return the declared type of `tensor`, or that of its zero point, since ONNX need not declare the former."""
    dtype = graph.get_value(tensor).dtype
    if isinstance(dtype, DType):
        return dtype
    for node, operand_index in graph.consumers.get(tensor, ()):
        if node.op == "DequantizeLinear" and operand_index == 0:
            zero_point = node.get_input(2)
            dtype = DType.UINT8 if zero_point is None else graph.get_value(zero_point).dtype
            return dtype if isinstance(dtype, DType) else None
    return None
