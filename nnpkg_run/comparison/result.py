"""The result of comparing actual tensors with expected tensors, accumulated over samples.

A sample is one set of tensors, such as the outputs of one inference. `TensorComparison` is the result for one tensor,
and `Comparison` is the result for all of them.
"""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..status import Status
from ..tensor.info import TensorInfo
from .elementwise import ElementTolerance
from .metrics import ErrorLocation, ErrorStatistics
from .table import TableRow, format_comparison
from .tolerance import FLOAT32_ROUNDING_ERROR, TensorTolerance

_MAX_SAMPLE_FILE_NOTES = 4  # keeps the report short when many tensors fail


@dataclass(eq=False, kw_only=True)
class TensorComparison:
    """The result for one tensor, over all samples. `actual` or `expected` is None if that side lacks the tensor."""

    actual: TensorInfo | None
    expected: TensorInfo | None
    # Decides whether the samples pass: 0 if all do, and infinite if one fails a tolerance that the user gave. If only
    # the default elementwise test fails, it is the atol that the failing samples require. See `passes_each_sample`.
    atol_to_pass: float = math.inf
    problem: str | None = None  # why the values could not be compared
    out_of_tolerance_count: int = (
        0  # the number of elements outside the elementwise tolerance, in the samples that fail
    )
    statistics: ErrorStatistics | None = None
    tolerance: TensorTolerance = field(default_factory=TensorTolerance)
    element_tolerance: ElementTolerance | None = None  # as adapted to the first sample
    cause: str | None = None  # the likely cause of a failure
    worst_sample: int = 0
    min_cosine: float = 1  # the minimum over the samples
    min_snr: float = math.inf  # the minimum over the samples, in dB
    class_axis: int | None = None  # the axis along which the top-1 agreement is computed
    is_random: bool = False  # the tensor depends on a random operator, so no tolerance is suggested
    is_within_quantization_error: bool = False  # quantization error accounts for the differences, so it passes
    saturated_fraction: float | None = None  # the fraction of the values that are at the limits of the quantized range

    @property
    def name(self) -> str:
        return next(info.name for info in (self.actual, self.expected) if info)

    @property
    def ok(self) -> bool:
        return self.is_within_quantization_error or (self.passes_each_sample and self._meets_min_top1)

    @property
    def passes_each_sample(self) -> bool:
        """True if every sample passes, not considering `min_top1`, which applies to all samples together.

        The default atol of a sample that is nearly all zero is tiny. Such a sample may still differ by the rounding
        error of float32, provided that other samples have larger values.
        """
        max_magnitude = self.statistics.max_expected_magnitude if self.statistics else 0
        return self.atol_to_pass <= min(FLOAT32_ROUNDING_ERROR, self.tolerance.default_rtol * max_magnitude)

    @property
    def _meets_min_top1(self) -> bool:
        agreement = self.statistics.top1_agreement if self.statistics else None
        return self.tolerance.min_top1 is None or agreement is None or agreement >= self.tolerance.min_top1

    @property
    def failing_elements(self) -> list[ErrorLocation]:
        """The elements to report for a failure: the first mismatched NaN or infinity, and the worst finite element."""
        statistics = self.statistics
        if not statistics:
            return []
        # The largest absolute error may belong to a large value, and be within its tolerance.
        exceeds_rtol = self.tolerance.is_elementwise and statistics.required_atol
        worst_element = statistics.max_excess if exceeds_rtol else statistics.max_absolute
        locations = statistics.first_nonfinite_mismatch, worst_element
        return [location for location in locations if location.index is not None]

    @property
    def mismatch_count(self) -> int:
        """0 for a pass. For a failure, the number of failing elements, or else of rows whose argmax differs."""
        if self.ok:
            return 0
        if self.out_of_tolerance_count or not self.statistics:
            return self.out_of_tolerance_count
        return self.statistics.row_count - self.statistics.top1_match_count

    @property
    def _sort_key(self) -> tuple[bool, bool, float]:
        """Orders results from the worst to the best."""
        return self.ok, not self.problem, self.min_snr

    def merge_result(self, later: TensorComparison) -> None:
        """Add the result of later samples of the same tensor."""
        if later._sort_key < self._sort_key:
            self.worst_sample = later.worst_sample
            self.actual = later.actual
            self.expected = later.expected
        # A cause is reported only if every failing sample has one.
        if not later.ok and (self.ok or not later.cause):
            self.cause = later.cause
        self.atol_to_pass = max(self.atol_to_pass, later.atol_to_pass)
        self.problem = self.problem or later.problem
        self.out_of_tolerance_count += later.out_of_tolerance_count
        self.min_cosine = min(self.min_cosine, later.min_cosine)
        self.min_snr = min(self.min_snr, later.min_snr)
        if not self.statistics:
            self.statistics = later.statistics
        elif later.statistics:
            self.statistics.merge_statistics(later.statistics)

    @property
    def suggested_flags(self) -> str | None:
        """The flags for the tightest tolerance that would turn this failure into a pass, or None if there are none."""
        statistics = self.statistics
        if self.ok or self.problem or self.is_random or not statistics or statistics.nonfinite_mismatch_count:
            return None
        tolerance = self.tolerance
        flags = []
        if tolerance.min_cosine is not None:
            flags.append(f"--min-cosine {_round_down(self.min_cosine, decimals=6):g}")
        if tolerance.min_snr is not None and self.min_snr == -math.inf:
            return None  # the expected values of a sample are all zero
        if tolerance.min_snr is not None and math.isfinite(self.min_snr):
            flags.append(f"--min-snr {_round_down(self.min_snr, decimals=1):g}")
        if tolerance.min_top1 is not None and statistics.top1_agreement is not None:
            flags.append(f"--min-top1 {_round_down(statistics.top1_agreement, decimals=3):g}")
        if tolerance.is_elementwise and (flag := self._format_elementwise_flag(statistics.required_atol)):
            flags.append(flag)
        return " ".join(flags) or None

    def _format_elementwise_flag(self, required_atol: float) -> str | None:
        if not required_atol:
            return None
        step = self.tolerance.quantization_step
        are_integers = not self.tolerance.default_rtol  # only floats have a default rtol
        if are_integers:
            # --steps applies to a tensor without a quantization step, such as class ids, only if it names the tensor.
            argument = f"{self.name}={required_atol}" if step is None else str(required_atol)
            return f"--steps {shlex.quote(argument)}"
        if not math.isfinite(required_atol):
            return None
        if step:
            return f"--steps {math.ceil(required_atol / step)}"
        return f"--atol {_format_rounded_up(required_atol)}"

    def to_table_row(self) -> TableRow:
        # A threshold applies to each sample, so with one, the table shows the worst sample instead of the total.
        cosine = self.min_cosine
        if self.statistics and self.tolerance.min_cosine is None:
            cosine = self.statistics.cosine
        snr = self.min_snr
        if self.statistics and self.tolerance.min_snr is None:
            snr = self.statistics.snr
        return TableRow(
            name=self.name,
            ok=self.ok,
            problem=self.problem,
            statistics=None if self.problem else self.statistics,
            is_numeric=not self.actual or self.actual.dtype.kind != "O",
            mismatch_count=self.out_of_tolerance_count if self.is_within_quantization_error else self.mismatch_count,
            cosine=cosine,
            snr=snr,
            saturation=self.saturated_fraction,
            failing_elements=self.failing_elements,
            worst_sample=self.worst_sample if self.actual and self.expected else None,
            worst_snr=self.min_snr,
            cause=self.cause,
            suggested_flags=self.suggested_flags,
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "ok": self.ok,
            "got": self.actual.as_json() if self.actual else None,
            "want": self.expected.as_json() if self.expected else None,
            "problem": self.problem,
            "mismatch_count": self.mismatch_count,
            **(self.statistics.as_json() if self.statistics else {}),
            "worst_sample": {"sample": self.worst_sample, "cosine": self.min_cosine, "snr": self.min_snr},
            "saturation": self.saturated_fraction,
            "would_pass": self.suggested_flags,
            "cause": None if self.ok else self.cause,
        }


