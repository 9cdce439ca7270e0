"""Small models for every operator that onert loads, each with the outputs that LiteRT or numpy computes for it.

An `OperatorSpec` describes one operator with its options. It expands to one case for each of its variants:

    float32, int32, int64, bool   The data operands have that type.
    uint8, int8, int16            They are quantized, each with its own scale. `-shared` gives all the same scale.
                                  Few specs use int16, because onert takes no int16 input and cannot quantize to it.
    resized                       The model declares dynamic dimensions, so onert infers shapes when it compiles.
    dynamic                       A RESHAPE to a shape from an input precedes it, so onert infers shapes at run time.
    computed                      Its constant operands are inputs. `computed-N` applies that to operand N only.
    dynamic-computed              Both of the above. `dynamic-uint8` is `dynamic` with quantized operands.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product

import numpy as np
from flatbuffers import flexbuffers

from nnpkg_run import Error, Session
from nnpkg_run.model.tflite.float_fallback import WEIGHTED_BUILTINS
from testdata.builders import FlatModel
from tests.harness import F32

SHAPE_VARIANTS = "float32 resized dynamic computed dynamic-computed"
INTEGER_VARIANTS = "int32 int64 bool"
QUANTIZED_VARIANTS = "uint8 int8 uint8-shared int8-shared"
ALL_VARIANTS = f"{SHAPE_VARIANTS} {INTEGER_VARIANTS} {QUANTIZED_VARIANTS}"
KERNEL_VARIANTS = "float32 uint8 int8"
# The range of the result that LiteRT's quantized kernels require.
FIXED_RANGES = {
    "SOFTMAX": (0, 255 / 256),
    "LOGISTIC": (0, 255 / 256),
    "TANH": (-1, 127 / 128),
    "L2_NORMALIZATION": (-1, 127 / 128),
    "LOG_SOFTMAX": (-255 / 16, 0),
}


@dataclass
class Model:
    content: bytes
    inputs: list
    expected: list
    tolerance: float = 0  # absolute, in addition to float rounding


@dataclass
class Case:
    name: str
    build_model: Callable[[], Model]


@dataclass
class Weights:
    """A constant data operand. `axis` quantizes it per channel, and `dtype` quantizes it in every variant."""

    values: np.ndarray
    axis: int | None = None
    dtype: type | None = None
    has_zero_point: bool = False  # for int8


@dataclass
class Bias:
    values: np.ndarray


@dataclass
class Input:
    """An input that has the same type in every variant."""

    values: np.ndarray


@dataclass
class Operand:
    values: np.ndarray
    real_values: np.ndarray
    quantization: tuple = ()
    is_constant: bool = False


def create_data(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(0.5, 2, shape), F32)


def create_positive(*shape):
    return np.asarray(abs(create_data(*shape, seed=1)) + 0.5, F32)


def create_ints(*values):
    return np.int32(values)


def choose_quantization(values, dtype, axis=None, is_symmetric=False):
    """Return the (scale, zero point, axis) that covers `values` and zero."""
    other_axes = None if axis is None else tuple(set(range(values.ndim)) - {axis})
    low = np.minimum(values.min(other_axes), 0)
    high = np.maximum(values.max(other_axes), 1e-3)
    if is_symmetric or dtype == np.int16:
        return F32(np.maximum(high, -low) / np.iinfo(dtype).max), np.zeros_like(low), axis or 0
    scale = F32((high - low) / 255)
    return scale, np.rint(-low / scale) + np.iinfo(dtype).min, axis or 0


def quantize_operand(values, dtype, quantization, is_constant=False):
    shape = [-1 if axis == quantization[2] else 1 for axis in range(values.ndim)]
    scale = np.reshape(quantization[0], shape)
    zero_point = np.reshape(quantization[1], shape)
    codes = np.clip(np.rint(values / scale) + zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Operand(np.asarray(codes, dtype), np.asarray((codes - zero_point) * scale, F32), quantization, is_constant)


def describe_operand(operand):
    if operand is None:
        return "-"
    values = getattr(operand, "values", operand)
    text = str(values.tolist() if values.dtype.kind == "i" and values.size < 11 else values.shape)
    if isinstance(operand, Weights):
        text += f"/axis{operand.axis}" * (operand.axis is not None) + "/zero_point" * operand.has_zero_point
        return f"const{text}/{operand.dtype.__name__}" if operand.dtype else f"const{text}"
    return text if values.dtype in (F32, np.int32) else f"{values.dtype}{text}"


def run_litert(content, inputs):
    return list(Session(content, engine="litert:reference", threads=1).run(inputs).arrays)


@dataclass
class OperatorSpec:
    """Among `operands`, a float32 array is a data input, and any other array is a constant parameter."""

    op: str
    operands: list
    options: str | bytes | None = None
    fields: dict = field(default_factory=dict)
    variants: str = SHAPE_VARIANTS
    result_types: tuple = (None,)  # None is the type of the data operands
    format: str = "tflite"
    compute_expected: Callable | None = None  # for an operator that LiteRT lacks

    @cached_property
    def name(self):
        operands = [describe_operand(operand) for operand in self.operands]
        types = [np.dtype(dtype).name for dtype in self.result_types if dtype]
        words = [*operands, *types, *(f"{key}={value}" for key, value in self.fields.items())]
        return " ".join([self.op, self.format, *(str(word).replace(" ", "") for word in words)])

    def list_variants(self):
        """Return the variants, without those that equal another one."""
        is_constant = [operand and operand.is_constant for operand in self.convert_operands(np.dtype(F32), None)]
        variants = [variant for variant in self.variants.split() if any(is_constant) or "computed" not in variant]
        if "computed" in variants and is_constant.count(True) > 1 and "CONV" not in self.op:
            variants += [f"computed-{index}" for index, each in enumerate(is_constant) if each]
        return variants

    def convert_operands(self, dtype, shared_quantization):
        is_quantized = dtype in (np.uint8, np.int8, np.int16)
        converted = []
        for operand in self.operands:
            values = getattr(operand, "values", operand)
            is_weights = isinstance(operand, Weights)
            is_constant = isinstance(operand, Weights | Bias)
            if operand is None:
                converted.append(None)
            elif isinstance(operand, Input) or values.dtype != F32:
                converted.append(Operand(values, values, (), not isinstance(operand, Input)))
            elif isinstance(operand, Bias) and is_quantized:
                scale = math.prod(each.quantization[0] for each in converted if each.quantization)
                bias_type = np.int64 if dtype == np.int16 else np.int32
                converted.append(quantize_operand(values, bias_type, (scale, scale * 0, 0), True))
            elif is_weights and (operand.dtype or (is_quantized and self.op in WEIGHTED_BUILTINS)):
                stored_type = operand.dtype or (np.uint8 if dtype == np.uint8 else np.int8)
                is_symmetric = stored_type == np.int8 and not operand.has_zero_point
                quantization = choose_quantization(values, stored_type, operand.axis, is_symmetric)
                converted.append(quantize_operand(values, stored_type, quantization, True))
            elif is_quantized:
                quantization = shared_quantization or choose_quantization(values, dtype)
                converted.append(quantize_operand(values, dtype, quantization, is_constant))
            else:
                values = np.asarray(values if dtype == F32 else values > 0 if dtype.kind == "b" else values * 3, dtype)
                converted.append(Operand(values, values.astype(F32), (), is_constant))
        return converted

    def pack_model(self, operands, results, variant="", use_real_values=False):
        """Return the model's bytes and inputs."""
        model = FlatModel(self.format)
        inputs = []
        indices = []

        def declare_shape(values):
            return [-1, *values.shape[1:]] if values.ndim and variant == "resized" else values.shape

        def add_input(values, quantization=()):
            inputs.append(values)
            return model.add_input(f"x{len(inputs)}", values.dtype, declare_shape(values), *quantization)

        for index, operand in enumerate(operands):
            if operand is None:
                indices.append(-1)
                continue
            values = operand.real_values if use_real_values else operand.values
            quantization = () if use_real_values else operand.quantization
            if operand.is_constant and variant not in ("computed", "dynamic-computed", f"computed-{index}"):
                indices.append(model.add_constant("c", values, *quantization))
            elif variant.startswith("dynamic") and values.ndim and not operand.is_constant:
                reshaped = model.add_tensor("reshaped", values.dtype, values.shape, *quantization)
                indices.append(
                    model.add_operator(
                        "RESHAPE", [add_input(values, quantization), add_input(np.int32(values.shape))], reshaped
                    )
                )
            else:
                indices.append(add_input(values, quantization))
        for index, result in enumerate(results):
            shape = declare_shape(result.values)
            model.graph.outputs.append(model.add_tensor(f"y{index}", result.values.dtype, shape, *result.quantization))
        options = bytes(flexbuffers.Dumps(self.fields)) if self.options == "custom" else self.options
        model.add_operator(self.op, indices, model.graph.outputs, options, **self.fields)
        return model.serialize_model(), inputs

    def compute_results(self, operands, dtype):
        """Return the results for `dtype`, from LiteRT's float32 kernel if it has no kernel for that type."""
        if self.compute_expected:
            values = [operand.real_values for operand in operands]
            return [np.asarray(self.compute_expected(*values), self.result_types[0] or dtype)]
        placeholders = [Operand(np.zeros((1, 1, 1, 1), each or dtype), None) for each in self.result_types]
        try:
            return run_litert(*self.pack_model(operands, placeholders, use_real_values=dtype == F32))
        except Error:
            if dtype == F32:
                raise
        results = self.compute_results(operands, np.dtype(F32))
        return [result.astype(each or dtype) for result, each in zip(results, self.result_types)]

    def build_model(self, variant):
        is_shape_variant = variant.startswith(("resized", "dynamic", "computed"))
        dtype = np.dtype(F32 if is_shape_variant else variant.removesuffix("-shared"))
        if variant == "dynamic-uint8":
            dtype = np.dtype(np.uint8)
        is_quantized = dtype in (np.uint8, np.int8, np.int16)
        shared_quantization = choose_quantization(F32([-8, 12]), dtype) if variant.endswith("-shared") else None
        operands = self.convert_operands(dtype, shared_quantization)
        results = []
        tolerance = 0
        for values, result_type in zip(
            self.compute_results(operands, np.dtype(F32) if is_quantized else dtype), self.result_types
        ):
            if is_quantized and not result_type:
                limits = F32(FIXED_RANGES.get(self.op, values * 1.2))
                results.append(
                    quantize_operand(values, dtype, shared_quantization or choose_quantization(limits, dtype))
                )
                tolerance = 2
            else:
                results.append(Operand(values, values))
        if dtype == F32 and self.format == "tflite" and any(operand and operand.quantization for operand in operands):
            tolerance = 0.03 * abs(results[0].values).max()  # a hybrid kernel quantizes its input
        return Model(*self.pack_model(operands, results, variant), [result.values for result in results], tolerance)


