"""`diff` of two models whose inputs or outputs differ in order or in layout."""

import shlex

import numpy as np
import pytest

import nnpkg_run
from testdata.builders import FlatModel, save_onnx_model
from tests.harness import F32, run_cli, run_cli_json
from tests.localization.model_pairs import diff_in_process, save_float_model


def test_diff_detects_swapped_inputs_and_suggests_pair_flags():
    spec = (F32, [1, 6])
    save_onnx_model("a.onnx", dict.fromkeys("pqr", spec), {"y": spec}, [("Sub", "p,q", "d"), ("Mul", "d,r", "y")])
    model = FlatModel()
    r, p, q = (model.add_input(f"in{index}", *spec) for index in range(3))
    difference = model.add_operator("SUB", [p, q], model.add_tensor("d", *spec), "Sub")
    model.save_model("b.tflite", model.add_operator("MUL", [difference, r], model.add_tensor("y", *spec), "Mul"))
    report = run_cli_json("diff", "a.onnx", "b.tflite", code=1)
    assert report["cause"].startswith("inputs swapped")
    assert report["culprit"] is None
    suggested_flags = shlex.split(report["cause"].partition(" with ")[2])
    run_cli("diff", "a.onnx", "b.tflite", *suggested_flags)
    assert nnpkg_run.diff("a.onnx", "b.tflite", pair={"r": "in0"})
    assert "neither two inputs nor two outputs" in run_cli("diff", "a.onnx", "b.tflite", "--pair", "p=y", code=2)


def test_diff_reports_swapped_outputs_as_cause_without_culprit():
    spec = (F32, [1, 64])
    save_onnx_model("a.onnx", {"x": spec}, {"s": spec, "c": spec}, [("Sin", "x", "s"), ("Cos", "x", "c")])
    save_onnx_model("b.onnx", {"x": spec}, {"u": spec, "v": spec}, [("Sin", "x", "v"), ("Cos", "x", "u")])
    result = diff_in_process("a.onnx", "b.onnx")
    assert result.culprit is None
    assert result.cause == "outputs swapped: the models agree with --pair c=u --pair s=v"


def test_pair_flag_matches_outputs_of_models_and_of_dumps():
    spec = (F32, [4])
    for name, nodes in (("a", [("Neg", "x", "u"), ("Abs", "x", "v")]), ("b", [("Neg", "x", "v"), ("Abs", "x", "u")])):
        path = save_onnx_model(f"{name}.onnx", {"x": spec}, dict.fromkeys("uv", spec), nodes)
        run_cli(path, "-d", f"{name}.h5")
    for suffix in ("onnx", "h5"):
        run_cli("diff", f"a.{suffix}", f"b.{suffix}", code=1)
        run_cli("diff", f"a.{suffix}", f"b.{suffix}", "--pair", "u=v")


@pytest.mark.parametrize("shape", [(1, 5, 12), (1, 2, 3, 4, 5), (1, 6, 6)])
def test_diff_transposes_channels_between_formats_at_ranks_3_and_5(shape):
    channel_count = shape[1]
    channels_last_shape = (1, *shape[2:], channel_count)
    gains = F32(np.random.default_rng(0).uniform(1, 2, channel_count))
    weights = gains.reshape(-1, *[1] * (len(shape) - 1))
    nodes = [("Conv", "x,w", "y", {"group": channel_count})]
    save_onnx_model("a.onnx", {"x": (F32, shape)}, {"y": (F32, shape)}, nodes, {"w": weights})
    model = FlatModel()
    operands = [model.add_input("x", F32, channels_last_shape), model.add_constant("g", gains)]
    product = model.add_operator("MUL", operands, model.add_tensor("y", F32, channels_last_shape), "Mul")
    model.save_model("b.tflite", product)
    flags = []
    if shape == channels_last_shape:
        assert "agree with --layout channels-last" in run_cli("diff", "a.onnx", "b.tflite", code=1)
        flags = ["--layout", "channels-last"]
    assert "transposed" in run_cli("diff", "a.onnx", "b.tflite", *flags)
    run_cli("diff", "b.tflite", "a.onnx", *flags)


def test_diff_fails_on_transposed_output_within_one_format():
    save_float_model("a.onnx", [1, 3, 4], [("Identity", "x", "y")])
    save_float_model("b.onnx", [1, 3, 4], [("Transpose", "x", "y", {"perm": [0, 2, 1]})])
    run_cli("diff", "a.onnx", "b.onnx", code=1)
