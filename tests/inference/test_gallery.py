"""Test `Gallery` and the embedding of bounding boxes in a frame."""

import copy
import enum
import functools
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import reid_dist
from reid_dist import Gallery, UserError
from reid_dist.retrieval import similarity


@pytest.fixture(scope="module")
def model(finished_run):
    return reid_dist.load(finished_run, device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def paths(data):
    return sorted((data / "query").iterdir())[:6]


@pytest.fixture(scope="module")
def frame_and_boxes(paths):
    """Return a frame that contains three non-overlapping crops, and their bounding boxes."""
    frame = np.zeros((200, 300, 3), np.uint8)
    boxes = np.array([[10 + 90 * index, 20 * index, 74 + 90 * index, 128 + 20 * index] for index in range(3)])
    for path, (left, top, right, bottom) in zip(paths, boxes, strict=False):
        frame[top:bottom, left:right] = np.asarray(Image.open(path))
    return frame, boxes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_box_features_match_crop_features(finished_run, model, paths, frame_and_boxes, device):
    frame, boxes = frame_and_boxes
    expected = model.embed(paths[:3])
    embed = reid_dist.load(finished_run, device=device, precision="fp32").embed
    detections = torch.tensor(np.column_stack([boxes + 0.3, [0.9] * 3, [0] * 3]))  # with a score and a class
    for actual in (
        embed(frame, boxes, color="RGB"),
        *(embed(np.insert(frame[..., ::-1], 3, padding, axis=2), boxes, color="BGR") for padding in (0, 255)),
        embed(frame[..., ::-1], boxes.tolist(), color="BGR"),
        embed(Image.fromarray(frame), detections),
        embed(torch.from_numpy(frame).permute(2, 0, 1), boxes),
    ):
        assert (actual * expected).sum(1).min() > 0.9999
    assert (embed(frame, boxes, color="BGR") * expected).sum(1).min() < 0.999
    assert embed(frame, [], color="RGB").shape == (0, model.dimensions)


def test_box_is_clipped_to_frame_bounds(model, frame_and_boxes):
    np.testing.assert_array_equal(
        *(model.embed(frame_and_boxes[0], [box], color="RGB") for box in ([-9, -9, 50, 999], [0, 0, 50, 200]))
    )


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[100, 20, 64, 128]], "Box 0.*read as x1, y1, x2, y2, is empty"),
        ([[0, 0, 9, 9], [400, 0, 450, 99]], "Box 1"),
        ([[0.1, 0.1, 0.9, 0.9]], "normalized coordinates"),
        ([[0.1, 0.1, 0.6, 0.9], [0.4, -0.02, 0.9, 1.003]], "normalized coordinates"),
        ([[0, 0, 64, 128], [0.1, 0.1, 0.9, 1.2]], "Box 1.*normalized coordinates"),
        ([[0, 0, np.nan, 9]], "finite"),
        ([[1, 2, 3]], "x1, y1, x2, y2"),
    ],
)
def test_invalid_box_is_rejected(model, frame_and_boxes, boxes, message):
    with pytest.raises(UserError, match=message):
        model.embed(frame_and_boxes[0], boxes, color="RGB")


def test_numpy_frame_requires_color(model, frame_and_boxes):
    frame, boxes = frame_and_boxes
    gallery = Gallery(model)
    for function in model.embed, gallery.add, gallery.search:
        with pytest.raises(UserError, match='color="BGR"'):
            function(frame, boxes=boxes)
    assert len(model.embed(frame[..., 0], boxes)) == len(boxes)  # grayscale has no channel order


def test_ambiguous_fourth_channel_is_rejected(model, frame_and_boxes):
    frame, boxes = frame_and_boxes
    with pytest.raises(UserError, match=r"fourth channel.*not constant"):
        model.embed(np.dstack([frame, frame[..., 0]]), boxes, color="RGB")
    with pytest.raises(UserError, match=r"alpha channel.*0 everywhere"):
        model.embed(Image.fromarray(np.insert(frame, 3, 0, axis=2)), boxes)