SPECS = []


def add_spec(op, operands, options=None, variants=SHAPE_VARIANTS, results=(None,), **fields):
    format = fields.pop("format", "tflite")
    compute_expected = fields.pop("compute_expected", None)
    SPECS.append(OperatorSpec(op, operands, options, fields, variants, tuple(results), format, compute_expected))


IMAGE = create_data(2, 5, 6, 4)
CUBE = create_data(2, 3, 4)
MATRIX = create_data(3, 8)
RANK_5 = create_data(2, 3, 2, 3, 4)
RANKS = [create_data(), create_data(19), MATRIX, CUBE, IMAGE, RANK_5]
BROADCAST_SHAPES = [
    ((), ()),
    ((3, 7), ()),
    ((), (3, 7)),
    ((2, 1, 4), (3, 1)),
    ((4,), (2, 3, 2, 4)),
    ((2, 1, 3, 1), (1, 4, 1, 5)),
    ((2, 3, 2, 3, 4), (2, 3, 2, 3, 4)),
    ((2, 3, 2, 3, 4), (4,)),
    ((2, 3, 2, 3, 4), ()),
    ((1, 3, 2, 3, 4), (1, 3, 2, 3, 4)),
    ((1, 3, 2, 3, 4), (4,)),
    ((2, 3, 2, 3, 1), (2, 3, 2, 3, 1)),
    ((2, 3, 2, 3, 1), (3, 1)),
    ((2, 1, 2, 1, 4), (1, 3, 1, 3, 1)),
]
COMPARISONS = ["EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"]
ACTIVATIONS = (1, 2, 3, 4)  # RELU, RELU_N1_TO_1, RELU6, TANH


def add_unary_specs():
    names = "ABS COS ELU EXP FLOOR GELU LOGISTIC NEG RELU RELU6 RELU_N1_TO_1 ROUND SIN SQUARE TANH ZEROS_LIKE"
    for op in names.split():
        add_spec(op, [IMAGE], "Gelu" if op == "GELU" else None, ALL_VARIANTS)
        add_spec(op, [RANKS[0]], "Gelu" if op == "GELU" else None, "float32")
        add_spec(op, [RANK_5 * 10], "Gelu" if op == "GELU" else None, "float32")
    for op in ("LOG", "RSQRT", "SQRT"):
        add_spec(op, [create_positive(2, 3, 2, 3, 4)], None, ALL_VARIANTS)
    add_spec("ROUND", [F32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5])], None, "float32")
    add_spec("GELU", [IMAGE], "Gelu", "float32", approximate=True)
    add_spec("LOGICAL_NOT", [CUBE], None, "bool")
    add_spec("Erf", [CUBE], "custom", ALL_VARIANTS, compute_expected=np.vectorize(math.erf))
    for alpha in (0.1, -0.5, 2.0):
        add_spec("LEAKY_RELU", [CUBE], "LeakyRelu", ALL_VARIANTS, alpha=alpha)
    for data in RANKS[1:]:
        variants = ALL_VARIANTS if data is CUBE else KERNEL_VARIANTS
        add_spec("LOG_SOFTMAX", [data], None, variants)
        add_spec("SOFTMAX", [data], "Softmax", variants, beta=1.0)
        add_spec("SOFTMAX", [data], "Softmax", KERNEL_VARIANTS, beta=0.5)
        if data is not RANK_5:
            add_spec("L2_NORMALIZATION", [data], "L2Norm", variants)
    add_spec("SOFTMAX", [F32([[1e3, -1e9, 999], [-1e4, -1e4, -1e4]])], "Softmax", "float32", beta=1.0)
    add_spec("L2_NORMALIZATION", [CUBE], "L2Norm", "float32", format="circle", fusedActivationFunction=1)
    add_spec("L2_NORMALIZATION", [np.zeros((2, 4), F32)], "L2Norm", "float32")
    for data in (RANKS[0], RANK_5):
        add_spec("RANK", [data], None, f"{SHAPE_VARIANTS} int8", [np.int32])
        add_spec("SHAPE", [data], "Shape", f"{SHAPE_VARIANTS} int8", [np.int32], outType=2)
        add_spec("SHAPE", [data], "Shape", "float32", [np.int64], outType=4)
    for dtype in (F32, np.int32, np.int64, bool):
        add_spec("CAST", [CUBE], None, f"{SHAPE_VARIANTS} {INTEGER_VARIANTS}", [dtype])
        add_spec("CAST", [CUBE], None, "uint8 int8", [dtype], format="circle")
    for source, target in product((np.uint8, np.int8, np.int16, F32), repeat=2):
        add_spec("CAST", [Input(abs(create_data(np.dtype(source).num) * 9).astype(source))], None, "float32", [target])


