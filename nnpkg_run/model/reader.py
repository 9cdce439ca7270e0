"""Read a model of any supported format as a Graph.

The parser of each format is imported on first use, so an ONNX model does not load LiteRT, nor a tflite model protobuf.
"""

from pathlib import Path

from ..errors import UnreadableModelError, UsageError, convert_exceptions
from .formats import detect_model_format
from .graph import MALFORMED_DATA_ERRORS, Graph
from .source import ModelSource


def import_readers() -> None:
    """Import the modules of all formats in advance, instead of on first use."""
    from .onnx import graph  # noqa: F401
    from .tflite import rewrite  # noqa: F401


def read_graph(model: Path | ModelSource, signature: str | None = None) -> Graph:
    """Return the graph of `model`, whose format is detected from its content.

    `signature` selects an entry point of a tflite or circle model. The default is subgraph 0.
    """
    source = ModelSource(model.absolute(), str(model)) if isinstance(model, Path) else model
    model_format = detect_model_format(source)
    if model_format in ("onnx", "ort"):
        return _read_onnx_graph(source, signature)
    return _read_tflite_graph(source, model_format, signature)


def _read_onnx_graph(source: ModelSource, signature: str | None) -> Graph:
    from .onnx.graph import OnnxGraph

    context = f"{source.display_name} is not an ONNX, tflite or circle model, or it is truncated or corrupt"
    with convert_exceptions(UnreadableModelError, context, *MALFORMED_DATA_ERRORS):
        graph = OnnxGraph(source)
    if signature is not None:
        raise UsageError(f"{source.display_name} is an ONNX model, and has no signature {signature!r}")
    return graph


def _read_tflite_graph(source: ModelSource, model_format: str, signature: str | None) -> Graph:
    from .tflite.graph import TfliteGraph

    context = f"{source.display_name} is a truncated or corrupt {model_format} model"
    with convert_exceptions(UnreadableModelError, context, *MALFORMED_DATA_ERRORS):
        return TfliteGraph(source, model_format, signature)
