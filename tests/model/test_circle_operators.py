"""Quantize each operator that ONE's circle-quantizer emits as that tool does, and compare it with its float form."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytest

from nnpkg_run import ModelError, Session
from testdata.builders import FlatModel
from tests.harness import F32

ENGINES = ["litert", "litert:builtin", "litert:reference"]
if os.environ.get("ONERT_LIBRARY"):
    ENGINES.append("onert")

# Enum values of the circle schema.
FUSED_NONE = 0
FUSED_RELU = 1
FUSED_TANH = 4
VALID_PADDING = 1
INT32_TYPE_CODE = 2

X, Y = np.random.default_rng(0).normal(size=(2, 1, 4, 4, 4)).astype(F32) * 2 + 0.5
POSITIVE = abs(Y) + 0.5
MATRIX = X.reshape(4, 16)
PADDINGS = np.int32([[0, 0], [1, 1], [1, 0], [0, 0]])
UNIT_STRIDES = {"strideW": 1, "strideH": 1}
POOL_OPTIONS = {"padding": VALID_PADDING, "filterWidth": 2, "filterHeight": 2, **UNIT_STRIDES}
OUTPUT_RANGE_MARGIN = 1.2  # an output's quantized range is this much wider than its values, so that none is clipped


class Constant:
    """A float operand that is stored in the model. If `axis` is given, it is quantized per channel along that axis."""

    def __init__(self, values, axis=None):
        self.values = F32(values)
        self.axis = axis


@dataclass
class OperatorCase:
    """A model with one operator.

    In `operands`, a float or bool array is a model input, an int32 array is a constant, and None is an omitted operand.
    """

    op: str
    operands: list
    options_table: str | None = None
    options: dict = field(default_factory=dict)
    output_count: int = 1
    output_dtype: type = F32


def make_case(op, operands, options_table=None, output_count=1, output_dtype=F32, **options):
    case = OperatorCase(op, operands, options_table, options, output_count, output_dtype)
    return pytest.param(case, id=f"{op}-{len(options)}")


UNARY_OPS = """
    ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN SIN
    SQUARE TANH ZEROS_LIKE
