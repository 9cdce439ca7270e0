"""Choosing the distribution of an input's values, given the constraint that the graph imposes on it.

By default, the distribution is as wide as the constraint allows. Two things make it narrower:

- A *narrowing level* from 1 to 4, used to retry after the engine has rejected wider values. 0 means no narrowing.
- A `SubRange`, used to search for samples that take new branches or do not saturate the outputs.

*Boundary values* are values at which the model's behaviour changes, such as a constant that the input is compared
with. They are mixed into the random values.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..tensor.dtypes import DType
from ..tensor.info import StaticShape, TensorInfo
from ..tensor.quantize import quantize
from .constraints.boundary_values import COMPARISON_FRACTION
from .constraints.value_constraint import ValueConstraint
from .sampling import MAX_FREE_INTEGER, Distribution

type Interval = tuple[float, float]


class _NarrowedRanges(NamedTuple):
    floats: Interval
    integers: Interval  # relative to the constraint's lower bound, or to 0 if it has none


_RANGES_BY_NARROWING_LEVEL = {
    1: _NarrowedRanges(floats=(-1.0, 1.0), integers=(0, 9)),
    2: _NarrowedRanges(floats=(0.0, 1.0), integers=(0, 1)),
    3: _NarrowedRanges(floats=(1.0, 1.0), integers=(1, 1)),
    4: _NarrowedRanges(floats=(1.0, 1.0), integers=(0, 0)),
}

_SIGMAS = (2.5, 0.5, 3.0, 0.05)  # samples cycle through these; above 3, real networks begin to overflow
_WIDE_FLOAT_BOUND = 8.0  # for the sigmas above 1: beyond where Relu6, HardSwish and Sigmoid saturate
_MIN_SIGMA_FRACTION = 1 / 40  # of the range that the graph quantizes a float to: 6 quantization steps at 8 bits
_BOUND_TOLERANCE = 1e-6  # absorbs the rounding error of an integer bound that was propagated through arithmetic
_EXCLUDED_TOLERANCE = 1e-3  # the same, for an excluded value

_SUB_RANGE_WIDTHS = (1, 0.5, 0.2, 0.05)  # as fractions of the full range
_MIN_SUB_RANGE_STEPS = 8  # in quantization steps; with fewer, the input would be nearly constant
# Magnitudes that bound the sub-ranges of an unbounded float. 1.0 (normalized data) has twice the weight.
_TYPICAL_MAGNITUDES = (1.0, 4.0, 1.0, 8.0)
_EXTREME_MAGNITUDES = (64.0, 255.0, 1e4)

_MAX_SMALL_TENSOR_SIZE = 64  # up to this many elements, random values may all fall on one side of a threshold
_MAX_SMALL_RANGE_WIDTH = 16  # a wider bounded range, such as token ids, needs most elements to cover it
_SPARSE_BOUNDARY_FRACTION = 0.15  # for tensors or ranges above those two limits
_VALUES_PER_MISSING_VALUE = 6  # keeps missing values a minority of the boundary values
_THRESHOLD_OFFSETS = (0.4, 0.02)  # far from and close to a threshold, as fractions of the gap to the next one


@dataclass(frozen=True)
class SubRange:
    """One candidate in the search for informative samples: a part of each input's range, at a random offset."""

    index: int  # the candidate's index, which determines the width, the sign and whether the signal is smooth
    is_out_of_distribution: bool  # allow values far outside the range that networks are trained on
    max_dynamic_size: int = 1  # if above 1, enlarge dynamic dimensions up to this many rows or sequence positions
    position: float = 0.5  # the offset within the full range, from 0 (lowest) to 1 (highest)
    selector: float = 0  # in [0, 1); selects among alternatives, such as the magnitudes of an unbounded float

    def draw_for_input(self, entropy: list[int], input_index: int) -> SubRange:
        """Return a copy with a random `position` and `selector`, seeded by `entropy` and `input_index`."""
        position, selector = np.random.default_rng([*entropy, 2, input_index]).random(2).tolist()
        return replace(self, position=position, selector=selector)


def quantize_constraint(constraint: ValueConstraint, info: TensorInfo, shape: StaticShape) -> ValueConstraint:
    """Convert a constraint on dequantized values to one on quantized values, if the input `info` is quantized."""
    if not info.quantization or not math.prod(shape):
        return constraint
    scale = np.ravel(info.quantization.scale)
    zero_point = np.ravel(info.quantization.zero_point)
    quantized = replace(constraint, exact_values=None).invert_affine(scale, -scale * zero_point)
    if constraint.exact_values is not None:
        exact_values = quantize(constraint.exact_values.reshape(shape), info.quantization, info.dtype.dtype)
        quantized = replace(quantized, exact_values=exact_values)
    if quantized.mask_value:
        quantized = replace(quantized, mask_value=round(quantized.mask_value))
    return quantized


