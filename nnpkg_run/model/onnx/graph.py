"""The Graph implementation for ONNX models.

The TensorId of a tensor in the main graph is its name. Two bodies (branches, loop bodies or function calls) may use the
same names, so a tensor that is local to a body is identified by (body number, name).
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import FormatError, ModelError, UsageError
from ...tensor.dtypes import Array, DType
from ...tensor.info import Quantization, Role, Shape, StaticShape, TensorInfo, get_static_shape
from ..formats import detect_model_format
from ..graph import MAX_SMALL_CONSTANT_SIZE, Graph, Node, Scope, TensorId, Value
from ..op_categories import parse_op_types
from ..source import ModelSource, is_contained_path
from .extraction import make_self_contained, serialize_subgraph
from .loader import load_external_tensor, parse_model, remove_zipmaps, strip_weights
from .probes import serialize_branch_probe, serialize_size_probe
from .protos import collect_local_names, get_bodies, get_qualified_op_type, iter_referenced_names, parse_type_proto
from .quantization import find_adjacent_quantization, infer_quantization
from .schema import decode_element_type, make_shape_proto, make_type_proto, messages, to_array

# Returns the TensorId for a tensor name, as seen from one graph or body.
type _NameResolver = Callable[[str], TensorId]

# The operators whose bodies are included in `Graph.nodes`. The values are the index of the first operand that is passed
# to the body, and the index of the first body output that the node returns. What they skip is a condition.
_BODY_OFFSETS = {"If": (1, 0), "Loop": (0, 1), "Scan": (0, 0)}
_OPS_WITH_BODIES = parse_op_types("If Loop Scan SequenceMap BeamSearch GreedySearch Sampling WhisperBeamSearch")
_MAX_NESTING_DEPTH = 32  # deeper nesting is taken to be a recursive function, which ONNX forbids

_SCALAR_ATTRIBUTE_FIELDS = {
    messages.AttributeProto.FLOAT: "f",
    messages.AttributeProto.INT: "i",
    messages.AttributeProto.STRING: "s",
    messages.AttributeProto.TENSOR: "t",
}
_LIST_ATTRIBUTE_FIELDS = {
    messages.AttributeProto.FLOATS: "floats",
    messages.AttributeProto.INTS: "ints",
    messages.AttributeProto.STRINGS: "strings",
}
_HALF_PRECISION_TYPES = (messages.TensorProto.FLOAT16, messages.TensorProto.BFLOAT16)


class OnnxGraph(Graph):
    """An ONNX or `.ort` model. `model` is its ModelProto without the data of large weights."""

    format = "onnx"

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.model = strip_weights(parse_model(source.read_data()))
        if not self.model.HasField("graph") or not self.model.graph.output or not self.model.opset_import:
            raise FormatError("the model has no graph outputs or no opset import")
        self.zipmap_outputs = remove_zipmaps(self.model)

        self.nodes_in_file_order = []
        self.subgraph_edges = {}
        self.loop_conditions = []
        self._declared_types: dict[TensorId, Any] = {}  # TypeProtos
        self._initializers: dict[TensorId, Any] = {}  # TensorProtos
        self._callers: dict[Node, Node] = {}  # maps a node in a function to the node that calls the function
        self._functions = {(function.domain, function.name): function for function in self.model.functions}
        self._add_graph(self.model.graph, _resolve_main_graph_name, caller=None, scope=())
        self.nodes = self._sort_topologically(self.nodes_in_file_order)

        sparse_names = {tensor.values.name for tensor in self.model.graph.sparse_initializer}
        self.inputs = [
            value.name
            for value in self.model.graph.input
            if value.name not in self._initializers and value.name not in sparse_names
        ]
        self.outputs = [value.name for value in self.model.graph.output]

    def _add_graph(self, graph_proto: Any, resolve_name: _NameResolver, caller: Node | None, scope: Scope) -> None:
        for value in (*graph_proto.value_info, *graph_proto.output, *graph_proto.input):
            self._declared_types[resolve_name(value.name)] = value.type
        for tensor in graph_proto.initializer:
            self._initializers[resolve_name(tensor.name)] = tensor
        self._add_nodes(graph_proto.node, resolve_name, caller, scope)

    def _add_nodes(
        self, node_protos: Iterable[Any], resolve_name: _NameResolver, caller: Node | None, scope: Scope
    ) -> None:
        """Add the nodes, each followed by those of its bodies. `caller` calls the function that contains them."""
        if len(scope) > _MAX_NESTING_DEPTH:
            raise FormatError("the model's functions are recursive")
        for node_proto in node_protos:
            qualified_op_type = get_qualified_op_type(node_proto)
            node = Node(
                op=node_proto.op_type,
                canonical_op=qualified_op_type,
                label=repr(node_proto.name) if node_proto.name else "",
                inputs=tuple(map(resolve_name, node_proto.input)),
                outputs=tuple(map(resolve_name, node_proto.output)),
                source=node_proto,
                qualified_op=qualified_op_type,
                scope=scope,
            )
            self.nodes_in_file_order.append(node)
            if caller:
                self._callers[node] = caller
            if function := self._functions.get((node_proto.domain, node.op)):
                self._add_function_body(node, function, resolve_name)
            elif node.op in _BODY_OFFSETS:
                self._add_control_flow_bodies(node, resolve_name, caller)

    def _add_function_body(self, node: Node, function: Any, resolve_outer_name: _NameResolver) -> None:
        resolve_name = self._make_body_resolver(resolve_outer_name, local_names=None)
        self._add_subgraph_edges(node.inputs, map(resolve_name, function.input))
        self._add_subgraph_edges(map(resolve_name, function.output), node.outputs)
        self._add_nodes(function.node, resolve_name, caller=node, scope=(*node.scope, (node, None)))

    def _add_control_flow_bodies(self, node: Node, resolve_outer_name: _NameResolver, caller: Node | None) -> None:
        operand_offset, output_offset = _BODY_OFFSETS[node.op]
        for body_name, body in get_bodies(node.source).items():
            resolve_name = self._make_body_resolver(resolve_outer_name, collect_local_names(body))
            body_inputs = [resolve_name(value.name) for value in body.input]
            body_outputs = [resolve_name(value.name) for value in body.output]
            self._add_subgraph_edges(node.inputs[operand_offset:], body_inputs)
            self._add_subgraph_edges(body_outputs[output_offset:], node.outputs)
            self._add_graph(body, resolve_name, caller, scope=(*node.scope, (node, body_name)))
            if node.op == "Loop":
                self.loop_conditions += [node.get_input(1), body_outputs[0]]

    def _make_body_resolver(self, resolve_outer_name: _NameResolver, local_names: set[str] | None) -> _NameResolver:
        """Return the name resolver for the body that is added next. If `local_names` is None, all names are local."""
        body_number = len(self.nodes_in_file_order)

        def resolve_name(name: str) -> TensorId:
            is_local = local_names is None or name in local_names
            return (body_number, name) if name and is_local else resolve_outer_name(name)

        return resolve_name

    def _sort_topologically(self, nodes: list[Node]) -> list[Node]:
        """Return `nodes` with the main graph in topological order. The nodes of a body stay after their enclosing node.

        onnxruntime accepts nodes in any order, and its float16 converter appends its Cast nodes at the end.
        """
        main_nodes = [node for node in nodes if not node.is_nested]
        producer_indices = {output: index for index, node in enumerate(main_nodes) for output in node.outputs if output}
        predecessors = {
            index: [producer_indices[operand] for operand in self.get_node_inputs(node) if operand in producer_indices]
            for index, node in enumerate(main_nodes)
        }
        if all(predecessor < index for index in predecessors for predecessor in predecessors[index]):
            return nodes
        sorted_indices = TopologicalSorter(predecessors).static_order()
        positions = {main_nodes[index]: position for position, index in enumerate(sorted_indices)}

        def get_position(node: Node) -> int:
            outermost_node = node.scope[0][0] if node.is_nested else node
            return positions[outermost_node]

        return sorted(nodes, key=get_position)

    def _get_node_name(self, node: Node) -> str:
        return str(node.source.name or next(iter(node.source.output), ""))

    def get_node_inputs(self, node: Node) -> list[TensorId]:
        if node.op in _OPS_WITH_BODIES:
            return list(iter_referenced_names(node.source))
        return super().get_node_inputs(node)

    def get_attributes(self, node: Node) -> Mapping[str, Any]:
        attributes = {}
        for attribute in node.source.attribute:
            if attribute.ref_attr_name and node in self._callers:  # it refers to an attribute of the function call
                caller_attributes = self.get_attributes(self._callers[node])
                if attribute.ref_attr_name in caller_attributes:
                    attributes[attribute.name] = caller_attributes[attribute.ref_attr_name]
            elif attribute.type in _SCALAR_ATTRIBUTE_FIELDS:
                attributes[attribute.name] = getattr(attribute, _SCALAR_ATTRIBUTE_FIELDS[attribute.type])
            elif attribute.type in _LIST_ATTRIBUTE_FIELDS:
                attributes[attribute.name] = list(getattr(attribute, _LIST_ATTRIBUTE_FIELDS[attribute.type]))
        return attributes

    def get_value(self, tensor_id: TensorId) -> Value:
        name = str(tensor_id[1] if isinstance(tensor_id, tuple) else tensor_id)
        if (tensor := self._get_tensor_proto(tensor_id)) is not None:
            return Value(name, decode_element_type(tensor.data_type), tuple(tensor.dims), is_constant=True)
        if (constant := self.get_constant(tensor_id)) is not None:  # a Constant with `value_int`, `value_floats`, ...
            return Value(name, "number", constant.shape, is_constant=True)
        value = parse_type_proto(name, self._declared_types.get(tensor_id))
        if not isinstance(value.dtype, DType) or value.dtype.kind not in "iu":
            return value
        if quantization := find_adjacent_quantization(self, tensor_id):
            return replace(value, dtype=value.dtype.as_quantized(), quantization=quantization)
        return value

    def get_quantization(self, tensor_id: TensorId) -> Quantization | None:
        return infer_quantization(self, tensor_id)

    def _get_tensor_proto(self, tensor_id: TensorId) -> Any:
        """Return the TensorProto of an initializer or of a Constant node's `value` attribute, or None."""
        producer = self.producers.get(tensor_id)
        if producer and producer.op == "Constant":
            return self.get_attributes(producer).get("value")
        return self._initializers.get(tensor_id)

    def get_constant(self, tensor_id: TensorId) -> Array | None:
        tensor = self._get_tensor_proto(tensor_id)
        if tensor is not None:
            if math.prod(tensor.dims) > MAX_SMALL_CONSTANT_SIZE:
                return None
            try:
                return to_array(tensor)
            except ValueError:  # its data is external or missing, or its type is unsupported
                return None
        producer = self.producers.get(tensor_id)
        if producer and producer.op == "Constant":
            for attribute_value in self.get_attributes(producer).values():
                values = np.asarray(attribute_value)
                if values.dtype.kind in "if":
                    return values
        return None

    def load_constant(self, tensor_id: TensorId) -> Array | None:
        return next(self.load_constants([tensor_id]))

    def load_constants(self, tensor_ids: Iterable[TensorId]) -> Iterator[Array | None]:
        full_initializers: dict[TensorId, Any] | None = None
        for tensor_id in tensor_ids:
            tensor = self._get_tensor_proto(tensor_id)
            values = self.get_constant(tensor_id)
            if values is None and tensor is not None:
                if not tensor.external_data:  # `strip_weights` may have cleared its data
                    if full_initializers is None:
                        full_initializers = {proto.name: proto for proto in self.load_full_model().graph.initializer}
                    tensor = full_initializers.get(tensor_id, tensor)
                with suppress(ValueError):  # its type is unsupported, or its data has the wrong size
                    if tensor.external_data:
                        tensor = load_external_tensor(tensor, self.weight_files)
                    values = to_array(tensor)
            yield values

    def load_full_model(self) -> Any:
        """Return a new ModelProto that the caller may modify. It has all weights other than the external ones."""
        model = parse_model(self.source.read_data())
        remove_zipmaps(model)
        return model

    def list_half_precision_sources(self) -> list[TensorId]:
        tensor_ids = [
            tensor_id for tensor_id, tensor in self._initializers.items() if tensor.data_type in _HALF_PRECISION_TYPES
        ]
        for tensor_id in self.inputs:
            if self._declared_types[tensor_id].tensor_type.elem_type in _HALF_PRECISION_TYPES:
                tensor_ids.append(tensor_id)
        for node in self.nodes:
            if node.op == "Cast" and self.get_attributes(node).get("to") in _HALF_PRECISION_TYPES:
                tensor_ids += node.outputs
        return tensor_ids

    def infer_shapes(self, input_shapes: Mapping[TensorId, StaticShape]) -> Mapping[TensorId, Shape]:
        types = self._infer_types(input_shapes)
        return {name: parse_type_proto(name, type_proto).shape for name, type_proto in types.items()}

    def _infer_types(self, input_shapes: Mapping[TensorId, StaticShape]) -> dict[str, Any]:
        """Return the TypeProtos that ONNX's shape inference finds for the main graph, by tensor name."""
        from onnx import shape_inference  # slow to import

        model = messages.ModelProto.FromString(self.model.SerializeToString())
        for value in model.graph.input:
            if value.name in input_shapes:
                value.type.tensor_type.shape.CopyFrom(make_shape_proto(input_shapes[value.name]))
        with suppress(shape_inference.InferenceError):
            model = shape_inference.infer_shapes(model.SerializeToString(), data_prop=True)
        return {value.name: value.type for value in (*model.graph.value_info, *model.graph.output)}

    @cached_property
    def _inferred_types(self) -> Mapping[Any, Any]:
        return self._infer_types({})

    def _get_type_proto(self, tensor_id: TensorId, *, infer: bool) -> Any:
        """Return the tensor's TypeProto, or None. If `infer` is true, fall back on shape inference, which is slow."""
        if (tensor := self._initializers.get(tensor_id)) is not None:
            shape = make_shape_proto(tensor.dims)
            return messages.TypeProto(tensor_type={"elem_type": tensor.data_type, "shape": shape})
        type_proto = self._declared_types.get(tensor_id)
        if infer and not _has_type(type_proto):
            type_proto = self._inferred_types.get(tensor_id)
        return type_proto if _has_type(type_proto) else None

    def get_io_infos(self, role: Role) -> list[TensorInfo]:
        for output in self.outputs:  # the outputs of an extracted subgraph may have no declared type
            self._declared_types[output] = self._get_type_proto(output, infer=True)
        return super().get_io_infos(role)

    @property
    def has_stored_io(self) -> bool:
        return not self.zipmap_outputs

    def list_adaptation_notes(self) -> list[str]:
        notes = [
            f"output {name!r} is a ZipMap; its input tensor is returned instead, with one column per class"
            for name in self.zipmap_outputs
        ]
        if detect_model_format(self.source) == "ort":
            notes.append("this is an .ort file: onnxruntime has already optimized its graph")
        for role, tensor_ids in ((Role.INPUT, self.inputs), (Role.OUTPUT, self.outputs)):
            for value in map(self.get_value, tensor_ids):
                if value.is_sequence:
                    notes.append(f"{role} {value.name!r} is a sequence, whose tensors are stacked along a first axis")
                if value.is_optional:
                    notes.append(f"{role} {value.name!r} is optional; an empty vector means that it is absent")
        return notes

    def extract_subgraph(
        self,
        inputs: Sequence[TensorId],
        outputs: Sequence[TensorId],
        known_infos: Mapping[TensorId, TensorInfo] = {},
    ) -> Graph:
        nodes = set(self.find_nodes_between(inputs, outputs))
        input_values = [self._make_value_info(name, known_infos, is_type_required=True) for name in inputs]
        output_values = [self._make_value_info(name, known_infos, is_type_required=False) for name in outputs]
        content = serialize_subgraph(self.load_full_model(), self, nodes, input_values, output_values)
        return OnnxGraph(replace(self.source, content=content))

    def _make_value_info(
        self, name: TensorId, known_infos: Mapping[TensorId, TensorInfo], *, is_type_required: bool
    ) -> Any:
        """Return the ValueInfoProto that declares a tensor as an input or output of a subgraph."""
        if info := known_infos.get(name):
            return messages.ValueInfoProto(name=name, type=make_type_proto(info))
        type_proto = self._get_type_proto(name, infer=is_type_required)
        if type_proto is None and is_type_required:
            raise UsageError(
                f"cannot use {name!r} as a subgraph input: {self.display_name} does not declare its type, "
                "and shape inference cannot determine it"
            )
        return messages.ValueInfoProto(name=name, type=type_proto)

    def serialize_standalone(self) -> bytes:
        model = self.load_full_model()
        make_self_contained(model, self)
        for output in model.graph.output:
            if type_proto := self._get_type_proto(output.name, infer=True):
                output.type.CopyFrom(type_proto)
        return bytes(model.SerializeToString())

    def build_size_probe(self, tensor_ids: Sequence[TensorId]) -> Graph | None:
        if all(get_static_shape(self.get_value(tensor_id).shape) is not None for tensor_id in tensor_ids):
            return None
        content = serialize_size_probe(self.load_full_model(), tensor_ids)
        return OnnxGraph(replace(self.source, content=content))

    def build_branch_probe(self) -> Graph:
        content, condition_names = serialize_branch_probe(self.load_full_model(), self)
        return OnnxGraph(replace(self.source, content=content)).extract_subgraph(self.inputs, condition_names)

    @cached_property
    def weight_files(self) -> dict[str, Path]:
        tensors = list(self._initializers.values())
        for node in self.nodes:
            if node.op == "Constant":
                tensors += [attribute.t for attribute in node.source.attribute]
        locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
        for location in locations:
            if not is_contained_path(location):
                raise ModelError(
                    f"{self.display_name}: its weights file {location!r} points outside the model's directory"
                )
        return {location: self._locate_weights_file(location) for location in sorted(locations)}

    def _locate_weights_file(self, location: str) -> Path:
        """Return `location` relative to the model file if it exists there, or else relative to its symlink target."""
        path = self.source.path.parent / location
        return path if path.exists() else self.source.path.resolve().parent / location

    @property
    def linked_weights_directory(self) -> Path | None:
        """The real directory of the weights files if symlinks lead out of the model's directory, and otherwise None.

        Download caches store models in this way.
        """
        real_paths = [path.resolve() for path in self.weight_files.values()]
        model_directory = self.source.path.parent.resolve()
        if all(path.is_relative_to(model_directory) for path in real_paths):
            return None
        return Path(os.path.commonpath([path.parent for path in real_paths]))


def _resolve_main_graph_name(name: str) -> TensorId:
    return name or None  # an empty name is an omitted operand


def _has_type(type_proto: Any) -> bool:
    return type_proto is not None and type_proto.WhichOneof("value") is not None
