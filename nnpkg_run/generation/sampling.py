"""`Distribution`, which draws the random values of one input.

*Boundary values* are values at which the model's behaviour changes, such as a constant that the input is compared
with. A *column* is one index along the last axis. `sample` is the index of the sample within a run; it varies which
edge cases are included in tensors that are too small to hold them all.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from ..tensor.dtypes import Array, DType
from ..tensor.info import StaticShape
from .constraints.boundary_values import COMPARISON_FRACTION
from .constraints.operator_rules import MIN_NONZERO_MAGNITUDE
from .constraints.value_constraint import ValueConstraint

MAX_FREE_INTEGER = 99  # for an unconstrained integer, which may be a count or an index that no rule recognized
_MAX_WORD_LENGTH = 8
_MAX_WORDS_PER_TEXT = 11
# Tensors with at least this many elements contain both bounds of their range. Smaller ones would have too few
# random elements left, which matters most in the first sample because it is often the only one.
_MIN_SIZE_FOR_BOUNDS_FIRST_SAMPLE = 8
_MIN_SIZE_FOR_BOUNDS = 3
_OCTAVE_SPACINGS = (3, 8, 24, 96)  # for each octave of a smooth signal, the elements between its control points
_MAX_CHANNEL_AXIS_SIZE = 4  # an axis this short holds channels, such as RGBA, and is not smoothed


@dataclass(eq=False)
class Distribution:
    """The distribution of one input's values, within `low`..`high` inclusive.

    For a quantized input, all numbers are quantized values.
    """

    dtype: DType
    low: float
    high: float
    constraint: ValueConstraint
    sigma: float | None = None  # the standard deviation of a clipped normal distribution; None for a uniform one
    is_smooth: bool = False  # draw a low-frequency signal instead of independent elements
    boundary_values: tuple[float | str, ...] = ()  # values that replace some of the random elements
    boundary_fraction: float = 0  # the fraction of elements that they replace
    columns: dict[int, Distribution] = field(default_factory=dict)  # columns that have their own distribution

    def draw_array(self, shape: StaticShape, rng: np.random.Generator, sample: int) -> Array:
        constraint = self.constraint
        if constraint.exact_values is not None:
            return constraint.exact_values.astype(self.dtype.dtype).reshape(shape)
        if self.dtype is DType.STRING:
            values = self._draw_strings(shape, rng)
        else:
            values = self._draw_numbers(shape, rng, sample)
        if self.boundary_values and values.size and not constraint.boundary_values.is_vocabulary:
            self._insert_boundary_values(values, rng, sample)
        if constraint.is_sorted and shape and values.size and self.dtype.kind in "iuf":
            self._make_rows_ascending(values, rng)
        if constraint.mask_value is not None and self.low <= constraint.mask_value <= self.high:
            np.atleast_1d(values)[..., :1] = constraint.mask_value
        for index, column in self.columns.items():
            values[..., index] = column.draw_array(shape[:-1], rng, sample)
        return values

    @property
    def _is_continuous(self) -> bool:
        return self.dtype.kind == "f" and not self.constraint.is_integral

    def _draw_numbers(self, shape: StaticShape, rng: np.random.Generator, sample: int) -> Array:
        if self.low == self.high:  # avoids the float64 temporaries of uniform sampling
            return np.full(shape, self.low, self.dtype.dtype)
        if self.is_smooth and all(shape):
            values = self._draw_smooth_signal(shape, rng)
        else:
            values = self._draw_noise(math.prod(shape), rng)
        self._insert_edge_cases(values, rng, sample)
        self._replace_excluded_values(values)
        return values.reshape(shape).astype(self.dtype.dtype, copy=False)

    def _draw_noise(self, count: int, rng: np.random.Generator) -> Array:
        if not self._is_continuous:
            integer_dtype = {"f": np.int64, "b": np.uint8}.get(self.dtype.kind, self.dtype.dtype)
            return rng.integers(int(self.low), int(self.high), count, integer_dtype, endpoint=True)
        values: Array
        if self.sigma:
            values = rng.standard_normal(count, np.float64 if self.dtype is DType.FLOAT64 else np.float32)
            values *= self.sigma
        else:
            fractions = rng.random(count)
            values = self.low * (1 - fractions) + self.high * fractions  # `high - low` could overflow
        return np.clip(values, self.low, self.high, out=values)

    def _draw_smooth_signal(self, shape: StaticShape, rng: np.random.Generator) -> Array:
        """Return a flat array of fractal noise. As in images and audio, lower frequencies have larger amplitudes."""
        amplitude_exponent = rng.uniform(0.5, 1)
        octaves = [_draw_octave(shape, spacing, rng) * spacing**amplitude_exponent for spacing in _OCTAVE_SPACINGS]
        signal = np.ravel(sum(octaves))
        # Two standard deviations on either side of the mean fill the range.
        fractions = 0.5 + (signal - signal.mean()) / (4 * signal.std() or 1)
        values: Array = self.low + (self.high - self.low) * np.clip(fractions, 0, 1)
        return values if self.dtype.kind == "f" else np.rint(values)

    def _insert_edge_cases(self, values: Array, rng: np.random.Generator, sample: int) -> None:
        """Write both bounds, or else both signs, into the flat array `values`.

        These expose bugs, and random sampling may miss them. A small uniform tensor gets one bound per sample.
        """
        min_size = _MIN_SIZE_FOR_BOUNDS if sample else _MIN_SIZE_FOR_BOUNDS_FIRST_SAMPLE
        if self.dtype is DType.BOOL:
            min_size = 2
        if values.size >= min_size:
            low_index = rng.integers(values.size)
            high_index = low_index - rng.integers(1, values.size)  # any other element; a negative index wraps around
            values[low_index] = self.low
            values[high_index] = self.high
        elif self.sigma:
            has_one_sign = abs(np.sign(values).sum()) == values.size
            if values.size > 1 and has_one_sign:
                values[rng.integers(values.size)] *= -1
        elif sample in (1, 2) and values.size:
            values[0] = self.high if sample == 1 else self.low

    def _replace_excluded_values(self, values: Array) -> None:
        """Move the elements that are at or near an excluded value away from it, upward if the range allows."""
        margin = MIN_NONZERO_MAGNITUDE if self._is_continuous else 1
        for excluded in self.constraint.excluded:
            replacement = excluded + margin if excluded + margin <= self.high else excluded - margin
            values[(values > excluded - margin) & (values < excluded + margin)] = max(replacement, self.low)

    def _insert_boundary_values(self, values: Array, rng: np.random.Generator, sample: int) -> None:
        boundary_values = np.array(self.boundary_values, values.dtype)
        flat_values = values.reshape(-1)
        is_mostly_random = self.boundary_fraction <= COMPARISON_FRACTION
        if values.size == 1 and is_mostly_random:
            # A scalar cycles through the boundary values, sample by sample, and stays random in the second sample.
            phase = sample % (boundary_values.size + 1)
            if phase != 1:
                flat_values[0] = boundary_values[max(phase - 1, 0)]
            return
        indices = np.arange(values.size).reshape(np.atleast_1d(values).shape)
        if is_mostly_random and np.size(indices, -1) > 2:
            indices = indices[..., 1:]  # a boundary value may be the padding id, and no row may be all padding
        min_count = min(boundary_values.size, indices.size // 2)
        count = max(rng.binomial(indices.size, self.boundary_fraction), min_count)
        replacements = np.resize(rng.permutation(boundary_values), count)
        flat_values[rng.permutation(indices.ravel())[:count]] = replacements

    def _make_rows_ascending(self, values: Array, rng: np.random.Generator) -> None:
        """Sort each row of `values`, after redrawing it without duplicates if the range has enough integers."""
        row_length = values.shape[-1]
        integer_count = int(self.high) - int(self.low) + 1
        if row_length <= integer_count < 2**31:
            for row in values.reshape(-1, row_length):
                row[:] = int(self.low) + rng.choice(integer_count, row_length, replace=False)
        values.sort()

    def _draw_strings(self, shape: StaticShape, rng: np.random.Generator) -> Array:
        count = math.prod(shape)
        if self.boundary_values and self.constraint.boundary_values.is_vocabulary:
            words = [str(word) for word in self.boundary_values]
            # A quarter of the words are capitalized, to exercise case folding.
            vocabulary = np.array(words * 3 + [word.title() for word in words], object)
            word_counts = rng.integers(2, _MAX_WORDS_PER_TEXT + 1, count)
            strings = [" ".join(rng.choice(vocabulary, word_count)) for word_count in word_counts]
        elif self.high < MAX_FREE_INTEGER:  # a narrowed range means that the model parses its strings as numbers
            strings = rng.integers(int(self.low), int(self.high), count, endpoint=True).astype(str).tolist()
        else:
            code_points = rng.integers(ord("a"), ord("z"), (count, _MAX_WORD_LENGTH), np.uint32, endpoint=True)
            words = code_points.view(f"U{_MAX_WORD_LENGTH}").ravel().tolist()
            lengths = rng.integers(1, _MAX_WORD_LENGTH + 1, count).tolist()
            strings = [word[:length] for word, length in zip(words, lengths)]
        return np.array(strings, object).reshape(shape)


def _draw_octave(shape: StaticShape, spacing: int, rng: np.random.Generator) -> Array:
    """Return an array of `shape` that interpolates linearly between random points about `spacing` elements apart."""
    grid_shape = [size if size <= _MAX_CHANNEL_AXIS_SIZE else size // spacing + 2 for size in shape]
    values: Array = np.asarray(rng.random(grid_shape, np.float32))
    for axis in reversed(range(len(shape))):
        if grid_shape[axis] != shape[axis]:
            positions = np.linspace(0, grid_shape[axis] - 1, shape[axis], dtype=np.float32)
            left = values.take(np.floor(positions).astype(int), axis)
            right = values.take(np.ceil(positions).astype(int), axis)
            trailing_axes = [1] * (len(shape) - axis - 1)
            values = left + (right - left) * (positions % 1).reshape(-1, *trailing_axes)
    return values
