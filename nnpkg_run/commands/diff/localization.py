"""The part of `diff` that compares the intermediate tensors of two models, to name the operator that differs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...comparison.result import Comparison
from ...comparison.tolerance import ToleranceSpec
from ...execution.layer_check import compare_with_layer_run
from ...execution.model_pair import ModelRunner
from ...localization.dumped_layers import compare_layers
from ...localization.localizer import FaultLocalizer
from ...model.graph import TensorId
from ...session.activations import ActivationCollector
from ...status import Status
from ...tensor.tensors import Tensors
from .quantization_error import PASS_BASIS, accept_quantization_error, can_differ_by_quantization
from .result import DiffResult

_MAX_COLLECTED_BYTES = 1 << 28  # of one model, summed over the samples whose activations are collected
_SMALL_SAMPLE_BYTES = _MAX_COLLECTED_BYTES // 64  # such a sample is included even beyond that limit


@dataclass(frozen=True, eq=False)
class LayerDiff:
    """Each method returns a copy of a diff's result, with what the intermediate tensors of some samples show."""

    reference: ModelRunner
    target: ModelRunner
    keep_state: bool

    def localize_mismatch(
        self,
        result: DiffResult,
        samples: Sequence[Tensors],
        output_matches: Sequence[tuple[int, int]],
        accepts_quantization_error: bool,
    ) -> DiffResult:
        """Add the layer table and, for a mismatch, the culprit.

        `output_matches` holds the reference's and the target's index of each matched output.
        """
        localizer, output_ids = self._create_localizer(samples, output_matches)
        result = replace(result, layers=localizer.layers)
        comparison = result.comparison
        if comparison.status is not Status.MISMATCH:
            return result
        culprit = localizer.find_culprit()
        if not culprit and accepts_quantization_error:
            comparison = accept_quantization_error(comparison, localizer, output_ids)
            if comparison.ok:
                return replace(result, comparison=comparison, basis=PASS_BASIS)
        culprit = culprit or localizer.find_noisiest_layer()
        if culprit and culprit.is_random:
            comparison = _mark_as_random(comparison, culprit.reason)
        # A known defect of an engine on this CPU, which may be the real cause.
        caveat = self.target.session.caveat or self.reference.session.caveat
        notes = [*result.notes, caveat] if culprit and caveat else result.notes
        return replace(result, comparison=comparison, culprit=culprit, notes=notes)

    def _create_localizer(
        self, samples: Sequence[Tensors], output_matches: Sequence[tuple[int, int]]
    ) -> tuple[FaultLocalizer, Sequence[TensorId]]:
        """Return the localizer of `samples`, and the ids of the target's outputs in the graph that it analyzes."""
        reference = ActivationCollector(self.reference.session, self.keep_state)
        target = ActivationCollector(self.target.session, self.keep_state)
        inputs = [(self.reference.convert_inputs(sample), self.target.convert_inputs(sample)) for sample in samples]
        if not self.keep_state:
            byte_counts = target.estimate_sample_bytes([target_inputs for _, target_inputs in inputs])
            inputs = _limit_memory(inputs, byte_counts)
        reference_graph = reference.activation_graph.graph
        target_graph = target.activation_graph.graph
        known_matches = [
            (reference_graph.inputs[index], target_id)
            for index, target_id in zip(self.target.input_order, target_graph.inputs)
        ]
        known_matches += [
            (reference_graph.outputs[reference_index], target_graph.outputs[target_index])
            for reference_index, target_index in output_matches
        ]
        is_quantized = reference_graph.is_quantized or target_graph.is_quantized
        must_be_exact = is_quantized and not can_differ_by_quantization(self.reference.session, self.target.session)
        return FaultLocalizer(reference, target, inputs, known_matches, must_be_exact), target_graph.outputs

    def compare_chained_layers(
        self, result: DiffResult, samples: Sequence[Tensors], tolerance: ToleranceSpec
    ) -> DiffResult:
        """Add the layer table of the last of `samples`, for a package that chains several models.

        No subgraph can be extracted from a chain, so the table has cumulative errors only.
        """
        runners = {"A": self.reference, "B": self.target}
        for sample in samples:
            layers = {label: runner.session.layers(runner.convert_inputs(sample)) for label, runner in runners.items()}
        notes = list(result.notes)
        if not self.keep_state:  # with state, running the sample again would produce other outputs
            for label, runner in runners.items():
                if note := compare_with_layer_run(runner.run(samples[-1]), layers[label]):
                    notes.append(f"in {label}, {note}")
        return replace(result, layers=compare_layers(layers["B"], layers["A"], tolerance).layers, notes=notes)


def _limit_memory[T](samples: list[T], byte_counts: list[int]) -> list[T]:
    """Return the first of `samples`, and each other one whose activations, of `byte_counts`, still fit the limit."""
    kept = samples[:1]
    remaining_bytes = _MAX_COLLECTED_BYTES - byte_counts[0]
    for sample, byte_count in zip(samples[1:], byte_counts[1:]):
        if byte_count <= max(remaining_bytes, _SMALL_SAMPLE_BYTES):
            kept.append(sample)
            remaining_bytes -= byte_count
    return kept


def _mark_as_random(comparison: Comparison, reason: str) -> Comparison:
    """Return a copy of `comparison` that suggests no tolerance, since none would cover a random operator."""
    tensors = [replace(tensor, is_random=True, cause=tensor.cause or reason) for tensor in comparison.tensors]
    return replace(comparison, tensors=tensors)
