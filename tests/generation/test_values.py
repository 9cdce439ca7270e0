"""The values of generated inputs: seeds, user options, and constraints that propagate through the graph."""

import numpy as np
import onnx
import pytest
from onnx import helper

from nnpkg_run import Session, UsageError
from testdata.builders import FlatModel, build_onnx_graph, save_onnx_model, write_package_manifest
from tests.generation.single_input_models import I32, I64, build_model, generate_valid_input
from tests.harness import (
    F32,
    build_flat_identity_model,
    build_sum_and_difference_model,
    build_unary_model,
    run_cli,
    run_cli_json,
)

LARGE_SHAPE = [4000]  # enough elements to contain every integer of a range


def test_inputs_are_reproducible_and_differ_by_seed_sample_and_input():
    session = Session(build_sum_and_difference_model())
    inputs = session.random_inputs(seed=1)
    assert np.array_equal(inputs["a"], session.random_inputs(seed=1)["a"])
    assert not np.array_equal(inputs["a"], session.random_inputs(seed=2)["a"])
    assert not np.array_equal(inputs["a"], session.random_inputs(seed=1, sample=1)["a"])
    assert not np.array_equal(inputs["a"], inputs["b"])


def test_unconstrained_floats_are_wide_and_sigma_varies_by_sample():
    path = build_unary_model(shape=LARGE_SHAPE)
    values = generate_valid_input(path)
    assert values.min() < -6 < 6 < values.max()
    assert 2 < values.std() < 3
    sigmas = {round(float(generate_valid_input(path, sample=sample).std()), 1) for sample in range(4)}
    assert len(sigmas) == 4


def test_unconstrained_integers_cover_their_range():
    assert set(generate_valid_input(build_flat_identity_model(np.uint8, LARGE_SHAPE, 0.1, 3))) == set(range(256))
    assert set(generate_valid_input(build_flat_identity_model(np.int8, LARGE_SHAPE, 0.1))) == set(range(-128, 128))
    assert set(generate_valid_input(build_unary_model(dtype=bool, shape=LARGE_SHAPE))) == {False, True}
    assert set(generate_valid_input(build_unary_model(dtype=I32, shape=LARGE_SHAPE))) == set(range(100))


def test_float64_input_uses_full_precision():
    values = generate_valid_input(build_unary_model(dtype=np.float64))
    assert (values != values.astype(F32)).any()


def test_range_and_fill_override_graph_constraints():
    path = build_model([("Gather", "table,x", "y")], I64, LARGE_SHAPE, {"table": np.arange(50)}, I64)
    assert set(generate_valid_input(path, ranges={"x": (-2, 1)})) == {-2, -1, 0, 1}
    assert set(generate_valid_input(path, fill="zeros")) == {0}
    assert set(generate_valid_input(path, fill="ones")) == {1}


def test_range_of_large_integers_is_exact():
    values = generate_valid_input(build_unary_model(dtype=I64, shape=LARGE_SHAPE), ranges={0: (2**62, 2**62 + 1)})
    assert set(values.tolist()) == {2**62, 2**62 + 1}


@pytest.mark.parametrize("ranges", [{"z": (0, 1)}, {"x": (1, 0)}, {"x": (0.5, 1)}, {"x": (0, 2**63)}])
def test_invalid_range_is_rejected(ranges):
    with pytest.raises(UsageError):
        generate_valid_input(build_unary_model(dtype=I64), ranges=ranges)


@pytest.mark.parametrize(
    ("dtype", "nodes", "low", "high"),
    [
        (I64, [("Gather", "big,x", "y")], 0, 49),
        (F32, [("Cast", "x", "i", {"to": 7}), ("Reshape", "i,column", "r"), ("Gather", "big,r", "y")], 0, 49),
        (I64, [("Gather", "big,x", "a"), ("Gather", "small,x", "b"), ("Add", "a,b", "y")], 0, 1),
        (I64, [("Add", "x,ten", "i"), ("Gather", "big,i", "y")], -10, 39),
        (I64, [("Sub", "ten,x", "i"), ("Gather", "big,i", "y")], -39, 10),
        (I64, [("Mul", "x,ten", "i"), ("Gather", "big,i", "y")], 0, 4),
        (I64, [("Neg", "big", "computed"), ("Tile", "computed,two", "t"), ("Gather", "t,x", "y")], 0, 99),
    ],
)
def test_indices_cover_all_rows_of_table(dtype, nodes, low, high):
    constants = {
        "big": np.ones(50, F32),
        "small": np.ones(2, F32),
        "column": I64([-1, 1]),
        "ten": I64(10),
        "two": I64([2]),
    }
    assert set(generate_valid_input(build_model(nodes, dtype, LARGE_SHAPE, constants))) == set(range(low, high + 1))


