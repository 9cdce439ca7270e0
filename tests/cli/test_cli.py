"""Argument parsing, --help, and output on a terminal."""

import os
import pty
import shlex
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import nnpkg_run
from testdata.builders import save_onnx_model
from tests.harness import COMMAND, DATA, build_unary_model, run_cli, run_cli_json


def test_help_has_sections_and_imports_no_heavy_library():
    argv = [sys.executable, "-X", "importtime", "-m", "nnpkg_run", "--help"]
    process = subprocess.run(argv, capture_output=True, text=True)
    titles = ("Input generation", "Input files", "Output files", "Type conversion", "Checks", "Execution", "Timing")
    assert [title for title in titles if f"\n{title}:\n" not in process.stdout] == []
    assert [name for name in ("numpy", "h5py", "onnx", "litert") if name in process.stderr] == []


def test_version_flag_prints_version():
    assert run_cli("--version") == f"nnpkg_run {nnpkg_run.__version__}\n"


@pytest.mark.parametrize("command", ["run", "inspect", "diff", "test", "pack", "reduce", "profile"])
def test_every_command_has_help_and_json_errors(command):
    assert "--json" in run_cli(command, "--help")
    assert run_cli_json(command, code=2)["status"] == "error"


@pytest.mark.parametrize(
    "arguments", [["--samp", "2"], ["--samples", "0"], ["--seed", "-1"], ["--fill", "x"], ["--load", ""], ["m.onnx"]]
)
def test_invalid_arguments_exit_2_with_error_and_hint(arguments):
    assert len(run_cli(build_unary_model(), *arguments, code=2).splitlines()) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        ["m.onnx", "-d", "a.h5", "--dump", "b.h5"],
        ["m.onnx", "-l", "absent.h5", "-l", "in.h5"],
        ["m.onnx", "--range", "x=0:1", "--range", "x=2:3"],
        ["m.onnx", "--range", "x=0:1", "--range", "0=2:3"],
        ["m.onnx", "--rounding", "even"],
        ["m.onnx", "--layout", "triv"],
        ["m.onnx", "-i", "x=in.h5", "--fill", "ones"],
        ["m.onnx", "-i", "x=in.h5", "-l", "in.h5"],
        ["diff", "in.h5", "in.h5", "--quantize-input"],
        ["diff", "m.onnx", "m.onnx", "--rounding", "even"],
        ["inspect", "in.h5", "--signature", "main"],
        ["pack", "m.onnx", "--allow-nonfinite"],
    ],
)
def test_conflicting_or_inapplicable_flags_are_rejected(arguments):
    build_unary_model()
    nnpkg_run.dump("in.h5", {"x": np.ones((2, 3), "f4")})
    assert run_cli(*arguments, code=2).startswith("error: ")


def test_usage_error_replaces_earlier_json_report():
    run_cli(build_unary_model(), "--json", "r.json")
    run_cli("m.onnx", "--range", "x", "--json", "r.json", code=2)
    assert '"status": "error"' in Path("r.json").read_text()


def test_range_accepts_negative_lower_bound():
    assert "random -3..-1" in run_cli(build_unary_model(), "--range", "-3:-1")


def test_underscores_are_normalized_in_flags_but_not_in_values():
    run_cli("run", build_unary_model(), "--dump_input=my_file.h5")
    assert run_cli_json("inspect", "my_file.h5")["tensors"][0]["name"] == "x"


def run_on_terminal(*arguments):
    """Return what the command and its child processes write to stderr when that is a pseudo-terminal."""
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    Path("tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(Path("tmp").absolute())}
    with subprocess.Popen(
        [*COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        output = b""
        with suppress(OSError):  # EIO, once every process has closed the terminal
            while chunk := os.read(controller, 1 << 16):
                output += chunk
    os.close(controller)
    assert process.returncode == 0
    return output.decode()


@pytest.mark.parametrize(
    ("arguments", "unit"),
    [
        ([DATA / "classifier", "--samples", "50"], "sample"),
        (["test", DATA], "model"),
        (["reduce", "nan.onnx", "--range", "-2:-1"], "attempt"),
    ],
)
def test_progress_bar_appears_on_terminal_and_leaks_no_resources(arguments, unit):
    tensor = ("f4", [4])
    save_onnx_model(
        "nan.onnx", {"x": tensor}, {"y": tensor}, [("Identity", "x", "a"), ("Log", "a", "b"), ("Neg", "b", "y")]
    )
    output = run_on_terminal(*arguments)
    assert f"{unit}/s" in output
    assert "Warning" not in output
    assert list(Path("tmp").iterdir()) == []


def test_names_are_escaped_in_report_csv_and_replay_command():
    model_path = "=모델 $(a) it's\x1b[2J.onnx"
    input_name = "入力\x1b[31m\n"
    save_onnx_model(model_path, {input_name: ("f4", [1])}, {"y": ("f4", [1])}, [("Neg", input_name, "y")])
    report = run_cli(model_path, "-p", "--threshold-time", 0, code=1)
    assert "入力" in report
    assert "\x1b" not in report
    assert "\x1b" not in run_cli("inspect", model_path)
    assert "\x1b" not in run_cli(model_path + "x", code=3)
    csv_lines = next(Path().glob("*.csv")).read_text().splitlines()
    assert csv_lines[1].startswith("'=모델")  # the quote keeps a spreadsheet from evaluating the name as a formula
    replay = report.partition("replay: nnpkg_run")[2].splitlines()[0]
    assert "FAIL (slow)" in run_cli("-c", shlex.join(COMMAND) + replay, command=["bash"], code=1)
