"""Crash isolation, cleanup after signals, and the protection of existing files."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import zipfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest

import nnpkg_run
from testdata.builders import save_onnx_model, write_onert_hdf5
from tests.harness import (
    COMMAND,
    DATA,
    F32,
    ROOT,
    build_crashing_model,
    build_flat_identity_model,
    build_infinite_loop_model,
    build_unary_model,
    list_temporary_files,
    run_cli,
    run_cli_json,
    wait_until,
)

SPAWN_COMMAND = [
    sys.executable,
    "-c",
    "import nnpkg_run.system.worker_pool as w, nnpkg_run.cli.console as c; w.START_METHOD = 'spawn'; c.run_console()",
]


@pytest.fixture(autouse=True)
def temporary_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.mark.parametrize("command", [COMMAND, SPAWN_COMMAND], ids=["default", "spawn"])
def test_crash_and_timeout_are_reported_and_other_models_still_run(command):
    crash_result = run_cli_json(build_crashing_model(), "-d", "out.h5", code=3, command=command)
    assert crash_result["status"] == "crash"
    assert "SIGABRT" in crash_result["error"]
    assert "--seed 1" in crash_result["replay"]

    model = build_infinite_loop_model()
    timeout_result = run_cli_json("diff", model, model, "--timeout", 1, code=3, command=command)
    assert timeout_result["status"] == "timeout"

    build_unary_model(path="a.onnx")
    build_unary_model(path="z.onnx")
    results = run_cli_json("test", ".", "--timeout", 3, "-j", 2, code=1, command=command)["results"]
    assert [result["status"] for result in results] == ["pass", "crash", "timeout", "pass"]
    assert not Path("out.h5").exists()
    assert list_temporary_files() == []


def corrupt_worker(progress):
    os.environ["WORKER_IS_CORRUPT"] = "1"
    return "done"


def abort_if_worker_is_corrupt(progress):
    if os.environ.get("WORKER_IS_CORRUPT"):
        os.abort()
    return "done"


def print_and_abort(text, progress):
    os.write(2, text)
    os.abort()


def test_task_that_fails_in_reused_worker_is_retried_in_new_worker():
    script = """
        from tests.commands.test_safety import *
        from nnpkg_run.system.worker_pool import run_in_workers
        tasks = [corrupt_worker, abort_if_worker_is_corrupt, partial(print_and_abort, b"fatal error")]
        print([str(outcome.result) for outcome in run_in_workers(tasks)])
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], cwd=ROOT, text=True)
    assert output == str(["done", "done", "the engine crashed with SIGABRT (Aborted)\n  fatal error"]) + "\n"


def is_running(pid):
    stat_path = Path(f"/proc/{pid}/stat")
    if not stat_path.exists():
        return False
    state = stat_path.read_text().rpartition(")")[2].split()[0]
    return state != "Z"  # a zombie has exited


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_during_native_code_keeps_existing_dump_and_leaves_no_temporary_files(signal_number):
    original_content = write_onert_hdf5("out.h5", [1]).read_bytes()
    argv = [*COMMAND, build_infinite_loop_model(), "-d", "out.h5"]
    reset_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(argv, stderr=subprocess.PIPE, preexec_fn=reset_sigint) as process:
        wait_until(lambda: any(name.endswith(".tmp") for name in list_temporary_files()))
        worker_pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=30)
    assert stderr == b""
    assert process.returncode in (128 + signal_number, -signal.SIGKILL)
    assert worker_pids
    wait_until(lambda: not any(map(is_running, worker_pids)))
    assert list_temporary_files() == []
    assert Path("out.h5").read_bytes() == original_content


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_repeated_signals_to_process_group_leave_no_temporary_files(signal_number):
    argv = [*COMMAND, "pack", build_infinite_loop_model(), "--golden", "-o", "p.zip"]
    reset_signal = partial(signal.signal, signal_number, signal.SIG_DFL)
    with subprocess.Popen(argv, stderr=subprocess.PIPE, start_new_session=True, preexec_fn=reset_signal) as process:
        wait_until(lambda: len(list_temporary_files()) >= 4)
        while process.poll() is None:
            os.killpg(process.pid, signal_number)
            time.sleep(0.0002)
        assert process.returncode == 128 + signal_number
        assert process.stderr.read() == b""
        assert list_temporary_files() == []


