"""Convert images between the channels-first (NCHW) and channels-last (NHWC) layouts.

The letters are the axes: batch (N), channels (C), height (H) and width (W). `TensorInfo.layout` is set only for a 4-D
tensor that is known to be an image. For other tensors, a layout can only be inferred from shapes.
"""

from dataclasses import replace

import numpy as np

from ..errors import UsageError
from .dtypes import Array
from .info import Shape, StaticShape, TensorInfo, are_shapes_compatible, format_shape

type Permutation = tuple[int, ...]  # the `axes` argument of np.transpose

NHWC = "NHWC"
NCHW = "NCHW"
MODEL_LAYOUT = "model"  # marks 4-D data from an ONNX .pb file: it is NCHW if it is an image, which is unknown
PERMUTATIONS = {NHWC: (0, 2, 3, 1), NCHW: (0, 3, 1, 2)}  # transposes the other layout into the key's
OTHER_LAYOUT = {NHWC: NCHW, NCHW: NHWC}
_SPATIAL_RANKS = range(3, 6)  # a batch axis, a channel axis, and one to three spatial axes


def transpose_array(array: Array, layout: str) -> Array:
    """Return `array`, which is in the other layout, as a contiguous array in `layout`."""
    return np.ascontiguousarray(np.asarray(array).transpose(PERMUTATIONS[layout]))


def transpose_shape(shape: Shape, layout: str) -> Shape:
    """Return `shape`, which is in the other layout, in `layout`."""
    return _permute_shape(shape, PERMUTATIONS[layout])


def transpose_static_shape(shape: StaticShape, layout: str) -> StaticShape:
    """Return `shape`, which is in the other layout, in `layout`."""
    return tuple(shape[axis] for axis in PERMUTATIONS[layout])


def transpose_info(info: TensorInfo, layout: str) -> TensorInfo:
    """Return the metadata that an image in the other layout has after transposition to `layout`."""
    return replace(permute_info(info, PERMUTATIONS[layout]), layout=layout)


def permute_info(info: TensorInfo, axes: Permutation) -> TensorInfo:
    """Return `info` with the shape and quantization axis that the tensor has after `transpose(axes)`."""
    quantization = info.quantization
    if quantization and quantization.axis is not None:
        quantization = replace(quantization, axis=axes.index(quantization.axis % len(axes)))
    return replace(info, shape=_permute_shape(info.shape, axes), quantization=quantization)


def _permute_shape(shape: Shape, axes: Permutation) -> Shape:
    return None if shape is None else tuple(shape[axis] for axis in axes)


def invert_permutation(axes: Permutation) -> Permutation:
    return tuple(axes.index(axis) for axis in range(len(axes)))


def find_channel_permutation(shape: Shape, target_shape: Shape) -> Permutation | None:
    """Return the permutation to channels-last or channels-first after which `shape` best matches `target_shape`.

    Return None if neither matches better than `shape` does unchanged.
    """
    if shape is None or target_shape is None or len(shape) != len(target_shape) or len(shape) not in _SPATIAL_RANKS:
        return None

    def count_matching_dims(axes: Permutation) -> int:
        """Return the number of static dimensions that match `target_shape`, or -1 if any conflicts."""
        permuted_shape = tuple(shape[axis] for axis in axes)
        if not are_shapes_compatible(permuted_shape, target_shape):
            return -1
        return sum(isinstance(dim, int) and dim == target_dim for dim, target_dim in zip(permuted_shape, target_shape))

    identity = tuple(range(len(shape)))
    to_channels_last = (0, *range(2, len(shape)), 1)
    to_channels_first = invert_permutation(to_channels_last)
    best_axes = max(identity, to_channels_last, to_channels_first, key=count_matching_dims)  # the first wins a tie
    return None if best_axes == identity else best_axes


def describe_channel_order(axes: Permutation) -> str:
    """Return the name of the axis order that `axes`, a result of `find_channel_permutation`, produces."""
    if len(axes) == 3:  # both permutations are (0, 2, 1), so the channel axis is unknown
        return "stored with its last two axes swapped"
    return "channels-last" if axes[-1] == 1 else "channels-first"


def is_layout_significant(shape: Shape, layout: str) -> bool:
    """Return True if NHWC and NCHW may store the elements of an image, of `shape` in `layout`, in different orders."""
    nhwc_shape = shape if layout == NHWC else transpose_shape(shape, NHWC)
    if not nhwc_shape:
        return True
    _, height, width, channel_count = nhwc_shape
    return channel_count != 1 and (height, width) != (1, 1)


def create_ambiguous_layout_error(label: str) -> UsageError:
    return UsageError(
        f"{label} could be channels-last (NHWC) or channels-first (NCHW)",
        "select the layout with --layout channels-last or --layout model",
    )


def find_transposition(
    source: TensorInfo, target: TensorInfo, assumed_layout: str | None, source_label: str
) -> str | None:
    """Return the layout to transpose `source` into so that it matches `target`, or None if it needs no transposition.

    If both tensors record a layout, those decide. Otherwise the shapes decide. If `source` matches both with and
    without transposition, the tensor that records no layout has `assumed_layout`. If that is None too, raise
    UsageError, naming the data by `source_label`.
    """
    if source.shape is None or len(source.shape) != 4:
        return None
    if target.layout in PERMUTATIONS:
        new_layout = target.layout
        source_layout = NCHW if source.layout == MODEL_LAYOUT else source.layout
        if source_layout:
            return None if source_layout == new_layout else new_layout
    elif source.layout in PERMUTATIONS:
        # A target without a layout accepts an image in the session's layout, NHWC by default, if the shape matches.
        session_layout = assumed_layout or NHWC
        if source.layout == session_layout and are_shapes_compatible(source.shape, target.shape):
            return None
        new_layout = OTHER_LAYOUT[source.layout]
    else:
        return None

    transposed_shape = transpose_shape(source.shape, new_layout)
    if not are_shapes_compatible(transposed_shape, target.shape):
        return None
    if not are_shapes_compatible(source.shape, target.shape):
        return new_layout
    if assumed_layout:
        return None if assumed_layout == target.layout else new_layout
    if transposed_shape != source.shape or is_layout_significant(transposed_shape, new_layout):
        raise create_ambiguous_layout_error(f"{source_label}, of shape {format_shape(source.shape)},")
    return None


def are_layout_compatible(first: TensorInfo, second: TensorInfo) -> bool:
    """Return True if the shapes are compatible, directly or after transposing a tensor that is known to be an image."""
    return (
        are_shapes_compatible(first.shape, second.shape)
        or _is_compatible_when_transposed(first, second.shape)
        or _is_compatible_when_transposed(second, first.shape)
    )


def _is_compatible_when_transposed(info: TensorInfo, other_shape: Shape) -> bool:
    if info.layout not in OTHER_LAYOUT:
        return False
    return are_shapes_compatible(transpose_shape(info.shape, OTHER_LAYOUT[info.layout]), other_shape)
