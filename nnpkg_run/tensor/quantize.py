"""Quantize real values to integers, and dequantize them."""

from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..errors import UsageError
from .blocks import iter_blocks
from .dtypes import Array
from .info import Quantization, StaticShape, format_shape

# Adding exactly 0.5 would be wrong for the float just below 0.5, because the sum itself rounds up to 1.
_JUST_BELOW_HALF = np.nextafter(0.5, 0)


class RoundingMode(StrEnum):
    """How `value / scale` becomes an integer."""

    AWAY = "away"  # to nearest, with ties away from zero, as in tflite
    EVEN = "even"  # to nearest, with ties to even, as in ONNX
    TRUNCATE = "truncate"  # toward zero, after adding the zero point, as in trix-engine (Samsung's NPU library)


def broadcast_parameters(quantization: Quantization, shape: StaticShape) -> tuple[Array, Array]:
    """Return the scale and the zero point of each element of a tensor of `shape`, as float64 broadcast views."""
    scale = np.asarray(quantization.scale, np.float64)
    zero_point = np.asarray(quantization.zero_point, np.float64)
    axis = quantization.axis
    if axis is not None:
        rank = len(shape)
        if not -rank <= axis < rank or shape[axis] != scale.size:
            raise UsageError(f"{quantization} do not fit the shape {format_shape(shape)}")
        trailing_axis_count = rank - 1 - axis % rank
        parameter_shape = (-1,) + (1,) * trailing_axis_count
        scale = scale.reshape(parameter_shape)
        zero_point = zero_point.reshape(parameter_shape)
    return np.broadcast_to(scale, shape), np.broadcast_to(zero_point, shape)


def quantize(values: ArrayLike, quantization: Quantization, dtype: DTypeLike, rounding: str | None = None) -> Array:
    """Return the real `values` quantized to the integer type `dtype`, and clipped to its range.

    `rounding` is "away", "even" or "truncate". The default is `quantization.rounding`.
    """
    quantized, _ = quantize_and_count_clipped(np.asarray(values), quantization, np.dtype(dtype), rounding)
    return quantized


def quantize_and_count_clipped(
    values: Array, quantization: Quantization, dtype: np.dtype[Any], rounding: str | None
) -> tuple[Array, int]:
    """Return the result of `quantize`, and the number of values that were clipped."""
    rounding = rounding or quantization.rounding
    if rounding not in RoundingMode:
        raise UsageError(f"unknown rounding {rounding!r}", f"use one of {', '.join(RoundingMode)}")
    scales, zero_points = broadcast_parameters(quantization, values.shape)
    limits = np.iinfo(dtype)
    # The precision of the division decides which values are ties. The engines divide float32 values in float32, except
    # trix-engine, which truncates in float64. float32 also has too few digits for integers of more than 16 bits.
    fits_float32 = values.dtype.kind == "f" and values.itemsize <= 4 and dtype.itemsize <= 2
    division_dtype = np.float32 if fits_float32 and rounding != RoundingMode.TRUNCATE else np.float64

    quantized = np.empty(values.shape, dtype)
    clipped_count = 0
    with np.errstate(over="ignore"):
        for block in iter_blocks(values.shape):
            scaled = np.asarray(np.divide(values[block], scales[block], dtype=division_dtype), np.float64)
            if np.isnan(scaled).any():
                raise UsageError("NaN cannot be quantized")
            if rounding == RoundingMode.EVEN:
                scaled = np.rint(scaled)
            elif rounding == RoundingMode.AWAY:
                scaled = np.trunc(scaled + np.copysign(_JUST_BELOW_HALF, scaled))
            unclipped = np.trunc(scaled + zero_points[block])
            clipped = np.clip(unclipped, limits.min, limits.max)
            quantized[block] = clipped
            clipped_count += int(np.count_nonzero(clipped != unclipped))
    return quantized, clipped_count


def dequantize(codes: ArrayLike, quantization: Quantization) -> Array:
    """Return the float32 real values of the quantized integers `codes`."""
    quantized = np.asarray(codes)
    scales, zero_points = broadcast_parameters(quantization, quantized.shape)
    values = np.empty(quantized.shape, np.float32)
    for block in iter_blocks(quantized.shape):
        values[block] = (quantized[block] - zero_points[block]) * scales[block]
    return values
