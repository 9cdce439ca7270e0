"""Rewrite a tflite or circle model so that LiteRT or onert can load it and run it correctly.

LiteRT reads only tflite. For a circle model, the rewrite rejects the features that tflite cannot express, and replaces
the operators that LiteRT lacks (see `lowering` and `float_fallback`).
"""

from collections.abc import Collection, Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers.number_types import Int8Flags, Int32Flags, Int64Flags

from ...errors import ModelError
from ...tensor.dtypes import DType
from ..flatbuffer_fields import read_numeric_vector, read_vector
from ..graph import Node, TensorId
from ..op_categories import parse_op_types
from .editor import ModelEditor, SubgraphEditor, make_operator_code
from .file import UNKNOWN_CODE_PREFIX, get_tensor_indices
from .float_fallback import lower_to_float, needs_float_fallback
from .graph import TfliteGraph
from .lowering import LOWERINGS, LoweringContext, find_lowering

_UNSUPPORTED_CIRCLE_OPS = parse_op_types("BCQ_FULLY_CONNECTED BCQ_GATHER GRU ROPE RUN_MODEL ATTENTION")
# The builtin operators that have RandomOptions.
_SEEDED_OPS = parse_op_types("RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL")

# The vtable offsets of the fields that differ between the two schemas, so that tflite's code cannot read them.
_DATA_FORMAT_SLOT = 14  # circle's SubGraph.data_format
_COMPRESSION_TYPE_SLOT = 24  # circle's Tensor.compression_type, which is Tensor.external_buffer in tflite
_SEED_SLOTS = (4, 6)  # RandomOptions.seed and RandomOptions.seed2

# Enum values in circle's schema: members of the QuantizationDetails union, and a FullyConnectedOptionsWeightsFormat.
_UNSUPPORTED_QUANTIZATION_DETAILS = {2: "MX quantization", 3: "blockwise quantization"}
_SHUFFLED_FLOAT_WEIGHTS_FORMAT = 127


def rewrite_for_litert(graph: TfliteGraph, seed: int) -> tuple[bytes, int]:
    """Return the model as tflite, and the number of its quantized operators that now run in float.

    Random operators that have no seed of their own get `seed`.
    """
    model_editor = ModelEditor(graph.file)
    is_circle = graph.format == "circle"
    float_fallback_count = 0
    for editor in model_editor.subgraphs:
        if is_circle:
            _convert_circle_tensors(graph, editor)
        for node in graph.file.read_nodes(editor.index):
            if node.op in _SEEDED_OPS:
                _add_seeded_operator(_make_context(graph, editor, node), seed)
            elif not is_circle:
                editor.keep_operator(node)
            elif _convert_circle_operator(_make_context(graph, editor, node)):
                float_fallback_count += 1
    if is_circle:
        # LiteRT resolves every operator code, even an unused one, so replace those that it does not know.
        for opcode_index, op in enumerate(graph.file.op_types):
            if op in LOWERINGS or op in _UNSUPPORTED_CIRCLE_OPS:
                model_editor.model.operatorCodes[opcode_index] = make_operator_code("ADD")
    return model_editor.serialize_model("tflite"), float_fallback_count


def rewrite_for_onert(graph: TfliteGraph, outputs: Sequence[TensorId], copied: Collection[TensorId]) -> bytes:
    """Return the model in its own format, with `outputs` as the outputs of its main graph.

    Each output that is also in `copied` is replaced by a copy that has an additional first axis of size 1.
    """
    model_editor = ModelEditor(graph.file)
    for editor in model_editor.subgraphs:
        editor.keep_all_operators()
    # onert recognizes a constant by its buffer, so an empty constant needs one too.
    for subgraph_index, tensor_index in graph.empty_constants:
        tensor = model_editor.subgraphs[subgraph_index].get_mutable_tensor(tensor_index)
        tensor.buffer = model_editor.add_buffer(np.empty(0, np.uint8))

    editor = model_editor.subgraphs[graph.main_subgraph]
    first_axis = editor.add_constant(np.array(0, np.int32))
    editor.table.outputs = []
    for tensor_id, tensor_index in zip(outputs, get_tensor_indices(outputs)):
        if tensor_id not in copied:
            editor.table.outputs.append(tensor_index)
            continue
        copy_index = editor.add_tensor_copy(tensor_index, "copy")
        copy_tensor = editor.get_mutable_tensor(copy_index)
        copy_tensor.shape = [1, *(graph.get_value(tensor_id).stored_shape or ())]
        copy_tensor.shapeSignature = None
        editor.add_operator("EXPAND_DIMS", [tensor_index, first_axis], [copy_index])
        editor.table.outputs.append(copy_index)
    return model_editor.serialize_model(graph.format)


def _make_context(graph: TfliteGraph, editor: SubgraphEditor, node: Node) -> LoweringContext:
    return LoweringContext(
        graph=graph,
        editor=editor,
        node=node,
        inputs=read_numeric_vector(node.source.table, "Inputs"),  # `node.inputs` is in ONNX's operand order
        outputs=get_tensor_indices(node.outputs),
    )


