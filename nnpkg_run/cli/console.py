"""The `nnpkg_run` executable: it sets up the process, calls `main`, and exits."""

import os
import sys
from typing import NoReturn

from ..errors import UsageError
from ..system.worker_channel import prepare_process
from .main import main

_BROKEN_PIPE_EXIT_CODE = 141  # 128 + SIGPIPE, as a shell reports a process that this signal killed


def run_console() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its exit code."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        prepare_process()
        exit_code = main()
    except SystemExit as system_exit:  # raised by --help, --version and termination signals
        sys.stdout.flush()
        exit_code = int(system_exit.code or 0)
    except BrokenPipeError:
        exit_code = _BROKEN_PIPE_EXIT_CODE
    except OSError as error:
        print(f"error: {error.filename or 'cannot print'}: {error.strerror}", file=sys.stderr, flush=True)
        exit_code = UsageError.exit_code
    # All output is flushed and all temporary files are removed. Skipping interpreter finalization saves about 20 ms,
    # and keeps it from flushing a failed stdout again, which would print an exception and exit with code 120.
    os._exit(exit_code)
