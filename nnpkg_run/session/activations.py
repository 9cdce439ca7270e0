"""Collecting a model's activations for several samples, in bounded memory.

A sample is one set of model inputs. A layer is an intermediate tensor at which the graph can be compared or split
(see `ActivationGraph`), and its activation is its value for one sample. If the layers of one run would not fit in
memory, the graph is run as consecutive partitions, each fed with the activations of the earlier ones.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from ..engines.base import Engine
from ..errors import ModelError
from ..model.activation_graph import ActivationGraph
from ..model.graph import Graph, TensorId
from ..tensor.dtypes import Array, upcast_bfloat16
from ..tensor.info import Shape, StaticShape, TensorInfo
from ..tensor.quantize import dequantize
from ..tensor.tensors import Tensors
from .session import Session
from .spill_buffer import ArrayLoader, SpillBuffer
from .subgraph import Subgraph, describe_tensor

MAX_ACTIVATION_BYTES = (
    128 * 2**20
)  # the maximum bytes of activations that one run returns; an engine holds them all at once

type SampleGetter = Callable[[int], Array]  # returns one tensor's value for a sample index
type _InputShapes = tuple[StaticShape, ...]


class Activations:
    """The arrays of a model's inputs and layers for each sample, in the model's own dtypes and layout.

    A layer that the engine cannot return as an array is absent.
    """

    def __init__(self, activation_graph: ActivationGraph) -> None:
        self.activation_graph = activation_graph
        self.infos: dict[TensorId, TensorInfo] = {}  # for the first sample
        self.shapes: dict[TensorId, list[StaticShape]] = {}  # for each sample
        self._buffer = SpillBuffer(
            MAX_ACTIVATION_BYTES // 2
        )  # half, because `diff` holds the activations of two models
        self._loaders: dict[TensorId, list[ArrayLoader]] = {}

    def append_array(self, tensor_id: TensorId, array: Array) -> None:
        """Store `array` as the value of `tensor_id` for its next sample."""
        if tensor_id not in self.infos:
            self.infos[tensor_id] = describe_tensor(self.activation_graph.graph, tensor_id, array)
        self._loaders.setdefault(tensor_id, []).append(self._buffer.store_array(array))
        self.shapes.setdefault(tensor_id, []).append(array.shape)

    def __contains__(self, tensor_id: TensorId) -> bool:
        return tensor_id in self._loaders

    def get_array(self, tensor_id: TensorId, sample: int) -> Array:
        """Return the array of `tensor_id` for the sample with index `sample`, without conversion."""
        load_array = self._loaders[tensor_id][sample]
        return load_array()

    def get_dequantized_values(self, tensor_id: TensorId, sample: int) -> Array:
        """Return what `get_array` does, with quantized values dequantized and 16-bit floats cast to float32."""
        array = self.get_array(tensor_id, sample)
        if quantization := self.infos[tensor_id].quantization:
            return dequantize(array, quantization)
        if array.dtype == np.float16:
            return array.astype(np.float32)
        return upcast_bfloat16(array)

    def is_real(self, tensor_id: TensorId) -> bool:
        """Return True if the tensor represents real numbers: it is floating-point or quantized."""
        info = self.infos[tensor_id]
        return info.dtype.kind == "f" or info.quantization is not None


def make_input_infos(
    graph: Graph, shapes: Mapping[TensorId, Sequence[StaticShape]], infos: Mapping[TensorId, TensorInfo]
) -> dict[TensorId, TensorInfo]:
    """Return the dtypes and shapes that `Graph.extract_subgraph` needs for intermediate tensors that become inputs.

    `shapes` has each subgraph input's shape for every sample, and `infos` has its dtype. The inputs of `graph` are
    omitted, because it declares them.
    """
    return {
        tensor_id: TensorInfo("", infos[tensor_id].dtype, _merge_shapes(sample_shapes))
        for tensor_id, sample_shapes in shapes.items()
        if tensor_id in graph.producers
    }


def _merge_shapes(shapes: Sequence[StaticShape]) -> Shape:
    """Return a shape with None for each dimension in which `shapes` differ, or None if their ranks differ."""
    ranks = {len(shape) for shape in shapes}
    if len(ranks) != 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes))


class ActivationCollector:
    """Collects the activations of the first model of `session`.

    Each sample starts from the model's initial state unless `keep_state` is set. `collect_activations` must be called
    first: `collect_with_overrides` and `run_subgraph` reuse its samples.
    """

    def __init__(self, session: Session, keep_state: bool) -> None:
        self.session = session
        self._keep_state = keep_state
        self._graph = session.pipeline.graphs[0]
        self.activation_graph = ActivationGraph(self._graph)
        self._samples: list[list[Array]] = []
        self._peak_layer_bytes: dict[TensorId, int] = {}  # each layer's size for the largest of `_samples`
        self._layer_bytes_cache: dict[_InputShapes, dict[TensorId, int]] = {}

    def estimate_sample_bytes(self, samples: Sequence[Tensors]) -> list[int]:
        """Return the approximate total size of the activations for each of `samples`."""
        return [sum(layer_bytes.values()) for layer_bytes in self._estimate_layer_bytes(samples)]

    def _estimate_layer_bytes(self, samples: Sequence[Tensors]) -> list[dict[TensorId, int]]:
        """Return the approximate size of each layer for each of `samples`. Equal input shapes share one estimate."""
        sample_shapes: list[_InputShapes] = []
        uncached_inputs: dict[_InputShapes, list[Array]] = {}
        for sample in samples:
            inputs = self.session.bind_first_model_inputs(sample)
            shapes = tuple(array.shape for array in inputs)
            sample_shapes.append(shapes)
            if shapes not in self._layer_bytes_cache:
                uncached_inputs.setdefault(shapes, inputs)
        if uncached_inputs:
            size_probe = self._create_size_probe()  # not kept after this call, because it holds a copy of the weights
            for shapes, inputs in uncached_inputs.items():
                element_counts = self._count_elements(inputs, size_probe)
                self._layer_bytes_cache[shapes] = self.activation_graph.estimate_layer_bytes(element_counts)
        return [self._layer_bytes_cache[shapes] for shapes in sample_shapes]

    def _create_size_probe(self) -> Engine | None:
        """Return an engine whose outputs are the layers' element counts, or None if it is not needed or cannot load."""
        try:
            probe_graph = self._graph.build_size_probe(self.activation_graph.layers)
            return self.session.create_probe_engine(probe_graph) if probe_graph else None
        except ModelError:
            return None

    def _count_elements(self, inputs: list[Array], size_probe: Engine | None) -> dict[TensorId, int]:
        """Return the element count of each input, and of each layer if `size_probe` can run `inputs`."""
        element_counts = {tensor_id: array.size for tensor_id, array in zip(self._graph.inputs, inputs)}
        if size_probe:
            with suppress(ModelError):
                layer_counts = map(int, size_probe.run(inputs))
                element_counts.update(zip(self.activation_graph.layers, layer_counts))
        return element_counts

    def collect_activations(self, samples: Sequence[Tensors]) -> Activations:
        self._samples = [self.session.bind_first_model_inputs(sample) for sample in samples]
        self._peak_layer_bytes = max(self._estimate_layer_bytes(samples), key=lambda sizes: sum(sizes.values()))
        return self.collect_with_overrides({}, Activations(self.activation_graph))

    def collect_with_overrides(self, overrides: Mapping[TensorId, SampleGetter], baseline: Activations) -> Activations:
        """Run the samples again, with the operators that read a tensor in `overrides` receiving its override instead.

        The result still has the value that the tensor's producer computed. An override must have the dtype and the
        shapes that the tensor has in `baseline`.
        """
        activations = Activations(self.activation_graph)
        for inputs in self._samples:
            for tensor_id, array in zip(self._graph.inputs, inputs):
                activations.append_array(tensor_id, array)
        for partition in self._partition_layers():
            available_ids = overrides.keys() | activations.infos.keys()
            _, input_ids = self.activation_graph.find_upstream_nodes(partition, available_ids)
            is_whole_model = len(partition) == len(self.activation_graph.layers)
            if is_whole_model:  # an operator that only writes state is upstream of no layer, but needs its inputs too
                input_ids = list(dict.fromkeys([*self._graph.inputs, *input_ids, *overrides]))
            input_getters: list[SampleGetter] = []
            input_shapes = {}
            for tensor_id in input_ids:
                if tensor_id in overrides:
                    input_getters.append(overrides[tensor_id])
                    input_shapes[tensor_id] = baseline.shapes[tensor_id]
                else:
                    input_getters.append(partial(activations.get_array, tensor_id))
                    input_shapes[tensor_id] = activations.shapes[tensor_id]
            input_infos = make_input_infos(self._graph, input_shapes, activations.infos | baseline.infos)
            for outputs in self.run_subgraph(input_ids, partition, input_getters, input_infos):
                for tensor_id, array in outputs.items():
                    activations.append_array(tensor_id, array)
        return activations

    def _partition_layers(self) -> Iterator[list[TensorId]]:
        """Yield consecutive groups of layers of at most MAX_ACTIVATION_BYTES each, where the graph can be split.

        The outputs of one node stay together. A model with variables or random operators is never split, because
        separate engines would not share its state.
        """
        producers = self._graph.producers
        is_stateful = any(node.op == "READ_VARIABLE" or node.is_random for node in self._graph.nodes)
        partition: list[TensorId] = []
        partition_bytes = 0
        for tensor_id in self.activation_graph.layers:
            layer_bytes = self._peak_layer_bytes[tensor_id]
            starts_new_node = bool(partition) and producers[tensor_id] is not producers[partition[-1]]
            if partition_bytes + layer_bytes > MAX_ACTIVATION_BYTES and starts_new_node and not is_stateful:
                yield partition
                partition = []
                partition_bytes = 0
            partition.append(tensor_id)
            partition_bytes += layer_bytes
        if partition:
            yield partition

    def run_subgraph(
        self,
        input_ids: list[TensorId],
        output_ids: list[TensorId],
        input_getters: Sequence[SampleGetter],
        input_infos: Mapping[TensorId, TensorInfo],
    ) -> Iterator[dict[TensorId, Array]]:
        """Run the subgraph from `input_ids` to `output_ids`, and yield its outputs for each sample.

        `input_getters` has one function for each of `input_ids`. `input_infos` comes from `make_input_infos`.
        """
        subgraph = Subgraph(self._graph, input_ids, output_ids, input_infos)
        engine = self.session.create_subgraph_engine(subgraph.graph)
        for sample_index in range(len(self._samples)):
            if sample_index > 0 and engine.is_stateful and not self._keep_state:
                engine.reset()
            inputs = [np.asarray(get_input(sample_index), order="C") for get_input in input_getters]
            yield subgraph.run_on(engine, inputs)