@dataclass(eq=False, repr=False)
class Comparison:
    """The result of a comparison. It is true if every tensor passes, and it prints as a table."""

    tensors: list[TensorComparison] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set
    sample_count: int = 0
    allows_empty: bool = False  # the model declares its outputs empty, so only their shapes can be checked
    allows_nan: bool = False  # pass even if every value is NaN on both sides

    @property
    def status(self) -> Status:
        """PASS if every tensor passes, and at least one value other than NaN was compared."""
        if not all(tensor.ok for tensor in self.tensors):
            return Status.MISMATCH
        element_count = sum(tensor.statistics.size for tensor in self.tensors if tensor.statistics)
        if not element_count:
            return Status.PASS if self.allows_empty else Status.MISMATCH
        if self._both_nan_count == element_count and not self.allows_nan:
            return Status.NONFINITE
        return Status.PASS

    @property
    def ok(self) -> bool:
        return self.status == Status.PASS

    @property
    def problem(self) -> str | None:
        """The reason why the comparison fails although no tensor does, or None."""
        if self.ok or not all(tensor.ok for tensor in self.tensors):
            return None
        reason = "every value is NaN" if self.status == Status.NONFINITE else "every tensor is empty"
        return f"nothing was compared: {reason} on both sides"

    @property
    def mismatch_count(self) -> int:
        return sum(tensor.mismatch_count for tensor in self.tensors)

    @property
    def _both_nan_count(self) -> int:
        return sum(tensor.statistics.both_nan_count for tensor in self.tensors if tensor.statistics)

    def __bool__(self) -> bool:
        return self.ok

    def add_results(self, results: Sequence[TensorComparison], sample_count: int = 1) -> None:
        """Add `results`, one for each tensor, which cover the next `sample_count` samples.

        The sample numbers in `results` start at 0, and are renumbered in place.
        """
        for result in results:
            result.worst_sample += self.sample_count
            if result.statistics:
                for location in result.statistics.locations:
                    location.sample = self.sample_count + (location.sample or 0)
        if self.tensors:
            for tensor, result in zip(self.tensors, results):
                tensor.merge_result(result)
        else:
            self.tensors = list(results)
        self.sample_count += sample_count

    def add_note(self, text: str) -> None:
        self.notes[text] = None

    def add_sample_file_notes(self, list_sample_files: Callable[[int], list[str]]) -> None:
        """Add notes that name the files of the samples that the failure details mention.

        `list_sample_files` returns the paths that a sample was read from, given its number.
        """
        samples = set()
        for tensor in self.tensors:
            if not tensor.ok:
                samples.add(tensor.worst_sample)
                samples.update(element.sample or 0 for element in tensor.failing_elements)
        for sample in sorted(samples)[:_MAX_SAMPLE_FILE_NOTES]:
            if paths := list_sample_files(sample):
                self.add_note(f"sample {sample} was read from {', '.join(paths)}")

    def add_quantization_note(self) -> None:
        """Add a note that suggests --min-snr for a quantized model, if a tensor fails the elementwise test."""
        if any(not tensor.ok and not tensor.problem and tensor.tolerance.is_elementwise for tensor in self.tensors):
            self.add_note(
                "correct kernels of quantized operators can differ by many quantization steps; compare with --min-snr"
            )

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "mismatch_count": self.mismatch_count,
            "samples": self.sample_count,
            "problem": self.problem,
            "tensors": [tensor.as_json() for tensor in self.tensors],
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        notes = list(self.notes)
        if self._both_nan_count:
            notes.append(f"NaN on both sides: {self._both_nan_count} of the values")
        return format_comparison(
            [tensor.to_table_row() for tensor in self.tensors],
            sample_count=self.sample_count,
            mismatch_count=self.mismatch_count,
            problem=self.problem,
            notes=notes,
        )


def _round_down(value: float, decimals: int) -> float:
    factor = 10.0**decimals
    return math.floor(value * factor) / factor


def _format_rounded_up(value: float) -> str:
    """Return `value` rounded up to two significant digits, with a margin for the rounding of float32."""
    last_digit_unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    rounded = math.ceil(value * (1 + FLOAT32_ROUNDING_ERROR) / last_digit_unit) * last_digit_unit
    return f"{rounded:.2g}"
