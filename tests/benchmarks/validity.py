"""How often generated inputs are valid, and the cost of the graph analysis that makes them valid."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from nnpkg_run.generation.generator import InputGenerator
from nnpkg_run.generation.request import GenerationRequest
from nnpkg_run.package.pipeline import Pipeline
from nnpkg_run.package.reader import open_package
from tests.benchmarks.measure import (
    NNPKG_RUN,
    format_duration,
    list_large_onnx_models,
    make_command_runner,
    time_interleaved,
)
from tests.harness import DATA
from tests.operator_cases import write_cases

BARE_RUN_SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
dtypes = {"tensor(float)": "f4", "tensor(int64)": "i8"}
inputs = {}
for entry in session.get_inputs():
    default_shape = [1] + [8] * len(entry.shape)
    shape = [size if isinstance(size, int) else default for size, default in zip(entry.shape, default_shape)]
    inputs[entry.name] = numpy.ones(shape, dtypes[entry.type])
session.run(None, inputs)
"""


def count_failing_operator_cases(directory):
    """Run ONNX's single-operator cases on generated inputs, and list those that fail with any of three seeds."""
    models = write_cases(directory)
    for model in models:
        shutil.rmtree(model.parent / "test_data_set_0")  # otherwise `test` would use these inputs
    failed_names = set()
    for seed in ("1", "2", "3"):
        test_run = subprocess.run([NNPKG_RUN, "test", directory, "--seed", seed, "--json", "-"], stdout=subprocess.PIPE)
        for result in json.loads(test_run.stdout)["results"]:
            if result["status"] != "pass":
                failed_names.add(Path(result["path"]).parent.name)
    yield f"{len(failed_names)} of {len(models)} operator cases fail ({len(failed_names) / len(models):.1%})"
    yield from sorted(failed_names)


def generate_first_sample(pipeline):
    return next(InputGenerator(pipeline).iter_attempts(GenerationRequest(), 0))


def time_graph_analysis(directory):
    """Compare a whole run with a script that does not analyze the graph, and time the two steps of the analysis."""
    for model in (DATA / "classifier/classifier.onnx", *list_large_onnx_models()):
        run_script = make_command_runner(sys.executable, "-c", BARE_RUN_SCRIPT, model)
        run_seconds, script_seconds = time_interleaved(make_command_runner(NNPKG_RUN, model), run_script)
        with open_package(model) as package:
            pipeline = Pipeline(package)
            read_seconds, generate_seconds = time_interleaved(
                partial(Pipeline, package), partial(generate_first_sample, pipeline)
            )
        yield f"{model.name}: run {format_duration(run_seconds)}, bare script {format_duration(script_seconds)}"
        yield (
            f"{model.name}: reading the graph {format_duration(read_seconds)}, "
            f"generating inputs {format_duration(generate_seconds)}"
        )
