"""The report of `test`, as text, as JSON and as JUnit XML."""

from collections import Counter
from dataclasses import replace
from textwrap import indent

from ..commands.test.command import SuiteResult
from ..commands.test.model_test import ModelResult
from ..commands.test.update import GoldenChange
from ..options.commands import TestOptions
from ..status import Status
from ..system.formatting import escape_control_characters, format_count, format_table
from ..system.output_files import write_text_atomically
from .files import JUNIT_REPORT
from .junit import JUnitCase, format_junit
from .replay import format_command_line
from .result import Result, escape_lines, format_replay

_MAX_LISTED_GAPS = 2  # in a model's row
_JUNIT_ELEMENTS = {
    Status.ERROR: "error",
    Status.CRASH: "error",
    Status.TIMEOUT: "error",
    Status.MISMATCH: "failure",
    Status.NONFINITE: "failure",
    Status.XPASS: "failure",
    Status.SKIP: "skipped",
    Status.XFAIL: "skipped",
}


def report_suite(suite: SuiteResult, options: TestOptions) -> Result:
    models = suite.model_results
    seed = options.generation.seed_or_default
    if options.suite.junit:
        write_text_atomically(
            options.suite.junit, JUNIT_REPORT, format_junit(list(map(_make_junit_case, models)), suite.seconds)
        )
    statuses = sorted((model.status for model in models), key=lambda status: (status is not Status.PASS, status))
    status_counts = Counter(status.value for status in statuses)
    document = {
        "seed": seed,
        "seconds": suite.seconds,
        "summary": status_counts,
        "results": list(map(_serialize_model_result, models)),
    }
    counts_text = ", ".join(f"{count} {status}" for status, count in status_counts.items()) or "this shard is empty"
    golden_count = sum(model.has_goldens for model in models)
    totals = f"{format_count(len(models), 'model')}, {golden_count} with goldens, seed {seed}: {counts_text}"
    result = Result.from_sections(
        suite.status,
        document,
        format_table(list(map(_make_model_row, models))),
        *(_format_changes(model) for model in models if model.changes),
        *(_format_failure(model) for model in models if model.status.is_failure),
        [totals, "FAIL" if suite.status.is_failure else "PASS"],
    )
    return replace(result, has_internal_error=any(model.is_internal_error for model in models))


def _make_model_row(model: ModelResult) -> list[str]:
    remarks = [model.note] if model.note else []
    remarks += map(str, model.coverage_gaps[:_MAX_LISTED_GAPS])
    if len(model.coverage_gaps) > _MAX_LISTED_GAPS:
        remarks.append(f"and {len(model.coverage_gaps) - _MAX_LISTED_GAPS} more")
    return [model.status, "golden" if model.has_goldens else "", str(model.path), model.reason or "; ".join(remarks)]


def _format_replay_command(model: ModelResult) -> str | None:
    return format_command_line(model.replay) if model.replay else None


def _format_details(model: ModelResult) -> str:
    return "\n".join([*escape_lines(model.cause or ""), *format_replay(_format_replay_command(model))])


def _format_failure(model: ModelResult) -> list[str]:
    return [escape_control_characters(f"{model.status}: {model.path}"), indent(_format_details(model), "  ")]


def _format_changes(model: ModelResult) -> list[str]:
    headings = ["file", "tensor", "mismatches", "largest change", "old", "new", "SNR dB"]
    table = format_table([headings, *map(_make_change_row, model.changes)], right_aligned={2, 4, 5, 6})
    return [escape_control_characters(f"updated: {model.path}"), *table]


def _make_change_row(change: GoldenChange) -> list[str]:
    values = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in (change.old, change.new)]
    if change.element_count is None:
        return [change.file, change.tensor_name, "", "", *values]
    location = ""
    if change.index is not None:
        location = f"[{','.join(map(str, change.index))}] of sample {change.sample_index}"
    mismatches = f"{change.mismatch_count}/{change.element_count}"
    return [change.file, change.tensor_name, mismatches, location, *values, f"{change.snr:.1f}"]


def _serialize_model_result(model: ModelResult) -> dict[str, object]:
    return {
        "path": str(model.path),
        "status": model.status,
        "checked": model.has_goldens,
        "cause": model.cause,
        "unreached": list(map(str, model.coverage_gaps)),
        "reason": model.reason,
        "note": model.note,
        "changes": list(map(_serialize_change, model.changes)),
        "seconds": model.seconds,
        "command": _format_replay_command(model),
    }


def _serialize_change(change: GoldenChange) -> dict[str, object]:
    return {
        "file": change.file,
        "tensor": change.tensor_name,
        "differ": change.mismatch_count,
        "size": change.element_count,
        "at": change.index,
        "sample": change.sample_index,
        "old": change.old,
        "new": change.new,
        "snr": change.snr,
    }


def _make_junit_case(model: ModelResult) -> JUnitCase:
    details = _format_details(model)
    if not model.status.is_failure:
        message = model.reason or ""
    elif model.status is Status.MISMATCH:  # its details start with a table
        message = model.status
    else:
        message = details.partition("\n")[0]
    return JUnitCase(str(model.path), model.seconds, _JUNIT_ELEMENTS.get(model.status), model.status, message, details)
