"""The Graph implementation for tflite and circle models.

The TensorId of a tensor is (subgraph index, tensor index). A *signature* is a named entry point: it selects one
subgraph as the main graph, and gives its inputs and outputs names that are independent of the tensor names.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...errors import UsageError
from ...tensor.dtypes import Array, DType
from ...tensor.info import Quantization, Role, Shape, StaticShape, TensorInfo
from ...tensor.quantize import dequantize
from ..flatbuffer_fields import decode_text, read_numeric_vector, read_vector
from ..graph import MAX_SMALL_CONSTANT_SIZE, Graph, Node, Scope, TensorId, Value
from ..source import ModelSource
from .extraction import serialize_compacted, serialize_subgraph
from .file import TfliteFile, decode_element_type


class TfliteGraph(Graph):
    """One signature of a tflite or circle model. If `signature` is None, the main graph is subgraph 0."""

    def __init__(self, source: ModelSource, format: str, signature: str | None) -> None:
        self.source = source
        self.format = format
        self.file = TfliteFile(source, format)
        self.data = self.file.data
        self.model = self.file.model
        self._value_cache: dict[TensorId, Value] = {}

        self.main_subgraph = 0
        self._signature_names: dict[tuple[Role, int], str] = {}  # by role and tensor index
        self._select_signature(signature)
        self.inputs = self.file.read_inputs(self.main_subgraph)
        self.outputs = self.file.read_outputs(self.main_subgraph)

        self.nodes = []
        self.subgraph_edges = {}
        self.loop_conditions = []
        self._added_subgraphs: set[int] = set()
        self._add_subgraph(self.main_subgraph, scope=())
        self.nodes_in_file_order = self.nodes  # tflite stores operators in execution order

    def _select_signature(self, signature: str | None) -> None:
        definitions = {decode_text(entry.SignatureKey()): entry for entry in read_vector(self.model, "SignatureDefs")}
        self.signatures = tuple(definitions)
        if signature is None:
            signature = next((name for name, entry in definitions.items() if entry.SubgraphIndex() == 0), None)
        elif signature not in definitions:
            choices = ", ".join(map(repr, definitions)) or "none"
            raise UsageError(f"{self.display_name} has no signature {signature!r}", f"its signatures: {choices}")
        self.signature = signature
        if signature is None:
            return
        definition = definitions[signature]
        self.main_subgraph = definition.SubgraphIndex()
        for role, field in ((Role.INPUT, "Inputs"), (Role.OUTPUT, "Outputs")):
            for entry in read_vector(definition, field):
                self._signature_names[role, entry.TensorIndex()] = decode_text(entry.Name())

    def _add_subgraph(self, subgraph_index: int, scope: Scope) -> None:
        """Add the nodes of a subgraph, each followed by those of the subgraphs that it calls."""
        if subgraph_index in self._added_subgraphs:
            return
        self._added_subgraphs.add(subgraph_index)
        for node in self.file.read_nodes(subgraph_index, scope):
            self.nodes.append(node)
            match node.op:
                case "IF":
                    options = self.get_attributes(node)
                    for branch_name in ("then", "else"):
                        if (branch_index := options.get(f"{branch_name}SubgraphIndex")) is not None:
                            # The first operand is the condition, which the branches do not receive.
                            self._add_body(node, branch_name, branch_index, node.inputs[1:], node.outputs)
                case "WHILE":
                    options = self.get_attributes(node)
                    if (condition_index := options.get("condSubgraphIndex")) is not None:
                        self.loop_conditions += self.file.read_outputs(condition_index)
                        self._add_body(node, "body", condition_index, node.inputs, results=())
                    if (body_index := options.get("bodySubgraphIndex")) is not None:
                        self._add_body(node, "body", body_index, node.inputs, node.outputs)
                case "STABLEHLO_COMPOSITE":
                    operator = node.source.table
                    composite = schema.BuiltinOptions2Creator(
                        operator.BuiltinOptions2Type(), operator.BuiltinOptions2()
                    )
                    self._add_body(node, "body", composite.decompositionSubgraphIndex, node.inputs, node.outputs)

    def _add_body(
        self,
        node: Node,
        body_name: str,
        subgraph_index: int,
        arguments: Sequence[TensorId],
        results: Sequence[TensorId],
    ) -> None:
        """Add a subgraph that `node` calls with `arguments`, and whose outputs become `results`."""
        self._add_subgraph_edges(arguments, self.file.read_inputs(subgraph_index))
        self._add_subgraph_edges(self.file.read_outputs(subgraph_index), results)
        self._add_subgraph(subgraph_index, scope=(*node.scope, (node, body_name)))

    def get_signature_name(self, tensor_id: Any, role: Role) -> str | None:
        _, tensor_index = tensor_id
        return self._signature_names.get((role, tensor_index))

    def get_attributes(self, node: Node) -> Mapping[str, Any]:
        """Return the node's builtin options under their schema names.

        A convolution or pooling operator also has ONNX's `strides`, `dilations`, `auto_pad` and `kernel_shape`.
        """
        operator = node.source.table
        with self.convert_parse_errors():
            options_table = operator.BuiltinOptions()
            options = options_table and schema.BuiltinOptionsCreator(operator.BuiltinOptionsType(), options_table)
        attributes = dict(vars(options)) if options else {}
        if "strideH" not in attributes:
            return attributes
        attributes["strides"] = [attributes["strideH"], attributes["strideW"]]
        attributes["dilations"] = [attributes.get("dilationHFactor", 1), attributes.get("dilationWFactor", 1)]
        attributes["auto_pad"] = b"SAME_UPPER" if attributes["padding"] == schema.Padding.SAME else b"VALID"
        if attributes.get("filterHeight"):
            attributes["kernel_shape"] = (attributes["filterHeight"], attributes["filterWidth"])
        else:
            weights_shape = self.get_value(node.get_input(1)).stored_shape or ()
            attributes["kernel_shape"] = weights_shape[1:3]  # the height and width of an OHWI filter
        return attributes

    def get_tensor_table(self, tensor_id: TensorId) -> Any:
        """Return the tensor's flatbuffer table."""
        return self.file.get_tensor_table(tensor_id)

    def get_value(self, tensor_id: TensorId) -> Value:
        if tensor_id is None:
            return Value("", "unknown", None)
        if tensor_id not in self._value_cache:
            with self.convert_parse_errors():
                self._value_cache[tensor_id] = self._read_value(self.get_tensor_table(tensor_id))
        return self._value_cache[tensor_id]

    def _read_value(self, tensor_table: Any) -> Value:
        dtype = decode_element_type(tensor_table.Type())
        stored_shape = tuple(read_numeric_vector(tensor_table, "Shape"))
        shape_signature = read_numeric_vector(tensor_table, "ShapeSignature") or stored_shape  # -1 is a dynamic size
        is_constant = self.file.get_tensor_bytes(tensor_table).size > 0
        quantization = self._read_quantization(tensor_table, dtype, is_constant)
        if quantization and isinstance(dtype, DType):
            dtype = dtype.as_quantized()
        return Value(
            name=decode_text(tensor_table.Name()),
            dtype=dtype,
            shape=tuple(size if size >= 0 else None for size in shape_signature),
            quantization=quantization,
            stored_shape=stored_shape if all(size >= 0 for size in stored_shape) else None,
            is_constant=is_constant,
        )

    def _read_quantization(self, tensor_table: Any, dtype: DType | str, is_constant: bool) -> Quantization | None:
        parameters = tensor_table.Quantization()
        scales = read_numeric_vector(parameters, "Scale") if parameters else []
        is_integer = dtype == "int4" or (isinstance(dtype, DType) and dtype.kind in "iu")
        if not is_integer or not scales:
            return None
        # All-zero scales normally mean "not quantized". But ONE stores each channel of a small constant as a quantized
        # value of 1 with the channel's value as its scale, so a constant of zeros has scales of zero.
        allows_zero_scales = is_constant and self.format == "circle" and dtype in (DType.UINT8, DType.INT8, DType.INT16)
        if not any(scales) and not allows_zero_scales:
            return None
        # Old converters give a bias the channel axis of its filter, which is out of range for a vector.
        axis = parameters.QuantizedDimension() if tensor_table.ShapeLength() > 1 else 0
        return Quantization.from_lists(scales, read_numeric_vector(parameters, "ZeroPoint"), axis, "away")

    def _get_constant_bytes(self, tensor_id: TensorId) -> Array:
        return self.file.get_tensor_bytes(self.get_tensor_table(tensor_id))

    def get_dense_constant(self, tensor_id: TensorId) -> Array:
        """Return the values of a dense constant of a supported type, as a view of the model's bytes."""
        value = self.get_value(tensor_id)
        assert isinstance(value.dtype, DType)
        return self._get_constant_bytes(tensor_id).view(value.dtype.dtype).reshape(value.stored_shape or ())

    def dequantize_constant(self, tensor_id: TensorId) -> Array:
        """Return the values of a quantized constant as float32."""
        value = self.get_value(tensor_id)
        assert value.quantization
        if value.dtype == "int4":
            quantized = _unpack_int4(self._get_constant_bytes(tensor_id), value.stored_shape or ())
        else:
            quantized = self.get_dense_constant(tensor_id)
        return dequantize(quantized, value.quantization)

    def get_constant(self, tensor_id: TensorId) -> Array | None:
        size = math.prod(self.get_value(tensor_id).stored_shape or ())
        return self.load_constant(tensor_id) if size <= MAX_SMALL_CONSTANT_SIZE else None

    def load_constant(self, tensor_id: TensorId) -> Array | None:
        value = self.get_value(tensor_id)
        if not value.is_constant or not isinstance(value.dtype, DType) or value.dtype is DType.STRING:
            return None
        dense_nbytes = math.prod(value.stored_shape or ()) * value.dtype.itemsize
        return self.get_dense_constant(tensor_id) if self._get_constant_bytes(tensor_id).size == dense_nbytes else None

    def find_invalid_constant(self) -> str | None:
        """Return an error message for the first constant whose data size does not match its shape, or None."""
        for tensor_id in filter(None, self.consumers):
            value = self.get_value(tensor_id)
            if not value.is_constant or not isinstance(value.dtype, DType):
                continue
            if self.get_tensor_table(tensor_id).Sparsity():
                continue
            info = TensorInfo(value.name, value.dtype, value.stored_shape)
            actual_nbytes = self._get_constant_bytes(tensor_id).size
            if info.nbytes not in (None, actual_nbytes):
                return f"its constant {value.name!r} is declared {info}, {info.nbytes} bytes, but holds {actual_nbytes}"
        return None

    def list_half_precision_sources(self) -> list[TensorId]:
        candidates = list(self.inputs)
        for node in self.nodes:
            if node.op == "CAST":
                candidates += [*node.inputs, *node.outputs]
        half_types = (DType.FLOAT16, DType.BFLOAT16)
        return [tensor_id for tensor_id in candidates if self.get_value(tensor_id).dtype in half_types]

    def infer_shapes(self, input_shapes: Mapping[TensorId, StaticShape]) -> Mapping[TensorId, Shape]:
        """Return the stored shapes. They are those of the conversion, so `input_shapes` has no effect."""
        return {tensor_id: self.get_value(tensor_id).stored_shape for tensor_id in self.producers}

    def extract_subgraph(
        self,
        inputs: Sequence[TensorId],
        outputs: Sequence[TensorId],
        known_infos: Mapping[TensorId, TensorInfo] = {},
    ) -> Graph:
        with self.convert_parse_errors():
            nodes = self.find_nodes_between(inputs, outputs)
            content = serialize_subgraph(self.file, self.main_subgraph, nodes, inputs, outputs, known_infos)
            return TfliteGraph(replace(self.source, content=content), self.format, signature=None)

    def serialize_standalone(self) -> bytes:
        with self.convert_parse_errors():
            initializers = {
                self.get_attributes(node)["initSubgraphIndex"] for node in self.nodes if node.op == "CALL_ONCE"
            }
            return serialize_compacted(self.file, self._added_subgraphs | initializers)

    def build_branch_probe(self) -> Graph:
        return self.extract_subgraph(self.inputs, [node.inputs[0] for node in self.branches])

    @property
    def is_stateful(self) -> bool:
        return self.is_random or self.has_variables or self.has_resources

    @property
    def has_stored_io(self) -> bool:
        return self.main_subgraph == 0

    @property
    def has_empty_buffers(self) -> bool:
        """True if a buffer has a data vector of length 0, which makes LiteRT treat its tensor as a constant."""
        return self.file.has_empty_buffers

    @cached_property
    def empty_constants(self) -> list[Any]:
        """The TensorIds of the constant operands of shape [0], such as the target shape of a reshape to a scalar.

        They have no data, so `Value.is_constant` is false for them.
        """
        edge_targets = {tensor_id for targets in self.subgraph_edges.values() for tensor_id in targets}
        non_constants = {None, *self.inputs, *self.producers, *edge_targets}
        return [
            tensor_id
            for tensor_id in self.consumers
            if tensor_id not in non_constants and self.get_value(tensor_id).stored_shape == (0,)
        ]

    @cached_property
    def has_resources(self) -> bool:
        """True if the model has resource variables or hash tables, which only a new interpreter resets."""
        return any(op in ("VAR_HANDLE", "HASHTABLE") for op in self.file.op_types)

    @cached_property
    def has_variables(self) -> bool:
        """True if the model has variable tensors, such as the state of an LSTM."""
        return any(
            tensor.IsVariable() for subgraph in self.file.subgraphs for tensor in read_vector(subgraph, "Tensors")
        )


def _unpack_int4(data: Array, shape: StaticShape) -> Array:
    """Return the signed 4-bit integers in the bytes `data` as int8. The low nibble of each byte comes first."""
    packed = data.view(np.int8)
    low_nibbles = (packed << 4) >> 4  # the arithmetic shift extends the sign
    high_nibbles = packed >> 4
    values = np.stack([low_nibbles, high_nibbles], axis=1).ravel()
    return values[: math.prod(shape)].reshape(shape)
