"""`Session`: binding inputs, layouts, state, signatures and thread safety.

A "bare" engine is onnxruntime or LiteRT called directly, without nnpkg_run.
"""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import nnpkg_run
from nnpkg_run import DType, ModelError, Session, UsageError
from testdata.builders import FlatModel, save_onnx_model
from tests.harness import (
    DATA,
    F32,
    ONERT,
    build_accumulator_model,
    build_flat_identity_model,
    build_image_identity_model,
    build_sum_and_difference_model,
    build_two_signature_model,
    build_unary_model,
    run_bare_litert,
    run_bare_onnxruntime,
)

FLOAT_DTYPES = ["float32", "float16", "float64"]
INTEGER_DTYPES = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
NUMERIC_DTYPES = [*FLOAT_DTYPES, *INTEGER_DTYPES]


def build_random_uniform_model(model_format):
    if model_format == "onnx":
        return save_onnx_model("m.onnx", {}, {"y": (F32, [8])}, [("RandomUniform", "", "y", {"shape": [8]})])
    model = FlatModel(model_format)
    shape = model.add_constant("n", np.int32([8]))
    y = model.add_operator("RANDOM_UNIFORM", [shape], model.add_tensor("y", F32, [8]), "Random")
    return model.save_model("m", y)


def test_outputs_match_after_dump_and_load():
    with Session(DATA / "convnet") as session:
        assert session.inputs[0].nbytes == 16 * 16 * 3 * 4
        outputs = session.run(session.random_inputs(seed=7))
    nnpkg_run.dump("out.h5", outputs)
    result = nnpkg_run.compare(outputs, nnpkg_run.load("out.h5"))
    assert result.ok, result
    assert "Mismatch count: 0" in str(result)


def test_every_public_name_exists():
    assert [name for name in nnpkg_run.__all__ if not hasattr(nnpkg_run, name)] == []
    assert {"Session", "dump", "load", "compare", "TensorInfo", "Tensors"} <= set(nnpkg_run.__all__)


@pytest.mark.parametrize("dtype", [*NUMERIC_DTYPES, "bool", "object"])
def test_onnx_outputs_equal_bare_onnxruntime(dtype):
    path = build_unary_model("Transpose", dtype, (3, 3))
    session = Session(path)
    inputs = session.random_inputs()
    assert len(set(inputs["x"].flat)) > 1
    np.testing.assert_array_equal(session.run(inputs)["y"], run_bare_onnxruntime(path, inputs["x"])[0], strict=True)
    assert session.inputs[0].nbytes == (None if dtype == "object" else 9 * np.dtype(dtype).itemsize)


@pytest.mark.parametrize("model_format", ["tflite", "circle"])
@pytest.mark.parametrize(
    ("dtype", "scale", "dtype_name"),
    [
        *((dtype, None, dtype.upper()) for dtype in [*NUMERIC_DTYPES, "bool"]),
        ("uint8", 0.5, "QUANT8_ASYMM"),
        ("int8", 0.5, "QUANT8_ASYMM_SIGNED"),
        ("int16", 0.5, "QUANT16_SYMM_SIGNED"),
    ],
)
def test_flatbuffer_outputs_equal_bare_litert(model_format, dtype, scale, dtype_name):
    session = Session(build_flat_identity_model(dtype, (2, 8), scale, format=model_format))
    inputs = session.random_inputs()
    assert session.inputs[0].dtype.name == dtype_name
    assert session.inputs[0].nbytes == 16 * np.dtype(dtype).itemsize
    reference_path = build_flat_identity_model(dtype, (2, 8), scale, path="reference.tflite")
    expected = run_bare_litert(reference_path, inputs[0])[0]
    np.testing.assert_array_equal(session.run(inputs)[0], expected, strict=True)


def test_tflite_strings_are_returned_as_str():
    strings = np.array([["é", "", "abc"]], object)
    session = Session(build_flat_identity_model(object, (1, 3)))
    assert session.run([strings])[0].tolist() == strings.tolist()


def test_bytes_and_fixed_width_strings_are_decoded():
    session = Session(build_unary_model(dtype=object, shape=[2]))
    assert session.run([np.array([b"ab", b"c"])])[0].tolist() == ["ab", "c"]
    assert session.run([np.array([b"ab", "c"], object)])[0].tolist() == ["ab", "c"]


