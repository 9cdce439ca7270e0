"""The elementwise test, `|actual - expected| <= atol + rtol * |expected|`, and the count of elements that fail it.

The test has two optional extensions. A probability may have the error that a small error in its logit would cause.
And where large terms cancel to a small result, the rounding error of the terms remains, so atol may vary by element.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..tensor.blocks import Block, iter_blocks
from ..tensor.dtypes import Array
from ..tensor.info import StaticShape
from .block_pair import BlockPair, BlockReader
from .metrics import ErrorStatistics

# Cancellation is rare. If more than one element in this many needs the larger atol, the error is systematic.
_ELEMENTS_PER_CANCELLATION = 100


@dataclass(frozen=True)
class ElementTolerance:
    """The parameters of the elementwise test for one sample of one tensor."""

    rtol: float
    atol: float
    # A probability p may have an additional error of min(logit_rtol * p * |ln p|, max_logit_allowance).
    logit_rtol: float = 0
    max_logit_allowance: float = 0
    # Returns an atol for each element of a block, which replaces `atol` where it is larger.
    read_cancellation_atol: BlockReader | None = None
    # If true, that atol is used only if few elements need it, and if all of them pass with it.
    is_cancellation_limited: bool = False
    # If true, a failure stands even if the error is as small as float32 rounding (see `TensorComparison.is_close`).
    is_strict: bool = False


def count_mismatches(
    read_actual: BlockReader,
    read_expected: BlockReader,
    shape: StaticShape,
    tolerance: ElementTolerance,
    statistics: ErrorStatistics,
) -> int:
    """Return the number of elements that fail the test, including mismatched NaNs and infinities.

    The tensors are read again only if their `statistics` show that a finite element may fail.
    """
    if statistics.required_atol <= tolerance.atol:
        return statistics.nonfinite_mismatch_count
    count_without_cancellation = 0
    count_with_cancellation = 0
    with np.errstate(all="ignore"):
        for block in iter_blocks(shape):
            pair = BlockPair(read_actual(block), read_expected(block))
            block_count = _count_finite_mismatches(pair, tolerance)
            count_without_cancellation += block_count
            if block_count and tolerance.read_cancellation_atol:
                block_count = _count_finite_mismatches(pair, tolerance, tolerance.read_cancellation_atol(block))
            count_with_cancellation += block_count

    is_systematic = count_without_cancellation > statistics.size // _ELEMENTS_PER_CANCELLATION
    if tolerance.is_cancellation_limited and (count_with_cancellation or is_systematic):
        return statistics.nonfinite_mismatch_count + count_without_cancellation
    return statistics.nonfinite_mismatch_count + count_with_cancellation


def are_blocks_close(
    read_actual: BlockReader, read_expected: BlockReader, blocks: Iterable[Block], tolerance: ElementTolerance
) -> bool:
    """Return True if all `blocks` pass the test without the cancellation atol. Stop at the first that fails."""
    with np.errstate(all="ignore"):
        for block in blocks:
            pair = BlockPair(read_actual(block), read_expected(block))
            if pair.nonfinite_mismatch_count or _count_finite_mismatches(pair, tolerance):
                return False
    return True


def _count_finite_mismatches(
    pair: BlockPair, tolerance: ElementTolerance, cancellation_atol: Array | None = None
) -> int:
    if pair.are_integers:
        return int(np.count_nonzero(pair.absolute_errors > int(tolerance.atol)))
    magnitudes = np.abs(pair.expected)
    allowances = tolerance.rtol * magnitudes
    if tolerance.logit_rtol:
        logit_allowances = np.nan_to_num(tolerance.logit_rtol * magnitudes * np.abs(np.log(magnitudes)))
        allowances += np.minimum(logit_allowances, tolerance.max_logit_allowance)
    atol = tolerance.atol if cancellation_atol is None else np.maximum(cancellation_atol.ravel(), tolerance.atol)
    return int(np.count_nonzero(pair.absolute_errors - allowances > atol))
