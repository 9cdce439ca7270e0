"""The benchmarks: `python -m tests.benchmarks [NAME...]`. docs/performance.md explains them."""

import compileall
import os
import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import nnpkg_run
from nnpkg_run.system.host import get_cpu_count
from tests.benchmarks import commands, faults, features, growth, peers, validity

# Each benchmark takes an empty working directory, and yields lines to print.
BENCHMARKS = {
    "onnx": peers.time_onnx_command,
    "tflite": peers.time_tflite_command,
    "inference": peers.time_inference,
    "overhead": peers.time_session_overhead,
    "replay": peers.time_replay,
    "diff": peers.time_dump_diff,
    "test": peers.time_test_command,
    "growth": growth.measure_growth,
    "validity": validity.count_failing_operator_cases,
    "faults": faults.benchmark_injected_faults,
    "quantized": faults.benchmark_quantized_models,
    "reduce": peers.time_reduce_command,
    "graph": validity.time_graph_analysis,
    "commands": commands.measure_commands,
    "features": features.measure_features,
}


def main(names):
    if unknown_names := set(names) - set(BENCHMARKS):
        sys.exit(f"unknown benchmark: {', '.join(unknown_names)}; choose from {', '.join(BENCHMARKS)}")
    compileall.compile_dir(Path(nnpkg_run.__file__).parent, quiet=1)  # pip has byte-compiled the other tools
    packages = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "ai-edge-litert", "h5py", "numpy"))
    print(f"{platform.machine()}, {get_cpu_count()} cores, Python {platform.python_version()}, {packages}")
    for name in names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            for line in BENCHMARKS[name](Path(directory)):
                print(f"{name:<10}{line}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
