"""Defines the loss functions. All compute in fp32, regardless of the network's precision."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_dist.config.imports import import_function, is_import_path
from reid_dist.errors import UserError


def compute_identity_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return L_id, the cross-entropy summed over branches and classifiers and averaged over images.

    `logits` has shape (images, branches, classifiers, identities) and `labels` has shape (images,).
    """
    targets = labels[:, None, None].expand(logits.shape[:3])
    return F.cross_entropy(logits.float().flatten(0, 2), targets.flatten(), reduction="sum") / len(labels)


def compute_cosface_logits(cosines: Tensor, labels: Tensor, scale: float, margin: float) -> Tensor:
    """Return scale * (cosines - margin) at `labels`, else scale * cosines. Shapes match `compute_identity_loss`."""
    target_mask = labels[:, None, None, None] == torch.arange(cosines.shape[-1], device=labels.device)
    return scale * (cosines - margin * target_mask)


def compute_triplet_loss(features: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Return the batch-hard Euclidean triplet loss, averaged over anchors and summed over branches.

    `features` has shape (images, branches, width) and `labels` has shape (images,).
    """
    return F.relu(_compute_hardest_gaps(features, labels) + margin).mean(-1).sum()


def compute_soft_triplet_loss(features: Tensor, labels: Tensor) -> Tensor:
    """Return the triplet loss with a soft margin, log(1 + exp(gap)) (Hermans, Beyer and Leibe, 2017)."""
    return F.softplus(_compute_hardest_gaps(features, labels)).mean(-1).sum()


def compute_circle_loss(features: Tensor, labels: Tensor, m: float = 0.25, gamma: float = 128) -> Tensor:
    """Return the pairwise circle loss (Sun et al., 2020), averaged over anchors and summed over branches."""
    normalized = F.normalize(features, dim=-1).transpose(0, 1)
    s = normalized @ normalized.mT
    same_identity = labels[:, None] == labels[None, :]
    diagonal = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    positive = -gamma * F.relu(1 + m - s.detach()) * (s - (1 - m))
    negative = gamma * F.relu(s.detach() + m) * (s - m)
    mask_value = -1e4  # finite, so that an anchor without a pair has a loss and a gradient of 0
    positive = positive.masked_fill(~same_identity | diagonal, mask_value)
    negative = negative.masked_fill(same_identity, mask_value)
    return F.softplus(positive.logsumexp(-1) + negative.logsumexp(-1)).mean(-1).sum()


LossFn = Callable[[Tensor, Tensor], Tensor]
# Maps the built-in names in `loss.extra` to functions of the global batch's fp32 features and labels.
EXTRA_LOSSES: dict[str, LossFn] = {"soft_triplet": compute_soft_triplet_loss, "circle": compute_circle_loss}


def get_extra_loss(name: str) -> LossFn:
    """Return the entry `name` of `EXTRA_LOSSES`, or import `name` as module:function."""
    if name not in EXTRA_LOSSES and not is_import_path(name):
        raise UserError(f"loss.extra must be {', '.join(EXTRA_LOSSES)} or module:function, not '{name}'.")
    if isinstance(loss_function := EXTRA_LOSSES.get(name) or import_function(name, "loss.extra"), type):
        raise UserError(f"loss.extra: {name} is a class, but must be a function or an instance of the class.")
    return loss_function


def _compute_hardest_gaps(features: Tensor, labels: Tensor) -> Tensor:
    """Return the distance to the farthest positive minus that to the nearest negative, shape (branches, anchors)."""
    with torch.autocast(features.device.type, enabled=False):
        x = features.float().transpose(0, 1)
        norms = x.square().sum(-1)
        squared = norms[:, :, None] + norms[:, None, :] - 2 * x @ x.mT
        distances = squared.clamp_min(1e-12).sqrt()  # sqrt has no gradient at 0
        same_identity = labels[:, None] == labels[None, :]
        # Avoid amax and amin, whose gradients can be NaN when compiled: see `apply_max_pool`.
        hardest_positive = distances.masked_fill(~same_identity, 0).max(-1).values
        return hardest_positive - distances.masked_fill(same_identity, torch.inf).min(-1).values
