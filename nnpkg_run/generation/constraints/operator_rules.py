"""The constraint that each operator imposes on each of its operands, from the ONNX and LiteRT specifications.

A *rule* is a function that takes an `OperandUse` and returns the `ValueConstraint` on that operand. `_RULE_TABLE` lists
the rules by canonical operator type, which is the ONNX name if there is an equivalent ONNX operator, so one row serves
ONNX, tflite and circle. A `_make_*_rule` function returns a rule, and an `_infer_*_constraint` function is one. The
reason that a report prints is usually the rule's `description`, followed by the node.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...model.graph import TensorId
from ...model.op_categories import parse_op_types
from ...model.output_analysis import is_probability
from ...tensor.dtypes import DType
from ..shapes.inference_context import UnknownShapeError
from . import boundary_values, shape_operands
from .operand_context import OperandUse, Rule
from .shape_operands import MAX_FREE_SIZE, make_coordinate_rule, make_exact_rule, make_shape_rule
from .value_constraint import UNCONSTRAINED, ValueConstraint

MIN_NONZERO_MAGNITUDE = 0.01  # for a float that must not be 0; keeps its reciprocal and logarithm moderate
_MAX_MASK_BIAS = -1e4  # a constant at or below this is a bias that removes masked positions from a softmax
_MAX_EXPONENT = 4  # with a base up to 4, powers fit even in float16
_MAX_EXP_ARGUMENT = 80  # exp() overflows float32 above 88.7
_MAX_EXP_ARGUMENT_FLOAT16 = 10  # and float16 above 11.09
_PROBABILITY_THRESHOLD_RANGE = (0.01, 0.6)  # low enough that some scores exceed the threshold
_MAX_RANGE_START = 3  # if Range's start and limit are both inputs, the start is at most this and the limit is above it
# Operators whose shape-dependent operand is a length, which starts at 1, and not an index, which starts at 0.
_LENGTH_OPS = parse_op_types("TopK RNN GRU LSTM ReverseSequence Attention STFT")


def _make_range_constraint(
    use: OperandUse, low: float, high: float = math.inf, description: str = "the domain of"
) -> ValueConstraint:
    return ValueConstraint(f"{description} {use.node}", low, high)


def _make_count_constraint(use: OperandUse, low: int, high: int, description: str = "a size for") -> ValueConstraint:
    return ValueConstraint(f"{description} {use.node}", low, high, is_integral=True, determines_size=True)


def _make_index_constraint(use: OperandUse, data_operand: int, axis: int) -> ValueConstraint:
    """Return the constraint on an index along `axis` of `data_operand`."""
    max_index = max(use.get_dim(data_operand, axis) - 1, 0)
    description = f"indices into axis {axis} of" if axis else "indices into"
    return ValueConstraint(f"{description} {use.format_name(data_operand)}", 0, max_index, is_integral=True)


def _make_length_constraint(use: OperandUse, data_operand: int, axis: int) -> ValueConstraint:
    """Return the constraint on a length from 1 to the size of `data_operand` along `axis`."""
    max_length = max(use.get_dim(data_operand, axis), 1)
    return ValueConstraint(f"a length within {use.format_name(data_operand)}", 1, max_length, is_integral=True)


def _make_mask_constraint(use: OperandUse, mask_value: float = 1) -> ValueConstraint:
    """Return the constraint on a mask of 0 and 1, in which `mask_value` keeps a position."""
    return ValueConstraint(f"a mask for {use.node}", 0, 1, is_integral=True, mask_value=mask_value)


def _make_range_rule(low: float, high: float = math.inf, description: str = "the domain of") -> Rule:
    return lambda use: _make_range_constraint(use, low, high, description)


def _make_count_rule(low: int, high: int, description: str = "a size for") -> Rule:
    return lambda use: _make_count_constraint(use, low, high, description)


def _make_index_rule(data_operand: int, axis: int = 0, axis_attribute: str = "") -> Rule:
    """Return a rule for an index into `data_operand`. The node's `axis_attribute`, if present, overrides `axis`."""
    return lambda use: _make_index_constraint(use, data_operand, use.get_attribute(axis_attribute, axis))


