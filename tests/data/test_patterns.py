"""Every directory layout is labelled correctly, or rejected with a suggested pattern that labels it correctly."""

import re
import shlex
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import copy_to_identity_directories

import reid_dist
from reid_dist import UserError
from reid_dist.cli.parser import parse_arguments
from reid_dist.data.datasets.layouts import read_dataset_index

IDENTITY_FORMATS = ["{n:04}", "person_{n:04}", "id{n}", "{name}"]
CAMERA_FORMATS = ["cam{n}", "cam_{letter}", "Camera {n}", "c{n:03}", "{location}"]
IDENTITY_NAMES = ["Ann", "Bo", "Cy", "Val", "Di", "Ed", "Flo", "Gus", "Hal", "Ivy", "Jo", "Kit"]
# Paths without the suffix. {frame} is the frame number, and {uid} is unique per file.
PATH_FORMATS = [
    *("{identity}/{uid}", "{identity}/IMG_{uid}", "{identity}/{camera}/{frame}", "{camera}/{identity}/{frame}"),
    *("{camera}/{id}_{uid}", "{id}_c{camera_id}s1_{uid}", "{id}_C{camera_id}S1_{uid}"),
    *("{camera}/{id}_c{camera_id}s1_{uid}", "{identity}/{id}_c{camera_id}s1_{uid}", "{id}_{uid}"),
    *("{id}_1_c{camera_id}_{uid}", "{id}/{id}C{camera_id}T0001F{uid}", "{identity}/day{camera_id}/{uid}"),
    *("{identity}/track{id}{camera_id}/{uid}", "group{group}/{identity}/{uid}", "images/{identity}/{uid}"),
    *("{camera}/person_{id}_{uid}", "video{group}/{local_id}/{uid}"),
]


def create_empty_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def partition_paths(pairs):
    """Partition the paths in the (path, label) `pairs` by label."""
    paths_by_label = defaultdict(set)
    for path, label in pairs:
        paths_by_label[label].add(path)
    return set(map(frozenset, paths_by_label.values()))


def list_path_labels(dataset, column):
    """Return (relative path, value of `column`) for each image in `dataset`."""
    return [
        (path.rpartition("/data/")[2], label)
        for split, images in dataset.splits.items()
        for path, label in zip(
            images.paths, [split] * len(images) if column == "split" else getattr(images, column), strict=True
        )
    ]


def read_candidate_indexes(root):
    """Return the dataset index of `root` or, if its layout is rejected, one index per suggested command."""
    try:
        return [read_dataset_index(root)]
    except UserError as error:
        commands = re.findall(r"^  reid-dist (manifest .*)", str(error), re.MULTILINE)
        assert 1 <= len(commands) <= 2, error
    datasets = []
    for index, command in enumerate(commands):
        options = parse_arguments(shlex.split(command))
        reid_dist.manifest(options["folder"], manifest_path := root / f"../{index}.csv", pattern=options["pattern"])
        datasets.append(read_dataset_index(manifest_path.resolve()))
    return datasets


@pytest.mark.slow
@settings(max_examples=200)
@given(
    st.sampled_from(PATH_FORMATS),
    st.sampled_from(IDENTITY_FORMATS),
    st.sampled_from(CAMERA_FORMATS),
    st.sampled_from([(), ("train", "test"), ("train", "query", "gallery")]),
    st.integers(2, 3),
    st.integers(1, 3),
)
def test_random_layout_is_labelled_correctly_or_has_a_correct_suggestion(
    tmp_path_factory, path_format, identity_format, camera_format, splits, camera_count, frame_count
):
    root = tmp_path_factory.mktemp("layout") / "data"
    labels_by_path = {}
    for identity, name in enumerate(IDENTITY_NAMES, 1):
        for split in ([splits[0]] if identity % 2 else splits[1:]) if splits else [""]:
            for camera, frame in np.ndindex(camera_count, frame_count):
                location = ["door", "hall", "yard"][camera]
                path = path_format.format(
                    id=f"{identity:04}",
                    camera_id=camera + 1,
                    frame=f"{frame:04}",
                    uid=f"{len(labels_by_path):05}",
                    group=identity // 7,
                    local_id=identity % 7,
                    identity=identity_format.format(n=identity, name=name),
                    camera=camera_format.format(n=camera + 1, letter="abc"[camera], location=location),
                )
                labels_by_path[f"{split}/{path}.jpg".lstrip("/")] = identity, camera, split
    create_empty_files(root, *labels_by_path)
    expected_identities, expected_cameras, expected_splits = (
        partition_paths((path, labels[index]) for path, labels in labels_by_path.items()) for index in range(3)
    )
    matches = [
        dataset
        for dataset in read_candidate_indexes(root)
        if partition_paths(list_path_labels(dataset, "identities")) == expected_identities
    ]
    assert matches
    assert partition_paths(list_path_labels(matches[0], "split")) == expected_splits
    if re.search(r"\{camera\}|[cC]\{camera_id\}", path_format):
        assert partition_paths(list_path_labels(matches[0], "cameras")) == expected_cameras


