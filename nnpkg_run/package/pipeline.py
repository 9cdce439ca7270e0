"""Resolve a package into the models that run, the edges between them, and the inputs and outputs of the whole.

A *stage* is one model. A *port* is (model index, input or output index). An *edge* passes the output of one stage to an
input of a later one. A single model is a pipeline with one stage and no edges.
"""

import hashlib
import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import xxhash

from ..errors import ModelError, UnreadableModelError, UsageError, convert_exceptions
from ..model.formats import MODEL_FORMATS, check_not_lfs_pointer, read_header
from ..model.graph import Graph, TensorId
from ..model.layout_inference import find_images
from ..model.output_analysis import find_half_precision_tensors, get_saturation_limits, is_probability
from ..model.reader import read_graph
from ..tensor.convert import is_convertible
from ..tensor.info import Role, StaticShape, TensorInfo, are_shapes_compatible, format_shape, make_unique_names
from ..tensor.layout import NCHW, NHWC, OTHER_LAYOUT, transpose_info
from .manifest import MANIFEST, Port, format_port
from .reader import Package

logger = logging.getLogger(__name__)

# For each value of the `layout` option, the layout in which the pipeline exposes the images of an ONNX model.
_LAYOUTS_BY_OPTION = {"channels-last": NHWC, "model": NCHW}
_IMAGE_RANK = 4


@dataclass(eq=False)
class Stage:
    """One model of a pipeline. `inputs` and `outputs` are in the model's own layout."""

    graph: Graph
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]


class Edge(NamedTuple):
    """A connection from the output port `source` to the input port `target`."""

    source: Port
    target: Port
    transposition: str | None = None  # the layout that the tensor is transposed to, if any
    new_shape: StaticShape | None = None  # the shape that the tensor is reshaped to, if any


