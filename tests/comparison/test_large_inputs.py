"""Comparisons of many samples, many tensors and large tensors, which take batched or blockwise code paths."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnpkg_run
from nnpkg_run import Tensors
from nnpkg_run.comparison.comparator import Comparator
from nnpkg_run.comparison.tolerance import ToleranceSpec
from testdata.builders import compute_softmax
from tests.harness import F32, build_unary_model, run_cli, run_cli_json

# Each converts normally distributed values to one type of model output.
OUTPUT_CONVERTERS = {
    "real": F32,
    "probabilities": lambda values: F32(compute_softmax(4 * values)),
    "relu": lambda values: F32(np.maximum(values, 0)),
    "tiny": lambda values: F32(values * 1e-9),
    "quantized": lambda values: np.int8(np.rint(20 * values)),
    "ids": lambda values: np.int64(np.rint(values)) + 2**60,
}
TOLERANCES = [{}, {"atol": 1e-4}, {"min_snr": 60}, {"min_cosine": 0.999999}, {"min_top1": 0.97}, {"steps": 1}]


def get_exact_fields(result):
    statistics = result.statistics
    return {
        "ok": result.ok,
        "mismatch_count": result.mismatch_count,
        "suggested_flags": result.suggested_flags,
        "max_absolute": vars(statistics.max_absolute),
        "top1_agreement": statistics.top1_agreement,
        "top_k_match_count": statistics.top_k_match_count,
    }


def get_float_metrics(result):
    statistics = result.statistics
    return [statistics.snr, statistics.cosine, result.min_snr, result.min_cosine, statistics.required_atol]


@settings(max_examples=300)
@given(
    output_type=st.sampled_from(list(OUTPUT_CONVERTERS)),
    tolerance=st.sampled_from(TOLERANCES),
    noise=st.sampled_from([0, 1e-6, 1e-4]),
    fault=st.sampled_from([0, 5e-4, 2e-3, 0.02, 1, np.nan]),
    faulty_sample=st.integers(0, 39),
)
def test_batched_comparison_equals_sequential_comparison(output_type, tolerance, noise, fault, faulty_sample):
    rng = np.random.default_rng(faulty_sample)
    expected = rng.normal(size=(40, 1, 12))
    actual = expected + noise * rng.normal(size=expected.shape)
    if output_type in ("quantized", "ids"):
        fault = np.nan_to_num(fault)
    actual[faulty_sample, 0, expected[faulty_sample].argmin()] += fault
    convert_output = OUTPUT_CONVERTERS[output_type]
    actual_samples = [Tensors.from_values({"y": sample}) for sample in convert_output(actual)]
    expected_samples = [Tensors.from_values({"y": sample}) for sample in convert_output(expected)]

    sequential = Comparator(ToleranceSpec(**tolerance))
    for actual_sample, expected_sample in zip(actual_samples, expected_samples):
        sequential.add_sample(actual_sample, expected_sample)
    batched = Comparator(ToleranceSpec(**tolerance))
    batched.add_samples(actual_samples, expected_samples)

    (sequential_result,) = sequential.result.tensors
    (batched_result,) = batched.result.tensors
    assert get_exact_fields(batched_result) == get_exact_fields(sequential_result)
    assert get_float_metrics(batched_result) == pytest.approx(get_float_metrics(sequential_result), rel=1e-4)


def test_many_samples_keep_their_order_and_their_numbers_in_errors():
    samples = np.arange(1500 * 3, dtype=F32).reshape(1500, 1, 3)
    nnpkg_run.dump("in.h5", ({"x": sample} for sample in samples))
    run_cli(build_unary_model("Neg", shape=(1, 3)), "--load", "in.h5", "--dump", "out.h5")
    with h5py.File("out.h5") as file:
        assert np.array_equal([file[f"value/{index}/0"] for index in range(1500)], -samples)

    samples[1234, 0, 2] *= 1.01
    nnpkg_run.dump("bad.h5", ({"x": sample} for sample in samples))
    assert "at [0,2] of sample 1234" in run_cli("diff", "in.h5", "bad.h5", code=1)

    with h5py.File("in.h5", "r+") as file:
        file["value/1400/1"] = 0
    assert "sample 1400 has 2 tensors" in run_cli("m.onnx", "--load", "in.h5", code=2)


def test_metrics_cover_all_blocks_of_large_tensor():
    expected = np.random.default_rng(0).random((3, 2000, 3000), F32) + 1
    expected[2, 0, :5] = 3.5
    actual = expected.copy()
    actual[0, 5, 6] += 1
    actual[2, 1999, 7] += 3
    nnpkg_run.dump("a.h5", [expected])
    nnpkg_run.dump("b.h5", [actual])
    (result,) = run_cli_json("diff", "a.h5", "b.h5", code=1)["comparison"]["tensors"]
    assert result["mismatch_count"] == 2
    assert result["max_abs_error_at"]["index"] == [2, 1999, 7]
    assert result["size"] == expected.size
    assert result["top_k_match"] == 0.8
    assert result["mse"] == pytest.approx(10 / expected.size)


def test_swapped_outputs_are_detected_among_many_failures():
    arrays = np.random.default_rng(0).normal(size=(50, 9))
    expected = {str(index): array for index, array in enumerate(arrays)}
    actual = {name: array + 5 * array**2 for name, array in expected.items()}
    actual["7"] = expected["31"]
    actual["31"] = expected["7"]
    causes = {result.name: result.cause for result in nnpkg_run.compare(actual, expected).tensors if result.cause}
    assert causes.keys() == {"7", "31"}
    assert "'31' holds" in causes["7"]
