"""Write one sample, or a series of samples, to an HDF5 file with the structure that `hdf5_file` describes.

A variable whose name ends in `_id` is a handle of h5py's low-level API.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5g, h5p, h5s, h5t

from ..errors import UsageError, convert_exceptions, format_exception_message
from ..system.output_files import FileKind, Transaction
from ..tensor.dtypes import Array, DType, from_numpy
from ..tensor.info import StaticShape
from ..tensor.tensors import Tensors, encode_strings
from .base import SampleWriter
from .hdf5_file import create_file, make_creation_properties, open_file
from .metadata import FORMAT_VERSION, extract_origin


def _contains_only_tensors(path: Path) -> bool:
    """Return True for an HDF5 file that contains tensors and nothing else, either in `/value` or at its root."""
    with suppress(UsageError), convert_exceptions(UsageError, f"cannot read {path}"), open_file(path) as file:
        if isinstance(file.get("value"), h5py.Group):
            return set(file) <= {"value", "name", "info"}
        return not file.attrs and all(
            isinstance(member, h5py.Dataset) and from_numpy(member.dtype) for member in file.values()
        )
    return False


# The existing files that an HDF5 dump may overwrite.
_HDF5_DUMP = FileKind("an HDF5 file that holds only tensors", _contains_only_tensors)


@contextmanager
def open_writer(transaction: Transaction, path: Path, is_series: bool) -> Iterator[SampleWriter]:
    """Yield a function that writes samples, of which only a series can have several.

    `transaction` moves the file to `path`.
    """
    staged_path = transaction.stage_file(path, _HDF5_DUMP)
    with convert_exceptions(UsageError, f"cannot write {path}"):
        file = create_file(staged_path)
        writer = _SampleWriter(file, path, is_series)
    try:
        yield writer.write_samples
        with convert_exceptions(UsageError, f"cannot write {path}"):
            file.close()
    finally:
        with suppress(OSError, RuntimeError):  # a failure to close must not replace the original exception
            file.close()


class _DatasetTemplate(NamedTuple):
    """The HDF5 datatype and dataspace for arrays of one shape and dtype."""

    shape: StaticShape
    dtype: np.dtype[Any]
    type_id: Any
    space_id: Any


class _SampleWriter:
    """Appends samples to a new HDF5 file. The metadata is that of the first sample."""

    def __init__(self, file: h5py.File, path: Path, is_series: bool) -> None:
        self._file = file
        self._path = path
        self._is_series = is_series
        self._value_group_id = file.create_group("value").id
        self._sample_count = 0
        self._dataset_properties = make_creation_properties(h5p.DATASET_CREATE)
        self._group_properties = make_creation_properties(h5p.GROUP_CREATE)
        self._cached_templates: dict[int, _DatasetTemplate] = {}  # by tensor index

    def write_samples(self, *samples: Tensors) -> None:
        try:
            if not self._sample_count:
                self._write_metadata(samples[0])
            group_ids = self._create_sample_groups(len(samples))
            arrays_by_tensor = zip(*(sample.arrays for sample in samples), strict=True)
            for index, arrays in enumerate(arrays_by_tensor):
                self._write_datasets(group_ids, index, arrays)
        except (OSError, RuntimeError, ValueError) as error:
            raise UsageError(f"cannot write {self._path}: {format_exception_message(error)}") from error
        self._sample_count += len(samples)

    def _create_sample_groups(self, count: int) -> list[Any]:
        """Return the handles of the groups for the next `count` samples. A single sample uses `/value` itself."""
        if not self._is_series:
            return [self._value_group_id]
        return [
            h5g.create(self._value_group_id, b"%d" % sample_index, None, self._group_properties)
            for sample_index in range(self._sample_count, self._sample_count + count)
        ]

    def _write_datasets(self, group_ids: list[Any], index: int, arrays: Sequence[Array]) -> None:
        """Write each of `arrays` as tensor `index` of the corresponding sample's group."""
        name = b"%d" % index
        pending_writes = []
        for group_id, array in zip(group_ids, arrays, strict=True):
            if array.dtype.kind == "O":
                h5py.Group(group_id).create_dataset(str(index), data=encode_strings(array), dtype=h5py.string_dtype())
                continue
            # onert_run reads a single sample, with bools as uint8. ONE's quantizer reads a series with its library
            # dio-hdf5, which expects h5py's enum type.
            stores_bool_as_uint8 = array.dtype.kind == "b" and not self._is_series
            array = np.asarray(array, np.uint8 if stores_bool_as_uint8 else None, order="C")
            template = self._get_template(index, array)
            dataset_id = h5d.create(group_id, name, template.type_id, template.space_id, self._dataset_properties)
            pending_writes.append((dataset_id, array, template.type_id))
        for dataset_id, array, type_id in pending_writes:
            dataset_id.write(h5s.ALL, h5s.ALL, array, type_id)

    def _get_template(self, index: int, array: Array) -> _DatasetTemplate:
        """Return the template for `array`, reusing that of tensor `index` in the previous sample if it matches."""
        template = self._cached_templates.get(index)
        if template is None or template.shape != array.shape or template.dtype != array.dtype:
            type_id = _create_hdf5_type(array.dtype)
            template = _DatasetTemplate(array.shape, array.dtype, type_id, h5s.create_simple(array.shape))
            self._cached_templates[index] = template
        return template

    def _write_metadata(self, sample: Tensors) -> None:
        """Write the root attributes, `/info` and `/name`."""
        self._file.attrs["format_version"] = FORMAT_VERSION
        for key, value in extract_origin(sample.origin).items():
            self._file.attrs[key] = _to_hdf5_string(value) if isinstance(value, str) else value
        # Do not use `file["info"] = ...`. It creates an anonymous dataset and then links it, and HDF5 deletes that
        # dataset if it is evicted from the metadata cache in between.
        info_json = json.dumps([info.as_json() for info in sample.infos])
        self._file.create_dataset("info", data=info_json, dtype=h5py.string_dtype())
        if sample.has_names:
            names_by_index = {str(index): _to_hdf5_string(name) for index, name in enumerate(sample)}
            self._file.create_group("name").attrs.update(names_by_index)


def _create_hdf5_type(dtype: np.dtype[Any]) -> Any:
    """Return the handle of the HDF5 datatype that stores `dtype`."""
    if from_numpy(dtype) is not DType.BFLOAT16:
        return h5t.py_create(dtype)
    # Define bfloat16 as a custom float type, which any HDF5 reader can convert.
    type_id = h5t.IEEE_F32LE.copy()
    type_id.set_fields(15, 7, 8, 0, 7)  # the sign at bit 15, 8 exponent bits from bit 7, 7 mantissa bits from bit 0
    type_id.set_size(2)
    return type_id


def _to_hdf5_string(text: str) -> str:
    """Return `text` with `?` for each NUL and surrogate. File and tensor names can have those, but HDF5 strings not."""
    return text.encode(errors="replace").decode().replace("\0", "?")
