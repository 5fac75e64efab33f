"""Wraps a trained network in one module that maps pixels to features, optimized for inference."""

import torch
from torch import Tensor, nn

from reid_dist.config.imports import is_import_path
from reid_dist.distributed import hardware
from reid_dist.inference.cpu_convolutions import prepack_mkldnn_convolutions
from reid_dist.inference.folding import fuse_modules
from reid_dist.models.model_file import TrainedModel


class InferenceModule(nn.Module):
    """Maps (N, H, W, 3) RGB uint8 images to the concatenated branch features, without L2 normalization."""

    def __init__(self, model: TrainedModel, flip: bool) -> None:
        super().__init__()
        self.network = fuse_modules(model.network)
        self.flip = flip

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_normalized(self.network.normalize_images(images))

    def forward_normalized(self, x: Tensor) -> Tensor:
        """Compute the features from `x`, the normalized (N, 3, H, W) images."""
        trunks = [self.network.forward_trunk(view) for view in ([x, self.flip_images(x)] if self.flip else [x])]
        outputs = [torch.cat([branch(maps) for branch in self.network.branches.values()], 1).float() for maps in trunks]
        return (outputs[0] + outputs[1]) / 2 if self.flip else outputs[0]

    def flip_images(self, x: Tensor) -> Tensor:
        return x.flip(3)


class _FullPrecision(nn.Sequential):
    """Runs the stem in fp32. It is inexpensive, and caused 90% of the bf16 rounding error in a ResNet-50."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input)


def optimize_for_inference(model: TrainedModel, device: torch.device, precision: str, flip: bool) -> InferenceModule:
    """Return `model` optimized for `device` and `precision`. The result must be called under autocast."""
    inference = InferenceModule(model, flip).to(device, memory_format=model.network.memory_format)  # type: ignore[call-overload]
    network = inference.network
    if network.is_staged:
        network.stem = _FullPrecision(*network.stem)
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and not name.startswith("stem."):
            layer.to(hardware.DTYPES[precision])  # autocast would repeat this cast for every batch
    is_custom = is_import_path(network.architecture.backbone)  # it may access attributes that prepacking removes
    if hardware.uses_cpu_bf16(device, precision) and network.is_staged and not is_custom:
        prepack_mkldnn_convolutions(network)
    return inference
