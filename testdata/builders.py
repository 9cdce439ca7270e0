"""Builders of small ONNX, tflite and circle models and packages, and numpy reference implementations of operators."""

import json
from pathlib import Path

import flatbuffers
import h5py
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as tflite
from circle_schema import circle
from onnx import helper, numpy_helper

_CUSTOM_OPERATOR_CODE = 32  # BuiltinOperator.CUSTOM
_MAX_DEPRECATED_OPERATOR_CODE = 127  # the deprecated field is an int8


def save_onnx_model(path, inputs, outputs, nodes, constants=None, opset=21, **save_options):
    """Save the graph that `build_onnx_graph` builds as a model, and return its path. `save_options` go to onnx.save."""
    graph = build_onnx_graph(inputs, outputs, nodes, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    onnx.save(model, path, **save_options)
    return Path(path)


def build_onnx_graph(inputs, outputs, nodes, constants=None):
    """Return a GraphProto.

    `inputs` and `outputs` map names to (dtype, shape), and `constants` maps names to arrays. Each of `nodes` is
    (op_type, input_names, output_names) or (op_type, input_names, output_names, attributes), with the names separated
    by commas. A node is named after its type and index, as in "relu0".
    """
    node_protos = [_make_node(index, *node) for index, node in enumerate(nodes)]
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    return helper.make_graph(node_protos, "graph", _make_value_infos(inputs), _make_value_infos(outputs), initializers)


def _make_node(index, op_type, input_names, output_names, attributes=None):
    inputs = input_names.split(",") if input_names else []
    return helper.make_node(op_type, inputs, output_names.split(","), f"{op_type.lower()}{index}", **(attributes or {}))


def _make_value_infos(tensors):
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (dtype, shape) in tensors.items()
    ]


def add_extra_domains(path):
    """Add the ai.onnx.ml and com.microsoft operator sets to the ONNX model at `path`, and return `path`."""
    model = onnx.load(path)
    model.opset_import.extend([helper.make_opsetid("ai.onnx.ml", 3), helper.make_opsetid("com.microsoft", 1)])
    onnx.save(model, path)
    return Path(path)


