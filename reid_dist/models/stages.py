"""Inspects a timm or custom model by running it, to find its output format, its stem and its four stages."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from reid_dist.config.imports import is_import_path
from reid_dist.config.schema import Architecture
from reid_dist.errors import UserError
from reid_dist.models.probing import Size, create_probe_images, extract_features, find_used_parameters

_PART_NAMES = ["stem", "stage1", "stage2", "stage3", "stage4"]


class NotStagedError(Exception):
    """Reports why a backbone cannot be split into stages."""


class FeatureMap(nn.Module):
    """Converts the output of `model` (a feature map, tokens or a vector) to shape (N, C, H, W)."""

    def __init__(self, model: nn.Module, class_token: bool) -> None:
        super().__init__()
        self.model = model
        self.class_token = class_token
        self.prefix_tokens = getattr(model, "num_prefix_tokens", int(class_token))

    def is_missing_class_token(self) -> bool:
        """Return whether token pooling would read a patch or register token of a timm model."""
        is_timm = hasattr(self.model, "forward_features") and hasattr(self.model, "pretrained_cfg")
        return self.class_token and is_timm and getattr(self.model, "cls_token", None) is None

    def forward(self, images: Tensor) -> Tensor:
        x = extract_features(self.model, images)
        if x.dim() == 2:
            return x[:, :, None, None]
        if x.dim() == 3:
            return (x[:, :1] if self.class_token else x[:, self.prefix_tokens :]).mT[..., None]
        return x.permute(0, 3, 1, 2) if _is_channels_last(self.model, x) else x


def inspect_model(model: nn.Module, architecture: Architecture, size: Size) -> tuple[list[Any], list[int], str, Any]:
    """Return the `Backbone` fields `parts`, `channels`, `not_staged_reason` and `memory_format` for `model`."""
    name = architecture.backbone
    feature_map = FeatureMap(model.eval(), architecture.pooling == "token")
    try:
        with torch.no_grad():
            output = extract_features(model, images := create_probe_images(size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(f"model.backbone: {name} fails on images of data.size {list(size)}: {error}") from error
    if not isinstance(output, Tensor) or output.dim() not in (2, 3, 4) or len(output) != len(images):
        raise UserError(f"model.backbone: {name} must return one tensor: (N, C, H, W), (N, tokens, C) or (N, C).")
    if feature_map.class_token and not (output.dim() == 3 and feature_map.prefix_tokens):
        raise UserError(f"model.pooling is token, but {name} has no class token.")
    channels_last = output.dim() < 4 or _is_channels_last(model, output)
    try:
        if channels_last:
            raise NotStagedError("its output is not a feature map of shape (N, C, H, W)")
        structure = *_find_stages(model), ""
    except NotStagedError as reason:
        structure = [feature_map], [output.shape[-1 if channels_last else 1]], str(reason)
    memory_format = torch.channels_last
    if is_import_path(name):
        try:
            extract_features(copy.deepcopy(model).to(memory_format=memory_format), images)
        except RuntimeError:  # `Tensor.view` fails on channels_last tensors
            memory_format = torch.contiguous_format
    model.train()
    return *structure, memory_format


def _is_channels_last(model: Any, output: Tensor) -> bool:
    has_nhwc_shape = output.shape[1] != getattr(model, "num_features", None) == output.shape[3]
    return getattr(model, "output_fmt", None) == "NHWC" or has_nhwc_shape


def _find_stages(model: nn.Module) -> tuple[list[Any], list[int]]:
    """Return the stem and four stages whose composition computes the model's features, and the stages' channel counts.

    Children named as in `_PART_NAMES` are used if present. Otherwise, layers are grouped by output resolution.
    """
    images = create_probe_images((64, 64))
    try:
        target = extract_features(model, images)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise NotStagedError("it rejects 64x64 images, so its input size is fixed") from error
    if not isinstance(target, Tensor) or target.dim() != 4:
        raise NotStagedError("its output is not a feature map of shape (N, C, H, W)")
    has_named_parts = [name for name, _ in model.named_children()][:5] == _PART_NAMES
    units: list[tuple[nn.Module, Tensor]] = []
    with torch.no_grad(), suppress(Exception):  # stop at a head or at a child that is not callable alone
        units.extend(_run_children(model, images, flatten=not has_named_parts))
    while units and not torch.equal(units[-1][1], target):
        units.pop()
    if not units or not find_used_parameters(model, target) <= {p for unit, _ in units for p in unit.parameters()}:
        raise NotStagedError("its feature map differs from the output of its child modules applied sequentially")
    if has_named_parts:
        groups = [[unit] for unit in units[:5]]
        groups[-1] += units[5:]
    else:
        groups = [list(group) for _, group in groupby(units, key=lambda unit: unit[1].shape[2])]
        if len(groups) < 4 or sum(map(len, groups[:-3])) < 2:
            raise NotStagedError("its layers produce fewer than four resolutions")
        *stem, first = (unit for group in groups[:-3] for unit in group)
        groups = [stem, [first], *groups[-3:]]
    return [nn.Sequential(*(unit for unit, _ in group)) for group in groups], [g[-1][1].shape[1] for g in groups[1:]]


def _run_children(parent: nn.Module, x: Tensor, flatten: bool) -> Iterator[tuple[nn.Module, Tensor]]:
    """Yield each child with its output. With `flatten`, recurse into a Sequential that spans several resolutions."""
    for child in parent.children():
        y = child(x.clone())
        if y.dim() != 4:
            return
        if flatten and type(child).forward is nn.Sequential.forward and x.shape[2] > 2.5 * y.shape[2]:
            yield from _run_children(child, x, flatten)
        else:
            yield child, y
        x = y
