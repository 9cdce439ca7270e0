"""The implementation of `Session.layers`: running a package so that it returns every layer.

Here a layer is any tensor that an operator of a model's main graph computes. (`ActivationGraph` selects a subset.)
"""

from dataclasses import replace

from ..model.graph import TensorId
from ..tensor.dtypes import Array, from_numpy
from ..tensor.info import TensorInfo, make_unique_names
from .chain import EngineChain
from .subgraph import Subgraph, describe_tensor


class _LayerRecorder:
    """Runs one model of `chain` on a separate engine, with all its layers as additional outputs."""

    def __init__(self, chain: EngineChain, model_index: int) -> None:
        self._graph = chain.pipeline.graphs[model_index]
        self._name_prefix = f"{model_index}:" if len(chain.engines) > 1 else ""
        self._layer_ids = self._graph.list_layers()
        output_ids = list(dict.fromkeys([*self._layer_ids, *self._graph.outputs]))
        self._subgraph = Subgraph(self._graph, self._graph.inputs, output_ids)
        self.engine = chain.create_engine(model_index, self._subgraph.graph)
        self.layers: list[tuple[TensorInfo, Array]] = []  # from the last run

    def run(self, inputs: list[Array]) -> list[Array]:
        """Return the model's original outputs, and store in `layers` each layer that has a supported dtype."""
        arrays = self._subgraph.run_on(self.engine, inputs)
        self.layers = []
        for tensor_id in self._layer_ids:
            array = arrays.get(tensor_id)
            if array is not None and from_numpy(array.dtype):
                self.layers.append((self._describe_layer(tensor_id, array), array))
        return [arrays[tensor_id] for tensor_id in self._graph.outputs]

    def _describe_layer(self, tensor_id: TensorId, array: Array) -> TensorInfo:
        """Return the layer's TensorInfo. It has a quantization only if the model declares one on that tensor."""
        info = describe_tensor(self._graph, tensor_id, array)
        declared_quantization = self._graph.get_value(tensor_id).quantization
        return replace(
            info,
            name=self._name_prefix + info.name,
            dtype=info.dtype.as_quantized() if declared_quantization else info.dtype,
            quantization=declared_quantization,
            producer=str(self._graph.producers[tensor_id]),
        )


class LayerReader:
    """Reads the layers of all models in `chain`. Each run starts from the initial state unless `keep_state` is set."""

    def __init__(self, chain: EngineChain, keep_state: bool) -> None:
        self._chain = chain
        self._keep_state = keep_state
        self._recorders = [_LayerRecorder(chain, model_index) for model_index in range(len(chain.engines))]

    def read_layers(self, inputs: list[Array]) -> tuple[list[TensorInfo], list[Array]]:
        """Run the package on `inputs`, and return the infos and the arrays of its layers in execution order."""
        for recorder in self._recorders:
            has_run = bool(recorder.layers)
            if has_run and recorder.engine.is_stateful and not self._keep_state:
                recorder.engine.reset()
        self._chain.run_with(inputs, [recorder.run for recorder in self._recorders])
        infos = [info for recorder in self._recorders for info, _ in recorder.layers]
        arrays = [array for recorder in self._recorders for _, array in recorder.layers]
        unique_names = make_unique_names((info.name for info in infos), "layer")
        return [replace(info, name=name) for info, name in zip(infos, unique_names)], arrays
