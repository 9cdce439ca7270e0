"""The speed of nnpkg_run compared with its peers: the tools that people would otherwise use for each task."""

import os
import shutil
import statistics
import subprocess
import sys

import h5py
import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import nnpkg_run
from nnpkg_run.engines.onert_api import OnertSession, load_library
from nnpkg_run.system.host import get_cpu_count
from testdata.builders import FlatModel, save_onnx_model
from tests.benchmarks.measure import (
    BIN_DIRECTORY,
    MODELS_DIRECTORY,
    NNPKG_RUN,
    format_duration,
    format_speedup,
    list_large_onnx_models,
    make_command_runner,
    measure_command,
    time_interleaved,
)
from tests.harness import DATA, build_flat_identity_model, build_unary_model
from tests.operator_cases import write_cases

POLYGRAPHY = BIN_DIRECTORY / "polygraphy"
MOBILENET = "tflite-support/mobilenet_v1_0.25_224_1_default_1.tflite"
FLOAT_MODELS = [
    "mlperf-tiny/pretrainedResnet.tflite",
    "mlperf-tiny/vww_96_float.tflite",
    MOBILENET,
    "tflite-support/deeplabv3.tflite",
    "one-vscode/test_onnx.circle",
    "tico/convnet/convnet.circle",
]
REPLAY_SCRIPT = """
import sys, h5py
from ai_edge_litert.interpreter import Interpreter
engine = Interpreter(sys.argv[1])
engine.allocate_tensors()
input_index = engine.get_input_details()[0]["index"]
output_index = engine.get_output_details()[0]["index"]
with h5py.File(sys.argv[2]) as input_file, h5py.File(sys.argv[3], "w") as output_file:
    inputs = input_file["value"]
    outputs = output_file.create_group("value")
    for sample in map(str, range(len(inputs))):
        engine.set_tensor(input_index, inputs[sample]["0"][()])
        engine.invoke()
        outputs.create_group(sample).create_dataset("0", data=engine.get_tensor(output_index))
"""
# Polygraphy needs a script that defines failure.
NAN_CHECK_SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
inputs = {entry.name: numpy.load(sys.argv[2]) for entry in session.get_inputs()}
sys.exit(not all(numpy.isfinite(output).all() for output in session.run(None, inputs)))
"""


def list_real_models(*names):
    """Return the paths of `names` in NNPKG_RUN_MODELS, or no paths if that variable is not set."""
    return [MODELS_DIRECTORY / name for name in names] if MODELS_DIRECTORY else []


def time_onnx_command(directory):
    real_models = list_real_models("ultraface/version-slim-320_without_postprocessing.onnx")
    for model in (DATA / "convnet/convnet.onnx", *real_models, *list_large_onnx_models()):
        seconds, peer_seconds, import_seconds = time_interleaved(
            make_command_runner(NNPKG_RUN, model, "--dump", directory / "out.h5"),
            make_command_runner(POLYGRAPHY, "run", model, "--onnxrt", "--save-outputs", directory / "out.json"),
            make_command_runner(sys.executable, "-c", "import numpy, h5py, onnxruntime"),
            rounds=40,
        )
        speedup = format_speedup(model.name, seconds, "polygraphy", peer_seconds)
        yield f"{speedup}; the three imports alone take {format_duration(import_seconds)}"


def time_tflite_command(directory):
    for model in (DATA / "convnet_tflite/convnet.tflite", *list_real_models(MOBILENET)):
        seconds, peer_seconds = time_interleaved(
            make_command_runner(NNPKG_RUN, model, "--dump", directory / "out.h5"),
            make_command_runner(
                BIN_DIRECTORY / "litert-benchmark", "--model", model, "--num_runs", 1, "--warmup_runs", 0
            ),
        )
        yield format_speedup(model.name, seconds, "litert-benchmark", peer_seconds)


def time_session_and_onert(model):
    """Return the seconds per inference of a Session on its default engine, and of onert's C API."""
    session = nnpkg_run.Session(model)
    inputs = session.random_inputs()
    onert_session = OnertSession(load_library())
    onert_session.load_model(model, ["cpu"])
    onert_session.prepare([inputs[0].shape])

    def run_onert():
        onert_session.set_inputs(inputs.arrays)
        onert_session.run()
        return onert_session.get_output(0)

    return time_interleaved(lambda: session.run(inputs), run_onert, rounds=7, calls=30)


