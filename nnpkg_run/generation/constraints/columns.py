"""Propagating per-column constraints backward through operators that select, concatenate or scale columns.

A *column* is one index along a tensor's last axis. In a table of features, one column may be an index into an
embedding while the next one is a price, so each needs a constraint of its own. In this module, `constraint` is the
constraint on an operator's output, and `width` is the size of a last axis.
"""

import math
from collections.abc import Sequence

import numpy as np

from ...model.graph import TensorId
from ...tensor.dtypes import Array
from ..shapes.inference_context import UnknownShapeError
from .operand_context import OperandUse
from .value_constraint import UNCONSTRAINED, ValueConstraint

MAX_COLUMNS = 1024  # each column is analyzed and sampled separately, which would be too slow for wider tensors


def _is_last_axis(axis: int, rank: int) -> bool:
    return axis in (-1, rank - 1)


def _is_mask_bit_set(use: OperandUse, attribute: str, bit: int) -> bool:
    """Return True if `bit` is set in one of the bit masks of tflite's STRIDED_SLICE."""
    return bool(use.get_attribute(attribute, 0) >> bit & 1)


def _find_sliced_columns(use: OperandUse, rank: int, width: int) -> Sequence[int] | None:
    # OperandUse numbers the operands of tflite's slice and split operators as ONNX does.
    starts, ends, axes, steps = (use.get_constant(operand) for operand in range(1, 5))
    if starts is None or ends is None:
        return None
    if (use.has_operand(3) and axes is None) or (use.has_operand(4) and steps is None):
        return None
    sliced_axes = range(starts.size) if axes is None else axes.tolist()
    for index, axis in enumerate(sliced_axes):
        if not _is_last_axis(axis, rank):
            continue
        start = int(starts[index])
        end = int(ends[index])
        step = 1 if steps is None else int(steps[index])
        if use.node.op == "SLICE":  # its third operand is a size, where -1 means the rest of the axis
            end = width if end < 0 else start + end
        elif _is_mask_bit_set(use, "shrinkAxisMask", index):
            return [start % width]
        has_start = not _is_mask_bit_set(use, "beginMask", index)
        has_end = not _is_mask_bit_set(use, "endMask", index)
        return range(width)[start if has_start else None : end if has_end else None : step]
    return None


def _find_split_columns(use: OperandUse, output_id: TensorId, rank: int, width: int) -> Sequence[int] | None:
    axis_operand = use.get_constant(2)
    axis = use.get_attribute("axis", 0) if axis_operand is None else int(axis_operand.item())
    if not _is_last_axis(axis, rank):
        return None
    output_count = len(use.node.outputs)
    sizes_operand = use.get_constant(1)
    if sizes_operand is None:
        sizes = use.get_attribute("split", [math.ceil(width / output_count)] * output_count)
    else:
        sizes = sizes_operand.tolist()
    if min(sizes) < 0:  # in tflite, -1 means the remainder
        return None
    output_index = use.node.outputs.index(output_id)
    return range(width)[sum(sizes[:output_index]) : sum(sizes[: output_index + 1])]


def _find_gathered_columns(use: OperandUse, rank: int, width: int) -> Sequence[int] | None:
    axis = -1 if use.node.canonical_op == "ArrayFeatureExtractor" else use.get_attribute("axis", 0)
    indices = use.get_constant(1)
    if indices is None or not _is_last_axis(axis, rank):
        return None
    return list((indices.ravel() % width).tolist())


def _find_selected_columns(use: OperandUse, output_id: TensorId) -> Sequence[int] | None:
    """Return the input column of each column of `output_id`, or None if the node does not select fixed columns."""
    shape = use.context.find_static_shape(use.node.inputs[0])
    if not shape or not 1 < shape[-1] <= MAX_COLUMNS:
        return None
    match use.node.canonical_op:
        case "Slice" | "SLICE":
            return _find_sliced_columns(use, len(shape), shape[-1])
        case "Split":
            return _find_split_columns(use, output_id, len(shape), shape[-1])
        case _:
            return _find_gathered_columns(use, len(shape), shape[-1])


