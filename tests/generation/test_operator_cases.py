"""Input generation and shape propagation on real models, and on the operator test cases of the onnx package."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnpkg_run import InferenceError, Session
from nnpkg_run.generation.shapes.operators import SHAPE_RULES
from nnpkg_run.generation.shapes.propagation import ShapePropagation
from tests.harness import run_cli
from tests.operator_cases import write_cases


class SizeComparison(NamedTuple):
    path: Path
    op: str
    propagated: int
    actual: int


def are_first_attempts_valid(path):
    """Return True if the model accepts the first attempt at each of three samples, and its outputs are finite."""
    session = Session(path, threads=1)
    try:
        samples = [session.run(session.random_inputs(sample=sample)) for sample in range(3)]
    except InferenceError:
        return False
    return all(np.isfinite(array).all() for outputs in samples for array in outputs.arrays if array.dtype.kind == "f")


def iter_size_comparisons(path):
    """Yield each dimension that a shape rule computes for the model's tensors, with the size that the engine gives."""
    session = Session(path, layout="model", threads=1)
    graph = session.pipeline.graphs[0]
    inputs = session.random_inputs(sample=1)
    input_shapes = {tensor_id: list(array.shape) for tensor_id, array in zip(graph.inputs, inputs.arrays)}
    propagated_shapes = ShapePropagation(graph, input_shapes).shapes
    layers = session.layers(inputs)
    activations = dict(zip(layers, layers.arrays))
    for tensor_id in graph.list_layers():
        node = graph.producers[tensor_id]
        name = graph.get_value(tensor_id).name
        propagated_shape = propagated_shapes.get(tensor_id)
        if propagated_shape is None or node.qualified_op not in SHAPE_RULES or name not in activations:
            continue
        assert len(propagated_shape) == activations[name].ndim, (path, node)
        for propagated, actual in zip(propagated_shape, activations[name].shape):
            if isinstance(propagated, int):
                yield SizeComparison(path, node.op, propagated, actual)


def assert_propagated_sizes_match(paths, min_count):
    comparisons = [comparison for path in paths for comparison in iter_size_comparisons(path)]
    assert [comparison for comparison in comparisons if comparison.propagated != comparison.actual] == []
    assert len(comparisons) > min_count


def test_propagated_sizes_match_engine_on_real_models(models):
    exports = models.parent / "exports"
    paths = [*exports.glob("*/*.onnx"), *exports.glob("*/*.tflite"), *(models / "mlperf-tiny").glob("*.tflite")]
    assert_propagated_sizes_match(paths, min_count=5000)


def test_onnx_operator_cases_pass_with_goldens_and_with_generated_inputs():
    paths = write_cases(Path("cases"))
    assert len(paths) > 900
    assert f"{len(paths)} with goldens, seed 1: {len(paths)} pass" in run_cli("test", "cases")
    # Only first attempts count, so that a retry cannot hide a missing rule.
    assert [path.parent.name for path in paths if not are_first_attempts_valid(path)] == []
    assert_propagated_sizes_match(paths, min_count=1000)
    for path in paths:
        shutil.rmtree(path.parent / "test_data_set_0")
    assert f"0 with goldens, seed 1: {len(paths)} pass" in run_cli("test", "cases", "--samples", 3)
