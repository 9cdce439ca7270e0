"""tflite and circle on ONE's own runtime."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..errors import Error, InferenceError, ModelError, UsageError
from ..model.graph import Graph, Node, TensorId
from ..model.tflite.graph import TfliteGraph
from ..model.tflite.rewrite import rewrite_for_onert
from ..system.temporary_files import capture_output, make_temporary_directory, read_last_lines
from ..tensor.dtypes import Array
from ..tensor.info import format_shape
from .base import EngineSettings
from .onert_api import MAX_RANK, OnertError, OnertSession, load_library
from .onert_bugs import LAST_AFFECTED_VERSION, find_known_bug

_PROCESS_LOCK = threading.Lock()  # guards the environment and stderr, which all sessions share
_MISSING_KERNEL = re.compile("unsupported|not supported|NYI", re.IGNORECASE)


@contextmanager
def _convert_onert_errors(error_type: type[Error], context: str) -> Iterator[None]:
    """Raise an OnertError as `error_type`, with the cause that onert printed to stderr.

    A missing kernel is always a ModelError, because no other input would run.
    """
    with capture_output(2) as log:
        try:
            yield
        except OnertError as error:
            cause = " ".join(read_last_lines(log)) or str(error)
            raise (ModelError if _MISSING_KERNEL.search(cause) else error_type)(f"{context}: {cause}") from error
        other_output = log.read_bytes()  # such as that of the application's other threads
    if other_output:
        os.write(2, other_output)


@contextmanager
def _set_thread_count(thread_count: int) -> Iterator[None]:
    """Set NUM_THREADS in the block: onert reads its thread count from the environment."""
    previous = os.environ.get("NUM_THREADS")
    os.environ["NUM_THREADS"] = str(thread_count)
    try:
        yield
    finally:
        del os.environ["NUM_THREADS"]
        if previous is not None:
            os.environ["NUM_THREADS"] = previous


class Onert:
    def __init__(self, graph: Graph, settings: EngineSettings) -> None:
        assert isinstance(graph, TfliteGraph)
        if settings.variant:
            raise UsageError(f"unknown engine onert:{settings.variant}", "choose its backends with BACKENDS")
        if graph.main_subgraph:
            raise ModelError(
                f"onert runs only subgraph 0, and signature {graph.signature!r} is subgraph {graph.main_subgraph}"
            )
        self._graph = graph
        self._settings = settings
        self._library = load_library()
        self.version = self._library.version_text
        self.notes: Sequence[str] = self._check_known_bugs()
        requested_backends = (settings.backends or "").split(";")
        self.backends: Sequence[str] = list(filter(self._library.has_backend, requested_backends)) or ["cpu"]
        # A session executes a WHILE correctly only once, so a model with a loop needs a reset too.
        self.is_stateful = graph.has_variables or graph.has_resources or bool(graph.loop_conditions)
        # onert does not check Gather indices. We check input indices before the run, and computed ones after it.
        self._gathers = [node for node in graph.nodes if node.canonical_op == "Gather" and not node.is_nested]
        computed_indices = [node.inputs[1] for node in self._gathers if node.inputs[1] in graph.producers]
        self.outputs = graph.outputs
        self._exposed = list(dict.fromkeys([*graph.outputs, *computed_indices]))
        # onert reuses the memory of an output that a later operator reads, so such an output is copied in the graph.
        self._copied = {key for key in self._exposed if key in graph.consumers}
        self._create_session([graph.get_value(key).stored_shape or () for key in graph.inputs])

    def _check_known_bugs(self) -> list[str]:
        """Reject a model that this version is known to miscompute or crash on. Otherwise return the notes."""
        bug = find_known_bug(self._graph)
        if not bug:
            return []
        compare = "compare it with `nnpkg_run diff MODEL --engine litert --engine onert`"
        if self._library.version > LAST_AFFECTED_VERSION:
            affected_version = ".".join(map(str, LAST_AFFECTED_VERSION))
            note = f"onert {affected_version} {bug}"
            return [note if self._settings.allow_known_bugs else f"{note}; to check this build, {compare}"]
        if self._settings.allow_known_bugs:
            return [f"known bug: onert {self.version} {bug}"]
        raise ModelError(f"onert {self.version} {bug}", f"use --engine litert, or {compare}")

    def _create_session(self, input_shapes: list[tuple[int, ...]]) -> None:
        self._input_shapes = input_shapes
        if any(len(shape) > MAX_RANK for shape in input_shapes):
            raise ModelError(f"onert cannot load {self._graph.display_name}: an input has a rank above {MAX_RANK}")
        with _PROCESS_LOCK, make_temporary_directory() as directory, _set_thread_count(self._settings.threads):
            model_path = self._write_model(directory)
            with _convert_onert_errors(ModelError, f"onert cannot load {self._graph.display_name}"):
                self._session = OnertSession(self._library)
                self._session.load_model(model_path, self.backends)
                self._session.prepare(input_shapes)

    def _write_model(self, directory: Path) -> Path:
        """Return the path in `directory` of the model as onert should load it."""
        graph = self._graph
        path = directory / f"model.{graph.format}"  # onert selects its loader by the suffix
        # The edit also drops empty buffers: onert treats their tensors as constants, and returns zeros.
        if self._copied or self._exposed != graph.outputs or graph.has_empty_buffers or graph.empty_constants:
            path.write_bytes(rewrite_for_onert(graph, self._exposed, self._copied))
        elif graph.source.content is not None:
            path.write_bytes(graph.source.content)
        else:
            path.symlink_to(graph.source.path)
        return path

    def reset(self) -> None:
        self._create_session(self._input_shapes)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        input_shapes = [array.shape for array in arrays]
        if input_shapes != self._input_shapes:
            try:
                self._create_session(input_shapes)
            except ModelError as error:
                self._input_shapes = []
                shapes = ", ".join(map(format_shape, input_shapes))
                raise InferenceError(f"{error.message} (for input shapes {shapes})") from error
        values: dict[TensorId, Array] = dict(zip(self._graph.inputs, arrays))
        self._check_gather_indices(values)
        with (
            _PROCESS_LOCK,
            _set_thread_count(self._settings.threads),
            _convert_onert_errors(InferenceError, f"onert failed on {self._graph.display_name}"),
        ):
            self._session.set_inputs(arrays)
            self._session.run()
            for index, key in enumerate(self._exposed):
                output = self._session.get_output(index)
                values[key] = output[0, ...] if key in self._copied else output
        self._check_gather_indices(values)
        return [values[key] for key in self.outputs]

    def _check_gather_indices(self, values: dict[TensorId, Array]) -> None:
        for node in self._gathers:
            indices = values.get(node.inputs[1])
            row_count = self._get_row_count(node, values)
            if indices is None or not indices.size or not row_count:
                continue
            if indices.min() < 0 or indices.max() >= row_count:
                problem = f"{node} has an index out of range: {indices.min()}..{indices.max()}, for {row_count} rows"
                raise InferenceError(f"onert would misread {self._graph.display_name}: {problem}")

    def _get_row_count(self, gather: Node, values: dict[TensorId, Array]) -> int | None:
        """Return the size of the axis that `gather` indexes, or None if it is not known."""
        table = gather.inputs[0]
        shape = values[table].shape if table in values else self._graph.get_value(table).shape
        row_count = shape[self._graph.get_attributes(gather).get("axis", 0)] if shape else None
        return row_count if isinstance(row_count, int) else None

    def invoke(self) -> None:
        try:
            self._session.run()
        except OnertError as error:
            raise InferenceError(f"onert failed on {self._graph.display_name}: {error}") from error
