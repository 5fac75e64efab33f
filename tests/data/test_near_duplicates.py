"""Recompressed and resized training images are detected, and featureless images are ignored."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from support import read_result

import reid_dist
from reid_dist import UserError
from reid_dist.data.datasets.dataset_index import create_image_set
from reid_dist.data.datasets.leak_detection import compute_trained_mask, extend_history
from reid_dist.data.datasets.perceptual_hash import HASH_BYTES, create_thumbnail, find_near_duplicates, hash_thumbnails
from reid_dist.data.datasets.scan import scan_images
from reid_dist.storage.training_history import NO_HISTORY


def save_copies(paths, output_directory, size=(64, 128), quality=75):
    output_directory.mkdir(exist_ok=True)
    for path in paths:
        Image.open(path).resize(size).save(output_directory / path.name, quality=quality)
    return output_directory


def hash_images(images):
    return hash_thumbnails([create_thumbnail(image) for image in images])


@pytest.mark.parametrize(
    ("size", "quality"), [((64, 128), 95), ((64, 128), 75), ((128, 256), 75), ((32, 64), 75), ((256, 128), 75)], ids=str
)
def test_modified_training_images_are_not_scored(finished_run, data, tmp_path, size, quality):
    save_copies((data / "bounding_box_train").iterdir(), tmp_path, size, quality)
    with pytest.raises(UserError, match=r"has not trained on.* has 0"):
        reid_dist.evaluate(finished_run, tmp_path)


def test_only_new_identities_are_scored_among_resized_training_images(finished_run, data, tmp_path):
    save_copies(data.glob("*/*.jpg"), tmp_path, (32, 64))
    assert reid_dist.evaluate(finished_run, tmp_path)["queries"] == 12 * 3


def test_resized_training_image_in_the_test_split_is_rejected(dataset_copy):
    original_path = min((dataset_copy / "bounding_box_train").iterdir())
    Image.open(original_path).resize((128, 256)).save(
        copy_path := dataset_copy / "bounding_box_test/0013_c1s9_000000_00.jpg"
    )
    (problem,) = reid_dist.inspect(dataset_copy)["problems"]
    assert (problem["fatal"], problem["items"]) == (True, [f"{copy_path} = {original_path}"])


def test_black_images_in_several_splits_are_not_a_leak(tiny_recipe, dataset_copy, tmp_path):
    for name in "train/0001", "test/0013", "test/0014":
        Image.new("RGB", (64, 128)).save(dataset_copy / f"bounding_box_{name}_c1s9_000000_00.jpg")
    result = reid_dist.train(tiny_recipe, data=dataset_copy, out=tmp_path / "run", train={"max_steps": 1})
    assert reid_dist.evaluate(tmp_path / "run", dataset_copy)["queries"] == result["queries"] == 36


@pytest.mark.parametrize(
    ("task", "copy_count", "expected"),
    [("reid", 1, 0), ("reid", 4, 4), ("classification", 4, 0), ("classification", 20, 20)],
)
def test_near_duplicate_threshold_is_a_fraction_of_the_images_per_label(data, tmp_path, task, copy_count, expected):
    train_paths = sorted((data / "bounding_box_train").iterdir())[:copy_count]
    test_paths = [*save_copies(train_paths, tmp_path).iterdir(), *sorted((data / "query").iterdir())[copy_count:]]
    paths_by_split = {"train": train_paths, "test": test_paths}
    splits = scan_images(
        {name: create_image_set(list(map(str, paths)), [1] * len(paths)) for name, paths in paths_by_split.items()}
    )
    assert compute_trained_mask(extend_history(NO_HISTORY, splits["train"]), splits["test"], task).sum() == expected


def test_same_shape_in_another_color_is_not_a_near_duplicate():
    images = [Image.new("RGB", (32, 64)) for _ in range(2)]
    for image, color in zip(images, ("red", "blue"), strict=True):
        ImageDraw.Draw(image).rectangle((3, 6, 25, 32), color)
    hashes = hash_images(images)
    assert find_near_duplicates(hashes, hashes[:1]).tolist() == [0, -1]


@given(st.integers(0, 999), st.integers(1, 300))
def test_search_finds_each_hash_with_three_flipped_bits(seed, count):
    rng = np.random.default_rng(seed)
    references, unrelated = rng.integers(0, 256, (2, count, HASH_BYTES), np.uint8)
    modified = references.copy()
    for _ in range(3):
        modified[np.arange(count), rng.integers(16, size=count)] ^= 1
    assert find_near_duplicates(modified, references).tolist() == list(range(count))
    assert (find_near_duplicates(unrelated, references) == -1).all()


@pytest.mark.slow
@pytest.mark.parametrize("from_weights_file", [True, False])
def test_unknown_training_data_is_reported_and_inherited(
    tiny_recipe, data, weights, tmp_path, caplog, from_weights_file
):
    settings = {"train.max_steps": 1, "model.pretrained": from_weights_file and weights}
    reid_dist.train(tiny_recipe, out=tmp_path / "parent", **settings)
    settings["model.pretrained"] = tmp_path / "parent"
    reid_dist.train(tiny_recipe, out=tmp_path / "child", **settings)
    shutil.rmtree(tmp_path / "parent")
    reid_dist.train(tiny_recipe, out=tmp_path / "child", **settings | {"train.max_steps": 2})
    model_path = shutil.copy(tmp_path / "child/model.safetensors", tmp_path)
    scores = reid_dist.evaluate(model_path, data, report=tmp_path / "page.html")
    for result in scores, read_result(tmp_path / "child"):
        assert result.get("training_data_unknown", False) is from_weights_file
    assert ("is unknown" in (tmp_path / "page.html").read_text()) is from_weights_file
    assert sum("is unknown" in message for message in caplog.messages) == 4 * from_weights_file
