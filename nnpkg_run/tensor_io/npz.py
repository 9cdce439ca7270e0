"""Read and write numpy's `.npz` format, a zip archive with one `.npy` member for each named tensor.

nnpkg_run stores its metadata as JSON in zip comments, which numpy ignores. The archive's comment has the format version
and the origin (the model and engine settings of the run), and each member's comment has its `TensorInfo`.
"""

import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ..errors import UsageError, convert_exceptions
from ..model.formats import is_zip, read_header
from ..package.detection import list_zip_members
from ..system.host import check_size
from ..system.output_files import FileKind, Transaction
from ..tensor.dtypes import Array
from ..tensor.info import TensorInfo
from ..tensor.tensors import Tensors
from . import npy
from .base import SampleWriter, TensorFile
from .metadata import FORMAT_VERSION, check_format_version, extract_origin, restore_tensor

_COMMENT_PREFIX = b"nnpkg_run "  # starts the archive's comment if nnpkg_run wrote the file
_MAX_COMMENT_BYTES = 65535  # the limit of the zip format
_POSITIONAL_NAME = re.compile(r"arr_\d+")  # np.savez names its positional arguments arr_0, arr_1 and so on


def _is_npz_file(path: Path) -> bool:
    names = list_zip_members(path)
    return names is not None and is_zip(read_header(path)) and all(name.endswith(".npy") for name in names)


# The existing files that an .npz dump may overwrite.
_NPZ_DUMP = FileKind("an .npz file", _is_npz_file)


def read_file(path: Path) -> TensorFile:
    arrays = []
    infos = []
    with zipfile.ZipFile(path) as archive:
        has_metadata = archive.comment.startswith(_COMMENT_PREFIX)
        header = json.loads(archive.comment.removeprefix(_COMMENT_PREFIX)) if has_metadata else {}
        check_format_version(header.get("format_version", 0), path)
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if archive.infolist() and not members:
            raise UsageError(f"{path} is a zip archive without .npy members")
        for member in members:
            array, info = _read_member(archive, member, f"{member.filename} in {path}", has_metadata)
            arrays.append(array)
            infos.append(info)
    has_names = not all(_POSITIONAL_NAME.fullmatch(info.name) for info in infos)
    file = TensorFile.from_sample(path, Tensors(infos, arrays, extract_origin(header), has_names))
    file.allows_extra_tensors = not has_metadata
    file.location_formatter = lambda index, sample_index: f"{infos[index].name!r} in {path}"
    return file


def _read_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, label: str, has_metadata: bool
) -> tuple[Array, TensorInfo]:
    """Return the array in `member` and its metadata. `label` names the member in errors."""
    check_size(member.file_size, label)
    name = member.filename.removesuffix(".npy")
    recorded_info = None
    if has_metadata and member.comment:
        recorded_info = TensorInfo.from_json(json.loads(member.comment))
        name = recorded_info.name
    with archive.open(member) as file:
        return restore_tensor(npy.read_array(file, label), recorded_info, name)


@contextmanager
def open_writer(transaction: Transaction, path: Path) -> Iterator[SampleWriter]:
    """Yield a function that writes one sample. `transaction` moves the file to `path`."""
    staged_path = transaction.stage_file(path, _NPZ_DUMP)

    def write_sample(tensors: Tensors) -> None:
        with convert_exceptions(UsageError, f"cannot write {path}"), zipfile.ZipFile(staged_path, "w") as archive:
            header = {"format_version": FORMAT_VERSION, **tensors.origin}
            archive.comment = _COMMENT_PREFIX + json.dumps(header).encode()
            for index, (info, array) in enumerate(zip(tensors.infos, tensors.arrays)):
                member = _create_named_member(info) if tensors.has_names else zipfile.ZipInfo(f"arr_{index}.npy")
                storage_dtype = str if array.dtype == object else None  # numpy would have to pickle objects
                with archive.open(member, "w", force_zip64=True) as file:
                    np.save(file, np.asarray(array, storage_dtype), allow_pickle=False)

    yield write_sample


def _create_named_member(info: TensorInfo) -> zipfile.ZipInfo:
    """Return the zip entry for a tensor, with `info` in its comment."""
    member = zipfile.ZipInfo(f"{info.name}.npy")
    member.comment = json.dumps(info.as_json()).encode()
    if len(member.comment) > _MAX_COMMENT_BYTES:
        message = f"the {info.quantization} of {info.name!r} exceed the metadata size limit of .npz"
        raise UsageError(message, "dump to HDF5")
    return member
