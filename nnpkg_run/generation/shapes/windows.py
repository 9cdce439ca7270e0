"""Shape rules for sliding-window and other spatial operators: convolution, pooling, resizing, padding and STFT.

Each rule returns the node's output shape and records what the operator requires of its operands. A size is an int, an
array with one entry per candidate assignment of the dynamic dimensions, or NaN if unknown; see `inference_context`.
ONNX operators put the channels before the spatial axes, and tflite operators put them last.
"""

import math

import numpy as np

from .inference_context import CandidateShape, InferenceContext, UnknownShapeError, simplify_size


def _has_same_padding(context: InferenceContext) -> bool:
    return context.get_string_attribute("auto_pad", "").startswith("SAME")


def _compute_unpadded_extents(context: InferenceContext, kernel_shape: CandidateShape, rank: int) -> CandidateShape:
    """Return the input size that yields exactly one window, per spatial axis: the dilated kernel minus the padding."""
    dilations = context.get_ints_attribute("dilations", [1] * rank)
    pads = context.get_ints_attribute("pads", [0] * 2 * rank)
    return [(kernel_shape[axis] - 1) * dilations[axis] + 1 - pads[axis] - pads[axis + rank] for axis in range(rank)]


def _count_windows(
    context: InferenceContext, spatial_shape: CandidateShape, kernel_shape: CandidateShape
) -> CandidateShape:
    """Return the number of window positions along each spatial axis, and require at least one."""
    rank = len(spatial_shape)
    strides = context.get_ints_attribute("strides", [1] * rank)
    pads = context.get_ints_attribute("pads", [0] * 2 * rank)
    extents = _compute_unpadded_extents(context, kernel_shape, rank)
    window_counts = []
    for axis, size in enumerate(spatial_shape):
        if _has_same_padding(context):
            window_count = np.ceil(size / strides[axis])
        else:
            context.require_at_least(size, extents[axis])
            stride_count = (size - extents[axis]) / strides[axis]
            if context.is_flag_set("ceil_mode"):
                max_window_count = np.ceil((size + pads[axis]) / strides[axis])  # none starts in the trailing padding
                window_count = np.minimum(np.ceil(stride_count) + 1, max_window_count)
            else:
                window_count = np.floor(stride_count) + 1
        window_counts.append(simplify_size(np.maximum(window_count, 1)))
    return window_counts


def infer_conv(context: InferenceContext) -> CandidateShape:
    batch_size, channels, *spatial_shape = context.get_shape(0)
    weights_operand = 3 if context.node.op == "QLinearConv" else 1
    output_channels, channels_per_group, *kernel_shape = context.get_shape(weights_operand)
    context.require_equal(channels, channels_per_group * context.get_int_attribute("group", 1))
    return [batch_size, output_channels, *_count_windows(context, spatial_shape, kernel_shape)]


def infer_pool(context: InferenceContext) -> CandidateShape:
    batch_size, channels, *spatial_shape = context.get_shape(0)
    return [batch_size, channels, *_count_windows(context, spatial_shape, context.get_ints_attribute("kernel_shape"))]


def infer_tflite_conv_or_pool(context: InferenceContext) -> CandidateShape:
    batch_size, *spatial_shape, channels = context.get_shape(0)
    if context.node.op == "CONV_2D":
        channels = context.get_shape(1)[0]
    elif context.node.op == "DEPTHWISE_CONV_2D":
        channels = context.get_shape(1)[3]
    return [batch_size, *_count_windows(context, spatial_shape, context.get_ints_attribute("kernel_shape")), channels]


def infer_global_pool(context: InferenceContext) -> CandidateShape:
    batch_size, channels, *spatial_shape = context.get_shape(0)
    return [batch_size, channels] + [1] * len(spatial_shape)


