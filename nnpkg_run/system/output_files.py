"""Overwrite checks, and the transaction through which every output is written.

An existing, non-empty regular file is replaced only if the command does not read it (`check_distinct_files`), and it is
of the kind that is being written (`check_replaceable`). Each output is first staged, that is, written under a temporary
name in its target's directory. The commit then renames all staged files onto their targets.
"""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import UsageError, convert_exceptions
from .replacement import Replacement, commit_replacements
from .temporary_files import make_temporary_path

logger = logging.getLogger(__name__)


class FileKind(NamedTuple):
    """A kind of output file. `matches` returns True for an existing file that a new one may replace."""

    description: str
    matches: Callable[[Path], bool]


def convert_write_errors(path: Path) -> AbstractContextManager[None]:
    """Return a context manager that converts an I/O failure to the UsageError "cannot write `path`"."""
    return convert_exceptions(UsageError, f"cannot write {path}")


def check_replaceable(path: Path, kind: FileKind) -> None:
    """Raise UsageError unless a file of this `kind` may be written to `path`."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a directory")
    with convert_write_errors(path):
        _resolve_path(path).parent.stat()
        if not path.is_file():
            return
        if path.stat().st_size and not kind.matches(path):
            message = f"cannot write {path}: it exists and is not {kind.description}"
            raise UsageError(message, "choose another name, or remove the file first")
        path.open("ab").close()  # tests write permission, which a rename would bypass


def check_distinct_files(read_paths: Iterable[Path], write_paths: Iterable[Path]) -> None:
    """Raise UsageError if one of `write_paths` is also read, written twice, or is this process's stdout or stderr."""
    conflicts = {_get_file_identity(path): "reads it" for path in read_paths}
    conflicts |= {
        _get_file_identity(Path(stream)): "prints its report there" for stream in ("/dev/stdout", "/dev/stderr")
    }
    for path in write_paths:
        if path.is_char_device():
            continue
        identity = _get_file_identity(path)
        if identity in conflicts:
            raise UsageError(f"cannot write {path}: this command {conflicts[identity]}", "choose another name")
        conflicts[identity] = "already writes it"


def _get_file_identity(path: Path) -> object:
    """Return a value that is equal for all names of a file: relative or absolute, through symbolic or hard links."""
    try:
        status = path.stat()
    except OSError:
        return _resolve_path(path)
    return status.st_dev, status.st_ino


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def copy_permissions(source: Path, destination: Path) -> None:
    """Give `destination` the mode of `source`, and its owner and group if the process has permission."""
    status = source.stat()
    with suppress(OSError):
        shutil.chown(destination, status.st_uid, status.st_gid)
    shutil.copymode(source, destination)


class Transaction:
    """Files that are staged beside their targets, and replace all of them together. See `open_transaction`."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._staged: dict[Path, Path | None] = {}  # by target; None removes the target
        self._streams: dict[Path, Path] = {}  # by device or pipe, which gets a copy and not a rename

    def stage_file(self, target: Path, kind: FileKind) -> Path:
        """Return an empty file that becomes `target`. A symbolic link at `target` stays, and is written through."""
        check_replaceable(target, kind)
        with convert_write_errors(target):
            if target.exists() and not target.is_file():
                staged = self._streams[target] = self._stack.enter_context(make_temporary_path())
                staged.touch(mode=0o600, exist_ok=False)
                return staged
            staged = self.stage_path(_resolve_path(target))
            staged.touch(exist_ok=False)
            if target.exists():
                copy_permissions(target, staged)
        return staged

    def stage_path(self, target: Path) -> Path:
        """Return an unused path beside `target`, where the caller creates the file or directory that replaces it.

        The caller must copy any content of `target` that should be preserved.
        """
        staged = self._stack.enter_context(make_temporary_path(target.parent))
        self._staged[target] = staged
        return staged

    def stage_removal(self, target: Path) -> None:
        self._staged[target] = None

    def commit(self) -> None:
        """Copy the staged data to devices and pipes, and then replace all other targets."""
        for target, staged in self._streams.items():
            with convert_write_errors(target), staged.open("rb") as source, target.open("wb") as destination:
                shutil.copyfileobj(source, destination)
        if self._staged:
            targets = ", ".join(map(str, self._staged))
            logger.info("writing %s", targets)
            with convert_exceptions(UsageError, f"cannot write {targets}"):
                commit_replacements([Replacement(target, staged) for target, staged in self._staged.items()])


@contextmanager
def open_transaction() -> Iterator[Transaction]:
    """Yield a transaction, and commit it if the block does not raise."""
    with ExitStack() as stack:
        transaction = Transaction(stack)
        yield transaction
        transaction.commit()


@contextmanager
def write_atomically(target: Path, kind: FileKind) -> Iterator[Path]:
    """Yield an empty file, which becomes `target` if the block does not raise."""
    with open_transaction() as transaction, convert_write_errors(target):
        yield transaction.stage_file(target, kind)


def write_text_atomically(target: Path, kind: FileKind, text: str) -> None:
    with write_atomically(target, kind) as staged:
        staged.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
