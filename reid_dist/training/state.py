"""Represents the training state independently of the engine and the world size."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from reid_dist.data.pipeline.batches import Batch
from reid_dist.distributed.context import DistributedContext
from reid_dist.storage.tensor_file import extract_by_prefix


@dataclass(frozen=True)
class TrainState:
    """Holds unsharded CPU tensors by their `ModelWithLoss` names. Before the first step only `model` is set."""

    model: dict[str, Tensor]
    optimizer: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """Maps an optimizer state name, such as `exp_avg`, to its tensor for each parameter."""
    counters: dict[str, Tensor] = field(default_factory=dict)
    """Holds the optimizer's `step` and, in fp16, the gradient scaler's `loss_scale` and `good_steps`."""
    per_rank: dict[str, Tensor] = field(default_factory=dict)
    """Holds the (ranks, channels) BatchNorm statistics that differ between ranks. `model` holds their mean."""
    pseudo_labels: dict[str, Tensor] = field(default_factory=dict)
    """Holds the current round's `proxies` for each image and `clusters` for each proxy, if data.labels is clustered."""

    def flatten_tensors(self) -> dict[str, Tensor]:
        """Return all tensors under keys of the form `part/name`."""
        parts = {"model": self.model, **self.optimizer, "counters": self.counters, "per_rank": self.per_rank}
        parts["pseudo_labels"] = self.pseudo_labels
        return {f"{part}/{name}": tensor for part, group in parts.items() for name, tensor in group.items()}

    @classmethod
    def unflatten_tensors(cls, tensors: Mapping[str, Tensor]) -> "TrainState":
        part_names = sorted({name.split("/")[0] for name in tensors})
        parts = {part: extract_by_prefix(f"{part}/", tensors) for part in part_names}
        named_parts = {part: parts.pop(part, {}) for part in ("model", "counters", "per_rank", "pseudo_labels")}
        return cls(optimizer=parts, **named_parts)

    def get_rank_state_dict(self, context: DistributedContext) -> dict[str, Tensor]:
        """Return the state dict with this rank's BatchNorm statistics, or their mean if the world size changed."""
        buffers = {key: rows[context.rank] for key, rows in self.per_rank.items() if len(rows) == context.world_size}
        return self.model | buffers

    def is_finite(self) -> bool:
        return all(tensor.sum().isfinite() for tensor in self.flatten_tensors().values())


class Engine(Protocol):
    """Runs training steps on one model."""

    @property
    def uses_graph(self) -> bool:
        """Return whether steps are replayed as a CUDA graph."""

    def run_step(self, batch: Batch, lr: float, backbone_lr: float) -> Tensor:
        """Enqueue one update, and return this rank's loss and its terms on the device."""

    def snapshot_state(self) -> TrainState:
        """Return a CPU copy of this rank's state. Every rank must call this."""

    def close(self) -> None:
        """Release the resources that must be freed before the process group."""


def copy_to_cpu(tensor: Tensor) -> Tensor:
    """Return a detached CPU copy, also of a CPU tensor."""
    return tensor.detach().to("cpu", copy=True)


def average_batch_norm_buffers(state: TrainState, context: DistributedContext) -> TrainState:
    """Average BatchNorm's running statistics, the only state in which ranks can differ.

    The buffers of the live model are unchanged, so the checkpoint interval does not affect the result.
    """
    local_buffers = {name: tensor.numpy() for name, tensor in state.model.items() if name.endswith(("_mean", "_var"))}
    gathered = context.all_gather_object(local_buffers)
    stacked = {name: torch.stack([torch.from_numpy(buffers[name]) for buffers in gathered]) for name in local_buffers}
    per_rank = {name: rows for name, rows in stacked.items() if (rows != rows[0]).any()}
    model = state.model | {name: rows.mean(0) for name, rows in per_rank.items()}
    return replace(state, model=model, per_rank=per_rank)
