import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnpkg_run import Quantization, UsageError, dequantize, quantize

QUANTIZED_DTYPES = st.sampled_from(["uint8", "int8", "int16", "uint16"])
ROUNDING_MODES = ["away", "even", "truncate"]


def quantize_exactly(value, scale, zero_point, dtype, rounding):
    """Quantize one value with rational arithmetic, as an independent reference."""
    scaled = Fraction(value) / Fraction(scale)
    if rounding == "away":
        sign = 1 if scaled > 0 else -1
        quantized = sign * math.floor(abs(scaled) + Fraction(1, 2)) + zero_point
    elif rounding == "even":
        quantized = round(scaled) + zero_point
    else:
        quantized = math.trunc(scaled + zero_point)
    limits = np.iinfo(dtype)
    return min(max(quantized, limits.min), limits.max)


@given(
    numerators=st.lists(st.integers(-(2**18), 2**18), min_size=1),
    source_dtype=st.sampled_from(["float32", "float64", "int32", "int64"]),
    scale=st.sampled_from([0.25, 2.0, 8.0]),
    zero_point=st.integers(0, 100),
    dtype=QUANTIZED_DTYPES,
    rounding=st.sampled_from(ROUNDING_MODES),
)
def test_quantize_matches_exact_arithmetic(numerators, source_dtype, scale, zero_point, dtype, rounding):
    values = (np.array(numerators) / 8).astype(source_dtype)
    actual = quantize(values, Quantization(scale, zero_point), dtype, rounding)
    assert actual.dtype == dtype
    assert actual.tolist() == [quantize_exactly(value, scale, zero_point, dtype, rounding) for value in values.tolist()]


@given(dtype=QUANTIZED_DTYPES, scale=st.floats(1e-6, 1e3), zero_point=st.integers(0, 100))
def test_quantize_inverts_dequantize_for_every_quantized_value(dtype, scale, zero_point):
    expected = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)
    quantization = Quantization(float(np.float32(scale)), zero_point)
    actual = quantize(dequantize(expected, quantization), quantization, dtype)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("away", [8, 9, 10, 11, 13]), ("even", [8, 10, 10, 10, 12]), ("truncate", [8, 9, 10, 10, 12])],
)
def test_rounding_modes_differ_on_ties(rounding, expected):
    values = np.float32([-1.5, -0.5, 0.49999997, 0.5, 2.5])
    assert quantize(values, Quantization(1.0, 10), "int8", rounding).tolist() == expected


def test_per_axis_parameters_apply_to_array_of_several_blocks():
    quantization = Quantization((0.5, 2.0, 4.0), (0, 1, -2), axis=1)
    quantized = np.random.default_rng(0).integers(-128, 128, (2, 3, 70000), np.int8)
    real_values = (quantized - np.array([[0], [1], [-2]])) * np.array([[0.5], [2], [4]])
    np.testing.assert_array_equal(dequantize(quantized, quantization), real_values)
    np.testing.assert_array_equal(quantize(real_values, quantization, "int8"), quantized)


def test_quantize_clips_infinities():
    assert quantize([np.inf, -np.inf, 1e300], Quantization(1e-30), "int8").tolist() == [127, -128, 127]


def test_quantize_rejects_nan():
    with pytest.raises(UsageError, match="NaN"):
        quantize([np.nan], Quantization(1.0), "int8")
