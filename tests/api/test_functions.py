"""The Python functions that correspond to the commands: `nnpkg_run.run`, `inspect`, `diff`, `pack` and `test`."""

import enum
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnpkg_run
from nnpkg_run import ModelError, UsageError
from nnpkg_run.cli.parser import parse_arguments
from nnpkg_run.commands.registry import COMMANDS
from nnpkg_run.options.commands import RunOptions
from nnpkg_run.options.keywords import build_options
from nnpkg_run.report.replay import format_command_line
from tests.harness import (
    DATA,
    F32,
    build_crashing_model,
    build_flat_identity_model,
    build_infinite_loop_model,
    build_sum_and_difference_model,
    build_unary_model,
    list_temporary_files,
    read_hdf5_values,
    run_cli,
    run_cli_json,
    wait_until,
)

VALUES = np.arange(6, dtype=F32).reshape(2, 3)


def test_result_matches_text_and_json_of_command():
    model_path = build_sum_and_difference_model(shape=["n", 3])
    result = nnpkg_run.run(model_path, dim={"n": 2}, range={"a": (0, 1)}, samples=2, json="r.json")
    arguments = [model_path, "--dim", "n=2", "--range", "a=0:1", "--samples", 2]
    assert result
    assert result.ok is True
    assert result.status == "pass"
    assert f"{result}\n" == run_cli(*arguments)
    assert result.as_json() == run_cli_json(*arguments)
    assert result.as_json() == json.loads(Path("r.json").read_text())


def test_run_accepts_arrays_and_inspect_reads_its_dump():
    nnpkg_run.run(build_sum_and_difference_model(), input={"a": VALUES, "b": [[1, 1, 1], [2, 2, 2]]}, dump="out.h5")
    np.testing.assert_array_equal(read_hdf5_values("out.h5")[0], VALUES + F32([[1], [2]]))
    tensors = nnpkg_run.inspect("out.h5").as_json()["tensors"]
    assert [tensor["name"] for tensor in tensors] == ["sum", "difference"]


def test_diff_result_is_true_only_if_comparison_passes():
    failed_result = nnpkg_run.diff(DATA / "convnet", DATA / "convnet_uint8", min_snr=60)
    assert not failed_result
    assert failed_result.status == "mismatch"
    assert nnpkg_run.diff(DATA / "convnet", DATA / "convnet_uint8", min_snr=25)
    assert nnpkg_run.diff(DATA / "convnet_tflite", engine=["litert", "litert:reference"])


def test_pack_creates_goldens_that_test_checks():
    assert nnpkg_run.pack(build_sum_and_difference_model(), golden=True, output="suite/m")
    result = nnpkg_run.test("suite", shard=(1, 1), junit="junit.xml")
    assert result.as_json()["results"][0]["checked"]
    assert "<testcase" in Path("junit.xml").read_text()


def test_keywords_accept_array_like_objects_and_str_subclasses():
    class ArrayLike:
        def __array__(self, dtype=None, copy=None):
            return np.ones((50, 50), F32)

    names = enum.StrEnum("Names", ["x", "litert"])
    result = nnpkg_run.run(build_flat_identity_model(shape=[50, 50]), input={names.x: ArrayLike()}, engine=names.litert)
    assert "save the array" in result.as_json()["replay"]


def test_keywords_accept_numpy_bytes_and_booleans():
    assert nnpkg_run.run(build_unary_model(dtype=object, shape=[1]), input=np.array([b"a"]), keep_state=np.True_)


def test_model_may_be_passed_as_bytes_except_to_pack():
    onnx_bytes = build_unary_model().read_bytes()
    tflite_bytes = build_flat_identity_model().read_bytes()
    circle_bytes = build_flat_identity_model(format="circle").read_bytes()
    for path in Path().iterdir():
        path.unlink()
    for model_bytes in (onnx_bytes, tflite_bytes, circle_bytes):
        np.testing.assert_array_equal(nnpkg_run.Session(model_bytes).run(VALUES)[0], VALUES)
    assert nnpkg_run.run(onnx_bytes, dump_layers="layers.h5")
    assert nnpkg_run.diff(tflite_bytes, circle_bytes, layers=True)
    with pytest.raises(UsageError, match="not a model in memory"):
        nnpkg_run.pack(onnx_bytes)


