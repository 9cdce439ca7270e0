"""The `command:` engine, which runs an external program once for each inference.

Tensors are exchanged as raw files: array bytes without a header, named PREFIX.0, PREFIX.1 and so on. These
placeholders are substituted in the program's arguments:

    {model}    the path of the model file
    {inputs}   the prefix of the input files
    {outputs}  the prefix of the output files, which the program must write
    {shapes}   the input shapes, in the format of onert_run's --shape_prepare: [0, [1, 8], 1, [4]]
"""

import json
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ..errors import CrashError, ModelError, UsageError, convert_exceptions
from ..model.graph import Graph, TensorId
from ..system.external_command import format_exit_status, run_program
from ..system.temporary_files import LOG_SUFFIX, make_temporary_directory, make_temporary_path, read_last_lines
from ..tensor.dtypes import Array, DType, from_numpy
from ..tensor.info import Shape, StaticShape, TensorInfo, get_static_shape
from .base import Engine, EngineSettings
from .model_file import ModelFile
from .registry import create_default_engine

_PLACEHOLDER = re.compile(r"\{(model|inputs|outputs|shapes)\}")
_USAGE_HINT = "use --engine 'command:PROGRAM {model} {inputs} {outputs}'"
_MAX_LOG_LINES = 8  # of the program's stdout and stderr to append to an error: enough for a short traceback