@pytest.mark.parametrize("build_model", [build_unary_model, build_flat_identity_model])
def test_big_endian_strided_and_float64_arrays_are_converted(build_model):
    session = Session(build_model())
    expected = np.arange(6, dtype=F32).reshape(2, 3)
    strided = np.repeat(expected, 2, axis=1)[:, ::2]
    for array in (expected.astype(">f4"), np.asfortranarray(expected), strided, expected.astype(float)):
        np.testing.assert_array_equal(session.run([array])[0], expected, strict=True)


@pytest.mark.parametrize(
    ("input_dtype", "array", "expected_message"),
    [
        (F32, np.ones((2, 3), np.int32), "is int32"),
        (np.int32, np.ones((2, 3), F32), "is float32"),
        (np.int32, np.full((2, 3), 2**40), "cannot hold"),
        (np.uint8, np.full((2, 3), -1), "cannot hold"),
        (bool, np.full((2, 3), 2), "cannot hold"),
        (F32, np.full((2, 3), 1e300), "cannot hold"),
        (np.float16, np.full((2, 3), 0.1, F32), "cannot hold"),
        (F32, np.ones(6, F32), "has shape 6"),
    ],
)
def test_input_that_needs_lossy_cast_or_reshape_is_rejected(input_dtype, array, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        Session(build_unary_model(dtype=input_dtype)).run([array])


def test_inputs_are_bound_by_name_index_or_position():
    session = Session(build_sum_and_difference_model())
    a = np.full((2, 3), 5, F32)
    b = np.ones((2, 3), F32)
    for inputs in ({"b": b, "a": a}, {1: b, 0: a}, [a, b], (a, b), {"a": a.astype(int).tolist(), "b": b}):
        assert session.run(inputs)["difference"][0, 0] == 4
    for inputs in ({"a": a}, {"a": a, "c": b}, {"a": a, 0: a, "b": b}, [a], [a, b, b]):
        with pytest.raises(UsageError, match="'a', 'b'"):
            session.run(inputs)


def test_modifying_outputs_does_not_affect_later_runs():
    tensor_type = (F32, [3])
    nodes = [("Identity", "x", "y"), ("Neg", "c", "folded")]
    output_types = dict.fromkeys(["x", "y", "c", "folded"], tensor_type)
    path = save_onnx_model("m.onnx", {"x": tensor_type}, output_types, nodes, {"c": np.ones(3, F32)})
    for session in (Session(path), Session(build_flat_identity_model(shape=[3]))):
        inputs = [np.ones(3, F32)]
        expected = [array.copy() for array in session.run(inputs).values()]
        for array in session.run(inputs).values():
            array[:] = 7
        np.testing.assert_array_equal(list(session.run(inputs).values()), expected)


def test_scalar_input_produces_scalar_output():
    assert Session(build_unary_model("Neg", shape=[])).run([F32(2)])[0].shape == ()


def test_model_without_inputs_runs():
    path = save_onnx_model("m.onnx", {}, {"y": (F32, [1])}, [("Neg", "c", "y")], {"c": F32([3])})
    assert Session(path).run()["y"] == -3


def test_empty_tflite_output_keeps_shape_and_dtype():
    model = FlatModel()
    y = model.add_operator("WHERE", [model.add_input("x", bool, [4])], model.add_tensor("y", np.int64, [-1, 1]))
    outputs = Session(model.save_model("m.tflite", y)).run([np.zeros(4, bool)])
    assert outputs[0].shape == (0, 1)
    assert outputs[0].dtype == np.int64
    assert outputs.info("y").nbytes == 0


def test_external_initializer_listed_as_input_is_used_as_constant():
    weights = np.arange(300, dtype=F32)
    input_types = {"x": (F32, [300]), "w": (F32, [300])}
    nodes = [("Add", "x,w", "y")]
    save_onnx_model("m.onnx", input_types, {"y": (F32, None)}, nodes, {"w": weights}, save_as_external_data=True)
    session = Session("m.onnx")
    assert [info.name for info in session.inputs] == ["x"]
    np.testing.assert_array_equal(session.run([weights])[0], 2 * weights)
    np.testing.assert_array_equal(session.layers([weights])[0], 2 * weights)


@pytest.mark.parametrize(
    ("type_proto", "type_name"),
    [
        (helper.make_tensor_type_proto(TensorProto.COMPLEX64, [1]), "complex64"),
        (helper.make_map_type_proto(TensorProto.INT64, onnx.TypeProto()), "map"),
    ],
    ids=["complex64", "map"],
)
def test_unsupported_input_type_is_named_in_error(type_proto, type_name):
    x = helper.make_value_info("x", type_proto)
    y = helper.make_value_info("y", type_proto)
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "g", [x], [y])
    onnx.save(helper.make_model(graph), "m.onnx")
    with pytest.raises(ModelError, match=f"input 'x' of m.onnx has type {type_name}"):
        Session("m.onnx")


