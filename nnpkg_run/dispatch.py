"""Running a command in a supervised worker process, and writing its report files."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from .commands.path_checks import check_output_paths
from .errors import (
    CrashError,
    Error,
    ExternalError,
    InferenceError,
    WorkerTimeoutError,
    catch_internal_errors,
    format_exception_message,
)
from .model.source import get_model_name
from .options.commands import (
    DiffOptions,
    InspectOptions,
    Options,
    PackOptions,
    ProfileOptions,
    ReduceOptions,
    RunOptions,
    TestOptions,
)
from .report.replay import format_command_line
from .report.result import Result
from .report.writing import check_report_files, write_error_reports, write_json_report
from .system.logs import log_to_stderr
from .system.temporary_files import make_temporary_directory, make_temporary_path
from .system.worker_pool import Progress, ignore_progress, run_in_worker

type Task[T] = Callable[[Progress], T]


def execute_command(options: Options, progress: Progress) -> Result:
    """Run the command that `options` is for, and return its report. A crash or a timeout raises an Error."""
    with _handle_reports_and_logging(options):
        if isinstance(options, TestOptions | ReduceOptions):  # these start a worker for each model or subgraph
            result = _run_and_report(options, progress)
        else:
            result = _run_supervised(partial(_run_and_report, options), options, progress)
        write_json_report(options, result)
    return result


def execute_function_diff(function: Callable[..., Any], options: DiffOptions) -> Result:
    """Run `diff` with `function`, called in this process, as the reference. Its exceptions propagate unchanged."""
    from .commands.diff.function import diff_function, record_model_run
    from .report.diff import report_diff
    from .system.spawn import run_in_subprocess

    with make_temporary_directory() as directory:
        task = partial(record_model_run, options, directory)
        recorded_run = run_in_subprocess(partial(_execute_task, task, options))
        try:
            result = report_diff(diff_function(function, recorded_run, options), options)
        except Error as error:
            write_error_reports(options, error)
            raise
        except Exception as error:
            write_error_reports(options, Error(f"{type(error).__name__}: {format_exception_message(error)}"))
            raise
    write_json_report(options, result)
    return result


def _execute_task[T](task: Task[T], options: Options) -> T:
    with _handle_reports_and_logging(options):
        return _run_supervised(task, options, ignore_progress)


def _run_and_report(options: Options, progress: Progress) -> Result:
    """Run a command in this process. Each one imports its modules only here, which keeps the others' start fast."""
    match options:
        case RunOptions():
            from .commands.run import run
            from .report.run import report_run

            return report_run(run(options, progress), options)
        case InspectOptions():
            from .commands.inspect import inspect
            from .report.inspect import report_inspection

            return report_inspection(inspect(options))
        case DiffOptions():
            from .commands.diff.command import diff
            from .report.diff import report_diff

            return report_diff(diff(options, progress), options)
        case TestOptions():
            from .commands.test.command import test
            from .report.test import report_suite

            return report_suite(test(options, progress), options)
        case PackOptions():
            from .commands.pack.command import pack
            from .report.pack import report_package

            return report_package(pack(options, progress), options)
        case ReduceOptions():
            from .commands.reduce import reduce
            from .report.reduce import report_reduction

            return report_reduction(reduce(options, progress), options)
        case ProfileOptions():
            from .commands.profile import profile
            from .report.profile import report_profiles

            return report_profiles(profile(options, progress), options)
    raise TypeError(f"{type(options).__name__} is not the options of a command")


@contextmanager
def _handle_reports_and_logging(options: Options) -> Iterator[None]:
    """Check the command's output paths, show its log, and write an error in the block to its report files."""
    with log_to_stderr(_get_log_level(options)):
        try:
            with catch_internal_errors():
                check_output_paths(options)
                check_report_files(options)
                yield
        except Error as error:
            write_error_reports(options, error)
            raise


def _get_log_level(options: Options) -> int | None:
    """Return the level to log on stderr. onert_run's `-v 1` adds only the traceback of an internal error."""
    verbose_level = options.get_value("verbose_level") or 0
    if options.supervision.verbose or verbose_level > 1:
        return logging.DEBUG
    return logging.ERROR if verbose_level == 1 else None


def _run_supervised[T](task: Task[T], options: Options, progress: Progress) -> T:
    """Run `task` in a worker under `--timeout`. An error of the model gets the command line that replays it."""
    with make_temporary_path() as context_log:
        try:
            return run_in_worker(task, options.supervision.timeout, progress, context_log)
        except (CrashError, WorkerTimeoutError) as error:
            model_names = ", ".join(map(get_model_name, options.paths))
            hint = _dump_crash_inputs(options, error, context_log)
            raise type(error)(f"{model_names}: {error.message}", hint, format_command_line(options)) from None
        except InferenceError as error:
            error.replay = format_command_line(options)
            raise


def _dump_crash_inputs(options: Options, error: Error, context_log: Path) -> str | None:
    """Write `--dump-input` for a worker that has died. Return a hint that names the files, or says why that failed."""
    if not error.crash_context or not isinstance(options, RunOptions | DiffOptions):
        return None
    from .execution.dump_writer import DumpWriter, dump_crash_inputs

    force_float = isinstance(options, RunOptions) and options.conversion.force_float
    writer = DumpWriter(options.model.layout, force_float)
    task = partial(dump_crash_inputs, writer, options.input_dumps, context_log, error.crash_context)
    try:
        paths = run_in_worker(task, None, None)
    except ExternalError as write_error:
        return write_error.message
    return f"the inputs that were running are in {', '.join(map(str, paths))}"
