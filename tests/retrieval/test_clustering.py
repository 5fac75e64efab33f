"""Tests clustering and track pooling on synthetic features."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import csr_array
from scipy.spatial.distance import squareform

from reid_dist.distributed.context import DistributedContext
from reid_dist.retrieval import clustering
from reid_dist.retrieval.clustering import TrackSpans, cluster_graph, cluster_images
from reid_dist.retrieval.track_features import center_by_camera, normalize_rows, split_id_switches

CPU = torch.device("cpu")


def create_unknown_spans(count):
    return TrackSpans(np.zeros(count, int), np.full(count, -1), np.full(count, -1))


def create_tracks(person_count, tracks_per_person, camera_count, track_length=3):
    """Return features in which the camera is as strong as the person, and each image's person, track and camera."""
    rng = np.random.default_rng(0)
    tracks = np.arange(person_count * tracks_per_person).repeat(track_length)
    persons = tracks // tracks_per_person
    cameras = rng.integers(camera_count, size=tracks.max() + 1)[tracks]
    parts = [rng.normal(size=(index.max() + 1, 128))[index] for index in (persons, cameras, tracks)]
    features = parts[0] + parts[1] + 0.5 * parts[2] + 0.5 * rng.normal(size=(len(tracks), 128))
    return normalize_rows(features.astype(np.float32)), persons, tracks, cameras


def compute_pair_scores(labels, expected):
    actual_pairs, expected_pairs = (np.triu(values[:, None] == values, 1) for values in (labels, expected))
    correct_count = (actual_pairs & expected_pairs).sum()
    return correct_count / actual_pairs.sum(), correct_count / expected_pairs.sum()


@pytest.mark.parametrize("camera_count", [1, 2, 50])
@pytest.mark.parametrize(("person_count", "tracks_per_person"), [(300, 2), (80, 8), (20, 50)])
def test_defaults_find_the_people(person_count, tracks_per_person, camera_count):
    features, persons, tracks, cameras = create_tracks(person_count, tracks_per_person, camera_count)
    labels, _ = cluster_images(features, tracks, cameras, np.full(len(tracks), -1), DistributedContext(CPU))
    precision, recall = compute_pair_scores(labels[::3], persons[::3])
    assert precision > 0.95 and recall > 0.9


@pytest.mark.parametrize("camera_count", [1, 6])
def test_images_without_tracks_are_clustered_beyond_their_near_duplicates(camera_count):
    features, persons, _, cameras = create_tracks(40, 5, camera_count, track_length=8)
    unknown_frames = np.full(len(features), -1)
    labels, _ = cluster_images(features, np.arange(len(features)), cameras, unknown_frames, DistributedContext(CPU))
    precision, recall = compute_pair_scores(labels, persons)
    assert precision > 0.95 and recall > 0.9


def test_only_tracks_with_an_id_switch_are_cut_at_the_switch():
    features, _, tracks, cameras = create_tracks(100, 2, 3, track_length=6)
    frames = np.arange(len(tracks))
    features[4:6], features[10:12] = features[100:102], features[200:202]
    cameras[:12] = cameras[100]
    order = np.random.default_rng(0).permutation(len(tracks))
    pieces = np.empty_like(tracks)
    pieces[order] = split_id_switches(center_by_camera(features, tracks, cameras)[order], tracks[order], frames[order])
    assert pieces[:18].tolist() == [0] * 4 + [1] * 2 + [2] * 4 + [3] * 2 + [4] * 6
    assert pieces.max() == tracks.max() + 2


def create_graph(count, rng):
    values = np.triu(rng.random((count, count)) * (rng.random((count, count)) < 0.5), 1)
    return values + values.T


@given(st.integers(2, 30), st.sampled_from([0.2, 0.5, 0.8]), st.integers(0, 999))
def test_graph_clustering_equals_dense_average_linkage(count, threshold, seed):
    similarity = create_graph(count, np.random.default_rng(seed))
    expected = fcluster(linkage(squareform(1 - similarity, checks=False), "average"), 1 - threshold, "distance")
    labels = cluster_graph(csr_array(similarity), threshold, create_unknown_spans(count))
    assert np.array_equal(labels[:, None] == labels, expected[:, None] == expected)
    assert set(labels) == set(range(labels.max() + 1))


@given(st.integers(2, 30), st.integers(0, 999))
def test_tracks_that_overlap_in_one_camera_never_share_a_cluster(count, seed):
    rng = np.random.default_rng(seed)
    tracks = np.arange(count).repeat(3)
    cameras, frames = (
        rng.integers(2, size=count).repeat(3),
        rng.integers(60, size=count).repeat(3) + rng.integers(6, size=3 * count),
    )
    labels = cluster_graph(
        csr_array(np.full((count, count), 0.9)), 0.5, TrackSpans.from_images(tracks, cameras, frames)
    )

    def has_overlap(first, second):
        spans = [set(range(frames[tracks == t].min(), frames[tracks == t].max() + 1)) for t in (first, second)]
        return cameras[3 * first] == cameras[3 * second] and bool(spans[0] & spans[1])

    overlaps = [(first, second) for first in range(count) for second in range(first) if has_overlap(first, second)]
    assert all(labels[first] != labels[second] for first, second in overlaps)
    # Any two clusters that remain apart contain such a pair.
    assert len({frozenset(labels[list(pair)]) for pair in overlaps}) == labels.max() * (labels.max() + 1) // 2


def test_large_component_is_cut_between_clusters(monkeypatch):
    monkeypatch.setattr(clustering, "_BLOCK_SIZE", 20)
    monkeypatch.setattr(clustering, "_SMALL_COMPONENT_SIZE", 4)
    expected = np.arange(200) // 5
    similarity = np.where(expected[:, None] == expected, 0.9, 0.6 * (np.eye(200, k=1) + np.eye(200, k=-1)))
    assert max(map(len, clustering._partition_graph(csr_array(similarity), 0.5))) == 20
    assert np.array_equal(cluster_graph(csr_array(similarity), 0.5, create_unknown_spans(200)), expected)
