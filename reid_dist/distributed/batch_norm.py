"""Implements SyncBN with a group size that is independent of the world size."""

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from reid_dist.distributed.context import DistributedContext, sum_over_ranks
from reid_dist.errors import UserError


class GroupedSyncBatchNorm(_BatchNorm):
    """Normalizes each group of `norm_batch` consecutive images of the global batch, across ranks if necessary."""

    membership: Tensor
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def __init__(self, source: _BatchNorm, batch_size: int, norm_batch: int, context: DistributedContext) -> None:
        super().__init__(source.num_features, source.eps, source.momentum, source.affine, source.track_running_stats)
        self.act = get_fused_activation(source) or nn.Identity()
        self.load_state_dict(source.state_dict())
        self.weight = source.weight  # reusing the parameters preserves requires_grad
        self.bias = source.bias
        self.norm_batch = norm_batch
        self.spans_ranks = batch_size // context.world_size % norm_batch != 0
        membership = torch.eye(batch_size // norm_batch, dtype=torch.float64).repeat_interleave(norm_batch, dim=1)
        membership = membership[:, context.get_rank_slice(batch_size)]  # (groups, this rank's images)
        if not self.spans_ranks:
            membership = membership[membership.any(1)]
        self.register_buffer("membership", membership.contiguous(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training and self.track_running_stats:
            return self.act(F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps))
        if x.dim() == 4 and len(x) == self.membership.shape[1]:
            return self.act(self._normalize_groups(x))
        # Reshape other inputs to (images, channels, rows, positions); an image may span several consecutive rows.
        feature_maps = x.reshape(self.membership.shape[1], -1, self.num_features, x.shape[2:].numel()).transpose(1, 2)
        return self.act(self._normalize_groups(feature_maps).transpose(1, 2).reshape(x.shape))

    def _normalize_groups(self, x: Tensor) -> Tensor:
        x_float = x.float()
        image_mean = x_float.mean((2, 3), keepdim=True)
        image_variance = (x_float - image_mean).square().mean((2, 3)).double()
        # Pooling in double precision avoids the cancellation in E[x^2] - E[x]^2.
        image_mean = image_mean.flatten(1).double()
        sums = self.membership @ torch.stack([image_mean, image_variance + image_mean.square()])
        mean, mean_square = (sum_over_ranks(sums) if self.spans_ranks else sums) / self.norm_batch
        variance = (mean_square - mean.square()).clamp_min(0)  # (groups, channels)
        if self.track_running_stats:
            with torch.no_grad():
                element_count = self.norm_batch * x_float.shape[2] * x_float.shape[3]
                self.running_mean.lerp_(mean.mean(0).float(), self.momentum)
                self.running_var.lerp_(variance.mean(0).float() * element_count / (element_count - 1), self.momentum)
                self.num_batches_tracked.add_(1)
        weight = 1 if self.weight is None else self.weight
        per_image = self.membership.T @ torch.stack([mean, torch.rsqrt(variance + self.eps) * weight])
        center, scale = per_image.float()[..., None, None]
        bias = x_float.new_zeros(()) if self.bias is None else self.bias[:, None, None]
        return torch.addcmul(bias, x_float - center, scale).to(x.dtype)


def get_fused_activation(norm: _BatchNorm) -> nn.Module | None:
    """Return the activation that `norm` applies after normalizing, or None if its `forward` is nonstandard."""
    if type(norm).forward is BatchNormAct2d.forward:
        return norm.get_submodule("act")
    return nn.Identity() if type(norm).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward) else None


def describe_syncbn_cost(network: nn.Module) -> str:
    """Describe the all-reduces that SyncBN adds to each step, or return "" if no group spans ranks.

    They queue behind DDP's gradient buckets. A separate communicator would be unsafe: torch requires that one NCCL
    group's asynchronous work is awaited before another group is used.
    """
    if not (layers := [m for m in network.modules() if isinstance(m, GroupedSyncBatchNorm) and m.spans_ranks]):
        return ""
    return (
        f"SyncBN over {layers[0].norm_batch} images adds {2 * len(layers)} blocking all-reduces to each step. "
        f"--train.norm_batch {layers[0].membership.shape[1]} avoids them, but per-rank statistics change the results."
    )


def convert_sync_batchnorm(network: nn.Module, batch_size: int, norm_batch: int, context: DistributedContext) -> None:
    """Convert training-mode BatchNorm layers to groups of `norm_batch` images, preserving state-dict keys."""
    if norm_batch == batch_size // context.world_size:
        return  # standard BatchNorm is equivalent
    replacements: dict[nn.Module, nn.Module] = {}
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if isinstance(module, _BatchNorm) and module.training:
            if get_fused_activation(module) is None or module.momentum is None:
                raise UserError(
                    f"{name} ({type(module).__name__}) is not a standard BatchNorm, so it cannot be synchronized. "
                    f"Set train.norm_batch to the per-rank batch size, {batch_size // context.world_size}."
                )
            replacement = GroupedSyncBatchNorm(module, batch_size, norm_batch, context)
            network.set_submodule(name, replacements.setdefault(module, replacement))
