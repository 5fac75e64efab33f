"""Selects the boxes of a track file by class, validity and visibility."""

from collections import Counter
from collections.abc import Iterator, Sequence

from reid_dist.data.tracks.box_table import UNSET, Box
from reid_dist.data.tracks.track_file import TrackFile
from reid_dist.errors import UserError

_MOT_PEDESTRIAN = 1
_COCO_PERSON = 0
_PERSON_NAMES = ("person", "pedestrian")
_IS_VALID = "confidence != 0 AND track_id >= 0"


def select_boxes(track_file: TrackFile, classes: Sequence[str | int], min_visibility: float) -> list[Box]:
    """Return the boxes from `iterate_class_boxes` whose visibility is unknown or at least `min_visibility`."""
    return [box for box in iterate_class_boxes(track_file, classes) if not 0 <= box.visibility < min_visibility]


def iterate_class_boxes(track_file: TrackFile, classes: Sequence[str | int]) -> Iterator[Box]:
    """Yield the valid boxes of `classes` (IDs or names; default: person) by frame, at most one per track and frame."""
    present_ids = set(track_file.boxes.select_values("class_id", _IS_VALID))
    class_ids = {_resolve_class(track_file, str(name)) for name in classes}
    if present_ids <= {UNSET}:  # no class column, or no boxes
        class_ids = {UNSET}
    class_ids = class_ids or _find_default_classes(track_file, present_ids)
    latest_boxes: dict[int, Box] = {}
    for box in track_file.boxes.iterate_boxes(_IS_VALID):
        if box.class_id in class_ids:
            previous = latest_boxes.get(box.track_id)
            if previous is None or previous.frame != box.frame:
                latest_boxes[box.track_id] = box
                yield box
            elif previous[1:] != box[1:]:
                raise UserError(
                    f"{track_file.path}, lines {previous.line_number} and {box.line_number}: duplicate track ID "
                    f"{box.track_id} in frame {box.frame}. Assign each object a unique ID."
                )


def describe_classes(track_file: TrackFile) -> str:
    counts = Counter(box.class_id for box in track_file.boxes)
    names = track_file.class_names
    return ", ".join(
        f"{class_id}{f' = {names[class_id]}' if class_id in names else ''} ({count:,} boxes)"
        for class_id, count in sorted(counts.items())[:20]
    )


def _resolve_class(track_file: TrackFile, name: str) -> int:
    if name.removeprefix("-").isdecimal():
        return int(name)
    for class_id, label in track_file.class_names.items():
        if label.casefold() == name.casefold():
            return class_id
    raise UserError(
        f"--classes '{name}' is neither a number nor a name in {track_file.path.with_name('labels.txt')}. "
        f"The classes in {track_file.path.name} are {describe_classes(track_file)}."
    )


def _find_default_classes(track_file: TrackFile, present_ids: set[int]) -> set[int]:
    if names := track_file.class_names:
        person_ids = {class_id for class_id, name in names.items() if name.lower() in _PERSON_NAMES}
        if present_ids <= names.keys() and (person_ids or len(names) == 1):
            return person_ids or present_ids
        hint = "by number or by name in labels.txt, whose first line is class 1"
    else:
        if present_ids in ({_COCO_PERSON}, {_MOT_PEDESTRIAN}):
            return present_ids
        if track_file.is_ground_truth and min(present_ids) == _MOT_PEDESTRIAN:
            return {_MOT_PEDESTRIAN}
        hint = f"by number: the person class is {_COCO_PERSON} in COCO and {_MOT_PEDESTRIAN} in MOTChallenge"
    raise UserError(
        f"{track_file.path} has the classes {describe_classes(track_file)}. "
        f"Select the classes to crop with --classes, {hint}."
    )