def test_engine_crash_raises_model_error_with_replay_command():
    with pytest.raises(ModelError, match=r"(?s)SIGABRT.*replay: ") as raised:
        nnpkg_run.run(build_crashing_model())
    assert raised.value.status == "crash"
    assert raised.value.replay == "nnpkg_run run crashing.tflite --seed 1"


def test_timeout_raises_model_error():
    with pytest.raises(ModelError, match="timeout"):
        nnpkg_run.run(build_infinite_loop_model(), timeout=0.5)


def test_crash_in_suite_is_reported_without_raising():
    result = nnpkg_run.test(build_crashing_model(), build_unary_model())
    assert result.as_json()["summary"] == {"pass": 1, "crash": 1}


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("sample", 2),
        ("samples", 0),
        ("samples", "2"),
        ("shape", "2x3"),
        ("fill", "x"),
        ("keep_state", "no"),
        ("load", ""),
    ],
)
def test_usage_error_names_invalid_keyword(keyword, value):
    with pytest.raises(UsageError, match=keyword):
        nnpkg_run.run("m.onnx", **{keyword: value})


def test_keywords_round_trip_through_replay_command():
    keywords = {
        "seed": 3,
        "range": (-1, 0.5),
        "shape": {"a=b": (1, 2), "s": ()},
        "dim": {"n": 4},
        "atol": 0.1,
        "rtol": {"y": 0},
        "input": {"x": [1, "a=b"], "z": "z.npy"},
        "expect": "e.h5",
        "engine": "litert",
        "shape_run": {0: (1, 8)},
        "shape_prepare": "h5",
        "keep_state": True,
        "run_delay": -1,
    }
    options = build_options(RunOptions, ["-m.onnx"], keywords)
    replay_arguments = shlex.split(format_command_line(options))[1:]
    assert parse_arguments(replay_arguments) == options


def test_none_selects_default_of_every_keyword():
    for command in COMMANDS.values():
        keywords = dict.fromkeys(command.options_type.get_fields(), None)
        options = build_options(command.options_type, ["m"], keywords)
        assert list(options.iter_non_default()) == []


def test_functions_work_in_script_with_open_sessions_and_no_main_guard():
    model_paths = [str(DATA / "convnet"), str(DATA / "convnet_tflite")]
    script = f"""
import multiprocessing
import nnpkg_run

print("once", flush=True)
model_paths = {model_paths}
sessions = [nnpkg_run.Session(path, threads=2) for path in model_paths]
for session in sessions:
    session.run(session.random_inputs())
print(nnpkg_run.diff(*model_paths).status, flush=True)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(nnpkg_run.run, [model_paths[0]]).status)
"""
    Path("script.py").write_text(script)
    assert subprocess.check_output([sys.executable, "script.py"], text=True, timeout=60) == "once\npass\npass\n"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_worker_removes_temporary_files_when_caller_is_terminated(signal_number, tmp_path):
    script = f"""
import signal
import nnpkg_run

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
nnpkg_run.run({str(build_infinite_loop_model())!r}, dump="out.h5")
"""
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, stderr=subprocess.DEVNULL) as caller:
        wait_until(lambda: any(name.endswith(".tmp") for name in list_temporary_files()))
        caller.send_signal(signal_number)
    wait_until(lambda: not list_temporary_files())


def test_command_works_with_docstrings_stripped():
    assert "Input generation:" in run_cli("--help", env={"PYTHONOPTIMIZE": "2"})
    run_cli(build_unary_model(), env={"PYTHONOPTIMIZE": "2", "PYTHONDONTWRITEBYTECODE": "1"})
