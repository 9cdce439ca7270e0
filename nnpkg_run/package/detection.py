"""Recognize packages and models by their names and first bytes, without parsing them."""

import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path

from ..errors import UnreadableModelError, convert_exceptions
from ..model.formats import MODEL_FORMATS, detect_flatbuffer_format, is_zip, read_header
from ..model.source import ModelSource
from .manifest import MANIFEST

# ONNX has no magic number, so this matches the protobuf fields that its writers put first.
_ONNX_HEADER_PATTERN = re.compile(
    rb"""
    \x08[\x03-\x14]                          # ir_version, from 3 to 20
    (?: [\x12\x1a\x22\x32](?:\x00|.[ -~])    # a string, such as producer_name, that is empty or starts with ASCII
      | \x28.[\x32\x3a]                      # model_version, followed by doc_string or graph
      | \x3a.{1,5}\x0a                       # graph, its length, and its first node
    )
    """,
    re.DOTALL | re.VERBOSE,
)
# A zip member that is a MANIFEST or a golden. A misnamed MANIFEST matches too, so that opening the zip reports it.
_PACKAGE_MEMBER_PATTERN = re.compile(r"(^|[/\\])metadata[/\\](manifest[^/\\]*$|tc[/\\])", re.IGNORECASE)
_MAX_WEIGHTS_DEPTH = 3  # the number of directories above a file that are searched for a model that uses it
_PYTORCH_MAGIC_NUMBERS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # its zip format, and its older pickle format


def is_onnx_data_set(path: Path) -> bool:
    """Return True for one of ONNX's `test_data_set_N` directories, which holds one sample."""
    return path.is_dir() and any((path / name).exists() for name in ("input_0.pb", "output_0.pb"))


def list_zip_members(path: Path) -> list[str] | None:
    """Return the member names of a zip, an empty list if `path` is not a zip, or None if it cannot be read."""
    with suppress(UnreadableModelError), convert_exceptions(UnreadableModelError, f"cannot list {path}"):
        if not path.is_file() or not is_zip(read_header(path)):
            return []
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    return None


def is_package(path: Path) -> bool:
    """Return True if `path` is a package directory or a zipped package, or may be a damaged zipped package."""
    if path.is_dir():
        return (path / MANIFEST).is_file()
    member_names = list_zip_members(path)
    if not member_names:
        # A corrupt zip or a Git LFS pointer counts as a package, so that it is reported instead of skipped.
        return path.suffix.lower() == ".zip" and path.is_file()
    return any(map(_PACKAGE_MEMBER_PATTERN.search, member_names))


def is_model(path: Path) -> bool:
    """Return True if `path` is a package, or has the suffix or the magic number of a model file."""
    if is_package(path):
        return True
    if path.suffix.lower().removeprefix(".") in MODEL_FORMATS and not path.is_dir():
        return True
    try:
        return path.is_file() and detect_flatbuffer_format(read_header(path)) is not None
    except OSError:
        return False


def is_model_or_weights(path: Path) -> bool:
    """Return True if the file looks like a model or like a model's weights.

    A raw tensor dump has no magic number, so this check prevents it from overwriting a model with a similar name.
    """
    header = read_header(path)
    if is_model(path) or _ONNX_HEADER_PATTERN.match(header):
        return True
    if path.suffix.lower() == ".bin":
        is_pytorch_weights = header.startswith(_PYTORCH_MAGIC_NUMBERS)
        is_openvino_weights = path.with_suffix(".xml").exists()
        if is_pytorch_weights or is_openvino_weights:
            return True
    absolute_path = path.absolute()
    directories = absolute_path.parents[:_MAX_WEIGHTS_DEPTH]
    return any(_is_onnx_weights_file(absolute_path, directory) for directory in directories)


def _is_onnx_weights_file(path: Path, directory: Path) -> bool:
    """Return True if an ONNX model in `directory` has `path` as the location of external data."""
    location = os.fsencode(path.relative_to(directory).as_posix())
    # The serialized key-value entry: the key, the protobuf tag of the value, the value's length, and the value.
    serialized_entry = b"location\x12" + bytes([len(location) % 256]) + location
    for model_path in directory.glob("*.onnx", case_sensitive=False):
        if model_path.is_file() and ModelSource(model_path, str(model_path)).read_data().find(serialized_entry, 0) >= 0:
            return True
    return False
