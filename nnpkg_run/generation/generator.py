"""`InputGenerator`, which generates seeded random inputs that are valid for a model.

The analysis of a graph is incomplete, so an engine may still reject the inputs. Each sample therefore has a finite
series of *attempts*. The first has the preferred shapes and the widest valid ranges. Later ones vary two things:

- the *shape plan*, which assigns a size to each dynamic dimension;
- the *narrowing level* of each input, from 0 (the widest range) through 1 and 2 (small ranges) to 3 and 4 (constants).

`entropy` is the seed sequence of one attempt: [seed, sample index, attempt index].
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, islice
from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from ..model.graph import TensorId
from ..package.pipeline import Pipeline
from ..system.host import check_size
from ..tensor.dtypes import Array
from ..tensor.info import StaticShape, TensorInfo
from ..tensor.layout import NCHW, NHWC, transpose_array, transpose_static_shape
from ..tensor.quantize import quantize
from ..tensor.tensors import make_absent_value
from .constraints.backward_propagation import ConstraintAnalyzer
from .constraints.operand_context import GraphContext
from .constraints.value_constraint import UNCONSTRAINED, ValueConstraint
from .descriptions import describe_distribution
from .distributions import SubRange, choose_distribution, quantize_constraint
from .request import Fill, GenerationRequest
from .sampling import Distribution
from .shapes.planner import ShapePlan, ShapePlanner

type NarrowingLevels = tuple[int, ...]  # one level for each input; empty if no input is narrowed

_CANDIDATE_RANKS = (2, 4, 1, 3, 0)  # for an input that declares no rank, likeliest first
_MAX_INDIVIDUALLY_NARROWED = 6  # inputs to narrow one at a time; bounds the number of attempts
_PLANS_BEFORE_NARROWING = 3  # shape plans to try before assuming that the values are what the engine rejects
_RANGE_LEVELS = (1, 2)  # the narrowing levels that reduce an input's range; see `distributions`
_CONSTANT_LEVELS = (3, 4)  # those that make it constant
_VALUE_STREAM = 1  # separates the random numbers for values from those for shapes and sub-ranges


@dataclass(eq=False)
class _ShapeChoice:
    plan_index: int
    planner: ShapePlanner
    plan: ShapePlan
    shapes: list[StaticShape]


class Attempt(NamedTuple):
    """The parameters of an attempt, which a later sample can reuse if it succeeded."""

    plan_index: int = 0  # the index of the shape plan
    narrowing_levels: NarrowingLevels = ()


@dataclass(eq=False)
class GeneratedInputs:
    arrays: list[Array]
    attempt: Attempt
    describe_input: Callable[[int], str]  # returns the range and shape of the input at an index, with the reasons
    coverage_gaps: set[str]  # messages about narrowed ranges and dynamic dimensions of size 1


class InputGenerator:
    """Generates inputs for the models of `pipeline`.

    `inputs` replaces the pipeline's input descriptions, for example with more specific shapes. When two models run on
    the same inputs, `get_extra_constraints(shapes, entropy)` returns the other model's constraint on each input.
    `entropy` seeds the random numbers of one attempt: it is the user's seed, the sample index and the attempt index.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        inputs: Sequence[TensorInfo] | None = None,
        get_extra_constraints: Callable[[list[StaticShape], list[int]], list[ValueConstraint]] | None = None,
    ) -> None:
        self.inputs = pipeline.inputs if inputs is None else inputs
        self.outputs = pipeline.outputs
        self._pipeline = pipeline
        self._get_extra_constraints = get_extra_constraints
        graphs = [stage.graph for stage in pipeline.stages]
        self._input_tensors = [(graphs[stage], graphs[stage].inputs[index]) for stage, index in pipeline.input_ports]
        self._planned_request: GenerationRequest | None = None
        self._planners: list[ShapePlanner] = []
        self._constraints_by_shapes: dict[tuple[StaticShape, ...], list[ValueConstraint]] = {}

    def iter_attempts(
        self,
        request: GenerationRequest,
        sample: int,
        last_success: Attempt = Attempt(),
        sub_range: SubRange | None = None,
    ) -> Iterator[GeneratedInputs]:
        """Yield the inputs of each attempt at sample number `sample`, starting with the shape plan of `last_success`.

        A `sub_range` restricts the values, and may enlarge dynamic dimensions. Then only the shapes vary between
        attempts, and all attempts use the narrowing levels of `last_success`.
        """
        choices = self._iter_shape_choices(request, sample, last_success.plan_index, sub_range)
        if sub_range:
            schedule: Iterator[tuple[_ShapeChoice, NarrowingLevels]]
            schedule = ((choice, last_success.narrowing_levels) for choice in choices)
        else:
            schedule = _schedule_attempts(choices, self._list_narrowings(request))
        for attempt_index, (choice, narrowing_levels) in enumerate(schedule):
            entropy = [request.seed, sample, attempt_index]
            yield self._generate_inputs(request, entropy, choice, narrowing_levels, sub_range)

    def describe_inputs(self) -> list[str]:
        """Return each input's range and shape in the first attempt with default options, with the reasons."""
        request = GenerationRequest()
        choice = next(self._iter_shape_choices(request, sample=0, first_plan_index=0, sub_range=None))
        entropy = [request.seed, 0, 0]
        distributions = self._choose_distributions(request, entropy, choice.shapes, narrowing_levels=(), sub_range=None)
        return [_describe_input(distributions, choice, index) for index in distributions]

    def compute_constraints(self, shapes: list[StaticShape], entropy: list[int]) -> list[ValueConstraint]:
        """Return the constraint that the pipeline imposes on each input, when the inputs have `shapes`."""
        if tuple(shapes) in self._constraints_by_shapes:
            return self._constraints_by_shapes[tuple(shapes)]
        stages = self._pipeline.stages
        analyzers: list[ConstraintAnalyzer] = []

        def compute_input_constraint(stage_index: int, input_index: int) -> ValueConstraint:
            return analyzers[stage_index].compute_constraint(stages[stage_index].graph.inputs[input_index])

        def compute_downstream_constraint(stage_index: int, tensor_id: TensorId) -> ValueConstraint:
            """Return the constraint that later stages impose on `tensor_id`, if it is an output of this stage."""
            constraint = UNCONSTRAINED
            for edge in self._pipeline.edges:
                source_stage, output_index = edge.source
                if source_stage == stage_index and stages[stage_index].graph.outputs[output_index] == tensor_id:
                    target_stage, input_index = edge.target
                    constraint &= compute_input_constraint(target_stage, input_index)
            return constraint

        # An input with the NHWC layout is an NCHW input of the graph that the session presents transposed.
        graph_shapes = [
            transpose_static_shape(shape, NCHW) if info.layout == NHWC else shape
            for info, shape in zip(self.inputs, shapes)
        ]
        for stage_index, stage in enumerate(stages):
            input_shapes = {
                tensor_id: shape
                for (graph, tensor_id), shape in zip(self._input_tensors, graph_shapes)
                if graph is stage.graph
            }
            context = GraphContext(stage.graph, input_shapes, entropy)
            analyzers.append(ConstraintAnalyzer(context, partial(compute_downstream_constraint, stage_index)))
        constraints = [compute_input_constraint(stage, index) for stage, index in self._pipeline.input_ports]
        if not any(analyzer.context.has_used_rng for analyzer in analyzers):
            self._constraints_by_shapes[tuple(shapes)] = constraints
        return constraints

    def _list_narrowings(self, request: GenerationRequest) -> list[NarrowingLevels]:
        """Return the narrowing levels to try, mildest first: single inputs, all non-float inputs, then all inputs."""
        if not request.has_generated_values(len(self.inputs)):
            return []
        all_indices = range(len(self.inputs))
        generated = [index for index in all_indices if index not in request.values and index not in request.ranges]
        floats = [index for index in generated if self.inputs[index].dtype.kind == "f"]
        non_floats = [index for index in generated if index not in floats]

        stages: list[tuple[list[int], int]] = []  # the inputs to narrow, and their level
        if len(generated) > 1:
            stages += [([index], max(_RANGE_LEVELS)) for index in (non_floats + floats)[:_MAX_INDIVIDUALLY_NARROWED]]
        if non_floats:
            stages += [(non_floats, level) for level in _RANGE_LEVELS]
        stages += [(generated, level) for level in (*_RANGE_LEVELS, *_CONSTANT_LEVELS)]
        narrowings = [tuple(level if index in narrowed else 0 for index in all_indices) for narrowed, level in stages]
        return list(dict.fromkeys(narrowings))

    def _get_planners(self, request: GenerationRequest) -> list[ShapePlanner]:
        """Return one planner for each rank to try, or only one if all inputs declare their rank."""
        if self._planned_request is not request:
            inputs = [(info, graph, tensor_id) for info, (graph, tensor_id) in zip(self.inputs, self._input_tensors)]
            has_unknown_rank = any(info.shape is None for info in self.inputs)
            ranks = _CANDIDATE_RANKS if has_unknown_rank else _CANDIDATE_RANKS[:1]
            self._planners = [ShapePlanner(inputs, request.shapes, request.dims, rank) for rank in ranks]
            self._planned_request = request
        return self._planners

    def _iter_shape_choices(
        self, request: GenerationRequest, sample: int, first_plan_index: int, sub_range: SubRange | None
    ) -> Iterator[_ShapeChoice]:
        """Yield the plan at `first_plan_index`, and then all others in order, skipping those with duplicate shapes."""
        main_planner, *other_rank_planners = self._get_planners(request)

        def iter_plans() -> Iterator[tuple[ShapePlanner, ShapePlan]]:
            for plan in main_planner.iter_plans(sample):
                yield main_planner, plan
            for planner in other_rank_planners:
                yield planner, next(planner.iter_plans(sample))

        if (
            sub_range
            and sub_range.max_dynamic_size > 1
            and (large_plan := main_planner.make_large_plan(sub_range.max_dynamic_size))
        ):
            yield _ShapeChoice(first_plan_index, main_planner, large_plan, main_planner.get_shapes(large_plan))
        first_plan = islice(enumerate(iter_plans()), first_plan_index, first_plan_index + 1)
        seen_shapes = []
        for plan_index, (planner, plan) in chain(first_plan, enumerate(iter_plans())):
            shapes = planner.get_shapes(plan)
            if shapes not in seen_shapes:
                seen_shapes.append(shapes)
                yield _ShapeChoice(plan_index, planner, plan, shapes)

    def _choose_distributions(
        self,
        request: GenerationRequest,
        entropy: list[int],
        shapes: list[StaticShape],
        narrowing_levels: NarrowingLevels,
        sub_range: SubRange | None,
    ) -> dict[int, Distribution]:
        """Return the distribution of each input that `request` has no values for, by input index."""
        constraints = self.compute_constraints(shapes, entropy)
        if self._get_extra_constraints:
            extra_constraints = self._get_extra_constraints(shapes, entropy)
            constraints = [constraint & extra for constraint, extra in zip(constraints, extra_constraints)]

        _, sample, _ = entropy
        distributions = {}
        for index, (info, shape, constraint) in enumerate(zip(self.inputs, shapes, constraints)):
            if index in request.values:
                continue
            if index in request.ranges or request.fill != Fill.RANDOM:
                distributions[index] = _make_requested_distribution(request, index, info)
                continue
            if constraint.exact_values is not None and constraint.exact_values.size != math.prod(shape):
                constraint = (
                    constraint.merge_positional_constraints()
                )  # the graph broadcasts the input before it uses it
            distributions[index] = choose_distribution(
                info,
                shape,
                quantize_constraint(constraint, info, shape),
                sample,
                narrowing_level=narrowing_levels[index] if narrowing_levels else 0,
                sub_range=sub_range.draw_for_input(entropy, index) if sub_range else None,
            )
        return distributions

    def _generate_inputs(
        self,
        request: GenerationRequest,
        entropy: list[int],
        choice: _ShapeChoice,
        narrowing_levels: NarrowingLevels,
        sub_range: SubRange | None,
    ) -> GeneratedInputs:
        _, sample, attempt_index = entropy
        # Alternate, so that both paths through the model run.
        omits_optional_inputs = sample % 2 == 1 and attempt_index == 0
        for info, shape in zip(self.inputs, choice.shapes):
            check_size(math.prod(shape) * info.dtype.itemsize, f"input {info.name!r}")
        distributions = self._choose_distributions(request, entropy, choice.shapes, narrowing_levels, sub_range)
        arrays = []
        for index, (info, shape) in enumerate(zip(self.inputs, choice.shapes)):
            if index in request.values:
                arrays.append(request.values[index])
            elif info.is_optional and omits_optional_inputs and index not in request.ranges:
                arrays.append(make_absent_value(info))
            else:
                # Each input has its own random stream, so that changing one input does not affect the others.
                rng = np.random.default_rng([*entropy, _VALUE_STREAM, index])
                arrays.append(_draw_input(distributions[index], info, shape, rng, sample))
        unit_dimensions = choice.planner.describe_size_one_dimensions(choice.plan)
        narrowed_inputs = compress(self.inputs, narrowing_levels)
        coverage_gaps = {f"{dimension} had a size of 1" for dimension in unit_dimensions}
        coverage_gaps |= {f"input {info.name!r} had to be narrowed" for info in narrowed_inputs}
        return GeneratedInputs(
            arrays=arrays,
            attempt=Attempt(choice.plan_index, narrowing_levels),
            describe_input=partial(_describe_input, distributions, choice),
            coverage_gaps=coverage_gaps,
        )


