"""The `test` command: test every model below some paths, each in a worker process of its own."""

import importlib
import pickle
import time
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from ...engines.registry import get_supported_formats
from ...errors import Error, InternalError, UnreadableModelError, UsageError
from ...execution.tolerances import make_tolerance_spec
from ...options.commands import TestOptions
from ...options.groups import Shard
from ...status import Status
from ...system.host import get_cpu_count
from ...system.worker_pool import Progress, run_in_workers
from ..path_checks import require_paths
from .case_runs import make_replay_options
from .cases import TestCase
from .discovery import TestTarget, find_targets
from .model_test import ModelResult, check_model
from .plan import ModelPlan, SuitePlanner

_SUITE_KEYWORDS = ("jobs", "shard", "junit", "json", "verbose")  # the options that are not passed on to each model


@dataclass(frozen=True)
class SuiteResult:
    model_results: list[ModelResult]
    seconds: float

    @property
    def status(self) -> Status:
        """That of the first model that fails."""
        return next((result.status for result in self.model_results if result.status.is_failure), Status.PASS)


def test(options: TestOptions, progress: Progress) -> SuiteResult:
    start_time = time.monotonic()
    plans = _create_plans(options)
    results = {
        plan: ModelResult(path=plan.target.path, status=Status.SKIP, reason=plan.values["skip"])
        for plan in plans
        if plan.values.get("skip")
    }
    pending = [plan for plan in plans if plan not in results]
    requested_workers = options.suite.jobs or get_cpu_count() // (options.execution.threads or 1)
    worker_count = max(min(requested_workers, len(pending)), 1)
    if len(pending) > worker_count:  # import it once, before the workers are forked
        importlib.import_module("nnpkg_run.execution.golden_check")
    threads = max(get_cpu_count() // worker_count, 1)
    tasks = [partial(check_model, plan, threads) for plan in pending]
    timeouts = [plan.timeout for plan in pending]
    outcomes = run_in_workers(tasks, worker_count, timeouts, has_passed=lambda result: not result.status.is_failure)
    with closing(outcomes):
        for index, outcome, seconds in outcomes:
            plan = pending[index]
            result = _convert_error(plan, outcome) if isinstance(outcome, Error) else outcome
            results[plan] = replace(_apply_xfail(result, plan.values.get("xfail")), seconds=seconds)
            progress(len(results), len(plans))
    return SuiteResult([results[plan] for plan in plans], time.monotonic() - start_time)


def _create_plans(options: TestOptions) -> list[ModelPlan]:
    paths = require_paths(options)
    if engine := options.execution.single_engine:
        get_supported_formats(engine)  # raises UsageError for an unknown engine
    make_tolerance_spec(options.tolerances).validate_values()
    targets = find_targets(paths)
    if not targets:
        raise UsageError(f"there is no model or package to test in {', '.join(map(str, paths))}")
    flag_values = {
        field.name: value for field, value in options.iter_non_default() if field.name not in _SUITE_KEYWORDS
    }
    return SuitePlanner(targets, flag_values).create_plans(_select_shard(targets, options.suite.shard))


def _select_shard(targets: list[TestTarget], shard: Shard) -> list[TestTarget]:
    number, count = shard or (1, 1)
    if not 1 <= number <= count:
        raise UsageError(f"--shard takes K/N with K from 1 to N, not {number}/{count}")
    return targets[number - 1 :: count]


def _convert_error(plan: ModelPlan, error: Error) -> ModelResult:
    """Return the result of a model that could not be read, or whose worker died.

    The crash context of such a worker holds the options that it was running with.
    """
    target = plan.target
    if error.crash_context:
        options = pickle.loads(error.crash_context)
    else:
        options = TestOptions.from_values((), plan.flag_values)
    may_have_cases = target.path.is_dir() or target.data_sets or target.problem
    return ModelResult(
        path=target.path,
        status=error.status,
        cause=str(error),
        replay=make_replay_options(target.path, options, None if may_have_cases else TestCase()),
        is_internal_error=isinstance(error, InternalError),
        is_setup_error=isinstance(error, UnreadableModelError | UsageError),
    )


def _apply_xfail(result: ModelResult, xfail_reason: str | None) -> ModelResult:
    if not xfail_reason or result.is_internal_error or result.is_setup_error:
        return result
    if result.status.is_failure:
        return replace(result, status=Status.XFAIL, reason=xfail_reason)
    cause = f"it passes, but is expected to fail: {xfail_reason}\nhint: remove its xfail from the settings file"
    return replace(result, status=Status.XPASS, reason=xfail_reason, cause=cause)
