"""Defines the optimizer, its state and the learning rate schedule for both engines."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from reid_dist.config.schema import TrainConfig
from reid_dist.training.model_with_loss import ModelWithLoss


def create_optimizer(model: ModelWithLoss, train: TrainConfig, capturable: bool = False) -> Optimizer:
    """Return the optimizer. Each parameter group has a boolean "backbone" key.

    Gabor kernel parameters have no weight decay, because it would move them outside their valid ranges.
    """
    has_backbone_lr = train.backbone_lr_scale != 1 or train.freeze_epochs > 0
    backbone = model.network.get_backbone_parameters() if has_backbone_lr else set()
    gabor = {layer.kernel_parameters for layer in model.gabor}
    groups: dict[tuple[bool, bool], list[Tensor]] = {}
    for parameter in get_trainable_parameters(model).values():
        groups.setdefault((parameter in backbone, parameter in gabor), []).append(parameter)
    param_groups = [
        {"params": parameters, "backbone": in_backbone, "weight_decay": 0 if is_gabor else train.weight_decay}
        for (in_backbone, is_gabor), parameters in groups.items()
    ]
    return _build_optimizer(train, param_groups, capturable)


def get_trainable_parameters(model: ModelWithLoss) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@functools.cache
def get_optimizer_state_names(train: TrainConfig) -> tuple[list[str], list[str]]:
    """Return the names of the optimizer's per-parameter tensors, such as moments, and of its scalar counters."""
    parameter = torch.zeros(2, requires_grad=True)
    parameter.grad = torch.zeros(2)
    (optimizer := _build_optimizer(train, [parameter])).step()
    state = optimizer.state[parameter]
    return [name for name in state if state[name].dim()], [name for name in state if not state[name].dim()]


def allocate_state(
    optimizer: Optimizer, train: TrainConfig, parameters: Iterable[Tensor], saved_counters: dict[str, Tensor]
) -> None:
    """Create the state that the first step otherwise creates, so that a checkpoint can be copied into it.

    `load_state_dict` would keep the checkpoint's memory format, but the fused kernel needs the parameter's. And fused
    SGD leaves its momentum uninitialized if its first step overflows in fp16.
    """
    moments, counters = get_optimizer_state_names(train)
    for parameter in parameters:
        optimizer.state[parameter] = {
            **{name: saved_counters.get(name, torch.zeros(())).to(parameter.device, copy=True) for name in counters},
            **{name: torch.zeros_like(parameter) for name in moments},
        }


def snapshot_optimizer(
    optimizer: Optimizer, model: ModelWithLoss, train: TrainConfig, read_moment: Callable[[Tensor, str], Tensor]
) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """Return `TrainState.optimizer` and `TrainState.counters`. `read_moment(parameter, name)` copies one tensor."""
    moment_names, counter_names = get_optimizer_state_names(train)
    parameters = get_trainable_parameters(model).items()
    moments = {moment: {name: read_moment(weight, moment) for name, weight in parameters} for moment in moment_names}
    any_state = next(iter(optimizer.state.values()))
    return moments, {name: any_state[name].to("cpu", copy=True) for name in counter_names}


def _build_optimizer(train: TrainConfig, parameters: list[Any], capturable: bool = False) -> Optimizer:
    if train.optimizer == "sgd":
        return torch.optim.SGD(parameters, train.lr, momentum=0.9, fused=True)
    optimizer_class = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    return optimizer_class(parameters, train.lr, fused=True, capturable=capturable)


def compute_lr(train: TrainConfig, steps_per_epoch: int, step: int) -> float:
    """Return the learning rate of `step`, which counts from 1."""
    epochs_done = (step - 1) / steps_per_epoch
    warmup = min(1.0, step / max(1.0, train.warmup_epochs * steps_per_epoch))
    if train.schedule == "step":
        return train.lr * warmup * 0.1 ** sum(epochs_done >= drop for drop in train.drop_epochs)
    if epochs_done <= train.warmup_epochs:
        return train.lr * warmup
    progress = (epochs_done - train.warmup_epochs) / (train.epochs - train.warmup_epochs)
    return train.lr * (1 + math.cos(math.pi * progress)) / 2


def compute_backbone_lr_scale(train: TrainConfig, steps_per_epoch: int, step: int) -> float:
    return 0.0 if step - 1 < train.freeze_epochs * steps_per_epoch else train.backbone_lr_scale
