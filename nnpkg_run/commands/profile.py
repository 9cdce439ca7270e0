"""The `profile` command: time a whole inference and each operator, of one model or of two side by side."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from ..errors import ModelError, UsageError
from ..execution.input_reader import InputReader
from ..execution.input_source import InputDescription, open_input_source
from ..execution.model_pair import ModelPair, assign_engines
from ..execution.sample_loop import Runner, SampleLoop
from ..execution.setup import describe_session, open_pipeline, open_session
from ..generation.generator import InputGenerator
from ..options.commands import ProfileOptions
from ..profiling.benchmark import time_in_rounds
from ..profiling.operator_times import OperatorTime, OperatorTimes, measure_operator_times
from ..session.session import Session
from ..system.worker_pool import Progress, ignore_progress
from ..tensor.tensors import Tensors


@dataclass(frozen=True)
class Profile:
    description: dict[str, Any]  # see describe_session
    round_times_ms: list[float]  # the median time of a whole inference in each round, with no profiler attached
    operator_times: OperatorTimes | None

    @property
    def total_ms(self) -> float:
        return median(self.round_times_ms)

    @property
    def times(self) -> list[OperatorTime]:
        """The slowest first. Empty if the operators could not be timed."""
        return self.operator_times.times if self.operator_times else []

    def get_fraction(self, ms: float) -> float:
        """Return `ms` as a fraction of the sum of all operators' times."""
        sum_ms = self.operator_times.sum_ms if self.operator_times else 0
        return ms / (sum_ms or 1)

    def sum_times_by_type(self) -> dict[str, float]:
        """Return the milliseconds of each operator type, the slowest first."""
        totals: dict[str, float] = defaultdict(float)
        for time in self.times:
            totals[time.operator.type] += time.ms
        return dict(sorted(totals.items(), key=lambda item: -item[1]))


@dataclass(frozen=True)
class ProfileResult:
    profiles: list[Profile]
    inputs: list[InputDescription]
    notes: list[str]

    @property
    def ratios(self) -> list[float]:
        """The second model's time divided by the first one's, in each round."""
        rounds = zip(self.profiles[0].round_times_ms, self.profiles[-1].round_times_ms)
        return [target_ms / reference_ms for reference_ms, target_ms in rounds]


def profile(options: ProfileOptions, progress: Progress) -> ProfileResult:
    if len(options.paths) > 2 or len(options.execution.engine) > 2:
        raise UsageError("profile takes one model or two, and one --engine or two")
    if options.execution.keep_state or options.generation.samples:
        raise UsageError("profile times one sample, so it takes neither --samples nor --keep-state")
    with ExitStack() as stack:
        return _Profiler(options, stack).measure_models(progress)


def _open_sessions(options: ProfileOptions, stack: ExitStack) -> list[Session]:
    """Return a session for each model, or two for one model on two engines."""
    requested_engines = options.execution.engine
    models = options.paths * 2 if len(requested_engines) > len(options.paths) else options.paths
    pipelines = [open_pipeline(stack, model, options.model) for model in models]
    for pipeline in pipelines:
        if len(pipeline.graphs) > 1:
            raise UsageError(f"{pipeline.package.path} chains several models", "profile one of its model files")
    sessions = []
    for pipeline, engine in zip(pipelines, assign_engines(requested_engines, pipelines)):
        execution = replace(options.execution, engine=(engine,) if engine else ())
        sessions.append(open_session(stack, pipeline, execution, options.generation.seed_or_default))
    return sessions


class _Profiler:
    def __init__(self, options: ProfileOptions, stack: ExitStack) -> None:
        self._options = options
        self._stack = stack
        self._sessions = _open_sessions(options, stack)
        self._input_descriptions: list[InputDescription] = []
        self._notes: list[str] = []

    def measure_models(self, progress: Progress) -> ProfileResult:
        inputs_by_session = self._run_first_inferences()
        times_by_session = time_in_rounds([session.repeater() for session in self._sessions])
        profiles = []
        for session, inputs, round_times in zip(self._sessions, inputs_by_session, times_by_session):
            self._notes += [*session.pipeline.layout_notes, *session.notes, *session.timing_notes]
            operator_times = self._measure_operators(session, inputs, median(round_times), progress)
            profiles.append(Profile(describe_session(session), round_times, operator_times))
        return ProfileResult(profiles, self._input_descriptions, list(dict.fromkeys(self._notes)))

    def _measure_operators(
        self, session: Session, inputs: Tensors, total_ms: float, progress: Progress
    ) -> OperatorTimes | None:
        """Return None if that fails for one of two models, whose total times can still be compared."""
        try:
            return measure_operator_times(session, inputs, total_ms, progress)
        except ModelError as error:
            if len(self._sessions) == 1:
                raise
            self._notes.append(f"the operators of {session.pipeline.package.path} could not be timed: {error.message}")
            return None

    def _run_first_inferences(self) -> list[Tensors]:
        """Run each session once, and return each one's inputs. Two models get the same values if they can."""
        pair = self._match_models() if len(self._sessions) == 2 else None
        if pair is None:
            return [self._run_first_sample(session, InputGenerator(session.pipeline)) for session in self._sessions]
        reference, target = pair.create_runners(self._sessions[0], self._sessions[1])
        generator = InputGenerator(reference.session.pipeline, pair.inputs, pair.get_target_constraints)
        shared_inputs = self._run_first_sample(reference, generator, keeps_real_values=True)
        target.run(shared_inputs)
        return [reference.convert_inputs(shared_inputs), target.convert_inputs(shared_inputs)]

    def _match_models(self) -> ModelPair | None:
        reference, target = (session.pipeline for session in self._sessions)
        try:
            return ModelPair(reference, target, {}, self._options.inputs.rounding, self._options.model.assumed_layout)
        except UsageError:
            self._notes.append("the two models take different inputs, so each has its own")
            return None

    def _run_first_sample(self, runner: Runner, generator: InputGenerator, keeps_real_values: bool = False) -> Tensors:
        """Run the first generated or loaded sample, and return its inputs."""
        options = self._options
        reader = InputReader(options.inputs, options.model, self._stack, keeps_real_values=keeps_real_values)
        source = open_input_source(generator, options.generation, reader)
        sample = next(SampleLoop(runner, source, keep_state=False).iter_samples(ignore_progress))
        self._input_descriptions += sample.candidate.describe_inputs()
        self._notes += reader.notes
        if source.sample_count > 1:
            self._notes.append(f"only the first of the {source.sample_count} samples is timed")
        return sample.inputs
