"""Element types, and their equivalents in numpy, ONNX and tflite."""

import importlib
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

_BFLOAT16_MAX = 3.38e38  # rounded down; np.finfo does not support bfloat16


class DType(Enum):
    """An element type, named as in the onert runtime where that has the type.

    numpy accepts a member as a dtype, through the `dtype` attribute.
    """

    # numpy type, ONNX TensorProto.DataType, tflite TensorType, is quantized
    FLOAT32 = ("float32", 1, 0, False)
    FLOAT16 = ("float16", 10, 1, False)
    BFLOAT16 = ("bfloat16", 16, 18, False)
    FLOAT64 = ("float64", 11, 10, False)
    INT8 = ("int8", 3, 9, False)
    INT16 = ("int16", 5, 7, False)
    INT32 = ("int32", 6, 2, False)
    INT64 = ("int64", 7, 4, False)
    UINT8 = ("uint8", 2, 3, False)
    UINT16 = ("uint16", 4, 16, False)
    UINT32 = ("uint32", 12, 15, False)
    UINT64 = ("uint64", 13, 12, False)
    BOOL = ("bool", 9, 6, False)
    STRING = ("object", 8, 5, False)
    QUANT8_ASYMM = ("uint8", 2, 3, True)
    QUANT8_ASYMM_SIGNED = ("int8", 3, 9, True)
    QUANT16_SYMM_SIGNED = ("int16", 5, 7, True)
    QUANT16_ASYMM = ("uint16", 4, 16, True)

    def __init__(self, numpy_name: str, onnx_type: int, tflite_type: int, is_quantized: bool) -> None:
        # numpy has no bfloat16 until ml_dtypes is imported. float16 has the kind and item size that it needs here.
        builtin_dtype = np.dtype("float16" if numpy_name == "bfloat16" else numpy_name)
        self._numpy_name = numpy_name
        self.kind: str = builtin_dtype.kind
        self.itemsize = builtin_dtype.itemsize
        self.onnx = onnx_type
        self.tflite = tflite_type
        self.is_quantized = is_quantized

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The numpy type."""
        if self is DType.BFLOAT16:
            importlib.import_module("ml_dtypes")  # registers the type with numpy; deferred because few models use it
        return np.dtype(self._numpy_name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"DType.{self.name}"

    @property
    def limits(self) -> tuple[float, float]:
        """The minimum and maximum finite values. They are 0 and 1 for bools and strings."""
        if self is DType.BFLOAT16:
            return -_BFLOAT16_MAX, _BFLOAT16_MAX
        if self.kind == "f":
            return float(np.finfo(self.dtype).min), float(np.finfo(self.dtype).max)
        if self.kind in "iu":
            return np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        return 0, 1

    def as_quantized(self) -> DType:
        """Return the quantized member with the same numpy type, or this member if there is none, as for INT32."""
        return next((member for member in DType if member.is_quantized and member.dtype == self.dtype), self)


_UNQUANTIZED_TYPES = [member for member in DType if not member.is_quantized]
BY_ONNX = {member.onnx: member for member in _UNQUANTIZED_TYPES}
BY_TFLITE = {member.tflite: member for member in _UNQUANTIZED_TYPES}
_BY_NUMPY = {member.dtype: member for member in _UNQUANTIZED_TYPES if member is not DType.BFLOAT16}


def is_float(dtype: np.dtype[Any]) -> bool:
    """Return True for numpy's float types and for bfloat16, whose numpy kind is "V" (void) and not "f"."""
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name == "bfloat16")


def upcast_bfloat16(array: Array) -> Array:
    """Return a bfloat16 `array` as float32, which is lossless. Return any other array unchanged."""
    return array.astype(np.float32) if array.dtype.kind == "V" else array


def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    """Return the unquantized DType for `dtype`, in either byte order, or None if it is unsupported."""
    if dtype.kind == "V":
        return DType.BFLOAT16 if is_float(dtype) else None
    if dtype.kind in "SUT":  # bytes, fixed-width Unicode and variable-width strings
        return DType.STRING
    return _BY_NUMPY.get(dtype.newbyteorder("="))
