"""Reduce a graph to the tensors at which it can be compared with another model, or split into subgraphs.

An *activation* is a tensor of the main graph whose values depend on the inputs, on state or on a random operator.
Weights and the results of shape arithmetic are not activations.

A *layer* is an activation that represents an operator's output together with its quantized and dequantized forms.
In `Conv -> QuantizeLinear -> DequantizeLinear`, all three outputs are activations, but only the quantized one is a
layer. An engine fuses such a pattern into one quantized kernel, and still can if the graph is split at layers.
"""

import math
from collections.abc import Collection, Container, Iterable, Mapping

from ..tensor.info import get_static_shape
from .graph import Graph, Node, TensorId
from .op_categories import (
    CONVOLUTIONS,
    DATA_MOVEMENT_OPS,
    MATMUL_OPS,
    QDQ_OPS,
    SHAPE_QUERY_OPS,
    WEIGHTED_OPS,
    parse_op_types,
)

# Operators that only select or rearrange values. onnxruntime moves a QuantizeLinear that follows one to before it.
_QUANTIZE_COMMUTING_OPS = parse_op_types("Reshape Transpose Squeeze Unsqueeze Slice MaxPool")
_VALUE_PRESERVING_OPS = DATA_MOVEMENT_OPS | _QUANTIZE_COMMUTING_OPS
# Converters express these in many ways, but never fuse one into the preceding operator.
_AVERAGING_OPS = parse_op_types("ReduceMean GlobalAveragePool AveragePool")
# Bounds the search along a chain. Fused patterns, such as a bias, a normalization and an activation, are shorter.
_MAX_FUSABLE_SUCCESSORS = 8
_ESTIMATED_ELEMENT_BYTES = 4  # the type of an intermediate tensor may be undeclared, so assume float32


