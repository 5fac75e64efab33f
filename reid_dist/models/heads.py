"""Maps a branch's feature map to a feature vector, and feature vectors to identity logits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def apply_max_pool(maps: Tensor) -> Tensor:
    """Return the (N, C) spatial maxima of (N, C, H, W) `maps`.

    `amax` is unsuitable: its backward pass divides by the number of inputs that equal the output. Compiled in bf16,
    one of the two is recomputed without rounding, so that number is 0 and the gradient is NaN.
    """
    return maps.flatten(2).max(2).values


def apply_gem_pool(maps: Tensor, p: float | Tensor = 3) -> Tensor:
    """Apply generalized-mean pooling (Radenović, Tolias and Chum, 2019) with the exponent `p`, in fp32."""
    return maps.float().clamp_min(1e-6).pow(p).mean((2, 3)).pow(1 / p)


class LearnedGemPool(nn.Module):
    """Applies generalized-mean pooling with a trainable exponent, which starts at 3."""

    def __init__(self) -> None:
        super().__init__()
        self.p = nn.Parameter(torch.full((1,), 3.0))

    def forward(self, maps: Tensor) -> Tensor:
        return apply_gem_pool(maps, self.p.float())


def apply_average_pool(maps: Tensor) -> Tensor:
    return maps.mean((2, 3))  # with token pooling, `maps` contains only the class token


_POOLING = {"max": apply_max_pool, "gem": apply_gem_pool, "avg": apply_average_pool, "token": apply_average_pool}


class EmbeddingHead(nn.Module):
    """Maps (N, C, H, W) to (N, width or C) by global pooling, a 1x1 convolution if `width` is set, and the `neck`."""

    def __init__(self, channels: int, width: int | None, pooling: str = "max", neck: str = "bn") -> None:
        super().__init__()
        self.pool = LearnedGemPool() if pooling == "learned_gem" else _POOLING[pooling]
        self.linear = nn.Linear(channels, width, bias=False) if width else nn.Identity()
        self.bn = nn.Identity() if neck == "none" else nn.BatchNorm1d(width or channels)
        self.activation = nn.ReLU() if neck == "bn_relu" else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        return self.activation(self.bn(self.linear(self.pool(maps))))


class LinearClassifierHead(nn.Module):
    """Applies ReLU, dropout and `count` linear classifiers, which are computed as one matrix product."""

    def __init__(self, width: int, identities: int, count: int, dropout: float) -> None:
        super().__init__()
        self.linear = nn.Linear(width, count * identities)
        self.count = count
        self.dropout = dropout

    def forward(self, features: Tensor, dropout_mask: Tensor) -> Tensor:
        """Map (N, branches, width) `features` to (N, branches, count, identities) logits."""
        activations = F.relu(features) * dropout_mask / (1 - self.dropout)
        return self.linear(activations).unflatten(-1, (self.count, -1))


class CosineClassifierHead(nn.Module):
    """Computes each logit as the cosine similarity between a feature and an identity's weight vector."""

    def __init__(self, width: int, identities: int, count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, count * identities, bias=False)
        self.count = count

    def forward(self, features: Tensor, dropout_mask: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):  # the loss amplifies rounding errors
            weight = F.normalize(self.linear.weight, dim=-1)
            cosines = F.linear(F.normalize(features.float() * dropout_mask, dim=-1), weight)
        return cosines.unflatten(-1, (self.count, -1))
