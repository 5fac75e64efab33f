"""Compares k-reciprocal re-ranking and threshold selection with brute-force references."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reid_dist.distributed.context import DistributedContext
from reid_dist.retrieval import similarity
from reid_dist.retrieval.features import Features
from reid_dist.retrieval.reranking import iterate_reranked_rows
from reid_dist.retrieval.scores import EvaluationOptions, rank_gallery

CPU_CONTEXT = DistributedContext(torch.device("cpu"))


def compute_reference_distances(query, gallery):
    """Compute the paper's equations with sets and dense matrices."""
    x = np.concatenate([query, gallery]).astype(float)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    d = ((x[:, None] - x[None]) ** 2).sum(-1)
    d /= np.maximum(d.max(1, keepdims=True), 1e-12)
    order = [sorted(range(len(x)), key=lambda j, i=i: (j != i, d[i, j])) for i in range(len(x))]

    def find_reciprocal_neighbors(i, k):
        return {j for j in order[i][: k + 1] if i in order[j][: k + 1]}

    v = np.zeros_like(d)
    for i in range(len(x)):
        neighbors = find_reciprocal_neighbors(i, 20)
        expansions = [
            candidates
            for j in neighbors
            if 3 * len((candidates := find_reciprocal_neighbors(j, 10)) & neighbors) > 2 * len(candidates)
        ]
        members = list(neighbors.union(*expansions))
        v[i, members] = np.exp(-d[i, members]) / np.exp(-d[i, members]).sum()
    v = np.array([v[order[i][:6]].mean(0) for i in range(len(x))])
    q, g = v[: len(query), None], v[None, len(query) :]
    jaccard = 1 - np.minimum(q, g).sum(-1) / np.maximum(q, g).sum(-1)
    return 0.7 * jaccard + 0.3 * d[: len(query), len(query) :]


def create_sign_features(count, unique_count, rng):
    """Return clustered 64-dimensional vectors of -1 and 1, with exact cosines, many ties and some duplicates."""
    centers = rng.choice([-1, 1], (6, 64))
    pool = centers[rng.integers(6, size=unique_count)] * rng.choice([-1, 1], (unique_count, 64), p=[0.2, 0.8])
    return pool[rng.integers(unique_count, size=count)]


@given(st.integers(1, 12), st.integers(1, 70), st.sampled_from([1, 3, 40, 500]), st.integers(0, 999))
def test_reranking_matches_reference_with_ties_and_duplicates(query_count, gallery_count, unique_count, seed):
    query, gallery = np.split(
        create_sign_features(query_count + gallery_count, unique_count, np.random.default_rng(seed)), [query_count]
    )
    actual = np.array([-row for _, row in iterate_reranked_rows(query, gallery, CPU_CONTEXT)])
    np.testing.assert_allclose(actual, compute_reference_distances(query, gallery), atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_reranking_matches_reference_with_small_blocks(monkeypatch, device):
    monkeypatch.setattr(similarity, "BLOCK_VALUES", 1000)
    query, gallery = np.split(create_sign_features(120, 500, np.random.default_rng(0)), [25])
    actual = np.array(
        [-row for _, row in iterate_reranked_rows(query, gallery, DistributedContext(torch.device(device)))]
    )
    np.testing.assert_allclose(actual, compute_reference_distances(query, gallery), atol=1e-5)


@given(st.sampled_from([0.001, 0.05, 0.5]), st.integers(0, 999))
def test_threshold_is_the_lowest_within_the_false_match_rate(rate, seed):
    rng = np.random.default_rng(seed)
    query, gallery = (
        Features(create_sign_features(n, 500, rng), rng.integers(4, size=n), rng.integers(3, size=n)) for n in (20, 90)
    )
    scores = rank_gallery(query, gallery, CPU_CONTEXT, EvaluationOptions(false_match_rate=rate)).scores
    cosines = query.vectors @ gallery.vectors.T / 64
    is_same_identity = query.identities[:, None] == gallery.identities
    positives = cosines[is_same_identity & (query.cameras[:, None] != gallery.cameras)]
    negatives = cosines[~is_same_identity]
    assert scores["true_match_rate"] == pytest.approx((positives >= scores["threshold"]).mean())
    assert scores["false_match_rate"] == pytest.approx((negatives >= scores["threshold"]).mean())
    assert scores["false_match_rate"] <= rate < (negatives >= scores["threshold"] - 1e-4).mean()
