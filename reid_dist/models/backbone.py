"""Creates a backbone: constructs its module, loads pretrained weights and splits it into stages."""

from dataclasses import dataclass
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from reid_dist.config.imports import is_import_path
from reid_dist.config.schema import Architecture
from reid_dist.errors import UserError
from reid_dist.models.factory import create_model, is_builtin
from reid_dist.models.osnet import OSNet
from reid_dist.models.probing import Size
from reid_dist.models.resnets import split_resnet_stages
from reid_dist.models.stages import inspect_model
from reid_dist.models.state_dicts import WeightFile, read_weight_file
from reid_dist.models.weight_files import download_weights, load_weight_file


@dataclass(frozen=True)
class Backbone:
    """Stores the modules that map (N, 3, H, W) images, normalized by `mean` and `std`, to a feature map."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    parts: list[Any]
    """Contains the stem and the four stages, or one `FeatureMap` if the model has no stages."""
    channels: list[int]
    """Contains the output channel count of each stage, or of the `FeatureMap`."""
    not_staged_reason: str = ""
    memory_format: torch.memory_format = torch.channels_last


def create_backbone(architecture: Architecture, size: Size, pretrained: bool | str | WeightFile = False) -> Backbone:
    """Create the backbone for images of `size`. `pretrained` is a weights file, or True to download weights."""
    name = architecture.backbone
    model = create_model(name, size)
    config = {**getattr(model, "pretrained_cfg", {}), **getattr(pretrained, "timm_config", {})}
    mean, std = config.get("mean", IMAGENET_DEFAULT_MEAN), config.get("std", IMAGENET_DEFAULT_STD)
    # Inspect before loading weights, so that every rank and every later load detects the same stages.
    backbone = None if is_builtin(name) else Backbone(mean, std, *inspect_model(model, architecture, size))
    if not isinstance(pretrained, bool):
        load_weight_file(model, name, size, read_weight_file(pretrained) if isinstance(pretrained, str) else pretrained)
    elif pretrained and not is_import_path(name):
        download_weights(model, name, size)
    if isinstance(model, OSNet):
        backbone = Backbone(mean, std, list(model.children()), model.channels)
    backbone = backbone or Backbone(mean, std, *split_resnet_stages(model, architecture))
    if architecture.pooling == "token" and not backbone.not_staged_reason:
        raise UserError(f"model.pooling is token, but {name} has no class token.")
    return backbone
