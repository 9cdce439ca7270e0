"""The order of layers that are within their error bounds, and the culprit when an explicit tolerance fails."""

from pathlib import Path

import numpy as np
import pytest

from tests.faults import inject_scale_faults
from tests.harness import F32
from tests.localization.model_pairs import (
    build_convnet,
    build_qdq_nodes,
    diff_in_process,
    get_culprit_indices,
    quantize_model,
    save_float_model,
)

SHAPE = (16, 64)
INPUT_VALUES = F32(np.linspace(-1, 1, 1024).reshape(SHAPE))


def diff_on_ramp(**options):
    np.save("x.npy", INPUT_VALUES)
    return diff_in_process("a.onnx", "b.onnx", load=Path("x.npy"), layers=True, **options)


def build_int8_chain_pair(operators):
    """Save a chain of unary operators in float and in int8. `operators` has each one's type and range limit."""
    names = ["x", *(f"t{index}" for index in range(1, len(operators))), "y"]
    float_nodes = []
    quantized_nodes = []
    constants = {"zero": np.int8(0)}
    for (op_type, limit), operand, result in zip(operators, names, names[1:]):
        float_nodes.append((op_type, operand, result))
        quantized_nodes.append((op_type, operand, f"{result}_float"))
        quantized_nodes += build_qdq_nodes(f"{result}_float", result, f"{result}_step,zero")
        constants[f"{result}_step"] = F32(limit / 127)
    save_float_model("a.onnx", SHAPE, float_nodes)
    save_float_model("b.onnx", SHAPE, quantized_nodes, constants)


@pytest.mark.parametrize("factor", [16, 1 / 16])
def test_layer_with_wrong_scale_ranks_first(factor):
    for fault in inject_scale_faults(quantize_model(build_convnet(), "QDQ"), factor, count=3):
        worst = diff_in_process("float.onnx", fault.model_bytes, layers=True).layers.ranked[0]
        assert [operator.index for operator in worst.operators] == [fault.operator_index]
        assert 0.5 < worst.range_usage * factor < 2
        assert (worst.clipped_fraction > 0.2) == (factor < 1)


@pytest.mark.parametrize(("limit", "is_mismatched"), [(4.5, False), (5.5, True), (1 / 2.1, False), (1 / 2.4, True)])
def test_range_mismatch_starts_at_factor_of_5(limit, is_mismatched):
    """The factor of a range that is too narrow is squared, so its threshold is 2.24."""
    build_int8_chain_pair([("Neg", 1), ("Neg", 1.01), ("Neg", limit)])
    assert (diff_on_ramp().layers.rows[-1].range_mismatch > 1) == is_mismatched


def test_inputs_larger_than_calibration_data_do_not_make_every_range_mismatched():
    build_int8_chain_pair([("Neg", 0.25), ("Neg", 0.26), ("Neg", 0.27)])
    rows = diff_on_ramp().layers.rows
    assert all(row.range_usage > 3 for row in rows)
    assert all(row.range_mismatch == 1 for row in rows)


def test_softmax_is_not_ranked_by_its_fixed_range():
    build_int8_chain_pair([("Neg", 2), ("Softmax", 1)])
    worst, softmax = diff_on_ramp().layers.ranked
    assert worst.producer.startswith("Neg")
    assert softmax.range_usage is None


def test_layer_that_inherits_its_range_is_not_ranked_by_it():
    build_int8_chain_pair([("Neg", 16), ("Sin", 16)])
    worst, successor = diff_on_ramp().layers.ranked
    assert worst.producer.startswith("Neg")
    assert successor.range_usage is None


@pytest.mark.parametrize(
    ("first_error", "second_error", "expected_indices"),
    [
        (1e-5, 1.1e-4, [1]),  # more than 20 dB apart
        (1e-5, 0.9e-4, None),
        (1e-4, 2.2e-4, [1]),  # more than a fifth of the bound
        (1e-4, 1.8e-4, None),
        (0, 3.6e-6, [1]),  # more than 20 dB below float32's 130 dB
        (0, 2.8e-6, None),
    ],
)
def test_float_layer_within_bound_is_named_only_if_outlier_or_near_bound(first_error, second_error, expected_indices):
    nodes = [("Mul", "x,first", "t"), ("Div", "t,second", "y")]
    save_float_model("a.onnx", SHAPE, nodes, {"first": F32(2), "second": F32(0.5)})
    constants = {"first": F32(2 * (1 + first_error)), "second": F32(0.5 / (1 + second_error))}
    save_float_model("b.onnx", SHAPE, nodes, constants)
    result = diff_on_ramp(rtol=0, atol=0)
    assert result.status == "mismatch"
    assert get_culprit_indices(result) == expected_indices
