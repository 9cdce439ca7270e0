"""The sample loop: it runs each sample's inputs, and retries with other generated ones if the engine rejects them."""

import logging
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from ..errors import InferenceError
from ..generation.distributions import SubRange
from ..generation.generator import Attempt
from ..system.worker_pool import Progress
from ..tensor.info import TensorInfo, format_shape
from ..tensor.tensors import Tensors
from .input_source import Candidate, InputSource
from .output_statistics import OutputStatistics, find_nonfinite_tensors

logger = logging.getLogger(__name__)
_INPUT_FLAGS = "--shape, --dim, --range, --input or --load"
_MAX_OPTIONAL_ATTEMPTS = 2  # for an extra sample, which may be dropped
_MAX_REPORTED_ERRORS = 6  # distinct engine errors in one message
_MAX_RECORDED_ATTEMPTS = 100  # over all samples
_NUMBER_OUTSIDE_NAME = re.compile(r"(?<![\w/.'#])-?\d+")


class InputRecorder(Protocol):
    """Receives each set of inputs before it runs. `continues_state` is True if the previous set built its state."""

    def __call__(self, inputs: Tensors, continues_state: bool = False) -> None: ...


class Runner(Protocol):
    """What the loop runs: a Session, or one model of a ModelPair."""

    @property
    def inputs(self) -> tuple[TensorInfo, ...]: ...

    @property
    def outputs(self) -> tuple[TensorInfo, ...]: ...

    def run(self, inputs: Tensors, /) -> Tensors: ...

    def reset(self) -> None: ...

    def explain_inference_error(self, inputs: Tensors, /) -> str | None:
        """Return a hint for `inputs` on which `run` raised InferenceError, or None."""


@dataclass(slots=True)
class Sample:
    index: int
    candidate: Candidate
    outputs: Tensors
    nonfinite_outputs: list[str]  # the names of those that hold a NaN or an infinity
    seconds: float  # that the inference took

    @property
    def inputs(self) -> Tensors:
        return self.candidate.inputs


@dataclass(frozen=True)
class FailedAttempt:
    sample_index: int
    inputs: str  # a description of them
    error: str

    def as_json(self) -> dict[str, object]:
        return {"sample": self.sample_index, "inputs": self.inputs, "error": self.error}


