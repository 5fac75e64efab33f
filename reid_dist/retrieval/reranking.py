"""Implements exact k-reciprocal re-ranking (Zhong, Zheng, Cao and Li, 2017) with sparse N x N matrices."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array

from reid_dist.distributed.context import DistributedContext
from reid_dist.retrieval.similarity import ScoreRows, compute_inverse_norms, get_top_k_indices, iterate_similarity_rows

K1, K2, LAMBDA = 20, 6, 0.3


def iterate_reranked_rows(query: np.ndarray, gallery: np.ndarray, context: DistributedContext) -> ScoreRows:
    """Yield rows like `iterate_similarity_rows`, with the negated re-ranked distance as the similarity."""
    features = np.concatenate([query, gallery], dtype=np.float32)
    features *= compute_inverse_norms(features)[:, None]
    neighbors, max_distances = find_neighbors(features, K1, context)

    def compute_weights(index: int, similarity: np.ndarray) -> np.ndarray:
        return np.exp(-_compute_distance(similarity, max_distances[index]).clip(0, 1))

    encoding = encode_reciprocal_sets(features, neighbors, K1, K2, compute_weights)
    inverted_index = csr_array(encoding[len(query) :].T)  # per image, the gallery images whose encoding includes it

    for index, similarity in iterate_similarity_rows(features[: len(query)], features[len(query) :], context):
        span = slice(encoding.indptr[index], encoding.indptr[index + 1])
        weights = encoding.data[span]
        postings = inverted_index[encoding.indices[span]]
        min_weights = np.minimum(postings.data, np.repeat(weights, np.diff(postings.indptr)))
        overlap = np.bincount(postings.indices, min_weights, len(gallery))
        jaccard = 1 - overlap / (2 - overlap)
        yield index, -((1 - LAMBDA) * jaccard + LAMBDA * _compute_distance(similarity, max_distances[index]))


def find_neighbors(features: np.ndarray, k: int, context: DistributedContext) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's index followed by its `k` nearest neighbors, and each row's maximum cosine distance."""
    neighbors = np.zeros((len(features), min(k + 1, len(features))), np.int32)
    max_distances = np.zeros(len(features), np.float32)
    for index, similarity in iterate_similarity_rows(features, features, context):
        max_distances[index] = 1 - similarity.min()
        similarity[index] = np.inf  # ranks the row itself before its duplicates
        neighbors[index] = get_top_k_indices(similarity, k + 1)
    for array in neighbors, max_distances:
        context.all_reduce_sum(torch.from_numpy(array))
    return neighbors, max_distances


def encode_reciprocal_sets(
    features: np.ndarray,
    neighbors: np.ndarray,
    k1: int,
    k2: int,
    compute_weights: Callable[[int, np.ndarray], np.ndarray],
) -> csr_array:
    """Return V, whose rows sum to 1, from unit `features` and their `k1` or more `neighbors`.

    `compute_weights` maps a row index and the similarities of the members of its set to their weights.
    """
    sets = _expand_reciprocal_sets(neighbors, k1)
    for index, vector in enumerate(features):
        span = slice(sets.indptr[index], sets.indptr[index + 1])
        weights = compute_weights(index, features[sets.indices[span]] @ vector)
        sets.data[span] = weights / weights.sum()
    return _build_adjacency(neighbors[:, :k2]) @ sets / min(k2, len(features))  # local query expansion


def _compute_distance(similarity: np.ndarray, max_distance: float) -> np.ndarray:
    """Return the squared Euclidean distance between unit vectors, divided by the maximum of the row."""
    return (1 - similarity) / max(max_distance, 1e-12)


def _build_adjacency(neighbors: np.ndarray) -> csr_array:
    row_count, k = neighbors.shape
    row_offsets = np.arange(row_count + 1) * k
    return csr_array((np.ones(neighbors.size, np.float32), neighbors.flatten(), row_offsets), (row_count, row_count))


def _expand_reciprocal_sets(neighbors: np.ndarray, k1: int) -> csr_array:
    """Return R*: the k-reciprocal sets, each extended by its members' k1/2 sets that overlap it by more than 2/3."""
    full, half = (
        knn * knn.T for knn in map(_build_adjacency, (neighbors[:, : k1 + 1], neighbors[:, : round(k1 / 2) + 1]))
    )
    expansions = csr_array((full @ half.T) * full)
    expansions.data = (3 * expansions.data > 2 * half.sum(1)[expansions.indices]).astype(np.float32)
    expansions.eliminate_zeros()
    return csr_array(full + expansions @ half)
