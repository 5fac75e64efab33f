"""Implements CadNet on any backbone. Disabling components yields Gabor-ResNet, SCAN or the baseline."""

import copy
import functools
from collections import OrderedDict
from typing import Self

import torch
from torch import Tensor, nn

from reid_dist.config.schema import Architecture
from reid_dist.errors import UserError
from reid_dist.models.attention import ChannelAttention, SelfAttention
from reid_dist.models.backbone import Backbone, create_backbone
from reid_dist.models.factory import is_builtin
from reid_dist.models.gabor import convert_to_gabor
from reid_dist.models.heads import EmbeddingHead
from reid_dist.models.probing import Size, create_probe_images, find_stochastic_modules, find_used_parameters
from reid_dist.models.resnets import NonLocalBlock, is_resnet
from reid_dist.models.stages import FeatureMap
from reid_dist.models.state_dicts import WeightFile


@functools.cache
def get_feature_width(architecture: Architecture, size: Size) -> int:
    """Return the length of each branch's feature vector, without advancing the global RNG."""
    with torch.random.fork_rng(devices=[]), torch.device("meta" if is_builtin(architecture.backbone) else "cpu"):
        return architecture.width or create_backbone(architecture, size).channels[-1]


class ReidNetwork(nn.Module):
    """Maps (N, H, W, 3) RGB uint8 images to (N, branches, width) features."""

    mean: Tensor
    std: Tensor

    def __init__(self, architecture: Architecture, size: Size, pretrained: bool | str | WeightFile = False) -> None:
        super().__init__()
        backbone = create_backbone(architecture, size, pretrained)
        self.architecture = architecture
        self.width = architecture.width or backbone.channels[-1]
        self.is_builtin = is_builtin(architecture.backbone)
        self.is_staged = not backbone.not_staged_reason
        self.memory_format = backbone.memory_format
        self.probe_size = (64, 32) if self.is_builtin else size
        self.stochastic_modules: list[nn.Module] = []
        self.register_buffer("mean", 255 * torch.tensor(backbone.mean))
        self.register_buffer("std", 255 * torch.tensor(backbone.std))
        if self.is_staged:
            self._build_staged_layers(backbone, fit_gabor=bool(pretrained))
        else:
            self._build_unstaged_layers(backbone)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_branches(self.forward_trunk(self.normalize_images(images)))

    def normalize_images(self, images: Tensor) -> Tensor:
        """Return normalized (N, 3, H, W) floats. The channels_last memory format requires no copy."""
        return ((images - self.mean) / self.std).permute(0, 3, 1, 2).contiguous(memory_format=self.memory_format)

    def forward_trunk(self, x: Tensor) -> Tensor:
        """Return the output of stage 3, or `x` for an unstaged backbone, which runs entirely in the single branch."""
        return self.stage3(self.stage2(self.stage1(self.stem(x)))) if self.is_staged else x

    def forward_branches(self, x: Tensor) -> Tensor:
        return torch.stack([branch(x) for branch in self.branches.values()], dim=1)

    def run_probe(self) -> Tensor:
        """Return the features of synthetic images, with the complete autograd graph."""
        return self.forward_branches(self.forward_trunk(create_probe_images(self.probe_size).requires_grad_()))

    def get_backbone_parameters(self) -> set[nn.Parameter]:
        """Return the parameters that can be pretrained, which excludes attention modules and embedding heads."""
        added = (m for m in self.modules() if isinstance(m, ChannelAttention | SelfAttention | EmbeddingHead))
        return set(self.parameters()) - {parameter for module in added for parameter in module.parameters()}

    def prepare_for_training(self) -> None:
        """Disable dropout and stochastic depth in a backbone that is not built in, and freeze its unused parameters.

        Its RNG stream would depend on the world size and on resuming, and DDP requires a gradient for every parameter.
        """
        if self.is_builtin:
            return
        # Checked here rather than in the constructor, so that a stored model with this setting still opens.
        if any(isinstance(module, FeatureMap) and module.is_missing_class_token() for module in self.modules()):
            raise UserError(f"model.pooling is token, but {self.architecture.backbone} has no class token.")
        buffers = [buffer.clone() for buffer in self.buffers()]
        with torch.no_grad():
            self.stochastic_modules = find_stochastic_modules(self.train(), self.run_probe)
        rng_state = torch.get_rng_state()
        features = self.train().run_probe()
        if not torch.equal(rng_state, torch.get_rng_state()):
            raise UserError(f"model.backbone {self.architecture.backbone} must not use the RNG in eval mode.")
        for parameter in set(self.parameters()) - find_used_parameters(self, features):
            parameter.requires_grad_(False)
        for buffer, saved in zip(self.buffers(), buffers, strict=True):
            buffer.copy_(saved)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.stochastic_modules:
            module.training = False  # unlike eval(), this leaves BatchNorm children in training mode
        return self

    def _build_staged_layers(self, backbone: Backbone, fit_gabor: bool) -> None:
        architecture = self.architecture
        channels = backbone.channels
        if architecture.channel_attention == "block" and not is_resnet(architecture.backbone):
            raise UserError(f"model.channel_attention block requires a ResNet, not {architecture.backbone}.")

        def build_stage(index: int) -> nn.Sequential:
            blocks = copy.deepcopy(backbone.parts[index + 1])
            if architecture.channel_attention == "stage":
                blocks.add_module("attention", ChannelAttention(channels[index], architecture.channel_reduction))
            elif architecture.channel_attention == "block":
                # timm applies `se` just before adding the shortcut.
                for block in (block for block in blocks if not isinstance(block, NonLocalBlock)):
                    attention = ChannelAttention(channels[index], architecture.channel_reduction)
                    block.se = attention if block.se is None else nn.Sequential(block.se, attention)
            return blocks

        def build_branch(name: str) -> nn.Sequential:
            layers: OrderedDict[str, nn.Module] = OrderedDict()
            if name == "attentive":
                layers["attention"] = SelfAttention(channels[2], architecture.reduction)
            layers["stage4"] = build_stage(3)
            layers["reduction"] = EmbeddingHead(
                channels[3], architecture.width, architecture.pooling, architecture.neck
            )
            return nn.Sequential(layers)

        self.stem: nn.Sequential = backbone.parts[0]
        self.stage1, self.stage2, self.stage3 = build_stage(0), build_stage(1), build_stage(2)
        self.branches = nn.ModuleDict({name: build_branch(name) for name in architecture.branches})
        for layers in {"none": [], "stem": [self.stem], "stage1": [self.stem, self.stage1]}[architecture.gabor]:
            convert_to_gabor(layers, architecture.gabor_part == "imaginary", fit_gabor)

    def _build_unstaged_layers(self, backbone: Backbone) -> None:
        architecture = self.architecture
        components = architecture.gabor, architecture.channel_attention, architecture.branches
        if components != ("none", "none", ("residual",)):
            raise UserError(
                f"CadNet's attention and the Gabor stem require a CNN with four stages, which model.backbone "
                f"{architecture.backbone} is not: {backbone.not_staged_reason}. Set model.name to baseline."
            )
        head = EmbeddingHead(backbone.channels[0], architecture.width, architecture.pooling, architecture.neck)
        layers = OrderedDict(backbone=backbone.parts[0], reduction=head)
        self.branches = nn.ModuleDict({"residual": nn.Sequential(layers)})
