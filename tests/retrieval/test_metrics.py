"""Tests the retrieval metrics and the validation of features files."""

import json

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import reid_dist
from reid_dist.distributed.context import DistributedContext
from reid_dist.retrieval import similarity
from reid_dist.retrieval.features import Features
from reid_dist.retrieval.scores import rank_gallery

# Cosines between these are exact in float32, so ties are identical in every implementation.
DIRECTIONS = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 1], [1, -1, 1, 1], [-1, 1, -1, 1], [-2, 0, 0, 0]])
# Each image is (index into DIRECTIONS, identity, camera).
IMAGE_LISTS = st.lists(st.tuples(st.integers(0, 5), st.integers(-1, 3), st.integers(0, 2)), min_size=1, max_size=25)


def compute_reference_scores(query, gallery):
    def get_unit_vector(direction):
        return DIRECTIONS[direction] / np.linalg.norm(DIRECTIONS[direction])

    rows = []
    for direction, identity, camera in query:
        ranked = [image for image in gallery if image[1] != -1 and image[1:] != (identity, camera)]
        ranked.sort(key=lambda image: -get_unit_vector(image[0]) @ get_unit_vector(direction))
        ranks = [rank for rank, image in enumerate(ranked, 1) if image[1] == identity]
        if ranks:
            precision = np.mean([i / r for i, r in enumerate(ranks, 1)])
            preceding_precision = np.mean([1 if r == 1 else (i - 1) / (r - 1) for i, r in enumerate(ranks, 1)])
            rows.append(
                [
                    precision,
                    (precision + preceding_precision) / 2,
                    len(ranks) / ranks[-1],
                    *(ranks[0] <= k for k in (1, 5, 10)),
                ]
            )
    names = ["mAP", "mAP_trapezoid", "mINP", "rank1", "rank5", "rank10"]
    counts = {"queries": len(rows), "queries_skipped": sum(image[1] != -1 for image in query) - len(rows)}
    return rows and dict(zip(names, 100 * np.mean(rows, 0), strict=True)) | counts | {"protocol": "cross-camera"}


def build_feature_arrays(query, gallery):
    arrays = {}
    for split, rows in ("query", np.array(query)), ("gallery", np.array(gallery)):
        arrays |= {
            f"{split}_features": DIRECTIONS[rows[:, 0]],
            f"{split}_ids": rows[:, 1],
            f"{split}_cameras": rows[:, 2],
        }
    return arrays


@given(IMAGE_LISTS, IMAGE_LISTS)
def test_scores_match_reference_with_ties_junk_and_duplicates(tmp_path_factory, query, gallery):
    assume(expected := compute_reference_scores(query, gallery))
    np.savez(path := tmp_path_factory.getbasetemp() / "property.npz", **build_feature_arrays(query, gallery))
    assert reid_dist.evaluate(features=path) == pytest.approx(expected)


def test_scores_match_hand_computed_example(tmp_path, run_cli):
    gallery = [(0, 1, 0), (0, -1, 1), (0, 0, 1), (2, 1, 1), (1, 2, 1), (5, 1, 2)]  # positives at ranks 2 and 4
    np.savez(tmp_path / "f.npz", **build_feature_arrays([(0, 1, 0), (0, 3, 0)], gallery))
    status, out, _ = run_cli("evaluate", "--features", tmp_path / "f.npz", "--json")
    assert status == 0
    expected = {"mAP": 50, "mAP_trapezoid": 100 / 3, "mINP": 50, "rank1": 0, "rank5": 100, "rank10": 100}
    assert json.loads(out) == pytest.approx(expected | {"queries": 1, "queries_skipped": 1, "protocol": "cross-camera"})


def create_random_features(count, camera, rng):
    return Features(rng.normal(size=(count, 16)), rng.integers(50, size=count), np.full(count, camera))


