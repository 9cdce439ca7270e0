"""Replace the circle operators that LiteRT does not implement with equivalent tflite operators.

A *lowering* is a function that appends the replacement of one operator to the edited subgraph. Tensors are passed by
their index in that subgraph.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from ...errors import ModelError
from ...tensor.dtypes import DType
from ...tensor.info import Quantization
from ..flatbuffer_fields import get_enum_names, read_numeric_vector
from ..graph import Graph, Node
from ..op_categories import parse_op_types
from .editor import SubgraphEditor
from .graph import TfliteGraph

# The tflite operators that have the option `fused_activation_function`.
_OPS_WITH_FUSED_ACTIVATION = parse_op_types("""
    CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED ADD SUB MUL DIV AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D
    CONCATENATION L2_NORMALIZATION
""")
_ACTIVATION_NAMES = get_enum_names(schema.ActivationFunctionType)


@dataclass(frozen=True)
class LoweringContext:
    """The request to append operators to `editor` that compute `outputs` from `inputs`, as `node` of `graph` does."""

    graph: TfliteGraph
    editor: SubgraphEditor
    node: Node
    inputs: list[int]  # in tflite's operand order, with -1 for an omitted operand
    outputs: list[int]


type Lowering = Callable[[LoweringContext], None]


def find_lowering(graph: Graph, node: Node) -> Lowering | None:
    """Return the lowering for `node`, or None if LiteRT can run the node as it is."""
    if has_separate_activation(graph, node):
        return _lower_fused_activation
    return _find_operator_lowering(graph, node)


def _find_operator_lowering(graph: Graph, node: Node) -> Lowering | None:
    """Return the lowering for `node` without regard to its fused activation, or None."""
    if node.canonical_op == "Conv" and node.get_input(2) is None:
        return _lower_convolution_without_bias
    if node.op in ("REDUCE_MAX", "REDUCE_MIN") and graph.get_value(node.inputs[0]).dtype is DType.BOOL:
        return _lower_boolean_reduction
    return LOWERINGS.get(node.op)


def has_separate_activation(graph: Graph, node: Node) -> bool:
    """Return True if the node's fused activation must run as a separate operator.

    LiteRT fuses only the activations that clamp, and none into CONCATENATION or L2_NORMALIZATION. It ignores or rejects
    the others.
    """
    activation = _get_fused_activation(graph, node)
    if activation == "SIGN_BIT":
        raise ModelError(f"{graph.display_name}: {node} has a fused SIGN_BIT, which is not supported")
    return activation == "TANH" or (activation != "NONE" and node.op in ("CONCATENATION", "L2_NORMALIZATION"))


def _get_fused_activation(graph: Graph, node: Node) -> str:
    """Return "NONE", or the name of the node's fused activation, which is also that of the equivalent operator."""
    if node.op == "INSTANCE_NORM":
        return _ACTIVATION_NAMES[_read_circle_options(node, "InstanceNormOptions").fusedActivationFunction]
    if node.op in _OPS_WITH_FUSED_ACTIVATION:
        return _ACTIVATION_NAMES[graph.get_attributes(node).get("fusedActivationFunction", 0)]
    return "NONE"


def _read_circle_options(node: Node, table_name: str) -> Any:
    """Return the node's options, unpacked as the table `table_name` of circle's schema."""
    from circle_schema.v0_10 import circle  # slow to import

    options_class = getattr(getattr(circle, table_name), f"{table_name}T")
    table = node.source.table.BuiltinOptions()
    return options_class.InitFromBuf(table.Bytes, table.Pos) if table else options_class()


def copy_operator(context: LoweringContext) -> None:
    """Append the node's own operator with its own options, connected to the tensors of `context`."""
    options = schema.OperatorT.InitFromObj(context.node.source.table).builtinOptions
    context.editor.add_operator(context.node.op, context.inputs, context.outputs, options)


def _add_float_operator(editor: SubgraphEditor, op: str, *inputs: int) -> int:
    """Append `op`, and return its new float32 output, which is declared with the shape of the first input."""
    output = editor.add_float_tensor(shape_like=inputs[0])
    editor.add_operator(op, inputs, [output])
    return output


def _add_mean(editor: SubgraphEditor, data: int, axes: list[int]) -> int:
    """Append `mean(data, axes, keepdims=True)`, and return its output."""
    output = editor.add_float_tensor(shape_like=data)
    output_tensor = editor.get_mutable_tensor(output)
    output_tensor.shape = [1 if axis in axes else size for axis, size in enumerate(output_tensor.shape)]
    output_tensor.shapeSignature = None
    axes_constant = editor.add_constant(np.array(axes, np.int32))
    editor.add_operator("MEAN", [data, axes_constant], [output], schema.ReducerOptionsT(keepDims=True))
    return output


def _add_rms_normalization(editor: SubgraphEditor, data: int, axes: list[int], epsilon: float) -> int:
    """Append `data / sqrt(mean(data * data, axes) + epsilon)`, and return its output."""
    square = _add_float_operator(editor, "MUL", data, data)
    mean_square = _add_mean(editor, square, axes)
    epsilon_constant = editor.add_constant(np.array([epsilon], np.float32))
    regularized = _add_float_operator(editor, "ADD", mean_square, epsilon_constant)
    rms = _add_float_operator(editor, "SQRT", regularized)
    return _add_float_operator(editor, "DIV", data, rms)


def _reshape_to_column(editor: SubgraphEditor, vector: int) -> int:
    """Append a reshape of `vector` to [length, 1], and return its output."""
    column = _add_float_operator(editor, "RESHAPE", vector, editor.add_constant(np.array([-1, 1], np.int32)))
    column_tensor = editor.get_mutable_tensor(column)
    column_tensor.shape = [int(math.prod(column_tensor.shape)), 1]
    return column