def add_binary_specs():
    arithmetic = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div"}
    others = ["FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "POW", "PRELU"]
    for op in [*arithmetic, *others, *COMPARISONS, "LOGICAL_AND", "LOGICAL_OR"]:
        results = [bool if op in COMPARISONS else None]
        for shapes in [((2, 3, 7), (2, 3, 7)), ((2, 3, 7), (7,)), *BROADCAST_SHAPES]:
            left = create_positive(*shapes[0]) / 2 if op == "POW" else create_data(*shapes[0])
            right = create_data(*shapes[1], seed=2)
            variants = "float32 int32 uint8 int8" if op in arithmetic else "float32"
            if op in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
                right = np.asarray(np.sign(right) * create_positive(*shapes[1]))
            if op in COMPARISONS:
                left = np.asarray(np.rint(left))
                right = np.asarray(np.rint(right))
            if shapes[0] == (2, 3, 7):
                variants = ALL_VARIANTS.replace(" bool", "") if "DIV" in op or "MOD" in op else ALL_VARIANTS
            if op == "POW":
                right = np.asarray(abs(right) / 4)
            if op == "FLOOR_MOD" and len(shapes[0]) == 5:
                variants += " int64"
            if shapes[0] == (2, 1, 4):
                variants += " resized dynamic"
            if op.startswith("LOGICAL"):
                add_spec(op, [Input(np.asarray(left > 0)), Input(np.asarray(right > 0))], None, "bool", [bool])
            elif op != "PRELU" or np.broadcast_shapes(*shapes) == shapes[0]:
                add_spec(op, [left, right], arithmetic.get(op), variants, results)
    for (op, options), activation in product(arithmetic.items(), ACTIVATIONS[:3]):
        operands = [CUBE, Weights(create_positive(4))]
        add_spec(op, operands, options, f"{KERNEL_VARIANTS} int32 int64", fusedActivationFunction=activation)
    for op in ("ADD", "SUB", "MUL", "MAXIMUM", "FLOOR_MOD", "LESS", "EQUAL"):
        operands = [Input(np.int64([2**40 + 1, -(2**35), 7])), Input(np.int64([2**20, 3, 2**32 + 7]))]
        add_spec(op, operands, arithmetic.get(op), "int64", [bool if op in COMPARISONS else None])
    add_spec("ADD", [CUBE, CUBE], "Add", "float32", format="circle", fusedActivationFunction=4)
    for op, dtype in product(("ADD", "MUL", "MAXIMUM", "LESS", "CONCATENATION"), (np.int8, np.int16)):
        operands = [CUBE, Weights(create_positive(2, 3, 4), dtype=dtype)]
        options = None if op in ("MAXIMUM", "LESS") else op.title()
        add_spec(op, operands, options, "uint8", [bool if op == "LESS" else None], format="circle")
    add_spec("AddV2", [CUBE, create_data(4)], "custom", ALL_VARIANTS, format="circle")
    for data in (RANKS[0], CUBE, RANK_5):
        add_spec("ADD_N", [data, np.asarray(data * 2), np.asarray(data - 1)], None, ALL_VARIANTS)
    for op, condition_shape in product(("SELECT", "SELECT_V2"), ((4, 3, 4), (4,), ())):
        condition = Input(np.asarray(create_data(*condition_shape, seed=3) > 0.5))
        add_spec(op, [condition, create_data(4, 3, 4), create_positive(4, 3, 4)], None, ALL_VARIANTS)
    for left, right in BROADCAST_SHAPES:
        condition = Input(np.asarray(create_data(*right, seed=3) > 0.5))
        add_spec("SELECT_V2", [condition, create_data(*left), create_positive(*right)], compute_expected=np.where)
        add_spec(
            "SELECT",
            [Input(np.asarray(create_data(*left, seed=3) > 0.5)), create_data(*left), create_positive(*left)],
            compute_expected=np.where,
        )


def add_reduction_specs():
    axes = [
        (CUBE, [1]),
        (CUBE, [-1]),
        (IMAGE, [1, 2]),
        (IMAGE, [2, 1]),
        (IMAGE, [0, -1]),
        (IMAGE, [1, 1]),
        (IMAGE, [3]),
    ]
    axes += [
        (IMAGE, [1]),
        (CUBE, [0, 1, 2]),
        (CUBE, []),
        (RANK_5, [1, 3]),
        (RANKS[1], [0]),
        (MATRIX, 1),
        (CUBE, [1, 2]),
    ]
    for (data, axis), keep_dims in product(axes, (False, True)):
        is_typical = axis in ([-1], [1, 2])
        for op in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_PROD"):
            variants = ALL_VARIANTS if is_typical else "float32 dynamic uint8" if op == "MEAN" else "float32"
            operand = np.clip(data, -0.7, 0.7) if op == "REDUCE_PROD" else data - 3
            add_spec(op, [operand, np.int32(axis)], "Reducer", variants, keepDims=keep_dims)
        add_spec("REDUCE_ANY", [data - 3, np.int32(axis)], "Reducer", "bool", keepDims=keep_dims)
        add_spec("REDUCE_ALL", [data + 2, np.int32(axis)], "Reducer", "bool", keepDims=keep_dims)
    for keep_dims in (False, True):
        reduce_all = partial(lambda data, _, keep_dims: data.all(1, keepdims=keep_dims), keep_dims=keep_dims)
        add_spec("All", [CUBE + 1, create_ints(1)], "custom", "bool", keep_dims=keep_dims, compute_expected=reduce_all)
    for (op, options), (data, axis) in product(
        (("ARG_MAX", "ArgMax"), ("ARG_MIN", "ArgMin")), ((IMAGE, 1), (CUBE, -1), (RANK_5, 0), (RANKS[1], 0))
    ):
        variants = ALL_VARIANTS if data is IMAGE else SHAPE_VARIANTS
        add_spec(op, [np.rint(data), create_ints(axis)], options, variants, [np.int32], outputType=2)
        add_spec(op, [data, np.int32(axis)], options, "float32 int32", [np.int64], outputType=4)
        add_spec(op, [data, np.int64([axis])], options, "float32", [np.int32], outputType=2)


def add_window_specs():
    windows = [
        {"padding": 0, "strideH": 1, "strideW": 1},
        {"padding": 1, "strideH": 1, "strideW": 1},
        {"padding": 0, "strideH": 2, "strideW": 2},
        {"padding": 0, "strideH": 2, "strideW": 3},
        {"padding": 1, "strideH": 2, "strideW": 1},
    ]
    dilations = [{}, {"dilationHFactor": 2, "dilationWFactor": 2}, {"dilationHFactor": 1, "dilationWFactor": 2}]
    activations = [{**windows[0], "fusedActivationFunction": activation} for activation in ACTIVATIONS[:3]]
    dilated = [window | dilation for window, dilation in product(windows, dilations)]
    for fields, size in product([*dilated, *activations], ((3, 3), (2, 3), (1, 1))):
        variants = f"{SHAPE_VARIANTS} uint8 int8" if size == (2, 3) else KERNEL_VARIANTS
        add_spec(
            "CONV_2D",
            [IMAGE, Weights(create_data(3, *size, 4) / 4), Bias(create_data(3))],
            "Conv2D",
            variants,
            **fields,
        )
        multiplier = 2 if size == (2, 3) else 1
        operands = [IMAGE, Weights(create_data(1, *size, 4 * multiplier) / 2), Bias(create_data(4 * multiplier))]
        add_spec("DEPTHWISE_CONV_2D", operands, "DepthwiseConv2D", variants, depthMultiplier=multiplier, **fields)
    for format, per_channel, dtype in product(("tflite", "circle"), (False, True), (None, np.int8)):
        variants = "float32" if dtype else "uint8 int8 int16"
        for fields in (windows[0], windows[3], dilated[1], activations[0]):
            weights = Weights(create_data(3, 3, 3, 4), 0 if per_channel else None, dtype)
            add_spec("CONV_2D", [IMAGE, weights, Bias(create_data(3))], "Conv2D", variants, format=format, **fields)
            operands = [
                IMAGE,
                Weights(create_data(1, 3, 3, 4), 3 if per_channel else None, dtype),
                Bias(create_data(4)),
            ]
            add_spec(
                "DEPTHWISE_CONV_2D", operands, "DepthwiseConv2D", variants, format=format, depthMultiplier=1, **fields
            )
        for activation in (0, 1, 3):
            operands = [MATRIX, Weights(create_data(5, 8), 0 if per_channel else None, dtype), Bias(create_data(5))]
            add_spec(
                "FULLY_CONNECTED",
                operands,
                "FullyConnected",
                variants,
                format=format,
                fusedActivationFunction=activation,
            )
    for axis, op in ((0, "CONV_2D"), (3, "DEPTHWISE_CONV_2D")):
        options = "DepthwiseConv2D" if axis else "Conv2D"
        multiplier = {"depthMultiplier": 1} if axis else {}
        weights = create_data(1 if axis else 4, 3, 3, 4)
        bias = Bias(create_data(4))
        for format, fields in product(("tflite", "circle"), (windows[0], windows[3], dilated[1], activations[0])):
            operands = [IMAGE[:1], Weights(weights, axis, np.int8), bias]
            add_spec(op, operands, options, "float32", format=format, **fields, **multiplier)
        operands = [create_data(500, 5, 6, 4), Weights(weights, axis, np.int8), bias]  # overflows a buffer by 60 kB
        add_spec(op, operands, options, "float32", **windows[0], **multiplier)
        for channel_axis in (None, axis):
            operands = [IMAGE, Weights(weights + 2, channel_axis, has_zero_point=True), bias]
            add_spec(op, operands, options, "int8", format="circle", **windows[0], **multiplier)
        operands = [
            create_data(1, 20, 17, 40),
            Weights(create_data(1 if axis else 40, 3, 3, 40) / 9),
            Bias(create_data(40)),
        ]
        add_spec(op, operands, options, KERNEL_VARIANTS, **windows[2], **multiplier)
        variants = "float32 dynamic dynamic-computed dynamic-uint8"
        for strides in ({"strideH": 1, "strideW": 3}, {"strideH": 3, "strideW": 1}):
            add_spec(op, [IMAGE, Weights(weights), bias], options, variants, **strides, **multiplier)
            add_spec(op, [IMAGE, Weights(weights), bias], options, variants, **strides, **dilations[1], **multiplier)
        add_spec(
            op,
            [IMAGE, Weights(weights), bias],
            options,
            "float32",
            format="circle",
            fusedActivationFunction=4,
            **windows[0],
            **multiplier,
        )
        add_spec(op, [IMAGE, Weights(weights), None], options, "float32", format="circle", **windows[0], **multiplier)
    add_spec(
        "CONV_2D",
        [IMAGE, Weights(create_data(3, 5, 6, 4) / 9), Bias(create_data(3))],
        "Conv2D",
        KERNEL_VARIANTS,
        **windows[1],
    )
    for size in ((3, 3), (1, 1)):
        grouped = [IMAGE, Weights(create_data(6, *size, 2)), Bias(create_data(6))]
        add_spec("CONV_2D", grouped, "Conv2D", KERNEL_VARIANTS, **windows[0])
    for multiplier in (0, 1):  # LiteRT derives the multiplier from the shapes
        operands = [IMAGE, Weights(create_data(1, 3, 3, 8)), Bias(create_data(8))]
        add_spec(
            "DEPTHWISE_CONV_2D", operands, "DepthwiseConv2D", KERNEL_VARIANTS, depthMultiplier=multiplier, **windows[0]
        )
    for op, fields in product(("AVERAGE_POOL_2D", "MAX_POOL_2D"), [*windows, *activations]):
        variants = ALL_VARIANTS if fields is windows[0] else "float32 dynamic uint8-shared int8-shared"
        add_spec(op, [IMAGE], "Pool2D", variants, filterHeight=3, filterWidth=2, **fields)
    for fields, bias in product((windows[0], activations[0]), ([], [Bias(create_data(3))])):
        operands = [create_ints(2, 5, 6, 3), Weights(create_data(3, 3, 3, 4)), IMAGE, *bias]
        add_spec("TRANSPOSE_CONV", operands, "TransposeConv", KERNEL_VARIANTS, **fields)
    for op, size, (align_corners, half_pixel_centers) in product(
        ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), ((10, 12), (7, 4), (1, 1)), ((0, 0), (1, 0), (0, 1))
    ):
        variants = ALL_VARIANTS if size == (7, 4) else "float32 uint8-shared int8-shared"
        fields = {"alignCorners": align_corners, "halfPixelCenters": half_pixel_centers}
        add_spec(op, [IMAGE, np.int32(size)], op.title().replace("_", ""), variants, **fields)


