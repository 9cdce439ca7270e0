"""Matching the layers (intermediate tensors) of two models, by graph structure and by values.

The two models are called tested and oracle, as in `local_errors`. Names are not used: a quantizer may give a Conv's
result the name of the Relu that it removed.

A weighted layer is the result of an operator such as a convolution or a matrix product. Converters preserve these,
and fuse, split or reorder the others. The fusable successors of a layer are the chain of operators after it, such as
a bias and a Relu, that a converter might fuse into its producer.
"""

from collections import deque
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

from ..model.activation_graph import ActivationGraph
from ..model.graph import TensorId
from ..session.activations import Activations
from . import thresholds
from .layer_distance import AxisMove, Candidate, LayerDistances, LayerMatch

type Matches = dict[TensorId, LayerMatch]  # by tested layer


def match_isomorphic_graphs(tested: Activations, oracle: Activations) -> Matches:
    """Match layers in order if the graphs have the same operators, edges and shapes. Otherwise return no matches."""
    if _describe_structure(tested) != _describe_structure(oracle):
        return {}
    distances = LayerDistances(tested, oracle)
    return {
        layer: LayerMatch(oracle_layer)
        for layer, oracle_layer in zip(_list_inputs_and_layers(tested), _list_inputs_and_layers(oracle))
        if distances.are_comparable(layer, oracle_layer)
    }


def _list_inputs_and_layers(activations: Activations) -> list[TensorId]:
    return [*activations.activation_graph.graph.inputs, *activations.activation_graph.layers]


def _describe_structure(activations: Activations) -> list[object]:
    """Return the operator type, the parents' indices and the shapes of each input and layer."""
    graph = activations.activation_graph
    layers = _list_inputs_and_layers(activations)
    indices = {layer: index for index, layer in enumerate(layers)}
    structure: list[object] = []
    for layer in layers:
        parent_indices = [indices[parent] for parent in graph.parents[layer]]
        structure.append((graph.get_canonical_type(layer), parent_indices, activations.shapes.get(layer)))
    return structure


def find_matched_successors(graph: ActivationGraph, layer: TensorId, matched: Container[TensorId]) -> list[TensorId]:
    """Return the layers in `matched` that are computed from `layer` with no other matched layer in between."""
    successors = []
    visited = {layer}
    pending = [layer]
    while pending:
        for child in graph.children[pending.pop()]:
            if child in visited:
                continue
            visited.add(child)
            if child in matched:
                successors.append(child)
            else:
                pending.append(child)
    return successors


def _normalize_op_type(op_type: str) -> str:
    """Return a spelling that is the same for ONNX's HardSwish and tflite's HARD_SWISH."""
    return op_type.upper().replace("_", "")


@dataclass(frozen=True)
class _Position:
    """The position of a tested layer relative to its nearest matched ancestors."""

    anchors: frozenset[TensorId] = frozenset()  # the oracle's layers that those ancestors are matched with
    weighted_depth: int = 0  # weighted layers on the longest path from those ancestors, including this layer
    unmatched_depth: int = 0  # the same, counting all layers
    axis_move: AxisMove = None  # of the match of the first ancestor

    @classmethod
    def from_match(cls, match: LayerMatch) -> _Position:
        return cls(anchors=frozenset([match.oracle_layer]), axis_move=match.axis_move)


