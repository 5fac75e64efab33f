"""Implements the classifier of label-free training, whose weights are running means of the features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOMENTUM = 0.2  # the weight of a centroid's previous value in each update
PROXY_WEIGHT = 0.5
PROXY_SCALE = 0.7  # relative to loss.cluster_scale
HARD_NEGATIVES = 50
_MASKED_LOGIT = -1e4  # finite, so that a row without a negative has a gradient of 0


class CentroidMemory(nn.Module):
    """Stores up to `capacity` clusters and proxies. A proxy is the part of a cluster that one camera has seen.

    All shapes are fixed, and unused rows are masked, so a compiled or captured step stays valid across rounds.
    """

    centroids: Tensor
    proxies: Tensor
    proxy_clusters: Tensor
    proxy_cameras: Tensor

    def __init__(self, width: int, capacity: int) -> None:
        super().__init__()
        self.register_buffer("centroids", torch.zeros(capacity, width))
        self.register_buffer("proxies", torch.zeros(capacity, width))
        self.register_buffer("proxy_clusters", torch.zeros(capacity, dtype=torch.long))
        self.register_buffer("proxy_cameras", torch.full((capacity,), -1))  # -1 marks an unused row

    def load_round(self, centroids: Tensor, proxies: Tensor, proxy_clusters: Tensor, proxy_cameras: Tensor) -> None:
        """Overwrite the first rows of the buffers in place, and mark the other rows as unused."""
        buffers = self.centroids, self.proxies, self.proxy_clusters, self.proxy_cameras
        for buffer, rows in zip(buffers, (centroids, proxies, proxy_clusters, proxy_cameras), strict=True):
            buffer.fill_(-1 if buffer is self.proxy_cameras else 0)[: len(rows)].copy_(rows)

    def forward(self, features: Tensor, proxy_indices: Tensor, scale: float) -> Tensor:
        """Return the mean loss of the global batch, and move the centroids towards that batch.

        `features` has shape (images, branches, width), and `proxy_indices` has each image's proxy.
        """
        features = F.normalize(features.flatten(1))
        clusters = self.proxy_clusters[proxy_indices]
        loss = self._compute_loss(features, proxy_indices, clusters, scale)
        with torch.no_grad():
            for memory, rows in (self.centroids, clusters), (self.proxies, proxy_indices):
                is_same_row = rows[:, None] == rows
                means = F.normalize(is_same_row.float() @ features)
                updated = F.normalize(means.lerp(memory[rows], MOMENTUM))
                # Matrix products may round equal rows differently, so every write to a row takes its first value.
                memory.index_copy_(0, rows, updated[is_same_row.int().argmax(1)])
        return loss

    def _compute_loss(self, features: Tensor, proxy_indices: Tensor, clusters: Tensor, scale: float) -> Tensor:
        is_used = self.proxy_cameras >= 0
        # The negatives are only the clusters in the image's camera. One in another camera may be the same person.
        is_same_camera = self.proxy_cameras == self.proxy_cameras[proxy_indices, None]
        is_positive = (self.proxy_clusters == clusters[:, None]) & is_used
        cosines = features @ self.centroids[self.proxy_clusters].T
        logits = (scale * cosines).masked_fill(~is_same_camera, _MASKED_LOGIT)
        cluster_loss = F.cross_entropy(logits, proxy_indices)

        logits = PROXY_SCALE * scale * features @ self.proxies.clone().T  # the backward pass follows the update
        negatives = logits.masked_fill(is_positive | ~is_used, _MASKED_LOGIT)
        hardest = negatives.topk(min(HARD_NEGATIVES, len(self.proxies))).values
        normalizer = torch.cat([logits.masked_fill(~is_positive, _MASKED_LOGIT), hardest], 1).logsumexp(1)
        proxy_loss = (normalizer - (logits * is_positive).sum(1) / is_positive.sum(1)).mean()
        return cluster_loss + PROXY_WEIGHT * proxy_loss
