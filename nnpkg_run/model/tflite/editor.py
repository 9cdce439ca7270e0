"""Edit a tflite or circle model without unpacking it.

The edited model has three parts: a new *prefix*, the whole original file, and the data of any new constants. The prefix
is a flatbuffer with the root table and the tables that changed. Flatbuffer references point forward, so it can refer to
the unchanged tables in the original file. The weights are copied once, as part of that file, and are never parsed.

Classes whose names end in `T`, such as `schema.TensorT`, are the mutable objects of flatbuffers' object API.
"""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...tensor.dtypes import Array, DType, from_numpy
from ...tensor.info import Quantization
from ..flatbuffer_fields import decode_text, read_numeric_vector, read_vector
from ..graph import Node
from .file import TfliteFile, get_tensor_indices, is_data_offset

_DATA_ALIGNMENT = 64  # bytes; the alignment of LiteRT's own tensor buffers
_MAX_INLINE_BUFFER_BYTES = 4  # a flatbuffer aligns a byte vector to 4 bytes, which is enough for data of this size
_TFLITE_SCHEMA_VERSION = 3
_FILE_IDENTIFIERS = {"tflite": b"TFL3", "circle": b"CIR0"}


class TableReference:
    """A substitute for an object API object that refers to an unchanged table of the original file."""

    def __init__(self, table: Any) -> None:
        # `table` is an instance of a generated class, or the bare flatbuffers.Table of a union member.
        self.position: int = getattr(table, "_tab", table).Pos

    def Pack(self, builder: Any) -> int:
        """Return the table's offset for `builder`, without writing anything. The object API calls this method."""
        # A builder measures offsets backward from the end of its buffer, which is where the original file starts.
        return -self.position


class ModelEditor:
    """Builds an edited copy of `file`, whose root is the ModelT `model`.

    Each of the `subgraphs` starts with its original tensors but no operators: the caller keeps or adds each one.
    """

    def __init__(self, file: TfliteFile) -> None:
        self.file = file
        self._relocations: list[tuple[Any, str, int]] = []  # (object, field name, offset without the prefix)
        self._appended_data: list[Array] = []
        self._end_offset = len(file.data)  # the size of the output without the prefix
        self._opcode_indices: dict[str, int] = {}
        self.subgraphs = [SubgraphEditor(self, index) for index in range(len(file.subgraphs))]
        buffers = [self._keep_buffer(buffer) for buffer in read_vector(file.model, "Buffers")]
        self.model = schema.ModelT(
            version=file.model.Version(),
            description=file.model.Description(),
            operatorCodes=_make_references(file.model, "OperatorCodes"),
            signatureDefs=_make_references(file.model, "SignatureDefs"),
            metadata=_make_references(file.model, "Metadata"),
            buffers=buffers or [schema.BufferT()],  # buffer 0 is reserved for the tensors without data
            subgraphs=[subgraph.table for subgraph in self.subgraphs],
        )

    def _keep_buffer(self, buffer_table: Any) -> Any:
        if is_data_offset(buffer_table.Offset()):
            buffer = schema.BufferT.InitFromObj(buffer_table)
            self.add_relocation(buffer, "offset")
            return buffer
        if buffer_table.DataLength() == 0:
            return schema.BufferT()  # LiteRT treats a tensor as a constant even if its data vector is empty
        return TableReference(buffer_table)

    def add_relocation(self, table: Any, field: str) -> None:
        """Register `field` of the object `table` as an offset from the start of the file.

        `serialize_model` adds the size of the prefix to it. Otherwise the engine would silently read the wrong bytes.
        """
        self._relocations.append((table, field, getattr(table, field)))

    def add_buffer(self, values: Array) -> int:
        """Add a buffer that holds `values`, and return its index."""
        if values.nbytes <= _MAX_INLINE_BUFFER_BYTES:
            buffer = schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8))
        else:
            padding = -self._end_offset % _DATA_ALIGNMENT
            buffer = schema.BufferT(offset=self._end_offset + padding, size=values.nbytes)
            self.add_relocation(buffer, "offset")
            self._appended_data += [np.zeros(padding, np.uint8), values]
            self._end_offset += padding + values.nbytes
        self.model.buffers.append(buffer)
        return len(self.model.buffers) - 1

    def add_operator_code(self, op: str) -> int:
        """Add an operator code for the builtin operator `op` unless one was added before, and return its index."""
        if op not in self._opcode_indices:
            self._opcode_indices[op] = len(self.model.operatorCodes)
            self.model.operatorCodes.append(make_operator_code(op))
        return self._opcode_indices[op]

    def serialize_model(self, format: str) -> bytes:
        """Return the edited model with the file identifier of `format`, which is "tflite" or "circle"."""
        if format == "tflite":
            self.model.version = _TFLITE_SCHEMA_VERSION
        prefix = self._serialize_prefix(format)
        if self._relocations:
            for table, field, offset in self._relocations:
                setattr(table, field, offset + len(prefix))
            prefix = self._serialize_prefix(format)  # its size is the same, because only fixed-width fields changed
        appended_data = [np.ascontiguousarray(values).data for values in self._appended_data]
        return b"".join([prefix, self.file.data, *appended_data])

    def _serialize_prefix(self, format: str) -> bytes:
        builder = flatbuffers.Builder()
        builder.Prep(_DATA_ALIGNMENT, 0)  # pads the prefix, so that the original file keeps its alignment
        builder.Finish(self.model.Pack(builder), _FILE_IDENTIFIERS[format])
        return bytes(builder.Output())


