"""The `run` command: run one model on generated or loaded inputs, and dump, check and time it."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..engines.registry import load_engine_class, select_engines
from ..errors import UsageError
from ..execution.dump_writer import DumpWriter
from ..execution.model_run import ModelRun, RunSummary
from ..execution.output_statistics import OutputStatistics
from ..execution.sample_loop import Sample, SampleLoop
from ..execution.setup import check_npu_layout, open_golden_check, open_model_inputs, open_pipeline, open_session
from ..model.reader import import_readers
from ..options.commands import RunOptions
from ..options.fields import get_non_default_flags
from ..package.reader import get_thread_setting
from ..profiling.benchmark import Benchmark, Timing
from ..session.session import Session
from ..status import Finding, Status, derive_status
from ..system.host import get_cpu_count
from ..system.output_files import check_distinct_files
from ..system.worker_pool import Progress, ignore_progress
from ..tensor.convert import dequantize_tensors, to_float32
from ..tensor.tensors import Tensors
from ..tensor_io.base import list_numbered_files


@dataclass(frozen=True, eq=False)
class RunResult:
    summary: RunSummary
    written_paths: list[Path] = field(default_factory=list)
    printed_outputs: list[Tensors] = field(default_factory=list)  # of each sample, for --print-outputs
    timing: Timing | None = None
    slow_finding: Finding | None = None  # an inference exceeded --threshold-time

    @property
    def status(self) -> Status:
        return derive_status(filter(None, [*self.summary.findings, self.slow_finding]))


def run(options: RunOptions, progress: Progress) -> RunResult:
    if len(options.paths) != 1:
        raise UsageError(f"run takes one model, but was given {len(options.paths)}", "run many with `nnpkg_run test`")
    tolerance_flags = get_non_default_flags(options.tolerances)
    if tolerance_flags and not get_non_default_flags(options.goldens):
        raise UsageError(f"{tolerance_flags[0]} is given, but nothing to compare with", "give goldens with --expect")
    with ExitStack() as stack:
        return _RunCommand(options, stack).run_samples(progress)


class _RunCommand:
    """Loads and prepares the model, timing those two phases as onert_run does, and then runs the samples."""

    def __init__(self, options: RunOptions, stack: ExitStack) -> None:
        self._options = options
        self._stack = stack
        self._is_timed = bool(get_non_default_flags(options.timing))
        self._benchmark = Benchmark(options.timing)
        self._converted_statistics = OutputStatistics()  # of the outputs as floats, if they are reported as floats
        self._printed_outputs: list[Tensors] = []
        self._layer_run_note: str | None = None
        if self._is_timed:
            import_readers()  # so that the import does not count as loading
        with self._benchmark.measure_phase("MODEL_LOAD"):
            self._pipeline = open_pipeline(stack, options.paths[0], options.model)
        force_float = options.conversion.force_float
        self._input_source = open_model_inputs(
            stack, self._pipeline, options, options.inputs, resize=options.resize, force_float=force_float
        )
        self._writer = DumpWriter(options.model.layout, force_float)
        self._writer.add_input_dumps(options.input_dumps, self._pipeline.inputs)
        self._writer.add_output_dumps(options.dumps, self._pipeline.outputs)
        if input_recorder := self._writer.input_recorder:  # an engine may crash while it loads the model
            self._check_dump_paths(self._input_source.reader.paths)
            input_recorder(self._input_source.get_first_inputs())
        self._session = self._prepare_session()

    def _prepare_session(self) -> Session:
        # Neither importing the engine nor hashing the model counts as preparation.
        for name in select_engines(self._pipeline.graphs, self._options.execution.single_engine):
            load_engine_class(name)
        _ = self._pipeline.content_hash  # fills the cached property
        with self._benchmark.measure_phase("PREPARE"):
            return open_session(self._stack, self._pipeline, self._options.execution, self._input_source.seed)

    def _check_dump_paths(self, read_paths: list[Path]) -> None:
        """Raise UsageError if a dump would replace the model, a golden or one of `read_paths`."""
        goldens = self._options.goldens
        golden_paths = [path for path in goldens.expect.values() if path.is_file()]
        if goldens.expect_raw:
            golden_paths += list_numbered_files(goldens.expect_raw)
        check_distinct_files([*self._pipeline.files, *read_paths, *golden_paths], self._writer.paths)

    def run_samples(self, progress: Progress) -> RunResult:
        options = self._options
        golden_check = open_golden_check(
            self._stack,
            self._session,
            self._input_source,
            options,
            options.goldens,
            options.tolerances,
            options.conversion,
        )
        model_run = ModelRun(
            self._session,
            self._input_source,
            self._options,
            measures_coverage=False,
            golden_check=golden_check,
            input_recorder=self._writer.input_recorder,
        )
        self._check_dump_paths(model_run.read_paths)
        check_npu_layout(self._options.model.layout, [*model_run.read_paths, *self._writer.paths])
        with self._writer.open_files(self._input_source.is_series):
            for sample in model_run.iter_samples(progress):
                self._record_sample(sample)
            summary = model_run.summarize_samples(self._converted_statistics.summaries)
            timing = self._time_samples() if self._is_timed else None
        return RunResult(
            summary=replace(summary, notes=[*summary.notes, *self._list_notes()]),
            written_paths=self._writer.paths,
            printed_outputs=self._printed_outputs,
            timing=timing,
            slow_finding=self._check_time_threshold(timing) if timing else None,
        )

    def _record_sample(self, sample: Sample) -> None:
        options = self._options
        if sample.index == 0:
            self._benchmark.timing.first_run_ms = 1000 * sample.seconds
        outputs = sample.outputs
        if options.conversion.force_float or options.conversion.dequantize_output:
            outputs = to_float32(outputs) if options.conversion.force_float else dequantize_tensors(outputs)
            self._converted_statistics.add_sample(sample.inputs, outputs)
        layers = self._collect_layers(sample) if options.dumps.dump_layers else None
        self._writer.write_sample(sample.inputs, outputs, outputs.origin, layers)
        if options.dumps.print_outputs:
            self._printed_outputs.append(outputs)

    def _collect_layers(self, sample: Sample) -> Tensors:
        from ..execution.layer_check import compare_with_layer_run

        layers = self._session.layers(sample.inputs)
        self._layer_run_note = self._layer_run_note or compare_with_layer_run(sample.outputs, layers)
        return layers

    def _list_notes(self) -> list[str]:
        notes = [self._layer_run_note] if self._layer_run_note else []
        has_quantized_output = any(info.quantization for info in self._pipeline.outputs)
        if self._options.conversion.dequantize_output and not has_quantized_output:
            notes.append("--dequantize-output has no effect: no output is quantized")
        if self._is_timed:
            notes += self._session.timing_notes
        return notes

    def _time_samples(self) -> Timing:
        """Run the samples a second time for timing, so that repeated inferences change no result."""
        sessions = self._open_timed_sessions()
        timing = self._benchmark.timing
        timing.instance_count = len(sessions)
        timing.thread_count = sessions[0].threads
        loop = SampleLoop(sessions[0], self._input_source, self._options.execution.keep_state)
        for sample in loop.iter_samples(ignore_progress):
            for session in sessions[1:]:
                session.run(sample.inputs)
            self._benchmark.time_sample(sample.index, [session.repeater() for session in sessions])
        return timing

    def _open_timed_sessions(self) -> list[Session]:
        """Return one session for each of `--jobs`. By default they divide the CPUs among them."""
        job_count = self._options.timing.jobs or 1
        if job_count <= 1:
            return [self._session]
        execution = self._options.execution
        default_threads = get_thread_setting(self._pipeline.package) or max(get_cpu_count() // job_count, 1)
        execution = replace(execution, threads=execution.threads or default_threads)
        return [open_session(self._stack, self._pipeline, execution, self._input_source.seed) for _ in range(job_count)]

    def _check_time_threshold(self, timing: Timing) -> Finding | None:
        threshold_ms = self._options.timing.threshold_time
        slowest_ms = max(timing.run_times_ms)
        if threshold_ms is None or slowest_ms <= threshold_ms:
            return None
        subject = (
            f"an inference of sample {timing.slowest_sample}" if self._input_source.sample_count > 1 else "an inference"
        )
        return Finding(Status.SLOW, f"{subject} took {slowest_ms:.3f} ms, and --threshold-time is {threshold_ms:g} ms")