def _draw_input(
    distribution: Distribution, info: TensorInfo, shape: StaticShape, rng: np.random.Generator, sample: int
) -> Array:
    """Return an array of `shape`. Images are always drawn as NHWC, so a seed gives the same image in both layouts."""
    if info.layout == NCHW:
        image = distribution.draw_array(transpose_static_shape(shape, NHWC), rng, sample)
        return transpose_array(image, NCHW)
    return distribution.draw_array(shape, rng, sample)


def _describe_input(distributions: dict[int, Distribution], choice: _ShapeChoice, index: int) -> str:
    parts = (describe_distribution(distributions[index]), choice.planner.describe_dimensions(index, choice.plan))
    return "; ".join(filter(None, parts))


def _schedule_attempts(
    choices: Iterator[_ShapeChoice], narrowings: list[NarrowingLevels]
) -> Iterator[tuple[_ShapeChoice, NarrowingLevels]]:
    """Yield the shapes and narrowing levels of each attempt: likeliest first, and keeping ranges wide where possible.

    `narrowings` is ordered from mildest to strongest, and its last entries have the _CONSTANT_LEVELS.
    """
    first_choices = []
    for choice in islice(choices, _PLANS_BEFORE_NARROWING):
        first_choices.append(choice)
        yield choice, ()
    preferred_choice, *alternative_choices = first_choices
    range_narrowings = narrowings[: -len(_CONSTANT_LEVELS)]
    constant_narrowings = narrowings[-len(_CONSTANT_LEVELS) :]
    if narrowings:
        yield preferred_choice, ()  # new random values, in case the rejected ones were a rare draw
    for levels in range_narrowings:
        yield preferred_choice, levels
    for choice in choices:
        yield choice, ()
    if narrowings:
        for choice in alternative_choices:  # in case both the shapes and the values were rejected
            yield choice, range_narrowings[-1]
    for levels in constant_narrowings:
        yield preferred_choice, levels


def _make_requested_distribution(request: GenerationRequest, index: int, info: TensorInfo) -> Distribution:
    """Return the distribution that `--range` or `--fill` specifies for input `index`. It ignores the graph."""
    fill_value = int(request.fill == Fill.ONES)
    low, high = request.ranges.get(index, (fill_value, fill_value))
    if request.quantize_input and info.quantization:
        if info.quantization.axis is not None:
            raise UsageError(
                f"input {info.name!r} has {info.quantization}, so its range or fill must be given as quantized values"
            )
        low, high = quantize([low, high], info.quantization, info.dtype.dtype).tolist()
    return Distribution(info.dtype, low, high, ValueConstraint(reason="as given"))
