"""Atomic updates of several files in a directory tree."""

import os
import shutil
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from .output_files import Transaction, copy_permissions, open_transaction
from .temporary_files import is_temporary

# For each relative path, the file that is moved there, or None to remove the path.
type Changes = Mapping[Path, Path | None]


def update_directory(directory: Path, changes: Changes) -> None:
    """Apply all `changes` below `directory`, or none. Every other entry keeps its content, mode and links.

    The smallest subtree that contains the changes is staged in full and then swapped in.
    """
    with open_transaction() as transaction:
        _stage_changes(transaction, directory, changes)


def _stage_changes(transaction: Transaction, path: Path, changes: Changes) -> None:
    """Stage `changes`, whose keys are relative to `path`. The key `Path()` refers to `path` itself."""
    if Path() in changes:
        if source := changes[Path()]:
            _move_file(source, transaction.stage_path(path), replaced=path)
        else:
            transaction.stage_removal(path)
        return
    changes_by_child = defaultdict[str, dict[Path, Path | None]](dict)
    for name, source in changes.items():
        changes_by_child[name.parts[0]][Path(*name.parts[1:])] = source
    if not path.exists() or (len(changes_by_child) > 1 and can_swap_directory(path)):
        _stage_directory(transaction.stage_path(path), path, changes)
    else:
        for child, child_changes in changes_by_child.items():
            _stage_changes(transaction, path / child, child_changes)


def can_swap_directory(directory: Path) -> bool:
    """Return False for a directory that cannot be renamed, has other owners, or holds the working directory."""
    is_renamable = not directory.is_mount() and os.access(directory.parent, os.W_OK)
    is_owned = os.geteuid() == 0 or all(path.stat().st_uid == os.geteuid() for path, _, _ in directory.walk())
    return is_renamable and is_owned and not Path.cwd().is_relative_to(directory)


def _stage_directory(staged: Path, directory: Path, changes: Changes) -> None:
    """Create `staged` as a copy of `directory` with `changes` applied, pruning the directories that become empty."""
    if directory.exists():
        _clone_tree(directory, staged)
    for name, source in changes.items():
        (staged / name).unlink(missing_ok=True)
        if source:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            _move_file(source, staged / name, replaced=directory / name)
    for name in changes:
        for parent in name.parents[:-1]:
            if (staged / parent).is_dir() and not any((staged / parent).iterdir()):
                (staged / parent).rmdir()


def _clone_tree(source: Path, destination: Path) -> None:
    """Copy a directory tree. Its files are hard links to the originals, where the file system allows that."""
    destination.mkdir()
    for entry in source.iterdir():
        clone = destination / entry.name
        if is_temporary(entry):
            continue
        if entry.is_dir(follow_symlinks=False):
            _clone_tree(entry, clone)
            continue
        with suppress(OSError):
            os.link(entry, clone, follow_symlinks=False)
        if not os.path.lexists(clone):
            shutil.copy2(entry, clone, follow_symlinks=False)
    copy_permissions(source, destination)


def _move_file(source: Path, destination: Path, replaced: Path) -> None:
    """Move `source` to `destination`, with the permissions of the file `replaced`, if there is one."""
    source.move(destination)
    if replaced.is_file(follow_symlinks=False):
        copy_permissions(replaced, destination)
