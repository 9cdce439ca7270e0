"""Declaring an option as a dataclass field, and the base class of option groups.

A field's name is the option's Python keyword. With hyphens for underscores, it is also the flag and the settings key.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from enum import StrEnum
from typing import Any, ClassVar

from ..errors import UsageError
from .value_types import SWITCH, Arity, ValueType

_DEFAULT_BY_ARITY = {Arity.SWITCH: False, Arity.SINGLE: None, Arity.LIST: ()}


class HelpSection(StrEnum):
    """The section titles of `--help`, in the order in which they are printed."""

    GENERATION = "Input generation"
    INPUT_FILES = "Input files"
    OUTPUT_FILES = "Output files"
    MODEL = "Model"
    CONVERSION = "Type conversion"
    CHECKS = "Checks"
    EXECUTION = "Execution"
    TIMING = "Timing"
    ONERT_RUN = "onert_run compatibility"
    REPORT = "Reporting and timeout"
    TEST_SUITE = "Test suite"
    PACKAGE = "Package"


def declare_option(
    value_type: ValueType,
    help_text: str,
    *,
    metavar: str | None = None,
    flags: Sequence[str] = (),
    choices: Sequence[str] | None = None,
    minimum: float | None = None,
    maximum: float = math.inf,
    writes: bool = False,
) -> Any:
    """Return a dataclass field for an option, with the metadata that argparse-dataclass reads.

    `flags` replaces the flag that is derived from the field's name; the last one is used in messages. `minimum` and
    `maximum` are inclusive, and are checked only if `minimum` is given. `writes` marks an option that makes the
    command write files: its path is checked as an output, and replay commands omit it.
    """
    metadata: dict[str, Any] = {
        "value_type": value_type,
        "minimum": minimum,
        "maximum": maximum,
        "writes": writes,
        "type": value_type.parse,
        "help": help_text,
        "metavar": metavar,
        "choices": choices,
    }
    if flags:
        metadata["args"] = list(flags)
    if value_type.arity is Arity.BY_NAME:
        return field(default_factory=dict, metadata=metadata)
    return field(default=_DEFAULT_BY_ARITY[value_type.arity], metadata=metadata)


def declare_switch(help_text: str, *, flags: Sequence[str] = (), writes: bool = False) -> Any:
    """Return a dataclass field for a boolean option, whose flag takes no argument."""
    return declare_option(SWITCH, help_text, flags=flags, writes=writes)


def get_value_type(option_field: Field[Any]) -> ValueType:
    value_type: ValueType = option_field.metadata["value_type"]
    return value_type


def get_flag(option_field: Field[Any]) -> str:
    """Return the option's long flag, such as `--keep-state`."""
    if flags := option_field.metadata.get("args"):
        return str(flags[-1])
    return format_flag(option_field.name)


def format_flag(keyword: str) -> str:
    """Return the flag of an option that declares no other spelling: `min_snr` becomes `--min-snr`."""
    return "--" + keyword.replace("_", "-")


@dataclass(frozen=True)
class OptionGroup:
    """Related options. Creating a group raises UsageError for a value outside its option's range or choices."""

    help_section: ClassVar[HelpSection]

    def __post_init__(self) -> None:
        for option_field, value in self.iter_non_default():
            _check_range(option_field, value)
            _check_choice(option_field, value)

    def iter_non_default(self) -> Iterator[tuple[Field[Any], Any]]:
        """Yield (field, value) for each option whose value differs from its default."""
        for option_field in fields(self):
            value = getattr(self, option_field.name)
            default: object = {} if option_field.default is MISSING else option_field.default
            if value != default:
                yield option_field, value


def _check_range(option_field: Field[Any], value: Any) -> None:
    minimum = option_field.metadata["minimum"]
    maximum = option_field.metadata["maximum"]
    if minimum is None or (minimum <= value <= maximum and value != math.inf):
        return
    limits = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    raise UsageError(f"{get_flag(option_field)} cannot be {value}", f"use a number {limits}")


def _check_choice(option_field: Field[Any], value: Any) -> None:
    choices = option_field.metadata["choices"]
    if choices is not None and value not in choices:
        raise UsageError(f"{get_flag(option_field)} cannot be {value!r}", f"use one of {', '.join(choices)}")


def get_non_default_flags(*groups: OptionGroup) -> list[str]:
    """Return the flag of each option in `groups` whose value differs from its default."""
    return [get_flag(option_field) for group in groups for option_field, _ in group.iter_non_default()]