class Pipeline:
    """The validated models of `package`.

    `inputs` and `outputs` describe the tensors that the user passes and receives, and `input_ports` and `output_ports`
    locate them in the stages. With the layout "channels-last", an NCHW image of an ONNX model appears there as NHWC.
    `notes` has messages for the user on how the package was interpreted.
    """

    def __init__(self, package: Package, layout: str = "channels-last", signature: str | None = None) -> None:
        if layout not in _LAYOUTS_BY_OPTION:
            raise UsageError(f"unknown layout {layout!r}", f"use one of {', '.join(_LAYOUTS_BY_OPTION)}")
        self.package = package
        self.layout = _LAYOUTS_BY_OPTION[layout]
        self.notes: list[str] = []
        self.resized_ports: list[Port] = []  # the input ports whose declared shape is ignored

        manifest = package.manifest
        if manifest.outputs:
            if signature is not None:
                raise UsageError(f"cannot select a signature: {package.path} connects its models through subgraph 0")
            self.stages = [_read_stage(package, index, signature=None) for index in range(len(manifest.models))]
            self.input_ports = manifest.inputs or []
            self.output_ports = manifest.outputs
        else:
            stage = _read_stage(package, 0, signature)
            self.stages = [stage]
            self.input_ports = [(0, index) for index in range(len(stage.inputs))]
            self.output_ports = [(0, index) for index in range(len(stage.outputs))]
        self.graphs = [stage.graph for stage in self.stages]
        self.edges = [self._resolve_edge(source, target) for source, target in manifest.edges]
        self.inputs = self._describe_ports(self.input_ports, Role.INPUT)
        self.outputs = self._describe_ports(self.output_ports, Role.OUTPUT)
        self._check_input_connections()
        self._add_model_notes(signature)

    def _add_model_notes(self, requested_signature: str | None) -> None:
        for graph in self.graphs:
            self.notes += graph.list_adaptation_notes()
        model_count = len(self.package.manifest.models)
        if len(self.stages) < model_count:
            self.notes.append(f"only the first of the package's {model_count} models runs: none are connected")
        graph = self.graphs[0]
        if requested_signature is None and len(graph.signatures) > 1:
            choices = ", ".join(map(repr, graph.signatures))
            self.notes.append(f"using signature {graph.signature!r}; pass --signature to select one of {choices}")

    @property
    def name(self) -> str:
        return self.package.path.absolute().name or str(self.package.path)

    @cached_property
    def content_hash(self) -> str:
        """A hash of the models and their weights that is independent of the file names."""
        digest = xxhash.xxh3_128()
        for graph in self.graphs:
            if graph.source.content is None:
                files = graph.files
            else:
                digest.update(graph.source.content)
                files = graph.weight_files
            for path in files.values():
                with convert_exceptions(ModelError, f"cannot read {path}"), path.open("rb") as file:
                    hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()

    @property
    def format(self) -> str:
        """The distinct formats of the models, such as "onnx" or "onnx+tflite"."""
        return "+".join(dict.fromkeys(graph.format for graph in self.graphs))

    @property
    def signature(self) -> str | None:
        """The selected signature if the model has several, and otherwise None."""
        graph = self.graphs[0]
        return graph.signature if len(graph.signatures) > 1 else None

    def _locate_output(self, index: int) -> tuple[Graph, TensorId]:
        """Return the graph and the tensor that produce output `index` of the pipeline."""
        model_index, output_index = self.output_ports[index]
        graph = self.graphs[model_index]
        return graph, graph.outputs[output_index]

    def is_output_input_independent(self, index: int) -> bool:
        """Return True if output `index` is computed from constants alone."""
        graph, tensor_id = self._locate_output(index)
        return graph.is_input_independent(tensor_id)

    @cached_property
    def saturation_limits(self) -> list[tuple[float, float] | None]:
        """For each output, the (low, high) values at which it saturates, or None if it cannot saturate."""
        outputs = map(self._locate_output, range(len(self.output_ports)))
        return [get_saturation_limits(graph, tensor_id) for graph, tensor_id in outputs]

    @cached_property
    def nbytes(self) -> int:
        """The total size of the models and their external weights."""
        weights_nbytes = sum(file.stat().st_size for graph in self.graphs for file in graph.weight_files.values())
        return weights_nbytes + sum(len(graph.source.read_data()) for graph in self.graphs)

    @property
    def is_quantized(self) -> bool:
        return any(graph.is_quantized for graph in self.graphs)

    @property
    def layout_notes(self) -> list[str]:
        """A note that names the transposed inputs and outputs, or an empty list if there are none."""
        names = [repr(info.name) for info in (*self.inputs, *self.outputs) if info.layout == NHWC]
        if not names:
            return []
        return [f"{self.name} uses NCHW, but these tensors are read and written as NHWC: {', '.join(names)}"]

    @property
    def files(self) -> list[Path]:
        """The package's path, its models with their weights, its MANIFEST and its config file. Paths may repeat."""
        package = self.package
        files = [package.path, *package.manifest.models]
        for graph in self.graphs:
            files += graph.files.values()
        if package.root:
            files.append(package.root / MANIFEST)
            if package.manifest.config:
                files.append(package.manifest.config)
        return files

    def allow_resizing(self, indices: Collection[int]) -> None:
        """Let the inputs at `indices` have any shape of their declared rank.

        The shapes of all outputs and of the tensors on edges may depend on them, so those become dynamic too.
        """
        self.resized_ports = [self.input_ports[index] for index in indices]
        self.resized_ports += [edge.target for edge in self.edges]
        for model_index, stage in enumerate(self.stages):
            stage.inputs = [
                _make_shape_dynamic(info) if (model_index, input_index) in self.resized_ports else info
                for input_index, info in enumerate(stage.inputs)
            ]
            stage.outputs = [_make_shape_dynamic(info) for info in stage.outputs]
        self.inputs = self._describe_ports(self.input_ports, Role.INPUT)
        self.outputs = self._describe_ports(self.output_ports, Role.OUTPUT)

    def get_port_info(self, port: Port, role: Role) -> TensorInfo:
        """Return the description of the input or output at `port`, in the model's own layout."""
        model_index, io_index = port
        stage = self.stages[model_index]
        infos = stage.inputs if role == Role.INPUT else stage.outputs
        if io_index >= len(infos):
            raise self._make_manifest_error(
                f"{format_port(port)} names {role} {io_index} of a model with {len(infos)} {role}s"
            )
        return infos[io_index]

    def _describe_ports(self, ports: Sequence[Port], role: Role) -> tuple[TensorInfo, ...]:
        """Return the tensors at `ports` as the user sees them: in the pipeline's layout, and with unique names."""
        infos = [self.get_port_info(port, role) for port in ports]
        if self.layout == NHWC:
            infos = [transpose_info(info, NHWC) if info.layout else info for info in infos]
        names = make_unique_names((info.name for info in infos), role)
        return tuple(replace(info, name=name) for info, name in zip(infos, names))

    def _make_manifest_error(self, problem: str) -> ModelError:
        return ModelError(f"{self.package.path / MANIFEST}: {problem}")

    def _resolve_edge(self, source: Port, target: Port) -> Edge:
        """Return the Edge between two ports, with the transposition or reshape that makes their shapes compatible.

        Raise ModelError if the ports cannot be connected.
        """
        source_info = self.get_port_info(source, Role.OUTPUT)
        target_info = self.get_port_info(target, Role.INPUT)
        edge_name = (
            f"the edge from {format_port(source)} {source_info.name!r} to {format_port(target)} {target_info.name!r}"
        )
        source_model, _ = source
        target_model, _ = target
        if source_model >= target_model:
            raise self._make_manifest_error(f"{edge_name} goes backwards, and models run in the order listed")
        if not is_convertible(source_info, target_info):
            raise self._make_manifest_error(
                f"{edge_name} connects {source_info.dtype} to {target_info.dtype}, with no scale to convert by"
            )

        formats = {self.graphs[source_model].format, self.graphs[target_model].format}
        for layout in self._list_candidate_transpositions(source_info, target_info, formats):
            transposed_info = transpose_info(source_info, layout) if layout else source_info
            if are_shapes_compatible(transposed_info.shape, target_info.shape):
                if layout:
                    self.notes.append(f"{edge_name} is transposed from {OTHER_LAYOUT[layout]} to {layout}")
                return Edge(source, target, transposition=layout)

        # onert copies the bytes along an edge regardless of the shapes. It cannot run ONNX, so that stays strict.
        if "onnx" not in formats and _have_equal_sizes(source_info, target_info):
            self.notes.append(
                f"{edge_name} is reshaped from {format_shape(source_info.shape)} "
                f"to {format_shape(target_info.shape)}, as in onert"
            )
            return Edge(source, target, new_shape=target_info.static_shape)
        raise self._make_manifest_error(f"{edge_name} connects {source_info} to {target_info}: the shapes differ")

    def _list_candidate_transpositions(
        self, source_info: TensorInfo, target_info: TensorInfo, formats: set[str]
    ) -> list[str | None]:
        """Return the layouts that an edge may transpose to, in order of preference. None means no transposition.

        A transposition is possible if one end is an NCHW image of an ONNX model and the other has no known layout.
        `formats` has the formats of the two models.
        """
        has_one_image = bool(source_info.layout) != bool(target_info.layout)
        if not has_one_image or len(source_info.shape or ()) != _IMAGE_RANK:
            return [None]
        layout = NHWC if source_info.layout else NCHW
        if formats == {"onnx"} or self.layout == NCHW:
            return [None, layout]
        return [layout, None]  # the other end is tflite or circle, whose images are normally channels-last

    def _check_input_connections(self) -> None:
        """Raise ModelError unless each stage input has exactly one source: a package input or an edge."""
        connected_ports = [*self.input_ports, *(edge.target for edge in self.edges)]
        for model_index, stage in enumerate(self.stages):
            for input_index, info in enumerate(stage.inputs):
                port = (model_index, input_index)
                connection_count = connected_ports.count(port)
                if connection_count != 1:
                    problem = "more than once" if connection_count else 'by neither "pkg-inputs" nor "model-connect"'
                    raise self._make_manifest_error(f"input {format_port(port)} {info.name!r} is fed {problem}")


