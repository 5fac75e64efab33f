"""Constructs the module that `model.backbone` names: a timm model, an OSNet or a custom module."""

import functools
from contextlib import suppress
from typing import Any

import timm
import torch
from torch import nn

from reid_dist.config.imports import import_function, is_import_path
from reid_dist.errors import UserError
from reid_dist.models import osnet
from reid_dist.models.probing import Size, extract_features
from reid_dist.models.resnets import IBN_NAMES, VARIANTS, add_dilation, add_ibn, is_resnet


def is_builtin(name: str) -> bool:
    """Return whether backbone `name` is known to accept any size, use all its parameters and be deterministic."""
    return not is_import_path(name) and (name in osnet.NAMES or is_resnet(name))


def create_model(name: str, size: Size) -> Any:
    """Construct backbone `name` for images of `size`, without loading pretrained weights."""
    if is_import_path(name):
        if not isinstance(model := import_function(name, "model.backbone")(), nn.Module):
            raise UserError(f"model.backbone: {name} must return an nn.Module, not {type(model).__name__}.")
        return model
    if name in osnet.NAMES:
        return osnet.OSNet(name)
    if not timm.is_model(VARIANTS.get(name, name)):
        raise UserError(
            f"model.backbone must be a timm model such as resnet50.tv_in1k, module:function, or one of "
            f"{', '.join([*VARIANTS, *osnet.NAMES])}, not '{name}'."
        )
    try:
        return create_timm_model(name, size, num_classes=0)
    except (RuntimeError, AssertionError, ValueError) as error:
        variants = ", ".join(timm.list_pretrained(f"{name.split('.')[0]}.*"))
        cause = f"Valid tags: {variants}." if "tag" in str(error) else f"data.size is {list(size)}. {error}"
        raise UserError(f"model.backbone: timm cannot build '{name}'. {cause}") from error


def create_timm_model(name: str, size: Size, **options: Any) -> Any:
    """Call `timm.create_model` with `options`, and with `img_size=size` if the model requires it."""
    if not is_resnet(name) and not _is_size_supported(name, size):
        with suppress(TypeError):  # timm resizes a transformer's position embeddings to img_size
            return timm.create_model(name, img_size=size, **options)
    model: Any = timm.create_model(VARIANTS.get(name, name), **options)
    if name in IBN_NAMES:
        add_ibn(model)
    elif name in VARIANTS:
        add_dilation(model)
    return model


@functools.cache
def _is_size_supported(name: str, size: Size) -> bool:
    with torch.random.fork_rng(devices=[]), torch.device("meta"), suppress(Exception):  # the type varies by model
        extract_features(model := timm.create_model(name).eval(), torch.empty(2, 3, *size))
        return not getattr(model, "dynamic_img_size", False)  # it retains position embeddings of the default size
    return False
