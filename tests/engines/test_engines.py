"""Selecting and running onnxruntime, LiteRT and onert."""

import numpy as np
import pytest

from nnpkg_run import InferenceError, ModelError, Session, UsageError
from testdata.builders import FlatModel
from testdata.generate import IMAGE, SCORES
from tests.harness import DATA, F32, build_flat_identity_model, build_unary_model, needs_onert, run_cli, run_cli_json

FLATBUFFER_PACKAGES = ("convnet_tflite", "convnet_circle")
LITERT_ENGINES = ("litert", "litert:builtin", "litert:reference")


@pytest.mark.parametrize(
    ("package_name", "engine"),
    [
        ("convnet", "onnxruntime:unoptimized"),
        ("convnet", "onnxruntime:cpu"),
        *((package_name, engine) for package_name in FLATBUFFER_PACKAGES for engine in LITERT_ENGINES),
        *(pytest.param(package_name, "onert", marks=needs_onert) for package_name in FLATBUFFER_PACKAGES),
    ],
)
def test_engine_output_matches_numpy_reference(package_name, engine):
    session = Session(DATA / package_name, engine=engine)
    assert session.engine == engine
    np.testing.assert_allclose(session.run([IMAGE])[0], SCORES, atol=1e-6)


def test_uninstalled_provider_is_model_error():
    with pytest.raises(ModelError, match="no provider 'cuda'"):
        Session(build_unary_model(), engine="onnxruntime:cuda")


@pytest.mark.parametrize("engine", ["litert", "tensorrt", "onnxruntime:fast"])
def test_unknown_engine_or_unsupported_format_is_usage_error(engine):
    with pytest.raises(UsageError):
        Session(build_unary_model(), engine=engine)


def test_provider_that_falls_back_to_cpu_for_all_nodes_is_rejected():
    with pytest.raises(ModelError, match=r"the CPU would run it all|no provider"):
        Session(build_unary_model("Neg"), engine="onnxruntime:azure")


def test_unsupported_custom_operator_is_named_in_error():
    model = FlatModel()
    y = model.add_operator("Sinh", [model.add_input("x", F32, [-1])], model.add_tensor("y", F32, [-1]))
    assert "the custom operator Sinh" in run_cli(model.save_model("m.tflite", y), code=3)


def test_constant_whose_size_contradicts_its_shape_is_named_in_error():
    model = FlatModel()
    x = model.add_input("x", F32, [3])
    constant = model.add_constant("c", np.ones(3, F32))
    model.graph.tensors[constant].shape = [2]
    y = model.add_operator("ADD", [x, constant], model.add_tensor("y", F32, [3]))
    assert "'c' is declared FLOAT32 2, 8 bytes, but holds 12" in run_cli(model.save_model("m.tflite", y), code=3)


def test_unused_backend_is_reported_in_notes_only():
    result = run_cli_json(build_flat_identity_model(), env={"BACKENDS": "acl_cl;cpu"})
    assert result["backends"] == ["cpu"]
    assert "acl_cl, which was not used" in result["notes"][0]


@needs_onert
def test_onert_uses_requested_backends_that_are_installed():
    result = run_cli_json(DATA / "convnet_circle", "--engine", "onert", env={"BACKENDS": "cpu;acl_cl;ruy"})
    assert result["backends"] == ["cpu", "ruy"]


@needs_onert
def test_onert_error_includes_message_from_stderr():
    model = FlatModel()
    y = model.add_operator("WHERE", [model.add_input("x", bool, [4])], model.add_tensor("y", np.int64, [4, 1]))
    assert "Unsupported operation: WHERE" in run_cli(model.save_model("m.tflite", y), "--engine", "onert", code=3)


@needs_onert
def test_onert_preserves_outputs_that_later_operators_read():
    model = FlatModel("circle")
    tensor = model.add_input("x", F32, [1, 64])
    output_tensors = []
    for index in range(4):
        one = model.add_constant("one", F32([1]))
        tensor = model.add_operator("ADD", [tensor, one], model.add_tensor(f"t{index}", F32, [1, 64]), "Add")
        output_tensors.append(tensor)
    session = Session(model.save_model("m.circle", *output_tensors), engine="onert")
    strided_zeros = np.zeros((64, 2), F32).T[:1]
    outputs = session.run([strided_zeros])
    assert [array.shape for array in outputs.values()] == [(1, 64)] * 4
    assert [set(array.flat) for array in outputs.values()] == [{1}, {2}, {3}, {4}]


@needs_onert
def test_onert_does_not_treat_empty_buffer_as_constant():
    model = FlatModel()
    model.model.buffers[0].data = np.empty(0, np.uint8)
    y = model.add_operator("NEG", [model.add_input("x", F32, [2])], model.add_tensor("y", F32, [2]))
    session = Session(model.save_model("m.tflite", y), engine="onert")
    assert session.run([F32([1, 2])])[0].tolist() == [-1, -2]


@needs_onert
@pytest.mark.parametrize("are_indices_computed", [False, True])
def test_onert_rejects_gather_index_out_of_range(are_indices_computed):
    model = FlatModel("circle")
    indices = model.add_input("ids", np.int32, [2])
    if are_indices_computed:
        zero = model.add_constant("zero", np.int32([0]))
        indices = model.add_operator("ADD", [indices, zero], model.add_tensor("sum", np.int32, [2]), "Add")
    table = model.add_constant("t", F32([[5], [6], [7]]))
    y = model.add_operator("GATHER", [table, indices], model.add_tensor("y", F32, [2, 1]), "Gather")
    session = Session(model.save_model("m.circle", y), engine="onert")
    assert session.run([np.int32([2, 0])])[0].tolist() == [[7], [5]]
    with pytest.raises(InferenceError, match="out of range"):
        session.run([np.int32([0, 3])])


@needs_onert
def test_onert_rejects_per_channel_uint8_fully_connected_weights():
    model = FlatModel("circle")
    x = model.add_input("x", np.uint8, [1, 2], 1.0)
    weights = model.add_constant("w", np.ones((2, 2), np.uint8), [0.5, 1], [0, 1])
    no_bias = -1
    y = model.add_tensor("y", np.uint8, [1, 2], 1.0)
    model.add_operator("FULLY_CONNECTED", [x, weights, no_bias], y, "FullyConnected")
    with pytest.raises(ModelError, match="per-channel"):
        Session(model.save_model("m.circle", y), engine="onert")
