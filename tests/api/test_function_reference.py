"""`nnpkg_run.diff` with a Python function as the reference."""

import os

import numpy as np
import pytest

import nnpkg_run
from tests.harness import (
    build_crashing_model,
    build_flat_identity_model,
    build_image_identity_model,
    build_sum_and_difference_model,
    build_unary_model,
    list_temporary_files,
)

DEFAULT_SAMPLE_COUNT = 8


def test_function_runs_in_calling_process_with_model_layout():
    calls = []

    def record_call(image):
        calls.append((os.getpid(), image.shape))
        return image

    assert nnpkg_run.diff(record_call, build_image_identity_model((1, 3, 4, 5)))
    assert calls == [(os.getpid(), (1, 3, 4, 5))] * DEFAULT_SAMPLE_COUNT


def test_function_outputs_are_not_transposed_for_ambiguous_shape():
    model_path = build_image_identity_model((1, 3, 3, 3))
    assert nnpkg_run.diff(lambda image: image, model_path)
    assert nnpkg_run.diff(lambda image: image.swapaxes(2, 3), model_path).status == "mismatch"


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda a, b: (a + b, a - b), id="tuple"),
        pytest.param(lambda a, b: [(a + b).tolist(), np.float64(a - b)], id="list"),
        pytest.param(lambda a, b: {"difference": a - b, "sum": a + b}, id="dict"),
        pytest.param(lambda a, b: (None, (a + b, {"x": a - b})), id="nested"),
    ],
)
def test_function_may_return_outputs_in_any_container(function):
    assert nnpkg_run.diff(function, build_sum_and_difference_model(), samples=2)


def test_output_missing_from_function_is_reported():
    result = nnpkg_run.diff(lambda a, b: a + b, build_sum_and_difference_model())
    assert "the reference has no such tensor" in str(result)


def test_mismatch_in_last_sample_fails():
    last_index = DEFAULT_SAMPLE_COUNT - 1
    gains = iter([1] * last_index + [1.01])
    result = nnpkg_run.diff(lambda x: next(gains) * x, build_unary_model(), json="out.json")
    assert result.as_json()["comparison"]["tensors"][0]["worst_sample"]["sample"] == last_index
    assert not result


def test_function_receives_dequantized_inputs():
    model_path = build_flat_identity_model(np.int8, (2, 3), 0.1, 0)
    assert nnpkg_run.diff(lambda x: np.clip(x, -13, 13), model_path)


@pytest.fixture
def temporary_files_are_removed(monkeypatch, tmp_path):
    """Fail the test if it leaves a temporary file."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    yield
    assert list_temporary_files(tmp_path) == []


@pytest.mark.usefixtures("temporary_files_are_removed")
def test_exception_in_function_propagates_to_caller():
    with pytest.raises(ZeroDivisionError):
        nnpkg_run.diff(lambda x: 1 / 0, build_unary_model())


@pytest.mark.usefixtures("temporary_files_are_removed")
def test_engine_crash_raises_model_error():
    with pytest.raises(nnpkg_run.ModelError, match="crashed"):
        nnpkg_run.diff(lambda x: x, build_crashing_model())


@pytest.mark.usefixtures("temporary_files_are_removed")
def test_function_as_target_is_rejected():
    with pytest.raises(nnpkg_run.UsageError, match="comes first"):
        nnpkg_run.diff(build_unary_model(), lambda x: x)
