"""Propagating value constraints backward, from the operators that impose them to the graph's inputs.

The constraint on a tensor is the intersection, over all nodes that consume it, of two things:

- the *rule* for that operand (see `operator_rules`). For example, the operand of Log must be positive.
- the constraint on the node's output, mapped to the operand by the operator's *transfer function*. For example, if
  `x + 10` must be in 0..49, then `x` must be in -10..39.

Operators without a transfer function propagate nothing. In a transfer function, `constraint` is the constraint on the
node's output, and the return value is the constraint on the operand that `use` identifies.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...model.graph import TensorId
from ...model.op_categories import parse_op_types
from . import columns
from .operand_context import GraphContext, OperandUse, is_integer_type
from .operator_rules import apply_operator_rule
from .value_constraint import UNCONSTRAINED, ValueConstraint

type TransferFunction = Callable[[OperandUse, ValueConstraint], ValueConstraint]

_MAX_DEPTH = 100  # in operators from the input; keeps the recursion within Python's limit

# Ranges for the operands of arithmetic whose result is a tensor size.
_SIZE_FACTOR_RANGE = (0.5, 1.5)  # an input that is combined with a computed value must not change it much
_SIZE_TERM_RANGE = (2, 4)  # the sum or product of two inputs must be small, but greater than 1
# By (operator, operand): the difference or quotient of two inputs must be greater than 1 too.
_SIZE_TERM_RANGES = {("Sub", 0): (5, 8), ("Sub", 1): (0, 2), ("Div", 0): (5, 8), ("Div", 1): (1, 2)}


def _propagate_unchanged(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    return constraint


def _propagate_reordering(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    """Propagate through an operator that keeps values, or their range, but not their positions."""
    return constraint.merge_positional_constraints()


def _propagate_cast(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    if is_integer_type(use.cast_type) and (constraint.has_limits or constraint.boundary_values.fraction):
        return replace(constraint, is_integral=True)
    return constraint


def _propagate_rounding(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    """Round the range inward. With excluded values, require integers, since a fraction could round to one of them."""
    low = float(np.ceil(constraint.low))
    high = float(np.floor(constraint.high))
    return replace(constraint, low=low, high=high, is_integral=bool(constraint.excluded))


def _propagate_concat(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    """Return the operand's slice of `exact_values` (such as one size of a shape vector), or of the columns."""
    shapes = [use.context.find_static_shape(tensor_id) for tensor_id in use.node.inputs]
    lengths = [math.prod(shape) for shape in shapes if shape is not None and len(shape) <= 1]
    exact_values = constraint.exact_values
    if exact_values is not None and len(lengths) == len(shapes) and sum(lengths) == exact_values.size:
        start = sum(lengths[: use.operand_index])
        return replace(constraint, exact_values=exact_values.ravel()[start : start + lengths[use.operand_index]])
    if constraint.columns and (column_constraint := columns.propagate_concatenation(use, constraint)):
        return column_constraint
    return constraint.merge_positional_constraints()


def _are_operands_graph_inputs(use: OperandUse) -> bool:
    return all(use.find_source(tensor_id) in use.graph.inputs for tensor_id in use.node.inputs)