def test_input_name_does_not_affect_range():
    tensor = (I64, LARGE_SHAPE)
    path = save_onnx_model("m.onnx", {"attention_mask": tensor}, {"y": tensor}, [("Neg", "attention_mask", "y")])
    assert generate_valid_input(path).max() == 99


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize("op", ["GATHER", "EMBEDDING_LOOKUP"])
def test_index_rule_applies_to_flatbuffer_models(format, op):
    model = FlatModel(format)
    table = model.add_constant("table", np.ones((7, 2), F32))
    indices = model.add_input("x", I32, LARGE_SHAPE)
    operands = [table, indices] if op == "GATHER" else [indices, table]
    output = model.add_operator(op, operands, model.add_tensor("y", F32, [*LARGE_SHAPE, 2]))
    assert set(generate_valid_input(model.save_model("m", output))) == set(range(7))


def test_constraint_propagates_through_dequantize():
    model = FlatModel()
    quantized = model.add_input("x", np.int8, LARGE_SHAPE, 0.5, -3)
    dequantized = model.add_operator("DEQUANTIZE", [quantized], model.add_tensor("real", F32, LARGE_SHAPE))
    output = model.add_operator("LOG", [dequantized], model.add_tensor("y", F32, LARGE_SHAPE))
    assert set(generate_valid_input(model.save_model("m", output))) == set(range(-2, 128))


@pytest.mark.parametrize("op", ["Log", "Sqrt", "Acos", "Acosh", "Atanh", "Reciprocal", "Exp"])
@pytest.mark.parametrize("sample", range(4))
def test_domain_propagates_through_affine_operators(op, sample):
    nodes = [("Mul", "x,c", "a"), ("Sub", "a,c", "b"), (op, "b", "y")]
    assert generate_valid_input(build_model(nodes, F32, LARGE_SHAPE, {"c": F32(-20)}), sample=sample).std() > 0


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, I32, I64])
def test_integer_divisor_is_never_zero(dtype):
    path = build_model([("Sub", "x,c", "d"), ("Div", "c,d", "y")], dtype, LARGE_SHAPE, {"c": dtype(5)}, dtype)
    assert all(5 not in generate_valid_input(path, sample=sample) for sample in range(2))


def test_rms_normalization_does_not_narrow_input():
    nodes = [("Mul", "x,x", "s"), ("ReduceMean", "s", "m"), ("Sqrt", "m", "r"), ("Div", "x,r", "y")]
    assert generate_valid_input(build_model(nodes, F32, LARGE_SHAPE)).min() < -6


def test_mask_keeps_one_position_in_every_row():
    nodes = [("Cast", "x", "f", {"to": 1}), ("Sub", "one,f", "n"), ("Mul", "n,min", "bias"), ("Softmax", "bias", "y")]
    mask = generate_valid_input(build_model(nodes, I64, [200, 2], {"one": F32(1), "min": np.finfo(F32).min}))
    assert set(mask.flat) == {0, 1}
    assert mask.any(axis=1).all()


def test_mask_is_recognized_through_comparison_with_zero():
    nodes = [("Equal", "x,zero", "masked"), ("Where", "masked,bias,one", "scores"), ("Softmax", "scores", "y")]
    constants = {"zero": I64(0), "bias": F32("-inf"), "one": F32(1)}
    assert set(generate_valid_input(build_model(nodes, I64, [200, 2], constants)).flat) == {0, 1}


def test_log_domain_propagates_through_filter_bank():
    nodes = [("MatMul", "x,bank", "m"), ("Log", "m", "y")]
    assert generate_valid_input(build_model(nodes, F32, [99, 4], {"bank": np.ones((4, 2), F32)})).min() > 0


