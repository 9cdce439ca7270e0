"""Injecting one fault into a real network: in the weights of an operator, or in the scale of its output."""

from pathlib import Path
from typing import NamedTuple

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as tflite
from onnx import numpy_helper

from nnpkg_run.model.reader import read_graph

FAULT_KINDS = ("flipped kernel", "dropped bias", "swapped channels", "zeroed channels", "wrong gain")
_WRONG_GAIN = 0.8
_FAULTY_CHANNEL_DIVISOR = 8  # an eighth of the channels are swapped or zeroed


class Fault(NamedTuple):
    description: str
    operator_index: int
    model_bytes: bytes  # a copy of the model with this fault


class _WeightAxes(NamedTuple):
    output_channel: int
    spatial: tuple[int, ...] = ()


class _OperandIndices(NamedTuple):
    weights: int
    weight_zero_point: int | None
    bias: int | None


# The operators that faults are injected into.
_WEIGHT_AXES = {
    "CONV_2D": _WeightAxes(0, (1, 2)),
    "DEPTHWISE_CONV_2D": _WeightAxes(3, (1, 2)),
    **dict.fromkeys(["Conv", "QLinearConv", "ConvInteger"], _WeightAxes(0, (2, 3))),
    **dict.fromkeys(["FULLY_CONNECTED", "Gemm", "QGemm"], _WeightAxes(0)),
    **dict.fromkeys(["MatMul", "QLinearMatMul", "MatMulInteger"], _WeightAxes(1)),
}
_DEFAULT_OPERAND_INDICES = _OperandIndices(1, None, 2)
_OPERAND_INDICES = {
    "QLinearConv": _OperandIndices(3, 5, 8),
    "QLinearMatMul": _OperandIndices(3, 5, None),
    "QGemm": _OperandIndices(3, 5, 6),
    **dict.fromkeys(["ConvInteger", "MatMulInteger"], _OperandIndices(1, 3, None)),
}


def plant(path: Path, each: int, seed: int = 0):
    """Yield faulty copies of the model at `path` as `Fault`s: up to `each` for every one of FAULT_KINDS."""
    graph = read_graph(path)
    rng = np.random.default_rng(seed)
    for kind in FAULT_KINDS:
        fault_count = 0
        for node in _shuffle_weighted_nodes(graph, rng):
            if fault_count == each:
                break
            tensor, zero_point = _find_stored_constant(graph, node, is_bias=kind == "dropped bias")
            if tensor is None or tensor in graph.producers or len(graph.consumers[tensor]) != 1:
                continue  # the fault must be in a constant that only this operator reads
            values = graph.load_constant(tensor)
            if values is None:
                continue
            corrupted = _corrupt_values(kind, values, zero_point, _WEIGHT_AXES[node.op], rng)
            if not np.array_equal(corrupted, values):
                fault_count += 1
                model_bytes = _replace_constant(path, graph, tensor, corrupted)
                yield Fault(f"{kind} in {node}", graph.operators_by_node[node].index, model_bytes)


def inject_scale_faults(path: Path, factor: float, count: int, seed: int = 0):
    """Yield up to `count` copies of a quantized model, each with one operator's output scale multiplied by `factor`.

    The biases of the operators that read that output keep their real values, as after a wrong calibration.
    """
    graph = read_graph(path)
    scale_output = _scale_qdq_output if graph.format == "onnx" else _scale_tflite_output
    fault_count = 0
    for node in _shuffle_weighted_nodes(graph, np.random.default_rng(seed)):
        if fault_count == count:
            break
        if model_bytes := scale_output(path, graph, node, factor):
            fault_count += 1
            yield Fault(f"{factor:g} times the scale in {node}", graph.operators_by_node[node].index, model_bytes)


def _shuffle_weighted_nodes(graph, rng):
    nodes = [node for node in graph.main_nodes if node.op in _WEIGHT_AXES]
    return [nodes[index] for index in rng.permutation(len(nodes))]


def _find_stored_constant(graph, node, is_bias):
    """Return the tensor that stores the weights or the bias of `node`, or None, and the zero point of the weights."""
    indices = _OPERAND_INDICES.get(node.op, _DEFAULT_OPERAND_INDICES)
    operand_index = indices.bias if is_bias else indices.weights
    tensor = None if operand_index is None else node.get_input(operand_index)
    zero_point = None if indices.weight_zero_point is None else node.get_input(indices.weight_zero_point)
    producer = graph.producers.get(tensor)
    if producer and producer.canonical_op == "DequantizeLinear":
        tensor = producer.inputs[0]
        zero_point = producer.get_input(2)
    if zero_point:
        return tensor, graph.get_constant(zero_point)
    quantization = graph.get_value(tensor).quantization
    return tensor, quantization.zero_point if quantization else 0