def test_manifest_command_writes_labels_and_preserves_manual_edits(
    data, finished_run, tmp_path, run_cli, run_cli_expecting_error
):
    root = tmp_path / "data"
    manifest_path = tmp_path / "lists/data.csv"
    for path in data.glob("*/*.jpg"):
        split = {"bounding_box_train": "Train", "query": "probe", "bounding_box_test": "gallery"}[path.parent.name]
        (directory := root / split / path.name[5:7] / path.name[:4]).mkdir(parents=True, exist_ok=True)
        (directory / f"{path.name[10:-4]}.JPG").write_bytes(path.read_bytes())
    create_empty_files(root, "overview.png")
    command = "manifest", root, "--out", manifest_path, "--pattern"
    assert run_cli(*command, "{split}/{identity}/*/*.jpg")[0] == 0
    status, stdout, _ = run_cli(*command, "{split}/{camera}/{identity}/*.jpg")
    assert status == 0
    assert f"{root}/Train/c1/0001/000000_00.JPG: identity 0001, camera c1, split train" in stdout
    assert f"match no pattern, and are skipped (1):\n  {root}/overview.png" in stdout
    assert "../data/Train/c1/0001/000000_00.JPG,0001,c1,train" in manifest_path.read_text()
    assert reid_dist.evaluate(finished_run, manifest_path) == pytest.approx(reid_dist.evaluate(finished_run, data))

    manifest_path.write_text(manifest_path.read_text().replace(",0001,", ",Ann,"))
    assert "was modified or not written by reid-dist" in run_cli_expecting_error(*command, "{identity}/**/*")
    assert ",Ann," in manifest_path.read_text()


@pytest.mark.parametrize(
    ("pattern", "path", "identity", "camera"),
    [
        ("{identity}_*.jpg", "a_b_c.jpg", "a", ""),
        ("{identity}_c{camera}*.jpg", "007_c11s2.jpg", "007", "11"),
        ("{identity:d}_*_c{camera:d}_*", "007_3_c02_5.png", "7", "2"),
        ("{identity}/{camera}/{identity}/*", "scene 1/north/4/x.jpg", "scene 1/4", "north"),
        ("**/{identity}/(*).jpg", "a/b/c.d/(1).jpg", "c.d", ""),
    ],
)
def test_pattern_extracts_identity_and_camera(tmp_path, pattern, path, identity, camera):
    create_empty_files(tmp_path, path)
    (sample,) = reid_dist.manifest(tmp_path, tmp_path / "m.csv", pattern=pattern)["samples"]
    assert (sample["identity"], sample["camera"]) == (identity, camera)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["*/*.jpg"], "requires {identity}"),
        (["{person}/*.jpg"], "invalid field"),
        (["{identity}/*.png"], "No image in .* matches"),
        (["/data/{identity}/*"], "must be relative to the dataset directory"),
        (["*a*a*a*a*a*a*a{identity}"], "wildcards"),
        (["train=a/{identity}.jpg", "b/{identity}.jpg"], "Only some patterns in .* set a split"),
        (["{identity}/{camera}.jpg", "{identity}/*"], "every pattern or in none"),
    ],
)
def test_invalid_pattern_is_rejected_with_the_cause(tmp_path, patterns, message):
    create_empty_files(tmp_path, "a/1.jpg", "b/2.jpg")
    with pytest.raises(UserError, match=message):
        reid_dist.manifest(tmp_path, tmp_path / "m.csv", pattern=patterns)