def test_add_search_and_remove(model, paths, frame_and_boxes):
    gallery = Gallery(model)
    assert gallery.search(paths[:2]) == [[], []]
    gallery.add(paths[3:5], "visitor")
    gallery.add(frame_and_boxes[0][..., ::-1], np.array([7.0, 8.0, 9.0]), boxes=frame_and_boxes[1], color="BGR")
    gallery.add_features(5 * model.embed(paths[5]))
    top_matches = [matches[0] for matches in gallery.search(paths, top=2)]
    assert [match["identity"] for match in top_matches] == [7, 8, 9, "visitor", "visitor", None]
    assert [match["similarity"] for match in top_matches] == pytest.approx([1] * 6, abs=1e-4)
    assert [len(matches) for matches in gallery.search(paths, threshold=0.9999)] == [1] * 6

    assert (gallery.remove([8, "absent"]), gallery.remove(paths=paths[3]), gallery.remove(indices=[3])) == (1, 1, 1)
    assert gallery.identities == ["visitor", 7, 9]
    assert [len(matches) for matches in gallery.search(paths, threshold=0.9999)] == [1, 0, 1, 0, 1, 0]


def create_gallery(model, identities):
    """Create a gallery whose features are the standard basis vectors, in order."""
    (gallery := Gallery(model)).add_features(np.eye(len(identities), model.dimensions), list(identities))
    return gallery


@given(st.lists(st.integers(-6, 5)), st.sampled_from([list, iter, np.array, torch.tensor]), st.booleans())
def test_remove_accepts_indices_and_masks(model, indices, container, as_mask):
    gallery = create_gallery(model, range(6))
    mask = [index in indices or index - 6 in indices for index in range(6)]
    assert gallery.remove(indices=container(mask if as_mask else indices)) == sum(mask)
    assert gallery.identities == gallery.features.argmax(1).tolist() == [index for index in range(6) if not mask[index]]


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"indices": [0, 3]}, "for 3 entries"),
        ({"indices": [-4]}, "for 3 entries"),
        ({"indices": [True, False]}, "for 3 entries"),
        ({"indices": [0.5]}, "must be integers"),
        ({"identities": np.array([False, False, True])}, "not False"),
        ({"identities": b"\x01"}, "must be a string, an integer or None"),
        ({"identities": 1, "paths": [""]}, "must be file paths"),
    ],
    ids=str,
)
def test_invalid_selection_removes_nothing(model, selection, message):
    gallery = create_gallery(model, range(3))
    with pytest.raises(UserError, match=message):
        gallery.remove(**selection)
    assert gallery.identities == [0, 1, 2]


def test_remove_matches_relative_and_absolute_paths(model, paths, monkeypatch):
    monkeypatch.chdir(paths[0].parent)
    (gallery := Gallery(model)).add([paths[0], paths[1].name, paths[2]], range(3))
    assert gallery.remove(paths=[Path("..", "query", paths[0].name), paths[1]]) == 2
    assert gallery.identities == [2]


def test_concurrent_operations_keep_features_with_their_identities(model, tmp_path, request):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)
    gallery = Gallery(model)
    basis = np.eye(model.dimensions)

    def update_gallery(identity):
        for step in range(100):
            gallery.add_features(basis[[identity, identity + 4]], [identity, identity + 4])
            assert gallery.search_features(basis[identity + 4], top=1)[0][0]["identity"] == identity + 4
            assert gallery.remove(identity + 4) == 1
            if step % 20 == 19:
                gallery.save(tmp_path / "gallery.npz")
                loaded = Gallery.load(tmp_path / "gallery.npz", model)
                assert loaded.features.argmax(1).tolist() == loaded.identities
                assert loaded.identities.count(identity) == step + 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update_gallery, range(4)))
    assert gallery.features.argmax(1).tolist() == gallery.identities
    assert len(gallery) == 400


def test_enum_identities_load_as_their_values(model, tmp_path):
    bases = [(enum.StrEnum, None, "ann"), (enum.Enum, str, "007"), (enum.IntEnum, None, 17), (enum.IntFlag, None, 4)]
    members = [base("Person", {"MEMBER": value}, type=mixin).MEMBER for base, mixin, value in bases]
    create_gallery(model, members).save(tmp_path / "gallery.npz")
    assert Gallery.load(tmp_path / "gallery.npz", model).identities == ["ann", "007", 17, 4]


