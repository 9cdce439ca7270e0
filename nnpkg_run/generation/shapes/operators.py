"""The shape rule of each operator, in the table SHAPE_RULES.

A rule returns the shape of the node's output, or a tuple of shapes if it has several outputs. It also states what the
operator requires of its operands, through the `require_*` methods of its context. Those do not raise: they record how
far each candidate (an assignment of sizes to the dynamic input dimensions) is from meeting the requirement.

All candidates are evaluated at once, so each size in a shape is an int, an array with one entry per candidate, or NaN
if it is unknown; see `inference_context`. A rule raises UnknownShapeError for a use that it does not support.

Operator names in CamelCase are ONNX's, and those in UPPER_CASE are tflite's.
"""

import math
from collections.abc import Callable

import numpy as np

from . import attention, windows
from .inference_context import (
    MIN_NON_BATCH_SIZE,
    CandidateShape,
    InferenceContext,
    RankError,
    Size,
    UnknownShapeError,
    is_constant_one,
    simplify_size,
)

type ShapeRule = Callable[[InferenceContext], CandidateShape | tuple[CandidateShape, ...]]

# An axis that is sliced at input-dependent offsets must be long enough for several different slices.
_MIN_DYNAMICALLY_SLICED_SIZE = 4 * MIN_NON_BATCH_SIZE


def get_selected_dimensions(context: InferenceContext) -> CandidateShape:
    """Return the sizes that a Shape node outputs: its operand's shape between the attributes `start` and `end`."""
    shape = context.get_shape(0)
    return shape[context.get_int_attribute("start", 0) : context.get_int_attribute("end", len(shape))]


def _infer_unary(context: InferenceContext) -> CandidateShape:
    return context.get_shape(0)


def _infer_broadcast(context: InferenceContext) -> CandidateShape:
    return context.broadcast_shapes(context.get_operand_shapes())


def _infer_qlinear_binary(context: InferenceContext) -> CandidateShape:
    return context.broadcast_shapes([context.get_shape(0), context.get_shape(3)])


def _infer_softmax(context: InferenceContext) -> CandidateShape:
    shape = context.get_shape(0)
    context.require_non_batch_size(shape[context.get_int_attribute("axis", -1)])
    return shape


def _infer_sequence_op(context: InferenceContext) -> CandidateShape:
    """Only a sequence that is a model input has a shape: its length, followed by the shape of its elements."""
    length, *element_shape = context.get_shape(0)
    context.require_non_batch_size(length)
    if context.node.op != "SequenceAt":
        raise UnknownShapeError("only the length of the sequence is checked")
    return element_shape


def _infer_layer_norm(context: InferenceContext) -> CandidateShape:
    return context.broadcast_shapes([context.get_shape(0), context.get_shape(1)])


def _infer_skip_layer_norm(context: InferenceContext) -> tuple[CandidateShape, ...]:
    return (_infer_layer_norm(context),) * 4


def _infer_channel_norm(context: InferenceContext) -> CandidateShape:
    shape = context.get_shape(0)
    scale_shape = context.get_shape(1)
    shape[1] = context.require_equal(shape[1], scale_shape[0])
    return shape


def _infer_expand(context: InferenceContext) -> CandidateShape:
    return context.broadcast_shapes([context.get_shape(0), context.get_sizes(1)])


def _infer_tile(context: InferenceContext) -> CandidateShape:
    return [size * repeat_count for size, repeat_count in zip(context.get_shape(0), context.get_sizes(1))]


def _infer_reshape(context: InferenceContext) -> CandidateShape:
    """In the target shape, 0 copies the input's size, and -1 takes the remaining elements."""
    output_shape = context.get_sizes(1)
    input_shape = context.environment.get_shape(context.node.inputs[0])
    element_count = math.nan if input_shape is None else math.prod(input_shape)
    for axis, size in enumerate(output_shape):
        if isinstance(size, int) and size == 0 and not context.is_flag_set("allowzero"):
            output_shape[axis] = context.get_shape(0)[axis]
    wildcard_axes = [axis for axis, size in enumerate(output_shape) if isinstance(size, int) and size < 0]
    explicit_count = math.prod(size for axis, size in enumerate(output_shape) if axis not in wildcard_axes)
    if wildcard_axes:
        output_shape[wildcard_axes[0]] = context.require_divisible(element_count, explicit_count)
    else:
        context.require_equal(element_count, explicit_count)
    return output_shape


