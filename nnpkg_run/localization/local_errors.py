"""Measuring the local error of each matched layer (intermediate tensor), and the bound that rounding puts on it.

Errors accumulate along a network, so the first layer to differ says little. The local error leaves earlier errors
out. One model, the oracle, is run with every matched layer replaced by the values of the other, the tested model.
Each operator of the oracle then computes the expected result for the operands that the tested operator had.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..comparison.metrics import compute_snr
from ..model.graph import Node, TensorId
from ..model.op_categories import DATA_MOVEMENT_OPS, parse_op_types
from ..model.output_analysis import find_half_precision_tensors
from ..session.activations import ActivationCollector, Activations
from ..tensor.dtypes import Array
from ..tensor.quantize import quantize
from . import thresholds
from .layer_distance import LayerMatch
from .matching import Matches, find_matched_successors
from .noise_model import QuantizationNoiseModel
from .quantized_constants import compute_rounding_variance
from .quantized_range import QuantizedRange, get_quantized_range

_LOOKUP_TABLE_OPS = parse_op_types("Softmax Sigmoid TANH GELU Exp Log LOG_SOFTMAX")
# Outside these limits, a float32 sum of squares may have underflowed or overflowed.
_MIN_FLOAT32_ENERGY = 1e-25
_MAX_FLOAT32_ENERGY = 1e35


@dataclass(frozen=True)
class SampleError:
    """The error of one layer on one sample."""

    rms: float  # of the local error, without what clipping to the quantized range causes
    bound: float  # the largest `rms` that rounding can cause
    local_snr: float  # in dB, with what clipping causes
    cumulative_snr: float  # in dB, against the oracle's unmodified run
    clipped_fraction: float  # of the expected values, outside the quantized range
    range_usage: float  # the fraction of the quantized range that the oracle's unmodified run spans

    @property
    def error_to_bound_ratio(self) -> float:
        if math.isnan(self.bound) or self.rms == math.inf:
            return math.inf
        if not self.rms:
            return 0
        return self.rms / self.bound if self.bound else math.inf


@dataclass(frozen=True, eq=False)
class LocalError:
    """The error of one layer on all samples."""

    value_range: QuantizedRange | None  # None for a layer that is not quantized
    samples: list[SampleError]

    @property
    def error_to_bound_ratio(self) -> float:
        """On the worst sample."""
        return max((sample.error_to_bound_ratio for sample in self.samples), default=0)

    @property
    def is_within_bound(self) -> bool:
        return self.error_to_bound_ratio <= 1

    @property
    def min_cumulative_snr(self) -> float:
        return min(sample.cumulative_snr for sample in self.samples)


@dataclass(frozen=True, eq=False)
class Measurement:
    """The local errors under one set of matches. A layer fails if its local error exceeds its bound."""

    tested: Activations
    expected: Activations  # of the oracle, run on the tested model's values
    matches: Matches
    errors: dict[TensorId, LocalError]  # by tested layer

    @property
    def failing_count(self) -> int:
        return sum(not error.is_within_bound for error in self.errors.values())

    def find_successors(self, layer: TensorId) -> list[TensorId]:
        """Return the nearest measured layers that are computed from `layer`."""
        return find_matched_successors(self.tested.activation_graph, layer, self.errors)

    def has_failing_successors(self, layer: TensorId) -> bool:
        """Return True if a successor of `layer` fails, which suggests that `layer` is mismatched.

        A real fault does not affect the successors, since both models compute them from the same faulty values.
        """
        return any(not self.errors[successor].is_within_bound for successor in self.find_successors(layer))


@dataclass(frozen=True, eq=False)
class _Subgraph:
    """The nodes of one model that compute `layer` from the preceding matched layers."""

    layer: TensorId
    nodes: list[Node]
    input_variances: dict[TensorId, float]  # the rounding noise in its inputs that the other model's inputs lack


class LocalErrorAnalyzer:
    """Measures local errors for any set of matches between two models.

    `tested` and `oracle` are the activations of their unmodified runs. `is_exact` means that the two round in the same
    way, so that the bounds allow no quantization noise.
    """

    def __init__(
        self, tested: Activations, oracle: Activations, oracle_collector: ActivationCollector, is_exact: bool
    ) -> None:
        self.tested = tested
        self.oracle = oracle
        self._oracle_collector = oracle_collector
        self._noise_models = None if is_exact else (QuantizationNoiseModel(tested), QuantizationNoiseModel(oracle))
        self._tested_float16_layers = find_half_precision_tensors(tested.activation_graph.graph)
        self._oracle_float16_layers = find_half_precision_tensors(oracle.activation_graph.graph)
        self._error_cache: dict[tuple[object, ...], LocalError] = {}

    def run_oracle(self, matches: Matches) -> Activations:
        """Return the oracle's activations when its operators read the tested model's values at `matches`."""
        feeders = {
            match.oracle_layer: partial(self._convert_for_oracle, layer, match) for layer, match in matches.items()
        }
        return self._oracle_collector.collect_with_overrides(feeders, self.oracle)

    def measure_errors(self, matches: Matches) -> Measurement:
        expected = self.run_oracle(matches)
        tested_layers = {match.oracle_layer: layer for layer, match in matches.items()}
        errors = {}
        for layer in self.tested.activation_graph.layers:
            match = matches.get(layer)
            if not match or match.oracle_layer not in expected:
                continue
            nodes, inputs = self.tested.activation_graph.find_upstream_nodes([layer], matches)
            oracle_nodes, oracle_inputs = self.oracle.activation_graph.find_upstream_nodes(
                [match.oracle_layer], tested_layers
            )
            substituted = [tested_layers[tensor] for tensor in oracle_inputs if tensor in tested_layers]
            input_matches = {tensor: matches[tensor] for tensor in substituted}
            # Refinement changes few matches at a time, and an error depends only on those around its layer.
            cache_key = (layer, match, *inputs, *input_matches.items())
            if cache_key not in self._error_cache:
                variances, oracle_variances = self._estimate_input_variances(inputs, input_matches)
                subgraph = _Subgraph(layer, nodes, variances)
                oracle_subgraph = _Subgraph(match.oracle_layer, oracle_nodes, oracle_variances)
                with np.errstate(all="ignore"):
                    self._error_cache[cache_key] = self._measure_layer(subgraph, oracle_subgraph, match, expected)
            errors[layer] = self._error_cache[cache_key]
        return Measurement(tested=self.tested, expected=expected, matches=matches, errors=errors)

    def _convert_for_oracle(self, layer: TensorId, match: LayerMatch, sample: int) -> Array:
        """Return the values of the tested `layer` in the layout, type and quantization of its match."""
        info = self.tested.infos[layer]
        oracle_info = self.oracle.infos[match.oracle_layer]
        oracle_shape = self.oracle.shapes[match.oracle_layer][sample]
        if info.dtype == oracle_info.dtype and info.quantization == oracle_info.quantization:
            return match.to_oracle_layout(self.tested.get_array(layer, sample), oracle_shape)
        values = match.to_oracle_layout(self.tested.get_dequantized_values(layer, sample), oracle_shape)
        if oracle_info.quantization:
            return quantize(np.nan_to_num(values), oracle_info.quantization, oracle_info.dtype.dtype)
        return values.astype(oracle_info.dtype.dtype, copy=False)

    def _estimate_input_variances(
        self, inputs: list[TensorId], input_matches: Matches
    ) -> tuple[dict[TensorId, float], dict[TensorId, float]]:
        """Return the noise variances in the inputs of the tested subgraph, and in those of the oracle's.

        The tested subgraph starts from `inputs`, and the oracle's from `input_matches`. Where these differ, roundings
        lie between them. The oracle also rounds again what it takes with another quantization.
        """
        variances = {}
        for layer in inputs:
            if layer not in input_matches:
                value_range = get_quantized_range(self.tested, layer)
                variances[layer] = thresholds.SKIPPED_ROUNDING_COUNT * _compute_range_variance(value_range)
        oracle_variances = {}
        for layer, match in input_matches.items():
            value_range = get_quantized_range(self.tested, layer)
            oracle_range = get_quantized_range(self.oracle, match.oracle_layer)
            variance = 0 if oracle_range == value_range else _compute_range_variance(oracle_range)
            if layer not in inputs:
                variance += thresholds.SKIPPED_ROUNDING_COUNT * _compute_range_variance(value_range)
            oracle_variances[match.oracle_layer] = variance
        return variances, oracle_variances

    def _measure_layer(
        self, subgraph: _Subgraph, oracle_subgraph: _Subgraph, match: LayerMatch, oracle_run: Activations
    ) -> LocalError:
        """Return the local error of `subgraph.layer`. `oracle_run` is the result of `run_oracle`."""
        layer = subgraph.layer
        value_range = get_quantized_range(self.tested, layer)
        oracle_range = get_quantized_range(self.oracle, match.oracle_layer)
        step = max(value_range.step if value_range else 0, oracle_range.step if oracle_range else 0)
        relative_bound = self._get_relative_bound(layer, match, value_range)
        is_before_relu = self.tested.activation_graph.list_fusable_op_types(layer)[:1] in (["Relu"], ["RELU6"])
        samples = []
        for sample, shape in enumerate(self.tested.shapes[layer]):
            actual = self.tested.get_dequantized_values(layer, sample)
            unmodified = match.to_tested_layout(self.oracle.get_dequantized_values(match.oracle_layer, sample), shape)
            masked_actual, unmodified = _clear_shared_special_values(actual, unmodified, value_range)
            cumulative_snr = _measure_snr(masked_actual, unmodified)

            expected = oracle_run.get_dequantized_values(match.oracle_layer, sample)
            if expected.size == actual.size:
                expected = match.to_tested_layout(expected, shape)
            else:  # the shape depends on the substituted values
                expected = np.full(shape, np.nan)
            actual, expected = _clear_shared_special_values(actual, expected, value_range)
            clipped_actual, clipped_expected = _clip_to_ranges(
                actual, expected, value_range, oracle_range, is_before_relu
            )
            error = clipped_actual - clipped_expected
            bound = relative_bound * _compute_rms(clipped_expected) if self.tested.is_real(layer) else 0
            if self._noise_models:
                error = _clear_largest_errors(error, self._compute_ignored_fraction(subgraph, sample))
                noise_variance = sum(
                    model.estimate_max_variance(graph.nodes, graph.layer, sample, graph.input_variances)
                    for model, graph in zip(self._noise_models, (subgraph, oracle_subgraph))
                )
                # Values that a Relu or the range clips are exact, so only the others carry noise.
                noisy_fraction = np.count_nonzero(error) / max(error.size, 1)
                bound += math.hypot(thresholds.KERNEL_ERROR_STEPS * step, math.sqrt(noise_variance * noisy_fraction))
            samples.append(
                SampleError(
                    rms=_compute_rms(error),
                    bound=bound,
                    local_snr=_measure_snr(actual, expected),
                    cumulative_snr=cumulative_snr,
                    clipped_fraction=value_range.compute_clipped_fraction(expected) if value_range else 0,
                    range_usage=value_range.compute_usage(unmodified, is_before_relu) if value_range else 1,
                )
            )
        return LocalError(value_range, samples)

    def _get_relative_bound(self, layer: TensorId, match: LayerMatch, value_range: QuantizedRange | None) -> float:
        """Return the part of the bound that is proportional to the layer's values, as a fraction of their RMS."""
        is_table_op = self.tested.activation_graph.get_canonical_type(layer) in _LOOKUP_TABLE_OPS
        if self._noise_models and is_table_op and value_range and value_range.is_wider_than_8_bits:
            return thresholds.LOOKUP_TABLE_RELATIVE_ERROR
        if layer in self._tested_float16_layers or match.oracle_layer in self._oracle_float16_layers:
            return thresholds.FLOAT16_RELATIVE_ERROR
        return thresholds.FLOAT32_RELATIVE_ERROR

    def _compute_ignored_fraction(self, subgraph: _Subgraph, sample: int) -> float:
        """Return the fraction of results that may have any error, because unmatched layers in `subgraph` saturate.

        The oracle has no counterpart of those layers, so it computes its result without that clipping.
        """
        graph = self.tested.activation_graph
        saturation = 0.0
        for node in subgraph.nodes:
            for layer in node.outputs:
                is_internal = layer != subgraph.layer and layer in self.tested
                if not is_internal or graph.get_canonical_type(layer) in DATA_MOVEMENT_OPS:
                    continue
                if value_range := get_quantized_range(self.tested, layer):
                    saturation += value_range.compute_saturation(self.tested.get_dequantized_values(layer, sample))
        return min(thresholds.IGNORED_RESULTS_PER_CLIPPED_VALUE * saturation, thresholds.MAX_IGNORED_FRACTION)