def _corrupt_values(kind, values, zero_point, axes, rng):
    """Return a copy of `values`, which are weights or a bias, with a fault of this `kind`."""
    if kind == "dropped bias":
        return np.zeros_like(values)
    if kind == "flipped kernel":
        return np.flip(values, [axis for axis in axes.spatial if axis < values.ndim])
    zero_point = np.reshape(zero_point, [-1 if axis == axes.output_channel else 1 for axis in range(values.ndim)])
    if kind == "wrong gain":
        scaled = (values.astype(float) - zero_point) * _WRONG_GAIN + zero_point
        return (scaled if values.dtype.kind == "f" else np.rint(scaled)).astype(values.dtype)
    channels = np.moveaxis(values.copy(), axes.output_channel, 0)
    faulty_indices = rng.permutation(len(channels))[: max(len(channels) // _FAULTY_CHANNEL_DIVISOR, 2)]
    if kind == "swapped channels":
        channels[faulty_indices] = np.roll(channels[faulty_indices], 1, axis=0)
    else:
        zero_channels = np.moveaxis(np.broadcast_to(zero_point, values.shape), axes.output_channel, 0)
        channels[faulty_indices] = zero_channels[faulty_indices]
    return np.moveaxis(channels, 0, axes.output_channel)


def _replace_constant(path, graph, tensor, values):
    """Return the bytes of the model with `values` in the constant `tensor`."""
    if graph.format == "onnx":
        model = onnx.load(path)
        initializer = next(initializer for initializer in model.graph.initializer if initializer.name == tensor)
        initializer.CopyFrom(numpy_helper.from_array(values, tensor))
        return model.SerializeToString()
    stored = graph.weights(tensor)  # a view into graph.data
    offset = stored.ctypes.data - np.frombuffer(graph.data, np.uint8).ctypes.data
    return graph.data[:offset] + values.tobytes() + graph.data[offset + stored.nbytes :]


def _scale_tflite_output(path, graph, node, factor):
    """Return the bytes of the changed model, or None if a consumer of the output might require its old scale."""
    consumers = [consumer for consumer, _ in graph.consumers.get(node.outputs[0], ())]
    if not consumers or any(consumer.op not in (*_WEIGHT_AXES, "ADD") for consumer in consumers):
        return None
    model = tflite.ModelT.InitFromPackedBuf(bytearray(path.read_bytes()))

    def get_tensor(tensor_id):
        subgraph_index, tensor_index = tensor_id
        return model.subgraphs[subgraph_index].tensors[tensor_index]

    biases = [get_tensor(consumer.inputs[2]) for consumer in consumers if consumer.get_input(2)]
    for tensor in (get_tensor(node.outputs[0]), *biases):
        tensor.quantization.scale = tensor.quantization.scale * np.float32(factor)
    for bias in biases:
        buffer = model.buffers[bias.buffer]
        buffer.data = np.int32(np.rint(buffer.data.view(np.int32) / factor)).view(np.uint8)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _scale_qdq_output(path, graph, node, factor):
    """Return the bytes of the changed model, or None if the output of `node` is not quantized."""
    consumers = [consumer for consumer, _ in graph.consumers.get(node.outputs[0], ())]
    if not consumers or consumers[0].op != "QuantizeLinear":
        return None
    scale_name = consumers[0].inputs[1]
    factors = {scale_name: factor}
    for conversion, _ in graph.consumers[scale_name]:
        for consumer, _ in graph.consumers.get(conversion.outputs[0], ()):
            if consumer.op in _WEIGHT_AXES and (bias_conversion := graph.producers.get(consumer.get_input(2))):
                bias_name, bias_scale_name = bias_conversion.inputs[:2]
                factors[bias_name] = 1 / factor
                factors[bias_scale_name] = factor
    model = onnx.load(path)
    for initializer in model.graph.initializer:
        if initializer.name in factors:
            values = numpy_helper.to_array(initializer)
            scaled = (values * factors[initializer.name]).astype(values.dtype)
            initializer.CopyFrom(numpy_helper.from_array(scaled, initializer.name))
    return model.SerializeToString()
