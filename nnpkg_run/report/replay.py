"""Formatting options as the command line that would produce them."""

import shlex
from pathlib import Path

from ..options.commands import InferenceOptions, Options
from ..options.fields import get_flag, get_value_type
from ..options.groups import DEFAULT_SEED


def format_command_line(options: Options) -> str | None:
    """Return a shell command that repeats a call without its output files, or None for a model in memory."""
    if not all(isinstance(path, Path) for path in options.paths):
        return None
    argv = ["nnpkg_run", options.command]
    argv += [f"./{path}" if path.startswith("-") else path for path in map(str, options.paths)]
    values_by_flag = {get_flag(field): (field, value) for field, value in options.iter_non_default()}
    if isinstance(options, InferenceOptions) and "--seed" not in values_by_flag and "--load" not in values_by_flag:
        argv += ["--seed", str(DEFAULT_SEED)]
    for flag, (field, value) in values_by_flag.items():
        if field.metadata.get("writes"):
            continue
        if value is True:
            argv.append(flag)
            continue
        for argument in get_value_type(field).format_arguments(value):
            argv += [f"{flag}={argument}"] if argument.startswith("-") else [flag, argument]
    return shlex.join(argv)