@pytest.mark.parametrize(
    ("dump_path", "element_count", "flags"),
    [("out.h5", 50_000, []), ("out.npz", 50_000, []), ("out.bin", 50_000, []), ("out.h5", 1000, ["--samples", "9"])],
)
def test_write_past_file_size_limit_keeps_existing_file(dump_path, element_count, flags):
    nnpkg_run.dump(dump_path, [F32([1])])
    original_content = Path(dump_path).read_bytes()
    model = build_unary_model(shape=[element_count])
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000))
    message = run_cli(model, *flags, "-d", dump_path, code=2, preexec_fn=limit_file_size)
    assert f"cannot write {dump_path}: File too large" in message
    assert list_temporary_files() == []
    assert Path(dump_path).read_bytes() == original_content


def test_unwritable_paths_are_rejected():
    assert "cannot write absent/out.h5" in run_cli(build_unary_model(), "-d", "absent/out.h5", code=2)
    assert "is a directory" in run_cli("m.onnx", "-d", ".", code=2)
    assert "No space left" in run_cli("m.onnx", "-d", "/dev/full", code=2)
    assert "/dev/stdout" in run_cli("m.onnx", "-d", "/dev/stdout", code=2)


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_input_files_are_never_overwritten():
    weights = {"w": np.ones(300, F32)}
    tensor = (F32, [300])
    save_onnx_model(
        "m.onnx", {"x": tensor}, {"y": tensor}, [("Add", "x,w", "y")], weights, save_as_external_data=True, location="w"
    )
    run_cli("m.onnx", "--dump-input", "in.h5", "--dump:raw", "gold")
    Path("link.h5").symlink_to("in.h5")
    before = read_all_files()
    for arguments in (
        ["-l", "in.h5", "-d", "link.h5"],
        ["-d", "m.onnx"],
        ["-d", "w"],
        ["--json", "w"],
        ["--json", "m.onnx", "-l", "absent.h5"],
        ["--expect:raw", "gold", "--dump:text", "gold"],
        ["-d", "same.h5", "--dump-input", "./same.h5"],
    ):
        assert "cannot write" in run_cli("m.onnx", *arguments, code=2)
    assert read_all_files() == before


@pytest.mark.parametrize(
    "arguments",
    [
        "--json a.onnx",
        "--json nameless",
        "inspect b.onnx --json p.zip",
        "diff --json expected.h5 actual.h5",
        "diff expected.h5 actual.h5 --json x.csv",
        "test --junit a.onnx b.onnx",
        "test b.onnx --junit x.npy",
        "b.onnx --json p/metadata/MANIFEST",
        "-d a.onnx b.onnx",
        "--dump-input nameless b.onnx",
        "--dump-layers flat.bin b.onnx",
        "--dump:raw flat b.onnx",
        "-d p.zip b.onnx",
        "-d link.h5 b.onnx",
    ],
)
def test_output_flag_does_not_replace_model_or_tensor_file(arguments):
    for name in ("a.onnx", "b.onnx", "nameless"):
        build_unary_model(path=name)
    build_flat_identity_model(path="flat.bin")
    build_flat_identity_model(path="flat.0")
    Path("link.h5").symlink_to("a.onnx")
    shutil.copytree(DATA / "convnet", "p")
    shutil.make_archive("p", "zip", "p")
    write_onert_hdf5("expected.h5", [1])
    write_onert_hdf5("actual.h5", [1])
    np.save("x.npy", [1])
    Path("x.csv").write_text("1,2")
    before = read_all_files()
    assert "cannot write" in run_cli(*arguments.split(), code=2)
    assert read_all_files() == before


def test_reports_and_dumps_replace_earlier_ones():
    for _ in range(2):
        run_cli("test", build_unary_model(), "--json", "result.txt", "--junit", "junit")
        run_cli("m.onnx", "-d", "out", "--dump:raw", "raw", "--dump-input", "in.npz")
    assert '"status": "pass"' in Path("result.txt").read_text()


def test_closed_stdout_pipe_exits_141_without_error_message():
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([*COMMAND, DATA / "convnet", "--print-outputs"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert process.returncode == 141
    assert process.stderr == b""


def test_dump_does_not_replace_weights_of_another_model():
    save_options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    save_onnx_model(
        "other.onnx", {"x": (F32, [2])}, {"y": (F32, [2])}, [("Add", "x,w", "y")], {"w": F32([1, 2])}, **save_options
    )
    with zipfile.ZipFile("pytorch_model.bin", "w") as archive, h5py.File("keras.h5", "w") as keras_file:
        archive.writestr("archive/data.pkl", "")
        keras_file.create_group("model_weights")
    for name in ("weights.bin", "pytorch_model.bin", "keras.h5"):
        assert f"cannot write {name}: it exists and is not" in run_cli(build_unary_model(), "-d", name, code=2)
