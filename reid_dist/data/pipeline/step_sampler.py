"""Samples the global batch of a step, and all its random parameters, from only the seed and the step number."""

import functools
from dataclasses import dataclass

import numpy as np

from reid_dist.config.schema import Recipe
from reid_dist.data.datasets.dataset_index import NO_TRACK, encode_labels
from reid_dist.data.datasets.scan import ScannedImages
from reid_dist.data.pipeline.augmentation import Augmentation, sample_augmentation
from reid_dist.data.pipeline.sampling import sample_balanced_batches, sample_epoch_batches
from reid_dist.data.seeds import RngStream, create_rng
from reid_dist.errors import UserError

CUSTOM_RANDOM_COUNT = 16
MIN_TRACK_COUNT = 8
MAX_CLASS_COUNT = 16_384


@dataclass(frozen=True)
class BatchSpec:
    """Specifies one rank's slice of the batch of one step."""

    indices: np.ndarray
    augmentation: Augmentation
    dropout_mask: np.ndarray
    """Has shape (images, branches, width), and is true for the features that dropout keeps."""
    labels: np.ndarray
    """Holds the class indices of the entire global batch, over which triplets are mined."""


class StepSampler:
    """Samples the batches of `recipe` from `images`, for a network with `width` features per branch."""

    def __init__(self, recipe: Recipe, images: ScannedImages, width: int) -> None:
        self.recipe = recipe
        self.images = images
        self.width = width
        self.identities, self.labels = encode_labels(images.identities)
        self.class_count = len(self.identities)
        train = recipe.train
        if recipe.task == "reid" and not recipe.is_clustered and len(self.identities) < train.identities_per_batch:
            raise UserError(
                f"A batch requires {train.identities_per_batch} identities (train.batch_size {train.batch_size} / "
                f"train.images_per_identity {train.images_per_identity}), but {recipe.data.root} has "
                f"{len(self.identities)} training identities."
            )
        self.steps_per_epoch = max(1, round(len(images) / train.batch_size))
        self.steps_per_round = self.steps_per_epoch
        self._get_round_batches = functools.lru_cache(maxsize=1)(self._sample_round)

    def split_rounds(self, steps: range) -> list[range]:
        """Split `steps` wherever the labels may change."""
        return [steps]

    def sample_batch(self, step: int, rank_slice: slice = slice(None)) -> BatchSpec:
        """Return the `rank_slice` of the global batch of `step`, which starts at 1."""
        recipe = self.recipe
        round_index, position = divmod(step - 1, self.steps_per_round)
        indices = self._get_round_batches(round_index)[position]
        rng = create_rng(recipe.seed, RngStream.AUGMENTATION, step)
        augmentation = sample_augmentation(recipe.augment, recipe.data.size, self.images.mean_luminance[indices], rng)
        # The mask is by far the largest draw, so each rank advances the generator to the start of its slice.
        start, stop, _ = rank_slice.indices(len(indices))
        branch_count = len(recipe.model.architecture.branches)
        rng = create_rng(recipe.seed, RngStream.DROPOUT, step, skip=start * branch_count * self.width)
        dropout_mask = rng.random((stop - start, branch_count, self.width)) >= recipe.model.dropout
        return BatchSpec(indices[rank_slice], augmentation.select_rows(rank_slice), dropout_mask, self.labels[indices])

    def sample_custom_random_numbers(self, step: int, rank_slice: slice) -> np.ndarray:
        """Return (images, `CUSTOM_RANDOM_COUNT`) float32 values in [0, 1) for `augment.extra`."""
        rng = create_rng(self.recipe.seed, RngStream.CUSTOM_AUGMENTATION, step)
        return rng.random((self.recipe.train.batch_size, CUSTOM_RANDOM_COUNT), np.float32)[rank_slice]

    def _sample_round(self, round_index: int) -> np.ndarray:
        train = self.recipe.train
        rng = create_rng(self.recipe.seed, RngStream.SAMPLING, round_index)
        if self.recipe.task == "classification":
            return np.resize(rng.permutation(len(self.labels)), (self.steps_per_epoch, train.batch_size))
        p, k = train.identities_per_batch, train.images_per_identity
        return sample_epoch_batches(self.labels, self.steps_per_epoch, p, k, rng)


class PseudoLabelSampler(StepSampler):
    """Samples from labels that change in every round. An image's label is its proxy: its cluster within its camera."""

    def __init__(self, recipe: Recipe, images: ScannedImages, width: int) -> None:
        super().__init__(recipe, images, width)
        self.steps_per_round = max(1, round(recipe.data.cluster_every * self.steps_per_epoch))
        # Images of data.extra keep their identity, and each of their datasets has its own cameras.
        self.is_labelled = images.tracks == NO_TRACK
        keys = zip(self.is_labelled, images.identities.tolist(), images.cameras.tolist(), strict=True)
        cameras = [
            f"{identity.partition('/')[0] if is_labelled else ''}/{camera}" for is_labelled, identity, camera in keys
        ]
        self.cameras = encode_labels(np.array(cameras, object))[1]
        self.tracks = np.unique(images.tracks[~self.is_labelled], return_inverse=True)[1]
        if (track_count := self.tracks.max(initial=-1) + 1) < MIN_TRACK_COUNT:
            raise UserError(
                f"data.labels=clustered requires {MIN_TRACK_COUNT} or more tracks, or images without a track, but "
                f"{recipe.data.root} has {track_count} for training."
            )
        self.given_labels = np.unique(self.labels[self.is_labelled], return_inverse=True)[1]
        proxies, proxy_clusters = self.find_proxies(self.tracks)
        # A track with an ID switch counts as two.
        self.class_count = min(len(proxy_clusters) + track_count, len(images), MAX_CLASS_COUNT)
        self.set_labels(proxies, proxy_clusters)  # until the first round, for reports and benchmarks

    def find_proxies(self, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's proxy and each proxy's cluster, given `clusters` for the images without a label."""
        labels = np.empty(len(self.images), np.int64)
        labels[~self.is_labelled] = clusters
        labels[self.is_labelled] = clusters.max() + 1 + self.given_labels
        camera_count = self.cameras.max() + 1
        keys, proxies = np.unique(labels * camera_count + self.cameras, return_inverse=True)
        return proxies, keys // camera_count

    def set_labels(self, proxies: np.ndarray, proxy_clusters: np.ndarray) -> None:
        """Set each image's proxy, or -1 to skip the image, and each proxy's cluster. Both are contiguous from 0."""
        self.labels = proxies
        self.proxy_clusters = proxy_clusters
        self._get_round_batches.cache_clear()

    def split_rounds(self, steps: range) -> list[range]:
        first_step = steps.start - (steps.start - 1) % self.steps_per_round
        starts = range(first_step, steps.stop, self.steps_per_round)
        return [range(max(start, steps.start), min(start + self.steps_per_round, steps.stop)) for start in starts]

    def _sample_round(self, round_index: int) -> np.ndarray:
        train = self.recipe.train
        rng = create_rng(self.recipe.seed, RngStream.SAMPLING, round_index)
        proxies = self.labels[indices := np.flatnonzero(self.labels >= 0)]
        shape = self.steps_per_round, train.batch_size, train.images_per_identity
        return indices[sample_balanced_batches(self.proxy_clusters[proxies], proxies, *shape, rng)]
