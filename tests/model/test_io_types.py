"""Inputs and outputs that have no direct numpy equivalent (bfloat16, maps, sequences, optionals), and `.ort` files."""

import h5py
import numpy as np
import onnx
import onnxruntime
import pytest
from ml_dtypes import bfloat16
from onnx import TensorProto, helper

from nnpkg_run import ModelError, Session, UsageError
from testdata.builders import FlatModel, build_onnx_graph, save_onnx_model
from tests.harness import DATA, F32, run_bare_onnxruntime, run_cli, run_cli_json

X = F32([[1.5, -2, 3e20]])
TENSOR_TYPE = helper.make_tensor_type_proto(TensorProto.FLOAT, [1, 3])
SEQUENCE_TYPE = helper.make_sequence_type_proto(TENSOR_TYPE)
OPTIONAL_TYPE = helper.make_optional_type_proto(TENSOR_TYPE)


def save_model_with_io_types(nodes, input_type, output_type, constants=None):
    """Save an ONNX model whose input "x" and output "y" have the given TypeProtos, and return its path."""
    model = onnx.load(save_onnx_model("m.onnx", {"x": (F32, None)}, {"y": (F32, None)}, nodes, constants))
    model.graph.input[0].type.CopyFrom(input_type)
    model.graph.output[0].type.CopyFrom(output_type)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    onnx.save(model, "m.onnx")
    return "m.onnx"


def check_dump_round_trip(path):
    """Check that the model's dumps can be replayed and that it equals itself. Return the report of the first run."""
    report = run_cli(path, "--samples", 3, "--dump-input", "in.h5", "-d", "out.h5", "--dump-layers", "layers.h5")
    run_cli(path, "-l", "in.h5", "--expect", "out.h5")
    run_cli("diff", path, path)
    return report


def build_bfloat16_negation_model(model_format):
    if model_format == "onnx":
        nodes = [
            ("Cast", "x", "widened", {"to": TensorProto.FLOAT}),
            ("Neg", "widened", "negated"),
            ("Cast", "negated", "y", {"to": TensorProto.BFLOAT16}),
        ]
        return save_onnx_model("m.onnx", {"x": (bfloat16, [1, 3])}, {"y": (bfloat16, [1, 3])}, nodes)
    model = FlatModel()
    x = model.add_input("x", bfloat16, [1, 3])
    widened = model.add_operator("CAST", [x], model.add_tensor("widened", F32, [1, 3]))
    negated = model.add_operator("NEG", [widened], model.add_tensor("negated", F32, [1, 3]))
    y = model.add_operator("CAST", [negated], model.add_tensor("y", bfloat16, [1, 3]))
    return model.save_model("m.tflite", y)


@pytest.mark.parametrize("model_format", ["onnx", "tflite"])
def test_bfloat16_tensors_run_and_dump_in_their_own_type(model_format):
    path = build_bfloat16_negation_model(model_format)
    actual = Session(path).run(X.astype(bfloat16))[0]
    assert actual.dtype == bfloat16
    assert actual.tolist() == (-X).astype(bfloat16).tolist()
    with pytest.raises(UsageError, match="cannot hold"):
        Session(path).run(F32([[1.001, 2, 3]]))

    assert "BFLOAT16" in check_dump_round_trip(path)
    run_cli(path, "-i", "[[1.5, 2, 3]]", "-d", "one.h5")
    with h5py.File("one.h5") as file:
        assert file["value/0"][()].tolist() == [[-1.5, -2, -3]]
        assert file["value/0"].id.get_type().get_size() == 2
    run_cli(path, "-i", "[[1.5, 2, 3.5]]", "--expect", "one.h5", code=1)


def test_zipmap_output_is_returned_as_tensor():
    maps_type = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.STRING, TENSOR_TYPE))
    maps_type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    nodes = [("Softmax", "x", "p"), ("ZipMap", "p", "y", {"classlabels_strings": list("abc"), "domain": "ai.onnx.ml"})]
    path = save_model_with_io_types(nodes, TENSOR_TYPE, maps_type)
    x = F32([[1, 2, 3]])
    expected = [list(scores.values()) for scores in run_bare_onnxruntime(path, x)[0]]
    assert Session(path).run(x)["y"].tolist() == expected
    assert "output 'y' is a ZipMap" in check_dump_round_trip(path)


def test_sequence_is_stacked_along_first_axis():
    nodes = [("SequenceAt", "x,two", "t"), ("SequenceConstruct", "t,t", "y")]
    path = save_model_with_io_types(nodes, SEQUENCE_TYPE, SEQUENCE_TYPE, {"two": 2})
    np.testing.assert_array_equal(Session(path).run(np.stack([X, X, -X]))["y"], [-X, -X])
    assert "stacked along a first axis" in check_dump_round_trip(path)


def test_sequence_of_different_shapes_is_rejected():
    nodes = [("SplitToSequence", "x,two", "y", {"axis": 1})]
    path = save_model_with_io_types(nodes, TENSOR_TYPE, SEQUENCE_TYPE, {"two": 2})
    with pytest.raises(ModelError, match="of different shapes"):
        Session(path).run(X)


def test_optional_input_can_be_passed_or_omitted():
    then_branch = build_onnx_graph({}, {"a": (F32, None)}, [("OptionalGetElement", "x", "a")])
    else_branch = build_onnx_graph({}, {"b": (F32, None)}, [("Neg", "default", "b")])
    nodes = [
        ("OptionalHasElement", "x", "is_present"),
        ("If", "is_present", "y", {"then_branch": then_branch, "else_branch": else_branch}),
    ]
    path = save_model_with_io_types(nodes, OPTIONAL_TYPE, TENSOR_TYPE, {"default": X})
    np.testing.assert_array_equal(Session(path).run({"x": X * 2})[0], X * 2)
    np.testing.assert_array_equal(Session(path).run({})[0], -X)
    assert "is optional" in check_dump_round_trip(path)
    assert run_cli_json("test", path)["results"][0]["unreached"] == []


@pytest.mark.parametrize("name", ["classifier", "convnet"])
def test_ort_file_behaves_like_its_onnx_model(name):
    onnx_path = DATA / name / f"{name}.onnx"
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "m.ort"
    onnxruntime.InferenceSession(onnx_path, options)
    assert run_cli_json("inspect", "m.ort")["inputs"] == run_cli_json("inspect", onnx_path)["inputs"]
    run_cli("diff", onnx_path, "m.ort", "--layers")
    run_cli("pack", "m.ort", "--golden", "-o", "zoo/m")
    assert "1 with goldens" in run_cli("test", "zoo")
