"""Running one test case, and combining the runs of all of a model's cases."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...execution.coverage import CoverageGap
from ...execution.dump_writer import DumpWriter
from ...execution.model_run import RunSummary
from ...execution.setup import open_model_run
from ...execution.signatures import label_gaps, make_signature_gaps
from ...options.commands import Options, RunOptions, TestOptions
from ...options.groups import (
    DumpOptions,
    GenerationOptions,
    GoldenOptions,
    InputOptions,
    ResizeOptions,
    ToleranceOptions,
)
from ...options.value_types import UNNAMED
from ...package.detection import is_package
from ...package.pipeline import Pipeline
from ...status import Finding, Status
from ...system.worker_pool import Progress
from ...tensor.dtypes import Array
from .cases import TestCase

if TYPE_CHECKING:
    from ...comparison.result import TensorComparison

type _OutputKey = tuple[str | None, str]  # a signature, and the name of one of its outputs


@dataclass(frozen=True, eq=False, kw_only=True)
class CaseRun:
    case: TestCase
    options: TestOptions
    summary: RunSummary
    is_uninformative: bool  # every output was empty, saturated or constant
    constant_outputs: list[Array] | None  # subsampled, if all samples had the same outputs
    output_dump: Path | None  # the actual outputs, under --update

    @property
    def signature(self) -> str | None:
        return self.summary.origin.get("signature")

    @property
    def tensor_results(self) -> list[TensorComparison]:
        return [] if self.summary.comparison is None else self.summary.comparison.tensors

    @property
    def severity(self) -> tuple[float, ...]:
        """A sort key for failed runs. The largest belongs to the run that needs the loosest tolerance to pass."""
        failures = [tensor for tensor in self.tensor_results if not tensor.ok]
        if not failures:  # it failed on a NaN, which no tolerance covers
            return (math.inf,)
        required_atol = 0.0
        min_cosine = 1.0
        for tensor in failures:
            if tensor.problem or not tensor.statistics or tensor.statistics.nonfinite_mismatch_count:
                return (math.inf,)
            if tensor.tolerance.is_elementwise:
                required_atol = max(required_atol, tensor.statistics.required_atol)
            if tensor.tolerance.min_cosine is not None:
                min_cosine = min(min_cosine, tensor.min_cosine)
        return required_atol, -min_cosine, -min(tensor.min_snr for tensor in failures)


def make_replay_options(path: Path, options: TestOptions, case: TestCase | None) -> Options:
    """Return the options of a `run` that repeats `case`, or of a `test` if `case` is None or `path` is a zip."""
    if case is None or (path.is_file() and is_package(path)):
        return replace(options, paths=(path,))
    options = _apply_recorded_settings(options, case)
    return RunOptions(
        paths=(path,),
        model=options.model,
        execution=options.execution,
        resize=_get_resize_options(case) or ResizeOptions(),
        nonfinite=options.nonfinite,
        supervision=options.supervision,
        generation=options.generation,
        inputs=InputOptions(load=case.input_path),
        goldens=_get_golden_options(case),
        tolerances=options.tolerances if case.golden_path else ToleranceOptions(),
    )


def _apply_recorded_settings(options: TestOptions, case: TestCase) -> TestOptions:
    """Return `options` for `case`: stored inputs replay with the signature and `keep_state` that they record."""
    signature = case.signature or options.model.signature or case.recorded_signature
    keep_state = options.execution.keep_state or "keep_state" in (case.input_origin or {})
    return replace(
        options,
        model=replace(options.model, signature=signature),
        execution=replace(options.execution, keep_state=keep_state),
        generation=GenerationOptions() if case.input_path else options.generation,
    )


def _get_resize_options(case: TestCase) -> ResizeOptions | None:
    """Return `--shape-run h5` for an HDF5 file of another tool, as ONE's nnpkg-test would pass, or else None."""
    is_from_other_tool = case.input_origin is not None and not case.input_origin
    return ResizeOptions(shape_run="h5") if is_from_other_tool else None


