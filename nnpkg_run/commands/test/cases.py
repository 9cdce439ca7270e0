"""The test cases that come with a model: stored inputs, and the goldens (expected outputs) for them.

A file that is named like test data but would not be read is an error, so that a model never passes unchecked.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import ExternalError, UsageError
from ...package.detection import is_package
from ...package.manifest import GOLDENS_DIRECTORY
from ...package.reader import Package
from ...system.formatting import get_natural_sort_key
from ...tensor_io.registry import open_tensors

_CASE_FILE_NAME = re.compile(r"(input|expected)(.*)\.h5")
# Names that suggest test data: in a package, and (the last two) beside a bare model.
_DATA_SUFFIX = r"\.(h5|hdf5?|np[yz]|pb|bin|raw|\d+)"
_GOLDEN_NAME = re.compile(rf"(expect|golden).*({_DATA_SUFFIX}|\.txt|\.[ct]sv)", re.IGNORECASE)
_DATA_NAME = re.compile(rf".*{_DATA_SUFFIX}|(in|out)put.*\.(txt|[ct]sv)", re.IGNORECASE)
_CASE_DIRECTORY = re.compile(r"tcs?([\W_\d].*)?", re.IGNORECASE)
_GOLDEN_DIRECTORY = re.compile(r"tcs?([\W_\d].*)?|metadata|goldens?|expected", re.IGNORECASE)
_STRAY_GOLDEN_NAME = re.compile(
    rf"(\w.*[\W_])?(expect|golden).*{_DATA_SUFFIX}|(expected|golden)(_outputs?)?\.(txt|[ct]sv)", re.IGNORECASE
)
_GOLDEN_LOCATION_HINT = f"goldens go in {GOLDENS_DIRECTORY}/input.h5 and expected.h5; `pack --golden` makes them"


@dataclass(frozen=True)
class TestCase:
    input_path: Path | None = None  # None if the inputs are generated
    golden_path: Path | None = None
    signature: str | None = None  # to generate inputs for; stored inputs record their own

    @cached_property
    def input_origin(self) -> Mapping[str, Any] | None:
        return _read_origin(self.input_path)

    @cached_property
    def golden_origin(self) -> Mapping[str, Any] | None:
        return _read_origin(self.golden_path)

    @property
    def recorded_signature(self) -> str | None:
        return (self.input_origin or {}).get("signature")


def _read_origin(path: Path | None) -> Mapping[str, Any] | None:
    """Return what an HDF5 file records of the run that wrote it: empty for another tool's, and None for no HDF5."""
    if path and path.suffix == ".h5":
        with suppress(ExternalError), open_tensors(path) as file:
            return file.origin
    return None


def make_data_set_case(directory: Path) -> TestCase:
    """Return the case in one of ONNX's `test_data_set_N` directories."""
    if not (directory / "output_0.pb").exists():
        hint = "test data is a directory of input_N.pb and output_N.pb files"
        raise UsageError(f"{directory} has no output_0.pb", hint)
    return TestCase(input_path=directory, golden_path=directory)


def list_package_cases(package: Package) -> list[TestCase]:
    """Return `input.h5` with `expected.h5`, and further pairs such as `input_2.h5` with `expected_2.h5`."""
    if package.root is None:
        return []
    directory = package.root / GOLDENS_DIRECTORY
    if os.path.lexists(directory) and not directory.is_dir():
        problem = "not a directory" if directory.exists() else "a broken symbolic link"
        raise UsageError(f"{package.get_display_name(directory)} is {problem}", _GOLDEN_LOCATION_HINT)
    paths = sorted(directory.iterdir(), key=get_natural_sort_key) if directory.is_dir() else []
    case_paths = [path for path in paths if _CASE_FILE_NAME.fullmatch(path.name)]
    for path in _iter_apparent_test_data(package.root, package.root):
        if path not in case_paths and path not in package.manifest.models:
            raise make_unread_golden_error(package.get_display_name(path))
    cases = []
    for suffix in dict.fromkeys(_CASE_FILE_NAME.sub(r"\2.h5", path.name) for path in case_paths):
        input_path = directory / f"input{suffix}"
        golden_path = directory / f"expected{suffix}"
        if golden_path not in case_paths:
            message = f"{package.get_display_name(input_path)} has no {golden_path.name} beside it"
            raise UsageError(message, _GOLDEN_LOCATION_HINT)
        cases.append(TestCase(input_path if input_path in case_paths else None, golden_path))
    return cases


def find_unread_golden(directory: Path) -> Path | None:
    """Return a file that is named like a golden in `directory` or its `tc`, where a bare model has none."""
    subdirectories = [
        path for path in sorted(directory.iterdir()) if path.is_dir() and _GOLDEN_DIRECTORY.fullmatch(path.name)
    ]
    paths = (path for parent in (directory, *subdirectories) for path in sorted(parent.iterdir()))
    return next((path for path in paths if _STRAY_GOLDEN_NAME.fullmatch(path.name)), None)


def make_unread_golden_error(display_name: object) -> UsageError:
    return UsageError(f"{display_name} looks like test data, but would not be read", _GOLDEN_LOCATION_HINT)


def _iter_apparent_test_data(directory: Path, root: Path) -> Iterator[Path]:
    """Yield the files below `directory` that are named like goldens, and all tensor files in one named like `tc`."""
    is_case_directory = any(_CASE_DIRECTORY.fullmatch(part) for part in directory.relative_to(root).parts)
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or is_package(path):
            continue
        if path.is_dir():
            is_link_to_ancestor = directory.resolve().is_relative_to(path.resolve())
            if not is_link_to_ancestor:
                yield from _iter_apparent_test_data(path, root)
        elif _GOLDEN_NAME.fullmatch(path.name) or (is_case_directory and _DATA_NAME.fullmatch(path.name)):
            yield path
