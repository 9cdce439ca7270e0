"""The bound on an operator's local error: faults just below and just above it, and what widens it.

The tests repeat the documented thresholds as numbers, so that they fail when a threshold changes.
"""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest

from testdata.builders import FlatModel, add_extra_domains, save_onnx_model
from tests.harness import F32
from tests.localization.model_pairs import build_qdq_nodes, diff_in_process, quantize_model, save_float_model

# A fault as a multiple of the bound, and the number of layers that must fail.
BELOW_AND_ABOVE_BOUND = pytest.mark.parametrize(("fault_size", "expected_count"), [(0.9, 0), (1.1, 1)])
SHAPE = (64, 64)
UNIFORM_VALUES = F32(np.random.default_rng(0).uniform(-1, 1, SHAPE))
UNIFORM_ERROR_RMS = 1 / math.sqrt(12)  # of rounding to nearest, in steps


def compare_layers(reference="a.onnx", target="b.onnx", values=UNIFORM_VALUES, **options):
    """Return the table of layers for one sample with these input `values`."""
    np.save("x.npy", values)
    return diff_in_process(reference, target, load=Path("x.npy"), layers=True, **options).layers


def compute_offset(total_rms, noise_rms):
    """Return the constant that, added to independent noise, gives an error of `total_rms`."""
    return math.sqrt(total_rms**2 - noise_rms**2)


@BELOW_AND_ABOVE_BOUND
def test_float32_bound_is_a_tenth_of_a_percent(fault_size, expected_count):
    nodes = [("Mul", "x,gain", "y")]
    save_float_model("a.onnx", SHAPE, nodes, {"gain": F32(2)})
    save_float_model("b.onnx", SHAPE, nodes, {"gain": F32(2 * (1 + 0.001 * fault_size))})
    assert compare_layers().failing_count == expected_count


@BELOW_AND_ABOVE_BOUND
def test_float16_bound_is_half_a_percent(fault_size, expected_count):
    nodes = [
        ("Cast", "x", "half", {"to": onnx.TensorProto.FLOAT16}),
        ("Neg", "half", "negated"),
        ("Cast", "negated", "single", {"to": onnx.TensorProto.FLOAT}),
        ("Mul", "single,gain", "y"),
    ]
    save_float_model("a.onnx", SHAPE, nodes, {"gain": F32(2)})
    save_float_model("b.onnx", SHAPE, nodes, {"gain": F32(2 * (1 + 0.005 * fault_size))})
    assert compare_layers().failing_count == expected_count


def save_quantized_add(path, offset, step):
    nodes = [("Add", "x,offset", "sum"), *build_qdq_nodes("sum", "y", "step,zero")]
    save_float_model(path, SHAPE, nodes, {"offset": F32(offset), "step": F32(step), "zero": np.int8(0)})


@BELOW_AND_ABOVE_BOUND
def test_kernel_bound_is_seven_tenths_of_a_step(fault_size, expected_count):
    step = 0.1
    save_float_model("a.onnx", SHAPE, [("Add", "x,offset", "y")], {"offset": F32(0.25)})
    save_quantized_add("b.onnx", 0.25 + step * compute_offset(0.7 * fault_size, UNIFORM_ERROR_RMS), step)
    layers = compare_layers()
    assert layers.failing_count == expected_count
    assert layers.rows[0].local_error_steps == pytest.approx(0.7 * fault_size, rel=0.03)


def test_models_with_same_scales_may_not_differ_by_a_fraction_of_a_step():
    save_quantized_add("a.onnx", offset=0.25, step=0.1)
    save_quantized_add("b.onnx", offset=0.251, step=0.1)
    assert compare_layers().failing_count == 1


def build_quantized_gemm_pair(channel_count, fault_size, active_fraction=1):
    """Save a float Gemm, and one with int8 weights and a wrong bias, whose error is `fault_size` times the bound.

    A Relu follows. The bias keeps `active_fraction` of the channels positive, and the others at zero.
    """
    step = 0.05
    fan_in = SHAPE[1]
    weights = F32(np.random.default_rng(1).uniform(-1, 1, (fan_in, channel_count)))
    quantized_weights = np.int8(np.rint(weights / step))
    is_active = np.arange(channel_count) < active_fraction * channel_count
    bias = np.where(is_active, 15, -15)
    expected = UNIFORM_VALUES @ weights + bias
    noise = (UNIFORM_VALUES @ (quantized_weights * step - weights))[:, is_active]
    predicted_noise_rms = math.sqrt(fan_in * np.mean(UNIFORM_VALUES**2)) * step * UNIFORM_ERROR_RMS
    float_bound = 0.001 * math.sqrt(np.mean(expected[:, is_active] ** 2))
    bound = (1.6 + 4 / math.sqrt(channel_count)) * predicted_noise_rms + float_bound
    offset = compute_offset(fault_size * bound, noise.std()) - noise.mean()
    nodes = [("Gemm", "x,w,b", "product"), ("Relu", "product", "y")]
    save_float_model("a.onnx", SHAPE, nodes, {"w": weights, "b": F32(bias)})
    constants = {"wq": quantized_weights, "step": F32(step), "b": F32(bias + offset)}
    save_float_model("b.onnx", SHAPE, [("DequantizeLinear", "wq,step", "w"), *nodes], constants)


