"""Running the models of a package in sequence, with one engine for each.

A `Pipeline` describes the models and how they are connected, and a `EngineChain` executes it. Most have a single model.
A port is a pair (model index, input or output index), and an edge connects an output port to an input port.

By default a session exchanges images with its caller as NHWC. They are transposed here for a model that uses NCHW.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from ..engines.base import Engine, EngineSettings
from ..engines.output_check import OutputChecker
from ..engines.registry import (
    get_default_engine,
    get_engine_family,
    get_engine_variant,
    is_built_in,
    load_engine_class,
    select_engines,
)
from ..errors import InferenceError, ModelError, UsageError
from ..model.graph import Graph
from ..package.pipeline import Edge, Pipeline
from ..tensor.convert import Converter
from ..tensor.dtypes import Array
from ..tensor.info import Role
from ..tensor.layout import NCHW, NHWC, transpose_array, transpose_info

logger = logging.getLogger(__name__)

type ModelFunction = Callable[[list[Array]], list[Array]]  # computes one model's outputs from its inputs


class EngineChain:
    """The loaded engines of `pipeline`. `engine` is the requested engine name, or None for the defaults."""

    def __init__(self, pipeline: Pipeline, engine: str | None, threads: int, seed: int, allow_known_bugs: bool) -> None:
        self.pipeline = pipeline
        self._threads = threads
        self._seed = seed
        self._allow_known_bugs = allow_known_bugs
        self.engine_names = select_engines(pipeline.graphs, engine)
        self.engines = [self.create_engine(model_index, graph) for model_index, graph in enumerate(pipeline.graphs)]
        self.output_checkers = [
            OutputChecker(self.engines[model_index], name, graph, self._make_settings(model_index, name))
            for model_index, (name, graph) in enumerate(zip(self.engine_names, pipeline.graphs))
        ]
        self._model_functions: list[ModelFunction] = [checker.run for checker in self.output_checkers]
        self.edge_converter = Converter(preserves_real_values=True)
        self._nhwc_input_indices = [index for index, info in enumerate(pipeline.inputs) if info.layout == NHWC]
        self._nhwc_output_indices = [index for index, info in enumerate(pipeline.outputs) if info.layout == NHWC]

    def create_engine(self, model_index: int, graph: Graph, engine_name: str | None = None) -> Engine:
        """Load `graph`, which is model `model_index` or is derived from it, on a new engine with that model's settings.

        `engine_name` defaults to the engine of that model.
        """
        engine_name = engine_name or self.engine_names[model_index]
        logger.info("loading %s on %s", graph.display_name, get_engine_family(engine_name))
        engine_class = load_engine_class(engine_name)
        return engine_class(graph, self._make_settings(model_index, engine_name))

    def create_probe_engine(self, probe_graph: Graph) -> Engine:
        """Load a probe: a graph derived from the first model that returns only tensor sizes or branch conditions.

        An external program or a plugin may drive a slow device, so the default engine takes its place.
        """
        engine_name = self.engine_names[0]
        if not is_built_in(engine_name):
            engine_name = get_default_engine(probe_graph)
        return self.create_engine(0, probe_graph, engine_name)

    @cached_property
    def branch_probe(self) -> Engine | None:
        """The engine for the first model's `Graph.build_branch_probe`, or None if that cannot be loaded."""
        try:
            return self.create_probe_engine(self.pipeline.graphs[0].build_branch_probe())
        except ModelError:
            return None

    def _make_settings(self, model_index: int, engine_name: str) -> EngineSettings:
        return EngineSettings(
            variant=get_engine_variant(engine_name),
            threads=self._threads,
            seed=self._seed,
            backends=self.pipeline.package.get_setting("BACKENDS"),
            resized_inputs=[index for model, index in self.pipeline.resized_ports if model == model_index],
            allow_known_bugs=self._allow_known_bugs,
        )

    def _transpose_inputs(self, inputs: list[Array]) -> list[Array]:
        """Return the package's `inputs` in the layout of the models that read them."""
        return [
            transpose_array(array, NCHW) if index in self._nhwc_input_indices else array
            for index, array in enumerate(inputs)
        ]

    def select_first_model_inputs(self, inputs: list[Array]) -> list[Array]:
        """Return those of the package's `inputs` that the first model reads, in that model's order and layout."""
        arrays_by_port = dict(zip(self.pipeline.input_ports, self._transpose_inputs(inputs)))
        return [arrays_by_port[0, index] for index in range(len(self.pipeline.stages[0].inputs))]

    def run(self, inputs: list[Array]) -> list[Array]:
        """Return the package's outputs for `inputs`. Both are in the session's layout."""
        return self.run_with(inputs, self._model_functions)

    def run_with(self, inputs: list[Array], model_functions: Sequence[ModelFunction]) -> list[Array]:
        """Do what `run` does, but call `model_functions`, one for each model, instead of the chain's engines."""
        if self._nhwc_input_indices:
            inputs = self._transpose_inputs(inputs)
        if len(model_functions) == 1:
            outputs = model_functions[0](inputs)
        else:
            outputs = self._run_connected_models(inputs, model_functions)
        for index in self._nhwc_output_indices:
            if outputs[index].ndim != 4:
                name = self.pipeline.outputs[index].name
                message = f"output {name!r} was inferred to be an NCHW image, but has rank {outputs[index].ndim}"
                raise InferenceError(message, "pass --layout model")
            outputs[index] = transpose_array(outputs[index], NHWC)
        return outputs

    def _run_connected_models(self, inputs: list[Array], model_functions: Sequence[ModelFunction]) -> list[Array]:
        pipeline = self.pipeline
        inputs_by_port = dict(zip(pipeline.input_ports, inputs))
        outputs_by_model = []
        for model_index, (stage, run_model) in enumerate(zip(pipeline.stages, model_functions)):
            outputs = run_model([inputs_by_port[model_index, index] for index in range(len(stage.inputs))])
            outputs_by_model.append(outputs)
            for edge in pipeline.edges:
                source_model, output_index = edge.source
                if source_model == model_index:
                    inputs_by_port[edge.target] = self._convert_for_edge(edge, outputs[output_index])
        return [outputs_by_model[model_index][index] for model_index, index in pipeline.output_ports]

    def _convert_for_edge(self, edge: Edge, array: Array) -> Array:
        """Return `array`, the output at `edge.source`, in the layout, shape and dtype of the input at `edge.target`."""
        source_info = self.pipeline.get_port_info(edge.source, Role.OUTPUT)
        target_info = self.pipeline.get_port_info(edge.target, Role.INPUT)
        if edge.transposition:
            array = transpose_array(array, edge.transposition)
            source_info = transpose_info(source_info, edge.transposition)
        if edge.new_shape is not None and array.size == math.prod(edge.new_shape):
            array = array.reshape(edge.new_shape)
        source_info = replace(source_info, layout=target_info.layout)  # so that it is not transposed again
        source_label = f"output {source_info.name!r} of model {edge.source[0]}"
        target_label = f"input {target_info.name!r} of model {edge.target[0]}"
        try:
            return self.edge_converter(array, source_info, target_info, target_label, source_label)
        except UsageError as error:  # a model computed this array, so the user's arguments are not at fault
            raise InferenceError(error.message) from error
