"""The report of `reduce`."""

from dataclasses import replace
from pathlib import Path

from ..commands.reduce import ReduceResult
from ..model.graph import Operator
from ..options.commands import DiffOptions, Options, ReduceOptions, RunOptions
from ..options.groups import GenerationOptions, InputOptions, SupervisionOptions
from ..package.manifest import GOLDENS_DIRECTORY
from ..reduction.failure_check import Failure
from ..status import Status
from ..system.formatting import abbreviate_names, escape_control_characters, format_count, format_table
from .replay import format_command_line
from .result import Result, escape_lines, format_replay
from .sections import format_written_paths

_MAX_LISTED_OPERATORS = 20
_DEFAULT_REPLAY_TIMEOUT = 10  # seconds, so that replaying a hang ends


def report_reduction(result: ReduceResult, options: ReduceOptions) -> Result:
    title = escape_control_characters(f"{result.model_name} on {' and '.join(result.engines)}")
    failure = result.failure
    if not failure:
        lines = [f"{title}: nothing fails, so nothing was written"]
        return Result.from_sections(result.status, {"failure": None, "path": None}, lines)
    is_zip = result.path.suffix.lower() == ".zip"
    directory = Path(result.path.stem) if is_zip else result.path
    replay = format_command_line(_make_replay_options(directory, failure, options))
    document = {
        "failure": {"status": failure.status, "engine": failure.engine or None, "message": failure.message},
        "path": str(result.path),
        "files": result.files,
        "operators": [operator.as_json() for operator in result.operators],
        "operators_before": result.original_operator_count,
        "tries": result.attempt_count,
        "replay": replay,
    }
    original_count = format_count(result.original_operator_count, "operator")
    unzip_hint = ["unzip it first, to replay it"] if is_zip else []
    return Result.from_sections(
        result.status,
        document,
        [f"{title}: the failure needs {len(result.operators)} of its {original_count}"],
        _format_operators(result.operators),
        [f"{failure.status}:", *(f"  {line}" if line else "" for line in escape_lines(failure.message))],
        _format_files(result),
        [*unzip_hint, *format_replay(replay)],
    )


def _make_replay_options(directory: Path, failure: Failure, options: ReduceOptions) -> Options:
    """Return the options of the command that shows `failure` on the reduced package in `directory`."""
    generation = GenerationOptions(seed=options.generation.seed)
    inputs = InputOptions(load=directory / GOLDENS_DIRECTORY / "input.h5")
    if failure.status == Status.MISMATCH:
        return DiffOptions(
            paths=(directory,),
            generation=generation,
            inputs=inputs,
            execution=options.execution,
            tolerances=options.tolerances,
        )
    timeout = None
    if failure.status == Status.TIMEOUT:
        timeout = options.supervision.timeout or _DEFAULT_REPLAY_TIMEOUT
    return RunOptions(
        paths=(directory,),
        generation=generation,
        inputs=inputs,
        execution=replace(options.execution, engine=(failure.engine,)),
        supervision=SupervisionOptions(timeout=timeout),
    )


def _format_operators(operators: list[Operator]) -> list[str]:
    listed = operators[:_MAX_LISTED_OPERATORS]
    names = abbreviate_names([operator.name for operator in listed], 60)
    lines = format_table([[f"#{operator.index}", operator.type, name] for operator, name in zip(listed, names)])
    return [*lines, "  ..."] if len(listed) < len(operators) else lines


def _format_files(result: ReduceResult) -> list[str]:
    lines = format_written_paths([result.path])
    for file in result.files:
        is_golden = file == f"{GOLDENS_DIRECTORY.as_posix()}/expected.h5"
        lines.append(f"  {file}  (from {result.reference_engine})" if is_golden else f"  {file}")
    return lines
