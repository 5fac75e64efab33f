"""Derives the train and test splits of a task from a dataset, holding out test data where necessary."""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from reid_dist.config.schema import DataConfig
from reid_dist.data.datasets.dataset_index import UNSPLIT, DatasetIndex, ImageSet, encode_labels
from reid_dist.data.datasets.label_checks import find_camera_problems
from reid_dist.data.datasets.leak_detection import compute_trained_mask
from reid_dist.data.datasets.matches import TIME_SEPARATED, Matches, select_protocol
from reid_dist.data.datasets.problems import raise_fatal_problems
from reid_dist.data.datasets.scan import ScannedImages, hash_bytes, scan_images
from reid_dist.data.seeds import RngStream, create_rng
from reid_dist.errors import UserError
from reid_dist.storage.training_history import NO_HISTORY, TrainingHistory

Images = TypeVar("Images", bound=ImageSet)

_MAX_HELD_OUT_IDENTITIES = 1000  # more would slow evaluation down without making it more precise
_QUERIES_PER_IDENTITY = 4  # unless the protocol is cross-camera


@dataclass(frozen=True)
class Splitter:
    """Holds test images out of a dataset that has no test split. Model files store its fields."""

    task: str = "reid"
    share: float = DataConfig.test_share
    seed: int = 0
    test_digest: str = ""
    """Stores the run's `hash_test_identities` in a format 3 model, so that an export can recognize its dataset."""

    def create_holdout_splits(
        self, images: Images, fraction: float, history: TrainingHistory = NO_HISTORY
    ) -> tuple[Images, dict[str, Images]]:
        """Return the remaining images, and test splits of a `fraction` of `images` that exclude `history`."""
        has_history = len(history.digests) > 0
        is_trained = self._compute_trained_mask(images, history) if has_history else np.zeros(len(images), bool)
        sample_test_mask = _sample_test_images if self.task == "classification" else _sample_test_identities
        is_test = sample_test_mask(images, fraction, self.seed, is_trained)
        return images.select_rows(~is_test), self._create_test_splits(images.select_rows(is_test))

    def select_unseen_splits(self, dataset: DatasetIndex, history: TrainingHistory) -> dict[str, ImageSet]:
        """Return test splits of all images (for re-ID, identities) of the unsplit `dataset` that `history` lacks."""
        images = self._get_unsplit_images(dataset)
        is_trained = self._compute_trained_mask(images, history)
        labels = encode_labels(images.identities)[1] if self.task == "reid" else np.arange(len(images))
        is_test = ~np.isin(labels, labels[is_trained])
        _check_unseen_count(images, len(np.unique(labels[is_test])), "identities" if self.task == "reid" else "images")
        return self._create_test_splits(images.select_rows(is_test))

    def create_splits(
        self, dataset: DatasetIndex, needs_train: bool = True, history: TrainingHistory = NO_HISTORY
    ) -> dict[str, ImageSet]:
        """Return the query and gallery splits (for classification, test), and the train split if `needs_train`."""
        if is_unsplit(dataset):
            train, test = self.create_holdout_splits(self._get_unsplit_images(dataset), self.share, history)
            return {"train": train, **test} if needs_train else test
        splits = {"train": dataset.require_split("train")} if needs_train else {}
        if self.task == "classification":
            return splits | {"test": dataset.require_split("test")}
        if "query" not in dataset.splits:
            gallery = dataset.require_split("test" if "test" in dataset.splits else "gallery")
            return splits | self._create_test_splits(gallery)
        return splits | {name: dataset.require_split(name) for name in ("query", "gallery")}

    def is_possible_source_dataset(self, dataset: DatasetIndex) -> bool:
        """Return whether this splitter's run may have held its test identities out of the unsplit `dataset`."""
        return self.share > 0 and self.test_digest in ("", hash_test_identities(self.create_splits(dataset)))

    def _get_unsplit_images(self, dataset: DatasetIndex) -> ImageSet:
        if not (images := get_training_images(dataset)).has_identities():
            raise UserError(f"{dataset.root} has no identity labels, so it cannot be scored.")
        if self.task == "reid":  # camera labels determine which identities can be held out
            raise_fatal_problems(find_camera_problems({UNSPLIT: images}))
        return images

    def _create_test_splits(self, test: Images) -> dict[str, Images]:
        return {"test": test} if self.task == "classification" else {"query": _select_queries(test), "gallery": test}

    def _compute_trained_mask(self, images: ImageSet, history: TrainingHistory) -> np.ndarray:
        scanned = images if isinstance(images, ScannedImages) else scan_images({"unsplit": images})["unsplit"]
        return compute_trained_mask(history, scanned, self.task)