def _make_length_rule(data_operand: int, axis: int = 0, axis_attribute: str = "") -> Rule:
    """Return a rule for a length within `data_operand`. The node's `axis_attribute`, if present, overrides `axis`."""
    return lambda use: _make_length_constraint(use, data_operand, use.get_attribute(axis_attribute, axis))


def _make_class_index_rule(count_operand: int) -> Rule:
    """Return a rule for an index that is less than the value of `count_operand`."""

    def infer_class_index_constraint(use: OperandUse) -> ValueConstraint:
        constant = use.get_constant(count_operand)
        class_count = MAX_FREE_SIZE if constant is None else int(constant.max())  # a generated count is at least this
        return ValueConstraint(f"an index for {use.node}", 0, class_count - 1, is_integral=True)

    return infer_class_index_constraint


# Domains of mathematical functions


def _infer_divisor_constraint(use: OperandUse) -> ValueConstraint:
    return ValueConstraint(f"a divisor in {use.node}", excluded=(0,))


def _infer_pow_base_constraint(use: OperandUse) -> ValueConstraint:
    exponent = use.get_constant(1)
    if exponent is None:  # positive, and close enough to 1 for any generated exponent
        return _make_range_constraint(use, 0.25, 4.0)
    has_negative_exponent = (exponent < 0).any()
    has_fractional_exponent = (exponent % 1).any()
    if has_fractional_exponent:
        return _make_range_constraint(use, MIN_NONZERO_MAGNITUDE if has_negative_exponent else 0)
    return _infer_divisor_constraint(use) if has_negative_exponent else UNCONSTRAINED


def _infer_pow_exponent_constraint(use: OperandUse) -> ValueConstraint:
    """Allow negative exponents only for non-zero float bases, and fractional ones only for non-negative bases."""
    base = use.get_constant(0)
    dtype = use.get_dtype(0)
    is_float_base = dtype is None or dtype.kind == "f"
    has_zero_base = base is not None and not base.all()
    has_negative_base = base is not None and bool((base < 0).any())
    low = -_MAX_EXPONENT if is_float_base and not has_zero_base else 0
    return ValueConstraint(f"an exponent for {use.node}", low, _MAX_EXPONENT, is_integral=has_negative_base)


def _infer_exp_argument_constraint(use: OperandUse) -> ValueConstraint:
    high = _MAX_EXP_ARGUMENT_FLOAT16 if use.get_dtype(0) is DType.FLOAT16 else _MAX_EXP_ARGUMENT
    return _make_range_constraint(use, -math.inf, high, "no overflow in")


def _infer_shift_amount_constraint(use: OperandUse) -> ValueConstraint:
    dtype = use.get_dtype(0)
    bit_count = 8 * dtype.itemsize if dtype else 8
    return _make_range_constraint(use, 0, bit_count - 1, "a shift for")


def _infer_signed_integer_constraint(use: OperandUse) -> ValueConstraint:
    """Exclude negative integers: a loop may use its integers as counts, and a BitCast turns -1 into NaN."""
    dtype = use.get_dtype(use.operand_index)
    if dtype and dtype.kind == "i":
        return _make_range_constraint(use, 0, description="non-negative for")
    return UNCONSTRAINED


# Masks


def _is_mask_bias(use: OperandUse, operand: int) -> bool:
    """Return True if `operand` is a large negative constant, such as -1e9 or -inf."""
    values = use.get_constant(operand)
    if values is None or values.dtype.kind != "f" or values.size != 1:
        return False
    return float(values.item()) <= _MAX_MASK_BIAS


def _infer_mul_operand_constraint(use: OperandUse) -> ValueConstraint:
    """Treat `x` in `x * -1e9` as a mask in which 0 keeps a position."""
    return _make_mask_constraint(use, mask_value=0) if _is_mask_bias(use, use.other_operand) else UNCONSTRAINED


def _infer_where_condition_constraint(use: OperandUse) -> ValueConstraint:
    """Treat the condition as a mask if either alternative is a mask bias."""
    if _is_mask_bias(use, 1):
        return _make_mask_constraint(use, mask_value=0)
    if _is_mask_bias(use, 2):
        return _make_mask_constraint(use, mask_value=1)
    return UNCONSTRAINED


