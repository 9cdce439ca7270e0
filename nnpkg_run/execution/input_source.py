"""The source of a command's inputs, sample by sample: loaded from files, or generated."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

from ..errors import UsageError
from ..generation.distributions import SubRange
from ..generation.generator import Attempt, InputGenerator
from ..generation.request import GenerationRequest
from ..options.groups import DEFAULT_SEED, GenerationOptions
from ..tensor.info import TensorInfo, find_tensor_index, format_names
from ..tensor.matching import match_tensors
from ..tensor.tensors import Tensors
from ..tensor_io.base import TensorFile
from .input_reader import ExplicitInput, InputReader

type InputDescription = tuple[TensorInfo, str]  # an input with its actual shape, and where its values came from


@dataclass(slots=True)
class Candidate:
    """A set of inputs to try for one sample."""

    inputs: Tensors
    describe_source: Callable[[int], str]  # returns where the values of the input with this index came from
    attempt: Attempt = Attempt()
    is_generated: bool = False
    restrictions: Set[str] = frozenset()  # the ways in which the generator had to limit their values or shapes

    def describe_inputs(self) -> list[InputDescription]:
        return [(info, self.describe_source(index)) for index, info in enumerate(self.inputs.infos)]


class InputSource(ABC):
    """Yields the candidates for each sample. `explicit_inputs` holds the values of `--input`, by input index."""

    sample_count: int
    stored_sample_count: int | None = None  # in its files, of which `--samples` may select only the first ones
    seed: int
    is_series: bool  # True if a dump should store a series of samples, even of one

    def __init__(
        self, reader: InputReader, input_infos: Sequence[TensorInfo], explicit_inputs: dict[int, ExplicitInput]
    ) -> None:
        self.reader = reader
        self._input_infos = input_infos
        self._explicit_inputs = explicit_inputs

    @abstractmethod
    def iter_candidates(self, sample_index: int, last_success: Attempt) -> Iterator[Candidate]:
        """Yield the candidates for a sample. Samples must be requested in order.

        A loaded sample has one candidate. A generated one has several, starting with the kind of `last_success`.
        """

    def get_first_inputs(self) -> Tensors:
        """Return the inputs that will be tried first, without counting their clipped values twice."""
        converter = self.reader.converter
        clipped_counts = converter.clipped_counts.copy()
        self.reset_position()
        inputs = next(self.iter_candidates(0, Attempt())).inputs
        converter.clipped_counts = clipped_counts
        return inputs

    @property
    def can_vary(self) -> bool:
        """True if `iter_extra_candidates` can yield other values than those of the source's own samples."""
        return False

    def iter_extra_candidates(
        self, sample_index: int, last_success: Attempt, sub_range: SubRange | None
    ) -> Iterator[Candidate]:
        """Yield the candidates for a sample beyond the source's own, drawn from `sub_range` if that is given."""
        return iter(())

    def lock_shapes(self, inputs: Tensors) -> None:  # noqa: B027
        """Generate all further samples in the shapes of `inputs`, because resizing a model clears its state."""

    def reset_position(self) -> None:  # noqa: B027
        """Start again from the first sample."""

    def _describe_source(self, describe_other_input: Callable[[int], str], index: int) -> str:
        return self._explicit_inputs[index].source if index in self._explicit_inputs else describe_other_input(index)


def open_input_source(
    generator: InputGenerator, options: GenerationOptions, reader: InputReader, default_sample_count: int = 1
) -> InputSource:
    """Return the source for the inputs of `generator`. It generates only those that `reader` has no values for."""
    request = GenerationRequest.from_names(
        generator.inputs,
        options.seed_or_default,
        options.fill or "random",
        options.range,
        options.shape,
        options.dim,
        reader.converter.quantize,
    )
    input_infos = request.apply_shapes(generator.inputs)
    loaded_file = reader.open_loaded_file(input_infos)
    explicit_inputs = reader.read_explicit_inputs(input_infos)
    source: InputSource
    series_files = [explicit.series_file for explicit in explicit_inputs.values() if explicit.series_file]
    if loaded_file:
        series_files.insert(0, loaded_file)
    sample_count = _get_sample_count(series_files, options.samples, reader) or default_sample_count
    if loaded_file:
        source = _LoadedInputs(reader, generator, explicit_inputs, options, loaded_file)
    else:
        source = _GeneratedInputs(reader, generator, explicit_inputs, request)
    source.sample_count = sample_count
    source.is_series = any(file.is_series for file in series_files) if series_files else sample_count > 1
    source.stored_sample_count = series_files[0].sample_count if series_files else None
    return source


