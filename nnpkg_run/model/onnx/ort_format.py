"""Convert an `.ort` file, which is onnxruntime's flatbuffer format for optimized models, to an ONNX ModelProto.

Parameters named `..._table` are flatbuffer tables, which are read through the generated code in onnxruntime's wheel.
"""

import importlib.util
import mmap
import sys
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from ..flatbuffer_fields import read_vector
from .schema import messages

_MIN_IR_VERSION = 4  # earlier versions require every initializer to be listed as a graph input

# The members of the schema's TypeInfoValue union.
_TENSOR_TYPE = 1
_SEQUENCE_TYPE = 2
_MAP_TYPE = 3
_TABLE_NAME_BY_TYPE = {_TENSOR_TYPE: "TensorTypeAndShape", _SEQUENCE_TYPE: "SequenceType", _MAP_TYPE: "MapType"}

# The members of the schema's DimensionValueType enum.
_STATIC_DIMENSION = 1
_SYMBOLIC_DIMENSION = 2


def convert_ort_model(data: bytes | mmap.mmap) -> Any:
    """Return the ModelProto that is equivalent to the `.ort` file in `data`."""
    model_table = _import_table_class("InferenceSession").GetRootAs(data).Model()
    opsets = [
        {"domain": opset.Domain(), "version": opset.Version()} for opset in read_vector(model_table, "OpsetImport")
    ]
    return messages.ModelProto(
        ir_version=max(model_table.IrVersion(), _MIN_IR_VERSION),
        opset_import=opsets,
        graph=_convert_graph(model_table.Graph()),
    )


def _import_table_class(name: str) -> Any:
    """Return a generated class of the `.ort` schema.

    Its package is imported as a top-level one, because importing its parent, `onnxruntime.tools`, imports PyTorch.
    """
    if "ort_flatbuffers_py" not in sys.modules:
        package_spec = importlib.util.find_spec("onnxruntime")
        assert package_spec and package_spec.origin
        directory = str(Path(package_spec.origin).parent / "tools/ort_format_model")
        sys.path.append(directory)
        importlib.import_module("ort_flatbuffers_py")
        sys.path.remove(directory)
    return getattr(importlib.import_module(f"ort_flatbuffers_py.fbs.{name}"), name)


def _convert_graph(graph_table: Any) -> Any:
    # The flatbuffer API returns names as bytes, and protobuf returns them as str.
    types = {
        value.Name(): _convert_type(value.Type()) for value in read_vector(graph_table, "NodeArgs") if value.Name()
    }
    input_names = read_vector(graph_table, "Inputs")
    output_names = read_vector(graph_table, "Outputs")
    nodes = _convert_nodes(read_vector(graph_table, "Nodes"))
    computed_names = [name.encode() for node in nodes for name in node.output if name]
    intermediate_names = [name for name in computed_names if name not in output_names]
    return messages.GraphProto(
        name="graph",
        node=nodes,
        initializer=map(_convert_tensor, read_vector(graph_table, "Initializers")),
        input=[{"name": name, "type": types.get(name)} for name in input_names],
        output=[{"name": name, "type": types.get(name)} for name in output_names],
        value_info=[{"name": name, "type": types[name]} for name in intermediate_names if types.get(name)],
    )


def _convert_nodes(node_tables: list[Any]) -> list[Any]:
    """Return NodeProtos in topological order. The file lists the nodes that the optimizer added last."""
    nodes = [_convert_node(node_table) for node_table in node_tables]
    producer_indices = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sorter = TopologicalSorter[int]()
    for index, (node, node_table) in enumerate(zip(nodes, node_tables)):
        captured_names = [name.decode() for name in read_vector(node_table, "ImplicitInputs")]
        predecessors = [producer_indices[name] for name in (*node.input, *captured_names) if name in producer_indices]
        sorter.add(index, *predecessors)
    return [nodes[index] for index in sorter.static_order()]


def _convert_node(node_table: Any) -> Any:
    node = messages.NodeProto(op_type=node_table.OpType(), domain=node_table.Domain(), name=node_table.Name())
    node.input.extend(read_vector(node_table, "Inputs"))
    node.output.extend(read_vector(node_table, "Outputs"))
    node.attribute.extend(map(_convert_attribute, read_vector(node_table, "Attributes")))
    return node


def _convert_attribute(attribute_table: Any) -> Any:
    attribute_type = attribute_table.Type()  # both schemas number the attribute types alike
    attribute = messages.AttributeProto(name=attribute_table.Name(), type=attribute_type)
    match attribute_type:
        case attribute.TENSOR:
            attribute.t.CopyFrom(_convert_tensor(attribute_table.T()))
        case attribute.GRAPH:
            attribute.g.CopyFrom(_convert_graph(attribute_table.G()))
        case attribute.FLOAT:
            attribute.f = attribute_table.F()
        case attribute.INT:
            attribute.i = attribute_table.I()
        case attribute.STRING:
            attribute.s = attribute_table.S()
        case attribute.FLOATS:
            attribute.floats.extend(read_vector(attribute_table, "Floats"))
        case attribute.INTS:
            attribute.ints.extend(read_vector(attribute_table, "Ints"))
        case attribute.STRINGS:
            attribute.strings.extend(read_vector(attribute_table, "Strings"))
    return attribute


def _convert_tensor(tensor_table: Any) -> Any:
    tensor = messages.TensorProto(
        name=tensor_table.Name(), dims=read_vector(tensor_table, "Dims"), data_type=tensor_table.DataType()
    )
    if tensor_table.RawDataLength():
        tensor.raw_data = tensor_table.RawDataAsNumpy().tobytes()
    tensor.string_data.extend(read_vector(tensor_table, "StringData"))
    return tensor


def _convert_type(type_table: Any) -> dict[str, Any] | None:
    """Return the fields of a TypeProto, or None if `type_table` is absent or declares no type."""
    if type_table is None or type_table.ValueType() not in _TABLE_NAME_BY_TYPE:
        return None
    union_type = type_table.ValueType()
    member = _import_table_class(_TABLE_NAME_BY_TYPE[union_type])()
    member.Init(type_table.Value().Bytes, type_table.Value().Pos)
    if union_type == _SEQUENCE_TYPE:
        return {"sequence_type": {"elem_type": _convert_type(member.ElemType())}}
    if union_type == _MAP_TYPE:
        return {"map_type": {"key_type": member.KeyType(), "value_type": _convert_type(member.ValueType())}}
    shape = None
    if shape_table := member.Shape():
        shape = {"dim": [_convert_dimension(dimension.Value()) for dimension in read_vector(shape_table, "Dim")]}
    return {"tensor_type": {"elem_type": member.ElemType(), "shape": shape}}


def _convert_dimension(dimension_table: Any) -> dict[str, Any]:
    dimension_type = dimension_table.DimType() if dimension_table else None
    if dimension_type == _STATIC_DIMENSION:
        return {"dim_value": dimension_table.DimValue()}
    if dimension_type == _SYMBOLIC_DIMENSION:
        return {"dim_param": dimension_table.DimParam()}
    return {}
