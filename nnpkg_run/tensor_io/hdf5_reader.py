"""Read tensors from an HDF5 file.

The file either has a `/value` group, as `hdf5_file` describes, or has datasets under their tensor names, as
`file[name] = array` saves them. Links and external storage are rejected, because they could expose other files.
A variable whose name ends in `_id` is a handle of h5py's low-level API.
"""

import json
import math
import mmap
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5p, h5s, h5t

from ..errors import UsageError, convert_exceptions
from ..system.host import check_size
from ..system.worker_channel import limit_cpu_time
from ..tensor.dtypes import Array, DType, from_numpy
from ..tensor.info import MAX_LISTED_NAMES, TensorInfo, find_tensor_index, format_names, make_unique_names
from ..tensor.tensors import Tensors, to_native_array
from . import raw
from .base import TensorFile, TensorFileSpec
from .hdf5_file import open_file
from .metadata import check_format_version, extract_origin, restore_tensor

_MAX_EAGER_BYTES = 1 << 20  # a larger dataset is read lazily, block by block, to bound memory
_CHUNK_CACHE_SLOTS = 100_003  # the size of a hash table; HDF5 recommends a prime far above the number of cached chunks
# The CPU time after which reading strings counts as an infinite loop. It is far above what an intact file needs.
_STRING_TIMEOUT_SECONDS = 3
_MIN_STRINGS_PER_SECOND = 1000
_HEAP_LENGTH_BYTES = 8  # the size of the length field before each object in HDF5's global heap


@contextmanager
def open_reader(path: Path, spec: TensorFileSpec | None) -> Iterator[TensorFile]:
    """Yield the HDF5 file at `path`. `spec` provides the model's tensor names, and the types and shapes of raw data."""
    error_context = f"{path} is not a valid HDF5 file"
    with convert_exceptions(UsageError, error_context):
        file = open_file(path)
    with file:
        with convert_exceptions(UsageError, error_context):
            reader = _SampleReader(file, path, spec)
        yield TensorFile(
            label=str(path),
            paths=[path],
            sample_count=reader.sample_count,
            read=reader.read_sample,
            read_chunk=reader.read_chunk,
            location_formatter=reader.format_location,
            origin=reader.origin,
            is_series=reader.is_series,
            allows_extra_tensors=not reader.has_value_group,
            is_untyped=reader.is_raw and spec is None,
        )


class _LazyArray:
    """A read-only array that reads from its dataset when it is indexed or converted with `np.asarray`."""

    def __init__(self, dataset: h5py.Dataset, label: str) -> None:
        self._dataset = dataset
        self._label = label
        self.shape = dataset.shape
        self.ndim = dataset.ndim
        self.size = dataset.size
        self.dtype = dataset.dtype.newbyteorder("=")

    def __getitem__(self, index: Any) -> Array:
        with convert_exceptions(UsageError, f"cannot read {self._label}"):
            return np.asarray(self._dataset[index], self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)


class _DatasetType(NamedTuple):
    """The element type of a dataset, in the three forms that a low-level read needs."""

    file_type_id: Any
    memory_type_id: Any
    dtype: np.dtype[Any]


