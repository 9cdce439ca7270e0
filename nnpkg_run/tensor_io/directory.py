"""Read a directory with one sample in each file. The files are in natural order (2 before 10), and read on demand."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from ..errors import UsageError, convert_exceptions
from ..package.detection import is_onnx_data_set
from ..system.formatting import get_natural_sort_key
from ..tensor.info import format_names
from ..tensor.tensors import Tensors
from .base import TensorFile, materialize_tensors
from .file_format import FileFormat

_IGNORED_FILE_NAMES = ("thumbs.db", "desktop.ini", "__macosx")  # created by Windows and macOS


def iter_sample_paths(directory: Path, ancestors: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yield the sample files in `directory`, recursively. An ONNX `test_data_set_N` directory is one sample.

    `ancestors` has the resolved paths of the directories being traversed, to detect a cycle of symbolic links.
    """
    resolved_path = os.path.realpath(directory)
    if resolved_path in ancestors:
        raise UsageError(f"{directory} is a symbolic link to a directory that contains it", "remove the link")
    with convert_exceptions(UsageError, f"cannot list {directory}"):
        names = [path.name for path in directory.iterdir()]
    for name in sorted(names, key=get_natural_sort_key):
        if name.startswith(".") or name.lower() in _IGNORED_FILE_NAMES:
            continue
        path = directory / name
        if path.is_dir() and not is_onnx_data_set(path):
            yield from iter_sample_paths(path, (*ancestors, resolved_path))
        else:
            yield path


def read_directory(
    directory: Path,
    detect_format: Callable[[Path], FileFormat | None],
    open_file: Callable[[Path], AbstractContextManager[TensorFile]],
) -> TensorFile:
    """Return the files in `directory` as a series of samples. `detect_format` and `open_file` handle one file."""
    paths = list(iter_sample_paths(directory))
    if not paths:
        raise UsageError(f"{directory} is an empty directory")
    _check_same_format({path: detect_format(path) for path in paths})
    notes: dict[str, None] = {}

    def load_file(path: Path) -> tuple[TensorFile, Tensors]:
        with open_file(path) as file:
            if file.sample_count != 1:
                message = f"{path} holds {file.sample_count} samples, but each file in a directory must hold one"
                raise UsageError(message, "pass that file instead of the directory")
            notes.update(file.notes)
            return file, materialize_tensors(file.read(0))

    first_file, first_sample = load_file(paths[0])

    def read_sample(sample_index: int) -> Tensors:
        """Return one sample, with its tensors in the order of the first sample's."""
        sample = first_sample
        if sample_index:
            _, sample = load_file(paths[sample_index])
        if sorted(sample) != sorted(first_sample):
            raise UsageError(
                f"{paths[sample_index]} holds {format_names(sample.declared)}, "
                f"but {paths[0]} holds {format_names(first_sample.declared)}"
            )
        infos_by_name = {info.name: info for info in sample.declared}
        infos = [infos_by_name[name] for name in first_sample]
        arrays = [sample[name] for name in first_sample]
        return Tensors(infos, arrays, sample.origin, sample.has_names)

    return replace(
        first_file,
        label=str(directory),
        paths=paths,
        sample_count=len(paths),
        read=read_sample,
        read_chunk=None,
        location_formatter=lambda index, sample_index: str(paths[sample_index]),
        is_series=True,
        is_directory=True,
        notes=notes,
    )


def _check_same_format(formats_by_path: dict[Path, FileFormat | None]) -> None:
    """Raise UsageError for the first file whose format is unknown, or is not the most common one."""
    file_counts = Counter(filter(None, formats_by_path.values()))
    common_format = max(file_counts, key=file_counts.__getitem__, default=None)
    for path, file_format in formats_by_path.items():
        if file_format is None:
            raise UsageError(f"{path} is neither an image nor a tensor file", "the directory must contain only samples")
        if file_format != common_format:
            example_path = next(other for other in formats_by_path if formats_by_path[other] == common_format)
            message = f"{path} has a different format than {example_path}"
            raise UsageError(message, "all samples in a directory must have the same format")