class CommandEngine:
    """Runs the command line in `settings.variant`."""

    backends: Sequence[str] = ("command",)
    notes: Sequence[str] = ()
    is_stateful = False  # each inference is a new process

    def __init__(self, graph: Graph, settings: EngineSettings) -> None:
        with convert_exceptions(UsageError, "--engine command: cannot be split into arguments"):
            self._argv_template = shlex.split(settings.variant)
        self._placeholders = set(_PLACEHOLDER.findall(settings.variant))
        self._graph = graph
        self._settings = settings
        self._check_placeholders()
        self._check_tensor_types()
        self._model_file = ModelFile(graph)
        # Dumps record the version, so it omits the arguments, which may contain a password.
        # "+" is reserved for separating the versions of several engines.
        self.version = Path(self._argv_template[0]).name.replace("+", "_")
        has_output_dtypes = all(isinstance(graph.get_value(tensor_id).dtype, DType) for tensor_id in graph.outputs)
        self.outputs = graph.outputs if has_output_dtypes else self._default_engine.outputs
        self._last_inputs: Sequence[Array] = ()
        # What the default engine last returned, and the input shapes for which it did.
        self._inferred_infos: dict[TensorId, TensorInfo] = {}
        self._inferred_for_shapes: list[StaticShape] | None = None

    def _check_placeholders(self) -> None:
        required_placeholders = ["outputs", "inputs"] if self._graph.inputs else ["outputs"]
        for name in required_placeholders:
            if name not in self._placeholders:
                raise UsageError(f"the command has no {{{name}}} placeholder for its raw files' prefix", _USAGE_HINT)
        if "model" not in self._placeholders and self._graph.source.content is not None:
            message = "the command has no {model} placeholder, so it cannot run a subgraph or a model in memory"
            raise ModelError(message, _USAGE_HINT)

    def _check_tensor_types(self) -> None:
        graph = self._graph
        for value in map(graph.get_value, (*graph.inputs, *graph.outputs)):
            if value.dtype is DType.STRING or value.is_sequence:
                raise ModelError(
                    f"{value.name!r} of {graph.display_name} is a string tensor or a sequence, "
                    "which cannot be exchanged with a command as a raw file"
                )

    @cached_property
    def _default_engine(self) -> Engine:
        """The engine that supplies the output dtypes and shapes that neither the model nor a raw file records."""
        return create_default_engine(self._graph, self._settings)

    def reset(self) -> None:
        pass

    def invoke(self) -> object:
        return self.run(self._last_inputs)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        self._last_inputs = arrays
        # Each run has a new directory, so that an output of an earlier run is never read.
        with make_temporary_directory() as directory, make_temporary_path(suffix=LOG_SUFFIX) as log_path:
            with convert_exceptions(UsageError, f"cannot write the program's files in {directory.parent}"):
                argv = self._prepare_command(directory)
            exit_code = run_program(argv, log_path)
            try:
                _check_exit_code(exit_code)
                return self._read_outputs(directory)
            except ModelError as error:
                # The directory's name is random. Without it, the same failure always has the same message.
                log_lines = [line.replace(f"{directory}/", "") for line in read_last_lines(log_path, _MAX_LOG_LINES)]
                message = f"the program {self.version} {error.message}"
                raise type(error)("\n  ".join([message, *log_lines])) from None

    def _prepare_command(self, directory: Path) -> list[str]:
        """Write the program's input files in `directory`, and return its argv with the placeholders substituted."""
        indexed_shapes: list[int | StaticShape] = []
        for index, array in enumerate(self._last_inputs):
            array.tofile(directory / f"inputs.{index}")
            indexed_shapes += [index, array.shape]
        substitutions = {
            "inputs": str(directory / "inputs"),
            "outputs": str(directory / "outputs"),
            "shapes": json.dumps(indexed_shapes),
        }
        if "model" in self._placeholders:
            substitutions["model"] = str(self._model_file.ensure_path(directory))
        return [_PLACEHOLDER.sub(lambda match: substitutions[match[1]], argument) for argument in self._argv_template]

    def _read_outputs(self, directory: Path) -> list[Array]:
        supported_outputs = set(self.outputs)
        return [
            self._read_output(directory / f"outputs.{index}", tensor_id)
            for index, tensor_id in enumerate(self._graph.outputs)
            if tensor_id in supported_outputs
        ]

    def _read_output(self, path: Path, tensor_id: TensorId) -> Array:
        """Return the raw file at `path` as an array of the first candidate dtype and shape that matches its size."""
        description = f"{{outputs}}{path.suffix}, for output {self._graph.get_value(tensor_id).name!r}"
        if not path.is_file():
            raise ModelError(f"did not write {description}")
        file_size = path.stat().st_size
        rejected_infos = []
        for info in self._iter_candidate_infos(tensor_id, file_size):
            if info.nbytes == file_size:
                return np.fromfile(path, info.dtype.dtype).reshape(info.static_shape or ())
            rejected_infos.append(info)
        message = f"wrote {file_size} bytes to {description}"
        if not rejected_infos:
            raise ModelError(f"{message}, whose shape is unknown")
        raise ModelError(f"{message}, which is {rejected_infos[0]}, {rejected_infos[0].nbytes} bytes")

    def _iter_candidate_infos(self, tensor_id: TensorId, file_size: int) -> Iterator[TensorInfo]:
        """Yield the dtypes and shapes that an output may have, the most reliable first.

        The default engine runs only if the caller rejects the declared shape and the cached one.
        """
        value = self._graph.get_value(tensor_id)
        has_static_shape = get_static_shape(value.shape) is not None and not self._settings.resized_inputs
        if isinstance(value.dtype, DType) and has_static_shape:
            yield TensorInfo("", value.dtype, value.shape)
        if self._inferred_for_shapes == [array.shape for array in self._last_inputs]:
            yield self._inferred_infos[tensor_id]
        is_inferred = self._infer_output_infos()
        if is_inferred:
            yield self._inferred_infos[tensor_id]
        # Two correct engines may disagree on a size that depends on the data, such as the number of detections.
        may_use_file_size = not is_inferred or self._graph.has_data_dependent_shapes
        if may_use_file_size and isinstance(value.dtype, DType):
            shape = _solve_dynamic_dimension(value.shape, value.dtype, file_size)
            if shape is not None:
                yield TensorInfo("", value.dtype, shape)

    def _infer_output_infos(self) -> bool:
        """Run the default engine on the last inputs to update `_inferred_infos`. Return False if it fails."""
        try:
            outputs = self._default_engine.run(self._last_inputs)
        except ModelError:
            return False
        self._inferred_infos = {
            tensor_id: TensorInfo("", from_numpy(array.dtype) or DType.UINT8, array.shape)
            for tensor_id, array in zip(self._default_engine.outputs, outputs)
        }
        self._inferred_for_shapes = [array.shape for array in self._last_inputs]
        return True


def _check_exit_code(exit_code: int) -> None:
    """Raise ModelError if `exit_code` is positive, or CrashError if it is negative, which denotes a signal."""
    if exit_code:
        error_type = CrashError if exit_code < 0 else ModelError
        raise error_type(f"ended with {format_exit_status(exit_code)}")


def _solve_dynamic_dimension(shape: Shape, dtype: DType, byte_count: int) -> StaticShape | None:
    """Return `shape` with its dynamic dimension sized to fit `byte_count`, or None unless it has exactly one."""
    static_dims = [dim for dim in shape or () if isinstance(dim, int)]
    if shape is None or len(static_dims) != len(shape) - 1:
        return None
    slice_bytes = math.prod(static_dims) * dtype.itemsize
    dynamic_size = byte_count // (slice_bytes or 1)
    return tuple(dim if isinstance(dim, int) else dynamic_size for dim in shape)
