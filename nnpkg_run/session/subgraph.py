"""Reading a model's intermediate tensors, by extracting a subgraph that has them as outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..engines.base import Engine
from ..model.graph import Graph, TensorId
from ..tensor.dtypes import Array
from ..tensor.info import TensorInfo
from ..tensor.tensors import create_tensor_info


class Subgraph:
    """The part of `parent` that computes `output_ids` from `input_ids`, as a model of its own in `graph`.

    `known_infos` supplies the dtypes and shapes that `parent` does not declare. Extraction may assign new tensor ids,
    so the methods translate them back to those of `parent`.
    """

    def __init__(
        self,
        parent: Graph,
        input_ids: Sequence[TensorId],
        output_ids: Sequence[TensorId],
        known_infos: Mapping[TensorId, TensorInfo] | None = None,
    ) -> None:
        self.graph = parent.extract_subgraph(input_ids, output_ids, known_infos or {})
        self._parent_ids = dict(zip(self.graph.outputs, output_ids))

    def run_on(self, engine: Engine, inputs: Sequence[Array]) -> dict[TensorId, Array]:
        """Run `engine`, which has loaded `graph`, and return its outputs keyed by their ids in the parent.

        A tensor that the engine cannot return as an array is omitted.
        """
        return self.map_to_parent(dict(zip(engine.outputs, engine.run(inputs))))

    def map_to_parent(self, outputs: Mapping[TensorId, Array]) -> dict[TensorId, Array]:
        """Return `outputs`, which are keyed by their ids in `graph`, keyed by their ids in the parent."""
        return {self._parent_ids[tensor_id]: array for tensor_id, array in outputs.items()}


def describe_tensor(graph: Graph, tensor_id: TensorId, array: Array) -> TensorInfo:
    """Return the TensorInfo of `array`, which an engine computed for `tensor_id`.

    The name and the quantization come from `graph`. The dtype and the shape come from `array`, because a model need
    not declare them for intermediate tensors.
    """
    info = create_tensor_info(graph.get_value(tensor_id).name, array)
    if info.dtype.kind in "iu":
        return replace(info, quantization=graph.get_quantization(tensor_id))
    return info
