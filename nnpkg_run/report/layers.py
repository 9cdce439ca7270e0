"""The layer table and the culprit of a `diff`.

A layer's local error is what its own operators add, given the reference's inputs. Its SNR includes all earlier errors.
"""

from typing import TYPE_CHECKING, Any

from ..system.formatting import abbreviate_names, escape_control_characters, format_table

if TYPE_CHECKING:
    from ..localization.results import Culprit, LayerComparison, LayerTable

# Without local errors, the table shows only so many rows around the first layer that differs.
_ROWS_BEFORE_FAILURE = 2
_ROWS_AFTER_FAILURE = 3
_HEADINGS = ["operator", "tensor", "local error", "local SNR dB", "SNR dB", "clipped", "range used", ""]


def format_layers(layers: LayerTable) -> list[str]:
    title = f"layers: {len(layers.rows)} matched by {layers.match_method}"
    if layers.unmatched_count:
        title += f", and {layers.unmatched_count} of B's unmatched"
    title += f"; {layers.failing_count} failing"
    if layers.has_local_errors:
        return [f"{title}; worst first", *_format_local_errors(layers.ranked)]
    if layers.first_failing:
        return [title, *_format_first_failure(layers.rows, layers.first_failing)]
    return [title]


def _format_local_errors(ranked_layers: list[LayerComparison]) -> list[str]:
    rows = []
    for layer, name in zip(ranked_layers, abbreviate_names([layer.name for layer in ranked_layers])):
        other_operator_count = len(layer.operators) - 1
        labels = ["worst"] if layer is ranked_layers[0] else []
        if not layer.ok:
            labels.append("exceeds its rounding error bound")
        rows.append(
            [
                f"{layer.producer} +{other_operator_count}" if other_operator_count > 0 else layer.producer,
                name,
                "" if layer.local_error_steps is None else f"{layer.local_error_steps:.2f} steps",
                f"{layer.local_snr:.1f}",
                f"{layer.snr:.1f}",
                "" if layer.clipped_fraction is None else f"{layer.clipped_fraction:.1%}",
                "" if layer.range_usage is None else f"{layer.range_usage:.0%}",
                f"<- {', '.join(labels)}" if labels else "",
            ]
        )
    headings = [heading if any(row[column] for row in rows) else "" for column, heading in enumerate(_HEADINGS)]
    return format_table([headings, *rows], right_aligned={2, 3, 4, 5, 6})


def _format_first_failure(layers: list[LayerComparison], failing: LayerComparison) -> list[str]:
    index = layers.index(failing)
    neighbors = layers[max(index - _ROWS_BEFORE_FAILURE, 0) : index + _ROWS_AFTER_FAILURE + 1]
    rows = [
        [layer.producer, name, "ok" if layer.ok else "differs", f"SNR {layer.snr:.1f} dB"]
        for layer, name in zip(neighbors, abbreviate_names([layer.name for layer in neighbors]))
    ]
    conclusion = f"first to differ: {failing.name!r}"
    if failing.producer:
        conclusion += f", from {failing.producer}"
    if failing.reference_name != failing.name:
        conclusion += f" (in A: {failing.reference_name!r})"
    return [*format_table(rows), escape_control_characters(conclusion)]


def serialize_layers(layers: LayerTable) -> dict[str, Any]:
    first = layers.first_failing
    worst = next(iter(layers.ranked), None)
    return {
        "paired_by": layers.match_method,
        "unpaired": layers.unmatched_count,
        "first": first and {"tensor": first.name, "operator": first.producer},
        "worst": worst and {"tensor": worst.name, "operator": worst.producer},
        "tensors": [_serialize_layer(layer, is_worst=layer is worst) for layer in layers.rows],
    }


def _serialize_layer(layer: LayerComparison, is_worst: bool) -> dict[str, Any]:
    return {
        "name": layer.name,
        "partner": layer.reference_name,
        "operators": [operator.as_json() for operator in layer.operators],
        "ok": layer.ok,
        "worst": is_worst,
        "own_error_steps": layer.local_error_steps,
        "own_snr": layer.local_snr,
        "snr": layer.snr,
        "clipped": layer.clipped_fraction,
        "range_used": layer.range_usage,
    }


def format_culprit(culprit: Culprit) -> list[str]:
    names = abbreviate_names([operator.name for operator in culprit.operators], 60)
    lines: list[str] = []
    for operator, name in zip(culprit.operators, names):
        label = "and" if lines else "culprit"
        lines.append(f"{label:>7}: {operator} {name!r}")
    lines.append(f"  {culprit.reason}")
    return list(map(escape_control_characters, lines))


def serialize_culprit(culprit: Culprit) -> dict[str, Any]:
    operators = [operator.as_json() for operator in culprit.operators]
    return {"operators": operators, "tensors": culprit.tensor_names, "reason": culprit.reason}
