"""Converts a torchreid, boxmot or fast-reid state dict to an architecture and the weights of a `ReidNetwork`."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from reid_dist.config.schema import Architecture, ModelConfig
from reid_dist.errors import UserError, format_item_list
from reid_dist.models import osnet
from reid_dist.models.network import ReidNetwork
from reid_dist.models.probing import Size
from reid_dist.models.resnets import DILATED_RESNEST
from reid_dist.models.state_dicts import StateDict, WeightFile, list_mismatches
from reid_dist.models.weight_files import identify_backbone
from reid_dist.storage.tensor_file import extract_by_prefix

_HEAD = "branches.residual.reduction."
_VEHICLE_CLASS_COUNTS = (575, 576, 13164, 30671)  # the training identities of VeRi-776, VehicleID and VERI-Wild
_CLASSIFIER_KEY = re.compile(r"(classifier|heads|heads\.classifier)\.(weight|bias)")
_HEAD_KEY = re.compile(r"(fc|heads|NL_\d)\.|pixel_(mean|std)$")
_RESNET_KEY_REPLACEMENTS = [
    (r"^conv1\.(?=\d)", "stem."),
    (r"^conv1\.", "stem.0."),
    (r"^layer(\d)\.", r"stage\1."),
    (r"^NL_(\d)\.(\d+)\.W\.0\.", r"stage\1.non_local\2.output."),
    (r"^NL_(\d)\.(\d+)\.W\.1\.", r"stage\1.non_local\2.norm."),
    (r"^NL_(\d)\.(\d+)\.", r"stage\1.non_local\2."),
]


class NotReidModelError(UserError):
    """Signals that a weights file has an unknown backbone or no re-ID head. It may still initialize a backbone."""


@dataclass(frozen=True)
class ConvertedModel:
    """Holds a third-party re-ID model in the form of a `ReidNetwork`."""

    architecture: Architecture
    weights: StateDict
    backbone_file: WeightFile
    """Holds only the backbone's tensors, under their original keys."""
    library: str
    size: Size
    interpolation: str
    class_count: int
    """Is the number of classes of the dropped classifier, or 0 if the file has none."""

    def describe_assumptions(self) -> str:
        """Return a log message with the settings that the state dict does not determine."""
        architecture = self.architecture
        stride = "" if architecture.backbone in osnet.NAMES else f"last stride {architecture.last_stride}, "
        return (
            f"{self.backbone_file.path} is a {self.library} {architecture.backbone}. Assuming {stride}"
            f"{architecture.pooling} pooling, {self.interpolation} resizing to {self.size[0]}x{self.size[1]}."
        )


def convert_checkpoint(file: WeightFile) -> ConvertedModel:
    """Convert `file`. Settings that it does not store get the defaults of the library that wrote it."""
    backbone, prefix = identify_backbone(file)
    if not backbone:
        raise NotReidModelError("its backbone is not a supported OSNet, ResNet, ResNet-IBN-a, ResNeXt or ResNeSt.")
    is_fast_reid = file.is_from_fast_reid and prefix.endswith("backbone.")
    root = prefix.removesuffix("backbone.") if is_fast_reid else prefix
    tensors = {key.removeprefix(prefix).removeprefix(root): value for key, value in file.tensors.items()}
    classifier = [tensors.pop(key) for key in list(tensors) if _CLASSIFIER_KEY.fullmatch(key)]
    class_count = len(classifier[0]) if classifier and classifier[0].dim() else 0
    is_from_boxmot = {"model_name", "img_size"} <= file.metadata.keys()  # its best.pt has no classifier
    has_torchreid_head = any(f"{prefix}{layer}.weight" in file.tensors for layer in ("fc.0", "classifier"))
    if not (is_fast_reid or is_from_boxmot or has_torchreid_head):
        raise NotReidModelError(f"it has a {backbone} backbone, but no head of torchreid, boxmot or fast-reid.")

    if is_fast_reid:
        settings, head = _convert_fast_reid_head(tensors, backbone, class_count)
        size = (384, 128) if settings["pooling"] == "learned_gem" else (256, 128)
        size = (256, 256) if class_count in _VEHICLE_CLASS_COUNTS else size
    else:
        settings, head = _convert_torchreid_head(tensors, backbone)
        size = _get_boxmot_size(file)
    architecture = ModelConfig(name="baseline", backbone=backbone, **settings).architecture
    weights = {"mean": 255 * torch.tensor(IMAGENET_DEFAULT_MEAN), "std": 255 * torch.tensor(IMAGENET_DEFAULT_STD)}
    weights |= {_remap_backbone_key(key, backbone): value for key, value in tensors.items()} | head
    with torch.device("meta"):
        expected = ReidNetwork(architecture, size).state_dict()
    if mismatches := list_mismatches(expected, weights):
        raise UserError(f"its weights differ from those of a supported {backbone}:{format_item_list(mismatches, 5)}")
    # Old checkpoints lack num_batches_tracked, and boxmot stores fp16.
    weights = {key: weights.get(key, torch.tensor(0)).to(value.dtype) for key, value in expected.items()}
    backbone_file = replace(file, tensors={key: value for key, value in tensors.items() if not _HEAD_KEY.match(key)})
    library, interpolation = ("fast-reid", "bicubic") if is_fast_reid else ("torchreid or boxmot", "bilinear")
    return ConvertedModel(architecture, weights, backbone_file, library, size, interpolation, class_count)


