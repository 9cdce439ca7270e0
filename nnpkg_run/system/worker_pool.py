"""Running tasks in worker processes, so that an engine that crashes or hangs fails only its own task.

The calling process is the supervisor. It sends each worker one pickled task at a time, receives the messages of
`worker_messages`, enforces timeouts, and cleans up after a worker that dies. `concurrent.futures` is not used because
it cannot kill a single task.
"""

import gc
import logging
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, cast, override

from ..errors import (
    CrashError,
    Error,
    ExternalError,
    UsageError,
    WorkerTimeoutError,
    catch_internal_errors,
    convert_exceptions,
)
from . import worker_channel
from .external_command import format_exit_status, kill_process_group
from .logs import PACKAGE_LOGGER
from .replacement import COMMIT_LOCK
from .temporary_files import LOG_SUFFIX, capture_output, read_last_lines, remove_path
from .worker_channel import TERMINATION_SIGNALS, block_signals, notify_supervisor
from .worker_messages import (
    CpuTimeLimit,
    CrashContext,
    CrashRecovery,
    ExternalProcess,
    LogRecord,
    ProgressUpdate,
    TaskFinished,
    TemporaryPath,
    WorkerMessage,
)

type Progress = Callable[[int, int], None]  # called with the number of completed items and the total
type Task[T] = Callable[[Progress], T]  # must be picklable

logger = logging.getLogger(__name__)
# The process-wide default is not used: it is forkserver, and any library that creates a lock makes it permanent.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_PROGRESS_INTERVAL_SECONDS = 0.1  # a task may report progress far more often than a progress bar is redrawn
_MAX_WAIT_SECONDS = 3600  # `wait` cannot take an infinite or very large timeout


class TaskOutcome[T](NamedTuple):
    task_index: int
    result: T | Error
    seconds: float


def ignore_progress(done: int, total: int) -> None:
    """Do nothing. This is the Progress callback for callers that display no progress."""


def run_in_workers[T](
    tasks: Sequence[Task[T]],
    workers: int = 1,
    timeouts: Sequence[float | None] = (),
    progress: Progress | None = None,
    has_passed: Callable[[T], bool] = lambda result: True,
    crash_context_log: Path | None = None,
) -> Generator[TaskOutcome[T]]:
    """Run `tasks` in at most `workers` processes, and yield their outcomes in order of completion.

    `timeouts` is empty, or has a limit in seconds (or None) for each task.

    Workers are reused, so an earlier task may have corrupted the process. A task that fails in a reused worker is
    therefore retried in a new one, and only the second outcome is yielded. A task fails if it ends with an
    ExternalError or if `has_passed(result)` is false. An InternalError is not retried.

    An Error's `crash_context` is the last CrashContext payload that its task sent. The earlier payloads of the same
    series are pickled to the file `crash_context_log`, if that is given.
    """
    pending_indices = deque(range(len(tasks)))
    busy_workers: list[_Worker[T]] = []

    def submit_task(worker: _Worker[T], index: int) -> None:
        worker.submit_task(index, tasks[index], timeouts[index] if timeouts else None)

    def fill_pool() -> None:
        while pending_indices and len(busy_workers) < workers:
            worker = _Worker[T](crash_context_log)
            busy_workers.append(worker)
            submit_task(worker, pending_indices.popleft())

    def has_failed(result: T | Error) -> bool:
        if isinstance(result, Error):
            return isinstance(result, ExternalError)
        return not has_passed(result)

    try:
        fill_pool()
        while busy_workers:
            ready_handles = _wait_for_workers(busy_workers)
            for worker in list(busy_workers):
                outcome = worker.poll_outcome(ready_handles, progress)
                if outcome is None:
                    continue
                needs_retry = worker.task_count > 1 and has_failed(outcome.result)
                if needs_retry:
                    pending_indices.appendleft(outcome.task_index)
                # The next task starts before the yield, so that it runs while the caller handles this outcome.
                if pending_indices and worker.is_idle and not needs_retry:
                    submit_task(worker, pending_indices.popleft())
                else:
                    worker.stop_process()
                    busy_workers.remove(worker)
                    fill_pool()
                if not needs_retry:
                    yield outcome
    finally:
        with block_signals():
            for worker in busy_workers:
                worker.stop_process()


def run_in_worker[T](
    task: Task[T], timeout: float | None, progress: Progress | None, crash_context_log: Path | None = None
) -> T:
    """Run one task in a new worker, and return its result or raise its Error. See `run_in_workers`."""
    (outcome,) = run_in_workers([task], timeouts=[timeout], progress=progress, crash_context_log=crash_context_log)
    if isinstance(outcome.result, Error):
        raise outcome.result
    return outcome.result


