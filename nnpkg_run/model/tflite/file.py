"""Read the tables of a tflite or circle file. The graph view and the editor are both built on this module.

Both formats are read with tflite's generated code, because the two schemas agree on every field that is used here.
The TensorId of a tensor is (subgraph index, tensor index).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers.number_types import Int32Flags

from ...errors import UnreadableModelError
from ...tensor.dtypes import BY_TFLITE, Array, DType
from ..flatbuffer_fields import decode_text, get_enum_names, read_numeric_vector, read_vector
from ..graph import Node, Scope, TensorId
from ..source import ModelSource
from .onnx_op_types import ONNX_OP_BY_TFLITE_OP, OPERAND_ORDER

_OPERATOR_NAMES = get_enum_names(schema.BuiltinOperator)
_TYPE_NAMES = get_enum_names(schema.TensorType)
BUILTIN_OPERATORS = frozenset(_OPERATOR_NAMES.values())
UNKNOWN_CODE_PREFIX = "number "  # starts the name of an operator or type that neither schema defines

_BUILTIN_CODE_SLOT = 10  # the vtable offset of OperatorCode.builtin_code
_ABSENT_DATA = np.empty(0, np.uint8)  # compared by identity, to distinguish an absent vector from an empty one


class OperatorRecord(NamedTuple):
    """The `source` of a Node."""

    subgraph_index: int
    operator_index: int
    table: Any  # the Operator table, whose operands are in tflite's order


class TfliteFile:
    """The bytes of a tflite or circle model, and its root table `model`."""

    def __init__(self, source: ModelSource, format: str) -> None:
        self.display_name = source.display_name
        self.format = format
        self.data = source.read_data()
        self.model = schema.Model.GetRootAs(self.data)
        self.subgraphs = read_vector(self.model, "Subgraphs")
        self._buffers = [self._read_buffer(buffer) for buffer in read_vector(self.model, "Buffers")]
        self.op_types = [_decode_operator_code(code) for code in read_vector(self.model, "OperatorCodes")]

    def _read_buffer(self, buffer: Any) -> Array:
        """Return a view of a buffer's bytes. Raise ValueError if the file ends before they do."""
        if is_data_offset(buffer.Offset()):
            return np.frombuffer(self.data, np.uint8, buffer.Size(), buffer.Offset())
        return _ABSENT_DATA if buffer.DataIsNone() else np.asarray(buffer.DataAsNumpy())

    @property
    def has_empty_buffers(self) -> bool:
        """True if a buffer has a data vector of length 0, as opposed to no data vector."""
        return any(data.size == 0 and data is not _ABSENT_DATA for data in self._buffers)

    def get_tensor_table(self, tensor_id: Any) -> Any:
        subgraph_index, tensor_index = tensor_id
        subgraph = self.subgraphs[subgraph_index]
        if not 0 <= tensor_index < subgraph.TensorsLength():
            raise UnreadableModelError(f"{self.display_name} is corrupt: tensor index {tensor_index} is out of range")
        return subgraph.Tensors(tensor_index)

    def get_tensor_bytes(self, tensor_table: Any) -> Array:
        """Return a uint8 view of a tensor's data, which is empty unless the tensor is a constant."""
        buffer_index = tensor_table.Buffer()
        return self._buffers[buffer_index] if 0 < buffer_index < len(self._buffers) else _ABSENT_DATA

    def read_inputs(self, subgraph_index: int) -> list[TensorId]:
        return [(subgraph_index, index) for index in read_numeric_vector(self.subgraphs[subgraph_index], "Inputs")]

    def read_outputs(self, subgraph_index: int) -> list[TensorId]:
        return [(subgraph_index, index) for index in read_numeric_vector(self.subgraphs[subgraph_index], "Outputs")]

    def read_nodes(self, subgraph_index: int, scope: Scope = ()) -> list[Node]:
        """Return a Node for each operator of a subgraph, in execution order."""
        nodes = []
        for operator_index, operator in enumerate(read_vector(self.subgraphs[subgraph_index], "Operators")):
            op = self.op_types[operator.OpcodeIndex()]
            input_indices = _reorder_operands(op, read_numeric_vector(operator, "Inputs"))
            node = Node(
                op=op,
                canonical_op=ONNX_OP_BY_TFLITE_OP.get(op, op),
                label=f"#{operator_index}",
                inputs=tuple((subgraph_index, index) if index >= 0 else None for index in input_indices),
                outputs=tuple((subgraph_index, index) for index in read_numeric_vector(operator, "Outputs")),
                source=OperatorRecord(subgraph_index, operator_index, operator),
                qualified_op=op,
                scope=scope,
            )
            nodes.append(node)
        return nodes


def get_tensor_indices(tensor_ids: Sequence[Any]) -> list[int]:
    """Return the index of each tensor within its subgraph."""
    return [tensor_index for _, tensor_index in tensor_ids]


def is_data_offset(offset: int) -> bool:
    """Return True if an offset field locates data that is stored after the flatbuffer, as in models above 2 GiB.

    The schema reserves 0 and 1 to mean that there is no such data.
    """
    return offset > 1


def decode_element_type(code: int) -> DType | str:
    """Return the DType for a TensorType code, or the name of the type if it is unsupported."""
    if code in BY_TFLITE:
        return BY_TFLITE[code]
    if code in _TYPE_NAMES:
        return _TYPE_NAMES[code].lower()
    return _get_circle_enum_name("TensorType", code)


def _decode_operator_code(operator_code: Any) -> str:
    """Return the name of the builtin or custom operator in an OperatorCode table."""
    # The code is in a deprecated int8 field, in an int32 field, or in both. The generated BuiltinCode() is bypassed,
    # because it returns the int8 field whenever the int32 one is negative, as it is for circle's own operators.
    codes = (operator_code.DeprecatedBuiltinCode(), operator_code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, Int32Flags))
    code = min(codes) if min(codes) < 0 else max(codes)
    if code == schema.BuiltinOperator.CUSTOM:
        return decode_text(operator_code.CustomCode())
    return _OPERATOR_NAMES.get(code) or _get_circle_enum_name("BuiltinOperator", code)


def _get_circle_enum_name(enum_name: str, code: int) -> str:
    from circle_schema.v0_10 import circle  # slow to import, and needed only for the codes that tflite lacks

    enum_class = getattr(getattr(circle, enum_name), enum_name)
    return get_enum_names(enum_class).get(code, f"{UNKNOWN_CODE_PREFIX}{code}")


def _reorder_operands(op: str, tensor_indices: list[int]) -> list[int]:
    """Return the operands of a tflite operator in the order of its ONNX equivalent, with -1 for an omitted one."""
    if op not in OPERAND_ORDER:
        return tensor_indices
    return [
        tensor_indices[position] if position is not None and position < len(tensor_indices) else -1
        for position in OPERAND_ORDER[op]
    ]
