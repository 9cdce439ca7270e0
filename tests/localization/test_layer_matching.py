"""Matching the layers of two models whose graphs differ, as they do after conversion or quantization."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from tests.faults import plant
from tests.harness import F32
from tests.localization.model_pairs import (
    build_converted_convnet,
    build_convnet,
    build_qdq_nodes,
    diff_in_process,
    get_culprit_indices,
    get_matched_names,
    quantize_model,
    save_float_model,
)

WIDTH = 32
SHAPE = (8, WIDTH)


def diff_on_normal_input(target="b.onnx"):
    np.save("x.npy", F32(np.random.default_rng(0).normal(size=SHAPE)))
    return diff_in_process("a.onnx", target, load=Path("x.npy"), layers=True)


def generate_weights(count):
    rng = np.random.default_rng(1)
    return [F32(rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH))) for _ in range(count)]


def generate_gains(low, high, seed=2):
    return F32(np.random.default_rng(seed).uniform(low, high, WIDTH))


# A layer normalization of `h` as exporters decompose it, and its constants.
DECOMPOSED_NORM = [
    ("ReduceMean", "h,axes", "mean"),
    ("Sub", "h,mean", "centered"),
    ("Mul", "centered,centered", "squares"),
    ("ReduceMean", "squares,axes", "variance"),
    ("Sqrt", "variance", "deviation"),
    ("Div", "centered,deviation", "standardized"),
    ("Mul", "standardized,gamma", "scaled"),
    ("Add", "scaled,beta", "normalized"),
]
FUSED_NORM = [("LayerNormalization", "h,gamma,beta", "normalized", {"epsilon": 0.0})]
NORM_CONSTANTS = {"axes": np.int64([-1]), "gamma": generate_gains(0.8, 1.2), "beta": generate_gains(-0.2, 0.2, seed=3)}


@pytest.mark.parametrize("fault", [None, "negated", "gain", "no bias"])
def test_only_last_layer_of_unfused_group_matches_fused_operator(fault):
    path, index = build_converted_convnet(fault, 1, has_batch_norm=True, format="circle")
    result = diff_in_process(build_convnet(), path, layers=True)
    assert [row.name for row in result.layers.rows] == ["a0", "a1", "a2", "sum", "a3"]
    assert get_culprit_indices(result) == (fault and [index, index + 1, index + 2])
    assert diff_in_process(path, build_convnet(), layers=True).layers.failing_count == bool(fault)


def test_similar_branches_in_different_order_are_matched_by_values():
    rng = np.random.default_rng(0)
    constants = {name: F32(rng.normal(size=(16, 16))) for name in ("gate_weights", "up_weights")}
    branches = [("MatMul", "x,gate_weights", "gate"), ("MatMul", "x,up_weights", "up")]
    save_float_model("a.onnx", [4, 16], [*branches, ("Mul", "gate,up", "y")], constants)
    save_float_model("b.onnx", [4, 16], [*reversed(branches), ("Mul", "up,gate", "y")], constants)
    result = diff_in_process("a.onnx", "b.onnx", layers=True)
    assert get_matched_names(result) == {"gate": "gate", "up": "up", "y": "y"}
    assert result.layers.failing_count == 0


def test_layer_is_unmatched_if_its_successor_is_closer_to_candidate():
    """Several layers of a decomposed normalization resemble the fused one's result, but only the last equals it."""
    first, second = generate_weights(2)
    constants = {"first": first, "second": second, **NORM_CONSTANTS}
    for path, norm in (("a.onnx", FUSED_NORM), ("b.onnx", DECOMPOSED_NORM)):
        nodes = [("MatMul", "x,first", "h"), *norm, ("MatMul", "normalized,second", "y")]
        save_float_model(path, SHAPE, nodes, constants)
    result = diff_on_normal_input(quantize_model("b.onnx", "dynamic"))
    assert get_matched_names(result)["normalized"] == "normalized"
    assert result.status == "pass"


def test_layer_is_unmatched_if_its_successors_are_far_closer_than_it():
    """B scales its first weights down to avoid float16 overflow. The normalization cancels that, so it is no fault."""
    first, second = generate_weights(2)
    reference_nodes = [("MatMul", "x,first", "h"), *FUSED_NORM, ("MatMul", "normalized,second", "y")]
    save_float_model("a.onnx", SHAPE, reference_nodes, {"first": first, "second": second, **NORM_CONSTANTS})
    target_nodes = [
        ("MatMul", "x,first", "h"),
        *FUSED_NORM,
        ("MatMul", "normalized,second", "p"),
        ("Identity", "p", "y"),
    ]
    save_float_model("b.onnx", SHAPE, target_nodes, {"first": first / 8, "second": 0.9 * second, **NORM_CONSTANTS})
    result = diff_on_normal_input()
    assert result.layers.failing_count == 1
    assert 0 not in get_culprit_indices(result)


