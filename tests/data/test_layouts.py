"""Tests dataset layout detection, and training and evaluation on each layout."""

import json
import shutil

import pytest
from PIL import Image
from support import REID_DIST, assert_same_run, copy_to_identity_directories, read_losses, read_result

import reid_dist
from reid_dist import UserError
from reid_dist.data.datasets.layouts import read_dataset_index
from reid_dist.data.synthetic import draw_dataset
from reid_dist.models.model_file import load_model


def create_empty_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def read_labels(root):
    splits = read_dataset_index(root).splits
    return {
        name: list(zip(images.identities.tolist(), images.cameras.tolist(), strict=True))
        for name, images in splits.items()
    }


MARKET_DIRECTORIES = ("bounding_box_train", "query", "bounding_box_test")


@pytest.mark.parametrize(
    ("parent", "directories", "name"),
    [
        ("Market-1501-v15.09.15", MARKET_DIRECTORIES, "0005_c2s1_000451_03.jpg"),
        ("dukemtmc-reid/DukeMTMC-reID", MARKET_DIRECTORIES, "0005_c2_f0046985.jpg"),
        ("cuhk03-np/detected", MARKET_DIRECTORIES, "0005_c2_6.png"),
        ("VeRi", ("image_train", "image_query", "image_test"), "0005_c002_00016450_0.jpg"),
    ],
)
def test_published_layouts_are_detected_from_a_parent_directory(tmp_path, parent, directories, name):
    create_empty_files(
        tmp_path / parent, *(f"{directory}/{name}" for directory in directories), "readme.txt", "gt_bbox/0001_c1.jpg"
    )
    assert (
        read_labels(tmp_path)
        == read_labels(tmp_path / parent)
        == {split: [(5, 2)] for split in ("train", "query", "gallery")}
    )


def test_directory_with_both_cuhk03_variants_is_rejected(tmp_path):
    create_empty_files(
        tmp_path, "detected/bounding_box_train/0001_c1_1.png", "labeled/bounding_box_train/0001_c1_1.png"
    )
    with pytest.raises(UserError, match=r"several datasets.*\n.*detected\n.*labeled"):
        read_dataset_index(tmp_path)


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("mask_train_v2", "mask_test_v2")])
def test_msmt17_is_read_from_its_list_files(tmp_path, train, test):
    name = "0000/0000_008_14_0303morning_0019_2.jpg"
    create_empty_files(tmp_path / "MSMT17", f"{train}/{name}", f"{test}/{name}")
    for split in "train", "val", "query", "gallery":
        (tmp_path / f"MSMT17/list_{split}.txt").write_text(f"{name} 0\n")
    assert read_labels(tmp_path) == {
        "train": [(f"{train}/0", 14)],
        "query": [(f"{test}/0", 14)],
        "gallery": [(f"{test}/0", 14)],
    }
    assert read_dataset_index(tmp_path).splits["query"].paths[0] == f"{tmp_path}/MSMT17/{test}/{name}"


def test_identity_directories_are_read_and_skipped_files_are_listed(tmp_path):
    create_empty_files(
        tmp_path / "export/crops",
        "Zoë/a.JPG",
        "Zoë/track 2/b.webp",
        "-1/c.png",
        "-1/._c.png",
        ".git/d.jpg",
        "-1/phone.HEIC",
        "e.jpg",
    )
    (tmp_path / "export/crops/Zoë/cycle").symlink_to(".")
    assert read_labels(tmp_path) == {"all": [("-1", ""), ("Zoë", ""), ("Zoë", "")]}
    unlabelled_note, unsupported_note = read_dataset_index(tmp_path).notes
    assert "outside the identity directories, and are skipped (1)" in unlabelled_note
    assert "phone.HEIC" in unsupported_note


def test_identity_directories_within_split_directories_keep_market_cameras(tmp_path):
    create_empty_files(
        tmp_path, "Train/7/0007_c3s1.jpg", "query/8/0008_c1s1.jpg", "test/8/0008_c2s1.jpg", "test/-1/-1_c2s1.jpg"
    )
    assert read_labels(tmp_path) == {"train": [("7", "3")], "query": [("8", "1")], "gallery": [("8", "2")]}


