"""Crops MOTChallenge sequences, which have full frames in img1/ and bounding boxes in gt/gt.txt."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
from PIL import Image

from reid_dist.data.datasets.dataset_index import NO_CAMERA, ImageSet, create_image_set
from reid_dist.data.datasets.directories import describe_skipped_files, list_images, list_subdirectories
from reid_dist.data.datasets.mot_labels import assign_splits, check_sequences_unrelated
from reid_dist.data.datasets.patterns import apply_patterns
from reid_dist.data.images import convert_to_rgb, create_decode_pool, read_image
from reid_dist.data.tracks.box_table import UNSET, Box
from reid_dist.data.tracks.cropping import MIN_CROP_SIDE, CropSource, clip_box, save_crops
from reid_dist.data.tracks.selection import describe_classes, select_boxes
from reid_dist.data.tracks.track_file import read_track_file
from reid_dist.errors import UserError, format_item_list

log = logging.getLogger(__name__)


class Crop(NamedTuple):
    """Stores the output path, sequence and bounding box of a cropped image."""

    path: str
    sequence: PurePath
    box: Box


def find_sequences(root: Path, depth: int = 3) -> list[Path]:
    """Return the directories up to `depth` levels below `root` that contain img1/ and gt/gt.txt."""
    if (root / "img1").is_dir():
        return [root] if (root / "gt/gt.txt").is_file() else []
    return [path for child in list_subdirectories(root) if depth for path in find_sequences(child, depth - 1)]


def crop_sequences(
    root: Path, crop_root: Path, min_visibility: float, classes: Sequence[str | int], patterns: Sequence[str]
) -> tuple[dict[str, ImageSet], list[str]]:
    """Save each box as an image under `crop_root`, unless the image is up to date. Return the splits and notes.

    `patterns` label the paths SEQUENCE/TRACK_ID/FRAME.jpg. Without them, each sequence has its own identities.
    """
    if not (directories := find_sequences(root)):
        raise UserError(f"{root} contains no MOT sequence, that is, a directory with img1/ and gt/gt.txt.")
    notes = []
    sequence_by_digest: dict[bytes, PurePath] = {}
    boxes: dict[PurePath, list[Box]] = {}
    sources = {}
    for directory in directories:
        sequence = PurePath(root.name) if directory == root else directory.relative_to(root)
        track_file = read_track_file(directory / "gt/gt.txt")
        frames = _list_frames(directory, list(track_file.boxes))
        first_frame = Path(frames[min(frames)]).read_bytes() if frames else b""
        content_digest = hashlib.sha256(track_file.path.read_bytes() + first_frame).digest()
        if (original := sequence_by_digest.setdefault(content_digest, sequence)) != sequence:
            notes.append(f"{sequence} duplicates {original}, and is skipped.")  # MOT17 has a copy per detector
            continue
        boxes[sequence] = select_boxes(track_file, classes, min_visibility)
        # Sequences of the same name get different output directories, also in concurrent calls.
        relative_path = os.path.relpath(directory.resolve(), crop_root.resolve())
        source_digest = hashlib.sha256(os.fsencode(relative_path) + first_frame).hexdigest()[:8]
        sources[sequence] = track_file, frames, crop_root / f"{sequence.name}-{source_digest}"
    if not patterns:
        check_sequences_unrelated(boxes)
    crops = []
    for sequence, (track_file, frames, output_directory) in sources.items():
        log.info("Cropping %s", sequence)
        saved = _crop_boxes(frames, boxes[sequence], output_directory, min_visibility)
        crops += [Crop(path, sequence, box) for path, box in saved]
        if skipped_count := len(track_file.boxes) - len(saved):
            notes.append(
                f"{sequence}: {skipped_count:,} boxes are ignored, of another class, below --min-visibility "
                f"{min_visibility} or under {MIN_CROP_SIDE} pixels, and are skipped."
            )
            if any(box.class_id != UNSET for box in track_file.boxes):
                notes[-1] += f" Its classes are {describe_classes(track_file)}."
    if not crops:
        raise UserError(f"All boxes of the sequences in {root} were filtered out.{format_item_list(notes, 5)}")
    splits, label_notes = _label_by_patterns(crops, patterns) if patterns else _label_by_sequence(crops)
    return splits, notes + label_notes


def _label_by_sequence(crops: list[Crop]) -> tuple[dict[str, ImageSet], list[str]]:
    sequences = sorted({crop.sequence for crop in crops})
    split_by_sequence = assign_splits(sequences)
    rows = defaultdict(list)
    for path, sequence, box in crops:
        if sequence in split_by_sequence:
            rows[split_by_sequence[sequence]].append((path, f"{sequence.name}_{box.track_id}", NO_CAMERA, box.frame))
    notes = [f"{sequence} is in an unused split." for sequence in sequences if sequence not in split_by_sequence]
    if len(split_by_sequence) > 1:
        notes.append(
            "Each sequence has its own identities. A person who is in two sequences counts as two identities, and can "
            "be in both training and test. If track IDs are shared between sequences, specify --pattern."
        )
    return {split: create_image_set(*zip(*rows[split], strict=True)) for split in rows}, notes


def _label_by_patterns(crops: list[Crop], patterns: Sequence[str]) -> tuple[dict[str, ImageSet], list[str]]:
    by_name = {f"{crop.sequence.as_posix()}/{crop.box.track_id}/{Path(crop.path).name}": crop for crop in crops}
    result = apply_patterns(Path(), by_name, patterns)
    if not result.splits:
        examples = format_item_list(list(by_name), 3)
        raise UserError(f"--pattern matches no SEQUENCE/TRACK_ID/FRAME.jpg, such as:{examples}")
    splits = {}
    for split, images in result.splits.items():
        matched = [by_name[name.removeprefix("./")] for name in images.paths]
        frames = np.array([crop.box.frame for crop in matched], np.int64)
        splits[split] = replace(images, paths=np.array([crop.path for crop in matched], object), frames=frames)
    return splits, describe_skipped_files(result.unmatched, "match no pattern") + result.notes


def _list_frames(sequence: Path, boxes: list[Box]) -> dict[int, str]:
    frames = {int(stem): path for path in list_images(sequence / "img1") if (stem := Path(path).stem).isdecimal()}
    if missing := {box.frame for box in boxes} - frames.keys():
        raise UserError(f"{sequence}/gt/gt.txt references frame {min(missing)}, but img1 has no such image.")
    if boxes and 0 in frames and min(box.frame for box in boxes) > 0 and max(box.frame for box in boxes) < len(frames):
        raise UserError(f"Frames in {sequence}/img1 are 0-based, but gt.txt may be 1-based. Renumber them from 1.")
    return frames


def _crop_boxes(frames: dict[int, str], boxes: list[Box], directory: Path, min_inside: float) -> list[tuple[str, Box]]:
    """Save the `boxes` that have at least the fraction `min_inside` of their area in the frame. Return (path, box)."""

    def get_version(frame: int) -> tuple[float, ...]:
        status = Path(frames[frame]).stat()
        return min_inside, status.st_size, status.st_mtime_ns

    def read_crops(frame: int, frame_boxes: list[Box]) -> list[Image.Image | None]:
        image = convert_to_rgb(read_image(frames[frame]))
        rectangles = (clip_box(box, image.size, min_inside, origin=1) for box in frame_boxes)
        return [image.crop(rectangle) if rectangle else None for rectangle in rectangles]

    with create_decode_pool() as pool:
        crops = save_crops(boxes, CropSource(get_version, read_crops), directory, pool.map)
        return [(str(path), box) for path, box in crops]
