"""Evaluation excludes the training images of a model and of the models that it was fine-tuned from."""

import shutil

import pytest
from PIL import Image
from support import assert_same_run, copy_to_identity_directories, read_result, skip_unless

import reid_dist
from reid_dist import UserError
from reid_dist.data.datasets.layouts import read_dataset_index
from reid_dist.errors import is_installed


@pytest.fixture(scope="module")
def unsplit_dataset(data, tmp_path_factory):
    """Return an unsplit dataset of 24 identities with 6 images each."""
    return copy_to_identity_directories(data.glob("*/*.jpg"), tmp_path_factory.mktemp("unsplit"), rename=str)


@pytest.fixture(scope="module")
def train_model(tiny_recipe, unsplit_dataset):
    def run_training(run_directory, **settings):
        defaults = {"data.root": unsplit_dataset, "model.name": "baseline", "train.max_steps": 2}
        return reid_dist.train(tiny_recipe, out=run_directory, **defaults | settings)

    return run_training


@pytest.fixture(scope="module")
def parent_run(train_model, tmp_path_factory):
    train_model(run_directory := tmp_path_factory.mktemp("parent"), **{"data.split_seed": 5})
    return run_directory


def read_test_identities(run):
    return set(read_dataset_index(run / "split.csv").splits["gallery"].identities)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{"seed": 1}, {"data.split_seed": 1}, {"data.test_share": 0.5}], ids=str)
def test_fine_tuning_holds_out_only_unseen_identities(train_model, parent_run, tmp_path, overrides):
    train_model(tmp_path, **{"model.pretrained": parent_run / "model.safetensors"} | overrides)
    assert read_test_identities(tmp_path) == read_test_identities(parent_run)


def test_fine_tuning_without_enough_unseen_identities_is_rejected(train_model, parent_run, tmp_path):
    with pytest.raises(UserError, match="identities that the model has not trained on"):
        train_model(tmp_path, **{"model.pretrained": parent_run, "data.validation": 0.2})


@pytest.mark.slow
def test_training_history_persists_across_fine_tuning_and_resuming(
    train_model, parent_run, unsplit_dataset, data, tmp_path
):
    noise_dataset = tmp_path / "noise"
    for index in range(24):
        (noise_dataset / str(index // 3)).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((16, 32), 40).save(noise_dataset / f"{index // 3}/{index}.png")
    settings = {"model.pretrained": shutil.copytree(parent_run, tmp_path / "parent"), "data.root": noise_dataset}
    train_model(tmp_path / "uninterrupted", **settings)
    train_model(tmp_path / "child", **settings | {"train.max_steps": 1})
    shutil.rmtree(tmp_path / "parent")
    train_model(tmp_path / "child", **settings)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "child")
    train_model(tmp_path / "grandchild", **settings | {"model.pretrained": tmp_path / "child"})
    assert (
        reid_dist.evaluate(tmp_path / "grandchild", unsplit_dataset)["queries"]
        == read_result(parent_run)["queries"]
        == 15
    )
    with pytest.raises(UserError, match="fine-tuned from, trained on these images"):
        reid_dist.evaluate(tmp_path / "grandchild", data)
    with pytest.raises(UserError, match="fine-tuned from, trained on these images"):
        train_model(tmp_path / "presplit", **{"model.pretrained": tmp_path / "child", "data.root": data})


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_renamed_or_converted_training_images_are_detected(parent_run, unsplit_dataset, tmp_path, suffix):
    for index, identity_directory in enumerate(sorted(unsplit_dataset.iterdir())):
        (directory := tmp_path / f"renamed {index:02}").mkdir()
        for path in identity_directory.iterdir():
            shutil.copy(path, directory) if suffix == ".jpg" else Image.open(path).save(directory / f"{path.stem}.png")
        if identity_directory.name not in read_test_identities(
            parent_run
        ):  # a new image of a training identity is also excluded
            Image.effect_noise((64, 128), 40).save(directory / f"{identity_directory.name[-4:]}_c1s1_new.jpg")
    assert reid_dist.evaluate(parent_run, tmp_path).items() <= read_result(parent_run).items()


def test_evaluate_includes_all_unseen_identities(train_model, data, tmp_path):
    dataset_directory = copy_to_identity_directories(
        (data / "bounding_box_train").iterdir(), tmp_path / "train", rename=str
    )
    unseen_dataset = copy_to_identity_directories((data / "query").iterdir(), tmp_path / "unseen", rename=str)
    for test_fraction in 0, 0.2:
        train_model(
            run := tmp_path / f"fraction {test_fraction}",
            **{"data.root": dataset_directory, "data.test_share": test_fraction},
        )
        assert reid_dist.evaluate(run, unseen_dataset)["queries"] == 36
    with pytest.raises(UserError, match=r"has not trained on.* has 0"):
        reid_dist.evaluate(tmp_path / "fraction 0", dataset_directory)


def test_classifier_is_scored_on_unseen_images_of_its_training_classes(train_model, unsplit_dataset, tmp_path):
    dataset_directory = shutil.copytree(unsplit_dataset, tmp_path / "classes")
    result = train_model(tmp_path / "run", task="classification", **{"data.root": dataset_directory})
    shutil.move(read_dataset_index(tmp_path / "run/split.csv").splits["train"].paths[0], tmp_path)
    expected = {"top1": result["top1"], "images": 29, "training_data_unknown": True}  # initialized from a weights file
    assert reid_dist.evaluate(tmp_path / "run", dataset_directory) == expected
    for directory in list(dataset_directory.iterdir()):
        directory.rename(dataset_directory / directory.name.upper())
    with pytest.raises(UserError, match="classes have no training images"):
        reid_dist.evaluate(tmp_path / "run", dataset_directory)


def test_validation_image_with_a_duplicate_in_training_is_rejected(train_model, unsplit_dataset, tmp_path):
    dataset_directory = shutil.copytree(unsplit_dataset, tmp_path / "unsplit")
    for directory in dataset_directory.iterdir():
        shutil.copy(
            min((unsplit_dataset / "person 0001").iterdir()), directory / f"{directory.name[-4:]}_c1s1_copy.jpg"
        )
    with pytest.raises(UserError, match=r"With data.validation.* also in training"):
        train_model(tmp_path / "run", **{"data.root": dataset_directory, "data.test_share": 0, "data.validation": 0.2})


@pytest.mark.slow
def test_export_keeps_the_split_of_its_run_and_warns(parent_run, data, unsplit_dataset, tmp_path, caplog):
    skip_unless(is_installed("onnxruntime"), "the onnx extra")
    reid_dist.export(parent_run, tmp_path / "model.onnx")
    caplog.clear()
    scores = reid_dist.evaluate(tmp_path / "model.onnx", unsplit_dataset)
    assert scores["queries"] == read_result(parent_run)["queries"] == 15
    assert scores["mAP"] == pytest.approx(read_result(parent_run)["mAP"], abs=0.1)
    assert scores["training_data_unknown"]
    assert "is unknown" in caplog.text
    assert reid_dist.evaluate(tmp_path / "model.onnx", data / "query")["queries"] == 36  # another dataset is not split
