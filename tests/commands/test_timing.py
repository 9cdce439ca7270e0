"""Timing, memory measurement and input resizing in the `run` command, with onert_run's flags and report formats."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest

import nnpkg_run
from testdata.builders import FlatModel, save_onnx_model, write_onert_hdf5
from tests.harness import DATA, F32, build_unary_model, read_hdf5_values, run_cli, run_cli_json

# Regular expressions for the sections of onert_run's report.
DURATION = r"\d+\.\d{3} ms\n"
SEPARATOR = r"={35}\n"
TIMING_BLOCK = (
    f"{SEPARATOR}MODEL_LOAD   takes {DURATION}PREPARE      takes {DURATION}EXECUTE      takes {DURATION}"
    f"- MEAN     :  {DURATION}- MAX      :  {DURATION}- MIN      :  {DURATION}- GEOMEAN  :  {DURATION}{SEPARATOR}"
)
MEMORY_BY_PHASE = "".join(rf"- {phase:13}takes \d+ kb\n" for phase in ("MODEL_LOAD", "PREPARE", "EXECUTE", "PEAK"))
MEMORY_BLOCKS = "".join(f"{metric}\n{MEMORY_BY_PHASE}{SEPARATOR}" for metric in ("RSS", "HWM", "PSS"))
PEAK_MEMORY_BLOCK = rf"Used Peak Memory : \d+ kb\n- HWM after run  : \d+ kb\n- HWM before init: \d+ kb\n{SEPARATOR}"

PACKAGE = DATA / "convnet_tflite"


def build_negation_model(model_format):
    if model_format == "onnx":
        return build_unary_model("Neg")
    model = FlatModel()
    x = model.add_input("x", F32, [2, 3])
    y = model.add_operator("NEG", [x], model.add_tensor("y", F32, [2, 3]))
    return model.save_model("m", y)


def test_timing_block_is_printed_only_with_timing_flag_or_nnpackage():
    assert "=====" not in run_cli(PACKAGE)
    for arguments in (["--nnpackage", PACKAGE], [PACKAGE, "-r", 2], ["--path", PACKAGE, "--warmup_runs=1"]):
        assert re.search(TIMING_BLOCK, run_cli(*arguments))


def test_onert_run_command_line_produces_its_report_and_csv():
    flags = ["-m", 1, "-p", "true", "-v", 1, "--num_runs", 2, "-t", -1, "--fixed_input", "--output_sizes", "[0,40]"]
    report = run_cli("--nnpackage", PACKAGE, *flags, env={"BACKENDS": "acl_cl"})
    run_lines = "".join(rf"\.\.\. {label} takes {DURATION}" for label in ("warmup 1", "run 1", "run 2"))
    assert re.search(run_lines + TIMING_BLOCK + MEMORY_BLOCKS + PEAK_MEMORY_BLOCK, report)
    header, row = csv.reader(Path("nnpkg_run-convnet_tflite-cpu.csv").read_text().splitlines())
    assert ",".join(header) == (
        "Model,Backend,ModelLoad_Time,Prepare_Time,Execute_Time_Min,Execute_Time_Max,Execute_Time_Mean,ModelLoad_RSS,"
        "Prepare_RSS,Execute_RSS,Peak_RSS,ModelLoad_HWM,Prepare_HWM,Execute_HWM,Peak_HWM,ModelLoad_PSS,Prepare_PSS,"
        "Execute_PSS,Peak_PSS"
    )
    assert row[:2] == ["convnet_tflite", "cpu"]
    assert len(row) == 19


def test_mem_poll_controls_memory_measurement():
    rss_kb_by_phase = run_cli_json("-m", PACKAGE)["timing"]["memory_kb"]["RSS"]
    assert min(rss_kb_by_phase.values()) > 10_000  # Python and numpy alone use more
    assert "RSS" not in run_cli("--modelfile", PACKAGE / "convnet.tflite", "--mem_poll", "false", "-g", 0)


@pytest.mark.parametrize(
    "flags", [["-g"], ["-q", "uint8"], ["--minmax_runs=1"], ["--codegen", "tvn"], ["--cpath", "x"]]
)
def test_on_device_flags_are_rejected(flags):
    assert "does not support" in run_cli(PACKAGE, *flags, code=2)


def test_timing_statistics_are_consistent_and_exclude_run_delay():
    timing = run_cli_json(PACKAGE, "-r", 5, "-w", 2, "-j", 2, "-t", 100_000)["timing"]
    assert timing["runs"] == 10
    assert timing["warmup_runs"] == 4
    assert timing["instances"] == 2
    assert 0 < timing["min_ms"] <= timing["median_ms"] <= timing["p90_ms"] <= timing["p99_ms"] <= timing["max_ms"]
    assert timing["inferences_per_second"] <= 10 / 0.4  # each instance has 4 delays of 0.1 s between its 5 runs
    assert timing["min_ms"] < 100


def test_inference_slower_than_threshold_time_fails():
    assert run_cli_json(PACKAGE, "--threshold-time", 0, code=1)["status"] == "slow"
    run_cli(PACKAGE, "--threshold-time", 1e6)


@pytest.mark.parametrize("job_count", [1, 2])
def test_every_sample_is_timed(job_count):
    nodes = [("ConstantOfShape", "size", "zeros"), ("Sin", "zeros", "sines"), ("ReduceSum", "sines", "y")]
    save_onnx_model("m.onnx", {"size": (np.int64, [1])}, {"y": (F32, [1])}, nodes)
    nnpkg_run.dump("in.h5", [{"size": [size]} for size in (1, 30_000_000, 1)])
    report = run_cli("m.onnx", "-l", "in.h5", "-r", 2, "-j", job_count, "--threshold-time", 0, "-v", 1, code=1)
    assert report.count("... run ") == 3 * 2 * job_count
    assert "an inference of sample 1 took" in report


@pytest.mark.parametrize("model_format", ["onnx", "tflite"])
def test_static_input_is_resized_only_by_shape_run_or_shape_prepare(model_format):
    model_path = build_negation_model(model_format)
    resized_input = np.ones((4, 5), F32)
    write_onert_hdf5("in.h5", resized_input)
    assert "has shape 4x5" in run_cli(model_path, "-l", "in.h5", code=2)
    run_cli(model_path, "-l", "in.h5", "--shape_run", "h5", "-d", "out.h5", "--output_shape", "[0, [20]]")
    np.testing.assert_array_equal(read_hdf5_values("out.h5")[0], -resized_input.ravel())
    assert run_cli_json(model_path, "--shape_prepare", "[0, [1, 7]]")["outputs"][0]["shape"] == [1, 7]


@pytest.mark.parametrize("model_format", ["onnx", "tflite"])
def test_invalid_shape_run_value_is_rejected(model_format):
    model_path = build_negation_model(model_format)
    for value in ("[0, [1]]", "[1, [2, 3]]", "[0, [-1, 3]]", "[0]", "{"):
        run_cli(model_path, "--shape_run", value, code=2)