class ActivationGraph:
    """The layers of `graph`, and the dependencies between them."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.input_dependent_tensors = set(graph.inputs)  # the inputs and all activations
        self.layers: list[TensorId] = []  # in topological order
        # For each layer and each input: the nearest layers or inputs that it is computed from, and the inverse.
        self.parents: dict[TensorId, list[TensorId]] = {tensor_id: [] for tensor_id in graph.inputs}
        self.children: dict[TensorId, list[TensorId]] = {tensor_id: [] for tensor_id in graph.inputs}
        self._outputs = set(graph.outputs)
        self._node_indices = {node: index for index, node in enumerate(graph.main_nodes)}
        # Unlike `graph.consumers`, this lists a node once, and attributes what a body reads to the enclosing node.
        self._consumers: dict[TensorId, list[Node]] = {}
        for node in graph.main_nodes:
            for operand in dict.fromkeys(graph.get_node_inputs(node)):
                self._consumers.setdefault(operand, []).append(node)
        # Matching two graphs queries these for every candidate pair of layers.
        self._canonical_type_cache: dict[TensorId, str] = {}
        self._fusable_op_types_cache: dict[TensorId, list[str]] = {}
        self._collect_layers()

    def _collect_layers(self) -> None:
        # Maps an activation to itself if it is a layer, and otherwise to the layers or inputs that it is computed from.
        nearest_layers = {tensor_id: [tensor_id] for tensor_id in self.graph.inputs}
        for node in self.graph.main_nodes:
            operands = self.graph.get_node_inputs(node)
            parents = list(dict.fromkeys(layer for operand in operands for layer in nearest_layers.get(operand, ())))
            reads_activations = bool(parents) and node.canonical_op not in SHAPE_QUERY_OPS
            if not (reads_activations or node.is_random or node.op == "READ_VARIABLE"):
                continue
            # The other outputs of DynamicQuantizeLinear are its scale and zero point.
            outputs = node.outputs[:1] if node.op == "DynamicQuantizeLinear" else node.outputs
            for output in filter(None, outputs):
                self.input_dependent_tensors.add(output)
                if self._is_layer(output, node):
                    self._add_layer(output, parents)
                    nearest_layers[output] = [output]
                else:
                    nearest_layers[output] = parents

    def _is_layer(self, activation: TensorId, producer: Node) -> bool:
        if activation in self._outputs:
            return True
        return (
            self.graph.is_plain_tensor(activation)
            and producer.canonical_op != "DequantizeLinear"
            and self._get_converted_tensor(activation) is None
            and not self._is_quantized_by_optimizer(activation)
        )

    def _add_layer(self, layer: TensorId, parents: list[TensorId]) -> None:
        self.layers.append(layer)
        self.parents[layer] = parents
        self.children[layer] = []
        for parent in parents:
            self.children[parent].append(layer)

    def _get_converted_tensor(self, tensor_id: TensorId) -> TensorId:
        """Return the output of the tensor's only consumer, if that output represents the same layer, or else None.

        It does if the consumer quantizes the tensor, or dequantizes it for a model output or for another conversion.
        """
        consumers = self._consumers.get(tensor_id, ())
        if len(consumers) != 1 or tensor_id in self._outputs:
            return None
        consumer = consumers[0]
        if consumer.canonical_op not in QDQ_OPS or consumer.inputs[0] != tensor_id:
            return None
        output = consumer.outputs[0]
        if consumer.canonical_op == "QuantizeLinear" or output in self._outputs or self._get_converted_tensor(output):
            return output
        return None

    def _is_quantized_by_optimizer(self, tensor_id: TensorId) -> bool:
        """Return True if onnxruntime would move a later QuantizeLinear to before the producer of this float tensor."""
        if self.graph.format != "onnx" or not self.graph.is_quantized:
            return False
        if self.graph.producers[tensor_id].canonical_op not in _QUANTIZE_COMMUTING_OPS:
            return False
        return any(
            node.canonical_op == "QuantizeLinear" or self._is_quantized_by_optimizer(node.outputs[0])
            for node in self._consumers.get(tensor_id, ())
            if node.inputs[0] == tensor_id
        )

    def get_layer(self, tensor_id: TensorId) -> TensorId:
        """Return the layer or input that holds the tensor's values, possibly quantized or in another arrangement."""
        while (converted := self._get_converted_tensor(tensor_id)) is not None:
            tensor_id = converted
        while tensor_id not in self.parents:
            producer = self.graph.producers.get(tensor_id)
            if producer is None or producer.canonical_op not in _VALUE_PRESERVING_OPS:
                break
            tensor_id = producer.inputs[0]
        return tensor_id

    def list_representations(self, layer: TensorId) -> list[TensorId]:
        """Return `layer`, then the tensors that it was quantized or dequantized from, back to an operator's output."""
        representations = [layer]
        while (producer := self.graph.producers.get(representations[-1])) and producer.canonical_op in QDQ_OPS:
            if self._get_converted_tensor(producer.inputs[0]) != representations[-1]:
                break
            representations.append(producer.inputs[0])
        return representations

    def get_producer(self, layer: TensorId) -> Node | None:
        """Return the node that computes `layer`, skipping conversions where possible. Return None for an input."""
        unconverted = self.list_representations(layer)[-1]
        return self.graph.producers.get(unconverted) or self.graph.producers.get(layer)

    def get_canonical_type(self, layer: TensorId) -> str:
        """Return the operator type of the layer's producer, or "" for an input.

        The type is the same in every format, and for the float and quantized forms of an operator.
        """
        if layer not in self._canonical_type_cache:
            producer = self.get_producer(layer)
            self._canonical_type_cache[layer] = _normalize_op_type(producer.canonical_op) if producer else ""
        return self._canonical_type_cache[layer]

    def is_weighted(self, layer: TensorId) -> bool:
        """Return True if a convolution or a matrix multiplication computes `layer`."""
        return self.get_canonical_type(layer) in WEIGHTED_OPS

    def get_fusable_successors(self, layer: TensorId) -> list[TensorId]:
        """Return the unbranched chain of layers after `layer` that a converter might fuse into its producer.

        An example is the bias Add and the Relu after a Conv.
        """
        successors: list[TensorId] = []
        while len(successors) < _MAX_FUSABLE_SUCCESSORS:
            if len(self.children[layer]) != 1 or layer in self._outputs:
                break
            layer = self.children[layer][0]
            has_other_parents = len(self.parents[layer]) > 1
            if has_other_parents or self.is_weighted(layer) or self.get_canonical_type(layer) in _AVERAGING_OPS:
                break
            successors.append(layer)
        return successors

    def list_fusable_op_types(self, layer: TensorId) -> list[str]:
        """Return the canonical types of `get_fusable_successors(layer)`, without those that only move data."""
        if layer not in self._fusable_op_types_cache:
            op_types = map(self.get_canonical_type, self.get_fusable_successors(layer))
            self._fusable_op_types_cache[layer] = [op_type for op_type in op_types if op_type not in DATA_MOVEMENT_OPS]
        return self._fusable_op_types_cache[layer]

    def find_upstream_nodes(
        self, tensor_ids: Iterable[TensorId], boundary: Container[TensorId]
    ) -> tuple[list[Node], list[TensorId]]:
        """Return the nodes that compute `tensor_ids`, in topological order, and the tensors that they start from.

        The search goes backward, and stops at the model's inputs and at the tensors in `boundary`.
        """
        producers = self.graph.producers
        nodes: set[Node] = set()
        start_tensors: dict[TensorId, None] = {}  # an ordered set
        pending = [producers[tensor_id] for tensor_id in tensor_ids if tensor_id in producers]
        while pending:
            node = pending.pop()
            if node in nodes:
                continue
            nodes.add(node)
            for operand in self.graph.get_node_inputs(node):
                is_model_input = operand in self.input_dependent_tensors and operand not in producers
                if operand in boundary or is_model_input:
                    start_tensors[operand] = None
                elif operand in producers:
                    pending.append(producers[operand])
        return sorted(nodes, key=lambda node: self._node_indices[node]), list(start_tensors)

    def filter_compute_nodes(self, nodes: Iterable[Node]) -> list[Node]:
        """Return the `nodes` that compute activations, without quantize and dequantize nodes if there are others."""
        activation_nodes = [node for node in nodes if not self.input_dependent_tensors.isdisjoint(node.outputs)]
        return [node for node in activation_nodes if node.canonical_op not in QDQ_OPS] or activation_nodes

    def get_subgraph_io(self, layers: Collection[TensorId]) -> tuple[list[TensorId], list[TensorId]]:
        """Return the inputs and the outputs of the subgraph that computes exactly `layers`."""
        included = set(layers)
        _, inputs = self.find_upstream_nodes(layers, self.parents.keys() - included)
        outputs = [
            layer
            for layer in layers
            if layer in self._outputs or not self.children[layer] or not included.issuperset(self.children[layer])
        ]
        return inputs, outputs

    def estimate_layer_bytes(self, known_sizes: Mapping[TensorId, int]) -> dict[TensorId, int]:
        """Return the approximate size of each layer in bytes.

        `known_sizes` has the element count of every input, and optionally of layers. A layer with a dynamic shape is
        assumed to be as large as its largest parent or its stored shape.
        """
        sizes = dict(known_sizes)
        for layer in self.layers:
            if layer in sizes:
                continue
            value = self.graph.get_value(layer)
            static_shape = get_static_shape(value.shape)
            if static_shape is None:
                parent_sizes = [sizes[parent] for parent in self.parents[layer]]
                sizes[layer] = max([math.prod(value.stored_shape or ()), *parent_sizes])
            else:
                sizes[layer] = math.prod(static_shape)
        return {layer: _ESTIMATED_ELEMENT_BYTES * sizes[layer] for layer in self.layers}


def _normalize_op_type(canonical_op: str) -> str:
    """Return one name for all variants of an operator: "Conv" for any convolution, "Add" for QLinearAdd."""
    if canonical_op in CONVOLUTIONS:
        return "Conv"
    if canonical_op in MATMUL_OPS:
        return "MatMul"
    return canonical_op.removeprefix("QLinear")
