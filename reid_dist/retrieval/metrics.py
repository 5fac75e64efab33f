"""Computes exact retrieval metrics from the ranks of the positives (true matches)."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from reid_dist.data.datasets.matches import Matches

CMC_RANKS = (1, 5, 10)
SCORE_NAMES = ("mAP", "mAP_trapezoid", "mINP", *(f"rank{k}" for k in CMC_RANKS))


def compute_match_ranks(similarity: np.ndarray, positives: np.ndarray, ignored: np.ndarray) -> np.ndarray:
    """Return the sorted 1-based ranks of `positives`, breaking ties by gallery index. Overwrites `similarity`."""
    similarity[ignored] = -np.inf
    values = similarity[positives]
    # Sort only similarities >= `values.min()`: lower ones, usually the majority, cannot change the rank of a positive.
    candidate_scores = np.sort(similarity[similarity >= values.min()])
    upper_bounds = np.searchsorted(candidate_scores, values, "right")
    ranks = len(candidate_scores) - upper_bounds + 1
    for index in np.flatnonzero(upper_bounds - np.searchsorted(candidate_scores, values, "left") > 1):
        ranks[index] += np.count_nonzero(similarity[: positives[index]] == values[index])
    return np.sort(ranks)


def rank_rows(rows: Iterable[tuple[int, np.ndarray]], matches: Matches) -> dict[int, np.ndarray]:
    """Return the match ranks by query index, for each (query, similarities) pair in `rows` that has a positive."""
    ranks = {}
    for query, similarity in rows:
        positives, ignored = matches.get_positive_and_ignored_indices(query)
        if len(positives):
            ranks[query] = compute_match_ranks(similarity, positives, ignored)
    return ranks


def summarize_ranks(ranks: dict[int, np.ndarray], query_count: int) -> dict[str, Any]:
    """Return the mean scores in percent, with the counts of scored and skipped queries."""
    means = 100 * np.mean([compute_query_scores(ranks[query]) for query in sorted(ranks)], axis=0)
    scores = dict(zip(SCORE_NAMES, means.tolist(), strict=True))
    return {**scores, "queries": len(ranks), "queries_skipped": query_count - len(ranks)}


def compute_query_scores(ranks: np.ndarray) -> list[float]:
    """Return the `SCORE_NAMES` metrics in [0, 1] for one query, given the sorted `ranks` of its positives."""
    match_counts = np.arange(1, len(ranks) + 1)
    precision = match_counts / ranks
    previous_precision = np.where(ranks == 1, 1, (match_counts - 1) / np.maximum(ranks - 1, 1))
    trapezoid = (precision + previous_precision).mean() / 2
    return [precision.mean(), trapezoid, precision[-1], *(ranks[0] <= k for k in CMC_RANKS)]
