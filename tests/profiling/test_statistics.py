"""The statistics of a benchmark and their report, on known run times."""

import statistics
from itertools import accumulate

import numpy as np
import pytest

from nnpkg_run.options.groups import TimingOptions
from nnpkg_run.profiling import benchmark
from nnpkg_run.report import timing as timing_report

RUN_TIMES_MS = [4, 1, 16, 2, 64, 8]
WARMUP_MS = 100


@pytest.fixture
def timing(monkeypatch):
    """The timing of two samples with one warm-up and three runs each, on a clock that only inferences advance."""
    end_times_ms = accumulate([WARMUP_MS, *RUN_TIMES_MS[:3], WARMUP_MS, *RUN_TIMES_MS[3:]])
    clock_ms = 0

    def run_inference():
        nonlocal clock_ms
        clock_ms = next(end_times_ms)

    monkeypatch.setattr(benchmark.time, "perf_counter", lambda: clock_ms / 1000)
    timer = benchmark.Benchmark(TimingOptions(num_runs=3, warmup_runs=1))
    timer.timing.phase_times_ms = {"MODEL_LOAD": 0.5, "PREPARE": 0.25}
    for sample in range(2):
        timer.time_sample(sample, [run_inference])
    return timer.timing


def test_statistics_match_independent_formulas(timing):
    expected = {
        "mean_ms": statistics.mean(RUN_TIMES_MS),
        "geomean_ms": statistics.geometric_mean(RUN_TIMES_MS),
        "min_ms": 1,
        "max_ms": 64,
        "median_ms": np.percentile(RUN_TIMES_MS, 50),
        "p90_ms": np.percentile(RUN_TIMES_MS, 90),
        "p99_ms": np.percentile(RUN_TIMES_MS, 99),
        "inferences_per_second": 1000 * len(RUN_TIMES_MS) / sum(RUN_TIMES_MS),
    }
    actual = timing.compute_statistics()
    assert {key: actual[key] for key in expected} == pytest.approx(expected)
    assert timing.warmup_times_ms == pytest.approx([WARMUP_MS, WARMUP_MS])
    assert timing.slowest_sample == 1


def test_text_and_csv_show_each_statistic_under_its_label(timing, tmp_path):
    lines = timing_report.format_timing(timing, verbose=False)
    text = " ".join(word for line in lines for word in line.split())
    assert "MODEL_LOAD takes 0.500 ms PREPARE takes 0.250 ms EXECUTE takes 15.833 ms" in text
    assert "- MEAN : 15.833 ms - MAX : 64.000 ms - MIN : 1.000 ms - GEOMEAN : 6.350 ms" in text
    assert "median 6.000 ms, p90 40.000 ms, p99 61.600 ms" in text
    csv_path = tmp_path / "timing.csv"
    timing_report.write_csv(csv_path, timing, "m", "cpu")
    assert "\nm,cpu,0.500,0.250,1.000,64.000,15.833," in csv_path.read_text()
