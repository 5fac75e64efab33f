"""Track files and MOT sequences are read correctly, or rejected with the cause."""

import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import reid_dist
from reid_dist import UserError
from reid_dist.data.datasets.layouts import read_dataset_index
from reid_dist.data.tracks.selection import select_boxes
from reid_dist.data.tracks.track_file import read_track_file


def select_track_ids(directory, suffixes, labels=None, classes=()):
    """Return the selected track IDs of a file in which track n has the columns `suffixes[n - 1]` after its box."""
    lines = [f"1,{track_id},10,10,20,40,{suffix}" for track_id, suffix in enumerate(suffixes, 1)]
    (directory / "gt.txt").write_text("\n".join(lines))
    if labels:
        (directory / "labels.txt").write_text(labels)
    return [box.track_id for box in select_boxes(read_track_file(directory / "gt.txt"), classes, 0.3)]


def write_sequence(directory, color, track_ids=(1, 2), frame_count=2):
    for name in "img1", "gt":
        (directory / name).mkdir(parents=True)
    frames = range(1, frame_count + 1)
    for frame in frames:
        Image.new("RGB", (64, 32), (color, 40 * frame, 0)).save(directory / f"img1/{frame:06}.png")
    lines = [f"{frame},{track_id},{10 * track_id + 1},1,8,16,1,1,1" for frame in frames for track_id in track_ids]
    (directory / "gt/gt.txt").write_text("\n".join(lines))


def crop_dataset(root, **options):
    reid_dist.manifest(root, manifest_path := root.with_suffix(".csv"), crops=root.parent / "crops", **options)
    return read_dataset_index(manifest_path).splits


@pytest.mark.parametrize(
    ("suffixes", "labels", "classes", "expected_ids"),
    [
        pytest.param(["1,1,0.8", "0,7,1", "1,3,1", "1,1,0"], None, (), [1], id="MOT17"),
        pytest.param(["1,-4.1,0.1,0", "1,1,9.2,0", "0,2.5,1,0"], None, (), [1, 2], id="MOT15 world coordinates"),
        pytest.param(["1,-1,-1,-1", "0.4,-1,-1,-1"], None, [1], [1, 2], id="no class column"),
        pytest.param([], None, (), [], id="empty file"),
        pytest.param(["", ""], None, (), [1, 2], id="six columns"),
        pytest.param(["1,,0.05", "1,,0.9", "1,,"], None, (), [2, 3], id="empty fields"),
        pytest.param(["1,1,0.0,1.5,2,3", "1,1,1.0,1.5,2,3"], None, (), [2], id="twelve columns"),
        pytest.param(["0.9,0,0", "0.8,0,1"], None, (), [1, 2], id="boxmot detection index"),
        pytest.param(["0.9,0,0", "0.8,1,1", "0.8,2,2"], None, ["0", 2], [1, 3], id="boxmot with classes"),
        pytest.param(["1,1,1", "1,2,1", "1,2,0"], "car\nPerson\n", (), [2], id="CVAT"),
        pytest.param(["1,1,1", "1,2,1"], "car\nperson", ["Car"], [1], id="CVAT with a class name"),
        pytest.param(["1,1,1"], "zebra", (), [1], id="CVAT with one label"),
    ],
)
def test_boxes_are_selected_by_format(tmp_path, suffixes, labels, classes, expected_ids):
    assert select_track_ids(tmp_path, suffixes, labels, classes) == expected_ids


