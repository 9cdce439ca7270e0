"""Find the cause of a mismatch among the common ones.

These are NaNs, a difference of one quantization step, swapped outputs, another layout, another byte order, and a
constant factor or offset. A cause is reported only if the tensor passes the elementwise test once it is corrected.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from ..tensor.blocks import Block, find_block, iter_blocks
from ..tensor.dtypes import Array
from ..tensor.info import format_shape
from .block_pair import BlockReader
from .elementwise import ElementTolerance, are_blocks_close
from .metrics import ErrorStatistics
from .result import TensorComparison
from .tensor_pair import TensorData, TensorPair

_MAX_SWAP_CANDIDATES = 4  # for each tensor; testing all pairs of failed tensors would take quadratic time
_FINGERPRINT_VALUE_COUNT = 8
_MAX_FINGERPRINT_MAGNITUDE = 1e30  # keeps the distance between two fingerprints finite
_MAX_TRANSPOSED_SIZE = 1 << 23  # elements; testing a layout needs the whole tensor in memory
_MIN_FIT_VALUE_COUNT = 3  # with fewer distinct values, some factor or offset always fits
_MAX_DISTANCE_TO_INTEGER = 1e-3  # for an integer tensor, a corrected value must be a whole number up to this error

# For each rank, the permutations that move the channel axis, and the layout that each one produces.
_CHANNEL_PERMUTATIONS: dict[int, dict[tuple[int, ...], str]] = {
    4: {(0, 2, 3, 1): "channels-last", (0, 3, 1, 2): "channels-first"},
    3: {(1, 2, 0): "channels-last", (2, 0, 1): "channels-first", (0, 2, 1): "channels-last"},
}


class SwapCandidates:
    """Selects the failed tensors of a sample that are most likely to hold the values expected of another."""

    def __init__(self, failed_pairs: Sequence[TensorPair]) -> None:
        self._failed_pairs = failed_pairs
        self._fingerprints = None
        if len(failed_pairs) > _MAX_SWAP_CANDIDATES:
            self._fingerprints = np.array([_compute_fingerprint(pair.actual) for pair in failed_pairs])

    def select_nearest(self, pair: TensorPair) -> list[TensorData]:
        """Return the actual tensors of other failed pairs that are nearest to the expected tensor of `pair`."""
        candidates = self._failed_pairs
        if self._fingerprints is not None:
            distances = np.abs(self._fingerprints - _compute_fingerprint(pair.expected)).sum(axis=1)
            nearest_indices = np.argpartition(distances, _MAX_SWAP_CANDIDATES)[:_MAX_SWAP_CANDIDATES]
            candidates = [candidates[index] for index in nearest_indices]
        return [candidate.actual for candidate in candidates if candidate is not pair]


def _compute_fingerprint(tensor: TensorData) -> Array:
    """Return a short vector of evenly spaced real values from the first block of `tensor`, followed by its size."""
    first_block = next(iter_blocks(tensor.array.shape), None)
    if first_block is None or tensor.is_string:
        return np.zeros(_FINGERPRINT_VALUE_COUNT + 1)
    values = _read_flat_values(tensor.make_block_reader(as_real=True), first_block)
    indices = np.arange(_FINGERPRINT_VALUE_COUNT) * values.size // _FINGERPRINT_VALUE_COUNT
    fingerprint = np.append(values[indices], tensor.array.size)
    return np.asarray(np.nan_to_num(fingerprint.clip(-_MAX_FINGERPRINT_MAGNITUDE, _MAX_FINGERPRINT_MAGNITUDE)))


@dataclass(frozen=True, eq=False)
class _CorrectionChecker:
    """Tests whether a corrected version of the actual tensor passes against `expected`."""

    expected: TensorData
    tolerance: ElementTolerance
    worst_block: Block  # holds the largest error; a wrong correction most likely fails here, so it is tested first

    def is_match(self, corrected: TensorData, read_corrected: BlockReader | None = None) -> bool:
        """Return True if `corrected` passes. `read_corrected`, if given, supplies the values instead of its array."""
        pair = TensorPair(corrected, self.expected)
        if pair.problem:
            return False
        read_actual, read_expected = pair.make_block_readers()
        blocks = chain([self.worst_block], iter_blocks(self.expected.array.shape))
        return are_blocks_close(read_corrected or read_actual, read_expected, blocks, self.tolerance)


def find_mismatch_cause(
    pair: TensorPair, result: TensorComparison, swap_candidates: Sequence[TensorData]
) -> str | None:
    """Return a description of why `pair` failed with `result`, or None if no common cause explains it.

    `swap_candidates` are other actual tensors of the same sample, which may hold the expected values.
    """
    if pair.actual.is_string or pair.expected.is_string or not pair.expected.array.size:
        return None
    statistics = result.statistics  # None if the shapes or the types differ
    if statistics and (cause := _detect_nonfinite_values(result, statistics) or _detect_one_step(result, statistics)):
        return cause

    checker = _create_checker(pair, result)
    with np.errstate(all="ignore"):
        for candidate in swap_candidates:
            if checker.is_match(candidate):
                return f"outputs swapped: {candidate.info.name!r} holds the values expected here"
        for cause, rearranged in _iter_rearrangements(pair):
            if checker.is_match(rearranged):
                return cause
        if statistics:
            return _detect_reversed_byte_order(pair, checker) or _detect_factor_or_offset(pair, checker)
    return None


def _create_checker(pair: TensorPair, result: TensorComparison) -> _CorrectionChecker:
    shape = pair.expected.array.shape
    worst_index = result.statistics.max_absolute.index if result.statistics else None
    worst_block = find_block(shape, worst_index or (0,) * len(shape))
    tolerance = result.element_tolerance
    if not tolerance:  # the tensor was not measured, so one block has to show the magnitude of its values
        expected_values = _read_flat_values(pair.expected.make_block_reader(pair.compares_real_values), worst_block)
        atol = result.tolerance.compute_atol(float(np.abs(expected_values).max()))
        tolerance = ElementTolerance(rtol=result.tolerance.rtol, atol=atol)
    return _CorrectionChecker(pair.expected, tolerance, worst_block)


def _read_flat_values(read_block: BlockReader, block: Block) -> Array:
    return np.ravel(read_block(block)).astype(np.float64)


def _detect_nonfinite_values(result: TensorComparison, statistics: ErrorStatistics) -> str | None:
    nonfinite_count = statistics.nonfinite_mismatch_count
    if not nonfinite_count or nonfinite_count != result.out_of_tolerance_count:
        return None
    if nonfinite_count < statistics.size:
        return "NaN or infinite values; all other values are within tolerance"
    return "NaN or infinite values"


def _detect_one_step(result: TensorComparison, statistics: ErrorStatistics) -> str | None:
    """Return the cause if no error is larger than one quantization step."""
    tolerance = result.tolerance
    if not tolerance.quantization_step or statistics.nonfinite_mismatch_count:
        return None
    max_error = tolerance.quantization_step
    if tolerance.default_rtol:  # real values also get their usual atol, for the rounding error of dequantizing
        max_error += tolerance.compute_atol(statistics.max_expected_magnitude)
    if statistics.required_atol <= max_error:
        return "no value differs by more than one quantization step, which a rounding difference can cause"
    return None


def _iter_rearrangements(pair: TensorPair) -> Iterator[tuple[str, TensorData]]:
    """Yield each plausible reshape or transposition of the actual tensor, after the cause that it would correct."""
    actual = pair.actual
    if actual.array.size != pair.expected.array.size:
        return
    if actual.array.size > _MAX_TRANSPOSED_SIZE or actual.is_quantized_per_axis:
        return
    array = np.asarray(actual.array)
    shape = pair.expected.array.shape
    if array.shape != shape and np.squeeze(array).shape == tuple(size for size in shape if size != 1):
        yield "only the shape differs, by dimensions of size 1", TensorData(actual.info, array.reshape(shape))

    for permutation, layout in _CHANNEL_PERMUTATIONS.get(len(shape), {}).items():
        permuted_shape = tuple(shape[axis] for axis in permutation)
        description = f"{layout} ({format_shape(permuted_shape)})"
        # The actual data may be transposed, and be labeled with either the transposed or the expected shape.
        if array.shape in (permuted_shape, shape):
            restored = array.reshape(permuted_shape).transpose(np.argsort(permutation))
            yield f"a different layout: the values are {description}", TensorData(actual.info, restored)
        # The expected data may be transposed, and be labeled with the actual shape.
        if array.shape == shape:
            permuted = array.transpose(permutation).reshape(shape)
            yield f"a different layout: the reference's values are {description}", TensorData(actual.info, permuted)


def _detect_reversed_byte_order(pair: TensorPair, checker: _CorrectionChecker) -> str | None:
    array = pair.actual.array
    is_dequantized = pair.compares_real_values and pair.actual.info.quantization
    if array.dtype.itemsize == 1 or array.dtype.kind == "V" or is_dequantized:  # "V" is bfloat16
        return None
    if checker.is_match(pair.actual, lambda block: np.asarray(array[block]).byteswap()):
        return "the byte order is reversed"
    return None


def _detect_factor_or_offset(pair: TensorPair, checker: _CorrectionChecker) -> str | None:
    """Return the cause if `actual = factor * expected + offset`. Both are fitted on one block and tested on all."""
    read_actual, read_expected = pair.make_block_readers()

    def read_corrected(factor: float, offset: float, block: Block) -> Array:
        values = (np.asarray(read_actual(block), np.float64) - offset) / factor
        if pair.compares_real_values:
            return values
        integers = np.rint(values)
        return np.where(abs(values - integers) < _MAX_DISTANCE_TO_INTEGER, integers, np.nan)

    actual = _read_flat_values(read_actual, checker.worst_block)
    expected = _read_flat_values(read_expected, checker.worst_block)
    both_finite = np.isfinite(actual) & np.isfinite(expected)
    for factor, offset in _iter_linear_fits(actual[both_finite], expected[both_finite]):
        if factor and checker.is_match(pair.actual, partial(read_corrected, factor, offset)):
            return _describe_linear_fit(factor, offset)
    return None


def _iter_linear_fits(actual: Array, expected: Array) -> Iterator[tuple[float, float]]:
    """Yield least-squares fits as (factor, offset): an offset alone, a factor alone, and then both."""
    if np.unique(expected).size < _MIN_FIT_VALUE_COUNT:
        return
    yield 1.0, float(np.mean(actual - expected))
    yield float(actual @ expected / (expected @ expected)), 0.0
    if expected.size > _MIN_FIT_VALUE_COUNT:  # a second parameter needs one more value
        factor = float(np.cov(actual, expected)[0, 1] / np.var(expected, ddof=1))
        yield factor, float(actual.mean() - factor * expected.mean())


def _describe_linear_fit(factor: float, offset: float) -> str | None:
    if factor != 1 and offset != 0:
        return f"a constant factor of {factor:.5g} and an offset of {offset:.5g}"
    if factor != 1:
        return f"a constant factor of {factor:.5g}"
    if offset != 0:
        return f"a constant offset of {offset:.5g}"
    return None