def test_query_and_gallery_are_read_from_within_the_test_directory(tmp_path):
    path_formats = "query/{0}_0.jpg", "gallery/{0}/{0}_1.jpg", "gallery/{0}/{0}_2.jpg"
    for split, identities in ("val", (41, 42)), ("test", (31, 32, 33)):
        for identity in identities:
            create_empty_files(
                tmp_path / "data" / split, *(path_format.format(identity) for path_format in path_formats)
            )
    for identity in range(1, 9):
        create_empty_files(tmp_path / "data", *(f"train/{identity}/{identity}_{index}.jpg" for index in range(3)))
    splits = read_candidate_indexes(tmp_path / "data")[0].splits
    assert {name: (len(images), images.compute_counts()["identities"]) for name, images in splits.items()} == {
        "train": (24, 8),
        "query": (3, 3),
        "gallery": (6, 3),
    }


@pytest.mark.parametrize("class_directories", [("0", "2"), ("person", "car"), ("indoor", "outdoor")])
def test_class_directory_is_not_suggested_as_camera(tmp_path, class_directories):
    names = (f"{class_directories[track > 9]}/{track}/{frame}.jpg" for track in range(12) for frame in range(3))
    create_empty_files(tmp_path / "data", *names)
    assert read_candidate_indexes(tmp_path / "data")[0].splits["all"].compute_counts() == {
        "images": 36,
        "identities": 12,
        "cameras": 0,
    }


def test_track_ids_that_restart_for_each_class_are_not_merged(tmp_path):
    create_empty_files(
        tmp_path / "data", *(f"{index}/{track}/{frame}.jpg" for index, track, frame in np.ndindex(2, 6, 3))
    )
    counts = [dataset.splits["all"].compute_counts() for dataset in read_candidate_indexes(tmp_path / "data")]
    assert counts[0] == {"images": 36, "identities": 12, "cameras": 0}
    assert all(count["identities"] > 2 for count in counts)  # the class index is never the identity


def test_detector_class_directories_are_not_identities(tmp_path):
    create_empty_files(
        tmp_path, *(f"{name}/clip{index}.jpg" for name in ("person", "handbag", "dog") for index in range(3))
    )
    with pytest.raises(UserError, match=r"person is named like a detector's object class.*Specify the label positions"):
        read_dataset_index(tmp_path)


def test_no_suggestion_merges_splits_that_are_numbered_separately(tmp_path):
    directories = "train", "val", "train_small", "val_small"
    names = (f"{name}/{identity:04}_{index}.jpg" for name in directories for identity, index in np.ndindex(5, 3))
    create_empty_files(tmp_path / "data", *names)
    assert [set(dataset.splits) for dataset in read_candidate_indexes(tmp_path / "data")] == [{"train", "test"}]
    with pytest.raises(UserError, match="add --separate-identities"):
        read_dataset_index(tmp_path / "data")


def test_pattern_is_suggested_for_a_nonstandard_gallery_directory(tmp_path):
    create_empty_files(
        tmp_path / "data", "query/1_c1s1_0.jpg", *(f"bounding_box_default/{n}_c2s1_0.jpg" for n in (1, 2, 3))
    )
    (dataset,) = read_candidate_indexes(tmp_path / "data")
    assert {name: len(images) for name, images in dataset.splits.items()} == {"query": 1, "gallery": 3}


def test_manifest_rerun_does_not_depend_on_the_cache(tmp_path, monkeypatch):
    create_empty_files(tmp_path / "data", "a/1.jpg", "b/2.jpg")
    output_path = tmp_path / "m.csv"
    for index, pattern in enumerate(["{identity}/*", "*/{identity}.jpg"]):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache{index}"))
        reid_dist.manifest(tmp_path / "data", output_path, pattern=pattern)
    assert read_dataset_index(output_path).splits["all"].identities.tolist() == ["1", "2"]
    (tmp_path / ".m.csv.sha256").unlink()
    with pytest.raises(UserError, match="was modified or not written by reid-dist"):
        reid_dist.manifest(tmp_path / "data", output_path, pattern="{identity}/*")
    reid_dist.manifest(tmp_path / "data", output_path, pattern="*/{identity}.jpg")  # identical content


@pytest.mark.slow
def test_annotation_file_makes_the_layout_ambiguous_but_a_run_directory_does_not(data, tiny_recipe, tmp_path):
    copy_to_identity_directories((data / "bounding_box_train").iterdir(), tmp_path)
    for max_steps in 1, 2:
        reid_dist.train(tiny_recipe, data=tmp_path, out=tmp_path / "run", train={"max_steps": max_steps})
    create_empty_files(tmp_path, "labels.txt")
    with pytest.raises(UserError, match=r"labels.txt may contain its labels.*\n.*'{identity}/\*.jpg'"):
        read_dataset_index(tmp_path)