def add_matrix_specs():
    for data, keep_dims, bias in product(RANKS[2:], (False, True), (None, Bias(create_data(5)))):
        operands = [data, Weights(create_data(5, data.shape[-1])), bias]
        add_spec("FULLY_CONNECTED", operands, "FullyConnected", f"{SHAPE_VARIANTS} uint8 int8", keepNumDims=keep_dims)
    for shape, keep_dims in (((8,), False), ((8,), True), ((2, 2, 4), False), ((1, 1, 8), True), ((3, 16), False)):
        operands = [create_data(*shape), Weights(create_data(5, 8)), Bias(create_data(5))]
        add_spec("FULLY_CONNECTED", operands, "FullyConnected", keepNumDims=keep_dims)
    for activation in ACTIVATIONS[:3]:
        operands = [MATRIX, Weights(create_data(5, 8)), Bias(create_data(5))]
        add_spec("FULLY_CONNECTED", operands, "FullyConnected", ALL_VARIANTS, fusedActivationFunction=activation)
    batch_shapes = [((), ()), ((2,), (2,)), ((2, 3), ()), ((), (2,)), ((2, 1), (1, 3)), ((2, 1, 2), (3, 2))]
    for (left, right), adjoint_left, adjoint_right in product(batch_shapes, (False, True), (False, True)):
        x = create_data(*left, *((4, 3) if adjoint_left else (3, 4)))
        y = create_data(*right, *((5, 4) if adjoint_right else (4, 5)))
        variants = ALL_VARIANTS if left == (2,) else SHAPE_VARIANTS
        add_spec("BATCH_MATMUL", [x, y], "BatchMatMul", variants, adjX=adjoint_left, adjY=adjoint_right)
        add_spec("BATCH_MATMUL", [x, Weights(y)], "BatchMatMul", "float32", adjX=adjoint_left, adjY=adjoint_right)
        add_spec("BatchMatMulV2", [x, y], "custom", "float32", format="circle", adj_x=adjoint_left, adj_y=adjoint_right)
    for data in RANKS[1:5]:
        gamma = Weights(create_data(data.shape[-1]))
        add_spec("RMS_NORM", [data, gamma], "RmsNorm", format="circle", epsilon=0.1)
        add_spec("RMS_NORM", [data, Weights(F32([2]))], "RmsNorm", "float32", format="circle", epsilon=0.0)
    operands = [IMAGE, Weights(create_data(4)), Weights(create_positive(4))]
    add_spec("INSTANCE_NORM", operands, "InstanceNorm", format="circle", epsilon=0.1)
    add_spec("Einsum", [CUBE, create_data(4, 5)], "custom", equation="abc,cd->abd", compute_expected=np.matmul)
    add_spec("MatrixBandPart", [CUBE, np.int32(-1), np.int32(0)], "custom", compute_expected=lambda x, *_: np.tril(x))
    add_spec("UnknownOperator", [CUBE], None, "float32", compute_expected=np.negative)
    add_spec("UnknownOperator", [CUBE], "custom", "float32", size=1, compute_expected=np.negative)
    add_spec("Erf", [MATRIX], None, "float32", compute_expected=np.vectorize(math.erf))

    def normalize_batch(x, scale, offset, *_):
        return (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-3) * scale + offset

    def normalize_with_statistics(x, scale, offset, mean, variance):
        return (x - mean) / np.sqrt(variance + 1e-3) * scale + offset

    operands = [IMAGE, *(Weights(create_positive(4) + index) for index in range(4))]
    for is_training, function in ((True, normalize_batch), (False, normalize_with_statistics)):
        fields = {"is_training": is_training, "epsilon": 1e-3, "data_format": "NHWC"}
        add_spec("FusedBatchNormV3", operands, "custom", compute_expected=function, **fields)

    def normalize_channels_first(x, *parameters):
        return normalize_batch(x.transpose(0, 2, 3, 1), *parameters).transpose(0, 3, 1, 2)

    fields = {"is_training": True, "epsilon": 1e-3, "data_format": "NCHW"}
    operands = [create_data(2, 4, 3, 4), *operands[1:]]
    add_spec("FusedBatchNormV3", operands, "custom", "float32", compute_expected=normalize_channels_first, **fields)

    def rotate_halves(x, sine, cosine):
        return x * cosine + np.concatenate([-x[..., 2:], x[..., :2]], -1) * sine

    for shape, table_shape in (
        ((1, 1, 1, 4),) * 2,
        ((1, 2, 1, 4), (1, 1, 1, 4)),
        ((1, 2, 3, 4),) * 2,
        ((1, 2, 3, 4), (1, 1, 3, 4)),
    ):
        operands = [create_data(*shape), create_data(*table_shape, seed=1), create_data(*table_shape, seed=2)]
        add_spec("ROPE", operands, "RoPE", format="circle", compute_expected=rotate_halves)


