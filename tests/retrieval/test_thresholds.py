"""Compares the report's threshold tables with a brute-force count of all query-gallery pairs."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reid_dist.distributed.context import DistributedContext
from reid_dist.retrieval.features import Features
from reid_dist.retrieval.scores import rank_gallery
from reid_dist.retrieval.thresholds import describe_thresholds


@settings(max_examples=8)
@given(st.integers(0, 999))
def test_threshold_tables_have_exact_rates_and_omit_unmeasurable_ones(seed):
    rng = np.random.default_rng(seed)
    centers = rng.standard_normal((8, 16))

    def sample_features(count):
        identities = rng.integers(8, size=count)
        vectors = centers[identities] + rng.standard_normal((count, 16))
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return Features(vectors.astype(np.float32), identities, rng.integers(4, size=count))

    query, gallery = sample_features(25), sample_features(80)
    tables = describe_thresholds(
        rank_gallery(query, gallery, DistributedContext(torch.device("cpu")), count_pairs=True).pair_counts
    )
    similarity = query.vectors @ gallery.vectors.T
    is_same_identity = query.identities[:, None] == gallery.identities
    is_same_camera = query.cameras[:, None] == gallery.cameras
    for name, pair_mask in ("cross-camera", ~is_same_camera), ("within a camera", is_same_camera):
        positives, negatives = similarity[pair_mask & is_same_identity], similarity[pair_mask & ~is_same_identity]
        assert tables[name]["pairs"] == [len(positives), len(negatives)]
        points = tables[name]["points"]
        assert [point["wanted"] for point in points] == [
            rate for rate in (0.1, 0.01, 0.001) if rate * len(negatives) >= 1
        ]
        for point in points:
            assert point["false_match_rate"] == pytest.approx((negatives >= point["threshold"]).mean())
            assert point["true_match_rate"] == pytest.approx((positives >= point["threshold"]).mean())
            assert point["false_match_rate"] <= point["wanted"] < (negatives >= point["threshold"] - 2**-15).mean()
