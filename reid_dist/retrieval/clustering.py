"""Groups tracks into identities by average linkage on a sparse similarity graph, in bounded memory."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.cluster.hierarchy import DisjointSet, fcluster, linkage
from scipy.sparse import csr_array, vstack
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import squareform

from reid_dist.distributed.context import DistributedContext
from reid_dist.retrieval.reranking import encode_reciprocal_sets, find_neighbors
from reid_dist.retrieval.track_features import center_by_camera, pool_tracks, split_id_switches

MAX_NEIGHBORS = 32
DUPLICATE_NEIGHBORS = 8
MIN_OVERLAP = 0.45  # the mean overlap of k-reciprocal encodings at which two clusters merge
MIN_RELATIVE_SIMILARITY = 0.82  # at rank k, relative to rank 1 and to the trend of chance
WEIGHT_SHARPNESS = 12  # the inverse temperature of the weights in an encoding
EXPANSION_DIVISOR = 6  # the ratio of k1 to k2
_MIN_NEAREST_SIMILARITY = 0.01
_NEGLIGIBLE_OVERLAP = 0.05
_SAMPLE_COUNT = 1024
_BLOCK_SIZE = 1024  # nodes in a dense linkage, before small components join
_MAX_BLOCK_SIZE = 8192
_SMALL_COMPONENT_SIZE = 64


@dataclass(frozen=True)
class TrackSpans:
    """Stores each track's camera index and its first and last frame. A negative frame is unknown."""

    cameras: np.ndarray
    first_frames: np.ndarray
    last_frames: np.ndarray

    @classmethod
    def from_images(cls, tracks: np.ndarray, cameras: np.ndarray, frames: np.ndarray) -> Self:
        """Return the spans of the track indices `tracks`, which are contiguous from 0, from per-image arrays."""
        order = np.lexsort([frames, tracks])
        ends = np.bincount(tracks).cumsum()
        first_rows, last_rows = order[np.append(0, ends[:-1])], order[ends - 1]
        return cls(cameras[first_rows], frames[first_rows], frames[last_rows])

    def find_conflicts(self, indices: np.ndarray) -> np.ndarray:
        """Return the square mask of the tracks at `indices` that overlap in time in one camera."""
        cameras, first, last = self.cameras[indices], self.first_frames[indices], self.last_frames[indices]
        starts_before_end = (first[:, None] <= last) & (first[:, None] >= 0)
        return starts_before_end & starts_before_end.T & (cameras[:, None] == cameras)


