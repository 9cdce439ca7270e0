"""`Tensors`, the container for one sample's inputs or outputs, and conversion of Python values to arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import UsageError, convert_exceptions
from .dtypes import Array, DType, from_numpy
from .info import TensorInfo, find_tensor_index


class Tensors(Mapping[str, Array]):
    """An ordered mapping of tensor names to arrays. A signature name or an index is also a valid key.

    Attributes:
        declared: The metadata of each tensor. Samples share it, so a shape in it may be dynamic or that of another
            sample. `infos` has the actual shapes.
        arrays: The value of each tensor.
        origin: The provenance of the values: the model, engine, thread count and seed that produced them.
        has_names: False if the source had no tensor names, so that the names here are placeholders such as "0".
    """

    __slots__ = ("_indices_by_name", "arrays", "declared", "has_names", "origin")

    def __init__(
        self,
        declared: Sequence[TensorInfo],
        arrays: list[Array],
        origin: Mapping[str, Any] | None = None,
        has_names: bool = True,
    ) -> None:
        self.declared = declared
        self.arrays = arrays
        self.origin = origin or {}
        self.has_names = has_names
        self._indices_by_name: dict[str | int, int] | None = None  # built by the first lookup

    @classmethod
    def from_values(cls, values: TensorsLike) -> Tensors:
        """Create tensors from a mapping of names to arrays, a list of arrays, or one array."""
        if isinstance(values, Tensors):
            return values
        values_by_name = values if isinstance(values, Mapping) else dict(enumerate(as_list(values)))
        arrays = [to_native_array(value, repr(name)) for name, value in values_by_name.items()]
        infos = [create_tensor_info(str(name), array) for name, array in zip(values_by_name, arrays)]
        return cls(infos, arrays, has_names=isinstance(values, Mapping))

    @property
    def infos(self) -> list[TensorInfo]:
        """The metadata of each tensor, with the actual shape of its array."""
        return [replace(info, shape=array.shape) for info, array in zip(self.declared, self.arrays)]

    def info(self, key: str | int) -> TensorInfo:
        """Return the metadata of the tensor `key`, with the actual shape of its array."""
        index = self._get_index(key)
        return replace(self.declared[index], shape=self.arrays[index].shape)

    def _get_index(self, key: str | int) -> int:
        if type(key) is int and 0 <= key < len(self.arrays):  # isinstance would accept a bool
            return key
        if self._indices_by_name is None:
            self._indices_by_name = {}
            for position, info in enumerate(self.declared):
                self._indices_by_name.setdefault(info.name, position)
        if key in self._indices_by_name:
            return self._indices_by_name[key]
        index = find_tensor_index(self.declared, key)
        if index is None:
            raise KeyError(key)
        return index

    def __getitem__(self, key: str | int) -> Array:
        return self.arrays[self._get_index(key)]

    def __setitem__(self, key: str | int, value: ArrayLike) -> None:
        """Replace the array of an existing tensor. A different dtype discards its quantization parameters."""
        index = self._get_index(key)
        array = to_native_array(value, repr(key))
        declared = list(self.declared)  # a copy, because other samples share it
        if array.dtype != declared[index].dtype.dtype:
            dtype = create_tensor_info(declared[index].name, array).dtype
            declared[index] = replace(declared[index], dtype=dtype, quantization=None)
        self.declared = declared
        self.arrays[index] = array

    def __iter__(self) -> Iterator[str]:
        return (info.name for info in self.declared)

    def __len__(self) -> int:
        return len(self.arrays)

    def __repr__(self) -> str:
        entries = ", ".join(f"{info.name!r}: {info}" for info in self.infos)
        return f"Tensors({entries})"


type TensorsLike = Tensors | Mapping[str, Any] | Sequence[Any] | Array


def is_same_model(origin: Mapping[str, Any], other_origin: Mapping[str, Any]) -> bool:
    """Return True if two `Tensors.origin` records have the same model hash. Equal file names would prove nothing."""
    return "model_hash" in origin and origin["model_hash"] == other_origin.get("model_hash")


def make_absent_value(info: TensorInfo) -> Array:
    """Return the empty array that represents an omitted optional tensor."""
    return np.empty(0, info.dtype.dtype)


def is_absent(array: Array, info: TensorInfo) -> bool:
    """Return True if `array` represents an omitted optional tensor."""
    return info.is_optional and array.shape == (0,)


def as_list(values: Sequence[Any] | Array) -> Sequence[Any]:
    """Return a list or tuple unchanged, and anything else as a list of one item."""
    return values if isinstance(values, list | tuple) else [values]


def create_tensor_info(name: str, array: Array) -> TensorInfo:
    """Return metadata with the dtype and shape of `array`. Raise UsageError if the dtype is unsupported."""
    dtype = from_numpy(array.dtype)
    if dtype is None:
        raise UsageError(f"tensor {name!r} has type {array.dtype}, which is not supported")
    return TensorInfo(name, dtype, array.shape)


def to_native_array(value: Any, label: str) -> Array:
    """Return `value` as engines require it: C-contiguous, in native byte order, and with strings as `str` objects.

    `label` names the value in errors.
    """
    with convert_exceptions(UsageError, f"{label} is not a tensor", TypeError, ValueError):
        array = np.asarray(value)
    if array.dtype.kind == "V":  # bfloat16, which has no byte order
        return np.asarray(array, order="C")
    if from_numpy(array.dtype) is not DType.STRING:
        return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    items = array.ravel().tolist()
    strings = [item.decode(errors="surrogateescape") if isinstance(item, bytes) else item for item in items]
    if not all(isinstance(string, str) for string in strings):
        raise UsageError(f"{label} holds objects that are neither strings nor numbers of one type")
    return np.array(strings, dtype=object).reshape(array.shape)


def encode_strings(strings: Array) -> Array:
    """Return the string tensor `strings` as an array of UTF-8 `bytes` objects."""
    encoded = [string.encode(errors="surrogateescape") for string in strings.flat]
    return np.array(encoded, dtype=object).reshape(strings.shape)