def _wait_for_workers(workers: Sequence[_Worker[Any]]) -> Sequence[object]:
    """Block until a worker sends a message, exits or reaches its deadline. Return the handles that are ready."""
    seconds_to_deadline = min(worker.deadline for worker in workers) - time.monotonic()
    handles = [handle for worker in workers for handle in (worker.connection, worker.process.sentinel)]
    return wait(handles, timeout=min(max(seconds_to_deadline, 0), _MAX_WAIT_SECONDS))


class _Worker[T]:
    """The supervisor's handle on a worker process, with the state that the worker has reported."""

    def __init__(self, crash_context_log: Path | None) -> None:
        self.task_count = 0
        self.is_idle = True  # False while a task is running, and after it has crashed or timed out
        self.deadline = math.inf
        self._crash_context_log = crash_context_log
        self._task_index = 0
        self._start_time = 0.0
        self._timeout: float | None = None

        # Set by the worker's messages.
        self._temporary_paths: list[Path] = []
        self._crash_context: bytes | None = None
        self._recover: Callable[[], None] | None = None
        self._cpu_limit_error: Error | None = None
        self._external_pid: int | None = None

        context: Any = multiprocessing.get_context(START_METHOD)
        self.connection, worker_connection = context.Pipe()
        log_level = PACKAGE_LOGGER.getEffectiveLevel()
        self.process = context.Process(target=_serve_tasks, args=(worker_connection, log_level), daemon=True)
        with block_signals():  # otherwise Ctrl-C could print a traceback in a worker that has not set its handlers yet
            self.process.start()
        worker_connection.close()

    def submit_task(self, index: int, task: Task[T], timeout: float | None) -> None:
        self.task_count += 1
        self.is_idle = False
        self._task_index = index
        self._start_time = time.monotonic()
        self._timeout = timeout
        self.deadline = self._start_time + (timeout or math.inf)
        self._temporary_paths = []
        self._crash_context = None
        with suppress(OSError):  # the worker has died, which `poll_outcome` will report
            self.connection.send(task)

    def poll_outcome(self, ready_handles: Sequence[object], progress: Progress | None) -> TaskOutcome[T] | None:
        """Handle the worker's messages. Return the outcome of its task, or None if that is still running."""
        has_exited = self.process.sentinel in ready_handles
        finished = None
        if has_exited or self.connection in ready_handles:
            finished = self._receive_messages(progress)

        if finished is not None:
            self.is_idle = True
            result = cast("T | Error", finished.result)
        elif has_exited:
            result = self._make_exit_error()
        elif time.monotonic() >= self.deadline:
            result = self._make_timeout_error()
        else:
            return None
        if isinstance(result, Error):
            result.crash_context = self._crash_context
        return TaskOutcome(self._task_index, result, time.monotonic() - self._start_time)

    def stop_process(self) -> None:
        """Kill the worker and its external program, and clean up their files. A second call does nothing."""
        with block_signals():
            if self.connection.closed:
                return
            self.process.kill()
            self.process.join()
            self._crash_context_log = None  # the log must stay consistent with the error that was reported
            self._receive_messages(progress=None)  # the worker may have reported a path just before it died
            kill_process_group(self._external_pid)
            if self._recover:
                self._recover()
            for path in self._temporary_paths:
                remove_path(path)
            self.connection.close()
            self.process.close()

    def _receive_messages(self, progress: Progress | None) -> TaskFinished | None:
        """Handle the queued messages, up to a TaskFinished message. Return that one, or None if there is none."""
        # A signal in the middle of a message would corrupt the stream, and lose the temporary paths that follow.
        with block_signals(), suppress(EOFError, OSError):
            while self.connection.poll():
                message: WorkerMessage = self.connection.recv()
                match message:
                    case TaskFinished():
                        return message
                    case TemporaryPath(path):
                        self._temporary_paths.append(path)
                    case CrashContext(payload, continues_series):
                        self._record_crash_context(payload, continues_series)
                    case CrashRecovery(recover):
                        self._recover = recover
                    case LogRecord(logger_name, level, text):
                        logging.getLogger(logger_name).log(level, text)
                    case CpuTimeLimit(error):
                        self._cpu_limit_error = error
                    case ExternalProcess(pid):
                        self._external_pid = pid
                    case ProgressUpdate(done, total) if progress:
                        progress(done, total)
        return None

    def _record_crash_context(self, payload: bytes, continues_series: bool) -> None:
        """Store `payload`. Append its predecessor to the log if the series continues, and otherwise clear the log."""
        if self._crash_context_log and continues_series:
            with (
                convert_exceptions(UsageError, "cannot save the inputs in a temporary file"),
                self._crash_context_log.open("ab") as log_file,
            ):
                pickle.dump(self._crash_context, log_file)
        elif self._crash_context_log:
            self._crash_context_log.unlink(missing_ok=True)
        self._crash_context = payload

    def _make_exit_error(self) -> Error:
        self.process.join()
        if self._cpu_limit_error and self.process.exitcode == -signal.SIGVTALRM:
            return self._cpu_limit_error
        message = f"the engine crashed with {format_exit_status(self.process.exitcode)}"
        return CrashError(self._append_captured_output(message))

    def _make_timeout_error(self) -> Error:
        message = f"timeout: no result after {self._timeout:g} s"
        if self._external_pid:
            message += ", with the engine's program still running"
        return WorkerTimeoutError(self._append_captured_output(message))

    def _append_captured_output(self, message: str) -> str:
        """Return `message`, followed by the last lines that the worker and its external program printed."""
        lines = [message]
        for path in self._temporary_paths:
            if path.suffix == LOG_SUFFIX:
                lines += read_last_lines(path)
        return "\n  ".join(lines)


