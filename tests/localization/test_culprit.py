"""`diff` of two float models: the operator that it names as the culprit, and how it reports that."""

import numpy as np
import onnx
import pytest

from nnpkg_run.engines.onnxruntime import OnnxRuntime
from nnpkg_run.session import activations
from nnpkg_run.system.formatting import abbreviate_names
from testdata.builders import FlatModel, save_onnx_model
from tests.harness import F32, read_hdf5_values, run_cli, run_cli_json
from tests.localization.model_pairs import (
    build_converted_convnet,
    build_convnet,
    build_unary_chain,
    diff_in_process,
    get_culprit_indices,
    save_float_model,
)


@pytest.mark.parametrize("faulty_conv", range(4))
@pytest.mark.parametrize("fault", ["negated", "gain", "no bias", "no Relu", "NaN"])
def test_diff_localizes_fault_across_formats(fault, faulty_conv):
    path, index = build_converted_convnet(fault, faulty_conv)
    result = diff_in_process(build_convnet(), path)
    assert result.status == "mismatch"
    assert get_culprit_indices(result) == [index]
    assert result.layers.failing_count == 1


def test_diff_reports_culprit_by_default_with_index_that_inspect_lists():
    path, index = build_converted_convnet("gain", 2)
    assert f"culprit: CONV_2D #{index} 't2'" in run_cli("diff", build_convnet(), path, code=1)
    report = run_cli_json("diff", "float.onnx", path, code=1)
    assert report["culprit"]["operators"] == [{"index": index, "type": "CONV_2D", "name": "t2"}]
    assert report["layers"] is None
    operator = run_cli_json("inspect", path, "--operators")["operators"][index]
    assert (operator["type"], operator["inputs"], operator["outputs"]) == ("CONV_2D", ["t1"], ["t2"])
    assert "#3  ADD      sum  of #0, #2" in run_cli("inspect", path, "--operators")
    rows = run_cli_json("diff", "float.onnx", path, "--layers", code=1)["layers"]["tensors"]
    assert [(row["name"], row["worst"]) for row in rows if not row["ok"]] == [("t2", True)]
    assert float(rows[3]["own_snr"]) > 100 > 40 > rows[3]["snr"]
    correct_path, _ = build_converted_convnet()
    assert run_cli_json("diff", "float.onnx", correct_path)["culprit"] is None


def test_diff_attributes_dropped_bias_to_its_operator_not_to_following_reshape():
    rng = np.random.default_rng(0)
    weights = F32(rng.normal(size=(8, 12)))
    bias = F32(rng.normal(0, 0.3, 12))
    nodes = [
        ("MatMul", "x,w", "p"),
        ("Add", "p,b", "s"),
        ("Reshape", "s,shape", "r"),
        ("Transpose", "r", "t"),
        ("Mul", "t,t", "y"),
    ]
    save_float_model("a.onnx", [5, 8], nodes, {"w": weights, "b": bias, "shape": np.int64([5, 3, 4])})
    model = FlatModel()
    operands = [
        model.add_input("x", F32, [5, 8]),
        model.add_constant("w", weights.T.copy()),
        model.add_constant("b", np.zeros_like(bias)),
    ]
    product = model.add_operator("FULLY_CONNECTED", operands, model.add_tensor("p", F32, [5, 12]), "FullyConnected")
    shape = model.add_constant("shape", np.int32([5, 3, 4]))
    reshaped = model.add_operator("RESHAPE", [product, shape], model.add_tensor("r", F32, [5, 3, 4]))
    axes = model.add_constant("axes", np.int32([2, 1, 0]))
    transposed = model.add_operator("TRANSPOSE", [reshaped, axes], model.add_tensor("t", F32, [4, 3, 5]))
    square = model.add_operator("MUL", [transposed, transposed], model.add_tensor("y", F32, [4, 3, 5]), "Mul")
    model.save_model("b.tflite", square)
    assert get_culprit_indices(diff_in_process("a.onnx", "b.tflite")) == [0]


