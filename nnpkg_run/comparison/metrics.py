"""The error metrics of an actual tensor against an expected tensor, in a form that accumulates over samples.

The error of an element is `actual - expected`. For the signal-to-noise ratio (SNR), the expected tensor is the signal
and the error is the noise. The energy of a tensor is the sum of its squared elements.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..tensor.info import StaticShape

TOP_K = 5  # classifiers are conventionally evaluated on their five highest scores
_ZERO = np.longdouble(0)


def compute_snr(signal_energy: Any, noise_energy: Any) -> Any:
    """Return the SNR in dB for sums of squares, which are numbers or arrays. Without noise it is infinite."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(noise_energy == 0, np.inf, 10 * (np.log10(signal_energy) - np.log10(noise_energy)))


@dataclass(eq=False)
class ErrorLocation:
    """One element's error, with its index and its two values. `index` is None if no element was recorded."""

    error: float = 0
    index: StaticShape | None = None
    actual: Any = None
    expected: Any = None
    sample: int | None = None

    def as_json(self) -> dict[str, Any] | None:
        if self.index is None:
            return None
        return {
            "error": self.error,
            "index": self.index,
            "got": self.actual,
            "want": self.expected,
            "sample": self.sample,
        }


@dataclass(eq=False)
class ErrorSums:
    """Sums over elements. They are long doubles, which can hold the square of any float64."""

    absolute_error: np.longdouble = _ZERO
    relative_error: np.longdouble = _ZERO  # of |error / expected|, where expected is not zero
    error_energy: np.longdouble = _ZERO
    expected_energy: np.longdouble = _ZERO
    actual_energy: np.longdouble = _ZERO
    dot_product: np.longdouble = _ZERO  # of actual and expected

    def merge_sums(self, other: ErrorSums) -> None:
        self.absolute_error += other.absolute_error
        self.relative_error += other.relative_error
        self.error_energy += other.error_energy
        self.expected_energy += other.expected_energy
        self.actual_energy += other.actual_energy
        self.dot_product += other.dot_product


@dataclass(eq=False)
class ErrorStatistics:
    """Counts, sums and maxima for one tensor. The sums and maxima cover the elements that are finite on both sides."""

    size: int = 0  # the number of elements in all samples
    both_nan_count: int = 0  # elements that are NaN on both sides
    nonfinite_mismatch_count: int = 0  # elements that differ, and are NaN or infinite on either side
    unexpected_nonfinite_count: int = 0  # the subset of those whose actual value is NaN or infinite
    first_nonfinite_mismatch: ErrorLocation = field(default_factory=ErrorLocation)
    max_absolute: ErrorLocation = field(default_factory=ErrorLocation)
    max_relative: ErrorLocation = field(default_factory=ErrorLocation)
    max_excess: ErrorLocation = field(default_factory=ErrorLocation)  # the maximum of |error| - rtol * |expected|
    sums: ErrorSums = field(default_factory=ErrorSums)
    expected_min: float = math.inf
    expected_max: float = -math.inf
    top_k: int = 0  # TOP_K, or the size of the largest sample if that is less
    top_k_count: int = 0  # the sum of that number over the samples
    top_k_match_count: int = 0  # indices that are among the TOP_K largest elements on both sides
    row_count: int = 0  # vectors of class scores
    top1_match_count: int = 0  # rows that have the same argmax on both sides

    def merge_statistics(self, later: ErrorStatistics) -> None:
        """Add the statistics of later samples. Of two equal maxima, the earlier one is kept."""
        self.size += later.size
        self.both_nan_count += later.both_nan_count
        self.nonfinite_mismatch_count += later.nonfinite_mismatch_count
        self.unexpected_nonfinite_count += later.unexpected_nonfinite_count
        if self.first_nonfinite_mismatch.index is None:
            self.first_nonfinite_mismatch = later.first_nonfinite_mismatch
        if later.max_absolute.error > self.max_absolute.error:
            self.max_absolute = later.max_absolute
        if later.max_relative.error > self.max_relative.error:
            self.max_relative = later.max_relative
        if later.max_excess.error > self.max_excess.error:
            self.max_excess = later.max_excess
        self.sums.merge_sums(later.sums)
        self.expected_min = min(self.expected_min, later.expected_min)
        self.expected_max = max(self.expected_max, later.expected_max)
        self.top_k = max(self.top_k, later.top_k)
        self.top_k_count += later.top_k_count
        self.top_k_match_count += later.top_k_match_count
        self.row_count += later.row_count
        self.top1_match_count += later.top1_match_count

    @property
    def locations(self) -> tuple[ErrorLocation, ...]:
        return self.max_absolute, self.max_relative, self.max_excess, self.first_nonfinite_mismatch

    @property
    def required_atol(self) -> float:
        """The smallest atol with which every finite element passes, at the rtol that was used for measuring."""
        return self.max_excess.error

    @property
    def max_expected_magnitude(self) -> float:
        return max(0.0, self.expected_max, -self.expected_min)

    @property
    def top1_agreement(self) -> float | None:
        """The fraction of rows that have the same argmax on both sides, or None if no rows were counted."""
        return self.top1_match_count / self.row_count if self.row_count else None

    @property
    def cosine(self) -> float:
        """The cosine similarity. It is 1 if both tensors are all zero, and 0 if only one is."""
        sums = self.sums
        if not sums.expected_energy or not sums.actual_energy:
            return float(sums.expected_energy == sums.actual_energy)
        if not sums.error_energy:
            return 1.0
        cosine = float(sums.dot_product / np.sqrt(sums.expected_energy) / np.sqrt(sums.actual_energy))
        return max(min(cosine, 1.0), -1.0)

    @property
    def snr(self) -> float:
        """The signal-to-noise ratio in dB."""
        return float(compute_snr(self.sums.expected_energy, self.sums.error_energy))

    def as_json(self) -> dict[str, Any]:
        divisor = max(self.size, 1)  # an element whose error is undefined or not finite counts as an error of 0
        expected_range = self.expected_max - self.expected_min
        return {
            "size": self.size,
            "max_abs_error": self.max_absolute.error,
            "max_abs_error_at": self.max_absolute.as_json(),
            "max_rel_error": self.max_relative.error,
            "max_rel_error_at": self.max_relative.as_json(),
            "mae": float(self.sums.absolute_error / divisor),
            "mse": float(self.sums.error_energy / divisor),
            "mape": 100 * float(self.sums.relative_error / divisor),
            # The maximum peak-error-to-interval ratio: the largest error divided by the range of the expected values,
            # or by 1 if those are all equal.
            "mpeir": self.max_absolute.error / (expected_range if expected_range > 0 else 1),
            "cosine": self.cosine,
            "snr": self.snr,
            "top1": self.top1_agreement,
            "top_k": self.top_k,
            "top_k_match": self.top_k_match_count / self.top_k_count if self.top_k_count else None,
        }