def _make_shape_dynamic(info: TensorInfo) -> TensorInfo:
    """Return `info` with the same rank, but no fixed sizes."""
    return info if info.shape is None else replace(info, shape=(None,) * len(info.shape))


def _have_equal_sizes(source_info: TensorInfo, target_info: TensorInfo) -> bool:
    """Return True if both tensors have static shapes with the same number of elements."""
    if source_info.static_shape is None or target_info.static_shape is None:
        return False
    return math.prod(source_info.static_shape) == math.prod(target_info.static_shape)


def _read_stage(package: Package, model_index: int, signature: str | None) -> Stage:
    source = package.get_model_source(model_index)
    model_types = package.manifest.model_types
    declared_type = model_types[model_index] if model_index < len(model_types) else ""
    if declared_type and declared_type.lower() not in MODEL_FORMATS:
        raise ModelError(
            f"{source.display_name} has the model type {declared_type!r}, "
            f"and only {', '.join(MODEL_FORMATS)} are supported"
        )
    graph = read_graph(source, signature)
    logger.info("read %s: %s, %d operators", source.display_name, graph.format, len(graph.nodes))
    with graph.convert_parse_errors():
        _check_weight_files(graph)
        images = find_images(graph)
        inputs = _mark_images(graph.get_io_infos(Role.INPUT), graph.inputs, images)
        outputs = _mark_images(graph.get_io_infos(Role.OUTPUT), graph.outputs, images)
        half_precision_tensors = find_half_precision_tensors(graph)
        for output_index, tensor_id in enumerate(graph.outputs):
            if outputs[output_index].dtype.kind == "f":
                outputs[output_index] = replace(
                    outputs[output_index],
                    is_probability=is_probability(graph, tensor_id),
                    is_half_precision=tensor_id in half_precision_tensors,
                )
    return Stage(graph, inputs, outputs)


def _check_weight_files(graph: Graph) -> None:
    for location, file in graph.weight_files.items():
        if not file.is_file():
            raise UnreadableModelError(f"{graph.display_name} keeps its weights in {location}, which is missing")
        check_not_lfs_pointer(read_header(file), f"{location}, the weights file of {graph.display_name},")


def _mark_images(infos: list[TensorInfo], tensor_ids: list[TensorId], images: set[TensorId]) -> list[TensorInfo]:
    """Return `infos` with the layout NCHW and rank 4 for each one whose entry in `tensor_ids` is in `images`."""
    marked_infos = []
    for info, tensor_id in zip(infos, tensor_ids):
        if tensor_id in images:
            shape = info.shape if len(info.shape or ()) == _IMAGE_RANK else (None,) * _IMAGE_RANK
            info = replace(info, layout=NCHW, shape=shape)
        marked_infos.append(info)
    return marked_infos
