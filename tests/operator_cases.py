"""Writes the operator test cases of the onnx package to disk, as model directories with inputs and goldens."""

import os
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime


def _to_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _is_close(actual, expected):
    """Apply nnpkg_run's default tolerance, implemented independently with numpy."""
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    rtol = 1e-2 if expected.dtype == np.float16 else 1e-3
    max_magnitude = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    atol = rtol * min(1, max_magnitude)
    return np.allclose(actual.astype(float), expected.astype(float), rtol, atol, equal_nan=True)


def _is_passed_by_onnxruntime(model, inputs, expected_outputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        actual_outputs = session.run(None, {value.name: array for value, array in zip(model.graph.input, inputs)})
    except Exception:
        return False
    return all(map(_is_close, actual_outputs, expected_outputs))


def _save_tensors(directory, role, value_infos, arrays):
    for index, (value_info, array) in enumerate(zip(value_infos, arrays)):
        onnx.save_tensor(numpy_helper.from_array(array, value_info.name), directory / f"{role}_{index}.pb")


def write_cases(directory):
    """Write each case that has only tensor inputs and outputs, and that onnxruntime passes. Return the model paths."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    model_paths = []
    for case in cases:
        graph = case.model.graph
        has_only_tensors = all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output))
        if "_expanded" in case.name or not has_only_tensors:
            continue
        input_values, output_values = case.data_sets[0]
        inputs = [_to_array(value) for value in input_values]
        outputs = [_to_array(value) for value in output_values]
        if not _is_passed_by_onnxruntime(case.model, inputs, outputs):
            continue
        model_path = directory / case.name / "model.onnx"
        data_directory = model_path.parent / "test_data_set_0"
        data_directory.mkdir(parents=True)
        onnx.save(case.model, model_path)
        _save_tensors(data_directory, "input", graph.input, inputs)
        _save_tensors(data_directory, "output", graph.output, outputs)
        model_paths.append(model_path)
    return model_paths
