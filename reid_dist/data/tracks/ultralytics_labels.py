"""Parses the per-frame label files of Ultralytics' `track` mode with `save_txt=True`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from reid_dist.data.tracks.box_table import UNSET, BoxTable
from reid_dist.data.tracks.track_file import TrackFile, iterate_lines
from reid_dist.errors import UserError


def read_label_files(directory: Path, files: Iterable[tuple[int, Path]], size: tuple[int, int]) -> TrackFile:
    """Read the (frame number, path) pairs `files`, and scale their boxes to `size` = (width, height).

    A row with no track ID, which is a detection that the tracker has not confirmed, gets the ID `UNSET`.
    """
    boxes = BoxTable(row for frame, path in files for row in _parse_label_file(frame, path, size))
    if boxes.find_box(f"confidence != {UNSET}"):  # with save_conf, a sixth and last value of 1 is a confidence
        boxes.update_boxes(f"track_id = {UNSET}", f"confidence = {UNSET}")
    return TrackFile(directory, boxes, {}, is_ground_truth=False)


def _parse_label_file(frame: int, path: Path, size: tuple[int, int]) -> Iterator[tuple[float, ...]]:
    for line_number, line in iterate_lines(path):
        try:
            class_id, x, y, width, height, *optional = map(float, line.split())
            track_id = optional.pop() if optional and optional[-1].is_integer() else UNSET
            (confidence,) = optional or [UNSET]
            is_normalized = all(abs(value) < 2 for value in (x, y, width, height, confidence))
            if not (is_normalized and class_id.is_integer()):
                raise ValueError
        except ValueError:
            raise UserError(
                f"{path}, line {line_number}: '{line.strip()[:80]}' is not 'class x y width height [confidence] [id]' "
                "with normalized coordinates. Segmentation, pose and oriented box labels are not supported."
            ) from None
        box = (x - width / 2) * size[0], (y - height / 2) * size[1], width * size[0], height * size[1]
        yield line_number, frame, track_id, *(round(value, 2) for value in box), confidence, class_id, UNSET
