"""Reducing a failing model to a minimal subgraph that fails in the same way.

A layer is an intermediate tensor at which the graph can be split (see `ActivationGraph`). Each attempt extracts the
subgraph that computes some of the layers, feeds it the values that its inputs have in the whole model, and runs it
in a new process, where it may safely crash or hang.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from ..engines.registry import UNOPTIMIZED_VARIANTS, is_built_in
from ..errors import ExternalError, ModelError
from ..model.activation_graph import ActivationGraph
from ..model.graph import Graph, Operator, TensorId
from ..model.reader import read_graph
from ..session.activations import MAX_ACTIVATION_BYTES
from ..session.subgraph import Subgraph
from ..status import Status
from ..system.worker_pool import Progress
from ..tensor.dtypes import Array
from ..tensor.tensors import create_tensor_info
from .bisection import LayerRange, minimize_subgraph
from .failure_check import Failure, FailureChecker

# The limit on the estimated size of the layers that are computed in advance. A layer without a declared shape is
# estimated to be as large as its inputs, so the limit leaves room for it to be 16 times larger.
_MAX_PREFETCH_BYTES = MAX_ACTIVATION_BYTES // 16
# A first guess at the time after which a subgraph is hanging: a fixed part, plus the time to load the model.
_SHORT_TIMEOUT_SECONDS = 1.0
_LOAD_BYTES_PER_SECOND = 10e6
_EXTRA_ATTEMPT_COUNT = 4  # for the progress bar: the attempts that are expected after the first bisection


@dataclass(frozen=True, eq=False)
class ReducedModel:
    graph: Graph  # a standalone model, which contains only the weights that it uses
    inputs: list[Array]
    operators: list[Operator]  # with their indices in the original model
    failure: Failure


class Reducer:
    """Reduces `graph`, for which `checker` has reported `failure` on `inputs`."""

    def __init__(
        self, graph: Graph, inputs: list[Array], checker: FailureChecker, failure: Failure, progress: Progress
    ) -> None:
        self._graph = graph
        self._checker = checker
        self._failure = failure
        self._report_progress = progress
        self._activation_graph = ActivationGraph(graph)
        # The model's inputs, and the layers that have been computed from them so far.
        self._arrays: dict[TensorId, Array] = dict(zip(graph.inputs, inputs))
        input_sizes = {tensor_id: array.size for tensor_id, array in self._arrays.items()}
        self._layer_bytes = self._activation_graph.estimate_layer_bytes(input_sizes)
        bisection_attempt_count = round(math.log2(len(self._activation_graph.layers) + 1))
        self._expected_attempt_count = bisection_attempt_count + _EXTRA_ATTEMPT_COUNT
        self.attempt_count = 0

    def reduce(self, suspect_indices: set[int]) -> ReducedModel:
        """Return the smallest model found that reproduces the failure, which may be the whole model.

        The operators at `suspect_indices` are tried first. Raise ModelError if the failure cannot be reproduced.
        """
        self._check_engine_works()
        if initial_layers := self._select_initial_layers(suspect_indices):
            for timeout in self._list_timeouts():
                search_checker = replace(self._checker, timeout=timeout)
                layers = minimize_subgraph(initial_layers, partial(self._is_failing, search_checker))
                input_ids, output_ids = self._activation_graph.get_subgraph_io(layers)
                if reduced_model := self._build_reduced_model(input_ids, output_ids):
                    return reduced_model
        if whole_model := self._build_reduced_model(self._graph.inputs, self._graph.outputs):
            return whole_model
        message = f"{self._graph.display_name} failed once, but the failure could not be reproduced"
        raise ModelError(f"{message}: {self._failure.message}")

    @property
    def reference_engines(self) -> list[str]:
        """The engines that may compute correct values, the most likely first. The one that failed is last."""
        failed_engine = self._failure.engine
        engines = [engine for engine in self._checker.engines if engine != failed_engine]
        if failed_engine in UNOPTIMIZED_VARIANTS:
            engines.append(UNOPTIMIZED_VARIANTS[failed_engine].engine)
        if failed_engine:
            engines.append(failed_engine)
        return engines

    def _check_engine_works(self) -> None:
        """Raise ModelError if an external program or a plugin also fails on a model with no operators.

        An offline device fails on every subgraph, so the search would report the first operator as the cause.
        """
        failure = self._failure
        if not self._graph.inputs or not failure.engine or is_built_in(failure.engine):
            return
        input_ids = self._graph.inputs[:1]
        identity_graph = self._extract_subgraph(input_ids, input_ids).graph
        if self._checker.find_failure(identity_graph, self._get_arrays(input_ids)) == failure:
            raise ModelError(f"the engine fails in the same way on a model with no operators: {failure.message}")

    def _select_initial_layers(self, suspect_indices: set[int]) -> LayerRange:
        """Return the layers of the operators at `suspect_indices` if they alone fail, or else all layers."""
        suspect_nodes = {
            node for node, operator in self._graph.operators_by_node.items() if operator.index in suspect_indices
        }
        all_layers = tuple(self._activation_graph.layers)
        suspect_layers = tuple(
            layer for layer in all_layers if self._activation_graph.get_producer(layer) in suspect_nodes
        )
        if suspect_layers and self._is_failing(self._checker, suspect_layers):
            return suspect_layers
        return all_layers

    def _list_timeouts(self) -> list[float]:
        """Return the timeouts to search with, in order.

        An attempt that hangs takes the whole timeout, so a hang is first searched for with a short one. That may
        mistake a slow subgraph for a hanging one, in which case the search is repeated with the full timeout.
        """
        full_timeout = self._checker.timeout
        if self._failure.status == Status.TIMEOUT:
            model_bytes = len(self._graph.source.read_data())
            short_timeout = _SHORT_TIMEOUT_SECONDS + model_bytes / _LOAD_BYTES_PER_SECOND
            if short_timeout < full_timeout:
                return [short_timeout, full_timeout]
        return [full_timeout]

    def _is_failing(self, checker: FailureChecker, layers: LayerRange) -> bool:
        """Return True if the subgraph that computes `layers` reproduces the failure. This counts as one attempt."""
        self.attempt_count += 1
        self._report_progress(self.attempt_count, max(self._expected_attempt_count, self.attempt_count + 1))
        input_ids, output_ids = self._activation_graph.get_subgraph_io(layers)
        self._ensure_computed(checker, input_ids)
        if any(tensor_id not in self._arrays for tensor_id in input_ids):
            return False
        subgraph = self._extract_subgraph(input_ids, output_ids)
        return checker.find_failure(subgraph.graph, self._get_arrays(input_ids)) == self._failure

    def _get_arrays(self, tensor_ids: list[TensorId]) -> list[Array]:
        return [self._arrays[tensor_id] for tensor_id in tensor_ids]

    def _extract_subgraph(self, input_ids: list[TensorId], output_ids: list[TensorId]) -> Subgraph:
        """Return the subgraph, with the dtypes and shapes of its inputs and outputs taken from the computed arrays."""
        known_infos = {
            tensor_id: create_tensor_info("", self._arrays[tensor_id])
            for tensor_id in (*input_ids, *output_ids)
            if tensor_id in self._arrays and tensor_id in self._graph.producers
        }
        return Subgraph(self._graph, input_ids, output_ids, known_infos)

    def _ensure_computed(self, checker: FailureChecker, tensor_ids: list[TensorId]) -> None:
        """Add the missing `tensor_ids` to `_arrays`, if an engine can compute them.

        The layers upstream of them are computed in the same run if they are small enough, for later attempts.
        """
        missing_ids = [tensor_id for tensor_id in tensor_ids if tensor_id not in self._arrays]
        if not missing_ids:
            return
        upstream_nodes, _ = self._activation_graph.find_upstream_nodes(missing_ids, self._arrays)
        upstream_ids = {tensor_id for node in upstream_nodes for tensor_id in node.outputs}
        upstream_layers = [layer for layer in self._activation_graph.layers if layer in upstream_ids]
        upstream_bytes = sum(self._layer_bytes[layer] for layer in upstream_layers)
        self._compute_layers(checker, upstream_layers if upstream_bytes < _MAX_PREFETCH_BYTES else missing_ids)

    def _compute_layers(self, checker: FailureChecker, layers: list[TensorId]) -> None:
        """Add `layers` to `_arrays`, from the first of `reference_engines` that runs their subgraph, if any does."""
        _, input_ids = self._activation_graph.find_upstream_nodes(layers, self._arrays.keys() - set(layers))
        for engine in self.reference_engines:
            with suppress(ExternalError):
                subgraph = self._extract_subgraph(input_ids, layers)
                outputs = checker.run_engine(engine, subgraph.graph, self._get_arrays(input_ids))
                self._arrays |= subgraph.map_to_parent(outputs)
                return

    def _build_reduced_model(self, input_ids: list[TensorId], output_ids: list[TensorId]) -> ReducedModel | None:
        """Return the subgraph as the standalone model that will be saved, or None if that does not fail the same."""
        if self._failure.status in (Status.MISMATCH, Status.NONFINITE):
            # The saved model should declare its outputs' dtypes, which ONNX need not record for intermediate tensors.
            self._ensure_computed(self._checker, output_ids)
        extracted_graph = self._extract_subgraph(input_ids, output_ids).graph
        standalone_graph = read_graph(replace(extracted_graph.source, content=extracted_graph.serialize_standalone()))
        inputs = self._get_arrays(input_ids)
        failure = self._checker.find_failure(standalone_graph, inputs)
        if failure is None or failure != self._failure:
            return None
        nodes = self._graph.find_nodes_between(input_ids, output_ids)
        operators = [self._graph.operators_by_node[node] for node in nodes]
        return ReducedModel(graph=standalone_graph, inputs=inputs, operators=operators, failure=failure)
