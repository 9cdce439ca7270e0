"""The errors that users see, each with its exit code and JSON status."""

import logging
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from .status import Status

logger = logging.getLogger(__name__)
# These packages raise AttributeError or TypeError for corrupt data. Anywhere else, those indicate a bug.
_PARSER_PACKAGES = ("flatbuffers", "ai_edge_litert", "circle_schema", "ort_flatbuffers_py", "h5py", "PIL")


class Error(Exception):
    """The base class of nnpkg_run's errors.

    `message` states the problem, `hint` suggests a remedy, and `replay` is a command line that reproduces the error.
    """

    exit_code = 3
    status = Status.ERROR
    crash_context: bytes | None = None  # the pickled inputs or options that the worker was running

    def __init__(self, message: str, hint: str | None = None, replay: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.replay = replay

    def __str__(self) -> str:
        lines = [self.message] if self.message else []
        if self.hint:
            lines.append(f"hint: {self.hint}")
        if self.replay:
            lines.append(f"replay: {self.replay}")
        return "\n".join(lines)


class InternalError(Error):
    """A bug in nnpkg_run. Code that recovers from an error catches ExternalError, so that this one propagates."""

    exit_code = 4


class ExternalError(Error):
    """A failure that the arguments, the data, the model or the engine caused."""


class UsageError(ExternalError):
    """Invalid arguments, or a data file that is unreadable or does not match the model's tensors."""

    exit_code = 2


class ModelError(ExternalError):
    """The model or package could not be loaded or run."""


class UnreadableModelError(ModelError):
    """The file is missing, corrupt or not a model. The `xfail` setting does not apply to this error."""


class InferenceError(ModelError):
    """The engine loaded the model but rejected these inputs."""

    sample = 0  # the index of the rejected sample


class CrashError(ModelError):
    """The worker process died."""

    status = Status.CRASH


class WorkerTimeoutError(ModelError):
    """The worker process exceeded `--timeout`."""

    status = Status.TIMEOUT


class FormatError(ValueError):
    """One of our parsers found malformed or unsupported data. `convert_exceptions` adds the file's name."""


def format_exception_message(error: BaseException) -> str:
    """Return the message of a library's exception as a single line."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    if match := re.search(r"errno = (\d+)", str(error)):  # HDF5 embeds the errno in a long diagnostic message
        return os.strerror(int(match[1]))
    return " ".join(str(error).split()) or type(error).__name__


def is_library_exception(error: Exception) -> bool:
    """Return True if another package raised `error`, and not because we called it incorrectly."""
    *_, (innermost_frame, _) = traceback.walk_tb(error.__traceback__)
    package: str = innermost_frame.f_globals.get("__name__", "").partition(".")[0]
    if isinstance(error, AttributeError | NameError | TypeError):
        return package in _PARSER_PACKAGES
    return package != __package__


@contextmanager
def convert_exceptions(error_type: type[Error], context: str, *exception_types: type[Exception]) -> Iterator[None]:
    """Raise `error_type`, with `context` before the cause, for a failure of a library call in the block.

    Such a failure is an OSError, a FormatError, or an exception raised inside another package. A C function has no
    stack frame of its own, so `exception_types` must list the exceptions of the C functions that the block calls
    directly. Any other exception is a bug in nnpkg_run, and propagates unchanged.
    """
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if not isinstance(error, (OSError, FormatError, *exception_types)) and not is_library_exception(error):
            raise
        logger.debug(context, exc_info=True)
        raise error_type(f"{context}: {format_exception_message(error)}") from error


@contextmanager
def catch_internal_errors() -> Iterator[None]:
    """Convert an exception in the block that is not an Error to InternalError, or a MemoryError to ModelError."""
    try:
        yield
    except Error:
        raise
    except MemoryError as error:
        raise ModelError(f"out of memory: {format_exception_message(error)}") from error
    except Exception as error:
        logger.exception("internal error")
        message = f"internal error: {type(error).__name__}: {format_exception_message(error)}"
        internal_error = InternalError(message, "this is a bug in nnpkg_run; -v prints the traceback")
        internal_error.add_note(traceback.format_exc())  # unlike __cause__, a note survives pickling
        raise internal_error from error