def _get_golden_options(case: TestCase) -> GoldenOptions:
    return GoldenOptions(expect={UNNAMED: case.golden_path} if case.golden_path else {})


def run_case(
    pipeline: Pipeline,
    options: TestOptions,
    case: TestCase,
    progress: Progress,
    *,
    output_dump: Path | None = None,
    selects_samples: bool = False,
) -> CaseRun:
    """Run and check `case`. With `selects_samples`, the most informative inputs are searched for, as in `pack`."""
    writer = DumpWriter(options.model.layout)
    writer.add_output_dumps(DumpOptions(dump=output_dump), pipeline.outputs)
    with ExitStack() as stack:
        model_run = open_model_run(
            stack,
            pipeline,
            _apply_recorded_settings(options, case),
            InputOptions(load=case.input_path),
            writer,
            goldens=_get_golden_options(case),
            tolerances=options.tolerances,
            resize=_get_resize_options(case),
        )
        if selects_samples:
            model_run.run_selected_samples(writer, progress)
        else:
            model_run.run_until_covered(writer, progress)
        return CaseRun(
            case=case,
            options=options,
            summary=model_run.summarize_samples(),
            is_uninformative=model_run.coverage.are_outputs_uninformative(),
            constant_outputs=model_run.coverage.get_constant_outputs(),
            output_dump=output_dump,
        )


def check_top1_agreement(runs: Sequence[CaseRun]) -> dict[_OutputKey, Finding]:
    """Return a finding for each output that is below `--min-top1`, which counts over all of a model's cases."""
    row_counts = Counter[_OutputKey]()
    match_counts = Counter[_OutputKey]()
    required_fractions = {}
    for run in runs:
        for tensor in run.tensor_results:
            if tensor.statistics and tensor.tolerance.min_top1 is not None:
                key = (run.signature, tensor.name)
                row_counts[key] += tensor.statistics.row_count
                match_counts[key] += tensor.statistics.top1_match_count
                required_fractions[key] = tensor.tolerance.min_top1
    findings = {}
    for key, required in required_fractions.items():
        if row_counts[key] and match_counts[key] / row_counts[key] < required:
            agreement = f"top-1 agrees in {match_counts[key]} of {row_counts[key]} rows"
            findings[key] = Finding(Status.MISMATCH, f"{key[1]}: {agreement}, and --min-top1 is {required:g}")
    return findings


def list_failing_runs(runs: Sequence[CaseRun]) -> list[CaseRun]:
    """Return the `runs` that fail. A run that fails only `--min-top1` passes if all runs together meet it."""
    top1_findings = check_top1_agreement(runs)

    def is_failing(run: CaseRun) -> bool:
        failures = [tensor for tensor in run.tensor_results if not tensor.ok]
        if failures and not run.summary.nonfinite:
            return any(
                not tensor.passes_each_sample or (run.signature, tensor.name) in top1_findings for tensor in failures
            )
        return run.summary.status is not Status.PASS

    return list(filter(is_failing, runs))


def list_untested_signatures(runs: Sequence[CaseRun]) -> list[str]:
    tested = {run.signature for run in runs}
    return [name for name in runs[0].summary.other_signatures if name not in tested]


def merge_coverage_gaps(runs: Sequence[CaseRun]) -> list[CoverageGap]:
    """Return, for each signature, the gaps that all of its runs have."""
    gaps_by_signature: dict[str | None, list[CoverageGap]] = {}
    for run in runs:
        gaps = run.summary.coverage_gaps
        earlier_gaps = gaps_by_signature.get(run.signature, gaps)
        gaps_by_signature[run.signature] = [gap for gap in gaps if gap in earlier_gaps]
    merged = [gap for signature, gaps in gaps_by_signature.items() for gap in label_gaps(gaps, signature)]
    return [*merged, *make_signature_gaps(list_untested_signatures(runs))]
