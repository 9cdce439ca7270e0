"""`ValueConstraint`, which describes the values of a tensor that a graph accepts, and the operations on it.

A *boundary value* is a value at which the graph's behaviour changes, such as a constant that the tensor is compared
with. A *column* is one index along a tensor's last axis, such as one feature of a table. Columns can have constraints
of their own.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ...tensor.dtypes import Array

# An elementwise affine operator turns one excluded value into one per element. This limit keeps the list short.
_MAX_EXCLUDED_PREIMAGES = 16


@dataclass(frozen=True)
class BoundaryValues:
    """Values that change the graph's behaviour, and that random sampling is unlikely to hit."""

    reason: str = ""  # for reports: the operator that the values come from
    points: tuple[float | str, ...] = ()  # values that the tensor is tested for equality with
    thresholds: tuple[float, ...] = ()  # values that the tensor is tested to be above or below
    fraction: float = 0  # of the elements that should be boundary values; 1 if the graph accepts no others
    missing_value: float | None = None  # the placeholder for missing data, which the graph imputes
    is_vocabulary: bool = False  # `points` are words, and each element is a text of several words

    def __or__(self, other: BoundaryValues) -> BoundaryValues:
        """Return the union of both sets, with the reason and fraction of the one whose fraction is larger."""
        primary, secondary = (self, other) if self.fraction >= other.fraction else (other, self)
        if primary.fraction == 1 or not secondary.fraction:
            return primary
        return replace(
            primary,
            points=tuple(dict.fromkeys((*primary.points, *secondary.points))),
            thresholds=(*primary.thresholds, *secondary.thresholds),
            missing_value=secondary.missing_value if primary.missing_value is None else primary.missing_value,
        )

    def invert_affine(self, factor: float, offset: float) -> BoundaryValues:
        """Return the boundary values of `x`, given that these are the boundary values of `factor * x + offset`."""
        points = tuple((point - offset) / factor for point in self.points if not isinstance(point, str))
        thresholds = tuple((threshold - offset) / factor for threshold in self.thresholds)
        return replace(self, points=points, thresholds=thresholds)


