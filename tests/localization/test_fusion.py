"""`diff` with an engine that computes wrong results only when it fuses operators."""

import math
from pathlib import Path

import numpy as np
import pytest

from nnpkg_run.engines.onnxruntime import OnnxRuntime
from tests.harness import F32
from tests.localization.model_pairs import (
    build_convnet,
    build_qdq_nodes,
    build_unary_chain,
    diff_in_process,
    get_culprit_indices,
    quantize_model,
    save_float_model,
)


def can_fuse_tanh_neg_atan(graph):
    """Return True if Tanh, Neg and Atan follow each other, and the tensors between them are not outputs."""
    for nodes in zip(graph.nodes, graph.nodes[1:], graph.nodes[2:]):
        if [node.op for node in nodes] == ["Tanh", "Neg", "Atan"]:
            intermediates = [node.outputs[0] for node in nodes[:2]]
            return all(graph.consumers.get(tensor) and tensor not in graph.outputs for tensor in intermediates)
    return False


@pytest.mark.parametrize(
    "engines", [("onnxruntime:unoptimized", "onnxruntime"), ("onnxruntime", "onnxruntime:unoptimized")]
)
def test_diff_localizes_fusion_bug_by_bisection(monkeypatch, engines):
    original_run = OnnxRuntime.run

    def run_with_fusion_bug(engine, arrays):
        is_fused = not engine._settings.variant and can_fuse_tanh_neg_atan(engine._graph)
        return [output + F32(is_fused) for output in original_run(engine, arrays)]

    monkeypatch.setattr(OnnxRuntime, "run", run_with_fusion_bug)
    path = build_unary_chain("m.onnx", ["Sin", "Neg"] * 5 + ["Tanh", "Neg", "Atan"] + ["Sin", "Neg"] * 8)
    result = diff_in_process(path, engine=engines)
    assert get_culprit_indices(result) == [10, 11, 12]
    assert result.layers.failing_count == 0


def test_diff_fails_on_fusion_bug_in_quantized_model(monkeypatch):
    path = quantize_model(build_convnet(), "QDQ")
    original_run = OnnxRuntime.run

    def run_with_fusion_bug(engine, arrays):
        graph = engine._graph
        is_fused = graph.is_quantized and len(graph.outputs) == 1 and graph.inputs == ["x"]
        return [output * F32(0.7) if is_fused else output for output in original_run(engine, arrays)]

    monkeypatch.setattr(OnnxRuntime, "run", run_with_fusion_bug)
    result = diff_in_process("float.onnx", path)
    assert result.status == "mismatch"
    assert result.layers.failing_count == 0
    assert result.culprit


@pytest.mark.parametrize(("excess_db", "expected_status"), [(3.5, "pass"), (4.5, "mismatch")])
def test_fusion_error_must_exceed_quantization_noise_by_4_db(monkeypatch, excess_db, expected_status):
    step = 0.05
    offset = F32(step / math.sqrt(12) * 10 ** (excess_db / 20))
    original_run = OnnxRuntime.run

    def run_with_fusion_bug(engine, arrays):
        graph = engine._graph
        is_fused = graph.is_quantized and graph.outputs == ["y"] and graph.inputs == ["x"]
        return [output + offset if is_fused else output for output in original_run(engine, arrays)]

    monkeypatch.setattr(OnnxRuntime, "run", run_with_fusion_bug)
    save_float_model("a.onnx", [1, 4096], [("Abs", "x", "t"), ("Neg", "t", "y")])
    nodes = [("Abs", "x", "t"), *build_qdq_nodes("t", "d", "step"), ("Neg", "d", "y")]
    save_float_model("b.onnx", [1, 4096], nodes, {"step": F32(step)})
    np.save("x.npy", np.linspace([-1], [1], 4096, dtype=F32, axis=1))
    assert diff_in_process("a.onnx", "b.onnx", load=Path("x.npy")).status == expected_status