def _get_sample_count(files: Sequence[TensorFile], requested_count: int | None, reader: InputReader) -> int | None:
    """Return how many samples to run from `files`, which must all hold the same number."""
    if not files:
        return requested_count
    label = files[0].label
    stored_count = files[0].sample_count
    for file in files:
        if file.sample_count != stored_count:
            raise UsageError(f"{label} holds {stored_count} samples, but {file.label} holds {file.sample_count}")
    if requested_count and requested_count > stored_count:
        raise UsageError(f"--samples asks for {requested_count} samples, but {label} holds {stored_count}")
    if requested_count and requested_count < stored_count:
        reader.converter.add_note(f"only the first {requested_count} of the {stored_count} samples in {label} ran")
    return requested_count or stored_count


class SelectedInputs(InputSource):
    """The selected `candidates`, followed by as many samples of `source` as it takes to reach `sample_count`."""

    def __init__(self, source: InputSource, candidates: list[Candidate], sample_count: int) -> None:
        super().__init__(source.reader, (), {})
        self.sample_count = sample_count
        self.seed = source.seed
        self.is_series = sample_count > 1
        self._source = source
        self._candidates = candidates

    def iter_candidates(self, sample_index: int, last_success: Attempt) -> Iterator[Candidate]:
        if sample_index < len(self._candidates):
            return iter([self._candidates[sample_index]])
        return self._source.iter_candidates(sample_index, last_success)


class _GeneratedInputs(InputSource):
    def __init__(
        self,
        reader: InputReader,
        generator: InputGenerator,
        explicit_inputs: dict[int, ExplicitInput],
        request: GenerationRequest,
    ) -> None:
        input_infos = generator.inputs
        first_values = {index: explicit.first_value for index, explicit in explicit_inputs.items()}
        if first_values:
            input_infos = [first_values[i].info if i in first_values else info for i, info in enumerate(input_infos)]
        super().__init__(reader, input_infos, explicit_inputs)
        self.seed = request.seed
        self._generator = generator
        self._request = request.with_values(input_infos, {index: value.array for index, value in first_values.items()})
        self._has_series_file = any(explicit.series_file for explicit in explicit_inputs.values())

    def iter_candidates(self, sample_index: int, last_success: Attempt) -> Iterator[Candidate]:
        return self.iter_extra_candidates(sample_index, last_success, None)

    @property
    def can_vary(self) -> bool:
        return self._request.has_generated_values(len(self._input_infos)) and not self._has_series_file

    def iter_extra_candidates(
        self, sample_index: int, last_success: Attempt, sub_range: SubRange | None
    ) -> Iterator[Candidate]:
        request = self._request
        if self._has_series_file:
            arrays = {
                index: explicit.get_value(sample_index).array for index, explicit in self._explicit_inputs.items()
            }
            request = request.with_values(self._input_infos, arrays)
        for generated in self._generator.iter_attempts(request, sample_index, last_success, sub_range):
            yield Candidate(
                inputs=Tensors(self._input_infos, generated.arrays),
                describe_source=partial(self._describe_source, generated.describe_input),
                attempt=generated.attempt,
                is_generated=len(self._explicit_inputs) < len(self._input_infos),
                restrictions=generated.coverage_gaps,
            )

    def lock_shapes(self, inputs: Tensors) -> None:
        self._request = replace(self._request, shapes={index: array.shape for index, array in enumerate(inputs.arrays)})


