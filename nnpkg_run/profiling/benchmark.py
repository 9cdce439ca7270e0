"""Measure the time and memory that it takes to load a model, prepare its engine and run inferences.

A run is one timed inference. An instance is one session of the model, passed as a function that repeats its last
inference. Several instances can run concurrently, to measure throughput.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

from ..options.groups import TimingOptions
from ..system import memory

type Inference = Callable[[], object]

PHASES = ("MODEL_LOAD", "PREPARE", "EXECUTE")  # as onert_run names them

_MIN_RUN_COUNT = 3  # the smallest count whose median ignores an outlier
_MAX_EXTRA_RUN_COUNT = 2000  # more runs would not improve the median of a fast model
_MIN_RUN_MS = 1e-6  # avoids a division by zero for a run that is shorter than the clock's resolution
_MIN_GEOMEAN_MS = 1e-9  # avoids the logarithm of zero for such a run

# `time_in_rounds` starts no optional round after _ROUNDS_BUDGET_SECONDS, so that a slow model finishes soon.
_MIN_ROUND_COUNT = 3
_MAX_ROUND_COUNT = 9
_ROUNDS_BUDGET_SECONDS = 5
_ROUND_MS = 30  # for each instance
_ROUND_WARMUP_SECONDS = 0.05  # the threads of the previous instance keep spinning for a while after its runs


@dataclass(eq=False)
class Timing:
    """The measurements of a benchmark. Times are in milliseconds, and memory sizes in kB."""

    phase_times_ms: dict[str, float] = field(default_factory=dict)  # the times of MODEL_LOAD and PREPARE
    first_run_ms: float = 0  # the first inference, including the copying of its inputs and outputs
    warmup_times_ms: list[float] = field(default_factory=list)
    run_times_ms: list[float] = field(default_factory=list)  # of all samples and instances
    slowest_sample: int = 0  # the index of the sample with the longest run
    wall_clock_ms: float = 0  # the elapsed time of all `runs`, which may overlap
    instance_count: int = 1
    thread_count: int = 1  # of each instance
    # Each memory metric's peak in each phase, and its value "before" and "after" all phases. None if not polled.
    memory: dict[str, dict[str, int]] | None = None

    def compute_statistics(self) -> dict[str, float]:
        """Return the summary statistics by their JSON keys."""
        runs = self.run_times_ms
        mean_log_ms = math.fsum(math.log(max(run_ms, _MIN_GEOMEAN_MS)) for run_ms in runs) / len(runs)
        return {
            "load_ms": self.phase_times_ms["MODEL_LOAD"],
            "prepare_ms": self.phase_times_ms["PREPARE"],
            "first_run_ms": self.first_run_ms,
            "mean_ms": math.fsum(runs) / len(runs),
            "min_ms": min(runs),
            "max_ms": max(runs),
            "geomean_ms": math.exp(mean_log_ms),
            "median_ms": _compute_quantile(runs, 0.5),
            "p90_ms": _compute_quantile(runs, 0.9),
            "p99_ms": _compute_quantile(runs, 0.99),
            "inferences_per_second": 1000 * len(runs) / self.wall_clock_ms,
        }


class Benchmark:
    """Collects measurements in `timing`."""

    def __init__(self, options: TimingOptions) -> None:
        self._options = options
        self._max_run_ms = 0.0
        self.timing = Timing()
        if options.mem_poll:
            self.timing.memory = {"before": memory.read_memory_usage()}

    @contextmanager
    def measure_phase(self, name: str) -> Iterator[None]:
        """Record the time and the peak memory of the `with` block as the phase `name`."""
        with self._poll_memory(name):
            start = time.perf_counter()
            yield
            self.timing.phase_times_ms[name] = _get_elapsed_ms(start)

    def time_sample(self, sample: int, instances: Sequence[Inference]) -> None:
        """Warm up and time `instances` concurrently. `sample` is the index of the inputs that they hold."""
        options = self._options
        timing = self.timing
        # Polling would disturb the timed runs, so memory is polled during the warm-up, which then needs a run.
        warmup_count = max(options.warmup_runs or 0, 1 if options.mem_poll else 0)
        with self._poll_memory("EXECUTE"):
            timing.warmup_times_ms += _time_concurrent_runs(instances, warmup_count)

        delay_seconds = max(options.run_delay or 0, 0) / 1e6  # the option is in microseconds
        start = time.perf_counter()
        run_times = _time_concurrent_runs(instances, options.num_runs or 1, delay_seconds)
        timing.wall_clock_ms += _get_elapsed_ms(start)
        timing.run_times_ms += run_times
        if max(run_times) > self._max_run_ms:
            self._max_run_ms = max(run_times)
            timing.slowest_sample = sample
        if timing.memory is not None:
            timing.memory["after"] = memory.read_memory_usage()

    def _poll_memory(self, phase: str) -> AbstractContextManager[None]:
        if self.timing.memory is None:
            return nullcontext()
        return memory.poll_memory_usage(self.timing.memory.setdefault(phase, {}))


def measure_median_ms(run_inference: Inference, budget_ms: float) -> float:
    """Return the median time of as many runs as fit in `budget_ms`, and of at least _MIN_RUN_COUNT."""
    run_times = _time_runs(run_inference, _MIN_RUN_COUNT)
    affordable_count = int(budget_ms / max(min(run_times), _MIN_RUN_MS))
    run_times += _time_runs(run_inference, min(affordable_count - _MIN_RUN_COUNT, _MAX_EXTRA_RUN_COUNT))
    return sorted(run_times)[len(run_times) // 2]


def time_in_rounds(instances: Sequence[Inference]) -> list[list[float]]:
    """Return, for each of `instances`, its median run time in ms in each of several rounds.

    Each round times the instances one after another, so that a change in the machine's load affects all of them.
    """
    times_by_instance: list[list[float]] = [[] for _ in instances]
    deadline = time.perf_counter() + _ROUNDS_BUDGET_SECONDS
    for round_index in range(_MAX_ROUND_COUNT):
        if round_index >= _MIN_ROUND_COUNT and time.perf_counter() >= deadline:
            break
        for round_times, run_inference in zip(times_by_instance, instances):
            warmup_end = time.perf_counter() + _ROUND_WARMUP_SECONDS
            while time.perf_counter() < warmup_end:
                run_inference()
            round_times.append(measure_median_ms(run_inference, _ROUND_MS))
    return times_by_instance


def _time_concurrent_runs(instances: Sequence[Inference], run_count: int, delay_seconds: float = 0) -> list[float]:
    """Return the times in ms of `run_count` runs of each instance. Threads suffice, since engines release the GIL."""
    if len(instances) == 1:
        return _time_runs(instances[0], run_count, delay_seconds)
    with ThreadPoolExecutor(len(instances)) as executor:
        futures = [executor.submit(_time_runs, instance, run_count, delay_seconds) for instance in instances]
        return [run_ms for future in futures for run_ms in future.result()]


def _time_runs(run_inference: Inference, run_count: int, delay_seconds: float = 0) -> list[float]:
    """Return the times in ms of `run_count` runs, with an untimed pause of `delay_seconds` between two runs."""
    read_clock = time.perf_counter  # looked up once, to keep the lookup out of the timed interval
    run_times = []
    for index in range(run_count):
        if index and delay_seconds:
            time.sleep(delay_seconds)
        start = read_clock()
        run_inference()
        run_times.append(1000 * (read_clock() - start))
    return run_times


def _get_elapsed_ms(start: float) -> float:
    return 1000 * (time.perf_counter() - start)


def _compute_quantile(values: Sequence[float], fraction: float) -> float:
    """Return the quantile at `fraction`, interpolated linearly between the two nearest of `values`."""
    sorted_values = sorted(values)
    position = fraction * (len(values) - 1)
    lower = sorted_values[math.floor(position)]
    upper = sorted_values[math.ceil(position)]
    return lower + (upper - lower) * (position % 1)
