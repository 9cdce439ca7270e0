"""`GenerationRequest`: the user's options for generated inputs, validated against the model's inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from ..errors import UsageError
from ..tensor.dtypes import Array, DType
from ..tensor.info import Role, Shape, StaticShape, TensorInfo, are_shapes_compatible, format_shape, get_tensor_index


class Fill(StrEnum):
    """How to fill the inputs that have neither values nor a range."""

    RANDOM = "random"
    ZEROS = "zeros"
    ONES = "ones"


@dataclass(eq=False)
class GenerationRequest:
    """Options for generating inputs. Integer keys are input indices, and shapes are in the session's layout."""

    seed: int = 1
    fill: Fill = Fill.RANDOM
    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)
    shapes: dict[int, StaticShape] = field(default_factory=dict)
    dims: dict[str, int] = field(default_factory=dict)  # the sizes of named dynamic dimensions
    values: dict[int, Array] = field(default_factory=dict)  # the inputs that the user supplies
    quantize_input: bool = False  # for a quantized input, `ranges` and `fill` are dequantized values

    @classmethod
    def from_names(
        cls,
        inputs: Sequence[TensorInfo],
        seed: int,
        fill: str,
        ranges: Mapping[str | int, tuple[float, float]],
        shapes: Mapping[str | int, Sequence[int]],
        dims: Mapping[str, int],
        quantize_input: bool = False,
    ) -> GenerationRequest:
        """Return a request from `ranges` and `shapes` that are keyed by input name or index.

        Raise UsageError if an option is invalid for `inputs`.
        """
        if fill not in Fill:
            raise UsageError(f"unknown fill {fill!r}", f"use one of {', '.join(Fill)}")
        if seed < 0:
            raise UsageError(f"the seed must not be negative, but it is {seed}")
        request = cls(
            seed=seed,
            fill=Fill(fill),
            ranges=_resolve_input_names(inputs, ranges, "ranges"),
            shapes=_resolve_input_names(inputs, shapes, "shapes"),
            dims=dict(dims),
            quantize_input=quantize_input,
        )
        for index, (low, high) in request.ranges.items():
            _check_range(inputs[index], low, high, quantize_input)
        request._check_dims(inputs)
        request._check_shapes(inputs)
        return request

    def has_generated_values(self, input_count: int) -> bool:
        """Return True if the generator chooses the range of at least one of the model's `input_count` inputs."""
        return self.fill == Fill.RANDOM and len(self.values) + len(self.ranges) < input_count

    def apply_shapes(self, inputs: Sequence[TensorInfo]) -> list[TensorInfo]:
        """Return `inputs` with the shapes and dimension sizes that this request specifies."""

        def substitute_dims(shape: Shape) -> Shape:
            return shape and tuple(self.dims.get(dim, dim) if isinstance(dim, str) else dim for dim in shape)

        return [
            replace(info, shape=self.shapes.get(index, substitute_dims(info.shape)))
            for index, info in enumerate(inputs)
        ]

    def with_values(self, inputs: Sequence[TensorInfo], values: dict[int, Array]) -> GenerationRequest:
        """Return a request that uses `values` for some inputs. The arrays must fit the shapes from `apply_shapes`."""
        for index in values:
            if index in self.ranges:
                raise UsageError(f"input {inputs[index].name!r} has both a value and a range")
        if self.fill != Fill.RANDOM and len(values) + len(self.ranges) == len(inputs):
            raise UsageError("--fill has no input left to fill")
        value_shapes = {index: array.shape for index, array in values.items()}
        return replace(self, values=values, shapes=self.shapes | value_shapes)

    def _check_dims(self, inputs: Sequence[TensorInfo]) -> None:
        dim_names = dict.fromkeys(dim for info in inputs for dim in info.shape or () if isinstance(dim, str))
        for name, size in self.dims.items():
            if name not in dim_names:
                hint = "give the whole shape with --shape"
                if dim_names:
                    hint = f"the named dimensions are {', '.join(dim_names)}"
                raise UsageError(f"no input has a dimension {name!r}", hint)
            if size < 0:
                raise UsageError(f"dimension {name!r} cannot be {size}")

    def _check_shapes(self, inputs: Sequence[TensorInfo]) -> None:
        sizes_by_name = dict(self.dims)
        for index, shape in self.shapes.items():
            info = inputs[index]
            if not are_shapes_compatible(shape, info.shape) or min(shape, default=0) < 0:
                layout = f" ({info.layout})" if info.layout else ""
                raise UsageError(
                    f"input {index} {info.name!r} takes {format_shape(info.shape)}{layout}, not {format_shape(shape)}",
                    "only dynamic dimensions can be chosen; --shape_run resizes static ones, but keeps the rank",
                )
            for dim, size in zip(info.shape or (), shape):
                if isinstance(dim, str) and sizes_by_name.setdefault(dim, size) != size:
                    raise UsageError(f"dimension {dim!r} is given as both {sizes_by_name[dim]} and {size}")


def _resolve_input_names(
    inputs: Sequence[TensorInfo], settings: Mapping[str | int, Sequence[float]], plural_noun: str
) -> dict[int, tuple[Any, ...]]:
    """Return `settings` keyed by input index. `plural_noun` names them in the error for conflicting values."""
    settings_by_index: dict[int, tuple[Any, ...]] = {}
    for name, numbers in settings.items():
        index = get_tensor_index(inputs, name, Role.INPUT)
        if settings_by_index.setdefault(index, tuple(numbers)) != tuple(numbers):
            raise UsageError(f"input {inputs[index].name!r} is given two {plural_noun}")
    return settings_by_index


def _check_range(info: TensorInfo, low: float, high: float, quantize_input: bool) -> None:
    subject = f"the range {low}:{high} of input {info.name!r}"
    if info.dtype is DType.STRING or not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise UsageError(f"{subject} must be two finite numbers with low <= high, and the input must be numeric")
    if quantize_input and info.quantization:
        return
    hint = "pass --quantize-input to give the range in dequantized values" if info.quantization else None
    type_min, type_max = info.dtype.limits
    if low < type_min or high > type_max:
        raise UsageError(f"{subject} does not fit {info.dtype}", hint)
    if info.dtype.kind != "f" and (low % 1 or high % 1):
        raise UsageError(f"{subject} must be integers for {info.dtype}", hint)
