"""Helpers for all tests: run the command line, run an engine directly, and build tiny models.

Each `build_*_model` function saves its model to a file, by default in the working directory, and returns the path.
"""

import json
import os
import shutil
import subprocess
import sys
import time
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest

from testdata.builders import FlatModel, build_onnx_graph, save_onnx_model

ROOT = Path(__file__).parent.parent
DATA = ROOT / "testdata"
COMMAND = [sys.executable, "-m", "nnpkg_run"]
F32 = np.float32
needs_onert = pytest.mark.skipif(not os.environ.get("ONERT_LIBRARY"), reason="ONERT_LIBRARY is not set")
ONERT = pytest.param("onert", marks=needs_onert)
_MIN_ERROR_EXIT_CODE = 2  # 0 and 1 are results: pass and fail
_INTERNAL_ERROR_EXIT_CODE = 4


def run_cli(*arguments, code=0, env=None, command=COMMAND, **subprocess_options):
    """Run `command` with `arguments`, and assert that its exit code is `code`. `code=None` accepts 0 and 1.

    Return stdout. For an error exit code, return stderr instead, unless an argument "-" sends the report to stdout.
    `env` holds variables to add to the environment.
    """
    process = subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=120,
        **subprocess_options,
    )
    output = process.stdout + process.stderr
    expected_codes = (0, 1) if code is None else (code,)
    assert process.returncode in expected_codes, output
    assert "Traceback" not in process.stderr
    if code != _INTERNAL_ERROR_EXIT_CODE:
        assert "internal error" not in output
    if process.returncode < _MIN_ERROR_EXIT_CODE:
        assert process.stderr == ""
        return process.stdout
    return process.stdout if "-" in arguments else process.stderr


def run_cli_json(*arguments, **run_cli_options):
    """Call `run_cli` with `--json -` added, and return the parsed report."""
    return json.loads(run_cli(*arguments, "--json", "-", **run_cli_options))


def compile_library(source, *linker_arguments):
    """Compile C `source` into a shared library in the working directory, and return its absolute path."""
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    path = Path(f"lib{zlib.crc32(source.encode())}.so").absolute()
    command = ["cc", "-shared", "-fPIC", "-o", path, "-x", "c", "-", "-x", "none", *linker_arguments]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def read_hdf5_values(path, group="value"):
    """Return the datasets of an HDF5 `group` in numeric order, read with h5py alone."""
    with h5py.File(path) as file:
        return [file[group][str(index)][()] for index in range(len(file[group]))]


def run_bare_onnxruntime(path, *inputs):
    """Return the outputs of the model at `path`, computed by onnxruntime without nnpkg_run."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return session.run(None, {info.name: array for info, array in zip(session.get_inputs(), inputs)})


def run_bare_litert(path, *inputs):
    """Return the outputs of the model at `path`, computed by LiteRT without nnpkg_run."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    for details, array in zip(interpreter.get_input_details(), inputs):
        interpreter.resize_tensor_input(details["index"], array.shape)
    interpreter.allocate_tensors()
    for details, array in zip(interpreter.get_input_details(), inputs):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def build_unary_model(op="Identity", dtype=F32, shape=(2, 3), path="m.onnx", **attributes):
    """Save an ONNX model that computes y = op(x)."""
    return save_onnx_model(path, {"x": (dtype, shape)}, {"y": (dtype, shape)}, [(op, "x", "y", attributes)])


def build_sum_and_difference_model(path="m.onnx", shape=(2, 3)):
    """Save an ONNX model that computes sum = a + b and difference = a - b."""
    tensor = (F32, shape)
    nodes = [("Add", "a,b", "sum"), ("Sub", "a,b", "difference")]
    return save_onnx_model(path, {"a": tensor, "b": tensor}, {"sum": tensor, "difference": tensor}, nodes)


def build_image_identity_model(shape=(1, 3, 4, 5), path="m.onnx"):
    """Save an ONNX model that computes y = x with a 1x1 MaxPool, so that its layout is inferred as NCHW."""
    return build_unary_model("MaxPool", shape=shape, path=path, kernel_shape=[1, 1])


def build_flat_identity_model(dtype=F32, shape=(2, 3), *quantization, format="tflite", path=None):
    """Save a tflite or circle model that computes y = x. `quantization` is the scale, zero point and axis of both."""
    model = FlatModel(format)
    x = model.add_input("x", dtype, shape, *quantization)
    y = model.add_tensor("y", dtype, shape, *quantization)
    model.add_operator("RESHAPE", [x, model.add_constant("shape", np.int32(shape))], y)
    return model.save_model(path or f"m.{format}", y)


