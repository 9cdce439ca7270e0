"""Run circle models on LiteRT, which requires rewriting them as tflite, and compare the results with numpy."""

import struct
import tracemalloc
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from flatbuffers import flexbuffers

from nnpkg_run import ModelError, Session
from testdata.builders import FlatModel, compute_conv2d, compute_softmax
from tests.harness import F32, run_cli

ENGINES = ["litert", "litert:builtin", "litert:reference"]
UNIT_STRIDES = {"strideW": 1, "strideH": 1}
FUSED_RELU = 1  # ActivationFunctionType.RELU
EPSILON = 1e-3


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(F32)


def run_circle_model(model, output, *inputs, engine=None):
    """Return the values of the tensor `output` of the FlatModel `model`."""
    return Session(model.save_model("m.circle", output), engine=engine).run(list(inputs))[0]


def compute_instance_norm(x, gamma, beta, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + EPSILON) * gamma + beta


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("shape", "gamma_size"), [((2, 5, 4, 3), 3), ((2, 5, 4, 3), 1), ((2, 3, 7), 3)])
def test_instance_norm_matches_numpy(shape, gamma_size, engine):
    x = sample_normal(*shape) + 3
    gamma = sample_normal(gamma_size)
    beta = sample_normal(gamma_size, seed=1)
    dynamic_shape = [-1, *shape[1:]]
    model = FlatModel("circle")
    operands = [model.add_input("x", F32, dynamic_shape), model.add_constant("g", gamma), model.add_constant("b", beta)]
    y = model.add_tensor("y", F32, dynamic_shape)
    model.add_operator(
        "INSTANCE_NORM", operands, y, "InstanceNorm", epsilon=EPSILON, fusedActivationFunction=FUSED_RELU
    )
    if len(shape) == 4:
        normalized = compute_instance_norm(x, gamma, beta, axes=(1, 2))
    else:
        normalized = compute_instance_norm(x, gamma[:, None], beta[:, None], axes=2)
    np.testing.assert_allclose(run_circle_model(model, y, x, engine=engine), np.maximum(normalized, 0), atol=1e-5)


@pytest.mark.parametrize("has_deprecated_code_only", [False, True])
def test_rms_norm_matches_numpy_with_either_operator_code_field(has_deprecated_code_only):
    x = sample_normal(2, 3, 8)
    gamma = sample_normal(8)
    model = FlatModel("circle")
    operands = [model.add_input("x", F32, x.shape), model.add_constant("g", gamma)]
    y = model.add_operator("RMS_NORM", operands, model.add_tensor("y", F32, x.shape), "RmsNorm", epsilon=0.5)
    if has_deprecated_code_only:
        model.model.operatorCodes[0].builtinCode = 0
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * gamma
    np.testing.assert_allclose(run_circle_model(model, y, x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("op", "custom_options", "constant", "compute_expected"),
    [
        ("AddV2", {}, sample_normal(3), np.add),
        ("BatchMatMulV2", {"adj_x": True, "adj_y": False}, sample_normal(2, 4), lambda a, b: a.T @ b),
        ("MatMul", {"transpose_a": False, "transpose_b": True}, sample_normal(4, 3), lambda a, b: a @ b.T),
        ("BroadcastTo", {}, np.int32([4, 2, 3]), np.broadcast_to),
        ("BROADCAST_TO", None, np.int32([4, 2, 3]), np.broadcast_to),
    ],
)
def test_operator_with_builtin_equivalent_matches_numpy(op, custom_options, constant, compute_expected):
    x = sample_normal(2, 3)
    expected = compute_expected(x, constant)
    model = FlatModel("circle")
    operands = [model.add_input("x", F32, x.shape), model.add_constant("c", constant)]
    encoded_options = None if custom_options is None else bytes(flexbuffers.Dumps(custom_options))
    y = model.add_operator(op, operands, model.add_tensor("y", F32, expected.shape), encoded_options)
    np.testing.assert_allclose(run_circle_model(model, y, x), expected, atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("dtype", "scale"), [(F32, None), (np.uint8, 1.0)])
def test_convolution_without_bias_matches_numpy(dtype, scale, engine):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 4, (1, 5, 5, 2)).astype(dtype)
    weights = rng.integers(0, 4, (3, 3, 3, 2)).astype(dtype)
    model = FlatModel("circle")
    operands = [model.add_input("x", dtype, x.shape, scale), model.add_constant("w", weights, scale), -1]
    y = model.add_tensor("y", dtype, [1, 5, 5, 3], scale)
    model.add_operator("CONV_2D", operands, y, "Conv2D", **UNIT_STRIDES)
    np.testing.assert_array_equal(run_circle_model(model, y, x, engine=engine), compute_conv2d(x, weights, 0))


