"""The messages that a worker process sends to its supervisor, the process that started it (see `worker_pool`)."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..errors import Error


class TaskFinished(NamedTuple):
    result: object  # the task's return value, or the Error that it raised


class ProgressUpdate(NamedTuple):
    done: int
    total: int


class LogRecord(NamedTuple):
    logger_name: str
    level: int
    text: str


class TemporaryPath(NamedTuple):
    """A path that the worker is about to create, and that the supervisor removes if the worker dies."""

    path: Path


class CrashContext(NamedTuple):
    """Pickled data about what the worker is about to run, which the supervisor attaches to the task's error."""

    payload: bytes
    continues_series: bool = False  # reproducing a failure needs the earlier payloads too, as with a stateful model


class CrashRecovery(NamedTuple):
    """A picklable function that the supervisor calls if the worker dies. None withdraws the previous one."""

    recover: Callable[[], None] | None


class CpuTimeLimit(NamedTuple):
    """The error to report if the worker exceeds the CPU time limit that it has just set."""

    error: Error


class ExternalProcess(NamedTuple):
    """The process group that the worker is waiting for, or None once it has ended."""

    pid: int | None


type WorkerMessage = (
    TaskFinished
    | ProgressUpdate
    | LogRecord
    | TemporaryPath
    | CrashContext
    | CrashRecovery
    | CpuTimeLimit
    | ExternalProcess
)