@pytest.mark.parametrize(
    ("suffixes", "labels", "classes", "message"),
    [
        (["0.9,0,0", "0.9,1,1"], None, (), r"classes 0 \(1 boxes\), 1 \(1 boxes\).*--classes.*COCO"),
        (["0.9,1,-1", "0.9,2,-1"], None, (), "--classes"),
        (["1,1,0,0", "1,4,0,1"], None, (), "--classes"),
        (["1,1,1", "1,2,1"], "player\nball", (), "1 = player.*2 = ball.*--classes.*labels.txt"),
        (["1,0,1", "1,1,1"], "person\ncar", (), "--classes.*first line is class 1"),
        (["1,1,1"], "car", ["bus"], "'bus' is neither a number nor a name in .*labels.txt"),
        (["1,1,85"], None, (), r"line 1: the visibility \(column 9\) is 85"),
    ],
)
def test_ambiguous_class_or_visibility_is_rejected(tmp_path, suffixes, labels, classes, message):
    with pytest.raises(UserError, match=message):
        select_track_ids(tmp_path, suffixes, labels, classes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,1,5,5,9,9\n1,1,20,5,9,9", "lines 1 and 2: duplicate track ID 1 in frame 1"),
        ("1,1,401,25,20,25,40,1,100,1,1,1,0,85", "line 1: there are 14 fields.*Decimal commas"),
        ("1,1,401,20,40,100,1,1,1\n2,1,401,20,40,100,1,1,0,85", "line 1: there are 9 fields, and 10"),
        ("1;1;1,703;20;40;100", "line 1: '1,703' may have a decimal or a thousands separator"),
        ("1;1;1.703;20,5;40;100", "'1.703' may have"),
        ("1;1;1.703;20;40;100", "'1.703' may have"),
        ("1,1,,20,40,100,1", "line 1: column 3 is empty"),
        ("1,1,inf,20,40,100", "column 3 is 'inf'"),
        ("1.5,1,5,20,40,100", "the frame is 1.5"),
        ("frame,id,x1,y1,x2,y2\n1,1,5,5,9,9", "column 1 is 'frame'.*no header"),
    ],
)
def test_malformed_track_file_is_rejected(tmp_path, content, message):
    (tmp_path / "gt.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        select_boxes(read_track_file(tmp_path / "gt.txt"), (), 0.3)


@given(
    st.lists(st.tuples(*[st.integers(-400, 8000).map(lambda quarters: quarters / 4)] * 4), min_size=1, max_size=4),
    st.sampled_from([(",", "."), (", ", "."), (",\t", "."), (";", ","), ("\t", ","), ("  ", ","), (" ", ".")]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_delimiter_and_decimal_separator_do_not_change_the_boxes(tmp_path_factory, coordinates, separators, newline):
    delimiter, decimal_separator = separators
    rows = [(frame, 7, *box, 1, 1, 0.5) for frame, box in enumerate(coordinates, 1)]
    content = newline.join(delimiter.join(map(str, row)) for row in rows).replace(".", decimal_separator)
    (path := tmp_path_factory.getbasetemp() / "separators.txt").write_text(content, "utf-8-sig")
    assert [box[1:] for box in read_track_file(path).boxes] == rows


def test_dancetrack_directories_keep_their_split_and_frames(tmp_path):
    for index, name in enumerate(["train1", "train2", "val"]):
        write_sequence(tmp_path / f"data/{name}/dance{index}", 60 * index, track_ids=[0])
    splits = crop_dataset(tmp_path / "data")
    assert {name: list(zip(images.identities, images.frames, strict=True)) for name, images in splits.items()} == {
        "train": [("dance0_0", 1), ("dance0_0", 2), ("dance1_0", 1), ("dance1_0", 2)],
        "test": [("dance2_0", 1), ("dance2_0", 2)],
    }


@pytest.mark.parametrize(
    ("sequences", "second_frame_count", "reason", "camera_count"),
    [
        (["train/street", "val/street"], 3, "parts of one video", 0),
        (["street_half1", "street_half2"], 3, "parts of one video", 0),
        (["cam1", "cam2"], 3, "cameras of one scene", 2),
        (["lobby/lobby_cam1", "lobby/lobby_cam2"], 3, "cameras of one scene", 2),
        (["door", "hall"], 2, "same track IDs and frame range", 2),
    ],
)
def test_related_sequences_require_a_pattern(tmp_path, sequences, second_frame_count, reason, camera_count):
    write_sequence((root := tmp_path / "data") / sequences[0], 0)
    write_sequence(root / sequences[1], 99, frame_count=second_frame_count)
    with pytest.raises(UserError, match=reason) as error:
        crop_dataset(root)
    assert not (tmp_path / "crops").exists()
    shared_arguments, separate_arguments = map(shlex.split, re.findall(r"both: --pattern (.*)", str(error.value)))
    images = crop_dataset(root, pattern=shared_arguments[0])["all"]
    assert images.compute_counts() == {"images": 4 + 2 * second_frame_count, "identities": 2, "cameras": camera_count}
    assert [f"{frame:06}.jpg" for frame in images.frames] == [path[-10:] for path in images.paths]
    splits = crop_dataset(
        root, pattern=separate_arguments[0], separate_identities="--separate-identities" in separate_arguments
    )
    assert len({identity for images in splits.values() for identity in images.identities}) == 4


def test_crops_of_another_source_are_not_replaced(tmp_path):
    paths = []
    for name, color in ("first", 0), ("second", 200):
        write_sequence(tmp_path / name / "sequence", color)
        paths.append(crop_dataset(tmp_path / name)["all"].paths[0])
    assert [Image.open(path).getpixel((4, 4))[0] for path in paths] == pytest.approx([0, 200], abs=3)


def test_classes_option_requires_crops(tmp_path):
    with pytest.raises(UserError, match=r"--classes .* requires --crops"):
        reid_dist.manifest(tmp_path, tmp_path / "m.csv", pattern="{identity}/*", classes=[1])
