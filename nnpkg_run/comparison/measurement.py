"""Compute the `ErrorStatistics` of an actual tensor against an expected tensor, in one pass over their blocks.

The blocks are processed in order on one thread, so the results do not depend on the machine. A second thread makes it
slower: numpy's calls on a cache-sized block are so short that the threads mostly wait for the GIL.
"""

import math

import numpy as np

from ..tensor.blocks import iter_blocks
from ..tensor.dtypes import Array
from ..tensor.info import StaticShape
from .block_pair import BlockPair, BlockReader
from .metrics import TOP_K, ErrorLocation, ErrorStatistics


def measure_errors(
    read_actual: BlockReader, read_expected: BlockReader, shape: StaticShape, rtol: float, zero_point: float = 0
) -> ErrorStatistics:
    """Return the statistics of two numeric tensors of the same `shape`, except for the top-1 counts.

    `rtol` determines `required_atol`. `zero_point` is subtracted from quantized values, so that their cosine
    similarity and SNR are those of the real values that they represent.
    """
    accumulator = _StatisticsAccumulator(shape, rtol)
    with np.errstate(all="ignore"):
        for block in iter_blocks(shape):
            accumulator.add_block(BlockPair(read_actual(block), read_expected(block), zero_point))
    return accumulator.finalize_statistics()


def measure_string_errors(actual: Array, expected: Array) -> ErrorStatistics:
    """Return the statistics of two string arrays. The first element that differs is recorded with an error of 1."""
    statistics = ErrorStatistics(size=actual.size, top_k=min(TOP_K, actual.size))
    mismatch_indices = np.flatnonzero(actual != expected)
    if mismatch_indices.size:
        index = _convert_flat_index(int(mismatch_indices[0]), actual.shape)
        statistics.max_absolute = ErrorLocation(error=1, index=index, actual=actual[index], expected=expected[index])
    return statistics


def record_top1_matches(
    statistics: ErrorStatistics, read_actual: BlockReader, read_expected: BlockReader, class_axis: int
) -> None:
    """Set the top-1 counts of `statistics` from the argmax along `class_axis`. This reads both tensors whole."""
    is_match = read_actual((...,)).argmax(class_axis) == read_expected((...,)).argmax(class_axis)
    statistics.row_count = is_match.size
    statistics.top1_match_count = int(np.count_nonzero(is_match))


def _convert_flat_index(flat_index: int, shape: StaticShape) -> StaticShape:
    return tuple(map(int, np.unravel_index(flat_index, shape)))


class _TopK:
    """Tracks the flat indices of the TOP_K largest values of a tensor. Of equal values, the lower index is kept."""

    def __init__(self) -> None:
        self._entries: list[tuple[float, int]] = []  # (-value, flat index), sorted, so the largest value is first

    @property
    def indices(self) -> set[int]:
        return {index for _, index in self._entries}

    def add_block(self, values: Array, max_value: float, offset: int) -> None:
        """Add a block's `values`, whose maximum is `max_value` and whose first flat index is `offset`."""
        if len(self._entries) == TOP_K and max_value <= -self._entries[-1][0]:
            return
        count = min(TOP_K, values.size)
        threshold = np.partition(values, -count)[-count]
        indices = np.concatenate([np.flatnonzero(values > threshold), np.flatnonzero(values == threshold)[:count]])
        new_entries = zip((-values[indices]).tolist(), (offset + indices).tolist())
        self._entries = sorted([*self._entries, *new_entries])[:TOP_K]