def infer_conv_transpose(context: InferenceContext) -> CandidateShape:
    batch_size, channels, *spatial_shape = context.get_shape(0)
    input_channels, output_channels_per_group, *kernel_shape = context.get_shape(1)
    if context.get_ints_attribute("output_shape", []) or _has_same_padding(context):
        raise UnknownShapeError("attribute 'output_shape' and SAME padding are not supported")
    context.require_equal(channels, input_channels)
    rank = len(spatial_shape)
    strides = context.get_ints_attribute("strides", [1] * rank)
    output_padding = context.get_ints_attribute("output_padding", [0] * rank)
    extents = _compute_unpadded_extents(context, kernel_shape, rank)
    output_shape = [batch_size, output_channels_per_group * context.get_int_attribute("group", 1)]
    for axis, size in enumerate(spatial_shape):
        output_shape.append((size - 1) * strides[axis] + extents[axis] + output_padding[axis])
    return output_shape


def infer_resize(context: InferenceContext) -> CandidateShape:
    shape = context.get_shape(0)
    axes = context.get_ints_attribute("axes", range(len(shape)))
    if context.get_string_attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnknownShapeError("only the keep_aspect_ratio_policy 'stretch' is supported")
    if context.has_operand(3):  # sizes
        for axis, size in zip(axes, context.get_sizes(3)):
            shape[axis] = size
        return shape
    scales_operand = len(context.node.inputs) - 1  # its index depends on the opset
    if scales_operand == 0:
        raise UnknownShapeError("scales in an attribute, as before opset 9, are not supported")
    for axis, scale in zip(axes, context.get_values(scales_operand)):
        shape[axis] = simplify_size(np.floor(shape[axis] * scale))
    return shape


def infer_tflite_resize(context: InferenceContext) -> CandidateShape:
    batch_size, _, _, channels = context.get_shape(0)
    return [batch_size, *context.get_sizes(1), channels]


def infer_pad(context: InferenceContext) -> CandidateShape:
    shape = context.get_shape(0)
    pads = context.get_sizes(1, "pads")
    axis_count = len(pads) // 2
    if context.node.op == "Pad":  # ONNX lists all leading pads first
        leading_pads = pads[:axis_count]
        trailing_pads = pads[axis_count:]
    else:  # tflite lists a pair per axis
        leading_pads = pads[::2]
        trailing_pads = pads[1::2]
    is_reflecting = context.node.op == "MIRROR_PAD" or context.get_string_attribute("mode", "") == "reflect"
    axes = context.get_optional_ints(3) or range(axis_count)
    for axis, leading_pad, trailing_pad in zip(axes, leading_pads, trailing_pads):
        if is_reflecting:
            context.require_at_least(shape[axis], np.maximum(leading_pad, trailing_pad) + 1)
        shape[axis] = shape[axis] + leading_pad + trailing_pad
    return shape


def infer_depth_to_space(context: InferenceContext) -> CandidateShape:
    batch_size, channels, *spatial_shape = context.get_shape(0)
    block_size = context.get_int_attribute("blocksize")
    output_channels = context.require_divisible(channels, block_size**2)
    return [batch_size, output_channels, *(size * block_size for size in spatial_shape)]


def infer_space_to_depth(context: InferenceContext) -> CandidateShape:
    batch_size, channels, *spatial_shape = context.get_shape(0)
    block_size = context.get_int_attribute("blocksize")
    block_counts = [context.require_divisible(size, block_size) for size in spatial_shape]
    return [batch_size, channels * block_size**2, *block_counts]


def infer_grid_sample(context: InferenceContext) -> CandidateShape:
    batch_size, channels, *_ = context.get_shape(0)
    grid_batch_size, *spatial_shape, _ = context.get_shape(1)
    return [context.require_equal(batch_size, grid_batch_size), channels, *spatial_shape]


def infer_stft(context: InferenceContext) -> CandidateShape:
    batch_size, signal_length, *_ = context.get_shape(0)
    # Without the frame_length operand, a frame is as long as the window operand.
    frame_length = context.get_sizes(3)[0] if context.has_operand(3) else context.get_shape(2)[0]
    context.require_at_least(signal_length, frame_length)
    bin_count = frame_length // 2 + 1 if context.get_int_attribute("onesided", 1) else frame_length
    frame_step = context.get_sizes(1)[0]
    frame_step = np.where(frame_step == 0, math.nan, frame_step)
    frame_count = simplify_size(np.maximum((signal_length - frame_length) // frame_step + 1, 1))
    return [batch_size, frame_count, bin_count, 2]
