"""Convert data to the layout and element type of a model's tensor.

Data from files, from Python callers and from the previous model of a pipeline all goes through `Converter`.
Real values are the numbers that a tensor represents: floats, or the result of dequantizing. Quantized values are the
integers that a quantized tensor stores. A type category is one of floats, integers (with bool), and strings.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import UsageError
from .dtypes import Array, DType, is_float, upcast_bfloat16
from .info import TensorInfo, are_shapes_compatible, format_shape
from .layout import NCHW, NHWC, OTHER_LAYOUT, find_transposition, transpose_array, transpose_info
from .quantize import dequantize, quantize_and_count_clipped
from .tensors import Tensors, create_tensor_info, is_absent, make_absent_value, to_native_array


@dataclass(eq=False)
class Converter:
    """Converts arrays for target tensors, and records the conversions that the user should know about.

    Attributes:
        quantize: Treat data without quantization parameters as real values, and quantize it for a quantized target.
        keep_values: Preserve real values between two models: quantize, dequantize, requantize and cast floats as
            needed. Integers without quantization parameters are still treated as quantized values.
        rounding: The rounding mode for quantization. None selects that of the target's model format.
        assumed_layout: The layout of image data that does not record one.
        force_float: Accept floats for a target of any numeric type.
        can_resize: Whether `--shape_run h5` would resize the target to the data. It only selects a hint.
        notes: The messages for the report, as an ordered set.
        clipped: The number of values that quantization clipped, by target name.
    """

    quantize: bool = False
    preserves_real_values: bool = False
    rounding: str | None = None
    assumed_layout: str | None = None
    force_float: bool = False
    can_resize: bool = False
    notes: dict[str, None] = field(default_factory=dict)
    clipped_counts: Counter[str] = field(default_factory=Counter)

    def __call__(
        self, array: Array, source: TensorInfo, target: TensorInfo, target_label: str, source_label: str
    ) -> Array:
        """Return `array`, whose metadata is `source`, in the layout and element type of `target`.

        The labels name the tensor and the data in messages. Raise UsageError if the data does not fit.
        """
        if is_absent(array, target):
            return make_absent_value(target)
        if array.ndim == 4 and source.layout != target.layout:
            array, source = self._convert_layout(array, source, target, target_label, source_label)
        if not are_shapes_compatible(array.shape, target.shape):
            message = f"{target_label} takes {target}, but {source_label} has shape {format_shape(array.shape)}"
            hint = "data is never reshaped; save it in the model's shape"
            if self.can_resize and array.size and array.ndim == len(target.shape or ()):
                hint += ", or pass --shape_run h5 to resize the input to the data"
            raise UsageError(message, hint)
        return self._convert_dtype(to_native_array(array, source_label), source, target, target_label, source_label)

    def add_note(self, text: str) -> None:
        self.notes[text] = None

    def get_clipping_notes(self) -> list[str]:
        return [
            f"values clipped to the range of {name!r}: {count}" for name, count in self.clipped_counts.items() if count
        ]

    def _convert_layout(
        self, array: Array, source: TensorInfo, target: TensorInfo, target_label: str, source_label: str
    ) -> tuple[Array, TensorInfo]:
        """Return the 4-D `array` and its metadata, transposed if `target` has the other image layout."""
        source = replace(source, shape=array.shape)
        layout = find_transposition(source, target, self.assumed_layout, source_label)
        if layout:
            self.add_note(f"the data for {target_label} is {OTHER_LAYOUT[layout]}, and was transposed to {layout}")
            return transpose_array(array, layout), transpose_info(source, layout)
        if not source.layout and not self.assumed_layout:
            self.add_note(f"the data for {target_label} is taken as {target.layout}, based on its shape")
        return array, source

    def _convert_dtype(
        self, array: Array, source: TensorInfo, target: TensorInfo, target_label: str, source_label: str
    ) -> Array:
        """Return `array` in the element type of `target`, by quantizing or by casting it."""
        if array.dtype != target.dtype.dtype and is_float(array.dtype):
            array = upcast_bfloat16(array)
        has_real_values = (self.quantize and not source.quantization) or (
            self.preserves_real_values and array.dtype.kind == "f"
        )
        if source.quantization and source.quantization != target.quantization:
            if self.preserves_real_values and _is_float_or_quantized(target):
                array = dequantize(array, source.quantization)
                has_real_values = True
            elif target.quantization:
                self.add_note(
                    f"{target_label} has {target.quantization}, but its data was quantized with {source.quantization}"
                )
        if target.quantization and has_real_values and array.dtype.kind != "O":
            try:
                quantized, clipped_count = quantize_and_count_clipped(
                    array, target.quantization, target.dtype.dtype, self.rounding
                )
            except UsageError as error:
                raise UsageError(f"cannot convert {source_label} for {target_label}: {error.message}") from error
            self.clipped_counts[target.name] += clipped_count
            return quantized
        return self._cast_array(array, source, target, target_label, source_label)

    def _cast_array(
        self, array: Array, source: TensorInfo, target: TensorInfo, target_label: str, source_label: str
    ) -> Array:
        """Return `array` cast to the element type of `target`. Raise UsageError if that cast is not allowed."""
        dtype = target.dtype.dtype
        if self.preserves_real_values and array.dtype.kind == target.dtype.kind == "f":
            return array.astype(dtype, copy=False)
        if self.force_float and array.dtype.kind == "f" and target.dtype is not DType.STRING:
            result = _cast_floats(array, dtype)
            if result is None:
                raise UsageError(
                    f"{target_label} takes {target}, but {source_label} has values that {target.dtype} cannot hold"
                )
            return result
        result = cast_losslessly(array, dtype)
        if result is not None:
            return result

        actual_type = "strings" if array.dtype == object else array.dtype
        message = f"{target_label} takes {target}, but {source_label} is {actual_type}"
        if target.quantization and array.dtype.kind == "f":
            raise UsageError(message, f"pass --quantize-input to convert it with {target.quantization}")
        if _are_same_category(array.dtype, dtype):
            raise UsageError(f"{message}, with values that {dtype} cannot hold")
        if source.is_integer:
            raise UsageError(message, "it was dumped with --force-float, so pass that again")
        raise UsageError(
            message, "data is never cast between floats, integers and strings; save it in the model's dtype"
        )


def _is_float_or_quantized(info: TensorInfo) -> bool:
    return info.quantization is not None or info.dtype.kind == "f"


def _are_same_category(first: np.dtype[Any], second: np.dtype[Any]) -> bool:
    """Return True if both types are floats, both are integers or bool, or both are strings."""
    if is_float(first) or is_float(second):
        return is_float(first) and is_float(second)
    return first.kind == second.kind or (first.kind in "iub" and second.kind in "iub")


def is_convertible(first: TensorInfo, second: TensorInfo) -> bool:
    """Return True if both tensors are float or quantized, or if their types are in the same category."""
    if _is_float_or_quantized(first) and _is_float_or_quantized(second):
        return True
    return _are_same_category(first.dtype.dtype, second.dtype.dtype)


def cast_losslessly(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """Return `array` as `dtype`, or None if `dtype` is in another type category or a value would change.

    float64, the default type of Python and numpy, is the exception: it may be rounded, but must not overflow.
    """
    if array.dtype == dtype:
        return array
    if not _are_same_category(array.dtype, dtype):
        return None
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    if array.dtype == np.float64:
        is_preserved = np.array_equal(np.isinf(upcast_bfloat16(result)), np.isinf(array))
    else:
        is_preserved = np.array_equal(upcast_bfloat16(result), array, equal_nan=is_float(dtype))
    return result if is_preserved else None


def _cast_floats(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """Return the float `array` as `dtype`, or None if a value overflows or, for an integer `dtype`, is not integral."""
    if is_float(dtype):
        return cast_losslessly(array.astype(np.float64), dtype)
    with np.errstate(invalid="ignore"):
        result = array.astype(dtype)
    return result if np.array_equal(result, array) else None


def convert_inline_value(value: Any, target: TensorInfo, label: str) -> tuple[Array, TensorInfo]:
    """Return `value` as an array, with its metadata. `label` names the value in errors.

    Python numbers and lists have no dtype, so integers are accepted for a float `target`, and `[]` for any.
    """
    array = to_native_array(value, label)
    if not isinstance(value, np.ndarray | np.generic):
        if not array.size:
            array = array.astype(target.dtype.dtype)
        elif array.dtype.kind == "i" and target.dtype.kind == "f":
            array = array.astype(np.float64)
    return array, create_tensor_info(target.name, array)


def to_dequantized_info(info: TensorInfo) -> TensorInfo:
    """Return the metadata that the tensor has after dequantization."""
    return replace(info, dtype=DType.FLOAT32, quantization=None) if info.quantization else info


def dequantize_tensors(tensors: Tensors) -> Tensors:
    """Return `tensors` with each quantized tensor dequantized to float32."""
    infos = [to_dequantized_info(info) for info in tensors.declared]
    arrays = [
        dequantize(array, info.quantization) if info.quantization else array
        for info, array in zip(tensors.declared, tensors.arrays)
    ]
    return Tensors(infos, arrays, tensors.origin, tensors.has_names)


def to_model_layout(tensors: Tensors) -> Tensors:
    """Return `tensors` with each image that a session exposes as NHWC transposed back to the ONNX model's NCHW."""
    infos = list(tensors.declared)
    arrays = list(tensors.arrays)
    for index, info in enumerate(infos):
        if info.layout == NHWC:
            infos[index] = transpose_info(info, NCHW)
            arrays[index] = transpose_array(arrays[index], NCHW)
    return Tensors(infos, arrays, tensors.origin, tensors.has_names)


def to_float32_info(info: TensorInfo) -> TensorInfo:
    """Return the metadata that the tensor has under `--force-float`."""
    if info.dtype is DType.STRING:
        return info
    is_integer = info.is_integer or not _is_float_or_quantized(info)
    return replace(info, dtype=DType.FLOAT32, quantization=None, is_integer=is_integer)


def to_float32(tensors: Tensors, keep_quantized: bool = False) -> Tensors:
    """Return `tensors` with each numeric tensor as float32. `keep_quantized` leaves quantized tensors unchanged."""
    if not keep_quantized:
        tensors = dequantize_tensors(tensors)
    infos = [info if info.quantization else to_float32_info(info) for info in tensors.declared]
    with np.errstate(over="ignore"):
        arrays = [array.astype(info.dtype.dtype, copy=False) for info, array in zip(infos, tensors.arrays)]
    return Tensors(infos, arrays, tensors.origin, tensors.has_names)
