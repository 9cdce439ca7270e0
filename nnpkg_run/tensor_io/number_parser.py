"""Parse a list of numbers from text, and reject text that has more than one interpretation.

Whitespace, commas, semicolons and colons all separate values, and a token is the text between separators. numpy parses
the whole text first. If that fails, a slower parser converts one token at a time, and reports the line of a bad one.
Substring tests precede some regular expressions, because they are much faster on a large file.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from ..errors import UsageError
from ..tensor.convert import cast_losslessly
from ..tensor.dtypes import Array, DType
from ..tensor.info import TensorInfo

MAX_EXCERPT_LENGTH = 40  # characters of the file that a message quotes

_SEPARATORS_TO_SPACES = str.maketrans(",;:", "   ")
_SEPARATORS_TO_COMMAS = str.maketrans({";": ",", " ": None, "\t": None})
_DELETE_INTEGER_CHARACTERS = str.maketrans("", "", "0123456789+- \t\n")

# A comma between digits, on a line that also uses another separator.
_DECIMAL_COMMA = re.compile(
    r"""
      \d , \d [^\s,;]* [ \t;]+ [-+]? \d     # before the other separator: `0,5 1` or `0,5;1`
    | \d [ \t;]+ [-+]? \d+ , \d             # after it: `1 0,5` or `1;0,5`
    """,
    re.VERBOSE,
)
# A text whose every line is like `12` or `1,25`: one column with decimal commas, or two columns of integers.
_ONE_OR_TWO_COLUMNS = re.compile(
    r"""
    \s*
    (?:
        [-+]? \d+                               # an integer
        (?: , \d+ (?: [eE] [-+]? \d+ )? )?      # optionally a comma, digits and an exponent
        [ \t;]* (?: \n \s* | \Z )               # the end of the line
    )++                                         # possessive, so that no backtracking state is kept for each line
    """,
    re.VERBOSE,
)
# Non-whitespace text with a comma in it, such as `1,25`.
_TEXT_WITH_COMMA = re.compile(r"\S*,\S*")
# The next two patterns start with the space and look behind for the digit, because `re` finds a literal start faster.
# A space between a digit and exactly three digits, as in `3 000`.
_THOUSANDS_SPACE = re.compile(r" (?<=\d )\d{3}\b")
# A no-break space (U+00A0 or U+202F) between two digits, as French spreadsheets write `3 000`.
_THOUSANDS_NO_BREAK_SPACE = re.compile(r"[\u00a0\u202f](?<=\d.)\d")
# A line such as `# a header`, which np.savetxt writes.
_COMMENT_LINE = re.compile(r"^# .*", re.MULTILINE)
# Consecutive commas before a value on the same line, as in `1,,2`. Trailing ones, as in `1,2,,`, do not match.
_EMPTY_FIELD = re.compile(r",,+[^\n,]")
# A line of only separators, such as `,,` or `; ;`.
_EMPTY_ROW = re.compile(r"^[ \t]*[,;][,; \t]*$", re.MULTILINE)
# The part of a long text that np.loadtxt gets as one line, which bounds its memory.
_TEXT_CHUNK = re.compile(
    r"""
    \S                  # the start of a token
    [\s\S]{0,500000}    # any characters, including line breaks
    \S*                 # the rest of the last token
    """,
    re.VERBOSE,
)
# One token, such as `-2.5`, once all separators are whitespace.
_TOKEN = re.compile(r"\S+")
# The word `true` or `false`, in any case.
_BOOL_LITERAL = re.compile(r"\b(?:true|false)\b", re.IGNORECASE)
_BOOL_DIGITS = {"true": "1", "false": "0"}


def parse_numbers(text: str, path: Path, info: TensorInfo | None, requires_quantized_text: bool) -> Array:
    """Return the numbers in `text`, the content of `path`, as a vector with the dtype of `info`.

    Without `info`, return int64 if all tokens are integer literals, and otherwise float64. For a quantized `info`,
    other tokens are real values: return them as float64, or raise UsageError if `requires_quantized_text` is true.
    """
    if "#" in text:
        text = _COMMENT_LINE.sub("", text)
    _check_separators(text, path, info)
    text = text.translate(_SEPARATORS_TO_SPACES)
    if info and info.dtype.kind == "f":
        return _parse_floats(text, path, info.dtype)
    if info and info.dtype is DType.BOOL:
        text = _BOOL_LITERAL.sub(lambda match: _BOOL_DIGITS[match[0].lower()], text)
    has_only_integer_literals = not text.translate(_DELETE_INTEGER_CHARACTERS).strip()
    if not has_only_integer_literals and (not info or info.quantization):
        values = _parse_floats(text, path, DType.FLOAT64)
        if info and requires_quantized_text:  # parse again, to raise an error with the line of the first non-integer
            hint = f"pass --quantize-input to convert real values with {info.quantization}"
            _parse_tokens(text, path, int, f"is not an integer, as {info.dtype} requires", hint)
        return values
    return _parse_integers(text, path, info.dtype if info else DType.INT64, has_only_integer_literals)


def split_tokens(text: str) -> list[str]:
    return text.translate(_SEPARATORS_TO_SPACES).split()


def _format_location(path: Path, match: re.Match[str]) -> str:
    """Return `PATH, line N` for the start of `match`."""
    line_number = match.string.count("\n", 0, match.start()) + 1
    return f"{path}, line {line_number}"


def check_empty_rows(text: str, path: Path, info: TensorInfo | None) -> None:
    """Raise UsageError for a row of only separators, unless the other rows fill the static shape of `info`.

    Such a row is ambiguous: a spreadsheet writes it for a blank row, and pandas for a row of missing values.
    """
    empty_row = _EMPTY_ROW.search(text)
    if not empty_row:
        return
    if info and info.static_shape is not None and math.prod(info.static_shape) == len(split_tokens(text)):
        return
    message = f"{_format_location(path, empty_row)}: the row has separators but no values"
    raise UsageError(message, "fill in its values, or remove it if it is blank")


def _check_separators(text: str, path: Path, info: TensorInfo | None) -> None:
    """Raise UsageError for a missing value, a possible decimal comma, or a possible thousands separator."""
    thousands_separator = None
    if "," in text or ";" in text:
        check_empty_rows(text.rstrip(",; \t\n"), path, info)
        # With a comma at the start of each line, an empty first field also appears as consecutive commas.
        comma_separated_text = "," + text.translate(_SEPARATORS_TO_COMMAS).replace("\n", "\n,")
        if empty_field := _EMPTY_FIELD.search(comma_separated_text):
            raise UsageError(f"{_format_location(path, empty_field)}: a value is missing between separators")
        if comma := _find_ambiguous_comma(text, info):
            problem = f"the comma in {comma[0][:MAX_EXCERPT_LENGTH]!r} could be a decimal comma or a separator"
            hint = "write decimals with a point, and use one kind of separator"
            raise UsageError(f"{_format_location(path, comma)}: {problem}", hint)
        thousands_separator = _THOUSANDS_SPACE.search(text)
    if not thousands_separator and not text.isascii():
        thousands_separator = _THOUSANDS_NO_BREAK_SPACE.search(text)
    if thousands_separator:
        problem = "a space between digits could group thousands or separate values"
        raise UsageError(f"{_format_location(path, thousands_separator)}: {problem}", "use one kind of separator")


def _find_ambiguous_comma(text: str, info: TensorInfo | None) -> re.Match[str] | None:
    """Return a match around the first comma that could be a decimal comma, or None if all are separators."""
    remaining_text = text.replace(", ", "")  # a comma before a space is always a separator
    has_mixed_separators = "," in remaining_text and any(separator in remaining_text for separator in " \t;")
    if has_mixed_separators and (match := _DECIMAL_COMMA.search(text)):
        return match
    expects_floats = not info or info.dtype.kind == "f"
    if "," not in text or "." in text or not expects_floats or not _ONE_OR_TWO_COLUMNS.fullmatch(text):
        return None
    # The commas are separators only if every row has two values, and the tensor's shape confirms that.
    value_count = len(split_tokens(text))
    row_count = len(text.split())
    if info and value_count == 2 * row_count:
        has_two_columns = (info.shape or ())[-1:] == (2,)
        if has_two_columns or info.nbytes == value_count * info.dtype.itemsize:
            return None
    return _TEXT_WITH_COMMA.search(text)


def _parse_with_numpy(text: str, dtype: DTypeLike) -> Array | None:
    """Return the whitespace-separated values of `text`, or None if numpy cannot parse one of them as `dtype`."""
    arrays = [np.empty(0, dtype)]  # np.concatenate needs at least one array
    for chunk in _TEXT_CHUNK.finditer(text):
        try:
            arrays.append(np.loadtxt([chunk[0].replace("\n", " ")], dtype, comments=None, ndmin=1))
        except ValueError:
            return None
    return np.concatenate(arrays)


def _parse_tokens(
    text: str, path: Path, parse_token: Callable[[str], float | None], problem: str, hint: str | None = None
) -> list[float]:
    """Return the result of `parse_token` for each whitespace-separated token of `text`.

    If it returns None or raises, raise UsageError with the line number, the token, `problem` and `hint`.
    """
    values = []
    for match in _TOKEN.finditer(text):
        token = match[0]
        value = None
        if token.isascii() and "_" not in token:  # Python would accept 1_000, and the digits of other scripts
            with suppress(ValueError, ArithmeticError):
                value = parse_token(token)
        if value is None:
            raise UsageError(f"{_format_location(path, match)}: {token[:MAX_EXCERPT_LENGTH]!r} {problem}", hint)
        values.append(value)
    return values


def _parse_floats(text: str, path: Path, dtype: DType) -> Array:
    """Return the values of `text` as the float type `dtype`. Raise UsageError if one is malformed or overflows."""

    def parse_float_in_range(token: str) -> float | None:
        value = float(token)
        return None if cast_losslessly(np.array(value), dtype.dtype) is None else value

    float64_values = _parse_with_numpy(text, np.float64)
    if float64_values is None:
        float64_values = np.array(_parse_tokens(text, path, float, "is not a number"))
    values = cast_losslessly(float64_values, dtype.dtype)
    if values is not None:
        return values
    return np.array(_parse_tokens(text, path, parse_float_in_range, f"does not fit {dtype}"))


def _parse_integers(text: str, path: Path, dtype: DType, has_only_integer_literals: bool) -> Array:
    """Return the values of `text` as the integer or bool type `dtype`. Raise UsageError if one is not exact in it."""
    min_value, max_value = dtype.limits

    def parse_integer(token: str) -> int | None:
        # np.savetxt writes integers like 1.0 or 1e3. Decimal parses those without the rounding error of a float.
        value = Decimal(token)
        is_valid = min_value <= value <= max_value and value == value.to_integral_value()
        return int(value) if is_valid else None

    if has_only_integer_literals:
        wide_values = _parse_with_numpy(text, np.uint64 if dtype is DType.UINT64 else np.int64)
        values = None if wide_values is None else cast_losslessly(wide_values, dtype.dtype)
        if values is not None:
            return values
    return np.array(_parse_tokens(text, path, parse_integer, f"is not a value of {dtype}"), dtype.dtype)
