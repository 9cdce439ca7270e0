"""Detect the format of a model file from its first bytes, without parsing it."""

from pathlib import Path

from ..errors import UnreadableModelError
from .source import ModelSource

MODEL_FORMATS = ("onnx", "ort", "tflite", "circle")
_HEADER_SIZE = 64  # bytes; enough for every magic number that is checked
# A flatbuffer has a four-byte file identifier after the offset of its root table.
_FORMAT_BY_FILE_IDENTIFIER = {b"TFL3": "tflite", b"CIR0": "circle", b"ORTM": "ort"}


def read_header(path: Path, size: int = _HEADER_SIZE) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def detect_flatbuffer_format(header: bytes) -> str | None:
    """Return "tflite", "circle" or "ort" if `header` has the file identifier of that format, and otherwise None."""
    return _FORMAT_BY_FILE_IDENTIFIER.get(header[4:8])


def is_zip(header: bytes) -> bool:
    # The root offset of a flatbuffer can start with the same two bytes.
    return header.startswith(b"PK") and not detect_flatbuffer_format(header)


def detect_model_format(source: ModelSource) -> str:
    """Return one of MODEL_FORMATS. ONNX has no magic number, so any unrecognized content is taken to be ONNX."""
    header = source.read_data()[:_HEADER_SIZE]
    if not header:
        raise UnreadableModelError(f"{source.display_name} is empty")
    check_not_lfs_pointer(header, source.display_name)
    return detect_flatbuffer_format(header) or "onnx"


def check_not_lfs_pointer(header: bytes, display_name: str) -> None:
    if header.startswith(b"version https://git-lfs"):
        raise UnreadableModelError(f"{display_name} is a Git LFS pointer, not a model", "fetch it with `git lfs pull`")
