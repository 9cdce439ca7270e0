"""Rules for operands whose elements are only valid together: shapes, axes, slice bounds and split sizes.

A range cannot describe such an operand: the shape of a Reshape, for example, must have the right product. So each
`choose_*` function (a *chooser*) picks all elements at random, and `make_exact_rule` turns it into a rule. Operands
are numbered as in the ONNX operator, and operand 0 is usually the data.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..shapes.inference_context import UnknownShapeError
from .operand_context import OperandUse, Rule
from .value_constraint import ValueConstraint

type Chooser = Callable[[OperandUse], Any]

MAX_FREE_SIZE = 8  # for a size or count that nothing else determines; keeps tensors small and loops short
_MAX_PADDING = 3  # per side; keeps tensors small
_MAX_CROP_MARGIN = 0.4  # per side, as a fraction of the axis; below 0.5, so that the region is not empty
_COL2IM_CANDIDATE_COUNT = 16  # padding can make an image size non-positive, so the best of several is used


def make_exact_rule(
    description: str, chooser: Chooser, low: float = 0, high: float = 0, determines_size: bool = False
) -> Rule:
    """Return a rule whose `exact_values` come from `chooser`.

    If the chooser fails, the rule falls back to `low`..`high`, a range that is safe for each element on its own.
    It is integral if `high` is an int. The constraint's reason is `description` followed by the node.
    """

    def infer_operand_constraint(use: OperandUse) -> ValueConstraint:
        fallback = ValueConstraint(
            f"{description} {use.node}", low, high, is_integral=isinstance(high, int), determines_size=determines_size
        )
        try:
            element_count = use.element_count
            values = np.asarray(chooser(use), float)
        except UnknownShapeError, ValueError, IndexError, ZeroDivisionError:  # shapes are unknown, or invalid here
            return fallback
        return replace(fallback, exact_values=values) if values.size == element_count else fallback

    return infer_operand_constraint


def make_shape_rule(chooser: Chooser) -> Rule:
    return make_exact_rule("a shape for", chooser, 1, MAX_FREE_SIZE, determines_size=True)


def make_coordinate_rule(get_indexed_shape: Callable[[OperandUse], Sequence[int]]) -> Rule:
    """Return a rule for GatherND-style indices, whose last axis holds one coordinate per axis of the indexed tensor."""

    def infer_coordinates_constraint(use: OperandUse) -> ValueConstraint:
        coordinate_count = use.get_shape(use.operand_index)[-1]
        sizes = get_indexed_shape(use)[use.get_attribute("batch_dims", 0) :][:coordinate_count]
        if not sizes or not all(sizes):
            raise UnknownShapeError
        reason = f"coordinates for {use.node}"
        # Engines disagree on which of two writes to one element wins. Sorted values are drawn without duplicates.
        is_scatter = "scatter" in use.node.canonical_op.lower()
        columns = {axis: ValueConstraint(reason, 0, size - 1, is_sorted=is_scatter) for axis, size in enumerate(sizes)}
        if len(sizes) == 1:
            return replace(columns[0], is_integral=True)
        return ValueConstraint(reason, 0, max(sizes) - 1, is_integral=True, columns=columns)

    return infer_coordinates_constraint


def _draw_small_sizes(use: OperandUse, count: int) -> list[int]:
    return [int(size) for size in use.rng.integers(2, 6, count)]


def _draw_factors(use: OperandUse, product: int, count: int) -> list[int]:
    """Return `count` integers that multiply to `product`, by assigning each prime factor to a random one."""
    factors = [1] * count
    if not product:
        return [0, *factors[1:]]
    prime = 2
    while product > 1:
        candidates = range(prime, math.isqrt(product) + 1)
        prime = next((divisor for divisor in candidates if product % divisor == 0), product)
        factors[use.rng.integers(count)] *= prime
        product //= prime
    return factors


def _draw_axes(use: OperandUse, candidates: Sequence[int], count: int) -> list[int]:
    """Return `count` distinct axes from `candidates`, in ascending order."""
    return sorted(use.rng.choice(list(candidates), count, replace=False).tolist())


def _get_declared_shape(use: OperandUse) -> Sequence[int] | None:
    """Return the node's declared output shape, if the operand has one element for each of its axes."""
    shape = use.declared_output_shape
    return shape if shape is not None and len(shape) == use.element_count else None


def _resolve_axes(use: OperandUse, operand: int, count: int) -> list[int]:
    """Return the axes in the optional `operand`: its constant value, `count` random axes, or the first `count`."""
    constant = use.get_constant(operand)
    if constant is not None:
        return list(constant.ravel().tolist())
    if use.has_operand(operand):
        return _draw_axes(use, range(len(use.get_shape(0))), count)
    return list(range(count))