def slice_array(data, begin, sizes):
    return data[tuple(slice(start, None if size < 0 else start + size) for start, size in zip(begin, sizes))]


def add_shape_specs():
    for shape in ([4, 6], [-1, 2], [2, 1, 3, 2, 2]):
        add_spec("RESHAPE", [CUBE, np.int32(shape)], None, ALL_VARIANTS if len(shape) == 5 else SHAPE_VARIANTS)
        add_spec("RESHAPE", [CUBE], "Reshape", newShape=shape)
    add_spec("RESHAPE", [create_data(1, 1), create_ints()], None, "float32 computed")
    for axes in ([], [1], [-1], [1, 3], [3, 1]):
        add_spec(
            "SQUEEZE",
            [create_data(2, 1, 3, 1)],
            "Squeeze",
            ALL_VARIANTS if axes == [1] else SHAPE_VARIANTS,
            squeezeDims=axes,
        )
    for axis in (create_ints(0), np.int32(3), create_ints(-1), create_ints(-3), np.int64([1])):
        add_spec("EXPAND_DIMS", [CUBE, axis], None, ALL_VARIANTS if axis.ndim == 0 else SHAPE_VARIANTS)
    permutations = [[0], [1, 0], [0, 1], [2, 0, 1], [0, 2, 1], [0, 3, 1, 2], [3, 2, 1, 0], [0, 2, 1, 3], [0, -1, 1, 2]]
    for permutation in [*permutations, [4, 0, 3, 1, 2], [0, 1, 2, 4, 3], [0, 2, 1, 3, 4]]:
        variants = ALL_VARIANTS if permutation in ([1, 0], [3, 2, 1, 0]) else SHAPE_VARIANTS
        add_spec("TRANSPOSE", [RANKS[len(permutation)], np.int32(permutation)], None, variants)
    add_spec("TRANSPOSE", [create_data(1, 3, 1, 4), create_ints(3, 0, 2, 1)])
    for data, axis in ((RANKS[1][:6], 0), (CUBE, 0), (CUBE, -1), (IMAGE, 2), (RANK_5, 2), (RANK_5, -1)):
        variants = ALL_VARIANTS if data is IMAGE else f"{SHAPE_VARIANTS} int32"
        size = data.shape[axis]
        add_spec("CONCATENATION", [data, data * 2, data - 1], "Concatenation", variants, axis=axis)
        add_spec("PACK", [data, data * 2], "Pack", variants, axis=axis, valuesCount=2)
        add_spec("UNPACK", [data], "Unpack", variants, [None] * size, axis=axis, num=size)
        add_spec("SPLIT", [np.int32(axis), data], "Split", variants, [None] * 2, numSplits=2)
        for sizes in (create_ints(1, size - 1), create_ints(-1, 1)):
            add_spec("SPLIT_V", [data, sizes, np.int32(axis)], "SplitV", variants, [None] * 2, numSplits=2)
        add_spec("REVERSE_V2", [data, create_ints(axis)], None, variants)
    add_spec("SPLIT_V", [CUBE, create_ints(3), np.int32(1)], "SplitV", numSplits=1)
    add_spec("REVERSE_V2", [IMAGE, create_ints(1, 2)])
    add_spec("PACK", [RANKS[0], create_positive()], "Pack", "float32 int32", valuesCount=2)
    add_spec("CONCATENATION", [CUBE, CUBE], "Concatenation", "float32", format="circle", fusedActivationFunction=1)
    add_spec("CONCATENATION", [CUBE, create_data(2, 0, 4)], "Concatenation", "float32", axis=1)
    for data, dtype in product(RANKS[1:], (np.int32, np.int64)):
        variants = ALL_VARIANTS if data is IMAGE and dtype is np.int32 else SHAPE_VARIANTS
        paddings = dtype([[1, 0], [0, 2], [2, 1], [1, 1], [0, 1]][: data.ndim])
        add_spec("PAD", [data, paddings], None, variants)
        add_spec("PADV2", [data, paddings, Weights(F32([-2]))], None, variants)
        add_spec("TILE", [data, dtype([2, 1, 3, 1, 2][: data.ndim])], None, variants)
        operands = [data, dtype([1, 0, 1, 1, 2][: data.ndim]), dtype([1, 2, -1, 2, 1][: data.ndim])]
        add_spec("SLICE", operands, None, variants, compute_expected=slice_array)
        shape = dtype([2, *data.shape[:-1], 3])
        add_spec("BROADCAST_TO", [data[..., :1], shape], None, variants, format="circle")
        add_spec("FILL", [dtype(data.shape), create_positive()], None, variants)
    for shape in ((1, 3, 2, 3, 4), (2, 3, 2, 3, 1)):
        operands = [create_data(*shape), create_ints(0, 1, 0, 1, 0), create_ints(-1, 2, 1, 2, -1)]
        add_spec("SLICE", operands, None, "float32", compute_expected=slice_array)
    add_spec("BroadcastTo", [create_data(3, 1), create_ints(2, 3, 4)], "custom", format="circle")
    add_spec("BROADCAST_TO", [CUBE, create_ints(2, 3, 4)], format="circle")
    add_spec("BROADCAST_TO", [create_data(1), np.int64([3])], format="circle")
    add_spec("BROADCAST_TO", [RANKS[0], create_ints(2, 3)], format="circle")
    for limits in ((1, 9, 2), (5, -2, -1.5), (0, 1.4, 0.4)):
        add_spec("RANGE", [Weights(np.array(limit, F32)) for limit in limits], None, "float32 computed int32 int64")
    add_spec("DEPTH_TO_SPACE", [create_data(2, 2, 3, 8)], "DepthToSpace", ALL_VARIANTS, blockSize=2)
    add_spec("SPACE_TO_DEPTH", [create_data(2, 4, 6, 3)], "SpaceToDepth", ALL_VARIANTS, blockSize=2)
    for margins in ([[0, 0], [0, 0]], [[1, 1], [1, 2]]):
        add_spec(
            "SPACE_TO_BATCH_ND", [create_data(2, 4, 6, 3), create_ints(2, 3), np.int32(margins)], None, ALL_VARIANTS
        )
        add_spec(
            "BATCH_TO_SPACE_ND", [create_data(12, 2, 3, 2), create_ints(2, 3), np.int32(margins)], None, ALL_VARIANTS
        )
        add_spec("SPACE_TO_BATCH_ND", [create_data(2, 4, 3), create_ints(2), np.int32(margins[:1])])
        add_spec("BATCH_TO_SPACE_ND", [create_data(4, 3, 2), create_ints(2), np.int32(margins[:1])])