def _infer_cast_input_constraint(use: OperandUse) -> ValueConstraint:
    """Guess that a tensor that is cast to bool is a mask."""
    if use.cast_type is DType.BOOL:
        return replace(_make_mask_constraint(use), is_heuristic=True)
    return UNCONSTRAINED


def _infer_attention_mask_constraint(use: OperandUse) -> ValueConstraint:
    dtype = use.get_dtype(use.operand_index)
    is_additive_bias = dtype is not None and dtype.kind == "f"
    return UNCONSTRAINED if is_additive_bias else _make_mask_constraint(use)


def _infer_lengths_or_mask_constraint(use: OperandUse) -> ValueConstraint:
    """Constrain the operand of onnxruntime's attention operators that is a mask, or sequence lengths if it is 1-D."""
    shape = use.context.infer_shape(use.tensor_id)
    if shape is None or len(shape) > 1:
        return _make_mask_constraint(use)
    key_operand = 1 if use.node.op == "MultiHeadAttention" else 0
    return _make_length_constraint(use, key_operand, axis=-2)


# Counts and lengths


def _infer_range_start_constraint(use: OperandUse) -> ValueConstraint:
    limit = use.get_constant(1)
    high = _MAX_RANGE_START if limit is None else float(limit.item()) - 1
    return _make_range_constraint(use, min(0, high), high, "the start of")


def _infer_range_limit_constraint(use: OperandUse) -> ValueConstraint:
    """Return limits for which Range outputs at least one element, and only a few."""
    constant_start = use.get_constant(0)
    constant_step = use.get_constant(2)
    start = _MAX_RANGE_START if constant_start is None else float(constant_start.item())
    step = 1 if constant_step is None else float(constant_step.item())
    low, high = sorted((start + step, start + 2 * MAX_FREE_SIZE * step))
    return ValueConstraint(f"the length of {use.node}", low, high, determines_size=True)


def _infer_loop_comparison_constraint(use: OperandUse) -> ValueConstraint:
    """Keep a loop short, by bounding its limit or by starting its counter close to a constant limit."""
    description = "few iterations of the loop at"
    constant = use.get_constant(use.other_operand)
    if constant is None:
        return _make_count_constraint(use, 1, MAX_FREE_SIZE, description)
    limit = float(constant.flat[0])
    counts_up = use.node.canonical_op.startswith("Less") == (use.operand_index == 0)
    if counts_up:
        low = max(limit - MAX_FREE_SIZE, min(0, limit - 1))  # negative only if the loop would not run otherwise
        return _make_range_constraint(use, low, limit, description)
    return _make_range_constraint(use, limit, limit + MAX_FREE_SIZE, description)


def _is_arange(use: OperandUse, tensor_id: TensorId) -> bool:
    """Return True if the tensor comes from a Range node, or from the constant [0, 1, 2, ...]."""
    source_id = use.find_source(tensor_id, extra_ops=["Slice"])
    producer = use.graph.producers.get(source_id)
    if producer and producer.canonical_op == "Range":
        return True
    values = use.graph.get_constant(source_id)
    return values is not None and values.size > 2 and np.array_equal(values.ravel(), np.arange(values.size))


def _infer_mask_length_constraint(use: OperandUse) -> ValueConstraint:
    """Constrain `length` in `arange(n) < length` to 1..n.

    If the positions are not constant, guess that n is the smallest dynamic input dimension other than the batch.
    """
    positions = use.get_constant(use.other_operand)
    dynamic_sizes = []
    for tensor_id, shape in use.context.input_shapes.items():
        declared_shape = use.context.get_declared_shape(tensor_id) or ()
        dynamic_sizes += [size for size, dim in zip(shape[1:], declared_shape[1:]) if not isinstance(dim, int)]
    max_length = min(dynamic_sizes, default=MAX_FREE_SIZE) if positions is None else positions.size
    return replace(_make_count_constraint(use, 1, max_length, "a length for the mask of"), is_heuristic=True)


