"""Serialize a part of a tflite or circle model as a model of its own."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...tensor.info import TensorInfo
from ..flatbuffer_fields import read_vector
from ..graph import Node, TensorId
from .editor import ModelEditor
from .file import TfliteFile, get_tensor_indices, is_data_offset


def serialize_subgraph(
    file: TfliteFile,
    subgraph_index: int,
    nodes: Sequence[Node],
    inputs: Sequence[TensorId],
    outputs: Sequence[TensorId],
    known_infos: Mapping[TensorId, TensorInfo],
) -> bytes:
    """Return a model without signatures whose subgraph 0 has only `nodes`, which belong to `subgraph_index` of `file`.

    A static shape in `known_infos` overrides the declared shape of an input. Like every result of ModelEditor, the
    model contains all bytes of `file`; `serialize_compacted` removes the unused ones.
    """
    editor = ModelEditor(file)
    subgraph = editor.subgraphs[subgraph_index]
    input_indices = get_tensor_indices(inputs)
    for tensor_id, tensor_index in zip(inputs, input_indices):
        tensor = subgraph.get_mutable_tensor(tensor_index)
        tensor.buffer = 0  # it may have been a constant
        if tensor_id in known_infos and (shape := known_infos[tensor_id].static_shape) is not None:
            tensor.shape = list(shape)
            tensor.shapeSignature = None

    # A node must not overwrite an input, so one that computes a new input writes to a copy of that tensor.
    copy_indices: dict[int, int] = {}
    for node in nodes:
        node_outputs = get_tensor_indices(node.outputs)
        for tensor_index in node_outputs:
            if tensor_index in input_indices:
                copy_indices[tensor_index] = subgraph.add_tensor_copy(tensor_index, "computed")
        subgraph.keep_operator(node, [copy_indices.get(index, index) for index in node_outputs])
    subgraph.table.inputs = input_indices
    subgraph.table.outputs = [copy_indices.get(index, index) for index in get_tensor_indices(outputs)]

    # The entry points are emptied instead of deleted, because operators refer to the other subgraphs by index.
    signature_subgraphs = [signature.SubgraphIndex() for signature in read_vector(file.model, "SignatureDefs")]
    entry_points = {0, subgraph_index, *signature_subgraphs}
    for other in editor.subgraphs:
        if other.index in entry_points:
            editor.model.subgraphs[other.index] = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        else:  # a branch, a loop or an initializer
            other.keep_all_operators()
    editor.model.subgraphs[0] = subgraph.table
    editor.model.signatureDefs = []
    return editor.serialize_model(file.format)


def serialize_compacted(file: TfliteFile, used_subgraphs: Collection[int]) -> bytes:
    """Return a copy of `file` with only the subgraphs at the indices `used_subgraphs`, and the data that they use.

    Signatures and metadata are dropped. Unlike ModelEditor, this unpacks the whole model.
    """
    model = _unpack_model(file)
    del model.subgraphs[max(used_subgraphs) + 1 :]
    buffer_indices = _IndexCompactor()
    buffer_indices.remap_index(0)  # buffer 0 is reserved for the tensors without data
    opcode_indices = _IndexCompactor()
    for subgraph_index, subgraph in enumerate(model.subgraphs):
        if subgraph_index not in used_subgraphs:  # empty it, so that the later ones keep their indices
            subgraph.operators = []
            subgraph.inputs = []
            subgraph.outputs = []
        _drop_unused_tensors(subgraph)
        for tensor in subgraph.tensors:
            tensor.buffer = buffer_indices.remap_index(tensor.buffer)
        for operator in subgraph.operators:
            operator.opcodeIndex = opcode_indices.remap_index(operator.opcodeIndex)
    model.buffers = buffer_indices.select_used(model.buffers)
    model.operatorCodes = opcode_indices.select_used(model.operatorCodes)

    for buffer in model.buffers:
        if is_data_offset(buffer.offset):  # move the data into the flatbuffer
            buffer.data = np.frombuffer(file.data, np.uint8, buffer.size, buffer.offset)
            buffer.offset = 0
            buffer.size = 0
    model.metadata = None
    model.metadataBuffer = None
    model.signatureDefs = None
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=bytes(file.data[4:8]))
    return bytes(builder.Output())


def _unpack_model(file: TfliteFile) -> Any:
    """Return `file` as a mutable ModelT of its own schema."""
    model_class = schema.ModelT
    if file.format == "circle":
        from circle_schema.v0_10.circle.Model import ModelT  # slow to import

        model_class = ModelT
    return model_class.InitFromPackedBuf(bytearray(file.data))


class _IndexCompactor:
    """Assigns consecutive new indices to the used items of a list, in the order of their first use."""

    def __init__(self) -> None:
        self._new_indices: dict[int, int] = {}

    def remap_index(self, old_index: int) -> int:
        """Mark an item as used, and return its new index. A negative index, for an omitted operand, is unchanged."""
        if old_index < 0:
            return old_index
        return self._new_indices.setdefault(old_index, len(self._new_indices))

    def select_used[T](self, items: Sequence[T]) -> list[T]:
        """Return the used `items`, each at its new index."""
        return [items[old_index] for old_index in self._new_indices]


def _drop_unused_tensors(subgraph: Any) -> None:
    subgraph.operators = subgraph.operators or []
    tensor_indices = _IndexCompactor()
    for table in (subgraph, *subgraph.operators):
        for field in ("inputs", "outputs", "intermediates"):
            old_indices = getattr(table, field, None)
            if old_indices is not None:
                setattr(table, field, [tensor_indices.remap_index(int(index)) for index in old_indices])
    subgraph.tensors = tensor_indices.select_used(subgraph.tensors)
