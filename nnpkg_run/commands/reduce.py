"""The `reduce` command: find inputs on which a model fails, and write the smallest subgraph that still fails."""

import pickle
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..comparison.tolerance import ToleranceSpec
from ..engines.registry import load_engine_class, select_engines
from ..errors import ExternalError, ModelError, UsageError
from ..execution.dump_writer import DumpWriter, send_inputs_to_supervisor
from ..execution.nonfinite import describe_nonfinite_input
from ..execution.output_statistics import find_nonfinite_tensors
from ..execution.setup import open_model_run, open_pipeline
from ..execution.signatures import select_signature
from ..execution.tolerances import make_tolerance_spec
from ..model.graph import Operator
from ..options.commands import DiffOptions, ReduceOptions
from ..options.fields import get_non_default_flags
from ..options.groups import TEST_TIMEOUT
from ..package.manifest import GOLDENS_DIRECTORY, write_manifest
from ..package.pipeline import Pipeline
from ..package.reader import get_thread_setting, open_package
from ..package.writer import check_target, commit_package, list_relative_paths, stage_package
from ..reduction.failure_check import Failure, FailureChecker
from ..reduction.reducer import ReducedModel, Reducer
from ..status import Status
from ..system.host import get_cpu_count
from ..system.worker_pool import Progress, run_in_worker
from ..tensor.convert import to_model_layout
from ..tensor.dtypes import Array
from ..tensor.info import TensorInfo
from ..tensor.layout import NHWC, transpose_array
from ..tensor.tensors import Tensors
from ..tensor_io.registry import dump
from .diff.models import diff_models
from .pack.goldens import is_generated_golden
from .path_checks import check_package_path


@dataclass(frozen=True, eq=False)
class ReduceResult:
    model_name: str
    path: Path  # of the reduced package
    original_operator_count: int
    engines: list[str]
    failure: Failure | None = None  # None if the model does not fail, and nothing was written
    operators: list[Operator] = field(default_factory=list)  # those that remain
    attempt_count: int = 0  # subgraphs that were run
    files: list[str] = field(default_factory=list)
    reference_engine: str | None = None  # the one that computed expected.h5

    @property
    def status(self) -> Status:
        return Status.PASS if self.failure else Status.NO_FAILURE


class _FailingInputs(NamedTuple):
    inputs: Tensors
    suspect_indices: set[int]  # of the operators that `diff` named as the culprit, which are tried first
    error: ModelError | None = None  # that ended the worker which ran them


def reduce(options: ReduceOptions, progress: Progress) -> ReduceResult:
    _validate_options(options)
    with ExitStack() as stack:
        pipeline = open_pipeline(stack, options.paths[0], options.model)
        if len(pipeline.graphs) > 1:
            raise UsageError(f"{pipeline.package.path} chains several models", "reduce one of its model files")
        graph = pipeline.graphs[0]
        package_path = _get_package_path(options, pipeline)
        checker = _create_failure_checker(options, pipeline)
        result = ReduceResult(pipeline.name, package_path, len(graph.main_nodes), list(checker.engines))
        failing = _find_failing_inputs(select_signature(options, graph.signature), checker.timeout)
        if failing is None:
            return result
        arrays = to_model_layout(failing.inputs).arrays
        failure = _reproduce_failure(pipeline, checker, failing, arrays)
        if graph.is_quantized and not get_non_default_flags(options.tolerances):
            # Otherwise any operator that two kernels round differently would count as the failure.
            one_step_checker = replace(checker, tolerance=ToleranceSpec(steps=1))
            if one_step_checker.find_failure(graph, arrays) == failure:
                checker = one_step_checker
        reducer = Reducer(graph, arrays, checker, failure, progress)
        reduced = reducer.reduce(failing.suspect_indices)
        reference_engines = [name for name in reducer.reference_engines if name != failure.engine]
        with stage_package(package_path, options.destination.force) as root:
            reference_engine = _write_package(root, reduced, checker, reference_engines)
            files = list_relative_paths(root)
            commit_package(root, package_path, is_generated_golden)
    return replace(
        result,
        failure=reduced.failure,
        operators=reduced.operators,
        attempt_count=reducer.attempt_count,
        files=files,
        reference_engine=reference_engine,
    )


def _validate_options(options: ReduceOptions) -> None:
    engine_count = len(options.execution.engine)
    if len(options.paths) != 1 or engine_count > 2:
        hint = "`diff A B` names the operator at which two models differ"
        raise UsageError("reduce takes one model, and one --engine or two", hint)
    if options.execution.keep_state:
        raise UsageError("reduce runs one sample from the model's initial state, so it takes no --keep-state")
    if get_non_default_flags(options.tolerances) and engine_count != 2:
        raise UsageError("a tolerance is given, but nothing to compare with", "give --engine twice")


