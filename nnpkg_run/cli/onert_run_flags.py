"""Translating the flag syntax of onert_run, the model runner of Samsung's ONE project, into that of nnpkg_run."""

import re
from collections import deque
from collections.abc import Sequence

from ..errors import UsageError

_FLAG_ALIASES = {"--t": "--run-delay"}
# Older versions of onert_run give these switches a value.
_SWITCHES = ("-m", "--mem-poll", "-p", "--write-report", "--fixed-input", "--force-float", "-g", "--gpumem-poll")
_BOOLEANS = {"1": True, "true": True, "on": True, "yes": True, "0": False, "false": False, "off": False, "no": False}
# For each of these flags, the value with which onert_run behaves as if the flag were absent.
_NO_OP_VALUES = {
    **dict.fromkeys(["--shape-prepare", "--shape-run", "--output-shape", "-q", "--quantize", "-c", "--codegen"], ""),
    "--minmax-runs": "0",
}
_UNSUPPORTED_FEATURES = {
    **dict.fromkeys(["-g", "--gpumem-poll"], "GPU memory polling"),
    **dict.fromkeys(["-q", "--quantize", "--qpath", "--minmax-runs"], "on-device quantization"),
    **dict.fromkeys(["-c", "--codegen", "--cpath"], "on-device compilation"),
}


def normalize_arguments(command: str, argv: Sequence[str]) -> list[str]:
    """Return `argv` with hyphens in long flags, no values after switches, and without the flags that have no effect.

    Raise UsageError for a flag that requests an unsupported feature of onert_run.
    """
    pending = deque(argv)
    normalized: list[str] = []
    while pending:
        argument = pending.popleft()
        if argument == "--":
            return [*normalized, argument, *pending]
        flag, value = _split_flag(argument)
        if value is None and pending and _should_consume_argument(flag, pending[0]):
            value = pending.popleft()
        if flag == "-v" and value is not None:  # without a value, -v is --verbose
            if command == "run":
                flag = "--verbose-level"
            elif int(value) > 0:  # the other commands have no levels
                value = None
            else:
                continue
        if flag in _SWITCHES and value is not None and value.lower() in _BOOLEANS:
            if not _BOOLEANS[value.lower()]:
                continue
            value = None
        if flag in _NO_OP_VALUES and value == _NO_OP_VALUES[flag]:
            continue
        if flag in _UNSUPPORTED_FEATURES:
            raise UsageError(f"{flag} is onert_run's {_UNSUPPORTED_FEATURES[flag]}, which nnpkg_run does not support")
        normalized.append(flag if value is None else f"{flag}={value}")
    return normalized


def _split_flag(argument: str) -> tuple[str, str | None]:
    """Return the normalized flag and the value of `--flag=value`. Any other argument has the value None."""
    if match := re.fullmatch(r"-v=?(-?\d+)", argument):
        return "-v", match[1]
    if not argument.startswith("--"):
        return argument, None
    flag, separator, value = argument.partition("=")
    flag = flag.replace("_", "-")
    return _FLAG_ALIASES.get(flag, flag), value if separator else None


def _should_consume_argument(flag: str, argument: str) -> bool:
    """Return True if `argument` is a value of `flag` that argparse must not see on its own."""
    if flag == "-v":
        return argument.removeprefix("-").isdecimal()
    if flag in _SWITCHES:
        return argument.lower() in _BOOLEANS
    if flag == "--range":
        return True  # argparse would parse `-1:1` as a flag
    return argument == _NO_OP_VALUES.get(flag)
