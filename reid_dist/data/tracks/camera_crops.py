"""Crops the tracks of videos or frame directories, and yields the rows of their manifest."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from reid_dist.data.tracks.box_table import Box, BoxTable
from reid_dist.data.tracks.cameras import FrameReader, find_cameras, open_frame_reader, read_camera_tracks
from reid_dist.data.tracks.cropping import MIN_CROP_SIDE, CropSource, MissingFrameError, clip_box, save_crops
from reid_dist.data.tracks.frame_numbers import resolve_frame_indices
from reid_dist.data.tracks.sampling import sample_boxes
from reid_dist.data.tracks.selection import iterate_class_boxes
from reid_dist.data.tracks.track_file import TrackFile, write_track_file
from reid_dist.errors import UserError

log = logging.getLogger(__name__)

TRACK_FILE_NAME = "tracks.txt"
_MAX_OUTSIDE_FRACTION = 0.1  # of the boxes, by their centers


@dataclass(frozen=True)
class CropOptions:
    """Holds the options of `manifest --tracks`."""

    classes: Sequence[str | int]
    min_visibility: float
    crops_per_track: int = 8
    first_frame: int | None = None
    vid_stride: int = 1

    def __post_init__(self) -> None:
        for name, minimum in ("crops_per_track", 2), ("first_frame", 0), ("vid_stride", 1):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= minimum):
                raise UserError(f"--{name.replace('_', '-')} must be an integer of at least {minimum}, not {value!r}.")


def get_track_file_path(crop_path: Path) -> Path:
    """Return the MOT file that has all boxes of the camera of the crop at `crop_path`."""
    return crop_path.parent.parent / TRACK_FILE_NAME


def crop_cameras(
    root: Path, tracks: Path, crop_root: Path, options: CropOptions, notes: list[str]
) -> Iterator[tuple[str, Path, Box]]:
    """Crop each camera under `root` into `crop_root`, yield each (camera, crop path, box), and append to `notes`."""
    cameras = find_cameras(root)
    for camera, path in cameras.items():
        with closing(open_frame_reader(path)) as reader:
            track_file = read_camera_tracks(tracks, camera, reader, len(cameras) == 1)
            # Other videos of the same name, and other tracks of the same video, get different output directories.
            sources = [os.path.relpath(source.resolve(), crop_root.resolve()) for source in (path, track_file.path)]
            digest = hashlib.sha256(ascii([*sources, *sorted(map(str, options.classes))]).encode()).hexdigest()[:8]
            directory = crop_root / re.sub(r"[^\w.-]", "_", f"{camera}-{digest}")
            log.info("Cropping %s", path)
            for crop_path, box in _crop_camera(reader, track_file, directory, options, notes):
                yield camera, crop_path, box


def _crop_camera(
    reader: FrameReader, track_file: TrackFile, directory: Path, options: CropOptions, notes: list[str]
) -> Iterator[tuple[Path, Box]]:
    mismatch = f"The boxes of {track_file.path} do not fit {reader.path}"
    boxes = BoxTable(iterate_class_boxes(track_file, options.classes))
    if skipped_count := len(track_file.boxes) - len(boxes):
        notes.append(
            f"{track_file.path}: {skipped_count:,} of {len(track_file.boxes):,} boxes are skipped, since they have no "
            "track ID, are ignored or repeated, or are of another class."
        )
    if not boxes:
        notes.append(f"{track_file.path} has no tracks, so {reader.path} is skipped.")
        return
    get_index = resolve_frame_indices(track_file, reader, options.first_frame, options.vid_stride, notes)
    spans = _find_track_spans(boxes, reader.size, mismatch)
    if skipped_count := len(boxes.select_values("track_id")) - len(spans):
        notes.append(f"{track_file.path}: {skipped_count:,} tracks are outside the frame or too small to crop.")
    samples = BoxTable(sample_boxes(boxes, spans, reader.size, options.crops_per_track, options.min_visibility))
    try:
        yield from save_crops(samples, _create_crop_source(reader, get_index), directory)
    except MissingFrameError as error:
        raise UserError(
            f"{mismatch}: they reach frame {boxes.select_values('max(frame)')[0]}, but {error}. The video is "
            "truncated, the tracks are from another video, or --first-frame or --vid-stride is wrong."
        ) from error
    write_track_file(directory / TRACK_FILE_NAME, boxes)


def _find_track_spans(boxes: BoxTable, size: tuple[int, int], mismatch: str) -> dict[int, tuple[int, int]]:
    """Return the first and last croppable frame by track ID. Raise `UserError` if the boxes do not fit `size`."""
    is_inside = f"left + width / 2 BETWEEN 0 AND {size[0]} AND top + height / 2 BETWEEN 0 AND {size[1]}"
    is_outside = f"NOT ({is_inside}) AND visibility NOT BETWEEN 0 AND 0.5"  # ground truth marks such boxes as occluded
    outside_count = boxes.select_values("count(*)", is_outside)[0]
    if outside_count > _MAX_OUTSIDE_FRACTION * len(boxes) and (box := boxes.find_box(is_outside)):
        raise UserError(
            f"{mismatch}, which is {size[0]}x{size[1]}: {outside_count:,} of {len(boxes):,} are centered outside it, "
            f"such as left,top,width,height = {box.left:g},{box.top:g},{box.width:g},{box.height:g} in frame "
            f"{box.frame}. Run the tracker on this video, at this resolution and rotation."
        )
    spans: dict[int, tuple[int, int]] = {}
    for box in boxes:
        if clip_box(box, size):
            spans[box.track_id] = spans.get(box.track_id, (box.frame,))[0], box.frame
    if not spans:
        raise UserError(f"{mismatch}: none covers {MIN_CROP_SIDE}x{MIN_CROP_SIDE} pixels. Coordinates must be pixels.")
    return spans


def _create_crop_source(reader: FrameReader, get_index: Callable[[int], int]) -> CropSource:
    def get_version(frame: int) -> tuple[int, ...]:
        status = reader.get_frame_path(index := get_index(frame)).stat()
        return index, status.st_size, status.st_mtime_ns

    def read_crops(frame: int, boxes: Iterable[Box]) -> list[Image.Image]:
        return reader.read_regions(get_index(frame), list(filter(None, (clip_box(box, reader.size) for box in boxes))))

    return CropSource(get_version, read_crops)