def add_indexing_specs():
    for data, axis, indices in product((CUBE, RANK_5), (0, 1, -1), (np.int32(1), np.int64([[1, 0, 1], [0, 0, 1]]))):
        variants = ALL_VARIANTS if data is CUBE and axis == 1 else SHAPE_VARIANTS
        add_spec("GATHER", [data, indices], "Gather", variants, axis=axis)
    for axis, batch_dims in ((1, 1), (2, 1), (2, -1)):
        add_spec("GATHER", [CUBE, create_ints([2, 0], [1, 2])], "Gather", axis=axis, batchDims=batch_dims)
    add_spec("GATHER", [create_data(1, 3, 4), create_ints([2, 0])], "Gather", axis=1, batchDims=1)
    add_spec("EMBEDDING_LOOKUP", [Input(create_ints(2, 0)), Weights(MATRIX)])
    add_spec("HASHTABLE_LOOKUP", [Input(create_ints(5, 1)), create_ints(1, 3, 5), MATRIX], results=[None, np.uint8])
    for axis, indices in product((-1, 0, 1), (create_ints(2, 0, -1, 7), np.int64([[1, 0], [2, 2]]))):
        operands = [Input(indices), np.int32(3), Weights(np.array(5, F32)), Weights(np.array(-1, F32))]
        add_spec("ONE_HOT", operands, "OneHot", ALL_VARIANTS if axis == -1 else SHAPE_VARIANTS, axis=axis)
    slices = [
        (IMAGE, [0, 1, 0, 1], [2, 4, 6, 3], [1, 2, 4, 1], {}),
        (CUBE, [-1, -1, 3], [-3, 0, 0], [-1, -1, -2], {}),
        (CUBE, [0, -2, -9], [9, -1, 99], [1, 1, 1], {}),
        (CUBE, [1, 1, 1], [1, 2, 2], [1, 1, 1], {"beginMask": 5, "endMask": 3}),
        (CUBE, [0, 0, 0], [0, 0, 0], [1, -1, -2], {"beginMask": 7, "endMask": 7}),
        (CUBE, [0, 1, 0], [2, 2, 4], [1, 1, 1], {"shrinkAxisMask": 2}),
        (CUBE, [0, -1, 0], [0, 0, 0], [1, 1, 1], {"shrinkAxisMask": 2, "beginMask": 5, "endMask": 5}),
        (CUBE, [1, 1, 1], [2, 2, 2], [1, 1, 1], {"shrinkAxisMask": 7}),
        (RANKS[1], [3], [4], [1], {"shrinkAxisMask": 1}),
        (CUBE, [1], [2], [1], {}),
        (CUBE, [0, 1], [2, 3], [1, 1], {}),
        (CUBE, [0, 1], [0, 3], [1, 1], {"ellipsisMask": 1}),
        (CUBE, [0, 0, 1], [0, 2, 3], [1, 1, 1], {"ellipsisMask": 1}),
        (CUBE, [0, 0, 1], [0, 2, 3], [1, 1, 1], {"ellipsisMask": 1, "beginMask": 1, "endMask": 1}),
        (CUBE, [0, 0, 1], [2, 0, 3], [1, 1, 1], {"newAxisMask": 2}),
        (CUBE, [0, 0, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1], {"newAxisMask": 8, "beginMask": 7, "endMask": 7}),
        (CUBE, [0, 0, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1], {"newAxisMask": 2, "beginMask": 13, "endMask": 13}),
        (CUBE, [0, 1, 1], [2, 2, 2], [1, 1, 1], {"offset": True}),
        (CUBE, [0, 2, 0], [2, 1, 4], [1, 1, 1], {}),
        (RANK_5, [0, 1, 0, 1, 0], [2, 3, 1, 3, 4], [1, 1, 1, 1, 2], {}),
    ]
    for data, begin, end, strides, fields in slices:
        operands = [data, np.int32(begin), np.int32(end), np.int32(strides)]
        add_spec("STRIDED_SLICE", operands, "StridedSlice", ALL_VARIANTS if data is IMAGE else SHAPE_VARIANTS, **fields)