def test_layers_after_fault_are_matched_against_run_on_faulty_values():
    first, second = generate_weights(2)
    for path, norm, gain in (("a.onnx", FUSED_NORM, 1), ("b.onnx", DECOMPOSED_NORM, -1)):
        nodes = [("MatMul", "x,first", "p"), ("Add", "p,x", "h"), *norm, ("MatMul", "normalized,second", "y")]
        save_float_model(path, SHAPE, nodes, {"first": gain * first, "second": second, **NORM_CONSTANTS})
    result = diff_on_normal_input()
    assert get_culprit_indices(result) == [0]
    assert get_matched_names(result)["normalized"] == "normalized"


def build_gpt2_mlp(path):
    """Save GPT-2's MLP block with its tanh GELU. Its values are small, so several GELU layers resemble each other."""
    rng = np.random.default_rng(0)
    constants = {
        "up": F32(rng.normal(0, 0.1 * WIDTH**-0.5, (WIDTH, WIDTH))),
        "up_bias": F32(rng.normal(0, 0.02, WIDTH)),
        "down": F32(rng.normal(0, 0.1 * WIDTH**-0.5, (WIDTH, WIDTH))),
        "down_bias": F32(rng.normal(0, 0.02, WIDTH)),
        "head": F32(rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH))),
        "gamma": np.ones(WIDTH, F32),
        "half": F32(0.5),
        "one": F32(1),
        "three": F32(3),
        "cubic_factor": F32(0.044715),
        "tanh_factor": F32(0.7978),
    }
    nodes = [
        ("LayerNormalization", "x,gamma", "normalized"),
        ("MatMul", "normalized,up", "up_product"),
        ("Add", "up_product,up_bias", "h"),
        ("Mul", "h,half", "half_h"),
        ("Pow", "h,three", "cube"),
        ("Mul", "cube,cubic_factor", "cubic_term"),
        ("Add", "h,cubic_term", "polynomial"),
        ("Mul", "polynomial,tanh_factor", "tanh_operand"),
        ("Tanh", "tanh_operand", "tanh"),
        ("Add", "tanh,one", "gate"),
        ("Mul", "half_h,gate", "gelu"),
        ("MatMul", "gelu,down", "down_product"),
        ("Add", "down_product,down_bias", "mlp"),
        ("Add", "mlp,x", "residual"),
        ("MatMul", "residual,head", "y"),
    ]
    return save_float_model(path, SHAPE, nodes, constants)


def test_layers_that_resemble_a_neighbor_after_fault_are_rematched():
    target = quantize_model(build_gpt2_mlp("a.onnx"), "dynamic")
    gain_faults = [fault for fault in plant(target, each=3) if fault.description.startswith("wrong gain")]
    fault = min(gain_faults, key=lambda fault: fault.operator_index)
    result = diff_on_normal_input(fault.model_bytes)
    assert fault.operator_index in get_culprit_indices(result)
    assert result.layers.failing_count == 1


def build_smoothed_pair(smoothing, second_gain=1):
    """Save two normalizations with a product after each. B moves `smoothing` from each gamma into the weights."""
    first, second = generate_weights(2)
    nodes = [
        ("LayerNormalization", "x,gamma", "n1"),
        ("MatMul", "n1,first", "p"),
        ("LayerNormalization", "p,gamma", "n2"),
        ("MatMul", "n2,second", "y"),
    ]
    save_float_model("a.onnx", SHAPE, nodes, {"gamma": np.ones(WIDTH, F32), "first": first, "second": second})
    column = smoothing[:, None]
    constants = {"gamma": 1 / smoothing, "first": first * column, "second": second_gain * second * column}
    save_float_model("b.onnx", SHAPE, nodes, constants)


def test_layers_whose_scale_moved_into_next_weights_are_unmatched():
    """SmoothQuant does this. The products fail too while the normalizations are matched, but must stay matched."""
    build_smoothed_pair(generate_gains(0.8, 1.25))
    result = diff_on_normal_input(quantize_model("b.onnx", "QDQ", SHAPE, calibration_deviation=1))
    assert list(get_matched_names(result).values()) == ["x", "p", "y"]
    assert result.status == "pass"


def test_culprit_is_not_a_failing_layer_whose_successor_fails_too():
    """The second normalization differs more than the faulty product after it, but by design."""
    build_smoothed_pair(np.full(WIDTH, 0.5, F32), second_gain=0.8)
    assert get_culprit_indices(diff_on_normal_input()) == [3]


def test_culprit_is_source_of_nan_even_if_its_successor_fails_too():
    """The two models implement Relu in ways that differ only on a NaN."""
    (weights,) = generate_weights(1)
    product = ("MatMul", "x,w", "h")
    save_float_model("a.onnx", SHAPE, [product, ("Max", "h,zero", "y")], {"w": weights, "zero": F32(0)})
    weights[0, 0] = np.nan
    nodes = [product, ("Greater", "h,zero", "is_positive"), ("Where", "is_positive,h,zero", "y")]
    save_float_model("b.onnx", SHAPE, nodes, {"w": weights, "zero": F32(0)})
    assert get_culprit_indices(diff_on_normal_input()) == [0]