def _lower_instance_norm(context: LoweringContext) -> None:
    editor = context.editor
    data, gamma, beta = context.inputs
    options = _read_circle_options(context.node, "InstanceNormOptions")
    rank = len(context.graph.get_value(context.node.inputs[0]).shape or ())
    # ONE's kernel is channels-last at rank 4, but channels-first at rank 3.
    if rank == 4:
        spatial_axes = [1, 2]
    elif rank == 3:
        spatial_axes = [2]
        gamma = _reshape_to_column(editor, gamma)
        beta = _reshape_to_column(editor, beta)
    else:
        raise ModelError(
            f"{context.graph.display_name}: {context.node} has an input of rank {rank}, and only 3 and 4 are defined"
        )
    centered = _add_float_operator(editor, "SUB", data, _add_mean(editor, data, spatial_axes))
    normalized = _add_rms_normalization(editor, centered, spatial_axes, options.epsilon)
    scaled = _add_float_operator(editor, "MUL", normalized, gamma)
    add_options = schema.AddOptionsT(fusedActivationFunction=options.fusedActivationFunction)
    editor.add_operator("ADD", [scaled, beta], context.outputs, add_options)


def _lower_rms_norm(context: LoweringContext) -> None:
    editor = context.editor
    # Only early versions of the operator have the operand beta.
    data, gamma, *optional_beta = (index for index in context.inputs if index >= 0)
    last_axis = len(context.graph.get_value(context.node.inputs[0]).shape or ()) - 1
    epsilon = _read_circle_options(context.node, "RmsNormOptions").epsilon
    normalized = _add_rms_normalization(editor, data, [last_axis], epsilon)
    if optional_beta:
        scaled = _add_float_operator(editor, "MUL", normalized, gamma)
        editor.add_operator("ADD", [scaled, *optional_beta], context.outputs)
    else:
        editor.add_operator("MUL", [normalized, gamma], context.outputs)


def _lower_to_builtin(context: LoweringContext, *, op: str) -> None:
    context.editor.add_operator(op, context.inputs, context.outputs)


def _lower_tensorflow_matmul(context: LoweringContext, *, left_flag: str, right_flag: str) -> None:
    """Append a BATCH_MATMUL. `left_flag` and `right_flag` name the custom options that transpose each operand."""
    encoded_options = bytes(read_numeric_vector(context.node.source.table, "CustomOptions"))
    custom_options = flexbuffers.Loads(encoded_options) if encoded_options else {}
    options = schema.BatchMatMulOptionsT(
        adjX=bool(custom_options.get(left_flag)), adjY=bool(custom_options.get(right_flag))
    )
    context.editor.add_operator("BATCH_MATMUL", context.inputs, context.outputs, options)


def _lower_convolution_without_bias(context: LoweringContext) -> None:
    """Append the convolution with a bias of zeros, because LiteRT requires that operand."""
    editor = context.editor
    data, weights = context.inputs[:2]
    data_tensor = editor.get_mutable_tensor(data)
    weights_tensor = editor.get_mutable_tensor(weights)
    channel_count = weights_tensor.shape[0 if context.node.op == "CONV_2D" else 3]
    if data_tensor.type == DType.FLOAT32.tflite:
        bias = editor.add_constant(np.zeros(channel_count, np.float32))
    else:
        bias_scales = (data_tensor.quantization.scale * weights_tensor.quantization.scale).tolist()
        bias_dtype = np.int64 if data_tensor.type == DType.INT16.tflite else np.int32
        quantization = Quantization.from_lists(bias_scales, [], 0, "away")
        bias = editor.add_constant(np.zeros(channel_count, bias_dtype), quantization)
    copy_operator(replace(context, inputs=[data, weights, bias]))


def _lower_boolean_reduction(context: LoweringContext) -> None:
    """Append REDUCE_ANY or REDUCE_ALL. TICO converts `torch.any` to a REDUCE_MAX of booleans."""
    op = "REDUCE_ANY" if context.node.op == "REDUCE_MAX" else "REDUCE_ALL"
    keep_dims = bool(context.graph.get_attributes(context.node).get("keepDims"))
    context.editor.add_operator(op, context.inputs, context.outputs, schema.ReducerOptionsT(keepDims=keep_dims))


def _lower_fused_activation(context: LoweringContext) -> None:
    """Append the operator without its fused activation, and then the activation as a separate operator."""
    editor = context.editor
    pre_activation = editor.add_float_tensor(shape_like=context.outputs[0])
    lowering = _find_operator_lowering(context.graph, context.node) or copy_operator
    lowering(replace(context, outputs=[pre_activation]))
    editor.table.operators[-1].builtinOptions.fusedActivationFunction = schema.ActivationFunctionType.NONE
    editor.add_operator(_get_fused_activation(context.graph, context.node), [pre_activation], context.outputs)


# The operator types that are always lowered. Those in mixed case are TensorFlow operators, stored as custom operators.
LOWERINGS: dict[str, Lowering] = {
    "INSTANCE_NORM": _lower_instance_norm,
    "RMS_NORM": _lower_rms_norm,
    "AddV2": partial(_lower_to_builtin, op="ADD"),
    "BroadcastTo": partial(_lower_to_builtin, op="BROADCAST_TO"),
    "BROADCAST_TO": partial(_lower_to_builtin, op="BROADCAST_TO"),  # changes its version to one that LiteRT implements
    "BatchMatMulV2": partial(_lower_tensorflow_matmul, left_flag="adj_x", right_flag="adj_y"),
    "MatMul": partial(_lower_tensorflow_matmul, left_flag="transpose_a", right_flag="transpose_b"),
}
