"""Converts images with more than 8 bits per channel, using a gain that is independent of the image content."""

import re

import numpy as np
from PIL import Image, ImageFile

from reid_dist.errors import UserError

MIN_16_BIT_PEAK = 4096  # a lower peak suggests 8-, 10- or 12-bit data in the low bits of 16-bit samples
_LOW_PEAK_MESSAGE = (
    f"the 16-bit values are all below {MIN_16_BIT_PEAK}, so the bit depth is ambiguous. "
    "Scale the images to 8 bits or to the full 16-bit range, all by the same factor"
)


def convert_to_8_bits(values: np.ndarray) -> np.ndarray:
    """Convert `values` to uint8: integers from the range [0, 65535] and floats from the range [0, 1]."""
    values = np.nan_to_num(values, posinf=0).clip(0)
    max_value = 1 if values.dtype.kind == "f" else 65535
    if (peak := values.max()) > max_value:
        raise UserError(f"the maximum {values.dtype.name} pixel value is {peak}. Scale the image to [0, {max_value}]")
    if max_value == 1:
        return np.rint(values * 255).astype(np.uint8)
    if 0 < peak < MIN_16_BIT_PEAK:
        raise UserError(_LOW_PEAK_MESSAGE)
    return (values >> 8).astype(np.uint8)


def decode_with_depth_check(image: ImageFile.ImageFile) -> Image.Image:
    """Decode `image` and validate its bit depth. For 16-bit color, Pillow also keeps only the high byte."""
    is_16_bit_rgb = image.mode.startswith("RGB") and any(re.search(r";16[BLN]", str(t.args)) for t in image.tile[:1])
    image.load()
    if image.mode.startswith(("I", "F")):
        convert_to_8_bits(np.asarray(image))  # raises here, where the caller knows the file name
    if is_16_bit_rgb and np.asarray(image)[..., :3].max() < MIN_16_BIT_PEAK >> 8:
        raise UserError(_LOW_PEAK_MESSAGE)
    return image
