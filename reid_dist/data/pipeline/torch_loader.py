"""Decodes images with Pillow and augments them with torch, for hosts without DALI."""

from concurrent.futures import Executor
from dataclasses import astuple, dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid_dist.data.datasets.scan import ScannedImages
from reid_dist.data.pipeline.augmentation import ERASE_FILL, Augmentation


@dataclass(eq=False)
class TorchLoader:
    """Implements `Loader` with Pillow and torch operations on `device`."""

    images: ScannedImages
    size: tuple[int, int]
    device: torch.device
    pool: Executor
    batch_size: int

    def decode_images(self, indices: np.ndarray) -> Tensor:
        pixels = self.pool.map(lambda index: self.images.decode_pixels(index, self.size), indices)
        return torch.from_numpy(np.stack(list(pixels))).to(self.device)

    def augment_images(self, pixels: Tensor, augmentation: Augmentation) -> Tensor:
        matrix, offset, flip, shift, corner, box = (torch.from_numpy(a).to(self.device) for a in astuple(augmentation))
        n, height, width, _ = pixels.shape
        colored = torch.baddbmm(offset[:, None], pixels.flatten(1, 2).float(), matrix.mT)
        colored = colored.round_().clamp_(0, 255).to(torch.uint8)

        # Flip, shift and erase only select source pixels, so they are one lookup in a table of pixels and fill colors.
        fill_colors = torch.tensor([(0, 0, 0), ERASE_FILL], dtype=torch.uint8, device=self.device)
        table = torch.cat([colored.flatten(0, 1), fill_colors])
        black_index, erase_index = len(table) - 2, len(table) - 1
        y, x = torch.arange(height, device=self.device)[None], torch.arange(width, device=self.device)[None]
        row, column = y + shift[:, :1], x + shift[:, 1:]
        column = torch.where(flip[:, None] == 1, width - 1 - column, column)
        first_row = torch.arange(n, device=self.device)[:, None] * height
        source = ((first_row + row) * width)[:, :, None] + column[:, None]
        in_image = _is_in_range(row, 0, height)[:, :, None] & _is_in_range(column, 0, width)[:, None]
        erase = (
            _is_in_range(y, corner[:, :1], box[:, :1])[:, :, None] & _is_in_range(x, corner[:, 1:], box[:, 1:])[:, None]
        )
        return F.embedding(source.masked_fill_(~in_image, black_index).masked_fill_(erase, erase_index), table)


def _is_in_range(position: Tensor, start: Tensor | int, length: Tensor | int) -> Tensor:
    return (position >= start) & (position < start + length)
