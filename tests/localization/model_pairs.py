"""Small pairs of reference and target models, and an in-process `diff`, for the tests of fault localization."""

from pathlib import Path

import numpy as np
from onnxruntime import quantization

from nnpkg_run.commands.diff.models import diff_models
from nnpkg_run.options.commands import DiffOptions
from nnpkg_run.system.worker_pool import ignore_progress
from testdata.builders import FlatModel, save_onnx_model
from tests.harness import F32

_RNG = np.random.default_rng(0)
_FILTERS = [F32(_RNG.normal(0, 0.17, (8, 8, 3, 3))) for _ in range(4)]
_BIASES = [F32(_RNG.normal(0, 1, 8)) for _ in range(4)]
_FILTER_GAINS = {"negated": -1, "gain": 0.9, "NaN": np.nan}
IMAGE_SHAPE = (1, 8, 12, 10)


def diff_in_process(reference, target=None, **options):
    """Run `diff` without a worker process, which is faster and lets a test patch an engine."""
    models = tuple(model if isinstance(model, bytes) else Path(model) for model in (reference, target) if model)
    return diff_models(DiffOptions.from_values(models, {"threads": 1, **options}), ignore_progress)


def get_culprit_indices(result):
    return result.culprit and [operator.index for operator in result.culprit.operators]


def get_matched_names(result):
    """Return the name of the reference's layer for the name of each matched layer of the target."""
    return {row.name: row.reference_name for row in result.layers.rows}


def save_float_model(path, shape, nodes, constants=None):
    """Save an ONNX model from the float input x, of this `shape`, to the float output y."""
    return save_onnx_model(path, {"x": (F32, shape)}, {"y": (F32, None)}, nodes, constants)


def build_qdq_nodes(source, result, parameters):
    """Return nodes that quantize `source` with the constants named in `parameters`, and dequantize it as `result`."""
    return [
        ("QuantizeLinear", f"{source},{parameters}", f"{result}_q"),
        ("DequantizeLinear", f"{result}_q,{parameters}", result),
    ]


def build_unary_chain(path, op_types, shape=(4, 8)):
    nodes = [(op_type, f"t{index}", f"t{index + 1}") for index, op_type in enumerate(op_types)]
    return save_onnx_model(path, {"t0": (F32, shape)}, {f"t{len(nodes)}": (F32, shape)}, nodes)


def build_convnet():
    """Save float.onnx: Conv and Relu four times, with a residual connection around the middle two."""
    nodes = []
    constants = {}
    operand = "x"
    for index in range(4):
        constants[f"w{index}"] = _FILTERS[index]
        constants[f"b{index}"] = _BIASES[index]
        nodes.append(("Conv", f"{operand},w{index},b{index}", f"c{index}", {"pads": [1] * 4}))
        nodes.append(("Relu", f"c{index}", f"r{index}"))
        operand = f"r{index}"
        if index == 2:
            nodes.append(("Add", "r0,r2", "sum"))
            operand = "sum"
    return save_onnx_model("float.onnx", {"x": (F32, IMAGE_SHAPE)}, {"r3": (F32, IMAGE_SHAPE)}, nodes, constants)


def build_converted_convnet(fault=None, faulty_conv=1, has_batch_norm=False, format="tflite"):
    """Save the convnet as a converter would: channels-last, with other names, and with each Relu fused.

    Return its path, and the operator index of convolution number `faulty_conv`, which has the `fault`.
    With `has_batch_norm`, a MUL and an ADD follow each convolution, as an unfused batch normalization leaves them.
    """
    model = FlatModel(format)
    shape = [1, 12, 10, 8]

    def add_layer(op_type, operands, name, options, **fields):
        return model.add_operator(op_type, operands, model.add_tensor(name, F32, shape), options, **fields)

    def add_conv(operand, index, filters, bias, activation):
        operands = [operand, model.add_constant(f"k{index}", F32(filters)), model.add_constant(f"b{index}", bias)]
        fields = {"strideW": 1, "strideH": 1, "fusedActivationFunction": activation}
        return add_layer("CONV_2D", operands, f"t{index}", "Conv2D", **fields)

    tensor = model.add_input("in", F32, shape)
    conv_indices = []
    block_outputs = []
    for index in range(4):
        conv_fault = fault if index == faulty_conv else None
        filters = _FILTERS[index].transpose(0, 2, 3, 1) * _FILTER_GAINS.get(conv_fault, 1)
        bias = np.zeros(8, F32) if conv_fault == "no bias" else _BIASES[index]
        activation = int(conv_fault != "no Relu")
        conv_indices.append(len(model.graph.operators))
        if has_batch_norm:
            tensor = add_conv(tensor, index, 2 * filters, np.zeros(8, F32), activation=0)
            tensor = add_layer("MUL", [tensor, model.add_constant("half", F32([0.5]))], f"m{index}", "Mul")
            operands = [tensor, model.add_constant(f"s{index}", bias)]
            tensor = add_layer("ADD", operands, f"a{index}", "Add", fusedActivationFunction=activation)
        else:
            tensor = add_conv(tensor, index, filters, bias, activation)
        block_outputs.append(tensor)
        if index == 2:
            tensor = add_layer("ADD", [block_outputs[0], tensor], "sum", "Add")
    return model.save_model(f"b.{format}", tensor), conv_indices[faulty_conv]


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, shape, deviation):
        self._samples = ({"x": F32(np.random.default_rng(seed).normal(0, deviation, shape))} for seed in range(8))

    def get_next(self):
        return next(self._samples, None)


def quantize_model(path, scheme, shape=IMAGE_SHAPE, calibration_deviation=2.5):
    """Quantize an ONNX model with onnxruntime, as q.onnx. Weights are uint8, whose products cannot overflow."""
    uint8 = quantization.QuantType.QUInt8
    if scheme == "dynamic":
        quantization.quantize_dynamic(path, "q.onnx", weight_type=uint8)
    else:
        quantization.quantize_static(
            path,
            "q.onnx",
            _CalibrationReader(shape, calibration_deviation),
            quant_format=quantization.QuantFormat.QOperator if scheme == "QOperator" else quantization.QuantFormat.QDQ,
            per_channel=scheme == "per-channel",
            activation_type=uint8,
            weight_type=uint8,
        )
    return Path("q.onnx")
