"""Providing a model as a file on disk, for the engines that load it from a path."""

from functools import cached_property
from pathlib import Path

from ..model.formats import detect_flatbuffer_format, read_header
from ..model.graph import Graph
from ..system.output_files import convert_write_errors


def is_utf8_path(path: Path) -> bool:
    """Return False for a path that the engines' bindings reject: Python decodes its invalid bytes as surrogates."""
    return not any("\ud800" <= character <= "\udfff" for character in str(path))


class ModelFile:
    """A file that has the inputs and outputs of `graph`, and the suffix of its format."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._suffix = f".{graph.format}"
        source = graph.source
        self._can_use_original = (
            source.content is None  # the model was read from disk, not from memory
            and detect_flatbuffer_format(read_header(source.path)) != "ort"  # only onnxruntime reads this format
            and graph.has_stored_io
            and is_utf8_path(source.path)
            and source.path.suffix == self._suffix
        )

    @cached_property
    def _serialized_model(self) -> bytes:
        graph = self._graph
        if not graph.has_stored_io:
            # The original file has other inputs or outputs, for example those of another signature.
            graph = graph.extract_subgraph(graph.inputs, graph.outputs)
        return graph.serialize_standalone()

    def ensure_path(self, directory: Path) -> Path:
        """Return the path of the original file if it is usable. Otherwise write one in `directory` and return that."""
        if self._can_use_original:
            return self._graph.source.path
        path = directory / f"model{self._suffix}"
        content = self._serialized_model
        with convert_write_errors(path):
            path.write_bytes(content)
        return path
