"""The sample loop retries with other generated inputs when the engine rejects a sample."""

from contextlib import ExitStack

import h5py
import numpy as np

from nnpkg_run import InferenceError, Session
from nnpkg_run.execution.input_reader import InputReader
from nnpkg_run.execution.input_source import open_input_source
from nnpkg_run.execution.sample_loop import SampleLoop
from nnpkg_run.generation.generator import InputGenerator
from nnpkg_run.options.groups import GenerationOptions, InputOptions, ModelOptions
from nnpkg_run.system.worker_pool import ignore_progress
from testdata.builders import save_onnx_model
from tests.harness import F32, build_accumulator_model, build_unary_model, run_cli, run_cli_json


class FailOnceSession(Session):
    """A session whose first inference raises InferenceError, after it has updated the model's state."""

    has_failed = False

    def run(self, inputs):
        outputs = super().run(inputs)
        if not self.has_failed:
            self.has_failed = True
            raise InferenceError("invalid inputs")
        return outputs


def test_failed_attempt_resets_model_state():
    session = FailOnceSession(build_accumulator_model("variable"), keep_state=True)
    reader = InputReader(InputOptions(), ModelOptions(), ExitStack())
    source = open_input_source(InputGenerator(session.pipeline), GenerationOptions(), reader)
    loop = SampleLoop(session, source, keep_state=True)
    (sample,) = loop.iter_samples(ignore_progress)
    assert len(loop.failed_attempts) == 1
    assert sample.outputs[0].item() == sample.inputs[0].item()  # the sum does not include the failed attempt's input


def test_keep_state_uses_same_shapes_for_all_samples():
    run_cli(build_unary_model(shape=["n", "m"]), "--keep-state", "--samples", 3, "-d", "out.h5")
    with h5py.File("out.h5") as file:
        shapes = {file[f"value/{sample_index}/0"].shape for sample_index in range(3)}
    assert len(shapes) == 1


def test_keep_state_disables_retries_after_first_sample():
    # A negative x makes the index -2, which is out of bounds.
    nodes = [("Sign", "x", "sign"), ("Sub", "sign,one", "index"), ("Gather", "table,index", "y")]
    constants = {"one": np.int64(1), "table": F32([1])}
    save_onnx_model("m.onnx", {"x": (np.int64, [50])}, {"y": (F32, None)}, nodes, constants)
    assert run_cli_json("m.onnx", "--samples", 2)["failed_tries"]
    assert "(sample 1)" in run_cli("m.onnx", "--samples", 2, "--keep-state", code=3)
