"""The options of each model of a suite: the matching tables of its settings file, overridden by the command line."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path, PurePosixPath

from ...engines.registry import is_built_in
from ...errors import UsageError
from ...execution.tolerances import make_tolerance_spec
from ...options.commands import TestOptions
from ...options.groups import TEST_TIMEOUT, TensorName
from ...options.settings import SETTINGS_FILE_NAME, OptionValues, SettingsTable, merge_values, read_tables
from ...package.pipeline import Pipeline
from ...tensor.info import Dim, Role, get_tensor_index
from .discovery import TestTarget, find_targets, list_package_models, normalize_path, to_relative_path
from .requirements import check_applicability, filter_applicable_values


@dataclass(frozen=True, eq=False)
class ModelPlan:
    target: TestTarget
    tables: list[SettingsTable]  # those that match the target, in the file's order
    flag_values: OptionValues  # from the command line

    @property
    def _value_layers(self) -> list[OptionValues]:
        """In order of increasing precedence."""
        return [*(table.values for table in self.tables), self.flag_values]

    @property
    def values(self) -> OptionValues:
        """All values that are given for the target, including those that name a tensor which it lacks."""
        return merge_values(self._value_layers)

    @property
    def timeout(self) -> float:
        return float(self.values.get("timeout", TEST_TIMEOUT))

    def get_applicable_values(self, pipeline: Pipeline) -> OptionValues:
        """Return the values without those that name an input, output, dimension or signature that `pipeline` lacks."""
        values: OptionValues = {}
        for layer in self._value_layers:
            overrides = filter_applicable_values(layer, pipeline)
            values = merge_values([_override_dimensions(values, overrides, pipeline), overrides])
        return values


def _override_dimensions(values: OptionValues, overrides: OptionValues, pipeline: Pipeline) -> OptionValues:
    """Return `values`, in which each named dimension has the size that a `shape` or `dim` in `overrides` gives it."""

    def get_declared_dims(input_name: TensorName) -> Sequence[Dim]:
        return pipeline.inputs[get_tensor_index(pipeline.inputs, input_name, Role.INPUT)].shape or ()

    sizes = dict(overrides.get("dim", {}))
    for input_name, shape in overrides.get("shape", {}).items():
        sizes |= {dim: size for dim, size in zip(get_declared_dims(input_name), shape) if isinstance(dim, str)}
    shapes = {}
    for input_name, shape in values.get("shape", {}).items():
        dims = chain(get_declared_dims(input_name), repeat(None))  # a shape of the wrong rank is reported later
        shapes[input_name] = tuple(sizes.get(dim, size) for size, dim in zip(shape, dims))
    dim_sizes = {dim: sizes.get(dim, size) for dim, size in values.get("dim", {}).items()}
    return values | {"shape": shapes, "dim": dim_sizes}


class SuitePlanner:
    """`all_targets` are those that the command names, including the ones in other shards."""

    def __init__(self, all_targets: Sequence[TestTarget], flag_values: OptionValues) -> None:
        self._all_targets = all_targets
        self._flag_values = flag_values
        self._settings_files: dict[Path, Path | None] = {}  # by directory: the nearest one at or above it
        self._tables_by_file: dict[Path, list[SettingsTable]] = {}
        self._targets_by_directory: dict[Path, list[TestTarget]] = {}

    def create_plans(self, targets: Sequence[TestTarget]) -> list[ModelPlan]:
        """Return a plan for each of `targets`. Raise UsageError for a flag or a table that applies to no model."""
        plans = [ModelPlan(target, self._find_tables(target), self._flag_values) for target in targets]
        check_applicability(self._flag_values, iter([*targets, *self._all_targets]), "no model")
        for table in chain.from_iterable(self._tables_by_file.values()):
            planned_targets = [plan.target for plan in plans if table in plan.tables]
            matching_targets = chain(planned_targets, self._iter_matching_targets(table))
            if planned_targets:
                check_applicability(table.values, matching_targets, f"{table}: no model there")
            elif next(matching_targets, None) is None:
                hint = "patterns start at that file's directory, and * stops at a /"
                raise UsageError(f"{table} matches no model", hint)
        return plans

    def _find_tables(self, target: TestTarget) -> list[SettingsTable]:
        path = normalize_path(target.path)
        file = self._find_settings_file(path if path.is_dir() else path.parent)
        if file is None:
            return []
        if file not in self._tables_by_file:
            self._tables_by_file[file] = read_tables(to_relative_path(file))
            for table in self._tables_by_file[file]:
                _validate_table(table)
        relative_paths = _list_relative_paths(target, file.parent)
        return [table for table in self._tables_by_file[file] if any(map(table.match_path, relative_paths))]

    def _find_settings_file(self, directory: Path) -> Path | None:
        if directory not in self._settings_files:
            if os.path.lexists(directory / SETTINGS_FILE_NAME):
                self._settings_files[directory] = directory / SETTINGS_FILE_NAME
            elif directory.parent == directory:
                self._settings_files[directory] = None
            else:
                self._settings_files[directory] = self._find_settings_file(directory.parent)
        return self._settings_files[directory]

    def _iter_matching_targets(self, table: SettingsTable) -> Iterator[TestTarget]:
        """Yield all targets below a table's file that it matches. The search starts only when one is requested."""
        directory = normalize_path(table.file.parent)
        if directory not in self._targets_by_directory:
            self._targets_by_directory[directory] = find_targets([directory])
        for target in self._targets_by_directory[directory]:
            if any(map(table.match_path, _list_relative_paths(target, directory))):
                yield target


def _list_relative_paths(target: TestTarget, directory: Path) -> list[PurePosixPath]:
    """Return the paths from `directory` by which a pattern can match `target`: its own, and its models'."""
    target_path = normalize_path(target.path)
    paths = [target_path, *list_package_models(target_path)] if target_path.is_dir() else [target_path]
    return [PurePosixPath(path.relative_to(directory).as_posix()) for path in paths if path.is_relative_to(directory)]


def _validate_table(table: SettingsTable) -> None:
    try:
        make_tolerance_spec(TestOptions.from_values((), table.values).tolerances).validate_values()
    except UsageError as error:
        raise UsageError(f"{table}: {error.message}", error.hint) from None
    for engine in table.values.get("engine", ()):
        if not is_built_in(engine):
            hint = "a settings file starts no program and loads no code; give other engines with --engine"
            raise UsageError(f"{table}: {engine!r} is not a built-in engine", hint)