def _infer_flatten(context: InferenceContext) -> CandidateShape:
    shape = context.get_shape(0)
    axis = context.get_int_attribute("axis", 1)
    return [math.prod(shape[:axis]), math.prod(shape[axis:])]


def _infer_squeeze(context: InferenceContext) -> CandidateShape:
    shape = context.get_shape(0)
    axes = context.get_optional_ints(1, "axes") or context.get_optional_ints(1, "squeezeDims")
    if not axes:  # every axis of size 1 is removed
        if any(not isinstance(size, int) and not np.all(size > 1) for size in shape):
            raise UnknownShapeError("the output's rank depends on whether a dynamic size is 1")
        return [size for size in shape if not is_constant_one(size)]
    for axis in axes:
        context.require_equal(shape[axis], 1)
    squeezed_axes = {axis % len(shape) for axis in axes}
    return [size for axis, size in enumerate(shape) if axis not in squeezed_axes]


def _infer_unsqueeze(context: InferenceContext) -> CandidateShape:
    shape = context.get_shape(0)
    axes = context.get_optional_ints(1, "axes")
    output_rank = len(shape) + len(axes)
    for axis in sorted(axis % output_rank for axis in axes):
        shape.insert(axis, 1)
    return shape


def _infer_transpose(context: InferenceContext) -> CandidateShape:
    shape = context.get_shape(0)
    permutation = context.get_optional_ints(1, "perm")
    if not permutation:
        return shape[::-1]
    if len(permutation) != len(shape):
        raise RankError
    return [shape[axis] for axis in permutation]


def _infer_concat(context: InferenceContext) -> CandidateShape:
    output_shape, *other_shapes = context.get_operand_shapes()
    concat_axis = context.get_int_attribute("axis", 0) % len(output_shape)
    for shape in other_shapes:
        for axis, size in enumerate(shape):
            if axis == concat_axis:
                output_shape[axis] = output_shape[axis] + size  # `+=` would modify an array that other shapes share
            else:
                output_shape[axis] = context.require_equal(output_shape[axis], size)
    return output_shape


def _infer_pack(context: InferenceContext) -> CandidateShape:
    shape = _infer_broadcast(context)
    axis = context.get_int_attribute("axis", 0) % (len(shape) + 1)
    shape.insert(axis, len(context.node.inputs))
    return shape


def _infer_split(context: InferenceContext) -> tuple[CandidateShape, ...]:
    shape = context.get_shape(0)
    output_count = len(context.node.outputs)
    axis = context.get_int_attribute("axis", 0) % len(shape)
    split_sizes = context.get_sizes(1) if context.has_operand(1) else context.get_ints_attribute("split", [])
    if split_sizes:
        context.require_equal(shape[axis], sum(split_sizes))
    elif context.is_flag_set("num_outputs"):  # the last output may be shorter than the others
        chunk_size = simplify_size(np.ceil(shape[axis] / output_count))
        split_sizes = [chunk_size] * (output_count - 1)
        split_sizes.append(shape[axis] - chunk_size * (output_count - 1))
    else:
        split_sizes = [context.require_divisible(shape[axis], output_count)] * output_count
    return tuple([*shape[:axis], size, *shape[axis + 1 :]] for size in split_sizes)


def _infer_slice(context: InferenceContext) -> CandidateShape:
    shape = context.get_shape(0)
    starts = context.get_sizes(1, "starts")
    ends = context.get_sizes(2, "ends")
    axes = context.get_optional_ints(3, "axes") or range(len(starts))
    steps = context.get_optional_ints(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps):
        if context.is_input_dependent(1):
            context.require_at_least(simplify_size(shape[axis]), _MIN_DYNAMICALLY_SLICED_SIZE)
        shape[axis] = _compute_slice_length(shape[axis], start, end, step)
        context.require_at_least(shape[axis], 1)  # an empty slice is valid, but tests nothing
    return shape


def _compute_slice_length(size: Size, start: Size, end: Size, step: int) -> Size:
    start = _resolve_negative_index(start, size)
    end = _resolve_negative_index(end, size)
    if step > 0:
        span = np.clip(end, 0, size) - np.clip(start, 0, size)
    else:
        span = np.clip(start, 0, size - 1) - np.clip(end, -1, size - 1)
    return simplify_size(np.maximum(np.ceil(span / abs(step)), 0))


