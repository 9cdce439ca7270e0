"""The `pack` command, which does the work of ONE's model2nnpkg and gen_golden."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...errors import ExternalError, ModelError, UsageError
from ...execution.model_run import RunSummary
from ...model.graph import Graph
from ...model.reader import read_graph
from ...options.commands import PackOptions
from ...options.fields import get_non_default_flags
from ...options.groups import PackingOptions
from ...options.settings import SETTINGS_FILE_NAME
from ...package.detection import is_package
from ...package.manifest import write_manifest
from ...package.pipeline import Pipeline
from ...package.reader import open_package
from ...package.writer import commit_package, copy_into_package, iter_files, list_relative_paths, stage_package
from ...status import Status
from ...system.worker_pool import Progress
from ..path_checks import check_package_target, require_paths
from .goldens import create_goldens, is_generated_golden

_MAX_LISTED_FILES = 8


@dataclass(frozen=True, eq=False)
class PackResult:
    path: Path
    notes: list[str]
    golden_run: RunSummary | None  # None without --golden
    files: list[str] = field(default_factory=list)  # empty if the golden run failed, and nothing was written

    @property
    def status(self) -> Status:
        return self.golden_run.status if self.golden_run else Status.PASS


def pack(options: PackOptions, progress: Progress) -> PackResult:
    if get_non_default_flags(options.goldens):
        options = replace(options, packing=replace(options.packing, golden=True))
    _validate_options(options)
    sources = require_paths(options)
    target = options.destination.output or Path(sources[0].absolute().stem)
    with stage_package(target, options.destination.force) as root:
        if is_package(sources[0]):
            source_files = _copy_package(sources, root, options.packing)
        else:
            source_files = _copy_models(sources, root, options.packing)
        replaces_source = options.packing.golden and is_package(target) and target.samefile(sources[0])
        if not replaces_source:
            check_package_target(source_files, target)
        result = _verify_package(root, target, options, progress)
        if result.status is not Status.PASS:
            return result
        return _commit_result(result, root, sources[0], options)


def _validate_options(options: PackOptions) -> None:
    inputs = options.inputs
    if get_non_default_flags(options.goldens):
        if not (inputs.load or inputs.load_raw or inputs.input):
            raise UsageError("--expect needs the inputs that gave those outputs", "give them with --load or --input")
    elif get_non_default_flags(options.tolerances):
        raise UsageError("a tolerance is given, but nothing to compare with", "give outputs with --expect")
    run_flags = get_non_default_flags(options.generation, inputs, options.model, options.execution, options.nonfinite)
    if run_flags and not options.packing.golden:
        raise UsageError(f"{run_flags[0]} is for making goldens", "add --golden")


def _copy_package(sources: list[Path], root: Path, options: PackingOptions) -> list[Path]:
    """Copy the package `sources[0]` to `root`, and return the paths that were read."""
    source = sources[0]
    if len(sources) > 1 or options.chain or options.config:
        raise UsageError(f"{source} is a package already, and can only be packed again alone and as it is")
    with open_package(source) as package:
        assert package.root
        files = list(iter_files(package.root))
        for file in files:
            copy_into_package(file, root / file.relative_to(package.root))
    return [source, *files] if source.is_dir() else [source]


def _copy_models(model_paths: list[Path], root: Path, options: PackingOptions) -> list[Path]:
    """Copy models and their external weights to `root`, and write the MANIFEST. Return the paths that were read."""
    if options.chain and len(model_paths) == 1:
        raise UsageError("--chain connects several models, and there is one")
    graphs = [read_graph(path) for path in model_paths]
    copies = [(source, root / name) for graph in graphs for name, source in graph.files.items()]
    config = options.config
    if config:
        copies.append((config, root / "metadata" / config.name))
    for source, destination in dict.fromkeys(copies):
        if not source.is_file():
            error_type = UsageError if source == config else ModelError
            raise error_type(f"{source} does not exist")
        copy_into_package(source, destination)
    formats_by_name = {path.name: graph.format for path, graph in zip(model_paths, graphs)}
    connections = _build_connections(graphs) if options.chain else {}
    write_manifest(root, formats_by_name, config.name if config else None, connections)
    return [source for source, _ in copies]


def _build_connections(graphs: list[Graph]) -> dict[str, Any]:
    """Return the MANIFEST entries that feed each model's outputs to the next, as MODEL:SUBGRAPH:INDEX ports."""
    connections = []
    for model_index, (producer, consumer) in enumerate(pairwise(graphs)):
        if len(producer.outputs) != len(consumer.inputs):
            raise UsageError(
                f"{producer.display_name} has {len(producer.outputs)} outputs, "
                f"but {consumer.display_name} has {len(consumer.inputs)} inputs"
            )
        for index in range(len(producer.outputs)):
            connections.append({"from": f"{model_index}:0:{index}", "to": [f"{model_index + 1}:0:{index}"]})
    return {
        "pkg-inputs": [f"0:0:{index}" for index in range(len(graphs[0].inputs))],
        "pkg-outputs": [f"{len(graphs) - 1}:0:{index}" for index in range(len(graphs[-1].outputs))],
        "model-connect": connections,
    }


def _verify_package(root: Path, target: Path, options: PackOptions, progress: Progress) -> PackResult:
    """Open the package that is staged in `root` as its users will, and add its goldens under `--golden`."""
    try:
        with open_package(root) as package:
            notes = Pipeline(package, options.model.session_layout, options.model.signature).notes
        golden_run = create_goldens(root, target, options, progress) if options.packing.golden else None
    except ExternalError as error:  # it names files in the staging directory
        raise type(error)(error.message.replace(str(root), str(target)), error.hint) from error
    return PackResult(target, list(notes), golden_run)


def _commit_result(result: PackResult, root: Path, source: Path, options: PackOptions) -> PackResult:
    """Move the package from `root` to its path. Return `result` with its files, and notes on those that were kept."""
    files = list_relative_paths(root)
    has_new_goldens = any(map(is_generated_golden, files))
    kept = commit_package(root, result.path, lambda name: has_new_goldens and is_generated_golden(name))
    notes = list(result.notes)
    if kept.unrelated:
        notes.append(f"kept from the old package: {_format_file_names(kept.unrelated)}")
    if kept.conflicting:
        notes.append(f"not replaced, though {source} has other content: {_format_file_names(kept.conflicting)}")
    if get_non_default_flags(options.tolerances):
        notes.append(f"a package keeps no tolerance: give it to `test`, or put it in {SETTINGS_FILE_NAME}")
    if any(name.endswith(".cfg") for name in kept.unrelated):
        notes.append("the old config file is not in use, unless it is given with --config")
    return replace(result, files=[name for name in files if name not in kept.conflicting], notes=notes)


def _format_file_names(names: list[str]) -> str:
    ellipsis = ["..."] if len(names) > _MAX_LISTED_FILES else []
    return ", ".join([*names[:_MAX_LISTED_FILES], *ellipsis])