def propagate_selection(use: OperandUse, constraint: ValueConstraint, output_id: TensorId) -> ValueConstraint:
    """Return the constraint on the data operand of Gather, Slice or Split, given `constraint` on `output_id`."""
    input_columns = _find_selected_columns(use, output_id)
    if input_columns is None:
        return constraint.merge_positional_constraints()
    input_constraint = UNCONSTRAINED
    for output_column, input_column in enumerate(input_columns):
        # Selecting one column may remove the axis, and the output's columns then lie along another axis.
        column = constraint.get_column(output_column) if len(input_columns) > 1 else constraint
        input_constraint &= ValueConstraint(columns={input_column: column.merge_positional_constraints()})
    return input_constraint


def is_width_preserved(use: OperandUse) -> bool:
    """Return True if the node's first input and first output have last axes of the same static size."""
    input_shape = use.context.infer_shape(use.node.inputs[0])
    output_shape = use.context.infer_shape(use.node.outputs[0])
    if not input_shape or not output_shape:
        return False
    return isinstance(input_shape[-1], int) and input_shape[-1] == output_shape[-1]


def propagate_concatenation(use: OperandUse, constraint: ValueConstraint) -> ValueConstraint | None:
    """Return the constraint on one operand of a Concat along the last axis; None for other axes or unknown shapes."""
    is_stack = use.node.op == "PACK"  # adds an axis, along which each operand has size 1
    try:
        output_rank = len(use.get_shape(use.operand_index)) + is_stack
        if not _is_last_axis(use.get_attribute("axis", 0), output_rank):
            return None
        *preceding_widths, width = (
            1 if is_stack else use.get_dim(operand, -1) for operand in range(use.operand_index + 1)
        )
    except UnknownShapeError:
        return None
    start = sum(preceding_widths)
    if width == 1:
        return constraint.get_column(start).merge_positional_constraints()
    columns = {index: constraint.get_column(start + index).merge_positional_constraints() for index in range(width)}
    return ValueConstraint(columns=columns)


def invert_affine_by_column(
    constraint: ValueConstraint, factor: Array | float, offset: Array | float
) -> ValueConstraint:
    """Return the constraint on `x`, given `constraint` on `factor * x + offset`.

    Unlike `ValueConstraint.invert_affine`, this keeps the columns separate if `factor` and `offset` are scalars or
    have one value per column.
    """
    factors, offsets = np.broadcast_arrays(np.atleast_1d(factor), np.atleast_1d(offset))
    if factors.size == 1 and constraint.columns:
        columns = {index: column.invert_affine(factor, offset) for index, column in constraint.columns.items()}
        return constraint.drop_columns().invert_affine(factor, offset) & ValueConstraint(columns=columns)

    width = factors.shape[-1]
    has_value_per_column = 1 < width == factors.size <= MAX_COLUMNS
    needs_per_column_inverse = constraint.is_bounded or constraint.columns or constraint.boundary_values.fraction
    if not has_value_per_column or not needs_per_column_inverse or constraint.exact_values is not None:
        return constraint.invert_affine(factor, offset)

    factors = factors.ravel()
    offsets = offsets.ravel()
    columns = {
        index: constraint.get_column(index).invert_affine(factors[index], offsets[index]) for index in range(width)
    }
    # Ascending offsets that are added to indices mean that several embedding tables are concatenated into one.
    # Each column must then stay within its own table, which ends at the next offset.
    is_shifted_index = constraint.is_integral and (factors == 1).all()
    if is_shifted_index and (np.diff(offsets) > 0).all() and offsets[0] == constraint.low:
        table_sizes = [*np.diff(offsets).tolist(), constraint.high - offsets[-1] + 1]
        for index, table_size in enumerate(table_sizes):
            columns[index] &= ValueConstraint(columns[index].reason, 0, table_size - 1)
    return ValueConstraint(columns=columns)
