"""Produce the series of input shapes to try on a model with dynamic dimensions, most promising first.

A *plan* assigns a size to every free dimension (a dynamic dimension that neither the user nor the weights fix). The
first plans are initial guesses that the solver has corrected with shape inference. Shape inference cannot follow every
operator, so the engine may still reject them. The later plans are uncorrected fallbacks for that case.

The solver evaluates many assignments, called *candidates*, at once. It passes a matrix with one row per free dimension
and one column per candidate. This module converts the matrix into input shapes whose dynamic sizes are the matrix's
rows, so that one pass of shape inference scores every column.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations

import numpy as np

from ...tensor.dtypes import Array
from ...tensor.info import StaticShape
from ...tensor.layout import NCHW, NHWC, PERMUTATIONS
from .dimensions import Dimension, InputDimensions, ModelInput, list_dimensions
from .inference_context import MIN_NON_BATCH_SIZE, CandidateShape, Size
from .propagation import ShapePropagation
from .solver import NodeId, Problem, solve_sizes

# Sizes that real models often require. The fallbacks try the first on all dimensions at once, the second on each alone.
_COMMON_SHARED_SIZES = (16, 28, 32, 60, 64, 96, 128, 224, 256, 384, 512, 640, 840, 1024, 4096)
_COMMON_SINGLE_SIZES = (32, 64, 48, 2)
# A text recognition model requires one of these heights, and a minimum width.
_TEXT_LINE_HEIGHTS = (32, 64, 48)
_TEXT_LINE_WIDTH = 256
_MAX_VARIED_DIMENSIONS = 4  # bounds the number of fallbacks, each of which costs an inference
# Limits on the element count of one input. A fallback is only a guess, so it has to be cheap to run.
_MAX_FALLBACK_ELEMENTS = 1_500_000
_MAX_SOLVED_ELEMENTS = 1 << 26
_SIZE_CYCLE_LENGTH = 3  # consecutive samples use this many different sizes, so that sizes do not grow without bound

type SizeAssignment = dict[Dimension, int]


@dataclass(frozen=True)
class ShapePlan:
    sizes: SizeAssignment  # of every free dimension
    reasons: Mapping[Dimension, str] = field(default_factory=dict)  # for the dimensions that the solver changed


class ShapePlanner:
    """Creates plans for a package's `inputs`, and converts them to shapes. `InputDimensions` defines the parameters."""

    def __init__(
        self,
        inputs: Sequence[ModelInput],
        user_shapes: Mapping[int, StaticShape],
        user_sizes: Mapping[str, int],
        default_rank: int,
    ) -> None:
        self._inputs = inputs
        self._graphs = list(dict.fromkeys(graph for _, graph, _ in inputs))
        self._dimensions = InputDimensions(inputs, user_shapes, user_sizes, default_rank)
        independent = self._dimensions.independent
        self._batch_dimensions = [dimension for dimension in independent if dimension.is_batch]
        self._non_batch_dimensions = [dimension for dimension in independent if not dimension.is_batch]
        self._solved_plans: dict[tuple[int, ...], ShapePlan] = {}  # by the initial sizes

    def iter_plans(self, sample: int) -> Iterator[ShapePlan]:
        """Yield the plans for the sample with index `sample`, most promising first. A plan may repeat."""
        free = self._dimensions.free
        stored_plan = ShapePlan({dimension: dimension.stored_size or 1 for dimension in free})
        if sample == 0 and any(dimension.stored_size for dimension in free):
            yield stored_plan  # other tools run this shape too, so timings are comparable

        offset = sample % _SIZE_CYCLE_LENGTH
        distinct_sizes = {}  # all different, which exposes a wrong axis
        sizes_by_axis = {}  # equal at the same axis of different inputs
        min_sizes = {}
        for index, dimension in enumerate(self._non_batch_dimensions):
            distinct_sizes[dimension] = dimension.pick_size(offset + index)
            sizes_by_axis[dimension] = dimension.pick_size(offset + dimension.axis - 1)
            min_sizes[dimension] = dimension.pick_size(0, min_size=1 if dimension.multiple > 1 else MIN_NON_BATCH_SIZE)
        batches = self._batch_dimensions
        batch_of_one = {dimension: dimension.pick_size(0, min_size=1) for dimension in batches}
        batch_of_two = {dimension: dimension.pick_size(0, min_size=2) for dimension in batches}
        distinct_batches = {
            dimension: dimension.pick_size(offset % 2 + index, min_size=2) for index, dimension in enumerate(batches)
        }

        if sample > 0:
            yield self._solve_plan(distinct_batches | distinct_sizes)
            yield self._solve_plan(batch_of_two | distinct_sizes)
            yield self._solve_plan(batch_of_two | sizes_by_axis)
        yield self._solve_plan(batch_of_one | distinct_sizes)
        yield self._solve_plan(batch_of_one | sizes_by_axis)
        yield self._solve_plan(batch_of_one | min_sizes)
        # A shape rule may be stricter than the engine, in which case the solver made valid sizes invalid.
        yield self._complete_plan(batch_of_one | distinct_sizes)
        yield self._complete_plan(batch_of_one | min_sizes)
        if all(stored_plan.sizes[dimension] > 1 for dimension in self._non_batch_dimensions):
            yield stored_plan
        for sizes in self._iter_fallback_sizes(batch_of_one | distinct_sizes):
            plan = self._complete_plan(sizes)
            if self._count_max_input_elements(plan) <= _MAX_FALLBACK_ELEMENTS:
                yield plan
        yield stored_plan  # for an ONNX model, every size is 1

    def _iter_fallback_sizes(self, base_sizes: SizeAssignment) -> Iterator[SizeAssignment]:
        """Yield variations of `base_sizes` that meet common requirements which shape inference may have missed."""
        dimensions = self._non_batch_dimensions or self._batch_dimensions
        derived_dimensions = [dimension for dimension in self._dimensions.derived if not dimension.is_batch]
        varied_dimensions = (dimensions + derived_dimensions)[:_MAX_VARIED_DIMENSIONS]
        if len(dimensions) <= _MAX_VARIED_DIMENSIONS:
            # One dimension is the sum of two others, such as a total length of past and new tokens.
            for total, first, second in permutations(dimensions, 3):
                if base_sizes[first] < base_sizes[second]:  # the other order has the same sum
                    yield base_sizes | {total: base_sizes[first] + base_sizes[second]}
        for size in _COMMON_SHARED_SIZES:
            yield base_sizes | dict.fromkeys(dimensions, size)
        for size in _COMMON_SINGLE_SIZES:
            for dimension in varied_dimensions:
                yield base_sizes | {dimension: size}
        if len(dimensions) == 2:
            for height in _TEXT_LINE_HEIGHTS:
                for height_dimension, width_dimension in permutations(dimensions):
                    yield base_sizes | {height_dimension: height, width_dimension: _TEXT_LINE_WIDTH}
        for dimension in varied_dimensions:
            yield base_sizes | {dimension: 1}

    def make_large_plan(self, max_size: int) -> ShapePlan | None:
        """Return a plan with a large batch or long sequences, or None if an input has several dynamic non-batch axes.

        If only the batch is free, it gets `max_size`. A sequence gets the maximum length that the graph accepts, such
        as the length of a position table, if that is at most `max_size`.
        """
        if not self._non_batch_dimensions:
            return self._solve_plan(dict.fromkeys(self._batch_dimensions, max_size))
        for template in self._dimensions.templates:
            if sum(not dimension.is_batch for dimension in list_dimensions(template)) > 1:
                return None
        # Start above `max_size`, so that a length at or below it must be a limit that the solver found.
        probe_plan = self._solve_sequence_plan(2 * max_size)
        limits = {dimension: size for dimension, size in probe_plan.sizes.items() if size <= max_size}
        if all(dimension.is_batch for dimension in limits):
            # There is no limit, but there may be an attention window that short sequences never exceed.
            return self._solve_sequence_plan(max_size // 4)
        return self._solve_plan(dict.fromkeys(self._dimensions.free, MIN_NON_BATCH_SIZE) | limits)

    def _solve_sequence_plan(self, length: int) -> ShapePlan:
        batch_sizes = dict.fromkeys(self._batch_dimensions, 1)
        return self._solve_plan(batch_sizes | dict.fromkeys(self._non_batch_dimensions, length))

    def _complete_plan(self, sizes: SizeAssignment) -> ShapePlan:
        """Return a plan with `sizes`, in which each derived dimension that `sizes` omits is the sum of its terms."""

        def compute_size(entry: int | Dimension) -> int:
            if isinstance(entry, int):
                return entry
            if entry.fixed_size is not None:
                return entry.fixed_size
            if entry in sizes:
                return sizes[entry]
            return sum(map(compute_size, self._dimensions.derived[entry]))

        return ShapePlan({dimension: compute_size(dimension) for dimension in self._dimensions.free})

    def _solve_plan(self, sizes: SizeAssignment) -> ShapePlan:
        """Return the plan nearest to `sizes` that shape inference accepts, or the solver's best attempt."""
        initial_plan = self._complete_plan(sizes)
        if not initial_plan.sizes or self._is_image_batch():
            return initial_plan
        initial_sizes = tuple(initial_plan.sizes.values())
        if initial_sizes not in self._solved_plans:
            plan = self._run_solver(np.array(initial_sizes, float))
            is_too_large = self._count_max_input_elements(plan) > _MAX_SOLVED_ELEMENTS
            self._solved_plans[initial_sizes] = initial_plan if is_too_large else plan
        return self._solved_plans[initial_sizes]

    def _is_image_batch(self) -> bool:
        """Return True if the only input is a batch of images of a fixed size, which needs no solving."""
        templates = self._dimensions.templates
        is_only_batch_free = all(dimension.is_batch for dimension in self._dimensions.free)
        return is_only_batch_free and len(templates) == 1 and len(templates[0]) > 3

    def _run_solver(self, initial_sizes: Array) -> ShapePlan:
        free = self._dimensions.free
        # Prefer sizes that match without broadcasting a dynamic size of 1. If both passes fail, the engine decides.
        for strict_broadcasting in (True, False):
            problem = Problem(
                compute_violations=partial(self._compute_violations, strict_broadcasting),
                compute_penalties=self._compute_penalties,
                row_groups=self._list_row_groups(),
                batch_rows=[row for row, dimension in enumerate(free) if dimension.is_batch],
            )
            solution = solve_sizes(problem, initial_sizes)
            if solution.is_valid:
                break
        reasons = {}
        for row, (graph_index, node_index) in solution.causes.items():
            reasons[free[row]] = f"adjusted for {self._graphs[graph_index].nodes[node_index]}"
        return ShapePlan(sizes=dict(zip(free, map(int, solution.sizes))), reasons=reasons)

    def _list_row_groups(self) -> list[tuple[int, ...]]:
        """Return the sets of candidate matrix rows that the solver may set to the same size in one move."""
        free = self._dimensions.free
        groups = [[dimension] for dimension in free]
        for template in self._dimensions.templates:  # such as the height and the width of a square image
            groups.append([dimension for dimension in list_dimensions(template) if not dimension.is_batch])
        for dimension in free:
            groups.append([other for other in free if dimension in (other, other.counterpart)])
        row_groups = (tuple(row for row, dimension in enumerate(free) if dimension in group) for group in groups)
        return [rows for rows in dict.fromkeys(row_groups) if rows]

    def _compute_violations(
        self, strict_broadcasting: bool, candidates: Array, focus_node: NodeId | None
    ) -> dict[NodeId, Array]:
        """Return, for each node that rejects a column of `candidates`, how far each column is from acceptable."""
        sizes = dict(zip(self._dimensions.free, candidates))
        violations = {}
        for graph_index, graph in enumerate(self._graphs):
            input_shapes = {}
            for (info, input_graph, tensor_id), template in zip(self._inputs, self._dimensions.templates):
                if input_graph is graph:
                    shape: CandidateShape = [_get_size(entry, sizes) for entry in template]
                    if info.layout == NHWC:  # the graph itself uses NCHW
                        shape = [shape[axis] for axis in PERMUTATIONS[NCHW]]
                    input_shapes[tensor_id] = shape
            focus_index = focus_node[1] if focus_node and focus_node[0] == graph_index else None
            propagation = ShapePropagation(graph, input_shapes, focus_index, strict_broadcasting)
            for node_index, violation in propagation.violations.items():
                violations[graph_index, node_index] = violation
        return violations

    def _compute_penalties(self, candidates: Array) -> Array:
        """Return, for each column of `candidates`, how many sizes deviate from their preferred multiple or sum."""
        sizes = dict(zip(self._dimensions.free, candidates))
        penalties = np.zeros(candidates.shape[1])
        for dimension, size in sizes.items():
            penalties += size % dimension.multiple != 0
        for dimension, terms in self._dimensions.derived.items():
            penalties += sizes[dimension] != sum(_get_size(term, sizes) for term in terms)
        return penalties

    def get_shapes(self, plan: ShapePlan) -> list[StaticShape]:
        """Return the shape of each input under `plan`."""
        return [tuple(_get_size(entry, plan.sizes) for entry in template) for template in self._dimensions.templates]

    def _count_max_input_elements(self, plan: ShapePlan) -> int:
        return max(map(math.prod, self.get_shapes(plan)), default=0)

    def describe_size_one_dimensions(self, plan: ShapePlan) -> set[str]:
        """Return a label for each free non-batch dimension that has size 1 in `plan`."""
        labels = set()
        for (info, _, _), template in zip(self._inputs, self._dimensions.templates):
            for axis, entry in enumerate(template):
                if isinstance(entry, Dimension) and not entry.is_batch and plan.sizes.get(entry) == 1:
                    labels.add(f"dimension {entry.name!r}" if entry.name else f"axis {axis} of {info.name!r}")
        return labels

    def describe_dimensions(self, input_index: int, plan: ShapePlan) -> str:
        """Return the dynamic sizes of one input with their reasons, as in `width=64 (adjusted for Add 'add1')`."""
        descriptions = []
        for axis, entry in enumerate(self._dimensions.templates[input_index]):
            size = _get_size(entry, plan.sizes)
            if isinstance(entry, int) or (not entry.name and axis == 0 and size == 1):
                continue  # a static size, or the usual batch of 1
            label = entry.name or f"axis {axis}"
            reason = _get_reason(entry, plan)
            descriptions.append(f"{label}={size} ({reason})" if reason else f"{label}={size}")
        return ", ".join(descriptions)


def _get_size(entry: int | Dimension, free_sizes: Mapping[Dimension, Size]) -> Size:
    """Return the size of a shape template's `entry`. `free_sizes` holds ints, or rows of a candidate matrix."""
    if isinstance(entry, int):
        return entry
    return free_sizes[entry] if entry.fixed_size is None else entry.fixed_size


def _get_reason(dimension: Dimension, plan: ShapePlan) -> str:
    """Return why `dimension` has its size in `plan`, or "" if the size is arbitrary."""
    if dimension.fixed_size is not None:
        return dimension.reason
    if dimension in plan.reasons:
        return plan.reasons[dimension]
    size = plan.sizes[dimension]
    if size == dimension.stored_size:
        return "as stored in the model"
    matches_estimate = size >= dimension.min_size and size % dimension.multiple == 0
    return dimension.reason if matches_estimate else ""