class _SampleReader:
    """Finds the tensors in an open HDF5 file, and reads its samples."""

    def __init__(self, file: h5py.File, path: Path, spec: TensorFileSpec | None) -> None:
        self._path = path
        self._spec = spec
        # The defaults describe a file without /value. The `_scan` methods set the rest.
        self.sample_count = 1
        self.is_series = False
        self.is_raw = False  # whether the datasets are untyped bytes, which ONE marks with the attribute `rawData`
        self.origin: dict[str, Any] = {}
        self._parent_id = file.id  # the group that contains the datasets or, in a series, the samples' groups
        self._dataset_paths: list[bytes] = []  # for each tensor, relative to its sample's group
        self._tensor_names: list[str] = []
        self._has_names = False
        self._recorded_infos: list[TensorInfo] = []  # from /info
        # Samples usually have the same types, so what is derived from those is reused until they change.
        self._cached_types: dict[int, _DatasetType] = {}  # by tensor index
        self._cached_dtypes: list[np.dtype[Any]] = []  # the stored dtypes that `_cached_infos` was derived from
        self._cached_infos: list[TensorInfo] = []

        for name in (b"value", b"name", b"info"):
            if file.id.links.exists(name):
                self._check_link(file.id, name)
        self.has_value_group = isinstance(file.get("value"), h5py.Group)
        if self.has_value_group:
            self._scan_value_group(file)
        else:
            self._scan_named_datasets(file)

    def _scan_value_group(self, file: h5py.File) -> None:
        """Find the samples and tensors in `/value`, and read their metadata."""
        value_group = file["value"]
        self._parent_id = value_group.id
        self.is_raw = "rawData" in value_group.attrs
        tensor_count = len(value_group)
        if tensor_count:
            self._check_link(value_group.id, b"0")
        self.is_series = isinstance(value_group.get("0"), h5py.Group)
        if self.is_series:
            self.sample_count = len(value_group)
            tensor_count = len(value_group["0"])
        self._dataset_paths = [b"%d" % index for index in range(tensor_count)]
        with self._limit_string_read_time(tensor_count):
            self._read_metadata(file)
            self._read_tensor_names(file)

    def _scan_named_datasets(self, file: h5py.File) -> None:
        """Find the tensors of a file without `/value`, which are stored under their names or under 0, 1 and so on."""
        for name in file:
            self._check_link(file.id, name.encode())
        expected_infos = self._spec.infos if self._spec else ()
        # h5py stores a name with slashes as nested groups, and drops its leading slash. Restore the model's spelling.
        model_names_by_path = {info.name.strip("/"): info.name for info in expected_infos}
        names = [model_names_by_path.get(path, path) for path in _list_datasets(file)]
        if not names:
            hint = "store tensors at the root under their names, or as /value/0, /value/1 and so on"
            raise UsageError(f"{self._path} has no group /value, and no tensor at its root", hint)
        index_names = [str(index) for index in range(len(names))]
        self._has_names = set(names) != set(index_names)
        self._tensor_names = names if self._has_names else index_names
        self._dataset_paths = [name.encode() for name in self._tensor_names]

        # HDF5 lists members alphabetically by default, so matching them with the model's tensors by order is unsafe.
        needs_name_match = self._has_names and len(names) > 1 and expected_infos
        if needs_name_match and all(find_tensor_index(expected_infos, name) is None for name in names):
            listed_names = ", ".join(map(repr, names[:MAX_LISTED_NAMES]))
            message = f"{self._path} holds {listed_names}, which match no tensor name and have no defined order"
            raise UsageError(message, f"save them under the model's names: {format_names(expected_infos)}")

    def _read_metadata(self, file: h5py.File) -> None:
        """Read the origin and `/info`, if nnpkg_run wrote the file."""
        check_format_version(int(file.attrs.get("format_version", 0)), self._path)
        if "format_version" in file.attrs and "info" in file:
            self.origin = extract_origin({key: np.asarray(value).tolist() for key, value in file.attrs.items()})
            records = json.loads(_read_info_json(file, self._path))
            self._recorded_infos = [TensorInfo.from_json(record) for record in records]

    def _read_tensor_names(self, file: h5py.File) -> None:
        """Read the names from the attributes of `/name`. Without those, the names are the indices."""
        index_names = [path.decode() for path in self._dataset_paths]
        name_attributes = dict(file["name"].attrs) if "name" in file else {}
        self._has_names = bool(name_attributes)
        if not self._has_names:
            self._tensor_names = index_names
            return
        # to_native_array decodes a name that is stored as bytes.
        names = [str(to_native_array(name_attributes.get(key, ""), key).item()) for key in index_names]
        self._tensor_names = make_unique_names(names, "tensor")

    def _limit_string_read_time(self, string_count: int) -> AbstractContextManager[None]:
        """Return a context that limits CPU time, because HDF5 loops forever on some corrupt string heaps."""
        timeout_seconds = _STRING_TIMEOUT_SECONDS + string_count / _MIN_STRINGS_PER_SECOND
        return limit_cpu_time(timeout_seconds, UsageError(f"{self._path} is corrupt: HDF5 hangs on it"))

    def _check_link(self, group_id: Any, name: bytes) -> None:
        """Raise UsageError if the group has no member `name`, or if that is a soft or external link."""
        try:
            link_type = group_id.links.get_info(name).type
        except KeyError, RuntimeError, ValueError:
            message = f"{self._path} has no {h5py.Group(group_id).name}/{name.decode()}"
            raise UsageError(message, "members must be numbered from 0, without gaps") from None
        if link_type != h5l.TYPE_HARD:
            raise UsageError(f"{self._path}: {name.decode()!r} is a link, which could point outside the file")

    def read_sample(self, sample_index: int) -> Tensors:
        with convert_exceptions(UsageError, f"cannot read sample {sample_index} of {self._path}"):
            return self._read_samples(range(sample_index, sample_index + 1))[0]

    def read_chunk(self, sample_indices: range) -> list[Tensors]:
        with suppress(UsageError), convert_exceptions(UsageError, f"cannot read {self._path}"):
            return self._read_samples(sample_indices)
        # Retry one sample at a time, so that the error has the index of the bad sample.
        return [self.read_sample(sample_index) for sample_index in sample_indices]

    def _read_samples(self, sample_indices: range) -> list[Tensors]:
        group_ids = self._open_sample_groups(sample_indices)
        arrays_by_tensor = [self._read_datasets(group_ids, index) for index in range(len(self._dataset_paths))]
        return [
            self._create_sample([arrays[offset] for arrays in arrays_by_tensor], sample_index)
            for offset, sample_index in enumerate(sample_indices)
        ]

    def _open_sample_groups(self, sample_indices: range) -> list[Any]:
        """Return, for each sample, the handle of the group that contains its datasets."""
        if not self.is_series:
            return [self._parent_id] * len(sample_indices)
        group_names = [b"%d" % sample_index for sample_index in sample_indices]
        for name in group_names:
            self._check_link(self._parent_id, name)
        group_ids = [h5g.open(self._parent_id, name) for name in group_names]
        expected_count = len(self._dataset_paths)
        for sample_index, group_id in zip(sample_indices, group_ids):
            tensor_count = group_id.get_num_objs()
            if tensor_count != expected_count:
                raise UsageError(
                    f"{self._path}: sample {sample_index} has {tensor_count} tensors, and sample 0 has {expected_count}"
                )
        return group_ids

    def _read_datasets(self, group_ids: list[Any], index: int) -> list[Any]:
        """Return tensor `index` from each of the samples' groups, as an array or a `_LazyArray`."""
        dataset_path = self._dataset_paths[index]
        for group_id in group_ids:
            self._check_link(group_id, dataset_path)
        dataset_ids = [h5d.open(group_id, dataset_path) for group_id in group_ids]
        dataset_types = [self._resolve_type(dataset_id.get_type(), index) for dataset_id in dataset_ids]
        shapes = [dataset_id.get_space().get_simple_extent_dims() for dataset_id in dataset_ids]
        arrays = []
        for group_id, dataset_id, dataset_type, shape in zip(group_ids, dataset_ids, dataset_types, shapes):
            dtype = dataset_type.dtype
            nbytes = math.prod(shape) * dtype.itemsize
            # Only a dataset that is stored contiguously in this file has an offset.
            if nbytes > _MAX_EAGER_BYTES or dtype.kind in "OS" or dataset_id.get_offset() is None:
                array = self._read_with_high_level_api(dataset_id, group_id, dataset_path, nbytes)
            else:
                array = np.empty(shape, dtype)
                dataset_id.read(h5s.ALL, h5s.ALL, array, dataset_type.memory_type_id)
            arrays.append(array)
        return arrays

    def _resolve_type(self, file_type_id: Any, index: int) -> _DatasetType:
        """Return the in-memory types for tensor `index`, which is stored as `file_type_id`."""
        dataset_type = self._cached_types.get(index)
        if dataset_type is None or dataset_type.file_type_id != file_type_id:
            dtype = file_type_id.dtype.newbyteorder("=")
            if from_numpy(dtype) is None:
                raise UsageError(f"tensor {index} of {self._path} has type {dtype}, which is not supported")
            dataset_type = _DatasetType(file_type_id.copy(), h5t.py_create(dtype), dtype)
            self._cached_types[index] = dataset_type
        return dataset_type

    def _read_with_high_level_api(self, dataset_id: Any, group_id: Any, dataset_path: bytes, nbytes: int) -> Any:
        """Return the array of a dataset that has strings or is not contiguous, or a `_LazyArray` if it is large."""
        dataset = h5py.Dataset(dataset_id, readonly=True)
        label = f"{dataset.name} in {self._path}"
        if dataset.external or dataset.is_virtual:
            raise UsageError(f"{label} stores its data outside the file")
        check_size(nbytes, label)
        if dataset.dtype.kind in "OS":
            with self._limit_string_read_time(dataset.size):
                return to_native_array(dataset[...], label)
        if nbytes <= _MAX_EAGER_BYTES:
            return to_native_array(dataset[...], label)
        if dataset.chunks:
            dataset = _reopen_with_chunk_cache(dataset, group_id, dataset_path)
        return _LazyArray(dataset, label)

    def _create_sample(self, arrays: list[Array], sample_index: int) -> Tensors:
        """Return the stored `arrays` of one sample with their metadata, and in their original dtypes."""
        if self.is_raw and self._spec:
            buffers = [np.asarray(array).ravel().view(np.uint8) for array in arrays]
            labels = [self.format_location(index, sample_index) for index in range(len(arrays))]
            return raw.decode_tensors(buffers, self._spec, labels)
        dtypes = [array.dtype for array in arrays]
        if dtypes != self._cached_dtypes:
            self._cached_infos = self._restore_infos(arrays)
            self._cached_dtypes = dtypes
        for index, info in enumerate(self._cached_infos):
            if info.dtype is DType.BOOL or info.dtype is DType.BFLOAT16:  # HDF5 returns them as uint8 and float32
                arrays[index] = np.asarray(arrays[index]).astype(info.dtype.dtype)
        return Tensors(self._cached_infos, arrays, self.origin, self._has_names)

    def _restore_infos(self, arrays: list[Array]) -> list[TensorInfo]:
        """Return the metadata of `arrays`. `/info` is ignored unless it has one record for each."""
        has_records = len(self._recorded_infos) == len(arrays)
        infos = []
        for index, (array, name) in enumerate(zip(arrays, self._tensor_names)):
            _, info = restore_tensor(array, self._recorded_infos[index] if has_records else None, name)
            infos.append(info)
        return infos

    def format_location(self, index: int, sample_index: int) -> str:
        """Return the location of tensor `index` for messages, such as `/value/0 in input.h5`."""
        group_path = "/value" if self.has_value_group else ""
        if self.is_series:
            group_path += f"/{sample_index}"
        dataset_path = self._dataset_paths[index].decode().lstrip("/")
        return f"{group_path}/{dataset_path} in {self._path}"