def choose_distribution(
    info: TensorInfo,
    shape: StaticShape,
    constraint: ValueConstraint,
    sample: int,
    narrowing_level: int,
    sub_range: SubRange | None,
) -> Distribution:
    """Return a distribution for the input `info` that satisfies `constraint`, in sample number `sample`."""
    # Per-column constraints refer to the last axis as the graph sees it, which a layout conversion may move.
    if constraint.columns and (info.layout or not shape or max(constraint.columns) >= shape[-1]):
        constraint = constraint.merge_columns()
    common = constraint.drop_columns()
    distribution = _choose_base_distribution(info, common, sample, narrowing_level)
    if sub_range and not narrowing_level and _is_signal(info, common):
        distribution = _apply_sub_range(distribution, sub_range)
    # Narrowing keeps only the boundary values that the graph is likely to require, such as categories.
    fraction = common.boundary_values.fraction
    if fraction and (not narrowing_level or fraction > COMPARISON_FRACTION):
        _add_boundary_values(distribution, math.prod(shape), sub_range)
    for index in sorted(constraint.columns):
        column = constraint.get_column(index)
        distribution.columns[index] = choose_distribution(info, shape[:-1], column, sample, narrowing_level, sub_range)
    return distribution


def _choose_base_distribution(
    info: TensorInfo, constraint: ValueConstraint, sample: int, narrowing_level: int
) -> Distribution:
    type_min, type_max = (0, MAX_FREE_INTEGER) if info.dtype is DType.STRING else info.dtype.limits
    low = min(max(constraint.low, type_min), type_max)
    high = max(min(constraint.high, type_max), type_min)
    if info.dtype.kind == "f" and not (constraint.is_integral and math.ceil(low) <= math.floor(high)):
        constraint = replace(constraint, is_integral=False)  # in case the range contains no integer
        return _choose_float_distribution(info, constraint, (low, high), sample, narrowing_level)
    return _choose_integer_distribution(info, constraint, (low, high), sample, narrowing_level)


def _choose_float_distribution(
    info: TensorInfo, constraint: ValueConstraint, valid_range: Interval, sample: int, narrowing_level: int
) -> Distribution:
    """Return a normal distribution if it fits within `valid_range`, and otherwise a uniform one."""
    sigma = _SIGMAS[sample % len(_SIGMAS)]
    if constraint.quantized_range:
        sigma = max(sigma, _MIN_SIGMA_FRACTION * (constraint.quantized_range[1] - constraint.quantized_range[0]))
    bound = _WIDE_FLOAT_BOUND if 1 < sigma <= max(_SIGMAS) else 4 * sigma
    if narrowing_level:
        preferred_range = _RANGES_BY_NARROWING_LEVEL[narrowing_level].floats
    elif valid_range[0] <= -bound and valid_range[1] >= bound:
        return Distribution(info.dtype, -bound, bound, constraint, sigma)
    elif constraint.is_bounded:
        preferred_range = valid_range
    else:
        preferred_range = (-bound, bound)
    low, high = _clip_range(preferred_range, valid_range)
    return Distribution(info.dtype, low, high, constraint)


def _choose_integer_distribution(
    info: TensorInfo, constraint: ValueConstraint, valid_range: Interval, sample: int, narrowing_level: int
) -> Distribution:
    low, high = valid_range
    # The tolerance applies only to fractional bounds, because a float cannot represent large integers exactly.
    low = math.ceil(low - _BOUND_TOLERANCE) if low % 1 else int(low)
    high = math.floor(high + _BOUND_TOLERANCE) if high % 1 else int(high)
    high = max(low, high)
    excluded = tuple(round(value) for value in constraint.excluded if abs(value - round(value)) < _EXCLUDED_TOLERANCE)
    if narrowing_level and not info.quantization:
        origin = low if math.isfinite(constraint.low) else 0
        low_offset, high_offset = _RANGES_BY_NARROWING_LEVEL[narrowing_level].integers
        preferred_range = (origin + low_offset, origin + high_offset)
    elif constraint.is_bounded or info.quantization or info.dtype.itemsize == 1:
        preferred_range = (low, high)
    else:
        preferred_range = (-MAX_FREE_INTEGER if sample % 2 else 0, MAX_FREE_INTEGER)
    low, high = _clip_range(preferred_range, (low, high))
    return Distribution(info.dtype, low, high, replace(constraint, excluded=excluded))


def _clip_range(preferred_range: Interval, valid_range: Interval) -> Interval:
    """Return the intersection of the ranges. If they do not overlap, first shift `preferred_range` into the other."""
    preferred_low, preferred_high = preferred_range
    valid_low, valid_high = valid_range
    width = preferred_high - preferred_low
    if valid_low >= preferred_high:
        return valid_low, min(valid_high, valid_low + width)
    if valid_high <= preferred_low:
        return max(valid_low, valid_high - width), valid_high
    return max(valid_low, preferred_low), min(valid_high, preferred_high)


def _is_signal(info: TensorInfo, constraint: ValueConstraint) -> bool:
    """Return True if the input holds measurements, such as pixels, and not indices, sizes or a mask."""
    has_signal_type = info.dtype.kind == "f" or bool(info.quantization) or info.dtype in (DType.UINT8, DType.INT8)
    is_structural = (
        constraint.is_integral
        or constraint.determines_size
        or constraint.mask_value is not None
        or constraint.exact_values is not None
    )
    return has_signal_type and not is_structural


