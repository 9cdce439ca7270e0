"""Printing the package's log records to stderr."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

from .formatting import escape_control_characters

PACKAGE_LOGGER = logging.getLogger("nnpkg_run")
PACKAGE_LOGGER.addHandler(logging.NullHandler())


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters other than newlines, because log records contain names from model files."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(escape_control_characters, super().format(record).split("\n")))


@contextmanager
def log_to_stderr(level: int | None) -> Iterator[None]:
    """Print the records of `level` and above while the block runs. None prints nothing."""
    if level is None:
        yield
        return
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s.%(msecs)03d %(name)s: %(message)s", "%H:%M:%S"))
    previous_level = PACKAGE_LOGGER.level
    PACKAGE_LOGGER.setLevel(level)
    PACKAGE_LOGGER.addHandler(handler)
    try:
        yield
    finally:
        PACKAGE_LOGGER.removeHandler(handler)
        PACKAGE_LOGGER.setLevel(previous_level)
