"""`diff` of a float model and its quantized version: when it passes, and which operator it names."""

import numpy as np
import pytest
from onnxruntime import quantization

import nnpkg_run
from testdata.builders import save_onnx_model
from tests.faults import inject_scale_faults, inject_weight_faults
from tests.harness import DATA, F32, run_cli, run_cli_json
from tests.localization.model_pairs import (
    build_converted_convnet,
    build_convnet,
    build_qdq_nodes,
    diff_in_process,
    get_culprit_indices,
    quantize_model,
    save_float_model,
)


@pytest.mark.parametrize("scheme", ["QDQ", "per-channel", "QOperator", "dynamic"])
def test_diff_passes_onnxruntime_quantization_and_localizes_its_faults(scheme):
    path = quantize_model(build_convnet(), scheme)
    converted_path, _ = build_converted_convnet()
    for reference, target in (("float.onnx", path), (path, "float.onnx"), (converted_path, path)):
        result = diff_in_process(reference, target)
        assert result.status == "pass"
        assert result.layers.failing_count == 0
        assert result.basis
    faults = list(inject_weight_faults(path, count_per_kind=1))
    assert len(faults) >= 4
    for fault in faults:
        assert fault.operator_index in get_culprit_indices(diff_in_process("float.onnx", fault.model_bytes))
        # Between models with the same scales, the bounds allow no quantization noise.
        assert fault.operator_index in get_culprit_indices(diff_in_process(path, fault.model_bytes))


@pytest.mark.parametrize(
    ("float_name", "quantized_name"),
    [("pretrainedResnet.tflite", "pretrainedResnet_quant.tflite"), ("vww_96_float.tflite", "vww_96_int8.tflite")],
)
def test_diff_passes_published_quantized_model_and_localizes_its_faults(models, float_name, quantized_name):
    reference = models / "mlperf-tiny" / float_name
    target = models / "mlperf-tiny" / quantized_name
    assert diff_in_process(reference, target).status == "pass"
    for fault in inject_weight_faults(target, count_per_kind=1, seed=1):
        assert get_culprit_indices(diff_in_process(reference, fault.model_bytes)) == [fault.operator_index]
    for fault in inject_scale_faults(target, factor=16, count=2):
        worst = diff_in_process(reference, fault.model_bytes, layers=True).layers.ranked[0]
        assert worst.operators[0].index == fault.operator_index


def test_passing_report_states_that_accuracy_was_not_checked():
    text = run_cli("diff", DATA / "convnet", DATA / "convnet_uint8", "--layers")
    assert "FAIL" not in text
    assert text.endswith("a faithful conversion, but says nothing of its accuracy\nPASS\n")
    (scores,) = run_cli_json("diff", DATA / "convnet", DATA / "convnet_uint8")["comparison"]["tensors"]
    assert (scores["ok"], scores["top1"], scores["saturation"]) == (True, 1, 0)
    assert 25 < scores["snr"] < 45


def test_diff_names_noisiest_operator_when_explicit_tolerance_fails():
    report = run_cli_json("diff", DATA / "convnet", DATA / "convnet_uint8", "--min-snr", 60, code=1)
    assert report["culprit"]["operators"][0]["type"] == "FULLY_CONNECTED"  # its range is 16, for values below 1


def test_diff_fails_on_output_that_is_mostly_noise():
    save_float_model("a.onnx", [1, 64], [("Sigmoid", "x", "t"), ("Neg", "t", "y")])
    nodes = [("Sigmoid", "x", "t"), *build_qdq_nodes("t", "d", "scale"), ("Neg", "d", "y")]
    for scale, expected_status in ((0.01, "pass"), (1.9, "mismatch")):
        save_float_model("b.onnx", [1, 64], nodes, {"scale": F32(scale)})
        assert diff_in_process("a.onnx", "b.onnx").status == expected_status
    assert "mostly noise" in run_cli("diff", "a.onnx", "b.onnx", code=1)


def test_diff_fails_when_quantized_operators_cannot_be_matched():
    """B has moved a per-channel gain from one product into the next, so the layer between them is not A's."""
    rng = np.random.default_rng(0)
    first = F32(rng.normal(size=(16, 32)))
    second = F32(rng.normal(size=(32, 16)))
    gains = F32(rng.uniform(0.2, 3, 32))
    nodes = [("MatMul", "x,u", "h"), ("MatMul", "h,v", "y")]
    save_float_model("a.onnx", [4, 16], nodes, {"u": first, "v": second})
    save_float_model("b.onnx", [4, 16], nodes, {"u": first * gains, "v": second / gains[:, None]})
    assert diff_in_process("a.onnx", "b.onnx", layers=True).layers.failing_count == 0
    quantization.quantize_dynamic("b.onnx", "q.onnx", reduce_range=True)
    assert "cannot bound the quantization error" in run_cli("diff", "a.onnx", "q.onnx", code=1)
    run_cli("diff", "a.onnx", "q.onnx", "--min-snr", 10)


def test_class_ids_pass_by_snr_of_their_scores():
    weights = F32(np.random.default_rng(0).normal(size=(16, 300)))
    nodes = [("MatMul", "x,w", "scores"), ("ArgMax", "scores", "y", {"axis": 1})]
    save_onnx_model("a.onnx", {"x": (F32, [64, 16])}, {"y": (np.int64, [64, 1])}, nodes, {"w": weights})
    quantization.quantize_dynamic("a.onnx", "q.onnx", reduce_range=True)
    (class_ids,) = diff_in_process("a.onnx", "q.onnx").comparison.tensors
    assert class_ids.ok
    assert class_ids.out_of_tolerance_count > 0


def test_session_has_overflow_caveat_only_if_engine_overflows():
    nodes = [("MatMulInteger", "x,w", "y")]
    weights = np.full((32, 32), 127, np.int8)
    save_onnx_model("m.onnx", {"x": (np.uint8, [4, 32])}, {"y": (np.int32, [4, 32])}, nodes, {"w": weights})
    with nnpkg_run.Session("m.onnx") as session:
        is_correct = session.run(np.full((4, 32), 255, np.uint8))["y"][0, 0] == 255 * 127 * 32
        assert (session.caveat is None) == is_correct
