"""Computes Grad-CAM activation maps (Selvaraju et al., 2017) at the output of backbone stage 3."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid_dist.models.model_file import TrainedModel
from reid_dist.models.network import ReidNetwork


def compute_similarity_maps(network: ReidNetwork, images: Tensor, paired_images: Tensor) -> np.ndarray:
    """Return the Grad-CAM maps of the feature dot product between `images[i]` and `paired_images[i]`."""
    with torch.no_grad():
        targets = network(paired_images)
    # Use the dot product: the cosine's gradient is orthogonal to the features, so it highlights differences instead.
    return compute_grad_cam(network, images, lambda features: (features * targets).sum((1, 2)))


def compute_class_maps(model: TrainedModel, images: Tensor) -> np.ndarray:
    """Return the Grad-CAM maps of the highest class logit of each image."""
    return compute_grad_cam(model.network, images, lambda features: model.compute_logits(features).max(1).values)


def compute_grad_cam(network: ReidNetwork, images: Tensor, score_fn: Callable[[Tensor], Tensor]) -> np.ndarray:
    """Return (N, h, w) maps: the positive part of stage 3's activations times the gradient of `score_fn`.

    This is element-wise Grad-CAM. A spatially averaged gradient localizes the person only directly before pooling.
    """
    with torch.no_grad():
        maps = network.forward_trunk(network.normalize_images(images))
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(score_fn(network.forward_branches(maps.requires_grad_())).sum(), maps)
    heatmaps = (gradient * maps.detach()).relu().sum(1)
    # Without stages, `maps` has the input resolution.
    return (heatmaps if network.is_staged else F.avg_pool2d(heatmaps, 16, ceil_mode=True)).numpy()
