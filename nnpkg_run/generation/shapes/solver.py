"""A local search that changes the sizes of the dynamic dimensions as little as possible until every node accepts them.

A *candidate* is one assignment of sizes to the free dimensions. Candidates are scored in bulk, as the columns of a
float matrix with one row per dimension. These are three candidates for (batch, height, width):

    [[ 1,  1,  1],
     [32, 40, 32],
     [48, 48, 56]]

Scoring returns a *violation* array for each node that rejects any of them, with one entry per column. An entry is 0 if
the node accepts that candidate, and grows with the distance from sizes that it would accept.

Each iteration finds the first node that rejects the current sizes, scores their *neighbors* (the same sizes with one
dimension, or one group of dimensions, set to another value), and moves to the best neighbor.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...tensor.dtypes import Array

type NodeId = tuple[int, int]  # the index of a model in the package, and the index of a node in that model's graph

# These two bound the time spent on a graph that has no solution. Every iteration costs two passes over the graph.
_MAX_ITERATIONS = 24
_MAX_UNSATISFIABLE_NODES = 2
_MAX_SIZE = 1 << 20  # of one dimension: about a minute of audio at 16 kHz
_TRIAL_SIZES = np.concatenate(
    [
        np.arange(1, 73),  # every small size
        np.arange(80, 1100, 8),  # image sizes
        np.arange(14, 1100, 14),  # image sizes for vision transformers with 14x14 patches
        np.geomspace(1100, _MAX_SIZE, 24).round(),  # a coarse scale, which later iterations refine
        [3000, 16000],  # Whisper's frame count, and one second of audio
    ]
)
# Added to and subtracted from a dimension's current size.
_TRIAL_OFFSETS = np.concatenate([np.arange(1, 17), np.geomspace(17, _MAX_SIZE / 8, 48).round()])


@dataclass(frozen=True)
class Problem:
    """What the solver needs to know about a graph and its free dimensions."""

    # Maps a candidate matrix to the nodes' violations. Given a node, it may omit the nodes far after that one.
    compute_violations: Callable[[Array, NodeId | None], Mapping[NodeId, Array]]
    # Maps a candidate matrix to the number of soft preferences that each candidate breaks. It breaks ties.
    compute_penalties: Callable[[Array], Array]
    row_groups: Sequence[Sequence[int]]  # the sets of rows that one move may set to the same size
    batch_rows: Sequence[int]  # the rows for which a size of 1 is as good as any other


@dataclass(frozen=True)
class Solution:
    sizes: Array  # one per row
    causes: Mapping[int, NodeId]  # for each row that changed, the node that last made it change
    is_valid: bool  # whether every node accepts `sizes`


def solve_sizes(problem: Problem, initial_sizes: Array) -> Solution:
    """Return sizes near `initial_sizes` that every node accepts, or else the sizes at which the search stopped."""
    sizes = initial_sizes
    causes: dict[int, NodeId] = {}
    unsatisfiable_nodes: set[NodeId] = set()
    visited = {sizes.tobytes()}
    for _ in range(_MAX_ITERATIONS):
        node_id = _find_first_violated_node(problem, sizes, unsatisfiable_nodes)
        if node_id is None:
            return Solution(sizes=sizes, causes=causes, is_valid=not unsatisfiable_nodes)
        neighbor = _find_best_neighbor(problem, initial_sizes, sizes, node_id, unsatisfiable_nodes, visited)
        if neighbor is None:
            unsatisfiable_nodes.add(node_id)
            if len(unsatisfiable_nodes) > _MAX_UNSATISFIABLE_NODES:
                break
            continue
        changed_rows = np.flatnonzero(neighbor != sizes).tolist()
        causes |= dict.fromkeys(changed_rows, node_id)
        sizes = neighbor
        visited.add(sizes.tobytes())
    return Solution(sizes=sizes, causes=causes, is_valid=False)


def _find_first_violated_node(problem: Problem, sizes: Array, ignored_nodes: set[NodeId]) -> NodeId | None:
    # Shape inference treats a size that is equal in all candidates as a constant. A second candidate that differs in
    # every row keeps the sizes that depend on the free dimensions distinguishable from true constants.
    candidates = np.stack([sizes, 2 * sizes + 8], axis=1)
    violations = problem.compute_violations(candidates, None)
    violated_nodes = {node_id for node_id, violation in violations.items() if violation[0]}
    return min(violated_nodes - ignored_nodes, default=None)


def _build_neighbors(sizes: Array, row_groups: Sequence[Sequence[int]]) -> Array:
    """Return a candidate matrix: `sizes` in column 0, then `sizes` with each group set to each trial size."""
    blocks = [sizes[:, None]]
    for rows in row_groups:
        current_size = sizes[rows[0]]
        nearby_sizes = np.concatenate([current_size + _TRIAL_OFFSETS, current_size - _TRIAL_OFFSETS])
        trial_sizes = np.concatenate([_TRIAL_SIZES, nearby_sizes, sizes])  # a dimension may have to equal another
        trial_sizes = np.unique(trial_sizes[(trial_sizes > 0) & (trial_sizes <= _MAX_SIZE)])
        block = np.repeat(sizes[:, None], trial_sizes.size, axis=1)
        block[list(rows)] = trial_sizes
        blocks.append(block)
    return np.concatenate(blocks, axis=1)


def _find_best_neighbor(
    problem: Problem,
    initial_sizes: Array,
    sizes: Array,
    node_id: NodeId,
    ignored_nodes: set[NodeId],
    visited: set[bytes],
) -> Array | None:
    """Return the best neighbor of `sizes` that lowers the violation of `node_id` and is not in `visited`, or None."""
    candidates = _build_neighbors(sizes, problem.row_groups)
    violations = problem.compute_violations(candidates, node_id)
    if node_id not in violations:
        return None
    node_violation = violations[node_id]

    # For each candidate, count the nodes that accept it before the first one that rejects it.
    candidate_count = candidates.shape[1]
    accepting_node_count = np.zeros(candidate_count)
    is_accepted_so_far = np.ones(candidate_count, bool)
    for other_id in sorted(violations.keys() - ignored_nodes):
        is_accepted_so_far &= violations[other_id] == 0
        accepting_node_count += is_accepted_so_far

    non_batch_sizes = np.delete(candidates, list(problem.batch_rows), axis=0)
    sort_keys = [  # most significant first; lower is better
        (non_batch_sizes == 1).sum(axis=0),  # a size of 1 satisfies many nodes, but tests little
        node_violation,
        -accepting_node_count,  # this also ranks a candidate that violates an earlier node below one that does not
        problem.compute_penalties(candidates),
        (np.log(candidates / initial_sizes[:, None]) ** 2).sum(axis=0),  # the distance from the initial sizes
    ]
    for column in np.lexsort(sort_keys[::-1]):
        candidate: Array = candidates[:, column].copy()
        if node_violation[column] < node_violation[0] and candidate.tobytes() not in visited:
            return candidate
    return None
