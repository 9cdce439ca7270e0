"""The `reduce` command, which extracts a minimal subgraph that reproduces a model's failure."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import nnpkg_run
from testdata.builders import FlatModel, build_onnx_graph, save_onnx_model
from tests.harness import (
    DATA,
    F32,
    build_crashing_model,
    list_temporary_files,
    read_hdf5_values,
    run_bare_litert,
    run_bare_onnxruntime,
    run_cli,
    run_cli_json,
)

ROW_SHAPE = [1, 64]
ROW_TYPE = (F32, ROW_SHAPE)
# These weights never contribute to a failure, so a reduced model must not contain them.
UNRELATED_WEIGHTS = F32(np.random.default_rng(0).normal(size=(64, 64)))
LITERT_ENGINE_FLAGS = ["--engine", "litert:reference", "--engine", "litert"]
# A sitecustomize module that simulates a fusion bug: optimized onnxruntime adds 1 to every output if the tensor "h"
# is internal to the graph, so that its producer and its consumer could be fused.
FUSION_BUG_INJECTOR = """
from nnpkg_run.engines.onnxruntime import OnnxRuntime

original_run = OnnxRuntime.run

def run_with_fusion_bug(engine, arrays):
    graph = engine._graph
    is_fusable = "h" in graph.producers and "h" in graph.consumers and "h" not in graph.outputs
    is_optimized = not engine._settings.variant
    return [array + (is_fusable and is_optimized) for array in original_run(engine, arrays)]

