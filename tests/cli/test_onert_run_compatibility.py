"""Command lines and files that ONE's onert_run accepts."""

import numpy as np
import onnx
import pytest

from testdata.builders import write_onert_hdf5
from tests.harness import F32, build_crashing_model, build_flat_identity_model, read_hdf5_values, run_cli, run_cli_json


@pytest.mark.parametrize("flag", [["--t", "30000"], ["--t=30000"]])
def test_double_hyphen_t_sets_run_delay(flag):
    replay = run_cli_json(build_flat_identity_model(), "-r", 2, *flag, "--threshold-time", 0, code=1)["replay"]
    assert "--run-delay 30000" in replay


@pytest.mark.parametrize(
    "flags",
    [
        ["--minmax_runs", "0"],
        ["--minmax_runs=0"],
        ["--shape_run", "", "--shape_prepare", "", "--output_shape", ""],
        ["--shape_run=", "--quantize", "", "-q", "", "--codegen", ""],
    ],
)
def test_no_op_flag_values_are_accepted(flags):
    assert run_cli(*flags, build_flat_identity_model()) == run_cli("m.tflite")


@pytest.mark.parametrize(
    "flags", [["--minmax_runs", "1"], ["-q", "uint8"], ["--dump", ""], ["--load:raw", ""], ["--input", "x="]]
)
def test_unsupported_features_and_empty_paths_are_rejected(flags):
    assert flags[0].replace("_", "-") in run_cli(build_flat_identity_model(), *flags, code=2)


def test_force_float_dumps_inputs_as_float32():
    model = build_flat_identity_model(np.uint8, [3], 0.5, 128)
    run_cli(model, "--force_float", "-i", "[-1.5, 0, 2]", "--dump-input", "in.h5", "-d", "first.h5")
    np.testing.assert_array_equal(read_hdf5_values("in.h5")[0], F32([-1.5, 0, 2]), strict=True)
    run_cli(model, "--force_float", "-l", "in.h5", "--expect", "first.h5", "--atol", 0)


def test_force_float_dumps_crash_inputs_as_float32():
    run_cli(build_crashing_model(), "--force_float", "-i", "[1, 2, 3, 4]", "--dump-input", "in.h5", code=3)
    np.testing.assert_array_equal(read_hdf5_values("in.h5")[0], F32([1, 2, 3, 4]), strict=True)


def test_shape_mismatch_in_loaded_file_suggests_shape_run():
    model = build_flat_identity_model()
    write_onert_hdf5("larger.h5", np.ones((4, 3), F32))
    write_onert_hdf5("flat.h5", np.ones(6, F32))
    assert "--shape_run h5" in run_cli(model, "-l", "larger.h5", code=2)
    assert "--shape_run" not in run_cli(model, "-l", "flat.h5", code=2)
    assert "--shape_run" not in run_cli(model, "-i", "larger.h5", code=2)
    assert "--shape_run" not in run_cli("diff", model, model, "-l", "larger.h5", code=2)


@pytest.mark.parametrize(
    "node",
    [
        "z = If(c) <then_branch = t() => (float[1,3] a) { a = Relu(x) }, "
        "else_branch = e() => (float[1,3] b) { b = Neg(x) }>",
        "z = Loop(n, c, x) <body = b(int64 i, bool go, float[1,3] v) => (bool again, float[1,3] w) "
        "{ again = Identity(go)  w = Neg(v) }>",
    ],
    ids=["If", "Loop"],
)
def test_resized_input_overrides_shapes_declared_in_nested_graph(node):
    header = '<ir_version: 10, opset_import: ["": 21]>'
    signature = "g(float[1,3] x, bool c) => (int64[2] y, float[1,3] z) <int64 n = {2}>"
    onnx.save(onnx.parser.parse_model(f"{header} {signature} {{ {node}  y = Shape(z) }}"), "m.onnx")
    report = run_cli_json("m.onnx", "--shape_run", "[0, [1, 7]]", "-i", "c=true", "--print-outputs")
    assert report["values"][0]["y"] == [1, 7]
    assert np.shape(report["values"][0]["z"]) == (1, 7)
