"""Open and create HDF5 tensor files. This docstring describes their structure for the reader and the writer.

The structure is that of Samsung's ONE project, whose tools include the onert runtime and its runner onert_run:

    /value/<tensor index>                   the datasets of a file with one sample
    /value/<sample index>/<tensor index>    the datasets of a series of samples
    /name                                   optional: a group whose attributes are the tensor names, by index

ONE compares `/value` with `h5diff`, so nnpkg_run keeps its own metadata outside that group:

    /info                                   a JSON list with the `TensorInfo` of each tensor
    attributes of /                         `format_version`, and the origin (the model and engine settings of the run)

Samples are read and written with h5py's low-level API (h5d, h5g and so on), because creating its high-level objects
takes longer than a small inference. Each kind of call is made for a whole chunk of samples before the next kind, which
keeps its machine code in the CPU cache.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
from h5py import h5f, h5p

_METADATA_CACHE_BYTES = 1 << 18  # fixed, because the default cache grows with the number of samples


def open_file(path: Path) -> h5py.File:
    """Open `path` for reading, with file locking if possible.

    HDF5 requires the same locking flags from every handle of a file in a process, so h5py's default is tried first.
    Network file systems often do not support locks.
    """
    with suppress(OSError):
        return h5py.File(h5f.open(os.fsencode(path), h5f.ACC_RDONLY, _make_access_properties(use_locks=True)))
    return h5py.File(h5f.open(os.fsencode(path), h5f.ACC_RDONLY, _make_access_properties(use_locks=False)))


def create_file(path: Path) -> h5py.File:
    """Create or truncate `path`, in the file format of HDF5 1.8."""
    access_properties = _make_access_properties(use_locks=False)
    access_properties.set_libver_bounds(h5f.LIBVER_V18, h5f.LIBVER_V18)
    creation_properties = make_creation_properties(h5p.FILE_CREATE)
    return h5py.File(h5f.create(os.fsencode(path), h5f.ACC_TRUNC, creation_properties, access_properties))


def make_creation_properties(property_class: Any) -> Any:
    """Return a property list of `property_class` that disables timestamps, so that equal runs write equal bytes."""
    properties = h5p.create(property_class)
    properties.set_obj_track_times(False)
    return properties


def _make_access_properties(use_locks: bool) -> Any:
    properties = h5p.create(h5p.FILE_ACCESS)
    if not use_locks:
        properties.set_file_locking(False, False)
    # Disable the data buffer. It is flushed when a dataset is garbage-collected, where h5py cannot report a full disk.
    properties.set_sieve_buf_size(0)
    cache_config = properties.get_mdc_config()
    cache_config.set_initial_size = True
    cache_config.initial_size = _METADATA_CACHE_BYTES
    cache_config.min_size = _METADATA_CACHE_BYTES
    cache_config.max_size = _METADATA_CACHE_BYTES
    properties.set_mdc_config(cache_config)
    return properties