@BELOW_AND_ABOVE_BOUND
@pytest.mark.parametrize("channel_count", [2, 256])
def test_weight_noise_bound_grows_with_fewer_channels(channel_count, fault_size, expected_count):
    build_quantized_gemm_pair(channel_count, fault_size)
    assert compare_layers().failing_count == expected_count


@BELOW_AND_ABOVE_BOUND
def test_results_that_relu_zeroes_do_not_widen_noise_bound(fault_size, expected_count):
    build_quantized_gemm_pair(256, fault_size, active_fraction=0.25)
    assert compare_layers().failing_count == expected_count


def test_errors_in_negative_values_before_relu_are_ignored():
    """B has pruned a channel that is never positive."""
    nodes = [("Mul", "x,gains", "scaled"), ("Relu", "scaled", "y")]
    save_float_model("a.onnx", [64, 4], nodes, {"gains": F32([1, 2, 3, -4])})
    save_float_model("b.onnx", [64, 4], nodes, {"gains": F32([1, 2, 3, 0])})
    assert compare_layers(values=np.abs(UNIFORM_VALUES[:, :4])).failing_count == 0


@pytest.mark.parametrize(("gain", "expected_status"), [(1, "pass"), (1.2, "mismatch")])
def test_clipping_in_unmatched_layer_is_not_a_fault(gain, expected_status):
    """B computes A's one operator in two, and the layer between them clips the largest values."""
    save_float_model("a.onnx", [1, 512], [("Mul", "x,c", "y")], {"c": F32(1.5)})
    nodes = [("Mul", "x,c", "t"), *build_qdq_nodes("t", "d", "step,zero"), ("Mul", "d,back", "y")]
    constants = {"c": F32(30 * gain), "step": F32(1.1), "zero": np.int8(0), "back": F32(0.05)}
    save_float_model("b.onnx", [1, 512], nodes, constants)
    assert diff_in_process("a.onnx", "b.onnx").status == expected_status


@pytest.mark.parametrize(
    ("clipped_count", "faulty_count", "expected_count"), [(400, 360, 0), (400, 440, 1), (1600, 400, 0), (1600, 500, 1)]
)
def test_twice_the_clipped_fraction_is_ignored_up_to_half(clipped_count, faulty_count, expected_count):
    """Of 4096 results, `clipped_count` are wrong because an unmatched layer clips, and `faulty_count` by a fault."""
    values = UNIFORM_VALUES.copy()
    values.flat[:clipped_count] = 2
    offsets = np.zeros(SHAPE, F32)
    offsets.flat[-faulty_count:] = 1
    save_float_model("a.onnx", SHAPE, [("Identity", "x", "y")])
    nodes = [("Mul", "x,gain", "t"), *build_qdq_nodes("t", "d", "step,zero"), ("Sub", "offsets,d", "y")]
    constants = {"gain": F32(-1), "step": F32(0.01), "zero": np.int8(0), "offsets": offsets}
    save_float_model("b.onnx", SHAPE, nodes, constants)
    assert compare_layers(values=values).failing_count == expected_count


@pytest.mark.parametrize(("target_mask", "expected_count"), [(-3e38, 0), (-1.1e4, 0), (-0.9e4, 1)])
def test_attention_masks_agree_at_or_below_float16_mask_value(target_mask, expected_count):
    is_masked = np.triu(np.ones(SHAPE, bool), 1)
    nodes = [("Add", "x,mask", "scores"), ("Softmax", "scores", "y")]
    save_float_model("a.onnx", SHAPE, nodes, {"mask": F32(is_masked * -3e38)})
    save_float_model("b.onnx", SHAPE, nodes, {"mask": F32(is_masked * target_mask)})
    assert compare_layers().failing_count == expected_count


def test_attention_mask_does_not_hide_fault_in_unmasked_values():
    mask = np.triu(np.full(SHAPE, -3e38, F32), 1)
    nodes = [("Add", "x,mask", "scores"), ("Softmax", "scores", "y")]
    save_float_model("a.onnx", SHAPE, nodes, {"mask": mask})
    save_float_model("b.onnx", SHAPE, nodes, {"mask": mask + np.eye(64, dtype=F32)})
    assert compare_layers().first_failing.name == "scores"


@BELOW_AND_ABOVE_BOUND
def test_16_bit_lookup_table_bound_is_half_a_percent(fault_size, expected_count):
    """A's base is slightly too small, which simulates an error in B's table."""
    values = np.ones(SHAPE, F32)
    base = math.e / (1 + 0.005 * fault_size)
    save_float_model("a.onnx", SHAPE, [("Pow", "base,x", "y")], {"base": F32(base)})
    nodes = [("Exp", "x", "e"), *build_qdq_nodes("e", "y", "step,zero")]
    save_float_model("b.onnx", SHAPE, nodes, {"step": F32(1e-4), "zero": np.int16(0)})
    assert compare_layers(values=values).failing_count == expected_count


def test_litert_int16_tanh_is_within_lookup_table_bound():
    for path, dtype, scales in (("a.tflite", F32, (None, None)), ("b.tflite", np.int16, (2**-12, 2**-15))):
        model = FlatModel()
        operand = model.add_input("x", dtype, SHAPE, scales[0])
        model.save_model(path, model.add_operator("TANH", [operand], model.add_tensor("y", dtype, SHAPE, scales[1])))
    assert compare_layers("a.tflite", "b.tflite", values=UNIFORM_VALUES / 10).failing_count == 0


def test_bound_includes_requantization_by_coarser_reference():
    """A is int8 and B is int16, so A rounds B's values again, and its Mul amplifies that error."""
    nodes = [("Sin", "x", "s"), *build_qdq_nodes("s", "d", "step,zero"), ("Mul", "d,gain", "y")]
    save_float_model("a.onnx", SHAPE, nodes, {"step": F32(2**-7), "zero": np.int8(0), "gain": F32(3)})
    save_float_model("b.onnx", SHAPE, nodes, {"step": F32(2**-15), "zero": np.int16(0), "gain": F32(3)})
    layers = compare_layers()
    assert (len(layers.rows), layers.failing_count) == (2, 0)


def test_bound_includes_dynamic_quantization_of_operand_with_outlier():
    """One large input feature with small weights, as in language models, makes the step of all others coarse."""
    weights = F32(np.random.default_rng(1).uniform(-1, 1, (1024, 64)))
    values = UNIFORM_VALUES.reshape(4, 1024).copy()
    values[0, 0] = 30
    save_float_model("a.onnx", values.shape, [("MatMul", "x,w", "y")], {"w": weights})
    assert compare_layers(target=quantize_model("a.onnx", "dynamic"), values=values).failing_count == 0


def test_bound_includes_internal_roundings_of_recurrent_operator():
    rng = np.random.default_rng(1)
    constants = {"w": F32(rng.normal(0, 0.3, (1, 128, 32))), "r": F32(rng.normal(0, 0.3, (1, 128, 32)))}
    save_float_model("a.onnx", [32, 4, 32], [("LSTM", "x,w,r", "y", {"hidden_size": 32})], constants)
    layers = compare_layers(target=quantize_model("a.onnx", "dynamic"), values=UNIFORM_VALUES.reshape(32, 4, 32))
    assert layers.failing_count == 0


def test_bound_includes_rounding_of_int8_table_whose_scale_is_applied_later():
    table = F32(np.random.default_rng(1).uniform(-1, 1, (100, 16)))
    inputs = {"ids": (np.int64, [32])}
    outputs = {"y": (F32, [32, 16])}
    save_onnx_model("a.onnx", inputs, outputs, [("Gather", "table,ids", "y")], {"table": table})
    nodes = [
        ("Gather", "table,ids", "rows"),
        ("Cast", "rows", "floats", {"to": onnx.TensorProto.FLOAT}),
        ("Mul", "floats,step", "y"),
    ]
    save_onnx_model("b.onnx", inputs, outputs, nodes, {"table": np.int8(np.rint(table * 127)), "step": F32(1 / 127)})
    assert compare_layers(values=np.arange(32)).failing_count == 0


