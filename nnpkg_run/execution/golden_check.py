"""Comparing a run's outputs with goldens: the expected outputs that `--expect` or a package's test case gives."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..comparison.comparator import Comparator
from ..comparison.result import Comparison
from ..errors import UsageError
from ..options.commands import InferenceOptions
from ..options.fields import get_non_default_flags
from ..options.groups import ConversionOptions, GoldenOptions, ToleranceOptions
from ..options.value_types import UNNAMED
from ..session.session import Session
from ..tensor.convert import to_dequantized_info, to_float32
from ..tensor.info import Role, TensorInfo, format_names, get_tensor_index
from ..tensor.matching import match_tensors
from ..tensor.tensors import Tensors, is_same_model
from ..tensor_io.base import TensorFile, TensorFileSpec, list_numbered_files, list_sample_files
from ..tensor_io.batch_axis import adapt_batch_axis, concatenate_samples
from ..tensor_io.directory import iter_sample_paths
from ..tensor_io.registry import FLAT_FORMATS, detect_file_format, open_tensors
from .input_source import InputSource
from .tolerances import make_tolerance_spec


class GoldenCheck:
    """Compares each sample that `session` runs from `source` with its golden. `paths` lists the files that it reads.

    A flat file (raw or text) records no shapes, so it is opened only once the first outputs are known.
    """

    def __init__(
        self,
        stack: ExitStack,
        session: Session,
        source: InputSource,
        options: InferenceOptions,
        goldens: GoldenOptions,
        tolerances: ToleranceOptions,
        conversion: ConversionOptions,
    ) -> None:
        self._stack = stack
        self._session = session
        self._source = source
        self._layout = options.model.layout
        self._force_float = conversion.force_float
        self._has_real_values = bool(get_non_default_flags(conversion))  # in flat files, for quantized outputs
        self._is_raw_prefix = bool(goldens.expect_raw)
        tolerance = make_tolerance_spec(tolerances)
        tolerance.validate_names_and_values(session.outputs)
        self._comparator = Comparator(
            tolerance.resolve_indices(session.outputs), assumed_layout=options.model.assumed_layout
        )
        self._comparison = self._comparator.result
        self._comparison.allows_nan = options.nonfinite.allow_nonfinite
        self._comparison.allows_empty = all(0 in (info.shape or ()) for info in session.outputs)
        self._combined_path, self._paths_by_output = _get_golden_paths(goldens, session.outputs)
        self._open_files: dict[Path, TensorFile] = {}
        self._expected_samples: Iterator[Tensors] | None = None
        golden_paths = [self._combined_path] if self._combined_path else self._paths_by_output.values()
        self.paths = [path for golden_path in golden_paths for path in self._list_files(golden_path)]
        if self._paths_by_output:
            unchecked = [info for index, info in enumerate(session.outputs) if index not in self._paths_by_output]
            if unchecked:
                self._comparison.add_note(f"no golden was given for {format_names(unchecked)}")

    def _is_flat(self, path: Path) -> bool:
        return self._is_raw_prefix or detect_file_format(path) in FLAT_FORMATS

    def _list_files(self, path: Path) -> Sequence[Path]:
        if not self._is_flat(path):
            return self._open_file(path, self._session.outputs).paths
        return [path, *list_numbered_files(path), *(iter_sample_paths(path) if path.is_dir() else [])]

    def _open_file(self, path: Path, infos: Sequence[TensorInfo]) -> TensorFile:
        if path not in self._open_files or self._is_flat(path):  # a flat file that serves two outputs is read for each
            stored_infos = [to_dequantized_info(info) if self._has_real_values else info for info in infos]
            spec = TensorFileSpec(
                stored_infos, Role.OUTPUT, self._layout, requires_quantized_text=False, force_float=self._force_float
            )
            self._open_files[path] = self._stack.enter_context(open_tensors(path, spec, self._is_raw_prefix))
        return self._open_files[path]

    def _open_samples(self, path: Path, infos: Sequence[TensorInfo]) -> TensorFile:
        """Return the file at `path`, split or stacked to one sample for each of the run's. `infos` are the outputs'."""
        file = self._open_file(path, infos)
        run_count = self._source.sample_count
        valid_counts = (run_count, self._source.stored_sample_count)
        is_one_batch = run_count == 1 and all((info.shape or ())[:1] == (file.sample_count,) for info in infos)
        if file.sample_count != run_count and is_one_batch:
            file = concatenate_samples(file)
        if file.sample_count not in valid_counts or file.is_directory:
            file = adapt_batch_axis(file, infos)
        if file.sample_count not in valid_counts:
            message = f"the run has {run_count} samples, but {path} holds goldens for {file.sample_count}"
            raise UsageError(message, "--load the inputs that they were made from, or generate as many with --samples")
        if file.origin.get("seed") not in (None, self._source.seed) and not self._source.reader.paths:
            self._comparison.add_note(f"the goldens were made with --seed {file.origin['seed']}")
        self._comparison.notes |= file.notes
        return file

    def check_sample(self, outputs: Tensors) -> set[str]:
        """Compare the next sample. Return the names of the `outputs` whose every NaN and infinity is expected."""
        if self._force_float:
            outputs = to_float32(outputs, keep_quantized=True)
        if not self._combined_path:
            indices = self._paths_by_output
            outputs = Tensors([outputs.declared[i] for i in indices], [outputs.arrays[i] for i in indices])
        if self._expected_samples is None:
            if self._combined_path:
                self._expected_samples = self._iter_combined_file(self._combined_path, outputs)
            else:
                self._expected_samples = self._iter_separate_files(outputs)
        results = self._comparator.add_sample(outputs, next(self._expected_samples))
        return {
            result.name for result in results if result.statistics and not result.statistics.unexpected_nonfinite_count
        }

    def _iter_combined_file(self, path: Path, first_outputs: Tensors) -> Iterator[Tensors]:
        """Return the samples of a file that holds all outputs, and set up the comparator for it."""
        file = self._open_samples(path, first_outputs.infos)
        self._comparator.is_other_model = bool(file.origin) and not is_same_model(file.origin, self._session.origin)
        self._comparator.ignores_extra_tensors = file.allows_extra_tensors
        if file.allows_extra_tensors and (unrelated := self._find_unrelated_tensors(file.read(0))):
            self._comparison.add_note(
                f"{file.label} also holds {format_names(unrelated)}, which the model does not output"
            )
        return iter(file)

    def _find_unrelated_tensors(self, stored: Tensors) -> list[TensorInfo]:
        """Return the tensors of a file, matched by name, that are neither an output nor an input of the model."""
        output_matching = match_tensors(self._session.outputs, stored.declared)
        if not stored.has_names or output_matching.method != "name":
            return []
        input_matching = match_tensors(self._session.inputs, stored.declared)
        has_inputs = input_matching.method == "name"
        return [
            stored.declared[index]
            for index in output_matching.unmatched_right_indices
            if not has_inputs or index in input_matching.unmatched_right_indices
        ]

    def _iter_separate_files(self, first_outputs: Tensors) -> Iterator[Tensors]:
        """Yield each sample of the outputs that have a file of their own, under the outputs' names."""
        infos = first_outputs.infos
        files = [self._open_samples(path, [info]) for path, info in zip(self._paths_by_output.values(), infos)]
        stored_indices = [file.get_tensor_index(info) for file, info in zip(files, infos)]
        for samples in zip(*files):
            expected_infos = []
            arrays = []
            for stored, stored_index, info in zip(samples, stored_indices, infos):
                expected_infos.append(replace(stored.declared[stored_index], name=info.name, signature_name=None))
                arrays.append(stored.arrays[stored_index])
            yield Tensors(expected_infos, arrays)

    @property
    def last_expected(self) -> Tensors:
        """The goldens of the last sample, in the model's order and the session's layout, under the outputs' names."""
        pairs = self._comparator.pairs
        infos = [
            replace(pair.expected.info, name=pair.actual.info.name, signature_name=None, layout=pair.actual.info.layout)
            for pair in pairs
        ]
        return Tensors(infos, [pair.expected.array[...] for pair in pairs])

    def finish_comparison(self) -> Comparison:
        """Return the comparison of all samples. A mismatch gets notes on its possible causes."""
        comparison = self._comparison
        comparison.add_sample_file_notes(self._list_sample_files)
        if comparison.ok:
            return comparison
        engine = _format_engine(self._session.origin)
        for file in self._open_files.values():
            if file.origin and _format_engine(file.origin) != engine:
                comparison.add_note(f"the goldens were made with {_format_engine(file.origin)}, and this is {engine}")
        if self._session.pipeline.is_quantized:
            comparison.add_quantization_note()
        return comparison

    def _list_sample_files(self, sample_index: int) -> list[str]:
        golden_files = list_sample_files(self._open_files.values(), sample_index)
        return [*self._source.reader.list_sample_files(sample_index), *golden_files]


def _format_engine(origin: Mapping[str, Any]) -> str:
    return f"{origin['engine']} {origin['engine_version']}"


def _get_golden_paths(options: GoldenOptions, outputs: Sequence[TensorInfo]) -> tuple[Path | None, dict[int, Path]]:
    """Return either the path of the file for all outputs, or the paths of separate files by output index."""
    combined_path = options.expect_raw or options.expect.get(UNNAMED)
    paths_by_output = {
        get_tensor_index(outputs, name, Role.OUTPUT): path for name, path in options.expect.items() if name != UNNAMED
    }
    given_count = len(options.expect) + bool(options.expect_raw)
    if given_count != (1 if combined_path else len(paths_by_output)):
        raise UsageError("an output has more than one golden", "give one --expect PATH, or --expect NAME=FILE for each")
    return combined_path, dict(sorted(paths_by_output.items()))
