"""Read an image file as the value of one model input, in that input's size, channel count and axis order.

An axis order is a string such as "NHWC", with one letter for each dimension of the input: batch (N), height (H),
width (W) or channels (C).
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import UsageError
from ..system.extras import format_install_hint
from ..tensor.dtypes import Array, DType
from ..tensor.info import Role, TensorInfo, format_names
from ..tensor.layout import MODEL_LAYOUT, NCHW, NHWC, create_ambiguous_layout_error
from ..tensor.tensors import Tensors, create_tensor_info
from .base import PixelOptions, TensorFile, TensorFileSpec

_PILLOW_MODES_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "RGBA"}
_AXIS_ORDERS = (NHWC, NCHW, "HWC", "CHW", "NHW", "HW")  # in order of preference
_CHANNELS_FIRST_ORDERS = (NCHW, "CHW")
_BGRA_CHANNEL_INDICES = [2, 1, 0, 3]
# A uint8 input whose quantized range represents one of these real ranges is assumed to take unnormalized pixels.
_COMMON_PIXEL_RANGES = ((0, 255), (0, 1), (-1, 1))
_RANGE_TOLERANCE_STEPS = 1.01  # quantization steps; scale 1/128 with zero point 128 ends one step below 1
_NORMALIZATION_HINT = """common values are
  --mean 0 --std 255                                       for 0..1
  --mean 127.5 --std 127.5                                 for -1..1, as in MobileNet and Inception
  --mean 123.675,116.28,103.53 --std 58.395,57.12,57.375   for torchvision's and timm's ImageNet models
  --mean 103.94,116.78,123.68 --std 1 --bgr                for Caffe models
  --mean 0 --std 1                                         for no normalization"""


def read_file(path: Path, spec: TensorFileSpec | None) -> TensorFile:
    """Read the image at `path` for the only input in `spec`."""
    if spec is None or spec.role != Role.INPUT:
        raise UsageError(f"{path} is an image, which can only be a model's input")
    if len(spec.infos) != 1:
        hint = f"select the input with --input NAME=PATH; the inputs are {format_names(spec.infos)}"
        raise UsageError(f"{path} is an image, which provides only one input", hint)
    try:
        from .image_decoder import decode_image, extract_pixels
    except ImportError:
        raise UsageError(f"{path} is an image, and reading it needs Pillow", format_install_hint("pictures")) from None

    image = decode_image(path)
    info = spec.infos[0]
    options = spec.pixel_options
    axis_order = _infer_axis_order(info, spec.layout, path)
    static_sizes = {axis: dim for axis, dim in zip(axis_order, info.shape or ()) if isinstance(dim, int)}
    channel_count = static_sizes.get("C", 3) if "C" in axis_order else 1
    if options.bgr and channel_count < 3:
        raise UsageError(f"--bgr needs color channels, but input {info.name!r} is {info}")
    mode = _PILLOW_MODES_BY_CHANNEL_COUNT[channel_count]
    pixels, conversion_notes = extract_pixels(
        image,
        path,
        mode,
        width=static_sizes.get("W"),
        height=static_sizes.get("H"),
        keep_precision=options.has_normalization,
    )
    if options.bgr:
        pixels = pixels[..., _BGRA_CHANNEL_INDICES[:channel_count]]
    values, normalization = _normalize_pixels(pixels, options, info, path)
    array = _to_axis_order(values, axis_order)

    array_info = replace(create_tensor_info("0", array), layout=info.layout)
    file = TensorFile.from_sample(path, Tensors([array_info], [array], has_names=False))
    summary = (
        f"input {info.name!r} takes images as {_describe_channels(mode, options)} in {axis_order}, {normalization}"
    )
    file.notes = dict.fromkeys([summary, *conversion_notes])
    file.holds_real_values = options.has_normalization
    return file


def _infer_axis_order(info: TensorInfo, layout: str | None, path: Path) -> str:
    """Return the axis order of the input `info`. `layout`, the value of --layout, decides if two orders fit."""
    candidates = (info.layout,) if info.layout else _AXIS_ORDERS
    axis_orders = [axis_order for axis_order in candidates if _is_valid_axis_order(axis_order, info)]
    if not axis_orders:
        hint = "an image needs a batch of 1, and 1, 3 or 4 channels; set dynamic dimensions with --shape"
        raise UsageError(f"{path} is an image, but input {info.name!r} is {info}", hint)
    is_ambiguous = len(axis_orders) > 1 and axis_orders[1] in _CHANNELS_FIRST_ORDERS
    if not is_ambiguous:
        return axis_orders[0]
    if not layout:
        raise create_ambiguous_layout_error(f"input {info.name!r}, which is {info},")
    channels_last_order, channels_first_order = axis_orders[:2]
    return channels_first_order if layout == MODEL_LAYOUT else channels_last_order


def _is_valid_axis_order(axis_order: str, info: TensorInfo) -> bool:
    """Return True if the input `info` can hold one image when its dimensions are interpreted as `axis_order`."""
    shape = info.shape or ()
    if info.dtype is DType.STRING or len(axis_order) != len(shape):
        return False
    dims = dict(zip(axis_order, shape))
    batch_size = dims.get("N", 1)
    channel_count = dims.get("C", 1)
    if isinstance(batch_size, int) and batch_size != 1:
        return False
    if 1 in (dims["H"], dims["W"]):  # more likely a vector, or a batch or channel axis, than an image side
        return False
    if isinstance(channel_count, int):
        return channel_count in _PILLOW_MODES_BY_CHANNEL_COUNT
    return axis_order == info.layout  # a dynamic dimension is the channel axis only if the model proves it


def _to_axis_order(values: Array, axis_order: str) -> Array:
    """Return the HWC image `values` as a contiguous array in `axis_order`."""
    omitted_axes = [axis for axis in "NC" if axis not in axis_order]  # these have size 1
    permutation = [NHWC.index(axis) for axis in (*axis_order, *omitted_axes)]
    array = np.ascontiguousarray(values[None].transpose(permutation))
    return array.reshape(array.shape[: len(axis_order)])


def _describe_channels(mode: str, options: PixelOptions) -> str:
    if mode == "L":
        return "gray"
    return mode.replace("RGB", "BGR") if options.bgr else mode


def _normalize_pixels(pixels: Array, options: PixelOptions, info: TensorInfo, path: Path) -> tuple[Array, str]:
    """Return `(pixels - mean) / std` and its description for the report.

    Without --mean and --std, return `pixels` unchanged, or raise UsageError if the input `info` needs normalization.
    """
    if not options.has_normalization:
        if not _supports_unnormalized_pixels(info):
            message = f"input {info.name!r} is {info}, so {path} needs the --mean and --std that the model expects"
            raise UsageError(message, _NORMALIZATION_HINT)
        return pixels, "without normalization"
    mean = options.mean or (0,)
    std = options.std or (1,)
    for flag, numbers in (("--mean", mean), ("--std", std)):
        if len(numbers) not in (1, pixels.shape[-1]):
            raise UsageError(f"{flag} has {len(numbers)} numbers, but input {info.name!r} is {info}")
    values = (pixels - np.array(mean, np.float32)) / np.array(std, np.float32)
    return values, f"as (pixel - {','.join(map(str, mean))}) / {','.join(map(str, std))}"


def _supports_unnormalized_pixels(info: TensorInfo) -> bool:
    """Return True if the input is uint8, and either unquantized or quantized over one of _COMMON_PIXEL_RANGES."""
    if info.dtype is DType.UINT8:
        return True
    quantization = info.quantization
    if info.dtype is not DType.QUANT8_ASYMM or not quantization or quantization.axis is not None:
        return False
    real_range = (np.array([0, 255]) - quantization.zero_point) * quantization.scale
    tolerance = _RANGE_TOLERANCE_STEPS * np.max(quantization.scale)
    return any(np.allclose(real_range, pixel_range, rtol=0, atol=tolerance) for pixel_range in _COMMON_PIXEL_RANGES)
