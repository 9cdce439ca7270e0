"""Checking a command's report files before it runs, and writing them when it ends or fails."""

import importlib.util
from contextlib import suppress
from pathlib import Path

from ..commands.path_checks import check_output_paths
from ..errors import Error, ExternalError, UsageError
from ..options.commands import Options
from ..system.extras import format_install_hint
from ..system.output_files import check_replaceable, write_text_atomically
from .files import JSON_REPORT, JUNIT_REPORT, PLOT
from .result import Result


def _get_json_path(options: Options) -> Path | None:
    return None if options.supervision.json == Path("-") else options.supervision.json


def check_report_files(options: Options) -> None:
    """Raise UsageError now for a report that could not be written after the command's work."""
    plot = options.get_value("plot")
    if plot and plot.suffix.lower() not in (".png", ".svg"):
        raise UsageError(f"--plot takes a .png or an .svg file, not {plot}")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib", format_install_hint("plot"))
    reports = [(_get_json_path(options), JSON_REPORT), (options.get_value("junit"), JUNIT_REPORT), (plot, PLOT)]
    for path, kind in reports:
        if path:
            check_replaceable(path, kind)


def write_json_report(options: Options, result: Result) -> None:
    if path := _get_json_path(options):
        write_text_atomically(path, JSON_REPORT, result.format_json())


def write_error_reports(options: Options, error: Error) -> None:
    """Write `error` to `--json` and `--junit`, so that no earlier pass remains there.

    A failure to write them is ignored: `error` is the one to report.
    """
    result = Result.from_error(error)
    if json_path := _get_json_path(options):
        with suppress(ExternalError):
            check_output_paths(options, [json_path])
            write_json_report(options, result)
    if junit_path := options.get_value("junit"):
        from .junit import JUnitCase, format_junit

        case = JUnitCase("nnpkg_run test", 0, "error", error.status, error.message.partition("\n")[0], result.text)
        with suppress(ExternalError):
            check_output_paths(options, [junit_path])
            write_text_atomically(junit_path, JUNIT_REPORT, format_junit([case], 0))
