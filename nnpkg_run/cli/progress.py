"""The progress bar, which is shown only if stderr is a terminal."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..system.worker_pool import Progress


@contextmanager
def show_progress_bar(unit: str) -> Iterator[Progress]:
    """Yield a callback that updates a progress bar. The bar appears once the total exceeds one `unit`."""
    bar: Any = None

    def update_bar(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and total > 1 and sys.stderr.isatty():
            bar = _create_bar(total, unit)
        if bar is not None:
            bar.total = total
            bar.update(done - bar.n)

    try:
        yield update_bar
    finally:
        if bar is not None:
            bar.close()


def _create_bar(total: int, unit: str) -> Any:
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # disables the monitor thread, which is unsafe in a process that forks
    tqdm.set_lock(threading.RLock())  # the default is a named semaphore, which starts a resource tracker process
    return tqdm(total=total, unit=unit, leave=False)