OnnxRuntime.run = run_with_fusion_bug
"""


def build_long_model(faulty_nodes, constants=None, **save_options):
    """Save an ONNX model with 22 correct nodes before and after `faulty_nodes`, which compute "b" from "a"."""
    leading_nodes = [
        ("MatMul", "x,unrelated", "t0"),
        *(("Sin", f"t{index}", f"t{index + 1}") for index in range(20)),
        ("Neg", "t20", "a"),
    ]
    trailing_nodes = [
        ("Sin", "b", "u0"),
        *(("Sin", f"u{index}", f"u{index + 1}") for index in range(20)),
        ("Add", "u20,t3", "y"),
    ]
    nodes = [*leading_nodes, *faulty_nodes, *trailing_nodes]
    constants = {"unrelated": UNRELATED_WEIGHTS, **(constants or {})}
    return save_onnx_model("m.onnx", {"x": ROW_TYPE}, {"y": ROW_TYPE}, nodes, constants, **save_options)


def add_unrelated_layer(model):
    """Add an input and a FULLY_CONNECTED with UNRELATED_WEIGHTS to the FlatModel `model`, and return its result."""
    no_bias = -1
    operands = [model.add_input("x", F32, ROW_SHAPE), model.add_constant("w", UNRELATED_WEIGHTS), no_bias]
    return model.add_operator("FULLY_CONNECTED", operands, model.add_tensor("h", F32, ROW_SHAPE), "FullyConnected")


def reduce_and_replay(*arguments, expected_status, replay_exit_code):
    """Run `reduce` into "out", check that its replay command reproduces the failure, and return the operator types."""
    result = run_cli_json("reduce", *arguments, "-o", "out")
    assert result["failure"]["status"] == expected_status
    _, *replay_arguments = shlex.split(result["replay"])
    assert run_cli_json(*replay_arguments, code=replay_exit_code)["status"] == expected_status
    reduced_model = next(Path("out").glob("model.*")).read_bytes()
    assert UNRELATED_WEIGHTS.tobytes()[:64] not in reduced_model
    assert list_temporary_files() == []
    return [operator["type"] for operator in result["operators"]]


def test_reduce_isolates_nan_with_finite_inputs_and_external_weights():
    constants = {"power": np.full(ROW_SHAPE, 0.5, F32)}
    save_options = {"save_as_external_data": True, "size_threshold": 0, "location": "weights"}
    path = build_long_model([("Pow", "a,power", "b")], constants, **save_options)
    input_flags = ["--input", f"x={[[1] * 64]}"]
    assert reduce_and_replay(path, *input_flags, expected_status="nonfinite", replay_exit_code=1) == ["Pow"]
    onnx.checker.check_model("out/model.onnx", full_check=True)
    (saved_input,) = read_hdf5_values("out/metadata/tc/input.h5")
    assert np.isfinite(saved_input).all()
    assert np.isnan(run_bare_onnxruntime("out/model.onnx", saved_input)[0]).any()


def test_reduce_isolates_engine_error():
    nodes = [
        ("Mul", "a,factor", "scaled"),
        ("Cast", "scaled", "indices", {"to": onnx.TensorProto.INT64}),
        ("Gather", "table,indices", "b"),
    ]
    path = build_long_model(nodes, {"factor": F32(1e6), "table": F32([1, 2])})
    assert reduce_and_replay(path, expected_status="error", replay_exit_code=3) == ["Gather"]


def test_reduce_isolates_infinite_loop():
    body = build_onnx_graph(
        {"i": (np.int64, []), "condition": (bool, []), "v": ROW_TYPE},
        {"next_condition": (bool, []), "w": ROW_TYPE},
        [("Identity", "condition", "next_condition"), ("Neg", "v", "w")],
    )
    nodes = [("Sin", "x", "a"), ("Loop", ",true,a", "b", {"body": body}), ("Sin", "b", "y")]
    path = save_onnx_model("m.onnx", {"x": ROW_TYPE}, {"y": ROW_TYPE}, nodes, {"true": np.array(True)})
    assert reduce_and_replay(path, "--timeout", 1.5, expected_status="timeout", replay_exit_code=3) == ["Loop"]


@pytest.mark.parametrize("model_format", ["tflite", "circle"])
def test_reduce_isolates_crash(model_format):
    model = FlatModel(model_format)
    hidden = add_unrelated_layer(model)
    quantized = model.add_operator("QUANTIZE", [hidden], model.add_tensor("quantized", np.int16, ROW_SHAPE, 1.0))
    total = model.add_tensor("sum", np.int16, ROW_SHAPE, 1e-12)  # LiteRT aborts on this scale
    model.add_operator("ADD", [quantized, quantized], total, "Add", potScaleInt16=False)
    dequantized = model.add_operator("DEQUANTIZE", [total], model.add_tensor("dequantized", F32, ROW_SHAPE))
    y = model.add_operator("NEG", [dequantized], model.add_tensor("y", F32, ROW_SHAPE))
    path = model.save_model(f"m.{model_format}", y)
    assert reduce_and_replay(path, expected_status="crash", replay_exit_code=3) == ["ADD"]


def test_reduced_tflite_model_runs_on_litert_directly():
    model = FlatModel()
    hidden = add_unrelated_layer(model)
    exponent = model.add_constant("p", np.full(64, 0.5, F32))
    power = model.add_operator("POW", [hidden, exponent], model.add_tensor("p", F32, ROW_SHAPE))
    y = model.add_operator("NEG", [power], model.add_tensor("y", F32, ROW_SHAPE))
    path = model.save_model("m.tflite", y)
    assert reduce_and_replay(path, expected_status="nonfinite", replay_exit_code=1) == ["POW"]
    (saved_input,) = read_hdf5_values("out/metadata/tc/input.h5")
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(run_bare_litert("out/model.tflite", saved_input)[0], np.sqrt(saved_input), rtol=1e-5)


def test_reduce_isolates_mismatch_between_engines(models):
    """Uses a rounding difference between kernels, because unlike a bug it exists in every version of LiteRT."""
    arguments = [models / "coral/mobilenet_v1_0.25_128_quant.tflite", *LITERT_ENGINE_FLAGS, "--steps", 0]
    assert len(reduce_and_replay(*arguments, expected_status="mismatch", replay_exit_code=1)) == 1
    run_cli("test", "out", "--engine", "litert:reference")


def test_reduce_keeps_both_operators_of_faulty_fusion():
    Path("sitecustomize.py").write_text(FUSION_BUG_INJECTOR)
    path = build_long_model([("Tanh", "a", "h"), ("Atan", "h", "b")])
    engine_flags = ["--engine", "onnxruntime:unoptimized", "--engine", "onnxruntime"]
    result = run_cli_json("reduce", path, *engine_flags, "-o", "out", env={"PYTHONPATH": "."})
    assert [operator["index"] for operator in result["operators"]] == [22, 23]
    (saved_input,) = read_hdf5_values("out/metadata/tc/input.h5")
    (saved_output,) = read_hdf5_values("out/metadata/tc/expected.h5")
    np.testing.assert_allclose(saved_output, np.arctan(np.tanh(saved_input)), atol=1e-5)


def test_reduce_writes_nothing_for_passing_model():
    assert "nothing fails" in run_cli("reduce", DATA / "convnet", "-o", "out", code=1)
    run_cli("reduce", DATA / "convnet_uint8", *LITERT_ENGINE_FLAGS, "-o", "out", code=1)
    assert not nnpkg_run.reduce(DATA / "convnet", output="out")
    assert not Path("out").exists()


def test_reduce_overwrites_output_only_with_force_and_never_its_input():
    assert nnpkg_run.reduce(build_crashing_model(), output="out").as_json()["failure"]["status"] == "crash"
    assert "--force" in run_cli("reduce", "crashing.tflite", "-o", "out", code=2)
    run_cli("reduce", "crashing.tflite", "-o", "out", "--force")
    run_cli("reduce", "out", "-o", "out", "--force", code=2)
    run_cli("reduce", "crashing.tflite", "-o", "crashing.tflite", "--force", code=2)


def test_reduce_rejects_package_with_several_connected_models():
    run_cli("reduce", DATA / "chained", code=2)


@pytest.mark.parametrize(("command", "model_count"), [("run", 1), ("diff", 2)])
def test_dump_input_saves_inputs_that_caused_crash(command, model_count):
    paths = [build_crashing_model()] * model_count
    assert "in.h5" in run_cli(command, *paths, "--dump-input", "in.h5", "--input", "[1, 2, 3, 4]", code=3)
    assert read_hdf5_values("in.h5")[0].tolist() == [1, 2, 3, 4]


def test_dump_input_saves_only_sample_that_timed_out():
    body = build_onnx_graph(
        {"i": (np.int64, []), "condition": (bool, [])},
        {"next_condition": (bool, []), "w": (np.int64, [])},
        [("Identity", "condition", "next_condition"), ("Neg", "i", "w")],
    )
    nodes = [("Loop", ",x", "y", {"body": body})]  # runs forever if x is true
    path = save_onnx_model("m.onnx", {"x": (bool, [])}, {"y": (np.int64, None)}, nodes)
    nnpkg_run.dump("all.h5", [{"x": np.array(condition)} for condition in (False, False, True)])
    run_cli(path, "--load", "all.h5", "--dump-input", "in.h5", "--timeout", 1.5, code=3)
    assert read_hdf5_values("in.h5") == [True]