def test_float_that_scales_size_is_close_to_one():
    nodes = [
        ("RandomUniform", "", "durations", {"shape": [4], "low": 1.0, "high": 3.0}),
        ("Mul", "durations,x", "scaled"),
        ("Ceil", "scaled", "frames"),
        ("ReduceSum", "frames", "total", {"keepdims": 0}),
        ("Range", "zero,total,one", "y"),
    ]
    path = build_model(nodes, F32, [1], {"zero": F32(0), "one": F32(1)})
    assert all(0.5 <= generate_valid_input(path, seed=seed) <= 1.5 for seed in range(8))


def test_constraints_of_both_if_branches_apply():
    def build_branch(row_count):
        constants = {"table": np.ones(row_count, F32)}
        return build_onnx_graph({}, {"t": (F32, None)}, [("Gather", "table,x", "t")], constants)

    branches = {"then_branch": build_branch(9), "else_branch": build_branch(5)}
    path = build_model([("If", "true", "y", branches)], I64, LARGE_SHAPE, {"true": np.array(True)})
    assert generate_valid_input(path).max() == 4


def test_constraint_propagates_from_function_and_from_later_model():
    nodes = [("Lookup", "table,x", "y", {"domain": "local"})]
    model = onnx.load(build_model(nodes, I64, LARGE_SHAPE, {"table": np.ones(6, F32)}))
    body = [helper.make_node("Gather", ["data", "ids"], ["out"])]
    model.functions.append(helper.make_function("local", "Lookup", ["data", "ids"], ["out"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    onnx.save(model, "m.onnx")
    assert generate_valid_input("m.onnx").max() == 5

    first_model = build_flat_identity_model(I32, LARGE_SHAPE)
    package = write_package_manifest(
        ".",
        [first_model.name, "m.onnx"],
        pkg_inputs=["0:0:0"],
        pkg_outputs=["1:0:0"],
        model_connect=[{"from": "0:0:0", "to": ["1:0:0"]}],
    )
    assert generate_valid_input(package).max() == 5


def build_counting_loop(step, comparison, initial_value="x"):
    """Build `do v += step while comparison`, where `comparison` is a node that may read `w` (the new `v`) and `x`."""
    body = build_onnx_graph(
        {"i": (I64, []), "condition": (bool, []), "v": (I64, [])},
        {"next_condition": (bool, []), "w": (I64, [])},
        [("Add", "v,step", "w"), (*comparison, "next_condition")],
    )
    constants = {"true": np.array(True), "step": I64(step), "limit": I64(10**12), "zero": I64(0)}
    return build_model([("Loop", f",true,{initial_value}", "y", {"body": body})], I64, [], constants, I64)


def test_loop_counter_starts_close_to_its_limit():
    assert 0 < 10**12 - generate_valid_input(build_counting_loop(1, ("Less", "w,limit"))) <= 9


def test_descending_loop_counter_starts_just_above_its_limit():
    path = build_counting_loop(-1, ("Greater", "w,limit"))
    assert generate_valid_input(path, sample=1) - 10**12 == 9


def test_loop_limit_is_small():
    assert generate_valid_input(build_counting_loop(1, ("Less", "w,x"), initial_value="zero"), sample=1) == 8


@pytest.mark.parametrize("command", ["run", "inspect"])
def test_report_gives_range_and_reason(command):
    path = build_model([("Gather", "embedding,x", "y")], I64, LARGE_SHAPE, {"embedding": np.ones(50, F32)})
    assert "random 0..49, the rows of 'embedding'" in run_cli(command, path)


def test_empty_and_constant_outputs_are_reported():
    nodes = [("Mul", "x,zero", "zeros"), ("Abs", "zeros", "same"), ("NonZero", "zeros", "none"), ("Neg", "x", "y")]
    outputs = {"same": (F32, None), "none": (I64, None), "y": (F32, None)}
    path = save_onnx_model("m.onnx", {"x": (F32, [3])}, outputs, nodes, {"zero": F32(0)})
    reported_outputs = run_cli_json(path, "--samples", 2)["outputs"]
    assert [output["empty_samples"] for output in reported_outputs] == [0, 2, 0]
    assert [output["same_for_different_inputs"] for output in reported_outputs] == [True, True, False]
    report = run_cli(path, "--samples", 2)
    assert "the same for different inputs" in report
    assert "empty" in report
