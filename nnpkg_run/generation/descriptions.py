"""Describing an input's distribution for reports, as in "random 0..499, the rows of 'embedding'"."""

from ..tensor.dtypes import DType
from .constraints.boundary_values import COMPARISON_FRACTION
from .sampling import MAX_FREE_INTEGER, Distribution

# Limits that keep a description on one line.
_MAX_LISTED_PARTS = 2
_MAX_LISTED_VALUES = 4
_MAX_LISTED_EXACT_VALUES = 8


def describe_distribution(distribution: Distribution) -> str:
    """Return the range and the reason for it, per column (index along the last axis) if the columns differ."""
    if not distribution.columns or distribution.constraint.exact_values is not None:
        return _describe_values(distribution)
    first_column_by_text: dict[str, int] = {}
    for index, column in distribution.columns.items():
        first_column_by_text.setdefault(describe_distribution(column), index)
    if len(first_column_by_text) == 1 and len(distribution.columns) > 1:
        return next(iter(first_column_by_text))
    parts = [f"column {index}: {text}" for text, index in first_column_by_text.items()]
    if distribution.constraint.has_limits:
        parts.insert(0, _describe_values(distribution))
    return _join_truncated("; ", parts, _MAX_LISTED_PARTS)


def _describe_values(distribution: Distribution) -> str:
    """Return the range, the boundary values and their reasons, ignoring per-column distributions."""
    boundary_reason = distribution.constraint.boundary_values.reason
    if distribution.boundary_values and distribution.boundary_fraction > COMPARISON_FRACTION:
        return f"random, {boundary_reason}"
    parts = [_describe_range(distribution), distribution.constraint.reason]
    if distribution.boundary_values:
        texts = [
            repr(value) if isinstance(value, str) else _format_number(value) for value in distribution.boundary_values
        ]
        parts.append(f"with {_join_truncated(', ', texts, _MAX_LISTED_VALUES)}, {boundary_reason}")
    return ", ".join(filter(None, parts))


def _describe_range(distribution: Distribution) -> str:
    constraint = distribution.constraint
    low = distribution.low
    high = distribution.high
    if constraint.exact_values is not None:
        if constraint.exact_values.size > _MAX_LISTED_EXACT_VALUES:
            return "random"
        return f"[{', '.join(_format_number(value, digits=3) for value in constraint.exact_values.flat)}]"
    if distribution.dtype is DType.STRING:
        return "random words" if high >= MAX_FREE_INTEGER else "numeric strings"
    if low == high:
        return f"all {_format_number(low)}"
    if distribution.dtype is DType.BOOL:
        return "random true or false"

    if distribution.is_smooth:
        pattern = "smooth"
    elif constraint.is_sorted:
        pattern = "ascending"
    else:
        pattern = "random"
    text = f"{pattern} {_format_number(low)}..{_format_number(high)}"
    if distribution.sigma:
        text += f", sigma {distribution.sigma:g}"
    excluded = sorted({value for value in constraint.excluded if low <= value <= high})
    if excluded:
        text += f" without {', '.join(map(_format_number, excluded[:_MAX_LISTED_VALUES]))}"
    return text


def _join_truncated(separator: str, texts: list[str], max_count: int) -> str:
    if len(texts) > max_count:
        texts = [*texts[:max_count], "..."]
    return separator.join(texts)


def _format_number(value: float, digits: int = 4) -> str:
    """Return an integer up to 1e20 in full, and any other number with `digits` significant digits."""
    if value % 1 or abs(value) > 1e20:
        return f"{value:.{digits}g}"
    return str(int(value))
