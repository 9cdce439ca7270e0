"""Generated samples are selected for what they cover of a model, and the remaining coverage gaps are reported."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from testdata.builders import FlatModel, add_extra_domains, build_onnx_graph, save_onnx_model, write_onert_hdf5
from tests.faults import inject_weight_faults
from tests.harness import (
    F32,
    build_accumulator_model,
    build_two_signature_model,
    build_unary_model,
    run_cli,
    run_cli_json,
)


def list_coverage_gaps(*arguments):
    """Run the `test` command on one model, and return the coverage gaps that it reports."""
    return run_cli_json("test", *arguments)["results"][0]["unreached"]


def build_saturating_model(path, weight=60):
    """Save an int8 dense layer whose outputs saturate, unless the mean of its inputs is close to 70."""
    model = FlatModel()
    bias = model.add_constant("b", np.full(4, -256 * 60 * 70, np.int32), 1.0)
    x = model.add_input("x", np.int8, [1, 256], 1.0)
    weights = model.add_constant("w", np.full((4, 256), weight, np.int8), 1.0)
    y = model.add_tensor("y", np.int8, [1, 4], 2000.0)
    model.add_operator("FULLY_CONNECTED", [x, weights, bias], y, "FullyConnected")
    return model.save_model(path, y)


def build_branch(output_name, op_type, input_name="x", **attributes):
    """Return a graph of one node, for use as a branch of an If."""
    return build_onnx_graph({}, {output_name: (F32, None)}, [(op_type, input_name, output_name, attributes)])


def build_nested_if_model(path="m.onnx", innermost_op_type="Neg", threshold=40):
    """Save a model that runs `innermost_op_type` only if `flag` is true and the mean of `x` exceeds `threshold`."""
    inner_if = build_branch(
        "c",
        "If",
        "is_large",
        then_branch=build_branch("a", innermost_op_type),
        else_branch=build_branch("b", "Identity"),
    )
    nodes = [
        ("Tanh", "x", "tanh"),
        ("Sub", "x,tanh", "difference"),
        ("ReduceMean", "difference", "mean"),
        ("Greater", "mean,threshold", "is_large"),
        ("If", "flag", "y", {"then_branch": inner_if, "else_branch": build_branch("e", "Abs")}),
    ]
    inputs = {"x": (F32, [99]), "flag": (bool, [1])}
    return save_onnx_model(path, inputs, {"y": (F32, None)}, nodes, {"threshold": F32(threshold)})


def build_tflite_if_model():
    """Save a model that computes -x if x > 500, and abs(x) otherwise."""
    model = FlatModel()
    for op_type in ("NEG", "ABS"):
        branch = FlatModel()
        branch.model = model.model
        branch_input = branch.add_input("v", F32, [1])
        branch_output = branch.add_tensor("w", F32, [1])
        branch.add_operator(op_type, [branch_input], branch_output)
        branch.graph.outputs = [branch_output]
        model.model.subgraphs.append(branch.graph)
    x = model.add_input("x", F32, [1])
    threshold = model.add_constant("threshold", F32([500]))
    condition = model.add_operator("GREATER", [x, threshold], model.add_tensor("condition", bool, [1]))
    y = model.add_tensor("y", F32, [1])
    model.add_operator("IF", [condition, x], y, "If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    return model.save_model("m.tflite", y)


def build_lookup_model(path, table):
    nodes = [("Gather", "table,x", "y")]
    return save_onnx_model(path, {"x": (np.int64, ["n"])}, {"y": (F32, None)}, nodes, {"table": table})


def build_position_embedding_model(path, table):
    """Save a model that adds the first n entries of `table` to an input of length n."""
    nodes = [
        ("Shape", "x", "length", {"start": 1}),
        ("Slice", "table,zero,length", "embedding"),
        ("Add", "x,embedding", "y"),
    ]
    constants = {"table": table, "zero": np.int64([0])}
    return save_onnx_model(path, {"x": (F32, [1, "n"])}, {"y": (F32, None)}, nodes, constants)


def build_imputer_model(path, imputed_value):
    """Save a model that replaces each NaN with `imputed_value`."""
    attributes = {"imputed_value_floats": [imputed_value], "replaced_value_float": np.nan, "domain": "ai.onnx.ml"}
    return add_extra_domains(build_unary_model("Imputer", shape=["n", 1], path=path, **attributes))


def test_diff_and_goldens_detect_fault_hidden_by_saturation():
    build_saturating_model("m.tflite")
    build_saturating_model("bad.tflite", weight=59)
    assert "min -128  max -128" in run_cli("m.tflite", "--samples", 4)
    run_cli("diff", "m.tflite", "bad.tflite", code=1)
    run_cli("pack", "m.tflite", "--golden", "-o", "p")
    assert list_coverage_gaps("p") == []
    shutil.copy("bad.tflite", "p/m.tflite")
    run_cli("test", "p", code=1)


def test_diff_detects_faults_in_real_model_that_saturates(models):
    model_path = models / "mlperf-tiny/str_ww_ref_model.tflite"
    for _, _, faulty_content in inject_weight_faults(model_path, count_per_kind=1):
        Path("bad.tflite").write_bytes(faulty_content)
        run_cli("diff", model_path, "bad.tflite", code=1)


def test_pack_writes_first_sample_in_onert_format_and_others_to_separate_files():
    run_cli("pack", build_two_signature_model(), "--golden", "-o", "p")
    with h5py.File("p/metadata/tc/input.h5") as file:
        assert file["value/0"].shape == (1,)
    with h5py.File("p/metadata/tc/expected_more.h5") as file:
        assert len(file["value"]) == 7
    assert Path("p/metadata/tc/expected_signature_2.h5").exists()


def test_pack_deletes_stale_goldens():
    run_cli("pack", build_two_signature_model(), "--golden", "-o", "p")
    run_cli("pack", build_unary_model(), "--golden", "--samples", 1, "-o", "p", "--force")
    assert sorted(path.name for path in Path("p/metadata/tc").iterdir()) == ["expected.h5", "input.h5"]


@pytest.mark.parametrize("sample_count", [1, 3, 11])
def test_selection_is_deterministic_and_has_requested_sample_count(sample_count):
    model_path = build_unary_model()
    first_result = run_cli_json("diff", model_path, model_path, "--samples", sample_count)
    second_result = run_cli_json("diff", model_path, model_path, "--samples", sample_count)
    assert first_result == second_result
    assert first_result["comparison"]["samples"] == sample_count


def test_goldens_of_stateful_model_replay_in_order():
    run_cli("pack", build_accumulator_model("variable"), "--golden", "--keep-state", "--samples", 3, "-o", "p")
    run_cli("test", "p")


def test_samples_cover_all_branches_of_nested_if():
    model_path = build_nested_if_model()
    assert list_coverage_gaps(model_path) == []
    run_cli("diff", model_path, build_nested_if_model("bad.onnx", innermost_op_type="Relu"), code=1)


def test_uncovered_onnx_branch_is_reported():
    model_path = build_nested_if_model(threshold=1e30)
    expected_gap = "the then branch of If 'if0' never ran"
    assert expected_gap in run_cli("test", model_path)
    assert run_cli_json("diff", model_path, model_path)["unreached"] == [expected_gap]


def test_tflite_branch_is_covered_or_reported():
    model_path = build_tflite_if_model()
    assert list_coverage_gaps(model_path) == []
    assert "the then branch of IF #1 never ran" in run_cli("test", model_path, "--range", "x=0:1")


@pytest.mark.parametrize(
    ("nodes", "output_dtype", "reason", "exit_code_with_user_inputs"),
    [
        ([("Mul", "x,zero", "y")], F32, "the same for different inputs", 0),
        ([("Mul", "x,zero", "z"), ("NonZero", "z", "y")], np.int64, "always empty", 2),
        ([("Tanh", "x", "t"), ("Add", "t,large", "z"), ("Sigmoid", "z", "y")], F32, "always saturated", 0),
    ],
)
def test_pack_rejects_goldens_that_cannot_detect_regression(nodes, output_dtype, reason, exit_code_with_user_inputs):
    constants = {"zero": F32(0), "large": F32(99)}
    save_onnx_model("m.onnx", {"x": (F32, [4])}, {"y": (output_dtype, None)}, nodes, constants)
    expected_gap = f"output 'y' was {reason}"
    error_output = run_cli("pack", "m.onnx", "--golden", "-o", "p", code=2)
    assert expected_gap in error_output
    assert "--load" in error_output
    assert not Path("p").exists()
    assert list_coverage_gaps("m.onnx", "--samples", 2) == [expected_gap]
    write_onert_hdf5("in.h5", np.ones(4, F32))
    run_cli("pack", "m.onnx", "--golden", "-l", "in.h5", code=exit_code_with_user_inputs)


def test_real_exported_models_pass_on_generated_inputs(models):
    run_cli("test", models.parent / "exports", models.parent / "cases/inputs", "--samples", 4)


def test_diff_fails_on_real_incorrect_conversions(models):
    for directory in (models.parent / "cases/wrong-twins").iterdir():
        run_cli("diff", *sorted(directory.iterdir()), code=1)


@pytest.mark.parametrize(
    ("build_model", "faulty_index"), [(build_lookup_model, 99), (build_position_embedding_model, 255)]
)
def test_diff_detects_single_faulty_table_entry(build_model, faulty_index):
    table = np.arange(1, 257, dtype=F32)
    faulty_table = table.copy()
    faulty_table[faulty_index] = 0
    run_cli("diff", build_model("a.onnx", table), build_model("b.onnx", faulty_table), code=1)


def test_samples_for_imputer_include_missing_value():
    run_cli("diff", build_imputer_model("a.onnx", 1.0), "a.onnx")
    run_cli("diff", "a.onnx", build_imputer_model("b.onnx", 2.0), code=1)


def test_range_is_narrowed_only_for_input_that_causes_failure():
    nodes = [("Mul", "b,b", "square"), ("Gather", "table,square", "entries"), ("Add", "a,entries", "y")]
    tensor = (np.int64, [50])
    save_onnx_model("m.onnx", {"a": tensor, "b": tensor}, {"y": tensor}, nodes, {"table": np.int64([1, 2])})
    result = run_cli_json("diff", "m.onnx", "m.onnx")
    assert [description["source"] for description in result["inputs"]] == ["random 0..99", "random 0..1"]
    assert result["unreached"] == ["input 'b' had to be narrowed"]
    assert result["comparison"]["samples"] == 8
