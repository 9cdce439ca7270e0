"""Rules that find boundary values: the constants, thresholds, categories and words that an operator tests for.

These rules do not restrict what is valid. They direct sampling to the values at which the model's behaviour changes,
and to the region that its real data lies in. Each returns a constraint on the operand that `use` identifies.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...tensor.dtypes import DType
from .columns import MAX_COLUMNS
from .operand_context import OperandUse, is_integer_type
from .value_constraint import UNCONSTRAINED, BoundaryValues, ValueConstraint

_MAX_COMPARED_CONSTANTS = 64  # a larger constant is data, and not a set of special values
_MAX_CLAMP_LIMIT = 10_000  # a limit of larger magnitude only guards against overflow
_MIN_CENTER_MAGNITUDE = 8  # the default distribution of floats already covers centers up to this magnitude
_MAX_REFERENCE_ROWS = 256  # class means, neighbours or support vectors to use; enough to locate the data

# Fractions of a tensor's elements that are boundary values.
_IMPUTED_FRACTION = 0.2  # most elements should be real data
COMPARISON_FRACTION = 0.5  # other values matter just as much
_DOMINANT_FRACTION = 0.9  # the operator treats all other values alike

# The attributes in which encoders and vectorizers list their keys.
_KEY_ATTRIBUTES = (
    *("cats_strings", "cats_int64s"),
    *("keys_strings", "keys_int64s", "keys_floats"),
    *("pool_strings", "pool_int64s"),
    "keys_tensor",
)
_SPLIT_ATTRIBUTES = ("nodes_values", "nodes_values_as_tensor", "nodes_splits")
_EQUALITY_SPLIT_MODES = (b"BRANCH_EQ", b"BRANCH_NEQ", 4, 5)  # TreeEnsemble uses numbers; its predecessors use names


def _to_list(values: Any) -> Any:
    """Return an array, a list attribute or a TensorProto attribute as a flat list."""
    if hasattr(values, "data_type"):
        from ...model.onnx.schema import to_array  # a tflite model does not need protobuf

        values = to_array(values)
    return values.ravel().tolist() if isinstance(values, np.ndarray) else values


def _list_distinct_values(values: Any) -> tuple[Any, ...]:
    """Return the distinct strings or finite numbers in `values`, in order of first appearance."""
    items = (item.decode(errors="surrogateescape") if isinstance(item, bytes) else item for item in _to_list(values))
    return tuple(dict.fromkeys(item for item in items if isinstance(item, str) or np.isfinite(item)))


def _make_point_constraint(reason: str, points: Any, fraction: float) -> ValueConstraint:
    boundary_values = BoundaryValues(reason, points=_list_distinct_values(points), fraction=fraction)
    return ValueConstraint(boundary_values=boundary_values)


def _make_threshold_constraint(reason: str, thresholds: Iterable[float], fraction: float) -> ValueConstraint:
    return ValueConstraint(boundary_values=BoundaryValues(reason, thresholds=tuple(thresholds), fraction=fraction))


def find_compared_constants(use: OperandUse) -> ValueConstraint:
    constant = use.get_constant(use.other_operand)
    if constant is None:  # it may be a string constant
        constant = use.graph.get_constant(use.node.get_input(use.other_operand))
    if constant is None or constant.dtype == bool or constant.size > _MAX_COMPARED_CONSTANTS:
        return UNCONSTRAINED
    reason = f"the constants compared in {use.node}"
    if use.node.canonical_op in ("Equal", "NOT_EQUAL"):
        return _make_point_constraint(reason, constant, COMPARISON_FRACTION)
    return _make_threshold_constraint(reason, _list_distinct_values(constant), COMPARISON_FRACTION)


def find_binarizer_threshold(use: OperandUse) -> ValueConstraint:
    threshold = use.get_attribute("threshold", 0.0)
    return _make_threshold_constraint(f"the threshold of {use.node}", [threshold], COMPARISON_FRACTION)


def find_missing_value(use: OperandUse) -> ValueConstraint:
    """Return the placeholder that an Imputer replaces. For floats it is often NaN, so it is not an ordinary point."""
    reason = f"the missing value of {use.node}"
    if use.get_attribute("imputed_value_int64s"):
        return _make_point_constraint(reason, [use.get_attribute("replaced_value_int64", 0)], _IMPUTED_FRACTION)
    missing_value = use.get_attribute("replaced_value_float", 0.0)
    boundary_values = BoundaryValues(reason, fraction=_IMPUTED_FRACTION, missing_value=missing_value)
    return ValueConstraint(boundary_values=boundary_values)


def find_clamp_limits(use: OperandUse) -> ValueConstraint:
    """Return the limits that Clip, Min or Max clamps an integer to, such as a maximum time step, as thresholds."""
    if not is_integer_type(use.get_source_dtype()):
        return UNCONSTRAINED
    limits = []
    for operand in range(len(use.node.inputs)):
        constant = use.get_constant(operand)
        if constant is not None and constant.size == 1 and 1 < abs(constant.item()) <= _MAX_CLAMP_LIMIT:
            limits.append(float(constant.item()))
    if not limits:
        return UNCONSTRAINED
    return _make_threshold_constraint(f"the limits of {use.node}", limits, COMPARISON_FRACTION)


def find_subtracted_centers(use: OperandUse) -> ValueConstraint:
    """Return per-column thresholds from constant rows, such as class means, that Sub or CDist measures distance to.

    This applies only to tabular models, whose inputs have at most two axes.
    """
    centers_id = use.node.inputs[use.other_operand]
    centers = use.graph.get_constant(use.context.subgraph_sources.get(centers_id, centers_id))
    if centers is None or centers.dtype.kind != "f" or not centers.ndim or not 1 < centers.shape[-1] <= MAX_COLUMNS:
        return UNCONSTRAINED
    is_tabular = all(len(shape) <= 2 for shape in use.context.input_shapes.values())
    if not is_tabular or abs(centers).max(initial=0) <= _MIN_CENTER_MAGNITUDE:
        return UNCONSTRAINED
    reason = f"near the constants subtracted in {use.node}"
    rows = centers.reshape(-1, centers.shape[-1])[:_MAX_REFERENCE_ROWS]
    columns = {
        index: _make_threshold_constraint(reason, _list_distinct_values(values), _DOMINANT_FRACTION)
        for index, values in enumerate(rows.T)
    }
    return ValueConstraint(columns=columns)


def find_support_vectors(use: OperandUse) -> ValueConstraint:
    vector_count = use.get_attribute("n_supports", 0) or sum(use.get_attribute("vectors_per_class", []))
    if not vector_count:  # a linear SVM
        return UNCONSTRAINED
    vectors = np.reshape(use.get_attribute("support_vectors", []), (vector_count, -1))[:_MAX_REFERENCE_ROWS]
    reason = f"from the support vectors of {use.node}"
    columns = {
        index: _make_point_constraint(reason, values, _DOMINANT_FRACTION) for index, values in enumerate(vectors.T)
    }
    return ValueConstraint(columns=columns)


def find_encoder_keys(use: OperandUse) -> ValueConstraint:
    """Return the categories of an encoder, or the vocabulary of a vectorizer, as points."""
    op_type = use.node.canonical_op
    key_lists = [keys for name in _KEY_ATTRIBUTES if (keys := use.get_attribute(name))]
    if op_type == "CategoryMapper" and use.get_dtype(0) is not DType.STRING:
        key_lists = key_lists[1:]  # it lists strings, then integers, and the input type decides the direction
    rejects_unknown_keys = op_type == "OneHotEncoder" and not use.get_attribute("zeros", 1)
    noun = "vocabulary" if op_type == "TfIdfVectorizer" else "categories"
    return _make_point_constraint(
        f"the {noun} of {use.node}",
        points=key_lists[0] if key_lists else [],
        fraction=1 if rejects_unknown_keys else _DOMINANT_FRACTION,
    )


def find_tree_splits(use: OperandUse) -> ValueConstraint:
    """Return the split values of each feature column, over all trees of an ensemble."""
    splits: Any = next((values for name in _SPLIT_ATTRIBUTES if (values := use.get_attribute(name))), [])
    features = use.get_attribute("nodes_featureids", [])
    modes = use.get_attribute("nodes_modes", [])
    points = defaultdict[int, list[float]](list)
    thresholds = defaultdict[int, list[float]](list)
    for feature, split, mode in zip(features, _to_list(splits), _to_list(modes)):
        if mode in _EQUALITY_SPLIT_MODES:
            points[feature].append(split)
        elif mode != b"LEAF":
            thresholds[feature].append(split)
    columns = {}
    for feature in sorted({*points, *thresholds}):
        boundary_values = BoundaryValues(
            reason=f"near the split values of {use.node}",
            points=_list_distinct_values(points[feature]),
            thresholds=_list_distinct_values(thresholds[feature]),
            fraction=_DOMINANT_FRACTION,
        )
        columns[feature] = ValueConstraint(boundary_values=boundary_values)
    return ValueConstraint(columns=columns)


def find_scaler_means(use: OperandUse) -> ValueConstraint:
    """Return thresholds within two standard deviations of each mean. A Scaler stores the mean and 1 / deviation."""
    means, scales = np.broadcast_arrays(use.get_attribute("offset", [0.0]), use.get_attribute("scale", [1.0]))
    columns = {}
    for index, (mean, scale) in enumerate(zip(means.tolist(), scales.tolist())):
        thresholds = [mean + z_score / (scale or 1) for z_score in (-2, -1, 0, 1, 2)]
        columns[index] = _make_threshold_constraint(f"near the means of {use.node}", thresholds, _DOMINANT_FRACTION)
    if len(columns) == 1:  # one mean and scale for all columns
        return columns[0]
    return ValueConstraint(columns=columns)


def find_quantized_range(use: OperandUse) -> ValueConstraint:
    """Return the range of floats that a quantize operator can represent, as `span`."""
    output = use.graph.get_value(use.node.outputs[0])
    if use.node.op == "QuantizeLinear":  # ONNX passes the parameters as operands, and need not declare the output
        scale = use.get_constant(1)
        zero_points = use.get_constant(2)
        if zero_points is None:
            zero_points = np.zeros(1, np.uint8)
    elif output.quantization and isinstance(output.dtype, DType):
        scale = np.ravel(output.quantization.scale)
        zero_points = np.array(output.quantization.zero_point, output.dtype)
    else:
        return UNCONSTRAINED
    if scale is None or zero_points.dtype.kind not in "iu":
        return UNCONSTRAINED
    limits = np.iinfo(zero_points.dtype)
    zero_point = int(zero_points.flat[0])
    max_scale = float(scale.max())
    return ValueConstraint(
        quantized_range=((limits.min - zero_point) * max_scale, (limits.max - zero_point) * max_scale)
    )
