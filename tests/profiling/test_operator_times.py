"""The subtraction of the per-operator overhead, with simulated subgraph times."""

import pytest

import nnpkg_run
from nnpkg_run.profiling import subgraph_timer
from nnpkg_run.profiling.operator_times import TimingMethod, measure_operator_times
from nnpkg_run.system.worker_pool import ignore_progress
from testdata.builders import FlatModel
from tests.harness import F32

SUBGRAPH_TIMES_MS = [0.3, 0.1, 0.7]


def build_activation_chain():
    """Save a tflite model with one operator for each of SUBGRAPH_TIMES_MS. LiteRT has no profiler."""
    model = FlatModel()
    tensor = model.add_input("x", F32, [1, 4])
    for op_type in ("TANH", "LOGISTIC", "RELU"):
        tensor = model.add_operator(op_type, [tensor], model.add_tensor(op_type.lower(), F32, [1, 4]))
    return model.save_model("m.tflite", tensor)


@pytest.mark.parametrize(("empty_subgraph_ms", "expected_overhead_ms"), [(0.05, 0.05), (4, 0.1)])
def test_overhead_is_bounded_by_fastest_subgraph(monkeypatch, empty_subgraph_ms, expected_overhead_ms):
    simulated_times = iter([empty_subgraph_ms, *SUBGRAPH_TIMES_MS])
    monkeypatch.setattr(subgraph_timer, "measure_median_ms", lambda run_inference, budget_ms: next(simulated_times))
    with nnpkg_run.Session(build_activation_chain(), engine="litert") as session:
        inputs = session.random_inputs()
        session.run(inputs)
        result = measure_operator_times(session, inputs, total_ms=1, progress=ignore_progress)
    assert result.method is TimingMethod.SUBGRAPHS
    assert result.overhead_ms == expected_overhead_ms
    expected_times = {index: ms - expected_overhead_ms for index, ms in enumerate(SUBGRAPH_TIMES_MS)}
    assert {time.operator.index: time.ms for time in result.times} == pytest.approx(expected_times)
