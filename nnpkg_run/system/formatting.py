"""Formatting text for the terminal: escaping, abbreviating and sorting names, and aligning tables."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import groupby, zip_longest

# Control characters, line separators, bidirectional overrides, surrogates (undecodable bytes), and what XML forbids.
_UNSAFE_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MODULE_PREFIX = re.compile(r"\b([a-z_]+\.)+(?=[A-Z])")  # the `torch.nn.` of `torch.nn.Linear`
_NAME_SEGMENT = re.compile(r"[^/;]*[/;]|[^/;]+")  # `a/b;c` has the segments `a/`, `b;` and `c`
_ELLIPSIS = "..."
_DEFAULT_NAME_WIDTH = 40
_SORT_KEY_DIGITS = 20  # enough for any 64-bit integer


def escape_control_characters(text: str) -> str:
    """Return `text` with Python escapes for the characters that could control the terminal or break a line."""
    return _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_for_shell(command: str) -> str:
    """Return `command`, a result of `shlex.join`, with its control characters in the shell's `$'...'` notation."""

    def escape_character(match: re.Match[str]) -> str:
        escapes = "".join(f"\\x{byte:02x}" for byte in os.fsencode(match[0]))
        return f"'$'{escapes}''"  # closes and reopens the single quotes around the argument

    return _UNSAFE_CHARACTER.sub(escape_character, command)


def get_natural_sort_key(name: object) -> list[str]:
    """Return a sort key that orders the numbers in `name` by value, so that `x9` precedes `x10`."""
    parts = re.split(r"(\d+)", str(name))
    padded_parts = [part.zfill(_SORT_KEY_DIGITS) if part.isdecimal() else part for part in parts]
    # The name itself breaks the tie between `x1` and `x01`. The empty string keeps it from being compared with a part.
    return [*padded_parts, "", str(name)]


def shorten_name(name: str, width: int = _DEFAULT_NAME_WIDTH) -> str:
    """Return `name` with its middle replaced by `...` if it is longer than `width`.

    Converters generate names of hundreds of characters, which may differ at either end.
    """
    if len(name) <= width:
        return name
    prefix_length = (width - len(_ELLIPSIS)) // 2
    suffix_length = width - len(_ELLIPSIS) - prefix_length
    return f"{name[:prefix_length]}{_ELLIPSIS}{name[-suffix_length:]}"


def abbreviate_names(names: Sequence[str], width: int = _DEFAULT_NAME_WIDTH) -> list[str]:
    """Return an abbreviation for each of `names`, such that different names have different abbreviations.

    A name longer than `width` is reduced to its suffix if that is unique, and otherwise to the `/`-separated segments
    that distinguish it from the other names. The result exceeds `width` where uniqueness requires that.
    """
    segments_by_name = {name: tuple(_NAME_SEGMENT.findall(name)) for name in names}
    # The names form a trie of segments. `child_counts` has the number of children of each node.
    prefixes = {segments[: index + 1] for segments in segments_by_name.values() for index in range(len(segments))}
    child_counts = Counter(prefix[:-1] for prefix in prefixes)
    suffix_length = width - len(_ELLIPSIS)
    suffix_counts = Counter(name[-suffix_length:] for name in segments_by_name)

    abbreviations = {}
    for name, segments in segments_by_name.items():
        suffix = name[-suffix_length:]
        if len(name) <= width:
            abbreviations[name] = name
        elif suffix_counts[suffix] == 1:
            abbreviations[name] = _ELLIPSIS + suffix
        else:
            abbreviations[name] = _join_distinguishing_segments(segments, child_counts)

    abbreviations = _shorten_if_unique(abbreviations, width, lambda text: _MODULE_PREFIX.sub("", text))
    abbreviations = _shorten_if_unique(abbreviations, width, lambda text: shorten_name(text, width + width // 2))
    return [abbreviations[name] for name in names]


def _join_distinguishing_segments(segments: tuple[str, ...], child_counts: Counter[tuple[str, ...]]) -> str:
    """Join the last segment and those at which the trie of names branches. `.../` replaces each run of the others."""

    def is_distinguishing(index: int) -> bool:
        return index == len(segments) - 1 or child_counts[segments[:index]] > 1

    parts: list[str] = []
    for is_kept, indices in groupby(range(len(segments)), is_distinguishing):
        if is_kept:
            parts.extend(segments[index] for index in indices)
        else:
            parts.append(f"{_ELLIPSIS}/")
    return "".join(parts)


def _shorten_if_unique(abbreviations: dict[str, str], width: int, shorten: Callable[[str], str]) -> dict[str, str]:
    """Return `abbreviations` with `shorten` applied to those longer than `width`, unless that makes two equal."""
    candidates = {name: shorten(text) if len(text) > width else text for name, text in abbreviations.items()}
    counts = Counter(candidates.values())
    return abbreviations | {name: text for name, text in candidates.items() if counts[text] == 1}


def format_table(rows: Sequence[Sequence[str]], right_aligned: Collection[int] = ()) -> list[str]:
    """Return an indented line for each row, omitting empty columns. `right_aligned` holds column indices."""
    escaped_rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*escaped_rows, fillvalue="")]
    lines = []
    for row in escaped_rows:
        line = ""
        for index, (cell, width) in enumerate(zip(row, widths)):
            if width:
                padded_cell = cell.rjust(width) if index in right_aligned else cell.ljust(width)
                line += f"  {padded_cell}"
        lines.append(line.rstrip())
    return lines


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