class SampleLoop:
    """Runs the samples of `source` on `runner`.

    Only an InferenceError is retried: a crash ends the process, and a NaN is a result.
    """

    def __init__(
        self, runner: Runner, source: InputSource, keep_state: bool, input_recorder: InputRecorder | None = None
    ) -> None:
        self.source = source
        self.failed_attempts: list[FailedAttempt] = []
        self.output_statistics = OutputStatistics()
        self._runner = runner
        self._keep_state = keep_state
        self._input_recorder = input_recorder
        self._extra_sample_count = 0
        self._last_success = Attempt()

    def iter_samples(self, progress: Progress) -> Iterator[Sample]:
        self.source.reset_position()
        for index in range(self.source.sample_count):
            progress(index, self.source.sample_count)
            candidates = self.source.iter_candidates(index, self._last_success)
            if self._keep_state and index > 0:  # a retry would reset the state that earlier samples have built
                candidates = islice(candidates, 1)
            sample = self._run_until_success(index, candidates)
            self._last_success = sample.candidate.attempt
            if index == 0:
                # The first sample has its own sequence of shape plans, so its plan index does not carry over.
                self._last_success = Attempt(0, sample.candidate.attempt.narrowing_levels)
                if self._keep_state:
                    self.source.lock_shapes(sample.inputs)
            yield sample

    @property
    def can_generate_extra_samples(self) -> bool:
        """False with kept state too: each sample then depends on the earlier ones, so none can be discarded."""
        return self.source.can_vary and not self._keep_state

    def iter_extra_samples(self, sub_ranges: Iterable[SubRange | None]) -> Iterator[Sample]:
        """Yield a sample beyond the source's own for each of `sub_ranges`, where None stands for the full range.

        A sample from a sub-range is dropped if the engine rejects it or an output is not finite.
        """
        if not self.can_generate_extra_samples:
            return
        for sub_range in sub_ranges:
            index = self.source.sample_count + self._extra_sample_count
            self._extra_sample_count += 1
            candidates = self.source.iter_extra_candidates(index, self._last_success, sub_range)
            if sub_range is None:
                yield self._run_until_success(index, candidates)
            elif sample := self._run_optional_sample(index, candidates):
                yield sample

    def _run_candidate(self, index: int, candidate: Candidate) -> Tensors:
        if self._input_recorder:
            self._input_recorder(candidate.inputs, continues_state=self._keep_state and index > 0)
        return self._runner.run(candidate.inputs)

    def _make_sample(self, index: int, candidate: Candidate, outputs: Tensors, seconds: float) -> Sample:
        nonfinite_outputs = self.output_statistics.add_sample(candidate.inputs, outputs)
        return Sample(index, candidate, outputs, nonfinite_outputs, seconds)

    def _run_optional_sample(self, index: int, candidates: Iterator[Candidate]) -> Sample | None:
        for candidate in islice(candidates, _MAX_OPTIONAL_ATTEMPTS):
            with suppress(InferenceError):
                outputs = self._run_candidate(index, candidate)
                return None if find_nonfinite_tensors(outputs) else self._make_sample(index, candidate, outputs, 0)
        return None

    def _run_until_success(self, index: int, candidates: Iterator[Candidate]) -> Sample:
        """Return the sample of the first of `candidates` that runs. Raise InferenceError if none does."""
        errors: list[InferenceError] = []
        for candidate in candidates:
            start_time = time.perf_counter()
            try:
                outputs = self._run_candidate(index, candidate)
            except InferenceError as error:
                if not errors:
                    first_candidate = candidate
                errors.append(error)
                self._record_failure(index, candidate, error)
                self._runner.reset()
            else:
                return self._make_sample(index, candidate, outputs, time.perf_counter() - start_time)
        if self._input_recorder:
            self._input_recorder(first_candidate.inputs)
        raise self._combine_errors(index, first_candidate, errors) from errors[0]

    def _record_failure(self, index: int, candidate: Candidate, error: InferenceError) -> None:
        logger.info("an attempt at sample %d failed: %s", index, error.message)
        if len(self.failed_attempts) < _MAX_RECORDED_ATTEMPTS:
            inputs = [
                f"{info.name} {format_shape(info.shape)} {source}" for info, source in candidate.describe_inputs()
            ]
            self.failed_attempts.append(FailedAttempt(index, "; ".join(inputs), error.message))

    def _combine_errors(
        self, index: int, first_candidate: Candidate, errors: Sequence[InferenceError]
    ) -> InferenceError:
        """Return one error for a sample whose every attempt failed. Messages that differ only in sizes count once."""
        distinct_messages: dict[str, str] = {}
        for error in errors:
            distinct_messages.setdefault(_NUMBER_OUTSIDE_NAME.sub("", error.message), error.message)
        message, *other_messages = list(distinct_messages.values())[:_MAX_REPORTED_ERRORS]
        sample_names = [f"sample {index}"] if index else []
        sample_names += self.source.reader.list_sample_files(index)
        if sample_names:
            message += f" ({', '.join(sample_names)})"
        for other_message in other_messages:
            message += f"\n  another attempt: {other_message.partition(': ')[2]}"
        if first_candidate.is_generated:
            hint = f"all {len(errors)} generated inputs failed; if the model needs particular ones, use {_INPUT_FLAGS}"
        else:
            hint = errors[0].hint or "whether the model runs can depend on the input"
        combined = InferenceError(message, self._runner.explain_inference_error(first_candidate.inputs) or hint)
        combined.sample = index
        return combined
