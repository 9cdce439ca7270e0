"""`nnpkg_run.compare`: its metrics, tolerances, mismatch causes and report."""

import numpy as np
import pytest

from nnpkg_run import DType, Quantization, TensorInfo, Tensors, UsageError, compare
from testdata.builders import compute_softmax

F32 = np.float32
IMAGE = np.random.default_rng(0).normal(size=(1, 6, 5, 4)).astype(F32)  # NHWC
CHANNELS_FIRST_IMAGE = IMAGE.transpose(0, 3, 1, 2)
LOGITS = np.random.default_rng(2).normal(size=(2, 1001))


def make_quantized_tensor(values, scale, zero_point=0, dtype=DType.QUANT8_ASYMM):
    array = np.array(values, dtype)
    return Tensors([TensorInfo("y", dtype, array.shape, Quantization(scale, zero_point))], [array])


def compare_as_json(actual, expected, **tolerance):
    """Return the JSON result of the first tensor."""
    return compare(actual, expected, **tolerance).as_json()["tensors"][0]


@pytest.mark.parametrize("scale", [1e-30, 1e-4, 1, 1e25])
@pytest.mark.parametrize("size", [50, 300_000])
def test_mismatch_count_and_metrics_match_numpy(scale, size):
    rng = np.random.default_rng(1)
    envelope = np.linspace(0.01, 1, size)  # puts the largest magnitude in a late block
    expected = (rng.normal(size=size) * envelope * scale).astype(F32)
    actual = (expected + rng.normal(size=size) * 2e-3 * scale).astype(F32)
    expected64 = expected.astype(np.float64)
    actual64 = actual.astype(np.float64)
    errors = np.abs(expected64 - actual64)
    magnitudes = np.abs(expected64)

    atol = 1e-3 * min(1, magnitudes.max())
    mismatch_count = np.sum(errors > atol + 1e-3 * magnitudes)
    assert compare_as_json(actual, expected, atol=atol)["mismatch_count"] == pytest.approx(mismatch_count, abs=1)

    expected_metrics = {
        "max_abs_error": errors.max(),
        "max_rel_error": (errors / magnitudes).max(),
        "mae": errors.mean(),
        "mse": (errors**2).mean(),
        "mape": 100 * (errors / magnitudes).mean(),
        "mpeir": errors.max() / np.ptp(expected64),
        "cosine": expected64 @ actual64 / np.linalg.norm(expected64) / np.linalg.norm(actual64),
        "snr": 10 * np.log10((expected64 @ expected64) / (errors @ errors)),
        "top_k_match": len(set(np.argsort(-expected64)[:5]) & set(np.argsort(-actual64)[:5])) / 5,
    }
    result = compare_as_json(actual, expected)
    assert {key: result[key] for key in expected_metrics} == pytest.approx(expected_metrics, rel=1e-4, abs=0)
    assert result["max_abs_error_at"]["index"] == (errors.argmax(),)


def test_default_tolerance_depends_on_magnitude_and_dtype():
    assert not compare(F32([0, 0]), F32([1e-5, 2e-5]))
    assert compare(F32([100.05, 5e-4]), F32([100, 0]))
    assert not compare(F32([1.005]), F32([1]))
    assert compare(np.float16([1.005]), np.float16([1]))


def test_suggested_atol_is_smallest_that_passes():
    actual = IMAGE + F32(0.0123) * (IMAGE > 1)
    atol = float(compare_as_json(actual, IMAGE)["would_pass"].removeprefix("--atol "))
    assert compare(actual, IMAGE, atol=atol)
    assert not compare(actual, IMAGE, atol=atol * 0.9)


def test_integers_are_compared_exactly_without_overflow():
    assert compare_as_json(np.int64([2**62 + 1]), np.int64([2**62]))["max_abs_error"] == 1
    assert compare_as_json(np.int64([-(2**63)]), np.int64([2**63 - 1]))["max_abs_error"] == 2**64 - 1
    assert compare_as_json(np.uint64([2**63 + 1]), np.int64([2**63 - 1]))["max_abs_error"] == 2
    assert compare_as_json(np.uint8([0]), np.uint8([255]), steps=1)["max_abs_error"] == 255
    assert not compare(np.int8([-1]), np.uint8([255]))
    assert not compare(np.int32([1000001]), np.int32([1000000]), atol=5, rtol=1)
    assert compare(np.array([True, False]), np.uint8([1, 0]))