def _make_unsupported_error(graph: TfliteGraph, feature: str) -> ModelError:
    return ModelError(
        f"{graph.display_name} uses {feature}, which is not supported", "docs/circle.md lists the supported features"
    )


def _convert_circle_tensors(graph: TfliteGraph, editor: SubgraphEditor) -> None:
    """Make the tensors of a circle subgraph valid in tflite. Raise ModelError if one uses a circle-only feature."""
    subgraph_table = graph.file.subgraphs[editor.index]
    if subgraph_table._tab.GetSlot(_DATA_FORMAT_SLOT, 0, Int8Flags):
        raise _make_unsupported_error(graph, f"the CHANNELS_FIRST data format (subgraph {editor.index})")
    for tensor_index, tensor_table in enumerate(read_vector(subgraph_table, "Tensors")):
        tensor_id = (editor.index, tensor_index)
        quantization = tensor_table.Quantization()
        feature = None
        if tensor_table._tab.GetSlot(_COMPRESSION_TYPE_SLOT, 0, Int8Flags):
            feature = "compressed weights"
        elif tensor_table.Type() < 0:  # circle's own types have negative codes
            feature = f"the type {graph.get_value(tensor_id).dtype}"
        elif quantization:
            feature = _UNSUPPORTED_QUANTIZATION_DETAILS.get(quantization.DetailsType())
        if feature:
            raise _make_unsupported_error(graph, f"{feature} (tensor {graph.get_value(tensor_id).name!r})")
        # An explicit "no compression" is one byte long, but tflite would read four bytes from that field.
        if tensor_table._tab.Offset(_COMPRESSION_TYPE_SLOT):
            editor.get_mutable_tensor(tensor_index).externalBuffer = 0


def _convert_circle_operator(context: LoweringContext) -> bool:
    """Append the tflite equivalent of a circle operator. Return True if it uses the float fallback."""
    graph = context.graph
    node = context.node
    if node.op in _UNSUPPORTED_CIRCLE_OPS or node.op.startswith(UNKNOWN_CODE_PREFIX):
        raise _make_unsupported_error(graph, f"the circle operator {node}")
    if node.op == "FULLY_CONNECTED":
        weights_format = graph.get_attributes(node).get("weightsFormat")
        if weights_format == _SHUFFLED_FLOAT_WEIGHTS_FORMAT:
            raise _make_unsupported_error(graph, f"shuffled weights (SHUFFLED16x1FLOAT32, in {node})")

    if _has_integer_pad_value(graph, node):
        _lower_integer_pad_value(context)
    elif needs_float_fallback(graph, node):
        lower_to_float(context)
        return True
    elif lowering := find_lowering(graph, node):
        lowering(context)
    else:
        context.editor.keep_operator(node)
    return False


def _has_integer_pad_value(graph: TfliteGraph, node: Node) -> bool:
    """Return True for a quantized PADV2 whose pad value is an int32 or int64 constant without a scale.

    TICO emits this before a quantized max pooling, to pad with the minimum of the quantized type.
    """
    if node.op != "PADV2":
        return False
    quantization = graph.get_value(node.inputs[0]).quantization
    if not quantization or graph.get_value(node.outputs[0]).quantization != quantization:
        return False
    pad_value = graph.get_value(node.inputs[2])
    return pad_value.is_constant and not pad_value.quantization and pad_value.dtype in (DType.INT32, DType.INT64)


def _lower_integer_pad_value(context: LoweringContext) -> None:
    """Append the PADV2 with its pad value cast to the type, scale and zero point of its input."""
    data = context.graph.get_value(context.node.inputs[0])
    pad_value = context.graph.get_dense_constant(context.node.inputs[2]).astype(data.dtype)
    inputs = list(context.inputs)
    inputs[2] = context.editor.add_constant(pad_value, data.quantization)
    context.editor.add_operator("PADV2", inputs, context.outputs, schema.PadV2OptionsT())


def _add_seeded_operator(context: LoweringContext, default_seed: int) -> None:
    """Append a random operator with nonzero seeds. If both were zero, LiteRT would seed it nondeterministically."""
    record = context.node.source
    options_table = record.table.BuiltinOptions()
    # Early circle schemas have int32 seeds, and later ones int64. The low 32 bits are valid in both.
    seed_type = Int32Flags if context.graph.format == "circle" else Int64Flags
    seed, seed2 = (options_table.GetSlot(slot, 0, seed_type) if options_table else 0 for slot in _SEED_SLOTS)
    if seed == 0 and seed2 == 0:
        seed = default_seed
        seed2 = (record.subgraph_index << 32) + record.operator_index + 1  # nonzero, and unique to this operator
    options = schema.RandomOptionsT(seed=seed, seed2=seed2)
    context.editor.add_operator(context.node.op, context.inputs, context.outputs, options)
