"""Predicting the noise that quantized weights and activations add to the result of a few operators.

Rounding to a step s adds noise of variance s²/12. A convolution or a matrix product sums K products for each result
(K is its fan-in), so on an operand x its weights add a variance of K·mean(x²)·s²/12.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from ..model.graph import Graph, Node, TensorId
from ..model.op_categories import CONVOLUTIONS, DATA_MOVEMENT_OPS, MATMUL_OPS, WEIGHTED_OPS, parse_op_types
from ..session.activations import Activations
from ..tensor.dtypes import Array
from . import thresholds
from .quantized_constants import (
    QUANTIZED_WEIGHT_OPERANDS,
    QuantizedConstant,
    compute_rounding_variance,
    load_quantized_constants,
)

# These do not amplify an operand's absolute error. All other operators are taken to preserve its relative error.
_ABSOLUTE_ERROR_PRESERVING_OPS = DATA_MOVEMENT_OPS | parse_op_types("""
    Add Sub Sum Neg Abs Max Min Relu Clip RELU6 LeakyRelu PRelu PRELU MaxPool AveragePool GlobalAveragePool ReduceMean
    ReduceMax Concat Split Slice SLICE Pad Gather GatherBlockQuantized Where Expand Tile Resize QLinearAdd QLinearConcat
