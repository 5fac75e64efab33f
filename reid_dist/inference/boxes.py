"""Crops detection boxes from a frame on the model's device."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from reid_dist.data.images import convert_to_rgb
from reid_dist.errors import UserError
from reid_dist.inference.image_inputs import ImageLike, convert_to_image

_UINT8_DTYPES = (np.uint8, torch.uint8)


def crop_boxes(
    frame: ImageLike,
    boxes: ArrayLike,
    size: tuple[int, int],
    device: torch.device,
    bgr: bool,
    interpolation: str = "bilinear",
) -> Tensor:
    """Return (n, height, width, 3) RGB uint8 crops resized to `size`. `boxes` are clipped to the frame."""
    if not (isinstance(frame, np.ndarray | Tensor) and frame.shape[2:] == (3,) and frame.dtype in _UINT8_DTYPES):
        frame, bgr = np.array(convert_to_rgb(convert_to_image(frame, bgr))), False
    if isinstance(frame, np.ndarray):
        frame = torch.from_numpy(np.require(frame, requirements=["C", "W"]))
    corners = _parse_boxes(boxes, frame.shape[0], frame.shape[1])
    pixels = frame.to(device)
    crops = torch.empty(len(corners), *size, 3, dtype=torch.uint8, device=device)
    for crop, (left, top, right, bottom) in zip(crops, corners.tolist(), strict=True):
        region = pixels[top:bottom, left:right]
        region = (region.flip(2) if bgr else region.contiguous())[None].permute(0, 3, 1, 2)
        # F.interpolate supports uint8 only on the CPU.
        resized = F.interpolate(region if region.is_cpu else region.float(), size, mode=interpolation, antialias=True)
        crop.copy_(resized[0].permute(1, 2, 0) if region.is_cpu else resized[0].permute(1, 2, 0).round().clamp(0, 255))
    return crops


def _parse_boxes(boxes: ArrayLike, height: int, width: int) -> np.ndarray:
    try:
        array = np.asarray(boxes.detach().float().cpu() if isinstance(boxes, Tensor) else boxes, float)
    except (TypeError, ValueError) as error:
        raise UserError(f"boxes must be rows of x1, y1, x2, y2: {error}") from error
    array = np.atleast_2d(array) if array.size else array.reshape(0, 4)
    if array.ndim != 2 or array.shape[1] < 4 or not np.isfinite(array[:, :4]).all():
        raise UserError(f"boxes must be rows that start with the finite x1, y1, x2, y2, not of shape {array.shape}.")
    corners = np.rint(array[:, :4]).clip(0, [width, height] * 2).astype(int)
    if len(normalized := np.flatnonzero(np.abs(array[:, :4]).max(1) < 2)):  # normalized boxes can exceed 1
        raise UserError(
            f"Box {normalized[0]}, {array[normalized[0], :4].tolist()}, has only coordinates below 2. Boxes must be in "
            f"pixels: multiply normalized coordinates by the frame's width ({width}) and height ({height})."
        )
    if len(empty := np.flatnonzero((corners[:, 2:] <= corners[:, :2]).any(1))):
        box = array[empty[0], :4].tolist()
        raise UserError(f"Box {empty[0]}, {box}, read as x1, y1, x2, y2, is empty within the {width}x{height} frame.")
    return corners
