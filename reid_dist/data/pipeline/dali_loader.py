"""Decodes, resizes and augments images with DALI, on the GPU if one is available."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from PIL import Image
from torch import Tensor

from reid_dist.data.images import get_decode_thread_count
from reid_dist.data.jpeg import strip_jpeg_metadata
from reid_dist.data.pipeline.augmentation import ERASE_FILL, Augmentation
from reid_dist.data.pipeline.torch_loader import TorchLoader


def build_decode_pipeline(batch_size: int, size: tuple[int, int], device: torch.device) -> Pipeline:
    """Build a pipeline that decodes JPEG files and resizes the images to `size`."""
    with (pipeline := _create_pipeline(batch_size, device)):
        encoded = fn.external_source(name="encoded", dtype=types.UINT8)
        backend = "cpu" if device.type == "cpu" else "mixed"
        # Fancy chroma upsampling matches Pillow's decoder, which evaluation uses.
        images = fn.decoders.image(encoded, device=backend, jpeg_fancy_upsampling=True)
        pipeline.set_outputs(fn.resize(images, size=size, interp_type=types.INTERP_LINEAR, antialias=True))
    return pipeline


def build_augment_pipeline(batch_size: int, size: tuple[int, int], device: torch.device) -> Pipeline:
    """Build a pipeline that applies the fields of an `Augmentation` to its `pixels` input."""

    def add_input(name: str) -> Any:
        return fn.external_source(name=name)

    with (pipeline := _create_pipeline(batch_size, device)):
        x = fn.external_source(name="pixels", device="cpu" if device.type == "cpu" else "gpu", layout="HWC")
        x = fn.coord_transform(x, M=add_input("color_matrix"), T=add_input("color_offset"), dtype=types.UINT8)
        x = fn.flip(x, horizontal=add_input("flip"))
        x = fn.slice(x, start=add_input("shift"), shape=size, axis_names="HW", out_of_bounds_policy="pad")
        corner, box = (fn.cast(add_input(name), dtype=types.FLOAT) for name in ("erase_corner", "erase_size"))
        pipeline.set_outputs(fn.erase(x, anchor=corner, shape=box, axis_names="HW", fill_value=ERASE_FILL))
    return pipeline


def decode_sample(device: torch.device) -> None:
    """Decode a test JPEG on `device`, raising any error that makes DALI unusable there."""
    Image.new("RGB", (32, 32)).save(file := io.BytesIO(), "JPEG")
    build_decode_pipeline(1, (16, 16), device).run(encoded=[np.frombuffer(file.getvalue(), np.uint8)])


def _create_pipeline(batch_size: int, device: torch.device) -> Pipeline:
    # The calling thread already prefetches batches, so the pipeline needs no prefetch queue.
    return Pipeline(batch_size, get_decode_thread_count(), device.index, prefetch_queue_depth=1, exec_dynamic=True)


@dataclass(eq=False)
class DaliLoader(TorchLoader):
    """Implements `Loader` with DALI. The inherited Pillow decoder handles images that DALI cannot decode reliably."""

    def __post_init__(self) -> None:
        self.decoder = build_decode_pipeline(self.batch_size, self.size, self.device)
        self.augmenter = build_augment_pipeline(self.batch_size, self.size, self.device)

    def decode_images(self, indices: np.ndarray) -> Tensor:
        is_decodable = self.images.dali_decodable[indices]
        pixels = torch.empty(len(indices), *self.size, 3, dtype=torch.uint8, device=self.device)
        if is_decodable.any():
            contents = self.pool.map(self.images.read_bytes, indices[is_decodable])
            files = [np.frombuffer(strip_jpeg_metadata(content) or b"", np.uint8) for content in contents]
            pixels[np.flatnonzero(is_decodable)] = self._run_pipeline(self.decoder, encoded=files)
        if not is_decodable.all():  # decoders differ on CMYK, alpha, 16 bits, rotation and malformed files
            pixels[np.flatnonzero(~is_decodable)] = super().decode_images(indices[~is_decodable])
        return pixels

    def augment_images(self, pixels: Tensor, augmentation: Augmentation) -> Tensor:
        source = pixels if pixels.is_cuda else pixels.numpy()
        return self._run_pipeline(self.augmenter, pixels=source, **vars(augmentation))

    def _run_pipeline(self, pipeline: Pipeline, **inputs: Any) -> Tensor:
        # DALI uses separate streams and reuses its buffers. Only the loader thread blocks, never the training step.
        self._synchronize_stream()
        (output,) = pipeline.run(**inputs)
        copy = torch.from_dlpack(output.as_tensor()).clone()
        self._synchronize_stream()
        return copy

    def _synchronize_stream(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
