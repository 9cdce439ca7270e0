"""Replace the outputs in a golden, an HDF5 file of expected outputs, and preserve any other data in it."""

import shutil
from pathlib import Path

import h5py
import numpy as np

from ..tensor.dtypes import Array, upcast_bfloat16
from ..tensor.info import Role, StaticShape, TensorInfo
from ..tensor.layout import OTHER_LAYOUT, transpose_array
from ..tensor.matching import MatchMethod, match_tensors
from ..tensor.tensors import encode_strings
from .base import TensorFileSpec
from .hdf5_file import open_file
from .metadata import OPTIONAL_ORIGIN_TYPES
from .registry import load_samples, open_tensors


def merge_outputs(golden_path: Path, dump_path: Path, destination: Path) -> None:
    """Write to `destination` a copy of `golden_path` whose outputs are those of `dump_path`."""
    with open_file(golden_path) as file:
        has_value_group = isinstance(file.get("value"), h5py.Group)
    if has_value_group:
        _merge_value_group(golden_path, dump_path, destination)
    else:
        _merge_named_datasets(golden_path, dump_path, destination)


def _merge_value_group(golden_path: Path, dump_path: Path, destination: Path) -> None:
    """Copy the dump to `destination`, and add the members and attributes that only the golden has."""
    shutil.copyfile(dump_path, destination)
    with open_file(golden_path) as old_file, h5py.File(destination, "r+", locking=False) as new_file:
        is_nnpkg_run_dump = "format_version" in old_file.attrs
        if "info" in old_file and not is_nnpkg_run_dump:  # the user's own /info replaces the dump's metadata
            del new_file["info"]
            new_file.attrs.clear()
        _copy_missing_members(old_file, new_file)
        # The old origin must not remain, not even the optional fields that the new dump omits.
        skipped_keys = {*new_file.attrs, *OPTIONAL_ORIGIN_TYPES} if is_nnpkg_run_dump else set()
        new_file.attrs.update({key: value for key, value in old_file.attrs.items() if key not in skipped_keys})
        _copy_value_attributes(old_file["value"], new_file["value"])


def _copy_missing_members(old_file: h5py.File, new_file: h5py.File) -> None:
    """Copy the root members that `new_file` lacks. Soft and external links are copied as links."""
    for name in old_file:
        if name in new_file:
            if name == "name":
                _copy_name_group_extras(old_file[name], new_file[name])
            continue
        link = old_file.get(name, getlink=True)
        if isinstance(link, h5py.HardLink):
            old_file.copy(name, new_file)
        else:
            new_file[name] = link


def _copy_name_group_extras(old_group: h5py.Group, new_group: h5py.Group) -> None:
    """Copy what a user has added to `/name`: its members, and the attributes whose keys are not tensor indices."""
    new_group.attrs.update({key: value for key, value in old_group.attrs.items() if not key.isdecimal()})
    for name in old_group:
        old_group.copy(name, new_group)


def _copy_value_attributes(old_group: h5py.Group, new_group: h5py.Group) -> None:
    """Copy the attributes of `/value` and of its members, except `rawData`, because the new datasets are typed."""

    def copy_member_attributes(name: str, member: h5py.HLObject) -> None:
        if name in old_group:
            member.attrs.update(old_group[name].attrs)

    new_group.visititems(copy_member_attributes)
    new_group.attrs.update({key: value for key, value in old_group.attrs.items() if key != "rawData"})


def _merge_named_datasets(golden_path: Path, dump_path: Path, destination: Path) -> None:
    """Copy the golden to `destination`, and replace each output's dataset, keeping its layout and its batch axes."""
    samples = list(load_samples(dump_path))
    output_infos = samples[0].infos
    with open_tensors(golden_path, TensorFileSpec(output_infos, Role.OUTPUT)) as file:
        old_tensors = file.read(0)
    matching = match_tensors(output_infos, old_tensors.declared, old_tensors.has_names)
    old_indices = matching.matches
    if old_tensors.has_names and matching.method is not MatchMethod.NAME:
        # A dataset with another name than the output's may be unrelated data, so the output is added beside it.
        old_indices = [None] * len(output_infos)

    shutil.copyfile(golden_path, destination)
    with h5py.File(destination, "r+", locking=False) as new_file:
        for index, (info, old_index) in enumerate(zip(output_infos, old_indices)):
            name = info.name if old_tensors.has_names else str(index)
            old_shape: StaticShape = ()
            attributes = {}
            if old_index is not None:
                name = old_tensors.declared[old_index].name
                old_shape = new_file[name].shape
                attributes = dict(new_file[name].attrs)
                del new_file[name]
            array = _join_samples([sample.arrays[index] for sample in samples], info, old_shape)
            if array.dtype == object:
                new_file.create_dataset(name, data=encode_strings(array), dtype=h5py.string_dtype())
            else:
                new_file.create_dataset(name, data=upcast_bfloat16(array))
            new_file[name].attrs.update(attributes)


def _join_samples(arrays: list[Array], info: TensorInfo, old_shape: StaticShape) -> Array:
    """Return one output's samples as a single array, with the layout and batch axes that `old_shape` implies."""
    sample_shape = arrays[0].shape
    old_image_shape = old_shape[-3:]  # height, width and channels, in either order
    if info.layout in OTHER_LAYOUT and sample_shape[-3:] != old_image_shape:
        transposed_arrays = [transpose_array(array, OTHER_LAYOUT[info.layout]) for array in arrays]
        if transposed_arrays[0].shape[-3:] == old_image_shape:
            arrays = transposed_arrays
    has_sample_axis = old_shape[:1] == (len(arrays),) and len(old_shape) == len(sample_shape) + 1
    if has_sample_axis:
        return np.stack(arrays)
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