class _LoadedInputs(InputSource):
    def __init__(
        self,
        reader: InputReader,
        generator: InputGenerator,
        explicit_inputs: dict[int, ExplicitInput],
        options: GenerationOptions,
        file: TensorFile,
    ) -> None:
        super().__init__(reader, generator.inputs, explicit_inputs)
        if options.range or options.fill not in (None, "random"):
            raise UsageError(f"--range and --fill are for generated inputs, and {file.label} gives them all")
        self.seed = file.origin.get("seed", DEFAULT_SEED) if options.seed is None else options.seed
        self._file = file
        self._first_sample = file.read(0)
        request = GenerationRequest.from_names(generator.inputs, self.seed, "random", {}, options.shape, options.dim)
        self._target_infos = request.apply_shapes(generator.inputs)
        self._stored_indices = self._match_stored_tensors(generator.outputs)
        self._describe_input = partial(self._describe_source, self._describe_loaded_input)
        # The stored descriptions and shapes of the last sample, if it needed no conversion.
        self._unconverted_metadata: tuple[object, ...] | None = None

    def _match_stored_tensors(self, output_infos: Sequence[TensorInfo]) -> dict[int, int]:
        """Return, by input index, the index of its tensor in the file. The file may omit the inputs of `--input`."""
        file = self._file
        stored = self._first_sample
        all_indices = list(range(len(self._input_infos)))
        required_indices = [index for index in all_indices if index not in self._explicit_inputs]
        matched_indices = all_indices
        matching = match_tensors(self._input_infos, stored.declared, stored.has_names)
        if matching.method != "name" and len(stored) == len(required_indices):
            matched_indices = required_indices
            required_infos = [self._input_infos[index] for index in required_indices]
            matching = match_tensors(required_infos, stored.declared, has_names=False)
        is_by_name = matching.method == "name"
        stored_indices = {index: match for index, match in zip(matched_indices, matching.matches) if match is not None}
        has_missing = not stored_indices.keys() >= set(required_indices if is_by_name else matched_indices)
        has_unexpected = matching.unmatched_right_indices and not (file.allows_extra_tensors and is_by_name)
        input_names = format_names(self._input_infos)
        if has_missing or has_unexpected:
            stored_names = format_names(stored.declared) if stored.has_names else f"{len(stored)} without names"
            raise UsageError(
                f"the model's inputs are {input_names}, but the tensors in {file.label} are {stored_names}"
            )
        if file.allows_extra_tensors and stored.has_names and not is_by_name:
            for name in stored:
                if find_tensor_index(output_infos, name) is not None and not name.isdecimal():
                    message = f"{name!r} in {file.label} is named like an output of the model, not like an input"
                    raise UsageError(message, f"save the inputs under their names: {input_names}")
        if self._explicit_inputs and not required_indices:
            raise UsageError(f"--input gives every input, so nothing would be read from {file.label}")
        return {index: stored_indices[index] for index in required_indices}

    def _describe_loaded_input(self, index: int) -> str:
        stored_name = self._first_sample.declared[self._stored_indices[index]].name
        if self._first_sample.has_names and stored_name != self._input_infos[index].name:
            return f"from {self._file.label}, its {stored_name!r}"
        return f"from {self._file.label}"

    def reset_position(self) -> None:
        self._samples = self._file.iter_samples(self.sample_count)

    def iter_candidates(self, sample_index: int, last_success: Attempt) -> Iterator[Candidate]:
        yield Candidate(self._convert_sample(next(self._samples), sample_index), self._describe_input)

    def _convert_sample(self, stored: Tensors, sample_index: int) -> Tensors:
        """Return the model's inputs for one stored sample, together with the values of `--input`."""
        input_indices = range(len(self._input_infos))
        values = {index: explicit.get_value(sample_index) for index, explicit in self._explicit_inputs.items()}
        arrays = [values[i].array if i in values else stored.arrays[self._stored_indices[i]] for i in input_indices]
        metadata = (stored.declared, *(array.shape for array in arrays))
        if metadata == self._unconverted_metadata:  # checking each sample would cost more than a small inference
            return Tensors(self._input_infos, arrays)
        for index, stored_index in self._stored_indices.items():
            target = self._target_infos[index]
            values[index] = self.reader.convert_input(index, target, self._file, stored, stored_index, sample_index)
        converted = [values[index].array for index in input_indices]
        if self.reader.keeps_real_values:
            return Tensors([values[index].info for index in input_indices], converted)
        is_unconverted = all(new is old for new, old in zip(converted, arrays))
        self._unconverted_metadata = metadata if is_unconverted else None
        return Tensors(self._input_infos, converted)
