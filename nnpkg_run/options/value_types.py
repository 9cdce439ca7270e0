"""The value types of options. Each defines how a value is parsed, converted from Python, and formatted as a flag."""

import json
import operator
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

UNNAMED = ""  # the key of a value without a tensor name: it applies to the only input, or to all outputs
_MAX_LITERAL_LENGTH = 2000  # characters of an input's literal value in a replay command
_JSON_LITERAL = re.compile(r'\s*(["\[]|[-\d.e+]+$|true$|false$)')  # the start of a string or list, a number, or a bool


@dataclass
class InlineValue:
    """An input's values, given inline: a number, a string, nested lists or an array."""

    content: Any


class Arity(Enum):
    """How the occurrences of a flag are combined into the option's value."""

    SWITCH = auto()  # the flag takes no argument, and the value is True
    SINGLE = auto()  # one argument; repeating the flag with another value is an error
    LIST = auto()  # a tuple, with an item for each occurrence
    BY_NAME = auto()  # a dict, with an item for each NAME=VALUE


class ValueType(NamedTuple):
    """The functions that read and write the values of an option.

    `parse` reads the argument of one flag; under Arity.BY_NAME it returns (name, item). `convert` validates the whole
    value of a Python keyword. Both raise ValueError or TypeError for an invalid value. `format` is the inverse of
    `parse`, for one item. The two `syntax` fields complete the error message "OPTION takes ...".
    """

    parse: Callable[[str], Any]
    flag_syntax: str
    convert: Callable[[Any], Any]
    keyword_syntax: str
    format: Callable[[Any], str] = str
    arity: Arity = Arity.SINGLE

    def format_arguments(self, value: Any) -> list[str]:
        """Return the argument of each flag that is needed to give `value`."""
        if self.arity is Arity.BY_NAME:
            return [
                self.format(item) if name == UNNAMED else f"{name}={self.format(item)}" for name, item in value.items()
            ]
        if self.arity is Arity.LIST:
            return [self.format(item) for item in value]
        return [self.format(value)]