def test_market_layout_reads_all_formats_recursively_and_lists_skipped_files(dataset_copy, finished_run):
    expected = reid_dist.evaluate(finished_run, dataset_copy)
    for path, suffix in zip(
        sorted((dataset_copy / "query").iterdir()), [".tif", ".ppm", ".TIFF", ".bmp"], strict=False
    ):
        Image.open(path).save(path.with_suffix(suffix))
        path.unlink()
    for directory in MARKET_DIRECTORIES:
        (dataset_copy / directory / "camera 2").mkdir()
        for path in [*(dataset_copy / directory).glob("*_c2s*.jpg")]:
            path.rename(dataset_copy / directory / "camera 2" / path.with_suffix(".jfif").name)
    create_empty_files(dataset_copy, "query/0013_c1s1.heic", "query/0013_c1s1.jpg.part", "query/Thumbs.db")
    assert reid_dist.evaluate(finished_run, dataset_copy) == pytest.approx(expected)
    note, *_ = reid_dist.inspect(dataset_copy)["notes"]
    assert note.endswith(f"(2):\n  {dataset_copy}/query/0013_c1s1.heic\n  {dataset_copy}/query/0013_c1s1.jpg.part")


@pytest.mark.parametrize("name", ["Val", "Test", "Train"])
def test_identity_named_like_a_split_is_not_read_as_a_split(tmp_path, name):
    create_empty_files(tmp_path, *(f"{identity}/day {day}/a.jpg" for identity in (name, "Ann", "Bo") for day in (1, 2)))
    with pytest.raises(UserError, match=r"is ambiguous.*\n.*'{identity}/\*/\*.jpg'"):
        read_dataset_index(tmp_path)


def test_val_directory_is_split_into_query_and_gallery(data, tmp_path):
    copy_to_identity_directories((data / "bounding_box_train").iterdir(), tmp_path / "train")
    copy_to_identity_directories((data / "bounding_box_test").iterdir(), tmp_path / "val")
    inspection = reid_dist.inspect(tmp_path)
    assert [inspection[split]["images"] for split in ("train", "query", "gallery")] == [72, 36, 36]
    assert inspection["problems"] == []


@pytest.mark.slow
def test_unsplit_dataset_is_split_by_seed_and_the_split_is_reusable(data, tiny_recipe, tmp_path, caplog):
    root = copy_to_identity_directories((data / "bounding_box_train").iterdir(), tmp_path / "dataset")
    result = reid_dist.train(tiny_recipe, data=root, out=tmp_path / "run", seed=3)
    assert "held out by split seed 0" in caplog.text
    assert "camera-free" in caplog.text
    assert (result["queries"], result["queries_skipped"]) == (8, 0)

    saved_labels = read_labels(tmp_path / "run/split.csv")
    assert (len(saved_labels["train"]), len(saved_labels["gallery"])) == (60, 12)
    assert not set(saved_labels["train"]) & set(saved_labels["gallery"])
    for source in root, tmp_path / "run/split.csv":
        assert reid_dist.evaluate(tmp_path / "run", source, device="cpu").items() <= result.items()
    reid_dist.train(tiny_recipe, data=tmp_path / "run/split.csv", out=tmp_path / "from manifest", seed=3)
    assert_same_run(tmp_path / "run", tmp_path / "from manifest")
    reid_dist.train(tiny_recipe, data=root, out=tmp_path / "seed 4", seed=4, train={"max_steps": 1})
    assert read_labels(tmp_path / "seed 4/split.csv") == saved_labels
    reid_dist.train(
        tiny_recipe, data=root, out=tmp_path / "split seed 4", train={"max_steps": 1}, **{"data.split_seed": 4}
    )
    assert set(read_labels(tmp_path / "split seed 4/split.csv")["gallery"]) != set(saved_labels["gallery"])


