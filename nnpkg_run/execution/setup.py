"""Opening what a command needs to run a model. Each function keeps what it opens on an ExitStack."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..generation.generator import InputGenerator
from ..options.commands import InferenceOptions
from ..options.fields import get_non_default_flags
from ..options.groups import (
    ConversionOptions,
    ExecutionOptions,
    GoldenOptions,
    InputOptions,
    ModelArgument,
    ModelOptions,
    ResizeOptions,
    ToleranceOptions,
)
from ..package.pipeline import Pipeline
from ..package.reader import open_package
from ..session.session import Session
from ..system.output_files import check_distinct_files
from .dump_writer import DumpWriter
from .input_reader import InputReader
from .input_source import InputSource, open_input_source
from .model_run import ModelRun
from .resizing import apply_resize_options
from .sample_loop import InputRecorder

if TYPE_CHECKING:  # a run without goldens does not import the comparison package
    from .golden_check import GoldenCheck


def open_pipeline(stack: ExitStack, model: ModelArgument, options: ModelOptions) -> Pipeline:
    return Pipeline(stack.enter_context(open_package(model)), options.session_layout, options.signature)


def open_model_inputs(
    stack: ExitStack,
    pipeline: Pipeline,
    options: InferenceOptions,
    input_options: InputOptions,
    *,
    resize: ResizeOptions | None = None,
    force_float: bool = False,
) -> InputSource:
    """Return the source of the inputs of one model. `resize` is None for a command that cannot resize inputs."""
    quantizes_inputs = input_options.quantize_input or input_options.mean or input_options.std or force_float
    if input_options.rounding and not quantizes_inputs:
        raise UsageError("--rounding applies only when float data is quantized for an input", "add --quantize-input")
    shapes = dict(options.generation.shape)
    if resize:
        shapes.update(apply_resize_options(resize, input_options.load, pipeline).items())
    can_resize = resize == ResizeOptions()  # the flags exist, and have not been given
    reader = InputReader(input_options, options.model, stack, force_float=force_float, can_resize=can_resize)
    return open_input_source(InputGenerator(pipeline), replace(options.generation, shape=shapes), reader)


def open_session(stack: ExitStack, pipeline: Pipeline, options: ExecutionOptions, seed: int) -> Session:
    session = Session(
        pipeline, engine=options.single_engine, threads=options.threads, keep_state=options.keep_state, seed=seed
    )
    return stack.enter_context(session)


def describe_session(session: Session) -> dict[str, Any]:
    """Return the path and format of a session's model, with its origin: the engine, its version, threads and seed."""
    return {"path": str(session.pipeline.package.path), "format": session.pipeline.format, **session.origin}


def open_golden_check(
    stack: ExitStack,
    session: Session,
    source: InputSource,
    options: InferenceOptions,
    goldens: GoldenOptions,
    tolerances: ToleranceOptions,
    conversion: ConversionOptions = ConversionOptions(),
) -> GoldenCheck | None:
    """Return the check against `goldens`, or None if they name no file."""
    if not get_non_default_flags(goldens):
        return None
    from .golden_check import GoldenCheck

    return GoldenCheck(stack, session, source, options, goldens, tolerances, conversion)


def open_model_run(
    stack: ExitStack,
    pipeline: Pipeline,
    options: InferenceOptions,
    input_options: InputOptions,
    writer: DumpWriter,
    *,
    goldens: GoldenOptions = GoldenOptions(),
    tolerances: ToleranceOptions = ToleranceOptions(),
    resize: ResizeOptions | None = None,
    input_recorder: InputRecorder | None = None,
) -> ModelRun:
    """Return a run of `pipeline` that measures coverage. Raise UsageError if `writer` would replace an input file."""
    source = open_model_inputs(stack, pipeline, options, input_options, resize=resize)
    check_distinct_files([*pipeline.files, *source.reader.paths], writer.paths)
    if input_recorder:  # an engine may crash while it loads the model
        input_recorder(source.get_first_inputs())
    session = open_session(stack, pipeline, options.execution, source.seed)
    golden_check = open_golden_check(stack, session, source, options, goldens, tolerances)
    model_run = ModelRun(
        session, source, options, measures_coverage=True, golden_check=golden_check, input_recorder=input_recorder
    )
    check_npu_layout(options.model.layout, [*model_run.read_paths, *writer.paths])
    return model_run


def check_npu_layout(layout: str | None, paths: Sequence[Path]) -> None:
    """Raise UsageError for an NPU `layout` if none of `paths`, which a command reads or writes, is a raw file."""
    has_raw_file = any(path.suffix.lower() in (".bin", ".raw") or path.suffix[1:].isdecimal() for path in paths)
    if layout in ("triv", "triv2") and not has_raw_file:
        raise UsageError(f"--layout {layout} describes raw files, and there are none")
