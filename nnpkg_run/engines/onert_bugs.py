"""The operators that known versions of onert compute incorrectly, or crash on, without reporting an error.

Each rule is backed by a model in tests/engines/onert_operator_cases.py.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flatbuffers import flexbuffers

from ..model.flatbuffer_fields import decode_text, read_numeric_vector
from ..model.graph import Node, TensorId, Value, find_reachable
from ..model.op_categories import parse_op_types
from ..model.tflite.float_fallback import SCALE_PRESERVING_BUILTINS, WEIGHTED_BUILTINS
from ..model.tflite.graph import TfliteGraph
from ..model.tflite.lowering import has_separate_activation
from ..tensor.dtypes import DType
from ..tensor.info import Quantization

LAST_AFFECTED_VERSION = (1, 30, 0)  # the newest version that was compared with LiteRT

_UINT8 = DType.QUANT8_ASYMM
_INT8 = DType.QUANT8_ASYMM_SIGNED
_CUSTOM_OPS = parse_op_types("Erf FusedBatchNormV3 StatelessRandomUniform TFLite_Detection_PostProcess")
_COMPARISONS = parse_op_types("EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL")
_REDUCTIONS = parse_op_types("MEAN SUM REDUCE_MAX REDUCE_PROD REDUCE_ANY REDUCE_ALL")
_ARITHMETIC = parse_op_types("ADD SUB MUL DIV")
# These give the same values if all axes but the last are merged into one.
_ROW_WISE = parse_op_types("""
    ABS CAST COS DEQUANTIZE ELU EXP Erf FLOOR GELU LEAKY_RELU LOG LOGISTIC LOG_SOFTMAX NEG QUANTIZE RELU RELU6 ROUND
    RSQRT SIN SOFTMAX SQRT SQUARE TANH
