"""The report of `diff`."""

from typing import Any

from ..commands.diff.result import DiffResult
from ..options.commands import DiffOptions
from ..status import Status
from .layers import format_culprit, format_layers, serialize_culprit, serialize_layers
from .replay import format_command_line
from .result import Result
from .sections import (
    format_failed_attempts,
    format_input_table,
    format_notes,
    format_source,
    format_status,
    format_written_paths,
    serialize_inputs,
)


def report_diff(result: DiffResult, options: DiffOptions) -> Result:
    written_paths = list(result.written_paths)
    if plot_path := options.localization.plot:
        from .plot_diff import write_diff_plot

        write_diff_plot(plot_path, result)
        written_paths.append(plot_path)
    is_reference_model = "format" in result.reference
    replay = format_command_line(options) if is_reference_model else None
    layers = result.layers if options.localization.layers else None
    sample_count = result.comparison.sample_count
    header = [f"A: {format_source(result.reference)}", f"B: {format_source(result.target)}"]
    if sample_count > 1:
        header.append(f"{sample_count} samples")
    return Result.from_sections(
        result.status,
        _serialize_diff(result) | {"layers": layers and serialize_layers(layers), "replay": replay},
        header,
        format_input_table(result.inputs),
        format_failed_attempts(result.failed_attempts),
        format_notes(result.notes, result.coverage_gaps),
        [repr(result.comparison)] if sample_count else [],
        format_layers(layers) if layers else [],
        format_culprit(result.culprit) if result.culprit else [],
        format_written_paths(written_paths),
        _format_conclusion(result, replay),
    )


def _format_conclusion(result: DiffResult, replay: str | None) -> list[str]:
    nonfinite_message = result.nonfinite.message if result.nonfinite else None
    cause = f"cause: {result.cause}" if result.cause else None
    lines = format_status(result.status, [result.problem, nonfinite_message, cause], replay)
    return [result.basis, *lines] if result.basis and result.status is Status.PASS else lines


def _serialize_diff(result: DiffResult) -> dict[str, Any]:
    return {
        "a": result.reference,
        "b": result.target,
        "inputs": serialize_inputs(result.inputs),
        "failed_tries": [attempt.as_json() for attempt in result.failed_attempts],
        "notes": result.notes,
        "unreached": list(map(str, result.coverage_gaps)),
        "comparison": result.comparison.as_json(),
        "problem": result.problem,
        "nonfinite": result.nonfinite and result.nonfinite.message,
        "cause": result.cause,
        "basis": result.basis,
        "culprit": result.culprit and serialize_culprit(result.culprit),
    }
