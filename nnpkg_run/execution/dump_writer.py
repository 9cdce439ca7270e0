"""Writing a run's inputs, outputs and intermediate tensors to its dump files."""

import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UsageError
from ..options.groups import DumpOptions, InputDumpOptions
from ..system.output_files import Transaction, open_transaction
from ..system.worker_channel import notify_supervisor
from ..system.worker_messages import CrashContext
from ..system.worker_pool import Progress
from ..tensor.convert import to_float32
from ..tensor.info import Role, StaticShape, TensorInfo, format_shape, get_tensor_index
from ..tensor.tensors import Tensors
from ..tensor_io.base import SampleWriter, TensorFileSpec, get_chunk_length
from ..tensor_io.file_format import FileFormat
from ..tensor_io.registry import open_numbered_writer, open_writer
from .sample_loop import InputRecorder


class _Dump(NamedTuple):
    path: Path
    spec: TensorFileSpec
    numbered_format: FileFormat | None  # raw or text, if `path` is the prefix of a file for each tensor

    def list_paths(self) -> list[Path]:
        if self.numbered_format:
            return [Path(f"{self.path}.{index}") for index in range(len(self.spec.infos))]
        return [self.path]

    def open_writer(self, transaction: Transaction, is_series: bool) -> AbstractContextManager[SampleWriter]:
        if self.numbered_format:
            return open_numbered_writer(transaction, self.path, self.numbered_format, self.spec, is_series)
        return open_writer(transaction, self.path, self.spec, is_series)


class DumpWriter:
    """The dump files of one run. `layout` is the value of `--layout`, which raw and text files need."""

    def __init__(self, layout: str | None, force_float: bool = False) -> None:
        self._layout = layout
        self._force_float = force_float
        self._dumps: list[_Dump] = []
        self._output_shapes: dict[int, StaticShape] = {}
        self._writers: list[tuple[Role, SampleWriter]] = []
        self._buffered_samples: list[dict[Role, Tensors]] = []
        self._chunk_length = 1

    def add_input_dumps(self, options: InputDumpOptions, infos: Sequence[TensorInfo]) -> None:
        self._add_dump(options.dump_input, Role.INPUT, infos)
        self._add_dump(options.dump_input_raw, Role.INPUT, infos, FileFormat.RAW)

    def add_output_dumps(self, options: DumpOptions, infos: Sequence[TensorInfo]) -> None:
        self._add_dump(options.dump, Role.OUTPUT, infos)
        self._add_dump(options.dump_raw, Role.OUTPUT, infos, FileFormat.RAW)
        self._add_dump(options.dump_text, Role.OUTPUT, infos, FileFormat.TEXT)
        self._add_dump(options.dump_layers, Role.LAYER, ())
        for index, shape in (options.output_shape or {}).items():
            self._output_shapes[get_tensor_index(infos, index, Role.OUTPUT)] = shape

    def _add_dump(
        self, path: Path | None, role: Role, infos: Sequence[TensorInfo], numbered_format: FileFormat | None = None
    ) -> None:
        if path:
            spec = TensorFileSpec(infos, role, self._layout, force_float=self._force_float)
            self._dumps.append(_Dump(path, spec, numbered_format))

    @property
    def paths(self) -> list[Path]:
        return [path for dump in self._dumps for path in dump.list_paths()]

    @property
    def input_recorder(self) -> InputRecorder | None:
        """The recorder that lets the inputs be dumped after a crash, or None if they are not dumped."""
        has_input_dump = any(dump.spec.role is Role.INPUT for dump in self._dumps)
        return send_inputs_to_supervisor if has_input_dump else None

    @contextmanager
    def open_files(self, is_series: bool) -> Iterator[None]:
        """Check and stage the files, and commit them together if the block does not raise."""
        with open_transaction() as transaction, ExitStack() as stack:
            for dump in self._dumps:
                self._writers.append((dump.spec.role, stack.enter_context(dump.open_writer(transaction, is_series))))
            yield
            self._flush_samples()

    def write_sample(
        self, inputs: Tensors, outputs: Tensors | None, origin: Mapping[str, Any], layers: Tensors | None = None
    ) -> None:
        """Write one sample. Small samples are buffered and written in chunks. `origin` is recorded with the inputs."""
        if self._force_float:
            inputs = to_float32(inputs)
        sample = {Role.INPUT: Tensors(inputs.declared, inputs.arrays, origin)}
        if outputs is not None:
            sample[Role.OUTPUT] = self._reshape_outputs(outputs) if self._output_shapes else outputs
        if layers is not None:
            sample[Role.LAYER] = layers
        if not self._buffered_samples:
            self._chunk_length = min(map(get_chunk_length, sample.values()))
        self._buffered_samples.append(sample)
        if len(self._buffered_samples) >= self._chunk_length:
            self._flush_samples()

    def _flush_samples(self) -> None:
        if self._buffered_samples:
            for role, write_samples in self._writers:
                write_samples(*(sample[role] for sample in self._buffered_samples))
        self._buffered_samples.clear()

    def _reshape_outputs(self, outputs: Tensors) -> Tensors:
        arrays = list(outputs.arrays)
        for index, shape in self._output_shapes.items():
            if math.prod(shape) != arrays[index].size:
                actual_shape = format_shape(arrays[index].shape)
                raise UsageError(
                    f"--output-shape gives {format_shape(shape)} for output {index}, which is {actual_shape}"
                )
            arrays[index] = arrays[index].reshape(shape)
        return Tensors(outputs.declared, arrays, outputs.origin)


def send_inputs_to_supervisor(inputs: Tensors, continues_state: bool = False) -> None:
    """Make `inputs` the crash context of this worker, so that they survive a crash or a timeout."""
    notify_supervisor(CrashContext(pickle.dumps(inputs), continues_state))


def dump_crash_inputs(
    writer: DumpWriter, options: InputDumpOptions, context_log: Path, crash_context: bytes, progress: Progress
) -> list[Path]:
    """Write the inputs in `crash_context`, after those in `context_log`, which built the model's state.

    `context_log` is the file to which the supervisor appended the earlier crash contexts. Return the written paths.
    """
    last_inputs: Tensors = pickle.loads(crash_context)
    writer.add_input_dumps(options, last_inputs.declared)
    with writer.open_files(is_series=context_log.exists()):
        for inputs in chain(_read_context_log(context_log), [last_inputs]):
            writer.write_sample(inputs, None, inputs.origin)
    return writer.paths


def _read_context_log(path: Path) -> Iterator[Tensors]:
    if path.exists():
        with path.open("rb") as file:
            while file.peek(1):
                yield pickle.loads(pickle.load(file))
