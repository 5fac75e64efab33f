"""Defines the normalization and channel order of an ONNX model's input."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reid_dist.errors import UserError

PIXELS = {  # (mean, std) for values from 0 to 1
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "0-1": ((0.0,) * 3, (1.0,) * 3),
    "0-255": ((0.0,) * 3, (1 / 255,) * 3),
}


@dataclass(frozen=True)
class Preprocessing:
    """Defines the input as (pixels / 255 - mean) / std, reordered to `channels`. `mean` and `std` are in RGB order."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels: str = "RGB"

    def __str__(self) -> str:
        """Return the key in PIXELS, or else `mean` and `std`. The result is hashed into stored fingerprints."""
        name = next((name for name, values in PIXELS.items() if values == (self.mean, self.std)), None)
        return (name or f"mean {self.mean} std {self.std}") + " BGR" * (self.channels == "BGR")

    def normalize_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Apply `mean` and `std` to (N, H, W, 3) RGB uint8 `pixels`."""
        mean, std = (255 * np.array(values, np.float32) for values in (self.mean, self.std))
        return (pixels - mean) / std


def parse_pixels(pixels: str) -> str:
    """Return the key in PIXELS. `unit` is an alias of 0-1."""
    if pixels not in ("unit", *PIXELS):
        raise UserError(f"--pixels must be one of {', '.join(PIXELS)}, unit, not {pixels!r}.")
    return "0-1" if pixels == "unit" else pixels


def parse_channel_order(order: str, option_name: str) -> str:
    if str(order).upper() not in ("RGB", "BGR"):
        raise UserError(f"{option_name} must be RGB or BGR, not {order!r}.")
    return order.upper()


def parse_preprocessing(
    pixels: str | None, mean: Sequence[float] | None, std: Sequence[float] | None, channels: str | None
) -> Preprocessing:
    """Validate the options of `load`. `mean` and `std` apply to the range that `pixels` names, by default 0-1."""
    pixels, channels = parse_pixels(pixels or "0-1"), parse_channel_order(channels or "RGB", "--channels")
    if mean is None and std is None:
        return Preprocessing(*PIXELS[pixels], channels)
    if pixels == "imagenet":
        raise UserError("--pixels imagenet already defines the mean and std. Omit it, or omit --mean and --std.")
    try:
        statistics = np.array([mean, std], float).reshape(2, 3)
    except (TypeError, ValueError) as error:
        raise UserError(f"--mean and --std each require three numbers (R G B), not {mean} and {std}.") from error
    if not (np.isfinite(statistics).all() and statistics[1].min() > 0):
        raise UserError(f"--mean must be finite and --std must be positive, not {mean} and {std}.")
    if (statistics.max() > 1) != (pixels == "0-255"):
        raise UserError(
            f"--mean {mean} and --std {std} do not match the pixel range {pixels}. "
            "Values above 1 require --pixels 0-255, and values up to 1 require --pixels 0-1."
        )
    unit_mean, unit_std = (statistics / (255 if pixels == "0-255" else 1)).tolist()
    return Preprocessing(tuple(unit_mean), tuple(unit_std), channels)
