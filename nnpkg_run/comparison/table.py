"""Format the results of a comparison as text: a table with one row for each tensor, and details of each failure."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..system.formatting import escape_control_characters, format_table, shorten_name
from .metrics import ErrorLocation, ErrorStatistics

_HEADINGS = ("tensor", "result", "mismatches", "max error", "at", "cosine", "SNR dB", "top-1", "saturated")
_LEFT_ALIGNED_HEADINGS = ("tensor", "result", "at")
_OPTIONAL_HEADINGS = ("top-1", "saturated")  # omitted if no tensor has a value for them
_MAX_NAME_WIDTH = 32
_ERROR_DIGITS = 3
_VALUE_DIGITS = 8  # about the precision of float32


@dataclass(frozen=True, kw_only=True)
class TableRow:
    """What the report shows of one tensor."""

    name: str
    ok: bool
    problem: str | None  # why the values could not be compared
    statistics: ErrorStatistics | None  # None if there is a `problem`
    is_numeric: bool
    mismatch_count: int
    cosine: float
    snr: float
    saturation: float | None
    # The remaining fields are shown only for a failure.
    failing_elements: Sequence[ErrorLocation]
    worst_sample: int | None  # None if the tensor exists on only one side
    worst_snr: float
    cause: str | None
    suggested_flags: str | None


def format_comparison(
    rows: Sequence[TableRow], *, sample_count: int, mismatch_count: int, problem: str | None, notes: Iterable[str]
) -> str:
    """Return the table, the details of the failures and the notes, as paragraphs.

    `problem` is the reason for a failure that is not specific to one tensor.
    """
    details = [
        f"  {shorten_name(row.name)}: {line}"
        for row in rows
        if not row.ok
        for line in _iter_failure_details(row, has_many_samples=sample_count > 1)
    ]
    if problem:
        details.append(problem)
    footer = [*(f"note: {note}" for note in notes), f"Mismatch count: {mismatch_count}"]
    paragraphs = [_format_rows(rows), details, footer]
    return "\n\n".join("\n".join(map(escape_control_characters, lines)) for lines in paragraphs if lines)


def _format_rows(rows: Sequence[TableRow]) -> list[str]:
    row_cells = [_format_cells(row) for row in rows]
    headings = [
        heading
        for heading in _HEADINGS
        if heading not in _OPTIONAL_HEADINGS or any(heading in cells for cells in row_cells)
    ]
    body = [[cells.get(heading, "") for heading in headings] for cells in row_cells]
    right_aligned = {column for column, heading in enumerate(headings) if heading not in _LEFT_ALIGNED_HEADINGS}
    return format_table([headings, *body], right_aligned=right_aligned)


def _format_cells(row: TableRow) -> dict[str, str]:
    """Return the cells of `row` by heading, without those that do not apply to it."""
    cells = {"tensor": shorten_name(row.name, _MAX_NAME_WIDTH), "result": "ok" if row.ok else "FAIL"}
    statistics = row.statistics
    if not statistics:
        return cells
    cells["mismatches"] = f"{row.mismatch_count}/{statistics.size}"
    is_all_nonfinite = statistics.size > 0 and statistics.nonfinite_mismatch_count == statistics.size
    if not row.is_numeric or is_all_nonfinite:
        return cells
    cells["max error"] = _format_value(statistics.max_absolute.error, _ERROR_DIGITS)
    cells["at"] = _format_index(statistics.max_absolute)
    cells["cosine"] = f"{row.cosine:.6f}"
    cells["SNR dB"] = f"{row.snr:.1f}"
    if statistics.row_count:
        cells["top-1"] = f"{statistics.top1_match_count}/{statistics.row_count}"
    if row.saturation is not None:
        cells["saturated"] = f"{row.saturation:.1%}"
    return cells


def _iter_failure_details(row: TableRow, has_many_samples: bool) -> Iterator[str]:
    nonfinite_count = row.statistics.nonfinite_mismatch_count if row.statistics else 0
    if row.problem:
        yield row.problem
    else:
        if nonfinite_count:
            yield f"{nonfinite_count} values are NaN or infinite, and differ from the other side"
        for element in row.failing_elements:
            actual = _format_value(element.actual, _VALUE_DIGITS)
            expected = _format_value(element.expected, _VALUE_DIGITS)
            sample_suffix = f" of sample {element.sample}" if has_many_samples else ""
            yield f"got {actual}, expected {expected} at {_format_index(element)}{sample_suffix}"
    if has_many_samples and row.worst_sample is not None:
        snr_suffix = "" if row.problem or nonfinite_count else f", with an SNR of {row.worst_snr:.1f} dB"
        yield f"the worst sample is {row.worst_sample}{snr_suffix}"
    if row.cause:
        yield f"cause: {row.cause}"
    if row.suggested_flags:
        yield f"would pass with {row.suggested_flags}"


def _format_value(value: object, significant_digits: int) -> str:
    """Return a float rounded to `significant_digits`, and an integer, a bool or a string in full."""
    return f"{value:.{significant_digits}g}" if isinstance(value, float) else repr(value)


def _format_index(location: ErrorLocation) -> str:
    if location.index is None:
        return ""
    return f"[{','.join(map(str, location.index))}]"