def _apply_sub_range(distribution: Distribution, sub_range: SubRange) -> Distribution:
    """Return a uniform or smooth distribution over the part of the full range that `sub_range` selects."""
    dtype = distribution.dtype
    constraint = distribution.constraint
    low = distribution.low
    high = distribution.high
    if dtype.kind == "f" and not constraint.is_bounded:
        magnitudes = _EXTREME_MAGNITUDES if sub_range.is_out_of_distribution else _TYPICAL_MAGNITUDES
        magnitude = magnitudes[int(sub_range.selector * len(magnitudes))]
        is_signed = sub_range.index % 3 != 0
        preferred_range = constraint.quantized_range or (-magnitude if is_signed else 0, magnitude)
        low, high = _clip_range(preferred_range, _get_valid_range(distribution))
    # Each width is used twice in a row: for a smooth signal, and then for noise.
    width = (high - low) * _SUB_RANGE_WIDTHS[sub_range.index // 2 % len(_SUB_RANGE_WIDTHS)]
    start = low + sub_range.position * (high - low - width)
    if dtype.kind != "f":
        width = min(max(round(width), _MIN_SUB_RANGE_STEPS), high - low)
        start = min(round(start), high - width)
    return Distribution(dtype, start, start + width, constraint, is_smooth=sub_range.index % 2 == 0)


def _get_valid_range(distribution: Distribution) -> Interval:
    """Return the range that both the constraint and the type allow."""
    type_min, type_max = distribution.dtype.limits
    return max(distribution.constraint.low, type_min), min(distribution.constraint.high, type_max)


def _add_boundary_values(distribution: Distribution, element_count: int, sub_range: SubRange | None) -> None:
    """Set the boundary values of `distribution` from the points and thresholds of its constraint."""
    constraint = distribution.constraint
    boundaries = constraint.boundary_values
    distribution.boundary_fraction = boundaries.fraction
    if distribution.dtype is DType.STRING:
        strings = (point if isinstance(point, str) else str(int(point)) for point in boundaries.points)
        distribution.boundary_values = tuple(strings)
        return

    is_integral = distribution.dtype.kind != "f" or constraint.is_integral
    is_mostly_random = boundaries.fraction <= COMPARISON_FRACTION
    is_large_tensor = element_count > _MAX_SMALL_TENSOR_SIZE
    is_wide_range = constraint.is_bounded and constraint.high - constraint.low > _MAX_SMALL_RANGE_WIDTH
    if is_mostly_random and (is_large_tensor or is_wide_range):
        distribution.boundary_fraction = _SPARSE_BOUNDARY_FRACTION
    thresholds = sorted(set(boundaries.thresholds))
    if is_mostly_random and is_large_tensor and not is_integral:
        # Random values already fall on both sides of the thresholds in the middle of the range.
        thresholds = [value for value in thresholds if not distribution.low / 2 <= value <= distribution.high / 2]

    values = [point for point in boundaries.points if not isinstance(point, str)]
    values += _list_integers_near(thresholds) if is_integral else _list_floats_near(thresholds)
    low, high = _get_valid_range(distribution)
    values = [value for value in values if low <= value <= high and value not in constraint.excluded]
    values = list(dict.fromkeys(round(value) if is_integral else value for value in values))
    # The missing value is often NaN. Only the search tolerates NaN outputs, by discarding the candidate.
    if sub_range and boundaries.missing_value is not None and not is_integral:
        values += [boundaries.missing_value] * (len(values) // _VALUES_PER_MISSING_VALUE + 1)
    if sub_range and sub_range.is_out_of_distribution and sub_range.index % 2 and values and is_mostly_random:
        # A branch may depend on a mean or a minimum, which crosses the threshold only if all elements do.
        constant = float(values[int(sub_range.selector * len(values))])
        distribution.low = constant
        distribution.high = constant
    else:
        distribution.boundary_values = tuple(values)


def _list_integers_near(thresholds: list[float]) -> list[float]:
    """Return the integers just above, just below and at each threshold.

    The -1 below a threshold of 0 is omitted: graphs test `x < 0` to wrap negative indices, which need no coverage.
    """
    values = []
    for threshold in thresholds:
        for value in (math.floor(threshold) + 1, math.ceil(threshold) - 1, threshold):
            if value % 1 == 0 and (value >= 0 or threshold < 0):
                values.append(value)
    return values


def _list_floats_near(thresholds: list[float]) -> list[float]:
    """Return values on both sides of each of the sorted `thresholds`, but not at it, where engines may disagree."""
    if not thresholds:
        return []
    outer_gap = thresholds[-1] - thresholds[0] or abs(thresholds[0]) or 1
    padded = [thresholds[0] - outer_gap, *thresholds, thresholds[-1] + outer_gap]
    values = []
    for previous, threshold, following in zip(padded, padded[1:], padded[2:]):
        for offset in _THRESHOLD_OFFSETS:
            values += [threshold + offset * (neighbour - threshold) for neighbour in (following, previous)]
    return values
