"""The channel from a worker process to its supervisor, and the signal handling of both.

The supervisor is the process that started the worker (see `worker_pool`). A worker reports what the supervisor needs
to clean up and to explain the failure if the worker dies. Outside a worker, messages are discarded.
"""

import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from ..errors import Error
from .worker_messages import CpuTimeLimit, WorkerMessage

TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)
]

# The functions that receive each message. A worker process registers one, and in other processes the list is empty.
listeners: list[Callable[[WorkerMessage], None]] = []


def notify_supervisor(message: WorkerMessage) -> None:
    for listener in listeners:
        listener(message)


def prepare_process() -> None:
    """Configure a supervisor process. Termination signals then raise SystemExit, so that `finally` blocks run.

    This changes process-wide state, so it must not be called in the process of a Python API caller.
    """
    # OpenBLAS would start a thread for each CPU, and our matrix products are too small to benefit.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # a short run is mostly imports, which create many objects and no garbage
    for signal_number in TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) is not signal.SIG_IGN:  # respect nohup
            signal.signal(signal_number, _raise_system_exit)


def _raise_system_exit(signal_number: int, frame: FrameType | None) -> None:
    # timeout(1) signals a process and then its group. The second signal must not interrupt the cleanup.
    for other_number in TERMINATION_SIGNALS:
        signal.signal(other_number, lambda signal_number, frame: None)
    sys.exit(128 + signal_number)  # the shell's exit code for a process that a signal killed


@contextmanager
def block_signals() -> Iterator[None]:
    """Defer TERMINATION_SIGNALS until the block ends. A process that is started in the block inherits the mask."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, TERMINATION_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def limit_cpu_time(seconds: float, error: Error) -> Iterator[None]:
    """Kill this worker if the block uses more than `seconds` of CPU time, and have the supervisor report `error`.

    This ends an infinite loop in native code, which no Python exception can. Outside a worker there is no limit.
    """
    if not listeners or sys.platform == "win32":
        yield
        return
    notify_supervisor(CpuTimeLimit(error))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
