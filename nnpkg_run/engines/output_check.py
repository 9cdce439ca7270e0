"""Checking any engine's outputs against the dtypes and static dimensions that the model declares."""

from collections.abc import Sequence
from contextlib import suppress

from ..errors import ModelError
from ..model.graph import Graph, TensorId
from ..tensor.dtypes import Array, DType
from ..tensor.info import are_shapes_compatible, format_shape
from .base import Engine, EngineSettings
from .registry import create_default_engine, get_default_engine, get_engine_family


class OutputChecker:
    """Runs `engine`, and raises ModelError for an output that contradicts its declaration.

    Published models declare wrong shapes too, so the default engine arbitrates: an output passes, with an entry in
    `notes`, if that engine computes the same dtype and shape. The default engine's own outputs therefore always pass.
    """

    def __init__(self, engine: Engine, engine_name: str, graph: Graph, settings: EngineSettings) -> None:
        self._engine = engine
        self._engine_name = engine_name
        self._graph = graph
        self._settings = settings
        self._default_engine: Engine | None = None
        self._accepted_dtypes_and_shapes: list[object] = []  # of the outputs that last passed the check
        self.notes: dict[TensorId, str] = {}

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = self._engine.run(inputs)
        dtypes_and_shapes: list[object] = [(array.dtype, array.shape) for array in outputs]
        if dtypes_and_shapes != self._accepted_dtypes_and_shapes:
            self._check_outputs(inputs, dict(zip(self._engine.outputs, outputs)))
            self._accepted_dtypes_and_shapes = dtypes_and_shapes
        return outputs

    def _check_outputs(self, inputs: Sequence[Array], outputs: dict[TensorId, Array]) -> None:
        conflicting_outputs = {
            tensor_id: array for tensor_id, array in outputs.items() if not self._is_output_accepted(tensor_id, array)
        }
        if not conflicting_outputs:
            return
        is_default_engine = get_engine_family(self._engine_name) == get_default_engine(self._graph)
        expected_outputs = outputs if is_default_engine else self._run_default_engine(inputs)
        for tensor_id, array in conflicting_outputs.items():
            value = self._graph.get_value(tensor_id)
            actual = f"{array.dtype} {format_shape(array.shape)}"
            declared = f"{value.dtype} {format_shape(value.shape)}"
            if not self._is_output_plausible(tensor_id, array, expected_outputs.get(tensor_id)):
                message = f"{get_engine_family(self._engine_name)} returned {actual} for output {value.name!r}"
                raise ModelError(f"{message}, which {self._graph.display_name} declares as {declared}")
            if not self._settings.resized_inputs:
                self.notes.setdefault(tensor_id, f"output {value.name!r} is declared as {declared}, but is {actual}")

    def _is_output_accepted(self, tensor_id: TensorId, array: Array) -> bool:
        value = self._graph.get_value(tensor_id)
        if isinstance(value.dtype, DType) and array.dtype != value.dtype.dtype:
            return False
        may_be_absent = value.is_optional or value.is_sequence
        # With `allow_known_bugs`, a comparison with another engine reports a wrong shape as a mismatch.
        return (
            are_shapes_compatible(array.shape, value.shape)
            or (may_be_absent and array.shape == (0,))
            or self._settings.allow_known_bugs
        )

    def _is_output_plausible(self, tensor_id: TensorId, actual: Array, expected: Array | None) -> bool:
        """Return True if `expected`, the default engine's output or None, shows that `actual` is plausible."""
        if expected is None:
            # tflite writes an unknown shape as it writes a scalar's, and no declared shape holds after a resize.
            value = self._graph.get_value(tensor_id)
            is_declared_shape_unreliable = (self._graph.format != "onnx" and value.shape == ()) or bool(
                self._settings.resized_inputs
            )
            return is_declared_shape_unreliable and actual.dtype == value.dtype
        if actual.dtype != expected.dtype or actual.ndim != expected.ndim:
            return False
        # The size of a data-dependent output may differ between two correct engines.
        is_data_dependent = self._graph.has_data_dependent_shapes and not self._is_output_accepted(tensor_id, expected)
        return actual.shape == expected.shape or is_data_dependent

    def _run_default_engine(self, inputs: Sequence[Array]) -> dict[TensorId, Array]:
        """Return the default engine's outputs, or an empty dict if it cannot run the model."""
        with suppress(ModelError):
            if self._default_engine is None:
                self._default_engine = create_default_engine(self._graph, self._settings)
            return dict(zip(self._default_engine.outputs, self._default_engine.run(inputs)))
        return {}
