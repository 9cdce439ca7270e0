"""Rules that evaluate the small tensors from which a model computes shapes, as in Shape -> Gather -> Mul -> Reshape.

Values are float arrays with one extra, last axis that has an entry per candidate (a candidate is one assignment of
sizes to the dynamic input dimensions; see `inference_context`). An unknown value is NaN. The caller reshapes a rule's
result to the output's shape, so only the order of the elements matters.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ...model.op_categories import parse_op_types
from ...tensor.dtypes import BY_ONNX, Array, DType
from .inference_context import InferenceContext, Size, UnknownShapeError
from .operators import get_selected_dimensions

type ValueRule = Callable[[InferenceContext], Array]

# Operators through which `compute_max_index` follows an index tensor.
_INDEX_OPS = parse_op_types("Add Mul Cast Identity Reshape Flatten Squeeze Unsqueeze Expand Tile Transpose")


def has_float_output(context: InferenceContext) -> bool:
    """Return True if the node's output has a floating-point dtype in the model."""
    node = context.node
    environment = context.environment
    if node.canonical_op != "Cast":
        return not environment.float_tensors.isdisjoint(node.inputs)
    # tflite's CAST has no `to` attribute, but its output declares a dtype.
    dtype = BY_ONNX.get(context.get_int_attribute("to", 0)) or environment.graph.get_value(node.outputs[0]).dtype
    return isinstance(dtype, DType) and dtype.kind == "f"


def _get_operand_values(context: InferenceContext) -> list[Array]:
    return [context.get_values(operand) for operand in range(len(context.node.inputs))]


def _stack_sizes(sizes: list[Size]) -> Array:
    """Return an array with one row per size and one column per candidate."""
    candidate_count = max(map(np.size, sizes), default=1)
    values = np.empty((len(sizes), candidate_count))
    for row, size in enumerate(sizes):
        values[row] = size
    return values


def _evaluate_concat(context: InferenceContext) -> Array:
    operands = _get_operand_values(context)
    if any(values.ndim > 2 for values in operands):
        raise UnknownShapeError("only scalars and vectors are concatenated")
    return _stack_sizes([element for values in operands for element in values.reshape(-1, values.shape[-1])])


def _evaluate_slice(context: InferenceContext) -> Array:
    values = context.get_values(0)
    starts = context.get_optional_ints(1, "starts")
    ends = context.get_optional_ints(2, "ends")
    axes = context.get_optional_ints(3, "axes") or range(len(starts))
    steps = context.get_optional_ints(4) or [1] * len(starts)
    slices = [slice(None)] * (values.ndim - 1)
    for axis, start, end, step in zip(axes, starts, ends, steps):
        slices[axis] = slice(start, end, step)
    return values[tuple(slices)]


def _evaluate_gather(context: InferenceContext) -> Array:
    values = context.get_values(0)
    rank = values.ndim - 1
    return values.take(context.get_optional_ints(1), context.get_int_attribute("axis", 0) % rank)


def _evaluate_transpose(context: InferenceContext) -> Array:
    values = context.get_values(0)
    rank = values.ndim - 1
    permutation = context.get_optional_ints(1, "perm") or reversed(range(rank))
    return values.transpose(*permutation, -1)


def _evaluate_constant_of_shape(context: InferenceContext) -> Array:
    """The fill value is a serialized TensorProto. Shape arithmetic fills only with 0 or 1, so it is not decoded."""
    is_nonzero = False
    if context.has_attribute("value"):
        fill_tensor = context.get_attribute("value")
        if not hasattr(fill_tensor, "raw_data"):
            raise UnknownShapeError("attribute 'value' is not a tensor")
        is_nonzero = any(fill_tensor.raw_data) or any(fill_tensor.int64_data)
    return np.full((*context.get_optional_ints(0), 1), float(is_nonzero))


def _evaluate_where(context: InferenceContext) -> Array:
    condition, true_values, false_values = _get_operand_values(context)
    return np.where(np.isnan(condition), math.nan, np.where(condition, true_values, false_values))


def _evaluate_elementwise(ufunc: np.ufunc, context: InferenceContext) -> Array:
    operands = _get_operand_values(context)
    if len(operands) != ufunc.nin:  # Max and Min are variadic, and a ufunc would write to a third argument
        raise UnknownShapeError(f"{len(operands)} operands are not supported")
    is_unknown = np.isnan(sum(operands))  # a comparison would turn NaN into False
    values = np.where(is_unknown, math.nan, ufunc(*operands))
    return values if has_float_output(context) else np.trunc(values)


_UFUNCS: dict[str, np.ufunc] = {
    "Cast CAST": np.positive,
    "Add ADD": np.add,
    "Sub SUB": np.subtract,
    "Mul MUL": np.multiply,
    "Div DIV": np.divide,
    "FLOOR_DIV": np.floor_divide,
    "Mod": np.mod,
    "Pow": np.power,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Max": np.maximum,
    "Min": np.minimum,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "Not": np.logical_not,
    "And": np.logical_and,
}
_RULE_TABLE: list[tuple[str, ValueRule]] = [
    ("Shape SHAPE", lambda context: _stack_sizes(get_selected_dimensions(context))),
    ("Size", lambda context: _stack_sizes([math.prod(context.get_shape(0))])),
    ("Identity Reshape Flatten Squeeze Unsqueeze RESHAPE SQUEEZE EXPAND_DIMS", lambda context: context.get_values(0)),
    ("Concat CONCATENATION PACK", _evaluate_concat),
    ("Gather GATHER STRIDED_SLICE", _evaluate_gather),  # the shape rule admits only a slice of one element
    ("Slice", _evaluate_slice),
    ("Transpose", _evaluate_transpose),
    ("ConstantOfShape", _evaluate_constant_of_shape),
    ("ReduceProd REDUCE_PROD", lambda context: context.get_values(0).prod(axis=0)),
    ("Where", _evaluate_where),
    *((op_names, partial(_evaluate_elementwise, ufunc)) for op_names, ufunc in _UFUNCS.items()),
]
VALUE_RULES = {op_name: rule for op_names, rule in _RULE_TABLE for op_name in op_names.split()}


def compute_max_index(context: InferenceContext) -> Size | None:
    """Return the maximum element of the node's output if it is an index tensor derived from a Range, or else None.

    Indices are assumed to be non-negative, so the maximum of a sum or a product follows from the operands' maxima.
    """
    node = context.node
    max_indices = context.environment.max_indices
    if node.canonical_op == "Range":
        return context.get_values(1).ravel() - 1
    if node.canonical_op not in _INDEX_OPS or max_indices.keys().isdisjoint(node.inputs):
        return None
    if node.canonical_op not in ("Add", "Mul"):
        return max_indices.get(node.inputs[0])
    first = _get_operand_max(context, 0)
    second = _get_operand_max(context, 1)
    return first + second if node.canonical_op == "Add" else first * second


def _get_operand_max(context: InferenceContext, operand: int) -> Size:
    max_index = context.environment.max_indices.get(context.node.inputs[operand])
    if max_index is not None:
        return max_index
    values = context.get_values(operand)
    return values.reshape(-1, values.shape[-1]).max(axis=0)
