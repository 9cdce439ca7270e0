"""Selecting the generated samples whose outputs are most informative.

Noise over an input's whole range saturates a trained quantized network, and a broken copy then produces the same
outputs. So more candidates are run, drawn from sub-ranges and as smooth signals, and the most novel ones are kept.
"""

from collections.abc import Iterator

from ..generation.distributions import SubRange
from ..options.groups import SELECTED_SAMPLE_COUNT
from ..session.session import Session
from ..system.worker_pool import Progress
from ..tensor.tensors import Tensors
from .coverage import Coverage, InputConverter, SampleCoverage
from .input_source import InputSource, SelectedInputs
from .sample_loop import Sample, SampleLoop

_FULL_RANGE_SAMPLE_COUNT = 4  # samples that are drawn over the inputs' whole ranges
_MAX_SELECTED_COUNT = 24  # samples, if the default count cannot cover every branch
_SUFFICIENT_NOVELTY = 0.95  # a candidate with this novelty counts toward ending the search early
# The search budget. One inference costs the model's size in bytes, plus _COST_PER_INPUT_VALUE for each input value.
_COST_BUDGET = 1 << 29
_COST_PER_INPUT_VALUE = 256
_MIN_CANDIDATE_COUNT = 8
_MAX_CANDIDATE_COUNT = 96
_UNINFORMATIVE_BUDGET_FACTOR = 40  # applies if the full-range samples all gave the same or saturated outputs
# Limits for a large sample, which has many rows or positions in order to index more of a model's embedding tables.
_MAX_BATCH_SIZE = 2048
_MAX_SEQUENCE_LENGTH = 512
_MAX_VALUE_COUNT = 1 << 21  # in the inputs and outputs of a long sequence
_MAX_BATCH_VALUE_COUNT = 1 << 17  # in those of a large batch, which is stored with the goldens
_BATCH_COST_BUDGET = 8 * _COST_BUDGET  # rows of one batch share each read of the weights


