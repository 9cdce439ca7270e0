"""The report of `run`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..commands.run import RunResult
from ..execution.model_run import RunSummary
from ..execution.output_statistics import OutputSummary
from ..options.commands import RunOptions
from ..system.formatting import escape_control_characters, format_count
from ..tensor.tensors import Tensors
from ..tensor_io.text import format_text_line
from .replay import format_command_line
from .result import Result
from .sections import (
    TensorRow,
    format_engine,
    format_failed_attempts,
    format_notes,
    format_status,
    format_tensor_table,
    format_written_paths,
)
from .timing import format_timing, serialize_timing, write_csv


def report_run(result: RunResult, options: RunOptions) -> Result:
    summary = result.summary
    replay = format_command_line(options)
    timing_lines = []
    if result.timing:
        timing_lines = format_timing(result.timing, verbose=(options.timing.verbose_level or 0) > 0)
        if options.timing.write_report:
            backends = ";".join(summary.backends)
            csv_path = Path(f"nnpkg_run-{summary.origin['model']}-{backends}.csv")
            write_csv(csv_path, result.timing, summary.origin["model"], backends)
            result = replace(result, written_paths=[*result.written_paths, csv_path])
    document = serialize_run(result, replay)
    if options.dumps.print_outputs:
        document["values"] = list(map(_serialize_values, result.printed_outputs))
    messages = [finding.message for finding in (summary.nonfinite, result.slow_finding) if finding]
    return Result.from_sections(
        result.status,
        document,
        *format_summary(summary),
        [line for outputs in result.printed_outputs for line in _format_values(outputs)],
        [] if summary.comparison is None else [repr(summary.comparison)],
        timing_lines,
        format_written_paths(result.written_paths),
        format_status(result.status, messages, replay),
    )


def format_summary(summary: RunSummary) -> list[list[str]]:
    """Return the sections that name the model and the engine, and list the inputs, the outputs and the notes."""
    model_name = escape_control_characters(summary.origin["model"])
    title = f"{model_name} ({summary.format}) on {format_engine(summary.origin)}"
    if summary.sample_count > 1:
        title += f", {summary.sample_count} samples"
    rows = []
    for info, source in summary.inputs:
        if info.name in summary.clipped_counts:
            source += f", {format_count(summary.clipped_counts[info.name], 'value')} clipped"
        rows.append(TensorRow("in", info, source))
    rows += [
        TensorRow("out", output.info, _describe_output(output, summary.sample_count)) for output in summary.outputs
    ]
    return [
        [title],
        format_tensor_table(rows),
        format_failed_attempts(summary.failed_attempts),
        format_notes(summary.notes, summary.coverage_gaps),
    ]


def _describe_output(output: OutputSummary, sample_count: int) -> str:
    parts = []
    if output.min is not None and output.max is not None:
        parts.append(f"min {_format_number(output.min)}  max {_format_number(output.max)}")
    if output.nan_count:
        parts.append(f"{output.nan_count} NaN")
    if output.inf_count:
        parts.append(f"{output.inf_count} infinite")
    if output.empty_sample_count == sample_count:
        parts.append("empty")
    elif output.empty_sample_count:
        parts.append(f"empty in {format_count(output.empty_sample_count, 'sample')}")
    elif output.is_constant:
        parts.append("the same for different inputs")
    return "  ".join(parts)


def _format_number(value: float) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(int(value))


def _format_values(outputs: Tensors) -> list[str]:
    return [escape_control_characters(format_text_line(name, array)) for name, array in zip(outputs, outputs.arrays)]


def _serialize_values(outputs: Tensors) -> dict[str, Any]:
    return {name: array.tolist() for name, array in zip(outputs, outputs.arrays)}


def serialize_run(result: RunResult, replay: str | None) -> dict[str, Any]:
    summary = result.summary
    return {
        **summary.origin,
        "format": summary.format,
        "backends": summary.backends,
        "samples": summary.sample_count,
        "inputs": [
            info.as_json() | {"source": source, "clipped": summary.clipped_counts.get(info.name)}
            for info, source in summary.inputs
        ],
        "outputs": list(map(_serialize_output, summary.outputs)),
        "failed_tries": [attempt.as_json() for attempt in summary.failed_attempts],
        "notes": summary.notes,
        "unreached": list(map(str, summary.coverage_gaps)),
        "comparison": None if summary.comparison is None else summary.comparison.as_json(),
        "nonfinite": summary.nonfinite and summary.nonfinite.message,
        "timing": result.timing and serialize_timing(result.timing),
        "written": list(map(str, result.written_paths)),
        "replay": replay,
    }


def _serialize_output(output: OutputSummary) -> dict[str, Any]:
    return output.info.as_json() | {
        "min": output.min,
        "max": output.max,
        "nan_count": output.nan_count,
        "inf_count": output.inf_count,
        "empty_samples": output.empty_sample_count,
        "same_for_different_inputs": output.is_constant,
    }