@pytest.mark.parametrize(("op", "compute_expected"), [("REDUCE_MAX", np.any), ("REDUCE_MIN", np.all)])
def test_boolean_reduction_matches_numpy(op, compute_expected):
    x = np.array([[0, 0], [0, 1], [1, 1]], bool)
    model = FlatModel("circle")
    operands = [model.add_input("x", bool, x.shape), model.add_constant("axis", np.int32(1))]
    y = model.add_operator(op, operands, model.add_tensor("y", bool, [3]), "Reducer")
    np.testing.assert_array_equal(run_circle_model(model, y, x), compute_expected(x, axis=1))


class QuantizedArray(NamedTuple):
    quantized: np.ndarray
    dequantized: np.ndarray  # float64
    scales: np.ndarray
    zero_points: np.ndarray


def quantize_array(values, dtype, reduced_axes=None):
    """Quantize `values` as the ONE compiler does: symmetrically for int16, and asymmetrically for uint8.

    The range is taken over `reduced_axes`, which by default are all axes.
    """
    if dtype == np.int16:
        scale = F32(np.abs(values).max(reduced_axes, keepdims=True) / 32767)
        zero_point = 0
    else:
        low = np.minimum(values.min(reduced_axes, keepdims=True), 0)
        high = np.maximum(values.max(reduced_axes, keepdims=True), 0)
        scale = F32((high - low) / 255)
        zero_point = np.rint(-low * 255 / (high - low))
    limits = np.iinfo(dtype)
    quantized = np.clip(np.rint(values / scale) + zero_point, limits.min, limits.max)
    return QuantizedArray(
        quantized=quantized.astype(dtype),
        dequantized=(quantized - zero_point) * scale.astype(float),
        scales=scale.ravel(),
        zero_points=np.ravel(zero_point),
    )


class QuantizedNetwork:
    """Builds a chain of quantized circle operators, and records the expected values of each layer."""

    def __init__(self, dtype, input_values):
        self.model = FlatModel("circle")
        self.dtype = dtype
        self.input = quantize_array(input_values, dtype)
        self.expected_layers = []
        self.output = self.input  # the expected values of the last tensor of the chain
        self.output_index = self.model.add_input(
            "x", dtype, input_values.shape, self.input.scales, self.input.zero_points
        )

    def add_constant(self, values):
        """Add a constant with one scale, and return its tensor index and its dequantized values."""
        constant = quantize_array(values, self.dtype)
        index = self.model.add_constant("c", constant.quantized, constant.scales, constant.zero_points)
        return index, constant.dequantized

    def add_weights_and_bias(self, values, channel_axis=0):
        """Add per-channel weights and a random bias. Return their tensor indices and the dequantized values of each."""
        other_axes = tuple(axis for axis in range(values.ndim) if axis != channel_axis)
        weights = quantize_array(values, self.dtype, other_axes)
        bias_scales = weights.scales * self.output.scales
        bias_dtype = np.int32 if self.dtype == np.uint8 else np.int64
        bias = np.rint(sample_normal(values.shape[channel_axis]) / 4 / bias_scales).astype(bias_dtype)
        operands = [
            self.model.add_constant("w", weights.quantized, weights.scales, weights.zero_points, channel_axis),
            self.model.add_constant("b", bias, bias_scales),
        ]
        return operands, weights.dequantized, bias * bias_scales.astype(float)

    def add_layer(self, op, other_operands, expected, options_table=None, **options):
        """Append `op` to the chain. `expected` is its exact result for `self.output.dequantized`."""
        self.output = quantize_array(expected, self.dtype)
        name = f"layer{len(self.expected_layers)}"
        tensor = self.model.add_tensor(name, self.dtype, expected.shape, self.output.scales, self.output.zero_points)
        self.model.add_operator(op, [self.output_index, *other_operands], tensor, options_table, **options)
        self.output_index = tensor
        self.expected_layers.append(self.output.quantized)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_quantized_network_matches_numpy(dtype, engine):
    network = QuantizedNetwork(dtype, sample_normal(1, 6, 6, 3).astype(float))

    channel_gains = F32([1, 0.2, 2, 0.5]).reshape(4, 1, 1, 1)
    operands, weights, bias = network.add_weights_and_bias(sample_normal(4, 3, 3, 3) * channel_gains)
    expected = np.maximum(compute_conv2d(network.output.dequantized, weights, bias), 0)
    network.add_layer("CONV_2D", operands, expected, "Conv2D", fusedActivationFunction=FUSED_RELU, **UNIT_STRIDES)

    operands, weights, bias = network.add_weights_and_bias(sample_normal(1, 3, 3, 4), channel_axis=3)
    expected = compute_conv2d(network.output.dequantized, weights * np.eye(4)[:, None, None], bias)
    network.add_layer("DEPTHWISE_CONV_2D", operands, expected, "DepthwiseConv2D", depthMultiplier=1, **UNIT_STRIDES)

    axes = network.model.add_constant("axes", np.int32([1, 2]))
    network.add_layer("MEAN", [axes], network.output.dequantized.mean((1, 2)), "Reducer")

    operands, weights, bias = network.add_weights_and_bias(sample_normal(5, 4))
    network.add_layer("FULLY_CONNECTED", operands, network.output.dequantized @ weights.T + bias, "FullyConnected")

    session = Session(network.model.save_model("m.circle", network.output_index), engine=engine)
    inputs = [network.input.quantized]
    actual = session.run(inputs)[0]
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual.astype(int), network.output.quantized, atol=2)
    np.testing.assert_allclose(session.layers(inputs)["layer0"].astype(int), network.expected_layers[0], atol=1)
    assert session.notes[0].startswith("3 operators run in float")