""")
# Substrings of the types of operators that round many internal results.
_COMPOSITE_OP_SUBSTRINGS = ("LSTM", "RNN", "GRU", "SVDF", "Attention")


class QuantizationNoiseModel:
    """Predicts the noise in one model, from its constants and the magnitudes of its recorded `activations`."""

    def __init__(self, activations: Activations) -> None:
        self._activations = activations
        self._activation_graph = activations.activation_graph
        self._graph = self._activation_graph.graph
        self._constants = load_quantized_constants(self._activation_graph)
        self._get_mean_square = cache(self._compute_mean_square)

    def estimate_max_variance(
        self, nodes: Sequence[Node], layer: TensorId, sample: int, input_variances: Mapping[TensorId, float]
    ) -> float:
        """Return the estimated noise variance in `layer` before its own rounding, times the square of NOISE_MARGIN.

        `nodes` compute `layer`, in topological order. `input_variances` has the noise in the tensors they start from.
        """
        variances = dict(input_variances)
        layer_representations = self._activation_graph.list_representations(layer)
        for node in nodes:
            if self._activation_graph.input_dependent_tensors.isdisjoint(node.outputs):
                continue
            variance = self._propagate_variance(node, variances, sample)
            for output in node.outputs:
                variances[output] = variance
                quantization = self._graph.get_quantization(output)
                is_requantized = quantization != self._graph.get_quantization(node.get_input(0))
                if quantization and is_requantized and output not in layer_representations:
                    variances[output] += compute_rounding_variance(float(np.max(quantization.scale)))
        return thresholds.NOISE_MARGIN**2 * variances.get(layer, 0)

    def _compute_mean_square(self, tensor: TensorId, sample: int) -> float:
        layer = self._activation_graph.get_layer(tensor)
        if layer not in self._activations or self._activations.infos[layer].dtype.kind == "O":
            return 0
        values = self._activations.get_dequantized_values(layer, sample)
        return float(np.mean(np.square(values, dtype=np.float64))) if values.size else 0

    def _propagate_variance(self, node: Node, variances: Mapping[TensorId, float], sample: int) -> float:
        """Return the noise variance in the result of `node`, given the `variances` of its operands."""
        constants = self._constants.get(node, [])
        if node.canonical_op in WEIGHTED_OPS and constants and len(constants[0].shape) > 1:
            weights, *biases = constants
            bias_variance = sum(bias.noise_variance for bias in biases)
            return self._propagate_through_weights(node, weights, variances, sample) + bias_variance

        noisy_operands = [operand for operand in node.inputs if variances.get(operand)]
        if not noisy_operands and not constants:
            return 0
        if node.canonical_op in _ABSOLUTE_ERROR_PRESERVING_OPS:
            operand_variance = sum(variances[operand] for operand in noisy_operands)
            return operand_variance + sum(constant.noise_variance for constant in constants)

        noise_to_signal = 0.0
        for operand in noisy_operands:
            noise_to_signal += variances[operand] / (self._get_mean_square(operand, sample) or math.inf)
        for constant in constants:
            noise_to_signal += constant.noise_variance / (constant.mean_square or math.inf)
        if any(substring in node.op for substring in _COMPOSITE_OP_SUBSTRINGS):
            noise_to_signal *= thresholds.INTERNAL_ROUNDING_COUNT
        return noise_to_signal * self._get_mean_square(node.outputs[0], sample)

    def _propagate_through_weights(
        self, node: Node, weights: QuantizedConstant, variances: Mapping[TensorId, float], sample: int
    ) -> float:
        """Return the noise variance in the result of a convolution or a matrix product, without its bias."""
        operand = next(tensor for tensor in node.inputs if tensor in self._activation_graph.input_dependent_tensors)
        producer = self._graph.producers.get(operand)
        has_unscaled_result = False
        if producer and producer.op == "DynamicQuantizeLinear":
            operand = producer.inputs[0]
            has_unscaled_result = node.op in ("MatMulInteger", "ConvInteger")
        layer = self._activation_graph.get_layer(operand)
        if layer not in self._activations:
            return 0

        operand_variance = variances.get(operand, 0)
        is_dynamically_quantized = not self._activations.infos[layer].quantization and not weights.is_dequantized
        if is_dynamically_quantized:
            operand_variance += compute_rounding_variance(self._compute_dynamic_step(node, layer, sample))
        fan_in = _compute_fan_in(self._graph, node, weights.shape)
        margin = weights.compute_variance_margin(channel_count=math.prod(weights.shape) // fan_in)
        variance_from_weights = self._get_mean_square(operand, sample) * weights.noise_variance * margin
        variance_from_operand = operand_variance * weights.mean_square
        variance = fan_in * (variance_from_weights + variance_from_operand)
        if has_unscaled_result:  # the result is in units of the operand's scale, which a later Mul applies
            variance /= self._compute_dynamic_step(node, layer, sample) ** 2 or math.inf
        return variance

    def _compute_dynamic_step(self, node: Node, layer: TensorId, sample: int) -> float:
        """Return the step to which the engine quantizes `layer`, the float operand of `node`, at run time."""
        values = self._activations.get_array(layer, sample)
        if not values.size:
            return 0
        if self._graph.format == "onnx":  # asymmetric uint8, with one scale for the tensor
            return float(values.max(initial=0) - values.min(initial=0)) / 255
        return _compute_row_wise_step(values, is_matmul=node.canonical_op in MATMUL_OPS)


def _compute_row_wise_step(values: Array, is_matmul: bool) -> float:
    """Return the RMS of the steps of tflite's symmetric int8, which has a scale for each matrix row or batch item."""
    rows = values.reshape(-1, values.shape[-1]) if is_matmul else values.reshape(len(values), -1)
    max_magnitudes = np.abs(rows).max(axis=1)
    return float(np.sqrt(np.mean(np.square(max_magnitudes)))) / 127


def _compute_fan_in(graph: Graph, node: Node, weight_shape: tuple[int, ...]) -> int:
    """Return the number of products that `node` sums for one result."""
    attributes = graph.get_attributes(node)
    if node.canonical_op in CONVOLUTIONS:
        if node.op == "DEPTHWISE_CONV_2D":
            output_channel_count = weight_shape[-1]
        elif "ConvTranspose" in node.op:
            output_channel_count = weight_shape[1] * attributes.get("group", 1)
        else:
            output_channel_count = weight_shape[0]
        return math.prod(weight_shape) // output_channel_count

    are_weights_left_operand = (
        node.canonical_op in ("MatMul", "Gemm")
        and node.op not in QUANTIZED_WEIGHT_OPERANDS
        and graph.is_input_independent(node.inputs[0])
    )
    if are_weights_left_operand:
        reduction_axis = -2 if attributes.get("transA") or attributes.get("adjX") else -1
    else:
        is_transposed = node.op == "FULLY_CONNECTED" or attributes.get("transB") or attributes.get("adjY")
        reduction_axis = -1 if is_transposed else -2
    return int(attributes.get("K") or weight_shape[reduction_axis])