def test_junk_and_distractors_are_excluded_from_the_test_split(tmp_path):
    for identity, image_count in ("-1", 4), ("0000", 40), ("0001", 2), ("0002", 2), ("0003", 2):
        create_empty_files(tmp_path, *(f"test/{identity}_c{index % 2}s1_{index}.jpg" for index in range(image_count)))
    assert set(read_dataset_index(tmp_path).splits["test"].identities) == {1, 2, 3}


def test_inspect_shows_samples_and_fails_when_training_would(data, tmp_path, run_cli):
    copy_to_identity_directories((path for path in data.glob("*/001[34]*.jpg")), tmp_path)
    status, stdout, stderr = run_cli("inspect", tmp_path)
    assert "c1s1 000000 00.jpg: identity person 0013, camera none, split query" in stdout
    assert (status, "Training requires 2 identities or more" in stderr) == (2, True)


def test_inspect_accepts_a_dataset_with_only_query_and_gallery(dataset_copy):
    (dataset_copy / "bounding_box_train").rename(dataset_copy.parent / "moved")
    inspection = reid_dist.inspect(dataset_copy)
    assert (inspection["train"]["images"], inspection["query"]["images"], inspection["problems"]) == (0, 36, [])


def test_inspect_reports_an_unsupported_official_protocol(data, tmp_path):
    for path in data.glob("*/*.jpg"):
        split = "bbox_train" if "train" in path.parent.name else "bbox_test"
        (directory := tmp_path / split / path.name[:4]).mkdir(parents=True, exist_ok=True)
        (directory / f"{path.name[:4]}C{path.name[6]}T0001F{path.name[13:16]}.jpg").write_bytes(path.read_bytes())
    reid_dist.manifest(tmp_path, tmp_path / "m.csv", pattern="{split}/*/{identity:d}c{camera:d}t*.jpg")
    assert "MARS's official protocol matches tracklets" in str(reid_dist.inspect(tmp_path / "m.csv")["notes"])
    assert reid_dist.inspect(tmp_path)["gallery"] == {"images": 72, "identities": 12, "cameras": 3}


def test_mot_sequences_are_cropped_once(tmp_path, run_cli_expecting_error):
    row_format = "{0},1,11,21,10,30,1,1,1\n{0},2,31,1,10,30,1,1,0.9\n"
    row_format += "{0},3,1,1,9,9,0,1,1\n{0},4,1,1,9,9,1,7,1\n{0},5,1,1,9,9,1,1,0.1\n{0},6,62,1,40,9,1,1,1\n"
    for name, red_value in ("02-DPM", 0), ("02-SDP", 0), ("04-DPM", 99):
        create_empty_files(directory := tmp_path / f"mot/train/MOT17-{name}", "gt/gt.txt", "img1/.keep")
        (directory / "gt/gt.txt").write_text("".join(row_format.format(frame) for frame in (1, 2)))
        for frame in 1, 2:
            (image := Image.new("RGB", (64, 64), (red_value, 40 * frame, 0))).paste("white", (10, 20, 20, 50))
            image.save(directory / f"img1/{frame:06}.png")
    assert "--crops crops" in run_cli_expecting_error("inspect", tmp_path / "mot")
    frame_content = (frame := directory / "img1/000002.png").read_bytes()
    frame.write_bytes(frame_content[:60])
    assert "Cannot read" in run_cli_expecting_error(
        "manifest", tmp_path / "mot", "--crops", tmp_path / "crops", "--out", tmp_path / "m.csv"
    )
    assert {path.parts[-3][:12] for path in tmp_path.glob("crops/**/*.jpg")} == {"MOT17-02-DPM"}
    frame.write_bytes(frame_content)
    modification_times = set()
    for _ in range(2):
        result = reid_dist.manifest(tmp_path / "mot", tmp_path / "m.csv", crops=tmp_path / "crops")
        modification_times.add(tuple(path.stat().st_mtime_ns for path in sorted(tmp_path.glob("crops/*/*/*"))))
    assert (result["all"], len(modification_times)) == ({"images": 8, "identities": 4, "cameras": 0}, 1)
    crop = Image.open(path := next(tmp_path.glob("crops/MOT17-04-DPM-*/1/000002.jpg")))
    assert (crop.size, np.asarray(crop).min()) == ((10, 30), 255)
    path.write_text("user content")
    with pytest.raises(UserError, match="was not written by reid-dist"):
        reid_dist.manifest(tmp_path / "mot", tmp_path / "m.csv", crops=tmp_path / "crops")