def _convert_bool(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(value)
    return bool(value)


def _convert_string(value: Any) -> str:
    """Return a plain str, also for a member of the caller's StrEnum, which a worker process could not unpickle."""
    return str.__str__(value)


def _convert_strings(value: Any) -> tuple[str, ...]:
    return tuple(map(_convert_string, [value] if isinstance(value, str) else value))


def _convert_tensor_name(value: Any) -> str | int:
    return _convert_string(value) if isinstance(value, str) else operator.index(value)


def _convert_path(value: Any) -> Path:
    if not os.fspath(value):
        raise ValueError(value)
    return Path(value)


def _parse_number(text: str) -> float:
    """Return an int for an integer, so that an int64 loses no digits, and otherwise a float."""
    return int(text) if re.fullmatch(r"\s*[-+]?\d+\s*", text) else float(text)


def _convert_number(value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError(value)
    return int(value) if isinstance(value, Integral) else float(value)


def _parse_numbers(text: str) -> tuple[float, ...]:
    return tuple(map(_parse_number, text.split(",")))


def _convert_numbers(value: Any) -> tuple[float, ...]:
    return tuple(map(_convert_number, [value] if isinstance(value, Real) else value))


def _parse_range(text: str) -> tuple[float, float]:
    low, high = text.split(":")
    return _parse_number(low), _parse_number(high)


def _convert_range(value: Any) -> tuple[float, float]:
    low, high = value
    return _convert_number(low), _convert_number(high)


def _parse_shard(text: str) -> tuple[int, int]:
    shard_number, shard_count = text.split("/")
    return int(shard_number), int(shard_count)


def _convert_shard(value: Any) -> tuple[int, int]:
    shard_number, shard_count = value
    return operator.index(shard_number), operator.index(shard_count)


def _parse_shape(text: str) -> tuple[int, ...]:
    return () if text in ("", "scalar") else tuple(map(int, re.split("[x,]", text)))


def _convert_shape(value: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, value))


def _format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _parse_indexed_shapes(text: str) -> dict[int, tuple[int, ...]]:
    """Parse onert_run's `[index, [dims], ...]`."""
    items = json.loads(text)
    if not isinstance(items, list):
        raise TypeError(text)
    shapes = {index: tuple(dims) for index, dims in zip(items[::2], items[1::2], strict=True)}
    numbers = [number for index, dims in shapes.items() for number in (index, *dims)]
    if not all(type(number) is int and number >= 0 for number in numbers):  # isinstance would accept a bool
        raise ValueError(text)
    return shapes


def _convert_indexed_shapes(value: Any) -> dict[int, tuple[int, ...]]:
    return {operator.index(index): _convert_shape(shape) for index, shape in dict(value).items()}


def _format_indexed_shapes(shapes: Mapping[int, tuple[int, ...]]) -> str:
    return json.dumps([part for item in shapes.items() for part in item])


def _parse_name_pair(text: str) -> tuple[str, str]:
    reference_name, _, target_name = text.rpartition("=")
    if not reference_name or not target_name:
        raise ValueError(text)
    return reference_name, target_name


def _split_name_and_source(text: str) -> tuple[str, str]:
    """Split `NAME=VALUE`, where both may contain `=`, at the first position whose VALUE is a file or JSON."""
    splits = [(text[: match.start()], text[match.end() :]) for match in re.finditer("=", text)]
    for name, value in [(UNNAMED, text), *splits]:
        if (value and Path(value).exists()) or _JSON_LITERAL.match(value):
            return name, value
    return splits[0] if splits else (UNNAMED, text)


def _parse_input(text: str) -> tuple[str, Path | InlineValue]:
    """Parse `[NAME=]VALUE`, where VALUE is a JSON literal or otherwise a path."""
    name, value = _split_name_and_source(text)
    if not value:
        raise ValueError(text)
    try:
        return name, InlineValue(json.loads(value))
    except ValueError:
        if value.lstrip().startswith(("[", '"')) and not Path(value).exists():
            raise  # this is malformed JSON rather than a missing file
        return name, Path(value)


def _convert_input(value: Any) -> Path | InlineValue:
    if isinstance(value, str | os.PathLike):
        return _convert_path(value)
    if not hasattr(value, "__array__"):
        return InlineValue(value)
    import numpy as np

    return InlineValue(np.asarray(value))


def _to_json_value(value: Any) -> Any:
    """Convert a numpy array, a numpy scalar or bytes to a type that `json` can serialize."""
    return value.tolist() if hasattr(value, "tolist") else os.fsdecode(value)


def _format_input(value: Path | InlineValue) -> str:
    """Return the path, the value as JSON, or a placeholder if the JSON would be too long for a command line."""
    if isinstance(value, Path):
        return str(value)
    if getattr(value.content, "size", 0) <= _MAX_LITERAL_LENGTH:
        text = json.dumps(value.content, default=_to_json_value)
        if len(text) <= _MAX_LITERAL_LENGTH:
            return text
    return "<save the array as .npy, and name the file here>"


def _parse_named_path(text: str) -> tuple[str, Path]:
    name, value = _split_name_and_source(text)
    return name, _convert_path(value)


def _make_named_parser(parse_item: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    """Return a parser of `[NAME=]ITEM`."""

    def parse_named_item(text: str) -> tuple[str, Any]:
        name, _, item = text.rpartition("=")
        return name, parse_item(item)

    return parse_named_item


def _make_named_converter(convert_item: Callable[[Any], Any]) -> Callable[[Any], dict[Any, Any]]:
    """Return a converter of a mapping from tensor names to items, or of one item without a name."""

    def convert_named_items(value: Any) -> dict[Any, Any]:
        items = value if isinstance(value, Mapping) else {UNNAMED: value}
        return {_convert_tensor_name(name): convert_item(item) for name, item in items.items()}

    return convert_named_items


def _make_formatter(separator: str) -> Callable[[Any], str]:
    return lambda items: separator.join(map(str, items))


SWITCH = ValueType(bool, "true or false", _convert_bool, "True or False", arity=Arity.SWITCH)
STRING = ValueType(str, "a string", _convert_string, "a string")
INTEGER = ValueType(int, "an integer", operator.index, "an integer")
NUMBER = ValueType(float, "a number", _convert_number, "a number")
PATH = ValueType(Path, "a path", _convert_path, "a path")
ENGINES = ValueType(str, "an engine", _convert_strings, "an engine name, or a list of two", arity=Arity.LIST)
SHARD = ValueType(_parse_shard, "K/N", _convert_shard, "(K, N)", _make_formatter("/"))
CHANNEL_VALUES = ValueType(
    _parse_numbers,
    "a number, or one per channel: 124,116,104",
    _convert_numbers,
    "a number, or one per channel",
    _make_formatter(","),
)
INDEXED_SHAPES = ValueType(
    _parse_indexed_shapes,
    "[index, [dims], ...], such as '[0, [1, 8, 8, 3]]'",
    _convert_indexed_shapes,
    "{index: shape}",
    _format_indexed_shapes,
)
INDEXED_SHAPES_OR_H5 = ValueType(
    lambda text: "h5" if text.lower() == "h5" else _parse_indexed_shapes(text),
    f"h5 or {INDEXED_SHAPES.flag_syntax}",
    lambda value: value if value == "h5" else _convert_indexed_shapes(value),
    '"h5" or {index: shape}',
    lambda value: value if value == "h5" else _format_indexed_shapes(value),
)
NAMED_RANGES = ValueType(
    _make_named_parser(_parse_range),
    "NAME=LO:HI",
    _make_named_converter(_convert_range),
    "{name: (low, high)}",
    _make_formatter(":"),
    Arity.BY_NAME,
)
NAMED_SHAPES = ValueType(
    _make_named_parser(_parse_shape),
    "NAME=1x8x8x3",
    _make_named_converter(_convert_shape),
    "{name: (1, 8, 8, 3)}",
    _format_shape,
    Arity.BY_NAME,
)
NAMED_SIZES = ValueType(
    _make_named_parser(int), "NAME=N", _make_named_converter(operator.index), "{name: size}", arity=Arity.BY_NAME
)
NAMED_NUMBERS = ValueType(
    _make_named_parser(_parse_number),
    "a number or NAME=NUMBER",
    _make_named_converter(_convert_number),
    "a number, or {name: number}",
    arity=Arity.BY_NAME,
)
NAME_PAIRS = ValueType(
    _parse_name_pair,
    "NAME_IN_A=NAME_IN_B",
    _make_named_converter(_convert_tensor_name),
    "{name in A: name in B}",
    arity=Arity.BY_NAME,
)
NAMED_INPUTS = ValueType(
    _parse_input,
    "NAME=FILE, or NAME= and valid JSON",
    _make_named_converter(_convert_input),
    "{name: array or path}",
    _format_input,
    Arity.BY_NAME,
)
NAMED_PATHS = ValueType(
    _parse_named_path,
    "PATH or NAME=FILE",
    _make_named_converter(_convert_path),
    "a path, or {name: path}",
    arity=Arity.BY_NAME,
)