def _infer_comparison_constraint(use: OperandUse) -> ValueConstraint:
    """Constrain an operand of Less or Greater, according to what it is compared with."""
    if use.node in use.graph.loop_condition_nodes:
        return _infer_loop_comparison_constraint(use)
    other_id = use.node.inputs[use.other_operand]
    if is_probability(use.graph, other_id):
        low, high = _PROBABILITY_THRESHOLD_RANGE
        return ValueConstraint(f"a threshold for {use.node}", low, high, is_heuristic=True)
    if _is_arange(use, other_id):
        return _infer_mask_length_constraint(use)
    return boundary_values.find_compared_constants(use)


def _infer_sequence_lengths_constraint(use: OperandUse) -> ValueConstraint:
    """Constrain the lengths of ReverseSequence. ONNX names its axis `time_axis`, and tflite `seqDim`."""
    return _make_length_constraint(use, 0, axis=use.get_attribute("time_axis", use.get_attribute("seqDim", 0)))


def _infer_stft_frame_length_constraint(use: OperandUse) -> ValueConstraint:
    """Return the length of the window (operand 2) if there is one, or else up to half the signal length."""
    if use.has_operand(2):
        window_length = use.get_dim(2, 0)
        return _make_count_constraint(use, window_length, window_length)
    return _make_count_constraint(use, 2, max(use.get_dim(0, 1) // 2, 2))


def _make_total_length_rule(offset: int) -> Rule:
    """Return a rule for an operand of GroupQueryAttention that must equal past length + new length + `offset`."""

    def infer_total_length_constraint(use: OperandUse) -> ValueConstraint:
        new_length = use.get_dim(0, 1)
        past_length = use.get_dim(3, 2) if use.has_operand(3) else 0
        value = past_length + new_length + offset
        return ValueConstraint(f"the total sequence length of {use.node}", value, value, is_integral=True)

    return infer_total_length_constraint


# Indices and offsets


def _infer_loss_labels_constraint(use: OperandUse) -> ValueConstraint:
    """Return class indices, of which the first is not `ignore_index`: a mean over only ignored labels is NaN."""
    constraint = _make_index_constraint(use, 0, axis=1)
    ignore_index = use.get_attribute("ignore_index")
    if ignore_index is None:
        return constraint
    return replace(constraint, mask_value=float(ignore_index == 0))


def _infer_cache_offset_constraint(use: OperandUse) -> ValueConstraint:
    """Return the offsets at which the update of TensorScatter (operand 1) fits within the cache (operand 0)."""
    axis = use.get_attribute("axis", -2)
    max_offset = use.get_dim(0, axis) - use.get_dim(1, axis)
    return ValueConstraint(f"an offset into {use.format_name(0)}", 0, max_offset, is_integral=True)


def _get_sliced_axis_size(use: OperandUse) -> int:
    axes = use.get_constant(3)
    return use.get_dim(0, 0 if axes is None else int(axes.flat[0]))


def _is_gathered_in_loop(use: OperandUse) -> bool:
    """Return True if the node is in a subgraph and the operand is `offsets[i]`, for a non-constant `i`."""
    producer = use.graph.producers.get(use.find_source(use.tensor_id))
    if not use.node.is_nested or producer is None or producer.canonical_op != "Gather":
        return False
    return use.graph.get_constant(producer.inputs[1]) is None


def _find_window_length(use: OperandUse) -> float | None:
    """Return `length` if the Slice node is `data[start : start + length]` and `length` is known, or else None."""
    start_id = use.find_source(use.node.inputs[1])
    end_producer = use.graph.producers.get(use.find_source(use.node.get_input(2)))
    if end_producer is None or end_producer.canonical_op != "Add":
        return None
    term_ids = [use.find_source(tensor_id) for tensor_id in end_producer.inputs]
    if start_id not in term_ids:
        return None
    return use.context.get_scalar(term_ids[1 - term_ids.index(start_id)])


def _infer_slice_bound_constraint(use: OperandUse) -> ValueConstraint:
    """Constrain the starts (operand 1) or the ends (operand 2) of Slice."""
    if _is_gathered_in_loop(use):
        # An exported EmbeddingBag loops over `data[offsets[i] : offsets[i + 1]]`, so the offsets ascend from 0.
        max_index = max(_get_sliced_axis_size(use) - 1, 0)
        reason = f"offsets into {use.format_name(0)}"
        return ValueConstraint(reason, 0, max_index, is_integral=True, mask_value=0, is_sorted=True)
    is_start = use.operand_index == 1
    window_length = _find_window_length(use)
    if window_length is None:
        return _SLICE_RULE(use) if is_start else _SLICE_END_RULE(use)
    max_start = max(_get_sliced_axis_size(use) - window_length, 0)
    if is_start:
        return ValueConstraint(f"an offset into {use.format_name(0)}", 0, max_start, is_integral=True)
    return UNCONSTRAINED  # the end follows from the start


def _infer_rotary_positions_constraint(use: OperandUse) -> ValueConstraint:
    """Return indices into the cosine cache (operand 2). Below rank 2, the operand is the first position only."""
    is_start_position = len(use.get_shape(1)) < 2
    position_count = use.get_dim(0, -2) if is_start_position else 1
    max_position = use.get_dim(2, 0) - position_count
    return ValueConstraint(f"indices into {use.format_name(2)}", 0, max_position, is_integral=True)


def _infer_start_position_constraint(use: OperandUse) -> ValueConstraint:
    """Return indices into the cosine cache (operand 7). GroupQueryAttention counts up from the first position id."""
    max_position = use.get_dim(7, 0) - use.get_dim(0, 1)
    return ValueConstraint(f"indices into {use.format_name(7)}", 0, max_position, is_integral=True)


def _infer_roi_boxes_constraint(use: OperandUse) -> ValueConstraint:
    """Return columns for left, top, right and bottom, with the two corners on opposite sides of the image center."""
    spatial_scale = use.get_attribute("spatial_scale", 1.0)
    height = use.get_dim(0, 2) / spatial_scale
    width = use.get_dim(0, 3) / spatial_scale
    ranges = [(0, width / 2), (0, height / 2), (width / 2, width), (height / 2, height)]
    columns = {index: _make_range_constraint(use, low, high, "a box for") for index, (low, high) in enumerate(ranges)}
    return ValueConstraint(columns=columns)


def _infer_unpool_indices_constraint(use: OperandUse) -> ValueConstraint:
    """Return flat indices into the output of MaxUnpool, whose axes are at least as long as the input and kernel."""
    shape = use.get_shape(0)
    min_spatial_sizes = map(max, shape[2:], use.get_attribute("kernel_shape"))
    min_output_size = math.prod(shape[:2]) * math.prod(min_spatial_sizes)
    return _make_range_constraint(use, 0, min_output_size - 1, "an index for")


def _get_scatter_output_shape(use: OperandUse) -> tuple[int, ...]:
    """Return the output shape of tflite's SCATTER_ND, or () if it is unknown."""
    shape = use.get_constant(2)
    if shape is not None:
        return tuple(shape.tolist())
    return use.declared_output_shape or ()


def _infer_roi_or_scales_constraint(use: OperandUse) -> ValueConstraint:
    """Constrain the region of interest. In opset 10, Resize has only two operands, and this one holds the scales."""
    has_roi = use.has_operand(2) or use.has_operand(3)
    return _ROI_RULE(use) if has_roi else _RESIZE_SCALES_RULE(use)


_QUANTIZATION_SCALE_RULE = _make_range_rule(MIN_NONZERO_MAGNITUDE, 1, "a scale for")
_UNIT_INTERVAL_RULE = _make_range_rule(0, 1)
_AXES_RULE = make_exact_rule("axes for", shape_operands.choose_axes)
_ROI_RULE = make_exact_rule("a region for", shape_operands.choose_resize_roi, 0.0, 1.0)
_RESIZE_SCALES_RULE = make_exact_rule("scales for", shape_operands.choose_resize_scales, 1.0, 2.0, determines_size=True)
_SLICE_RULE = make_exact_rule("a slice for", shape_operands.choose_slice_operand)
_SLICE_END_RULE = make_exact_rule(
    "a slice for", shape_operands.choose_slice_operand, 1, MAX_FREE_SIZE, determines_size=True
)
_TFLITE_SLICE_SIZE_RULE = make_exact_rule(
    "a slice for", shape_operands.choose_tflite_slice_operand, 1, 1, determines_size=True
)
_REDUCTION_OPS = "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum"
_SEGMENT_OPS = "UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN"

# Each row: operator types, operand indices, rule.
_RULE_TABLE: list[tuple[str, Sequence[int], Rule]] = [
    # Domains
    ("Log ReduceLogSum", [0], _make_range_rule(MIN_NONZERO_MAGNITUDE)),
    ("Sqrt", [0], _make_range_rule(0)),
    ("Acos Asin", [0], _make_range_rule(-1, 1)),
    ("Atanh", [0], _make_range_rule(-0.99, 0.99)),
    ("Acosh", [0], _make_range_rule(1)),
    ("Exp Sinh Cosh", [0], _infer_exp_argument_constraint),
    ("ReduceProd CumProd", [0], _make_range_rule(-2, 2, "no overflow in")),
    ("Div Mod", [1], _infer_divisor_constraint),
    ("Reciprocal", [0], _infer_divisor_constraint),
    ("Pow", [0], _infer_pow_base_constraint),
    ("Pow", [1], _infer_pow_exponent_constraint),
    ("BitShift", [1], _infer_shift_amount_constraint),
    ("BitCast BITCAST", [0], _infer_signed_integer_constraint),
    ("Clip", [1], _make_range_rule(-math.inf, 0, "the lower bound of")),
    ("Clip", [2], _make_range_rule(MIN_NONZERO_MAGNITUDE, math.inf, "the upper bound of")),
    ("BatchNormalization", [4], _make_range_rule(MIN_NONZERO_MAGNITUDE, description="a variance for")),
    ("Bernoulli", [0], _UNIT_INTERVAL_RULE),
    ("Dropout", [1], _make_range_rule(0, 0.9)),
    ("NonMaxSuppression", [3], _UNIT_INTERVAL_RULE),
    ("LinearAttention", [4], _make_range_rule(-4, 0, "a decay for")),
    ("LinearAttention", [5], _UNIT_INTERVAL_RULE),
    (
        "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
        [2],
        _make_range_rule(MIN_NONZERO_MAGNITUDE, description="weights for"),
    ),
    ("QuantizeLinear DequantizeLinear", [1], _QUANTIZATION_SCALE_RULE),
    ("QLinearConv QLinearMatMul QLinearAdd QLinearMul", [1, 4, 6], _QUANTIZATION_SCALE_RULE),
    # Boundary values
    ("Equal NOT_EQUAL", [0, 1], boundary_values.find_compared_constants),
    ("Min Max", [0, 1], boundary_values.find_clamp_limits),
    ("Clip", [0], boundary_values.find_clamp_limits),
    ("Sub CDist", [0, 1], boundary_values.find_subtracted_centers),
    ("Imputer", [0], boundary_values.find_missing_value),
    ("SVMClassifier SVMRegressor", [0], boundary_values.find_support_vectors),
    ("Binarizer", [0], boundary_values.find_binarizer_threshold),
    ("OneHotEncoder LabelEncoder CategoryMapper TfIdfVectorizer", [0], boundary_values.find_encoder_keys),
    ("TreeEnsembleClassifier TreeEnsembleRegressor TreeEnsemble", [0], boundary_values.find_tree_splits),
    ("Scaler", [0], boundary_values.find_scaler_means),
    ("QuantizeLinear", [0], boundary_values.find_quantized_range),
    # Indices
    ("Gather GatherElements Scatter ScatterElements", [1], _make_index_rule(data_operand=0, axis_attribute="axis")),
    ("GatherBlockQuantized", [1], _make_index_rule(data_operand=0, axis_attribute="gather_axis")),
    ("ArrayFeatureExtractor", [1], _make_index_rule(data_operand=0, axis=-1)),
    ("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", [1], _infer_loss_labels_constraint),
    ("RotaryEmbedding", [3], _make_index_rule(data_operand=1)),
    ("com.microsoft.RotaryEmbedding", [1], _infer_rotary_positions_constraint),
    ("com.microsoft.GroupQueryAttention", [9], _infer_start_position_constraint),
    ("RoiAlign", [1], _infer_roi_boxes_constraint),
    ("RoiAlign", [2], _make_index_rule(data_operand=0)),
    ("SequenceAt", [1], _make_index_rule(data_operand=0)),
    ("EmbedLayerNormalization QEmbedLayerNormalization", [0], _make_index_rule(data_operand=2)),
    ("EmbedLayerNormalization QEmbedLayerNormalization", [1], _make_index_rule(data_operand=4)),
    ("EmbedLayerNormalization", [8], _make_index_rule(data_operand=3)),
    ("GatherND ScatterND", [1], make_coordinate_rule(lambda use: use.get_shape(0))),
    ("SCATTER_ND", [0], make_coordinate_rule(_get_scatter_output_shape)),
    ("TensorScatter", [2], _infer_cache_offset_constraint),
    ("DYNAMIC_UPDATE_SLICE", [2], make_exact_rule("an offset for", shape_operands.choose_update_offsets)),
    ("MaxUnpool", [1], _infer_unpool_indices_constraint),
    ("OneHot", [0], _make_class_index_rule(count_operand=1)),
    (_SEGMENT_OPS, [1], _make_class_index_rule(count_operand=2)),
    ("SEGMENT_SUM", [1], make_exact_rule("segments for", shape_operands.choose_segment_ids)),
    # Counts and lengths
    ("TopK", [1], _make_length_rule(data_operand=0, axis=-1, axis_attribute="axis")),
    ("RNN GRU LSTM", [4], _make_length_rule(data_operand=0, axis_attribute="layout")),
    ("ReverseSequence", [1], _infer_sequence_lengths_constraint),
    ("Attention", [6], _make_length_rule(data_operand=1, axis=-2)),
    ("com.microsoft.GroupQueryAttention", [5], _make_total_length_rule(offset=-1)),
    ("com.microsoft.GroupQueryAttention", [6], _make_total_length_rule(offset=0)),
    ("Less LessOrEqual Greater GreaterOrEqual", [0, 1], _infer_comparison_constraint),
    ("Loop", [0], _make_count_rule(1, MAX_FREE_SIZE, "few iterations of")),
    ("Loop", range(2, 64), _infer_signed_integer_constraint),
    ("WHILE", range(64), _infer_signed_integer_constraint),
    ("Range", [0], _infer_range_start_constraint),
    ("Range", [1], _infer_range_limit_constraint),
    ("Range", [2], _make_range_rule(1, 3, "the step of")),
    ("OneHot", [1], _make_count_rule(MAX_FREE_SIZE, 2 * MAX_FREE_SIZE)),
    (_SEGMENT_OPS, [2], _make_count_rule(MAX_FREE_SIZE, MAX_FREE_SIZE)),
    ("NonMaxSuppression", [2], _make_count_rule(1, MAX_FREE_SIZE)),
    ("Multinomial CenterCropPad RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", [1], _make_count_rule(1, 2 * MAX_FREE_SIZE)),
    ("HannWindow HammingWindow BlackmanWindow MelWeightMatrix", [0], _make_count_rule(2, 2 * MAX_FREE_SIZE)),
    ("DFT", [1], _make_count_rule(2, 2 * MAX_FREE_SIZE)),
    ("STFT", [1], _make_count_rule(1, MAX_FREE_SIZE)),
    ("STFT", [3], _infer_stft_frame_length_constraint),
    ("MelWeightMatrix", [1], _make_count_rule(16, 64)),
    ("MelWeightMatrix", [2], _make_range_rule(8192, 48000, "a sample rate for")),
    ("MelWeightMatrix", [3], _make_range_rule(0, 500, "the lowest frequency of")),
    ("MelWeightMatrix", [4], _make_range_rule(1000, 3500, "the highest frequency of")),
    ("Trilu", [1], _make_range_rule(-3, 3, "a diagonal for")),
    # Masks
    ("Mul", [0, 1], _infer_mul_operand_constraint),
    ("Where", [0], _infer_where_condition_constraint),
    ("Cast", [0], _infer_cast_input_constraint),
    ("Compress", [1], _make_mask_constraint),
    ("Attention", [3], _infer_attention_mask_constraint),
    ("com.microsoft.MultiHeadAttention", [4], _infer_lengths_or_mask_constraint),
    ("com.microsoft.Attention", [3], _infer_lengths_or_mask_constraint),
    ("QAttention", [5], _infer_lengths_or_mask_constraint),
    ("EmbedLayerNormalization QEmbedLayerNormalization", [7], _make_mask_constraint),
    # Shapes and axes
    ("Reshape", [1], make_shape_rule(shape_operands.choose_reshape_shape)),
    ("Expand", [1], make_shape_rule(shape_operands.choose_expand_shape)),
    ("Tile", [1], make_shape_rule(shape_operands.choose_tile_repeats)),
    (
        "ConstantOfShape RandomNormal RandomUniform TRANSPOSE_CONV CONV_3D_TRANSPOSE",
        [0],
        make_shape_rule(shape_operands.choose_output_shape),
    ),
    ("SCATTER_ND", [2], make_shape_rule(shape_operands.choose_output_shape)),
    ("AffineGrid", [1], make_shape_rule(shape_operands.choose_affine_grid_size)),
    ("MaxUnpool", [2], make_shape_rule(shape_operands.choose_unpool_shape)),
    ("Col2Im", [1, 2], make_shape_rule(shape_operands.choose_col2im_operand)),
    ("Split", [1], make_shape_rule(shape_operands.choose_split_sizes)),
    ("Resize", [3], make_shape_rule(shape_operands.choose_resize_sizes)),
    ("Resize", [2], _RESIZE_SCALES_RULE),
    ("Upsample", [1], _RESIZE_SCALES_RULE),
    ("Resize", [1], _infer_roi_or_scales_constraint),
    ("Pad", [1], make_exact_rule("padding for", shape_operands.choose_pads, 0, 1, determines_size=True)),
    ("Pad", [3], _AXES_RULE),
    ("Slice", [1, 2], _infer_slice_bound_constraint),
    ("Slice", [3], _SLICE_RULE),
    ("Slice", [4], make_exact_rule("a slice for", shape_operands.choose_slice_operand, 1, 1)),
    ("SLICE", [1], make_exact_rule("a slice for", shape_operands.choose_tflite_slice_operand)),
    ("SLICE", [2], _TFLITE_SLICE_SIZE_RULE),
    (f"{_REDUCTION_OPS} ReduceLogSumExp CumSum CumProd ArgMax REVERSE_V2", [1], _AXES_RULE),
    ("Split", [2], _AXES_RULE),
    ("DFT", [2], make_exact_rule("an axis for", shape_operands.choose_dft_axis, 1, 1)),
    ("Squeeze", [1], make_exact_rule("axes for", shape_operands.choose_squeeze_axes)),
    ("Unsqueeze", [1], make_exact_rule("axes for", shape_operands.choose_unsqueeze_axes)),
    ("Transpose", [1], make_exact_rule("axes for", shape_operands.choose_permutation)),
]
_RULES = {
    (op_type, operand): rule
    for op_types, operands, rule in _RULE_TABLE
    for op_type in op_types.split()
    for operand in operands
}


def apply_operator_rule(use: OperandUse) -> ValueConstraint:
    """Return the constraint that the node itself imposes on the operand, regardless of how its output is used."""
    rule = _RULES.get((use.node.canonical_op, use.operand_index))
    if rule is None:
        return UNCONSTRAINED
    try:
        return rule(use)
    except UnknownShapeError:  # for an index or a length into a tensor of unknown size, only the minimum is safe
        minimum = int(use.node.canonical_op in _LENGTH_OPS)
        reason = f"the minimum, because {use.node} has an operand of unknown size"
        return ValueConstraint(reason, minimum, minimum, is_integral=True, is_heuristic=True)
