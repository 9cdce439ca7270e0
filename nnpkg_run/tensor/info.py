"""Tensor metadata (name, element type, shape, quantization), and lookup of tensors by name."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any

from ..errors import FormatError, UsageError
from .dtypes import DType

type Dim = int | str | None  # a static size, the name of a dynamic dimension, or None for an unnamed dynamic one
type Shape = tuple[Dim, ...] | None  # None if the rank is unknown
type StaticShape = tuple[int, ...]

MAX_LISTED_NAMES = 12  # keeps a message short for a model with many tensors


class Role(StrEnum):
    """Whether a tensor is an input, an output or an intermediate tensor ("layer") of its model."""

    INPUT = "input"
    OUTPUT = "output"
    LAYER = "layer"


@dataclass(frozen=True)
class Quantization:
    """Affine quantization parameters: `real_value = (quantized_value - zero_point) * scale`.

    They are scalars for per-tensor quantization, and tuples with one item for each index along `axis` for per-axis.
    """

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...] = 0
    axis: int | None = None
    rounding: str = field(default="away", compare=False)  # the rounding mode of the model's format

    @classmethod
    def from_lists(cls, scales: Sequence[float], zero_points: Sequence[int], axis: int, rounding: str) -> Quantization:
        """Create parameters from the lists in a model file. A single scale means per-tensor quantization."""
        if len(scales) == 1:
            return cls(scales[0], zero_points[0] if zero_points else 0, None, rounding)
        per_axis_zero_points = tuple(zero_points or [0])
        if len(per_axis_zero_points) == 1:
            per_axis_zero_points *= len(scales)
        return cls(tuple(scales), per_axis_zero_points, axis, rounding)

    def as_json(self) -> dict[str, Any]:
        return {"scale": self.scale, "zero_point": self.zero_point, "axis": self.axis, "rounding": self.rounding}

    def __str__(self) -> str:
        if isinstance(self.scale, tuple):
            return f"{len(self.scale)} scales along axis {self.axis}"
        return f"scale {self.scale:.7g} and zero point {self.zero_point}"


@dataclass(frozen=True)
class TensorInfo:
    """The metadata of one tensor in a model or a file."""

    name: str
    dtype: DType
    shape: Shape
    quantization: Quantization | None = None
    layout: str | None = None  # NHWC or NCHW for a tensor known to be an image
    signature_name: str | None = None  # its name in a tflite signature (a named entry point of the model)
    producer: str | None = None  # the operator that computes an intermediate tensor
    is_probability: bool = False  # the result of a softmax or a sigmoid
    is_half_precision: bool = False  # computed in 16-bit floats, regardless of `dtype`
    is_integer: bool = False  # integers or bools that `--force-float` stored as floats
    is_optional: bool = False  # it may be omitted; an array of shape (0,) represents that

    @property
    def static_shape(self) -> StaticShape | None:
        """The shape, or None if the rank or any dimension is dynamic."""
        return get_static_shape(self.shape)

    @property
    def nbytes(self) -> int | None:
        """The size of the tensor's buffer. None for strings and for a dynamic shape."""
        if self.static_shape is None or self.dtype is DType.STRING:
            return None
        return math.prod(self.static_shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype} {format_shape(self.shape)}"

    def as_json(self) -> dict[str, Any]:
        """Return the record for JSON reports and for dumps. Its keys are part of the dump format."""
        return {
            "name": self.name,
            "dtype": self.dtype.name,
            "shape": self.shape,
            "quantization": self.quantization and self.quantization.as_json(),
            "layout": self.layout,
            "signature_name": self.signature_name,
            "producer": self.producer,
            "is_probability": self.is_probability,
            "is_half_precision": self.is_half_precision,
            "is_integer": self.is_integer,
            "is_optional": self.is_optional,
            "nbytes": self.nbytes,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> TensorInfo:
        """Parse what `as_json` returns. Raise FormatError for a corrupt record."""
        try:
            return cls._parse_record(record)
        except (AttributeError, KeyError, TypeError) as error:
            raise FormatError(f"tensor metadata is corrupt: {error}") from error

    @classmethod
    def _parse_record(cls, record: dict[str, Any]) -> TensorInfo:
        values: dict[str, Any] = {member.name: record[member.name] for member in fields(cls) if member.name in record}
        values["quantization"] = _parse_quantization(record["quantization"])
        values["shape"] = None if record["shape"] is None else tuple(record["shape"])
        values["dtype"] = DType[record["dtype"]]
        return cls(**values)


def _parse_quantization(record: dict[str, Any] | None) -> Quantization | None:
    if not record:
        return None
    values: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in record.items()}
    return Quantization(**values)