class SubgraphEditor:
    """Builds the SubGraphT `table` for subgraph `index`. Tensors are passed by index; original ones keep theirs."""

    def __init__(self, model_editor: ModelEditor, index: int) -> None:
        self.index = index
        self._model_editor = model_editor
        self._file = model_editor.file
        original = self._file.subgraphs[index]
        self.table = schema.SubGraphT(
            name=original.Name(),
            inputs=read_numeric_vector(original, "Inputs"),
            outputs=read_numeric_vector(original, "Outputs"),
            tensors=_make_references(original, "Tensors"),
            operators=[],
        )

    def get_mutable_tensor(self, tensor_index: int) -> Any:
        """Return the TensorT at `tensor_index`. Changes to it are part of the edited model."""
        if isinstance(self.table.tensors[tensor_index], TableReference):
            self.table.tensors[tensor_index] = self._unpack_original_tensor(tensor_index)
        return self.table.tensors[tensor_index]

    def _unpack_original_tensor(self, tensor_index: int) -> Any:
        return schema.TensorT.InitFromObj(self._file.get_tensor_table((self.index, tensor_index)))

    def _append_tensor(self, tensor: Any) -> int:
        self.table.tensors.append(tensor)
        return len(self.table.tensors) - 1

    def _make_tensor(self, dtype: DType) -> Any:
        return schema.TensorT(name=f"lowered/{self.index}/{len(self.table.tensors)}", type=dtype.tflite)

    def add_float_tensor(self, shape_like: int) -> int:
        """Add a float32 tensor with the shape of tensor `shape_like`, and return its index.

        The shape need not be exact, because LiteRT's kernels resize their outputs.
        """
        template = self.get_mutable_tensor(shape_like)
        tensor = self._make_tensor(DType.FLOAT32)
        tensor.shape = template.shape
        tensor.shapeSignature = template.shapeSignature
        return self._append_tensor(tensor)

    def add_tensor_copy(self, tensor_index: int, name_suffix: str) -> int:
        """Add a tensor with the type, shape and quantization of an original one but no data, and return its index."""
        tensor = self._unpack_original_tensor(tensor_index)
        tensor.name = f"{decode_text(tensor.name)}/{name_suffix}"
        tensor.buffer = 0
        return self._append_tensor(tensor)

    def add_constant(self, values: Array, quantization: Quantization | None = None) -> int:
        """Add a constant tensor, and return its index."""
        dtype = from_numpy(values.dtype)
        assert dtype
        tensor = self._make_tensor(dtype)
        tensor.shape = list(values.shape)
        tensor.buffer = self._model_editor.add_buffer(values)
        if quantization:
            tensor.quantization = schema.QuantizationParametersT(
                scale=np.atleast_1d(quantization.scale).astype(np.float32),
                zeroPoint=np.atleast_1d(quantization.zero_point).astype(np.int64),
            )
        return self._append_tensor(tensor)

    def add_operator(self, op: str, inputs: Sequence[int], outputs: Sequence[int], options: Any = None) -> None:
        """Append the builtin operator `op`. `options` is an object such as `schema.AddOptionsT`."""
        operator = schema.OperatorT(
            opcodeIndex=self._model_editor.add_operator_code(op), inputs=list(inputs), outputs=list(outputs)
        )
        if options is not None:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
            operator.builtinOptions = options
        self.table.operators.append(operator)

    def keep_operator(self, node: Node, outputs: list[int] | None = None) -> None:
        """Append the original operator of `node`. If `outputs` is given, it writes to those tensors instead."""
        original = node.source.table
        original_outputs = get_tensor_indices(node.outputs)
        has_external_options = is_data_offset(original.LargeCustomOptionsOffset())
        if not has_external_options and outputs in (None, original_outputs):
            self.table.operators.append(TableReference(original))
            return
        operator = schema.OperatorT(
            opcodeIndex=original.OpcodeIndex(),
            inputs=read_numeric_vector(original, "Inputs"),
            outputs=outputs or original_outputs,
            intermediates=read_numeric_vector(original, "Intermediates") or None,
            customOptions=read_numeric_vector(original, "CustomOptions") or None,
            builtinOptionsType=original.BuiltinOptionsType(),
            builtinOptions2Type=original.BuiltinOptions2Type(),
        )
        # The options are not unpacked, because circle has options tables that tflite's schema would misread.
        if options_table := original.BuiltinOptions():
            operator.builtinOptions = TableReference(options_table)
        if options_table := original.BuiltinOptions2():
            operator.builtinOptions2 = TableReference(options_table)
        if has_external_options:
            operator.largeCustomOptionsOffset = original.LargeCustomOptionsOffset()
            operator.largeCustomOptionsSize = original.LargeCustomOptionsSize()
            self._model_editor.add_relocation(operator, "largeCustomOptionsOffset")
        self.table.operators.append(operator)

    def keep_all_operators(self) -> None:
        for node in self._file.read_nodes(self.index):
            self.keep_operator(node)


def make_operator_code(op: str) -> Any:
    """Return an OperatorCodeT for the builtin operator `op`, at the first version that LiteRT implements."""
    code = getattr(schema.BuiltinOperator, op)
    return schema.OperatorCodeT(
        builtinCode=code,
        deprecatedBuiltinCode=min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES),
        version=2 if op == "BROADCAST_TO" else 1,
    )


def _make_references(table: Any, field: str) -> list[Any]:
    return [TableReference(item) for item in read_vector(table, field)]
