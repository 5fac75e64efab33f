"""Adapts timm's ResNets to re-ID, and implements ResNet-IBN-a (Pan, Luo, Shi and Tang, 2018) and non-local blocks."""

from collections import OrderedDict
from typing import Any, cast

import torch
from timm.models import ResNet, is_model_in_modules
from torch import Tensor, nn

from reid_dist.config.schema import Architecture

IBN_NAMES = {f"resnet{depth}_ibn_a": f"resnet{depth}.tv_in1k" for depth in (18, 34, 50, 101)}
DILATED_RESNEST = "resnest50_dilated"
VARIANTS = IBN_NAMES | {DILATED_RESNEST: "resnest50d.in1k"}  # maps each name to the timm model that it modifies


class IBN(nn.Module):
    """Applies InstanceNorm to the first half of the channels and BatchNorm to the second half."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.IN, self.BN = nn.InstanceNorm2d(channels // 2, affine=True), nn.BatchNorm2d(channels // 2)

    def forward(self, x: Tensor) -> Tensor:
        first, second = (half.clone() for half in x.chunk(2, dim=1))  # the optimized kernels require dense tensors
        return torch.cat([self.IN(first), self.BN(second)], dim=1)


class NonLocalBlock(nn.Module):
    """Adds dot-product non-local attention (Wang et al., 2018) with fast-reid's embedding width of 1.

    With that width, the attention matrix has rank 1, so the sum over positions is computed once for all queries.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.theta, self.phi, self.g = (nn.Conv2d(channels, 1, 1) for _ in range(3))
        self.output, self.norm = nn.Conv2d(1, channels, 1), nn.BatchNorm2d(channels)
        nn.init.zeros_(self.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        context = (self.phi(x).float() * self.g(x)).mean((2, 3), keepdim=True)
        return x + self.norm(self.output(self.theta(x) * context))


def _insert_non_local_blocks(stage: nn.Sequential, count: int, channels: int) -> nn.Sequential:
    """Return `stage` with a `NonLocalBlock` after each of its last `count` blocks, whose keys do not change."""
    layers = OrderedDict[str, nn.Module]()
    for index, (name, block) in enumerate(stage.named_children(), min(count - len(stage), 0)):
        layers[name] = block
        if index >= 0:
            layers[f"non_local{index}"] = NonLocalBlock(channels)
    return nn.Sequential(layers)


def is_resnet(name: str) -> bool:
    return name in VARIANTS or is_model_in_modules(name, ["resnet"])


def add_ibn(resnet: ResNet) -> None:
    """Replace the first BatchNorm of each block in stages 1 to 3 with an `IBN` that inherits its weights."""
    for block in (block for n in (1, 2, 3) for block in getattr(resnet, f"layer{n}")):
        halves = {key: tensor.chunk(2) for key, tensor in block.bn1.state_dict().items() if tensor.dim()}
        block.bn1 = ibn = IBN(block.bn1.num_features)
        ibn.IN.load_state_dict({key: halves[key][0] for key in ("weight", "bias")})
        ibn.BN.load_state_dict({key: pair[1] for key, pair in halves.items()})


def add_dilation(resnest: Any) -> None:
    """Replace the stride of a ResNeSt's last stage with a dilation of 2, as its authors and fast-reid do."""
    first_block, *other_blocks = resnest.layer4
    first_block.avd_last.stride, first_block.downsample[0] = 1, nn.Identity()
    for block in other_blocks:
        block.conv2.conv.dilation = block.conv2.conv.padding = (2, 2)


def split_resnet_stages(resnet: ResNet, architecture: Architecture) -> tuple[list[nn.Sequential], list[int]]:
    """Return the stem and the four stages, with the strides of `architecture`, and the stages' channel counts."""
    if architecture.last_stride == 1 and architecture.backbone != DILATED_RESNEST:
        first_block = resnet.get_submodule("layer4.0")
        first_block.aa = nn.Identity()  # anti-aliased ResNets downsample in this layer
        for path, module in first_block.named_modules():
            if isinstance(module, nn.Conv2d):
                module.stride = (1, 1)
            elif isinstance(module, nn.AvgPool2d):
                first_block.set_submodule(path, nn.Identity())
    pool = nn.MaxPool2d(3, 2, ceil_mode=True) if architecture.stem_pool == "ceil" else resnet.maxpool
    convolutions = list(resnet.conv1) if isinstance(resnet.conv1, nn.Sequential) else [resnet.conv1]
    stem = nn.Sequential(*convolutions, resnet.bn1, resnet.act1, pool)
    parts = [stem, *(getattr(resnet, f"layer{n}") for n in (1, 2, 3, 4))]
    channels = [cast(int, info["num_chs"]) for info in resnet.feature_info[1:]]
    if architecture.non_local:
        for n, count in (2, 2), (3, 9 if len(parts[3]) > 6 else 3):  # fast-reid's counts for ResNet-101 and ResNet-50
            parts[n] = _insert_non_local_blocks(parts[n], count, channels[n - 1])
    return parts, channels