def get_static_shape(shape: Shape) -> StaticShape | None:
    """Return `shape`, or None if its rank or any dimension is dynamic."""
    if shape is None:
        return None
    sizes = tuple(dim for dim in shape if isinstance(dim, int))
    return sizes if len(sizes) == len(shape) else None


def multiply_static_dims(dims: Iterable[Dim]) -> int:
    """Return the product of `dims`, skipping the dynamic ones."""
    return math.prod(dim for dim in dims if isinstance(dim, int))


def format_shape(shape: Shape) -> str:
    """Return `shape` as text: `("batch", 3, None)` becomes `<batch>x3x?`."""
    if shape is None:
        return "any shape"
    return "x".join(map(_format_dim, shape)) or "scalar"


def _format_dim(dim: Dim) -> str:
    if isinstance(dim, int):
        return str(dim)
    return f"<{dim}>" if dim else "?"


def are_shapes_compatible(first: Shape, second: Shape) -> bool:
    """Return True if one array could have both shapes. A dynamic dimension or rank matches anything."""
    if first is None or second is None:
        return True
    if len(first) != len(second):
        return False
    return not any(
        first_dim != second_dim and isinstance(first_dim, int) and isinstance(second_dim, int)
        for first_dim, second_dim in zip(first, second)
    )


def make_unique_names(names: Iterable[str], default_name: str) -> list[str]:
    """Return `names` with `_INDEX` appended to each repeated one. An empty name becomes `default_name` and `_INDEX`."""
    original_names = list(names)
    reserved_names = set(original_names)
    unique_names: dict[str, None] = {}  # an ordered set
    for index, name in enumerate(original_names):
        if not name or name in unique_names:
            name = f"{name or default_name}_{index}"
            while name in reserved_names:
                name += "_"
            reserved_names.add(name)
        unique_names[name] = None
    return list(unique_names)


def format_names(infos: Sequence[TensorInfo]) -> str:
    """Return the quoted names of the first MAX_LISTED_NAMES tensors, for a message."""
    if not infos:
        return "none"
    names = ", ".join(repr(info.name) for info in infos[:MAX_LISTED_NAMES])
    return f"{names}, ..." if len(infos) > MAX_LISTED_NAMES else names


def find_tensor_index(infos: Sequence[TensorInfo], key: str | int) -> int | None:
    """Return the index in `infos` of the tensor whose name, signature name or index is `key`, tried in that order."""
    for index, info in enumerate(infos):
        if info.name == key:
            return index
    for index, info in enumerate(infos):
        if info.signature_name == key:
            return index
    if str(key).isdecimal() and int(key) < len(infos):
        return int(key)
    return None


def get_tensor_index(infos: Sequence[TensorInfo], key: str | int, role: Role) -> int:
    """Return the index in `infos` of the tensor whose name, signature name or index is `key`.

    An empty `key` selects the only tensor. Raise UsageError if no tensor matches.
    """
    if key == "" and len(infos) == 1:
        return 0
    index = find_tensor_index(infos, key)
    if index is not None:
        return index
    if key == "":
        message = f"{role} name is required: there are {len(infos)} {role}s"
        raise UsageError(message, f"use NAME=VALUE with one of the names: {format_names(infos)}")
    raise UsageError(f"there is no {role} {key!r}", f"use an index or one of the names: {format_names(infos)}")