def _resolve_negative_index(index: Size, size: Size) -> Size:
    index = np.float64(index)  # an open end is stored as the limit of int64, which would overflow
    return np.where(index < 0, index + size, index)


def _infer_strided_slice(context: InferenceContext) -> CandidateShape:
    if len(context.get_shape(0)) != 1 or not context.is_flag_set("shrinkAxisMask"):
        raise UnknownShapeError("only a slice that selects one element of a vector, such as a shape, is supported")
    return []


def _infer_gather(context: InferenceContext) -> CandidateShape:
    data_shape = context.get_shape(0)
    indices_shape = context.get_shape(1)
    axis = context.get_int_attribute("axis", 0) % len(data_shape)
    if context.is_flag_set("batchDims"):
        raise UnknownShapeError("attribute 'batchDims' is not supported")
    environment = context.environment
    indices_id = context.node.inputs[1]
    indexed_size = data_shape[axis]
    if context.is_input_dependent(1):
        context.require_non_batch_size(indexed_size)
    elif indices_id in environment.max_indices:
        context.require_at_least(indexed_size, environment.max_indices[indices_id] + 1)
    elif isinstance(indexed_size, np.ndarray) and environment.get_value(indices_id) is not None:
        for index in context.get_sizes(1):
            context.require_at_least(indexed_size, np.maximum(index + 1, -index))
    if context.node.op == "GatherElements":
        return indices_shape
    return [*data_shape[:axis], *indices_shape, *data_shape[axis + 1 :]]


def _infer_gather_nd(context: InferenceContext) -> CandidateShape:
    data_shape = context.get_shape(0)
    *outer_shape, coordinate_count = context.get_shape(1)
    if not isinstance(coordinate_count, int):
        raise UnknownShapeError("the last size of the indices, which determines the output's rank, is not constant")
    indexed_shape = data_shape[context.get_int_attribute("batch_dims", 0) :]
    producer = context.environment.graph.producers.get(context.node.inputs[1])
    if producer is not None and producer.canonical_op == "Concat" and len(producer.inputs) == coordinate_count:
        # Each operand of the Concat holds the coordinates along one axis.
        for size, coordinates_id in zip(indexed_shape, producer.inputs):
            context.require_at_least(size, context.environment.max_indices.get(coordinates_id, -1) + 1)
    return [*outer_shape, *indexed_shape[coordinate_count:]]


def _infer_scatter_elements(context: InferenceContext) -> CandidateShape:
    shape = context.get_shape(0)
    if context.is_input_dependent(1):
        context.require_non_batch_size(shape[context.get_int_attribute("axis", 0)])
    for indices_size, updates_size in zip(context.get_shape(1), context.get_shape(2)):
        context.require_equal(indices_size, updates_size)
    return shape


def _infer_reduce(context: InferenceContext) -> CandidateShape:
    shape = context.get_shape(0)
    if context.node.op in ("ArgMax", "ArgMin"):
        axes = [context.get_int_attribute("axis", 0)]
    else:
        axes = context.get_optional_ints(1, "axes")
    if not axes and context.is_flag_set("noop_with_empty_axes"):
        return shape
    reduced_axes = {axis % len(shape) for axis in axes or range(len(shape))}
    keep_dims_attribute = "keepDims" if context.has_attribute("keepDims") else "keepdims"  # tflite's or ONNX's
    if context.get_int_attribute(keep_dims_attribute, 1):
        return [1 if axis in reduced_axes else size for axis, size in enumerate(shape)]
    return [size for axis, size in enumerate(shape) if axis not in reduced_axes]


def _infer_top_k(context: InferenceContext) -> tuple[CandidateShape, ...]:
    shape = context.get_shape(0)
    axis = context.get_int_attribute("axis", -1)
    k = context.get_sizes(1, "k")[0]
    context.require_at_least(shape[axis], k)
    shape[axis] = k
    return shape, shape


def _infer_range(context: InferenceContext) -> CandidateShape:
    start, limit, delta = (context.get_values(operand).ravel() for operand in range(3))
    return [simplify_size(np.maximum(np.ceil((limit - start) / delta), 0))]