def _convert_torchreid_head(tensors: StateDict, backbone: str) -> tuple[dict[str, Any], StateDict]:
    """Remove the head from `tensors`, and return its `ModelConfig` settings and its weights."""
    linear, norm = _pop_module("fc.0.", tensors), _pop_module("fc.1.", tensors)
    width = _get_output_width(linear)
    has_fc512_layout = backbone == "resnet50" and width == 512
    if width and not (has_fc512_layout or backbone in osnet.NAMES or "_ibn_" in backbone):
        raise UserError(f"the last stride of a {backbone} with an fc layer of width {width} is unknown.")
    if "bias" in linear and "running_mean" in norm and linear["bias"].shape == norm["running_mean"].shape:
        norm["running_mean"] = norm["running_mean"].float() - linear.pop("bias")  # BatchNorm cancels the bias
    last_stride = 1 if has_fc512_layout or backbone in osnet.NAMES else 2
    settings = {"pooling": "avg", "width": width, "neck": "bn_relu" if width else "none", "last_stride": last_stride}
    return settings, _build_head_weights(linear=linear, bn=norm)


def _convert_fast_reid_head(tensors: StateDict, backbone: str, class_count: int) -> tuple[dict[str, Any], StateDict]:
    """Remove the head and the pixel statistics from `tensors`, and return their settings and weights."""
    has_reduction = "heads.bottleneck.0.weight" in tensors and "heads.bottleneck.0.running_mean" not in tensors
    convolution = _pop_module("heads.bottleneck.0.", tensors) if has_reduction else {}
    linear = {key: value.flatten(1) if value.dim() == 4 else value for key, value in convolution.items()}
    norm = _pop_module(f"heads.bottleneck.{int(has_reduction)}.", tensors) or _pop_module("heads.bnneck.", tensors)
    pool = _pop_module("heads.pool_layer.", tensors)
    non_local = any(key.startswith("NL_") for key in tensors)
    if backbone == DILATED_RESNEST and not pool:
        raise UserError("the state dict of a ResNeSt does not tell whether it uses average (BoT) or GeM (AGW) pooling.")
    # AGW and the vehicle baselines use GeM with a constant exponent, which leaves no trace in the state dict.
    pooling = "learned_gem" if pool else "gem" if non_local or class_count in _VEHICLE_CLASS_COUNTS[2:] else "avg"
    settings = {"pooling": pooling, "width": _get_output_width(linear), "neck": "bn" if norm else "none"}
    statistics = {key: value.flatten() for key, value in _pop_module("pixel_", tensors).items()}
    weights = _build_head_weights(pool=pool, linear=linear, bn=norm) | statistics
    stem_pool = "padded" if backbone == DILATED_RESNEST else "ceil"
    return settings | {"stem_pool": stem_pool, "non_local": non_local}, weights


def _get_boxmot_size(file: WeightFile) -> Size:
    """Return the input size that boxmot's trainer stores, or else the default of boxmot and torchreid."""
    if (preprocess := file.metadata.get("preprocess", "resize")) != "resize":
        raise UserError(f"it was trained with preprocess={preprocess}, and only resize is supported.")
    return validate_size(file.metadata.get("img_size", [256, 128]), "its img_size")


def validate_size(size: Any, name: str) -> Size:
    if (
        not isinstance(size, list | tuple)
        or len(size) != 2
        or not all(isinstance(length, int) and 16 <= length <= 2048 for length in size)
    ):
        raise UserError(f"{name} must be two integers between 16 and 2048, not {size}.")
    return size[0], size[1]


def _pop_module(prefix: str, tensors: StateDict) -> StateDict:
    return {key: tensors.pop(prefix + key) for key in extract_by_prefix(prefix, tensors)}


def _get_output_width(linear: StateDict) -> int | None:
    return len(linear["weight"]) if "weight" in linear and linear["weight"].dim() else None


def _build_head_weights(**modules: StateDict) -> dict[str, Tensor]:
    return {f"{_HEAD}{name}.{key}": value for name, state in modules.items() for key, value in state.items()}


def _remap_backbone_key(key: str, backbone: str) -> str:
    if backbone in osnet.NAMES:
        key = osnet.remap_checkpoint_key(key, backbone)
    else:
        key = re.sub(r"^bn1\.", "stem.7." if backbone == DILATED_RESNEST else "stem.1.", key)
        for pattern, replacement in _RESNET_KEY_REPLACEMENTS:
            key = re.sub(pattern, replacement, key)
    return f"branches.residual.{key}" if key.startswith("stage4.") else key