# Everything below runs in the worker process.


def _serve_tasks(connection: Connection, log_level: int) -> None:
    """Run the tasks that arrive on `connection` until it closes. This is the worker's entry point."""
    _configure_worker(log_level)
    supervisor = _SupervisorConnection(connection)
    worker_channel.listeners.append(supervisor.send_message)
    threading.Thread(target=supervisor.clean_up_if_orphaned, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            supervisor.serve_task()
            gc.collect()  # a reference cycle could keep a whole model alive
            gc.freeze()  # what remains is modules; rescanning them would add over 10 ms to every task


def _configure_worker(log_level: int) -> None:
    PACKAGE_LOGGER.handlers = [_SupervisorLogHandler()]
    PACKAGE_LOGGER.propagate = False
    PACKAGE_LOGGER.setLevel(log_level)
    # The supervisor receives these signals too. It responds with SIGKILL, which also stops native code.
    for signal_number in TERMINATION_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    with suppress(ImportError):  # Windows has no `resource` module
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an engine's crash must not leave a core dump


def _run_task[T](task: Task[T], progress: Progress) -> T | Error:
    """Return the result of `task` or the Error that it raises, with stdout and stderr captured."""
    try:
        with catch_internal_errors(), capture_output(1, 2) as log_path:
            try:
                return task(progress)
            finally:
                if logger.isEnabledFor(logging.DEBUG) and (output := log_path.read_text(errors="replace").strip()):
                    logger.debug("the worker printed:\n%s", output)
    except Error as error:
        return error


class _SupervisorLogHandler(logging.Handler):
    """Forwards a worker's log records to the supervisor, because the worker's stderr is captured."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        notify_supervisor(LogRecord(record.name, record.levelno, self.format(record)))


class _SupervisorConnection:
    """The worker's end of the connection. It tracks the resources to release if the supervisor dies first."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._temporary_paths: list[Path] = []
        self._external_pid: int | None = None
        self._next_progress_time = 0.0

    def serve_task(self) -> None:
        """Wait for a task, run it, and send its result."""
        self._temporary_paths.clear()
        task = self._connection.recv()
        self.send_message(TaskFinished(_run_task(task, self._send_progress)))

    def send_message(self, message: WorkerMessage) -> None:
        match message:
            case TemporaryPath(path):
                self._temporary_paths.append(path)
            case ExternalProcess(pid):
                self._external_pid = pid
        self._connection.send(message)

    def _send_progress(self, done: int, total: int) -> None:
        now = time.monotonic()
        if now >= self._next_progress_time:
            self._next_progress_time = now + _PROGRESS_INTERVAL_SECONDS
            self.send_message(ProgressUpdate(done, total))

    def clean_up_if_orphaned(self) -> None:
        """Wait for the supervisor to die, as by SIGKILL. Then do the cleanup that it would have done, and exit."""
        supervisor_process = multiprocessing.parent_process()
        if supervisor_process is None:
            return
        supervisor_process.join()
        COMMIT_LOCK.acquire()  # let a commit of output files finish, and prevent another from starting
        kill_process_group(self._external_pid)
        for path in self._temporary_paths:
            remove_path(path)
        os._exit(1)  # required: `sys.exit` would end only this thread, while the main thread may be in native code