def build_residual_block(path, is_folded, is_quantized):
    """Save a scale and a shift that feed a product and a residual, as MobileBERT's NoNorm does.

    With `is_folded`, the product has them in its weights, and reads their operand. With `is_quantized`, their results
    are rounded to coarse steps.
    """
    first, second, third = generate_weights(3)
    gamma = generate_gains(0.5, 1.5)
    beta = generate_gains(-0.5, 0.5, seed=3)
    constants = {"first": first, "third": third, "gamma": gamma, "beta": beta, "step": F32(0.1), "zero": np.int8(0)}
    nodes = [("MatMul", "x,first", "h")]
    for op_type, operands, result in (("Mul", "h,gamma", "scaled"), ("Add", "scaled,beta", "shifted")):
        if is_quantized:
            nodes += [(op_type, operands, f"{result}_float"), *build_qdq_nodes(f"{result}_float", result, "step,zero")]
        else:
            nodes.append((op_type, operands, result))
    if is_folded:
        constants |= {"second": gamma[:, None] * second, "bias": beta @ second}
    else:
        constants |= {"second": second, "bias": np.zeros(WIDTH, F32)}
    nodes += [
        ("Gemm", "h,second,bias" if is_folded else "shifted,second,bias", "p"),
        ("Relu", "p", "r"),
        ("MatMul", "r,third", "o"),
        ("Add", "o,shifted", "y"),
    ]
    save_float_model(path, SHAPE, nodes, constants)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("is_target_folded", [False, True])
def test_product_is_matched_when_only_one_model_folds_scale_and_shift_into_it(is_target_folded, is_quantized):
    build_residual_block("a.onnx", is_folded=not is_target_folded, is_quantized=False)
    build_residual_block("b.onnx", is_folded=is_target_folded, is_quantized=is_quantized)
    result = diff_on_normal_input()
    assert get_matched_names(result)["p"] == "p"
    assert result.layers.failing_count == 0


def test_layer_with_far_too_narrow_range_is_matched():
    save_float_model("a.onnx", SHAPE, [("HardSwish", "x", "h"), ("Neg", "h", "y")])
    nodes = [
        ("HardSigmoid", "x", "gate", {"alpha": 1 / 6}),
        ("Mul", "x,gate", "h_float"),
        *build_qdq_nodes("h_float", "h", "step,zero"),
        ("Neg", "h", "y"),
    ]
    save_float_model("b.onnx", SHAPE, nodes, {"step": F32(3 / 16 / 127), "zero": np.int8(0)})
    worst = diff_on_normal_input().layers.ranked[0]
    assert worst.reference_name == "h"
    assert worst.clipped_fraction > 0.2


def test_fused_product_matches_layer_after_bias_that_noise_hides():
    """B's bias is below the rounding error of its weights, and has itself been rounded to zero."""
    (weights,) = generate_weights(1)
    nodes = [("MatMul", "x,w", "product"), ("Add", "product,bias", "h"), ("MatMul", "h,w", "y")]
    save_float_model("a.onnx", SHAPE, nodes, {"w": weights, "bias": generate_gains(-0.02, 0.02)})
    nodes = [("DequantizeLinear", "wq,step", "w"), ("Gemm", "x,w,bias", "h"), ("MatMul", "h,w", "y")]
    constants = {"wq": np.int8(np.rint(weights / 0.02)), "step": F32(0.02), "bias": np.zeros(WIDTH, F32)}
    save_float_model("b.onnx", SHAPE, nodes, constants)
    assert get_matched_names(diff_on_normal_input())["h"] == "h"


def test_masked_scores_are_matched_whatever_their_mask_value():
    is_masked = np.triu(np.ones(SHAPE, bool), 1)
    softmax = ("Softmax", "scores", "y")
    save_float_model("a.onnx", SHAPE, [("Add", "x,mask", "scores"), softmax], {"mask": F32(is_masked * -3e38)})
    constants = {"is_masked": is_masked, "mask_value": F32(-1e9)}
    save_float_model("b.onnx", SHAPE, [("Where", "is_masked,mask_value,x", "scores"), softmax], constants)
    assert get_matched_names(diff_on_normal_input()) == {"scores": "scores", "y": "y"}


@pytest.mark.parametrize(("operator_count", "expected_indices"), [(8, list(range(8))), (9, [0, 1])])
def test_culprit_of_more_than_8_unmatched_operators_ends_at_first_weights(operator_count, expected_indices):
    (weights,) = generate_weights(1)
    save_float_model("a.onnx", SHAPE, [("Erf", "x", "y")])
    names = [*(f"t{index}" for index in range(1, operator_count - 1)), "y"]
    nodes = [("Abs", "x", "t0"), ("MatMul", "t0,w", "t1")]
    nodes += [("Sin", operand, result) for operand, result in itertools.pairwise(names)]
    save_float_model("b.onnx", SHAPE, nodes, {"w": weights})
    assert get_culprit_indices(diff_on_normal_input()) == expected_indices
