"""Coverage: which branches the samples executed, and which outputs could have revealed a fault.

An output is uninformative if it was empty, saturated or constant in every sample, since a broken model would produce
the same values. A value is saturated if it is at a limit of its quantized range or of its activation function.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from ..session.session import Session
from ..tensor.dtypes import Array, upcast_bfloat16
from ..tensor.tensors import Tensors
from .output_statistics import are_equal_up_to_repetition
from .sample_loop import Sample

type InputConverter = Callable[[Tensors], Tensors]  # from the inputs that two models share to one session's
_MAX_SUBSAMPLE_SIZE = 4096  # values kept of each output, which bounds the memory and time of sample selection


class GapKind(StrEnum):
    THEN_BRANCH = auto()
    ELSE_BRANCH = auto()
    EMPTY_OUTPUT = auto()
    SATURATED_OUTPUT = auto()
    CONSTANT_OUTPUT = auto()
    RESTRICTED_INPUT = auto()  # the subject is the input generator's own description
    SIGNATURE = auto()


_GAP_DESCRIPTIONS = {
    GapKind.THEN_BRANCH: "the then branch of {} never ran",
    GapKind.ELSE_BRANCH: "the else branch of {} never ran",
    GapKind.EMPTY_OUTPUT: "output {!r} was always empty",
    GapKind.SATURATED_OUTPUT: "output {!r} was always saturated",
    GapKind.CONSTANT_OUTPUT: "output {!r} was the same for different inputs",
    GapKind.RESTRICTED_INPUT: "{}",
    GapKind.SIGNATURE: "signature {!r} never ran",
}


@dataclass(frozen=True)
class CoverageGap:
    """A part of a model that the samples did not exercise. `subject` names the operator, output or signature."""

    kind: GapKind
    subject: str
    signature: str | None = None

    def __str__(self) -> str:
        description = _GAP_DESCRIPTIONS[self.kind].format(self.subject)
        return f"in signature {self.signature!r}, {description}" if self.signature else description


def make_input_gaps(descriptions: Iterable[str]) -> list[CoverageGap]:
    return [CoverageGap(GapKind.RESTRICTED_INPUT, description) for description in sorted(descriptions)]


class SampleCoverage:
    """What one sample covered.

    `closed_gaps` holds each gap that this sample rules out, with the index of its output or conditional operator.
    """

    def __init__(self, sample: Sample, session: Session, convert_inputs: InputConverter | None = None) -> None:
        self.candidate = sample.candidate
        self.is_finite = not sample.nonfinite_outputs
        self.outputs = [_subsample_array(upcast_bfloat16(array)) for array in sample.outputs.arrays]
        self._flat_outputs = [np.ravel(array) for array in self.outputs]
        self._unsaturated_masks = list(map(_mask_unsaturated, self._flat_outputs, session.pipeline.saturation_limits))
        self.closed_gaps: set[tuple[GapKind, int]] = set()
        for index, mask in enumerate(self._unsaturated_masks):
            if mask.size:
                self.closed_gaps.add((GapKind.EMPTY_OUTPUT, index))
            if mask.any():
                self.closed_gaps.add((GapKind.SATURATED_OUTPUT, index))
        if session.branches:
            inputs = convert_inputs(sample.inputs) if convert_inputs else sample.inputs
            for index, condition in session.get_branch_decisions(inputs).items():
                self.closed_gaps.add((GapKind.THEN_BRANCH if condition else GapKind.ELSE_BRANCH, index))

    def compute_novelty(self, others: list[SampleCoverage]) -> float:
        """Return a score in 0..1 for how many output values are unsaturated and differ from those of all `others`.

        The count is on a logarithmic scale, so a few informative values in a large output already score well.
        """
        scores = []
        for index, (values, is_novel) in enumerate(zip(self._flat_outputs, self._unsaturated_masks)):
            for other in others:
                if other._flat_outputs[index].shape == values.shape:
                    is_novel = is_novel & (other._flat_outputs[index] != values)
            scores.append(np.log1p(np.count_nonzero(is_novel)) / np.log1p(max(values.size, 1)))
        return float(np.mean(scores))


def _subsample_array(array: Array) -> Array:
    """Return a small `array` unchanged. Of a large one, return evenly spaced values, its minimum and its maximum."""
    if array.size <= _MAX_SUBSAMPLE_SIZE:
        return array
    flat = array.ravel()
    stride = (array.size // _MAX_SUBSAMPLE_SIZE) | 1  # odd, so that it does not keep hitting the same channel
    return np.concatenate([flat[::stride], flat[[flat.argmin(), flat.argmax()]]])


def _mask_unsaturated(values: Array, limits: tuple[float, float] | None) -> Array:
    if limits is None:
        return np.ones(values.shape, bool)
    return np.asarray((values > limits[0]) & (values < limits[1]))


class Coverage:
    """What a series of samples has covered of a session's model."""

    def __init__(self, session: Session, samples: Iterable[SampleCoverage] = ()) -> None:
        self.session = session
        self.sample_count = 0
        self.closed_gaps: set[tuple[GapKind, int]] = set()
        self._first: SampleCoverage | None = None
        self._constant_outputs = set(range(len(session.outputs)))  # indices of those equal to the first sample's
        self._have_inputs_varied = False
        self._input_restrictions: set[str] = set()  # those that every sample had
        for sample in samples:
            self.add_sample(sample)

    def add_sample(self, sample: SampleCoverage) -> None:
        self.closed_gaps |= sample.closed_gaps
        self.sample_count += 1
        first = self._first
        if first is None:
            self._first = sample
            self._input_restrictions = set(sample.candidate.restrictions)
            return
        self._input_restrictions &= sample.candidate.restrictions
        if self._constant_outputs:
            are_inputs_equal = all(map(np.array_equal, first.candidate.inputs.arrays, sample.candidate.inputs.arrays))
            self._have_inputs_varied |= not are_inputs_equal
            self._constant_outputs = {
                index
                for index in self._constant_outputs
                if are_equal_up_to_repetition(first.outputs[index], sample.outputs[index])
            }

    def _list_branch_gaps(self) -> list[CoverageGap]:
        return [
            CoverageGap(kind, str(node))
            for index, node in enumerate(self.session.branches)
            for kind in (GapKind.ELSE_BRANCH, GapKind.THEN_BRANCH)
            if (kind, index) not in self.closed_gaps
        ]

    def _find_uninformative_outputs(self) -> dict[int, GapKind]:
        pipeline = self.session.pipeline
        kinds = {}
        for index in range(len(pipeline.outputs)):
            if (GapKind.EMPTY_OUTPUT, index) not in self.closed_gaps:
                kinds[index] = GapKind.EMPTY_OUTPUT
            elif (GapKind.SATURATED_OUTPUT, index) not in self.closed_gaps:
                kinds[index] = GapKind.SATURATED_OUTPUT
            elif index in self._constant_outputs and self._is_known_constant(index):
                kinds[index] = GapKind.CONSTANT_OUTPUT
        return kinds

    def _is_known_constant(self, output_index: int) -> bool:
        """Return True if an output's being unchanged means something: the inputs varied, or the graph ignores them."""
        pipeline = self.session.pipeline
        return self._have_inputs_varied or bool(pipeline.inputs and pipeline.is_output_input_independent(output_index))

    def are_outputs_uninformative(self) -> bool:
        """Return True if every output is uninformative and the same in all samples.

        If the user supplied the inputs, only empty outputs count: real data may well saturate a model.
        """
        kinds = self._find_uninformative_outputs()
        output_count = len(self.session.outputs)
        if self._first and not self._first.candidate.is_generated:
            return list(kinds.values()) == [GapKind.EMPTY_OUTPUT] * output_count
        return len(self._constant_outputs.intersection(kinds)) == output_count

    def get_constant_outputs(self) -> list[Array] | None:
        """Return the subsampled outputs if every one was the same in all samples, or else None."""
        are_all_constant = len(self._constant_outputs) == len(self.session.outputs)
        return self._first.outputs if self._first and are_all_constant else None

    def can_improve(self) -> bool:
        """Return True if other inputs might close a gap."""
        pipeline = self.session.pipeline
        has_variable_output = not all(map(pipeline.is_output_input_independent, self._find_uninformative_outputs()))
        has_untested_restriction = self.sample_count == 1 and self._input_restrictions
        return bool(self._list_branch_gaps() or has_variable_output or has_untested_restriction)

    def list_gaps(self) -> list[CoverageGap]:
        outputs = self.session.outputs
        output_gaps = [
            CoverageGap(kind, outputs[index].name) for index, kind in self._find_uninformative_outputs().items()
        ]
        return [*self._list_branch_gaps(), *output_gaps, *make_input_gaps(self._input_restrictions)]
