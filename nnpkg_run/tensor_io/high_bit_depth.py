"""Read images with 16 bits per channel at full precision, which Pillow itself does only for grayscale.

Pillow decodes an image in tiles. A tile's raw mode, such as `RGB;16B`, is the pixel format in the file: the channels,
the bits per channel, and the byte order (B for big-endian, L for little-endian, N for native).
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..errors import FormatError
from ..tensor.dtypes import Array

UINT16_TO_UINT8_DIVISOR = 257  # 65535 / 255
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, as in Pillow's conversion to grayscale
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_TIFF_BITS_PER_SAMPLE_TAG = 258


def read_16_bit_pixels(path: Path, channel_count: int) -> Array | None:
    """Return the image's pixels as float32 in 0..255, or None if it has at most 8 bits per channel.

    The shape is (height, width, `channel_count`), after applying the Exif orientation.
    """
    with Image.open(path) as image:
        if image.mode.startswith("I"):  # Pillow's grayscale modes of more than 8 bits
            pixels = np.asarray(ImageOps.exif_transpose(image))[..., None]
        elif _has_16_bit_channels(image):
            pixels = _decode_color_pixels(path, _get_decoder_arguments(image.tile[0])[0])
        else:
            return None
    return _convert_channels(pixels.astype(np.float32) / UINT16_TO_UINT8_DIVISOR, channel_count)


def _get_decoder_arguments(tile: Any) -> tuple[Any, ...]:
    """Return the arguments of a tile's decoder. The first is the raw mode."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _has_16_bit_channels(image: Any) -> bool:
    if image.format == "TIFF":
        return bool(np.max(image.tag_v2.get(_TIFF_BITS_PER_SAMPLE_TAG, 1)) > 8)
    if image.format == "PPM":
        max_value = _get_decoder_arguments(image.tile[0])[-1]
        return isinstance(max_value, int) and max_value > 255
    return bool(image.format == "PNG" and ";16" in _get_decoder_arguments(image.tile[0])[0])


def _decode_color_pixels(path: Path, raw_mode: str) -> Array:
    """Return the uint16 pixels of an image with several channels.

    Pillow keeps only the high byte of each channel. Decoding again with the opposite byte order returns the low byte.
    """
    if raw_mode == "LA;16B":  # gray and alpha: decode its four bytes as four 8-bit channels
        return _decode_with_raw_mode(path, "RGBA").view(">u2")
    pixel_format = raw_mode[:-1]
    byte_order = raw_mode[-1:]
    if pixel_format not in ("RGB;16", "RGBA;16"):
        raise FormatError("its 16-bit color cannot be read without loss; save it as PNG")
    high_bytes = _decode_with_raw_mode(path, raw_mode)
    low_bytes = _decode_with_raw_mode(path, pixel_format + _OPPOSITE_BYTE_ORDER[byte_order])
    return high_bytes.astype(np.uint16) * 256 + low_bytes


def _decode_with_raw_mode(path: Path, raw_mode: str) -> Array:
    with Image.open(path) as image:
        image.tile = [tile._replace(args=(raw_mode, *_get_decoder_arguments(tile)[1:])) for tile in image.tile]
        return np.asarray(ImageOps.exif_transpose(image))


def _convert_channels(pixels: Array, channel_count: int) -> Array:
    """Return gray or RGB `pixels`, with or without alpha, as gray, RGB or RGBA for a `channel_count` of 1, 3 or 4."""
    has_alpha = pixels.shape[-1] in (2, 4)
    color = pixels[..., :-1] if has_alpha else pixels
    if channel_count == 1:
        return color if color.shape[-1] == 1 else (color @ _LUMA_WEIGHTS)[..., None]
    rgb = np.broadcast_to(color, (*color.shape[:2], 3))
    alpha = pixels[..., -1:] if has_alpha else np.full_like(pixels[..., :1], 255)
    return np.concatenate([rgb, alpha], axis=-1)[..., :channel_count]
