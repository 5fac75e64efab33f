"""Converts convolutions to equivalent forms that are faster with oneDNN's bf16 CPU kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn


class _SmallMapConv2d(nn.Conv2d):
    """Uses the batch as the rows of a 3-D convolution on narrow maps, where oneDNN wastes time on row padding."""

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[3] > 4 or len(input) < 16:
            return super().forward(input)
        rows = input.permute(1, 2, 3, 0)[None].contiguous(memory_format=torch.channels_last_3d)
        output = F.conv3d(rows, self.weight[..., None], self.bias, padding=(1, 1, 0))
        return output[0].permute(3, 0, 1, 2).contiguous(memory_format=torch.channels_last)


def convert_small_map_convolutions(network: nn.Module) -> None:
    """Convert 3x3 convolutions with at least 256 input channels in place. State dict keys do not change."""
    for layer in (layer for layer in network.modules() if type(layer) is nn.Conv2d):
        is_standard = layer.stride == layer.padding == layer.dilation == (1, 1) and layer.groups == 1
        if is_standard and layer.padding_mode == "zeros" and layer.kernel_size == (3, 3) and layer.in_channels >= 256:
            layer.__class__ = _SmallMapConv2d


class _PackedConv2d(nn.Module):
    """Caches the weight in oneDNN's layout, whereas `Conv2d` reorders it for every batch."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias
        self.geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        self.arguments: tuple[Any, ...] = ()
        self.activation = "none"

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """Compute `activation(convolution(x) + shortcut)` in one fused operation."""
        ops = torch.ops.mkldnn  # torch.compile calls these operators on a CPU
        x = x.to(self.weight.dtype)
        if not self.arguments:
            packed = ops._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
            self.arguments = packed, self.bias, *self.geometry
        if shortcut is None:
            return ops._convolution_pointwise.default(x, *self.arguments, self.activation, [], "")
        shortcut = shortcut.to(x.dtype)
        return ops._convolution_pointwise.binary(x, shortcut, *self.arguments, "add", None, self.activation, [], "")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"arguments": ()}  # oneDNN tensors cannot be pickled


class _PackedBlock(nn.Module):
    """Runs a residual block with the ReLUs and the shortcut addition fused into the convolutions."""

    def __init__(self, block: BasicBlock | Bottleneck) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(layer for layer in block.children() if isinstance(layer, _PackedConv2d))
        self.downsample = block.downsample
        for convolution in self.convolutions:
            convolution.activation = "relu"  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.downsample is None else self.downsample(x)
        *inner, last = self.convolutions
        for convolution in inner:
            x = convolution(x)
        return last(x, shortcut)


def prepack_mkldnn_convolutions(network: nn.Module) -> None:
    """Prepack each zero-padded `nn.Conv2d`, and fuse each residual block that has no attention or anti-aliasing."""
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
            network.set_submodule(name, _PackedConv2d(layer))
    for name, block in list(network.named_modules()):
        if isinstance(block, BasicBlock | Bottleneck):
            layers = (layer for layer in block.children() if layer is not block.downsample)
            if all(isinstance(layer, _PackedConv2d | nn.ReLU | nn.Identity) for layer in layers):
                network.set_submodule(name, _PackedBlock(block))
    _flatten_sequentials(network)


def _flatten_sequentials(parent: nn.Module) -> None:
    """Flatten nested Sequentials, remove Identity layers and fuse ReLUs. Call overhead dominates for one image."""
    for child in parent.children():
        _flatten_sequentials(child)
    if type(parent) is nn.Sequential:
        layers: list[nn.Module] = []
        for layer in (inner for outer in parent for inner in (outer if type(outer) is nn.Sequential else [outer])):
            if type(layer) is nn.ReLU and layers and isinstance(layers[-1], _PackedConv2d):
                layers[-1].activation = "relu"
            elif type(layer) is not nn.Identity:
                layers.append(layer)
        del parent[:]
        parent.extend(layers)
