"""Checks on the paths that a command's options name."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ..errors import UsageError
from ..options.commands import DiffOptions, InspectOptions, Options, RunOptions
from ..package.detection import is_onnx_data_set, is_package
from ..system.output_files import check_distinct_files


def check_output_paths(options: Options, output_paths: Sequence[Path] | None = None) -> None:
    """Raise UsageError if an output is a path that `options` names as an input, or is in a directory of samples.

    `output_paths` defaults to all outputs in `options`. Files that only a model or a prefix names are checked once the
    command has opened them.
    """
    if output_paths is None:
        output_paths = list(_iter_option_paths(options, is_output=True))
    input_paths = list(_iter_option_paths(options, is_output=False))
    arguments = [path for path in options.paths if isinstance(path, Path)]
    package = options.get_value("output")  # it may be the package that is read
    check_distinct_files([*arguments, *input_paths], [path for path in output_paths if path != package])
    if isinstance(options, DiffOptions | InspectOptions):
        input_paths += [path for path in arguments if not is_package(path)]
    if isinstance(options, RunOptions) and options.timing.write_report:
        output_paths = [*output_paths, Path("the CSV of --write-report")]  # in the working directory
    for directory in input_paths:
        if directory.is_dir() and not is_onnx_data_set(directory):
            _check_outside_sample_directory(output_paths, directory)


def _iter_option_paths(options: Options, is_output: bool) -> Iterator[Path]:
    for declared, value in options.iter_non_default():
        if declared.metadata.get("writes", False) == is_output:
            for item in value.values() if isinstance(value, Mapping) else [value]:
                if isinstance(item, Path) and (declared.name, str(item)) != ("json", "-"):
                    yield Path(f"{item}.0") if declared.metadata["metavar"] == "PREFIX" else item


def _check_outside_sample_directory(output_paths: Iterable[Path], directory: Path) -> None:
    real_directory = directory.resolve()
    for path in output_paths:
        for location in (path.parent.resolve() / path.name, Path(os.path.realpath(path))):
            if not location.is_relative_to(real_directory):
                continue
            is_hidden = any(part.startswith(".") for part in location.relative_to(real_directory).parts)
            if not is_hidden:
                message = f"cannot write {path}: every file in {directory} is read as a sample"
                raise UsageError(message, "write it outside that directory")


def check_package_path(read_paths: Sequence[Path], package_path: Path) -> None:
    """Raise UsageError if writing a package at `package_path` would replace one of `read_paths`."""
    check_distinct_files(read_paths, [package_path])
    real_package_path = Path(os.path.realpath(package_path))
    for path in read_paths:
        if real_package_path in Path(os.path.realpath(path)).parents:
            raise UsageError(f"cannot replace {package_path}: this command reads {path} in it", "choose another -o")


def require_paths(options: Options) -> list[Path]:
    """Return the arguments of a command that takes no model in memory."""
    paths = [path for path in options.paths if isinstance(path, Path)]
    if len(paths) < len(options.paths):
        raise UsageError(f"{options.command} takes files, and not a model in memory")
    return paths