def time_inference(directory):
    os.environ["NUM_THREADS"] = str(get_cpu_count())
    speedups = []
    for model in list_real_models(*FLOAT_MODELS) or [DATA / "convnet_tflite/convnet.tflite"]:
        seconds, peer_seconds = time_session_and_onert(model)
        speedups.append(peer_seconds / seconds)
        yield format_speedup(model.name, seconds, "onert", peer_seconds)
    del os.environ["NUM_THREADS"]
    yield f"geometric mean: {statistics.geometric_mean(speedups):.2f}x"


def time_session_overhead(directory):
    """Compare `Session.run` with a direct call of the engine, on models that do almost no work."""
    values = np.ones((2, 3), "f4")
    onnx_model = build_unary_model("Neg", path=directory / "m.onnx")
    tflite_model = build_flat_identity_model(path=directory / "m.tflite")
    onnx_session = onnxruntime.InferenceSession(onnx_model)
    interpreter = Interpreter(str(tflite_model))
    interpreter.allocate_tensors()

    def run_onnxruntime():
        return onnx_session.run(None, {"x": values})

    def run_litert():
        interpreter.set_tensor(0, values)
        interpreter.invoke()
        return interpreter.get_tensor(1)

    for model, run_engine in ((onnx_model, run_onnxruntime), (tflite_model, run_litert)):
        session = nnpkg_run.Session(model)
        seconds, engine_seconds = time_interleaved(
            lambda session=session: session.run({"x": values}), run_engine, calls=5000
        )
        durations = f"{format_duration(seconds)}, bare engine {format_duration(engine_seconds)}"
        yield f"{model.suffix[1:]}: {durations}: {(seconds - engine_seconds) * 1e6:+.1f} µs"


def build_small_dense_model(path):
    """Save a model with one fully connected layer and a 640-byte input."""
    model = FlatModel()
    input_tensor = model.add_input("x", "f4", [1, 160])
    weights = model.add_constant("w", np.ones((12, 160), "f4"))
    output_tensor = model.add_tensor("y", "f4", [1, 12])
    output = model.add_operator("FULLY_CONNECTED", [input_tensor, weights, -1], output_tensor, "FullyConnected")
    return model.save_model(path, output)


def time_replay(directory):
    """Time running many samples from an HDF5 file, and check that the peak memory does not grow with their number."""
    model = build_small_dense_model(directory / "m.tflite")
    input_path = directory / "in.h5"
    argv = [NNPKG_RUN, model, "--load", input_path, "--dump", directory / "out.h5"]
    peaks = []
    for sample_count in (100_000, 10_000):  # the last file is the one that is timed
        write_inputs = make_command_runner(NNPKG_RUN, model, "--samples", sample_count, "--dump-input", input_path)
        write_inputs()
        peaks.append(f"{measure_command(*argv).peak_megabytes:.0f} MB for {sample_count}")
    run_peer = make_command_runner(sys.executable, "-c", REPLAY_SCRIPT, model, input_path, directory / "peer_out.h5")
    seconds, peer_seconds = time_interleaved(make_command_runner(*argv), run_peer, rounds=7)
    yield format_speedup("10,000 samples", seconds, "a plain loop", peer_seconds)
    yield f"peak memory: {', '.join(reversed(peaks))}"