def _compute_range_variance(value_range: QuantizedRange | None) -> float:
    return compute_rounding_variance(value_range.step) if value_range else 0


def _compute_energy(values: Array) -> float:
    """Return the sum of squares of `values`, or infinity if they include a NaN."""
    flat = np.ravel(values)
    energy = float(flat.dot(flat))
    if not _MIN_FLOAT32_ENERGY < energy < _MAX_FLOAT32_ENERGY:
        energy = float(np.square(flat, dtype=np.float64).sum())
    return math.inf if math.isnan(energy) else energy


def _compute_rms(values: Array) -> float:
    return math.sqrt(_compute_energy(values) / max(values.size, 1))


def _measure_snr(actual: Array, expected: Array) -> float:
    """Return the SNR of `actual` in dB, or minus infinity if either array has a NaN or an infinity."""
    noise_energy = _compute_energy(actual - expected)
    signal_energy = _compute_energy(expected)
    if noise_energy and math.inf in (noise_energy, signal_energy):
        return -math.inf
    return float(compute_snr(signal_energy, noise_energy))


def _clear_shared_special_values(
    actual: Array, expected: Array, value_range: QuantizedRange | None
) -> tuple[Array, Array]:
    """Return both arrays as floats, with zeros where they agree on a NaN, an infinity or a huge attention mask value.

    `value_range` is that of `actual`.
    """
    actual = np.asarray(actual, np.result_type(actual, np.float32))
    expected = np.asarray(expected, np.result_type(expected, np.float32))
    limit = value_range.mask_magnitude if value_range else thresholds.MIN_FLOAT_MASK_MAGNITUDE
    if -limit < min(actual.min(initial=0), expected.min(initial=0)) and expected.max(initial=0) < limit:
        return actual, expected  # the usual case, without the temporary arrays below
    is_special = ~(np.abs(expected) < limit) | (actual < -limit)
    representable = np.clip(expected, value_range.low, value_range.high) if value_range else expected
    is_shared = np.isclose(actual, representable, rtol=thresholds.MASK_RTOL, equal_nan=True)
    is_shared |= np.maximum(actual, expected) <= thresholds.FLOAT16_MASK_VALUE
    if value_range:
        is_shared |= ~np.isfinite(expected)  # a quantized value cannot be NaN or infinite
    is_cleared = is_special & is_shared
    return np.where(is_cleared, 0, actual), np.where(is_cleared, 0, expected)


def _clip_to_ranges(
    actual: Array,
    expected: Array,
    actual_range: QuantizedRange | None,
    expected_range: QuantizedRange | None,
    is_before_relu: bool,
) -> tuple[Array, Array]:
    """Return each array clipped to the range of the other, so that saturation does not count as an error."""
    if actual_range:
        expected = np.clip(expected, actual_range.low, actual_range.high)
    if expected_range:
        actual = np.clip(actual, expected_range.low, expected_range.high)
    if is_before_relu:  # negative values have no effect on the model
        return np.maximum(actual, 0), np.maximum(expected, 0)
    return actual, expected


def _clear_largest_errors(errors: Array, fraction: float) -> Array:
    """Return `errors` with zeros in place of the `fraction` of them that have the largest magnitudes."""
    if not fraction or not errors.size:
        return errors
    magnitudes = np.abs(errors)
    return np.where(magnitudes > np.quantile(magnitudes, 1 - fraction, method="lower"), 0, errors)