def finish_model(model, outputs, inputs, tolerance=0):
    model.graph.outputs = outputs
    content = model.serialize_model()
    return Model(content, inputs, run_litert(content, inputs), tolerance)


def build_requantization(source_type, target_type, axis=None):
    model = FlatModel()
    source = Operand(IMAGE, IMAGE)
    if source_type != F32:
        source = quantize_operand(IMAGE, source_type, choose_quantization(IMAGE, source_type))
    target = Operand(source.real_values, source.real_values)
    if target_type != F32:
        target = quantize_operand(
            source.real_values, target_type, choose_quantization(IMAGE * 0.7 + 1, target_type, axis)
        )
    x = model.add_input("x", source_type, IMAGE.shape, *source.quantization)
    y = model.add_tensor("y", target_type, IMAGE.shape, *target.quantization)
    model.graph.outputs = [model.add_operator("DEQUANTIZE" if target_type == F32 else "QUANTIZE", [x], y)]
    return Model(model.serialize_model(), [source.values], [target.values], 0 if target_type == F32 else 2)


def build_quantized_cast():
    """In tflite, CAST converts the integer values and ignores the scale."""
    model = FlatModel()
    y = model.add_operator("CAST", [model.add_input("x", np.uint8, [3], 0.5, 100)], model.add_tensor("y", F32, [3]))
    return finish_model(model, [y], [np.uint8([0, 7, 255])])


def build_unnamed_tensor():
    model = FlatModel()
    y = model.add_operator("NEG", [model.add_input(None, F32, CUBE.shape)], model.add_tensor("y", F32, CUBE.shape))
    return finish_model(model, [y], [CUBE])


def build_stateless_random():
    """LiteRT has no such operator, so this checks only the shape and that the values are in [0, 1]."""
    model = FlatModel()
    operands = [model.add_constant("shape", create_ints(2, 3)), model.add_input("seed", np.int32, [2])]
    model.graph.outputs = [model.add_operator("StatelessRandomUniform", operands, model.add_tensor("y", F32, [2, 3]))]
    return Model(model.serialize_model(), [create_ints(1, 2)], [np.full((2, 3), 0.5, F32)], 0.5)


def build_shape_consumer(op, has_consumer):
    """A SHAPE computes the last index operand of `op`, whose result is the output or the input of a NEG."""
    model = FlatModel()
    inputs = [MATRIX, create_data(4, 6) if op == "RESHAPE" else create_data(2, 5)]
    x = model.add_input("x", F32, MATRIX.shape)
    shape = model.add_operator(
        "SHAPE",
        [model.add_input("like", F32, inputs[1].shape)],
        model.add_tensor("shape", np.int32, [2]),
        "Shape",
        outType=2,
    )
    y = model.add_tensor("y", F32, inputs[1].shape)
    if op == "RESHAPE":
        model.add_operator(op, [x, shape], y)
    else:
        operands = [
            x,
            model.add_constant("begin", create_ints(0, 0)),
            shape,
            model.add_constant("strides", create_ints(1, 1)),
        ]
        model.add_operator(op, operands, y, "StridedSlice")
    if has_consumer:
        y = model.add_operator("NEG", [y], model.add_tensor("negated", F32, inputs[1].shape))
    return finish_model(model, [y], inputs)


def build_constant_dequantization(dtype, axis):
    model = FlatModel()
    constant = Operand(MATRIX.astype(dtype), None)
    if dtype != np.float16:
        constant = quantize_operand(MATRIX, dtype, choose_quantization(MATRIX, dtype, axis, dtype == np.int8))
    stored = model.add_constant("c", constant.values, *constant.quantization)
    real = model.add_operator("DEQUANTIZE", [stored], model.add_tensor("real", F32, MATRIX.shape))
    y = model.add_operator(
        "ADD", [model.add_input("x", F32, MATRIX.shape), real], model.add_tensor("y", F32, MATRIX.shape), "Add"
    )
    return finish_model(model, [y], [MATRIX])


def build_keep_num_dims(consumers, batch_size):
    """A FULLY_CONNECTED with keep_num_dims, followed by the chain of `consumers`."""
    model = FlatModel()
    shape = [batch_size, 3, 5]
    operands = [model.add_input("x", F32, [batch_size, 3, 4]), model.add_constant("w", create_data(5, 4)), -1]
    y = model.add_operator(
        "FULLY_CONNECTED", operands, model.add_tensor("dense", F32, shape), "FullyConnected", keepNumDims=True
    )
    for op in consumers.split("+"):
        constants, result_shape, options, fields = {
            "RESHAPE": ([create_ints(-1, 15)], [abs(batch_size), 15], None, {}),
            "TANH": ([], shape, None, {}),
            "SOFTMAX": ([], shape, "Softmax", {"beta": 1.0}),
            "ADD": ([create_data(1, 1, 5)], shape, "Add", {}),
            "MUL": ([create_data(5)], shape, "Mul", {}),
            "MEAN": ([create_ints(1)], [batch_size, 5], "Reducer", {}),
            "FULLY_CONNECTED": ([create_data(2, 5), create_data(2)], [abs(batch_size) * 3, 2], "FullyConnected", {}),
        }[op]
        operands = [y, *(model.add_constant("c", values) for values in constants)]
        y = model.add_operator(op, operands, model.add_tensor(op, F32, result_shape), options, **fields)
    return finish_model(model, [y], [create_data(2 if batch_size < 0 else batch_size, 3, 4)])


def build_residual(batch_size):
    """tanh(x) + dense(x) * dense(x), where the FULLY_CONNECTED has keep_num_dims."""
    model = FlatModel()
    shape = [batch_size, 3, 4]
    x = model.add_input("x", F32, shape)
    operands = [x, model.add_constant("w", create_data(4, 4)), -1]
    dense = model.add_operator(
        "FULLY_CONNECTED", operands, model.add_tensor("dense", F32, shape), "FullyConnected", keepNumDims=True
    )
    square = model.add_operator("MUL", [dense, dense], model.add_tensor("square", F32, shape), "Mul")
    shortcut = model.add_operator("TANH", [x], model.add_tensor("shortcut", F32, shape))
    y = model.add_operator("ADD", [shortcut, square], model.add_tensor("y", F32, shape), "Add")
    return finish_model(model, [y], [create_data(*shape)])


