"""Matching the layers (intermediate tensors) of two models, and correcting the matches by their local errors.

`local_errors` defines the local error, and the tested and oracle models. A layer fails if its local error exceeds the
rounding error bound. A real fault makes one layer fail, whereas a wrong match makes the next layers fail too, because
the oracle computes them from the wrong values. Each pass here proposes other matches, which are kept only if no more
layers fail with them.
"""

from collections.abc import Iterable, Mapping

from ..model.graph import TensorId
from . import thresholds
from .layer_distance import LayerDistances, LayerMatch
from .local_errors import LocalErrorAnalyzer, Measurement
from .matching import LayerMatcher, Matches, match_isomorphic_graphs
from .results import MatchMethod

type _MatchChanges = Mapping[TensorId, LayerMatch | None]  # None removes the layer's match


def match_and_measure(
    analyzer: LocalErrorAnalyzer, io_pairs: Iterable[tuple[TensorId, TensorId]]
) -> tuple[MatchMethod, Measurement]:
    """Return how the layers were matched, and the best matches with their local errors.

    `io_pairs` has the corresponding model inputs and outputs, as (tested, oracle). No pass changes those.
    """
    tested = analyzer.tested
    oracle = analyzer.oracle
    matcher = LayerMatcher(tested, oracle, {})
    for tensor, oracle_tensor in io_pairs:
        matcher.add_known_match(
            tested.activation_graph.get_layer(tensor), oracle.activation_graph.get_layer(oracle_tensor)
        )
    io_matches = dict(matcher.matches)

    ordered_matches = match_isomorphic_graphs(tested, oracle)
    if ordered_matches and io_matches.items() <= ordered_matches.items():
        method = MatchMethod.ORDER
        refiner = _MatchRefiner(analyzer, ordered_matches, io_matches)
        if refiner.try_matching_by_values(matcher):
            method = MatchMethod.VALUES
    else:
        method = MatchMethod.VALUES
        refiner = _MatchRefiner(analyzer, matcher.match_remaining_layers(), io_matches)

    if method is MatchMethod.VALUES:
        for run_pass in (refiner.extend_matches, refiner.rematch_doubtful_layers):
            for _ in range(thresholds.MAX_REFINEMENT_ROUNDS):
                if not run_pass():
                    break
    refiner.unmatch_rescaled_layers()
    refiner.move_matches_to_fusable_successors()
    return method, refiner.best


class _MatchRefiner:
    """Holds the best matches so far. A pass that returns a bool returns whether it changed them."""

    def __init__(self, analyzer: LocalErrorAnalyzer, initial_matches: Matches, io_matches: Matches) -> None:
        self._analyzer = analyzer
        self._io_layers = set(io_matches)
        self.best = analyzer.measure_errors(initial_matches)

    def try_matching_by_values(self, matcher: LayerMatcher) -> bool:
        """Replace matches made in order, which are wrong if the models list similar branches in different orders."""
        if self.best.failing_count <= 1:
            return False
        return self._try_matches(matcher.match_remaining_layers(), must_improve=True)

    def extend_matches(self) -> bool:
        """Match the layers after a fault.

        A fault makes all later layers differ from their counterparts in the oracle's unmodified run. They agree again
        in the run in which the oracle takes the faulty values.
        """
        matcher = LayerMatcher(self._analyzer.tested, self.best.expected, self.best.matches)
        return self._try_matches(matcher.match_remaining_layers())

    def rematch_doubtful_layers(self) -> bool:
        """Match again the layers whose successors fail, and those successors.

        Accumulated error can make a layer resemble a neighbor of its counterpart. That error is gone when the oracle
        takes the tested model's values at all the other matches.
        """
        doubtful_layers = {
            layer
            for layer, error in self.best.errors.items()
            if layer not in self._io_layers
            and error.error_to_bound_ratio > thresholds.CERTAIN_ERROR_TO_BOUND_RATIO
            and self.best.has_failing_successors(layer)
        }
        if not doubtful_layers:
            return False
        oracle_run = self._analyzer.run_oracle(self._apply_changes(dict.fromkeys(doubtful_layers)))
        successors = {successor for layer in doubtful_layers for successor in self.best.find_successors(layer)}
        certain_matches = self._apply_changes(dict.fromkeys((doubtful_layers | successors) - self._io_layers))
        matcher = LayerMatcher(self._analyzer.tested, oracle_run, certain_matches)
        return self._try_matches(matcher.match_remaining_layers(), must_improve=True)

    def unmatch_rescaled_layers(self) -> None:
        """Unmatch layers that differ by design, as when a converter has moved their scale into the next weights."""
        errors = self.best.errors
        suspects = [
            layer
            for layer, error in errors.items()
            if layer not in self._io_layers and not error.is_within_bound and self.best.has_failing_successors(layer)
        ]
        # The layer at which the two models agree again fails too, but its match is right.
        recovered_layers = {
            successor
            for layer in suspects
            for successor in self.best.find_successors(layer)
            if errors[successor].min_cumulative_snr > errors[layer].min_cumulative_snr + thresholds.MIN_SNR_RECOVERY_DB
        }
        self._try_changes({layer: None for layer in suspects if layer not in recovered_layers})

    def move_matches_to_fusable_successors(self) -> None:
        """Move matches past a bias or an activation function that the oracle computes in a separate operator.

        A fused operator that has lost its bias or activation equals the oracle's layer before those, so it is first
        matched with that one.
        """
        oracle_graph = self._analyzer.oracle.activation_graph
        distances = LayerDistances(self._analyzer.tested, self.best.expected)
        matched_oracle_layers = {match.oracle_layer for match in self.best.matches.values()}
        changes = {}
        for layer, match in self.best.matches.items():
            if layer in self._io_layers or not oracle_graph.list_fusable_op_types(match.oracle_layer):
                continue
            if not self.best.has_failing_successors(layer):
                continue
            for oracle_layer in oracle_graph.get_fusable_successors(match.oracle_layer):
                if oracle_layer in matched_oracle_layers or not distances.are_comparable(layer, oracle_layer):
                    break
                changes[layer] = distances.measure_candidate(layer, oracle_layer, match.axis_move).match
        self._try_changes(changes)

    def _try_changes(self, changes: _MatchChanges) -> None:
        """Try those of `changes` after which no successor of the changed layer fails."""
        if not changes:
            return
        trial = self._analyzer.measure_errors(self._apply_changes(changes))
        effective = {layer: match for layer, match in changes.items() if not trial.has_failing_successors(layer)}
        self._try_matches(self._apply_changes(effective))

    def _apply_changes(self, changes: _MatchChanges) -> Matches:
        """Return a copy of the best matches with `changes` applied."""
        return {layer: match for layer, match in {**self.best.matches, **changes}.items() if match}

    def _try_matches(self, matches: Matches, must_improve: bool = False) -> bool:
        """Adopt `matches` unless more layers fail with them. With `must_improve`, fewer must fail."""
        if matches == self.best.matches:
            return False
        trial = self._analyzer.measure_errors(matches)
        max_failing_count = self.best.failing_count - 1 if must_improve else self.best.failing_count
        if trial.failing_count > max_failing_count:
            return False
        self.best = trial
        return True
