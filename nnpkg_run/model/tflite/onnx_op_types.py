"""Map tflite and circle operator types to the ONNX operator types that treat their operands in the same way.

With this mapping, an analysis of operands is written once for all formats. The two operators need not compute the same
function: ARG_MIN maps to ArgMax, for example. An operator that is not listed keeps its own name.
"""

# Names in upper case are builtin operators. The others are TensorFlow operators, which are stored as custom operators.
_TFLITE_OPS_BY_ONNX_OP = {
    "Add": "ADD AddV2",
    "Sum": "ADD_N",
    "Sub": "SUB",
    "Mul": "MUL",
    "Div": "DIV FLOOR_DIV",
    "Mod": "FLOOR_MOD",
    "Pow": "POW",
    "Neg": "NEG",
    "Abs": "ABS",
    "Exp": "EXP",
    "Log": "LOG RSQRT",  # both take positive values only
    "Sqrt": "SQRT",
    "Floor": "FLOOR",
    "Ceil": "CEIL",
    "Round": "ROUND",
    "Relu": "RELU",
    "Sigmoid": "LOGISTIC",
    "Softmax": "SOFTMAX",
    "Max": "MAXIMUM",
    "Min": "MINIMUM",
    "Not": "LOGICAL_NOT",
    "And": "LOGICAL_AND",
    "If": "IF",
    "Equal": "EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "Where": "SELECT SELECT_V2",
    "BitShift": "RIGHT_SHIFT",
    "Cast": "CAST",
    "QuantizeLinear": "QUANTIZE",
    "DequantizeLinear": "DEQUANTIZE",
    "Reshape": "RESHAPE",
    "Squeeze": "SQUEEZE",
    "Unsqueeze": "EXPAND_DIMS",
    "Transpose": "TRANSPOSE",
    "Expand": "BROADCAST_TO BroadcastTo",
    "Tile": "TILE",
    "Concat": "CONCATENATION PACK",
    "Split": "SPLIT SPLIT_V UNPACK",
    "Slice": "STRIDED_SLICE",
    "Pad": "PAD PADV2 MIRROR_PAD",
    "Gather": "GATHER EMBEDDING_LOOKUP",
    "GatherND": "GATHER_ND",
    "OneHot": "ONE_HOT",
    "TopK": "TOPK_V2",
    "Range": "RANGE",
    "Shape": "SHAPE",
    "CumSum": "CUMSUM",
    "ConstantOfShape": "FILL",
    "ReverseSequence": "REVERSE_SEQUENCE",
    "ReduceSum": "SUM",
    "ReduceMean": "MEAN",
    "ReduceMax": "REDUCE_MAX REDUCE_ANY",
    "ReduceMin": "REDUCE_MIN REDUCE_ALL",
    "ReduceProd": "REDUCE_PROD",
    "ArgMax": "ARG_MAX ARG_MIN",
    "Conv": "CONV_2D DEPTHWISE_CONV_2D",
    "MaxPool": "MAX_POOL_2D",
    "AveragePool": "AVERAGE_POOL_2D L2_POOL_2D",
    "MatMul": "BATCH_MATMUL",
    "NonMaxSuppression": "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5",
    "RandomNormal": "RANDOM_STANDARD_NORMAL",
    "RandomUniform": "RANDOM_UNIFORM",
    "Multinomial": "MULTINOMIAL",
}
ONNX_OP_BY_TFLITE_OP = {
    tflite_op: onnx_op for onnx_op, tflite_ops in _TFLITE_OPS_BY_ONNX_OP.items() for tflite_op in tflite_ops.split()
}

# For the operators whose operand order differs from ONNX's: the tflite operand index of each ONNX operand, or None if
# the tflite operator has no such operand.
OPERAND_ORDER: dict[str, tuple[int | None, ...]] = {
    "EMBEDDING_LOOKUP": (1, 0),
    "SPLIT": (1, None, 0),
    "STRIDED_SLICE": (0, 1, 2, None, 3),
}
