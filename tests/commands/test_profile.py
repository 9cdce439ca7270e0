"""The `profile` command. Measured times vary, so the tests use operators whose work differs a hundredfold."""

from pathlib import Path

import numpy as np
import pytest

import nnpkg_run
from testdata.builders import FlatModel, save_onnx_model
from tests.harness import F32, run_cli, run_cli_json


def build_convolution_chain(model_format, large_kernel_size=11):
    """Save five convolutions with a Relu each. All are 1x1 except the fourth, which has `large_kernel_size`.

    Return the path of the model and the operator index of the fourth convolution.
    """
    kernel_sizes = 1, 1, 1, large_kernel_size, 1
    filters = [F32(np.random.default_rng(0).normal(0, 0.01, (16, size, size, 16))) for size in kernel_sizes]
    path = f"m{large_kernel_size}.{model_format}"
    if model_format == "onnx":
        return save_onnx_chain(path, filters), 6  # each Relu is an operator of its own
    return save_flatbuffer_chain(path, model_format, filters), 3


def save_onnx_chain(path, filters):
    nodes = []
    constants = {}
    for index, weights in enumerate(filters):
        nodes.append(("Conv", f"r{index},w{index}", f"c{index}", {"pads": [weights.shape[1] // 2] * 4}))
        nodes.append(("Relu", f"c{index}", f"r{index + 1}"))
        constants[f"w{index}"] = weights.transpose(0, 3, 1, 2)
    image_type = F32, [1, 16, 48, 48]
    return save_onnx_model(path, {"r0": image_type}, {"r5": image_type}, nodes, constants)


def save_flatbuffer_chain(path, model_format, filters):
    model = FlatModel(model_format)
    shape = [1, 48, 48, 16]
    options = {"strideW": 1, "strideH": 1, "fusedActivationFunction": 1}
    activation = model.add_input("x", F32, shape)
    for index, weights in enumerate(filters):
        weight_tensor = model.add_constant(f"w{index}", weights)
        bias_tensor = model.add_constant(f"b{index}", np.zeros(16, F32))
        output = model.add_tensor(f"t{index}", F32, shape)
        operands = [activation, weight_tensor, bias_tensor]
        activation = model.add_operator("CONV_2D", operands, output, "Conv2D", **options)
    return model.save_model(path, activation)


@pytest.mark.parametrize(
    ("model_format", "engine"),
    [("onnx", "onnxruntime"), ("onnx", "openvino"), ("tflite", "litert"), ("circle", "litert")],
)
def test_profile_lists_slowest_operator_first(model_format, engine):
    path, slowest_index = build_convolution_chain(model_format)
    result = nnpkg_run.profile(path, engine=engine, threads=1)
    report = result.as_json()
    operators = report["operators"]
    assert operators[0]["index"] == slowest_index
    assert sorted(operator["index"] for operator in operators) == list(range(len(operators)))
    assert report["sum_ms"] == pytest.approx(sum(operator["ms"] for operator in operators))
    assert report["sum_ms"] == pytest.approx(sum(op_type["ms"] for op_type in report["types"]))

    uses_subgraphs = report["method"] == "cuts"
    estimated_total_ms = report["sum_ms"] + (report["overhead_ms"] if uses_subgraphs else 0)
    is_approximate = abs(estimated_total_ms / report["total_ms"] - 1) > 0.25
    assert ("their shares are approximate" in str(result)) == is_approximate
    assert ("timed as separate subgraphs" if uses_subgraphs else f"timed by {engine}") in str(result)


def test_fused_onnxruntime_kernels_are_mapped_to_model_tensors():
    path, _ = build_convolution_chain("onnx")
    with nnpkg_run.Session(path) as session:
        session.run(session.random_inputs())
        kernels = [kernel for kernel in session.first_engine.profile_kernels(3) if kernel.output_ids]
    relu_outputs = [{name for name in kernel.output_ids if name.startswith("r")} for kernel in kernels]
    assert relu_outputs == [{"r1"}, {"r2"}, {"r3"}, {"r4"}, {"r5"}]
    assert {len(kernel.times) for kernel in kernels} == {3}


def test_profile_of_two_models_reports_ratio_and_plots_operators():
    fast_path, _ = build_convolution_chain("onnx", large_kernel_size=1)
    slow_path, _ = build_convolution_chain("tflite")
    ratio = run_cli_json("profile", fast_path, slow_path, "--threads", 1, "--plot", "p.svg")["ratio"]
    assert ratio["min"] <= ratio["median"] <= ratio["max"]
    assert ratio["median"] > 1
    assert "CONV_2D #3" in Path("p.svg").read_text()


def test_profile_rejects_samples_flag():
    path, _ = build_convolution_chain("onnx", large_kernel_size=1)
    assert "neither --samples" in run_cli("profile", path, "--samples", 2, code=2)
