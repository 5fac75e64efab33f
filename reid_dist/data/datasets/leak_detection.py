"""Detects images that a model has already been trained on."""

from dataclasses import replace

import numpy as np

from reid_dist.data.datasets.dataset_index import encode_labels
from reid_dist.data.datasets.perceptual_hash import HASH_BYTES, find_near_duplicates
from reid_dist.data.datasets.scan import ScannedImages
from reid_dist.storage.training_history import TrainingHistory

# Minimum fraction of a label's images that must be near-duplicates. A class, such as a digit, has some by chance.
_MIN_DUPLICATE_FRACTION = {"reid": 0.1, "classification": 0.5}


def extend_history(history: TrainingHistory, images: ScannedImages) -> TrainingHistory:
    digests = np.unique(np.concatenate([history.digests, images.digests, images.pixel_digests]))
    hashes = np.concatenate([history.perceptual_hashes, images.perceptual_hashes.ravel()]).view(f"V{HASH_BYTES}")
    return replace(history, digests=digests, perceptual_hashes=np.unique(hashes).view(np.uint8))


def compute_trained_mask(history: TrainingHistory, images: ScannedImages, task: str) -> np.ndarray:
    """Return a mask of the non-featureless `images` that are duplicates or near-duplicates of images in `history`."""
    is_duplicate = np.isin(images.digests, history.digests) | np.isin(images.pixel_digests, history.digests)
    is_duplicate &= images.perceptual_hashes.any(1) | history.counts_featureless
    return is_duplicate | (match_by_identity(images, history.perceptual_hashes.reshape(-1, HASH_BYTES), task) >= 0)


def match_by_identity(images: ScannedImages, references: np.ndarray, task: str) -> np.ndarray:
    """Return the `find_near_duplicates` indices, with -1 for identities below `_MIN_DUPLICATE_FRACTION[task]`."""
    duplicates = find_near_duplicates(images.perceptual_hashes, references)
    labels = encode_labels(images.identities)[1]
    duplicate_counts = np.bincount(labels, duplicates >= 0)
    image_counts = np.bincount(labels, images.perceptual_hashes.any(1))
    return np.where((duplicate_counts >= _MIN_DUPLICATE_FRACTION[task] * image_counts)[labels], duplicates, -1)