class FlatModel:
    """Builds a FlatBuffers model, tflite or circle, with one subgraph, through the schema's generated object API.

    A tensor is identified by its index in the subgraph, which is what `add_tensor`, `add_input` and `add_constant`
    return.
    """

    def __init__(self, format="tflite"):
        self.format = format
        self.graph = self.create_table("SubGraph", tensors=[], operators=[], inputs=[], outputs=[])
        self.model = self.create_table(
            "Model",
            version=3 if format == "tflite" else 0,
            operatorCodes=[],
            subgraphs=[self.graph],
            buffers=[self.create_table("Buffer")],  # buffer 0 is empty by convention
        )

    def get_schema_class(self, name, suffix=""):
        """Return the generated class of the table or enum `name`. With `suffix="T"`, return its object API class."""
        module = tflite if self.format == "tflite" else getattr(circle, name)
        return getattr(module, name + suffix)

    def create_table(self, table_name, **fields):
        table = self.get_schema_class(table_name, "T")()
        for name, value in fields.items():
            assert hasattr(table, name), f"{table_name} has no field {name}"
            setattr(table, name, value)
        return table

    def add_tensor(self, name, dtype, shape, scale=None, zero_point=0, axis=0, **fields):
        """Add a tensor, which is quantized if `scale` is given. A size of -1 in `shape` is dynamic, and stored as 1."""
        dtype_name = np.dtype(dtype).name
        type_name = "STRING" if dtype_name == "object" else dtype_name.upper()
        tensor_type = getattr(self.get_schema_class("TensorType"), type_name)
        tensor = self.create_table("Tensor", name=name, type=tensor_type, **fields)
        tensor.shape = [abs(size) for size in shape]
        tensor.shapeSignature = list(shape) if -1 in shape else None
        if scale is not None:
            scales = np.atleast_1d(scale).astype(np.float32)
            zero_points = np.broadcast_to(zero_point, scales.shape).astype(np.int64)
            tensor.quantization = self.create_table(
                "QuantizationParameters", scale=scales, zeroPoint=zero_points, quantizedDimension=axis
            )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def add_input(self, *args, **kwargs):
        """Add a tensor as `add_tensor` does, and make it an input of the subgraph."""
        tensor_index = self.add_tensor(*args, **kwargs)
        self.graph.inputs.append(tensor_index)
        return tensor_index

    def add_constant(self, name, values, *quantization):
        """Add a tensor that holds `values`. `quantization` is the scale, zero point and axis, as for `add_tensor`."""
        values = np.asarray(values)
        buffer_index = len(self.model.buffers)
        self.model.buffers.append(self.create_table("Buffer", data=np.frombuffer(values.tobytes(), np.uint8)))
        return self.add_tensor(name, values.dtype, values.shape, *quantization, buffer=buffer_index)

    def add_operator(self, op_type, inputs, outputs, options=None, **option_fields):
        """Add an operator, and return `outputs`, which is a tensor index or a list of them.

        For a builtin operator, `options` names the options table without its suffix ("Conv2D" for Conv2DOptions), and
        `option_fields` fill it. Any other `op_type` is a custom operator, whose `options` are bytes.
        """
        operator = self.create_table(
            "Operator",
            opcodeIndex=self._add_operator_code(op_type),
            inputs=inputs,
            outputs=outputs if isinstance(outputs, list) else [outputs],
        )
        if isinstance(options, str):
            table_name = f"{options}Options"
            operator.builtinOptionsType = getattr(self.get_schema_class("BuiltinOptions"), table_name)
            operator.builtinOptions = self.create_table(table_name, **option_fields)
        elif options:
            operator.customOptions = np.frombuffer(options, np.uint8)
        self.graph.operators.append(operator)
        return outputs

    def _add_operator_code(self, op_type):
        """Append an entry for `op_type` to the model's operator codes, and return its index."""
        builtin_operators = self.get_schema_class("BuiltinOperator")
        builtin_code = getattr(builtin_operators, op_type, _CUSTOM_OPERATOR_CODE)
        operator_code = self.create_table(
            "OperatorCode",
            builtinCode=builtin_code,
            deprecatedBuiltinCode=min(builtin_code, _MAX_DEPRECATED_OPERATOR_CODE),
            customCode=None if hasattr(builtin_operators, op_type) else op_type,
        )
        self.model.operatorCodes.append(operator_code)
        return len(self.model.operatorCodes) - 1

    def serialize_model(self):
        builder = flatbuffers.Builder()
        file_identifier = b"TFL3" if self.format == "tflite" else b"CIR0"
        builder.Finish(self.model.Pack(builder), file_identifier)
        return bytes(builder.Output())

    def save_model(self, path, *outputs):
        """Write the model to `path`, and return `path`. `outputs`, if given, become the outputs of the subgraph."""
        self.graph.outputs = list(outputs or self.graph.outputs)
        Path(path).write_bytes(self.serialize_model())
        return Path(path)


def write_package_manifest(directory, models, **extra_fields):
    """Write the MANIFEST of a package in `directory` with the model file names `models`, and return `directory`.

    Underscores in the keys of `extra_fields` become hyphens.
    """
    directory = Path(directory)
    manifest = {"major-version": "1", "minor-version": "3", "patch-version": "0", "models": models}
    manifest["model-types"] = [name.rpartition(".")[2] for name in models]
    manifest |= {key.replace("_", "-"): value for key, value in extra_fields.items()}
    (directory / "metadata").mkdir(parents=True, exist_ok=True)
    (directory / "metadata/MANIFEST").write_text(json.dumps(manifest, indent=2) + "\n")
    return directory


def write_onert_hdf5(path, *arrays, **dataset_options):
    """Write `arrays` as onert_run does, and return `path`: no names, float32 as big-endian, and bool as uint8."""
    with h5py.File(path, "w") as file:
        value_group = file.create_group("value")
        for index, array in enumerate(map(np.asarray, arrays)):
            stored_dtype = {"float32": ">f4", "bool": "u1"}.get(array.dtype.name, array.dtype)
            data = array.astype(stored_dtype)
            value_group.create_dataset(str(index), data=data, track_times=False, **dataset_options)
    return Path(path)


def compute_conv2d(x, weights, bias, mode="constant"):
    """Return the convolution of NHWC `x` with OHWI `weights`, with stride 1 and SAME padding in np.pad's `mode`."""
    pad_size = weights.shape[1] // 2
    pad_widths = [(0, 0), (pad_size, pad_size), (pad_size, pad_size), (0, 0)]
    padded = np.pad(np.asarray(x, np.float64), pad_widths, mode)
    windows = np.lib.stride_tricks.sliding_window_view(padded, weights.shape[1:3], (1, 2))
    return np.einsum("nhwcij,oijc->nhwo", windows, weights) + bias


def compute_softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)