class LayerMatcher:
    """Visits the tested layers in order, and searches for each one's match just after those of its ancestors."""

    def __init__(self, tested: Activations, oracle: Activations, initial: Mapping[TensorId, LayerMatch]) -> None:
        self.matches = dict(initial)
        self._tested = tested
        self._tested_graph = tested.activation_graph
        self._oracle_graph = oracle.activation_graph
        self._distances = LayerDistances(tested, oracle)
        self._matched_oracle_layers = {match.oracle_layer for match in initial.values()}

    def add_known_match(self, layer: TensorId, oracle_layer: TensorId) -> None:
        """Match two corresponding model inputs or outputs, if both are still unmatched and they are comparable."""
        is_available = layer not in self.matches and oracle_layer not in self._matched_oracle_layers
        if is_available and self._distances.are_comparable(layer, oracle_layer):
            self._add_match(layer, self._distances.measure_candidate(layer, oracle_layer).match)

    def match_remaining_layers(self) -> Matches:
        """Return the matches so far, together with those that the search finds."""
        positions = {layer: _Position.from_match(match) for layer, match in self.matches.items()}
        distances: dict[TensorId, float] = {}
        for layer in self._tested_graph.layers:
            if layer in self.matches:
                continue
            positions[layer] = self._compute_position(layer, positions)
            if layer in self._tested and (candidate := self._find_match(layer, positions[layer])):
                self._add_match(layer, candidate.match)
                positions[layer] = _Position.from_match(candidate.match)
                distances[layer] = candidate.distance
        return {
            layer: match
            for layer, match in self.matches.items()
            if not self._is_contradicted_by_successors(layer, distances.get(layer, 0))
        }

    def _add_match(self, layer: TensorId, match: LayerMatch) -> None:
        self.matches[layer] = match
        self._matched_oracle_layers.add(match.oracle_layer)

    def _compute_position(self, layer: TensorId, positions: Mapping[TensorId, _Position]) -> _Position:
        parents = [positions.get(parent, _Position()) for parent in self._tested_graph.parents[layer]] or [_Position()]
        return _Position(
            anchors=frozenset(anchor for parent in parents for anchor in parent.anchors),
            weighted_depth=self._tested_graph.is_weighted(layer) + max(parent.weighted_depth for parent in parents),
            unmatched_depth=1 + max(parent.unmatched_depth for parent in parents),
            axis_move=parents[0].axis_move,
        )

    def _find_match(self, layer: TensorId, position: _Position) -> Candidate | None:
        """Return the best match for `layer`, or None if it seems to have no counterpart in the oracle."""
        candidates = []
        traversed_matches: set[TensorId] = set()
        for oracle_layer in self._iter_nearby_layers(position, traversed_matches):
            if self._distances.are_comparable(layer, oracle_layer):
                candidate = self._distances.measure_candidate(layer, oracle_layer, position.axis_move)
                if candidate.distance < thresholds.IDENTICAL_DISTANCE and self._has_same_operator(layer, oracle_layer):
                    return candidate
                candidates.append(candidate)

        at_same_depth = set()  # as many weighted layers after the preceding matches as `layer` is
        at_same_position = set()  # and after the same matches
        for candidate in candidates:
            oracle_layer = candidate.match.oracle_layer
            ancestors = self._find_matched_ancestors(oracle_layer, position.weighted_depth)
            if ancestors is None:
                continue
            at_same_depth.add(oracle_layer)
            if ancestors == position.anchors or (position.weighted_depth and ancestors <= traversed_matches):
                at_same_position.add(oracle_layer)

        def compute_cost(candidate: Candidate) -> float:
            cost = min(candidate.distance, thresholds.UNRELATED_DISTANCE)
            oracle_layer = candidate.match.oracle_layer
            if oracle_layer in at_same_position and self._has_same_fusable_ops(layer, oracle_layer):
                cost *= thresholds.STRUCTURAL_MATCH_DISCOUNT
            return cost

        for candidate in sorted(candidates, key=compute_cost):
            oracle_layer = candidate.match.oracle_layer
            if oracle_layer in at_same_position and self._has_same_operator(layer, oracle_layer):
                return candidate
            has_same_fusable_ops = self._has_same_fusable_ops(layer, oracle_layer)
            # The oracle may have fused this layer with its successors, and then only the last of them has a match.
            may_be_fused = bool(self._tested_graph.list_fusable_op_types(layer)) and not has_same_fusable_ops
            is_close = candidate.distance < thresholds.CLOSE_DISTANCE
            is_similar = candidate.distance < thresholds.SIMILAR_DISTANCE and oracle_layer in at_same_depth
            # A fault in the weights can make the values unrelated, so after weights the position alone suffices.
            follows_same_weights = oracle_layer in at_same_position and position.weighted_depth > 0
            if is_close or (is_similar and not may_be_fused) or (follows_same_weights and has_same_fusable_ops):
                return None if self._has_closer_successor(layer, candidate) else candidate
        return None

    def _iter_nearby_layers(self, position: _Position, traversed_matches: set[TensorId]) -> Iterator[TensorId]:
        """Yield the oracle's unmatched layers after `position`, nearest first.

        Add the layers that the search starts from, and the matched ones that it passes, to `traversed_matches`.
        """
        graph = self._oracle_graph
        start_layers = self._list_start_layers(position)
        traversed_matches.update(start_layers)
        visited = set(start_layers)
        pending = deque((layer, 0, 0) for layer in start_layers)
        remaining_count = min(
            thresholds.MIN_CANDIDATE_COUNT + thresholds.CANDIDATES_PER_UNMATCHED_LAYER * position.unmatched_depth,
            thresholds.MAX_CANDIDATE_COUNT,
        )
        while pending:
            layer, weighted_depth, skipped_count = pending.popleft()
            for child in graph.children[layer]:
                is_weighted = graph.is_weighted(child)
                is_matched = child in self._matched_oracle_layers
                if child in visited or weighted_depth + is_weighted > position.weighted_depth + 1:
                    continue
                if is_matched and (is_weighted or skipped_count == thresholds.MAX_SKIPPED_MATCHES):
                    continue
                visited.add(child)
                pending.append((child, weighted_depth + is_weighted, skipped_count + is_matched))
                if is_matched:
                    traversed_matches.add(child)
                    continue
                yield child
                remaining_count -= 1
                if not remaining_count:
                    return

    def _list_start_layers(self, position: _Position) -> list[TensorId]:
        """Return the anchors of `position` and their nearest ancestors, since a match may branch off just before."""
        graph = self._oracle_graph
        generation = sorted(position.anchors, key=str)
        start_layers = list(generation)
        for _ in range(thresholds.MAX_SKIPPED_MATCHES - 1):
            unweighted = [layer for layer in generation if not graph.is_weighted(layer)]
            generation = [parent for layer in unweighted for parent in graph.parents[layer]]
            start_layers += generation
        return list(dict.fromkeys(start_layers))

    def _find_matched_ancestors(self, oracle_layer: TensorId, expected_depth: int) -> set[TensorId] | None:
        """Return the nearest matched ancestors of `oracle_layer`.

        Return None unless the longest path from them has `expected_depth` weighted layers.
        """
        ancestors = set()
        depths: dict[TensorId, int] = {}
        pending = [(oracle_layer, 0)]
        while pending:
            layer, depth = pending.pop()
            if layer in self._matched_oracle_layers:
                ancestors.add(layer)
                continue
            depth += self._oracle_graph.is_weighted(layer)
            if depth > expected_depth:
                return None
            if depth > depths.get(layer, -1):
                depths[layer] = depth
                pending += [(parent, depth) for parent in self._oracle_graph.parents[layer]]
        return ancestors if max(depths.values()) == expected_depth else None

    def _has_same_fusable_ops(self, layer: TensorId, oracle_layer: TensorId) -> bool:
        tested_types = self._tested_graph.list_fusable_op_types(layer)
        oracle_types = self._oracle_graph.list_fusable_op_types(oracle_layer)
        return list(map(_normalize_op_type, tested_types)) == list(map(_normalize_op_type, oracle_types))

    def _has_same_operator(self, layer: TensorId, oracle_layer: TensorId) -> bool:
        """Return True if the two layers have producers of the same type, and the same fusable successors."""
        tested_type = _normalize_op_type(self._tested_graph.get_canonical_type(layer))
        oracle_type = _normalize_op_type(self._oracle_graph.get_canonical_type(oracle_layer))
        return tested_type == oracle_type and self._has_same_fusable_ops(layer, oracle_layer)

    def _has_closer_successor(self, layer: TensorId, candidate: Candidate) -> bool:
        """Return True if a layer soon after `layer` is closer to `candidate`, or to a fusable successor of it.

        Then `layer` is an intermediate result of something that the oracle computes in one operator.
        """
        if candidate.distance < thresholds.IDENTICAL_DISTANCE:
            return False
        ratios = {candidate.match.oracle_layer: thresholds.SUCCESSOR_DISTANCE_RATIO}
        for oracle_layer in self._oracle_graph.get_fusable_successors(candidate.match.oracle_layer):
            ratios[oracle_layer] = thresholds.FUSABLE_SUCCESSOR_DISTANCE_RATIO
        for successor in self._iter_unweighted_successors(layer):
            for oracle_layer, ratio in ratios.items():
                if self._distances.are_comparable(successor, oracle_layer):
                    distance = self._distances.measure_candidate(successor, oracle_layer).distance
                    if distance < min(ratio * candidate.distance, thresholds.SIMILAR_DISTANCE):
                        return True
        return False

    def _iter_unweighted_successors(self, layer: TensorId) -> Iterator[TensorId]:
        """Yield the tested layers between `layer` and the next weighted layers, nearest first, up to a limit."""
        visited = {layer}
        pending = deque([layer])
        while pending and len(visited) <= thresholds.MAX_COMPARED_SUCCESSORS:
            for child in self._tested_graph.children[pending.popleft()]:
                if child not in visited and not self._tested_graph.is_weighted(child):
                    visited.add(child)
                    pending.append(child)
                    yield child

    def _is_contradicted_by_successors(self, layer: TensorId, distance: float) -> bool:
        """Return True if `distance` exceeds MAX_DISTANCE_SHRINK_RATIO times that of every matched successor."""
        if distance < thresholds.IDENTICAL_DISTANCE:
            return False
        successor_distances = [
            self._distances.measure_candidate(successor, self.matches[successor].oracle_layer).distance
            for successor in find_matched_successors(self._tested_graph, layer, self.matches)
        ]
        return bool(successor_distances) and distance > thresholds.MAX_DISTANCE_SHRINK_RATIO * max(successor_distances)
