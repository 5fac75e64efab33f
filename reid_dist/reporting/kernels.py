"""Builds the report section that shows the first Gabor layer before and after training."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from reid_dist.models.gabor import PARAMETERS, GaborConv2d, compute_gabor_kernels
from reid_dist.reporting.plots import COLORS, create_chart, encode_image_uri

_COLUMN_COUNT = 16
_ZOOM = 8


@torch.no_grad()
def build_gabor_section(layer: GaborConv2d, snapshot: dict[str, Tensor]) -> dict[str, Any]:
    """Plot `layer` against `snapshot`, which holds its `kernel_parameters` and `amplitude` before training."""
    parameters = snapshot["kernel_parameters"]
    kernels = snapshot["amplitude"][..., None, None] * compute_gabor_kernels(parameters, layer.size, layer.imaginary)
    ranges = layer.ranges.flatten(1).tolist()
    charts = []
    for name, initial, final, bounds in zip(PARAMETERS, parameters, layer.kernel_parameters, ranges, strict=True):
        with create_chart(f"{name} before", "after", size=(2.2, 2.1)) as chart:
            chart.axes.fill_between(bounds, *bounds, color=COLORS[0], alpha=0.08, lw=0)
            chart.axes.scatter(initial.flatten(), final.flatten(), s=5, alpha=0.7, lw=0)
        charts.append({"name": name, "uri": chart.uri, "mean_change": (final - initial).abs().mean().item()})
    final_uri = _render_kernel_grid(layer.compute_effective_weight())
    return {"initial_uri": _render_kernel_grid(kernels), "final_uri": final_uri, "parameters": charts}


def _render_kernel_grid(kernels: Tensor) -> str:
    """Return a data URI that shows each (3, size, size) kernel as a color tile, normalized by its peak magnitude."""
    tiles = kernels.permute(0, 2, 3, 1).numpy()
    tiles = 127.5 + 127.5 * tiles / np.abs(tiles).max((1, 2, 3), keepdims=True).clip(1e-12)
    tiles = tiles.repeat(_ZOOM, 1).repeat(_ZOOM, 2)
    tiles = np.pad(tiles, [(0, -len(tiles) % _COLUMN_COUNT), (2, 2), (2, 2), (0, 0)], constant_values=255)
    rows = [np.concatenate(row, axis=1) for row in tiles.reshape(-1, _COLUMN_COUNT, *tiles.shape[1:])]
    return encode_image_uri(np.concatenate(rows).astype(np.uint8), lossless=True)