def test_steps_applies_to_quantized_values_and_to_class_ids_only_by_name():
    assert compare(make_quantized_tensor([10, 11], 0.5), np.uint8([11, 10]), steps=1)
    assert compare_as_json(make_quantized_tensor([10], 0.5), np.uint8([13]), steps=1)["would_pass"] == "--steps 3"
    assert not compare({"y": np.int64([4])}, {"y": np.int64([5])}, steps=1)
    assert compare({"y": np.int64([4])}, {"y": np.int64([5])}, steps={"y": 1})


def test_quantized_values_are_dequantized_against_floats_and_other_scales():
    assert compare(make_quantized_tensor([130, 126], 0.5, 128), F32([1, -1]))
    signed = make_quantized_tensor([4], 0.25, 0, DType.QUANT8_ASYMM_SIGNED)
    assert compare(make_quantized_tensor([130], 0.5, 128), signed)
    assert not compare(make_quantized_tensor([4], 0.5), make_quantized_tensor([4], 0.25))
    assert not compare(make_quantized_tensor([2], 0.5), F32([1.4]), steps=0)
    assert compare(make_quantized_tensor([2], 0.5), F32([1.4]), steps=1)


@pytest.mark.parametrize("tolerance", [{}, {"atol": 1e30}, {"min_cosine": -1}, {"min_snr": -100}])
def test_nan_and_infinities_match_only_themselves(tolerance):
    values = F32([np.nan, np.inf, -np.inf, 1])
    assert compare(values, values)
    assert compare(np.roll(values, 1), values, **tolerance).mismatch_count == 4


def test_min_cosine_and_min_snr_replace_elementwise_test():
    noisy = IMAGE + np.roll(IMAGE, 1) * F32(0.03)  # an SNR of about 30 dB
    assert compare(noisy, IMAGE, min_snr=25)
    assert not compare(noisy, IMAGE, min_snr=35)
    assert compare(noisy, IMAGE, min_cosine=0.999)
    assert not compare(noisy, IMAGE, min_cosine=0.9999)
    assert not compare(IMAGE * 0, IMAGE, min_cosine=0.1)


def test_tolerance_can_be_set_by_tensor_name_or_index():
    actual = {"a": F32([1.1]), "b": F32([1.1])}
    expected = {"b": F32([1]), "a": F32([1])}
    assert [result.ok for result in compare(actual, expected, atol={"b": 0.2}).tensors] == [False, True]
    assert [result.ok for result in compare(actual, expected, atol={"*": 0.2, 1: 0}).tensors] == [True, False]
    with pytest.raises(UsageError, match="no output 'c'"):
        compare(actual, expected, atol={"c": 1})


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ({"a": F32([1])}, {"a": F32([1]), "b": F32([1])}, "missing"),
        ({"a": F32([1]), "b": F32([1])}, {"a": F32([1])}, "no such tensor"),
        ({"a": F32([1]), "b": F32([1])}, {"a": F32([1]), "c": F32([1])}, "missing"),
        (F32([[1]]), F32([1]), "its shape is 1x1"),
        (F32([1]), np.int32([1]), "its type is FLOAT32"),
        (np.array(["a"]), np.array(["b"]), "got 'a', expected 'b'"),
        ([F32([1]), F32([2, 3])], [F32([2, 3]), F32([1])], "swapped"),
    ],
)
def test_different_names_shapes_types_or_strings_fail(actual, expected, message):
    result = compare(actual, expected)
    assert not result.ok
    assert result.mismatch_count
    assert message in str(result)


