"""Running a command line: parse the arguments, execute the command, and print its result."""

import sys
from collections.abc import Sequence
from pathlib import Path

from ..dispatch import execute_command
from ..errors import Error, catch_internal_errors
from ..options.commands import Options, TestOptions
from ..report.result import Result
from ..report.writing import check_report_files, write_error_reports
from .parser import find_report_path, parse_arguments
from .progress import show_progress_bar

_PROGRESS_UNIT_BY_COMMAND = {"test": "model", "reduce": "attempt", "profile": "operator"}
_DEFAULT_PROGRESS_UNIT = "sample"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`), and return its exit code."""
    argv = sys.argv[1:] if argv is None else list(argv)
    json_path = find_report_path(argv, "--json")
    prints_json = json_path == Path("-")
    try:
        options = _parse_or_report_error(argv, json_path)
        progress_unit = _PROGRESS_UNIT_BY_COMMAND.get(options.command, _DEFAULT_PROGRESS_UNIT)
        with show_progress_bar(progress_unit) as progress:
            result = execute_command(options, progress)
    except Error as error:
        error_result = Result.from_error(error)
        print(error_result, file=sys.stderr)
        if prints_json:
            print(error_result.format_json(), end="", flush=True)
        return error.exit_code
    print(result.format_json() if prints_json else f"{result}\n", end="", flush=True)
    return result.exit_code


def _parse_or_report_error(argv: Sequence[str], json_path: Path | None) -> Options:
    """Parse `argv`. On an error, write it to the `--json` and `--junit` files too, so that no stale report remains."""
    try:
        with catch_internal_errors():
            return parse_arguments(argv)
    except Error as error:
        junit_path = find_report_path(argv, "--junit") if argv[:1] == ["test"] else None
        report_options = TestOptions.from_values((), {"json": json_path, "junit": junit_path})
        write_error_reports(report_options, error)
        # In `--json model.onnx`, the flag has consumed the model's path. That error is the more useful one.
        check_report_files(report_options)
        raise