def test_images_are_nhwc_unless_model_layout_is_requested():
    default_session = Session(DATA / "denoiser.onnx")
    assert default_session.inputs[0].shape == (1, 32, 32, 1)
    assert default_session.inputs[0].layout == "NHWC"
    model_layout_session = Session(DATA / "denoiser.onnx", layout="model")
    assert model_layout_session.inputs[0].shape == (1, 1, 32, 32)
    assert model_layout_session.outputs[0].layout == "NCHW"


def test_nhwc_input_is_transposed_for_nchw_model():
    image = np.random.default_rng(0).random((1, 16, 16, 3), F32)
    expected = run_bare_onnxruntime(DATA / "convnet/convnet.onnx", image.transpose(0, 3, 1, 2).copy())[0]
    np.testing.assert_array_equal(Session(DATA / "convnet").run([image])[0], expected)


def test_nchw_array_is_rejected_by_nhwc_session():
    with pytest.raises(UsageError, match="FLOAT32 1x4x5x3"):
        Session(build_image_identity_model()).run([np.ones((1, 3, 4, 5), F32)])


def test_only_tensors_connected_to_image_operators_are_transposed():
    image_type = (F32, [1, 2, 4, 4])
    nodes = [
        ("Mul", "x,two", "scaled"),
        ("Conv", "scaled,w", "conv"),
        ("Add", "conv,skip", "y"),
        ("Relu", "other", "z"),
        ("Transpose", "conv", "transposed", {"perm": [0, 2, 3, 1]}),
    ]
    input_types = {"x": image_type, "w": (F32, [2, 2, 1, 1]), "skip": image_type, "other": image_type}
    output_types = {"y": image_type, "z": image_type, "transposed": (F32, [1, 4, 4, 2])}
    session = Session(save_onnx_model("m.onnx", input_types, output_types, nodes, {"two": F32(2)}))
    assert [info.name for info in (*session.inputs, *session.outputs) if info.layout] == ["x", "skip", "y"]
    assert Session(build_flat_identity_model(shape=(1, 3, 4, 5))).inputs[0].layout is None


@pytest.mark.parametrize("declared_shape", [None, [], [1, 2]])
def test_image_output_is_transposed_despite_missing_or_wrong_declared_rank(declared_shape):
    nodes = [("Conv", "x,w", "c"), ("GlobalMaxPool", "c", "y"), ("Conv", "line,v", "z")]
    input_types = {"x": (F32, None), "line": (F32, None)}
    output_types = {"y": (F32, declared_shape), "z": (F32, declared_shape)}
    constants = {"w": np.ones((2, 3, 1, 1), F32), "v": F32([[[1]]])}
    session = Session(save_onnx_model("m.onnx", input_types, output_types, nodes, constants))
    outputs = session.run([np.ones((1, 4, 5, 3), F32), np.ones((1, 1, 6), F32)])
    assert [(info.shape, info.layout) for info in outputs.infos] == [((1, 1, 1, 2), "NHWC"), ((1, 1, 6), None)]


def test_tensors_with_recorded_nchw_layout_are_transposed():
    path = build_image_identity_model((1, 3, 3, 3))
    nchw_inputs = Session(path, layout="model").random_inputs()
    np.testing.assert_array_equal(Session(path).run(nchw_inputs)[0], nchw_inputs[0].transpose(0, 2, 3, 1))


def test_onnx_quantization_comes_from_adjacent_quantize_and_dequantize_nodes():
    nodes = [("DequantizeLinear", "x,s,z", "real"), ("QuantizeLinear", "real,t", "y")]
    constants = {"s": F32(0.5), "z": np.int8(-3), "t": F32(0.25)}
    session = Session(save_onnx_model("m.onnx", {"x": (np.int8, [4])}, {"y": (np.uint8, [4])}, nodes, constants))
    assert session.inputs[0].dtype == DType.QUANT8_ASYMM_SIGNED
    assert session.inputs[0].quantization.zero_point == -3
    outputs = session.run([F32([0.25, 0.75, 1.25, 3])], quantize_input=True, dequantize_output=True)
    assert outputs["y"].tolist() == [0, 1, 1, 3]  # ONNX rounds half to even
    with pytest.raises(UsageError, match=r"--quantize-input to convert it with scale 0\.5 and zero point -3"):
        session.run([np.zeros(4, F32)])


