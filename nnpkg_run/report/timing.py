"""Timings as onert_run's block and CSV, whose exact format scripts depend on, followed by our own statistics."""

import csv
import io
from pathlib import Path
from typing import Any

from ..profiling.benchmark import PHASES, Timing
from ..system.formatting import escape_control_characters, format_count
from ..system.memory import MEMORY_METRICS
from ..system.output_files import write_text_atomically
from .files import TIMING_REPORT

_SEPARATOR = "=" * 35


def format_timing(timing: Timing, verbose: bool) -> list[str]:
    """Return the lines of a timing report. With `verbose`, they start with the time of each inference."""
    lines = []
    if verbose:
        for label, times in (("warmup", timing.warmup_times_ms), ("run", timing.run_times_ms)):
            lines += [f"... {label} {number} takes {ms:.3f} ms" for number, ms in enumerate(times, 1)]
    lines += _format_onert_run_block(timing)
    statistics = timing.compute_statistics()
    labels = {"first_run_ms": "first run", "median_ms": "median", "p90_ms": "p90", "p99_ms": "p99"}
    lines.append(", ".join(f"{label} {statistics[key]:.3f} ms" for key, label in labels.items()))
    throughput = f"{statistics['inferences_per_second']:.1f} inferences per second"
    if timing.instance_count > 1:
        throughput += f", from {timing.instance_count} instances of {format_count(timing.thread_count, 'thread')}"
    return [*lines, throughput]


def _format_onert_run_block(timing: Timing) -> list[str]:
    statistics = timing.compute_statistics()
    phase_times = timing.phase_times_ms | {"EXECUTE": statistics["mean_ms"]}
    lines = [_SEPARATOR]
    lines += [f"{phase:<12} takes {ms:.3f} ms" for phase, ms in phase_times.items()]
    lines += [f"- {name.upper():<9}:  {statistics[f'{name}_ms']:.3f} ms" for name in ("mean", "max", "min", "geomean")]
    if timing.memory:
        for metric in MEMORY_METRICS:
            lines += [_SEPARATOR, metric]
            lines += [f"- {phase:<12} takes {kb} kb" for phase, kb in _get_memory_by_phase(timing, metric).items()]
        before_kb = timing.memory["before"]["HWM"]
        after_kb = timing.memory["after"]["HWM"]
        lines += [
            _SEPARATOR,
            f"Used Peak Memory : {after_kb - before_kb} kb",
            f"- HWM after run  : {after_kb} kb",
            f"- HWM before init: {before_kb} kb",
        ]
    return [*lines, _SEPARATOR]


def _get_memory_by_phase(timing: Timing, metric: str) -> dict[str, int]:
    """Return the peak of `metric` in each phase and overall, in kB. All are 0 if memory was not polled."""
    peaks = {phase: timing.memory[phase][metric] if timing.memory else 0 for phase in PHASES}
    return peaks | {"PEAK": max(peaks.values())}


def serialize_timing(timing: Timing) -> dict[str, Any]:
    return {
        **timing.compute_statistics(),
        "runs": len(timing.run_times_ms),
        "warmup_runs": len(timing.warmup_times_ms),
        "instances": timing.instance_count,
        "threads": timing.thread_count,
        "memory_kb": timing.memory and {metric: _get_memory_by_phase(timing, metric) for metric in MEMORY_METRICS},
    }


def write_csv(path: Path, timing: Timing, model_name: str, backend: str) -> None:
    statistics = timing.compute_statistics()
    if model_name.startswith(("=", "+", "-", "@")):  # a spreadsheet would evaluate it as a formula
        model_name = f"'{model_name}"
    row: dict[str, object] = {
        "Model": escape_control_characters(model_name),
        "Backend": backend,
        "ModelLoad_Time": f"{statistics['load_ms']:.3f}",
        "Prepare_Time": f"{statistics['prepare_ms']:.3f}",
        "Execute_Time_Min": f"{statistics['min_ms']:.3f}",
        "Execute_Time_Max": f"{statistics['max_ms']:.3f}",
        "Execute_Time_Mean": f"{statistics['mean_ms']:.3f}",
    }
    for metric in MEMORY_METRICS:
        for phase, kb in _get_memory_by_phase(timing, metric).items():
            row[f"{phase.title().replace('_', '')}_{metric}"] = kb
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([row.keys(), row.values()])
    write_text_atomically(path, TIMING_REPORT, text.getvalue())
