"""Prepare one block of an actual tensor and of its expected tensor for arithmetic.

A block is a slice of a tensor that fits in the CPU cache (see `tensor.blocks`). Tensors are compared block by block,
so a tensor in a file is never loaded whole.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from ..tensor.blocks import Block
from ..tensor.dtypes import Array

type BlockReader = Callable[[Block], Array]  # returns the values of one block, in the units in which they are compared

# Outside this range of magnitudes, a sum of squares could underflow or overflow in float32.
_MIN_SAFE_MAGNITUDE = 1e-15
_MAX_SAFE_MAGNITUDE = 1e15


class BlockPair:
    """The same block of both tensors, flattened.

    `raw_actual` and `raw_expected` are the values as read. `actual` and `expected` are those values minus
    `zero_point`, in a float type that can hold their squares, and zero wherever either side is NaN or infinite.
    """

    def __init__(self, actual: Array, expected: Array, zero_point: float = 0) -> None:
        self.raw_actual = actual = actual.ravel()
        self.raw_expected = expected = expected.ravel()
        self.are_integers = "f" not in (actual.dtype.kind, expected.dtype.kind)
        # Identical blocks are common, and need far less work. Most other blocks differ in their first element.
        self.are_equal = actual.dtype == expected.dtype and actual[0] == expected[0] and (actual == expected).all()

        needs_float64 = self.are_integers or max(actual.itemsize, expected.itemsize) > 4
        float_type = np.float64 if needs_float64 else np.float32
        self.expected: Array = expected.astype(float_type, copy=False)
        self.actual: Array = self.expected if self.are_equal else actual.astype(float_type, copy=False)
        if zero_point:
            self.actual = self.actual - zero_point
            self.expected = self.expected - zero_point

        self.both_nan_count = 0
        self.nonfinite_mismatch_count = 0
        self.unexpected_nonfinite_count = 0
        self.first_nonfinite_mismatch_index = 0
        self._update_extremes()
        if not all(map(math.isfinite, (self.expected_min, self.expected_max, self.actual_min, self.actual_max))):
            self._mask_nonfinite_elements()
            self._update_extremes()

        if not self._has_safe_magnitudes():
            wider_type = np.longdouble if needs_float64 else np.float64
            self.actual = self.actual.astype(wider_type)
            self.expected = self.expected.astype(wider_type)

    def _update_extremes(self) -> None:
        self.expected_min, self.expected_max = _find_min_and_max(self.expected)
        if self.are_equal:
            self.actual_min = self.expected_min
            self.actual_max = self.expected_max
        else:
            self.actual_min, self.actual_max = _find_min_and_max(self.actual)

    def _mask_nonfinite_elements(self) -> None:
        """Count the elements that are NaN or infinite on either side, and set them to zero on both."""
        is_actual_finite = np.isfinite(self.actual)
        both_finite = is_actual_finite & np.isfinite(self.expected)
        both_nan = np.isnan(self.actual) & np.isnan(self.expected)
        is_mismatch = ~(both_finite | both_nan | (self.actual == self.expected))
        self.both_nan_count = int(np.count_nonzero(both_nan))
        self.nonfinite_mismatch_count = int(np.count_nonzero(is_mismatch))
        self.unexpected_nonfinite_count = int(np.count_nonzero(is_mismatch & ~is_actual_finite))
        self.first_nonfinite_mismatch_index = int(is_mismatch.argmax())
        self.actual = np.where(both_finite, self.actual, 0)
        self.expected = np.where(both_finite, self.expected, 0)

    def _has_safe_magnitudes(self) -> bool:
        magnitudes = max(self.expected_max, -self.expected_min), max(self.actual_max, -self.actual_min)
        return all(magnitude == 0 or _MIN_SAFE_MAGNITUDE < magnitude < _MAX_SAFE_MAGNITUDE for magnitude in magnitudes)

    @cached_property
    def absolute_errors(self) -> Array:
        """`|actual - expected|`. For integers it is exact, and has an integer type."""
        if self.are_integers:
            return _compute_integer_distance(self.raw_actual, self.raw_expected)
        errors: Array = self.actual - self.expected
        return np.abs(errors, out=errors)


def _find_min_and_max(values: Array) -> tuple[float, float]:
    """Return the minimum and the maximum of `values`, which are NaN if any value is."""
    # argmin and argmax have a lower call overhead than min and max, which dominates for small tensors.
    return values.item(values.argmin()), values.item(values.argmax())


def _compute_integer_distance(actual: Array, expected: Array) -> Array:
    """Return `|actual - expected|` for integer arrays, without overflow or rounding."""
    if np.result_type(actual, expected).kind == "f":  # int64 and uint64 have no common integer type
        return np.asarray(abs(actual.astype(object) - expected.astype(object)))
    larger = np.maximum(actual, expected)
    smaller = np.minimum(actual, expected)
    unsigned_type = f"u{larger.itemsize}"  # it can hold any larger value minus any smaller one
    return np.asarray(larger.view(unsigned_type) - smaller.view(unsigned_type))
