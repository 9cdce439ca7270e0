"""A fast path that compares many small samples of one tensor in a few vectorized operations.

It only ever confirms a pass. If any sample fails or is near its tolerance, the caller compares the samples one by one.
"""

import numpy as np

from ..tensor.dtypes import Array
from .adaptive_tolerance import are_samples_clearly_close
from .block_pair import BlockReader
from .measurement import measure_errors, record_top1_matches
from .metrics import TOP_K, ErrorStatistics, compute_snr
from .result import TensorComparison
from .tensor_pair import TensorPair


def compare_passing_batch(batch: TensorPair, previous: TensorComparison) -> TensorComparison | None:
    """Return the combined result of the samples in `batch`, or None unless all of them clearly pass.

    `batch` holds the samples stacked along a new first axis. `previous` is the result of an earlier sample of the same
    tensor with the same shape, and supplies the tolerance and the class axis.
    """
    if not previous.statistics or not batch.actual.array.size or batch.actual.is_string:
        return None
    shape = batch.actual.array.shape
    sample_count = shape[0]
    tolerance = previous.tolerance
    read_actual, read_expected = batch.make_block_readers()
    statistics = measure_errors(read_actual, read_expected, shape, tolerance.rtol, batch.zero_point)

    # From here on, each matrix has one row for each sample, and each vector one value for each sample.
    with np.errstate(all="ignore"):
        actual = _read_rows(read_actual, sample_count) - batch.zero_point
        expected = _read_rows(read_expected, sample_count) - batch.zero_point
        errors = actual - expected
        actual_energies = _compute_row_dot_products(actual, actual)
        expected_energies = _compute_row_dot_products(expected, expected)
        error_energies = _compute_row_dot_products(errors, errors)
        snrs = compute_snr(expected_energies, error_energies)
        cosines = _compute_row_dot_products(actual, expected) / np.sqrt(actual_energies) / np.sqrt(expected_energies)
        cosines = np.where(error_energies > 0, cosines, 1)
        required_atols = (np.abs(errors) - tolerance.rtol * np.abs(expected)).max(axis=1)

    if not np.isfinite([actual_energies, expected_energies, cosines]).all():
        return None
    if statistics.max_absolute.error and not error_energies.any():  # float64 lost the errors, as of large int64 values
        return None
    if tolerance.is_elementwise and statistics.required_atol > tolerance.steps_atol:
        if not batch.compares_real_values:
            return None
        if not are_samples_clearly_close(tolerance, expected.min(axis=1), expected.max(axis=1), required_atols):
            return None
    if tolerance.min_cosine is not None and not (cosines > tolerance.min_cosine).all():
        return None
    if tolerance.min_snr is not None and not (snrs > tolerance.min_snr).all():
        return None

    _split_sample_indices(statistics)
    statistics.top_k = min(TOP_K, actual.shape[1])
    statistics.top_k_count = sample_count * statistics.top_k
    statistics.top_k_match_count = _count_top_k_matches(actual, expected)
    if previous.class_axis is not None:
        record_top1_matches(statistics, read_actual, read_expected, previous.class_axis + 1)
    return TensorComparison(
        actual=previous.actual,
        expected=previous.expected,
        atol_to_pass=0,
        statistics=statistics,
        tolerance=tolerance,
        worst_sample=int(snrs.argmin()),
        min_cosine=min(float(cosines.min()), 1),
        min_snr=float(snrs.min()),
    )


def _read_rows(read_block: BlockReader, sample_count: int) -> Array:
    return np.asarray(read_block((...,)), np.float64).reshape(sample_count, -1)


def _compute_row_dot_products(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", left, right))


def _split_sample_indices(statistics: ErrorStatistics) -> None:
    """Convert each error location from an index into the batch to a sample number and an index into that sample."""
    for location in statistics.locations:
        if location.index is not None:
            location.sample = location.index[0]
            location.index = location.index[1:]


def _count_top_k_matches(actual: Array, expected: Array) -> int:
    """Return the number of indices that are among the TOP_K largest of a row in both matrices, summed over the rows."""
    actual_indices = np.argsort(-actual, axis=1, kind="stable")[:, :TOP_K]
    expected_indices = np.argsort(-expected, axis=1, kind="stable")[:, :TOP_K]
    return int((actual_indices[:, :, None] == expected_indices[:, None, :]).sum())
