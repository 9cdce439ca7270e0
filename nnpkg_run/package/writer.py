"""Write a package atomically, without losing the unrelated files of a package that it replaces.

`stage_package` creates a temporary directory, the caller fills it, and `commit_package` moves it to the target, which
is a directory or a zip.
"""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import ExternalError, UsageError
from ..model.reader import read_graph
from ..system.directory_update import can_swap_directory, update_directory
from ..system.output_files import convert_write_errors
from ..system.temporary_files import is_temporary, make_temporary_directory, make_temporary_path
from .detection import is_model, is_package
from .manifest import GOLDENS_DIRECTORY, MANIFEST
from .reader import open_package
from .zip_archive import extract_package, update_zip, write_zip


@dataclass
class KeptFiles:
    """The files of an existing package that were not replaced, as paths relative to its root."""

    unrelated: list[str] = field(default_factory=list)  # the new package has no file at this path
    conflicting: list[str] = field(default_factory=list)  # the new package has a different file, which was not written


def iter_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield all files below `directory` in sorted order, following symlinks and skipping nnpkg_run's temporary files.

    Raise UsageError for a broken symlink or a cycle. `ancestors` has the real paths of the directories being visited.
    """
    real_directory = directory.resolve()
    if real_directory in ancestors:
        raise UsageError(f"{directory} is a symbolic link to one of its parent directories", "remove the link")
    for path in sorted(directory.iterdir()):
        if is_temporary(path):
            continue
        if path.is_dir():
            yield from iter_files(path, (*ancestors, real_directory))
        elif path.is_file():
            yield path
        elif path.is_symlink():
            raise UsageError(f"{path} is a broken symbolic link", "restore its target, or remove the link")


def list_relative_paths(directory: Path) -> list[str]:
    """Return the sorted POSIX paths of the files below `directory`, relative to it."""
    return sorted(path.relative_to(directory).as_posix() for path in iter_files(directory))


def copy_into_package(source: Path, target: Path) -> None:
    """Copy the file `source` to the path `target` in a staged package. Raise UsageError if `target` exists."""
    if target.exists():
        raise UsageError(f"two files would both be {target.name} in the package", "rename one of them")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def check_target(target: Path, force: bool) -> None:
    """Raise UsageError unless `target` is absent, is an empty directory, or is a package and `force` is true."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not is_package(target):
        raise UsageError(f"{target} exists and is not an nnpackage, so it is not replaced", "choose another -o")
    if not force:
        raise UsageError(f"the package {target} already exists", "replace it with --force")


def _is_zip_target(target: Path) -> bool:
    return target.is_file() or (target.suffix.lower() == ".zip" and not target.is_dir())


def _find_existing_parent(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.exists())


@contextmanager
def stage_package(target: Path, force: bool) -> Iterator[Path]:
    """Check `target`, and yield the root of an empty temporary package, to fill and then pass to `commit_package`."""
    check_target(target, force)
    real_target = Path(os.path.realpath(target))
    if _is_zip_target(target):
        root_name = target.stem
        staging_directory = make_temporary_directory()
    else:
        # The files are staged on the file system of `target`, so that they can be moved there by renaming.
        root_name = real_target.name
        must_stage_inside = real_target.is_dir() and not can_swap_directory(real_target)
        parent = real_target if must_stage_inside else _find_existing_parent(real_target)
        staging_directory = make_temporary_path(parent)
    with convert_write_errors(target), staging_directory as directory:
        root = directory / root_name
        (root / MANIFEST).parent.mkdir(parents=True)
        yield root


def commit_package(root: Path, target: Path, is_stale: Callable[[str], bool]) -> KeptFiles:
    """Atomically write the staged package in `root` to `target`, and return the files of `target` that were kept.

    In an existing package, this replaces the MANIFEST, the models with their weights, and the config and goldens if
    `root` has them. It removes the files for whose relative path `is_stale` returns True, and keeps all others.
    """
    real_target = Path(os.path.realpath(target))
    if real_target.is_file():
        return _merge_into_zip(root, target, is_stale)
    if real_target.is_dir():
        merge = _PackageMerge(new_root=root, old_root=real_target, target=target, is_stale=is_stale)
        update_directory(real_target, merge.changes)
        return merge.kept_files

    parent = _find_existing_parent(real_target)
    relative_target = real_target.relative_to(parent)
    if _is_zip_target(target):
        with make_temporary_path(parent) as archive_path:
            with convert_write_errors(target):
                write_zip(archive_path, root)
            update_directory(parent, {relative_target: archive_path})
    else:
        update_directory(parent, {relative_target / path: root / path for path in list_relative_paths(root)})
    return KeptFiles()


def _merge_into_zip(root: Path, target: Path, is_stale: Callable[[str], bool]) -> KeptFiles:
    with make_temporary_directory() as directory:
        real_directory = directory.resolve()
        with convert_write_errors(target):
            old_root = extract_package(target, real_directory)
        merge = _PackageMerge(new_root=root, old_root=old_root, target=target, is_stale=is_stale)
        member_prefix = old_root.relative_to(real_directory)
        update_zip(target, {member_prefix / path: new_file for path, new_file in merge.changes.items()})
    return merge.kept_files


