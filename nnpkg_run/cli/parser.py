"""Parsing command-line arguments into a command's options, and formatting `--help`.

argparse only collects the strings that follow each flag. The option's ValueType then parses them, so that the error
messages can state the expected syntax.
"""

import argparse
from collections.abc import Sequence
from dataclasses import Field
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, override

import argparse_dataclass

from .. import __version__
from ..commands.registry import COMMANDS
from ..errors import UsageError
from ..options.commands import Options
from ..options.fields import HelpSection, OptionGroup, get_flag, get_value_type
from ..options.value_types import Arity
from .onert_run_flags import normalize_arguments

_DEFAULT_COMMAND = "run"
_MAX_QUOTED_LENGTH = 80  # characters of an invalid argument that an error message quotes
_TENSOR_NAME_HELP = """\
Where a flag selects a tensor, NAME is its name, its name in a tflite signature,
or its index. Repeat the flag for several tensors. NAME= can be omitted if the
model has one input, and a tolerance without NAME= applies to all outputs."""
_EXIT_CODES_HELP = """\
exit codes:
  0  success: all checks passed
  1  a check failed, or reduce found no failure
  2  invalid arguments or data file
  3  the model could not be loaded or run
  4  a bug in nnpkg_run; -v prints its traceback"""


def parse_arguments(argv: Sequence[str]) -> Options:
    """Return the options of the command that `argv` starts with, or of `run` if it starts with no command name."""
    command_name = _DEFAULT_COMMAND
    if argv and argv[0] in COMMANDS:
        command_name, *argv = argv
    command = COMMANDS[command_name]
    parser = _CommandParser(command_name)
    namespace, extra_arguments = parser.parse_known_args(normalize_arguments(command_name, argv))
    if unknown_flags := [argument for argument in extra_arguments if argument.startswith("-")]:
        parser.error(f"{command_name} does not take {unknown_flags[0]}")
    paths = [*namespace.paths, *extra_arguments]  # argparse collects only the first consecutive positional arguments

    values = {}
    for keyword, option_field in command.options_type.get_fields().items():
        if arguments := getattr(namespace, keyword, None):
            values[keyword] = parser.parse_option(option_field, arguments)
    if command_name == "run":
        paths += [*namespace.nnpackage, *namespace.path]
        if namespace.nnpackage:
            values.setdefault("num_runs", 1)  # a timing option makes the report include onert_run's timing block
    if "json" in values:
        values["json"] = find_report_path(argv, "--json")

    if not paths or "" in paths:
        parser.error(f"{command_name} takes {command.arguments_help}, but got {'an empty string' if paths else 'none'}")
    return command.options_type.from_values(tuple(map(Path, paths)), values)


def find_report_path(argv: Sequence[str], flag: str) -> Path | None:
    """Return the value of `flag` (`--json` or `--junit`), even if the other arguments cannot be parsed."""
    values = [argument.removeprefix(f"{flag}=") for argument in argv if argument.startswith(f"{flag}=")]
    values += [value for argument, value in pairwise(argv) if argument == flag and not value.startswith("--")]
    if not values or not values[0]:
        return None
    if flag == "--json" and values[0] == "/dev/stdout":
        return Path("-")
    return Path(values[0])


class _GroupParser(argparse_dataclass.ArgumentParser):  # type: ignore[misc]
    """A parent parser with the flags of one option group, which argparse-dataclass derives from the group's fields.

    That library supports neither help sections nor repeated flags, so `add_argument` adds both.
    """

    def __init__(self, group_type: type[OptionGroup]) -> None:
        self._title = group_type.help_section.value
        self._argument_group: Any = None  # can be created only after argparse's __init__, which the next line calls
        super().__init__(group_type, add_help=False)

    def add_argument(self, *flags: str, **settings: Any) -> Any:
        """Add a flag that collects its arguments as a list of strings, and sets no attribute if it is absent."""
        settings.pop("type", None)
        settings.setdefault("action", "append")
        settings["default"] = argparse.SUPPRESS
        if self._argument_group is None:
            self._argument_group = self.add_argument_group(self._title)
        return self._argument_group.add_argument(*flags, **settings)


