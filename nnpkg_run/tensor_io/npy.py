"""Read numpy's `.npy` format, which stores one tensor without a name."""

import math
from pathlib import Path
from typing import IO

from numpy.lib import format as npy_format

from ..errors import UsageError
from ..system.host import check_size
from ..tensor.dtypes import Array, DType
from ..tensor.tensors import Tensors, to_native_array
from .base import TensorFile

MAGIC = b"\x93NUMPY"


def read_file(path: Path) -> TensorFile:
    with path.open("rb") as file:
        return TensorFile.from_sample(path, Tensors.from_values([read_array(file, str(path))]))


def read_array(file: IO[bytes], label: str) -> Array:
    """Return the array in the `.npy` stream `file`. `label` names it in errors.

    The header is validated first, so that a pickle or an excessive shape is rejected before any allocation.
    """
    if npy_format.read_magic(file) == (1, 0):
        shape, _, dtype = npy_format.read_array_header_1_0(file)
    else:
        shape, _, dtype = npy_format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise UsageError(f"{label} is pickled, and loading it could run code", "save strings with a string dtype")
    check_size(math.prod(shape) * dtype.itemsize, label)
    file.seek(0)
    array = npy_format.read_array(file, allow_pickle=False)
    if dtype == "V2":  # numpy saves bfloat16 as two untyped bytes
        array = array.view(DType.BFLOAT16.dtype)
    return to_native_array(array, label)
