"""Searching for a minimal set of layers (intermediate tensors) whose subgraph still fails."""

from collections.abc import Callable
from functools import cache

from ..model.graph import TensorId

type LayerRange = tuple[TensorId, ...]  # layers in execution order, not necessarily adjacent
type _FailurePredicate = Callable[[LayerRange], bool]

# Each attempt to remove layers runs a model. To bound the attempts, a long range is divided into about this many
# chunks, which are removed whole. In a short range, each layer is its own chunk.
_TARGET_CHUNK_COUNT = 32


def minimize_subgraph(layers: LayerRange, is_failing: _FailurePredicate) -> LayerRange:
    """Return a minimal subsequence of `layers` for which `is_failing` is true. It must be true for `layers`.

    The result is `layers` or a subsequence that was observed to fail, so an intermittent failure can make it longer
    than necessary, but not wrong.
    """
    is_failing = cache(is_failing)
    prefix = _find_shortest_prefix(layers, is_failing)
    suffix = _find_shortest_suffix(prefix, is_failing)
    return _remove_unneeded_layers(suffix, is_failing)


def _find_shortest_prefix(layers: LayerRange, is_failing: _FailurePredicate) -> LayerRange:
    length = _bisect_length(lambda length: is_failing(layers[:length]), passing_length=0, failing_length=len(layers))
    return layers[:length]


def _find_shortest_suffix(layers: LayerRange, is_failing: _FailurePredicate) -> LayerRange:
    # `layers` is a shortest failing prefix, so most faults are in its last few layers: try short suffixes first.
    upper_bound = 1
    while upper_bound < len(layers) and not is_failing(layers[-upper_bound:]):
        upper_bound *= 2
    length = _bisect_length(
        lambda length: is_failing(layers[-length:]),
        passing_length=upper_bound // 2,
        failing_length=min(upper_bound, len(layers)),
    )
    return layers[-length:]


def _bisect_length(is_failing_length: Callable[[int], bool], passing_length: int, failing_length: int) -> int:
    """Return the smallest failing length above `passing_length`, assuming that all greater lengths fail too."""
    while failing_length - passing_length > 1:
        middle = (passing_length + failing_length) // 2
        if is_failing_length(middle):
            failing_length = middle
        else:
            passing_length = middle
    return failing_length


def _remove_unneeded_layers(layers: LayerRange, is_failing: _FailurePredicate) -> LayerRange:
    """Remove each chunk without which `layers` still fails, and repeat until a pass removes nothing."""
    while True:
        previous_length = len(layers)
        chunk_length = max(len(layers) // _TARGET_CHUNK_COUNT, 1)
        for start in reversed(range(0, len(layers), chunk_length)):
            remaining_layers = layers[:start] + layers[start + chunk_length :]
            if remaining_layers and is_failing(remaining_layers):
                layers = remaining_layers
        if len(layers) in (previous_length, 1):
            return layers
