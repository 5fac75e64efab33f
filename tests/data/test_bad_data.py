"""Invalid data is rejected before training starts, with an error message that names the cause and the file."""

import json
import shutil

import pytest
from PIL import Image

import reid_dist


@pytest.fixture
def train_expecting_error(tiny_recipe, tmp_path, run_cli_expecting_error):
    def run_train(root, *options):
        error_message = run_cli_expecting_error(
            "train", "--config", tiny_recipe, "--data.root", root, "--out", tmp_path / "run", *options
        )
        assert not (tmp_path / "run").exists()
        return error_message

    return run_train


def test_inspect_accepts_market_junk_images_and_metadata_files(dataset_copy, run_cli):
    gallery = dataset_copy / "bounding_box_test"
    first_path = min(gallery.iterdir())
    for name in "-1_c1s1_000401_03.jpg", "0000_c2s1_000151_01.jpg.jpg":
        Image.effect_noise((64, 128), 40).save(gallery / name, "JPEG")
    for name in "Thumbs.db", ".DS_Store", f"._{first_path.name}":
        (gallery / name).write_bytes(b"\0")
    first_path.rename(first_path.with_suffix(".JPG"))
    counts = json.loads(run_cli("inspect", dataset_copy, "--json")[1])
    assert counts["train"] == {"images": 72, "identities": 12, "cameras": 3}
    assert counts["query"] == {"images": 36, "identities": 12, "cameras": 3}
    assert counts["gallery"] == {"images": 37, "identities": 13, "cameras": 3}
    assert reid_dist.inspect(dataset_copy.parent) == counts


def test_missing_or_empty_dataset_directory_is_rejected(tmp_path, train_expecting_error):
    assert str(tmp_path / "missing") in train_expecting_error(tmp_path / "missing")
    (tmp_path / "empty").mkdir()
    assert "no supported layout" in train_expecting_error(tmp_path / "empty")


@pytest.mark.parametrize("directory_name", ["bounding_box_train", "query", "bounding_box_test"])
def test_empty_split_is_rejected_and_only_query_is_optional(dataset_copy, train_expecting_error, directory_name):
    shutil.rmtree(dataset_copy / directory_name)
    if directory_name == "query":
        assert reid_dist.inspect(dataset_copy)["query"]["images"] == 36  # selected from the gallery
    else:
        assert f"is missing: there is no directory {dataset_copy / directory_name}" in train_expecting_error(
            dataset_copy
        )
    (dataset_copy / directory_name).mkdir()
    assert f"is empty: there are no images in directory {dataset_copy / directory_name}" in train_expecting_error(
        dataset_copy
    )


def test_one_error_lists_all_corrupt_images(dataset_copy, train_expecting_error):
    truncated_path, empty_path, html_path = (
        min((dataset_copy / name).iterdir()) for name in ("bounding_box_train", "query", "bounding_box_test")
    )
    truncated_path.write_bytes(truncated_path.read_bytes()[:900])
    empty_path.write_bytes(b"")
    html_path.write_text("<html>")
    (link_path := truncated_path.with_name("0001_c1s9_000000_00.jpg")).symlink_to("missing.jpg")
    error_message = train_expecting_error(dataset_copy)
    assert f"{truncated_path}: the file is corrupt" in error_message
    assert f"{empty_path}: the file is empty" in error_message
    assert f"{html_path}: the file is not a JPEG" in error_message
    assert f"{link_path}: No such" in error_message


def test_file_name_without_labels_is_rejected(dataset_copy, train_expecting_error):
    (dataset_copy / "query" / "unlabelled.jpg").touch()
    assert "unlabelled.jpg" in train_expecting_error(dataset_copy)


def test_fewer_identities_than_a_batch_requires_are_rejected(data, train_expecting_error):
    error_message = train_expecting_error(data, "--train.batch_size", 64)
    assert "requires 16 identities" in error_message
    assert f"{data} has 12" in error_message


def test_query_set_without_any_positive_is_rejected(dataset_copy, train_expecting_error):
    for path in [*(dataset_copy / "query").iterdir()]:
        path.rename(path.with_name(f"9{path.name}"))
    error_message = train_expecting_error(dataset_copy)
    assert "No query has a match" in error_message
    assert str(dataset_copy / "query") in error_message


def test_training_duplicate_of_a_test_image_is_rejected(dataset_copy, train_expecting_error, run_cli):
    original_path = min((dataset_copy / "bounding_box_test").iterdir())
    copy_path = shutil.copy(original_path, dataset_copy / "bounding_box_train/0001_c1s7_000000_00.jpg")
    assert f"{original_path} = {copy_path}" in train_expecting_error(dataset_copy)
    status, stdout, stderr = run_cli("inspect", dataset_copy, "--json")
    assert (status, json.loads(stdout)["train"]["images"]) == (2, 73)
    assert f"{original_path} = {copy_path}" in stderr


def test_singleton_identity_and_unmatched_query_only_warn(dataset_copy, tiny_recipe, tmp_path, run_cli, caplog):
    for name in "bounding_box_train/0077_c1s1_000009_00.jpg", "query/0099_c1s1_000009_00.jpg":
        Image.effect_noise((64, 128), 40).save(dataset_copy / name)
    status, stdout, _ = run_cli("inspect", dataset_copy)
    assert status == 0
    result = reid_dist.train(tiny_recipe, data=dataset_copy, out=tmp_path / "run", train={"max_steps": 1})
    assert result["queries_skipped"] == 1
    for output in stdout, caplog.text:
        assert "have a single image (1):\n  77" in output
        assert f"have no match, and are not scored (1):\n  {dataset_copy}/query/0099" in output


def test_duplicate_training_image_with_another_identity_only_warns(dataset_copy):
    original_path = min((dataset_copy / "bounding_box_train").iterdir())
    copy_path = shutil.copy(original_path, original_path.with_name("0002_c1s7_000000_00.jpg"))
    (problem,) = reid_dist.inspect(dataset_copy)["problems"]
    assert (problem["fatal"], problem["items"]) == (False, [f"{original_path} = {copy_path}"])


def test_image_above_the_pixel_limit_is_rejected_before_decoding(dataset_copy, train_expecting_error):
    Image.new("1", (9000, 9000)).save(path := dataset_copy / "query/0013_c1s2_000000_00.png")
    path.write_bytes(path.read_bytes()[:100])
    assert f"{path}: the image has more than 80,000,000 pixels" in train_expecting_error(dataset_copy)