@pytest.mark.parametrize(
    ("actual", "expected", "cause"),
    [
        ([IMAGE, -IMAGE], [-IMAGE, IMAGE], "outputs swapped"),
        (CHANNELS_FIRST_IMAGE, IMAGE, "different layout: the values are channels-first"),
        (CHANNELS_FIRST_IMAGE.reshape(IMAGE.shape), IMAGE, "different layout: the values are channels-first"),
        (IMAGE, CHANNELS_FIRST_IMAGE.reshape(IMAGE.shape), "different layout"),
        (CHANNELS_FIRST_IMAGE[0], IMAGE[0], "the values are channels-first (4x6x5)"),
        (IMAGE[0], CHANNELS_FIRST_IMAGE[0], "the values are channels-last (6x5x4)"),
        (IMAGE.byteswap(), IMAGE, "byte order"),
        (np.tile(IMAGE, (999, 1, 1, 1)) * 3, np.tile(IMAGE, (999, 1, 1, 1)), "constant factor of 3"),
        (IMAGE * 255, IMAGE, "constant factor of 255"),
        (IMAGE - F32(0.5), IMAGE, "constant offset of -0.5"),
        (IMAGE * 2 + 1, IMAGE, "factor of 2 and an offset of 1"),
        (np.uint8([128, 130, 135, 140]), np.int8([0, 2, 7, 12]), "offset of 128"),
        (make_quantized_tensor([3, 4, 9], 0.5), make_quantized_tensor([4, 4, 8], 0.5), "one quantization step"),
        (np.where(IMAGE > 1, F32("nan"), IMAGE), IMAGE, "NaN"),
    ],
)
def test_common_cause_is_reported(actual, expected, cause):
    result = compare_as_json(actual, expected)
    assert not result["ok"]
    assert cause in result["cause"]


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(np.maximum(IMAGE, 0), IMAGE), (np.where(IMAGE > 1, F32("nan"), IMAGE * IMAGE), IMAGE), (F32([1]), F32([2]))],
)
def test_cause_is_not_reported_unless_it_explains_every_error(actual, expected):
    result = compare_as_json(actual, expected)
    assert not result["ok"]
    assert result["cause"] is None


@pytest.mark.parametrize(
    ("dtype", "actual_scale", "expected_scale"),
    [(F32, 1, 1e-7), (F32, 1e7, 1), (F32, 1, 1e-25), (np.float64, 1e200, 1e200), (np.float64, 1e-200, 1e-200)],
)
@pytest.mark.parametrize("seed", range(4))
def test_cosine_is_scale_invariant(dtype, actual_scale, expected_scale, seed):
    direction, other_direction = np.random.default_rng(seed).normal(size=(2, 1000))
    actual = (direction * actual_scale).astype(dtype)
    unrelated = (other_direction * expected_scale).astype(dtype)
    parallel = (direction * expected_scale).astype(dtype)
    cosine = direction @ other_direction / np.linalg.norm(direction) / np.linalg.norm(other_direction)
    assert compare_as_json(actual, unrelated)["cosine"] == pytest.approx(cosine, abs=1e-5)
    assert not compare(actual, unrelated, min_cosine=0.99)
    assert compare(actual, parallel, min_cosine=0.99)
    assert not compare(actual, unrelated, min_snr=1)


@pytest.mark.parametrize(("setting", "threshold"), [("min_snr", 20), ("min_cosine", 0.9)])
def test_aggregate_threshold_applies_to_class_ids_and_bools_only_by_name(setting, threshold):
    expected_ids = np.arange(900, 1000)
    actual_ids = expected_ids + (expected_ids == 950)
    assert not compare({"y": actual_ids}, {"y": expected_ids}, **{setting: threshold})
    assert not compare(expected_ids > 900, expected_ids > 0, **{setting: threshold})
    assert compare({"y": actual_ids}, {"y": expected_ids}, **{setting: {"y": threshold}})


def test_cosine_and_snr_of_quantized_values_subtract_zero_point():
    def make_one_hot_scores(class_index):
        values = np.where(np.arange(1000) == class_index, 127, -128)
        return make_quantized_tensor(values, 1 / 256, -128, DType.INT8)

    result = compare_as_json(make_one_hot_scores(3), make_one_hot_scores(4))
    assert result["cosine"] == 0
    assert round(result["snr"]) == -3


@pytest.mark.parametrize(("atol", "passes"), [(None, True), (0.2, True), (0.01, False)])
def test_explicit_atol_applies_together_with_min_snr(atol, passes):
    actual = IMAGE + F32(0.1) * (IMAGE.max() == IMAGE)
    assert compare(actual, IMAGE, min_snr=30, atol=atol).ok is passes


def test_inapplicable_tolerance_is_reported():
    with pytest.raises(UsageError, match="--atol does not apply to 'y', which is INT64"):
        compare({"y": [1]}, {"y": [1]}, atol={"y": 1})
    assert "--steps applies to none" in str(compare(IMAGE, IMAGE, steps=1))


@pytest.mark.parametrize("arrays", [[], [np.empty((0, 4), F32)], [F32([np.nan] * 3), np.empty(0, int)]])
def test_comparison_of_only_empty_or_nan_tensors_fails(arrays):
    assert "nothing was compared" in str(compare(arrays, arrays))
    assert not compare(arrays, arrays)
    with_infinity = [*arrays, F32([np.inf])]
    assert compare(with_infinity, with_infinity)


