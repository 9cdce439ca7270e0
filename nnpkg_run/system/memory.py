"""Measuring this process's memory usage for `--mem-poll`, with the metrics that onert_run reports.

RSS is the resident set size, HWM its high-water mark, and PSS the proportional set size, in which a shared page is
divided among the processes that map it.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import UsageError

_PROC_FIELD_BY_METRIC = {"RSS": "VmRSS", "HWM": "VmHWM", "PSS": "Pss"}
MEMORY_METRICS = tuple(_PROC_FIELD_BY_METRIC)
_PROC_FILES = (Path("/proc/self/status"), Path("/proc/self/smaps_rollup"))
_POLL_INTERVAL_SECONDS = 0.002


def read_memory_usage() -> dict[str, int]:
    """Return the current value of each of MEMORY_METRICS, in kB."""
    try:
        text = "".join(path.read_text() for path in _PROC_FILES)
    except OSError as error:
        raise UsageError(f"--mem-poll requires Linux: cannot read {error.filename}") from error
    fields = dict(re.findall(r"^(\w+):\s+(\d+) kB", text, re.MULTILINE))
    return {metric: int(fields[field]) for metric, field in _PROC_FIELD_BY_METRIC.items()}


@contextmanager
def poll_memory_usage(peaks: dict[str, int]) -> Iterator[None]:
    """Update `peaks` in place with the maximum of each metric, in kB, while the block runs."""
    stop_event = threading.Event()

    def update_peaks() -> None:
        for metric, kilobytes in read_memory_usage().items():
            peaks[metric] = max(kilobytes, peaks.get(metric, 0))

    def poll_until_stopped() -> None:
        while not stop_event.wait(_POLL_INTERVAL_SECONDS):
            update_peaks()

    thread = threading.Thread(target=poll_until_stopped)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
    update_peaks()  # the block may have been shorter than the poll interval
