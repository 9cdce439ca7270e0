"""Convert NHWC arrays to and from the buffer layouts of Samsung's TRIV and TRIV2 NPUs.

These NPUs split the channels into groups of 64, and pad the last group. The buffer's axes are
(batch, channel group, pixel, channel within the group), where a pixel is one position in height and width.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import UsageError
from .dtypes import Array
from .info import StaticShape, format_shape

_CHANNEL_GROUP_SIZE = 64
# The channel counts that are stored as plain NHWC, by (layout, is_input). 64 channels need no padding in any layout.
_UNPADDED_CHANNEL_COUNTS = {("triv", True): (3,), ("triv", False): (3,), ("triv2", True): (1, 3), ("triv2", False): ()}


class _BufferShape(NamedTuple):
    batch_size: int
    group_count: int
    pixel_count: int
    group_size: int


def _get_buffer_shape(shape: StaticShape, layout: str, is_input: bool) -> _BufferShape:
    """Return the shape of the buffer for an NHWC `shape`. A rank below 4 is extended with leading ones."""
    if (layout, is_input) not in _UNPADDED_CHANNEL_COUNTS:
        raise UsageError(f"unknown NPU layout {layout!r}", "use triv or triv2")
    if len(shape) > 4:
        raise UsageError(f"the {layout} layout supports at most four dimensions, not {format_shape(shape)}")
    batch_size, height, width, channel_count = (1,) * (4 - len(shape)) + tuple(shape)
    if channel_count in _UNPADDED_CHANNEL_COUNTS[layout, is_input]:
        return _BufferShape(batch_size, 1, height * width, channel_count)
    group_count = (channel_count + _CHANNEL_GROUP_SIZE - 1) // _CHANNEL_GROUP_SIZE
    return _BufferShape(batch_size, group_count, height * width, _CHANNEL_GROUP_SIZE)


def _get_channel_count(shape: StaticShape) -> int:
    return shape[-1] if len(shape) else 1


def count_triv_elements(shape: StaticShape, layout: str, is_input: bool) -> int:
    """Return the number of elements, including padding, in the buffer for an NHWC `shape`."""
    batch_size, group_count, pixel_count, group_size = _get_buffer_shape(shape, layout, is_input)
    return batch_size * group_count * pixel_count * group_size


def to_triv(array: ArrayLike, layout: str = "triv", *, is_input: bool = True) -> Array:
    """Return the NHWC `array` as a flat, zero-padded NPU buffer. `layout` is "triv" or "triv2"."""
    array = np.asarray(array)
    buffer_shape = _get_buffer_shape(array.shape, layout, is_input)
    batch_size, _, pixel_count, group_size = buffer_shape
    channel_count = _get_channel_count(array.shape)
    full_group_count, remainder = divmod(channel_count, group_size)
    source = array.reshape(batch_size, pixel_count, channel_count)
    full_groups = source[..., : full_group_count * group_size]
    partial_group = source[:, :, None, full_group_count * group_size :]

    buffer = np.zeros(buffer_shape, array.dtype)
    groups_by_pixel = buffer.swapaxes(1, 2)  # a view with the axes (batch, pixel, group, channel)
    groups_by_pixel[:, :, :full_group_count] = full_groups.reshape(
        batch_size, pixel_count, full_group_count, group_size
    )
    groups_by_pixel[:, :, full_group_count:, :remainder] = partial_group
    return buffer.ravel()


def from_triv(buffer: ArrayLike, shape: StaticShape, layout: str = "triv", *, is_input: bool = True) -> Array:
    """Return the NHWC array of `shape` that is stored in the NPU `buffer`. The padding is ignored."""
    buffer = np.asarray(buffer)
    expected_size = count_triv_elements(shape, layout, is_input)
    if buffer.size != expected_size:
        raise UsageError(f"a {layout} buffer for {format_shape(shape)} has {expected_size} elements, not {buffer.size}")
    buffer_shape = _get_buffer_shape(shape, layout, is_input)
    batch_size, group_count, pixel_count, group_size = buffer_shape
    groups_by_pixel = buffer.reshape(buffer_shape).swapaxes(1, 2)
    padded = groups_by_pixel.reshape(batch_size, pixel_count, group_count * group_size)
    return padded[..., : _get_channel_count(shape)].reshape(shape).copy()
