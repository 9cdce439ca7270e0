"""Turning the local errors of two models into a table of layers and a culprit, the operator that causes a mismatch.

A is the reference model and B is the target. Results name B's operators and layers (intermediate tensors). A layer's
local error is its difference from what the other model computes from the same operands; see `local_errors`.
"""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import median, median_high

import numpy as np

from ..model.activation_graph import ActivationGraph
from ..model.graph import Node, Operator, TensorId
from ..model.op_categories import DATA_MOVEMENT_OPS, WEIGHTED_OPS, parse_op_types
from ..session.activations import ActivationCollector
from ..tensor.tensors import Tensors
from . import thresholds
from .fusion import find_fusion_fault
from .local_errors import LocalError, LocalErrorAnalyzer
from .match_refinement import match_and_measure
from .quantized_range import get_quantized_range
from .results import Culprit, LayerComparison, LayerTable

# These cannot change a value or the order of the values, so they cannot be at fault.
_RESHAPE_OPS = parse_op_types("Identity Reshape Flatten Squeeze Unsqueeze")
# The output range of these follows from the function, not from calibration.
_FIXED_RANGE_OPS = parse_op_types("Softmax Sigmoid Tanh TANH LOG_SOFTMAX L2_NORMALIZATION")
# A small change in the operands of these can change their results completely.
_SELECTION_OPS = parse_op_types("""
    ArgMax ArgMin TopK NonMaxSuppression NonZero WHERE Greater GreaterOrEqual Less LessOrEqual Equal Round Floor
    TFLite_Detection_PostProcess
""")


