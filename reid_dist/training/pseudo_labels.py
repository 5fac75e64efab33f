"""Starts each round of label-free training: embeds the training set, clusters it and refills the centroid memory."""

import logging
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reid_dist.data.datasets.dataset_index import NO_TRACK, ImageSet
from reid_dist.data.pipeline.batches import BatchLoader
from reid_dist.data.pipeline.step_sampler import PseudoLabelSampler
from reid_dist.data.seeds import RngStream, create_rng
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import RunError
from reid_dist.inference.embedder import Embedder
from reid_dist.models.model_file import TrainedModel
from reid_dist.retrieval.clustering import cluster_images
from reid_dist.retrieval.track_features import normalize_rows, sum_by_group
from reid_dist.training.centroid_memory import CentroidMemory
from reid_dist.training.centroids import embed_training_set
from reid_dist.training.state import TrainState

log = logging.getLogger(__name__)

MAX_CLUSTER_FRACTION = 0.9  # of the tracks; one larger cluster is a collapse
_MIN_FEATURE_VARIANCE = 1e-6
_SAMPLE_CLUSTER_COUNT = 10
_SAMPLE_IMAGE_COUNT = 12


class PseudoLabeler:
    """Updates the labels of `sampler` and the buffers of `memory`. Every rank must call `start_round`."""

    def __init__(
        self,
        sampler: PseudoLabelSampler,
        memory: CentroidMemory,
        state: TrainState,
        starting_model: TrainedModel | None,
        context: DistributedContext,
    ) -> None:
        self.sampler = sampler
        self.memory = memory
        self.starting_model = starting_model
        self.context = context
        if state.pseudo_labels:
            sampler.set_labels(state.pseudo_labels["proxies"].numpy(), state.pseudo_labels["clusters"].numpy())

    def get_labels(self) -> dict[str, Tensor]:
        """Return `TrainState.pseudo_labels`."""
        return {"proxies": torch.tensor(self.sampler.labels), "clusters": torch.tensor(self.sampler.proxy_clusters)}

    def start_round(self, step: int, model: TrainedModel, loader: BatchLoader) -> dict[str, float]:
        """Assign the labels of the round that starts at `step`, using `model`. Return the round's metrics."""
        sampler = self.sampler
        context = self.context
        round_index = (step - 1) // sampler.steps_per_round
        features = embed_training_set(model, loader, context, recalibrate=step == 1)
        is_unlabelled = ~sampler.is_labelled
        if step == 1 and self.starting_model:  # it has its own input size and head
            images = sampler.images.select_rows(is_unlabelled)
            unlabelled_features = Embedder(self.starting_model, context.device).embed_distributed(images, context)
        else:
            unlabelled_features = features[: is_unlabelled.sum()]  # data.extra comes last
        start_time = time.perf_counter()
        # Rank 0's result applies to all ranks, because nodes with different CPUs round differently.
        clusters, metrics = context.broadcast_object(self._cluster_images(unlabelled_features, round_index))
        metrics["clustering_seconds"] = time.perf_counter() - start_time
        log.info("Round %d: %s clusters", round_index + 1, f"{metrics['clusters']:,}")
        sampler.set_labels(*self._limit_proxies(*sampler.find_proxies(clusters), round_index))
        self._fill_memory(features)
        return metrics

    def _cluster_images(self, features: np.ndarray, round_index: int) -> tuple[np.ndarray, dict[str, float]]:
        """Return the cluster of each image without a label, and the counts to log."""
        sampler = self.sampler
        rows = ~sampler.is_labelled
        cameras, frames = sampler.cameras[rows], sampler.images.frames[rows]
        cause = (
            "Check that the images differ, and start from a trained model (model.pretrained)."
            if round_index == 0
            else f"Training has collapsed: start a new run with a train.lr below {sampler.recipe.train.lr:g}."
        )
        if 1 - np.square(features.mean(0, np.float64)).sum() < _MIN_FEATURE_VARIANCE:
            raise RunError(f"All training images have the same feature in round {round_index + 1}. {cause}")
        clusters, tracks = cluster_images(features, sampler.tracks, cameras, frames, self.context)
        track_counts = np.bincount(clusters[np.unique(tracks, return_index=True)[1]])
        if track_counts.max() > MAX_CLUSTER_FRACTION * track_counts.sum():
            share = f"{track_counts.max()} of {track_counts.sum()} tracks"
            raise RunError(f"One cluster has {share} in round {round_index + 1}. {cause}")
        if len(track_counts) == len(features):
            raise RunError(
                f"No two images share a cluster in round {round_index + 1}, so there is nothing to learn. Provide "
                "several images of each person. Images of one camera and frame count as different people."
            )
        return clusters, {"clusters": len(track_counts), "split_tracks": int(tracks.max() - sampler.tracks.max())}

    def _limit_proxies(
        self, proxies: np.ndarray, clusters: np.ndarray, round_index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Keep a random subset of whole clusters that fits in the memory. The other images get the proxy -1."""
        rng = create_rng(self.sampler.recipe.seed, RngStream.CLUSTER_SELECTION, round_index)
        order = rng.permutation(clusters.max() + 1)
        is_kept = np.isin(clusters, order[np.bincount(clusters)[order].cumsum() <= self.sampler.class_count])
        kept_proxies = np.where(is_kept, is_kept.cumsum() - 1, -1)
        return kept_proxies[proxies], np.unique(clusters[is_kept], return_inverse=True)[1]

    def _fill_memory(self, features: np.ndarray) -> None:
        sampler = self.sampler
        is_used = sampler.labels >= 0
        proxy_sums = sum_by_group(features, sampler.labels.clip(0), is_used)
        cluster_sums = sum_by_group(proxy_sums, sampler.proxy_clusters, np.ones(len(proxy_sums)))
        cameras = np.zeros_like(sampler.proxy_clusters)
        cameras[sampler.labels[is_used]] = sampler.cameras[is_used]
        arrays = normalize_rows(cluster_sums), normalize_rows(proxy_sums), sampler.proxy_clusters, cameras
        self.memory.load_round(*map(torch.from_numpy, arrays))


def select_sample_clusters(images: ImageSet, pseudo_labels: dict[str, Tensor]) -> list[dict[str, Any]]:
    """Describe clusters from the largest to the smallest, each with the paths of some of its images."""
    proxies = pseudo_labels["proxies"].numpy()
    rows = np.flatnonzero((proxies >= 0) & (images.tracks != NO_TRACK))
    clusters = pseudo_labels["clusters"].numpy()[proxies[rows]]
    labels, sizes = np.unique(clusters, return_counts=True)
    samples = []
    for label in _select_evenly(labels[np.argsort(-sizes, kind="stable")], _SAMPLE_CLUSTER_COUNT):
        members = images.select_rows(rows[clusters == label])
        counts = {"images": len(members), "tracks": len(set(members.tracks)), "cameras": len(set(members.cameras))}
        samples.append(counts | {"paths": _select_evenly(members.paths, _SAMPLE_IMAGE_COUNT).tolist()})
    return samples


def _select_evenly(values: np.ndarray, count: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)]