@pytest.mark.parametrize("identities", [["a", "b"], [None, None]], ids=str)
def test_embed_does_not_overwrite_an_enrolled_gallery(model, paths, tmp_path, identities):
    create_gallery(model, identities).save(gallery_path := tmp_path / "gallery.npz")
    with pytest.raises(UserError, match="embed would overwrite"):
        reid_dist.embed(model, paths[0].parent, gallery_path)
    assert Gallery.load(gallery_path, model).identities == identities


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gallery_and_model_can_be_pickled_and_copied(finished_run, paths, precision):
    gallery = Gallery(reid_dist.load(finished_run, device="cpu", precision=precision))
    gallery.add(paths[:3], range(3))
    for duplicate in pickle.loads(pickle.dumps(gallery)), copy.deepcopy(gallery), copy.copy(gallery):
        assert duplicate.search(paths) == gallery.search(paths)
        duplicate.add(paths[3], 3)
        assert (duplicate.identities, gallery.identities) == ([0, 1, 2, 3], [0, 1, 2])


@pytest.mark.parametrize(
    "identities", [[1, 2, 3], ["1", "b", None], [1, "1", None], ["", 5, 2**70], [None] * 3], ids=str
)
def test_gallery_round_trips_through_save_and_load(model, paths, tmp_path, identities):
    (gallery := Gallery(model)).add(paths[:3], identities)
    gallery.save(tmp_path / "gallery.npz")
    loaded = Gallery.load(tmp_path / "gallery.npz", model)
    assert (loaded.identities, loaded.paths) == (identities, gallery.paths)
    np.testing.assert_array_equal(loaded.features, gallery.features)


def test_search_accepts_gallery_object_array_and_file(finished_run, model, paths, tmp_path, run_cli):
    (gallery := Gallery(model)).add(paths, range(6))
    gallery.save(gallery_path := tmp_path / "gallery.npz")
    expected = [match["index"] for match in gallery.search(paths[2], top=3)[0]]
    for gallery_source in gallery, gallery.features, gallery_path:
        matches = reid_dist.search(model, np.asarray(Image.open(paths[2])), gallery_source, top=3)
        assert [match["index"] for match in matches] == expected
    command = "search", "--model", finished_run, "--query", paths[2], "--gallery", gallery_path, "--json"
    matches = json.loads(run_cli(*command, "--precision", "fp32", "--threshold", 0.9999)[1])
    assert [match["identity"] for match in matches] == [2]


def test_invalid_arguments_leave_gallery_unchanged(model, paths):
    (gallery := Gallery(model)).add(paths[0], 1)
    for invalid_call, message in [
        (lambda: gallery.add(paths, [1, 2]), "2 identities for 6"),
        (lambda: gallery.add(paths[0], 1.5), "must be a string, an integer or None"),
        (lambda: gallery.add_features(np.ones((2, 5))), "64 dimensions"),
        (lambda: gallery.add_features(np.zeros(64)), "zeros"),
        (lambda: gallery.search(paths, threshold=80), "from -1 to 1"),
    ]:
        with pytest.raises(UserError, match=message):
            invalid_call()
    assert (len(gallery), gallery.identities) == (1, [1])


@given(st.integers(0, 99), st.integers(1, 4000), st.integers(1, 30), st.none() | st.floats(-1, 1))
def test_nearest_neighbors_match_stable_sort_of_all_similarities(seed, gallery_size, top, threshold):
    rng = np.random.default_rng(seed)
    unique_features = rng.standard_normal((rng.integers(1, 500), 8), np.float32)
    unique_features /= np.linalg.norm(unique_features, axis=1, keepdims=True)
    queries, gallery = (unique_features[rng.integers(len(unique_features), size=size)] for size in (3, gallery_size))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(similarity, "_SEARCH_BLOCK_VALUES", 1)
        actual = similarity.find_nearest_neighbors(queries, gallery, top, threshold)
    for query, matches in zip(queries, actual, strict=True):
        similarities = (gallery * query).sum(1).clip(-1, 1).tolist()
        top_rows = sorted(range(gallery_size), key=lambda row: -similarities[row])[:top]
        assert matches == [
            (row, similarities[row]) for row in top_rows if threshold is None or similarities[row] >= threshold
        ]
