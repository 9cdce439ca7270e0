"""Parse an ONNX or `.ort` file into a ModelProto, simplify it, and load its external weights."""

import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...tensor.dtypes import DType
from ...tensor.info import TensorInfo
from ..formats import detect_flatbuffer_format
from ..graph import MAX_SMALL_CONSTANT_SIZE
from .ort_format import convert_ort_model
from .schema import decode_element_type, make_type_proto, messages, parse_message

# protobuf frees a cleared field only together with its whole message. Above this number of cleared elements, the
# memory saved is worth the time that it takes to copy the rest of the model.
_MAX_UNFREED_ELEMENTS = 1 << 22
_IDENTITY_OPSET_VERSION = 13  # for a model that imports only the ai.onnx.ml operators


def parse_model(data: bytes | mmap.mmap) -> Any:
    """Return the content of an ONNX or `.ort` file as a ModelProto."""
    if detect_flatbuffer_format(data[:8]) == "ort":
        return convert_ort_model(data)
    return parse_message(messages.ModelProto, data)


def strip_weights(model: Any) -> Any:
    """Clear the data of the large initializers in `model`, and return `model` or a compact copy of it.

    The engine loads its own copy of the weights, so keeping them would double the memory use of a run.
    """
    cleared_element_count = 0
    for tensor in model.graph.initializer:
        size = math.prod(tensor.dims)
        if size > MAX_SMALL_CONSTANT_SIZE:
            cleared_element_count += size
            for field in ("raw_data", "float_data", "int32_data"):
                tensor.ClearField(field)
    if cleared_element_count > _MAX_UNFREED_ELEMENTS:
        return messages.ModelProto.FromString(model.SerializeToString())
    return model


def remove_zipmaps(model: Any) -> list[str]:
    """Replace each ZipMap that produces an output of `model` with an Identity, and return the names of those outputs.

    A ZipMap converts a classifier's [batch, class] scores to a list of dictionaries, which is not a tensor.
    """
    output_names = []
    for output in model.graph.output:
        if not output.type.sequence_type.elem_type.HasField("map_type"):
            continue
        node = _find_zipmap(model.graph, output.name)
        if node is None:
            continue
        class_count = max(max(len(labels.ints), len(labels.strings)) for labels in node.attribute)
        node.op_type = "Identity"
        node.domain = ""
        del node.attribute[:]
        output.type.CopyFrom(make_type_proto(TensorInfo(output.name, DType.FLOAT32, (None, class_count))))
        output_names.append(output.name)
    if output_names:
        del model.graph.value_info[:]  # it may still declare the dictionary type
        if not any(opset.domain in ("", "ai.onnx") for opset in model.opset_import):
            model.opset_import.add(domain="", version=_IDENTITY_OPSET_VERSION)
    return output_names


def _find_zipmap(graph_proto: Any, output_name: str) -> Any:
    """Return the ZipMap node that produces `output_name`, directly or through Identity nodes, or None."""
    producers = {name: node for node in graph_proto.node for name in node.output}
    node = producers.get(output_name)
    while node is not None and node.op_type == "Identity":
        node = producers.get(node.input[0])
    return node if node is not None and node.op_type == "ZipMap" else None


def load_external_tensor(tensor: Any, weight_files: Mapping[str, Path]) -> Any:
    """Return a copy of a TensorProto with its external data in `raw_data`. `weight_files` maps locations to paths."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    length = int(entries.get("length", -1))
    dtype = decode_element_type(tensor.data_type)
    if length < 0 and isinstance(dtype, DType):
        length = math.prod(tensor.dims) * dtype.itemsize
    with weight_files[entries["location"]].open("rb") as file:
        file.seek(int(entries.get("offset", 0)))
        content = file.read(length)
    return messages.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=content)
