"""The `diff` command, on two models or two tensor files. The first (A) is the reference, the second (B) the target."""

import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from onnx import TensorProto

import nnpkg_run
from testdata.builders import FlatModel, save_onnx_model, write_onert_hdf5
from tests.harness import (
    DATA,
    F32,
    build_flat_identity_model,
    build_image_identity_model,
    build_unary_model,
    run_cli,
    run_cli_json,
)

VALUES = np.arange(6, dtype=F32).reshape(2, 3)
EMBEDDING_TABLE = np.random.default_rng(0).normal(size=(50, 4)).astype(F32)
ROW_INDICES = np.arange(len(EMBEDDING_TABLE))[:, None]
DENOISER_PAIR = (DATA / "denoiser.onnx", DATA / "denoiser_bad.tflite")
CONVNET_INPUT = DATA / "convnet/metadata/tc/input.h5"


def build_model(path, nodes, constants=None, dtype=F32, shape=(1, 16), output_names=("y",)):
    """Save an ONNX model with one input, "x", of `dtype` and `shape`, and return its path."""
    outputs = dict.fromkeys(output_names, (F32, None))
    return save_onnx_model(path, {"x": (dtype, shape)}, outputs, nodes, constants)


def build_embedding_model(path, table):
    return build_model(path, [("Gather", "table,x", "y")], {"table": table}, np.int64, (1, 4))


def build_zeroed_rows_model(path, has_bug):
    table = EMBEDDING_TABLE * (ROW_INDICES < 2) if has_bug else EMBEDDING_TABLE
    return build_embedding_model(path, table)


def build_wrong_last_row_model(path, has_bug):
    table = EMBEDDING_TABLE.copy()
    if has_bug:
        table[-1] += 1
    return build_embedding_model(path, table)


def build_dropped_relu_model(path, has_bug):
    return build_model(path, [("Identity" if has_bug else "Relu", "x", "y")])


def build_unbounded_relu6_model(path, has_bug):
    operands = "x,min" if has_bug else "x,min,max"
    return build_model(path, [("Clip", operands, "y")], {"min": F32(0), "max": F32(6)})


def build_wrong_axis_model(path, has_bug):
    axis = 2 if has_bug else 1
    return build_model(path, [("Softmax", "x", "y", {"axis": axis})], shape=("n", "a", "b"))


def build_batch_reduction_model(path, has_bug):
    axes = [0, 1] if has_bug else [1]
    nodes = [("ReduceSum", "x,axes", "sum"), ("Sub", "x,sum", "y")]
    return build_model(path, nodes, {"axes": np.int64(axes)}, shape=("n", 4))


def build_missing_output_model(path, has_bug):
    output_names = ["y"] if has_bug else ["y", "z"]
    return build_model(path, [("Neg", "x", "y"), ("Abs", "x", "z")], output_names=output_names)


def build_nan_constant_model(path, has_bug):
    factor = np.nan if has_bug else 1
    return build_model(path, [("Mul", "x,factor", "y")], {"factor": F32(factor)})


def build_large_epsilon_model(path, has_bug):
    epsilon = 1e-3 if has_bug else 1e-5
    nodes = [("LayerNormalization", "x,gamma", "y", {"epsilon": epsilon})]
    return build_model(path, nodes, {"gamma": np.ones(16, F32)})


@pytest.mark.parametrize(
    "build_variant",
    [
        build_zeroed_rows_model,
        build_wrong_last_row_model,
        build_dropped_relu_model,
        build_unbounded_relu6_model,
        build_wrong_axis_model,
        build_batch_reduction_model,
        build_missing_output_model,
        build_nan_constant_model,
        build_large_epsilon_model,
    ],
)
def test_default_options_detect_injected_bug(build_variant):
    reference = build_variant("good.onnx", has_bug=False)
    target = build_variant("bad.onnx", has_bug=True)
    run_cli("diff", reference, reference)
    result = run_cli_json("diff", reference, target, code=1)
    assert result["status"] == "mismatch"
    replay_arguments = shlex.split(result["replay"])[1:]
    assert run_cli_json(*replay_arguments, code=1)["comparison"] == result["comparison"]


def test_equivalent_models_in_different_formats_pass():
    run_cli("diff", DATA / "convnet", DATA / "convnet_circle")
    run_cli("diff", DATA / "convnet_tflite", DATA / "convnet", "-l", CONVNET_INPUT)


def test_one_model_is_compared_on_two_engines():
    result = run_cli_json("diff", DATA / "convnet_tflite", "--engine", "litert", "--engine", "litert:reference")
    assert result["a"]["engine"] == "litert"
    assert result["b"]["engine"] == "litert:reference"


def test_quantized_model_fails_float_tolerance():
    run_cli("diff", DATA / "convnet", DATA / "convnet_uint8", "--steps", 0, "--atol", 1e-3, code=1)