def _get_package_path(options: ReduceOptions, pipeline: Pipeline) -> Path:
    """Return the path of the reduced package, after checking that it can be written."""
    package_path = options.destination.output or Path(f"{Path(pipeline.name).stem}_reduced")
    check_target(package_path, options.destination.force)
    input_values = [options.inputs.load, *options.inputs.input.values()]
    input_paths = [value for value in input_values if isinstance(value, Path)]
    check_package_path([*pipeline.files, *input_paths], package_path)
    return package_path


def _create_failure_checker(options: ReduceOptions, pipeline: Pipeline) -> FailureChecker:
    engines = [select_engines(pipeline.graphs, name)[0] for name in options.execution.engine or [None]]
    for name in engines:
        load_engine_class(name)  # so that every forked worker starts with it imported
    return FailureChecker(
        engines,
        options.execution.threads or get_thread_setting(pipeline.package) or get_cpu_count(),
        options.generation.seed_or_default,
        pipeline.package.get_setting("BACKENDS"),
        make_tolerance_spec(options.tolerances).resolve_indices(pipeline.outputs),
        options.nonfinite.allow_nonfinite,
        options.supervision.timeout or TEST_TIMEOUT,
    )


def _find_failing_inputs(options: ReduceOptions, timeout: float) -> _FailingInputs | None:
    """Run the whole model in a worker, as `diff` would for two engines and as `test` would for one."""
    search = _find_mismatching_inputs if len(options.execution.engine) == 2 else _find_nonfinite_inputs
    try:
        return run_in_worker(partial(search, options), timeout, None)
    except ModelError as error:
        if not error.crash_context:
            raise
        return _FailingInputs(pickle.loads(error.crash_context), set(), error)


def _find_nonfinite_inputs(options: ReduceOptions, progress: Progress) -> _FailingInputs | None:
    with ExitStack() as stack:
        pipeline = open_pipeline(stack, options.paths[0], options.model)
        writer = DumpWriter(options.model.layout)
        model_run = open_model_run(
            stack, pipeline, options, options.inputs, writer, input_recorder=send_inputs_to_supervisor
        )
        model_run.run_until_covered(writer, progress)
    if model_run.nonfinite_inputs is None:
        return None
    return _FailingInputs(model_run.nonfinite_inputs, set())


def _find_mismatching_inputs(options: ReduceOptions, progress: Progress) -> _FailingInputs | None:
    diff_options = DiffOptions(
        paths=options.paths,
        model=options.model,
        generation=options.generation,
        execution=options.execution,
        nonfinite=options.nonfinite,
        inputs=options.inputs,
        tolerances=options.tolerances,
    )
    result = diff_models(diff_options, progress, send_inputs_to_supervisor)
    if result.status is Status.PASS or result.comparison.problem or result.worst_inputs is None:
        return None
    suspects = result.culprit.operators if result.culprit else []
    return _FailingInputs(result.worst_inputs, {operator.index for operator in suspects})


def _reproduce_failure(
    pipeline: Pipeline, checker: FailureChecker, failing: _FailingInputs, arrays: list[Array]
) -> Failure:
    """Return how `checker` sees the whole model fail on `arrays`, which are the inputs in the model's layout."""
    error = failing.error
    if error and error.status is Status.TIMEOUT and len(checker.engines) == 1:  # saves waiting for it a second time
        return Failure.from_error(error, checker.engines[0], "")
    if failure := checker.find_failure(pipeline.graphs[0], arrays):
        return failure
    if message := describe_nonfinite_input(failing.inputs):
        raise UsageError(message)
    raise error or ModelError(f"{pipeline.name} failed once, but not again on the same inputs")


def _write_package(root: Path, reduced: ReducedModel, checker: FailureChecker, engines: list[str]) -> str | None:
    """Write the reduced model and its inputs to `root`, with the outputs of the first of `engines` that can run it.

    Return the name of that engine, or None.
    """
    model_name = f"model.{reduced.graph.format}"
    (root / model_name).write_bytes(reduced.graph.source.read_data())
    write_manifest(root, {model_name: reduced.graph.format}, None, {})
    (root / GOLDENS_DIRECTORY).mkdir()
    with open_package(reduced.graph.source) as package:
        pipeline = Pipeline(package)
    dump(root / GOLDENS_DIRECTORY / "input.h5", _to_session_layout(pipeline.inputs, reduced.inputs))
    for engine in engines:
        with suppress(ExternalError):
            arrays = checker.run_engine(engine, reduced.graph, reduced.inputs).values()
            outputs = _to_session_layout(pipeline.outputs, list(arrays))
            if not find_nonfinite_tensors(outputs):
                dump(root / GOLDENS_DIRECTORY / "expected.h5", outputs)
                return engine
    return None


def _to_session_layout(infos: tuple[TensorInfo, ...], arrays: list[Array]) -> Tensors:
    """Return `arrays`, which are in the model's layout, as a session with the default layout presents them."""
    transposed = [transpose_array(array, NHWC) if info.layout == NHWC else array for info, array in zip(infos, arrays)]
    return Tensors(infos, transposed)