"""
CASES = [
    *(make_case(op, [X]) for op in UNARY_OPS.split()),
    *(make_case(op, [POSITIVE]) for op in ("LOG", "RSQRT", "SQRT")),
    *(make_case(op, [X, POSITIVE]) for op in ("ADD_N", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM")),
    *(make_case(op, [X, POSITIVE], op.title()) for op in ("ADD", "SUB", "MUL", "DIV")),
    *(
        make_case(op, [X, Y], output_dtype=bool)
        for op in ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "EQUAL", "NOT_EQUAL")
    ),
    *(make_case(op, [X, np.int32([1, 2])], "Reducer") for op in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")),
    *(make_case(op, [X], "Pool2D", **POOL_OPTIONS) for op in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")),
    make_case("ADD", [X, Y], "Add", fusedActivationFunction=FUSED_TANH),
    make_case("ADD", [X, Constant(Y * 1e-4)], "Add", fusedActivationFunction=FUSED_RELU, potScaleInt16=False),
    make_case("ARG_MAX", [X, np.int32([3])], "ArgMax", output_dtype=np.int32, outputType=INT32_TYPE_CODE),
    make_case("ARG_MIN", [X, np.int32([3])], "ArgMin", output_dtype=np.int32, outputType=INT32_TYPE_CODE),
    make_case("BATCH_MATMUL", [X, Y], "BatchMatMul"),
    make_case("BATCH_TO_SPACE_ND", [X.reshape(4, 2, 2, 4), np.int32([2, 2]), np.int32([[0, 0], [0, 0]])]),
    make_case("BROADCAST_TO", [X, np.int32([2, 4, 4, 4])]),
    make_case("CAST", [X > 0], "Cast"),
    make_case("CAST", [X * 5], "Cast", output_dtype=np.int32, outDataType=INT32_TYPE_CODE),
    make_case("CONCATENATION", [X, Y * 3], "Concatenation", axis=3),
    make_case("CONCATENATION", [X, Y], "Concatenation", axis=3, fusedActivationFunction=FUSED_RELU),
    make_case("CONV_2D", [X, Constant(Y.reshape(4, 2, 2, 4), axis=0), None], "Conv2D", **UNIT_STRIDES),
    make_case(
        "CONV_2D",
        [X, Constant(Y.reshape(4, 2, 2, 4) / 9), None],
        "Conv2D",
        fusedActivationFunction=FUSED_TANH,
        **UNIT_STRIDES,
    ),
    make_case("CUMSUM", [X, np.int32(1)], "Cumsum"),
    make_case("DEPTH_TO_SPACE", [X], "DepthToSpace", blockSize=2),
    make_case(
        "DEPTHWISE_CONV_2D", [X, Constant(Y, axis=3), None], "DepthwiseConv2D", depthMultiplier=1, **UNIT_STRIDES
    ),
    make_case("EXPAND_DIMS", [MATRIX, np.int32([0])]),
    make_case("FULLY_CONNECTED", [MATRIX, Constant(Y.reshape(4, 16), axis=0), None], "FullyConnected"),
    make_case("FULLY_CONNECTED", [MATRIX, Constant(Y.reshape(4, 16)), None], "FullyConnected", keepNumDims=True),
    make_case("GATHER", [X, np.int32([3, 0])], "Gather", axis=1),
    make_case("GATHER_ND", [MATRIX, np.int32([[3], [0]])]),
    make_case("GELU", [X], "Gelu"),
    make_case(
        "INSTANCE_NORM", [X, Constant([1, 2, 3, 4], axis=0), Constant([0] * 4, axis=0)], "InstanceNorm", epsilon=1e-3
    ),
    make_case("L2_NORMALIZATION", [X], "L2Norm"),
    make_case("LEAKY_RELU", [X], "LeakyRelu", alpha=0.1),
    make_case("LOCAL_RESPONSE_NORMALIZATION", [X], "LocalResponseNormalization", radius=4, bias=1, alpha=1, beta=0.5),
    make_case("MIRROR_PAD", [X, PADDINGS], "MirrorPad"),
    make_case("ONE_HOT", [np.int32([2, 0]), np.int32(3), Constant(5), Constant(-1)], "OneHot", axis=-1),
    make_case("PACK", [MATRIX, MATRIX * 3], "Pack", valuesCount=2),
    make_case("PAD", [X, PADDINGS]),
    make_case("PADV2", [X, PADDINGS, Constant([-2])]),
    make_case("POW", [POSITIVE, Constant([1.5])]),
    make_case("PRELU", [X, Constant([[[0.1, 0.2, 0, 0.4]]], axis=2)]),
    make_case("REDUCE_PROD", [X, np.int32([3])], "Reducer"),
    make_case("RESHAPE", [X, np.int32([4, 16])]),
    make_case("RESIZE_BILINEAR", [X, np.int32([6, 6])], "ResizeBilinear"),
    make_case("RESIZE_NEAREST_NEIGHBOR", [X, np.int32([6, 6])], "ResizeNearestNeighbor"),
    make_case("REVERSE_SEQUENCE", [MATRIX, np.int32([3, 1, 9, 16])], "ReverseSequence", seqDim=1),
    make_case("REVERSE_V2", [X, np.int32([1])]),
    make_case("RMS_NORM", [X, Constant([1, 2, 3, 4], axis=0)], "RmsNorm", epsilon=1e-3),
    make_case("SELECT", [Y > 0, X, POSITIVE]),
    make_case("SELECT_V2", [Y > 0, X, POSITIVE]),
    make_case("SLICE", [X, np.int32([0, 1, 1, 0]), np.int32([1, 1, 1, 1])]),
    make_case("SOFTMAX", [X], "Softmax", beta=1.0),
    make_case("SPACE_TO_BATCH_ND", [X, np.int32([2, 2]), np.int32([[1, 1], [0, 2]])]),
    make_case("SPACE_TO_DEPTH", [X], "SpaceToDepth", blockSize=2),
    make_case("SPLIT", [np.int32(3), X], "Split", output_count=2, numSplits=2),
    make_case("SPLIT_V", [X, np.int32([1, 3]), np.int32(3)], "SplitV", output_count=2, numSplits=2),
    make_case("SQUARED_DIFFERENCE", [X, Y]),
    make_case("SQUEEZE", [X], "Squeeze"),
    make_case(
        "STRIDED_SLICE", [X, np.int32([0, 0, 1, 0]), np.int32([1, 4, 4, 4]), np.int32([1, 2, 1, 1])], "StridedSlice"
    ),
    make_case("TILE", [X, np.int32([1, 2, 1, 1])]),
    make_case("TOPK_V2", [MATRIX, np.int32(3)], output_count=2),
    make_case("TRANSPOSE", [X, np.int32([0, 3, 1, 2])]),
    make_case(
        "TRANSPOSE_CONV",
        [np.int32([1, 4, 4, 4]), Constant(Y.reshape(4, 2, 2, 4), axis=0), X],
        "TransposeConv",
        **UNIT_STRIDES,
    ),
    make_case("UNPACK", [MATRIX], "Unpack", output_count=4, num=4),
]


class QuantizationParameters(NamedTuple):
    scale: np.ndarray
    zero_point: np.ndarray


def compute_quantization(values, dtype, axis=None):
    """Return parameters whose range covers `values` and zero: symmetric for int16, and per channel along `axis`."""
    reduced_axes = None if axis is None else tuple(other for other in range(values.ndim) if other != axis)
    low = np.minimum(values.min(reduced_axes, keepdims=True), 0)
    high = np.maximum(values.max(reduced_axes, keepdims=True), 0)
    if dtype == np.int16:
        scale = np.maximum(high, -low) / 32767
        zero_point = np.zeros_like(scale)
    else:
        scale = (high - low) / 255
        zero_point = np.rint(-low / replace_zero_scales(scale)) + np.iinfo(dtype).min
    if axis is None:  # a per-channel constant of zeros keeps its scales of zero, as ONE stores it
        scale = replace_zero_scales(scale)
    return QuantizationParameters(F32(scale), zero_point)


def replace_zero_scales(scale):
    return np.where(scale == 0, 1, scale)


def quantize_values(values, dtype, parameters):
    """Return the quantized `values`, and their dequantized form."""
    scale, zero_point = parameters
    limits = np.iinfo(dtype)
    quantized = np.clip(np.rint(values / replace_zero_scales(scale)) + zero_point, limits.min, limits.max)
    dequantized = F32((quantized - zero_point) * scale)
    return quantized.astype(dtype).reshape(values.shape), dequantized.reshape(values.shape)


class ModelPairBuilder:
    """Builds a float reference model and a quantized model of one operator. Both use the same tensor indices.

    Activations have type `dtype`, and constants `constant_dtype`. If `shared_parameters` is given, every tensor that
    is quantized per tensor uses it. Otherwise each has its own range.
    """

    def __init__(self, dtype, shared_parameters=None, constant_dtype=None):
        self.dtype = dtype
        self.constant_dtype = constant_dtype or dtype
        self.shared_parameters = shared_parameters
        self.float_model = FlatModel("circle")
        self.quantized_model = FlatModel("circle")
        self.float_inputs = []
        self.quantized_inputs = []

    def choose_parameters(self, values, dtype, axis=None):
        if self.shared_parameters and axis is None:
            return self.shared_parameters
        return compute_quantization(values, dtype, axis)

    def add_operand(self, operand):
        """Add an item of `OperatorCase.operands` to both models, and return its tensor index.

        The float model gets the dequantized values, so that both models start from the same real numbers.
        """
        if operand is None:
            return -1
        if isinstance(operand, Constant):
            parameters = self.choose_parameters(operand.values, self.constant_dtype, operand.axis)
            quantized, dequantized = quantize_values(operand.values, self.constant_dtype, parameters)
            self.quantized_model.add_constant(
                "c", quantized, parameters.scale.ravel(), parameters.zero_point.ravel(), operand.axis or 0
            )
            return self.float_model.add_constant("c", dequantized)
        if operand.dtype == np.int32:
            self.quantized_model.add_constant("c", operand)
            return self.float_model.add_constant("c", operand)

        if operand.dtype == F32:
            parameters = self.choose_parameters(operand, self.dtype)
            quantized, float_input = quantize_values(operand, self.dtype, parameters)
            self.quantized_model.add_input(
                "x", self.dtype, operand.shape, parameters.scale.ravel(), parameters.zero_point.ravel()
            )
            self.quantized_inputs.append(quantized)
        else:
            float_input = operand
            self.quantized_model.add_input("x", operand.dtype, operand.shape)
            self.quantized_inputs.append(operand)
        self.float_inputs.append(float_input)
        return self.float_model.add_input("x", operand.dtype, operand.shape)

    def add_quantized_output(self, name, reference_values):
        """Add an output tensor to the quantized model, and return its expected values."""
        if reference_values.dtype != F32:
            self.quantized_model.add_tensor(name, reference_values.dtype, reference_values.shape)
            return reference_values
        parameters = self.choose_parameters(reference_values * OUTPUT_RANGE_MARGIN, self.dtype)
        self.quantized_model.add_tensor(
            name, self.dtype, reference_values.shape, parameters.scale.ravel(), parameters.zero_point.ravel()
        )
        quantized, _ = quantize_values(reference_values, self.dtype, parameters)
        return quantized

    def build_quantized_model(self, case):
        """Return the path of the quantized model, its inputs, and the quantized outputs of the float model."""
        operands = [self.add_operand(operand) for operand in case.operands]
        output_dtypes = [case.output_dtype] * case.output_count
        if case.op == "TOPK_V2":
            output_dtypes[1] = np.int32  # the indices
        outputs = [
            self.float_model.add_tensor(f"y{index}", dtype, [1, 1, 1, 1]) for index, dtype in enumerate(output_dtypes)
        ]

        # numpy applies the fused activation, so that the reference does not depend on how it is lowered.
        activation = case.options.get("fusedActivationFunction", FUSED_NONE)
        float_options = {name: value for name, value in case.options.items() if name != "fusedActivationFunction"}
        self.float_model.add_operator(case.op, operands, outputs, case.options_table, **float_options)
        session = Session(self.float_model.save_model("float.circle", *outputs), engine="litert:reference")
        expected_outputs = [
            self.add_quantized_output(name, apply_activation(activation, values))
            for name, values in session.run(self.float_inputs).items()
        ]

        self.quantized_model.add_operator(case.op, operands, outputs, case.options_table, **case.options)
        return self.quantized_model.save_model("m.circle", *outputs), self.quantized_inputs, expected_outputs


def apply_activation(activation, values):
    if activation == FUSED_RELU:
        return np.maximum(values, 0)
    if activation == FUSED_TANH:
        return np.tanh(values)
    return values


def check_all_engines(builder, case):
    """Check that each engine is within one quantization step of the float model. onert may reject the model instead."""
    path, inputs, expected_outputs = builder.build_quantized_model(case)
    for engine in ENGINES:
        try:
            outputs = Session(path, engine=engine).run(inputs)
        except ModelError:
            assert engine == "onert"
            continue
        for actual, expected, info in zip(outputs.arrays, expected_outputs, outputs.infos, strict=True):
            atol = 1 if info.quantization else 0
            np.testing.assert_allclose(actual.astype(int), expected.astype(int), atol=atol, rtol=0, err_msg=engine)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize("scales", ["separate", "shared"])
@pytest.mark.parametrize("case", CASES)
def test_quantized_operator_is_within_one_quantization_step_of_float(case, scales, dtype):
    shared_parameters = compute_quantization(F32([-8, 12]), dtype) if scales == "shared" else None
    check_all_engines(ModelPairBuilder(dtype, shared_parameters), case)


@pytest.mark.parametrize("op", ["ADD", "SUB", "MUL", "MAXIMUM"])
@pytest.mark.parametrize(("dtype", "constant_dtype"), [(np.int16, np.uint8), (np.uint8, np.int16)])
def test_operands_may_have_different_quantized_types(op, dtype, constant_dtype):
    case = OperatorCase(op, [X, Constant(Y)], options_table=None if op == "MAXIMUM" else op.title())
    check_all_engines(ModelPairBuilder(dtype, constant_dtype=constant_dtype), case)


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("op", ["FULLY_CONNECTED", "CONV_2D"])
def test_weight_only_quantized_model_uses_dequantized_weights(op, bits):
    x = X.reshape(4, 1, 1, 16)
    scales = F32([0.1, 0.2, 0.3]) / 2**bits
    quantized_weights = np.random.default_rng(0).integers(-(2 ** (bits - 1)) + 1, 2 ** (bits - 1), (3, 16))
    expected = MATRIX @ (quantized_weights * scales[:, None]).T

    stored_weights = quantized_weights.astype(np.int16 if bits == 16 else np.int8)
    if bits == 4:  # two values in each byte, low nibble first
        stored_weights = (stored_weights[:, ::2] & 15) | (stored_weights[:, 1::2] << 4)
    model = FlatModel("circle")
    weights = model.add_constant("w", stored_weights, scales)
    if bits == 4:
        model.graph.tensors[weights].type = model.get_schema_class("TensorType").INT4
    operands = [model.add_input("x", F32, x.shape), weights, model.add_constant("b", np.zeros(3, F32))]
    if op == "CONV_2D":
        model.graph.tensors[weights].shape = [3, 1, 1, 16]
        y = model.add_operator(op, operands, model.add_tensor("y", F32, [4, 1, 1, 3]), "Conv2D", **UNIT_STRIDES)
    else:
        model.graph.tensors[weights].shape = [3, 16]
        y = model.add_operator(op, operands, model.add_tensor("y", F32, [4, 3]), "FullyConnected")
    path = model.save_model("m.circle", y)

    for engine in ENGINES:
        if engine == "onert":
            with pytest.raises(ModelError):
                Session(path, engine=engine).run(x)
        else:
            actual = Session(path, engine=engine).run(x)[0]
            np.testing.assert_allclose(actual.reshape(4, 3), expected, atol=1e-5)