def write_close_dumps(reference_path, target_path):
    """Write two 1 GiB dumps whose values differ by about 1e-6."""
    rng = np.random.default_rng(0)
    shape = (256, 1024, 1024)
    with h5py.File(reference_path, "w") as reference_file, h5py.File(target_path, "w") as target_file:
        reference = reference_file.create_dataset("value/0", shape, "f4")
        target = target_file.create_dataset("value/0", shape, "f4")
        for index in range(shape[0]):
            values = rng.standard_normal(shape[1:], "f4")
            reference[index] = values
            target[index] = values + rng.standard_normal(shape[1:], "f4") * np.float32(1e-6)


def time_dump_diff(directory):
    reference_path = directory / "reference.h5"
    target_path = directory / "target.h5"
    argv = [NNPKG_RUN, "diff", reference_path, target_path]

    def compare_with_h5diff(label):
        run_h5diff = make_command_runner("h5diff", "-d", 0.001, reference_path, target_path, "/value")
        seconds, peer_seconds = time_interleaved(make_command_runner(*argv), run_h5diff, rounds=5)
        return format_speedup(label, seconds, "h5diff", peer_seconds)

    write_close_dumps(reference_path, target_path)
    yield compare_with_h5diff("two 1 GiB dumps that differ by rounding")
    yield f"peak memory: {measure_command(*argv).peak_megabytes:.0f} MB"

    shutil.copyfile(reference_path, target_path)
    yield compare_with_h5diff("two equal 1 GiB dumps")

    for path, engine in ((reference_path, "litert"), (target_path, "litert:reference")):
        write_dump = make_command_runner(
            NNPKG_RUN, DATA / "convnet_tflite", "--samples", 10_000, "--engine", engine, "--dump", path
        )
        write_dump()
    yield compare_with_h5diff("two dumps of 10,000 small samples")


def time_test_command(directory):
    """Time `test` on the models in `exports`, beside NNPKG_RUN_MODELS, or else on ONNX's single-operator cases."""
    exported_models = sorted((MODELS_DIRECTORY.parent / "exports").rglob("*.onnx")) if MODELS_DIRECTORY else []
    models = exported_models or write_cases(directory)
    label = "exports" if exported_models else "operator cases"

    def run_polygraphy():
        for model in models:  # the exit code is ignored: Polygraphy's generated inputs are invalid for many models
            subprocess.run([POLYGRAPHY, "run", model, "--onnxrt"], capture_output=True)

    rounds = 3 if exported_models else 1
    seconds, peer_seconds = time_interleaved(
        make_command_runner(NNPKG_RUN, "test", *models), run_polygraphy, rounds=rounds
    )
    yield format_speedup(f"{len(models)} {label}", seconds, "one polygraphy process each", peer_seconds)


def time_reduce_command(directory):
    """Time reducing a chain of 201 operators, one of which produces NaN."""
    op_types = [("Tanh", "Neg", "Sin")[index % 3] for index in range(201)]
    op_types[134] = "Log"
    nodes = [(op_type, f"t{index}", f"t{index + 1}") for index, op_type in enumerate(op_types)]
    tensor = (np.float32, [1, 64])
    model = save_onnx_model(directory / "chain.onnx", {"t0": tensor}, {"t201": tensor}, nodes)
    input_path = directory / "x.npy"
    np.save(input_path, np.linspace(-1, 1, 64, dtype=np.float32)[None])
    script_path = directory / "check.py"
    script_path.write_text(NAN_CHECK_SCRIPT)

    candidate_path = directory / "candidate.onnx"
    peer_argv = [POLYGRAPHY, "debug", "reduce", model, "-o", directory / "reduced.onnx"]
    peer_argv += ["--intermediate-artifact", candidate_path, "--save-debug-replay", directory / "replay.json"]
    peer_argv += ["--check", sys.executable, script_path, candidate_path, input_path]
    run_reduce = make_command_runner(NNPKG_RUN, "reduce", model, "-o", directory / "reduced", "--force")
    seconds, peer_seconds = time_interleaved(run_reduce, make_command_runner(*peer_argv), rounds=3)
    yield format_speedup("a NaN in a chain of 201 operators", seconds, "polygraphy debug reduce", peer_seconds)
