"""The rules in onert_bugs.py against the operator sweep: no bug is missed, and no rule is unfounded."""

import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from nnpkg_run import Error, Session
from nnpkg_run.engines import onert
from nnpkg_run.engines.onert_bugs import LAST_AFFECTED_VERSION, RULES, find_matching_rules
from tests.engines.onert_operator_cases import CASES
from tests.harness import needs_onert, run_cli

pytestmark = needs_onert
CASE_TIMEOUT_SECONDS = 20
PROCESS_COUNT = 2
# A fork of pytest's own process would inherit onert's global thread pool without its threads, and deadlock.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(
    [__name__, "tests.engines.onert_operator_cases", "ai_edge_litert.interpreter", "nnpkg_run.engines.onert", "pytest"]
)


@dataclass
class Outcome:
    status: str  # equal, error, rejected, mismatch or crash
    rule_names: frozenset = frozenset()


def is_equal(actual, expected, tolerance):
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if expected.dtype.kind == "f":
        return np.allclose(actual, expected, rtol=1e-4, atol=tolerance + 1e-4, equal_nan=True)
    return bool((abs(actual.astype(np.int64) - expected) <= tolerance).all())


def run_case(case, allow_known_bugs):
    model = case.build_model()
    with patch.object(onert, "find_known_bug", wraps=onert.find_known_bug) as find_known_bug:
        try:
            session = Session(model.content, engine="onert", threads=1, allow_known_bugs=allow_known_bugs)
            # A first run on other values exposes a kernel that caches an input.
            session.run([np.flip(x).copy() if x.dtype.kind == "f" and x.ndim else x for x in model.inputs])
            outputs = session.run(model.inputs).arrays
        except Error:
            rule_names = frozenset(rule.name for _, rule in find_matching_rules(*find_known_bug.call_args.args))
            return Outcome("rejected" if rule_names and not allow_known_bugs else "error", rule_names)
    matches = [is_equal(*pair, model.tolerance) for pair in zip(outputs, model.expected, strict=True)]
    return Outcome("equal" if all(matches) else "mismatch")


def run_cases(indices, allow_known_bugs, sender):
    """Send the outcome of each case. A crash, or the alarm after a timeout, ends the process."""
    for index in indices:
        signal.alarm(CASE_TIMEOUT_SECONDS)
        sender.send(run_case(CASES[index], allow_known_bugs))


def collect_outcomes(indices, allow_known_bugs):
    """Run the cases in one new process, and return their outcomes by index, up to the first crash."""
    receiver, sender = FORK_SERVER.Pipe(duplex=False)
    process = FORK_SERVER.Process(target=run_cases, args=(indices, allow_known_bugs, sender))
    process.start()
    sender.close()
    outcomes = {}
    with receiver, suppress(EOFError):
        for index in indices:
            outcomes[index] = Outcome("crash")
            outcomes[index] = receiver.recv()
    process.join()
    assert process.exitcode <= 0, f"a Python exception in {CASES[index].name}"
    return outcomes


def triggers_bug(index):
    return collect_outcomes([index], allow_known_bugs=True)[index].status in ("mismatch", "crash")


def find_case(name):
    return next(case for case in CASES if case.name == name)


@pytest.fixture(scope="module", autouse=True)
def require_affected_version():
    if onert.load_library().version > LAST_AFFECTED_VERSION:
        pytest.skip("the rules do not apply to this version of onert")


@pytest.fixture(scope="module")
def outcomes():
    """The outcome of each case with the rules applied, by its index in CASES."""
    batches = [range(start, len(CASES), PROCESS_COUNT) for start in range(PROCESS_COUNT)]
    with ThreadPoolExecutor(PROCESS_COUNT) as executor:
        results = executor.map(partial(collect_outcomes, allow_known_bugs=False), batches)
        return {index: outcome for result in results for index, outcome in result.items()}


def test_each_case_is_rejected_or_fails_cleanly_or_equals_litert(outcomes):
    assert [CASES[index].name for index, outcome in outcomes.items() if outcome.status in ("mismatch", "crash")] == []
    assert sum(outcome.status == "equal" for outcome in outcomes.values()) > len(CASES) / 2


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_each_rule_has_a_case_that_onert_miscomputes(rule, outcomes):
    assert any(triggers_bug(index) for index, outcome in outcomes.items() if outcome.rule_names == {rule.name})


@pytest.mark.parametrize(
    "name",
    [
        "keep_num_dims RESHAPE 2",
        "keep_num_dims TANH+MUL+SOFTMAX+RESHAPE -1",
        "keep_num_dims ADD 1",
        "keep_num_dims FULLY_CONNECTED 2",
        "FULLY_CONNECTED tflite (3,8) const(5,8) - keepNumDims=True: float32",
        "MAXIMUM tflite (1,3,2,3,4) (4,): float32",
        "MEAN tflite (2,3,4) [-1] keepDims=False: dynamic-computed",
        "L2_NORMALIZATION tflite (3,8): uint8",
        "quantized_cast",
        "residual 1",
    ],
)
def test_a_correctly_computed_model_is_not_rejected(name, outcomes):
    assert {outcome.status for index, outcome in outcomes.items() if CASES[index].name == name} == {"equal"}


def test_run_rejects_a_miscomputed_model_and_diff_shows_the_mismatch():
    Path("m.tflite").write_bytes(find_case("requantization float32 int8").build_model().content)
    assert "computes QUANTIZE #0 of m.tflite incorrectly" in run_cli("m.tflite", "--engine", "onert", code=3)
    assert "FAIL (mismatch)" in run_cli("diff", "m.tflite", "--engine", "litert", "--engine", "onert", code=1)


def test_run_rejects_a_model_that_would_crash():
    Path("m.tflite").write_bytes(find_case("UnknownOperator tflite (2,3,4): float32").build_model().content)
    assert "crashes on UnknownOperator #0 of m.tflite" in run_cli("m.tflite", "--engine", "onert", code=3)