def test_equal_features_score_near_chance():
    rng = np.random.default_rng(0)
    query, gallery = create_random_features(200, 0, rng), create_random_features(1000, 1, rng)
    query.vectors[:] = gallery.vectors[:] = 1
    assert rank_gallery(query, gallery, DistributedContext(torch.device("cpu"))).scores["mAP"] < 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scores_are_independent_of_block_size_and_device(monkeypatch, device):
    rng = np.random.default_rng(0)
    splits = create_random_features(50, 0, rng), create_random_features(300, 1, rng)
    expected = rank_gallery(*splits, DistributedContext(torch.device("cpu"))).scores
    monkeypatch.setattr(similarity, "BLOCK_VALUES", 2000)
    assert rank_gallery(*splits, DistributedContext(torch.device(device))).scores == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"query_features": np.array([[np.nan, 0, 0, 0]])}, "not finite"),
        ({"query_features": np.ones((1, 3))}, "3 dimensions"),
        ({"query_features": np.ones(4)}, "one row per image"),
        ({"gallery_ids": np.ones(3)}, "gallery_ids"),
        ({"gallery_ids": np.array(["1", "2"])}, "is text"),
        ({"gallery_ids": np.array([{}, {}])}, "only numeric or string arrays"),
        ({"gallery_cameras": np.zeros(2)}, "No query"),
        (
            {"gallery_features": np.array([[1, 0, 0, 0], [0, 0, 0, 0]])},
            "1 rows of zeros, whose cosine is undefined (first: row 1)",
        ),
        (
            {"gallery_cameras": np.array([1, np.nan])},
            "cameras are missing or corrupt. Restore them (1):\n  'nan' (gallery row 1)",
        ),
        ({"gallery_ids": np.array([1, np.nan])}, "'nan' (gallery row 1)"),
        ({"query_ids": np.array(["1"]), "gallery_ids": np.array(["1", "#N/A"])}, "'#N/A' (gallery row 1)"),
        (
            {"query_cameras": np.array(["1.0"]), "gallery_cameras": np.array(["1", "2"])},
            "'1' (gallery row 0) and '1.0' (query row 0)",
        ),
        ({"gallery_ids": np.array([1, 2**24 + 1], np.float32)}, "too large for float32, first in row 1"),
        ({"gallery_ids": None}, "lacks gallery_ids"),
    ],
)
def test_invalid_features_file_is_rejected_with_cause(overrides, message, tmp_path, run_cli_expecting_error):
    arrays = build_feature_arrays([(0, 1, 0)], [(0, 1, 1), (1, 2, 1)]) | overrides
    np.savez(tmp_path / "f.npz", **{name: array for name, array in arrays.items() if array is not None})
    error_message = run_cli_expecting_error("evaluate", "--features", tmp_path / "f.npz")
    assert message in error_message
    assert "f.npz" in error_message


def create_clustered_arrays(seed, camera_count=3):
    """Return features-file arrays with an offset per identity and per (identity, camera), and no tied similarities."""
    rng = np.random.default_rng(seed)
    ids = np.repeat(np.arange(246, 256), 2 * camera_count)
    camera_ids = np.tile(np.repeat(np.arange(camera_count), 2), 10)
    vectors = rng.normal(size=(256, 16))[ids] + rng.normal(size=(256, camera_count, 16))[ids, camera_ids]
    columns = {"features": vectors + 0.3 * rng.normal(size=vectors.shape), "ids": ids, "cameras": camera_ids}
    return {
        f"{split}_{name}": array[offset::2]
        for offset, split in enumerate(("query", "gallery"))
        for name, array in columns.items()
    }


def evaluate_arrays(arrays, directory):
    np.savez(directory / "scored.npz", **arrays)
    return reid_dist.evaluate(features=directory / "scored.npz")