def choose_output_shape(use: OperandUse) -> Sequence[int]:
    return _get_declared_shape(use) or _draw_small_sizes(use, use.element_count)


def choose_reshape_shape(use: OperandUse) -> Sequence[int]:
    # Without `allowzero`, a 0 in the shape means "copy the input's size", so an empty axis must be written as -1.
    declared_shape = _get_declared_shape(use)
    if declared_shape and (all(declared_shape) or use.get_attribute("allowzero")):
        return declared_shape
    producer = use.graph.producers.get(use.tensor_id)
    if producer and producer.canonical_op == "Concat":  # the graph may fix some of the sizes
        raise UnknownShapeError
    sizes = _draw_factors(use, math.prod(use.get_shape(0)), use.element_count)
    return [size or -1 for size in sizes]


def choose_expand_shape(use: OperandUse) -> Sequence[int]:
    rank = use.element_count
    data_shape = ((1,) * rank + use.get_shape(0))[-rank:]
    if declared_shape := _get_declared_shape(use):
        return declared_shape
    random_sizes = _draw_small_sizes(use, rank)
    return [random_size if size == 1 else size for size, random_size in zip(data_shape, random_sizes)]


def choose_tile_repeats(use: OperandUse) -> Sequence[int]:
    if declared_shape := _get_declared_shape(use):
        return [output_size // input_size for output_size, input_size in zip(declared_shape, use.get_shape(0))]
    return _draw_small_sizes(use, use.element_count)


def choose_axes(use: OperandUse) -> list[int]:
    """Return axes of the data. Empty axes are avoided if possible, since reducing one gives infinity or NaN."""
    shape = use.get_shape(0)
    nonempty_axes = [axis for axis, size in enumerate(shape) if size]
    candidates = nonempty_axes if len(nonempty_axes) >= use.element_count else range(len(shape))
    return _draw_axes(use, candidates, use.element_count)


def choose_dft_axis(use: OperandUse) -> list[int]:
    """Return a signal axis: neither the batch axis, nor the last one, which holds real and imaginary parts."""
    return _draw_axes(use, range(1, len(use.get_shape(0)) - 1), use.element_count)


def choose_squeeze_axes(use: OperandUse) -> list[int]:
    unit_axes = [axis for axis, size in enumerate(use.get_shape(0)) if size == 1]
    return _draw_axes(use, unit_axes, use.element_count)


def choose_unsqueeze_axes(use: OperandUse) -> list[int]:
    output_rank = len(use.get_shape(0)) + use.element_count
    declared_unit_axes = [axis for axis, size in enumerate(use.declared_output_shape or ()) if size == 1]
    if len(declared_unit_axes) == use.element_count:
        return declared_unit_axes
    return _draw_axes(use, range(output_rank), use.element_count)


def choose_permutation(use: OperandUse) -> list[int]:
    return list(use.rng.permutation(use.element_count))


def choose_slice_operand(use: OperandUse) -> Sequence[int]:
    """Return the starts, ends, axes or steps of a non-empty Slice.

    All four are drawn in the same order for each operand, from the same stream, so that they agree.
    """
    axes = _resolve_axes(use, 3, use.element_count)
    sizes = np.array([use.get_shape(0)[axis] for axis in axes])
    constant_starts = use.get_constant(1)
    constant_ends = use.get_constant(2)
    start_limits = sizes
    if constant_ends is not None:
        start_limits = np.clip(np.where(constant_ends < 0, constant_ends + sizes, constant_ends), 0, sizes)
    if constant_starts is None:
        starts = use.rng.integers(0, np.maximum(start_limits, 1))
    else:
        starts = np.where(constant_starts < 0, constant_starts + sizes, constant_starts)
    ends = use.rng.integers(np.minimum(starts + 1, sizes), sizes + 1)
    steps = use.rng.integers(1, 3, use.element_count)
    return list((starts, ends, axes, steps)[use.operand_index - 1])


def choose_tflite_slice_operand(use: OperandUse) -> Sequence[int]:
    """Return the `begin` (operand 1) or the `size` (operand 2) of tflite's SLICE."""
    data_shape = np.array(use.get_shape(0))
    begin = use.get_constant(1)
    if begin is None:
        constant_size = use.get_constant(2)
        min_size = 1 if constant_size is None else np.maximum(constant_size, 1)
        begin = use.rng.integers(0, data_shape - min_size + 1)
    if use.operand_index == 1:
        return list(begin)
    return list(use.rng.integers(1, data_shape - begin + 1))


def choose_update_offsets(use: OperandUse) -> Sequence[int]:
    """Return offsets at which the update of DYNAMIC_UPDATE_SLICE (operand 1) fits within the data."""
    return list(use.rng.integers(0, np.subtract(use.get_shape(0), use.get_shape(1)) + 1))


def choose_split_sizes(use: OperandUse) -> Sequence[int]:
    """Return sizes that sum to the size of the split axis. None is 0, if the axis is long enough."""
    axis_operand = use.get_constant(2)
    axis = use.get_attribute("axis", 0) if axis_operand is None else int(axis_operand.item())
    axis_size = use.get_dim(0, axis)
    part_count = use.element_count
    min_size = int(axis_size >= part_count)
    return list(min_size + use.rng.multinomial(axis_size - min_size * part_count, [1 / part_count] * part_count))


def choose_pads(use: OperandUse) -> Sequence[int]:
    """Return padding amounts. In the modes that copy data, such as reflect, each is smaller than its axis."""
    if use.get_attribute("mode", b"constant") in (b"constant", b"edge"):
        return list(use.rng.integers(0, _MAX_PADDING + 1, use.element_count))
    sizes = [use.get_shape(0)[axis] for axis in _resolve_axes(use, 3, use.element_count // 2)]
    limits = np.clip(sizes, 1, _MAX_PADDING + 1)
    # ONNX lists all leading pads and then all trailing pads; tflite lists both for each axis.
    limits = np.tile(limits, 2) if use.graph.format == "onnx" else np.repeat(limits, 2)
    return list(use.rng.integers(0, limits))


def _list_resize_axes(use: OperandUse) -> list[tuple[int, bool]]:
    """Return (axis, is_spatial) for each axis that Resize takes a value for. Engines resize only spatial axes."""
    rank = len(use.get_shape(0))
    first_spatial_axis = min(2, rank - 2)
    return [(axis, axis % rank >= first_spatial_axis) for axis in use.get_attribute("axes", range(rank))]


def choose_resize_scales(use: OperandUse) -> Sequence[float]:
    min_scale = 1 if use.node.op == "Upsample" else 0.5
    return [use.rng.uniform(min_scale, 3) if is_spatial else 1 for _, is_spatial in _list_resize_axes(use)]


def choose_resize_sizes(use: OperandUse) -> Sequence[int]:
    shape = use.get_shape(0)
    return [
        int(use.rng.integers(2, 2 * shape[axis] + 2)) if is_spatial else shape[axis]
        for axis, is_spatial in _list_resize_axes(use)
    ]


def choose_resize_roi(use: OperandUse) -> Sequence[float]:
    """Return a region of interest in normalized coordinates: all starts, then all ends."""
    margins = [use.rng.uniform(0, _MAX_CROP_MARGIN, 2) * is_spatial for _, is_spatial in _list_resize_axes(use)]
    starts = [leading for leading, _ in margins]
    ends = [1 - trailing for _, trailing in margins]
    return starts + ends


def choose_affine_grid_size(use: OperandUse) -> Sequence[int]:
    batch_size = use.get_dim(0, 0)
    return [batch_size, *_draw_small_sizes(use, use.element_count - 1)]


def choose_unpool_shape(use: OperandUse) -> Sequence[int]:
    shape = use.get_shape(0)
    kernel_shape = use.get_attribute("kernel_shape")
    strides = use.get_attribute("strides", [1] * len(kernel_shape))
    spatial_sizes = [(size - 1) * stride + kernel for size, stride, kernel in zip(shape[2:], strides, kernel_shape)]
    return _get_declared_shape(use) or [*shape[:2], *spatial_sizes]


def choose_col2im_operand(use: OperandUse) -> Sequence[int]:
    """Return Col2Im's image shape (operand 1) or block shape (operand 2), for 1 channel unless more are declared."""
    rank = use.element_count
    _, values_per_block, block_count = use.get_shape(0)
    block_shape = use.get_constant(2)
    if block_shape is None:
        channel_count = use.declared_output_shape[1] if use.declared_output_shape else 1
        block_shape = np.array(_draw_factors(use, values_per_block // channel_count, rank))
    if use.operand_index == 2:
        return list(block_shape)
    total_padding = np.reshape(use.get_attribute("pads", [0] * 2 * rank), (2, rank)).sum(axis=0)
    dilated_block_shape = np.multiply(use.get_attribute("dilations", 1), block_shape - 1) + 1
    image_shapes = []
    for _ in range(_COL2IM_CANDIDATE_COUNT):
        blocks_per_axis = np.array(_draw_factors(use, block_count, rank))
        last_block_start = np.multiply(blocks_per_axis - 1, use.get_attribute("strides", 1))
        image_shapes.append(last_block_start + dilated_block_shape - total_padding)
    return list(max(image_shapes, key=np.min))


def choose_segment_ids(use: OperandUse) -> Sequence[int]:
    """Return sorted ids that start at 0 and have no gaps."""
    return [0, *np.cumsum(use.rng.integers(0, 2, use.element_count - 1))]
