"""Temporary files and directories, which the supervisor removes if the worker that created them dies."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import UsageError, convert_exceptions
from .worker_channel import block_signals, notify_supervisor
from .worker_messages import TemporaryPath

LOG_SUFFIX = ".log"  # the supervisor quotes the temporary files with this suffix in a crash or timeout error
_TEMPORARY_PREFIX = ".nnpkg_run-"
_MAX_LOG_LINE_LENGTH = 300  # characters of a log line that an error message quotes


def make_temporary_name(suffix: str) -> str:
    return f"{_TEMPORARY_PREFIX}{os.urandom(8).hex()}{suffix}"


def is_temporary(path: Path) -> bool:
    return path.name.startswith(_TEMPORARY_PREFIX)


def remove_path(path: Path) -> None:
    """Remove a file or a directory tree, ignoring errors."""
    with block_signals(), suppress(OSError):
        if path.is_dir(follow_symlinks=False):
            for directory, _, _ in path.walk():
                with suppress(OSError):
                    directory.chmod(0o700)  # the entries of a read-only directory cannot be removed
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


@contextmanager
def make_temporary_path(directory: Path | None = None, suffix: str = ".tmp") -> Iterator[Path]:
    """Yield an unused path in `directory` (default: the system's), and remove whatever the block creates there."""
    path = (directory or Path(tempfile.gettempdir())) / make_temporary_name(suffix)
    notify_supervisor(TemporaryPath(path))  # before the path exists, so that no crash can leave it unreported
    try:
        yield path
    finally:
        remove_path(path)


@contextmanager
def make_temporary_directory() -> Iterator[Path]:
    with make_temporary_path() as path:
        with convert_exceptions(UsageError, f"cannot create a temporary directory in {path.parent}"):
            path.mkdir(mode=0o700)
        yield path


@contextmanager
def capture_output(*descriptors: int) -> Iterator[Path]:
    """Redirect the file `descriptors` to a temporary log file, and yield its path. This captures native code too."""
    with make_temporary_path(suffix=LOG_SUFFIX) as path:
        with convert_exceptions(UsageError, f"cannot create a temporary file in {path.parent}"):
            log_descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        saved_descriptors = [os.dup(descriptor) for descriptor in descriptors]
        try:
            for descriptor in descriptors:
                os.dup2(log_descriptor, descriptor)
            yield path
        finally:
            for descriptor, saved_descriptor in zip(descriptors, saved_descriptors):
                os.dup2(saved_descriptor, descriptor)
                os.close(saved_descriptor)
            os.close(log_descriptor)


def read_last_lines(log_path: Path, count: int = 4) -> list[str]:
    """Return the last `count` lines of a captured log, skipping blank lines and the engines' `INFO` messages."""
    if not log_path.exists():
        return []
    lines = log_path.read_text(errors="replace").splitlines()
    relevant_lines = [line.strip() for line in lines if line.strip() and not line.startswith("INFO")]
    return [line[:_MAX_LOG_LINE_LENGTH] for line in relevant_lines[-count:]]