def _propagate_noninvertible(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    """Propagate through arithmetic that cannot be inverted, such as the product of two non-constant tensors.

    Only weak properties carry over to the operand: being small, being a mask, and being non-negative.
    """
    constraint = constraint.merge_columns()
    op_type = use.node.canonical_op
    if constraint.determines_size:
        low, high = _SIZE_FACTOR_RANGE
        if len(use.node.inputs) == 2 and _are_operands_graph_inputs(use):
            low, high = _SIZE_TERM_RANGES.get((op_type, use.operand_index), _SIZE_TERM_RANGE)
        return ValueConstraint(constraint.reason, low, high, determines_size=True, is_heuristic=True)
    if constraint.mask_value == 1 and op_type == "Mul" and _are_operands_graph_inputs(use):
        return (
            constraint.merge_positional_constraints()
        )  # a pairwise mask, computed as the outer product of per-position masks
    is_square = op_type == "Mul" and len(set(use.node.inputs)) == 1
    # In these cases, a non-negative operand is either unnecessary or insufficient.
    if op_type in ("Sub", "Exp", "Pow") or is_square or constraint.high < math.inf:
        return UNCONSTRAINED
    if constraint.low >= 0:
        return ValueConstraint(constraint.reason, low=constraint.low)
    if constraint.excluded == (0,) and op_type == "ReduceSum":
        # The sum is a divisor, as in a masked mean: non-negative terms that start with 1 cannot sum to 0.
        return ValueConstraint(constraint.reason, low=0, mask_value=1)
    return UNCONSTRAINED


def _propagate_arithmetic(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    """Invert Add, Sub, Mul or Div if it is an affine function of the operand."""
    op_type = use.node.canonical_op
    constant = use.get_constant(use.other_operand)
    if constant is None or (op_type == "Div" and use.operand_index == 1):
        return _propagate_noninvertible(use, constraint)
    constant = constant.astype(float)
    match op_type:
        case "Mul":
            return columns.invert_affine_by_column(constraint, factor=constant, offset=0)
        case "Div":
            reciprocal = 1 / np.where(constant, constant, np.inf)  # a zero divisor gives 0, which is not invertible
            return columns.invert_affine_by_column(constraint, factor=reciprocal, offset=0)
        case "Sub" if use.operand_index == 1:
            return columns.invert_affine_by_column(constraint, factor=-1, offset=constant)
        case "Sub":
            return columns.invert_affine_by_column(constraint, factor=1, offset=-constant)
        case _:
            return columns.invert_affine_by_column(constraint, factor=1, offset=constant)


def _propagate_scaler(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    """Invert `(x - offset) * scale`."""
    scale = np.array(use.get_attribute("scale", [1.0]))
    offset = np.array(use.get_attribute("offset", [0.0]))
    return columns.invert_affine_by_column(constraint, factor=scale, offset=-offset * scale)


def _is_index_wraparound(use: OperandUse) -> bool:
    """Return True if the node is `Where(x < 0, ..., x)`, which exporters emit to support negative indices."""
    comparison = use.graph.producers.get(use.node.inputs[0])
    if comparison is None or comparison.canonical_op != "Less":
        return False
    threshold = use.graph.get_constant(comparison.inputs[1])
    return threshold is not None and not threshold.any() and use.node.inputs[2] == comparison.inputs[0]


def _propagate_where(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    if _is_index_wraparound(use):
        # Operand 1, `x + size`, is selected only for negative indices, and none are generated.
        return constraint if use.operand_index == 2 else UNCONSTRAINED
    return constraint.merge_positional_constraints()


def _propagate_tokenizer(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    """Turn the boundary values of the tokens into the vocabulary of the text."""
    return ValueConstraint(boundary_values=replace(constraint.merge_columns().boundary_values, is_vocabulary=True))


def _propagate_sum(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    """Treat integers whose sum is a length or an index as a mask, which is all ones if the sum must be its length."""
    shape = use.context.find_static_shape(use.tensor_id)
    if shape and constraint.low == constraint.high == shape[-1]:
        return ValueConstraint(constraint.reason, 1, 1, is_integral=True)
    if constraint.is_bounded and not constraint.determines_size and is_integer_type(use.get_source_dtype()):
        reason = f"a mask summed by {use.node}"
        return ValueConstraint(reason, 0, 1, is_integral=True, mask_value=1, is_heuristic=True)
    return _propagate_noninvertible(use, constraint)


def _propagate_equal(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    """Treat `x` as a mask if `x == 0` or `x == 1` is one.

    The result is heuristic, because `x` may also be token ids that are compared with the padding id.
    """
    constant = use.get_constant(use.other_operand)
    if constraint.mask_value is None or constant is None or constant.size != 1 or constant.item() not in (0, 1):
        return UNCONSTRAINED
    mask_value = float(constraint.mask_value == constant.item())
    return replace(constraint.merge_positional_constraints(), mask_value=mask_value, is_heuristic=True)


def _propagate_matmul(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    """Propagate a non-negative lower bound through a product with non-negative weights, such as a mel filter bank."""
    constraint = constraint.merge_columns()
    if constraint.determines_size or constraint.low < 0 or constraint.high < math.inf:
        return UNCONSTRAINED
    weights_id = use.find_source(use.node.inputs[use.other_operand], extra_ops=("Transpose", "DequantizeLinear"))
    weights = use.graph.load_constant(weights_id)
    quantization = use.graph.get_value(weights_id).quantization
    zero_point = np.max(quantization.zero_point) if quantization else 0
    if weights is None or not (weights >= zero_point).all():
        return UNCONSTRAINED
    return _propagate_noninvertible(use, constraint)


def _get_clamp_range(use: OperandUse) -> tuple[float, float]:
    """Return the output range that Clip, Max, Min or Relu enforces. A bound that is not constant is infinite."""
    low = None
    high = None
    match use.node.canonical_op:
        case "Clip":
            low = use.get_attribute("min", use.get_constant(1))
            high = use.get_attribute("max", use.get_constant(2))
        case "Max" if use.operand_index < 2:
            low = use.get_constant(use.other_operand)
        case "Min" if use.operand_index < 2:
            high = use.get_constant(use.other_operand)
        case "Relu":
            low = 0
    return -math.inf if low is None else np.min(low), math.inf if high is None else np.max(high)


def _propagate_clamp(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    """Remove the bounds of `constraint` that the operator already enforces."""
    clamp_low, clamp_high = _get_clamp_range(use)
    if constraint.determines_size and clamp_high > constraint.high:
        return constraint.merge_positional_constraints()
    # A rule approximates "positive" by a small lower bound, which a smaller positive epsilon satisfies as well.
    is_epsilon = 0 < clamp_low < constraint.low < 1
    relaxed = replace(
        constraint.merge_positional_constraints(),
        low=-math.inf if clamp_low >= constraint.low or is_epsilon else constraint.low,
        high=math.inf if clamp_high <= constraint.high else constraint.high,
        excluded=tuple(value for value in constraint.excluded if clamp_low <= value <= clamp_high),
    )
    if clamp_low in relaxed.excluded:  # every smaller value would be clamped to the excluded one
        return replace(relaxed, low=float(clamp_low))
    if relaxed.restricts_range:
        return relaxed
    return ValueConstraint(boundary_values=relaxed.boundary_values, quantized_range=relaxed.quantized_range)


def _propagate_abs(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint:
    """Mirror the range, or else the boundary values, around 0."""
    has_upper_bound = constraint.high < math.inf
    if constraint.low > 0 and has_upper_bound:  # the mirrored range would be two intervals, so keep the positive one
        return constraint
    excluded = (0,) if constraint.low > 0 else constraint.excluded
    if excluded or has_upper_bound:
        return replace(constraint.merge_positional_constraints(), low=-constraint.high, excluded=excluded)
    boundary_values = constraint.boundary_values
    return ValueConstraint(boundary_values=boundary_values | boundary_values.invert_affine(-1, 0))


_FIRST_OPERAND = range(1)
_BOTH_OPERANDS = range(2)
_ALL_OPERANDS = range(1024)

# Each row: operator types, operand indices, transfer function.
_TRANSFER_TABLE: list[tuple[str, range, TransferFunction]] = [
    ("Identity CastLike QuantizeLinear DequantizeLinear Dropout", _FIRST_OPERAND, _propagate_unchanged),
    ("Reshape Flatten Squeeze Unsqueeze", _FIRST_OPERAND, _propagate_unchanged),
    ("Imputer StringNormalizer OptionalGetElement", _FIRST_OPERAND, _propagate_unchanged),
    ("Tokenizer StringSplit", _FIRST_OPERAND, _propagate_tokenizer),
    ("Scaler", _FIRST_OPERAND, _propagate_scaler),
    ("Cast", _FIRST_OPERAND, _propagate_cast),
    ("Floor Ceil Round", _FIRST_OPERAND, _propagate_rounding),
    ("Transpose Expand Tile Pad GatherElements GatherND Compress Trilu", _FIRST_OPERAND, _propagate_reordering),
    ("SequenceAt ConcatFromSequence REVERSE_V2 Unique TopK", _FIRST_OPERAND, _propagate_reordering),
    ("ReduceMax ReduceMin ReduceMean MaxPool AveragePool", _FIRST_OPERAND, _propagate_reordering),
    ("Where", range(1, 3), _propagate_where),
    ("And", _BOTH_OPERANDS, _propagate_reordering),
    ("Equal", _BOTH_OPERANDS, _propagate_equal),
    ("Concat", _ALL_OPERANDS, _propagate_concat),
    ("Add Sub Mul Div", _BOTH_OPERANDS, _propagate_arithmetic),
    ("Neg", _FIRST_OPERAND, lambda use, constraint: constraint.invert_affine(-1, 0)),
    ("Not", _FIRST_OPERAND, lambda use, constraint: constraint.invert_affine(-1, 1)),
    ("Abs", _FIRST_OPERAND, _propagate_abs),
    ("Clip Relu", _FIRST_OPERAND, _propagate_clamp),
    ("Max Min", _ALL_OPERANDS, _propagate_clamp),
    ("ReduceSum CumSum", _FIRST_OPERAND, _propagate_sum),
    ("Exp Pow", _FIRST_OPERAND, _propagate_noninvertible),
    ("Sum", _ALL_OPERANDS, _propagate_noninvertible),
    ("MatMul Gemm", _BOTH_OPERANDS, _propagate_matmul),
    ("Conv FULLY_CONNECTED", _FIRST_OPERAND, _propagate_matmul),
]
_TRANSFER_FUNCTIONS = {
    op_type: (operands, function) for op_types, operands, function in _TRANSFER_TABLE for op_type in op_types.split()
}

# Operators that output a part of their first operand. `columns.propagate_selection` handles them.
_SELECTION_OPS = parse_op_types("Slice SLICE Split Gather ArrayFeatureExtractor")
# Operators that leave every value in its column, so their transfer function is applied to each column.
_ELEMENTWISE_OPS = parse_op_types("""
    Identity Cast CastLike QuantizeLinear DequantizeLinear Dropout Imputer Floor Ceil Round Neg Not Abs Clip Relu
""")
# Operators whose transfer function handles per-column constraints itself.
_COLUMN_AWARE_OPS = parse_op_types("Add Sub Mul Div Scaler Concat Where")


def _list_propagated_outputs(use: OperandUse) -> tuple[TensorId, ...]:
    """Return the outputs of the node whose constraints propagate to this operand."""
    op_type = use.node.canonical_op
    if op_type in _SELECTION_OPS:
        operands = _FIRST_OPERAND
    elif op_type in _TRANSFER_FUNCTIONS:
        operands, _ = _TRANSFER_FUNCTIONS[op_type]
    else:
        return ()
    if use.operand_index not in operands:
        return ()
    # Except for Split, further outputs are indices, as in TopK and MaxPool.
    return use.node.outputs if op_type == "Split" else use.node.outputs[:1]


def _apply_transfer_function(use: OperandUse, constraint: ValueConstraint, output_id: TensorId) -> ValueConstraint:
    """Return the constraint on the operand, given `constraint` on the node's output `output_id`."""
    op_type = use.node.canonical_op
    if op_type in _SELECTION_OPS:
        return columns.propagate_selection(use, constraint, output_id)
    _, propagate = _TRANSFER_FUNCTIONS[op_type]
    if not constraint.columns or op_type in _COLUMN_AWARE_OPS:
        return propagate(use, constraint)
    if op_type in _ELEMENTWISE_OPS or (propagate is _propagate_unchanged and columns.is_width_preserved(use)):
        operand_columns = {index: propagate(use, column) for index, column in constraint.columns.items()}
        return propagate(use, constraint.drop_columns()) & ValueConstraint(columns=operand_columns)
    return propagate(use, constraint.merge_columns())


class ConstraintAnalyzer:
    """Computes and caches the constraints on the tensors of one graph.

    `get_external_constraint` returns the constraint that the later models of a pipeline impose on a graph output.
    """

    def __init__(self, context: GraphContext, get_external_constraint: Callable[[TensorId], ValueConstraint]) -> None:
        self.context = context
        self._get_external_constraint = get_external_constraint
        self._constraints: dict[TensorId, ValueConstraint] = {}

    def compute_constraint(self, tensor_id: TensorId, depth: int = 0) -> ValueConstraint:
        """Return the constraint that all direct and indirect consumers impose on `tensor_id`."""
        if tensor_id in self._constraints:
            return self._constraints[tensor_id]
        if tensor_id is None or depth > _MAX_DEPTH:
            return UNCONSTRAINED
        self._constraints[tensor_id] = UNCONSTRAINED  # ends the recursion if a loop body leads back to this tensor
        graph = self.context.graph
        constraint = self._get_external_constraint(tensor_id)
        for target_id in graph.subgraph_edges.get(tensor_id, ()):
            constraint &= self.compute_constraint(target_id, depth + 1)
        for node, operand in graph.consumers.get(tensor_id, ()):
            use = OperandUse(self.context, node, operand)
            constraint &= apply_operator_rule(use)
            for output_id in _list_propagated_outputs(use):
                output_constraint = self.compute_constraint(output_id, depth + 1)
                if not output_constraint.is_unconstrained:
                    constraint &= _apply_transfer_function(use, output_constraint, output_id)
        self._constraints[tensor_id] = constraint
        return constraint