@dataclass(frozen=True, eq=False)
class ValueConstraint:
    """The valid values of a tensor, as dequantized values. Both `low` and `high` are inclusive."""

    reason: str = ""  # for reports: the operator that imposes the constraint
    low: float = -math.inf
    high: float = math.inf
    excluded: tuple[float, ...] = ()  # invalid values within the range, such as 0 for a divisor
    is_integral: bool = False  # the values are used as integers, even if the tensor's type is a float
    mask_value: float | None = None  # for a mask, the value that keeps a position; every row starts with it
    exact_values: Array | None = None  # elements that are only valid together, such as a shape; overrides the range
    determines_size: bool = False  # the values determine the size of another tensor
    is_heuristic: bool = False  # the range is a guess, and a bounded range that is not a guess overrides it
    is_sorted: bool = False  # every row is in ascending order, such as offsets into a list
    boundary_values: BoundaryValues = BoundaryValues()
    quantized_range: tuple[float, float] | None = None  # the representable range, if the graph quantizes the tensor
    columns: Mapping[int, ValueConstraint] = field(default_factory=dict)  # additional constraints, by column index

    @property
    def is_bounded(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def restricts_range(self) -> bool:
        return self.low > -math.inf or self.high < math.inf or bool(self.excluded)

    @property
    def has_limits(self) -> bool:
        """Whether any values are invalid. Boundary values, `quantized_range` and `columns` do not count."""
        return self.restricts_range or self.is_integral or self.mask_value is not None or self.exact_values is not None

    @property
    def is_unconstrained(self) -> bool:
        return not (self.has_limits or self.boundary_values.fraction or self.quantized_range or self.columns)

    def __and__(self, other: ValueConstraint) -> ValueConstraint:
        """Return the constraint that satisfies both operands.

        Disjoint ranges mean that the two uses are in different branches of the graph. The range of `self` is then
        kept, unless it is heuristic.
        """
        columns = dict(self.columns)
        for index, column in other.columns.items():
            columns[index] = columns.get(index, UNCONSTRAINED) & column
        spans = [span for span in (self.quantized_range, other.quantized_range) if span]
        return replace(
            self._intersect_limits(other),
            boundary_values=self.boundary_values | other.boundary_values,
            quantized_range=max(spans, key=lambda span: span[1] - span[0], default=None),
            columns=columns,
        )

    def _intersect_limits(self, other: ValueConstraint) -> ValueConstraint:
        if not other.has_limits or self._can_override(other):
            return self
        if not self.has_limits or other._can_override(self):
            return other
        low = max(self.low, other.low)
        high = min(self.high, other.high)
        if low > high:
            return other if self.is_heuristic else self
        exact_values = None
        if other._can_use_exact_values(self.exact_values):
            exact_values = self.exact_values
        elif self._can_use_exact_values(other.exact_values):
            exact_values = other.exact_values
        narrower = min(self, other, key=_rank_by_width)
        return ValueConstraint(
            reason=narrower.reason or self.reason or other.reason,
            low=low,
            high=high,
            excluded=(*self.excluded, *other.excluded),
            is_integral=self.is_integral or other.is_integral,
            mask_value=other.mask_value if self.mask_value is None else self.mask_value,
            exact_values=exact_values,
            determines_size=self.determines_size or other.determines_size,
            is_heuristic=self.is_heuristic and other.is_heuristic,
            is_sorted=self.is_sorted or other.is_sorted,
        )

    def _can_override(self, other: ValueConstraint) -> bool:
        return other.is_heuristic and not self.is_heuristic and self.is_bounded

    def _can_use_exact_values(self, values: Array | None) -> bool:
        """Return True if `values` are in range. With `exact_values` the range is only a fallback, and is ignored."""
        if values is None:
            return False
        return self.exact_values is not None or bool(((self.low <= values) & (values <= self.high)).all())

    def drop_columns(self) -> ValueConstraint:
        """Return the part of the constraint that applies to every column."""
        return replace(self, columns={}) if self.columns else self

    def get_column(self, index: int) -> ValueConstraint:
        """Return the full constraint on column `index`."""
        return self.drop_columns() & self.columns.get(index, UNCONSTRAINED)

    def merge_columns(self) -> ValueConstraint:
        """Return the constraint on a value that may end up in any column."""
        merged = self.drop_columns()
        for column in self.columns.values():
            merged &= column
        return merged

    def merge_positional_constraints(self) -> ValueConstraint:
        """Return the constraint on a value that may end up at any position: no `columns` and no `exact_values`."""
        merged = self.merge_columns()
        if merged.exact_values is None:
            return merged
        if merged.exact_values.size == 1:
            value = float(merged.exact_values.item())
            return replace(merged, low=value, high=value, exact_values=None)
        return replace(merged, exact_values=None)

    def invert_affine(self, factor: Array | float, offset: Array | float) -> ValueConstraint:
        """Return the constraint on `x`, given that this is the constraint on `factor * x + offset`.

        The columns are merged, and the range is valid for every element of `factor` and `offset`. Return
        UNCONSTRAINED if the transform is not invertible or no such range exists.
        """
        factors, offsets = np.broadcast_arrays(np.asarray(factor, float), np.asarray(offset, float))
        if not factors.size or not factors.all() or not np.isfinite([factors, offsets]).all():
            return UNCONSTRAINED

        def compute_preimage(value: Array | float) -> Array:
            return np.asarray((value - offsets) / factors)

        merged = self.merge_columns()
        lows, highs = np.sort([compute_preimage(merged.low), compute_preimage(merged.high)], axis=0)
        low = float(lows.max())
        high = float(highs.min())
        if low > high:
            return UNCONSTRAINED

        excluded: list[float] = []
        for value in merged.excluded:
            excluded += np.unique(compute_preimage(value))[:_MAX_EXCLUDED_PREIMAGES].tolist()
        exact_values = None
        if merged.exact_values is not None and factors.ndim < 2 and factors.size in (1, merged.exact_values.size):
            exact_values = compute_preimage(merged.exact_values.ravel())
        # The remaining fields hold one value for the whole tensor, so they use the first factor and offset.
        mask_value = None
        if merged.mask_value is not None:
            mask_value = float(compute_preimage(merged.mask_value).flat[0])
        span = None
        if merged.quantized_range:
            span_low, span_high = np.sort([compute_preimage(bound).flat[0] for bound in merged.quantized_range])
            span = (float(span_low), float(span_high))
        return replace(
            merged,
            low=low,
            high=high,
            excluded=tuple(excluded),
            is_integral=merged.is_integral and bool((abs(factors) == 1).all()),
            mask_value=mask_value,
            exact_values=exact_values,
            boundary_values=merged.boundary_values.invert_affine(float(factors.flat[0]), float(offsets.flat[0])),
            quantized_range=span,
        )


def _rank_by_width(constraint: ValueConstraint) -> tuple[bool, float, float]:
    """Return a sort key that puts exact values first, then narrower ranges, then higher lower bounds."""
    return constraint.exact_values is None, constraint.high - constraint.low, -constraint.low


UNCONSTRAINED = ValueConstraint()
