"""Choose the parameters of the elementwise test for one sample of a tensor.

No single atol suits both a probability of 0.0001 and a box that is 600 pixels wide. So unless the user sets atol, it
is adapted to the expected values:

- Probabilities get a tighter test, which is mostly relative.
- A sparse tensor of small values gets at least the rounding error of float32.
- Any other tensor gets an allowance for cancellation: a small result of large terms keeps their rounding error. The
  allowance is a fraction of the tensor's typical magnitude.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from ..tensor.blocks import Block, iter_blocks
from ..tensor.dtypes import Array
from ..tensor.info import StaticShape
from .block_pair import BlockReader
from .elementwise import ElementTolerance
from .metrics import ErrorStatistics
from .tolerance import FLOAT32_ROUNDING_ERROR, FLOAT32_RTOL, TensorTolerance

_HALF_ROUNDING_ERROR = 100 * FLOAT32_ROUNDING_ERROR  # its counterpart for float16 and bfloat16
# A probability's relative error equals the absolute error of its logit, which is about rtol * |logit|.
_TYPICAL_LOGIT_MAGNITUDE = 8
# Of two class probabilities, one is often computed as 1 - p, which loses the precision of small values.
_MIN_CLASS_COUNT = 3

_FLOAT32_CANCELLATION_FRACTION = 1e-4  # of the typical magnitude; half precision uses its default rtol instead
_MAX_SAMPLED_VALUES = 1 << 16  # limits the cost of the sort that finds the typical magnitude
# A small tensor has no reliable typical magnitude: it may hold one box, its score and its class id.
_SMALL_TENSOR_SIZE = 48
_MAX_SMALL_TENSOR_MAGNITUDE = 10
_MIN_SLICE_SIZE = 8  # with fewer elements, the mean magnitude of a slice is not reliable

# A sample within 1% of atol is left to the full test, since rounding could decide its result.
_CLEAR_PASS_MARGIN = 0.99


@dataclass(frozen=True)
class _ValueSummary:
    """Statistics of the finite expected values."""

    total: float
    zero_count: int
    min_positive: float
    # The upper quartile of the distinct magnitudes. A mask's huge fill value thus counts only once.
    typical_magnitude: float


def choose_element_tolerance(
    tolerance: TensorTolerance, statistics: ErrorStatistics, read_expected: BlockReader, shape: StaticShape
) -> ElementTolerance:
    """Return the elementwise test for the sample that `statistics` describes.

    The expected tensor is read again only if adapting the test could change the result.
    """
    max_magnitude = statistics.max_expected_magnitude
    base = ElementTolerance(rtol=tolerance.rtol, atol=tolerance.compute_atol(max_magnitude))
    if tolerance.atol is not None or not statistics.max_absolute.error:
        return base
    is_in_unit_range = _is_in_unit_range(tolerance, statistics.expected_min, statistics.expected_max)
    if is_in_unit_range and statistics.expected_min > 0 and statistics.max_relative.error <= tolerance.rtol:
        return base
    if not is_in_unit_range and statistics.required_atol <= base.atol:
        return base

    summary = _summarize_values(read_expected, shape)
    if is_in_unit_range and (adapted := _adapt_to_probabilities(base, tolerance, statistics, summary, shape)):
        return adapted
    is_sparse = 2 * summary.zero_count >= statistics.size
    if is_sparse and max_magnitude < 1:  # the few nonzero values do not show the scale of the computation
        return replace(base, atol=max(base.atol, _get_rounding_error(tolerance) + tolerance.steps_atol))
    return replace(
        base,
        read_cancellation_atol=_make_cancellation_atol_reader(tolerance, summary, read_expected, shape),
        is_cancellation_limited=not _is_half_precision(tolerance),
    )


def are_samples_clearly_close(
    tolerance: TensorTolerance, expected_minima: Array, expected_maxima: Array, required_atols: Array
) -> bool:
    """Return True if every sample passes any test that `choose_element_tolerance` could return for it.

    Each array has one value for each sample.
    """
    max_magnitudes = np.maximum(expected_maxima, -expected_minima)
    atols = np.array([tolerance.compute_atol(magnitude) for magnitude in max_magnitudes.tolist()])
    if tolerance.atol is None:  # the adapted atol of probabilities can be arbitrarily small
        atols[_is_in_unit_range(tolerance, expected_minima, expected_maxima)] = 0
    return bool((required_atols <= _CLEAR_PASS_MARGIN * atols).all())


def _is_in_unit_range(tolerance: TensorTolerance, minimum: Any, maximum: Any) -> Any:
    """Return whether `minimum` and `maximum`, numbers or arrays, lie in [0, 1] widened by the default rtol."""
    return (-tolerance.default_rtol <= minimum) & (maximum <= 1 + tolerance.default_rtol)


def _is_half_precision(tolerance: TensorTolerance) -> bool:
    return tolerance.default_rtol > FLOAT32_RTOL


def _get_rounding_error(tolerance: TensorTolerance) -> float:
    return _HALF_ROUNDING_ERROR if _is_half_precision(tolerance) else FLOAT32_ROUNDING_ERROR


def _adapt_to_probabilities(
    base: ElementTolerance,
    tolerance: TensorTolerance,
    statistics: ErrorStatistics,
    summary: _ValueSummary,
    shape: StaticShape,
) -> ElementTolerance | None:
    """Return `base` adapted to expected values in [0, 1], or None if they do not appear to be probabilities."""
    is_half_precision = _is_half_precision(tolerance)
    rounding_error = _get_rounding_error(tolerance)
    error_at_max_magnitude = tolerance.default_rtol * statistics.max_expected_magnitude
    is_normalized = statistics.expected_min >= 0 and _is_sum_of_distributions(
        summary.total, shape, tolerance.default_rtol
    )
    is_strict = is_normalized and not is_half_precision
    if is_strict:
        # Expected values that were rounded, as in a text file, have no precision below their smallest positive value.
        atol = min(rounding_error, summary.min_positive / 2)
    elif tolerance.is_probability:
        atol = rounding_error  # sigmoid kernels are accurate only to the rounding error of values near 1
    elif statistics.expected_min > 0:
        atol = min(rounding_error, error_at_max_magnitude)
    else:
        return None

    rtol = base.rtol
    if is_half_precision and tolerance.is_probability and "rtol" not in tolerance.applied_settings:
        rtol *= _TYPICAL_LOGIT_MAGNITUDE
    return ElementTolerance(
        rtol=rtol,
        atol=atol + tolerance.steps_atol,
        logit_rtol=tolerance.default_rtol,
        max_logit_allowance=error_at_max_magnitude,
        is_strict=is_strict,
    )


def _is_sum_of_distributions(total: float, shape: StaticShape, rtol: float) -> bool:
    """Return True if `total` is the sum of a tensor that is normalized along one axis, or over its trailing axes."""
    class_counts = {*shape, *(math.prod(shape[axis:]) for axis in range(len(shape)))}
    row_counts = [math.prod(shape) // count for count in class_counts if count >= _MIN_CLASS_COUNT]
    return any(abs(total - row_count) <= rtol * row_count for row_count in row_counts)


def _make_cancellation_atol_reader(
    tolerance: TensorTolerance, summary: _ValueSummary, read_expected: BlockReader, shape: StaticShape
) -> BlockReader:
    """Return a function that computes the cancellation atol of each element of a block.

    The typical magnitude is lowered to that of the element's own row or channel, because one tensor may hold large box
    coordinates beside small scores.
    """
    fraction = tolerance.default_rtol if _is_half_precision(tolerance) else _FLOAT32_CANCELLATION_FRACTION
    typical_magnitude = summary.typical_magnitude
    if math.prod(shape) < _SMALL_TENSOR_SIZE:
        typical_magnitude = min(typical_magnitude, _MAX_SMALL_TENSOR_MAGNITUDE)
    magnitudes = [np.array(typical_magnitude), *_compute_slice_magnitudes(read_expected, shape)]
    atol_limits = [np.broadcast_to(fraction * magnitude, shape) for magnitude in magnitudes]

    def read_atol(block: Block) -> Array:
        atols = reduce(np.minimum, (limit[block] for limit in atol_limits))
        return np.asarray(atols + tolerance.steps_atol)

    return read_atol


def _compute_slice_magnitudes(read_expected: BlockReader, shape: StaticShape) -> list[Array]:
    """Return, for each axis, twice the mean magnitude of the slice at each index, broadcastable to `shape`.

    Axes of size 1, and axes whose slices have fewer than _MIN_SLICE_SIZE elements, are omitted.
    """
    size = math.prod(shape)
    all_axes = range(len(shape))
    totals_by_axis = {
        axis: np.zeros([shape[axis] if other == axis else 1 for other in all_axes])
        for axis in all_axes
        if 1 < shape[axis] <= size // _MIN_SLICE_SIZE
    }
    for block in iter_blocks(shape):
        slices = _convert_to_slices(block, len(shape))
        magnitudes = np.nan_to_num(np.abs(read_expected(slices), dtype=np.float64), posinf=0)
        for axis, totals in totals_by_axis.items():
            other_axes = tuple(other for other in all_axes if other != axis)
            totals.ravel()[slices[axis]] += magnitudes.sum(other_axes)
    return [2 * totals * totals.size / size for totals in totals_by_axis.values()]


def _convert_to_slices(block: Block, rank: int) -> tuple[slice, ...]:
    """Return `block` as one slice for each axis, so that indexing with it keeps every axis."""
    slices = [slice(index, index + 1) if isinstance(index, int) else index for index in block if index is not ...]
    return (*slices, *[slice(None)] * (rank - len(slices)))


def _summarize_values(read_expected: BlockReader, shape: StaticShape) -> _ValueSummary:
    total = 0.0
    zero_count = 0
    min_positive = math.inf
    sampled_magnitudes = [np.zeros(1)]  # not empty, even if no value is finite
    stride = math.prod(shape) // _MAX_SAMPLED_VALUES + 1
    for block in iter_blocks(shape):
        values = np.ravel(read_expected(block))
        values = values[np.isfinite(values)].astype(np.float64)
        total += float(values.sum())
        zero_count += int(np.count_nonzero(values == 0))
        min_positive = min(min_positive, float(values.min(initial=math.inf, where=values > 0)))
        sampled_magnitudes.append(np.abs(values[::stride]))
    distinct_magnitudes = np.unique(np.concatenate(sampled_magnitudes))
    upper_quartile = float(distinct_magnitudes[(distinct_magnitudes.size - 1) * 3 // 4])
    return _ValueSummary(
        total=total, zero_count=zero_count, min_positive=min_positive, typical_magnitude=upper_quartile
    )