@pytest.mark.parametrize("state_type", ["variable", "resource"])
def test_state_is_reset_between_runs_unless_keep_state_is_set(state_type):
    path = build_accumulator_model(state_type)
    inputs = [F32([[1]])]
    default_session = Session(path)
    assert [default_session.run(inputs)[0].item() for _ in range(3)] == [1, 1, 1]
    stateful_session = Session(path, keep_state=True)
    assert [stateful_session.run(inputs)[0].item() for _ in range(3)] == [1, 2, 3]
    stateful_session.reset()
    assert stateful_session.run(inputs)[0].item() == 1


def test_layers_keeps_resource_state_if_keep_state_is_set():
    session = Session(build_accumulator_model("resource"), keep_state=True)
    assert [session.layers([F32([[2]])])["y"].item() for _ in range(2)] == [2, 4]


@pytest.mark.parametrize("model_format", ["onnx", "tflite", "circle"])
def test_seed_determines_output_of_random_operators(model_format):
    path = build_random_uniform_model(model_format)
    session = Session(path, seed=5)
    first_output = session.run()[0]
    assert np.array_equal(session.run()[0], first_output)
    assert np.array_equal(Session(path, seed=5).run()[0], first_output)
    assert not np.array_equal(Session(path, seed=6).run()[0], first_output)


def test_signature_selects_subgraph_and_names_its_tensors():
    path = build_two_signature_model()
    inputs = {"right": F32([1]), "left": F32([5])}
    assert [Session(path, signature=name).run(inputs)[0].item() for name in (None, "add", "sub")] == [6, 6, 4]
    session = Session(path)
    assert [info.name for info in (*session.inputs, *session.outputs)] == ["t", "t_1", "output_0"]
    with pytest.raises(UsageError, match="'add', 'sub'"):
        Session(path, signature="mul")


@pytest.mark.parametrize(("parameter", "value"), [("threads", 0), ("seed", -1), ("seed", 2**63)])
def test_out_of_range_parameter_is_named_in_error(parameter, value):
    with pytest.raises(UsageError, match=f"{parameter} must be .*, not {value}"):
        Session(build_unary_model(), **{parameter: value})


def test_closed_session_rejects_run():
    with Session(build_unary_model()) as session:
        inputs = session.random_inputs()
    with pytest.raises(UsageError, match="closed"):
        session.run(inputs)


def test_telemetry_is_disabled_before_onnxruntime_import_and_onnx_is_not_imported(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    script = f"""
import os, sys, nnpkg_run

values_at_import = []

def record_setting(event, args):
    if event == "import" and args[0] == "onnxruntime":
        values_at_import.append(os.environ.get("ORT_DISABLE_TELEMETRY"))

sys.addaudithook(record_setting)
nnpkg_run.Session({str(build_unary_model())!r}).random_inputs()
print(values_at_import[0], "onnx" in sys.modules)
import onnx  # must still be importable afterwards
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 False\n"


@pytest.mark.parametrize("engine", ["litert", ONERT])
def test_concurrent_runs_equal_sequential_runs(engine):
    session = Session(DATA / "convnet_tflite", engine=engine, threads=1)
    samples = [session.random_inputs(seed) for seed in range(8)]

    def run_sample(inputs):
        return session.run(inputs)[0].tolist()

    sequential_outputs = [run_sample(inputs) for inputs in samples]
    with ThreadPoolExecutor(8) as pool:
        concurrent_outputs = list(pool.map(run_sample, samples * 100))
    assert concurrent_outputs == sequential_outputs * 100


def test_package_with_mixed_formats_reports_original_load_error():
    package_directory = Path(shutil.copytree(DATA / "chained", "p"))
    model_path = package_directory / "features.onnx"
    model_path.write_bytes(model_path.read_bytes().replace(b"Relu", b"Relx"))
    with pytest.raises(ModelError, match="Relx"):
        Session(package_directory)