""")
# The indices in `Node.inputs` of the operands whose values determine the result's shape.
# onert makes the result a dynamic tensor, which it allocates at run time, unless they are all constant.
_SHAPE_OPERANDS = {
    **dict.fromkeys(parse_op_types("RESHAPE EXPAND_DIMS TRANSPOSE TILE BROADCAST_TO PAD PADV2 RESIZE_BILINEAR"), (1,)),
    **dict.fromkeys(parse_op_types("ARG_MAX ARG_MIN ONE_HOT") | _REDUCTIONS, (1,)),
    **dict.fromkeys(parse_op_types("SLICE SPACE_TO_BATCH_ND"), (1, 2)),
    "FILL": (0,),
    "RANGE": (0, 1, 2),
    "SPLIT": (2,),
    "STRIDED_SLICE": (1, 2, 4),
}


@dataclass
class _Model:
    """A graph, with the analyses that its operators share."""

    graph: TfliteGraph

    def has_computed_shape_operand(self, node: Node) -> bool:
        keys = filter(None, map(node.get_input, _SHAPE_OPERANDS.get(node.op, ())))
        return not all(self.graph.get_value(key).is_constant for key in keys)

    @cached_property
    def dynamic_tensors(self) -> set[TensorId]:
        """The tensors whose shapes onert infers at run time. It resolves dynamic input dimensions before that."""
        graph = self.graph
        sources = [key for node in graph.nodes if self.has_computed_shape_operand(node) for key in node.outputs]
        loop_results = [key for node in graph.nodes if node.op == "WHILE" for key in node.outputs]
        sources += [key for key in loop_results if None in (graph.get_value(key).shape or ())]

        def list_dependents(key: TensorId) -> list[TensorId]:
            results = [result for node, _ in graph.consumers.get(key, ()) for result in node.outputs]
            return [*results, *graph.subgraph_edges.get(key, ())]

        return find_reachable(sources, list_dependents)

    @cached_property
    def observable_rank_losses(self) -> set[Node]:
        """The FULLY_CONNECTED nodes for which a matrix, instead of the rank of keep_num_dims, changes the outputs."""
        graph = self.graph
        observable: set[Node] = set()
        # For each tensor whose leading axes are merged, the nodes that merged them.
        origins: dict[TensorId, set[Node]] = {}
        for node in graph.nodes:
            ignored_count = 1 if node.op in ("RESHAPE", "FULLY_CONNECTED") else 0  # these flatten their first input
            merged = [key for key in node.inputs[ignored_count:] if key in origins]
            causes = {origin for key in merged for origin in origins[key]}
            if merged and node.op in _ARITHMETIC:
                values = [graph.get_value(key) for key in merged]
                others = [graph.get_value(key) for key in node.inputs if key not in origins]
                if all(_has_single_row(value, 2) for value in values):
                    if max(map(_get_rank, others), default=0) >= max(map(_get_rank, values)):
                        continue  # broadcasting restores the rank
                elif len({value.shape for value in values}) > 1 or not all(
                    _has_single_row(other, 1) for other in others
                ):
                    observable |= causes
            elif node.op not in _ROW_WISE:
                observable |= causes
            keeps_rank = node.op == "FULLY_CONNECTED" and graph.get_attributes(node).get("keepNumDims")
            if keeps_rank and _get_rank(graph.get_value(node.get_input(0))) != 2:
                causes.add(node)
            if causes:
                origins |= dict.fromkeys(node.outputs, causes)
        return observable.union(*(origins.get(key, ()) for key in (*graph.outputs, *graph.subgraph_edges)))


class _Operator:
    """A node, with the properties that rules test."""

    def __init__(self, model: _Model, node: Node) -> None:
        self.model = model
        self.graph = model.graph
        self.node = node

    def get_input(self, index: int) -> Value:
        return self.graph.get_value(self.node.get_input(index))

    @property
    def result(self) -> Value:
        return self.graph.get_value(self.node.outputs[0] if self.node.outputs else None)

    @cached_property
    def options(self) -> Mapping[str, Any]:
        return self.graph.get_attributes(self.node)

    @cached_property
    def custom_options(self) -> Mapping[str, Any]:
        packed = bytes(read_numeric_vector(self.node.source[2], "CustomOptions"))
        with self.graph.convert_parse_errors():
            return dict(flexbuffers.Loads(packed)) if packed else {}

    @property
    def quantized_operands(self) -> list[Value]:
        """The quantized inputs and outputs, without biases."""
        values = map(self.graph.get_value, (*self.node.inputs, *self.node.outputs))
        return [value for value in values if value.quantization and value.dtype not in (DType.INT32, DType.INT64)]

    @property
    def is_hybrid(self) -> bool:
        """True if the weights are quantized and the activations are float."""
        return self.result.dtype is DType.FLOAT32 and self.get_input(1).quantization is not None

    @property
    def has_dynamic_input(self) -> bool:
        return not self.model.dynamic_tensors.isdisjoint(self.node.inputs)


@dataclass(frozen=True)
class Rule:
    name: str
    ops: frozenset[str] | None  # None for every operator
    cause: str
    matches: Callable[[_Operator], object]
    is_crash: bool = False


def _get_rank(value: Value) -> int:
    return len(value.shape or ())


def _get_size(value: Value, axis: int) -> int | None:
    """Return the size of `axis`, or None if it is dynamic or `value` has no such axis."""
    size = value.shape[axis] if value.shape and axis < len(value.shape) else None
    return size if isinstance(size, int) else None


def _has_single_row(value: Value, row_rank: int) -> bool:
    """Return True if all axes before the last `row_rank` have size 1."""
    return all(size == 1 for size in (value.shape or ())[:-row_rank])


def _is_unknown_custom_op(operator: _Operator) -> bool:
    code = operator.graph.model.OperatorCodes(operator.node.source[2].OpcodeIndex())
    return decode_text(code.CustomCode()) == operator.node.op and operator.node.op not in _CUSTOM_OPS


def _has_unnamed_tensor(operator: _Operator) -> bool:
    keys = filter(None, (*operator.node.inputs, *operator.node.outputs))
    return any(operator.graph.get_tensor_table(key).Name() is None for key in keys)


def _has_groups(operator: _Operator) -> bool:
    return _get_size(operator.get_input(0), 3) not in (None, _get_size(operator.get_input(1), 3))


def _has_inconsistent_multiplier(operator: _Operator) -> bool:
    channel_count = _get_size(operator.get_input(0), 3)
    multiplier = operator.options.get("depthMultiplier", 0)
    return channel_count is not None and channel_count * multiplier != _get_size(operator.get_input(1), 3)


def _has_dynamic_asymmetric_stride(operator: _Operator) -> bool:
    options = operator.options
    is_affected = options.get("auto_pad") == b"SAME_UPPER" and options["strideH"] != options["strideW"]
    # The kernel for undilated float32 convolutions computes the padding itself.
    uses_padding = options.get("dilations") != [1, 1] or operator.result.quantization is not None or operator.is_hybrid
    return is_affected and uses_padding and operator.has_dynamic_input


def _broadcasts_above_rank_4(operator: _Operator) -> bool:
    shapes = {operator.graph.get_value(key).shape for key in operator.node.inputs}
    may_broadcast = len(shapes) > 1 or (operator.node.op != "SELECT" and None in (operator.result.shape or ()))
    return may_broadcast and not _has_single_row(operator.result, 4)


def _selects_rows(operator: _Operator) -> bool:
    condition = operator.get_input(0)
    return _get_rank(condition) == 1 and condition.shape != (1,) and _get_rank(operator.result) > 1


def _has_ignored_slice_option(operator: _Operator) -> bool:
    options = operator.options
    # An ellipsis is harmless where both masks select its whole axis too.
    ellipsis_mask = options.get("ellipsisMask", 0) & ~(options.get("beginMask", 0) & options.get("endMask", 0))
    return bool(ellipsis_mask or options.get("newAxisMask") or options.get("offset"))


def _has_int64_vector(operator: _Operator) -> bool:
    """Return True if operand 1 is int64 and has several elements. The first element survives a read as int32."""
    return operator.get_input(1).dtype is DType.INT64 and operator.get_input(1).shape != (1,)


def _has_int64_slice_operands(operator: _Operator) -> bool:
    is_dynamic = operator.node.outputs[0] in operator.model.dynamic_tensors
    return is_dynamic and _has_int64_vector(operator)


def _has_unsupported_norm_quantization(operator: _Operator) -> bool:
    return operator.result.quantization not in (None, Quantization(1 / 128, 128))


def _has_unsupported_softmax_quantization(operator: _Operator) -> bool:
    return operator.result.dtype is _UINT8 and operator.result.quantization != Quantization(1 / 256, 0)


RULES = (
    # The loader
    Rule("unknown_custom_op", None, "it has no such custom operator", _is_unknown_custom_op, is_crash=True),
    Rule("unnamed_tensor", None, "one of its tensors has no name", _has_unnamed_tensor, is_crash=True),
    # Options that onert ignores
    Rule(
        "fused_activation",
        parse_op_types("CONCATENATION L2_NORMALIZATION"),
        "it drops its fused activation",
        lambda operator: has_separate_activation(operator.graph, operator.node),
    ),
    Rule(
        "keep_num_dims",
        parse_op_types("FULLY_CONNECTED"),
        "it ignores keep_num_dims",
        lambda operator: operator.node in operator.model.observable_rank_losses,
    ),
    Rule(
        "batch_dims",
        parse_op_types("GATHER"),
        "it ignores batch_dims",
        lambda operator: operator.options.get("batchDims"),
    ),
    Rule(
        "slice_options",
        parse_op_types("STRIDED_SLICE"),
        "it ignores ellipsis_mask, new_axis_mask and offset",
        _has_ignored_slice_option,
    ),
    Rule(
        "regular_nms",
        parse_op_types("TFLite_Detection_PostProcess"),
        "it ignores use_regular_nms",
        lambda operator: operator.custom_options.get("use_regular_nms"),
    ),
    Rule(
        "batch_norm_mode",
        parse_op_types("FusedBatchNormV3"),
        "it assumes is_training=true and data_format=NHWC",
        lambda operator: (
            not operator.custom_options.get("is_training") or operator.custom_options.get("data_format") != "NHWC"
        ),
    ),
    # Kernels
    Rule("split_v", parse_op_types("SPLIT_V"), "it does not write the results", lambda _: True),
    Rule(
        "lstm",
        parse_op_types("UNIDIRECTIONAL_SEQUENCE_LSTM"),
        "its input is float32",
        lambda operator: operator.get_input(0).dtype is DType.FLOAT32,
        is_crash=True,
    ),
    Rule("grouped_convolution", parse_op_types("CONV_2D"), "it is a grouped convolution", _has_groups),
    Rule(
        "depth_multiplier",
        parse_op_types("DEPTHWISE_CONV_2D"),
        "its depth_multiplier does not match its weights",
        _has_inconsistent_multiplier,
    ),
    Rule("select_rows", parse_op_types("SELECT"), "it applies a rank-1 condition to the last axis", _selects_rows),
    Rule(
        "partial_slice",
        parse_op_types("STRIDED_SLICE"),
        "its begin operand has fewer elements than its input has axes",
        lambda operator: _get_size(operator.get_input(1), 0) not in (None, _get_rank(operator.get_input(0))),
    ),
    Rule(
        "rope_table",
        parse_op_types("ROPE"),
        "it reads only the first row of the sine and cosine tables",
        lambda operator: not (_has_single_row(operator.get_input(1), 1) and _has_single_row(operator.get_input(2), 1)),
    ),
    Rule(
        "integer_resize",
        parse_op_types("RESIZE_BILINEAR"),
        "its input is int32, int64 or bool",
        lambda operator: operator.result.dtype in (DType.INT32, DType.INT64, DType.BOOL),
    ),
    # Kernels that loop over 4 axes
    Rule("rank_5", _COMPARISONS | {"SLICE"}, "its rank is above 4", lambda operator: _get_rank(operator.result) > 4),
    Rule(
        "rank_5_extremum",
        parse_op_types("MAXIMUM MINIMUM"),
        "it computes only the last 4 axes",
        lambda operator: not _has_single_row(operator.result, 4),
    ),
    Rule(
        "rank_5_broadcast",
        parse_op_types("FLOOR_DIV LOGICAL_AND LOGICAL_OR SELECT SELECT_V2"),
        "it broadcasts only the last 4 axes",
        _broadcasts_above_rank_4,
    ),
    # int64 operands
    Rule(
        "int64_shape",
        parse_op_types("TILE BROADCAST_TO"),
        "it reads its int64 shape operand as int32",
        _has_int64_vector,
    ),
    Rule(
        "int64_indices",
        parse_op_types("ONE_HOT"),
        "it reads its int64 indices as int32",
        lambda operator: operator.get_input(0).dtype is DType.INT64,
    ),
    Rule(
        "int64_slice",
        parse_op_types("SLICE"),
        "it reads its int64 begin and size as int32 at run time",
        _has_int64_slice_operands,
    ),
    # Shapes that are known only at run time
    Rule(
        "computed_parameter",
        _REDUCTIONS | {"ONE_HOT", "STRIDED_SLICE"},
        "its axes, depth or bounds are not constant, while the shapes of its inputs are static",
        lambda operator: operator.model.has_computed_shape_operand(operator.node) and not operator.has_dynamic_input,
        is_crash=True,
    ),
    Rule(
        "dynamic_input",
        parse_op_types("ADD_N BATCH_TO_SPACE_ND DEPTH_TO_SPACE LOG_SOFTMAX RANK RMS_NORM ROPE SPACE_TO_DEPTH"),
        "the shape of its input is computed at run time",
        lambda operator: operator.has_dynamic_input,
        is_crash=True,
    ),
    Rule(
        "dynamic_padding",
        parse_op_types("CONV_2D"),
        "it pads an input of run-time shape as if stride_h were stride_w",
        _has_dynamic_asymmetric_stride,
    ),
    # Quantization
    Rule(
        "int8_quantize",
        parse_op_types("QUANTIZE"),
        "it clamps int8 results to the range of uint8",
        lambda operator: operator.get_input(0).dtype is DType.FLOAT32 and operator.result.dtype is _INT8,
    ),
    Rule(
        "per_channel_conversion",
        parse_op_types("QUANTIZE DEQUANTIZE"),
        "it ignores per-channel scales",
        lambda operator: operator.get_input(0).is_per_channel or operator.result.is_per_channel,
    ),
    Rule(
        "per_channel_weights",
        parse_op_types("FULLY_CONNECTED"),
        "its weights are per-channel",
        lambda operator: (
            operator.get_input(1).is_per_channel and (operator.is_hybrid or operator.get_input(1).dtype is _UINT8)
        ),
    ),
    Rule(
        "weight_only",
        WEIGHTED_BUILTINS,
        "only its weights are quantized, and it quantizes the input too",
        lambda operator: operator.is_hybrid and operator.graph.format == "circle",
    ),
    Rule(
        "hybrid_batch",
        parse_op_types("CONV_2D DEPTHWISE_CONV_2D"),
        "only its weights are quantized, and its batch size may exceed 1",
        lambda operator: operator.is_hybrid and _get_size(operator.get_input(0), 0) != 1,
        is_crash=True,
    ),
    Rule(
        "mixed_scales",
        SCALE_PRESERVING_BUILTINS - {"CONCATENATION"},
        "its operands have different scales",
        lambda operator: len({value.quantization for value in operator.quantized_operands}) > 1,
    ),
    Rule(
        "quantized_cast",
        parse_op_types("CAST"),
        "its operands are quantized",
        lambda operator: operator.graph.format == "circle" and operator.quantized_operands,
    ),
    Rule(
        "int8_arg_max",
        parse_op_types("ARG_MAX ARG_MIN"),
        "it reads int8 as uint8",
        lambda operator: operator.get_input(0).dtype is _INT8,
    ),
    Rule(
        "int8_resize",
        parse_op_types("RESIZE_BILINEAR"),
        "it is int8 with half_pixel_centers",
        lambda operator: operator.result.dtype is _INT8 and operator.options.get("halfPixelCenters"),
    ),
    Rule(
        "softmax_scale",
        parse_op_types("SOFTMAX"),
        "its uint8 result does not have scale 1/256 and zero point 0",
        _has_unsupported_softmax_quantization,
    ),
    Rule(
        "l2_scale",
        parse_op_types("L2_NORMALIZATION"),
        "its result does not have scale 1/128 and zero point 128",
        _has_unsupported_norm_quantization,
    ),
)


def find_matching_rules(graph: TfliteGraph) -> Iterator[tuple[Node, Rule]]:
    """Yield each operator of `graph` with each rule that it matches."""
    model = _Model(graph)
    for node in graph.nodes:
        operator = _Operator(model, node)
        for rule in RULES:
            if (rule.ops is None or node.op in rule.ops) and rule.matches(operator):
                yield node, rule


def find_known_bug(graph: TfliteGraph) -> str | None:
    """Return what onert does to the first affected operator of `graph`, as a verb phrase with the cause, or None."""
    for node, rule in find_matching_rules(graph):
        subject = f"{node} of {graph.display_name}"
        return (
            f"crashes on {subject}: {rule.cause}" if rule.is_crash else f"computes {subject} incorrectly: {rule.cause}"
        )
    return None