@pytest.mark.parametrize("input_flags", [[], ["-l", CONVNET_INPUT]], ids=["generated", "loaded"])
def test_quantized_model_passes_snr_and_cosine_thresholds(input_flags):
    run_cli("diff", DATA / "convnet", DATA / "convnet_uint8", "--min-snr", 25, *input_flags)
    run_cli("diff", DATA / "convnet_uint8", DATA / "convnet", "--min-cosine", 0.999, *input_flags)


def test_generated_inputs_are_representable_in_both_models():
    int8_model = build_flat_identity_model(np.int8, [64], 0.5, 100, path="a")
    uint8_model = build_flat_identity_model(np.uint8, [64], 0.5, 20, path="b")
    run_cli("diff", int8_model, uint8_model)
    run_cli("diff", build_unary_model(shape=[64]), int8_model)


def test_generated_inputs_cover_domain_of_reference():
    sqrt_model = build_model("root.onnx", [("Sqrt", "x", "root"), ("Mul", "root,root", "y")], shape=[64])
    abs_model = build_unary_model("Abs", shape=[64])
    run_cli("diff", sqrt_model, abs_model)
    run_cli("diff", abs_model, sqrt_model, code=1)  # the target must accept the reference's negative inputs


def test_layout_is_inferred_from_input_shapes():
    onnx_model = build_image_identity_model((1, 3, 4, 5))
    tflite_model = build_flat_identity_model(shape=(1, 3, 4, 5))
    run_cli("diff", onnx_model, tflite_model)
    run_cli("diff", tflite_model, onnx_model)


def test_ambiguous_input_shape_requires_layout_flag():
    onnx_model = build_image_identity_model((1, 3, 3, 3))
    tflite_model = build_flat_identity_model(shape=(1, 3, 3, 3))
    assert "--layout" in run_cli("diff", onnx_model, tflite_model, code=2)
    for layout in ("model", "channels-last"):
        run_cli("diff", onnx_model, tflite_model, "--layout", layout)


def test_outputs_with_different_names_are_matched_by_shape():
    reference = build_model("m.onnx", [("Neg", "x", "p"), ("ReduceSum", "x", "q")], output_names=["p", "q"])
    target = FlatModel()
    x = target.add_input("in", F32, [1, 16])
    axes = target.add_constant("axes", np.int32([1]))
    total = target.add_operator("SUM", [x, axes], target.add_tensor("total", F32, [1, 1]), "Reducer", keepDims=True)
    negated = target.add_operator("NEG", [x], target.add_tensor("minus", F32, [1, 16]))
    report = run_cli("diff", reference, target.save_model("m.tflite", total, negated))
    assert "matched by shape: 'total' with 'q', 'minus' with 'p'" in report


def test_unnamed_tensors_are_matched_by_index():
    write_onert_hdf5("a.h5", VALUES, VALUES[0])
    write_onert_hdf5("b.h5", VALUES[0], VALUES)
    run_cli("diff", "a.h5", "b.h5", code=1)


def test_dumps_of_different_models_with_same_file_name_are_matched_by_shape():
    for directory, negated, total, output_names in (("a", "p", "q", ["p", "q"]), ("b", "r", "s", ["s", "r"])):
        Path(directory).mkdir()
        nodes = [("Neg", "x", negated), ("ReduceSum", "x", total)]
        model_path = build_model(f"{directory}/model.onnx", nodes, output_names=output_names)
        run_cli(model_path, "-d", f"{directory}.h5")
    assert "matched by shape" in run_cli("diff", "a.h5", "b.h5")
    run_cli("a/model.onnx", "--expect", "b.h5")


def test_nan_in_both_models_fails_unless_allowed():
    model_path = build_nan_constant_model("m.onnx", has_bug=True)
    assert run_cli_json("diff", model_path, model_path, code=1)["status"] == "nonfinite"
    run_cli("diff", model_path, model_path, "--allow-nonfinite")


def test_nan_in_both_dumps_fails():
    dump_path = write_onert_hdf5("nan.h5", VALUES * np.nan)
    assert run_cli_json("diff", dump_path, dump_path, code=1)["status"] == "nonfinite"


def test_nan_only_in_target_is_traced_to_its_operator():
    reference = build_model("a.onnx", [("Abs", "x", "y")])
    target = build_model("b.onnx", [("Sqrt", "x", "y")])
    result = run_cli_json("diff", reference, target, code=1)
    assert "B produces NaN or infinity in 'y': the first NaN comes from Sqrt" in result["nonfinite"]


def test_comparison_of_only_empty_tensors_fails():
    dump_path = write_onert_hdf5("empty.h5", VALUES[:0])
    assert "every tensor is empty" in run_cli("diff", dump_path, dump_path, code=1)
    model_path = build_model("m.onnx", [("Compress", "x,mask", "y")], {"mask": np.zeros(16, bool)})
    run_cli("diff", model_path, model_path, code=1)
    run_cli(model_path, "-d", "out.h5")
    run_cli(model_path, "--expect", "out.h5", code=1)


