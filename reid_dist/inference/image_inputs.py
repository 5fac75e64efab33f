"""Converts the image types that the Python API accepts to PIL images."""

import os
from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image

from reid_dist.data.images import read_image
from reid_dist.errors import UserError

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor
_CHANNEL_COUNTS = (3, 1, 4)
_MIN_WIDTH = 8  # a shorter last axis is interpreted as channels


def convert_to_image_list(images: ImageLike | Iterable[ImageLike]) -> list[ImageLike]:
    if isinstance(images, np.ndarray | torch.Tensor):
        return [images] if images.ndim in (2, 3) and not _is_grayscale_batch(images) else list(images)
    return [images] if isinstance(images, str | os.PathLike | Image.Image) else list(images)


def _is_grayscale_batch(pixels: np.ndarray | torch.Tensor) -> bool:
    """Return whether `pixels` has shape (N, H, W). Three planes are RGB, and four are RGBA if the last is opaque."""
    if pixels.ndim != 3 or pixels.shape[2] < _MIN_WIDTH or len(pixels) in (1, 3):
        return False
    if len(pixels) == 4:
        alpha = pixels[3]
        opaque = alpha == (255 if alpha.max() > 1 else 1)
        if opaque.all():
            return False
        if (opaque | (alpha == 0)).sum() > alpha.shape[0] * alpha.shape[1] / 2:
            raise UserError(f"Shape {tuple(pixels.shape)} may be one RGBA or four grayscale images. Pass a list.")
    return True


def convert_to_image(image: ImageLike, bgr: bool = False) -> Image.Image:
    """Convert `image` to PIL. An array or tensor is HWC or CHW, RGB unless `bgr`, and uint8 or float in [0, 1]."""
    if isinstance(image, Image.Image):
        if image.mode == "RGBA" and not image.getchannel("A").getbbox():
            raise UserError('The alpha channel of the image is 0 everywhere. If it is padding, use convert("RGB").')
        return image
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(image, np.ndarray):
        raise UserError(f"An image must be a path, a PIL image, an array or a tensor, not {type(image).__name__}.")
    pixels = image[..., None] if image.ndim == 2 else image
    if pixels.ndim != 3 or not pixels.size or not {pixels.shape[0], pixels.shape[2]} & set(_CHANNEL_COUNTS):
        raise UserError(f"An image must have the shape (height, width, 3) or (3, height, width), not {image.shape}.")
    if pixels.shape[2] not in _CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2] == 4:
        if pixels[..., 3].min() != pixels[..., 3].max():
            raise UserError(
                f"The fourth channel of the image of shape {image.shape} is not constant, so it may be alpha, depth or "
                "padding. Pass the three color channels, or a PIL RGBA image to apply it as alpha."
            )
        pixels = pixels[..., :3]
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.rint(pixels.astype(np.float32) * 255).astype(np.uint8)
    if pixels.dtype != np.uint8:
        actual = f"{pixels.dtype} from {pixels.min():g} to {pixels.max():g}"
        raise UserError(f"Pixels must be uint8, or floats from 0 to 1, not {actual}. Pass unnormalized pixels.")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :: -1 if bgr else 1])
