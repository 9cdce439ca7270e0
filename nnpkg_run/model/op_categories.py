"""Sets of operator types that several modules share.

The names are values of `Node.canonical_op`: the ONNX name of an operator, or its tflite name if ONNX has no equivalent.
"""


def parse_op_types(names: str) -> frozenset[str]:
    """Return the set of the whitespace-separated operator types in `names`."""
    return frozenset(names.split())


# Conversions between float and quantized values. QDQ stands for quantize/dequantize.
QDQ_OPS = parse_op_types("QuantizeLinear DequantizeLinear")

# Operators that change only the shape, the element order or the representation of a tensor. Dropout is the identity
# at inference time.
DATA_MOVEMENT_OPS = parse_op_types("Identity Dropout Cast Reshape Flatten Squeeze Unsqueeze Transpose") | QDQ_OPS

# Operators whose output depends on the shape of their input, and not on its values.
SHAPE_QUERY_OPS = parse_op_types("Shape Size")

# Operators that, applied to a constant, expand weights from the format in which they are stored: quantized, sparse or
# float16.
WEIGHT_DECODING_OPS = parse_op_types("DequantizeLinear DENSIFY Cast")

# Convolutions that are not transposed, in float, quantized and fused form.
FORWARD_CONVOLUTIONS = parse_op_types("Conv ConvInteger QLinearConv FusedConv DeformConv")

# All convolutions, including the transposed ones.
CONVOLUTIONS = FORWARD_CONVOLUTIONS | parse_op_types("ConvTranspose TRANSPOSE_CONV QLinearConvTranspose")

# Matrix multiplications and fully connected layers, in float, quantized and fused form.
MATMUL_OPS = parse_op_types("""
    MatMul Gemm FULLY_CONNECTED FusedMatMul FusedGemm QLinearMatMul QGemm MatMulInteger MatMulIntegerToFloat
    DynamicQuantizeMatMul MatMulNBits
""")

# Operators that accumulate products of their input and a second operand, which is usually a weight tensor.
WEIGHTED_OPS = CONVOLUTIONS | MATMUL_OPS
