"""Embeds the training set, and initializes the classifiers of a fine-tuned model from its class centroids."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.swa_utils import update_bn

from reid_dist.data.pipeline.batches import BatchLoader
from reid_dist.distributed.context import DistributedContext
from reid_dist.inference.embedder import Embedder
from reid_dist.losses import compute_identity_loss
from reid_dist.models.model_file import TrainedModel
from reid_dist.retrieval.track_features import normalize_rows, sum_by_group

_CALIBRATION_BATCH_COUNT = 4
_CALIBRATION_BATCH_SIZE = 64
_LINEAR_LOGIT_SCALES = torch.tensor([1, 2, 4, 8, 16])  # the one with the lowest loss is used


def embed_training_set(
    model: TrainedModel, loader: BatchLoader, context: DistributedContext, recalibrate: bool
) -> np.ndarray:
    """Return unit features of the training images, without augmentation. Every rank must call this.

    `recalibrate` first replaces the BatchNorm statistics of `model` with this dataset's, which training will use.
    """
    image_count = len(loader.sampler.images)
    if recalibrate:
        batches = map(loader.decode_images, _sample_rows(image_count).reshape(-1, _CALIBRATION_BATCH_COUNT).T)
        with torch.random.fork_rng(devices=[context.device] * (context.device.type == "cuda")):
            model.network.prepare_for_training()  # disables dropout
            update_bn(batches, model.network.to(context.device))
        model.network.cpu()
    return Embedder(model, context.device).embed_pixels(image_count, loader.decode_images, context)


def compute_centroid_weights(
    model: TrainedModel, loader: BatchLoader, context: DistributedContext
) -> dict[str, Tensor]:
    """Return a state dict for the classifiers that assigns each feature of `model` to its nearest class centroid."""
    sampler = loader.sampler
    recipe = sampler.recipe
    features = embed_training_set(model, loader, context, recalibrate=True)
    features = features.reshape(len(features), -1, sampler.width)
    activations = features if recipe.loss.cosine_scale else np.maximum(features, 0)
    sums = sum_by_group(activations.mean(1), sampler.labels, np.ones(len(features)))  # branches share the classifiers
    if recipe.loss.cosine_scale:
        return {"linear.weight": torch.from_numpy(normalize_rows(sums)).repeat(recipe.model.classifiers, 1)}
    centroids = torch.from_numpy(sums / np.bincount(sampler.labels)[:, None]).float()
    rows = _sample_rows(len(features))
    with torch.no_grad():  # the linear classifiers see features that are not normalized
        pixels = loader.decode_images(rows[::_CALIBRATION_BATCH_COUNT]).cpu()
        feature_norm = model.network.eval()(pixels).flatten(1).norm(dim=1).mean()
    # These logits are negative squared distances, up to a term that is equal for all classes.
    weight, bias = centroids - centroids.mean(0), -centroids.square().sum(1) / 2
    logits = F.linear(torch.from_numpy(activations[rows]), weight, bias)[:, :, None]
    labels = torch.from_numpy(sampler.labels[rows])
    scales = _LINEAR_LOGIT_SCALES / centroids.square().sum(1).mean()
    scale = min(scales, key=lambda scale: compute_identity_loss(scale * logits, labels).item())
    count = recipe.model.classifiers
    return {
        "linear.weight": (scale * weight / feature_norm).repeat(count, 1),
        "linear.bias": (scale * (bias - bias.mean())).repeat(count),
    }


def _sample_rows(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, _CALIBRATION_BATCH_COUNT * _CALIBRATION_BATCH_SIZE).round().astype(int)