def add_subgraph(model):
    model.graph = model.create_table("SubGraph", tensors=[], operators=[], inputs=[], outputs=[])
    model.model.subgraphs.append(model.graph)


def build_if(condition, else_op):
    model = FlatModel()
    operands = [model.add_input("condition", bool, [1]), model.add_input("x", F32, CUBE.shape)]
    y = model.add_operator(
        "IF", operands, model.add_tensor("y", F32, CUBE.shape), "If", thenSubgraphIndex=1, elseSubgraphIndex=2
    )
    for op in ("ABS", else_op):
        add_subgraph(model)
        x = model.add_input("x", F32, CUBE.shape)
        model.graph.outputs = [model.add_operator(op, [x], model.add_tensor("y", F32, CUBE.shape)) if op else x]
    model.graph = model.model.subgraphs[0]
    return finish_model(model, [y], [np.array([condition]), CUBE])


def build_while(iteration_count, is_growing):
    model = FlatModel()
    shape = [-1, 8] if is_growing else [1, 8]

    def add_inputs():
        return [model.add_input("counter", np.int32, []), model.add_input("x", F32, shape)]

    def add_results():
        return [model.add_tensor("next_counter", np.int32, []), model.add_tensor("y", F32, shape)]

    outputs = model.add_operator(
        "WHILE", add_inputs(), add_results(), "While", condSubgraphIndex=1, bodySubgraphIndex=2
    )
    add_subgraph(model)
    operands = [add_inputs()[0], model.add_constant("limit", np.int32(iteration_count))]
    model.graph.outputs = [model.add_operator("LESS", operands, model.add_tensor("condition", bool, []))]
    add_subgraph(model)
    counter, x = add_inputs()
    model.graph.outputs = add_results()
    model.add_operator("ADD", [counter, model.add_constant("one", np.int32(1))], model.graph.outputs[0], "Add")
    model.add_operator(
        *(("CONCATENATION", [x, x]) if is_growing else ("ADD", [x, x])),
        model.graph.outputs[1],
        "Concatenation" if is_growing else "Add",
    )
    model.graph = model.model.subgraphs[0]
    return finish_model(model, outputs, [np.array(0, np.int32), MATRIX[:1]])


def build_lstm(features="", **fields):
    """`features` names the optional parts: cifg, peephole, projection, normalization and 20_inputs."""
    model = FlatModel()
    output_size = 3 if "projection" in features else 5
    batch_size = 3 if fields.get("timeMajor") else 2

    def add_weights(count, shape, is_present=True, has_input_gate=True):
        values = [create_data(*shape, seed=len(model.graph.tensors) + index) / 4 for index in range(count)]
        indices = [model.add_constant("w", each) if is_present else -1 for each in values]
        return [-1, *indices[1:]] if has_input_gate and "cifg" in features else indices

    operands = [model.add_input("x", F32, CUBE.shape), *add_weights(4, (5, 4)), *add_weights(4, (5, output_size))]
    operands += add_weights(3, (5,), "peephole" in features) + add_weights(4, (5,))
    operands += add_weights(1, (3, 5), "projection" in features, False)
    operands += add_weights(1, (3,), "projection" in features, False)
    operands += [model.add_tensor("state", F32, [batch_size, size], isVariable=True) for size in (output_size, 5)]
    operands += add_weights(4, (5,), "normalization" in features)
    operands = operands[:20] if "20_inputs" in features else operands
    y = model.add_tensor("y", F32, [2, 3, output_size])
    fields = {"fusedActivationFunction": 4} | fields
    model.add_operator("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, y, "UnidirectionalSequenceLSTM", **fields)
    return finish_model(model, [y], [CUBE])


def build_detection(class_count, **options):
    model = FlatModel()
    inputs = [create_data(1, 6, 4), create_positive(1, 6, class_count + 1) / 8]
    operands = [model.add_input(f"x{index}", F32, values.shape) for index, values in enumerate(inputs)]
    operands.append(model.add_constant("anchors", create_positive(6, 4)))
    outputs = [
        model.add_tensor(f"y{index}", F32, shape) for index, shape in enumerate(([1, 3, 4], [1, 3], [1, 3], [1]))
    ]
    fields = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": class_count}
    fields |= {"nms_score_threshold": 0.01, "nms_iou_threshold": 0.5}
    fields |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0} | options
    model.add_operator("TFLite_Detection_PostProcess", operands, outputs, bytes(flexbuffers.Dumps(fields)))
    return finish_model(model, outputs, inputs)


def list_graph_cases():
    types = (F32, np.uint8, np.int8, np.int16)
    lstm_features = (
        "",
        "20_inputs",
        "cifg",
        "peephole",
        "projection",
        "normalization",
        "peephole+projection+normalization",
    )
    lstm_fields = ({"timeMajor": True}, {"cellClip": 0.3}, {"projClip": 0.3}, {"fusedActivationFunction": 1})
    consumers = ("RESHAPE", "TANH+MUL+SOFTMAX+RESHAPE", "TANH", "MUL", "ADD", "ADD+RESHAPE", "MEAN", "FULLY_CONNECTED")
    builders = [
        *(partial(build_requantization, *pair) for pair in product(types, types) if pair != (F32, F32)),
        *(partial(build_constant_dequantization, *pair) for pair in product((np.uint8, np.int8), (None, 0))),
        partial(build_constant_dequantization, np.float16, None),
        partial(build_requantization, F32, np.uint8, 3),
        *(partial(build_residual, batch_size) for batch_size in (1, 2)),
        build_quantized_cast,
        build_unnamed_tensor,
        build_stateless_random,
        *(partial(build_shape_consumer, *pair) for pair in product(("RESHAPE", "STRIDED_SLICE"), (False, True))),
        *(partial(build_keep_num_dims, *pair) for pair in product(consumers, (1, 2, -1))),
        *(partial(build_if, *pair) for pair in product((True, False), ("NEG", None))),
        *(partial(build_while, *pair) for pair in product((0, 1, 3), (False, True))),
        *(partial(build_lstm, features) for features in lstm_features),
        *(partial(build_lstm, "projection", **fields) for fields in lstm_fields),
        *(partial(build_detection, class_count) for class_count in (1, 3)),
        partial(build_detection, 1, use_regular_nms=True, detections_per_class=2),
    ]
    for builder in builders:
        builder = partial(builder)
        arguments = [getattr(each, "__name__", str(each)) for each in (*builder.args, *builder.keywords.items())]
        yield Case(" ".join([builder.func.__name__.removeprefix("build_"), *arguments]), builder)


add_unary_specs()
add_binary_specs()
add_reduction_specs()
add_window_specs()
add_matrix_specs()
add_shape_specs()
add_indexing_specs()
CASES = [
    *(
        Case(f"{spec.name}: {variant}", partial(spec.build_model, variant))
        for spec in SPECS
        for variant in spec.list_variants()
    ),
    *list_graph_cases(),
]