def _read_info_json(file: h5py.File, path: Path) -> bytes:
    """Return the JSON text of `/info`, even from a dump in which nnpkg_run 0.1.0 corrupted that link.

    That version linked a long `/info` to the object that it wrote next, `/name` or `/value/0`. The text itself is
    intact in HDF5's global heap, after a length field, so it is found by searching the file's bytes.
    """
    is_link_corrupt = file["info"] in (file.get("name"), file.get("value/0"))
    if not is_link_corrupt:
        return bytes(file["info"][()])
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.find(b'[{"name": ')
        length = int.from_bytes(content[start - _HEAP_LENGTH_BYTES : start], "little")
        return content[start : start + length]


def _list_datasets(file: h5py.File) -> list[str]:
    """Return the paths of the datasets that are tensors, in a file without `/value`.

    If all datasets at the root have numbers as names, any in groups are metadata and are left out.
    """
    paths = []

    def add_dataset(path: str, link: Any) -> None:
        if isinstance(link, h5py.HardLink) and isinstance(file[path], h5py.Dataset) and from_numpy(file[path].dtype):
            paths.append(path)

    file.visititems_links(add_dataset)
    root_paths = [path for path in paths if "/" not in path]
    if root_paths and all(path.isdecimal() for path in root_paths):
        return root_paths
    root_order = {name: index for index, name in enumerate(file)}  # creation order, if the file tracks that
    return sorted(paths, key=lambda path: root_order[path.partition("/")[0]])


def _reopen_with_chunk_cache(dataset: h5py.Dataset, group_id: Any, dataset_path: bytes) -> h5py.Dataset:
    """Close the chunked `dataset`, and return it reopened with a cache for all the HDF5 chunks that a block spans.

    With the default cache, reading block by block would decompress each chunk many times.
    """
    axis = next((axis for axis, size in enumerate(dataset.chunks) if size > 1), 0)
    chunk_row_bytes = dataset.chunks[axis] * math.prod(dataset.shape[axis + 1 :]) * dataset.dtype.itemsize
    cache_bytes = max(2 * chunk_row_bytes, _MAX_EAGER_BYTES)  # two rows of chunks, since a block can overlap both
    access_properties = h5p.create(h5p.DATASET_ACCESS)
    access_properties.set_chunk_cache(_CHUNK_CACHE_SLOTS, cache_bytes, 1.0)  # 1.0: evict fully read chunks first
    dataset.id.close()  # the first open handle determines the cache settings
    return h5py.Dataset(h5d.open(group_id, dataset_path, access_properties), readonly=True)
