"""Computes cosine similarities and nearest neighbors in blocks, so that memory use stays bounded."""

from collections.abc import Iterator
from hashlib import sha256

import numpy as np
import torch

from reid_dist.distributed.context import DistributedContext

BLOCK_VALUES = 1 << 25  # values per block in evaluation: 128 MB in float32
_SEARCH_BLOCK_VALUES = 1 << 20  # values per block in search, which fit in the CPU cache
_TOLERANCE = 1e-5  # bounds the rounding error of a float32 similarity

ScoreRows = Iterator[tuple[int, np.ndarray]]
Neighbors = list[tuple[int, float]]
"""Lists (gallery row, similarity) pairs by descending similarity."""


def compute_inverse_norms(vectors: np.ndarray) -> np.ndarray:
    """Return the float32 reciprocal of the L2 norm of each row of `vectors`."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    return (1 / norms).astype(np.float32)


def iterate_similarity_rows(query: np.ndarray, gallery: np.ndarray, context: DistributedContext) -> ScoreRows:
    """Yield (query index, gallery similarities) for this rank's queries. A row is valid until the next iteration.

    The gallery is never copied in full. Block boundaries, and therefore rounding, are independent of the world size.
    """
    query_scale, gallery_scale = compute_inverse_norms(query), compute_inverse_norms(gallery)
    duplicates, originals = find_duplicate_rows(gallery)
    block_size = max(1, BLOCK_VALUES // len(gallery))
    chunk_size = max(1, BLOCK_VALUES // gallery.shape[1])
    products = np.empty((min(block_size, len(query)), len(gallery)), np.float32)
    cache: dict[int, torch.Tensor] = {}  # caches the last gallery chunk, which is usually the entire gallery
    for start in range(0, len(query), block_size)[context.rank :: context.world_size]:
        block = query[start : start + block_size].astype(np.float32) * query_scale[start : start + block_size, None]
        for offset in range(0, len(gallery), chunk_size):
            chunk = gallery[offset : offset + chunk_size].astype(np.float32, copy=False)
            out = products[: len(block), offset : offset + chunk_size]
            if context.device.type == "cpu":
                np.matmul(block, chunk.T, out=out)  # NumPy's BLAS is faster than torch's on some CPUs
            else:
                cache = cache if offset in cache else {offset: torch.from_numpy(chunk).to(context.device)}
                torch.from_numpy(out).copy_(torch.from_numpy(block).to(context.device) @ cache[offset].T)
        for index, row in enumerate(products[: len(block)], start):
            row *= gallery_scale
            row[duplicates] = row[originals]  # matmul rounding depends on the position, but equal rows must tie
            yield index, row


def find_duplicate_rows(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rows that repeat an earlier row, and the indices of their first occurrences."""
    keys = np.zeros(len(vectors))
    for column in vectors.T[:: max(1, vectors.shape[1] // 8)]:  # a few columns distinguish nearly all rows
        keys = 0.7 * keys + column
    _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    first_rows: dict[bytes, int] = {}
    candidates = np.flatnonzero(counts[groups] > 1)
    digests = ((sha256(vectors[row] + 0).digest(), row) for row in candidates.tolist())
    originals = np.array([first_rows.setdefault(digest, row) for digest, row in digests], np.intp)
    return candidates[originals != candidates], originals[originals != candidates]


def get_top_k_indices(similarity: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of the `k` largest values in descending order of value. Ties go to the lower index."""
    k = min(k, len(similarity))
    candidates = np.flatnonzero(similarity >= np.partition(similarity, -k)[-k])
    return candidates[np.argsort(-similarity[candidates], kind="stable")[:k]]


def find_nearest_neighbors(
    queries: np.ndarray, gallery: np.ndarray, k: int, threshold: float | None
) -> list[Neighbors]:
    """Return each query's top `k` rows with similarity >= `threshold`, for unit vectors. Ties keep row order."""
    min_similarity = -1.0 if threshold is None else threshold
    bounds = np.full(len(queries), min_similarity - _TOLERANCE, np.float32)  # a row below its bound is not in the top k
    candidates: list[list[np.ndarray]] = [[] for _ in queries]
    chunk_size = max(k, 1024, _SEARCH_BLOCK_VALUES // max(8, len(queries)))

    def rank_candidates(query: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.concatenate([np.zeros(0, np.intp), *candidates[query]])
        values = (gallery[rows] * queries[query]).sum(1).clip(-1, 1)  # unlike matmul, rounds equal rows identically
        order = np.argsort(-values, kind="stable")[:k]
        return rows[order], values[order]

    for start in range(0, len(gallery), chunk_size):
        products = queries @ gallery[start : start + chunk_size].T
        if start == 0 and k < products.shape[1]:
            bounds = np.maximum(bounds, np.partition(products, -k)[:, -k] - _TOLERANCE)
        for query in np.flatnonzero(products.max(1) >= bounds).tolist():
            candidates[query].append(start + np.flatnonzero(products[query] >= bounds[query]))
            if sum(map(len, candidates[query])) > 8 * k:
                rows, values = rank_candidates(query)
                candidates[query] = [np.sort(rows)]
                bounds[query] = max(bounds[query], values[-1] - _TOLERANCE)
    return [
        [(row, value) for row, value in zip(rows.tolist(), values.tolist(), strict=True) if value >= min_similarity]
        for rows, values in map(rank_candidates, range(len(queries)))
    ]