def test_tensor_files_in_different_formats_are_compared():
    np.save("a.npy", VALUES)
    np.savez("a.npz", y=VALUES)
    np.savetxt("a.csv", VALUES, delimiter=",")
    VALUES.tofile("a.bin")
    write_onert_hdf5("a.h5", VALUES)
    for reference, target in (("a.npy", "a.h5"), ("a.bin", "a.npz"), ("a.h5", "a.csv"), ("a.bin", "a.bin")):
        run_cli("diff", reference, target)
    np.savetxt("b.txt", VALUES + (VALUES == 5))
    for reference in ("a.npy", "a.csv"):
        assert "Mismatch count: 1" in run_cli("diff", reference, "b.txt", code=1)


def test_different_shapes_fail():
    write_onert_hdf5("a.h5", VALUES)
    write_onert_hdf5("b.h5", VALUES.reshape(3, 2))
    assert "its shape is 3x2" in run_cli("diff", "a.h5", "b.h5", code=1)


def test_worst_sample_is_reported():
    nnpkg_run.dump("a.h5", [{"y": VALUES}] * 4)
    nnpkg_run.dump("b.h5", [{"y": VALUES + error * (VALUES == 1)} for error in F32([0, 0.1, 2, 0])])
    tensor_result = run_cli_json("diff", "a.h5", "b.h5", code=1)["comparison"]["tensors"][0]
    assert tensor_result["mismatch_count"] == 2
    assert tensor_result["worst_sample"]["sample"] == 2
    assert tensor_result["worst_sample"]["snr"] == pytest.approx(10 * np.log10(55 / 4))
    assert tensor_result["max_abs_error_at"] == {"error": 2, "index": [0, 1], "got": 3, "want": 1, "sample": 2}


def test_different_sample_counts_fail():
    nnpkg_run.dump("a.h5", [{"y": VALUES}] * 4)
    nnpkg_run.dump("b.h5", [{"y": VALUES}] * 3)
    assert "a.h5 has 4 samples, and b.h5 has 3" in run_cli("diff", "a.h5", "b.h5", code=1)


@pytest.mark.parametrize(
    "arguments", [["a.h5"], ["m.onnx"], ["a.h5", "m.onnx"], ["a.h5", "absent.h5"], ["a.h5", "a.h5", "--seed", "2"]]
)
def test_invalid_arguments_are_usage_errors(arguments):
    write_onert_hdf5("a.h5", VALUES)
    build_unary_model()
    assert run_cli("diff", *arguments, code=2).startswith("error: ")


def test_faulty_operator_is_named():
    assert "culprit: CONV_2D #2 'layer2'" in run_cli("diff", *DENOISER_PAIR, code=1)


def test_first_differing_layer_of_two_dumps_is_named():
    for model_path, dump_path in zip(DENOISER_PAIR, ("a.h5", "b.h5")):
        run_cli(model_path, "--dump-layers", dump_path)
    assert "first to differ: 'layer2', from CONV_2D #2" in run_cli("diff", "a.h5", "b.h5", "--layers", code=1)
    layers = run_cli_json("diff", "a.h5", "b.h5", "--layers", code=1)["layers"]
    assert layers["first"] == {"tensor": "layer2", "operator": "CONV_2D #2"}


def test_equivalent_models_have_no_differing_layer():
    assert run_cli_json("diff", DATA / "convnet", DATA / "convnet_tflite", "--layers")["layers"]["first"] is None


@pytest.mark.parametrize(("extra_nodes", "expected_method"), [([], "order"), ([("Sin", "x", "unused")], "values")])
def test_layers_with_different_names_are_matched(extra_nodes, expected_method):
    reference_nodes = [("Tanh", "x", "a"), ("Mul", "a,factor", "b"), ("Neg", "b", "c")]
    target_nodes = [*extra_nodes, ("Tanh", "x", "p"), ("Mul", "p,factor", "q"), ("Neg", "q", "r")]
    reference = build_model("a.onnx", reference_nodes, {"factor": F32(9)}, output_names=["c"])
    target = build_model("b.onnx", target_nodes, {"factor": F32(10)}, output_names=["r"])
    layers = run_cli_json("diff", reference, target, "--layers", code=1)["layers"]
    assert layers["paired_by"] == expected_method
    assert layers["first"]["tensor"] == "q"


def test_plot_format_follows_file_suffix():
    run_cli("diff", *DENOISER_PAIR, "--layers", "--plot", "p.png", code=1)
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    nnpkg_run.dump("a.h5", {"$x^": VALUES})  # the name must not be parsed as mathtext
    run_cli("diff", "a.h5", "a.h5", "--plot", "p.svg")
    assert ElementTree.parse("p.svg").getroot().tag.endswith("svg")
    run_cli("diff", "a.h5", "a.h5", "--plot", "p.gif", code=2)