def build_infinite_loop_model(path="endless.onnx"):
    """Save an ONNX model whose inference never returns from native code."""
    body = build_onnx_graph(
        {"iteration": (np.int64, []), "condition": (bool, []), "value": (F32, [1])},
        {"next_condition": (bool, []), "next_value": (F32, [1])},
        [("Identity", "condition", "next_condition"), ("Neg", "value", "next_value")],
    )
    nodes = [("Loop", ",true,x", "y", {"body": body})]
    return save_onnx_model(path, {"x": (F32, [1])}, {"y": (F32, [1])}, nodes, {"true": np.array(True)})


def build_crashing_model(path="crashing.tflite"):
    """Save a tflite model on which LiteRT aborts: a quantized ADD with a ratio of scales that it cannot represent."""
    model = FlatModel()
    x = model.add_input("x", np.int16, [4], 1.0)
    y = model.add_tensor("y", np.int16, [4], 1e-12)
    model.add_operator("ADD", [x, x], y, "Add", potScaleInt16=False)
    return model.save_model(path, y)


def list_temporary_files(directory="."):
    """Return the names of the temporary files that nnpkg_run has left anywhere under `directory`."""
    return [path.name for path in Path(directory).rglob(".nnpkg_run-*")]


def add_resource_handle(subgraph):
    """Add a VAR_HANDLE for the resource variable "v" to `subgraph`, and return the handle tensor."""
    handle = subgraph.add_tensor("h", F32, [])
    subgraph.graph.tensors[handle].type = subgraph.get_schema_class("TensorType").RESOURCE
    return subgraph.add_operator("VAR_HANDLE", [], handle, "VarHandle", sharedName="v")


def build_accumulator_model(state_type):
    """Save a tflite model whose output is the sum of all its inputs so far, and return its path.

    `state_type` is "variable" to hold the sum in an RNN's variable tensor, or "resource" for a resource variable.
    """
    model = FlatModel()
    x = model.add_input("x", F32, [1, 1])
    y = model.add_tensor("y", F32, [1, 1])
    if state_type == "variable":
        one = model.add_constant("one", F32([[1]]))
        state = model.add_tensor("state", F32, [1, 1], isVariable=True)
        bias = model.add_constant("bias", F32([0]))
        model.add_operator("RNN", [x, one, one, bias, state], y, "RNN")
        return model.save_model("m.tflite", y)
    initializer = FlatModel()
    initializer.model = model.model
    model.model.subgraphs = [model.graph, initializer.graph]
    handle = add_resource_handle(model)
    initializer_handle = add_resource_handle(initializer)
    initializer.add_operator("ASSIGN_VARIABLE", [initializer_handle, initializer.add_constant("zero", F32([[0]]))], [])
    model.add_operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    previous_sum = model.add_operator("READ_VARIABLE", [handle], model.add_tensor("old", F32, [1, 1]))
    model.add_operator("ADD", [x, previous_sum], y)
    model.add_operator("ASSIGN_VARIABLE", [handle, y], [])
    return model.save_model("m.tflite", y)


def build_two_signature_model(order=1):
    """Save a tflite model with the signatures "add" and "sub", and return its path. `order=-1` puts "sub" first.

    Both inputs of each subgraph are named "t", so only their signature names, "left" and "right", distinguish them.
    """
    first = FlatModel()
    second = FlatModel()
    second.model = first.model
    first.model.subgraphs = [first.graph, second.graph]
    first.model.signatureDefs = []
    op_types = ("ADD", "SUB")[::order]
    for subgraph_index, (subgraph, op_type) in enumerate(zip((first, second), op_types)):
        left = subgraph.add_input("t", F32, [1])
        right = subgraph.add_input("t", F32, [1])
        subgraph.graph.outputs = [subgraph.add_operator(op_type, [left, right], subgraph.add_tensor("", F32, [1]))]
        signature_inputs = [
            subgraph.create_table("TensorMap", name="right", tensorIndex=right),
            subgraph.create_table("TensorMap", name="left", tensorIndex=left),
        ]
        signature = subgraph.create_table(
            "SignatureDef",
            signatureKey=op_type.lower(),
            subgraphIndex=subgraph_index,
            inputs=signature_inputs,
            outputs=[],
        )
        first.model.signatureDefs.append(signature)
    return first.save_model("m.tflite")


def wait_until(condition):
    """Wait until `condition()` is true, and fail after 30 seconds."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
