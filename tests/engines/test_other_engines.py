"""The command engine (an external program), plugin engines, and OpenVINO."""

import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import nnpkg_run
from testdata.builders import save_onnx_model
from tests.harness import (
    DATA,
    F32,
    build_sum_and_difference_model,
    build_unary_model,
    list_temporary_files,
    read_hdf5_values,
    run_cli,
    run_cli_json,
)

# device.py simulates a device's runner. An additional argument names an operator type that it computes incorrectly.
DEVICE_ENGINE = f"command:{shlex.join([sys.executable, str(DATA / 'device.py')])} {{model}} {{inputs}} {{outputs}}"
COPY_INPUT_SCRIPT = 'cp "$1.0" "$2.0"'
PLUGIN_PYPROJECT = """
[build-system]
build-backend = "hatchling.build"
requires = []

[project]
name = "my_engine"
version = "1"

[project.entry-points."nnpkg_run.engines"]
mine = "my_engine:Reference"

[tool.hatch.build]
include = ["my_engine.py"]
"""
# A sitecustomize module that creates a marker file if any telemetry module is imported.
TELEMETRY_DETECTOR = """
import sys

def record_telemetry_import(event, args):
    if event == "import" and "telemetry" in args[0]:
        open("telemetry_imported", "w").close()

sys.addaudithook(record_telemetry_import)
"""


def make_shell_engine(script):
    """Return the name of an engine that runs `script`, with the input prefix in $1 and the output prefix in $2."""
    Path("my runner.sh").write_text(script)
    return "command:sh 'my runner.sh' {inputs} {outputs}"


def is_process_running(pid):
    """Return False if the process has exited or is a zombie, after allowing time for a signal to be delivered."""
    time.sleep(0.2)
    return Path(f"/proc/{pid}").exists() and ") Z" not in Path(f"/proc/{pid}/stat").read_text()


def install_documented_plugin():
    """Install the example plugin of docs/engines.md as the engine "mine". Return the environment that exposes it."""
    source = (DATA.parent / "docs/engines.md").read_text().partition("```py\n")[2].partition("```")[0]
    Path("package").mkdir()
    Path("package/my_engine.py").write_text(source)
    Path("package/pyproject.toml").write_text(PLUGIN_PYPROJECT)
    pip_arguments = ["install", "-q", "--no-index", "--no-build-isolation", "--target", "site", "./package"]
    subprocess.run([sys.executable, "-m", "pip", *pip_arguments], check=True, capture_output=True)
    return {"PYTHONPATH": str(Path("site").absolute())}


@pytest.mark.parametrize("package_name", ["convnet", "convnet_tflite"])
def test_command_receives_raw_files_in_model_layout(package_name):
    golden_directory = DATA / package_name / "metadata/tc"
    golden_flags = ["-l", golden_directory / "input.h5", "--expect", golden_directory / "expected.h5"]
    result = run_cli_json(DATA / package_name, "--engine", DEVICE_ENGINE, *golden_flags, "-r", 1)
    assert "whole-process times" in result["notes"][-1]
    assert result["engine"] == "command"  # without its arguments


def test_diff_and_reduce_find_operator_that_command_miscomputes():
    nodes = [("Sin", "x", "a"), ("Neg", "a", "b"), ("Abs", "b", "c"), ("Exp", "c", "y")]
    path = save_onnx_model("m.onnx", {"x": (F32, [2, 8])}, {"y": (F32, [2, 8])}, nodes)
    flags = ["--engine", "onnxruntime", "--engine", f"{DEVICE_ENGINE} Abs", "--samples", 1]
    culprit = run_cli_json("diff", path, *flags, code=1)["culprit"]
    assert [operator["index"] for operator in culprit["operators"]] == [2]
    assert [operator["type"] for operator in run_cli_json("reduce", path, *flags)["operators"]] == ["Abs"]


def test_dynamic_output_shape_of_command_is_inferred_from_model():
    flags = ["--shape", "x=3x5", "--dump-input", "in.h5", "--dump", "out.h5"]
    run_cli(build_unary_model(shape=("n", "m")), "--engine", make_shell_engine(COPY_INPUT_SCRIPT), *flags)
    assert np.array_equal(read_hdf5_values("in.h5")[0], read_hdf5_values("out.h5")[0])


def test_truncated_dynamic_output_of_command_is_rejected():
    engine = make_shell_engine('head -c 24 "$1.0" > "$2.0"')
    assert "wrote 24 bytes" in run_cli(build_unary_model(shape=("n", 3)), "--engine", engine, "--dim", "n=3", code=3)