class FaultLocalizer:
    """Runs two models on `samples`, matches their layers and measures the local errors.

    Each of `samples` and `io_pairs` (the corresponding model inputs and outputs) is a tuple (reference, target).
    `is_exact` means that the models round in the same way, so that no quantization noise is allowed between them.
    """

    def __init__(
        self,
        reference: ActivationCollector,
        target: ActivationCollector,
        samples: Sequence[tuple[Tensors, Tensors]],
        io_pairs: Sequence[tuple[TensorId, TensorId]],
        is_exact: bool,
    ) -> None:
        self._reference = reference
        self._target = target
        self._reference_graph = reference.activation_graph
        self._target_graph = target.activation_graph
        self._reference_activations = reference.collect_activations([inputs for inputs, _ in samples])
        self._target_activations = target.collect_activations([inputs for _, inputs in samples])

        # The oracle recomputes each layer from the tested model's values. That is normally the reference, but a
        # float model is preferred, because it takes those values without rounding them again.
        # Both mappings below have the matched layers of the target as keys.
        if self._reference_graph.graph.is_quantized and not self._target_graph.graph.is_quantized:
            analyzer = LocalErrorAnalyzer(self._reference_activations, self._target_activations, target, is_exact)
            match_method, self._measurement = match_and_measure(analyzer, io_pairs)
            self._reference_layers = {match.oracle_layer: layer for layer, match in self._measurement.matches.items()}
            self._tested_layers = self._reference_layers
        else:
            analyzer = LocalErrorAnalyzer(self._target_activations, self._reference_activations, reference, is_exact)
            match_method, self._measurement = match_and_measure(analyzer, [(b, a) for a, b in io_pairs])
            self._reference_layers = {layer: match.oracle_layer for layer, match in self._measurement.matches.items()}
            self._tested_layers = {layer: layer for layer in self._measurement.matches}
        self._matched_reference_layers = set(self._reference_layers.values())

        self._errors = {
            layer: self._measurement.errors[self._tested_layers[layer]]
            for layer in self._target_graph.layers
            if self._tested_layers.get(layer) in self._measurement.errors
        }
        self._rows = self._build_rows()
        self.layers = LayerTable(
            rows=list(self._rows.values()),
            unmatched_count=len(self._target_graph.layers) - len(self._rows),
            match_method=match_method,
        )

    def find_culprit(self) -> Culprit | None:
        """Return the operator whose local error most exceeds its bound, or else operators that are fused wrongly."""
        failing_layers = [layer for layer, row in self._rows.items() if not row.ok]
        if not failing_layers:
            return self._find_fusion_culprit()
        layer = min(failing_layers, key=lambda layer: (self._is_match_doubtful(layer), self._rows[layer].sort_key))
        row = self._rows[layer]
        nodes = self._find_target_nodes(layer)
        reference_nodes = self._find_reference_nodes(layer)

        if random_nodes := [node for node in (*nodes, *reference_nodes) if node.is_random]:
            return Culprit(
                operators=self._get_operators([node for node in nodes if node.is_random] or nodes),
                reason=f"{random_nodes[0].op} draws random numbers, and the two models draw different ones",
                tensor_names=[row.name],
                is_random=True,
            )
        if len(nodes) > thresholds.MAX_CULPRIT_OPERATORS:
            reason = f"the models diverge here: no output of the next {len(nodes)} operators matches a tensor of A"
            return Culprit(self._get_operators(_truncate_after_first_weighted(nodes)), reason, [row.name])
        reference_nodes = self._reference_graph.filter_compute_nodes(reference_nodes)
        if _is_data_movement_only(nodes) and not _is_data_movement_only(reference_nodes):
            # B lacks a computation that A has here, such as adding a bias, which belongs to the preceding operator.
            nodes = [*self._find_preceding_nodes(layer), *nodes][-thresholds.MAX_CULPRIT_OPERATORS :]
        nodes = [node for node in nodes if node.canonical_op not in _RESHAPE_OPS] or nodes
        return Culprit(self._get_operators(nodes), _describe_local_error(row), [row.name])

    def find_noisiest_layer(self) -> Culprit | None:
        """Return the worst layer of a model in which none exceeds its bound, if it is quantized or an outlier."""
        if not self._rows:
            return None
        worst, *others = self.layers.ranked
        assert worst.local_snr is not None
        if worst.clipped_fraction is not None and math.isfinite(worst.local_snr):
            cause = describe_range(worst) if worst.range_mismatch > 1 else "it adds the most quantization noise"
            reason = f"it computes correctly, but {cause}: its local SNR is {worst.local_snr:.1f} dB"
            return Culprit(worst.operators, reason, [worst.name])
        next_snr = min([thresholds.FLOAT32_SNR_DB, *(row.ranking_snr for row in others)])
        is_outlier = worst.local_snr + thresholds.MIN_OUTLIER_GAP_DB < next_snr
        if is_outlier or worst.error_to_bound_ratio > thresholds.NOTICEABLE_ERROR_TO_BOUND_RATIO:
            reason = f"{_describe_local_error(worst)}: within the rounding error bound, but the worst of any operator"
            return Culprit(worst.operators, reason, [worst.name])
        return None

    @cached_property
    def unchecked_operators(self) -> list[str]:
        """The operators with weights whose error cannot be isolated: no layer is matched before the next such one."""
        target_operators = _iter_unchecked_operators(self._target_graph, self._reference_layers.keys())
        reference_operators = _iter_unchecked_operators(self._reference_graph, self._matched_reference_layers)
        names = [f"B's {operator}" for operator in target_operators]
        names += [f"A's {operator}" for operator in reference_operators]
        return list(dict.fromkeys(names))

    def compute_snr_before_selection(self, output: TensorId) -> float | None:
        """Return the lowest SNR among the values, such as class scores, that B's `output` is selected from.

        Return None if `output` does not depend on a selection operator such as ArgMax.
        """
        graph = self._target_graph
        selections = (layer for layer in graph.layers if graph.get_canonical_type(layer) in _SELECTION_OPS)
        after_selection = graph.graph.find_downstream(selections)
        if output not in after_selection:
            return None
        _, inputs = graph.find_upstream_nodes([output], self._rows.keys() - after_selection)
        return min((self._rows[layer].snr for layer in inputs if layer in self._rows), default=None)

    def compute_saturation(self, output: TensorId) -> float | None:
        """Return the fraction of B's `output` at a nonzero limit of its quantized range, or None if it has no range."""
        error = self._errors.get(output)
        if not error or not error.value_range:
            return None
        layer = self._tested_layers[output]
        arrays = [
            self._measurement.tested.get_dequantized_values(layer, sample) for sample in range(len(error.samples))
        ]
        values = np.concatenate([array.ravel() for array in arrays])
        return error.value_range.compute_saturation(values) if values.size else None

    def _find_target_nodes(self, layer: TensorId) -> list[Node]:
        """Return the nodes of B that the local error of `layer` covers: those since the preceding matched layers."""
        nodes, _ = self._target_graph.find_upstream_nodes([layer], self._reference_layers)
        return self._target_graph.filter_compute_nodes(nodes)

    def _find_reference_nodes(self, layer: TensorId) -> list[Node]:
        """Return the nodes of A that compute the match of B's `layer` from the preceding matched layers."""
        reference_layer = self._reference_layers[layer]
        nodes, _ = self._reference_graph.find_upstream_nodes([reference_layer], self._matched_reference_layers)
        return nodes

    def _find_preceding_nodes(self, layer: TensorId) -> list[Node]:
        """Return the nodes of B that compute the matched layers from which `layer` is computed."""
        _, inputs = self._target_graph.find_upstream_nodes([layer], self._reference_layers)
        return [node for tensor in inputs if tensor in self._rows for node in self._find_target_nodes(tensor)]

    def _get_operators(self, nodes: Iterable[Node]) -> list[Operator]:
        return [self._target_graph.graph.operators_by_node[node] for node in nodes]

    def _build_rows(self) -> dict[TensorId, LayerComparison]:
        rows = {layer: self._build_row(layer, error) for layer, error in self._errors.items()}
        usages = [row.range_usage for row in rows.values() if row.range_usage]
        typical_usage = max(median(usages), 1) if usages else 1
        return {layer: replace(row, typical_range_usage=typical_usage) for layer, row in rows.items()}

    def _build_row(self, layer: TensorId, error: LocalError) -> LayerComparison:
        nodes = self._find_target_nodes(layer)
        local_snrs = [sample.local_snr for sample in error.samples]
        row = LayerComparison(
            name=self._target_graph.graph.get_value(layer).name,
            reference_name=self._reference_graph.graph.get_value(self._reference_layers[layer]).name,
            producer=str(self._target_graph.graph.operators_by_node[_select_primary_node(nodes)]),
            ok=error.is_within_bound,
            snr=_compute_median([sample.cumulative_snr for sample in error.samples]),
            operators=self._get_operators(nodes),
            local_snr=min(local_snrs),
            error_to_bound_ratio=error.error_to_bound_ratio,
        )
        if not error.value_range:
            return row
        return replace(
            row,
            # A correct quantized layer is ranked by a typical sample, since an extreme one clips in any layer.
            local_snr=_compute_median(local_snrs) if row.ok else row.local_snr,
            local_error_steps=max(sample.rms for sample in error.samples) / error.value_range.step,
            clipped_fraction=_compute_median([sample.clipped_fraction for sample in error.samples]),
            range_usage=self._compute_range_usage(self._tested_layers[layer], error),
        )

    def _compute_range_usage(self, tested_layer: TensorId, error: LocalError) -> float | None:
        """Return the median usage of a quantized layer's range if that exceeds 1, and else the largest, up to 1.

        Return None if calibration did not choose the range: the operator fixes it, or takes it from its operand.
        """
        tested = self._measurement.tested
        graph = tested.activation_graph
        if graph.get_canonical_type(tested_layer) in _FIXED_RANGE_OPS:
            return None
        parent_ranges = [
            get_quantized_range(tested, parent) for parent in graph.parents[tested_layer] if parent in tested
        ]
        if error.value_range in parent_ranges and not graph.is_weighted(tested_layer):
            return None
        usages = [sample.range_usage for sample in error.samples]
        return max(_compute_median(usages), min(max(usages), 1))

    def _is_match_doubtful(self, layer: TensorId) -> bool:
        """Return True if the successors of `layer` fail too, unless that is because it passes them a NaN."""
        if self._rows[layer].local_snr == -math.inf:
            return False
        return self._measurement.has_failing_successors(self._tested_layers[layer])

    def _find_fusion_culprit(self) -> Culprit | None:
        """Return the operators of B that its engine fuses wrongly, or that correspond to such operators of A."""
        graph = self._target_graph
        snrs = {layer: self._errors[layer].min_cumulative_snr for layer in graph.graph.outputs if layer in self._errors}
        reference_snrs = {self._reference_layers[layer]: snr for layer, snr in snrs.items()}
        if fused_layers := find_fusion_fault(self._target, self._target_activations, snrs):
            layers = list(fused_layers)
            inputs, _ = graph.get_subgraph_io(layers)
            nodes, _ = graph.find_upstream_nodes(layers, set(inputs))
            nodes = graph.filter_compute_nodes(nodes)
            engine = self._target.session.engine
        elif fused_layers := find_fusion_fault(self._reference, self._reference_activations, reference_snrs):
            layers = [
                layer
                for layer in self._rows
                if any(output in fused_layers for node in self._find_reference_nodes(layer) for output in node.outputs)
            ]
            nodes = list(dict.fromkeys(node for layer in layers for node in self._find_target_nodes(layer)))
            engine = f"A's {self._reference.session.engine}"
        else:
            return None
        return Culprit(
            operators=self._get_operators(nodes),
            reason=f"each operator is correct alone, but {engine} computes a different result when it fuses them",
            tensor_names=[graph.graph.get_value(layer).name for layer in layers],
        )


