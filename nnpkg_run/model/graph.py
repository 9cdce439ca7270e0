"""A read-only view of a model's graph that is the same for ONNX, tflite and circle.

The *main graph* is the model's entry point. A *body* is a graph nested in a node: a branch of an If, the body or the
condition of a loop, or a function. Operators and their operands follow ONNX's conventions in every format, so that an
analysis is written once.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import ModelError, UnreadableModelError, UsageError, convert_exceptions
from ..system.host import check_size
from ..tensor.dtypes import Array, DType
from ..tensor.info import Quantization, Role, Shape, StaticShape, TensorInfo, make_unique_names
from .op_categories import SHAPE_QUERY_OPS, WEIGHT_DECODING_OPS, parse_op_types
from .source import ModelSource

# Identifies a tensor across the main graph and all bodies. None stands for an omitted optional operand.
type TensorId = Hashable
# The nodes that enclose a node, outermost first. Each is paired with the name of the body that leads to the node:
# "then", "else" or "body", or None for a function call.
type Scope = tuple[tuple[Node, str | None], ...]

# Constants with at most this many elements are operator parameters, such as shapes, axes and scales, which analyses
# read freely. Larger ones are weights, which are loaded only on request.
MAX_SMALL_CONSTANT_SIZE = 1 << 16
# The exceptions that an index or a size from a corrupt file raises when it is used.
MALFORMED_DATA_ERRORS = (IndexError, ValueError)

_RANDOM_OPS = parse_op_types("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Multinomial Bernoulli")
# Operators whose output shape depends on the values of their inputs.
_DATA_DEPENDENT_SHAPE_OPS = parse_op_types("NonZero WHERE NonMaxSuppression Unique UNIQUE Compress Loop WHILE")
# Operators that forward or combine boolean values between a comparison and the loop condition that it controls.
_CONDITION_FORWARDING_OPS = parse_op_types("Identity Cast Squeeze Reshape And ReduceMax ReduceMin")
_CONTROL_FLOW_OPS = parse_op_types("If Loop Scan WHILE")
# The name of every ONNX and onnxruntime operator that works on quantized values contains one of these.
_QUANTIZED_OP_SUBSTRINGS = ("Quantize", "Dequantize", "QLinear", "Integer", "QGemm", "NBits")


def find_reachable(start: Iterable[TensorId], get_neighbors: Callable[[TensorId], Iterable[TensorId]]) -> set[TensorId]:
    """Return the tensors in `start` and all that repeated calls of `get_neighbors` reach from them, without None."""
    visited = set(start) - {None}
    pending = list(visited)
    while pending:
        unvisited = set(get_neighbors(pending.pop())) - visited - {None}
        visited |= unvisited
        pending += unvisited
    return visited


@dataclass(frozen=True, eq=False)
class Value:
    """What a model declares about one of its tensors."""

    name: str
    dtype: DType | str  # a string is the name of an unsupported or unknown type
    shape: Shape
    quantization: Quantization | None = None
    stored_shape: StaticShape | None = None  # tflite stores a static shape in addition to the dynamic one
    is_constant: bool = False
    is_sequence: bool = False  # an ONNX sequence; `shape` is that of its tensors stacked along a new first axis
    is_optional: bool = False

    @property
    def is_per_channel(self) -> bool:
        return self.quantization is not None and self.quantization.axis is not None


@dataclass(eq=False, slots=True)
class Node:
    """One operator instance, in the main graph or in a body."""

    op: str  # the operator type in the model's own format
    canonical_op: str  # the ONNX operator type with equivalent operands, if there is one
    label: str  # the node's name or index, for messages
    inputs: tuple[TensorId, ...]  # in the operand order of `canonical_op`; None for an omitted operand
    outputs: tuple[TensorId, ...]
    source: Any  # the node in the file: a NodeProto for ONNX, an OperatorRecord for tflite and circle
    qualified_op: str  # `op`, prefixed with its domain if it would otherwise be ambiguous
    scope: Scope = field(default=(), repr=False)

    @property
    def is_nested(self) -> bool:
        """True for a node in a body."""
        return bool(self.scope)

    @property
    def is_random(self) -> bool:
        if self.canonical_op == "Dropout":
            return self.get_input(2) is not None  # the training_mode operand
        return self.canonical_op in _RANDOM_OPS

    def get_input(self, index: int) -> TensorId:
        """Return operand `index`, or None if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) else None

    def __str__(self) -> str:
        return f"{self.op} {self.label}".strip()


@dataclass(frozen=True)
class Operator:
    """The description of a main graph node in reports."""

    index: int  # in file order
    type: str
    name: str  # the node's name, or the name of its first output if it has none

    def as_json(self) -> dict[str, Any]:
        return {"index": self.index, "type": self.type, "name": self.name}

    def __str__(self) -> str:
        return f"{self.type} #{self.index}"


