"""Decode, orient, convert and resize image files. This module needs Pillow, an optional dependency.

A mode is Pillow's name for a pixel format, such as "RGB", or "L" for 8-bit gray.
"""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import FormatError, UsageError, convert_exceptions
from ..tensor.dtypes import Array
from .high_bit_depth import UINT16_TO_UINT8_DIVISOR, read_16_bit_pixels

# An allowlist, because Pillow runs an external program for some of its other formats.
_ALLOWED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MODE_DESCRIPTIONS = {
    "L": "gray",
    "1": "black and white",
    "P": "indexed color",
    "LA": "gray with alpha",
    "I": "16-bit gray",
    "I;16": "16-bit gray",
    "I;16B": "16-bit gray",
}
_EXIF_ORIENTATION_TAG = 0x0112
_ROTATED_OR_MIRRORED_ORIENTATIONS = range(2, 9)  # 1 is the normal orientation
_TIFF_PHOTOMETRIC_TAG = 0x0106
_TIFF_WHITE_IS_ZERO = 0


def decode_image(path: Path) -> Image.Image:
    """Return the image at `path`, fully loaded. Raise UsageError if it is corrupt, too large or unsupported."""
    with convert_exceptions(UsageError, f"cannot read the image {path}"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns about corrupt metadata
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        try:
            with Image.open(path, formats=_ALLOWED_FORMATS) as image:
                _check_supported(image, path)
                image.load()
                image.getexif()  # Pillow caches it, and may need the open file to read it
                return image
        except UnidentifiedImageError:
            hint = f"the supported formats are {', '.join(_ALLOWED_FORMATS)}"
            raise UsageError(f"{path} is not an image", hint) from None
        except Image.DecompressionBombWarning, Image.DecompressionBombError:
            raise UsageError(f"{path} is too large: it has more than {Image.MAX_IMAGE_PIXELS:,} pixels") from None


def _check_supported(image: Image.Image, path: Path) -> None:
    # MPO is a camera's JPEG, whose additional frames are previews.
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        raise UsageError(f"{path} has several frames", "save each frame as a separate file")
    is_16_bit_gray_tiff = image.format == "TIFF" and image.mode.startswith("I")
    if is_16_bit_gray_tiff and image.getexif().get(_TIFF_PHOTOMETRIC_TAG) == _TIFF_WHITE_IS_ZERO:
        raise FormatError("Pillow does not invert 16-bit WhiteIsZero pixels; save it as BlackIsZero")


def extract_pixels(
    image: Image.Image, path: Path, mode: str, *, width: int | None, height: int | None, keep_precision: bool
) -> tuple[Array, list[str]]:
    """Return the pixels of `image`, which was decoded from `path`, and a note for each conversion applied.

    The pixels are in `mode` and in 0..255, with the shape (height, width, channels). A `width` or `height` of None
    keeps the image's own. They are uint8, or float32 if the image has 16 bits per channel and `keep_precision` is true.
    """
    channel_count = Image.getmodebands(mode)
    notes = []
    with convert_exceptions(UsageError, f"cannot read the image {path}"):
        precise_pixels = read_16_bit_pixels(path, channel_count) if keep_precision else None
        if image.getexif().get(_EXIF_ORIENTATION_TAG) in _ROTATED_OR_MIRRORED_ORIENTATIONS:
            image = ImageOps.exif_transpose(image)
            notes.append("images were rotated or mirrored according to their Exif orientation")
        if image.mode != mode:
            notes.append(f"images were converted from {_describe_mode(image.mode)} to {_describe_mode(mode)}")
            image = _convert_mode(image, mode)
        size = (width or image.width, height or image.height)
        if size != image.size:
            image = image.resize(size, Image.Resampling.BILINEAR)
            notes.append(f"images were resized to {_describe_size(width, height)}: bilinear, without cropping")
        if precise_pixels is None:
            pixels = np.asarray(image)
        else:
            pixels = _resize_channels(precise_pixels, size)
            notes.append(f"16-bit pixels were divided by {UINT16_TO_UINT8_DIVISOR}, to span 0..255, and not rounded")
    return pixels.reshape(image.height, image.width, channel_count), notes


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    is_16_bit_gray = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    if is_16_bit_gray:  # `convert` would clip the values to 255 instead of scaling them
        image = Image.fromarray(np.rint(np.asarray(image) / UINT16_TO_UINT8_DIVISOR).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise FormatError("its values are 32-bit numbers, with no known range")
    if image.has_transparency_data:
        image = image.convert("RGBA")
    return image.convert(mode)


def _resize_channels(pixels: Array, size: tuple[int, int]) -> Array:
    """Return float32 `pixels` resized to `size`, which is (width, height). Pillow's float mode has only one channel."""
    channels = (Image.fromarray(pixels[..., index]) for index in range(pixels.shape[-1]))
    return np.stack([np.asarray(channel.resize(size, Image.Resampling.BILINEAR)) for channel in channels], axis=-1)


def _describe_mode(mode: str) -> str:
    return _MODE_DESCRIPTIONS.get(mode, mode)


def _describe_size(width: int | None, height: int | None) -> str:
    sizes = {"height": height, "width": width}
    return " and ".join(f"{name} {size}" for name, size in sizes.items() if size)
