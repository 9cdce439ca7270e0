"""Moving staged files and directories onto their targets, so that all of them change or none does."""

import ctypes
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from .temporary_files import make_temporary_name, remove_path
from .worker_channel import block_signals, notify_supervisor
from .worker_messages import CrashRecovery

COMMIT_LOCK = threading.Lock()  # held while targets are being replaced
# Linux's constants for renameat2(2), which the `os` module does not wrap.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class Replacement:
    """The replacement of `target` by `staged`, a complete file or directory beside it.

    If `staged` is None, `target` is removed.
    """

    def __init__(self, target: Path, staged: Path | None) -> None:
        self.target = target
        self.staged = staged
        self.backup = target.with_name(make_temporary_name(".old"))
        self._new_inode = _get_inode(staged) if staged else None

    def is_applied(self) -> bool:
        return _get_inode(self.target) == self._new_inode

    def replace_target(self, is_last: bool) -> None:
        """Replace the target. Its old content moves to `staged` or `backup`, unless no later step can fail."""
        if self.staged and is_last and not self.target.is_dir():
            self.staged.replace(self.target)
            return
        if os.path.lexists(self.target):
            if self.staged and _exchange_paths(self.staged, self.target):
                return
            self.target.rename(self.backup)
        if self.staged:
            self.staged.rename(self.target)

    def restore_target(self) -> None:
        """Undo whatever part of `replace_target` has happened."""
        if self.staged and self.is_applied():
            if os.path.lexists(self.staged):
                _exchange_paths(self.staged, self.target)
            else:
                self.target.rename(self.staged)
        if os.path.lexists(self.backup):
            self.backup.rename(self.target)


def commit_replacements(replacements: Sequence[Replacement]) -> None:
    """Apply all `replacements`, or raise and leave every target as it was."""
    with block_signals(), COMMIT_LOCK:
        notify_supervisor(CrashRecovery(partial(_recover_replacements, replacements)))
        is_committed = False
        try:
            for replacement in replacements:
                replacement.replace_target(is_last=replacement is replacements[-1])
            is_committed = True
        finally:
            _finish_replacements(replacements, is_committed)
            notify_supervisor(CrashRecovery(None))


def _recover_replacements(replacements: Sequence[Replacement]) -> None:
    """Complete or revert the commit of a worker that died in `commit_replacements`. This runs in the supervisor."""
    if replacements:
        _finish_replacements(replacements, is_committed=replacements[-1].is_applied())


def _finish_replacements(replacements: Sequence[Replacement], is_committed: bool) -> None:
    for replacement in reversed(replacements):
        if is_committed:
            remove_path(replacement.backup)
        else:
            with suppress(OSError):  # if this fails, the backup is kept
                replacement.restore_target()


def _get_inode(path: Path) -> int | None:
    return path.lstat().st_ino if os.path.lexists(path) else None


def _exchange_paths(first: Path, second: Path) -> bool:
    """Swap two paths atomically. Return False where the platform or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if renameat2 is None:
        return False
    return bool(renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0)