def _infer_matmul(context: InferenceContext) -> CandidateShape:
    left_shape = context.get_shape(0)
    right_shape = context.get_shape(3 if context.node.op == "QLinearMatMul" else 1)
    if context.is_flag_set("transA") or context.is_flag_set("adjX"):
        left_shape[-2:] = left_shape[-1], left_shape[-2]
    if context.is_flag_set("transB") or context.is_flag_set("adjY"):
        right_shape[-2:] = right_shape[-1], right_shape[-2]
    is_right_vector = len(right_shape) < 2
    context.require_equal(left_shape[-1], right_shape[0 if is_right_vector else -2])
    batch_shape = context.broadcast_shapes([left_shape[:-2], right_shape[:-2]])
    row_axis = left_shape[-2:-1]  # empty if the left operand is a vector
    column_axis = [] if is_right_vector else right_shape[-1:]
    return batch_shape + row_axis + column_axis


def _infer_matmul_nbits(context: InferenceContext) -> CandidateShape:
    """The weights are bit-packed, so attributes give their logical shape, K x N."""
    shape = context.get_shape(0)
    context.require_equal(shape[-1], context.get_int_attribute("K"))
    return [*shape[:-1], context.get_int_attribute("N")]


def _infer_fully_connected(context: InferenceContext) -> CandidateShape:
    shape = context.get_shape(0)
    output_features, input_features = context.get_shape(1)
    if context.is_flag_set("keepNumDims"):
        context.require_equal(shape[-1], input_features)
        return [*shape[:-1], output_features]
    return [context.require_divisible(math.prod(shape), input_features), output_features]


def _infer_einsum(context: InferenceContext) -> CandidateShape:
    equation = context.get_string_attribute("equation").replace(" ", "")
    input_terms, arrow, output_term = equation.partition("->")
    if not arrow or "." in input_terms:
        raise UnknownShapeError(f"equation {equation!r} has an ellipsis or an implicit output")
    sizes_by_subscript: dict[str, Size] = {}
    for term, shape in zip(input_terms.split(","), context.get_operand_shapes()):
        for subscript, size in zip(term, shape):
            sizes_by_subscript[subscript] = context.broadcast_sizes(sizes_by_subscript.get(subscript, 1), size)
    if not sizes_by_subscript.keys() >= set(output_term):
        raise UnknownShapeError(f"equation {equation!r} has an output subscript that no operand has")
    return [sizes_by_subscript[subscript] for subscript in output_term]


def _infer_recurrent(context: InferenceContext) -> tuple[CandidateShape, ...]:
    if context.is_flag_set("layout"):
        raise UnknownShapeError("the batch-first layout is not supported")
    input_shape = context.get_shape(0)
    if len(input_shape) != 3:
        raise RankError
    sequence_length, batch_size, input_size = input_shape
    direction_count, _, weights_input_size = context.get_shape(1)
    context.require_equal(input_size, weights_input_size)
    context.require_non_batch_size(sequence_length)
    state_shape = [direction_count, batch_size, context.get_int_attribute("hidden_size")]
    for operand in filter(context.has_operand, (5, 6)):  # initial_h and initial_c
        for expected_size, size in zip(state_shape, context.get_shape(operand)):
            context.require_equal(expected_size, size)
    return [sequence_length, *state_shape], state_shape, state_shape