def _select_primary_node(nodes: Sequence[Node]) -> Node:
    """Return the last node with weights, or else the last that does more than move data, or else the last."""
    weighted = [node for node in nodes if node.canonical_op in WEIGHTED_OPS]
    computing = [node for node in nodes if node.canonical_op not in DATA_MOVEMENT_OPS]
    return (weighted or computing or nodes)[-1]


def _truncate_after_first_weighted(nodes: list[Node]) -> list[Node]:
    """Return `nodes` up to and including the first with weights, but at most MAX_CULPRIT_OPERATORS."""
    nodes = nodes[: thresholds.MAX_CULPRIT_OPERATORS]
    for index, node in enumerate(nodes):
        if node.canonical_op in WEIGHTED_OPS:
            return nodes[: index + 1]
    return nodes


def _is_data_movement_only(nodes: Iterable[Node]) -> bool:
    return all(node.canonical_op in DATA_MOVEMENT_OPS for node in nodes)


def _iter_unchecked_operators(graph: ActivationGraph, matched: Container[TensorId]) -> Iterator[Operator]:
    """Yield each operator with weights that reaches another such operator through unmatched layers only."""
    last_weighted_nodes: dict[TensorId, Node] = {}  # for unmatched layers: the last such operator since a match
    for layer in graph.layers:
        previous_node = next(
            (last_weighted_nodes[parent] for parent in graph.parents[layer] if parent in last_weighted_nodes), None
        )
        node = _get_producer_with_weights(graph, layer)
        if previous_node and node:
            yield graph.graph.operators_by_node[previous_node]
        last_node = node or previous_node
        if last_node and layer not in matched:
            last_weighted_nodes[layer] = last_node


