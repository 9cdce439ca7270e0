"""Read one tensor from a `.csv` or `.tsv` table of numbers, as spreadsheets and pandas save it.

Lines that start with "# ", a title, a header and pandas' unnamed index column are skipped. The functions here edit the
list of lines in place, and replace a skipped line with an empty one, so that errors report the original line numbers.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import UsageError
from ..tensor.info import Dim, StaticShape, TensorInfo, format_shape, multiply_static_dims
from ..tensor.tensors import Tensors
from .base import TensorFile, TensorFileSpec, create_flat_tensors
from .number_parser import MAX_EXCERPT_LENGTH, check_empty_rows, parse_numbers, split_tokens
from .text import read_text

# A quoted cell, such as `"1.5"`. The group is its content.
_QUOTED_CELL = re.compile(r'"([^"\n]*)"')
# A quoted cell, or the text between two separators: `"x, m";y` has the matches `"x, m"` and `y`.
_CELL = re.compile(r'"[^"]*"|[^,;\t"]+')
# A cell that is data and not a column name. Malformed and missing values match too, so that a first row with one is
# reported as an error and not skipped as a header.
_DATA_CELL = re.compile(
    r"""
      \W* \d .*                                 # a digit after any punctuation: -1.5, $5, 12kg
    | \W* (nan | inf | infinity | \N{INFINITY}) # a non-finite number: NaN, -inf
    | true | false
    | null | none | n/?a | <na>                 # a missing value in SQL, Python, R or pandas
    | \# .* [!?] | \#n/a                        # a spreadsheet error: #DIV/0!, #NAME?, #N/A
    | [-?]                                      # a placeholder for a missing value
    """,
    re.VERBOSE | re.IGNORECASE,
)
# A row whose first cell is empty, as in the header of a table with an index column: `,a,b` or `"","a","b"`.
_INDEXED_HEADER = re.compile(
    r"""
    (?: "" )?                       # the empty cell, which may be quoted
    (?P<separator> [,;] )
    (?P<names> .* [^,;\s] .* )      # the other cells, of which at least one is not empty
    """,
    re.VERBOSE,
)
_TEXT_FILE_HINT = "use a .txt file for numbers that do not form a table"


def read_file(path: Path, spec: TensorFileSpec | None) -> TensorFile:
    """Read the table at `path` as the only tensor of `spec`, or as a vector if `spec` is None."""
    if spec:
        spec.check_tensor_count([path])
    info = spec.infos[0] if spec else None
    text = read_text(path, info)
    if path.suffix.lower() == ".tsv":
        text = text.replace("\t", ";")
    lines = ["" if line.startswith("# ") else line for line in text.split("\n")]
    header_column_count = _remove_header_and_index_column(lines)
    lines = [_remove_quotes(line, f"{path}, line {line_number}") for line_number, line in enumerate(lines, 1)]
    _remove_numeric_header(lines, path, info)
    _check_cells(lines, path, header_column_count)
    text = "\n".join(lines)
    check_empty_rows(
        text, path, info
    )  # parse_numbers allows empty rows at the end, but a table's last row may be missing
    values = parse_numbers(text, path, info, requires_quantized_text=bool(spec and spec.requires_quantized_text))
    if spec:
        tensors = create_flat_tensors(spec, [values.reshape(_infer_table_shape(lines, path, spec))])
    else:
        tensors = Tensors.from_values([values])
    return TensorFile.from_sample(path, tensors)


def _remove_header_and_index_column(lines: list[str]) -> int:
    """Remove the title, the header and an unnamed index column. Return the number of column names in the header."""
    column_count = 0
    for line_index, line in enumerate(lines):
        indexed_header = _INDEXED_HEADER.fullmatch(line)
        if indexed_header and _are_column_names(indexed_header["names"]):
            _clear_lines(lines, line_index + 1)
            lines[:] = [_remove_first_cell(row, indexed_header["separator"]) for row in lines]
            return len(_split_cells(indexed_header["names"]))
        if not _is_title_or_header(line):
            break
        cells = _split_cells(line)
        if cells:  # a row of only separators is removed only if a title or a header follows it
            column_count = len(cells)
            _clear_lines(lines, line_index + 1)
    return column_count


def _clear_lines(lines: list[str], count: int) -> None:
    lines[:count] = [""] * count


def _remove_first_cell(row: str, separator: str) -> str:
    """Return `row` without its first cell. A row with no other value keeps a separator, which marks it as missing."""
    if not row:
        return row
    # A quoted or unquoted cell and its separator: `"first, row",` or `0,`.
    first_cell_pattern = rf'^("[^"]*"|[^{separator}]*){separator}'
    return re.sub(first_cell_pattern, "", row) or ","


def _split_cells(line: str) -> list[str]:
    """Return the non-empty cells of `line`, without their quotes."""
    cells = (cell.strip('" ') for cell in _CELL.findall(line))
    return [cell for cell in cells if cell]


def _are_column_names(line: str) -> bool:
    """Return True if `line`, the cells after an empty first cell, is a header and not a row with a missing value."""
    return _is_column_numbering(line) or not all(_DATA_CELL.fullmatch(cell) for cell in _split_cells(line))


def _is_title_or_header(line: str) -> bool:
    """Return True if no cell of `line` is data, and at most half of its tokens are, as in `Sensor run 3`."""
    if any(_DATA_CELL.fullmatch(cell) for cell in _split_cells(line)):
        return False
    tokens = split_tokens(line)
    data_token_count = sum(1 for token in tokens if _DATA_CELL.fullmatch(token))
    return 2 * data_token_count <= len(tokens)


def _is_column_numbering(line: str) -> bool:
    """Return True if `line` is `0,1,2` and so on, the header that pandas writes for unnamed columns."""
    tokens = split_tokens(line.replace('"', ""))
    return all(token == str(column_index) for column_index, token in enumerate(tokens))


def _remove_quotes(line: str, location: str) -> str:
    """Return `line` without the quotes around its cells. Raise UsageError for `""` alone, or a cell like `"1,5"`."""
    if line.strip() == '""':
        raise UsageError(f"{location}: a value is missing")
    for match in _QUOTED_CELL.finditer(line):
        if len(match[1].replace(",", " ").split()) > 1:
            hint = "write decimals with a point, and no thousands separators"
            raise UsageError(f"{location}: {match[0][:MAX_EXCERPT_LENGTH]} is not a single number", hint)
    return _QUOTED_CELL.sub(r"\1", line)


def _remove_numeric_header(lines: list[str], path: Path, info: TensorInfo | None) -> None:
    """Remove a first row of `0,1,2` if it is a header and not data.

    A static shape in `info` decides that. Otherwise the other rows do, and UsageError is raised if they cannot.
    """
    first_index = next((index for index, line in enumerate(lines) if split_tokens(line)), None)
    if first_index is None or not _is_column_numbering(lines[first_index]):
        return
    first_row = lines[first_index]
    remaining_tokens = split_tokens(" ".join(lines[first_index + 1 :]))
    if not remaining_tokens:
        return
    if info and info.static_shape is not None:
        is_header = len(remaining_tokens) == math.prod(info.static_shape)
    else:
        # Two indicators of a header. A single column of data may start with 0, and a row of data would be formatted
        # like the other rows.
        has_several_columns = len(split_tokens(first_row)) > 1
        other_rows_have_no_integers = not any(token.lstrip("+-").isdecimal() for token in remaining_tokens)
        if info and has_several_columns != other_rows_have_no_integers:
            excerpt = first_row[:MAX_EXCERPT_LENGTH]
            message = f"{path}, line {first_index + 1}: {excerpt!r} could be a header or a row of data"
            raise UsageError(message, "set the number of rows with --shape or --dim")
        is_header = has_several_columns and other_rows_have_no_integers
    if is_header:
        lines[first_index] = ""


def _check_cells(lines: Sequence[str], path: Path, header_column_count: int) -> None:
    """Reject what `parse_numbers` would accept as separators: a colon, as in `12:30`, and an empty last cell."""
    for line_number, line in enumerate(lines, 1):
        if ":" in line:
            message = f"{path}, line {line_number}: a value has a colon in it, and is not a number"
            raise UsageError(message, _TEXT_FILE_HINT)
        if line.rstrip().endswith((",", ";")) and 0 < len(split_tokens(line)) < header_column_count:
            raise UsageError(f"{path}, line {line_number}: a value is missing in the last column")


def _infer_table_shape(lines: Sequence[str], path: Path, spec: TensorFileSpec) -> StaticShape:
    """Return the tensor's shape for the table `lines`.

    The rows span the leading dimensions and the columns span the others. A single row or column is a flat list.
    """
    widths = [len(split_tokens(line)) for line in lines]
    row_count = sum(1 for width in widths if width)
    column_count = max(widths, default=0)
    if row_count < 2 or column_count < 2:
        return spec.infer_shape(0, row_count * column_count, str(path))
    for line_number, width in enumerate(widths, 1):
        if width not in (0, column_count):
            message = f"{path}, line {line_number}: the row has {width} of the table's {column_count} columns"
            raise UsageError(message, _TEXT_FILE_HINT)
    spec.check_layout(0, str(path))
    dims = spec.infos[0].shape
    if dims is None:
        return row_count, column_count

    candidate_shapes = set()
    for split_axis in range(1, len(dims)):
        row_shape = _resolve_dims(dims[:split_axis], row_count)
        column_shape = _resolve_dims(dims[split_axis:], column_count)
        if row_shape is not None and column_shape is not None:
            candidate_shapes.add(row_shape + column_shape)
    tensor_label = spec.get_label(0)
    table_size = f"{row_count} rows of {column_count} columns"
    if not candidate_shapes:
        message = f"{tensor_label} is {format_shape(dims)}, but {path} has {table_size}"
        raise UsageError(message, f"remove any index or label column; {_TEXT_FILE_HINT}")
    shape, *other_shapes = candidate_shapes
    # The product is too large if several dynamic dimensions share the rows, or the columns.
    if other_shapes or math.prod(shape) != row_count * column_count:
        message = f"{path}, with {table_size}, matches more than one shape of {tensor_label}, {format_shape(dims)}"
        raise UsageError(message, "set its shape with --shape or --dim")
    return shape


def _resolve_dims(dims: Sequence[Dim], count: int) -> StaticShape | None:
    """Return `dims` with each dynamic one set to `count` / the product of the others, or None if `count` cannot fit."""
    static_size = multiply_static_dims(dims)
    is_static = all(isinstance(dim, int) for dim in dims)
    if not static_size or count % static_size or (is_static and count != static_size):
        return None
    return tuple(dim if isinstance(dim, int) else count // static_size for dim in dims)
