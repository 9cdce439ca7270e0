"""Running an external program in its own process group, which is killed before the command exits."""

import logging
import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import UsageError, convert_exceptions
from .worker_channel import TERMINATION_SIGNALS, notify_supervisor
from .worker_messages import ExternalProcess

logger = logging.getLogger(__name__)


def run_program(argv: Sequence[str], log_path: Path) -> int:
    """Run `argv` without a shell, with stdout and stderr redirected to `log_path`.

    Return the exit code, or the negated number of the signal that killed the program.
    """
    logger.info("running %s", argv[0])  # the arguments may contain a password
    with log_path.open("wb") as log_file, convert_exceptions(UsageError, f"cannot start the program {argv[0]}"):
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=_reset_termination_signals,
        )
    try:
        notify_supervisor(ExternalProcess(process.pid))
        # WNOWAIT leaves the process unreaped, so that its process group id cannot be reused before the kill below.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    finally:
        kill_process_group(process.pid)  # the program may have left child processes running
        process.wait()
        notify_supervisor(ExternalProcess(None))
    return process.returncode


def _reset_termination_signals() -> None:
    """Restore the default handling: a worker ignores and blocks these signals, and its children inherit that."""
    for signal_number in TERMINATION_SIGNALS:
        signal.signal(signal_number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, TERMINATION_SIGNALS)


def kill_process_group(pid: int | None) -> None:
    """Kill a program that `run_program` started, and its descendants. Do nothing if `pid` is None."""
    if pid:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def format_exit_status(exit_code: int) -> str:
    """Return text such as `exit code 2`, or `SIGSEGV (Segmentation fault)` for a negated signal number."""
    signal_number = -exit_code
    if signal_number in signal.Signals:
        return f"{signal.Signals(signal_number).name} ({signal.strsignal(signal_number)})"
    return f"exit code {exit_code}"
