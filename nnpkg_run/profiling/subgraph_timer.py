"""Time single operators of a model by extracting each as a subgraph and running it on recorded activations."""

from dataclasses import replace

import numpy as np

from ..model.graph import TensorId
from ..model.reader import read_graph
from ..session.activations import ActivationCollector, Activations, make_input_infos
from .benchmark import measure_median_ms

_BUDGET_MS = 10  # for the runs of one subgraph


class SubgraphTimer:
    """Times subgraphs of the partition of a model that lies between the tensors `inputs` and `outputs`.

    Extracting a subgraph copies the model that it is extracted from, which would be slow for a large model. So the
    partition is extracted once, as a small standalone model, and the subgraphs are extracted from that.
    """

    def __init__(
        self, collector: ActivationCollector, activations: Activations, inputs: list[TensorId], outputs: list[TensorId]
    ) -> None:
        self._session = collector.session
        self._activations = activations
        model_graph = collector.activation_graph.graph
        boundary_ids = [*inputs, *outputs]
        shapes = {tensor_id: activations.shapes[tensor_id] for tensor_id in boundary_ids if tensor_id in activations}
        self._infos = make_input_infos(model_graph, shapes, activations.infos)
        partition = model_graph.extract_subgraph(inputs, outputs, self._infos)
        self._partition = read_graph(replace(partition.source, content=partition.serialize_standalone()))
        # Extraction may renumber the tensors. This maps their ids in the model to their ids in the partition.
        self._partition_ids = dict(zip(boundary_ids, [*self._partition.inputs, *self._partition.outputs]))

    def time_subgraph(self, inputs: list[TensorId], outputs: list[TensorId]) -> float:
        """Return the median time in ms to compute `outputs` from `inputs`, which are tensor ids of the whole model."""
        partition_ids = self._partition_ids
        subgraph = self._partition.extract_subgraph(
            [partition_ids[tensor_id] for tensor_id in inputs],
            [partition_ids[tensor_id] for tensor_id in outputs],
            {partition_ids[tensor_id]: self._infos[tensor_id] for tensor_id in inputs if tensor_id in self._infos},
        )
        engine = self._session.create_subgraph_engine(subgraph)
        engine.run([np.asarray(self._activations.get_array(tensor_id, 0), order="C") for tensor_id in inputs])
        return measure_median_ms(engine.invoke, _BUDGET_MS)
