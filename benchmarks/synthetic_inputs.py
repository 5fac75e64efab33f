"""Creates inputs whose content does not affect timing: file trees, a MOT sequence and custom functions."""

from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn

from reid_dist.config.recipes import load_recipe

BOXES_PER_FRAME = 30


def create_empty_files(root: Path, count: int) -> Path:
    """Create `count` empty files in camera and identity directories."""
    for n in range(count // 100):
        (directory := root / f"cam{n % 5}" / f"{n // 5:05d}").mkdir(parents=True)
        for index in range(100):
            (directory / f"{index}.jpg").touch()
    return root


def create_mot_sequence(root: Path, frames: int) -> Path:
    """Create 1080p frames of color patches, with boxes of 100 to 400 pixels in height."""
    rng = np.random.default_rng(0)
    lines = []
    for name in "img1", "gt":
        (root / name).mkdir(parents=True)
    for frame in range(1, frames + 1):
        patches = Image.fromarray(rng.integers(256, size=(108, 192, 3), dtype=np.uint8))
        patches.resize((1920, 1080)).save(root / f"img1/{frame:06d}.jpg")
        boxes = rng.integers([1, 1, 100], [1700, 680, 400], (BOXES_PER_FRAME, 3))
        lines += [f"{frame},{n},{x},{y},{0.4 * height:.0f},{height},1,1,1\n" for n, (x, y, height) in enumerate(boxes)]
    (root / "gt/gt.txt").write_text("".join(lines))
    return root


def create_backbone() -> nn.Module:
    """Return the demo's backbone as a custom module, whose stages must be detected."""
    return timm.create_model(load_recipe("demo").model.backbone, num_classes=0)


def compute_norm_loss(features: Tensor, labels: Tensor) -> Tensor:
    return features.square().mean()


def invert_colors(images: Tensor, random: Tensor) -> Tensor:
    return torch.where(random[:, 0, None, None, None] < 0.2, 255 - images, images)