# The numpy equivalent of each operator.
UNARY_FUNCTIONS = {
    "SQRT": np.sqrt,
    "RSQRT": lambda x: x**-0.5,
    "EXP": np.exp,
    "LOG": np.log,
    "NEG": np.negative,
    "ABS": np.abs,
    "SQUARE": np.square,
    "SIN": np.sin,
    "TANH": np.tanh,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "SOFTMAX": compute_softmax,
    "LEAKY_RELU": lambda x: np.maximum(x, 0.1 * x),
    "AVERAGE_POOL_2D": lambda x: x.mean((1, 2), keepdims=True),
    "MAX_POOL_2D": lambda x: x.max((1, 2), keepdims=True),
}
BINARY_FUNCTIONS = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "MAXIMUM": np.maximum,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) ** 2,
    "BATCH_MATMUL": np.matmul,
    "PRELU": lambda a, b: np.where(a > 0, a, a * b),
}
GLOBAL_POOL_OPTIONS = {"padding": 1, "filterWidth": 4, "filterHeight": 4, **UNIT_STRIDES}  # padding 1 is VALID
# The name of the options table and its fields, for the operators that need one.
OPTIONS = {
    "SOFTMAX": ("Softmax", {"beta": 1.0}),
    "LEAKY_RELU": ("LeakyRelu", {"alpha": 0.1}),
    "AVERAGE_POOL_2D": ("Pool2D", GLOBAL_POOL_OPTIONS),
    "MAX_POOL_2D": ("Pool2D", GLOBAL_POOL_OPTIONS),
    "ADD": ("Add", {}),
    "SUB": ("Sub", {}),
    "BATCH_MATMUL": ("BatchMatMul", {}),
    "SUM": ("Reducer", {}),
    "INSTANCE_NORM": ("InstanceNorm", {"epsilon": EPSILON}),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@pytest.mark.parametrize("op", [*UNARY_FUNCTIONS, *BINARY_FUNCTIONS, "INSTANCE_NORM", "SUM"])
def test_quantized_operator_is_within_one_quantization_step_of_numpy(op, dtype):
    input_values = sample_normal(1, 4, 4, 4).astype(float) * 2
    if op in ("SQRT", "RSQRT", "LOG"):
        input_values = np.abs(input_values) + 0.5
    network = QuantizedNetwork(dtype, input_values)
    x = network.input.dequantized

    if op in UNARY_FUNCTIONS:
        operands = []
        expected = UNARY_FUNCTIONS[op](x)
    elif op in BINARY_FUNCTIONS:
        constant_index, constant = network.add_constant(np.abs(sample_normal(1, 4, 4, 4, seed=1)) + 0.5)
        operands = [constant_index]
        expected = BINARY_FUNCTIONS[op](x, constant)
    elif op == "SUM":
        operands = [network.model.add_constant("axes", np.int32([3]))]
        expected = x.sum(3)
    else:
        gamma_index, gamma = network.add_constant(sample_normal(4))
        beta_index, beta = network.add_constant(sample_normal(4, seed=1))
        operands = [gamma_index, beta_index]
        expected = compute_instance_norm(x, gamma, beta, axes=(1, 2))
    options_table, options = OPTIONS.get(op, (None, {}))
    network.add_layer(op, operands, expected, options_table, **options)

    for engine in ENGINES:
        actual = run_circle_model(network.model, network.output_index, network.input.quantized, engine=engine)
        np.testing.assert_allclose(actual.astype(int), network.output.quantized, atol=1)


@pytest.mark.parametrize(("input_dtype", "output_dtype"), [(np.uint8, np.int16), (np.int16, np.uint8)])
def test_quantize_converts_between_8_and_16_bits(input_dtype, output_dtype):
    x = np.arange(0, 200, 10).astype(input_dtype)
    model = FlatModel("circle")
    operands = [model.add_input("x", input_dtype, x.shape, 0.5)]
    y = model.add_operator("QUANTIZE", operands, model.add_tensor("y", output_dtype, x.shape, 1.0))
    for engine in ENGINES:
        np.testing.assert_array_equal(run_circle_model(model, y, x, engine=engine), x // 2)


def build_fully_connected_model(weights):
    output_size, input_size = weights.shape
    model = FlatModel("circle")
    operands = [model.add_input("x", F32, [1, input_size]), model.add_constant("weights", weights), -1]
    y = model.add_operator("FULLY_CONNECTED", operands, model.add_tensor("y", F32, [1, output_size]), "FullyConnected")
    model.graph.outputs = [y]
    return model


def test_weights_stored_after_flatbuffer_are_relocated():
    weights = sample_normal(4, 8)
    x = sample_normal(1, 8)
    model = build_fully_connected_model(weights)
    buffer = model.model.buffers[1]
    buffer.data = None
    buffer.offset = 4096
    buffer.size = weights.nbytes
    content = model.serialize_model().ljust(buffer.offset, b"\xff") + weights.tobytes()
    Path("m.circle").write_bytes(content)
    np.testing.assert_allclose(Session("m.circle").run([x])[0], x @ weights.T, atol=1e-5)

    Path("m.circle").write_bytes(content[:-4])
    with pytest.raises(ModelError, match="truncated"):
        Session("m.circle")


def test_loading_copies_file_once():
    path = build_fully_connected_model(np.zeros((2048, 2048), F32)).save_model("m.circle")
    # Load a small model first, so that the measurement excludes imports.
    Session(build_fully_connected_model(sample_normal(2, 2)).save_model("warmup.circle"))
    tracemalloc.start()
    Session(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1.2 * path.stat().st_size


def set_operator(model, op):
    operator_code = model.model.operatorCodes[0]
    operator_code.builtinCode = getattr(model.get_schema_class("BuiltinOperator"), op)
    operator_code.deprecatedBuiltinCode = operator_code.builtinCode


def set_weights_type(model, type_name):
    model.graph.tensors[1].type = getattr(model.get_schema_class("TensorType"), type_name)


def set_weights_compression(model):
    model.graph.tensors[1].compressionType = 1  # HUFFMAN


def set_shuffled_weights_format(model):
    model.graph.operators[0].builtinOptions.weightsFormat = 127  # SHUFFLED16x1FLOAT32


def set_mx_quantization(model):
    details = model.create_table("MXQuantization", axis=1)
    model.graph.tensors[1].quantization = model.create_table("QuantizationParameters", detailsType=2, details=details)


@pytest.mark.parametrize(
    ("edit_model", "expected_message"),
    [
        *(
            (partial(set_operator, op=op), f"operator {op} #0")
            for op in ("BCQ_FULLY_CONNECTED", "BCQ_GATHER", "GRU", "ROPE", "ATTENTION")
        ),
        (partial(set_weights_type, type_name="GGML_Q4_0"), r"GGML_Q4_0 \(tensor 'weights'\)"),
        (partial(set_weights_type, type_name="MXFP4"), r"MXFP4 \(tensor 'weights'\)"),
        (set_weights_compression, "compressed weights"),
        (set_shuffled_weights_format, "shuffled weights"),
        (set_mx_quantization, "MX quantization"),
    ],
)
def test_unsupported_feature_is_rejected_by_name(edit_model, expected_message):
    model = build_fully_connected_model(sample_normal(4, 8))
    edit_model(model)
    with pytest.raises(ModelError, match=expected_message):
        Session(model.save_model("m.circle"))


def test_channels_first_data_format_is_rejected():
    # Write a tflite model and relabel it: tflite's debug_metadata_index has the vtable slot of circle's data_format.
    model = FlatModel()
    model.graph.debugMetadataIndex = 1
    y = model.add_operator("NEG", [model.add_input("x", F32, [1])], model.add_tensor("y", F32, [1]))
    content = bytearray(model.save_model("m", y).read_bytes())
    struct.pack_into("4s", content, 4, b"CIR0")
    Path("m.circle").write_bytes(content)
    assert "CHANNELS_FIRST" in run_cli("m.circle", code=3)


@pytest.mark.parametrize(("dtype", "pad_value"), [(np.uint8, 0), (np.int16, -32768)])
def test_int64_pad_value_is_used_as_quantized_value(dtype, pad_value):
    model = FlatModel("circle")
    operands = [
        model.add_input("x", dtype, [2], 0.5),
        model.add_constant("paddings", np.int32([[1, 1]])),
        model.add_constant("pad_value", np.int64(pad_value)),
    ]
    y = model.add_operator("PADV2", operands, model.add_tensor("y", dtype, [4], 0.5), "PadV2")
    assert run_circle_model(model, y, dtype([5, 6])).tolist() == [pad_value, 5, 6, pad_value]