@pytest.mark.parametrize("logit_scale", [2, 12])
@pytest.mark.parametrize("class_axis", [0, 1])
def test_softmax_tolerance_is_relative_to_each_probability(logit_scale, class_axis):
    def compute_probabilities(logits):
        return np.moveaxis(F32(compute_softmax(logits * logit_scale)), 1, class_axis)

    expected = compute_probabilities(LOGITS)
    assert compare(compute_probabilities(LOGITS * (1 + 1e-5 * LOGITS[::-1])), expected)
    assert compare(expected, expected.round(6))  # as read from a text file

    small_values_zeroed = np.where(expected < np.quantile(expected, 0.4), 0, expected)
    result = compare_as_json(small_values_zeroed, expected)
    assert result["mismatch_count"] == np.sum(small_values_zeroed != expected)
    assert result["cause"] is None


def test_sigmoid_tolerance_is_relative_to_each_probability():
    expected = F32(1 / (1 + np.exp(6 - 2 * LOGITS)))
    assert not compare(np.where(expected < 1e-4, 0, expected), expected)
    assert compare(expected + F32(1.5e-7), expected)


def test_cancellation_error_among_large_values_passes():
    rng = np.random.default_rng(3)
    expected = F32(rng.standard_t(4, size=(2016, 18)) * 2000)
    actual = expected + F32(rng.normal(size=expected.shape) * 2e-3)
    assert np.any(np.abs(actual - expected) > 1e-3 + 1e-3 * np.abs(expected))
    assert compare(actual, expected)


def test_large_values_do_not_loosen_tolerance_of_small_values():
    detections = F32(np.random.default_rng(4).random((300, 6)) * [640, 640, 640, 640, 1, 80])
    assert not compare(detections + F32([0, 0, 0, 0, 0.005, 0]), detections)
    masked_logits = F32(np.where(LOGITS > -1, -1e9, LOGITS))
    assert not compare(masked_logits + F32(0.01) * (masked_logits == masked_logits.max()), masked_logits)
    assert not compare(F32([1e9, 1.01]), F32([1e9, 1]))


def test_sparse_tensor_tolerates_only_rounding_error():
    expected = F32([0, 0, 0, 2e-5])
    assert compare(expected + F32(1.5e-7), expected)
    assert not compare(expected + F32(1e-5), expected)


@pytest.mark.parametrize("feature_axis", [1, 2])
def test_box_coordinates_do_not_loosen_float16_tolerance_of_scores(feature_axis):
    rng = np.random.default_rng(0)
    boxes = rng.uniform(0, 640, (1, 500, 4))
    scores = rng.uniform(0, 1, (1, 500, 4))
    expected = np.concatenate([boxes, scores], axis=2).swapaxes(2, feature_axis)
    assert compare(np.float16(expected), F32(expected))
    assert not compare(np.float16(np.where(expected < 1, 0, expected)), F32(expected))


def test_single_box_does_not_loosen_float16_tolerance_of_class_id():
    assert not compare(np.float16([[300, 400, 500, 600, 0.5, 8]]), F32([[300, 400, 500, 600, 0.5, 7]]))


@pytest.mark.parametrize(("error_count", "passes"), [(5, True), (100, False)])
def test_cancellation_allowance_is_limited_to_few_elements(error_count, passes):
    expected = np.tile(F32([900, 0.5, 800, 700]), 250) + np.arange(1000, dtype=F32) / 1e4
    small_value_indices = np.flatnonzero(expected < 1)
    actual = expected.copy()
    actual[small_value_indices[:error_count]] += 0.02
    assert compare(actual, expected).ok is passes


def test_report_shows_failing_elements_instead_of_largest_error():
    text = str(compare(F32([7.006, 0.005, np.nan, np.nan]), F32([7, 0.001, 1, np.nan])))
    assert "got nan, expected 1 at [2]" in text
    assert "expected 0.001 at [1]" in text
    assert "NaN on both sides: 1 of" in text


def test_table_has_top1_column_only_for_class_scores():
    def get_heading_line(array):
        return " ".join(str(compare(array, array)).splitlines()[0].split())

    assert get_heading_line(IMAGE) == "tensor result mismatches max error at cosine SNR dB"
    assert get_heading_line(LOGITS) == "tensor result mismatches max error at cosine SNR dB top-1"


def test_no_flags_are_suggested_if_no_min_snr_would_pass():
    comparison = compare(np.float32([1, 2, 3]), np.float32([0, 0, 0]), min_snr=40, min_cosine=0.9)
    assert comparison.as_json()["tensors"][0]["would_pass"] is None
