"""Run a quantized circle operator in float32 if LiteRT has no correct quantized kernel for it.

ONE's quantizer emits combinations of types and scales that LiteRT rejects or computes incorrectly. Such an operator is
replaced by DEQUANTIZE, its float form and QUANTIZE.
"""

from dataclasses import replace

import numpy as np

from ...tensor.dtypes import DType
from ..graph import Graph, Node, Value
from ..op_categories import parse_op_types
from .file import BUILTIN_OPERATORS
from .lowering import LOWERINGS, LoweringContext, copy_operator, find_lowering, has_separate_activation

_UINT8 = DType.QUANT8_ASYMM
_INT8 = DType.QUANT8_ASYMM_SIGNED
_INT16 = DType.QUANT16_SYMM_SIGNED
_QUANTIZED_TYPES = (_UINT8, _INT8, _INT16, "int4")

# The operators whose second operand is a weight tensor.
WEIGHTED_BUILTINS = parse_op_types("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV")
# These read no values, or have state or subgraphs, which cannot be converted to float.
_OPS_WITHOUT_FALLBACK = parse_op_types("""
    SHAPE RANK IF WHILE CALL_ONCE READ_VARIABLE ASSIGN_VARIABLE STABLEHLO_COMPOSITE DENSIFY EMBEDDING_LOOKUP SVDF RNN
    LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN
""")
# LiteRT's kernels for these do not rescale, so they are correct only if all their tensors have the same quantization.
SCALE_PRESERVING_BUILTINS = parse_op_types("""
    RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE SPLIT SPLIT_V CONCATENATION PACK UNPACK GATHER GATHER_ND
    PAD PADV2 MIRROR_PAD MAXIMUM MINIMUM MAX_POOL_2D AVERAGE_POOL_2D REDUCE_MAX REDUCE_MIN RESIZE_NEAREST_NEIGHBOR
    RESIZE_BILINEAR DEPTH_TO_SPACE SPACE_TO_DEPTH SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND TILE REVERSE_V2 SELECT SELECT_V2
    BROADCAST_TO BroadcastTo TOPK_V2
""")

# The operators whose LiteRT kernel is known to be correct, for each quantized type. Most other int16 kernels require
# particular scales, or approximate their function with a lookup table.
_BASE_KERNELS = SCALE_PRESERVING_BUILTINS | parse_op_types("ADD SUB MUL MEAN RELU RELU6")
_INT16_KERNELS = _BASE_KERNELS - parse_op_types("DEPTH_TO_SPACE SPACE_TO_DEPTH TILE RESIZE_BILINEAR TOPK_V2")
_UINT8_KERNELS = _BASE_KERNELS | parse_op_types("""
    SOFTMAX LOGISTIC TANH GELU HARD_SWISH PRELU LEAKY_RELU RELU_N1_TO_1 RELU_0_TO_1 L2_NORMALIZATION SUM ARG_MAX ARG_MIN
    EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL
""")
_INT8_KERNELS = _UINT8_KERNELS | parse_op_types("ABS RSQRT EXP LOG ELU SQUARED_DIFFERENCE BATCH_MATMUL LOG_SOFTMAX")
_KERNELS_BY_TYPE: dict[DType | str, frozenset[str]] = {
    _UINT8: _UINT8_KERNELS,
    _INT8: _INT8_KERNELS,
    _INT16: _INT16_KERNELS,
}

# The weight type that LiteRT's integer kernels require for each input type. Float inputs are absent: with quantized
# weights, LiteRT would quantize them at run time.
_WEIGHT_TYPE_BY_INPUT_TYPE: dict[DType | str, DType] = {_UINT8: _UINT8, _INT8: _INT8, _INT16: _INT8}
# LiteRT's 8-bit kernels for these operators accept only one output scale.
_REQUIRED_OUTPUT_SCALES = {
    "SOFTMAX": 1 / 256,
    "LOGISTIC": 1 / 256,
    "TANH": 1 / 128,
    "L2_NORMALIZATION": 1 / 128,
    "LOG_SOFTMAX": 1 / 16,
}


