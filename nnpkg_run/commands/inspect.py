"""The `inspect` command. It starts no engine, so it also works on a model that no engine here can load."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..generation.generator import InputGenerator
from ..model.graph import Operator, Value
from ..options.commands import InspectOptions
from ..options.fields import get_non_default_flags
from ..options.groups import ModelArgument
from ..package.pipeline import Pipeline
from ..package.reader import open_package
from ..tensor.info import TensorInfo
from ..tensor_io.registry import detect_file_format, is_tensor_file, open_tensors


@dataclass(frozen=True)
class OperatorEntry:
    model_index: int  # in a package that chains several models
    operator: Operator
    input_names: list[str]  # of the inputs that are not constants
    outputs: list[Value]


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelInspection:
    name: str
    format: str
    inputs: list[tuple[TensorInfo, str]]  # each with a description of the values that would be generated for it
    outputs: tuple[TensorInfo, ...]
    notes: list[str]
    signatures: tuple[str, ...]
    operators: list[OperatorEntry] | None  # None without --operators


@dataclass(frozen=True, eq=False, kw_only=True)
class FileInspection:
    name: str
    format: str
    tensors: list[TensorInfo]  # of the first sample
    sample_count: int
    origin: dict[str, Any]  # what a dump records of the run that wrote it


def inspect(options: InspectOptions) -> ModelInspection | FileInspection:
    if len(options.paths) != 1:
        raise UsageError(f"inspect takes one path, but was given {len(options.paths)}")
    path = options.paths[0]
    if isinstance(path, Path) and is_tensor_file(path):
        return _inspect_file(path, options)
    return _inspect_model(path, options)


def _inspect_model(model: ModelArgument, options: InspectOptions) -> ModelInspection:
    with open_package(model) as package:
        pipeline = Pipeline(package, options.model.session_layout, options.model.signature)
        return ModelInspection(
            name=pipeline.name,
            format=pipeline.format,
            inputs=list(zip(pipeline.inputs, InputGenerator(pipeline).describe_inputs())),
            outputs=pipeline.outputs,
            notes=[*pipeline.layout_notes, *pipeline.notes],
            signatures=pipeline.graphs[0].signatures,
            operators=list(_iter_operators(pipeline)) if options.listing.operators else None,
        )


def _iter_operators(pipeline: Pipeline) -> Iterator[OperatorEntry]:
    for model_index, graph in enumerate(pipeline.graphs):
        for node, operator in graph.operators_by_node.items():
            inputs = map(graph.get_value, dict.fromkeys(graph.get_node_inputs(node)))
            input_names = [value.name for value in inputs if not value.is_constant]
            outputs = [
                replace(graph.get_value(tensor_id), quantization=graph.get_quantization(tensor_id))
                for tensor_id in node.outputs
                if tensor_id
            ]
            yield OperatorEntry(model_index, operator, input_names, outputs)


def _inspect_file(path: Path, options: InspectOptions) -> FileInspection:
    if model_flags := get_non_default_flags(options.model, options.listing):
        raise UsageError(f"{model_flags[0]} is for models, and {path} is a tensor file")
    with open_tensors(path) as file:
        return FileInspection(
            name=path.name,
            format=detect_file_format(path) or "",
            tensors=list(file.read(0).infos),
            sample_count=file.sample_count,
            origin=dict(file.origin),
        )