class Graph(ABC):
    """The nodes and tensors of a model. Each file format has a subclass, which sets the attributes below."""

    format: str  # "onnx", "tflite" or "circle"
    source: ModelSource
    inputs: list[TensorId]
    outputs: list[TensorId]
    nodes: list[Node]  # the nodes of the main graph and of all bodies, in topological order
    nodes_in_file_order: list[Node]  # the same nodes; a file's order need not be topological
    # Maps an operand to the body inputs that receive it, and a body output to the node outputs that receive it.
    subgraph_edges: dict[TensorId, list[TensorId]]
    loop_conditions: list[TensorId]  # the boolean tensors that decide whether a loop continues
    signatures: tuple[str, ...] = ()  # the names of a tflite or circle model's entry points
    signature: str | None = None  # the entry point that is the main graph

    @abstractmethod
    def get_value(self, tensor_id: TensorId) -> Value:
        """Return the tensor's declared name, type and shape."""

    @abstractmethod
    def get_constant(self, tensor_id: TensorId) -> Array | None:
        """Return the values of a constant with at most MAX_SMALL_CONSTANT_SIZE elements, or None for other tensors."""

    @abstractmethod
    def load_constant(self, tensor_id: TensorId) -> Array | None:
        """Return the values of a constant of any size, or None if the tensor is not a readable constant.

        This can be slow, because it may parse the file again.
        """

    def load_constants(self, tensor_ids: Iterable[TensorId]) -> Iterator[Array | None]:
        """Yield `load_constant` of each tensor, parsing the file at most once."""
        return map(self.load_constant, tensor_ids)

    def get_quantization(self, tensor_id: TensorId) -> Quantization | None:
        """Return the scale and zero point of a quantized tensor, even if the model does not declare its type."""
        return self.get_value(tensor_id).quantization

    @abstractmethod
    def get_attributes(self, node: Node) -> Mapping[str, Any]:
        """Return the attributes of `node`, under their ONNX names where those exist."""

    @abstractmethod
    def infer_shapes(self, input_shapes: Mapping[TensorId, StaticShape]) -> Mapping[TensorId, Shape]:
        """Return the shapes of the computed tensors, including those that declare none. This can be slow."""

    @abstractmethod
    def list_half_precision_sources(self) -> list[TensorId]:
        """Return the tensors at which 16-bit floats enter the graph: inputs, weights and the results of casts."""

    @abstractmethod
    def extract_subgraph(
        self,
        inputs: Sequence[TensorId],
        outputs: Sequence[TensorId],
        known_infos: Mapping[TensorId, TensorInfo] = {},
    ) -> Graph:
        """Return an in-memory model that has only the nodes that compute `outputs` from `inputs`.

        A computed tensor may be in both lists. Its consumers then read the input, and its producer writes the output.
        `known_infos` supplies the types and shapes that the model does not declare.
        """

    @abstractmethod
    def serialize_standalone(self) -> bytes:
        """Return the model as a single file that includes the weights that it uses, and no others."""

    def build_size_probe(self, tensor_ids: Sequence[TensorId]) -> Graph | None:
        """Return a model whose outputs are the element counts of the tensors, or None if their shapes are declared."""
        return None

    @abstractmethod
    def build_branch_probe(self) -> Graph:
        """Return a model with one output for each node in `branches`.

        The output is 1 if the node takes its "then" branch, 0 for its "else" branch, and -1 if it is not executed.
        """

    @property
    def display_name(self) -> str:
        return self.source.display_name

    def convert_parse_errors(self) -> AbstractContextManager[None]:
        """Return a context manager that raises UnreadableModelError for corrupt data.

        A model is parsed lazily, so any access to it can be the first to find the corruption.
        """
        context = f"{self.display_name} is a truncated or corrupt {self.format} model"
        return convert_exceptions(UnreadableModelError, context, *MALFORMED_DATA_ERRORS)

    @property
    def weight_files(self) -> dict[str, Path]:
        """The external weights files, keyed by the relative path that is stored in the model."""
        return {}

    @property
    def files(self) -> dict[str, Path]:
        """The model file and its `weight_files`."""
        return {self.source.path.name: self.source.path} | self.weight_files

    @cached_property
    def main_nodes(self) -> list[Node]:
        """The nodes of the main graph, in topological order."""
        return [node for node in self.nodes if not node.is_nested]

    @cached_property
    def operators_by_node(self) -> dict[Node, Operator]:
        """The description of each node of the main graph, in file order."""
        nodes = [node for node in self.nodes_in_file_order if not node.is_nested]
        return {node: Operator(index, node.op, self._get_node_name(node)) for index, node in enumerate(nodes)}

    def _get_node_name(self, node: Node) -> str:
        return self.get_value(node.outputs[0]).name if node.outputs else ""

    def get_node_inputs(self, node: Node) -> list[TensorId]:
        """Return the tensors that `node` reads from the graph that contains it, including those its bodies capture."""
        return [tensor_id for tensor_id in node.inputs if tensor_id is not None]

    def find_nodes_between(self, inputs: Sequence[TensorId], outputs: Sequence[TensorId]) -> list[Node]:
        """Return the nodes of the main graph that compute `outputs` from `inputs`, in topological order.

        Raise UsageError if an output depends on a model input that `inputs` neither includes nor replaces.
        """
        provided = set(inputs)
        missing_input_by_tensor = self._find_missing_inputs(provided)
        for output in outputs:
            if output in missing_input_by_tensor:
                output_name = self.get_value(output).name
                input_name = self.get_value(missing_input_by_tensor[output]).name
                raise UsageError(
                    f"{output_name!r} is computed from {input_name!r}, which is not an input of the subgraph"
                )

        required = set(outputs)
        nodes = []
        for node in reversed(self.main_nodes):
            operands = [operand for operand in self.get_node_inputs(node) if operand not in provided]
            # A node without outputs, such as ASSIGN_VARIABLE, runs for its side effect. Keep it if it can run.
            has_side_effect = not node.outputs and missing_input_by_tensor.keys().isdisjoint(operands)
            if has_side_effect or not required.isdisjoint(node.outputs):
                nodes.append(node)
                required.update(operands)
        return nodes[::-1]

    def _find_missing_inputs(self, provided: set[TensorId]) -> dict[TensorId, TensorId]:
        """Map each tensor that cannot be computed from `provided` to a model input that it would need."""
        missing_input_by_tensor = {tensor_id: tensor_id for tensor_id in self.inputs if tensor_id not in provided}
        for node in self.main_nodes:
            for operand in self.get_node_inputs(node):
                if operand in missing_input_by_tensor and operand not in provided:
                    missing_input_by_tensor |= dict.fromkeys(node.outputs, missing_input_by_tensor[operand])
                    break
        return missing_input_by_tensor

    def _add_subgraph_edges(self, sources: Iterable[TensorId], targets: Iterable[TensorId]) -> None:
        for source, target in zip(sources, targets):
            self.subgraph_edges.setdefault(source, []).append(target)

    def list_adaptation_notes(self) -> list[str]:
        """Return notes for the user on how the model is adapted, such as a sequence that appears as one tensor."""
        return []

    def get_signature_name(self, tensor_id: TensorId, role: Role) -> str | None:
        """Return the name that the selected signature gives an input or an output, or None."""
        return None

    @cached_property
    def consumers(self) -> dict[TensorId, list[tuple[Node, int]]]:
        """The (node, operand index) pairs that read each tensor."""
        consumers = defaultdict(list)
        for node in self.nodes:
            for operand_index, tensor_id in enumerate(node.inputs):
                consumers[tensor_id].append((node, operand_index))
        return dict(consumers)

    @cached_property
    def producers(self) -> dict[TensorId, Node]:
        """The node that computes each tensor."""
        return {output: node for node in self.nodes for output in node.outputs}

    def find_downstream(self, tensor_ids: Iterable[TensorId]) -> set[TensorId]:
        """Return `tensor_ids` and all tensors that are computed from them."""

        def list_successors(tensor_id: TensorId) -> list[TensorId]:
            outputs = [output for node, _ in self.consumers.get(tensor_id, ()) for output in node.outputs]
            return [*outputs, *self.subgraph_edges.get(tensor_id, ())]

        return find_reachable(tensor_ids, list_successors)

    @cached_property
    def input_dependent(self) -> set[TensorId]:
        """The tensors that depend on the values of the model's inputs, and not only on their shapes."""
        dependent = set(self.inputs)
        for node in self.nodes:
            if node.canonical_op not in SHAPE_QUERY_OPS and not dependent.isdisjoint(node.inputs):
                dependent.update(node.outputs)
            if self.subgraph_edges:
                node_tensors = dependent.intersection((*node.inputs, *node.outputs))
                dependent |= find_reachable(node_tensors, lambda tensor_id: self.subgraph_edges.get(tensor_id, ()))
        return dependent

    @cached_property
    def branches(self) -> list[Node]:
        """The If nodes whose condition depends on input values, and that `build_branch_probe` can observe.

        It can observe a node in the main graph, or one that is nested only in ONNX If nodes. That excludes those in
        a loop or a function, and all nested ones in tflite.
        """
        return [
            node
            for node in self.nodes
            if node.canonical_op == "If"
            and node.inputs[0] in self.input_dependent
            and all(enclosing_node.op == "If" for enclosing_node, _ in node.scope)
        ]

    @cached_property
    def loop_condition_nodes(self) -> set[Node]:
        """The comparisons that control `loop_conditions`, and the nodes that forward their results."""
        nodes: set[Node] = set()
        pending = list(self.loop_conditions)
        while pending:
            node = self.producers.get(pending.pop())
            if node is None or node in nodes:
                continue
            nodes.add(node)
            if node.canonical_op in _CONDITION_FORWARDING_OPS:
                pending += node.inputs
        return nodes

    @cached_property
    def is_random(self) -> bool:
        return any(node.is_random for node in self.nodes)

    @cached_property
    def has_data_dependent_shapes(self) -> bool:
        return any(node.canonical_op in _DATA_DEPENDENT_SHAPE_OPS for node in self.nodes)

    @property
    def is_stateful(self) -> bool:
        """True if one inference can change the result of the next."""
        return self.is_random

    @property
    def has_stored_io(self) -> bool:
        """True if an external program that loads `source` sees the same inputs and outputs as this view."""
        return True

    @cached_property
    def is_quantized(self) -> bool:
        """True if any operator works on quantized values."""
        if self.format == "onnx":
            return any(substring in node.op for node in self.nodes for substring in _QUANTIZED_OP_SUBSTRINGS)
        return any(self.get_value(tensor_id).quantization for tensor_id in self.consumers)

    def get_weights_shape(self, node: Node) -> Shape:
        """Return the weights shape of a convolution or a matrix multiplication, even if another node decodes them."""
        weights = node.get_input(3 if node.canonical_op == "QLinearConv" else 1)
        producer = self.producers.get(weights)
        if producer and producer.canonical_op in WEIGHT_DECODING_OPS:
            weights = producer.inputs[0]
        return self.get_value(weights).shape

    def is_input_independent(self, tensor_id: TensorId) -> bool:
        """Return True if the tensor is computed from constants alone, so that no input can change it."""
        pending = [tensor_id]
        visited = {None, tensor_id}
        while pending:
            current = pending.pop()
            node = self.producers.get(current)
            if node and _is_function_of_operands(node):
                # Reversed, so that the data operand is visited first: it is the most likely to reach an input.
                pending += [operand for operand in reversed(node.inputs) if operand not in visited]
                visited.update(node.inputs)
            elif not self.get_value(current).is_constant:
                return False
        return True

    def list_layers(self) -> list[TensorId]:
        """Return the tensors that the main graph computes, in topological order, without constants and weights."""
        return [
            output
            for node in self.main_nodes
            if not self._is_weight_producer(node)
            for output in node.outputs
            if output and self.is_plain_tensor(output)
        ]

    def _is_weight_producer(self, node: Node) -> bool:
        if node.canonical_op in WEIGHT_DECODING_OPS:
            return self.get_value(node.inputs[0]).is_constant
        return node.canonical_op == "Constant"

    def is_plain_tensor(self, tensor_id: TensorId) -> bool:
        """Return False for a sequence, and for a tensor that is known to have an unsupported type."""
        value = self.get_value(tensor_id)
        if value.is_sequence:
            return False
        # ONNX need not declare the types of intermediate tensors, so only the engine can reject one.
        return self.format == "onnx" or isinstance(value.dtype, DType)

    def get_io_infos(self, role: Role) -> list[TensorInfo]:
        """Return the declared inputs or outputs, with unique names. Raise ModelError for an unsupported one."""
        tensor_ids = self.inputs if role == Role.INPUT else self.outputs
        values = [self.get_value(tensor_id) for tensor_id in tensor_ids]
        names = make_unique_names((value.name for value in values), role)
        infos = []
        for tensor_id, value, name in zip(tensor_ids, values, names):
            description = f"{role} {name!r} of {self.display_name}"
            if isinstance(value.dtype, str):
                raise ModelError(f"{description} has type {value.dtype}, which is not supported")
            info = TensorInfo(
                name=name,
                dtype=value.dtype,
                shape=value.shape,
                quantization=value.quantization,
                signature_name=self.get_signature_name(tensor_id, role),
                is_optional=value.is_optional,
            )
            check_size(info.nbytes or 0, description, ModelError)
            infos.append(info)
        return infos


def _is_function_of_operands(node: Node) -> bool:
    """Return True if `node` has operands and they determine its outputs. A body can read other tensors."""
    return any(node.inputs) and node.canonical_op not in _RANDOM_OPS and node.canonical_op not in _CONTROL_FLOW_OPS
