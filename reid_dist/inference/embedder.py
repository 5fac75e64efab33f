"""Computes features from images with a trained model."""

import functools
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from reid_dist.data.datasets.scan import ScannedImages
from reid_dist.data.images import iterate_decoded_batches, resize_to_array
from reid_dist.data.pipeline.preloading import DecodedImages
from reid_dist.distributed import hardware
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import RunError, UserError, translate_oom_errors
from reid_dist.inference.boxes import crop_boxes
from reid_dist.inference.fingerprints import compute_model_fingerprint
from reid_dist.inference.image_inputs import ImageLike, convert_to_image, convert_to_image_list
from reid_dist.inference.preprocessing import parse_channel_order

if TYPE_CHECKING:
    from reid_dist.models.model_file import TrainedModel

Images = ImageLike | Iterable[ImageLike] | ScannedImages


class Embedder:
    """Runs `model` for inference. `flip` averages over horizontal flips. `decoded` caches pixels by image digest."""

    def __init__(
        self,
        model: "TrainedModel",
        device: torch.device,
        precision: str = "auto",
        flip: bool = False,
        decoded: DecodedImages | None = None,
    ) -> None:
        from reid_dist.inference.network import optimize_for_inference  # deferred: ONNX models do not require timm

        self.model = model
        self.device = device
        self.flip = flip
        self.decoded = decoded or {}
        self.size, self.interpolation, self.classes = model.size, model.interpolation, model.classes
        self.split, self.train_image_hashes = model.split, model.train_image_hashes
        self.precision = hardware.select_precision(precision, device)
        self.dimensions = len(model.network.branches) * model.network.width
        self.inference = optimize_for_inference(model, device, self.precision, flip)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Return a hash that is equal for two models only if their features are comparable."""
        return compute_model_fingerprint(self.model)

    def embed(self, images: Images, boxes: ArrayLike | None = None, *, color: str | None = None) -> np.ndarray:
        """Return (n, dimensions) L2-normalized float32 features, whose dot products are cosine similarities.

        `images` is a path, PIL image, array or tensor of any size, or a collection of them. With `boxes` (rows of
        x1, y1, x2, y2 in pixels), it is one frame to crop. `color` is the channel order of an array or tensor: RGB
        (default) or BGR, as in OpenCV. It is required for a NumPy frame with `boxes`.
        """
        if color is None and boxes is not None and isinstance(images, np.ndarray) and images.squeeze().ndim == 3:
            raise UserError('A NumPy frame requires its channel order: color="BGR" (as in OpenCV) or color="RGB".')
        bgr = color is not None and parse_channel_order(color, "color") == "BGR"
        if boxes is None:
            rgb_images = [convert_to_image(image, bgr) for image in convert_to_image_list(images)] if bgr else images  # type: ignore[arg-type]
            return self.embed_distributed(rgb_images, DistributedContext(self.device))
        crops = crop_boxes(images, boxes, self.size, self.device, bgr, self.interpolation)  # type: ignore[arg-type]
        batches = crops.split(_get_batch_size(self.size, self.device))
        outputs = [self._embed_batch(batch) for batch in batches if len(batch)]
        return _normalize_features(torch.cat([torch.zeros(0, self.dimensions), *outputs]))

    def embed_distributed(self, images: Images, context: DistributedContext) -> np.ndarray:
        """Return the same features as `embed`, with the batches distributed across the ranks of `context`."""
        return _normalize_features(self._compute_features(images, context))

    def embed_pixels(
        self, count: int, load_pixels: Callable[[np.ndarray], Tensor], context: DistributedContext
    ) -> np.ndarray:
        """Return the features of `count` images, whose pixels at `size` come from `load_pixels(indices)`."""
        batches = get_rank_batches(count, self.size, context)
        return _normalize_features(
            self._embed_batches(count, (load_pixels(np.array(batch)) for batch in batches), context)
        )

    def classify(self, images: Images, context: DistributedContext | None = None) -> list[str]:
        """Return the most probable class of each image. The model must be trained with `task: classification`."""
        if not self.classes:
            raise UserError("classify requires task: classification, but this model was trained for re-identification.")
        features = self._compute_features(images, context or DistributedContext(self.device))
        logits = self.model.compute_logits(features.unflatten(1, (-1, self.model.network.width)))
        return [self.model.classes[index] for index in logits.argmax(1).tolist()]

    def _compute_features(self, images: Images, context: DistributedContext) -> Tensor:
        count, load_pixels = self._create_pixel_loader(images)
        batches = get_rank_batches(count, self.size, context)
        with closing(iterate_decoded_batches(load_pixels, batches, self.size)) as decoded:
            return self._embed_batches(count, map(torch.from_numpy, decoded), context)

    @translate_oom_errors()
    def _embed_batches(self, count: int, batches: Iterable[Tensor], context: DistributedContext) -> Tensor:
        """Return the features of all `count` images, given the pixels of this rank's `get_rank_batches`."""
        features = torch.zeros(count, self.dimensions)
        with context.propagate_errors():
            for batch, pixels in zip(get_rank_batches(count, self.size, context), batches, strict=True):
                features[batch.start : batch.stop] = self._embed_batch(pixels)
        if not context.all_reduce_sum(features).sum().isfinite():
            raise UserError(f"The model's features are not finite with precision {self.precision}.")
        return features

    def _create_pixel_loader(self, images: Images) -> tuple[int, Callable[[int], np.ndarray]]:
        """Return the image count and a function that maps an index to the resized pixels."""
        if not isinstance(images, ScannedImages):
            image_list = convert_to_image_list(images)
            resize = functools.partial(resize_to_array, size=self.size, interpolation=self.interpolation)
            return len(image_list), lambda index: resize(convert_to_image(image_list[index]))

        def load_pixels(index: int) -> np.ndarray:
            cached = self.decoded.get(images.digests[index])
            return images.decode_pixels(index, self.size, self.interpolation) if cached is None else cached

        return len(images), load_pixels

    @torch.inference_mode()
    def _embed_batch(self, pixels: Tensor) -> Tensor:
        count = len(pixels)
        if self.device.type == "cuda":  # pad to a power of two, because cuDNN benchmarks each new shape
            padded_count = min(_get_batch_size(self.size, self.device), 1 << (count - 1).bit_length())
            pixels = F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, padded_count - count))
        try:
            with hardware.create_autocast_context(self.device, self.precision):
                return self.inference(pixels.to(self.device))[:count].cpu()
        except torch.OutOfMemoryError as error:
            raise RunError(f"CUDA out of memory with a batch size of {len(pixels)}. Use --device cpu.") from error


def _normalize_features(features: Tensor) -> np.ndarray:
    norms = features.norm(dim=1, keepdim=True)
    if not (norms.isfinite() & (norms > 1e-12)).all():
        raise UserError("The model's features have an L2 norm of 0 or infinity, so cosine similarity is undefined.")
    return features.div_(norms).numpy()


def get_rank_batches(count: int, size: tuple[int, int], context: DistributedContext) -> list[range]:
    """Return this rank's index ranges. Assigning complete batches makes features independent of the world size."""
    batch_size = _get_batch_size(size, context.device)
    batches = [range(count)[start : start + batch_size] for start in range(0, count, batch_size)]
    return batches[context.rank :: context.world_size]


def _get_batch_size(size: tuple[int, int], device: torch.device) -> int:
    """Return a batch size that saturates a GPU, or whose activations fit in the CPU caches."""
    return max(1, (256 if device.type == "cuda" else 16) * 256 * 128 // (size[0] * size[1]))
