"""Running one signature of one model on a source of samples, and checking its outputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..options.commands import InferenceOptions
from ..session.session import Session
from ..status import Finding, Status, derive_status
from ..system.worker_pool import Progress
from ..tensor.tensors import Tensors
from .coverage import Coverage, CoverageGap, SampleCoverage, make_input_gaps
from .dump_writer import DumpWriter
from .input_source import InputDescription, InputSource
from .nonfinite import make_nonfinite_finding
from .output_statistics import OutputSummary
from .sample_loop import FailedAttempt, InputRecorder, Sample, SampleLoop
from .selection import iter_coverage_samples, select_samples
from .signatures import list_other_signatures

if TYPE_CHECKING:  # a run without goldens does not import the comparison package
    from ..comparison.result import Comparison
    from .golden_check import GoldenCheck


@dataclass(frozen=True, eq=False, kw_only=True)
class RunSummary:
    origin: dict[str, Any]  # the model, engine, engine version, threads and seed, as a dump records them
    format: str
    backends: list[str]
    other_signatures: list[str]  # those of the model that this run did not use
    sample_count: int
    inputs: list[InputDescription]  # of the first sample
    outputs: list[OutputSummary]
    notes: list[str]
    coverage_gaps: list[CoverageGap]
    clipped_counts: dict[str, int]  # by input name: the values that were outside its quantized range
    failed_attempts: list[FailedAttempt]
    comparison: Comparison | None  # with the goldens, if there are any
    golden_mismatch: Finding | None  # its message is the comparison's table
    nonfinite: Finding | None

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in (self.golden_mismatch, self.nonfinite) if finding]

    @property
    def status(self) -> Status:
        return derive_status(self.findings)


class ModelRun:
    """Runs `source` on `session`, and checks each sample against `golden_check` and for NaN and infinity.

    With `measures_coverage`, each sample is also added to `coverage`, which costs more than a small inference.
    """

    def __init__(
        self,
        session: Session,
        source: InputSource,
        options: InferenceOptions,
        *,
        measures_coverage: bool,
        golden_check: GoldenCheck | None = None,
        input_recorder: InputRecorder | None = None,
    ) -> None:
        self.coverage = Coverage(session)
        self.nonfinite_inputs: Tensors | None = None  # of the first sample with an unexpected NaN or infinity
        self._session = session
        self._options = options
        self._measures_coverage = measures_coverage
        self._golden_check = golden_check
        self._loop = SampleLoop(session, source, options.execution.keep_state, input_recorder)
        self._sample_count = 0
        self._first_inputs: list[InputDescription] = []
        self._first_input_gaps: list[CoverageGap] = []
        self._nonfinite: Finding | None = None

    @property
    def read_paths(self) -> list[Path]:
        """The input and golden files."""
        golden_paths = self._golden_check.paths if self._golden_check else []
        return [*self._loop.source.reader.paths, *golden_paths]

    def iter_samples(self, progress: Progress) -> Iterator[Sample]:
        """Run and check each sample of the source, and yield it."""
        for sample in self._loop.iter_samples(progress):
            self._check_sample(sample)
            yield sample

    def run_selected_samples(self, writer: DumpWriter, progress: Progress) -> None:
        """Run, check and dump the most informative generated samples that a search finds, or the loaded ones.

        If the run has goldens, there is no search, and the goldens are dumped in place of the model's outputs.
        """
        with writer.open_files(is_series=True):
            if not self._golden_check:
                requested_count = self._options.generation.samples
                self._loop.source = select_samples(self._loop, self._session, requested_count, progress)
            for sample in self.iter_samples(progress):
                outputs = self._golden_check.last_expected if self._golden_check else sample.outputs
                writer.write_sample(sample.inputs, outputs, sample.outputs.origin)

    def run_until_covered(self, writer: DumpWriter, progress: Progress) -> None:
        """Run, check and dump all samples. Without goldens, then run extra ones while they may improve coverage."""
        with writer.open_files(self._loop.source.is_series):
            for sample in self.iter_samples(progress):
                writer.write_sample(sample.inputs, sample.outputs, sample.outputs.origin)
        if not self._golden_check:
            for extra_sample in iter_coverage_samples(self._loop, self.coverage, sample.inputs):
                self._check_sample(extra_sample)

    def _check_sample(self, sample: Sample) -> None:
        if self._measures_coverage:
            self.coverage.add_sample(SampleCoverage(sample, self._session))
        if self._sample_count == 0:
            self._first_inputs = sample.candidate.describe_inputs()
            self._first_input_gaps = make_input_gaps(sample.candidate.restrictions)
        self._sample_count += 1
        expected_nonfinite = self._golden_check.check_sample(sample.outputs) if self._golden_check else ()
        if sample.nonfinite_outputs and not self._nonfinite and not self._options.nonfinite.allow_nonfinite:
            names = [name for name in sample.nonfinite_outputs if name not in expected_nonfinite]
            if names:
                self._nonfinite = make_nonfinite_finding(self._session, sample.index, sample.inputs, names)
                self.nonfinite_inputs = sample.inputs

    def summarize_samples(self, output_summaries: list[OutputSummary] | None = None) -> RunSummary:
        """Return the summary of the samples so far. `output_summaries` replaces those of the model's raw outputs."""
        session = self._session
        pipeline = session.pipeline
        reader = self._loop.source.reader
        outputs = output_summaries or self._loop.output_statistics.summaries
        for index, output in enumerate(outputs):
            output.is_constant |= bool(pipeline.inputs) and pipeline.is_output_input_independent(index)
        notes = [*pipeline.layout_notes, *reader.notes, *session.notes, *reader.describe_unused_flags(pipeline.inputs)]
        comparison = self._golden_check.finish_comparison() if self._golden_check else None
        golden_mismatch = None
        if comparison is not None and not comparison.ok:
            golden_mismatch = Finding(comparison.status, repr(comparison))
        return RunSummary(
            origin=session.origin,
            format=pipeline.format,
            backends=session.backends,
            other_signatures=list_other_signatures(pipeline),
            sample_count=self._sample_count,
            inputs=self._first_inputs,
            outputs=outputs,
            notes=notes,
            coverage_gaps=self.coverage.list_gaps() if self._measures_coverage else self._first_input_gaps,
            clipped_counts=dict(reader.converter.clipped_counts),
            failed_attempts=self._loop.failed_attempts,
            comparison=comparison,
            golden_mismatch=golden_mismatch,
            nonfinite=self._nonfinite,
        )