@pytest.mark.parametrize(
    ("column", "query_dtype", "gallery_dtype"),
    [("ids", "u1", "u1"), ("ids", "u8", "f2"), ("ids", "S", "U"), ("cameras", "S", "U"), ("cameras", "f4", "i1")],
)
def test_scores_are_independent_of_label_dtype(tmp_path, column, query_dtype, gallery_dtype):
    original = create_clustered_arrays(0)
    converted = {
        f"{split}_{column}": original[f"{split}_{column}"].astype(dtype)
        for split, dtype in (("query", query_dtype), ("gallery", gallery_dtype))
    }
    assert evaluate_arrays(original | converted, tmp_path) == evaluate_arrays(original, tmp_path)


@pytest.mark.parametrize("scale", [1e-300, 1e-42, 1e-25, 1e25])
def test_scores_are_independent_of_feature_norm(tmp_path, scale):
    original = create_clustered_arrays(0)
    row_scales = np.resize([scale, 1], (30, 1))
    scaled = {name: array * row_scales for name, array in original.items() if name.endswith("features")}
    assert evaluate_arrays(original | scaled, tmp_path) == pytest.approx(evaluate_arrays(original, tmp_path))


@pytest.mark.parametrize("positive_index", [0, 400, 802])
def test_equal_gallery_rows_tie_in_gallery_order(tmp_path, positive_index):
    rng = np.random.default_rng(0)
    query = {
        "query_features": rng.normal(size=(21, 512)),
        "query_ids": np.full(21, positive_index),
        "query_cameras": np.zeros(21),
    }
    gallery = {
        "gallery_features": np.tile(rng.normal(size=512), (803, 1)),
        "gallery_ids": np.arange(803),
        "gallery_cameras": np.ones(803),
    }
    assert evaluate_arrays(query | gallery, tmp_path)["mAP"] == pytest.approx(100 / (positive_index + 1))


@given(st.integers(0, 999), st.data())
@pytest.mark.slow
def test_scores_are_permutation_invariant_and_never_increase_with_a_distractor(tmp_path_factory, seed, data):
    directory = tmp_path_factory.getbasetemp()
    original = create_clustered_arrays(seed)
    rng = np.random.default_rng(seed)
    expected = evaluate_arrays(original, directory)
    permuted = dict(original)
    for column in "ids", "cameras":
        label_map = rng.permutation(256)
        dtype = data.draw(st.sampled_from(["u1", "f8", "U", "S"]))
        permuted |= {name: label_map[array].astype(dtype) for name, array in original.items() if name.endswith(column)}
    for split in "query", "gallery":
        order = rng.permutation(30)
        permuted |= {name: array[order] for name, array in permuted.items() if name.startswith(split)}
    assert evaluate_arrays(permuted, directory) == pytest.approx(expected)

    index = data.draw(st.integers(0, 30))
    source_key = data.draw(st.sampled_from(["query_features", "gallery_features"]))
    distractor = {"features": original[source_key][seed % 30], "ids": 0, "cameras": data.draw(st.integers(0, 3))}
    extended = {
        f"gallery_{name}": np.insert(original[f"gallery_{name}"], index, value, 0) for name, value in distractor.items()
    }
    scores = evaluate_arrays(original | extended, directory)
    assert scores.pop("protocol") == expected["protocol"]
    assert all(score <= expected[name] + 1e-9 for name, score in scores.items())


def test_false_match_rate_requires_enough_negative_pairs(tmp_path, run_cli_expecting_error):
    np.savez(tmp_path / "f.npz", **create_clustered_arrays(0))
    assert reid_dist.evaluate(features=tmp_path / "f.npz", false_match_rate=1 / 810)["false_match_rate"] == 1 / 810
    command = "evaluate", "--features", tmp_path / "f.npz", "--false-match-rate"
    error_message = run_cli_expecting_error(*command, 0.001)
    assert "requires 1,000 negative pairs (different identities), but the data has 810" in error_message
    assert "must be in (0, 1)" in run_cli_expecting_error(*command, 0)
