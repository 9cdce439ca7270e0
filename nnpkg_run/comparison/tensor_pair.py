"""An actual tensor and its expected tensor, converted to a common layout and a common unit.

Two tensors are compared as real values (floats, or dequantized values) if either is a float tensor or if their
quantization parameters differ. Otherwise their stored integers are compared.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from ..tensor.dtypes import Array, DType, upcast_bfloat16
from ..tensor.info import TensorInfo, format_shape
from ..tensor.layout import OTHER_LAYOUT, PERMUTATIONS, find_transposition, transpose_array, transpose_info
from ..tensor.quantize import broadcast_parameters
from .block_pair import BlockReader


@dataclass(eq=False)
class TensorData:
    """A tensor's declaration and its values. `array` may be a lazy array that reads from a file when it is indexed."""

    info: TensorInfo
    array: Array

    @property
    def concrete_info(self) -> TensorInfo:
        """`info` with the shape of `array`, since the declared shape may be dynamic."""
        return self.info if self.info.shape == self.array.shape else replace(self.info, shape=self.array.shape)

    @property
    def is_string(self) -> bool:
        return self.info.dtype.kind == "O"

    @property
    def is_quantized_per_axis(self) -> bool:
        return self.info.quantization is not None and self.info.quantization.axis is not None

    def make_block_reader(self, as_real: bool) -> BlockReader:
        """Return a function that reads one block of `array`, and dequantizes it if `as_real` is true."""
        array = self.array
        if self.info.dtype is DType.BFLOAT16:
            return lambda block: upcast_bfloat16(np.asarray(array[block]))
        if not as_real or not self.info.quantization:
            return array.__getitem__
        scales, zero_points = broadcast_parameters(self.info.quantization, array.shape)
        return lambda block: np.asarray((array[block] - zero_points[block]) * scales[block], np.float32)

    def transpose_to(self, layout: str) -> TensorData:
        return TensorData(transpose_info(self.concrete_info, layout), transpose_array(self.array, layout))


@dataclass(eq=False)
class TensorPair:
    actual: TensorData
    expected: TensorData
    note: str | None = None  # tells the user about a transposition, or about a layout that was assumed

    @property
    def compares_real_values(self) -> bool:
        """True if real values are compared, and False if the stored integers are."""
        actual = self.actual.info
        expected = self.expected.info
        if "f" in (actual.dtype.kind, expected.dtype.kind):
            return True
        return bool(actual.quantization and expected.quantization) and actual.quantization != expected.quantization

    @property
    def zero_point(self) -> float:
        """The compared value that represents a real zero. Per-axis zero points are averaged."""
        quantization = self.actual.info.quantization or self.expected.info.quantization
        if not quantization or self.compares_real_values:
            return 0
        return float(np.mean(quantization.zero_point))

    @property
    def problem(self) -> str | None:
        """The reason why the values cannot be compared, or None if they can."""
        actual_shape = self.actual.array.shape
        expected_shape = self.expected.array.shape
        if actual_shape != expected_shape:
            return f"its shape is {format_shape(actual_shape)}, and the reference's is {format_shape(expected_shape)}"
        actual_kinds = _get_comparable_kinds(self.actual.info, self.compares_real_values)
        expected_kinds = _get_comparable_kinds(self.expected.info, self.compares_real_values)
        if actual_kinds.isdisjoint(expected_kinds):
            return f"its type is {self.actual.info.dtype}, and the reference's is {self.expected.info.dtype}"
        return None

    def make_block_readers(self) -> tuple[BlockReader, BlockReader]:
        """Return the readers of the actual and of the expected tensor, which return values in the same unit."""
        as_real = self.compares_real_values
        return self.actual.make_block_reader(as_real), self.expected.make_block_reader(as_real)


def align_layouts(actual: TensorData, expected: TensorData, assumed_layout: str | None) -> TensorPair:
    """Return the pair of `actual` and `expected`, with one of them transposed if they are NHWC and NCHW images.

    The common layout is that of `actual`, unless only `expected` records one. `assumed_layout` is used for a tensor
    that records no layout and whose shape fits both.
    """
    if actual.array.ndim != 4 or expected.array.ndim != 4 or actual.info.layout == expected.info.layout:
        return TensorPair(actual, expected)

    if actual.info.layout not in PERMUTATIONS and expected.info.layout in PERMUTATIONS:
        label = f"the actual tensor {actual.info.name!r}"
        layout = find_transposition(actual.concrete_info, expected.concrete_info, assumed_layout, label)
        if layout:
            return TensorPair(actual.transpose_to(layout), expected, _describe_transposition(label, layout))
        return TensorPair(actual, expected)

    label = f"the reference for {actual.info.name!r}"
    layout = find_transposition(expected.concrete_info, actual.concrete_info, assumed_layout, label)
    if layout:
        return TensorPair(actual, expected.transpose_to(layout), _describe_transposition(label, layout))
    is_layout_inferred = actual.info.layout in PERMUTATIONS and not expected.info.layout and not assumed_layout
    if is_layout_inferred and actual.array.shape == expected.array.shape:
        note = f"{label} records no layout, and is taken as {actual.info.layout} because its shape matches"
        return TensorPair(actual, expected, note)
    return TensorPair(actual, expected)


def _describe_transposition(label: str, new_layout: str) -> str:
    return f"{label} is {OTHER_LAYOUT[new_layout]}, and was transposed to {new_layout}"


class _ValueKind(Enum):
    STRING = auto()
    INTEGER = auto()
    REAL = auto()


def _get_comparable_kinds(info: TensorInfo, as_real: bool) -> set[_ValueKind]:
    """Return the kinds of value that a tensor can be compared as. Two tensors must have one in common."""
    if info.dtype.kind == "O":
        return {_ValueKind.STRING}
    if info.is_integer:
        return {_ValueKind.REAL, _ValueKind.INTEGER}
    if info.dtype.kind == "f" or (as_real and info.quantization):
        return {_ValueKind.REAL}
    return {_ValueKind.INTEGER}
