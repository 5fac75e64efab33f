"""Reduces image features to one vector for each track, without the variation that cameras and poses cause."""

import numpy as np
import torch
from scipy.sparse import csr_array

from reid_dist.retrieval.similarity import compute_inverse_norms

CAMERA_PRIOR_TRACKS = 10  # shrinks the mean of a camera with few tracks, which would otherwise remove their identity
WHITENING_REGULARIZATION = 2.0  # relative to the mean eigenvalue
MAX_SWITCH_SIMILARITY = 0.15
_CHUNK_SIZE = 16_384


def center_by_camera(features: np.ndarray, tracks: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """Return unit vectors of `features` minus their camera's mean, in which every track has the same weight."""
    weights = 1 / np.bincount(tracks)[tracks]
    sums = sum_by_group(features, cameras, weights)
    track_counts = np.bincount(cameras, weights).astype(np.float32)[:, None]
    means = (sums + CAMERA_PRIOR_TRACKS * sums.sum(0) / track_counts.sum()) / (track_counts + CAMERA_PRIOR_TRACKS)
    centered = means[cameras]
    return normalize_rows(np.subtract(features, centered, out=centered))


def split_id_switches(features: np.ndarray, tracks: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Return new track indices, after cutting each track once where its two parts are no more alike than strangers.

    `features` are centered. Images with equal `frames` keep their order.
    """
    pieces = 2 * tracks
    for rows in np.split(np.lexsort([frames, tracks]), np.bincount(tracks).cumsum()[:-1]):
        if len(rows) > 1:
            sums = features[rows].cumsum(0)
            suffixes = sums[-1] - sums[:-1]
            similarities = (normalize_rows(sums[:-1]) * normalize_rows(suffixes)).sum(1)
            if similarities.min() < MAX_SWITCH_SIMILARITY:
                pieces[rows[similarities.argmin() + 1 :]] += 1
    return np.unique(pieces, return_inverse=True)[1]


def pool_tracks(features: np.ndarray, tracks: np.ndarray, device: torch.device) -> np.ndarray:
    """Return each track's unit mean, whitened by the covariance within tracks, which carries no identity."""
    means = sum_by_group(features, tracks, 1 / np.bincount(tracks)[tracks])
    covariance = torch.zeros(features.shape[1], features.shape[1], device=device)
    for start in range(0, len(features) if len(means) < len(features) else 0, _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        deviations = torch.from_numpy(features[rows] - means[tracks[rows]]).to(device)
        covariance.addmm_(deviations.T, deviations)
    if (mean_variance := covariance.diagonal().mean()) > 1e-9:
        covariance.diagonal().add_(WHITENING_REGULARIZATION * mean_variance)
        factor = torch.linalg.cholesky(covariance / mean_variance)
        for chunk in torch.from_numpy(means).split(_CHUNK_SIZE):
            chunk.copy_(torch.linalg.solve_triangular(factor.T, chunk.to(device), upper=True, left=False))
    return normalize_rows(means)


def sum_by_group(features: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted sum of the rows of `features` for each index from 0 to `groups.max()`."""
    return csr_array((weights.astype(np.float32), (groups, np.arange(len(groups))))) @ features


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale the rows of `vectors` to unit length in place, and return them. A zero row becomes a constant row."""
    vectors[~vectors.any(1)] = 1
    vectors *= compute_inverse_norms(vectors)[:, None]
    return vectors
