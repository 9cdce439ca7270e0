"""Loading onert's C library, and how its version decides whether known bugs are rejected."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from testdata.builders import FlatModel
from tests.harness import DATA, F32, compile_library, needs_onert, run_cli, run_cli_json

# A build that reports version 1.31.2, and otherwise forwards to the real library, on which it depends.
NEWER_BUILD = """
int nnfw_query_info_u32(void *session, int id, unsigned *value) { *value = 0x01001f02; return 0; }
"""
# The same with a correct SPLIT_V for the test's model, which it exports under the plain C name.
FIXED_BUILD = (
    NEWER_BUILD
    + """
#include <stddef.h>
static const float *input;
int nnfw_set_input(void *session, unsigned index, int type, const void *buffer, size_t size) {
  input = buffer;
  return 0;
}
int nnfw_run(void *session) { return 0; }
int nnfw_get_output(void *session, unsigned index, int *info, const void **buffer) {
  info[0] = 0; info[1] = 1; info[2] = index ? 3 : 1;
  *buffer = input + index;
  return 0;
}
"""
)
SILENT_FAILING_BUILD = """
#include <string.h>
int nnfw_run(void *session) { return 1; }
int nnfw_get_last_error_message(void *session, char *buffer, size_t size) {
  strncpy(buffer, "the NPU is offline", size);
  return 0;
}
"""


def build_onert_variant(source):
    """Return the environment that selects a library in which `source` overrides functions of the real one."""
    real_library = Path(os.environ["ONERT_LIBRARY"])
    library = compile_library(source, "-Wl,--no-as-needed", real_library, f"-Wl,-rpath,{real_library.parent}")
    return {"ONERT_LIBRARY": library.name}


def build_split_model():
    model = FlatModel()
    sizes = model.add_constant("sizes", np.int32([1, 3]))
    operands = [model.add_input("x", F32, [4]), sizes, model.add_constant("axis", np.int32(0))]
    outputs = [model.add_tensor("head", F32, [1]), model.add_tensor("tail", F32, [3])]
    return model.save_model("split.tflite", *model.add_operator("SPLIT_V", operands, outputs, "SplitV", numSplits=2))


@pytest.mark.parametrize("library", ["", "absent.so", "."])
def test_missing_library_error_says_how_to_get_one(library):
    environment = {"ONERT_LIBRARY": library, "LD_LIBRARY_PATH": ""}
    message = run_cli(DATA / "convnet_circle", "--engine", "onert", env=environment, code=3)
    assert "cannot load onert's C library" in message
    assert "--python-version 3.12 --target DIR onert" in message


@pytest.mark.parametrize(("source", "expected"), [("int other;", "is not onert's"), (NEWER_BUILD, "is too old")])
def test_library_without_the_required_functions_is_rejected(source, expected):
    environment = {"ONERT_LIBRARY": str(compile_library(source))}
    assert expected in run_cli(DATA / "convnet_circle", "--engine", "onert", env=environment, code=3)


@needs_onert
def test_library_is_found_on_the_system_path():
    shutil.copytree(Path(os.environ["ONERT_LIBRARY"]).parent, "lib")
    environment = {"ONERT_LIBRARY": "", "LD_LIBRARY_PATH": "lib", "BACKENDS": "cpu;ruy"}
    result = run_cli_json(DATA / "convnet_circle", "--engine", "onert", env=environment)
    assert (result["engine_version"], result["backends"]) == ("1.30.0", ["cpu", "ruy"])


@needs_onert
def test_known_bug_is_rejected_in_run_and_reported_by_diff_and_reduce():
    model = build_split_model()
    assert "SPLIT_V #0" in run_cli(model, "--engine", "onert", code=3)
    assert "SPLIT_V #0" in run_cli("diff", model, model, "--engine", "onert", code=3)
    engines = ["--engine", "litert", "--engine", "onert"]
    assert run_cli_json("diff", model, *engines, code=1)["culprit"]["operators"][0]["type"] == "SPLIT_V"
    assert "mismatch" in run_cli("reduce", model, *engines)


@needs_onert
def test_newer_build_runs_with_a_note_and_diff_shows_whether_it_is_fixed():
    model = build_split_model()
    engines = ["--engine", "litert", "--engine", "onert"]
    unfixed = build_onert_variant(NEWER_BUILD)
    result = run_cli_json(model, "--engine", "onert", env=unfixed)
    assert result["engine_version"] == "1.31.2"
    assert "SPLIT_V #0" in result["notes"][0]
    assert run_cli_json("diff", model, *engines, env=unfixed, code=1)["status"] == "mismatch"
    assert run_cli_json("diff", model, *engines, env=build_onert_variant(FIXED_BUILD))["status"] == "pass"


@needs_onert
def test_error_message_comes_from_the_api_if_the_build_prints_none():
    environment = build_onert_variant(SILENT_FAILING_BUILD)
    assert "the NPU is offline" in run_cli(DATA / "convnet_circle", "--engine", "onert", env=environment, code=3)
