"""Convert between a series of samples and one array that has the samples along its first axis.

A model with the input shape (1, 3) can take N samples from an array of shape (N, 3), as `np.concatenate` returns, or
of shape (N, 1, 3), as `np.stack` returns.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..system.formatting import format_count
from ..tensor.info import TensorInfo
from ..tensor.layout import are_layout_compatible
from ..tensor.matching import match_tensors
from ..tensor.tensors import Tensors
from .base import TensorFile


def adapt_batch_axis(file: TensorFile, expected_infos: Sequence[TensorInfo]) -> TensorFile:
    """Return a view of `file` whose samples are batches of 1 that match `expected_infos`.

    A single stored sample is split along its first axis, and the files of a directory get a batch axis. Return `file`
    itself if neither is needed or neither would match.
    """
    if file.is_directory:
        return _add_batch_axis(file, expected_infos)
    if file.sample_count == 1:
        return _split_first_axis(file, expected_infos)
    return file


def _match_stored_tensors(expected_infos: Sequence[TensorInfo], stored: Tensors) -> dict[int, TensorInfo]:
    """Return the `expected_infos` that have a match in `stored`, by the index of that match."""
    matches = match_tensors(expected_infos, stored.declared, stored.has_names).matches
    return {index: info for info, index in zip(expected_infos, matches) if index is not None}


def _add_batch_axis(directory: TensorFile, expected_infos: Sequence[TensorInfo]) -> TensorFile:
    """Return a view of `directory` that prepends an axis of size 1 to each tensor that lacks it."""
    first_sample = directory.read(0)
    unbatched_indices = set()
    for index, expected_info in _match_stored_tensors(expected_infos, first_sample).items():
        batched_info = replace(first_sample.declared[index], shape=(1, *first_sample.arrays[index].shape))
        if expected_info.shape and are_layout_compatible(batched_info, expected_info):
            unbatched_indices.add(index)
    if not unbatched_indices:
        return directory

    def read_sample(sample_index: int) -> Tensors:
        tensors = directory.read(sample_index)
        arrays = [array[None] if index in unbatched_indices else array for index, array in enumerate(tensors.arrays)]
        return Tensors(tensors.declared, arrays, tensors.origin, tensors.has_names)

    # The view shares the notes of `directory`, which adds more as its files are read.
    directory.notes[f"each file in {directory.label} is treated as a batch of 1"] = None
    return replace(directory, read=read_sample)


def _split_first_axis(file: TensorFile, expected_infos: Sequence[TensorInfo]) -> TensorFile:
    """Return a view of `file` with one sample for each index along the first axis of the matched tensors."""
    stacked = file.read(0)
    expected_by_index = _match_stored_tensors(expected_infos, stacked)
    stacked_infos = stacked.infos
    if all(are_layout_compatible(stacked_infos[index], info) for index, info in expected_by_index.items()):
        return file

    sample_infos = list(stacked_infos)
    for index, expected_info in expected_by_index.items():
        sample_info = _find_sample_info(stacked_infos[index], expected_info)
        if sample_info is None:
            return file
        sample_infos[index] = sample_info
    first_axis_sizes = {stacked.arrays[index].shape[0] for index in expected_by_index}
    if len(first_axis_sizes) != 1 or 0 in first_axis_sizes:
        return file
    (sample_count,) = first_axis_sizes

    def read_sample(sample_index: int) -> Tensors:
        arrays = list(stacked.arrays)
        for index in expected_by_index:
            sample_shape = sample_infos[index].static_shape or ()
            arrays[index] = arrays[index][sample_index : sample_index + 1].reshape(sample_shape)
        return Tensors(sample_infos, arrays, stacked.origin, stacked.has_names)

    note = f"{file.label} holds {format_count(sample_count, 'sample')} along its first axis"
    return replace(
        file,
        sample_count=sample_count,
        read=read_sample,
        read_chunk=None,
        is_series=sample_count > 1,
        notes=file.notes | {note: None},
    )


def _find_sample_info(stacked_info: TensorInfo, expected_info: TensorInfo) -> TensorInfo | None:
    """Return the metadata of one sample of `stacked_info`, or None if no batch of 1 matches `expected_info`."""
    shape = stacked_info.shape
    if not shape:
        return None
    candidates = [replace(stacked_info, shape=(1, *shape[1:]))]  # from np.concatenate
    if shape[1:2] == (1,):
        candidates.append(replace(stacked_info, shape=shape[1:], layout=None))  # from np.stack
    return next((info for info in candidates if are_layout_compatible(info, expected_info)), None)


def concatenate_samples(file: TensorFile) -> TensorFile:
    """Return a view of `file` with its samples concatenated into one batch.

    Return `file` itself unless all samples have the same shapes, with a first axis of size 1.
    """
    first_sample = file.read(0)
    shapes = [array.shape for array in first_sample.arrays]
    if any(shape[:1] != (1,) for shape in shapes):
        return file
    arrays_by_sample = [sample.arrays for sample in file]
    if any([array.shape for array in arrays] != shapes for arrays in arrays_by_sample):
        return file
    batch_arrays = [np.concatenate(arrays) for arrays in zip(*arrays_by_sample)]
    batch = Tensors(first_sample.declared, batch_arrays, first_sample.origin, first_sample.has_names)
    note = f"the {file.sample_count} samples of {file.label} are treated as one batch"
    return replace(
        file,
        sample_count=1,
        read=lambda sample_index: batch,
        read_chunk=None,
        is_series=False,
        notes=file.notes | {note: None},
    )
