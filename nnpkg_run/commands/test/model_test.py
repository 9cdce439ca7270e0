"""Testing one model of a suite: on each of its stored cases, and on generated inputs for a signature that has none."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...engines.registry import can_run, get_engine_family, is_built_in, select_engines
from ...errors import ExternalError, InferenceError, UnreadableModelError, UsageError
from ...execution.coverage import CoverageGap
from ...execution.output_statistics import are_equal_up_to_repetition
from ...model.source import ModelSource
from ...options.commands import Options, TestOptions
from ...options.fields import get_non_default_flags
from ...package.detection import is_package
from ...package.pipeline import Pipeline
from ...package.reader import Package, get_thread_setting, open_package
from ...status import Finding, Status, derive_status
from ...system.worker_channel import notify_supervisor
from ...system.worker_messages import CrashContext
from ...system.worker_pool import Progress
from .case_runs import (
    CaseRun,
    check_top1_agreement,
    list_failing_runs,
    list_untested_signatures,
    make_replay_options,
    merge_coverage_gaps,
    run_case,
)
from .cases import TestCase, list_package_cases, make_data_set_case
from .discovery import find_targets
from .plan import ModelPlan
from .update import GoldenChange, GoldenUpdater


@dataclass(frozen=True, kw_only=True)
class ModelResult:
    path: Path
    status: Status
    has_goldens: bool = False
    cause: str | None = None  # of a failure
    replay: Options | None = None  # of the command that reproduces a failure
    coverage_gaps: Sequence[CoverageGap] = ()
    reason: str | None = None  # why the settings file skips the model, or expects it to fail
    note: str | None = None
    changes: Sequence[GoldenChange] = ()  # that --update made
    seconds: float = 0
    is_internal_error: bool = False
    is_setup_error: bool = (
        False  # the file is no model, or its test data or settings are wrong; xfail does not cover that
    )


def check_model(plan: ModelPlan, default_threads: int, progress: Progress) -> ModelResult:
    """Test the model or package of `plan`. `default_threads` applies unless its options or its config set them."""
    if plan.target.problem:
        raise plan.target.problem
    with open_package(plan.target.path) as package, GoldenUpdater(package) as updater:
        threads = get_thread_setting(package) or default_threads
        data_sets = plan.target.data_sets
        if package.extracted_directory:
            data_sets, other_models = _list_zip_contents(package)
            for path in other_models:
                result = _check_zipped_model(plan, package, path, threads, progress)
                if result.status.is_failure:
                    return result
        return _ModelTest(plan, package, threads, updater, progress).run_cases(data_sets)


def _check_zipped_model(plan: ModelPlan, package: Package, path: Path, threads: int, progress: Progress) -> ModelResult:
    """Test a model that the zipped `package` holds but does not run, as if it were a bare model in a directory."""
    assert package.extracted_directory
    display_name = str(package.path / path.relative_to(package.extracted_directory))
    with open_package(ModelSource(path, display_name)) as model, GoldenUpdater(model) as updater:
        return _ModelTest(plan, model, threads, updater, progress).run_cases(data_sets=[])


def _list_zip_contents(package: Package) -> tuple[list[Path], list[Path]]:
    """Return the data sets of a zipped package, and the other models in it. Other goldens are an error."""
    assert package.extracted_directory
    data_sets = []
    other_models = []
    for target in find_targets([package.extracted_directory]):
        path = target.path.absolute()
        if path == package.root:
            data_sets = target.data_sets
        elif target.data_sets or target.problem or is_package(path):
            name = path.relative_to(package.extracted_directory)
            raise UsageError(f"{package.path} also holds {name}, which would not be tested", "unzip it")
        else:
            other_models.append(path)
    return data_sets, other_models


class _ModelTest:
    def __init__(
        self, plan: ModelPlan, package: Package, threads: int, updater: GoldenUpdater, progress: Progress
    ) -> None:
        self._plan = plan
        self._package = package
        self._updater = updater
        self._progress = progress
        self._default_values = {"threads": threads, "timeout": plan.timeout}
        self._layout = TestOptions.from_values((), plan.values).model.session_layout
        self._pipeline = Pipeline(package, self._layout)
        self._options = self._resolve_options(self._pipeline)
        self._is_xfail = bool(plan.values.get("xfail"))

    def _resolve_options(self, pipeline: Pipeline) -> TestOptions:
        return TestOptions.from_values((), self._default_values | self._plan.get_applicable_values(pipeline))

    def run_cases(self, data_sets: list[Path]) -> ModelResult:
        """Run the package's cases and those in `data_sets`, then each signature that none of them has tested."""
        pending = self._list_cases(data_sets)
        runs: list[CaseRun] = []
        while pending:
            outcome = self._run_case(pending.pop(0))
            if isinstance(outcome, ModelResult):
                return outcome
            runs.append(outcome)
            if not pending and self._options.model.signature is None:
                pending = [TestCase(signature=name) for name in list_untested_signatures(runs)]
        failures = list_failing_runs(runs)
        if failures and self._options.suite.update:
            self._check_outputs_are_informative(runs, failures)
            failures = [run for run in failures if not self._updater.accept_outputs(run)]
        if failures:
            return self._report_worst_failure(runs, failures)
        return self._check_required_goldens(runs) or self._report_success(runs)

    def _list_cases(self, data_sets: list[Path]) -> list[TestCase]:
        cases = [*list_package_cases(self._package), *map(make_data_set_case, data_sets)]
        if signature := self._options.model.signature:
            cases = [case for case in cases if case.recorded_signature in (None, signature)]
        if not cases or get_non_default_flags(self._options.generation):
            cases.append(TestCase())
        return cases

    def _run_case(self, case: TestCase, selects_samples: bool = False) -> CaseRun | ModelResult:
        """Return the run of `case`, or the model's result if it raised an error."""
        signature = self._options.model.signature or case.signature or case.recorded_signature
        pipeline = self._pipeline
        if signature or pipeline.resized_ports:
            pipeline = Pipeline(self._package, self._layout, signature)
        options = self._resolve_options(pipeline)
        if not options.execution.engine:
            options = replace(
                options, execution=replace(options.execution, engine=_get_recorded_engine(case, pipeline))
            )
        notify_supervisor(CrashContext(pickle.dumps(options)))
        may_update = options.suite.update and case.golden_path and not self._is_xfail
        output_dump = self._updater.make_dump_path() if may_update else None
        try:
            return run_case(
                pipeline, options, case, self._progress, output_dump=output_dump, selects_samples=selects_samples
            )
        except UnreadableModelError:
            raise
        except ExternalError as error:
            sample_index = error.sample if isinstance(error, InferenceError) else 0
            result = self._report_failure(case, options, [Finding(error.status, str(error))], sample_index)
            return replace(result, is_setup_error=isinstance(error, UsageError))

    def _check_outputs_are_informative(self, runs: list[CaseRun], failures: list[CaseRun]) -> None:
        """Raise UsageError if `--update` would store outputs that neither stored nor generated inputs change."""
        for signature in dict.fromkeys(run.signature for run in failures if run.output_dump):
            stored_runs = [run for run in runs if run.signature == signature]
            if not _have_same_constant_outputs(stored_runs):
                continue
            generated = self._run_case(TestCase(signature=signature), selects_samples=True)
            if not isinstance(generated, CaseRun) or not generated.is_uninformative:
                continue
            if _have_same_constant_outputs([*stored_runs, generated]):
                gaps = ", ".join(map(str, generated.summary.coverage_gaps))
                message = f"the goldens are not updated, because they cannot detect a regression: {gaps}"
                hint = "if the model is right, remake them with `pack --golden --force --load INPUTS`"
                raise UsageError(message, hint)

    def _check_required_goldens(self, runs: list[CaseRun]) -> ModelResult | None:
        """Return a failure under `--require-goldens` if a signature ran without any."""
        if not self._options.suite.require_goldens or self._is_xfail:
            return None
        checked_signatures = {run.signature for run in runs if run.case.golden_path}
        for run in runs:
            if run.signature not in checked_signatures:
                message = "there are no goldens, which are required\nhint: make them with `pack --golden`"
                return self._report_failure(run.case, self._options, [Finding(Status.ERROR, message)], None)
        return None

    def _report_worst_failure(self, runs: list[CaseRun], failures: list[CaseRun]) -> ModelResult:
        worst = max(failures, key=lambda run: run.severity)
        top1_findings = list(check_top1_agreement(runs).values())
        if top1_findings and all(tensor.passes_each_sample for run in failures for tensor in run.tensor_results):
            return self._report_failure(worst.case, worst.options, top1_findings, None)
        return self._report_failure(worst.case, worst.options, worst.summary.findings, worst.summary.sample_count - 1)

    def _report_failure(
        self, case: TestCase, options: TestOptions, findings: list[Finding], last_sample_index: int | None
    ) -> ModelResult:
        """Return a failed result. `last_sample_index` is None if running `case` alone would not show the failure."""
        path = self._plan.target.path
        if last_sample_index is None:
            is_replayable = False
        else:  # `run` does not generate the extra samples that `test` adds for coverage
            is_replayable = bool(case.input_path) or last_sample_index < (options.generation.samples or 1)
        cause = "\n".join(finding.message for finding in findings)
        if self._package.extracted_directory:
            cause = cause.replace(str(self._package.root), str(path))
        if case.signature:
            cause = f"in signature {case.signature!r}: {cause}"
        return ModelResult(
            path=path,
            status=derive_status(findings),
            has_goldens=case.golden_path is not None,
            cause=cause,
            replay=make_replay_options(path, options, case if is_replayable else None),
        )

    def _report_success(self, runs: list[CaseRun]) -> ModelResult:
        changes = self._updater.write_goldens()
        note = None
        requested_engines = self._plan.values.get("engine", ())
        if requested_engines and not can_run(requested_engines[0], self._pipeline.graphs):
            family = get_engine_family(requested_engines[0])
            note = f"on {runs[0].summary.origin['engine']}, as {family} does not run {self._pipeline.format}"
        return ModelResult(
            path=self._plan.target.path,
            status=Status.UPDATED if changes else Status.PASS,
            has_goldens=any(run.case.golden_path for run in runs),
            coverage_gaps=merge_coverage_gaps(runs),
            note=note,
            changes=changes,
        )


def _have_same_constant_outputs(runs: Sequence[CaseRun]) -> bool:
    first = runs[0].constant_outputs
    return all(
        first and run.constant_outputs and all(map(are_equal_up_to_repetition, first, run.constant_outputs))
        for run in runs
    )


def _get_recorded_engine(case: TestCase, pipeline: Pipeline) -> tuple[str, ...]:
    """Return, as a value of `--engine`, the engine that made the golden of `case` if that is not the default one.

    Only a built-in engine counts: a package must not be able to start a program.
    """
    origin = case.golden_origin or case.input_origin or {}
    default_engines = select_engines(pipeline.graphs, None)
    for name in origin.get("engine", "").split("+"):  # a chain of models may record several
        if is_built_in(name) and can_run(name, pipeline.graphs) and name not in default_engines:
            return (name,)
    return ()
