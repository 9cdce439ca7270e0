"""Deciding whether the outputs of two models differ only by quantization error, which is no mismatch."""

from collections.abc import Sequence
from dataclasses import replace

from ...comparison.result import Comparison, TensorComparison
from ...localization import thresholds
from ...localization.localizer import FaultLocalizer, describe_range
from ...model.graph import Graph, TensorId
from ...session.session import Session

PASS_BASIS = (
    "every operator is within its rounding error bound: "
    "that shows a faithful conversion, but says nothing of its accuracy"
)
_MAX_LISTED_OPERATORS = 3


def can_differ_by_quantization(reference: Session, target: Session) -> bool:
    """Return False if neither model is quantized, or if they share their engine and most of their scales."""
    if not reference.pipeline.is_quantized and not target.pipeline.is_quantized:
        return False
    reference_graph = reference.pipeline.graphs[0]
    target_graph = target.pipeline.graphs[0]
    if reference.engine != target.engine or not (reference_graph.is_quantized and target_graph.is_quantized):
        return True
    reference_scales = _collect_scales(reference_graph)
    target_scales = _collect_scales(target_graph)
    shared_count = len(reference_scales & target_scales)
    return reference_scales != target_scales and 2 * shared_count <= max(len(reference_scales), len(target_scales))


def _collect_scales(graph: Graph) -> set[object]:
    """Return the quantization parameters in `graph`. An operator that quantizes internally is included by its type."""
    quantizations = filter(None, map(graph.get_quantization, graph.consumers))
    op_types = [node.op for node in graph.nodes if "Integer" in node.op or "NBits" in node.op]
    return {*quantizations, *op_types}


def accept_quantization_error(
    comparison: Comparison, localizer: FaultLocalizer, output_ids: Sequence[TensorId]
) -> Comparison:
    """Return a copy of `comparison` in which the outputs that differ only by quantization error pass.

    `localizer` has found no faulty operator. `output_ids` are the target model's outputs, in the comparison's order.
    """
    accepted = replace(comparison, notes=dict(comparison.notes))
    if unchecked := localizer.unchecked_operators:
        names = ", ".join(unchecked[:_MAX_LISTED_OPERATORS])
        if len(unchecked) > _MAX_LISTED_OPERATORS:
            names += f" and {len(unchecked) - _MAX_LISTED_OPERATORS} more"
        accepted.add_note(f"no matching activation for {names}: cannot bound the quantization error; set --min-snr")
        return accepted
    accepted.tensors = list(comparison.tensors)
    for index, (tensor, output_id) in enumerate(zip(comparison.tensors, output_ids)):
        if not tensor.ok:
            tensor = _check_output_snr(tensor, localizer.compute_snr_before_selection(output_id))
        accepted.tensors[index] = replace(tensor, saturated_fraction=localizer.compute_saturation(output_id))
    worst_layer = next(iter(localizer.layers.ranked), None)
    if accepted.ok and worst_layer and worst_layer.range_mismatch >= thresholds.MIN_REPORTED_RANGE_MISMATCH:
        description = describe_range(worst_layer)
        accepted.add_note(f"{worst_layer.producer} may be wrongly calibrated: on these inputs, {description}")
    return accepted


def _check_output_snr(tensor: TensorComparison, snr_before_selection: float | None) -> TensorComparison:
    """Return `tensor`, marked as passing if its values still carry signal.

    For the output of an operator such as ArgMax or TopK, `snr_before_selection` is that of the values it selects from.
    """
    statistics = tensor.statistics
    if not (tensor.actual and tensor.expected) or (statistics and statistics.nonfinite_mismatch_count):
        return tensor
    have_equal_ranks = len(tensor.actual.shape or ()) == len(tensor.expected.shape or ())
    has_real_values = tensor.tolerance.default_rtol or tensor.tolerance.quantization_step
    if snr_before_selection is not None and have_equal_ranks:
        snr = snr_before_selection
    elif statistics and not tensor.problem and has_real_values:
        snr = statistics.snr
    else:
        return tensor
    if snr >= thresholds.MIN_OUTPUT_SNR_DB:
        return replace(tensor, is_within_quantization_error=True)
    cause = f"every operator is within its rounding error bound, but at {snr:.1f} dB this output is mostly noise"
    return replace(tensor, cause=cause)
