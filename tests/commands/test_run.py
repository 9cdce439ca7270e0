"""The `run` command: its inputs, dumps, goldens (expected outputs) and diagnostics, and `inspect` on its dumps."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import nnpkg_run
from nnpkg_run import Session
from testdata.builders import save_onnx_model, write_onert_hdf5
from testdata.generate import FEATURES
from tests.harness import (
    DATA,
    F32,
    build_accumulator_model,
    build_flat_identity_model,
    build_image_identity_model,
    build_sum_and_difference_model,
    build_unary_model,
    read_hdf5_values,
    run_cli,
    run_cli_json,
)

VALUES = np.arange(6, dtype=F32).reshape(2, 3)


@pytest.mark.parametrize("model_name", ["convnet", "convnet_circle", "convnet_uint8", "chained", "classifier"])
def test_replayed_inputs_reproduce_dump_bit_for_bit(model_name):
    run_cli(DATA / model_name, "--samples", 12, "--seed", 3, "--dump-input", "in.h5", "--dump", "a.h5")
    run_cli(DATA / model_name, "--load", "in.h5", "--dump", "b.h5", "-r", 3, "-w", 2, "-j", 2)
    assert Path("a.h5").read_bytes() == Path("b.h5").read_bytes()
    first_output = read_hdf5_values("a.h5", "value/0")[0]
    last_output = read_hdf5_values("a.h5", "value/11")[0]
    assert not np.array_equal(first_output, last_output)


def test_command_and_session_generate_same_inputs():
    run_cli(DATA / "classifier", "--seed", 7, "--dim", "batch=3", "--dump-input", "in.npz")
    expected_ids = Session(DATA / "classifier").random_inputs(7, dims={"batch": 3})[0]
    with np.load("in.npz") as archive:
        np.testing.assert_array_equal(archive["ids"], expected_ids)


def test_dumps_are_interchangeable_between_onnx_and_tflite():
    assert "read and written as NHWC" in run_cli(DATA / "convnet", "--dump-input", "in.h5", "--dump", "a.h5")
    run_cli(DATA / "convnet_tflite", "--load", "in.h5", "--dump", "b.h5", "--expect", "a.h5")
    assert "PASS" in run_cli("diff", "a.h5", "b.h5")


def test_layout_of_input_file_is_inferred_from_shape():
    nchw_image = np.arange(60, dtype=F32).reshape(1, 3, 4, 5)
    nhwc_image = nchw_image.transpose(0, 2, 3, 1)
    model_path = build_image_identity_model()
    for image, expected_note in ((nchw_image, "is NCHW, and was transposed"), (nhwc_image, "taken as NHWC")):
        write_onert_hdf5("in.h5", image)
        assert expected_note in run_cli(model_path, "-l", "in.h5", "-d", "out.h5", "--expect", "in.h5")
        np.testing.assert_array_equal(read_hdf5_values("out.h5")[0], nhwc_image)
    assert "was transposed to NCHW" in run_cli(model_path, "-l", "in.h5", "--layout", "model")


def test_ambiguous_layout_requires_flag_unless_file_records_it():
    image = np.arange(27, dtype=F32).reshape(1, 3, 3, 3)
    model_path = build_image_identity_model(image.shape)
    write_onert_hdf5("in.h5", image)
    assert "--layout" in run_cli(model_path, "-l", "in.h5", code=2)
    run_cli(model_path, "-l", "in.h5", "--layout", "model", "--dump-input", "recorded.h5", "-d", "nchw.h5")
    run_cli(model_path, "-l", "recorded.h5", "-d", "out.h5", "--expect", "nchw.h5")
    np.testing.assert_array_equal(read_hdf5_values("out.h5")[0], image.transpose(0, 2, 3, 1))
    assert "--layout" in run_cli("diff", "out.h5", "in.h5", code=2)
    run_cli("diff", "out.h5", "in.h5", "--layout", "model")


@pytest.mark.parametrize(("flags", "expected_sum"), [([], 1), (["--keep-state"], 3)])
def test_state_persists_between_samples_only_with_keep_state(flags, expected_sum):
    run_cli(build_accumulator_model("resource"), "--samples", 3, "--fill", "ones", "-d", "out.h5", "-w", 2, *flags)
    assert read_hdf5_values("out.h5", "value/2")[0] == expected_sum


def test_random_operators_use_seed_of_loaded_dump():
    model_path = build_unary_model("RandomNormalLike")
    run_cli(model_path, "--seed", 5, "--dump-input", "in.h5", "-d", "a.h5")
    assert "seed 5" in run_cli(model_path, "-l", "in.h5", "--expect", "a.h5", "--atol", 0, "-r", 2)


def build_large_random_model():
    tensor = (F32, [300_000])
    nodes = [("RandomNormalLike", "x", "noise"), ("Add", "noise,weights", "y")]
    return save_onnx_model("m.onnx", {"x": tensor}, {"y": tensor}, nodes, {"weights": np.ones(300_000, F32)})


def test_random_operators_of_large_model_are_seeded():
    model_path = build_large_random_model()
    run_cli(model_path, "--seed", 5, "--dump-input", "in.h5", "-d", "a.h5")
    for flags in ([], ["-r", 1]):
        run_cli(model_path, "-l", "in.h5", "--expect", "a.h5", "--atol", 0, *flags)
    run_cli(model_path, "-l", "in.h5", "--expect", "a.h5", "--seed", 1, code=1)


def test_truncated_large_model_is_model_error():
    model_path = build_large_random_model()
    model_path.write_bytes(model_path.read_bytes()[:-99])
    assert "truncated" in run_cli(model_path, code=3)


def test_input_flag_sets_one_input_and_others_are_generated():
    np.save("b=1.npy", VALUES.astype(float))
    model_path = build_sum_and_difference_model(shape=["n", 3])
    result = run_cli_json(model_path, "-i", "b=b=1.npy", "--range", "0=2:2", "--print-outputs")
    assert result["values"][0]["difference"] == (2 - VALUES).tolist()


def test_input_flag_accepts_inline_json():
    model_path = build_sum_and_difference_model(shape=["n", 3])
    assert "sum: 2.0 4.0 6.0" in run_cli(model_path, "-i", "a=[[1,2,3]]", "--input", "1=[[1,2,3]]", "--print-outputs")
    assert 'y: "a=b"' in run_cli(build_unary_model(dtype=object, shape=[]), "-i", 'x="a=b"', "--print-outputs")


@pytest.mark.parametrize("tensors", [{"a": np.ones((2, 3), F32)}, [np.ones((2, 3), F32)]], ids=["named", "unnamed"])
def test_input_flag_supplies_inputs_missing_from_loaded_file(tensors):
    nnpkg_run.dump("in.h5", tensors)
    model_path = build_sum_and_difference_model()
    run_cli(model_path, "-l", "in.h5", "-i", "b=[[1,2,3],[4,5,6]]", "-d", "out.h5")
    assert read_hdf5_values("out.h5")[1].tolist() == [[0, -1, -2], [-3, -4, -5]]
    run_cli(model_path, "-l", "in.h5", code=2)


def test_range_flag_applies_to_divisor():
    save_onnx_model("m.onnx", {"x": (F32, [64])}, {"y": (F32, [64])}, [("Div", "one,x", "y")], {"one": F32(1)})
    run_cli("m.onnx", "--range", "x=1e-6:2e-6", "--dump-input", "in.h5")
    distinct_values = set(read_hdf5_values("in.h5")[0])
    assert len(distinct_values) > 32


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["-l", "absent.h5"], "absent.h5 does not exist"),
        (["-l", "ints.h5"], "input 0 'x' takes FLOAT32 2x3, but /value/0 in ints.h5 is int32"),
        (["-l", "flat.h5"], "has shape 6"),
        (["-l", "two.h5"], "are 'x', but the tensors in two.h5 are 2 without names"),
        (["-l", "good.h5", "--range", "x=0:1"], "for generated inputs"),
        (["-l", "good.h5", "--samples", "2"], "holds 1"),
        (["-i", "z=1"], "there is no input 'z'"),
        (["-i", "x=[1,"], "valid JSON"),
        (["--range", "x=1"], "--range takes NAME=LO:HI"),
        (["--atol", "1"], "nothing to compare with"),
        (["--expect", "good.h5", "--atol", "z=1"], "there is no output 'z'"),
        (["--expect", "good.h5", "--samples", "2"], "holds goldens for 1"),
        (["--samples", "2", "--dump:raw", "r"], "only one sample"),
        (["--signature", "s"], "no signature"),
    ],
)
def test_usage_error_is_short_and_writes_no_file(flags, expected_message):
    write_onert_hdf5("ints.h5", np.int32(VALUES))
    write_onert_hdf5("flat.h5", VALUES.ravel())
    write_onert_hdf5("two.h5", VALUES, VALUES)
    write_onert_hdf5("good.h5", VALUES)
    model_path = build_unary_model()
    original_paths = set(Path().iterdir())
    error = run_cli(model_path, *flags, "-d", "out.h5", code=2)
    assert expected_message in error
    assert len(error.splitlines()) <= 3
    assert set(Path().iterdir()) == original_paths


def test_golden_mismatch_reports_index_tolerance_and_replay_command():
    np.savez("my io.npz", x=VALUES, y=VALUES + (VALUES == 4))
    report = run_cli(build_unary_model(), "-l", "my io.npz", "--expect", "my io.npz", code=1)
    assert "Mismatch count: 1\n" in report
    assert "got 4, expected 5 at [1,1]" in report
    assert "would pass with --atol 1\n" in report
    replay_command = report.partition("replay: ")[2].splitlines()[0]
    replay_arguments = shlex.split(replay_command)[1:]
    assert run_cli_json(*replay_arguments, code=1)["status"] == "mismatch"
    assert "Mismatch count: 0" in run_cli(*replay_arguments, "--atol", "y=1")


def test_expect_flag_checks_single_output():
    model_path = build_sum_and_difference_model()
    write_onert_hdf5("in.h5", VALUES, VALUES)
    np.save("zero.npy", VALUES * 0)
    report = run_cli(model_path, "-l", "in.h5", "--expect", "1=zero.npy", "--atol", "1=0")
    assert "no golden was given for 'sum'" in report
    run_cli(model_path, "-l", "in.h5", "--expect", "sum=zero.npy", code=1)


def test_golden_file_with_missing_or_swapped_outputs_fails():
    model_path = build_sum_and_difference_model()
    write_onert_hdf5("in.h5", VALUES, VALUES)
    write_onert_hdf5("only_sum.h5", VALUES * 2)
    write_onert_hdf5("reversed.h5", VALUES * 0, VALUES * 2)
    run_cli(model_path, "-l", "in.h5", "--expect", "only_sum.h5", code=1)
    assert "swapped" in run_cli(model_path, "-l", "in.h5", "--expect", "reversed.h5", code=1)


def test_mismatch_of_quantized_model_suggests_min_snr_and_recorded_seed():
    run_cli(DATA / "convnet_uint8", "-d", "a.h5")
    report = run_cli(DATA / "convnet_uint8", "--seed", 2, "--expect", "a.h5", code=1)
    assert "--min-snr" in report
    assert "made with --seed 1" in report


def test_nan_output_is_traced_and_fails_unless_expected_or_allowed():
    nodes = [
        ("Neg", "x", "unused"),
        ("Log", "unused", "discarded"),  # an earlier NaN, which reaches no output
        ("Sin", "x", "sine"),
        ("Sqrt", "sine", "root"),
        ("Neg", "root", "y"),
    ]
    model_path = save_onnx_model("m.onnx", {"x": (F32, [2, 3])}, {"y": (F32, None)}, nodes)
    write_onert_hdf5("in.h5", VALUES)
    result = run_cli_json(model_path, "-l", "in.h5", "-d", "out.h5", code=1)
    assert result["status"] == "nonfinite"
    assert "the first NaN comes from Sqrt 'sqrt3'" in result["nonfinite"]
    run_cli(model_path, "-l", "in.h5", "--allow-nonfinite")
    run_cli(model_path, "-l", "in.h5", "--expect", "out.h5")
    run_cli(model_path, "-l", "in.h5", "--expect", "in.h5", "--allow-nonfinite", code=1)


@pytest.fixture
def uint8_model():
    """Save an identity model with scale 0.5 and zero point 128, and float32 inputs for it in floats.h5."""
    write_onert_hdf5("floats.h5", F32([-0.25, 0.25, 1, 500]))
    return build_flat_identity_model(np.uint8, [4], 0.5, 128)


def test_float_file_for_quantized_input_requires_quantize_input(uint8_model):
    error = run_cli(uint8_model, "-l", "floats.h5", code=2)
    assert "--quantize-input to convert it with scale 0.5 and zero point 128" in error
    assert "1 value clipped" in run_cli(uint8_model, "-l", "floats.h5", "--quantize-input", "-d", "out.h5")
    assert read_hdf5_values("out.h5")[0].tolist() == [127, 129, 130, 255]


def test_force_float_does_not_requantize_dumped_inputs(uint8_model):
    run_cli(uint8_model, "-l", "floats.h5", "--quantize-input", "--dump-input", "quantized.h5")
    run_cli(uint8_model, "-l", "quantized.h5", "--force_float", "-d", "out.h5")
    np.testing.assert_array_equal(read_hdf5_values("out.h5")[0], F32([-0.5, 0.5, 1, 63.5]), strict=True)


@pytest.mark.parametrize(("flags", "expected_output"), [([], "1 2 3 4"), (["--quantize-input"], "130 132 134 136")])
def test_inline_integers_are_quantized_only_with_quantize_input(uint8_model, flags, expected_output):
    assert f"y: {expected_output}" in run_cli(uint8_model, "-i", "x=[1,2,3,4]", "--print-outputs", *flags)


def test_rounding_flag_applies_to_input_quantization(uint8_model):
    report = run_cli(uint8_model, "-l", "floats.h5", "--quantize-input", "--rounding", "truncate", "--print-outputs")
    assert "y: 127 128 130 255" in report


def test_raw_dumps_replay_with_force_float():
    model_path = build_flat_identity_model(np.int8, [16], 0.1, 3)
    run_cli(model_path, "--force-float", "--dump-input:raw", "in", "--dump:raw", "out")
    assert Path("in.0").stat().st_size == 64
    run_cli(model_path, "--force-float", "--load:raw", "in", "--expect:raw", "out")


def test_input_is_quantized_and_dumped_in_triv_layout():
    np.save("host.npy", np.int64([[[[1, 2]]]]))
    flags = ["--quantize-input", "--rounding", "truncate", "--layout", "triv", "--dump-input:raw", "buffer"]
    run_cli(build_flat_identity_model(np.uint8, [1, 1, 1, 2], 0.75, 10), "-i", "host.npy", *flags)
    assert Path("buffer.0").read_bytes() == bytes([11, 12]) + bytes(62)


def test_output_independent_of_inputs_is_reported():
    tensor = (F32, [2])
    nodes = [("Neg", "constant", "fixed"), ("Add", "x,fixed", "y")]
    save_onnx_model("m.onnx", {"x": tensor}, {"fixed": tensor, "y": tensor}, nodes, {"constant": F32([1, 2])})
    outputs = run_cli_json("m.onnx")["outputs"]
    assert [output["same_for_different_inputs"] for output in outputs] == [True, False]


def test_output_with_constant_rows_in_dynamic_batch_is_reported():
    tensor = (F32, ["n", 3])
    nodes = [("Mul", "x,zero", "zeros"), ("Add", "zeros,row", "y"), ("Neg", "x", "varying")]
    constants = {"zero": F32(0), "row": F32([1, 2, 3])}
    save_onnx_model("m.onnx", {"x": tensor}, {"y": tensor, "varying": tensor}, nodes, constants)
    outputs = run_cli_json("m.onnx", "--samples", 3)["outputs"]
    assert [output["same_for_different_inputs"] for output in outputs] == [True, False]


@pytest.mark.parametrize("model_name", ["convnet", "convnet_tflite", "convnet_circle"])
def test_dump_layers_writes_intermediate_tensors(model_name):
    run_cli(DATA / model_name, "-l", DATA / model_name / "metadata/tc/input.h5", "--dump-layers", "layers.npz")
    with np.load("layers.npz") as archive:
        assert {"relu", "features", "logits", "scores"} <= set(archive)
        np.testing.assert_allclose(archive["features"], FEATURES, atol=1e-5)


def test_inspect_lists_model_inputs():
    input_info = run_cli_json("inspect", DATA / "convnet_uint8")["inputs"][0]
    assert input_info["name"] == "image"
    assert input_info["dtype"] == "QUANT8_ASYMM"
    assert input_info["shape"] == [1, 16, 16, 3]
    assert input_info["nbytes"] == 768


def test_inspect_describes_dump():
    run_cli(DATA / "convnet_uint8", "--samples", 2, "-d", "out.h5", "--json", "run.json")
    assert json.loads(Path("run.json").read_text())["status"] == "pass"
    report = run_cli("inspect", "out.h5")
    for expected_text in ("2 samples", "scores", "scale 0.00390625", "seed 1"):
        assert expected_text in report


@pytest.mark.parametrize("arguments", [["run"], ["diff", "m.onnx"]])
@pytest.mark.parametrize("failing_method", ["reset", "invoke"])
def test_optimizer_failure_suggests_unoptimized_engine(arguments, failing_method):
    script = f"""
from nnpkg_run import InferenceError
from nnpkg_run.cli.console import run_console
from nnpkg_run.engines.onnxruntime import OnnxRuntime

original_method = OnnxRuntime.{failing_method}

def fail_if_optimized(self):
    if not self._settings.variant:
        raise InferenceError("injected fault")
    return original_method(self)

OnnxRuntime.{failing_method} = fail_if_optimized
run_console()
"""
    error = run_cli(*arguments, build_unary_model(), command=[sys.executable, "-c", script], code=3)
    assert "runs with --engine onnxruntime:unoptimized" in error


@pytest.mark.parametrize("arguments", [["run"], ["diff", "m.onnx"]])
def test_invalid_model_suggests_no_other_engine(arguments):
    assert "runs with" not in run_cli(*arguments, build_unary_model("Reshape"), code=3)


def test_top_k_is_limited_to_size_of_one_sample():
    path = build_unary_model(shape=(1, 3))
    run_cli(path, "--samples", 2, "--dump", "out.h5")
    report = run_cli_json(path, "--samples", 2, "--expect", "out.h5")
    assert report["comparison"]["tensors"][0]["top_k"] == 3
