"""Access the bytes of a model, whether it is in a file or in memory."""

import mmap
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from ..errors import UnreadableModelError, convert_exceptions

IN_MEMORY_MODEL_NAME = "model in memory"


@dataclass(frozen=True)
class ModelSource:
    """The location of a serialized model.

    If `content` is None, the model is the file at `path`. Otherwise it is `content`, and `path` is the file that it was
    derived from, which is needed to locate external weights. Messages call the model `display_name`.
    """

    path: Path
    display_name: str
    content: bytes | None = field(default=None, repr=False)

    def read_data(self) -> bytes | mmap.mmap:
        """Return the model's bytes. A file is memory-mapped, not copied."""
        if self.content is not None:
            return self.content
        with convert_exceptions(UnreadableModelError, f"cannot read {self.display_name}"), self.path.open("rb") as file:
            if self.path.stat().st_size == 0:  # mmap rejects an empty file
                return b""
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def get_model_name(model: Path | bytes) -> str:
    """Return the name of `model` for messages."""
    return IN_MEMORY_MODEL_NAME if isinstance(model, bytes) else str(model)


def is_contained_path(relative_path: str) -> bool:
    """Return True if `relative_path` has no root, drive or ".." component, in either POSIX or Windows syntax."""
    path = PureWindowsPath(relative_path)
    return not path.anchor and ".." not in path.parts
