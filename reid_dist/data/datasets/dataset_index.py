"""Stores the image paths and labels of a dataset, and encodes label arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Self

import numpy as np

from reid_dist.errors import UserError

JUNK = -1  # the identity label of ignored images in Market-1501 and in feature files
NO_CAMERA = ""
NO_FRAME = -1
NO_IDENTITY = ""
NO_TRACK = -1
UNSPLIT = "all"
LABEL_FREE_HINT = "To train with no identity labels, pass --config label_free."
Labels = Sequence[object]


@dataclass(frozen=True)
class ImageSet:
    """Stores parallel arrays with one element per image. Identities and cameras are numbers or strings."""

    paths: np.ndarray
    identities: np.ndarray
    cameras: np.ndarray
    frames: np.ndarray
    """Contains the int64 video frame number of each image, or `NO_FRAME`."""
    tracks: np.ndarray
    """Contains the int64 track index of each image whose identity is left to clustering, or `NO_TRACK`."""

    def __len__(self) -> int:
        return len(self.paths)

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return the images selected by `indices`, an integer array or a boolean mask."""
        return replace(self, **{field.name: getattr(self, field.name)[indices] for field in fields(self)})

    def has_frames(self) -> bool:
        return bool((self.frames != NO_FRAME).any())

    def has_identities(self) -> bool:
        return NO_IDENTITY not in self.identities.tolist()

    def drop_frames(self) -> Self:
        return replace(self, frames=np.full(len(self), NO_FRAME))

    def compute_counts(self) -> dict[str, int]:
        cameras = set(self.cameras.tolist()) - {NO_CAMERA}
        identities = set(self.identities.tolist()) - {NO_IDENTITY}
        return {"images": len(self), "identities": len(identities), "cameras": len(cameras)}


@dataclass(frozen=True)
class DatasetIndex:
    """Stores a dataset's predefined splits: any of train, query, gallery and test, or only `UNSPLIT`."""

    root: Path
    layout: str
    splits: dict[str, ImageSet]
    split_locations: dict[str, str] = field(default_factory=dict)
    """Maps each split name to its actual or expected location, for error messages."""
    notes: tuple[str, ...] = ()
    """Contains messages for the user about how the dataset was read."""

    def require_split(self, split: str) -> ImageSet:
        """Return the images of `split`. Raise `UserError` if the split is missing or empty."""
        source = self.split_locations.get(split, f"{split} split in {self.root}")
        if split not in self.splits:
            raise UserError(f"The {split} split is missing: there is no {source}.")
        if not len(self.splits[split]):
            raise UserError(f"The {split} split is empty: there are no images in {source}.")
        return self.splits[split]


def create_image_set(
    paths: Sequence[str],
    identities: Labels,
    cameras: Labels | None = None,
    frames: Sequence[int] | None = None,
    tracks: Sequence[int] | None = None,
) -> ImageSet:
    """Return an `ImageSet` sorted by path, so that the result does not depend on the input order."""
    images = ImageSet(
        np.array(paths, dtype=object),
        _create_label_array(identities),
        _create_label_array([NO_CAMERA] * len(paths) if cameras is None else cameras),
        np.full(len(paths), NO_FRAME) if frames is None else np.array(frames, np.int64),
        np.full(len(paths), NO_TRACK) if tracks is None else np.array(tracks, np.int64),
    )
    sort_keys = [encode_labels(column)[1] for column in (images.cameras, images.identities, images.paths)]
    return images.select_rows(np.lexsort(sort_keys))


def index_tracks(images: ImageSet) -> ImageSet:
    """Number the tracks in order of their first image. An image with `NO_TRACK` becomes a track of its own."""
    keys = np.where(images.tracks == NO_TRACK, -1 - np.arange(len(images)), images.tracks)
    _, first_rows, codes = np.unique(keys, return_index=True, return_inverse=True)
    return replace(images, tracks=encode_labels(first_rows)[1][codes])


def concatenate_image_sets(sets: Sequence[ImageSet]) -> ImageSet:
    """Concatenate `sets`, and prefix each identity with the 1-based index of its set."""
    identities = (
        convert_labels_to_text(images.identities, f"{n}/")
        if images.has_identities()
        else np.full(len(images), NO_IDENTITY, object)
        for n, images in enumerate(sets, 1)
    )
    return ImageSet(
        np.concatenate([images.paths for images in sets]),
        np.concatenate(list(identities)),
        np.concatenate([convert_labels_to_text(images.cameras) for images in sets]),
        np.concatenate([images.frames for images in sets]),
        np.concatenate([images.tracks for images in sets]),
    )


def encode_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted unique labels, and the index of each element of `labels` in that array."""
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)
    codes = {label: code for code, label in enumerate(sorted(set(labels)))}
    return np.array(list(codes), dtype=object), np.fromiter(map(codes.__getitem__, labels), np.intp, len(labels))


def convert_labels_to_text(labels: np.ndarray, prefix: str = "") -> np.ndarray:
    """Return `labels` as an object array of strings that start with `prefix`."""
    names, codes = encode_labels(labels)
    return np.array([f"{prefix}{name}" for name in names.tolist()], dtype=object)[codes]


def convert_image_labels_to_text(images: ImageSet) -> ImageSet:
    return replace(
        images, identities=convert_labels_to_text(images.identities), cameras=convert_labels_to_text(images.cameras)
    )


def _create_label_array(labels: Labels) -> np.ndarray:
    # Strings use dtype object because NumPy's fixed-width dtype pads every label to the longest.
    return np.array(labels, dtype=object if len(labels) and isinstance(labels[0], str) else None)
