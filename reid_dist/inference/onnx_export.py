"""Exports a model to ONNX, and verifies it with onnxruntime before writing the file."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_dist.errors import RunError, UserError
from reid_dist.inference.embedder import Embedder
from reid_dist.inference.fingerprints import compute_model_fingerprint
from reid_dist.inference.network import InferenceModule
from reid_dist.inference.onnx_embedder import FINGERPRINT, HISTORY, PREPROCESSING, OnnxEmbedder, require_onnx
from reid_dist.inference.preprocessing import PIXELS, parse_pixels
from reid_dist.models.attention import ChannelAttention, SelfAttention
from reid_dist.models.heads import EmbeddingHead
from reid_dist.models.model_file import TrainedModel
from reid_dist.storage.files import write_atomically

MIN_COSINE = 0.9999


class _ExportModule(InferenceModule):
    """Takes uint8 NHWC pixels or, with `nchw`, floats with the normalization that `pixels` names."""

    def __init__(self, model: TrainedModel, flip: bool, nchw: bool, pixels: str) -> None:
        super().__init__(model, flip)
        mean, std = (255 * torch.tensor(values) for values in PIXELS[pixels])
        self.nchw = nchw
        self.scale = (std / self.network.std).view(1, 3, 1, 1)
        self.shift = ((mean - self.network.mean) / self.network.std).view(1, 3, 1, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | SelfAttention):  # pooling a channels_last map would export as indexing
                layer.register_forward_hook(lambda _, __, output: output.contiguous())
            elif isinstance(layer, ChannelAttention | EmbeddingHead):
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        self.needs_rescaling = bool(self.shift.any() or (self.scale != 1).any())

    def forward(self, images: Tensor) -> Tensor:
        x = images if self.nchw else images.float().permute(0, 3, 1, 2)
        features = self.forward_normalized(x * self.scale + self.shift if self.needs_rescaling else x)
        return features / (features * features).sum(1, keepdim=True).sqrt()

    def flip_images(self, x: Tensor) -> Tensor:
        return x.index_select(3, torch.tensor(range(x.shape[3])[::-1]))  # OpenCV cannot slice backwards


def resolve_input_format(layout: str | None, pixels: str | None) -> tuple[str, str]:
    """Validate --input and --pixels. Each one determines the default of the other."""
    pixels = parse_pixels(pixels or ("imagenet" if layout == "nchw" else "0-255"))
    layout = layout or ("nhwc" if pixels == "0-255" else "nchw")
    if layout not in ("nhwc", "nchw"):
        raise UserError(f"--input must be nhwc or nchw, not '{layout}'.")
    if layout == "nhwc" and pixels != "0-255":
        raise UserError(f"--input nhwc takes uint8 values from 0 to 255. --pixels {pixels} requires --input nchw.")
    return layout, pixels


def export_onnx(model: TrainedModel, path: Path, flip: bool, layout: str | None, pixels: str | None = None) -> float:
    """Export `model` to `path`. Return the minimum cosine similarity of ONNX and PyTorch features on test images."""
    layout, pixels = resolve_input_format(layout, pixels)
    require_onnx("export")
    images = _create_test_images(model.size)
    example = torch.zeros(2, 3, *model.size) if layout == "nchw" else images[:2]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # raised by the exporter's internals
        program = torch.onnx.export(
            _ExportModule(model, flip, layout == "nchw", pixels).eval(),
            (example,),
            input_names=["images"],
            output_names=["features"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    from reid_dist.inference.onnx_graph import minimize_ir_version, simplify_graph

    simplify_graph(program.model, example.numpy())
    minimize_ir_version(program.model)
    program.model.metadata_props.update(_build_metadata(model, flip, layout, pixels))

    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(program.model_proto.SerializeToString())
        onnx_embedder = OnnxEmbedder(temporary_path, torch.device("cpu"))
        exported = np.concatenate([onnx_embedder.embed(batch) for batch in images.split([1, 5])])
        cosine = (exported * Embedder(model, torch.device("cpu"), "fp32", flip).embed(images)).sum(1).min().item()
        if not cosine >= MIN_COSINE:
            raise RunError(f"{path} was not written: cosine similarity to PyTorch is {cosine:.5f} < {MIN_COSINE}.")
    return cosine


def _build_metadata(model: TrainedModel, flip: bool, layout: str, pixels: str) -> dict[str, str]:
    mean, std = PIXELS[pixels]
    resize = f"{model.interpolation}, antialiased"
    image_format = {"size": model.size, "layout": layout, "channels": "RGB", "resize": resize}
    normalization = {"scale": 1 / 255, "mean": mean, "std": std} if layout == "nchw" else {}
    preprocessing = image_format | {"pixels": pixels, **normalization, "flip": flip}
    history = {"split": model.split, "seen": None}  # the hashes would disclose which images were in the training set
    fingerprint = compute_model_fingerprint(model)
    return {PREPROCESSING: json.dumps(preprocessing), HISTORY: json.dumps(history), FINGERPRINT: fingerprint}


def _create_test_images(size: tuple[int, int]) -> Tensor:
    """Return smooth random images, because per-pixel noise would yield nearly identical features."""
    coarse = torch.rand(6, 3, 8, 4, generator=torch.Generator().manual_seed(0))
    return (255 * F.interpolate(coarse, size, mode="bilinear")).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