def cluster_images(
    features: np.ndarray, tracks: np.ndarray, cameras: np.ndarray, frames: np.ndarray, context: DistributedContext
) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's cluster index, and its track index after tracks are cut at ID switches.

    The arguments have a row for each image. `tracks` and `cameras` are indices, and `tracks` is contiguous from 0.
    """
    centered = center_by_camera(features, tracks, cameras)
    groups = tracks = split_id_switches(centered, tracks, frames)
    spans = TrackSpans.from_images(tracks, cameras, frames)
    if len(spans.cameras) == len(features):  # near-duplicates would fill every neighborhood, so they become tracks
        labels = _cluster_features(pool_tracks(centered, tracks, context.device), spans, context, DUPLICATE_NEIGHBORS)
        groups = np.unique(labels[tracks] * (cameras.max() + 1) + cameras, return_inverse=True)[1]
        spans = TrackSpans.from_images(groups, cameras, np.where(np.bincount(groups)[groups] > 1, -1, frames))
    vectors = pool_tracks(centered, groups, context.device)
    del centered
    return _cluster_features(vectors, spans, context)[groups], tracks


def _cluster_features(features: np.ndarray, spans: TrackSpans, context: DistributedContext, k: int = 0) -> np.ndarray:
    """Cluster the unit vectors `features` by their `k`-reciprocal encodings. A `k` of 0 is estimated."""
    neighbors, _ = find_neighbors(features, k or MAX_NEIGHBORS, context)
    rows = np.arange(len(features))[:: math.ceil(len(features) / _SAMPLE_COUNT)]
    similarity_by_rank = np.einsum("id,ikd->k", features[rows], features[neighbors[rows, 1:]]) / len(rows)
    k = k or _estimate_neighbor_count(similarity_by_rank, len(features))
    nearest_similarity = similarity_by_rank.max(initial=_MIN_NEAREST_SIMILARITY)

    def compute_weights(_: int, similarity: np.ndarray) -> np.ndarray:
        # With uniform weights, clusters smaller than k would merge, and k would grow in every round.
        return np.exp(WEIGHT_SHARPNESS * (similarity / nearest_similarity).clip(0, 1))

    encoding = encode_reciprocal_sets(features, neighbors, k, max(1, round(k / EXPANSION_DIVISOR)), compute_weights)
    return cluster_graph(_compute_overlaps(encoding), MIN_OVERLAP, spans)


def _estimate_neighbor_count(similarity_by_rank: np.ndarray, row_count: int) -> int:
    """Return k, which follows the number of rows of one identity, from the mean similarities of centered features.

    By chance alone, the similarity at rank k of n is proportional to sqrt(log(n / k)). It declines faster past the
    last match, so k is the first rank at which its ratio to that trend has dropped.
    """
    ratios = similarity_by_rank / np.sqrt(np.log(row_count / np.arange(1, len(similarity_by_rank) + 1)))
    has_dropped = ratios < MIN_RELATIVE_SIMILARITY * ratios[:1]
    return int(np.append(has_dropped[:-1], True).argmax()) + 1


def cluster_graph(similarity: csr_array, threshold: float, spans: TrackSpans) -> np.ndarray:
    """Return cluster indices from 0. Two clusters merge if their mean similarity is at least `threshold`.

    `similarity` is symmetric, with values from 0 to 1. Tracks that conflict in `spans` never share a cluster.
    """
    labels = np.arange(len(spans.cameras))
    for block in _partition_graph(similarity, threshold):
        distances = 1 - similarity[block][:, block].toarray().clip(0, 1)
        distances[spans.find_conflicts(block)] = len(block) ** 2  # exceeds 1 in any mean that includes it
        flat_labels = fcluster(linkage(squareform(distances, checks=False), "average"), 1 - threshold, "distance")
        labels[block] = block[np.unique(flat_labels, return_index=True)[1]][flat_labels - 1]
    return np.unique(labels, return_inverse=True)[1]


def _compute_overlaps(encoding: csr_array) -> csr_array:
    """Return the Bhattacharyya coefficients of the rows. Unlike Jaccard similarities, they are a matrix product."""
    roots = encoding.sqrt()
    transposed = csr_array(roots.T)
    chunks = []
    for start in range(0, roots.shape[0], _BLOCK_SIZE):
        chunk = roots[start : start + _BLOCK_SIZE] @ transposed
        chunks.append(_drop_below(chunk, _NEGLIGIBLE_OVERLAP))
    return vstack(chunks, "csr")


def _drop_below(matrix: csr_array, threshold: float) -> csr_array:
    matrix.data[matrix.data < threshold] = 0
    matrix.eliminate_zeros()
    return matrix.copy()  # releases the memory of the dropped values


def _partition_graph(similarity: csr_array, threshold: float) -> list[np.ndarray]:
    """Return the connected components of 2 or more nodes. A large one is cut at weak links between large parts."""
    distances = _drop_below(similarity.copy(), threshold)
    distances.data = 2 - distances.data
    tree = minimum_spanning_tree(distances, overwrite=True).tocoo()
    blocks = DisjointSet(range(similarity.shape[0]))
    for first, second in np.stack(tree.coords, 1)[np.argsort(tree.data, kind="stable")].tolist():
        sizes = blocks.subset_size(first), blocks.subset_size(second)
        if sum(sizes) <= (_MAX_BLOCK_SIZE if min(sizes) < _SMALL_COMPONENT_SIZE else _BLOCK_SIZE):
            blocks.merge(first, second)
    return [np.array(sorted(block)) for block in blocks.subsets() if len(block) > 1]