def test_diff_splits_model_whose_layers_exceed_memory_limit(monkeypatch):
    op_types = ["Sin", "Tanh", "Neg"] * 6
    reference = build_unary_chain("a.onnx", op_types, ("n", 8192))
    op_types[10] = "Atan"
    target = build_unary_chain("b.onnx", op_types, ("n", 8192))
    original_run = OnnxRuntime.run
    output_byte_counts = []

    def run_and_record_size(engine, arrays):
        outputs = original_run(engine, arrays)
        output_byte_counts.append(sum(output.nbytes for output in outputs))
        return outputs

    monkeypatch.setattr(activations, "MEMORY", 100_000)
    monkeypatch.setattr(OnnxRuntime, "run", run_and_record_size)
    assert get_culprit_indices(diff_in_process(reference, target, dim={"n": 1})) == [10]
    assert max(output_byte_counts) <= 100_000


def test_culprit_index_follows_file_order_when_nodes_are_unsorted():
    model = onnx.load(build_unary_chain("b.onnx", ["Sin", "Atan", "Neg"]))
    model.graph.node.reverse()
    onnx.save(model, "b.onnx")
    reference = build_unary_chain("a.onnx", ["Sin", "Atan", "Abs"])
    assert get_culprit_indices(diff_in_process(reference, "b.onnx")) == [0]


def build_clamped_accumulator(path, limit):
    model = FlatModel()
    operands = [
        model.add_input("x", F32, [1, 1]),
        model.add_constant("w", F32([[1]])),
        model.add_constant("r", F32([[1]])),
        model.add_constant("b", F32([0])),
        model.add_tensor("state", F32, [1, 1], isVariable=True),
    ]
    total = model.add_operator("RNN", operands, model.add_tensor("total", F32, [1, 1]), "RNN")
    limit_tensor = model.add_constant("c", F32([limit]))
    clamped = model.add_operator("MINIMUM", [total, limit_tensor], model.add_tensor("clamped", F32, [1, 1]))
    return model.save_model(path, model.add_operator("NEG", [clamped], model.add_tensor("y", F32, [1, 1])))


def test_diff_localizes_fault_that_needs_accumulated_state():
    reference = build_clamped_accumulator("a.tflite", 99)
    target = build_clamped_accumulator("b.tflite", 9.5)
    flags = ["--keep-state", "--fill", "ones", "--samples", 12, "--layers"]
    report = run_cli_json("diff", reference, target, *flags, code=1)
    assert [operator["type"] for operator in report["culprit"]["operators"]] == ["MINIMUM"]


def test_diff_names_random_operator_as_cause_and_suggests_no_tolerance():
    for path, seed in (("a.onnx", 1.0), ("b.onnx", 2.0)):
        nodes = [("Sin", "x", "s"), ("RandomNormalLike", "x", "n", {"seed": seed}), ("Add", "s,n", "y")]
        save_onnx_model(path, {"x": (F32, [8])}, {"y": (F32, [8])}, nodes)
    text = run_cli("diff", "a.onnx", "b.onnx", code=1)
    assert "cause: RandomNormalLike draws random numbers" in text
    assert "would pass" not in text


def test_dumped_inputs_reproduce_comparison():
    path, _ = build_converted_convnet("gain")
    original = run_cli_json("diff", build_convnet(), path, "--dump-input", "in.h5", code=1)
    assert read_hdf5_values("in.h5", "value/7")[0].shape == (1, 12, 10, 8)
    replayed = run_cli_json("diff", "float.onnx", path, "--load", "in.h5", code=1)
    assert replayed["comparison"] == original["comparison"]


def test_abbreviated_layer_names_stay_distinct():
    names = [
        f"/model/encoder/blocks/layer.{index}/attention/self/{projection}/projection/MatMul_output_0"
        for index in range(12)
        for projection in ("query", "key")
    ]
    abbreviations = abbreviate_names(names)
    assert len(set(abbreviations)) == len(names)
    assert abbreviations[2] == ".../layer.1/.../query/.../MatMul_output_0"
