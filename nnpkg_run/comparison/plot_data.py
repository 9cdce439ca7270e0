"""Reduce the errors of compared tensors to the data that `diff --plot` draws: a histogram and an error map."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..tensor.blocks import iter_blocks
from ..tensor.dtypes import Array
from ..tensor.layout import NCHW
from .tensor_pair import TensorPair

_HISTOGRAM_ERROR_COUNT = 1 << 20  # a larger tensor is subsampled to about this many errors
_MAX_ERROR_MAP_TENSOR_SIZE = 1 << 26  # elements; an error map needs a float32 array of the tensor's size
_MAX_IMAGE_CHANNELS = 4  # RGBA
_MIN_IMAGE_SIDE = 8  # a shorter axis is unlikely to be a height or a width


@dataclass(frozen=True, eq=False)
class ErrorPlotData:
    name: str
    errors: Array  # evenly spaced finite values of actual - expected, flattened
    error_map: Array | None  # for an image, the largest absolute error at each (row, column)


def compute_plot_data(pairs: Sequence[TensorPair]) -> list[ErrorPlotData]:
    """Return the plot data of each of `pairs` that is comparable, numeric and not empty."""
    return [
        _compute_pair_plot_data(pair)
        for pair in pairs
        if not pair.problem and pair.actual.array.size and not pair.actual.is_string
    ]


def _compute_pair_plot_data(pair: TensorPair) -> ErrorPlotData:
    read_actual, read_expected = pair.make_block_readers()
    shape = pair.actual.array.shape
    size = pair.actual.array.size
    stride = max(size // _HISTOGRAM_ERROR_COUNT, 1)
    spatial_axes = _find_spatial_axes(pair) if size <= _MAX_ERROR_MAP_TENSOR_SIZE else ()
    absolute_errors = np.zeros(shape, np.float32) if spatial_axes else None
    sampled_blocks = []
    with np.errstate(all="ignore"):
        for block in iter_blocks(shape):
            errors = np.subtract(read_actual(block), read_expected(block), dtype=np.float64)
            sampled_blocks.append(np.ravel(errors)[::stride].copy())  # a view would keep the whole block in memory
            if absolute_errors is not None:
                absolute_errors[block] = np.abs(errors)

    error_map = None
    if absolute_errors is not None:
        other_axes = tuple(axis for axis in range(len(shape)) if axis not in spatial_axes)
        error_map = absolute_errors.max(axis=other_axes)
    sampled_errors = np.concatenate(sampled_blocks)
    finite_errors = sampled_errors[np.isfinite(sampled_errors)]
    return ErrorPlotData(name=pair.actual.info.name, errors=finite_errors, error_map=error_map)


def _find_spatial_axes(pair: TensorPair) -> tuple[int, ...]:
    """Return the height and width axes of an image, or an empty tuple for any other tensor.

    A tensor that records no layout is assumed to be channels-last, unless its shape suggests channels-first.
    """
    shape = pair.actual.array.shape
    layout = pair.actual.info.layout
    if len(shape) not in (3, 4):
        return ()
    first_image_axis = len(shape) - 3  # after the batch axis, if there is one
    has_channels_first_shape = shape[first_image_axis] <= _MAX_IMAGE_CHANNELS < shape[-1]
    is_channels_first = layout == NCHW or (not layout and has_channels_first_shape)
    height_axis = first_image_axis + 1 if is_channels_first else first_image_axis
    axes = height_axis, height_axis + 1
    return axes if all(shape[axis] >= _MIN_IMAGE_SIDE for axis in axes) else ()