def test_bound_includes_rounding_of_float16_weights():
    """The inputs have a large mean, as pixels do, which the weights cancel but their rounding errors do not."""
    weights = np.random.default_rng(1).normal(size=(64, 32))
    weights -= weights.mean(axis=0)
    nodes = [("MatMul", "x,w", "y")]
    save_float_model("a.onnx", SHAPE, nodes, {"w": F32(weights)})
    cast = ("Cast", "half", "w", {"to": onnx.TensorProto.FLOAT})
    save_float_model("b.onnx", SHAPE, [cast, *nodes], {"half": np.float16(weights)})
    assert compare_layers(values=128 + 16 * UNIFORM_VALUES).failing_count == 0


@pytest.mark.parametrize(("gain", "expected_count"), [(1, 0), (1.3, 1)])
def test_bound_for_packed_4_bit_weights_uses_unpacked_magnitude(gain, expected_count):
    step = 0.1
    weights = np.random.default_rng(1).normal(0, 2.5 * step, (64, 64)).clip(-7 * step, 7 * step)
    nibbles = np.uint8(np.rint(weights.T / step) + 8).reshape(64, 2, 32)
    packed = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    save_float_model("a.onnx", SHAPE, [("MatMul", "x,w", "y")], {"w": F32(weights)})
    attributes = {"domain": "com.microsoft", "K": 64, "N": 64, "bits": 4, "block_size": 32}
    constants = {"w": packed, "steps": np.full(128, gain * step, F32)}
    add_extra_domains(save_float_model("b.onnx", SHAPE, [("MatMulNBits", "x,w,steps", "y", attributes)], constants))
    assert compare_layers().failing_count == expected_count


@pytest.mark.parametrize(("step", "expected_status"), [(1.24, "pass"), (1.31, "mismatch")])
def test_quantized_output_needs_snr_of_3_db(step, expected_status):
    """On values between -1 and 1, these steps leave 3.3 dB and 2.7 dB."""
    save_float_model("a.onnx", SHAPE, [("Add", "x,offset", "y")], {"offset": F32(0)})
    save_quantized_add("b.onnx", offset=0, step=step)
    np.save("x.npy", UNIFORM_VALUES)
    assert diff_in_process("a.onnx", "b.onnx", load=Path("x.npy")).status == expected_status


@pytest.mark.parametrize(
    ("nodes", "output_shape"),
    [
        ([("Transpose", "w", "t"), ("MatMul", "x,t", "y")], (8, 4)),
        ([("Reshape", "w,sizes", "t"), ("MatMul", "x,t", "y")], (8, 4)),
        ([("Transpose", "x", "xt"), ("Gemm", "w,xt", "y")], (4, 8)),
        ([("Transpose", "w", "t"), ("Gemm", "t,x", "y", {"transA": 1, "transB": 1})], (4, 8)),
    ],
    ids=["transposed", "reshaped", "left operand", "transposed left operand"],
)
@pytest.mark.parametrize(("gain", "expected_count"), [(1, 0), (1.05, 1)])
def test_weight_noise_uses_fan_in_of_rearranged_weights(nodes, output_shape, gain, expected_count):
    weights = F32(np.random.default_rng(0).uniform(-1, 1, (4, 2048)))
    interface = ({"x": (F32, (8, 2048))}, {"y": (F32, output_shape)})
    sizes = {"sizes": np.int64([-1, 4])}
    save_onnx_model("a.onnx", *interface, nodes, {"w": weights, **sizes})
    quantized = {"q": np.int8(np.round(127 * weights)), "scale": F32(gain / 127), **sizes}
    save_onnx_model("b.onnx", *interface, [("DequantizeLinear", "q,scale", "w"), *nodes], quantized)
    values = F32(np.random.default_rng(1).uniform(-1, 1, (8, 2048)))
    assert compare_layers(values=values).failing_count == expected_count


@pytest.mark.parametrize(("gain", "expected_count"), [(1, 0), (1.03, 1)])
def test_weight_noise_of_grouped_transposed_convolution_counts_one_group(gain, expected_count):
    weights = F32(np.random.default_rng(0).uniform(-1, 1, (64, 1, 3, 3)))
    nodes = [("ConvTranspose", "x,w", "y", {"group": 64})]
    save_float_model("a.onnx", (1, 64, 16, 16), nodes, {"w": weights})
    quantized = {"q": np.int8(np.round(127 * weights)), "scale": F32(gain / 127)}
    save_float_model("b.onnx", (1, 64, 16, 16), [("DequantizeLinear", "q,scale", "w"), *nodes], quantized)
    values = F32(np.random.default_rng(1).uniform(-1, 1, (1, 64, 16, 16)))
    assert compare_layers(values=values, layout="model").failing_count == expected_count
