"""Implements `manifest`, which labels images by path patterns or crops tracks, and writes a CSV file."""

import hashlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reid_dist.data.datasets.dataset_index import UNSPLIT, ImageSet, convert_labels_to_text
from reid_dist.data.datasets.directories import describe_skipped_files, list_relative_images
from reid_dist.data.datasets.inspection import select_samples
from reid_dist.data.datasets.manifest import write_manifest
from reid_dist.data.datasets.mot import crop_sequences
from reid_dist.data.datasets.patterns import apply_patterns, compile_pattern
from reid_dist.data.datasets.suggestions import suggest_patterns
from reid_dist.data.tracks.camera_crops import CropOptions, crop_cameras
from reid_dist.errors import UserError, format_item_list
from reid_dist.storage.csv_files import write_csv
from reid_dist.storage.files import validate_output_path, write_atomically, write_text

_TRACK_COLUMNS = ("path", "camera", "track", "frame", "source_left", "source_top", "source_width", "source_height")


def create_manifest(
    root: Path,
    output_path: Path,
    patterns: Sequence[str],
    crop_directory: Path | None,
    min_visibility: float,
    separate_identities: bool,
    classes: Sequence[str | int],
) -> dict[str, Any]:
    """Write a manifest of the images under `root` to `output_path`, and return its counts, samples and notes."""
    if not root.is_dir():
        raise UserError(f"There is no directory {root}.{' A video requires --tracks.' * root.is_file()}")
    if not (patterns or crop_directory):
        hint = suggest_patterns(root, list_relative_images(root, []))
        raise UserError(f"Pass --pattern or, for MOT sequences, --crops. {hint}")
    if classes and not crop_directory:
        raise UserError("--classes selects the boxes of MOT sequences, so it requires --crops.")
    if len({any(name == "camera" for name, _ in compile_pattern(pattern).fields) for pattern in patterns}) > 1:
        raise UserError(f"Include {{camera}} in every pattern or in none, but --pattern is {list(patterns)}.")
    validate_output_path(output_path, ".csv")
    unmatched: list[str] = []
    if crop_directory:
        splits, notes = crop_sequences(root, crop_directory, min_visibility, classes, patterns)
    else:
        splits, unmatched, notes = _label_by_patterns(root, patterns)
    if separate_identities and "train" in splits:
        train = splits["train"]
        splits["train"] = replace(train, identities=convert_labels_to_text(train.identities, "train/"))
    rows = {"" if name == UNSPLIT else name: _make_paths_relative(splits[name], output_path) for name in splits}
    _save_manifest(output_path, lambda path: write_manifest(path, rows))
    counts = {name: images.compute_counts() for name, images in splits.items()}
    samples = select_samples(splits)
    return {"out": str(output_path), **counts, "samples": samples, "unmatched": len(unmatched), "notes": notes}


def create_track_manifest(
    root: Path, tracks: Path, output_path: Path, crop_directory: Path, options: CropOptions
) -> dict[str, Any]:
    """Crop `tracks` from the videos or frames at `root`, write their manifest, and return its counts and notes."""
    validate_output_path(output_path, ".csv")
    prefix = Path(os.path.relpath(crop_directory.resolve(), output_path.parent.resolve()))
    crop_counts: Counter[tuple[str, int]] = Counter()
    notes: list[str] = []

    def iterate_rows() -> Iterator[tuple[object, ...]]:
        for camera, path, box in crop_cameras(root, tracks, crop_directory, options, notes):
            crop_counts[camera, box.track_id] += 1
            coordinates = (round(value, 2) for value in (box.left, box.top, box.width, box.height))
            yield prefix.joinpath(*path.parts[-3:]).as_posix(), camera, box.track_id, box.frame, *coordinates
        if not crop_counts:
            raise UserError(f"{tracks} has no tracks to crop from {root}.{format_item_list(notes, 5)}")

    _save_manifest(output_path, lambda path: write_csv(path, _TRACK_COLUMNS, iterate_rows()))
    camera_count = len({camera for camera, _ in crop_counts})
    counts = {"images": crop_counts.total(), "tracks": len(crop_counts), "cameras": camera_count}
    return {"out": str(output_path), **counts, "notes": notes}


def _label_by_patterns(root: Path, patterns: Sequence[str]) -> tuple[dict[str, ImageSet], list[str], list[str]]:
    skipped: list[str] = []
    files = list_relative_images(root, skipped)
    result = apply_patterns(root, files, patterns)
    if not result.splits:
        hint = suggest_patterns(root, files)
        raise UserError(f"No image in {root} matches --pattern. Example paths:{format_item_list(files, 3)}\n{hint}")
    notes = describe_skipped_files(result.unmatched, "match no pattern") + result.notes
    return result.splits, result.unmatched, notes + describe_skipped_files(skipped)


def _make_paths_relative(images: ImageSet, manifest: Path) -> ImageSet:
    """Return `images` with paths relative to the directory of `manifest`, so that both can be moved together."""
    common = os.path.commonpath([Path(path).parent for path in (min(images.paths), max(images.paths))])
    prefix = os.path.relpath(Path(common).resolve(), manifest.parent.resolve())
    paths = [(prefix + path[len(common.rstrip("/")) :]).removeprefix("./") for path in images.paths]
    return replace(images, paths=np.array(paths, dtype=object))


def _save_manifest(path: Path, write: Callable[[Path], None]) -> None:
    """Save what `write` writes, unless `path` matches neither that content nor a digest in its hidden sidecar."""
    with tempfile.TemporaryDirectory() as directory:
        write(new_path := Path(directory, path.name))
        digest_path = path.with_name(f".{path.name}.sha256")
        new_digest = _compute_digest(new_path)
        old_digest = _compute_digest(path) if path.is_file() else new_digest
        if old_digest != new_digest and not (digest_path.is_file() and old_digest.encode() in digest_path.read_bytes()):
            raise UserError(f"{path} exists and was modified or not written by reid-dist. Move it, or change --out.")
        write_text(digest_path, f"{old_digest}\n{new_digest}\n")  # both, so that a crash before the rename is harmless
        with write_atomically(path) as temporary_path:
            shutil.copyfile(new_path, temporary_path)


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
