"""Storage for arrays that overflows ("spills") from memory to a temporary file."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np

from ..errors import ModelError, convert_exceptions
from ..tensor.dtypes import Array
from ..tensor.info import StaticShape

type ArrayLoader = Callable[[], Array]

_SMALL_ARRAY_BYTES = 16 * 1024  # an array up to this size is never spilled: it is not worth a memory mapping


class SpillBuffer:
    """Stores about `max_memory_bytes` of arrays in memory, and the rest in a temporary file.

    The file has no name, so not even a crash leaves it behind.
    """

    def __init__(self, max_memory_bytes: int) -> None:
        self._remaining_bytes = max_memory_bytes
        self._file: IO[bytes] | None = None

    def store_array(self, array: Array) -> ArrayLoader:
        """Store a copy of `array`, and return a function that loads it."""
        can_spill = array.dtype.kind not in "OV"  # excludes strings and bfloat16
        if can_spill and array.nbytes > max(self._remaining_bytes, _SMALL_ARRAY_BYTES):
            return self._spill_array(array)
        self._remaining_bytes -= array.nbytes
        copy = array.copy()  # a reference to an onnxruntime output would keep all the memory of its run allocated
        return lambda: copy

    def _spill_array(self, array: Array) -> ArrayLoader:
        with convert_exceptions(ModelError, "cannot write the activations to a temporary file"):
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            padding = -self._file.tell() % mmap.ALLOCATIONGRANULARITY  # mmap requires an aligned offset
            offset = self._file.seek(padding, os.SEEK_CUR)
            array.tofile(self._file)
        return partial(_map_array, self._file, offset, array.nbytes, array.dtype, array.shape)


def _map_array(file: IO[bytes], offset: int, byte_count: int, dtype: np.dtype[Any], shape: StaticShape) -> Array:
    """Return a read-only array that is memory-mapped from `file`."""
    mapping = mmap.mmap(file.fileno(), byte_count, access=mmap.ACCESS_READ, offset=offset)
    return np.frombuffer(mapping, dtype).reshape(shape)