class _PackageMerge:
    """Computes the `changes` that update the package in `old_root` to the one in `new_root`, without writing anything.

    `changes` maps a relative path to its new file, or to None to delete it. Error messages call the package `target`.
    An *unlisted model* is a model file in `old_root` that its MANIFEST does not name. It must remain usable, so the
    files that it needs are not deleted, and its weights are not replaced.
    """

    def __init__(self, new_root: Path, old_root: Path, target: Path, is_stale: Callable[[str], bool]) -> None:
        self._new_root = new_root
        self._old_root = old_root
        self._target = target
        old_paths = _list_entries(old_root)
        self._old_model_paths, old_config_paths = _list_package_files(old_root)
        new_model_paths, new_config_paths = _list_package_files(new_root)
        self._required_paths = {MANIFEST, *new_model_paths, *new_config_paths}
        self._replaceable_paths = {MANIFEST, *self._old_model_paths, *old_config_paths}
        protected_files, self._unlisted_model_by_weights = self._find_unlisted_model_files(old_paths)

        self.changes: dict[Path, Path | None] = {}
        self.kept_files = KeptFiles()
        new_paths = [Path(path) for path in list_relative_paths(new_root)]
        for path in new_paths:
            self._add_file(path)
        for path in sorted(set(old_paths).difference(new_paths)):
            is_obsolete = path in self._old_model_paths or is_stale(path.as_posix())
            if is_obsolete and old_root / path not in protected_files:
                self.changes[path] = None
            else:
                self.kept_files.unrelated.append(path.as_posix())

    def _find_unlisted_model_files(self, old_paths: list[Path]) -> tuple[set[Path], dict[Path, Path]]:
        """Return the absolute paths that unlisted models use, and the unlisted model that owns each weights file."""
        listed_files = {self._old_root / path for path in self._old_model_paths}
        used_files: set[Path] = set()
        model_by_weights: dict[Path, Path] = {}
        for path in old_paths:
            model_file = self._old_root / path
            if path in self._old_model_paths or not is_model(model_file):
                continue
            weight_files = _list_weight_files(model_file)
            weight_files += [file.resolve() for file in weight_files]
            used_files.update(weight_files, [model_file.resolve()])
            if model_file.resolve() not in listed_files:  # a symlink to a listed model is updated together with it
                model_by_weights |= dict.fromkeys(weight_files, path)
        return used_files, model_by_weights

    def _add_file(self, path: Path) -> None:
        """Record the new package's file at the relative `path` as a change or a conflict, unless it is unchanged."""
        new_file = self._new_root / path
        old_file = self._old_root / path
        if old_file.is_file() and filecmp.cmp(new_file, old_file, shallow=False):
            return
        if os.path.lexists(old_file) and path not in self._replaceable_paths and not _is_golden(path):
            if path in self._required_paths:
                raise self._make_conflict_error(path, "the old package's MANIFEST does not use it")
            self.kept_files.conflicting.append(path.as_posix())
            return
        if old_file in self._unlisted_model_by_weights:
            unlisted_model = self._unlisted_model_by_weights[old_file]
            raise self._make_conflict_error(path, f"it holds the weights of {unlisted_model}")
        if old_file.is_dir():
            raise self._make_conflict_error(path, "it is a directory")
        real_directory = old_file.parent.resolve()
        if not real_directory.is_relative_to(self._old_root):
            raise self._make_conflict_error(path, "it is in a linked directory outside the package")
        self.changes[real_directory.relative_to(self._old_root) / path.name] = new_file

    def _make_conflict_error(self, path: Path, cause: str) -> UsageError:
        return UsageError(f"cannot replace {self._target / path}: {cause}", "remove or rename it, or choose another -o")


def _is_golden(relative_path: Path) -> bool:
    return (
        relative_path.parent == GOLDENS_DIRECTORY
        and relative_path.suffix == ".h5"
        and relative_path.name.startswith(("input", "expected"))
    )


def _list_entries(root: Path) -> list[Path]:
    """Return the relative paths of the files and symlinks below `root`, without following symlinks."""
    paths = (path.relative_to(root) for path in root.rglob("*") if not path.is_dir(follow_symlinks=False))
    return [path for path in paths if not any(map(is_temporary, [path, *path.parents]))]


def _list_package_files(root: Path) -> tuple[set[Path], set[Path]]:
    """Return the relative paths of a package's models with their weights, and those of its config file.

    Both sets are empty if `root` is not a readable package.
    """
    with suppress(ExternalError), open_package(root) as package:
        models = package.manifest.models
        weight_files = [file for model in models for file in _list_weight_files(model)]
        model_paths = {file.relative_to(root) for file in (*models, *weight_files)}
        config = package.manifest.config
        config_paths = {config.relative_to(root)} if config else set()
        return model_paths, config_paths
    return set(), set()


def _list_weight_files(model: Path) -> list[Path]:
    """Return the paths of the external weights files of `model`, or an empty list if it is unreadable."""
    with suppress(ExternalError):
        return [model.parent / location for location in read_graph(model).weight_files]
    return []
