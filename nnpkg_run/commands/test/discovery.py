"""Finding the models and packages below a directory, and assigning ONNX's data sets to them.

A data set is a directory of `input_N.pb` and `output_N.pb` files, usually named `test_data_set_N`.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import Error, ExternalError, UnreadableModelError, UsageError, convert_exceptions
from ...package.detection import is_model, is_package, list_zip_members
from ...package.manifest import GOLDENS_DIRECTORY, MANIFEST, read_manifest
from ...system.formatting import get_natural_sort_key
from .cases import find_unread_golden, make_unread_golden_error

_DATA_SET_NAME = re.compile(r"test.?data.?set.?\d+|test_data_\d+\.npz", re.IGNORECASE)
_DATA_FILE_NAME = re.compile(r"(input|output)_?\d+\.pb", re.IGNORECASE)
_GOLDEN_MEMBER = re.compile(r"metadata[/\\]tc[/\\]expected|output_0\.pb$")
_DATA_SUFFIXES = (".pb", ".h5", ".npy", ".npz", ".csv", ".tsv")  # most files of a suite, which need not be opened


@dataclass
class TestTarget:
    """A package or a bare model to test. With a `problem`, which its test will report, it may be any other path."""

    path: Path
    data_sets: list[Path] = field(default_factory=list)
    problem: Error | None = None

    def may_have_goldens(self) -> bool:
        """Return False if the file names show that there are no goldens. It opens no model."""
        if self.data_sets or self.problem:
            return True
        if self.path.is_dir():
            return any((self.path / GOLDENS_DIRECTORY).glob("expected*"))
        return any(map(_GOLDEN_MEMBER.search, list_zip_members(self.path) or ()))


@dataclass(frozen=True, kw_only=True)
class _DirectoryListing:
    names: list[str]
    subdirectories: list[Path]
    models: list[Path]
    broken_links: list[Path]

    @property
    def has_data_files(self) -> bool:
        return any(map(_DATA_FILE_NAME.fullmatch, self.names))


def find_targets(paths: Sequence[Path]) -> list[TestTarget]:
    """Return the targets at and below `paths`, in an order that is the same on every machine."""
    finder = _TargetFinder()
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path} does not exist")
        if path.is_dir():
            finder.add_directory(path)
        else:
            finder.add_model(path)
    return sorted(finder.targets.values(), key=lambda target: target.path)


class _TargetFinder:
    def __init__(self) -> None:
        self.targets: dict[Path, TestTarget] = {}  # by normalized path
        self._visited_directories: set[str] = set()
        # Caches, by directory.
        self._listings: dict[Path, _DirectoryListing] = {}
        self._data_sets: dict[Path, list[Path]] = {}
        self._unread_goldens: dict[Path, Path | None] = {}
        self._packages_by_model: dict[Path, dict[Path, Path]] = {}

    def add_directory(self, directory: Path) -> None:
        real_path = os.path.realpath(directory)
        if real_path in self._visited_directories:
            return
        self._visited_directories.add(real_path)
        listing = self._list_directory(directory)
        data_sets = self._find_data_sets(directory)
        for link in listing.broken_links:  # it may have led to a directory of models
            message = f"{link} is a symbolic link to {link.readlink()}, which does not exist"
            self._add_target(link).problem = UnreadableModelError(message, "restore its target, or remove the link")
        if is_package(directory):
            self._add_target(directory)
            for model in _list_unconnected_models(directory):
                self._add_target(model)
        elif package_file := self._find_misnamed_package_file(directory):
            hint = "rename or restore it, so that the package and its goldens are read"
            self._add_target(directory).problem = UsageError(f"{directory} has {package_file}, but no {MANIFEST}", hint)
        if data_sets and not listing.models:
            target = self._add_target(directory)
            target.data_sets += data_sets
            if not is_package(directory):
                target.problem = UsageError(f"{data_sets[0]} is test data, with no model beside it")
        for model in listing.models:
            self.add_model(model)
        for subdirectory in listing.subdirectories:
            if subdirectory not in data_sets:
                self.add_directory(subdirectory)

    def add_model(self, model: Path) -> None:
        """Add `model` with the data sets beside it. A model that a package runs is tested as that package."""
        package = self._map_models_to_packages(model.absolute().parent).get(model.absolute())
        target = self._add_target(package or model)
        if target.path == model and not is_package(model) and (golden := self._find_unread_golden(model.parent)):
            target.problem = target.problem or make_unread_golden_error(golden)
        data_sets = [path for path in self._find_data_sets(model.parent) if path not in target.data_sets]
        if not data_sets:
            return
        owners = _list_possible_owners(self._list_directory(model.parent).models)
        if model in owners and len(owners) > 1:
            message = f"{data_sets[0]} could be for {owners[0].name} or for {owners[1].name}"
            target.problem = UsageError(message, "name its model model.onnx, or give each model its own directory")
        elif model in owners:
            target.data_sets += data_sets

    def _add_target(self, path: Path) -> TestTarget:
        """Return the target of `path`, which is created if it is new."""
        return self.targets.setdefault(normalize_path(path), TestTarget(path))

    def _find_unread_golden(self, directory: Path) -> Path | None:
        """Return a stray golden beside the bare models in `directory`. A package reports its own."""
        if directory not in self._unread_goldens:
            with convert_exceptions(UsageError, f"cannot list {directory}"):
                self._unread_goldens[directory] = None if is_package(directory) else find_unread_golden(directory)
        return self._unread_goldens[directory]

    def _list_directory(self, directory: Path) -> _DirectoryListing:
        if directory not in self._listings:
            with convert_exceptions(UsageError, f"cannot list {directory}"):
                entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
            entries = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]
            files = [directory / entry.name for entry in entries if not entry.is_dir()]
            links = [directory / entry.name for entry in entries if entry.is_symlink()]
            self._listings[directory] = _DirectoryListing(
                names=[entry.name for entry in entries],
                subdirectories=[directory / entry.name for entry in entries if entry.is_dir()],
                models=[file for file in files if file.suffix not in _DATA_SUFFIXES and is_model(file)],
                broken_links=[link for link in links if not link.exists()],
            )
        return self._listings[directory]

    def _find_data_sets(self, directory: Path) -> list[Path]:
        """Return the entries of `directory` that are named like a data set or hold its files, or `directory` itself."""
        if directory not in self._data_sets:
            listing = self._list_directory(directory)
            data_sets = {directory / name for name in listing.names if _DATA_SET_NAME.fullmatch(name)}
            for subdirectory in listing.subdirectories:
                with suppress(ExternalError):  # an unreadable directory is reported when it is searched itself
                    inner_listing = self._list_directory(subdirectory)
                    if inner_listing.has_data_files and not inner_listing.models:
                        data_sets.add(subdirectory)
            if listing.has_data_files:
                data_sets.add(directory)
            self._data_sets[directory] = sorted(data_sets, key=get_natural_sort_key)
        return self._data_sets[directory]

    def _find_misnamed_package_file(self, directory: Path) -> str | None:
        """Return the relative path of a misnamed MANIFEST or a `tc`, which show that `directory` was a package."""
        listing = self._list_directory(directory)
        for subdirectory in listing.subdirectories:
            if subdirectory.name.lower() != "metadata":
                continue
            for name in self._list_directory(subdirectory).names:
                if name.lower() == "tc" or (name.upper().startswith(MANIFEST.name) and listing.models):
                    return f"{subdirectory.name}/{name}"
        return None

    def _map_models_to_packages(self, directory: Path) -> dict[Path, Path]:
        """Return the package of each model that is run by a package at or above the absolute path `directory`."""
        if directory not in self._packages_by_model:
            is_root = directory.parent == directory
            inherited = {} if is_root else self._map_models_to_packages(directory.parent)
            own = dict.fromkeys(list_package_models(directory), to_relative_path(directory))
            self._packages_by_model[directory] = inherited | own
        return self._packages_by_model[directory]


def list_package_models(directory: Path) -> Sequence[Path]:
    """Return the models that run when `directory` is run as a package. It has none if it is no package."""
    if not is_package(directory):
        return []
    try:
        manifest = read_manifest(directory, str(directory))
    except ExternalError:  # the package's test reports that, in place of all the models in it
        return list(directory.iterdir())
    return manifest.models if manifest.outputs else manifest.models[:1]


def _list_unconnected_models(package: Path) -> list[Path]:
    """Return the models that a package's MANIFEST lists but does not run. They are tested as bare models."""
    with suppress(ExternalError):
        manifest = read_manifest(package, str(package))
        return [] if manifest.outputs else [model for model in manifest.models if model != manifest.models[0]]
    return []


def _list_possible_owners(models: list[Path]) -> list[Path]:
    """Return those of the `models` in one directory that its data sets could be for."""
    conventional = [model for model in models if model.name == "model.onnx"]
    return conventional or [model for model in models if model.suffix.lower() == ".onnx"] or models


def normalize_path(path: Path) -> Path:
    """Return `path` as an absolute path without `..`. Links are not resolved: a link to a model is its own target."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def to_relative_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
