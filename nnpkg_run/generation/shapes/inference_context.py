"""The state of vectorized shape inference, and the interface through which a rule reads one node.

A *candidate* is one assignment of sizes to the model's dynamic input dimensions. Shape inference evaluates many
candidates in one pass over the graph, with numpy arithmetic over a candidate axis. The size of one tensor axis
(`Size`) therefore has one of three forms:

- an `int`, if the size is the same for every candidate;
- a 1-D float array with one entry per candidate, if it depends on the candidate;
- NaN, if only running the model can determine it, as for the output of NonZero.

A shape (`CandidateShape`) is a list of sizes. With an input of shape [1, n] and the candidates n = 8, 9 and 10:

    input                 [1, array([8., 9., 10.])]
    Concat(input, input)  [1, array([16., 18., 20.])]

Ordinary arithmetic works on all three forms, so a rule reads like scalar shape inference. It cannot use `if` on a
size, though, and it does not raise when sizes are incompatible, since other candidates may be valid. It calls a
`require_*` method, which adds to the node's *violation*: a number per candidate that is 0 if the node accepts the
candidate, and grows with the distance from an acceptable size. Adding the input above to a constant of shape [1, 9]
has the violation array([1/17, 0, 1/19]). A NaN size violates nothing.

Models compute shapes with small tensors (Shape -> Gather -> Concat -> Reshape), so the *values* of small tensors are
tracked too, as float arrays with the candidate axis appended. Shape(input) above has the values
array([[1., 1., 1.], [8., 9., 10.]]). The candidate axis has length 1 if the values are the same for every candidate.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...model.graph import Graph, Node, TensorId
from ...tensor.dtypes import Array

type Size = Any  # an int, NaN, or a float array with one entry per candidate
type CandidateShape = list[Size]

# The minimum generated size of a dimension other than the batch. Smaller sizes hide bugs, such as a wrong axis.
MIN_NON_BATCH_SIZE = 8
# The values of a tensor are tracked up to this element count, which is enough for shapes, axes and pads.
_MAX_TRACKED_ELEMENTS = 64


class UnknownShapeError(Exception):
    """A rule needs a shape, value or attribute that is unavailable, or does not support this use of its operator."""


class RankError(Exception):
    """An operand does not have the rank that its operator requires."""


def is_constant_one(size: Size) -> bool:
    """Return True if `size` is the int 1, and so is 1 for every candidate."""
    return isinstance(size, int) and size == 1


def simplify_size(size: Size) -> Size:
    """Return `size` as an int if it is the same for every candidate, or as NaN if it is a non-finite scalar."""
    if isinstance(size, np.ndarray) and size.ndim:
        if (size != size[0]).any():
            return size
        size = size[0]
    return int(size) if math.isfinite(size) else math.nan


def get_trackable_shape(shape: CandidateShape | None) -> tuple[int, ...] | None:
    """Return `shape` as a tuple if it is constant and small enough for the values to be tracked, or else None."""
    if shape is None or not all(isinstance(size, int) for size in shape):
        return None
    return tuple(shape) if math.prod(shape) <= _MAX_TRACKED_ELEMENTS else None


class ShapeEnvironment:
    """The shapes and values inferred so far for the tensors of `graph`.

    If `strict_broadcasting` is true, only a constant size of 1 broadcasts. A size that is 1 for just some candidates
    must equal the other operand's size.
    """

    def __init__(self, graph: Graph, strict_broadcasting: bool) -> None:
        self.graph = graph
        self.strict_broadcasting = strict_broadcasting
        self.shapes: dict[TensorId, CandidateShape | None] = {}  # None if the rank is unknown
        self.values: dict[TensorId, Array | None] = {}  # None if the values are not tracked
        # The maximum element of each index tensor that derives from a Range. Most are too large for `values`.
        self.max_indices: dict[TensorId, Size] = {}
        # The tensors in `values` whose dtype in the model is floating-point. Arithmetic on the others truncates.
        self.float_tensors: set[TensorId] = set()

    def get_shape(self, tensor_id: TensorId) -> CandidateShape | None:
        """Return the inferred shape, or else the declared shape with NaN for its dynamic dimensions."""
        if tensor_id not in self.shapes:
            declared_shape = self.graph.get_value(tensor_id).shape
            if declared_shape is None:
                self.shapes[tensor_id] = None
            else:
                self.shapes[tensor_id] = [size if isinstance(size, int) else math.nan for size in declared_shape]
        return self.shapes[tensor_id]

    def get_value(self, tensor_id: TensorId) -> Array | None:
        """Return the values of a small computed or constant tensor, with the candidate axis last, or else None."""
        if tensor_id not in self.values:
            self.values[tensor_id] = self._read_constant(tensor_id)
        return self.values[tensor_id]

    def _read_constant(self, tensor_id: TensorId) -> Array | None:
        if get_trackable_shape(self.get_shape(tensor_id)) is None:
            return None
        constant = self.graph.get_constant(tensor_id)
        if constant is None or constant.dtype == object:
            return None
        if constant.dtype.kind == "f":
            self.float_tensors.add(tensor_id)
        return constant.astype(float)[..., None]


class InferenceContext:
    """A rule's view of one node: its attributes and operands, and the violation that the rule has accumulated.

    An `operand` parameter is an index into the node's inputs. The getters raise UnknownShapeError for an omitted
    operand, an omitted attribute without a default, and an attribute of the wrong type, so a rule need not check.
    """

    def __init__(self, environment: ShapeEnvironment, node: Node) -> None:
        self.environment = environment
        self.node = node
        self.violation: Size = 0

    @cached_property
    def _attributes(self) -> Mapping[str, Any]:
        return self.environment.graph.get_attributes(self.node)

    def has_attribute(self, name: str) -> bool:
        return self._attributes.get(name) is not None

    def get_attribute(self, name: str, default: Any = None) -> Any:
        """Return an attribute of any type. The attribute is required if `default` is None."""
        value = self._attributes[name] if self.has_attribute(name) else default
        if value is None:
            raise UnknownShapeError(f"attribute {name!r} is omitted")
        return value

    def get_int_attribute(self, name: str, default: int | None = None) -> int:
        value = self.get_attribute(name, default)
        if not isinstance(value, int):
            raise UnknownShapeError(f"attribute {name!r} is not an integer")
        return value

    def get_ints_attribute(self, name: str, default: Sequence[int] | None = None) -> list[int]:
        values: list[int] = np.ravel(self.get_attribute(name, default)).tolist()
        if not all(isinstance(value, int) for value in values):
            raise UnknownShapeError(f"attribute {name!r} is not a list of integers")
        return values

    def get_string_attribute(self, name: str, default: str | None = None) -> str:
        value = self.get_attribute(name, default)
        if not isinstance(value, bytes | str):
            raise UnknownShapeError(f"attribute {name!r} is not a string")
        return value.decode() if isinstance(value, bytes) else value

    def is_flag_set(self, name: str) -> bool:
        """Return True if the integer attribute `name` is present and nonzero."""
        return bool(self.get_int_attribute(name, 0))

    def has_operand(self, operand: int) -> bool:
        return self.node.get_input(operand) is not None

    def is_input_dependent(self, operand: int) -> bool:
        """Return True if the operand depends on the values of the model's inputs, and not only on their shapes."""
        return self.node.get_input(operand) in self.environment.graph.input_dependent

    def get_shape(self, operand: int) -> CandidateShape:
        """Return a copy of the operand's shape, which the rule may modify."""
        if not self.has_operand(operand):
            raise UnknownShapeError(f"operand {operand} is omitted")
        shape = self.environment.get_shape(self.node.inputs[operand])
        if shape is None:
            raise UnknownShapeError(f"the rank of operand {operand} is unknown")
        return list(shape)

    def get_operand_shapes(self) -> list[CandidateShape]:
        """Return the shapes of all operands that are not omitted."""
        return [self.get_shape(operand) for operand in range(len(self.node.inputs)) if self.has_operand(operand)]

    def get_values(self, operand: int) -> Array:
        """Return the values of a small operand, with the candidate axis last. Unknown values are NaN."""
        values = self.environment.get_value(self.node.get_input(operand))
        if values is not None:
            return values
        shape = get_trackable_shape(self.get_shape(operand))
        if shape is None:
            raise UnknownShapeError(f"operand {operand} is too large or too dynamic for its values to be tracked")
        return np.full((*shape, 1), math.nan)

    def get_sizes(self, operand: int, attribute: str | None = None) -> list[Size]:
        """Return the flattened values of a small operand, each as a Size.

        If the operand is omitted, read `attribute`, which held the same parameter in older opsets.
        """
        if attribute is not None and not self.has_operand(operand):
            return self.get_ints_attribute(attribute)
        values = self.get_values(operand)
        return [simplify_size(element) for element in values.reshape(-1, values.shape[-1])]

    def get_optional_ints(self, operand: int, attribute: str | None = None) -> list[int]:
        """Return `get_sizes` for a parameter that must be the same for every candidate, or [] if it is omitted."""
        if not self.has_operand(operand):
            return [] if attribute is None else self.get_ints_attribute(attribute, [])
        sizes = self.get_sizes(operand)
        if not all(isinstance(size, int) for size in sizes):
            raise UnknownShapeError(f"the values of operand {operand} are not constant")
        return sizes

    def add_violation(self, violation: Size) -> None:
        """Add `violation` to the node's total. Negative and NaN entries count as 0."""
        self.violation = self.violation + np.fmax(violation, 0)

    def require_equal(self, first: Size, second: Size, unless: Size = False) -> Size:
        """Require equal sizes of the candidates for which `unless` is false, and return the better known size.

        That is an int rather than an array, and an array rather than NaN.
        """
        if first is second or (isinstance(first, int) and isinstance(second, int)):
            return first  # no choice of candidate can change the outcome
        relative_difference = abs(first - second) / np.maximum(first + second, 1)
        self.add_violation(np.where(unless, 0, relative_difference))
        is_first_unknown = isinstance(first, float)
        return second if isinstance(second, int) or is_first_unknown else first

    def require_at_least(self, size: Size, min_size: Size) -> None:
        if isinstance(size, np.ndarray) or isinstance(min_size, np.ndarray):
            self.add_violation((min_size - size) / np.maximum(min_size, 1))

    def require_min_non_batch_size(self, size: Size) -> None:
        """Require MIN_NON_BATCH_SIZE along an axis that the operator computes over, where 1 would test nothing."""
        self.require_at_least(simplify_size(size), MIN_NON_BATCH_SIZE)

    def require_divisible(self, size: Size, divisor: Size) -> Size:
        """Require that `divisor` divides `size`, and return the quotient."""
        divisor = np.maximum(divisor, 1)
        self.add_violation(np.sign(size % divisor))
        return simplify_size(size // divisor)

    def broadcast_shapes(self, shapes: Sequence[CandidateShape]) -> CandidateShape:
        """Require that `shapes` are compatible under numpy's broadcasting rules, and return the resulting shape."""
        output_shape: CandidateShape = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis in range(-len(shape), 0):
                output_shape[axis] = self.broadcast_sizes(output_shape[axis], shape[axis])
        return output_shape

    def broadcast_sizes(self, first: Size, second: Size) -> Size:
        """Require that two sizes are equal or that one is 1, and return the resulting size."""
        if is_constant_one(first):
            return second
        if first is second or is_constant_one(second):
            return first
        is_exempt = False if self.environment.strict_broadcasting else (first == 1) | (second == 1)
        size = self.require_equal(first, second, unless=is_exempt)
        return size if isinstance(size, int) else simplify_size(np.maximum(first, second))
