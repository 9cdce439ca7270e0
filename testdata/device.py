"""Simulates the program that runs a model on a device: device.py MODEL INPUTS OUTPUTS [TYPE].

It reads the raw files INPUTS.0, INPUTS.1, ... and writes OUTPUTS.0, OUTPUTS.1, ... The model's input shapes must be
static. If TYPE names an ONNX operator type, it computes the operators of that type incorrectly.
"""

import os
import sys

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def inject_fault(model_path, op_type):
    """Return the serialized ONNX model with a Softsign inserted after every node of `op_type`."""
    import onnx

    model = onnx.load(model_path)
    for index, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type == op_type:
            output_name = node.output[0]
            node.output[0] = f"{output_name} before"
            model.graph.node.insert(index + 1, onnx.helper.make_node("Softsign", [node.output[0]], [output_name]))
    return model.SerializeToString()


def run_onnx(model_path, input_prefix, faulty_op_type):
    import onnxruntime

    model = inject_fault(model_path, faulty_op_type) if faulty_op_type else model_path
    session = onnxruntime.InferenceSession(model)
    inputs = {}
    for index, info in enumerate(session.get_inputs()):
        dtype = info.type.removeprefix("tensor(").removesuffix(")").replace("float", "float32")
        shape = [size if isinstance(size, int) else -1 for size in info.shape]
        inputs[info.name] = np.fromfile(f"{input_prefix}.{index}", dtype).reshape(shape)
    return session.run(None, inputs)


def run_tflite(model_path, input_prefix):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path)
    interpreter.allocate_tensors()
    for index, details in enumerate(interpreter.get_input_details()):
        array = np.fromfile(f"{input_prefix}.{index}", details["dtype"]).reshape(details["shape"])
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def main(model_path, input_prefix, output_prefix, faulty_op_type=None):
    if model_path.endswith(".onnx"):
        outputs = run_onnx(model_path, input_prefix, faulty_op_type)
    else:
        outputs = run_tflite(model_path, input_prefix)
    for index, array in enumerate(outputs):
        array.tofile(f"{output_prefix}.{index}")


if __name__ == "__main__":
    main(*sys.argv[1:])
