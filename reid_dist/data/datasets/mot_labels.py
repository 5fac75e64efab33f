"""Assigns MOT sequences to splits, and detects sequences that may have identities in common."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations
from pathlib import PurePath

from reid_dist.data.datasets.dataset_index import UNSPLIT
from reid_dist.data.datasets.layout_heuristics import CAMERA
from reid_dist.data.datasets.patterns import SPLIT_BY_NAME, select_splits
from reid_dist.data.tracks.box_table import Box
from reid_dist.errors import UserError

# Matches the name suffixes of the parts of one video, and of MOT17's per-detector copies.
_PART_SUFFIX = re.compile(r"(?i)([_-](train|val|test|half\d?|part\d+|dpm|frcnn|sdp))+$")
_CAMERA_NUMBER = re.compile(r"(?i)(?<![a-z])(cam|camera|view)[ _-]?\d+")  # within a name, as in lobby_cam1


def assign_splits(sequences: Sequence[PurePath]) -> dict[PurePath, str]:
    """Map each used sequence to the split that its parent directory names, such as DanceTrack's train1 or train2."""
    names = {sequence: re.sub(r"[_-]?(\d+|half)$", "", sequence.parent.name.lower()) for sequence in sequences}
    split_by_name = {name: split for split, name in select_splits(names.values()).items()}
    if set(names.values()) - SPLIT_BY_NAME.keys() or set(split_by_name.values()) != {"train", "test"}:
        return dict.fromkeys(sequences, UNSPLIT)
    return {sequence: split_by_name[name] for sequence, name in names.items() if name in split_by_name}


def check_sequences_unrelated(boxes: Mapping[PurePath, Sequence[Box]]) -> None:
    """Raise `UserError` if two sequences may contain the same person, who would get two identity labels."""
    groups: dict[tuple[str, Hashable], list[PurePath]] = defaultdict(list)
    for sequence in boxes:
        scene = tuple("" if CAMERA.fullmatch(name) else _CAMERA_NUMBER.sub("", name) for name in sequence.parts)
        groups["are named like cameras of one scene", scene].append(sequence)
        groups["are named like parts of one video", _PART_SUFFIX.sub("", sequence.name)].append(sequence)
    for (reason, _), sequences in groups.items():
        if len(sequences) > 1:
            raise _create_ambiguity_error(sequences[0], sequences[1], reason)
    extents = {}
    for sequence in filter(boxes.get, boxes):
        frames = [box.frame for box in boxes[sequence]]
        extents[sequence] = min(frames), max(frames), {box.track_id for box in boxes[sequence]}
    for first, second in combinations(extents, 2):
        # Numbered clips of equal length, as in DanceTrack, have equal track IDs by coincidence.
        if extents[first] == extents[second] and re.sub(r"\d", "", first.name) != re.sub(r"\d", "", second.name):
            reason = "have the same track IDs and frame range, like cameras of one scene"
            raise _create_ambiguity_error(first, second, reason)


def _create_ambiguity_error(first: PurePath, second: PurePath, reason: str) -> UserError:
    separate = ["{split}" if name.lower() in SPLIT_BY_NAME else "{identity}" for name in first.parts]
    wildcard = "{camera}" if "cameras" in reason else "*"
    shared = [field if a == b else wildcard for field, a, b in zip(separate, first.parts, second.parts, strict=False)]
    shared_option, separate_option = (f"--pattern '{'/'.join(fields)}/{{identity}}/*'" for fields in (shared, separate))
    return UserError(
        f"The sequences {first} and {second} {reason}, so the same people could be in both training and test. "
        "Specify the scope of their track IDs with a pattern for SEQUENCE/TRACK_ID/FRAME.jpg:\n"
        f"  if one ID is one person in both: {shared_option}\n"
        f"  if no person is in both: {separate_option}{' --separate-identities' * ('{split}' in separate)}\n"
        "If they show the same people under different IDs, pass only one of them."
    )