class _StatisticsAccumulator:
    """Builds the statistics of a tensor from its blocks, which must be added in C order."""

    def __init__(self, shape: StaticShape, rtol: float) -> None:
        self._shape = shape
        self._rtol = rtol
        self._offset = 0  # the flat index of the first element of the current block
        self._statistics = ErrorStatistics()
        self._expected_top_k = _TopK()
        self._actual_top_k = _TopK()

    def add_block(self, block: BlockPair) -> None:
        statistics = self._statistics
        statistics.expected_min = min(statistics.expected_min, block.expected_min)
        statistics.expected_max = max(statistics.expected_max, block.expected_max)
        self._expected_top_k.add_block(block.expected, block.expected_max, self._offset)
        self._actual_top_k.add_block(block.actual, block.actual_max, self._offset)
        self._add_nonfinite_counts(block)
        self._add_errors(block)
        self._offset += block.expected.size

    def finalize_statistics(self) -> ErrorStatistics:
        statistics = self._statistics
        statistics.size = self._offset
        statistics.top_k = len(self._expected_top_k.indices)
        statistics.top_k_count = statistics.top_k
        statistics.top_k_match_count = len(self._expected_top_k.indices & self._actual_top_k.indices)
        return statistics

    def _make_location(self, block: BlockPair, block_index: int, error: float) -> ErrorLocation:
        return ErrorLocation(
            error=error,
            index=_convert_flat_index(self._offset + block_index, self._shape),
            actual=block.raw_actual[block_index].item(),
            expected=block.raw_expected[block_index].item(),
        )

    def _add_nonfinite_counts(self, block: BlockPair) -> None:
        statistics = self._statistics
        statistics.both_nan_count += block.both_nan_count
        statistics.nonfinite_mismatch_count += block.nonfinite_mismatch_count
        statistics.unexpected_nonfinite_count += block.unexpected_nonfinite_count
        if block.nonfinite_mismatch_count and statistics.first_nonfinite_mismatch.index is None:
            index = block.first_nonfinite_mismatch_index
            statistics.first_nonfinite_mismatch = self._make_location(block, index, math.inf)

    def _add_errors(self, block: BlockPair) -> None:
        statistics = self._statistics
        sums = statistics.sums
        expected_energy = np.longdouble(block.expected.dot(block.expected))
        sums.expected_energy += expected_energy
        max_error, max_index = (0, 0) if block.are_equal else _find_max_error(block)
        if not max_error:
            sums.actual_energy += expected_energy
            sums.dot_product += expected_energy
            return
        if max_error > statistics.max_absolute.error:
            statistics.max_absolute = self._make_location(block, max_index, max_error)

        errors = block.absolute_errors.astype(block.expected.dtype, copy=False)
        # If the squared errors underflow to zero, the SNR must still be finite.
        error_energy = errors.dot(errors) or np.longdouble(max_error) ** 2
        actual_energy = np.longdouble(block.actual.dot(block.actual))
        sums.absolute_error += errors.sum()
        sums.error_energy += error_energy
        sums.actual_energy += actual_energy
        if 4 * error_energy < expected_energy:
            # For similar tensors, the polarization identity is the more accurate. For others, its terms would cancel.
            sums.dot_product += (expected_energy + actual_energy - error_energy) / 2
        else:
            sums.dot_product += block.expected.dot(block.actual)

        magnitudes = np.abs(block.expected)
        self._add_relative_errors(block, errors, magnitudes)

        if block.are_integers:  # rtol does not apply to integers
            max_excess = max_error
            excess_index = max_index
        else:
            excesses = errors - self._rtol * magnitudes
            excess_index = int(excesses.argmax())
            max_excess = float(excesses[excess_index])
        if max_excess > statistics.max_excess.error:
            statistics.max_excess = self._make_location(block, excess_index, max_excess)

    def _add_relative_errors(self, block: BlockPair, errors: Array, magnitudes: Array) -> None:
        statistics = self._statistics
        relative_errors = errors / magnitudes
        max_index = int(relative_errors.argmax())
        if not math.isfinite(relative_errors[max_index]):
            relative_errors[magnitudes == 0] = 0  # the relative error is undefined where the expected value is zero
            max_index = int(relative_errors.argmax())
        if relative_errors[max_index] > statistics.max_relative.error:
            statistics.max_relative = self._make_location(block, max_index, float(relative_errors[max_index]))
        statistics.sums.relative_error += relative_errors.sum()


def _find_max_error(block: BlockPair) -> tuple[float, int]:
    """Return the largest absolute error in `block`, as an exact int for integer tensors, and its index."""
    errors = block.absolute_errors
    index = int(errors.argmax())
    max_error = errors.item(index) if block.are_integers else float(errors[index])
    return max_error, index
