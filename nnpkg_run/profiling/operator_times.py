"""Measure how long each operator of a model takes, by one of two methods.

An engine's profiler reports the time of each kernel, which is one step of the engine's execution plan. A kernel may
implement several fused operators. Its time is then attributed to one of them, the primary operator.

If the engine has no profiler, each operator is extracted as a subgraph and run alone on its recorded input values.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import batched
from statistics import fmean

from ..engines.base import Kernel, Profiler
from ..errors import ModelError
from ..model.activation_graph import ActivationGraph
from ..model.graph import Node, Operator, TensorId
from ..model.op_categories import CONVOLUTIONS, DATA_MOVEMENT_OPS, WEIGHTED_OPS
from ..session.activations import ActivationCollector, Activations
from ..session.session import Session
from ..system.worker_pool import Progress
from ..tensor.tensors import Tensors
from .subgraph_timer import SubgraphTimer

# If the operator times differ from the inference time by a larger fraction, they are reported as approximate.
MAX_SUM_DEVIATION = 0.25

# The profiler runs for about _PROFILER_BUDGET_MS. It records an event for each node in each run, in memory.
_PROFILER_BUDGET_MS = 500
_MIN_PROFILER_RUNS = 5
_MAX_PROFILER_RUNS = 200
_MAX_PROFILER_EVENTS = 50_000

# Each extraction copies its source, so with n operators, partitions of sqrt(n) copy the least in total.
_MIN_PARTITION_LENGTH = 16
# Subgraphs are timed in addition to the profiler only if extracting them would copy less than _MAX_COPIED_BYTES.
_MAX_COPIED_BYTES = 1 << 30
_ESTIMATED_BYTES_PER_NODE = 10_000


class TimingMethod(StrEnum):
    """How operator times were measured. The values are those of `method` in JSON."""

    PROFILER = "profiler"
    SUBGRAPHS = "cuts"


@dataclass(frozen=True)
class OperatorTime:
    operator: Operator
    ms: float
    fused_into: int | None = None  # for a fused operator, the index of the primary operator, which has its time


@dataclass(frozen=True)
class OperatorTimes:
    method: TimingMethod
    times: list[OperatorTime]  # the slowest first
    overhead_ms: float  # what the method adds to each measurement; it has been subtracted from `times`
    untimed_operators: Sequence[Operator] = ()  # the operators that the engine cannot run alone

    @cached_property
    def sum_ms(self) -> float:
        return sum(operator_time.ms for operator_time in self.times)

    def compute_sum_deviation(self, total_ms: float) -> float:
        """Return the fraction by which the sum of the times exceeds `total_ms`, the time of a whole inference."""
        # A whole inference has the overhead of invoking the engine once, but no profiling overhead.
        invocation_ms = self.overhead_ms if self.method is TimingMethod.SUBGRAPHS else 0
        return (self.sum_ms + invocation_ms) / total_ms - 1


def measure_operator_times(session: Session, inputs: Tensors, total_ms: float, progress: Progress) -> OperatorTimes:
    """Return the time of each operator of the model in `session`, whose last inference must have been on `inputs`.

    `total_ms` is the time of a whole inference. If the profiler's times do not add up to it and the model is small,
    subgraphs are timed too, and the method whose sum is closer is used.
    """
    collector = ActivationCollector(session, keep_state=False)
    node_count = len(collector.activation_graph.graph.nodes) or 1
    profiler_times = _run_profiler(session, collector.activation_graph, node_count, total_ms)
    if profiler_times is None:
        return _time_subgraphs(collector, inputs, progress)

    profiler_deviation = abs(profiler_times.compute_sum_deviation(total_ms))
    copied_bytes = node_count * (session.pipeline.nbytes + _ESTIMATED_BYTES_PER_NODE * node_count)
    if profiler_deviation > MAX_SUM_DEVIATION and copied_bytes < _MAX_COPIED_BYTES:
        with suppress(ModelError):
            subgraph_times = _time_subgraphs(collector, inputs, progress)
            if (
                not subgraph_times.untimed_operators
                and abs(subgraph_times.compute_sum_deviation(total_ms)) < profiler_deviation
            ):
                return subgraph_times
    return profiler_times


class _TimeAccumulator:
    """Sums times by primary node, and records which primary node each fused node is counted in."""

    def __init__(self, activation_graph: ActivationGraph) -> None:
        self._activation_graph = activation_graph
        self._ms_by_primary: dict[Node, float] = {}
        self._primary_by_node: dict[Node, Node] = {}

    def add_time(self, primary: Node, nodes: Sequence[Node], ms: float) -> None:
        """Add `ms` to the time of `primary`, and count `nodes` in it unless they are already counted in another."""
        self._ms_by_primary[primary] = self._ms_by_primary.get(primary, 0) + ms
        for node in nodes:
            self._primary_by_node.setdefault(node, primary)

    def assign_remaining_nodes(self) -> None:
        """Count each node that belongs to no kernel in the primary node of one of its inputs, as fused into it.

        A primary node with weights is preferred, and then the latest one.
        """
        graph = self._activation_graph.graph
        for node in graph.main_nodes:
            if node in self._primary_by_node:
                continue
            producers = [
                graph.producers.get(tensor_id)
                for tensor_id in graph.get_node_inputs(node)
                if tensor_id in self._activation_graph.input_dependent_tensors
            ]
            primaries = [self._primary_by_node[producer] for producer in producers if producer in self._primary_by_node]
            if primaries:
                self._primary_by_node[node] = max(
                    primaries,
                    key=lambda primary: (primary.canonical_op in WEIGHTED_OPS, graph.operators_by_node[primary].index),
                )

    def list_operator_times(self) -> list[OperatorTime]:
        """Return the time of every operator of the graph, the slowest first."""
        operators_by_node = self._activation_graph.graph.operators_by_node
        times = []
        for node, operator in operators_by_node.items():
            fused_into = None
            if node not in self._ms_by_primary and node in self._primary_by_node:
                fused_into = operators_by_node[self._primary_by_node[node]].index
            times.append(OperatorTime(operator=operator, ms=self._ms_by_primary.get(node, 0), fused_into=fused_into))
        return sorted(times, key=lambda operator_time: -operator_time.ms)


def _filter_activation_nodes(activation_graph: ActivationGraph, nodes: Sequence[Node]) -> list[Node]:
    """Return those of `nodes` that compute an activation, as opposed to a constant or a shape."""
    return [node for node in nodes if not activation_graph.input_dependent_tensors.isdisjoint(node.outputs)]


def _run_profiler(
    session: Session, activation_graph: ActivationGraph, node_count: int, total_ms: float
) -> OperatorTimes | None:
    """Return the times from the engine's profiler, or None if it has none or no kernel can be mapped to an operator."""
    engine = session.first_engine
    if not isinstance(engine, Profiler):
        return None
    run_count = min(round(_PROFILER_BUDGET_MS / total_ms), _MAX_PROFILER_RUNS, _MAX_PROFILER_EVENTS // node_count)
    with suppress(ModelError):
        kernels = engine.profile_kernels(max(run_count, _MIN_PROFILER_RUNS))
        if any(kernel.output_ids for kernel in kernels):
            return _assign_kernel_times(activation_graph, kernels, total_ms)
    return None


def _assign_kernel_times(
    activation_graph: ActivationGraph, kernels: Sequence[Kernel], total_ms: float
) -> OperatorTimes:
    """Attribute the time of each of `kernels` to its primary operator.

    A kernel that computes no tensor of the model, such as a layout conversion that the engine inserted, is counted
    with the next kernel that does, or else with the last.
    """
    kernel_times = [_compute_interquartile_mean(kernel.times) for kernel in kernels]
    # A profiler adds the same few microseconds to each kernel, which cannot exceed the time of the fastest kernel.
    excess_per_kernel = (sum(kernel_times) - total_ms) / len(kernel_times)
    overhead_ms = max(min(excess_per_kernel, min(kernel_times)), 0)

    kernel_outputs = {tensor_id for kernel in kernels for tensor_id in kernel.output_ids}
    accumulator = _TimeAccumulator(activation_graph)
    unassigned_ms = 0.0
    for kernel, kernel_ms in zip(kernels, kernel_times):
        unassigned_ms += kernel_ms - overhead_ms
        if kernel.output_ids:
            primary, nodes = _find_kernel_nodes(activation_graph, kernel, kernel_outputs)
            accumulator.add_time(primary, nodes, unassigned_ms)
            unassigned_ms = 0
    accumulator.add_time(primary, [], unassigned_ms)
    accumulator.assign_remaining_nodes()
    return OperatorTimes(method=TimingMethod.PROFILER, times=accumulator.list_operator_times(), overhead_ms=overhead_ms)


def _find_kernel_nodes(
    activation_graph: ActivationGraph, kernel: Kernel, kernel_outputs: set[TensorId]
) -> tuple[Node, list[Node]]:
    """Return the primary node of `kernel`, and all the nodes that it implements.

    These lie between the outputs of `kernel` and those of other kernels. `kernel_outputs` has those of all kernels.
    """
    other_outputs = _SetDifference(kernel_outputs, kernel.output_ids)
    upstream_nodes, _ = activation_graph.find_upstream_nodes(kernel.output_ids, other_outputs)
    nodes = _filter_activation_nodes(activation_graph, upstream_nodes) or upstream_nodes

    def get_priority(node: Node) -> tuple[bool, bool, bool]:
        return node.canonical_op in WEIGHTED_OPS, node.op in kernel.type, node.canonical_op not in DATA_MOVEMENT_OPS

    primary = max(reversed(nodes), key=get_priority)  # the last of equal nodes
    if primary.canonical_op in CONVOLUTIONS or primary.op == kernel.type:
        # Such a kernel absorbs only padding and data movement before it. Arithmetic there is an earlier kernel's.
        primary_index = nodes.index(primary)
        absorbed_nodes = [
            node
            for node in nodes[:primary_index]
            if node.canonical_op in DATA_MOVEMENT_OPS or node.canonical_op == "Pad"
        ]
        nodes = absorbed_nodes + nodes[primary_index:]
    return primary, nodes


@dataclass(frozen=True)
class _SetDifference:
    """A view of `members` without `excluded`. Copying the set for each kernel would take quadratic time."""

    members: set[TensorId]
    excluded: Sequence[TensorId]

    def __contains__(self, tensor_id: object) -> bool:
        return tensor_id in self.members and tensor_id not in self.excluded


def _compute_interquartile_mean(times: Sequence[float]) -> float:
    """Return the mean of the middle half of `times`. A median would be zero below the profiler's 1 µs resolution."""
    quarter = len(times) // 4
    return fmean(sorted(times)[quarter : len(times) - quarter])


def _time_subgraphs(collector: ActivationCollector, inputs: Tensors, progress: Progress) -> OperatorTimes:
    """Time each operator alone, on the activations that the model computes from `inputs`."""
    activations = collector.collect_activations([inputs])
    activation_graph = collector.activation_graph
    # `layers` are the activations at which the graph can be split, in execution order.
    outputs_by_node: dict[Node, list[TensorId]] = defaultdict(list)
    for tensor_id in activation_graph.layers:
        producer = activation_graph.get_producer(tensor_id)
        assert producer
        outputs_by_node[producer].append(tensor_id)

    overhead_ms = _time_empty_subgraph(collector, activations)
    measurements: list[tuple[Node, list[Node], float]] = []
    untimed: list[Operator] = []
    partition_length = max(math.isqrt(len(outputs_by_node)), _MIN_PARTITION_LENGTH)
    for partition in batched(outputs_by_node, partition_length, strict=False):
        partition_outputs = [tensor_id for primary in partition for tensor_id in outputs_by_node[primary]]
        outside_tensors = activations.infos.keys() - set(partition_outputs)
        _, partition_inputs = activation_graph.find_upstream_nodes(partition_outputs, outside_tensors)
        timer = SubgraphTimer(collector, activations, partition_inputs, partition_outputs)
        for primary in partition:
            progress(len(measurements) + len(untimed), len(outputs_by_node))
            nodes, subgraph_inputs = activation_graph.find_upstream_nodes(outputs_by_node[primary], activations)
            try:
                subgraph_ms = timer.time_subgraph(subgraph_inputs, outputs_by_node[primary])
            except ModelError:
                untimed.append(activation_graph.graph.operators_by_node[primary])
            else:
                measurements.append((primary, nodes, subgraph_ms))

    # Every measurement includes the overhead, so a larger estimate was inflated by other load on the machine.
    overhead_ms = min([overhead_ms, *(subgraph_ms for _, _, subgraph_ms in measurements)])
    accumulator = _TimeAccumulator(activation_graph)
    for primary, nodes, subgraph_ms in measurements:
        accumulator.add_time(primary, _filter_activation_nodes(activation_graph, nodes), subgraph_ms - overhead_ms)
    return OperatorTimes(
        method=TimingMethod.SUBGRAPHS,
        times=accumulator.list_operator_times(),
        overhead_ms=overhead_ms,
        untimed_operators=untimed,
    )


def _time_empty_subgraph(collector: ActivationCollector, activations: Activations) -> float:
    """Return the time in ms of a subgraph that only returns the model's smallest input, or 0 if it cannot run."""
    model_inputs = collector.activation_graph.graph.inputs
    if not model_inputs:
        return 0.0
    try:
        tensor_ids = [min(model_inputs, key=lambda tensor_id: activations.get_array(tensor_id, 0).size)]
        return SubgraphTimer(collector, activations, tensor_ids, tensor_ids).time_subgraph(tensor_ids, tensor_ids)
    except ModelError:
        return 0.0
