"""`diff` of two models, or of one model on two engines. A is the reference, and B is the target."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import islice

from ...comparison.plot_data import ErrorPlotData, compute_plot_data
from ...errors import InferenceError, ModelError, UsageError
from ...execution.coverage import Coverage, SampleCoverage
from ...execution.dump_writer import DumpWriter
from ...execution.input_reader import InputReader
from ...execution.input_source import InputDescription, open_input_source
from ...execution.model_pair import ModelPair, ModelRunner, assign_engines
from ...execution.nonfinite import make_nonfinite_finding
from ...execution.output_statistics import find_nonfinite_tensors
from ...execution.sample_loop import InputRecorder, Sample, SampleLoop
from ...execution.selection import select_samples
from ...execution.setup import check_npu_layout, describe_session, open_pipeline
from ...execution.signatures import (
    can_run_all_signatures,
    label_gaps,
    list_other_signatures,
    make_signature_gaps,
    select_signature,
)
from ...execution.tolerances import make_tolerance_spec
from ...generation.generator import InputGenerator
from ...options.commands import DiffOptions
from ...options.fields import get_non_default_flags
from ...options.groups import SELECTED_SAMPLE_COUNT, InputDumpOptions
from ...package.pipeline import Pipeline
from ...session.session import Session
from ...status import Finding, Status
from ...system.output_files import check_distinct_files
from ...system.worker_pool import Progress, ignore_progress
from ...tensor.tensors import Tensors
from .comparators import create_comparator
from .interface_mismatch import InterfaceCheck
from .localization import LayerDiff
from .quantization_error import can_differ_by_quantization
from .result import DiffResult

_DEFAULT_SAMPLE_COUNT = 4  # where samples cannot be selected: with kept state, or with every value given
_FLOAT_LOCALIZATION_SAMPLE_COUNT = 2  # bounding the quantization error takes more: SELECTED_SAMPLE_COUNT


def diff_models(options: DiffOptions, progress: Progress, input_recorder: InputRecorder | None = None) -> DiffResult:
    """Compare each signature. Return the result of the first that fails, or else that of the default signature.

    `input_recorder` receives each set of inputs before it runs, as it does anyway under `--dump-input`.
    """
    with ExitStack() as stack:
        reference, target = _open_pipelines(options, stack)
        result = _SignatureDiff(reference, target, options, stack, input_recorder).compare_models(progress)
    if result.status is not Status.PASS:
        return result
    other_signatures = list_other_signatures(reference)
    target_signatures = target.graphs[0].signatures
    if not can_run_all_signatures(options, options.inputs) or options.matching.pair or not target_signatures:
        return replace(result, coverage_gaps=[*result.coverage_gaps, *make_signature_gaps(other_signatures)])
    for name in other_signatures:
        if name not in target_signatures:
            return replace(result, problem=f"B has no signature {name!r}, which A has")
        signature_options = replace(select_signature(options, name), input_dumps=InputDumpOptions())
        with ExitStack() as stack:
            reference, target = _open_pipelines(signature_options, stack)
            other = _SignatureDiff(reference, target, signature_options, stack).compare_models(progress)
        if other.status is not Status.PASS:
            return replace(other, notes=[f"this is signature {name!r}", *other.notes])
        result = replace(
            result,
            notes=[*result.notes, f"signature {name!r} agrees too, on {other.comparison.sample_count} samples"],
            coverage_gaps=[*result.coverage_gaps, *label_gaps(other.coverage_gaps, name)],
        )
    return result


def _open_pipelines(options: DiffOptions, stack: ExitStack) -> tuple[Pipeline, Pipeline]:
    reference = open_pipeline(stack, options.paths[0], options.model)
    target = open_pipeline(stack, options.paths[-1], options.model)
    target_graph = target.graphs[0]
    if reference.signature in target_graph.signatures and reference.signature != target_graph.signature:
        # The target lists its signatures in another order, so its default is another one.
        target = Pipeline(target.package, options.model.session_layout, reference.signature)
    return reference, target


class _SignatureDiff:
    """Runs one signature of both models on the same inputs, compares the outputs, and explains a mismatch."""

    def __init__(
        self,
        reference: Pipeline,
        target: Pipeline,
        options: DiffOptions,
        stack: ExitStack,
        input_recorder: InputRecorder | None = None,
    ) -> None:
        self._options = options
        self._pipelines = [reference, target]
        rounding = options.inputs.rounding
        self._pair = ModelPair(reference, target, options.matching.pair, rounding, options.model.assumed_layout)
        self._reader = InputReader(options.inputs, options.model, stack, keeps_real_values=True)
        generator = InputGenerator(reference, self._pair.inputs, self._pair.get_target_constraints)
        source = open_input_source(generator, options.generation, self._reader, _DEFAULT_SAMPLE_COUNT)
        self._writer = DumpWriter(options.model.layout)
        self._writer.add_input_dumps(options.input_dumps, self._pair.inputs)
        check_distinct_files([*reference.files, *target.files, *self._reader.paths], self._writer.paths)
        check_npu_layout(options.model.layout, [*self._reader.paths, *self._writer.paths])
        input_recorder = input_recorder or self._writer.input_recorder
        if input_recorder:  # an engine may crash while it loads the model
            input_recorder(source.get_first_inputs())
        if rounding and not any(info.quantization for info in (*reference.inputs, *target.inputs)):
            raise UsageError("--rounding is for quantized inputs, and neither model has one")
        self._reference, self._target = self._open_runners(stack, source.seed)
        self._loop = SampleLoop(self._reference, source, options.execution.keep_state, input_recorder)
        is_other_model = len(options.paths) == 2
        self._comparator = create_comparator(options, self._pair.explicit_output_matches, is_other_model=is_other_model)
        self._coverage = Coverage(self._reference.session)
        self._input_descriptions: list[InputDescription] = []
        self._first_inputs: list[Tensors] = []  # of the samples that localization may use
        self._first_failing_index: int | None = None
        self._worst_sample: Sample | None = None
        self._plot_data: list[ErrorPlotData] = []
        self._nonfinite: Finding | None = None
        self._target_error: InferenceError | None = None  # on the worst sample

    def _open_runners(self, stack: ExitStack, seed: int) -> tuple[ModelRunner, ModelRunner]:
        execution = self._options.execution
        engines = assign_engines(execution.engine, self._pipelines)
        sessions = []
        for pipeline, engine in zip(self._pipelines, engines):
            session = Session(
                pipeline,
                engine=engine,
                threads=execution.threads,
                keep_state=execution.keep_state,
                seed=seed,
                allow_known_bugs=engines[0] != engines[1],  # the other engine exposes such a bug
            )
            sessions.append(stack.enter_context(session))
        return self._pair.create_runners(sessions[0], sessions[1])

    def compare_models(self, progress: Progress) -> DiffResult:
        loop = self._loop
        requested_count = self._options.generation.samples
        is_series = loop.source.is_series or (loop.can_generate_extra_samples and requested_count != 1)
        with self._writer.open_files(is_series):
            reference = self._reference
            loop.source = select_samples(loop, reference.session, requested_count, progress, reference.convert_inputs)
            for sample in loop.iter_samples(progress):
                self._compare_sample(sample)
                if self._target_error:
                    break
        self._comparator.result.add_sample_file_notes(self._reader.list_sample_files)
        result = self._build_result()
        return self._explain_result(result, self._worst_sample) if self._worst_sample else result

    def _compare_sample(self, sample: Sample) -> None:
        """Run the target on a `sample` that the reference has run, and compare their outputs."""
        self._coverage.add_sample(SampleCoverage(sample, self._reference.session, self._reference.convert_inputs))
        self._writer.write_sample(sample.inputs, None, sample.outputs.origin)
        if sample.index == 0:
            self._input_descriptions = sample.candidate.describe_inputs()
        try:
            actual = self._pair.align_outputs(self._target.run(sample.inputs), sample.outputs)
        except InferenceError as error:
            self._target_error = error
            self._worst_sample = sample
            self._input_descriptions = sample.candidate.describe_inputs()
            return
        self._comparator.add_sample(actual, sample.outputs)
        self._check_finite("A", self._reference, sample, sample.nonfinite_outputs)
        self._check_finite("B", self._target, sample, list(find_nonfinite_tensors(actual)))
        if sample.index < SELECTED_SAMPLE_COUNT:
            self._first_inputs.append(sample.inputs)
        if self._first_failing_index is None and not self._comparator.result.ok:
            self._first_failing_index = sample.index
        if self._comparator.is_last_sample_worst():
            self._worst_sample = sample
            if self._options.localization.plot:
                self._plot_data = compute_plot_data(self._comparator.pairs)

    def _check_finite(self, label: str, runner: ModelRunner, sample: Sample, nonfinite_outputs: list[str]) -> None:
        if nonfinite_outputs and not self._nonfinite and not self._options.nonfinite.allow_nonfinite:
            inputs = runner.convert_inputs(sample.inputs)
            finding = make_nonfinite_finding(runner.session, sample.index, inputs, nonfinite_outputs)
            self._nonfinite = replace(finding, message=f"{label} produces {finding.message}")

    def _build_result(self) -> DiffResult:
        worst = self._worst_sample
        notes = self._list_notes()
        problem = None
        if self._target_error and worst:
            problem = f"B rejects sample {worst.index}, shown above, which A accepts: {self._target_error.message}"
            if hint := self._target.explain_inference_error(worst.inputs):
                notes.append(hint)
        return DiffResult(
            reference=describe_session(self._reference.session),
            target=describe_session(self._target.session),
            comparison=self._comparator.result,
            inputs=self._input_descriptions,
            notes=list(dict.fromkeys(notes)),
            coverage_gaps=[] if problem else self._coverage.list_gaps(),
            failed_attempts=self._loop.failed_attempts,
            problem=problem,
            nonfinite=self._nonfinite,
            written_paths=self._writer.paths,
            worst_inputs=self._target.convert_inputs(worst.inputs) if worst else None,
            plot_data=self._plot_data,
        )

    def _list_notes(self) -> list[str]:
        notes = [note for pipeline in self._pipelines for note in pipeline.layout_notes]
        notes += [*self._reader.notes, *self._pair.converter.notes]
        notes += [*self._reference.session.notes, *self._target.session.notes]
        return [*notes, *self._pair.converter.get_clipping_notes()]

    @cached_property
    def _can_differ_by_quantization(self) -> bool:
        return can_differ_by_quantization(self._reference.session, self._target.session)

    @property
    def _accepts_quantization_error(self) -> bool:
        """False if the user gave a tolerance, which then decides alone."""
        return not get_non_default_flags(self._options.tolerances) and self._can_differ_by_quantization

    def _explain_result(self, result: DiffResult, worst_sample: Sample) -> DiffResult:
        """Return `result` with the cause of a mismatch: first in the models' interfaces, then in their operators."""
        is_mismatch = result.status is Status.MISMATCH
        if is_mismatch and not self._options.execution.keep_state:
            check = InterfaceCheck(
                options=self._options,
                pair=self._pair,
                reference=self._reference,
                target=self._target,
                comparator=self._comparator,
                sample=worst_sample,
                accepts_quantization_error=self._accepts_quantization_error,
            )
            if cause := check.detect_input_mismatch():
                result = replace(result, cause=cause)
                # With inputs of the same names, the swap is inside the target, and an operator is still to blame.
                if not self._pair.are_inputs_matched_by_name:
                    return result
            elif cause := check.detect_swapped_outputs():
                return replace(result, cause=cause)
        has_different_values = is_mismatch and not result.comparison.problem
        if result.problem or not (has_different_values or self._options.localization.layers):
            return result
        result = self._compare_layers(result, worst_sample)
        if not result.culprit and self._accepts_quantization_error:
            result.comparison.add_quantization_note()
        return result

    def _compare_layers(self, result: DiffResult, worst_sample: Sample) -> DiffResult:
        keep_state = self._options.execution.keep_state
        layer_diff = LayerDiff(self._reference, self._target, keep_state)
        samples = self._list_localization_samples(worst_sample)
        assert self._comparator.matching
        output_matches = [
            (reference_index, target_index)
            for target_index, reference_index in enumerate(self._comparator.matching.matches)
            if reference_index is not None
        ]
        try:
            if all(len(pipeline.graphs) == 1 for pipeline in self._pipelines):
                return layer_diff.localize_mismatch(result, samples, output_matches, self._accepts_quantization_error)
            if self._options.localization.layers:
                count = self._count_samples_to_failure() if keep_state else 1
                tolerance = make_tolerance_spec(self._options.tolerances)
                return layer_diff.compare_chained_layers(result, samples[:count], tolerance)
        except ModelError as error:
            return replace(result, notes=[*result.notes, f"the layers could not be traced: {error.message}"])
        return result

    def _count_samples_to_failure(self) -> int:
        return (self._first_failing_index or 0) + 1

    def _list_localization_samples(self, worst_sample: Sample) -> list[Tensors]:
        """Return the inputs to localize on: the worst sample first, or with kept state all up to the first failure."""
        count = SELECTED_SAMPLE_COUNT if self._can_differ_by_quantization else _FLOAT_LOCALIZATION_SAMPLE_COUNT
        if self._options.execution.keep_state:
            self._reference.reset()
            rerun = SampleLoop(self._reference, self._loop.source, keep_state=True).iter_samples(ignore_progress)
            return [sample.inputs for sample in islice(rerun, max(self._count_samples_to_failure(), count))]
        other_inputs = [inputs for inputs in self._first_inputs if inputs is not worst_sample.inputs]
        return [worst_sample.inputs, *other_inputs][:count]
