"""Engines that other Python packages provide through entry points. docs/engines.md specifies their interface."""

from collections.abc import Sequence
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from typing import Any

import numpy as np

from ..errors import InferenceError, ModelError, UsageError, convert_exceptions
from ..model.graph import Graph
from ..system.temporary_files import make_temporary_directory
from ..tensor.dtypes import Array
from ..tensor.tensors import to_native_array
from .base import EngineSettings
from .model_file import ModelFile

_ENTRY_POINT_GROUP = "nnpkg_run.engines"
_REQUIRED_ATTRIBUTES = ("formats", "version", "run")


def find_entry_points() -> EntryPoints:
    """Return the entry points of all installed engine plugins."""
    return entry_points(group=_ENTRY_POINT_GROUP)


def load_entry_point(entry_point: EntryPoint) -> Any:
    """Import and return the plugin class. Raise ModelError if that fails, or if a required attribute is missing."""
    with convert_exceptions(ModelError, f"cannot load the engine {entry_point.name}"):
        plugin_class = entry_point.load()
    for attribute in _REQUIRED_ATTRIBUTES:
        if not hasattr(plugin_class, attribute):
            raise ModelError(f"the engine {entry_point.name}, {entry_point.value}, has no `{attribute}`")
    return plugin_class


class PluginEngine:
    """Adapts `plugin_class` to the `Engine` protocol, and validates what it returns."""

    notes: Sequence[str] = ()

    def __init__(self, name: str, plugin_class: Any, graph: Graph, settings: EngineSettings) -> None:
        self._name = name
        self._plugin_class = plugin_class
        self._graph = graph
        self._settings = settings
        self._model_file = ModelFile(graph)
        self._last_inputs: Sequence[Array] = ()
        self.outputs = graph.outputs
        self.version = str(plugin_class.version)
        self.backends: Sequence[str] = (name,)
        self.is_stateful = graph.is_stateful
        self.reset()

    def reset(self) -> None:
        """Create a new instance of the plugin class, because the plugin interface has no reset method."""
        settings = self._settings
        with make_temporary_directory() as directory:
            model_path = self._model_file.ensure_path(directory)
            with convert_exceptions(ModelError, f"{self._name} cannot load {self._graph.display_name}", Exception):
                self._plugin = self._plugin_class(
                    model_path, variant=settings.variant, threads=settings.threads, seed=settings.seed
                )

    def invoke(self) -> Any:
        with convert_exceptions(InferenceError, f"{self._name} failed on {self._graph.display_name}", Exception):
            return self._plugin.run(list(self._last_inputs))

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        self._last_inputs = [array.copy() for array in arrays]  # the plugin may modify its inputs
        outputs = self.invoke()
        requirement = f"but must return a list of {len(self.outputs)}"
        if not isinstance(outputs, list | tuple):
            raise ModelError(f"{self._name} returned {type(outputs).__name__}, {requirement}")
        if len(outputs) != len(self.outputs):
            raise ModelError(f"{self._name} returned {len(outputs)} arrays, {requirement}")
        return [self._copy_output(output) for output in outputs]

    def _copy_output(self, output: Any) -> Array:
        """Return `output` as a new native array, because the plugin may reuse its memory in the next run."""
        description = f"an output of {self._name}"
        with convert_exceptions(ModelError, f"{description} is not an array", TypeError, ValueError):
            array = np.array(output)
        try:
            return to_native_array(array, description)
        except UsageError as error:  # the plugin is at fault, not the user's arguments
            raise ModelError(error.message) from error