@pytest.mark.parametrize("sample_order", [1, -1])
def test_tolerance_of_near_zero_sample_scales_with_other_samples(sample_order):
    near_zero = (VALUES - 2) * F32(1e-6)
    for name, error in (("a", 0), ("close", 1.5e-7), ("far", 1e-5)):
        samples = [{"y": VALUES - 2}, {"y": near_zero + F32(error)}]
        nnpkg_run.dump(f"{name}.h5", samples[::sample_order])
    run_cli("diff", "a.h5", "close.h5")
    run_cli("diff", "a.h5", "far.h5", code=1)


def test_tolerance_allows_rounding_error_of_sigmoid_kernel():
    constants = {"shift": F32(-24), "one": F32(1)}
    shift_node = ("Add", "x,shift", "logits")
    exact_sigmoid_nodes = [
        ("Neg", "logits", "negated"),
        ("Exp", "negated", "exponential"),
        ("Add", "exponential,one", "denominator"),
        ("Div", "one,denominator", "y"),
    ]
    reference = build_model("a.onnx", [shift_node, *exact_sigmoid_nodes], constants)
    target = build_model("b.onnx", [shift_node, ("Sigmoid", "logits", "y")], constants)
    run_cli("diff", reference, target)


def test_float16_intermediates_select_float16_tolerance():
    weights = np.random.default_rng(0).normal(size=(16, 64)) * 3
    float16_nodes = [
        ("Cast", "x", "half", {"to": TensorProto.FLOAT16}),
        ("MatMul", "half,weights", "product"),
        ("Cast", "product", "y", {"to": TensorProto.FLOAT}),
    ]
    reference = build_model("full.onnx", [("MatMul", "x,weights", "y")], {"weights": F32(weights)})
    correct_target = build_model("half.onnx", float16_nodes, {"weights": np.float16(weights)})
    faulty_target = build_model("wrong.onnx", float16_nodes, {"weights": np.float16(weights * 1.05)})
    run_cli("diff", reference, correct_target)
    run_cli("diff", reference, faulty_target, code=1)
    run_cli(reference, "-d", "full.h5")
    run_cli(correct_target, "-d", "half.h5")
    run_cli("diff", "full.h5", "half.h5")


def test_softmax_tolerance_allows_rounding_error_of_float16_logits():
    constants = {"shift": F32(40), "gain": F32(1.5)}
    shift_node = ("Add", "x,shift", "logits")
    rounding_nodes = [
        shift_node,
        ("Cast", "logits", "half", {"to": TensorProto.FLOAT16}),
        ("Cast", "half", "rounded", {"to": TensorProto.FLOAT}),
    ]
    reference = build_model("full.onnx", [shift_node, ("Softmax", "logits", "y")], constants)
    correct_target = build_model("half.onnx", [*rounding_nodes, ("Softmax", "rounded", "y")], constants)
    faulty_nodes = [*rounding_nodes, ("Mul", "rounded,gain", "scaled"), ("Softmax", "scaled", "y")]
    faulty_target = build_model("wrong.onnx", faulty_nodes, constants)
    run_cli("diff", reference, correct_target, "--range", "x=-1:1")
    run_cli("diff", reference, faulty_target, code=1)


def test_target_must_accept_every_batch_size_that_it_declares():
    reference = build_model("a.onnx", [("Neg", "x", "y")], shape=("n", 4))
    single_row_nodes = [("Reshape", "x,shape", "row"), ("Neg", "row", "y")]
    target = build_model("b.onnx", single_row_nodes, {"shape": np.int64([1, 4])}, shape=("n", 4))
    result = run_cli_json("diff", reference, target, code=1)
    assert result["status"] == "mismatch"
    assert result["failed_tries"] == []
    assert result["problem"].startswith("B rejects sample 1")
    run_cli("diff", reference, build_model("static.onnx", [("Neg", "x", "y")], shape=(1, 4)))


def test_target_must_accept_every_index_that_reference_accepts():
    reference = build_embedding_model("long.onnx", EMBEDDING_TABLE)
    target = build_embedding_model("short.onnx", EMBEDDING_TABLE[:2])
    assert "B rejects sample 0" in run_cli("diff", reference, target, "--layers", "--plot", "p.png", code=1)


def test_plot_accepts_subnormal_errors():
    np.savez("a.npz", y=np.float64([0, 0, 0]))
    np.savez("b.npz", y=np.float64([5e-324, 0, 0]))
    run_cli("diff", "a.npz", "b.npz", "--plot", "errors.png")
    assert Path("errors.png").read_bytes().startswith(b"\x89PNG")
