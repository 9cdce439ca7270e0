"""Selecting an engine for a model, and importing its class on first use.

An engine name has the form FAMILY[:VARIANT], such as `litert:reference`. The family is a key of ENGINES (a built-in
engine), `command` (an external program), or the name of a plugin that another Python package provides.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from ..errors import ModelError, UsageError, format_exception_message
from ..model.graph import Graph
from ..system.extras import format_install_hint
from .base import Engine, EngineSettings

type EngineFactory = Callable[[Graph, EngineSettings], Engine]


class EngineSpec(NamedTuple):
    class_name: str  # defined in the module of this package that is named after the engine family
    formats: tuple[str, ...]  # the model formats that it runs
    is_extra: bool = False  # whether it needs the optional dependency group that is named after the family


class UnoptimizedVariant(NamedTuple):
    engine: str
    disabled_feature: str


# The built-in engines. The first that supports a format is the default for that format.
ENGINES = {
    "onnxruntime": EngineSpec("OnnxRuntime", ("onnx",)),
    "litert": EngineSpec("LiteRT", ("tflite", "circle")),
    "onert": EngineSpec("Onert", ("tflite", "circle")),
    "openvino": EngineSpec("OpenVino", ("onnx", "tflite"), is_extra=True),
}
COMMAND = "command"
_SPECS = ENGINES | {COMMAND: EngineSpec("CommandEngine", ("onnx", "tflite", "circle"))}
# For each engine that optimizes by default, the variant that does not.
UNOPTIMIZED_VARIANTS = {
    "onnxruntime": UnoptimizedVariant("onnxruntime:unoptimized", "optimizer"),
    "litert": UnoptimizedVariant("litert:builtin", "XNNPACK delegate"),
}


def get_engine_family(engine: str) -> str:
    """Return the part of the name `engine` before the first colon."""
    return engine.partition(":")[0]


def get_engine_variant(engine: str) -> str:
    """Return the part of the name `engine` after the first colon, or "" if it has none."""
    return engine.partition(":")[2]


def is_built_in(engine: str) -> bool:
    """Return False if `engine` is an external program or a plugin."""
    return get_engine_family(engine) in ENGINES


def get_supported_formats(engine: str) -> Sequence[str]:
    """Return the model formats that `engine` runs. Raise UsageError if there is no such engine."""
    family = get_engine_family(engine)
    formats: Sequence[str] = _SPECS[family].formats if family in _SPECS else _load_plugin_class(family).formats
    return formats


def can_run(engine: str, graphs: Sequence[Graph]) -> bool:
    """Return True if `engine` supports the format of at least one of `graphs`."""
    return any(graph.format in get_supported_formats(engine) for graph in graphs)


def get_default_engine(graph: Graph) -> str:
    return next(family for family, spec in ENGINES.items() if graph.format in spec.formats)


def select_engines(graphs: Sequence[Graph], requested: str | None) -> list[str]:
    """Return an engine name for each of `graphs`: `requested` if it supports the format, or else the default.

    Raise UsageError if `requested` supports none of them.
    """
    if requested is not None and not can_run(requested, graphs):
        message = f"{graphs[0].display_name} is {graphs[0].format}, which the engine {requested} does not run"
        raise UsageError(message, f"omit --engine to use {get_default_engine(graphs[0])}")
    return [requested if requested and can_run(requested, [graph]) else get_default_engine(graph) for graph in graphs]


def load_engine_class(name: str) -> EngineFactory:
    """Import the engine `name` and return its constructor. Raise ModelError if its runtime is not installed."""
    family = get_engine_family(name)
    if family not in _SPECS:
        from .plugin import PluginEngine

        return partial(PluginEngine, family, _load_plugin_class(family))
    spec = _SPECS[family]
    try:
        module = import_module(f".{family}", __package__)
    except ImportError as error:
        is_internal_error = (error.name or "").partition(".")[0] == "nnpkg_run"
        if is_internal_error:
            raise
        hint = format_install_hint(family) if spec.is_extra else None
        raise ModelError(f"the engine {family} is not installed: {format_exception_message(error)}", hint) from error
    engine_class: EngineFactory = getattr(module, spec.class_name)
    return engine_class


def create_default_engine(graph: Graph, settings: EngineSettings) -> Engine:
    """Load `graph` on the default engine for its format. The variant in `settings` is ignored."""
    engine_class = load_engine_class(get_default_engine(graph))
    return engine_class(graph, settings._replace(variant=""))


@cache
def _load_plugin_class(family: str) -> Any:
    from .plugin import find_entry_points, load_entry_point  # importlib.metadata is slow to import

    entry_points = find_entry_points()
    if family not in entry_points.names:
        valid_names = dict.fromkeys([*ENGINES, f"{COMMAND}:PROGRAM", *sorted(entry_points.names)])
        raise UsageError(f"unknown engine {family!r}", f"use one of {', '.join(valid_names)}")
    return load_entry_point(entry_points[family])
