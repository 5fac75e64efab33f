"""Implements OSNet and OSNet-IBN (Zhou, Yang, Cavallaro and Xiang, 2019) and OSNet-AIN (2021), up to global pooling."""

import re
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTHS = {"x1_0": 1.0, "x0_75": 0.75, "x0_5": 0.5, "x0_25": 0.25}
NAMES = [f"osnet_{kind}{width}" for kind in ("", "ibn_", "ain_") for width in WIDTHS]
_DEPTHS = (1, 2, 3, 4)
_BOTTLENECK_RATIO = 4
_GATE_REDUCTION = 16
# Marks the blocks that apply InstanceNorm to their residual, as selected by the second paper's architecture search.
_AIN_BLOCKS = ((True, True), (False, True), (True, False))


def _build_conv(
    in_dim: int, out_dim: int, size: int = 1, stride: int = 1, instance_norm: bool = False, relu: bool = True
) -> nn.Sequential:
    conv = nn.Conv2d(in_dim, out_dim, size, stride, size // 2, bias=False)
    norm = nn.InstanceNorm2d(out_dim, affine=True) if instance_norm else nn.BatchNorm2d(out_dim)
    return nn.Sequential(OrderedDict(conv=conv, norm=norm, act=nn.ReLU(inplace=True) if relu else nn.Identity()))


def _build_lite_3x3(channels: int) -> nn.Sequential:
    pointwise = nn.Conv2d(channels, channels, 1, bias=False)
    depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)
    norm = nn.BatchNorm2d(channels)
    return nn.Sequential(OrderedDict(pointwise=pointwise, depthwise=depthwise, norm=norm, act=nn.ReLU(inplace=True)))


class OmniScaleBlock(nn.Module):
    """Sums four streams of t = 1 to 4 Lite 3x3 layers, weighted per channel by a shared gate, as the residual."""

    def __init__(self, in_dim: int, out_dim: int, instance_norm: bool, output_norm: bool = False) -> None:
        super().__init__()
        width = out_dim // _BOTTLENECK_RATIO
        self.reduce = _build_conv(in_dim, width)
        self.streams = nn.ModuleList(nn.Sequential(*(_build_lite_3x3(width) for _ in range(t))) for t in _DEPTHS)
        hidden = width // _GATE_REDUCTION
        self.gate = nn.Sequential(nn.Conv2d(width, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, width, 1), nn.Sigmoid())
        self.expand = _build_conv(width, out_dim, instance_norm=instance_norm, relu=False)
        self.shortcut = _build_conv(in_dim, out_dim, relu=False) if in_dim != out_dim else nn.Identity()
        self.output_norm = nn.InstanceNorm2d(out_dim, affine=True) if output_norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.reduce(x)
        scales = [stream(reduced) for stream in self.streams]
        # Concatenating the four stream means along the height axis evaluates the gate in one call.
        gates = self.gate(torch.cat([scale.mean((2, 3), keepdim=True) for scale in scales], 2)).split(1, 2)
        residual = sum(scale * gate for scale, gate in zip(scales, gates, strict=True))
        return F.relu(self.output_norm(self.expand(residual) + self.shortcut(x)))


class OSNet(nn.Sequential):
    """Maps images to a feature map with stride 16. Stages 1 to 4 are the paper's conv2 to conv5."""

    def __init__(self, name: str) -> None:
        ain, ibn = "_ain_" in name, "_ibn_" in name
        width = WIDTHS[name[name.index("x") :]]
        channels = [round(width * count) for count in (64, 256, 384, 512)]
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        layers["stem"] = nn.Sequential(*_build_conv(3, channels[0], 7, 2, ain or ibn), nn.MaxPool2d(3, 2, 1))
        for n in range(3):
            in_dim, out_dim = channels[n : n + 2]
            transition = nn.Sequential(*_build_conv(in_dim, in_dim), nn.AvgPool2d(2)) if n else nn.Identity()
            blocks = [
                OmniScaleBlock(c, out_dim, ain and _AIN_BLOCKS[n][k], ibn and n == 0)
                for k, c in enumerate((in_dim, out_dim))
            ]
            layers[f"stage{n + 1}"] = nn.Sequential(transition, *blocks)
        layers["stage4"] = _build_conv(channels[3], channels[3])
        super().__init__(layers)
        self.channels = [*channels[1:], channels[3]]
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")


_KEY_REPLACEMENTS = [
    (r"^conv1\.(conv|bn)\.", lambda m: f"stem.{int(m[1] == 'bn')}."),
    (r"^(?:conv([23])\.2\.0|pool([23])\.0)\.(conv|bn)\.", lambda m: f"stage{m[1] or m[2]}.0.{int(m[3] == 'bn')}."),
    (r"^conv([234])\.([01])\.", lambda m: f"stage{int(m[1]) - 1}.{int(m[2]) + 1}."),
    (r"^conv5\.", "stage4."),
    (r"\.conv2a\.", ".streams.0.0."),
    (r"\.conv2([bcd])\.", lambda m: f".streams.{'abcd'.index(m[1])}."),
    (r"\.conv2\.(\d)\.layers\.", r".streams.\1."),
    (r"(streams\.\d\.\d)\.conv([12])\.", lambda m: f"{m[1]}.{'pointwise' if m[2] == '1' else 'depthwise'}."),
    (r"\.gate\.fc([12])\.", lambda m: f".gate.{2 * int(m[1]) - 2}."),
    (r"\.conv1\.", ".reduce."),
    (r"\.conv3\.", ".expand."),
    (r"\.IN\.", ".expand.norm."),
    (r"\.downsample\.", ".shortcut."),
    (r"\.bn\.", ".norm."),
]


def remap_checkpoint_key(name: str, backbone: str = "") -> str:
    """Convert a state dict key of torchreid's or fast-reid's OSNet to the corresponding key of `OSNet(backbone)`."""
    name = name.replace(".IN.", ".output_norm.") if "_ibn_" in backbone else name
    for pattern, replacement in _KEY_REPLACEMENTS:
        name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
    return name