@pytest.mark.parametrize(
    ("script", "expected_message"),
    [
        ("exit 7", "exit code 7"),
        ("kill -SEGV $$", "SIGSEGV"),
        ("kill -TERM $$", "SIGTERM"),
        ('head -c 5 "$1.0" > "$2.0"', "wrote 5 bytes to {outputs}.0, for output 'y', which is FLOAT32 2x3, 24 bytes"),
        ('[ -e once ] || cp "$1.0" "$2.0"; touch once', "did not write {outputs}.0"),
        ("sleep 100 & echo $! > pid; wait", "timeout"),
    ],
)
def test_command_failure_is_reported_with_last_lines_of_its_output(script, expected_message):
    engine = make_shell_engine(f"echo device error >&2\n{script}")
    flags = ["--engine", engine, "--samples", 2, "--timeout", 3]
    message = run_cli(build_unary_model(), *flags, code=3, env={"TMPDIR": str(Path.cwd())})
    assert expected_message in message
    assert "\n  device error" in message
    assert list_temporary_files() == []
    if Path("pid").exists():
        assert not is_process_running(int(Path("pid").read_text()))


def test_reduce_rejects_command_that_fails_on_every_model():
    engine = make_shell_engine("exit 1") + " {model}"
    assert "no operators" in run_cli("reduce", build_unary_model("Neg"), "--engine", engine, code=3)


def test_command_is_not_interpreted_by_shell():
    run_cli(build_unary_model(), "--engine", "command:true {inputs} {outputs} ; touch created", code=3)
    assert not Path("created").exists()


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--engine", "command:true {inputs}"], "has no {outputs}"),
        (["--engine", "command:nonexistent {inputs} {outputs}"], "cannot start the program nonexistent"),
        (["--engine", "command:true {inputs} {outputs}", "--keep-state"], "cannot keep state"),
    ],
)
def test_unusable_command_is_usage_error(flags, expected_message):
    assert expected_message in run_cli(build_unary_model(), *flags, code=2)


def test_diff_reports_that_command_without_model_placeholder_cannot_run_subgraphs():
    engine_flags = ["--engine", "onnxruntime", "--engine", make_shell_engine(COPY_INPUT_SCRIPT)]
    assert "has no {model}" in run_cli("diff", build_unary_model("Neg"), *engine_flags, code=1)


def test_documented_plugin_is_selectable_by_flag_but_not_by_settings_file():
    environment = install_documented_plugin()
    path = build_sum_and_difference_model()
    engine_flags = ["--engine", "onnxruntime", "--engine", "mine"]
    assert "on mine " in run_cli("diff", path, *engine_flags, "--layers", env=environment)
    assert "does not run" in run_cli(DATA / "convnet_tflite", "--engine", "mine", code=2, env=environment)
    assert ", mine" in run_cli(path, "--engine", "nine", code=2, env=environment)  # listed among the valid names
    Path("nnpkg_run.toml").write_text('[models."m.onnx"]\nengine = "mine"')
    assert "not a built-in engine" in run_cli("test", path, code=2, env=environment)


@pytest.mark.parametrize("package_name", ["convnet", "convnet_tflite"])
def test_openvino_matches_goldens_in_float32_without_telemetry(package_name):
    home_directory = Path("home").absolute()
    home_directory.mkdir()
    Path("sitecustomize.py").write_text(TELEMETRY_DETECTOR)
    environment = {"HOME": str(home_directory), "PYTHONPATH": str(Path.cwd())}
    assert "OpenVINO computes in float32" in run_cli(DATA / package_name, "--engine", "openvino", env=environment)
    run_cli("test", DATA / package_name, "--engine", "openvino", "--min-snr", 100, env=environment)
    assert list(home_directory.iterdir()) == []
    assert not Path("telemetry_imported").exists()


def test_diff_finds_faulty_operator_on_openvino():
    engine_flags = ["--engine", "openvino", "--engine", "openvino"]
    result = run_cli_json("diff", DATA / "denoiser.onnx", DATA / "denoiser_bad.tflite", *engine_flags, code=1)
    assert result["culprit"]["operators"][-1]["index"] == 2


def test_openvino_rejects_library_path_as_device():
    with pytest.raises(nnpkg_run.UsageError, match="has no device"):
        nnpkg_run.run(build_unary_model(), engine="openvino:./libmine.so")
