"""Validate the metadata that nnpkg_run stores beside the arrays in its HDF5 and `.npz` dumps.

That is a format version, the origin (the model and engine settings of the run) and a `TensorInfo` for each tensor.
Other tools may have edited a dump, so metadata that is incomplete or contradicts the arrays is ignored.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError
from ..tensor.dtypes import Array, DType
from ..tensor.info import TensorInfo
from ..tensor.tensors import create_tensor_info

FORMAT_VERSION = 1
_REQUIRED_ORIGIN_TYPES = {"model": str, "engine": str, "engine_version": str, "threads": int, "seed": int}
OPTIONAL_ORIGIN_TYPES = {"model_hash": str, "signature": str, "keep_state": bool}
# The types that HDF5 does not preserve, and the name of the numpy type that each is read back as.
STORAGE_DTYPE_NAMES = {DType.BOOL: "uint8", DType.BFLOAT16: "float32"}


def check_format_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version}, and this nnpkg_run reads up to {FORMAT_VERSION}")


def extract_origin(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the origin fields of `record`, or an empty dict if a required field is missing or invalid."""
    field_types = _REQUIRED_ORIGIN_TYPES | OPTIONAL_ORIGIN_TYPES
    origin = {key: record[key] for key, field_type in field_types.items() if isinstance(record.get(key), field_type)}
    is_valid = origin.keys() >= _REQUIRED_ORIGIN_TYPES.keys() and origin["seed"] >= 0
    return origin if is_valid else {}


def restore_tensor(array: Array, recorded_info: TensorInfo | None, name: str) -> tuple[Array, TensorInfo]:
    """Return a stored `array` in its original dtype, and its metadata.

    The metadata is `recorded_info` if that has the array's dtype, and is otherwise derived from the array.
    """
    if recorded_info and STORAGE_DTYPE_NAMES.get(recorded_info.dtype) == array.dtype.name:
        array = np.asarray(array).astype(recorded_info.dtype.dtype)
    derived_info = create_tensor_info(name, array)
    if recorded_info and recorded_info.dtype.dtype == derived_info.dtype.dtype:
        return array, replace(recorded_info, name=name, shape=array.shape)
    return array, derived_info