@pytest.mark.parametrize("camera", ["", "door"])
def test_camera_free_query_ignores_only_its_duplicate(data, finished_run, tmp_path, camera):
    """The query's duplicate is ignored, so its only positive has rank 1 (mAP 100) or rank 2 (mAP 50)."""
    query_path, *other_paths = sorted((data / "query").iterdir())[:3]
    rows = [
        (query_path, "a", "query"),
        (shutil.copy(query_path, tmp_path), "a", "gallery"),
        (other_paths[0], "b", "gallery"),
        (other_paths[1], "a", "gallery"),
    ]
    (tmp_path / "m.csv").write_text(
        "path,identity,split,camera\n"
        + "".join(f"{path},{identity},{split},{camera}\n" for path, identity, split in rows)
    )
    embeddings = reid_dist.load(finished_run, device="cpu").embed([query_path, *other_paths])
    expected = 100 if embeddings[0] @ embeddings[2] > embeddings[0] @ embeddings[1] else 50
    assert reid_dist.evaluate(finished_run, tmp_path / "m.csv", device="cpu")["mAP"] == expected


def test_extra_dataset_identities_do_not_collide(data, tiny_recipe, tmp_path, caplog):
    draw_dataset(tmp_path / "second", identities=14, cameras=2, shots=2, seed=1)
    reid_dist.train(tiny_recipe, out=tmp_path / "run", data={"extra": [tmp_path / "second"]}, train={"max_steps": 1})
    assert "128 images of 26 identities" in caplog.text
    assert "in both training and test" not in caplog.text
    assert read_result(tmp_path / "run")["queries"] == 36


def test_fine_tuning_logs_the_weights_that_are_not_loaded(
    finished_run, data, tiny_recipe, tmp_path, caplog, run_cli_expecting_error
):
    root = copy_to_identity_directories((data / "bounding_box_test").iterdir(), tmp_path / "dataset")
    model = {"pretrained": finished_run, "width": 16}
    reid_dist.train(tiny_recipe, data=root, out=tmp_path / "run", model=model, train={"max_steps": 1, "lr": 1e-12})
    parent_network, child_network = (load_model(run).network for run in (finished_run, tmp_path / "run"))
    assert (parent_network.stage2[0].conv1.weight - child_network.stage2[0].conv1.weight).abs().max() < 1e-9
    log_message = caplog.text.split("not loaded:")[1]
    assert "The classifiers are new, since the identities differ" in log_message
    assert "branches.residual.reduction.linear.weight: randomly initialized" in log_message
    assert "stage2" not in log_message
    options = "--model.pretrained", finished_run / "model.safetensors", "--model.backbone", "resnet18"
    assert "set model.backbone=test_resnet, not resnet18" in run_cli_expecting_error(
        "train", "--config", tiny_recipe, "--out", tmp_path / "other", *options
    )


@pytest.mark.slow
def test_classification_accuracy_exceeds_chance_and_matches_classify(data, tiny_recipe, tmp_path, run_cli):
    copy_to_identity_directories((data / "bounding_box_test").iterdir(), tmp_path / "data/train")
    copy_to_identity_directories((data / "query").iterdir(), tmp_path / "data/test")
    settings = {
        "task": "classification",
        "data": tmp_path / "data",
        "model.name": "gabor_resnet",
        "model.pretrained": False,
    }
    train_settings = {"epochs": 60, "lr": 5e-3, "batch_size": 18, "drop_epochs": [50]}
    result = reid_dist.train(tiny_recipe, out=tmp_path / "run", train=train_settings, report="full", **settings)
    assert result["top1"] > 40  # chance accuracy is 8%
    assert len(read_losses(tmp_path / "run")) == 120
    paths = sorted((tmp_path / "data/test").rglob("*.jpg"))
    predicted = reid_dist.load(tmp_path / "run", device="cpu").classify(paths)
    correct_count = sum(path.parent.name == name for path, name in zip(paths, predicted, strict=True))
    _, stdout, _ = run_cli(
        "evaluate", "--model", tmp_path / "run", "--data", tmp_path / "data", "--json", "--device", "cpu"
    )
    assert json.loads(stdout) == pytest.approx({"top1": 100 * correct_count / 36, "images": 36})
    assert "Top-1" in (tmp_path / "run/report.html").read_text()


@pytest.mark.slow
def test_inspect_exits_cleanly_on_a_broken_pipe(data, processes):
    job = processes.run("bash", "-c", '"$@" | true; exit "${PIPESTATUS[0]}"', "-", *REID_DIST, "inspect", data)
    assert "Error" not in job.read_stderr()
