"""A tracker's boxes are cropped from the right frame and position, or rejected with the cause."""

import csv
import itertools
import sys
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import reid_dist
from reid_dist import UserError
from reid_dist.data.tracks import cropping
from reid_dist.data.tracks.box_table import Box
from reid_dist.data.tracks.camera_crops import get_track_file_path
from reid_dist.data.tracks.sampling import sample_boxes
from reid_dist.data.tracks.track_file import read_track_file

av = pytest.importorskip("av", reason="needs the video extra")

WIDTH, HEIGHT, FRAME_COUNT = 128, 96, 20
BOX = 71, 37, 21, 33


def draw_frame(index):
    """Return pixels whose red value is 10 * `index`, with x in the green and y in the blue channel."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    return np.dstack([np.full_like(x, 10 * index), 2 * x, 2 * y]).astype(np.uint8)


def write_video(path, timestamps=range(FRAME_COUNT), rotation=0, pixel_format="yuv420p", colorspace="ITU601"):
    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as container:
        stream = container.add_stream("libx264", 25, {"qp": "4", "g": "8", "preset": "veryfast", "threads": "1"})
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = WIDTH, HEIGHT, pixel_format
        context.colorspace = 1 if colorspace == "ITU709" else 6
        stream.set_display_rotation(rotation)
        for index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(draw_frame(index))
            frame = frame.reformat(format=pixel_format, dst_colorspace=colorspace)
            frame.pts, frame.time_base = timestamp, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_frames(directory, names):
    directory.mkdir(parents=True)
    for index, name in enumerate(names):
        Image.fromarray(draw_frame(index)).save(directory / f"{name}.png")
    return directory


def write_tracks(path, frames, box=BOX):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{frame},7,{','.join(map(str, box))},0.9,0,-1\n" for frame in frames))
    return path


def write_labels(directory, stems, suffix="7"):
    directory.mkdir(parents=True, exist_ok=True)
    left, top, width, height = BOX
    values = (left + width / 2) / WIDTH, (top + height / 2) / HEIGHT, width / WIDTH, height / HEIGHT
    for stem in stems:
        (directory / f"{stem}.txt").write_text(f"0 {' '.join(f'{value:g}' for value in values)} {suffix}\n")
    return directory


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "door.mp4")


@pytest.fixture
def crop_tracks(tmp_path):
    """Return a function that runs `manifest` and returns its rows, with absolute paths, and its notes."""

    def run_manifest(source, tracks, **options):
        result = reid_dist.manifest(source, tmp_path / "m.csv", tracks=tracks, crops=tmp_path / "crops", **options)
        with (tmp_path / "m.csv").open(encoding="utf-8-sig") as file:
            return [row | {"path": tmp_path / row["path"]} for row in csv.DictReader(file)], " ".join(result["notes"])

    return run_manifest


def assert_crops_match(rows, index_by_frame, rotation=0):
    assert [int(row["frame"]) for row in rows] == list(index_by_frame)
    for row, index in zip(rows, index_by_frame.values(), strict=True):
        left, top, width, height = (round(float(value)) for value in list(row.values())[4:])
        expected = np.rot90(draw_frame(index), rotation // 90)[top : top + height, left : left + width]
        with Image.open(row["path"]) as image:
            assert np.abs(np.asarray(image, float) - expected).mean((0, 1)).max() < 3.5


def test_command_writes_the_manifest_and_all_boxes(tmp_path, video, run_cli):
    tracks = write_tracks(tmp_path / "t.txt", range(1, 21))
    options = "--tracks", tracks, "--crops", tmp_path / "crops", "--out", tmp_path / "out/m.csv"
    status, stdout, _ = run_cli("manifest", video, *options, "--crops-per-track", 2)
    assert (status, stdout) == (0, f"Wrote {tmp_path}/out/m.csv (images: 2, tracks: 1, cameras: 1)\n")
    (directory,) = (tmp_path / "crops").iterdir()
    assert (tmp_path / "out/m.csv").read_text("utf-8-sig").splitlines() == [
        "path,camera,track,frame,source_left,source_top,source_width,source_height",
        *(f"../crops/{directory.name}/7/{frame:06}.jpg,door,7,{frame},71.0,37.0,21.0,33.0" for frame in (1, 20)),
    ]
    boxes = read_track_file(get_track_file_path(directory / "7/000001.jpg")).boxes
    assert [box[1:8] for box in boxes] == [(frame, 7, *BOX, 0.9) for frame in range(1, 21)]


@pytest.mark.parametrize(
    ("name", "options", "first_index"),
    [
        *(("rotated.mp4", {"rotation": rotation}, 0) for rotation in (90, 180, -90)),
        *((f"variable_rate.{suffix}", {"timestamps": [i * i for i in range(20)]}, 0) for suffix in ("mp4", "mkv")),
        ("edit_list.mp4", {"timestamps": range(-5, 15)}, 5),
        ("bt709.mp4", {"colorspace": "ITU709"}, 0),
        ("10_bits.mkv", {"pixel_format": "yuv422p10le"}, 0),
    ],
)
def test_frames_are_counted_and_rotated_as_in_opencv(tmp_path, crop_tracks, name, options, first_index):
    path = write_video(tmp_path / name, **options)
    rows, _ = crop_tracks(path, write_tracks(tmp_path / "t.txt", [1, 2, 9, 15]))
    assert_crops_match(rows, {frame: first_index + frame - 1 for frame in (1, 2, 9, 15)}, options.get("rotation", 0))
    capture = pytest.importorskip("cv2").VideoCapture(str(path))
    opencv_frames = [capture.read()[1] for _ in range(15)]
    for row in rows:
        expected = opencv_frames[int(row["frame"]) - 1][37:70, 71:92, ::-1]
        assert np.abs(np.asarray(Image.open(row["path"]), float) - expected).mean((0, 1)).max() < 3.5


@pytest.mark.parametrize(
    ("index_by_frame", "options", "expected_note"),
    [
        ({0: 0, 19: 19}, {}, "start at 0"),
        ({3: 2, 20: 19}, {}, ""),
        ({3: 2, 19: 18}, {}, "assumed to start at 1"),
        ({3: 3, 19: 19}, {"first_frame": 0}, ""),
        ({1: 0, 10: 9}, {"first_frame": 1}, "--vid-stride"),
        ({1: 0, 10: 18}, {"first_frame": 1, "vid_stride": 2}, ""),
    ],
)
def test_frame_origin_is_detected_or_reported(tmp_path, video, crop_tracks, index_by_frame, options, expected_note):
    rows, notes = crop_tracks(video, write_tracks(tmp_path / "t.txt", index_by_frame), **options)
    assert_crops_match(rows, index_by_frame)
    assert expected_note in notes if expected_note else not notes


@pytest.mark.parametrize(
    ("names", "index_by_frame"),
    [
        (["000001", "000002", "000003"], {1: 0, 3: 2}),
        (["0", "1", "2"], {1: 0, 3: 2}),
        (["0", "1", "2"], {0: 0, 2: 2}),
        (["frame9", "frame10", "frame11"], {9: 0, 11: 2}),
        (["frame09", "frame10", "frame11"], {1: 0, 3: 2}),
        (["1", "2", "4"], {1: 0, 4: 2}),
        (["a", "b", "c"], {1: 0, 3: 2}),
    ],
)
def test_frame_directory_is_matched_by_name_or_position(tmp_path, crop_tracks, names, index_by_frame):
    write_frames(tmp_path / "hall/img1", names)
    rows, _ = crop_tracks(tmp_path / "hall", write_tracks(tmp_path / "t.txt", index_by_frame))
    assert_crops_match(rows, index_by_frame)
    assert rows[0]["camera"] == "hall"


def test_unpadded_frame_names_require_the_first_frame(tmp_path, crop_tracks):
    inputs = write_frames(tmp_path / "hall", ["frame9", "frame10", "frame11"]), write_tracks(tmp_path / "t.txt", [1, 3])
    with pytest.raises(UserError, match=r"not zero-padded, so the frame order of .* is ambiguous"):
        crop_tracks(*inputs)
    assert_crops_match(crop_tracks(*inputs, first_frame=1)[0], {1: 0, 3: 2})


@pytest.mark.parametrize(("suffix", "unconfirmed_suffix"), [("7", ""), ("0.9 7", "0.9"), ("1 7", "1")])
def test_ultralytics_rows_without_an_id_are_skipped(tmp_path, video, crop_tracks, suffix, unconfirmed_suffix):
    write_labels(tmp_path / "track/labels", ["door_2", "door_10", "door_2_5"], suffix)
    write_labels(tmp_path / "track/labels", ["door_1"], unconfirmed_suffix)
    rows, notes = crop_tracks(video, tmp_path / "track")
    assert_crops_match(rows, {2: 1, 10: 9})
    assert [float(value) for value in list(rows[0].values())[2:]] == [7, 2, *BOX]
    assert "1 of 3 boxes are skipped" in notes
    assert_crops_match(crop_tracks(video, tmp_path / "track", vid_stride=2)[0], {2: 3, 10: 19})


def test_ultralytics_labels_of_images_are_matched_by_name(tmp_path, crop_tracks):
    frames = write_frames(tmp_path / "hall", ["hall_0", "hall_1", "hall_2"])
    assert_crops_match(crop_tracks(frames, write_labels(tmp_path / "labels", ["hall_1", "hall_2"]))[0], {1: 1, 2: 2})


@pytest.mark.parametrize("line", ["0 50 50 20 30 7", "0 .1 .1 .5 .1 .5 .5 .1 .5 7", "0 .5 .5 .2", "0 nan .5 .2 .2 7"])
def test_unsupported_ultralytics_row_is_rejected(tmp_path, video, crop_tracks, line):
    (tmp_path / "door_1.txt").write_text(line)
    with pytest.raises(UserError, match=r"door_1\.txt, line 1: .* normalized"):
        crop_tracks(video, tmp_path)


def test_directory_of_videos_is_one_call(tmp_path, video, crop_tracks):
    (root := tmp_path / "videos").mkdir()
    for name in "a.mp4", "b 1.MP4", "empty.mp4":
        (root / name).symlink_to(video)
    tracks = write_tracks(tmp_path / "tracks/a.txt", [20]).parent
    write_tracks(tracks / "b 1/tracks.txt", [20])
    with pytest.raises(UserError, match=r"no tracks for .*empty\.mp4.*create an empty empty\.txt"):
        crop_tracks(root, tracks)
    with pytest.raises(UserError, match="is one file, but there are several videos"):
        crop_tracks(root, tracks / "a.txt")
    (tracks / "empty.txt").touch()
    rows, notes = crop_tracks(root, tracks)
    assert [row["camera"] for row in rows] == ["a", "b 1"]
    assert "empty.txt has no tracks" in notes


@pytest.mark.parametrize(
    ("frames", "box", "options", "message"),
    [
        ([1, 21], BOX, {}, "reach frame 21, but decoding ends after 20 frames"),
        ([0, 20], BOX, {}, "reach frame 20, but decoding ends after 20 frames"),
        ([0, 5], BOX, {"first_frame": 1}, "boxes in frame 0"),
        ([1], (10, 100, 20, 20), {}, "which is 128x96: 1 of 1 are centered outside"),
        ([1], (0.5, 0.5, 0.1, 0.2), {}, "Coordinates must be pixels"),
        ([], BOX, {}, "has no tracks"),
    ],
)
def test_mismatch_names_both_files(tmp_path, video, crop_tracks, frames, box, options, message):
    with pytest.raises(UserError, match=message) as error:
        crop_tracks(video, tracks := write_tracks(tmp_path / "t.txt", frames, box), **options)
    assert str(video) in str(error.value) and str(tracks) in str(error.value)
    assert not (tmp_path / "m.csv").exists()


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
@pytest.mark.parametrize("fraction", [0, 0.05, 0.8])
def test_truncated_video_is_rejected(tmp_path, crop_tracks, suffix, fraction):
    content = (path := write_video(tmp_path / f"door.{suffix}")).read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(UserError, match=rf"door\.{suffix}.*truncated"):
        crop_tracks(path, write_tracks(tmp_path / "t.txt", [1, 20]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crops_per_track": 1}, "--crops-per-track must be an integer of at least 2, not 1"),
        ({"pattern": "{identity}/*"}, "accepts neither --pattern"),
        ({"tracks": None, "first_frame": 0}, "--first-frame requires --tracks"),
        ({"tracks": None}, "A video requires --tracks"),
        ({}, r"pip install '\.\[video\]'"),
    ],
)
def test_invalid_option_or_missing_extra_is_rejected(video, crop_tracks, monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match=message):
        crop_tracks(video, **{"tracks": "t.txt"} | options)


def test_second_call_writes_only_changed_files(tmp_path, crop_tracks):
    path, tracks = write_video(tmp_path / "door.mp4"), write_tracks(tmp_path / "t.txt", [1, 5])

    def find_written_files():
        before = {file: file.stat().st_ino for file in tmp_path.glob("crops/**/*.*")}
        crop_tracks(path, tracks)
        return sorted(file.name for file in tmp_path.glob("crops/**/*.*") if before.get(file) != file.stat().st_ino)

    assert find_written_files() == ["000001.jpg", "000005.jpg", "tracks.txt"]
    assert find_written_files() == []
    write_tracks(tracks, [1, 5, 9])
    assert find_written_files() == ["000009.jpg", "tracks.txt"]
    write_video(path, rotation=180)
    assert find_written_files() == ["000001.jpg", "000005.jpg", "000009.jpg"]


@pytest.mark.parametrize("pattern", ["m.csv", "crops/*/tracks.txt", "crops/*/7/*.jpg"])
def test_user_file_is_not_overwritten(tmp_path, video, crop_tracks, pattern):
    crop_tracks(video, tracks := write_tracks(tmp_path / "t.txt", [1]))
    (path := next(tmp_path.glob(pattern))).write_text("user content")
    with pytest.raises(UserError, match="not written by reid-dist"):
        crop_tracks(video, tracks)
    assert path.read_text() == "user content"


def test_interrupted_call_keeps_committed_crops(tmp_path, video, crop_tracks, monkeypatch):
    tracks, call_counter, save_image = (
        write_tracks(tmp_path / "t.txt", range(1, 7)),
        itertools.count(),
        Image.Image.save,
    )

    def interrupt_sixth_call(*arguments, **options):
        if next(call_counter) == 5:
            raise KeyboardInterrupt
        save_image(*arguments, **options)

    monkeypatch.setattr(cropping, "_FRAMES_PER_COMMIT", 2)
    monkeypatch.setattr(Image.Image, "save", interrupt_sixth_call)
    with pytest.raises(KeyboardInterrupt):
        crop_tracks(video, tracks)
    assert_crops_match(crop_tracks(video, tracks)[0], {frame: frame - 1 for frame in range(1, 7)})
    assert next(call_counter) == 6 + 2


def test_boxes_are_not_held_in_memory(tmp_path):
    tracks = write_tracks(tmp_path / "t.txt", range(1, 10_001))
    tracemalloc.start()
    try:
        samples = list(sample_boxes(read_track_file(tracks).boxes, {7: (1, 10_000)}, (WIDTH, HEIGHT), 4, 0.3))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(samples) == 4 and peak_bytes < 500_000


def test_large_unoccluded_box_is_preferred():
    heights = {1: 10, 2: 30, 3: 60, 4: 50, 5: 90, 6: 10}
    boxes = [Box(0, frame, 1, 0, -50 * (frame == 5), 20, height, 1, 0, -1) for frame, height in heights.items()]
    boxes.insert(3, Box(0, 3, 2, 10, 0, 20, 70, 1, 0, -1))
    samples = sample_boxes(boxes, {1: (1, 6)}, (WIDTH, HEIGHT), 3, 0.3)
    assert sorted(box.frame for box in samples) == [1, 4, 6]


@given(
    st.dictionaries(
        st.tuples(st.integers(0, 40), st.integers(0, 2)),
        st.tuples(st.integers(0, 90), st.integers(0, 50), st.integers(4, 30), st.integers(4, 40)),
        min_size=8,
    ),
    st.integers(2, 8),
)
def test_samples_are_bounded_and_cover_each_track(coordinates_by_key, max_count):
    boxes = [Box(0, *key, *coordinates, 1, 0, -1) for key, coordinates in sorted(coordinates_by_key.items())]
    frames_by_track = {box.track_id: [b.frame for b in boxes if b.track_id == box.track_id] for box in boxes}
    spans = {track_id: (frames[0], frames[-1]) for track_id, frames in frames_by_track.items()}
    samples = list(sample_boxes(boxes, spans, (WIDTH, HEIGHT), max_count, 0.3))
    assert len(samples) == len(set(samples) & set(boxes))
    for track_id, frames in frames_by_track.items():
        sampled_frames = sorted(box.frame for box in samples if box.track_id == track_id)
        assert (sampled_frames[0], sampled_frames[-1]) == spans[track_id] and len(sampled_frames) <= max_count
        if max_count > 2:
            max_distance = (frames[-1] - frames[0]) / (max_count - 2)
            assert all(min(abs(frame - other) for other in sampled_frames) <= max_distance for frame in frames)
