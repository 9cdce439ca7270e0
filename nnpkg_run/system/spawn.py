"""Starting a clean supervisor process for callers of the Python API.

That is this module's only purpose: tasks run in `worker_pool`, which forks its workers from the supervisor. The
command line's own process is a safe parent for them, but a Python caller is not once it has used an inference engine
or PyTorch. So the API calls the command in a new interpreter, sending the function on stdin and reading the result
from stdout.

multiprocessing's "spawn" method is unsuitable: it imports the caller's main module again, and it rejects a caller
that is itself a daemonic worker of a pool.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from ..errors import CrashError, Error, UsageError, catch_internal_errors, convert_exceptions
from .worker_channel import prepare_process

# Precedes the pickled result on stdout, where a `sitecustomize` module may have printed other text.
_RESULT_MARKER = b"\0nnpkg_run result\0"


def run_in_subprocess[T](function: Callable[[], T]) -> T:
    """Call `function` in a new interpreter, and return its result or raise its Error. Both must be picklable."""
    with convert_exceptions(UsageError, "an argument cannot be passed to another process", Exception):
        request = pickle.dumps(function)
    search_path = [str(entry) for entry in sys.path]
    script = f"import sys; sys.path[:] = {search_path!r}; from {__name__} import serve_request; serve_request()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(request)
                process.stdin.flush()
            _, _, response = process.stdout.read().partition(_RESULT_MARKER)
        finally:  # also after Ctrl-C or a test runner's timeout: closing stdin terminates the subprocess
            with suppress(BrokenPipeError):
                process.stdin.close()
            process.wait()
    if not response:
        raise CrashError(f"the supervisor process ended with exit code {process.returncode}")
    result: T | Error = pickle.loads(response)
    if isinstance(result, Error):
        raise result
    return result


def serve_request() -> None:
    """Call the pickled function on stdin, and write its result to stdout. This is the subprocess's entry point."""
    prepare_process()
    function = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_terminate_when_stdin_closes, daemon=True).start()
    try:
        with catch_internal_errors():
            result = function()
    except Error as error:
        result = error
    sys.stdout.buffer.write(_RESULT_MARKER + pickle.dumps(result))
    sys.stdout.flush()
    os._exit(0)  # for speed, as in `cli.console`: the caller waits for this process to end


def _terminate_when_stdin_closes() -> None:
    """Send SIGTERM to this process at the end of stdin, which means that the caller was interrupted or has died."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
