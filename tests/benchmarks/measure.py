"""Measuring and formatting the time and peak memory of commands and functions."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

BIN_DIRECTORY = Path(sys.executable).parent
NNPKG_RUN = BIN_DIRECTORY / "nnpkg_run"
MODELS_DIRECTORY = Path(os.environ["NNPKG_RUN_MODELS"]) if os.environ.get("NNPKG_RUN_MODELS") else None
LARGE_MODELS = [Path(entry) for entry in os.environ.get("NNPKG_RUN_LARGE", "").split(os.pathsep) if entry]
_MIN_LARGE_ONNX_BYTES = 10_000_000  # a smaller file is a small model, or keeps its weights in other files
# A child process inherits its parent's peak memory, so the command is started from this small intermediate process.
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
exit_code = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, exit_code)
"""


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: float  # the largest resident set of the command or of one of its workers
    exit_code: int


def list_large_onnx_models():
    return [path for path in LARGE_MODELS if path.suffix == ".onnx" and path.stat().st_size > _MIN_LARGE_ONNX_BYTES]


def make_command_runner(*argv, code=0):
    """Return a function that runs `argv` and asserts that its exit code is `code`. None allows 0 and 1."""
    expected_codes = (0, 1) if code is None else (code,)

    def run_command():
        result = subprocess.run(list(map(str, argv)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        assert result.returncode in expected_codes, (argv, result.stderr.decode())

    return run_command


def measure_command(*argv):
    """Run `argv` once, and return its Measurement."""
    output = subprocess.check_output([sys.executable, "-S", "-c", _MEASURE_SCRIPT, *map(str, argv)])
    seconds, kibibytes, exit_code = output.split()
    return Measurement(seconds=float(seconds), peak_megabytes=int(kibibytes) * 1024 / 1e6, exit_code=int(exit_code))


def time_interleaved(*functions, rounds=15, calls=1):
    """Return the median seconds per call of each function.

    Each round calls every function `calls` times, so that changes in machine load affect all of them alike. An
    additional first round is a warm-up.
    """
    times_by_function = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, times in zip(functions, times_by_function):
            start = time.perf_counter()
            for _ in range(calls):
                function()
            times.append((time.perf_counter() - start) / calls)
    return [statistics.median(times[1:]) for times in times_by_function]


def format_duration(seconds):
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def format_speedup(label, seconds, peer_name, peer_seconds):
    """Return a line with nnpkg_run's time, the time of the tool `peer_name`, and the speedup over that tool."""
    speedup = peer_seconds / seconds
    return f"{label}: {format_duration(seconds)}, {peer_name} {format_duration(peer_seconds)}: {speedup:.2f}x"
