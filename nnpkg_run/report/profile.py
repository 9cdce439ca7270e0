"""The report of `profile`."""

from collections import Counter, defaultdict
from itertools import chain
from statistics import median
from typing import Any

from ..commands.profile import Profile, ProfileResult
from ..engines.registry import get_engine_family
from ..model.graph import Operator
from ..options.commands import ProfileOptions
from ..profiling.operator_times import MAX_SUM_DEVIATION, TimingMethod
from ..status import Status
from ..system.formatting import abbreviate_names, format_count, format_table
from .result import Result
from .sections import format_input_table, format_notes, format_source, format_written_paths, serialize_inputs

_MAX_ROWS = 20  # of operators, or of operator types
_MAX_ROWS_PER_MODEL = 8  # of operators, when two models are profiled
_MAX_FUSED_NAMES = 2


def report_profiles(result: ProfileResult, options: ProfileOptions) -> Result:
    profiles = result.profiles
    plot_path = options.plotting.plot
    if plot_path:
        from .plot_profile import write_profile_plot

        write_profile_plot(plot_path, profiles)
    if len(profiles) == 1:
        header = [format_source(profiles[0].description)]
        operator_sections = [_format_operator_table(profiles[0], _MAX_ROWS)]
        totals = _format_totals("", profiles[0])
    else:
        header = []
        operator_sections = []
        totals = []
        for label, profile in zip("AB", profiles):
            header.append(f"{label}: {format_source(profile.description)}")
            if profile.operator_times:
                operator_sections.append([f"{label}:", *_format_operator_table(profile, _MAX_ROWS_PER_MODEL)])
            totals += _format_totals(f"{label}: ", profile)
        totals.append(_format_ratio(result.ratios))
    return Result.from_sections(
        Status.PASS,
        _serialize_result(result),
        header,
        format_input_table(result.inputs),
        format_notes(result.notes),
        *operator_sections,
        _format_type_table(profiles),
        format_written_paths([plot_path] if plot_path else []),
        totals,
    )


def _format_ms(ms: float) -> str:
    return f"{ms:.3f}" if ms >= 0.1 else f"{ms:.4f}"


def _format_time_cells(ms: float, profile: Profile) -> list[str]:
    return [_format_ms(ms), f"{profile.get_fraction(ms):.1%}"]


def _format_operator_table(profile: Profile, max_rows: int) -> list[str]:
    """Return the slowest operators. One that was fused into another is listed in that one's row."""
    timed = []
    fused_operators = defaultdict(list)
    for time in profile.times:
        if time.fused_into is None:
            timed.append(time)
        else:
            fused_operators[time.fused_into].append(time.operator)
    if not timed:
        return []
    listed = timed[:max_rows]
    rows = []
    for time, name in zip(listed, abbreviate_names([time.operator.name for time in listed])):
        fused = _format_fused_operators(fused_operators[time.operator.index])
        rows.append([str(time.operator), name, *_format_time_cells(time.ms, profile), fused])
    if omitted := timed[max_rows:]:
        omitted_ms = sum(time.ms for time in omitted)
        rows.append([f"{len(omitted)} more", "", *_format_time_cells(omitted_ms, profile), ""])
    headings = ["operator", "name", "ms", "share", "fused with" if any(row[-1] for row in rows) else ""]
    return format_table([headings, *rows], right_aligned={2, 3})


def _format_fused_operators(operators: list[Operator]) -> str:
    """Name the first few `operators`. Quantize and dequantize operators are named only if there are no others."""
    named = [operator for operator in operators if "quantize" not in operator.type.lower()] or operators
    text = ", ".join(map(str, named[:_MAX_FUSED_NAMES]))
    return f"{text} +{len(named) - _MAX_FUSED_NAMES}" if len(named) > _MAX_FUSED_NAMES else text


def _format_type_table(profiles: list[Profile]) -> list[str]:
    totals_by_profile = [profile.sum_times_by_type() for profile in profiles]
    counts_by_profile = [Counter(time.operator.type for time in profile.times) for profile in profiles]
    max_ms_by_type = {
        op_type: max(totals.get(op_type, 0) for totals in totals_by_profile)
        for op_type in chain.from_iterable(totals_by_profile)
    }
    timed_types = [op_type for op_type, ms in max_ms_by_type.items() if ms]
    rows = []
    for op_type in sorted(timed_types, key=lambda op_type: -max_ms_by_type[op_type])[:_MAX_ROWS]:
        row = [op_type]
        for profile, totals, counts in zip(profiles, totals_by_profile, counts_by_profile):
            row += (
                [str(counts[op_type]), *_format_time_cells(totals[op_type], profile)] if counts[op_type] else [""] * 3
            )
        rows.append(row)
    labels = ["A ", "B "] if len(profiles) > 1 else [""]
    headings = ["type", *(label + heading for label in labels for heading in ("count", "ms", "share"))]
    return format_table([headings, *rows], right_aligned=range(1, 7)) if rows else []


def _format_totals(label: str, profile: Profile) -> list[str]:
    lines = [f"{label}{_format_ms(profile.total_ms)} ms for the whole inference, without profiling"]
    times = profile.operator_times
    if not times:
        return lines
    if times.method is TimingMethod.PROFILER:
        method = f"by {get_engine_family(profile.description['engine'])}'s profiler"
    else:
        method = "as separate subgraphs"
    if times.overhead_ms:
        method += f", minus {_format_ms(times.overhead_ms)} ms of overhead per operator"
    lines.append(f"  the operators add up to {_format_ms(times.sum_ms)} ms, timed {method}")
    deviation = times.compute_sum_deviation(profile.total_ms)
    if abs(deviation) > MAX_SUM_DEVIATION:
        direction = "more" if deviation > 0 else "less"
        lines.append(
            f"  that is {abs(deviation):.0%} {direction} than the whole inference: their shares are approximate"
        )
    if untimed := times.untimed_operators:
        lines.append(f"  {format_count(len(untimed), 'operator')} could not be timed separately, such as {untimed[0]}")
    return lines


def _format_ratio(ratios: list[float]) -> str:
    if max(ratios) < 1:
        conclusion = "B is faster"
    elif min(ratios) > 1:
        conclusion = "B is slower"
    else:
        conclusion = "no clear difference"
    spread = f"from {min(ratios):.3g} to {max(ratios):.3g} in {len(ratios)} rounds"
    return f"B / A = {median(ratios):.3g}, {spread}: {conclusion}"


def _serialize_result(result: ProfileResult) -> dict[str, Any]:
    document = {"inputs": serialize_inputs(result.inputs), "notes": result.notes}
    if len(result.profiles) == 1:
        return document | _serialize_profile(result.profiles[0])
    ratios = result.ratios
    return {
        **document,
        "a": _serialize_profile(result.profiles[0]),
        "b": _serialize_profile(result.profiles[1]),
        "ratio": {"median": median(ratios), "min": min(ratios), "max": max(ratios), "turns": len(ratios)},
    }


def _serialize_profile(profile: Profile) -> dict[str, Any]:
    operator_times = profile.operator_times
    return {
        **profile.description,
        "total_ms": profile.total_ms,
        "sum_ms": operator_times.sum_ms if operator_times else 0,
        "overhead_ms": operator_times and operator_times.overhead_ms,
        "method": operator_times and operator_times.method,
        "operators": [
            time.operator.as_json()
            | {"ms": time.ms, "share": profile.get_fraction(time.ms), "counted_in": time.fused_into}
            for time in profile.times
        ],
        "types": [{"type": op_type, "ms": ms} for op_type, ms in profile.sum_times_by_type().items()],
    }
