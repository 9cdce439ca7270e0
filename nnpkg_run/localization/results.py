"""The results of fault localization: a table of matched layers (intermediate tensors), and the culprit.

A is the reference model and B is the target. A layer's local error is its difference from what the other model
computes from the same operands, so it leaves out the errors of earlier layers.
"""

import math
from dataclasses import dataclass, field
from enum import StrEnum

from ..model.graph import Operator
from . import thresholds


class MatchMethod(StrEnum):
    """How the layers of A and B were matched."""

    NAME = "name"
    ORDER = "order"
    VALUES = "values"


@dataclass(frozen=True, eq=False)
class LayerComparison:
    """A layer of B compared with its match in A. The fields after `snr` need the models, so dumps leave them unset."""

    name: str
    reference_name: str
    producer: str
    ok: bool
    snr: float  # cumulative, in dB: it includes the errors of all earlier layers
    operators: list[Operator] = field(default_factory=list)  # that compute it from the previous matched layers
    local_snr: float | None = None
    local_error_steps: float | None = None  # RMS, in quantization steps; None for a float layer
    error_to_bound_ratio: float = 0  # the local error divided by the largest that rounding can cause
    clipped_fraction: float | None = None  # of its values, outside its quantized range; None for a float layer
    # The fraction of the quantized range that the float values span; above 1, some are clipped.
    # None unless calibration chose the range.
    range_usage: float | None = None
    # The median of `range_usage` over the model, but at least 1. It is above 1 if the inputs exceed the calibration's.
    typical_range_usage: float = 1

    @property
    def range_mismatch(self) -> float:
        """How many times too wide or too narrow the quantized range is, or 1 if other inputs could account for it.

        The factor of a range that is too narrow is squared, because clipping does more harm than coarse steps.
        """
        usage = self.range_usage or self.typical_range_usage
        mismatch = max((usage / self.typical_range_usage) ** 2, self.typical_range_usage / usage)
        return mismatch if mismatch >= thresholds.MIN_RANGE_MISMATCH else 1

    @property
    def ranking_snr(self) -> float:
        """The SNR by which passing layers are ranked."""
        if self.local_snr is None:
            return self.snr
        if self.local_error_steps is not None and self.range_usage is None:
            return math.inf  # the operator dictates its range, so a low SNR is expected
        return self.local_snr

    @property
    def sort_key(self) -> tuple[bool, float, float]:
        """Worst first: failing layers, then those with a mismatched range, then the others by SNR."""
        if not self.ok:
            return False, -self.error_to_bound_ratio, 0  # for dumps these keys are equal, so graph order decides
        return True, -self.range_mismatch, self.ranking_snr


@dataclass(frozen=True, eq=False)
class LayerTable:
    rows: list[LayerComparison]  # in B's order
    unmatched_count: int  # layers of B with no match in A
    match_method: MatchMethod

    @property
    def first_failing(self) -> LayerComparison | None:
        return next((row for row in self.rows if not row.ok), None)

    @property
    def failing_count(self) -> int:
        return sum(not row.ok for row in self.rows)

    @property
    def has_local_errors(self) -> bool:
        return any(row.local_snr is not None for row in self.rows)

    @property
    def ranked(self) -> list[LayerComparison]:
        """The rows, worst first."""
        return sorted(self.rows, key=lambda row: row.sort_key)


@dataclass(frozen=True, eq=False)
class Culprit:
    """The operator of B that causes a mismatch, or a small group of operators that contains it."""

    operators: list[Operator]
    reason: str
    tensor_names: list[str] = field(default_factory=list)  # of the layers that they compute
    is_random: bool = False  # the cause is an operator that draws random numbers
