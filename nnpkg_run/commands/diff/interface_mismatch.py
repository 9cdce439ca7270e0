"""Detecting that two models differ only in their interface: the order of inputs or outputs, or their layout."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations, islice

from ...comparison.comparator import Comparator
from ...comparison.result import Comparison
from ...errors import ExternalError
from ...execution.model_pair import ModelPair, ModelRunner
from ...execution.sample_loop import Sample
from ...options.commands import DiffOptions
from .comparators import create_comparator

_MAX_OUTPUT_SWAPS = 10  # each costs an inference
_MIN_SNR_GAIN_DB = 10  # where quantization error rules out an exact match, the gain that counts as agreement


@dataclass(frozen=True, eq=False, kw_only=True)
class InterfaceCheck:
    """Reruns `sample`, on which `comparator` found a mismatch, with the target model connected in other ways.

    Each `detect_` method returns a message with the flags under which the models agree, or None.
    """

    options: DiffOptions
    pair: ModelPair
    reference: ModelRunner
    target: ModelRunner
    comparator: Comparator
    sample: Sample
    accepts_quantization_error: bool

    def detect_input_mismatch(self) -> str | None:
        for reordered in self.pair.iter_reordered_runners(self.target):
            if self._does_target_agree(reordered):
                moves = zip(reordered.input_order, self.target.input_order, self.target.session.inputs)
                pairs = [(self.reference.inputs[new].name, info.name) for new, old, info in moves if new != old]
                return f"inputs swapped: the models agree with {_format_pair_flags(pairs)}"
        transposed = self.pair.create_transposed_runner(self.target)
        if transposed and self._does_target_agree(transposed, is_transposed=True):
            return "a different layout: the models agree with --layout channels-last"
        return None

    def detect_swapped_outputs(self) -> str | None:
        """Try swapping two failing outputs, unless the outputs were matched by name."""
        matching = self.comparator.matching
        if not matching or matching.method == "name":
            return None
        matches = {index: match for index, match in enumerate(matching.matches) if match is not None}
        failing_indices = [index for index in matches if not self.comparator.result.tensors[index].ok]
        for first, second in islice(combinations(failing_indices, 2), _MAX_OUTPUT_SWAPS):
            swapped = {first: matches[second], second: matches[first]}
            if self._does_target_agree(self.target, output_matches=matches | swapped):
                pairs = [
                    (self.reference.outputs[reference_index].name, self.target.outputs[target_index].name)
                    for target_index, reference_index in swapped.items()
                ]
                return f"outputs swapped: the models agree with {_format_pair_flags(pairs)}"
        return None

    def _does_target_agree(
        self, target: ModelRunner, *, is_transposed: bool = False, output_matches: Mapping[int, int] | None = None
    ) -> bool:
        expected = self.sample.outputs
        output_matches = output_matches or self.pair.explicit_output_matches
        comparator = create_comparator(self.options, output_matches, is_other_model=len(self.options.paths) == 2)
        try:
            actual = self.pair.align_outputs(target.run(self.sample.inputs), expected, is_trial=is_transposed)
            comparator.add_sample(actual, expected)
        except ExternalError:
            return False
        trial = comparator.result
        if trial.ok or not self.accepts_quantization_error:
            return trial.ok
        required_snr = max(_get_min_snr(self.comparator.result), 0) + _MIN_SNR_GAIN_DB
        return _get_min_snr(trial) > required_snr and not any(tensor.problem for tensor in trial.tensors)


def _get_min_snr(comparison: Comparison) -> float:
    return min((tensor.min_snr for tensor in comparison.tensors), default=0)


def _format_pair_flags(name_pairs: list[tuple[str, str]]) -> str:
    arguments = []
    for reference_name, target_name in name_pairs:
        arguments += ["--pair", f"{reference_name}={target_name}"]
    return shlex.join(arguments)
