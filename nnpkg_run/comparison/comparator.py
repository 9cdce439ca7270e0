"""Compare actual tensors with expected tensors, which reports call the reference. Every command uses this module.

A sample is one set of tensors, such as the outputs of one inference. For each sample, the tensors of the two sides are
matched, brought into one layout, measured, and tested against their tolerance.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ..options.fields import format_flag
from ..tensor.dtypes import DType
from ..tensor.info import StaticShape
from ..tensor.layout import NHWC, are_layout_compatible
from ..tensor.matching import Matching, match_tensors
from ..tensor.tensors import Tensors, TensorsLike, is_same_model
from .adaptive_tolerance import choose_element_tolerance
from .batches import compare_passing_batch
from .class_scores import find_class_axis, is_likely_class_scores
from .elementwise import count_mismatches
from .measurement import measure_errors, measure_string_errors, record_top1_matches
from .metrics import ErrorStatistics
from .mismatch_causes import SwapCandidates, find_mismatch_cause
from .result import Comparison, TensorComparison
from .tensor_pair import TensorData, TensorPair, align_layouts
from .tolerance import Setting, TensorTolerance, ToleranceSpec

_MIN_BATCH_SIZE = 8  # for fewer samples, the vectorized comparison is not worth its setup
# The top-1 agreement needs the whole tensor in memory. Above this size, it is computed only for `min_top1`.
_MAX_AUTOMATIC_TOP1_SIZE = 1 << 22


def compare(
    got: TensorsLike,
    want: TensorsLike,
    *,
    atol: Setting = None,
    rtol: Setting = None,
    steps: Setting = None,
    min_cosine: Setting = None,
    min_snr: Setting = None,
    min_top1: Setting = None,
) -> Comparison:
    """Compare the actual tensors `got` with the expected tensors `want`, by the same rules as the commands.

    Each side is `Tensors`, a mapping of names to arrays, a list of arrays, or one array. Each tolerance is a
    number, or a mapping from tensor names to numbers in which "*" sets the remaining tensors.
    """
    actual = Tensors.from_values(got)
    expected = Tensors.from_values(want)
    is_other_model = bool(actual.origin and expected.origin) and not is_same_model(actual.origin, expected.origin)
    tolerance = ToleranceSpec(
        atol=atol, rtol=rtol, steps=steps, min_cosine=min_cosine, min_snr=min_snr, min_top1=min_top1
    )
    comparator = Comparator(tolerance, is_other_model=is_other_model, in_session_layout=True)
    comparator.add_sample(actual, expected)
    return comparator.result


class Comparator:
    """Compares a sequence of samples, and accumulates the results in `result`.

    If `is_other_model` is true, tensors whose names differ may be matched by order or by shape. `explicit_matches`
    maps indices of actual tensors to indices of expected tensors, as the user chose with --pair.

    `assumed_layout` is the layout of images that record none. If `in_session_layout` is true, such an image is
    compared without transposing whenever its shape equals that of the other side.
    """

    def __init__(
        self,
        tolerance: ToleranceSpec,
        *,
        is_other_model: bool = False,
        assumed_layout: str | None = None,
        in_session_layout: bool = False,
        explicit_matches: Mapping[int, int] = {},
    ) -> None:
        self.result = Comparison()
        self.pairs: list[TensorPair] = []  # the matched tensors of the last sample passed to `add_sample`
        self.matching: Matching | None = None  # determined from the first sample
        self.is_other_model = is_other_model
        self.ignores_extra_tensors = (
            False  # if true, and tensors are matched by name, extra expected tensors are no failure
        )
        self._tolerance = tolerance
        self._assumed_layout = assumed_layout
        self._in_session_layout = in_session_layout
        self._explicit_matches = explicit_matches
        self._tensor_tolerances: dict[tuple[int, DType, DType], TensorTolerance] = {}

    def add_sample(self, actual: Tensors, expected: Tensors) -> list[TensorComparison]:
        """Compare one sample, and return a result for each actual tensor, then for each unmatched expected tensor."""
        if self.matching is None:
            self._tolerance.validate_names_and_values(actual.declared, expected.declared)
            self._tolerance = self._tolerance.resolve_indices(actual.declared)
            self.matching = self._match_tensors(actual, expected)
        actual_tensors = list(map(TensorData, actual.declared, actual.arrays))
        expected_tensors = list(map(TensorData, expected.declared, expected.arrays))
        pairs = {
            index: self._align_layouts(actual_tensors[index], expected_tensors[expected_index])
            for index, expected_index in enumerate(self.matching.matches)
            if expected_index is not None
        }
        results = [
            self._compare_pair(pairs[index], index) if index in pairs else _make_unexpected_tensor_result(tensor)
            for index, tensor in enumerate(actual_tensors)
        ]
        self._find_causes(pairs, results)
        results += [
            _make_missing_tensor_result(expected_tensors[index]) for index in self.matching.unmatched_right_indices
        ]

        self.pairs = list(pairs.values())
        if not self.result.sample_count:
            self._add_unused_setting_notes(results)
        self.result.add_results(results)
        return results

    def add_samples(self, actual: Sequence[Tensors], expected: Sequence[Tensors]) -> None:
        """Compare several samples. This equals `add_sample` for each, but is much faster for small ones that pass."""
        first_results = self.add_sample(actual[0], expected[0])
        remaining_count = len(actual) - 1
        if remaining_count >= _MIN_BATCH_SIZE and _are_samples_uniform(actual) and _are_samples_uniform(expected):
            batch_results = self._compare_passing_batches(actual[1:], expected[1:], first_results)
            if batch_results:
                self.result.add_results(batch_results, remaining_count)
                return
        for actual_sample, expected_sample in zip(actual[1:], expected[1:]):
            self.add_sample(actual_sample, expected_sample)

    def is_last_sample_worst(self) -> bool:
        """Return True if the last sample added is the worst sample of the worst tensor so far."""
        worst_tensor = min(self.result.tensors, key=lambda tensor: (tensor.ok, tensor.min_snr), default=None)
        return not worst_tensor or worst_tensor.worst_sample == self.result.sample_count - 1

    def _match_tensors(self, actual: Tensors, expected: Tensors) -> Matching:
        has_names = actual.has_names and expected.has_names
        is_compatible = are_layout_compatible if has_names and self.is_other_model else None
        matching = match_tensors(actual.infos, expected.infos, has_names, is_compatible, self._explicit_matches)
        if self.ignores_extra_tensors and matching.method == "name":
            return matching._replace(unmatched_right_indices=[])
        if has_names and (renamed := matching.describe_renamed(actual.declared, expected.declared)):
            method = "--pair" if self._explicit_matches else matching.method
            self.result.add_note(f"matched by {method}: {renamed}")
        return matching

    def _align_layouts(self, actual: TensorData, expected: TensorData) -> TensorPair:
        assumed_layout = self._assumed_layout
        if self._in_session_layout and actual.array.shape == expected.array.shape:
            assumed_layout = actual.info.layout or expected.info.layout or NHWC
        pair = align_layouts(actual, expected, assumed_layout)
        if pair.note:
            self.result.add_note(pair.note)
        return pair

    def _compare_pair(self, pair: TensorPair, index: int) -> TensorComparison:
        cache_key = index, pair.actual.info.dtype, pair.expected.info.dtype
        if cache_key not in self._tensor_tolerances:
            self._tensor_tolerances[cache_key] = self._tolerance.get_tensor_tolerance(
                pair.actual.concrete_info, pair.expected.info, pair.compares_real_values
            )
        return compare_tensor(pair, self._tensor_tolerances[cache_key])

    def _find_causes(self, pairs: Mapping[int, TensorPair], results: Sequence[TensorComparison]) -> None:
        """Set the `cause` of each failure in `results`. `pairs` has the same indices."""
        failed_pairs = {index: pair for index, pair in pairs.items() if not results[index].ok}
        swap_candidates = SwapCandidates(list(failed_pairs.values()))
        for index, pair in failed_pairs.items():
            accumulated = self.result.tensors[index] if self.result.tensors else None
            if accumulated and not accumulated.ok and not accumulated.cause:
                continue  # an earlier sample failed without a known cause, so none will be reported
            results[index].cause = find_mismatch_cause(pair, results[index], swap_candidates.select_nearest(pair))

    def _add_unused_setting_notes(self, results: Sequence[TensorComparison]) -> None:
        applied_settings = {setting for result in results for setting in result.tolerance.applied_settings}
        for setting in self._tolerance.settings:
            if setting not in applied_settings:
                self.result.add_note(f"{format_flag(setting)} applies to none of the compared tensors' types")

    def _compare_passing_batches(
        self, actual: Sequence[Tensors], expected: Sequence[Tensors], previous_results: Sequence[TensorComparison]
    ) -> list[TensorComparison] | None:
        """Return one result for each tensor, covering all these samples, or None unless all of them clearly pass.

        The samples must have the types and shapes of the last sample added, whose results are `previous_results`.
        """
        assert self.matching
        if not all(result.passes_each_sample for result in previous_results) or any(pair.note for pair in self.pairs):
            return None
        results = []
        for index, (pair, previous) in enumerate(zip(self.pairs, previous_results)):
            if pair.actual.is_quantized_per_axis or pair.expected.is_quantized_per_axis:
                return None  # stacking would shift the quantized axis
            expected_index = self.matching.matches[index]
            assert expected_index is not None  # an unmatched tensor is not close
            batch = TensorPair(
                TensorData(pair.actual.info, np.array([sample.arrays[index] for sample in actual])),
                TensorData(pair.expected.info, np.array([sample.arrays[expected_index] for sample in expected])),
            )
            result = compare_passing_batch(batch, previous)
            if not result:
                return None
            results.append(result)
        return results


def compare_tensor(pair: TensorPair, tolerance: TensorTolerance) -> TensorComparison:
    """Return the result for one sample of one tensor, without the cause of a failure."""
    result = TensorComparison(
        actual=pair.actual.concrete_info,
        expected=pair.expected.concrete_info,
        problem=pair.problem,
        tolerance=tolerance,
    )
    if result.problem:
        result.out_of_tolerance_count = max(pair.actual.array.size, pair.expected.array.size, 1)
        return result

    if pair.actual.is_string:
        actual_strings = np.asarray(pair.actual.array)
        expected_strings = np.asarray(pair.expected.array)
        statistics = measure_string_errors(actual_strings, expected_strings)
        result.out_of_tolerance_count = int(np.count_nonzero(actual_strings != expected_strings))
    else:
        shape = pair.actual.array.shape
        read_actual, read_expected = pair.make_block_readers()
        statistics = measure_errors(read_actual, read_expected, shape, tolerance.rtol, pair.zero_point)
        result.element_tolerance = choose_element_tolerance(tolerance, statistics, read_expected, shape)
        result.out_of_tolerance_count = count_mismatches(
            read_actual, read_expected, shape, result.element_tolerance, statistics
        )
        result.class_axis = _choose_top1_axis(pair.actual, tolerance)
        if result.class_axis is not None:
            record_top1_matches(statistics, read_actual, read_expected, result.class_axis)

    result.statistics = statistics
    result.min_cosine = statistics.cosine
    result.min_snr = statistics.snr
    result.atol_to_pass = _compute_atol_to_pass(result, statistics)
    if not result.atol_to_pass:
        result.out_of_tolerance_count = 0
    return result


def _choose_top1_axis(tensor: TensorData, tolerance: TensorTolerance) -> int | None:
    """Return the axis along which to compute the top-1 agreement of `tensor`, or None to omit it."""
    size = tensor.array.size
    if not size:
        return None
    info = tensor.concrete_info
    if tolerance.min_top1 is not None or (size <= _MAX_AUTOMATIC_TOP1_SIZE and is_likely_class_scores(info)):
        return find_class_axis(info)
    return None


def _compute_atol_to_pass(result: TensorComparison, statistics: ErrorStatistics) -> float:
    """Return `TensorComparison.atol_to_pass` for the `result` of one sample."""
    tolerance = result.tolerance
    # Written with >=, so that a NaN metric fails its threshold.
    meets_min_cosine = tolerance.min_cosine is None or result.min_cosine >= tolerance.min_cosine
    meets_min_snr = tolerance.min_snr is None or result.min_snr >= tolerance.min_snr
    if statistics.nonfinite_mismatch_count or not meets_min_cosine or not meets_min_snr:
        return math.inf
    if not result.out_of_tolerance_count or not tolerance.is_elementwise:
        return 0
    if tolerance.atol is None and result.element_tolerance and not result.element_tolerance.is_strict:
        return statistics.required_atol
    return math.inf


def _are_samples_uniform(samples: Sequence[Tensors]) -> bool:
    """Return True if all `samples` have the same tensor declarations and the same array shapes."""
    declarations = samples[0].declared
    shapes = _list_shapes(samples[0])
    return all(sample.declared == declarations and _list_shapes(sample) == shapes for sample in samples)


def _list_shapes(sample: Tensors) -> list[StaticShape]:
    return [array.shape for array in sample.arrays]


def _make_unexpected_tensor_result(actual: TensorData) -> TensorComparison:
    return TensorComparison(
        actual=actual.concrete_info,
        expected=None,
        problem="the reference has no such tensor",
        out_of_tolerance_count=max(actual.array.size, 1),
    )


def _make_missing_tensor_result(expected: TensorData) -> TensorComparison:
    return TensorComparison(
        actual=None,
        expected=expected.concrete_info,
        problem="missing: only the reference has it",
        out_of_tolerance_count=max(expected.array.size, 1),
    )