def hash_test_identities(splits: dict[str, ImageSet]) -> str:
    identities = {str(identity) for identity in splits["gallery"].identities} if "gallery" in splits else set()
    return f"{hash_bytes(ascii(sorted(identities)).encode()):016x}"


def is_unsplit(dataset: DatasetIndex) -> bool:
    """Return whether `dataset` has no query, gallery or test split."""
    return set(dataset.splits) <= {UNSPLIT, "train"}


def get_training_images(dataset: DatasetIndex) -> ImageSet:
    """Return the train split of `dataset`, or all its images if it has no splits."""
    return dataset.require_split(UNSPLIT if UNSPLIT in dataset.splits else "train")


def _sample_test_identities(images: ImageSet, fraction: float, seed: int, is_trained: np.ndarray) -> np.ndarray:
    """Return the image mask of a `fraction` of the identities. Each has a positive pair and no `is_trained` image."""
    identities, labels = encode_labels(images.identities)
    is_cross_camera = images.compute_counts()["cameras"] > 1 and select_protocol(images) != TIME_SEPARATED
    counts = np.bincount(labels[_compute_group_ranks(images) == 0] if is_cross_camera else labels)
    if (eligible_count := np.count_nonzero(counts > 1)) < 2:
        raise UserError(
            "Evaluation requires 2 identities with images from 2 cameras, or with 2 images if no cameras are given. "
            f"The dataset of {images.paths[0]} has {eligible_count}."
        )
    counts[labels[is_trained]] = 0
    # Sorting by a hash keeps an identity in the same split when other identities are added or removed.
    candidates = np.flatnonzero(counts > 1)
    order = sorted(candidates, key=lambda i: hashlib.sha256(f"{seed} {str(identities[i])!a}".encode()).digest())
    _check_unseen_count(images, len(order), "identities")
    return np.isin(labels, order[: min(max(2, round(fraction * len(identities))), _MAX_HELD_OUT_IDENTITIES)])


def _sample_test_images(images: ImageSet, fraction: float, seed: int, is_trained: np.ndarray) -> np.ndarray:
    """Return a mask of a random `fraction` of `images`, excluding the images in the mask `is_trained`."""
    order = np.argsort(create_rng(seed, RngStream.HOLD_OUT).permutation(len(images)))
    order = order[~is_trained[order]]
    _check_unseen_count(images, len(order), "images")
    return np.isin(np.arange(len(images)), order[: math.ceil(max(1, fraction * len(images)))])


def _check_unseen_count(images: ImageSet, count: int, unit: str) -> None:
    min_count = 2 if unit == "identities" else 1
    if count < min_count:
        raise UserError(
            f"Evaluation requires {min_count} or more {unit} that the model has not trained on, and the dataset of "
            f"{images.paths[0]} has {count}. Use other data, or train with data.test_share and data.validation at 0."
        )


def _select_queries(gallery: Images) -> Images:
    """Return each identity's first image per camera, its first 4 images without cameras, or samples of its track."""
    if select_protocol(gallery) == TIME_SEPARATED:
        return gallery.select_rows(_sample_track_queries(gallery))
    queries_per_group = 1 if gallery.compute_counts()["cameras"] > 1 else _QUERIES_PER_IDENTITY
    return gallery.select_rows(_compute_group_ranks(gallery) < queries_per_group)


def _sample_track_queries(gallery: ImageSet) -> np.ndarray:
    """Return the indices of evenly spaced images of each track, except images with no time-separated positive."""
    labels = encode_labels(gallery.identities)[1]
    lengths = np.bincount(labels)
    offsets = np.outer(lengths - 1, np.linspace(0, 1, _QUERIES_PER_IDENTITY)).round().astype(int)
    indices = np.unique(np.lexsort([gallery.frames, labels])[(lengths.cumsum() - lengths)[:, None] + offsets])
    tracks = replace(gallery, cameras=np.arange(len(gallery)))
    return np.delete(indices, Matches(tracks.select_rows(indices), tracks).find_unmatched_queries())


def _compute_group_ranks(images: ImageSet) -> np.ndarray:
    """Return, for each image, the number of preceding images with the same identity and camera."""
    identity_codes, camera_codes = (encode_labels(labels)[1] for labels in (images.identities, images.cameras))
    groups = identity_codes * (camera_codes.max() + 1) + camera_codes
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks
