"""Implements CadNet's attention modules. Equation numbers refer to Munir, Martinel and Micheloni (2022)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_dist.errors import UserError


class SpectralLinear(nn.Linear):
    """Applies a spectrally normalized 1x1 convolution over the last axis, with one power iteration per training step.

    torch's parametrization instead iterates on every access to the weight, and in the autocast precision.
    """

    u: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.register_buffer("u", F.normalize(torch.randn(out_features), dim=0))
        with torch.no_grad():
            for _ in range(15):
                self.compute_effective_weight()

    def compute_effective_weight(self) -> Tensor:
        """Return W / sigma(W), and advance the power iteration in training mode."""
        with torch.autocast(self.u.device.type, enabled=False):
            v = F.normalize(self.u @ self.weight.detach(), dim=0)
            wv = self.weight @ v
            sigma = wv.norm().clamp_min(1e-12)
            if self.training:
                self.u.copy_((wv / sigma).detach())
            return self.weight / sigma

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.compute_effective_weight())


class ChannelAttention(nn.Module):
    """Rescales each channel of a (N, C, H, W) feature map (the paper's channels correlation)."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        reduced = _divide_channels(channels, reduction, "model.channel_reduction")
        self.w1 = SpectralLinear(channels, reduced)
        self.w2 = SpectralLinear(reduced, channels)

    def forward(self, u: Tensor) -> Tensor:
        z = F.adaptive_avg_pool2d(u, 1).flatten(1)  # (2)
        n = torch.sigmoid(self.w2(F.relu(self.w1(z))))  # (3)
        return u * n[:, :, None, None]  # (4)


class SelfAttention(nn.Module):
    """Adds attention over all positions to a (N, C, H, W) feature map (the paper's feature correlation)."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        reduced = _divide_channels(channels, reduction, "model.reduction")
        self.f = SpectralLinear(channels, reduced)
        self.g = SpectralLinear(channels, reduced)
        self.h = SpectralLinear(channels, reduced)
        self.v = SpectralLinear(reduced, channels)
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, maps: Tensor) -> Tensor:
        x = maps.permute(0, 2, 3, 1).flatten(1, 2)[:, None]  # (N, one head, positions, C)
        attended = F.scaled_dot_product_attention(self.g(x), self.f(x), self.h(x), scale=1.0)  # (5)
        o = self.v(attended)  # (6)
        y = self.gamma.to(o.dtype) * o + x  # (7)
        return y.squeeze(1).unflatten(1, maps.shape[2:]).permute(0, 3, 1, 2)


def _divide_channels(channels: int, reduction: int, key: str) -> int:
    if reduction > channels:
        raise UserError(f"{key} ({reduction}) is larger than the {channels} channels that it reduces.")
    return channels // reduction