_UNARY_OPS = """
    Identity Cast CastLike QuantizeLinear DequantizeLinear Dropout Relu LeakyRelu Elu Selu Celu Gelu Mish Swish Sigmoid
    HardSigmoid HardSwish Tanh Softplus Softsign Abs Neg Sign Exp Log Sqrt Reciprocal Erf Sin Cos Tan Atan Floor Ceil
    Round Not IsNaN IsInf Clip Trilu CumSum LRN LpNormalization GroupNormalization ScatterND TensorScatter
    RandomNormalLike RandomUniformLike DynamicQuantizeLinear RotaryEmbedding FastGelu BiasGelu QuickGelu QLinearSigmoid
    Scaler Imputer OptionalGetElement CAST QUANTIZE DEQUANTIZE RELU RELU6 LEAKY_RELU HARD_SWISH GELU LOGISTIC TANH
    SOFTMAX EXP LOG SQRT RSQRT SQUARE ABS NEG
"""
_BROADCASTING_OPS = """
    Add Sub Mul Div Mod Pow Max Min Sum Mean PRelu Where And Or Xor Equal Less LessOrEqual Greater GreaterOrEqual ADD
    SUB MUL DIV FLOOR_DIV POW MAXIMUM MINIMUM PRELU SQUARED_DIFFERENCE SELECT_V2 EQUAL NOT_EQUAL LESS GREATER
"""
_REDUCTION_OPS = """
    ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp ArgMax ArgMin
    MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD
"""
_RULE_TABLE: list[tuple[str, ShapeRule]] = [
    (_UNARY_OPS, _infer_unary),
    (_BROADCASTING_OPS, _infer_broadcast),
    (_REDUCTION_OPS, _infer_reduce),
    ("Softmax LogSoftmax", _infer_softmax),
    ("LayerNormalization SimplifiedLayerNormalization RMSNormalization", _infer_layer_norm),
    ("SkipLayerNormalization SkipSimplifiedLayerNormalization", _infer_skip_layer_norm),
    ("BatchNormalization InstanceNormalization", _infer_channel_norm),
    ("QLinearAdd QLinearMul", _infer_qlinear_binary),
    ("Shape SHAPE", lambda context: [len(get_selected_dimensions(context))]),
    ("Size", lambda context: []),
    ("ConstantOfShape FILL", lambda context: context.get_sizes(0)),
    ("Expand BROADCAST_TO", _infer_expand),
    ("Tile TILE", _infer_tile),
    ("NonZero", lambda context: [len(context.get_shape(0)), math.nan]),
    ("Reshape RESHAPE", _infer_reshape),
    ("Flatten", _infer_flatten),
    ("Squeeze SQUEEZE", _infer_squeeze),
    ("Unsqueeze EXPAND_DIMS", _infer_unsqueeze),
    ("Transpose TRANSPOSE", _infer_transpose),
    ("Concat CONCATENATION", _infer_concat),
    ("PACK", _infer_pack),
    ("Split", _infer_split),
    ("Slice", _infer_slice),
    ("STRIDED_SLICE", _infer_strided_slice),
    ("Gather GatherElements GATHER", _infer_gather),
    ("GatherND", _infer_gather_nd),
    ("ScatterElements", _infer_scatter_elements),
    ("SequenceAt SequenceLength ConcatFromSequence SequenceMap", _infer_sequence_op),
    ("TopK", _infer_top_k),
    ("Range RANGE", _infer_range),
    ("MatMul MatMulInteger QLinearMatMul FusedMatMul Gemm FusedGemm BATCH_MATMUL", _infer_matmul),
    ("MatMulNBits", _infer_matmul_nbits),
    ("FULLY_CONNECTED", _infer_fully_connected),
    ("Einsum", _infer_einsum),
    ("LSTM GRU RNN", _infer_recurrent),
    ("Conv ConvInteger QLinearConv FusedConv", windows.infer_conv),
    ("MaxPool AveragePool LpPool", windows.infer_pool),
    ("CONV_2D DEPTHWISE_CONV_2D MAX_POOL_2D AVERAGE_POOL_2D", windows.infer_tflite_conv_or_pool),
    ("GlobalAveragePool GlobalMaxPool", windows.infer_global_pool),
    ("ConvTranspose", windows.infer_conv_transpose),
    ("Resize Upsample", windows.infer_resize),
    ("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", windows.infer_tflite_resize),
    ("Pad PAD PADV2 MIRROR_PAD", windows.infer_pad),
    ("DepthToSpace", windows.infer_depth_to_space),
    ("SpaceToDepth", windows.infer_space_to_depth),
    ("GridSample", windows.infer_grid_sample),
    ("STFT", windows.infer_stft),
    ("Attention", attention.infer_onnx_attention),
    ("com.microsoft.Attention", attention.infer_microsoft_attention),
    ("com.microsoft.MultiHeadAttention", attention.infer_multi_head_attention),
    ("com.microsoft.GroupQueryAttention", attention.infer_group_query_attention),
    ("com.microsoft.RotaryEmbedding", attention.infer_rotary_embedding),
]
# Keyed by `Node.qualified_op`, not `canonical_op`: a tflite operator's attributes differ from its ONNX counterpart's.
SHAPE_RULES = {op_name: rule for op_names, rule in _RULE_TABLE for op_name in op_names.split()}
