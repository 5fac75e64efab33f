"""Loads backbone weights from timm or from a weights file, and identifies the backbone in such a file."""

import logging
import re
from collections import Counter
from collections.abc import Container
from contextlib import suppress
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from reid_dist.config.imports import is_import_path
from reid_dist.errors import UserError, format_item_list
from reid_dist.models import osnet
from reid_dist.models.factory import create_timm_model, is_builtin
from reid_dist.models.probing import Size
from reid_dist.models.resnets import DILATED_RESNEST, IBN_NAMES
from reid_dist.models.state_dicts import StateDict, WeightFile, list_mismatches
from reid_dist.storage.tensor_file import extract_by_prefix

log = logging.getLogger(__name__)

# Matches the keys of torchreid, fast-reid and ImageNet classifiers that are not part of a backbone.
_NON_BACKBONE_KEY = re.compile(r"(fc|classifier|heads|global_avgpool|NL_\d)\.|pixel_(mean|std)$")
_RESNETS = {  # the block count of stage 3, and the shape of the second convolution's weight in stage 1
    (2, 64, 64): "resnet18",
    (6, 64, 64): "resnet50",
    (23, 64, 64): "resnet101",
    (36, 64, 64): "resnet152",
    (6, 128, 4): "resnext50_32x4d",
    (23, 256, 8): "resnext101_32x8d",
}


def identify_backbone(file: WeightFile) -> tuple[str, str]:
    """Return the name of the OSNet or ResNet in `file`, or "" if it has neither, and the prefix of its keys."""
    prefix = _find_key_prefix(file, {"conv2.0.gate.fc1.weight", "layer1.0.conv1.weight"})
    tensors = extract_by_prefix(prefix, file.tensors)
    if "conv2.0.gate.fc1.weight" in tensors and "conv1.conv.weight" in tensors:
        kind = "ain_" if "pool2.0.conv.weight" in tensors else "ibn_" if "conv2.0.IN.weight" in tensors else ""
        widths = {(round(64 * width),): f"osnet_{kind}{name}" for name, width in osnet.WIDTHS.items()}
        return widths.get(tensors["conv1.conv.weight"].shape[:1], ""), prefix  # type: ignore[arg-type]
    block_count = len({key.split(".")[1] for key in tensors if key.startswith("layer3.")})
    if file.is_from_fast_reid and "layer1.0.conv2.bn0.weight" in tensors and block_count == 6:
        return DILATED_RESNEST, prefix
    if not {"conv1.weight", "layer1.0.conv2.weight"} <= tensors.keys():
        return "", prefix
    name = _RESNETS.get((block_count, *tensors["layer1.0.conv2.weight"].shape[:2]), "")  # type: ignore[arg-type]
    name = "resnet34" if name == "resnet50" and "layer1.0.conv3.weight" not in tensors else name
    if "layer1.0.bn1.IN.weight" in tensors:
        name = f"{name}_ibn_a" if f"{name}_ibn_a" in IBN_NAMES else ""
    return name, prefix


def _find_key_prefix(file: WeightFile, keys: Container[str]) -> str:
    """Return the prefix, such as "backbone.", under which `file` contains the most of `keys`."""
    splits = ((key, match.start()) for key in file.tensors for match in re.finditer(r"^|(?<=\.)", key))
    counts = Counter(key[:start] for key, start in splits if key[start:] in keys)
    prefixes = sorted(prefix for prefix, count in counts.items() if count == max(counts.values())) or [""]
    if prefixes[0] and len(prefixes) > 1:
        raise UserError(f"{file.path} contains several networks, with the key prefixes {', '.join(prefixes[:5])}")
    return prefixes[0]


def download_weights(model: nn.Module, name: str, size: Size) -> None:
    """Load timm's pretrained weights for backbone `name` into `model`, downloading them unless they are cached."""
    if name in osnet.NAMES:
        raise UserError(f"timm has no weights for {name}. Set model.pretrained to a torchreid weights file, or false.")
    try:
        weights = create_timm_model(name, size, pretrained=True).state_dict()
    except Exception as error:  # huggingface_hub, its HTTP client and timm raise unrelated exception types
        raise UserError(
            f"Cannot load the ImageNet weights of {name}: {str(error).splitlines()[0]}\nDownload them with 'reid-dist "
            "doctor --fetch RECIPE' on a machine with network access, or set model.pretrained to a weights file."
        ) from error
    model.load_state_dict({key: weights[key] for key in model.state_dict()})
    log.info("Starting from the pretrained weights of %s.", name)


def load_weight_file(model: nn.Module, name: str, size: Size, file: WeightFile) -> None:
    """Load `file` into `model`. Raise UserError if its keys or shapes do not match backbone `name`."""
    expected = model.state_dict()
    stored_name, prefix = identify_backbone(file)
    prefix = prefix if name in osnet.NAMES else _find_key_prefix(file, expected)
    tensors = extract_by_prefix(prefix, file.tensors)
    is_timm = not (is_builtin(name) or is_import_path(name))
    if is_timm:
        actual = _convert_timm_weights(name, size, tensors, expected)
    else:
        actual = tensors = {
            key: value for key, value in tensors.items() if key in expected or not _NON_BACKBONE_KEY.match(key)
        }
        if name in osnet.NAMES:
            actual = {osnet.remap_checkpoint_key(key, name): value for key, value in tensors.items()}
    if mismatches := list_mismatches(expected, actual):
        hint = f". It matches model.backbone {stored_name}" if stored_name not in ("", name.split(".")[0]) else ""
        raise UserError(f"{file.path} does not contain {name} weights{hint}:{format_item_list(mismatches, 5)}")
    model.load_state_dict(expected | {key: actual[key] for key in expected if key in actual})
    if not is_timm and (dropped := sorted(file.tensors.keys() - {prefix + key for key in tensors})):
        log.info("Starting from the backbone in %s. These weights are dropped:%s", file.path, format_item_list(dropped))


def _convert_timm_weights(name: str, size: Size, tensors: StateDict, expected: StateDict) -> StateDict:
    """Return the backbone's tensors after timm has renamed the authors' keys and resized the position embeddings.

    They are captured as timm loads them, because it ignores missing keys. Keys of additional blocks are returned too.
    """
    states = [tensors]

    def capture_state(module: nn.Module, state: StateDict, prefix: str, *_: Any) -> None:
        if not prefix:
            states.append(dict(state))

    def register_capture(parent: nn.Module, *_: Any) -> None:
        parent.register_load_state_dict_pre_hook(capture_state)

    overlay = {"state_dict": dict(tensors)}
    with register_module_module_registration_hook(register_capture), suppress(RuntimeError, KeyError):
        create_timm_model(name, size, pretrained=True, num_classes=0, pretrained_cfg_overlay=overlay)
    key_patterns = {re.sub(r"\d+", "", key) for key in expected}
    return {key: tensor for key, tensor in states[-1].items() if re.sub(r"\d+", "", key) in key_patterns}
