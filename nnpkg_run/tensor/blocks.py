"""Iterate over a large array in blocks that fit in the CPU cache.

A block is a numpy index that selects a contiguous range of elements: integers for the leading axes, then one slice.
An array of at most MAX_BLOCK_SIZE elements has the single block `(...,)`.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from .info import StaticShape

MAX_BLOCK_SIZE = 1 << 15  # elements; the float64 temporaries of one block stay in the cache

type Block = tuple[Any, ...]


def iter_blocks(shape: StaticShape) -> Iterator[Block]:
    """Yield the blocks of an array of `shape` in C order. An empty array has none."""
    element_count = math.prod(shape)
    if element_count == 0:
        return
    if element_count <= MAX_BLOCK_SIZE:
        yield (...,)
        return
    axis, slice_length = _choose_slice(shape)
    leading_ranges = [range(size) for size in shape[:axis]]
    for leading_indices in itertools.product(*leading_ranges):
        for start in range(0, shape[axis], slice_length):
            yield (*leading_indices, slice(start, start + slice_length))


def find_block(shape: StaticShape, position: StaticShape) -> Block:
    """Return the block of an array of `shape` that contains the element at the coordinates `position`."""
    if math.prod(shape) <= MAX_BLOCK_SIZE:
        return (...,)
    axis, slice_length = _choose_slice(shape)
    start = position[axis] // slice_length * slice_length
    return (*position[:axis], slice(start, start + slice_length))


def _choose_slice(shape: StaticShape) -> tuple[int, int]:
    """Return the axis along which an array of `shape` is sliced into blocks, and the length of each slice."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= MAX_BLOCK_SIZE)
    return axis, MAX_BLOCK_SIZE // math.prod(shape[axis + 1 :])