def _get_candidate_budget(session: Session, inputs: Tensors, budget_factor: int = 1) -> int:
    """Return how many candidates to run. It depends on sizes and not on time, so that a search is reproducible."""
    cost = session.pipeline.nbytes + _COST_PER_INPUT_VALUE * sum(array.size for array in inputs.arrays)
    return max(min(budget_factor * _COST_BUDGET // cost, _MAX_CANDIDATE_COUNT), _MIN_CANDIDATE_COUNT)


def _get_large_sample_size(session: Session, sample: Sample) -> int:
    """Return the sequence length, or else the batch size, at which a sample like `sample` is still cheap to run."""
    model_bytes = session.pipeline.nbytes
    value_count = sum(array.size for array in (*sample.inputs.arrays, *sample.outputs.arrays))
    token_count = max([1, *(array.size for array in sample.inputs.arrays if array.dtype.kind in "iu")])
    has_dynamic_length = any(not isinstance(dim, int) for info in session.inputs for dim in (info.shape or ())[1:])
    if has_dynamic_length:
        is_cheap = value_count * _MAX_SEQUENCE_LENGTH // token_count <= _MAX_VALUE_COUNT and model_bytes < _COST_BUDGET
        return _MAX_SEQUENCE_LENGTH if is_cheap else 1
    memory_limit = _MAX_BATCH_VALUE_COUNT // max(value_count, 1)
    time_limit = _BATCH_COST_BUDGET // model_bytes // token_count
    return min(_MAX_BATCH_SIZE, memory_limit, time_limit)


def _list_sub_ranges(count: int, is_out_of_distribution: bool, large_size: int = 1) -> list[SubRange]:
    """Return `count` ways to draw a candidate. The second and third draw a large sample of `large_size`."""
    return [SubRange(index, is_out_of_distribution, large_size if index in (1, 2) else 1) for index in range(count)]


def select_samples(
    loop: SampleLoop,
    session: Session,
    requested_count: int | None,
    progress: Progress,
    convert_inputs: InputConverter | None = None,
) -> InputSource:
    """Return a source of the most informative samples, or the loop's own source if it cannot vary.

    It has `requested_count` samples. If that is None it has the default count, or more to cover every branch.
    """
    if not loop.can_generate_extra_samples:
        return loop.source
    count = min(requested_count or SELECTED_SAMPLE_COUNT, SELECTED_SAMPLE_COUNT)
    loop.source.sample_count = min(_FULL_RANGE_SAMPLE_COUNT, (count + 1) // 2)
    search = _SampleSearch(loop, session, convert_inputs)
    search.run_full_range_samples(progress)
    search.run_sub_range_samples(count, progress)
    search.run_out_of_distribution_samples()
    selected = search.select_best(count, max_count=count if requested_count else _MAX_SELECTED_COUNT)
    return SelectedInputs(loop.source, [sample.candidate for sample in selected], requested_count or len(selected))


class _SampleSearch:
    def __init__(self, loop: SampleLoop, session: Session, convert_inputs: InputConverter | None) -> None:
        self._loop = loop
        self._session = session
        self._convert_inputs = convert_inputs
        self._coverage = Coverage(session)  # of all candidates
        self._selected: list[SampleCoverage] = []
        self._unselected: list[SampleCoverage] = []
        self._large_size = 1
        self._budget = 0

    def _measure_sample(self, sample: Sample) -> SampleCoverage:
        measured = SampleCoverage(sample, self._session, self._convert_inputs)
        self._coverage.add_sample(measured)
        return measured

    def run_full_range_samples(self, progress: Progress) -> None:
        """Select each of the source's own samples that has a novel output, or a NaN, which must be reported."""
        for sample in self._loop.iter_samples(progress):
            if sample.index == 0:
                first_inputs = sample.inputs
                self._large_size = _get_large_sample_size(self._session, sample)
            measured = self._measure_sample(sample)
            if measured.compute_novelty(self._selected) or not measured.is_finite:
                self._selected.append(measured)
            else:
                self._unselected.append(measured)
        budget_factor = _UNINFORMATIVE_BUDGET_FACTOR if len(self._selected) < 2 else 1
        self._budget = _get_candidate_budget(self._session, first_inputs, budget_factor)

    def run_sub_range_samples(self, count: int, progress: Progress) -> None:
        """Run candidates until `count` are sufficiently novel and no gap can be closed, or the budget is spent."""
        novel = list(self._selected)
        sub_ranges = _list_sub_ranges(self._budget, is_out_of_distribution=False, large_size=self._large_size)
        for index, sample in enumerate(self._loop.iter_extra_samples(sub_ranges)):
            progress(index, self._budget)
            measured = self._measure_sample(sample)
            self._unselected.append(measured)
            if measured.compute_novelty(novel) >= _SUFFICIENT_NOVELTY:
                novel.append(measured)
            if len(novel) >= count and not self._coverage.can_improve():
                break

    def run_out_of_distribution_samples(self) -> None:
        """Try extreme values. They are no fair test of precision, so one is kept only if it closes a gap."""
        count = self._budget // 2  # these rarely help, so they get half the budget
        samples = self._loop.iter_extra_samples(_list_sub_ranges(count, is_out_of_distribution=True))
        while self._coverage.can_improve() and (sample := next(samples, None)):
            gap_count = len(self._coverage.list_gaps())
            measured = self._measure_sample(sample)
            if len(self._coverage.list_gaps()) < gap_count:
                self._unselected.append(measured)

    def select_best(self, count: int, max_count: int) -> list[SampleCoverage]:
        """Greedily select by gaps closed, then by novelty. Beyond `count`, a candidate must close a gap."""
        selected = self._selected
        while self._unselected and len(selected) < max_count:
            closed_gaps = Coverage(self._session, selected).closed_gaps
            best = max(
                self._unselected,
                key=lambda measured: (len(measured.closed_gaps - closed_gaps), measured.compute_novelty(selected)),
            )
            if len(selected) >= count and best.closed_gaps <= closed_gaps:
                break
            selected.append(best)
            self._unselected.remove(best)
        return selected


def iter_coverage_samples(loop: SampleLoop, coverage: Coverage, inputs: Tensors) -> Iterator[Sample]:
    """Yield extra samples, of about the size of `inputs`, while they might improve `coverage`.

    The caller adds each one to `coverage`.
    """
    budget = _get_candidate_budget(coverage.session, inputs) // 4  # a smoke test searches less than `pack` does
    full_ranges = [None] * max(_FULL_RANGE_SAMPLE_COUNT - coverage.sample_count, 0)
    sub_ranges = _list_sub_ranges(budget, is_out_of_distribution=False)
    extreme_ranges = _list_sub_ranges(budget, is_out_of_distribution=True)
    samples = loop.iter_extra_samples([*full_ranges, *sub_ranges, *extreme_ranges])
    while coverage.can_improve() and (sample := next(samples, None)):
        yield sample