class _CommandParser(argparse.ArgumentParser):
    """The parser of one command. It raises UsageError where argparse would print the usage and exit."""

    def __init__(self, command_name: str) -> None:
        command = COMMANDS[command_name]
        if command_name == _DEFAULT_COMMAND:
            program = "nnpkg_run"
            usage = f"nnpkg_run [{command_name}] {command.metavar} [flags]"
            description = _format_command_list()
        else:
            program = f"nnpkg_run {command_name}"
            usage = f"{program} {command.metavar} [flags]"
            description = command.summary
        has_named_values = any(
            get_value_type(option_field).arity is Arity.BY_NAME
            for option_field in command.options_type.get_fields().values()
        )
        group_types = sorted(command.options_type.get_group_types().values(), key=_get_section_index)
        super().__init__(
            prog=program,
            usage=usage,
            description=description,
            epilog=f"{_TENSOR_NAME_HELP}\n\n{_EXIT_CODES_HELP}" if has_named_values else _EXIT_CODES_HELP,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            parents=[_GroupParser(group_type) for group_type in group_types],
        )
        self.add_argument("paths", nargs="*", metavar=command.metavar, help=command.arguments_help)
        self.add_argument("--version", action="version", version=f"nnpkg_run {__version__}")
        if command_name == "run":
            self._add_onert_run_flags()

    def _add_onert_run_flags(self) -> None:
        """Add the flags of onert_run that correspond to no option."""
        section = next(group for group in self._action_groups if group.title == HelpSection.ONERT_RUN)
        model_settings: dict[str, Any] = {"action": "append", "default": [], "metavar": "PATH"}
        section.add_argument("--nnpackage", help="same as MODEL, and also prints the timings", **model_settings)
        section.add_argument("--path", "--modelfile", help="same as MODEL", **model_settings)
        section.add_argument("--output-sizes", metavar="JSON", help="ignored: output sizes are read after each run")
        section.add_argument("--fixed-input", action="store_true", help="ignored: timed runs always reuse their inputs")

    @override
    def error(self, message: str) -> NoReturn:
        raise UsageError(message.removeprefix("argument "), f"see `{self.prog} --help`")

    def parse_option(self, option_field: Field[Any], arguments: list[str]) -> Any:
        """Return an option's value, given the argument of each occurrence of its flag."""
        arity = get_value_type(option_field).arity
        if arity is Arity.SWITCH:
            return True
        flag = get_flag(option_field)
        values = [self._parse_argument(option_field, argument) for argument in arguments]
        match arity:
            case Arity.LIST:
                return tuple(values)
            case Arity.SINGLE:
                if any(value != values[0] for value in values):
                    self.error(f"{flag} takes one value, but is given {' and '.join(arguments)}")
                return values[0]
            case Arity.BY_NAME:
                values_by_name: dict[str, Any] = {}
                for name, value in values:
                    if name in values_by_name and values_by_name[name] != value:
                        self.error(f"{flag} is given twice for {name!r}" if name else f"{flag} is given twice")
                    values_by_name.setdefault(name, value)
                return values_by_name

    def _parse_argument(self, option_field: Field[Any], argument: str) -> Any:
        flag = get_flag(option_field)
        value_type = get_value_type(option_field)
        if not argument:  # most likely an unset shell variable
            self.error(f"{flag} is given an empty value")
        try:
            return value_type.parse(argument)
        except ValueError, TypeError:
            self.error(f"{flag} takes {value_type.flag_syntax}, not {argument[:_MAX_QUOTED_LENGTH]!r}")


def _format_command_list() -> str:
    lines = [f"  {name:<9}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(["commands (see `nnpkg_run COMMAND --help`; the flags below are those of run):", *lines])


def _get_section_index(group_type: type[OptionGroup]) -> int:
    return list(HelpSection).index(group_type.help_section)
