"""Reading `nnpkg_run.toml`, the settings file that gives the models in a directory their options for `test`.

Each table applies to the models whose paths match its glob pattern:

    [models."quantized/*"]
    steps = 2
    xfail = "the reason"
"""

import glob
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import UsageError, convert_exceptions
from .commands import TestOptions
from .fields import get_value_type
from .groups import ExecutionOptions, GenerationOptions, ModelOptions, NonfiniteOptions, ToleranceOptions
from .value_types import UNNAMED, Arity, ValueType

type OptionValues = dict[str, Any]  # by keyword

SETTINGS_FILE_NAME = "nnpkg_run.toml"
_MARKER_KEYWORDS = ("skip", "xfail")  # as in pytest; these are not options
# A settings file may be untrusted, so no option that names a file is allowed.
_ALLOWED_GROUPS = (GenerationOptions, ModelOptions, ExecutionOptions, NonfiniteOptions, ToleranceOptions)
_OPTION_KEYWORDS = (
    *(option_field.name for group in _ALLOWED_GROUPS for option_field in fields(group)),
    "timeout",
    "require_goldens",
)


@dataclass(frozen=True, eq=False)
class SettingsTable:
    """One `[models."PATTERN"]` table of a settings file."""

    file: Path
    pattern: str
    values: OptionValues  # may also hold `skip` and `xfail`, each a reason or None

    def __str__(self) -> str:
        return f'[models."{self.pattern}"] in {self.file}'

    def match_path(self, path: PurePosixPath) -> bool:
        """Return True if the pattern matches `path` or one of its parents. `path` is relative to the file's directory.

        A component of the pattern also matches itself literally, so `m[1].onnx` matches the file of that name.
        """
        parts = list(PurePosixPath(self.pattern).parts)
        while parts and parts[-1] == "**":  # `a/**` includes `a` itself, which it does not in `full_match`
            parts.pop()
        escaped_parts = [glob.escape(part) if part in path.parts else part for part in parts]
        patterns = {PurePosixPath(*parts), PurePosixPath(*escaped_parts)}
        return any(candidate.full_match(pattern) for candidate in (path, *path.parents) for pattern in patterns)


def read_tables(file: Path) -> list[SettingsTable]:
    """Return the tables of a settings file in order. Raise UsageError for an invalid key or value."""
    with convert_exceptions(UsageError, f"cannot read {file}", UnicodeError):
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    if misplaced_keys := _find_misplaced_keys(document):
        message = f"{file} has the key {misplaced_keys[0]!r} outside a table"
        raise UsageError(message, 'put settings under [models."PATTERN"]')
    tables = []
    for pattern, settings in document.get("models", {}).items():
        table = SettingsTable(file, pattern, values={})
        try:
            table.values.update(_convert_settings(settings))
        except UsageError as error:
            raise UsageError(f"{table}: {error.message}", error.hint) from None
        tables.append(table)
    return tables


def _find_misplaced_keys(document: Mapping[str, Any]) -> list[str]:
    """Return the keys that are not inside a `[models."PATTERN"]` table."""
    models = document.get("models", {})
    if not isinstance(models, dict):
        return ["models"]
    top_level_keys = [key for key in document if key != "models"]
    return top_level_keys + [key for key, value in models.items() if not isinstance(value, dict)]


def _convert_settings(settings: Mapping[str, Any]) -> OptionValues:
    """Return the validated values of one TOML table, by keyword."""
    values: OptionValues = {}
    for key, value in settings.items():
        keyword = key.replace("-", "_")
        if keyword in _MARKER_KEYWORDS:
            values[keyword] = _convert_marker(key, value)
        elif keyword in _OPTION_KEYWORDS:
            value_type = get_value_type(TestOptions.get_fields()[keyword])
            try:
                values[keyword] = _convert_value(value_type, value)
            except TypeError, ValueError:
                raise UsageError(f"{key} takes {value_type.flag_syntax}, not {value!r}") from None
        else:
            raise _make_unknown_key_error(key, value)
    if len(values) < len(settings):
        raise UsageError("a key is given twice, with - and with _")
    TestOptions.from_values((), values)  # checks the options' ranges and choices
    return values


def _make_unknown_key_error(key: str, value: Any) -> UsageError:
    valid_keys = ", ".join(keyword.replace("_", "-") for keyword in (*_OPTION_KEYWORDS, *_MARKER_KEYWORDS))
    hint = f"the keys are {valid_keys}"
    if isinstance(value, dict):  # TOML parses [models.m.onnx] as the table `onnx` inside the table `m`
        hint = f"a pattern with a dot needs quotes; {hint}"
    return UsageError(f"unknown key {key!r}", hint)


def _convert_marker(key: str, value: Any) -> str | None:
    """Return the reason for `skip` or `xfail`, or None for `false`, which cancels the marker of an earlier table."""
    match value:
        case True:
            return "no reason given"
        case False:
            return None
        case str() if value:
            return value
    raise UsageError(f"{key} takes a reason in quotes, true or false, not {value!r}")


def _convert_value(value_type: ValueType, value: Any) -> Any:
    """Convert a TOML value like a Python keyword's value. A per-name item may also be a string in the flag's syntax."""
    if value_type.arity is not Arity.BY_NAME:
        expects_bool = value_type.arity is Arity.SWITCH
        if isinstance(value, bool) != expects_bool or isinstance(value, list | dict):
            raise TypeError(value)
        return value_type.convert(value)
    items = value if isinstance(value, dict) else {UNNAMED: value}
    values_by_name: dict[str, Any] = {}
    for name, item in items.items():
        if isinstance(item, bool):  # would otherwise pass as a number
            raise TypeError(item)
        if isinstance(item, str):
            parsed_name, parsed_item = value_type.parse(f"{name}={item}" if name else item)
            values_by_name[parsed_name] = parsed_item
        else:
            values_by_name.update(value_type.convert({name: item}))
    return values_by_name


def merge_values(layers: Iterable[OptionValues]) -> OptionValues:
    """Return the union of `layers`, in which later values override earlier ones.

    Per-name values, such as `atol = { y = 0.1 }`, are merged. A value without a name replaces all earlier ones.
    """
    merged: OptionValues = {}
    for layer in layers:
        for keyword, value in layer.items():
            if isinstance(value, Mapping) and UNNAMED not in value:
                merged[keyword] = {**merged.get(keyword, {}), **value}
            else:
                merged[keyword] = value
    return merged
