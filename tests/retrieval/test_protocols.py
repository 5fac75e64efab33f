"""Tests the evaluation protocols: query selection, positive and ignored images, and the protocol name in results."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import reid_dist
from reid_dist import UserError
from reid_dist.data.datasets.dataset_index import create_image_set
from reid_dist.data.datasets.layouts import read_dataset_index
from reid_dist.data.datasets.matches import Matches, select_protocol
from reid_dist.data.datasets.splits import _select_queries
from reid_dist.distributed.context import DistributedContext
from reid_dist.retrieval.features import Features
from reid_dist.retrieval.scores import EvaluationOptions, rank_gallery
from reid_dist.retrieval.thresholds import describe_thresholds
from reid_dist.training import training_data


def create_tracks(lengths, cameras=("",)):
    rows = [
        (f"{identity}/{frame:05}", identity, cameras[frame % len(cameras)], frame)
        for identity, length in enumerate(lengths)
        for frame in range(length)
    ]
    return create_image_set(*zip(*rows, strict=True))


@pytest.fixture(scope="module")
def tracks_manifest(data, tmp_path_factory):
    """Return a manifest of 24 tracks with 6 images each, at frames 0, 10, ..., 50."""
    paths = sorted(data.glob("*/*.jpg"), key=lambda path: path.name)
    rows = [f"{path},{path.name[:4]},{index % 6 * 10}" for index, path in enumerate(paths)]
    (manifest := tmp_path_factory.mktemp("tracks") / "tracks.csv").write_text("\n".join(["path,identity,frame", *rows]))
    return manifest


def test_protocol_is_selected_from_cameras_and_frames():
    assert select_protocol(create_tracks([4, 4])) == "time-separated"
    assert select_protocol(create_tracks([4, 4]).drop_frames()) == "camera-free"
    assert select_protocol(create_tracks([4, 4], "ab")) == "cross-camera"
    camera_per_track = replace(tracks := create_tracks([4, 4]), cameras=tracks.identities)
    assert select_protocol(camera_per_track) == "time-separated"


@pytest.mark.parametrize(
    ("lengths", "expected_gaps"),
    [([61, 1001, 15], {0: 30, 1: 150, 2: 10}), ([3, 41, 41], {1: 20, 2: 20}), ([4, 4], {0: 3, 1: 3})],
)
def test_min_frame_gap_is_half_the_track_length_clamped(lengths, expected_gaps):
    gallery = replace(tracks := create_tracks(lengths), cameras=tracks.paths)
    query = gallery.select_rows(np.isin(gallery.paths, _select_queries(tracks).paths))
    matches = Matches(query, gallery)
    gaps = {}
    for index, identity in enumerate(query.identities):
        gap = np.abs(gallery.frames[matches.get_positive_and_ignored_indices(index)[0]] - query.frames[index]).min()
        gaps[identity] = min(gap, gaps.get(identity, gap))
    assert gaps == expected_gaps


@given(st.lists(st.integers(2, 60), min_size=2, max_size=8))
def test_at_least_half_of_the_tracks_have_a_query(lengths):
    assert 2 * _select_queries(create_tracks(lengths)).compute_counts()["identities"] >= len(lengths)


def test_neighboring_frames_are_excluded_from_scores_and_thresholds():
    """Each feature is close to its own track in neighboring frames, and to the other track in distant ones."""
    tracks = create_tracks([21, 21])
    angles = np.pi * (tracks.frames / 40 + tracks.identities / 2) + 0.01 * tracks.identities
    gallery = Features(np.stack([np.cos(angles), np.sin(angles)], 1), tracks.identities, np.arange(42))
    query = Features(gallery.vectors[[20]], tracks.identities[[20]], np.array([20]), tracks.frames[[20]])
    context = DistributedContext(torch.device("cpu"))
    query = replace(query, protocol="time-separated")
    gallery = replace(gallery, frames=tracks.frames)
    ranking = rank_gallery(query, gallery, context, EvaluationOptions(false_match_rate=0.1), count_pairs=True)
    assert (ranking.ranks[0][0], len(ranking.ranks[0])) == (11, 11)
    assert ranking.scores["true_match_rate"] == 0
    tables = describe_thresholds(ranking.pair_counts, query.protocol)
    assert {name: table["pairs"] for name, table in tables.items()} == {"time-separated": [11, 21]}


@pytest.mark.slow
def test_tracks_are_time_separated_in_train_validation_evaluate_and_report(
    tiny_recipe, tracks_manifest, tmp_path, run_cli
):
    run = tmp_path / "run"
    settings = {"data.root": tracks_manifest, "train.max_steps": 1}
    result = reid_dist.train(tiny_recipe, out=run, **settings, **{"data.validation": 0.2})
    assert result["protocol"] == result["validation"]["protocol"] == "time-separated"
    images = read_dataset_index(tracks_manifest).splits["all"]
    frames = dict(zip(images.paths, images.frames, strict=True))
    retrieval = json.loads((run / "retrieval.json").read_text())
    assert list(retrieval["thresholds"]) == ["time-separated"]
    examples = [
        (query, neighbor) for query in retrieval["typical"] for neighbor in query["results"] if neighbor["right"]
    ]
    assert min(abs(frames[query["path"]] - frames[neighbor["path"]]) for query, neighbor in examples) == 30
    assert reid_dist.evaluate(run, run / "split.csv", report=tmp_path / "page.html").items() <= result.items()
    assert "Protocol: time-separated" in (tmp_path / "page.html").read_text()
    _, output, _ = run_cli("evaluate", "--model", run, "--data", tracks_manifest, "--false-match-rate", 0.1)
    assert "of time-separated true matches" in output


def test_test_share_0_trains_on_every_split_without_distractors(tiny_recipe, dataset_copy, tmp_path, caplog):
    Image.effect_noise((64, 128), 40).save(dataset_copy / "bounding_box_test/0000_c1s1_000000_00.jpg")
    settings = {"data.root": dataset_copy, "data.test_share": 0, "train.max_steps": 1}
    assert "mAP" not in reid_dist.train(tiny_recipe, out=tmp_path / "run", **settings)
    assert "144 images of 24 identities" in caplog.text
    reid_dist.train(tiny_recipe, out=tmp_path / "trial", **settings, **{"data.test": False, "data.validation": 0.2})
    assert "60 images of 10 identities" in caplog.text


def test_test_share_0_rejects_label_used_in_train_and_test(tiny_recipe, dataset_copy, tmp_path):
    Image.effect_noise((64, 128), 40).save(dataset_copy / "query/0001_c1s9_000000_00.jpg")
    with pytest.raises(UserError, match=r"data.test_share 0 .* in both training and test"):
        reid_dist.train(tiny_recipe, out=tmp_path / "run", **{"data.root": dataset_copy, "data.test_share": 0})


@pytest.mark.slow
@pytest.mark.parametrize("case", ["frames", "test_share", "near-duplicate"])
def test_legacy_run_resumes_with_its_original_split(
    tiny_recipe, dataset_copy, tracks_manifest, tmp_path, monkeypatch, case
):
    if case == "near-duplicate":
        original = min((dataset_copy / "bounding_box_train").iterdir())
        Image.open(original).resize((128, 256)).save(min((dataset_copy / "query").iterdir()))
    settings = {"data.root": tracks_manifest if case == "frames" else dataset_copy, "out": tmp_path / "run"}
    settings |= {"data.test_share": 0} if case == "test_share" else {}
    with monkeypatch.context() as patch:  # starts the run with the split logic of format 2
        lineage = training_data.Lineage(is_legacy=True, inherited_settings={"model.inherit": "none"})
        patch.setattr(training_data, "find_lineage", lambda *_: lineage)
        first_result = reid_dist.train(tiny_recipe, **settings, train={"max_steps": 1})
    for max_steps in 2, 3:
        result = reid_dist.train(tiny_recipe, **settings, train={"max_steps": max_steps})
        assert (result["resumed_from_step"], result["queries"]) == (max_steps - 1, first_result["queries"])
    assert result["protocol"] == ("camera-free" if case == "frames" else "cross-camera")