def _get_producer_with_weights(graph: ActivationGraph, layer: TensorId) -> Node | None:
    """Return the producer of `layer` if it has constant weights, which a product of two activations has not."""
    node = graph.get_producer(layer)
    if node is None or not graph.is_weighted(layer):
        return None
    # MatMulInteger has a second parent, its operand's zero point, even when it has weights.
    has_weights = graph.get_canonical_type(layer) == "Conv" or len(graph.parents[layer]) == 1 or "Integer" in node.op
    return node if has_weights else None


def _compute_median(values: list[float]) -> float:
    """Return the median, without averaging the two middle values if any value is infinite."""
    return median_high(values) if any(map(math.isinf, values)) else median(values)


def describe_range(row: LayerComparison) -> str:
    """Return a clause that says how the quantized range of a layer fits its values."""
    usage = row.range_usage or 1
    if usage < 1:
        return f"its quantized range is {1 / usage:.0f} times as wide as its values"
    return (
        f"its values are {usage:.0f} times as wide as its quantized range, and {row.clipped_fraction:.0%} are clipped"
    )


def _describe_local_error(row: LayerComparison) -> str:
    if row.error_to_bound_ratio == math.inf and row.local_snr == -math.inf:
        return "on the same operands, only one of A and B outputs NaN or infinity, or A outputs only zeros"
    if row.local_error_steps is None:
        return f"on the same operands, its output has an SNR of {row.local_snr:.1f} dB against A's (local SNR)"
    text = f"on the same operands, its output differs from A's by {row.local_error_steps:.3g} quantization steps (RMS)"
    bound_steps = row.local_error_steps / row.error_to_bound_ratio if row.error_to_bound_ratio else 0
    if bound_steps >= thresholds.MIN_REPORTED_BOUND_STEPS:
        text += f"; the rounding error bound is {bound_steps:.2g}"
    return text
