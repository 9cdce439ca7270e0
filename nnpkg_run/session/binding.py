"""Binding the values that a caller passes to `Session.run` to the model's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from ..tensor.convert import Converter, convert_inline_value
from ..tensor.dtypes import Array, DType
from ..tensor.info import Role, TensorInfo, are_shapes_compatible, format_names, get_tensor_index
from ..tensor.matching import match_tensors
from ..tensor.tensors import Tensors, TensorsLike, as_list, make_absent_value


class _Argument(NamedTuple):
    """One value from the caller."""

    input_index: int | None  # None if it matches no input
    value: Any
    info: TensorInfo | None = None  # only a `Tensors` object describes its values


class InputBinder:
    """Converts a `Tensors`, a mapping, a sequence or a single array to one array for each of `input_infos`."""

    def __init__(self, input_infos: Sequence[TensorInfo]) -> None:
        self._input_infos = input_infos
        self._names = [info.name for info in input_infos]
        self._expected_types = [(info.dtype.dtype, info.static_shape, info.shape) for info in input_infos]
        # A string tensor has dtype `object`, which says nothing about its elements, so it is always converted.
        self._has_strings = any(info.dtype is DType.STRING for info in input_infos)

    def bind_without_conversion(self, values: TensorsLike) -> list[Array] | None:
        """Return the arrays in input order if an engine can use them unchanged, or else None.

        This is the fast path for the common case, and it runs before every inference.
        """
        arrays: list[Any]
        if type(values) is Tensors and values.declared is self._input_infos:
            arrays = values.arrays
        elif type(values) is dict and len(values) == len(self._names):
            arrays = [values.get(name) for name in self._names]
        elif type(values) is list:
            arrays = values
        else:
            arrays = [values]
        if self._has_strings or len(arrays) != len(self._expected_types):
            return None
        for array, (dtype, static_shape, declared_shape) in zip(arrays, self._expected_types):
            if type(array) is not np.ndarray or array.dtype != dtype or not array.flags.c_contiguous:
                return None
            if array.shape != static_shape and not are_shapes_compatible(array.shape, declared_shape):
                return None
        return arrays

    def bind_with_conversion(self, values: TensorsLike, converter: Converter) -> list[Array]:
        """Return the arrays in input order, each converted by `converter`.

        Raise UsageError unless `values` has exactly one value for each input. An optional input may be omitted.
        """
        arguments = self._match_arguments(values)
        arguments_by_input = {argument.input_index: argument for argument in arguments}
        has_duplicates = len(arguments_by_input) < len(arguments)
        for index, info in enumerate(self._input_infos):
            if info.is_optional and index not in arguments_by_input:
                arguments_by_input[index] = _Argument(index, make_absent_value(info))
        if has_duplicates or arguments_by_input.keys() != set(range(len(self._input_infos))):
            expected_names = format_names(self._input_infos)
            raise UsageError(f"the model's inputs are {expected_names}, but it was given {_describe_values(values)}")
        arrays = []
        for index, input_info in enumerate(self._input_infos):
            argument = arguments_by_input[index]
            input_label = f"input {index} {input_info.name!r}"
            array, inferred_info = convert_inline_value(argument.value, input_info, f"the value for {input_label}")
            value_info = argument.info or inferred_info
            if not value_info.layout:  # an array with no recorded layout is in the session's layout
                value_info = replace(value_info, layout=input_info.layout)
            arrays.append(converter(array, value_info, input_info, input_label, "the array"))
        return arrays

    def _match_arguments(self, values: TensorsLike) -> list[_Argument]:
        """Return each of `values` with the index of the input that its name or its position selects."""
        if isinstance(values, Tensors):
            value_indices = match_tensors(self._input_infos, values.declared, values.has_names).matches
            return [
                _Argument(value_indices.index(index) if index in value_indices else None, array, info)
                for index, (array, info) in enumerate(zip(values.arrays, values.declared))
            ]
        if isinstance(values, Mapping):
            return [
                _Argument(get_tensor_index(self._input_infos, name, Role.INPUT), value)
                for name, value in values.items()
            ]
        return [_Argument(index, value) for index, value in enumerate(as_list(values))]


def _describe_values(values: TensorsLike) -> str:
    """Return the names of `values`, or their count if they have none, for an error message."""
    if isinstance(values, Tensors):
        return format_names(values.declared)
    if isinstance(values, Mapping):
        return ", ".join(map(repr, values)) or "none"
    return f"{len(as_list(values))} arrays"
