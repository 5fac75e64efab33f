"""Defines custom backbones, loss terms and augmentations, which tests load as `custom_code:NAME`."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


class IrregularBackbone(nn.Module):
    """Has frozen, tied and unused parameters, dropout and 1-D BatchNorm, which are edge cases for DDP."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 6, 5, 4, 2)
        self.frozen = nn.Conv2d(6, 6, 1).requires_grad_(False)
        self.shared = nn.Conv2d(6, 6, 3, padding=1)
        self.norm = nn.BatchNorm2d(6)
        self.tied = self.shared
        self.skipped = nn.Conv2d(6, 6, 1)
        self.skipped_norm = nn.BatchNorm2d(6)
        self.token_norm = nn.BatchNorm1d(6, affine=False)
        self.row_norm = nn.BatchNorm1d(6)
        self.dropout = nn.Dropout(0.5)
        self.unused = nn.Linear(6, 1000)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, images):
        x = self.tied(self.norm(self.shared(self.frozen(self.conv(images)))).relu())
        x = (y := self.skipped(x)) + self.skipped_norm(y).relu()  # this BatchNorm must not be fused
        x = F.dropout(self.dropout(x), 0.5, self.training) * self.scale
        x = self.token_norm(x.view(x.shape[0], -1).view(x.shape[0], 6, -1)).mT
        return self.row_norm(x.flatten(0, 1)).unflatten(0, (x.shape[0], -1))


def create_irregular_backbone():
    return IrregularBackbone()


def create_staged_backbone():
    channels = 3, 8, 8, 16, 24, 32
    return nn.Sequential(
        *(nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.SiLU()) for a, b in pairwise(channels))
    )


class AlwaysNoisy(nn.Module):
    def forward(self, images):
        return F.dropout(images)


def compute_spread_loss(features, labels):
    return -features.std(0).mean()


def scale_brightness(images, random_numbers):
    return (images * random_numbers[:, 0, None, None, None]).to(torch.uint8)


class CenterLoss(nn.Module):
    def __init__(self, identity_count):
        super().__init__()
        self.centers = nn.Parameter(torch.zeros(identity_count, 1, 1))

    def forward(self, features, labels):
        return (features - self.centers.index_select(0, labels)).square().mean()


learned_centers = CenterLoss(12)
UNREGISTERED_SCALE = nn.Parameter(torch.ones(()))


def scale_with_global_parameter(features, labels):
    return features.square().mean() * UNREGISTERED_SCALE
