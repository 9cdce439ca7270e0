"""The graph queries that are available to a constraint rule.

A *rule* is a function that returns the constraint that one operator imposes on one of its operands. It receives an
`OperandUse`, which identifies the node and the operand, and looks up shapes, constants and attributes through it.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...model.graph import Graph, Node, TensorId
from ...model.op_categories import parse_op_types
from ...tensor.dtypes import BY_ONNX, Array, DType, upcast_bfloat16
from ...tensor.info import Shape, StaticShape, get_static_shape
from ...tensor.quantize import dequantize
from ..shapes.inference_context import ShapeEnvironment, UnknownShapeError
from .value_constraint import ValueConstraint

type Rule = Callable[[OperandUse], ValueConstraint]

# Operators whose output has the shape of their first operand.
SHAPE_PRESERVING_OPS = parse_op_types("""
    Identity Cast CastLike QuantizeLinear DequantizeLinear DENSIFY Dropout Relu LeakyRelu Sigmoid Tanh Abs Neg Exp Log
    Sqrt Floor Ceil Round Clip Softmax LogSoftmax LayerNormalization BatchNormalization Not
""")
# Operators whose output holds the values of their first operand, in another type or shape.
_COPY_OPS = parse_op_types("Cast Identity Reshape Unsqueeze Squeeze Expand Tile")
_MAX_SHAPE_LOOKUP_DEPTH = 64  # in operators; ends the lookup if the edges of a loop form a cycle


def is_integer_type(dtype: DType | str) -> bool:
    return isinstance(dtype, DType) and dtype.kind in "iu"


class GraphContext:
    """A graph, with the input shapes and the random seed sequence (`entropy`) of one generation attempt."""

    def __init__(self, graph: Graph, input_shapes: Mapping[TensorId, StaticShape], entropy: Sequence[int]) -> None:
        self.graph = graph
        self.input_shapes = input_shapes
        self.entropy = entropy
        self.has_used_rng = False  # if a rule made a random choice, the constraints are valid for this attempt only

    @cached_property
    def _propagated_shapes(self) -> ShapeEnvironment:
        from ..shapes.propagation import ShapePropagation  # not needed for a model with static shapes

        return ShapePropagation(self.graph, {tensor_id: list(shape) for tensor_id, shape in self.input_shapes.items()})

    @cached_property
    def _inferred_shapes(self) -> Mapping[TensorId, Shape]:
        return self.graph.infer_shapes(self.input_shapes)

    @cached_property
    def subgraph_sources(self) -> dict[TensorId, TensorId]:
        """For each tensor whose value crosses a subgraph boundary, the tensor that it receives the value from."""
        return {target: source for source, targets in self.graph.subgraph_edges.items() for target in targets}

    def get_scalar(self, tensor_id: TensorId) -> float | None:
        """Return the value of a one-element tensor that is constant or computed from shapes, or else None."""
        values = self._propagated_shapes.get_value(tensor_id)
        if values is None or values.size != 1 or not np.isfinite(values).all():
            return None
        return float(values.item())

    def get_declared_shape(self, tensor_id: TensorId) -> Shape:
        return self.graph.get_value(tensor_id).shape

    def find_static_shape(self, tensor_id: TensorId) -> StaticShape | None:
        """Return the tensor's shape if it is known without shape inference, or else None.

        The lookup follows shape-preserving operators back to a graph input or to a declared static shape.
        """
        for _ in range(_MAX_SHAPE_LOOKUP_DEPTH):
            shape = self.input_shapes.get(tensor_id, get_static_shape(self.get_declared_shape(tensor_id)))
            if shape is not None or tensor_id is None:
                return shape
            producer = self.graph.producers.get(tensor_id)
            if producer is None:
                tensor_id = self.subgraph_sources.get(tensor_id)
            elif producer.canonical_op in SHAPE_PRESERVING_OPS:
                tensor_id = producer.inputs[0]
            else:
                tensor_id = None
        return None

    def infer_shape(self, tensor_id: TensorId) -> Shape:
        """Return the tensor's shape, which may still be dynamic.

        Three methods are tried, cheapest first: `find_static_shape`, this package's shape propagation, and the
        shape inference of the model's format.
        """
        static_shape = self.find_static_shape(tensor_id)
        if static_shape is not None or tensor_id is None:
            return static_shape
        propagated_shape = self._propagated_shapes.get_shape(tensor_id)
        if propagated_shape is not None and all(isinstance(size, int) for size in propagated_shape):
            return tuple(propagated_shape)
        return self._inferred_shapes.get(tensor_id, self.get_declared_shape(tensor_id))


class OperandUse:
    """The use of a tensor as input number `operand` of `node`.

    The `operand` parameter of a method is the index of any input of the same node.
    """

    def __init__(self, context: GraphContext, node: Node, operand: int) -> None:
        self.context = context
        self.graph = context.graph
        self.node = node
        self.operand_index = operand

    @property
    def tensor_id(self) -> TensorId:
        return self.node.inputs[self.operand_index]

    @property
    def other_operand(self) -> int:
        """The index of the other operand of a binary operator."""
        return 1 - self.operand_index

    @property
    def element_count(self) -> int:
        """The number of elements in this operand. Raises UnknownShapeError if that would require shape inference."""
        shape = self.context.find_static_shape(self.tensor_id)
        if shape is None:
            raise UnknownShapeError
        return math.prod(shape)

    @property
    def cast_type(self) -> DType | str:
        """The output type of a Cast node."""
        return BY_ONNX.get(self.get_attribute("to")) or self.graph.get_value(self.node.outputs[0]).dtype

    @property
    def declared_output_shape(self) -> StaticShape | None:
        """The static shape that the model declares for the node's first output. Downstream nodes rely on it."""
        return get_static_shape(self.context.get_declared_shape(self.node.outputs[0]))

    @cached_property
    def rng(self) -> np.random.Generator:
        """A generator with the same stream for every operand of the node, so that their choices are consistent."""
        self.context.has_used_rng = True
        return np.random.default_rng([*self.context.entropy, self.graph.nodes.index(self.node)])

    def has_operand(self, operand: int) -> bool:
        return self.node.get_input(operand) is not None

    def get_attribute(self, name: str, default: Any = None) -> Any:
        return self.graph.get_attributes(self.node).get(name, default)

    def find_source(self, tensor_id: TensorId, extra_ops: Collection[str] = ()) -> TensorId:
        """Return the tensor that `tensor_id` is a copy of, skipping casts, reshapes and the types in `extra_ops`."""
        skipped_ops = _COPY_OPS.union(extra_ops)
        while (producer := self.graph.producers.get(tensor_id)) and producer.canonical_op in skipped_ops:
            tensor_id = producer.inputs[0]
        return tensor_id

    def get_source_dtype(self) -> DType | str:
        """Return the type that this operand had before any casts."""
        return self.graph.get_value(self.find_source(self.tensor_id)).dtype

    def get_constant(self, operand: int) -> Array | None:
        """Return the dequantized values of `operand` if it is a small, non-empty numeric constant, or else None."""
        tensor_id = self.node.get_input(operand)
        while (producer := self.graph.producers.get(tensor_id)) and producer.canonical_op in ("Cast", "Identity"):
            tensor_id = producer.inputs[0]
        values = self.graph.get_constant(tensor_id)
        if values is None or values.dtype == object or not values.size:
            return None
        quantization = self.graph.get_value(tensor_id).quantization
        return dequantize(values, quantization) if quantization else upcast_bfloat16(values)

    def get_dtype(self, operand: int) -> DType | None:
        """Return the type of `operand`, or None if it is undeclared or unsupported."""
        dtype = self.graph.get_value(self.node.get_input(operand)).dtype
        return dtype if isinstance(dtype, DType) else None

    def get_shape(self, operand: int) -> StaticShape:
        """Return the static shape of `operand`, or raise UnknownShapeError."""
        shape = get_static_shape(self.context.infer_shape(self.node.get_input(operand)))
        if shape is None:
            raise UnknownShapeError
        return shape

    def get_dim(self, operand: int, axis: int) -> int:
        """Return the size of `operand` along `axis`, or raise UnknownShapeError."""
        tensor_id = self.node.get_input(operand)
        for find_shape in (self.context.get_declared_shape, self.context.infer_shape):  # inference can be slow
            shape = find_shape(tensor_id) or ()
            size = shape[axis] if -len(shape) <= axis < len(shape) else None
            if isinstance(size, int):
                return size
        raise UnknownShapeError

    def format_name(self, operand: int) -> str:
        """Return the quoted tensor name of `operand`."""
        return repr(self.graph.get_value(self.node.get_input(operand)).name)
