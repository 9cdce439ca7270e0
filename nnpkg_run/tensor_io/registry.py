"""Detect the format of a tensor file, and dispatch to its reader or writer. `load` and `dump` are defined here.

A path can be a file, a directory with one sample in each file, or the prefix of the numbered files PREFIX.0, PREFIX.1
and so on, which have one tensor each. The HDF5 and `.pb` modules are imported on demand, because h5py and protobuf are
slow to import.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError, convert_exceptions
from ..model.formats import read_header
from ..package.detection import is_model, is_onnx_data_set
from ..system.output_files import Transaction, open_transaction
from ..tensor.info import Role
from ..tensor.tensors import Tensors, TensorsLike
from . import csv, directory, image, npy, npz, raw, text
from .base import SampleWriter, TensorFile, TensorFileSpec, list_numbered_files, materialize_tensors
from .file_format import FORMATS_BY_SUFFIX, IMAGE_SUFFIXES, FileFormat

FLAT_FORMATS = (FileFormat.RAW, FileFormat.TEXT, FileFormat.CSV)  # these store neither types nor shapes

_FORMATS_BY_MAGIC = {
    b"\x89HDF": FileFormat.HDF5,
    npy.MAGIC: FileFormat.NPY,
    b"PK\x03\x04": FileFormat.NPZ,  # a zip archive
    b"PK\x05\x06": FileFormat.NPZ,  # an empty zip archive
    b"\x89PNG": FileFormat.IMAGE,
    b"\xff\xd8\xff": FileFormat.IMAGE,  # JPEG
}
_POLYGRAPHY_HEADER = re.compile(
    rb"""
    \s* (
        \{ \s* "lst"                                        # saved outputs: {"lst": ...
      | \[ \s* \{ .* "(array | polygraphy_class | dct)"     # saved inputs: [{"x": {"array": ...
    )
    """,
    re.VERBOSE | re.DOTALL,
)
_DETECTION_BYTES = 1024  # enough for _POLYGRAPHY_HEADER, which spans a tensor name
_MAX_DETECTION_FILES = 16  # a directory's format is detected from its first files, because it may have very many


def is_tensor_file(path: Path) -> bool:
    """Return True if `path` should be opened as tensors and not as a model. It need not exist."""
    if is_model(path):
        return False
    return detect_file_format(path) is not None or path.suffix.lower() in FORMATS_BY_SUFFIX


def detect_file_format(path: Path) -> FileFormat | None:
    """Return the format of a file, of the files in a directory, or of numbered files. Return None if it is unknown."""
    if path.is_dir():
        return _detect_directory_format(path)
    if not path.exists():
        numbered_paths = list_numbered_files(path)
        return detect_file_format(numbered_paths[0]) if numbered_paths else None
    suffix = path.suffix.lower()
    if FORMATS_BY_SUFFIX.get(suffix) is FileFormat.RAW:  # raw data could start with any magic number by chance
        return FileFormat.RAW
    with convert_exceptions(UsageError, f"cannot read {path}"), path.open("rb") as file:
        header = file.read(_DETECTION_BYTES)
    if _POLYGRAPHY_HEADER.match(header):
        return FileFormat.POLYGRAPHY
    for magic, file_format in _FORMATS_BY_MAGIC.items():
        if header.startswith(magic):
            return file_format
    if suffix[1:].isdecimal():
        return FileFormat.TEXT if text.is_text_dump(path) else FileFormat.RAW
    if suffix in IMAGE_SUFFIXES:
        return FileFormat.IMAGE
    return FORMATS_BY_SUFFIX.get(suffix)


def _detect_directory_format(path: Path) -> FileFormat | None:
    if is_onnx_data_set(path):
        return FileFormat.PB
    sample_paths = list(islice(directory.iter_sample_paths(path), _MAX_DETECTION_FILES))
    if any(is_model(sample_path) for sample_path in sample_paths):
        return None
    for sample_path in sample_paths:
        if file_format := detect_file_format(sample_path):
            return file_format
    return None


@contextmanager
def open_tensors(path: Path, spec: TensorFileSpec | None = None, raw_prefix: bool = False) -> Iterator[TensorFile]:
    """Yield the tensor file, directory or numbered files at `path`, open for reading.

    `spec` provides the types and shapes for a format that does not store them. `raw_prefix` skips format detection,
    and reads PATH.0, PATH.1 and so on as raw bytes.
    """
    if path.is_dir() and not raw_prefix and not is_onnx_data_set(path):
        yield directory.read_directory(path, detect_file_format, lambda sample_path: open_tensors(sample_path, spec))
        return
    file_format = FileFormat.RAW if raw_prefix else detect_file_format(path)
    is_prefix = raw_prefix or not path.exists()
    expects_no_files = raw_prefix and spec and not spec.infos  # a model can have no inputs
    if is_prefix and not list_numbered_files(path) and not expects_no_files:
        raise UsageError(f"{path}.0 does not exist" if raw_prefix else f"{path} does not exist")
    if file_format is None or (is_prefix and file_format not in FLAT_FORMATS):
        raise UsageError(f"{path} is not a tensor file", f"use {', '.join(FORMATS_BY_SUFFIX)}, an image or a directory")
    with ExitStack() as stack:
        with convert_exceptions(UsageError, f"cannot read {path}"):
            if file_format not in FLAT_FORMATS and path.is_file() and not path.stat().st_size:
                raise UsageError(f"{path} is empty")
            if is_prefix:
                read_files = raw.read_files if file_format is FileFormat.RAW else text.read_files
                file = read_files(path, list_numbered_files(path), spec)
            else:
                file = _open_file(path, file_format, spec, stack)
        yield file


def _open_file(path: Path, file_format: FileFormat, spec: TensorFileSpec | None, stack: ExitStack) -> TensorFile:
    """Open `path` with the reader for `file_format`. An HDF5 file stays open in `stack`; the others are read whole."""
    match file_format:
        case FileFormat.HDF5:
            from . import hdf5_reader

            return stack.enter_context(hdf5_reader.open_reader(path, spec))
        case FileFormat.PB:
            from . import pb

            return pb.read_file(path, spec)
        case FileFormat.NPY:
            return npy.read_file(path)
        case FileFormat.NPZ:
            return npz.read_file(path)
        case FileFormat.RAW:
            return raw.read_file(path, spec)
        case FileFormat.TEXT:
            return text.read_file(path, spec)
        case FileFormat.CSV:
            return csv.read_file(path, spec)
        case FileFormat.IMAGE:
            return image.read_file(path, spec)
        case FileFormat.POLYGRAPHY:
            raise _create_polygraphy_error(path)


def _create_polygraphy_error(path: Path) -> UsageError:
    """Return an error whose hint is a command that converts `path` to HDF5.

    Older Polygraphy files contain pickles, which are unsafe to load, so reading them is left to Polygraphy itself.
    """
    samples_expression = f"load_json({str(path)!r})"
    if b'"lst"' in read_header(path):  # a list of (runner name, outputs); select the first runner's outputs
        samples_expression += "[0][1]"
    statements = [
        "import nnpkg_run, polygraphy.comparator",
        "from polygraphy.json import load_json",
        f"samples = {samples_expression}",
        f"nnpkg_run.dump({str(path.with_suffix('.h5'))!r}, [dict(sample.items()) for sample in samples])",
    ]
    hint = f"convert it with: python -c {shlex.quote('; '.join(statements))}"
    return UsageError(f"{path} is one of Polygraphy's JSON files", hint)


def open_writer(
    transaction: Transaction, path: Path, spec: TensorFileSpec, is_series: bool = False
) -> AbstractContextManager[SampleWriter]:
    """Return a context manager that yields a function to write samples to `path`.

    The suffix selects the format, and an unknown suffix means HDF5. Only HDF5 supports `is_series`, which allows
    several samples. The file appears when `transaction` commits.
    """
    match FORMATS_BY_SUFFIX.get(path.suffix.lower(), FileFormat.HDF5):
        case FileFormat.HDF5:
            from . import hdf5_writer

            return hdf5_writer.open_writer(transaction, path, is_series)
        case FileFormat.NPZ:
            _reject_series(path, is_series)
            return npz.open_writer(transaction, path)
        case FileFormat.RAW:
            _reject_series(path, is_series)
            return raw.open_writer(transaction, path, spec)
        case _:
            hint = "use .h5, .npz or .bin, or --dump:text or --dump:raw for one file per tensor"
            raise UsageError(f"cannot dump to {path}", hint)


@contextmanager
def open_numbered_writer(
    transaction: Transaction, prefix: Path, file_format: FileFormat, spec: TensorFileSpec, is_series: bool
) -> Iterator[SampleWriter]:
    """Yield a function that writes one sample to PREFIX.0, PREFIX.1 and so on. `file_format` is RAW or TEXT."""
    _reject_series(prefix, is_series)
    open_writer = raw.open_writer if file_format == FileFormat.RAW else text.open_writer
    with ExitStack() as stack:
        tensor_writers = [
            stack.enter_context(open_writer(transaction, Path(f"{prefix}.{index}"), spec, index))
            for index in range(len(spec.infos))
        ]

        def write_sample(tensors: Tensors) -> None:
            for write_tensor in tensor_writers:
                write_tensor(tensors)

        yield write_sample


def _reject_series(path: Path, is_series: bool) -> None:
    if is_series:
        raise UsageError(f"{path} can hold only one sample", "dump several samples to an HDF5 file")


def dump(path: str | os.PathLike[str], tensors: TensorsLike | Iterable[Mapping[str, Any]]) -> None:
    """Write `tensors` to `path` atomically, as `.npz` or `.bin` if it has that suffix, and otherwise as HDF5.

    A mapping of names to arrays, a list of arrays, or one array is a single sample. A list or a generator of mappings
    is a series of samples, which are written one at a time.
    """
    items: Iterator[Any] = iter([tensors] if isinstance(tensors, Mapping | np.ndarray) else tensors)
    first_items = list(islice(items, 1))  # empty if `tensors` is
    are_items_samples = bool(first_items) and isinstance(first_items[0], Mapping)
    is_series = are_items_samples and not isinstance(tensors, Mapping)
    first_sample = Tensors.from_values(first_items[0] if are_items_samples else [*first_items, *items])
    expected_names = list(first_sample)
    with (
        open_transaction() as transaction,
        open_writer(transaction, Path(path), TensorFileSpec((), Role.OUTPUT), is_series) as write_sample,
    ):
        for sample in map(Tensors.from_values, chain([first_sample], items)):
            if list(sample) != expected_names:
                raise UsageError(f"every sample must have the tensors {expected_names}, but one has {list(sample)}")
            write_sample(sample)


def load_samples(path: str | os.PathLike[str]) -> Iterator[Tensors]:
    """Yield each sample of the tensor file at `path`, reading it on demand."""
    with open_tensors(Path(path)) as file:
        yield from map(materialize_tensors, file)


def load(path: str | os.PathLike[str], sample: int | None = None) -> Tensors:
    """Return the tensors in the file at `path`. If it has several samples, `sample` is the index of the one to read."""
    with open_tensors(Path(path)) as file:
        sample_index = sample or 0
        is_ambiguous = sample is None and file.sample_count > 1
        if is_ambiguous or not 0 <= sample_index < file.sample_count:
            raise UsageError(f"{path} holds {file.sample_count} samples", "pass sample=N, from 0, or use load_samples")
        return materialize_tensors(file.read(sample_index))