def needs_float_fallback(graph: Graph, node: Node) -> bool:
    """Return True if `node` has quantized tensors, and LiteRT has no correct kernel for their types and scales."""
    values = [graph.get_value(tensor_id) for tensor_id in (*node.inputs, *node.outputs) if tensor_id is not None]
    quantized = [value for value in values if value.quantization and value.dtype in _QUANTIZED_TYPES]
    is_custom = node.op not in BUILTIN_OPERATORS and node.op not in LOWERINGS
    if not quantized or is_custom or node.op in _OPS_WITHOUT_FALLBACK:
        return False
    if node.op in ("QUANTIZE", "DEQUANTIZE"):
        return [value.dtype for value in quantized] == [_INT16, _UINT8]  # the only conversion that LiteRT lacks
    if has_separate_activation(graph, node):
        return True

    output = values[-1]
    if node.op in WEIGHTED_BUILTINS:
        data = graph.get_value(node.inputs[2 if node.op == "TRANSPOSE_CONV" else 0])
        weights = graph.get_value(node.inputs[1])
        return not _has_weighted_kernel(data, weights, output)

    dtype = quantized[0].dtype
    if node.op not in _KERNELS_BY_TYPE.get(dtype, ()) or any(value.dtype is DType.FLOAT32 for value in values):
        return True
    if any(value.dtype != dtype or value.is_per_channel or _has_zero_scale(value) for value in quantized):
        return True
    if node.op in SCALE_PRESERVING_BUILTINS:
        return len({value.quantization for value in quantized}) > 1
    if node.op in _REQUIRED_OUTPUT_SCALES and output.quantization:
        return output.quantization.scale != _REQUIRED_OUTPUT_SCALES[node.op]
    return False


def _has_zero_scale(value: Value) -> bool:
    return value.quantization is not None and not value.quantization.scale


def _has_weighted_kernel(data: Value, weights: Value, output: Value) -> bool:
    """Return True if LiteRT has an integer convolution or fully connected kernel for these tensors."""
    if weights.dtype != _WEIGHT_TYPE_BY_INPUT_TYPE.get(data.dtype) or output.dtype is not data.dtype:
        return False
    if weights.dtype is _INT8 and weights.quantization:  # int8 weights must be symmetric, and may be per-channel
        return not np.any(weights.quantization.zero_point)
    return not weights.is_per_channel


def lower_to_float(context: LoweringContext) -> None:
    """Append a DEQUANTIZE per quantized input, the operator in float, and a QUANTIZE per quantized output."""
    editor = context.editor
    float_outputs = [
        editor.add_float_tensor(shape_like=output) if _get_value(context, output).quantization else output
        for output in context.outputs
    ]
    float_inputs = [_dequantize_input(context, tensor_index) for tensor_index in context.inputs]

    if context.node.op == "QUANTIZE":  # between float tensors it is the identity, for which tflite has no operator
        zero = editor.add_constant(np.zeros((), np.float32))
        editor.add_operator("ADD", [*float_inputs, zero], float_outputs)
    else:
        lowering = find_lowering(context.graph, context.node) or copy_operator
        lowering(replace(context, inputs=float_inputs, outputs=float_outputs))

    for float_output, output in zip(float_outputs, context.outputs):
        if float_output != output:
            editor.add_operator("QUANTIZE", [float_output], [output])


def _get_value(context: LoweringContext, tensor_index: int) -> Value:
    return context.graph.get_value((context.editor.index, tensor_index))


def _dequantize_input(context: LoweringContext, tensor_index: int) -> int:
    """Return the index of a float form of the operand, or `tensor_index` if the operand is omitted or not quantized.

    A constant is dequantized now, instead of in every inference.
    """
    editor = context.editor
    if tensor_index < 0:
        return tensor_index
    value = _get_value(context, tensor_index)
    if not value.quantization:
        return tensor_index
    if value.is_constant:
        return editor.add_constant(context.graph.dequantize_constant((editor.index, tensor_index)))
    float_tensor = editor.add_float_tensor(shape_like=tensor_index)
    editor.add_operator("DEQUANTIZE", [tensor_index], [float_tensor])
    return float_tensor
