"""Selects the evaluation protocol, and the positive and ignored gallery images of each query."""

from typing import Protocol

import numpy as np

from reid_dist.data.datasets.dataset_index import NO_FRAME, ImageSet, encode_labels

CROSS_CAMERA, CAMERA_FREE, TIME_SEPARATED = "cross-camera", "camera-free", "time-separated"
_MIN_FRAME_GAP, _MAX_FRAME_GAP = 10, 150


class LabelledSet(Protocol):
    """Provides the labels of a set of images or features."""

    @property
    def identities(self) -> np.ndarray: ...

    @property
    def cameras(self) -> np.ndarray: ...

    @property
    def frames(self) -> np.ndarray | None: ...


def select_protocol(*sets: ImageSet) -> str:
    """Return the evaluation protocol for the test `sets`. Frame numbers apply unless an identity has two cameras."""
    if any(images.has_frames() for images in sets):
        tracks = {track for images in sets for track in zip(images.identities, images.cameras, strict=True)}
        if len(tracks) == len({identity for identity, _ in tracks}):
            return TIME_SEPARATED
    return CROSS_CAMERA if len({camera for images in sets for camera in images.cameras.tolist()}) > 1 else CAMERA_FREE


def compute_frame_gaps(identity_codes: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Return each image's minimum frame distance to a positive: half of its track's duration.

    It is clamped to [_MIN_FRAME_GAP, _MAX_FRAME_GAP]. The lower bound is reduced to the median duration if that is
    less, so at least half of the tracks have a match.
    """
    first_frames = np.full(len(frames), frames.max(initial=0))
    last_frames = np.full(len(frames), NO_FRAME)
    np.minimum.at(first_frames, identity_codes, frames)
    np.maximum.at(last_frames, identity_codes, frames)
    durations = last_frames - first_frames
    median_duration = int(np.median(durations[durations > 0])) if (durations > 0).any() else 1
    gaps = ((durations + 1) // 2).clip(min(_MIN_FRAME_GAP, median_duration), _MAX_FRAME_GAP)
    return np.where(frames == NO_FRAME, 0, gaps[identity_codes])


class Matches:
    """Indexes the gallery by identity. The frame numbers of an identity, if any, must have a common time base."""

    def __init__(self, query: LabelledSet, gallery: LabelledSet) -> None:
        self.query_cameras, self.gallery_cameras = query.cameras, gallery.cameras
        _, codes = encode_labels(np.concatenate([query.identities, gallery.identities]))
        query_codes, gallery_codes = np.split(codes, [len(query.identities)])
        self.query_frames, self.gallery_frames = (
            np.full(len(side.identities), NO_FRAME) if side.frames is None else side.frames for side in (query, gallery)
        )
        self.frame_gaps = compute_frame_gaps(codes, np.concatenate([self.query_frames, self.gallery_frames]))
        self.order = np.argsort(gallery_codes, kind="stable")
        self.starts = np.searchsorted(gallery_codes[self.order], query_codes, "left")
        self.stops = np.searchsorted(gallery_codes[self.order], query_codes, "right")

    def get_positive_and_ignored_indices(self, query_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the gallery indices of a query's positives and ignored matches (same camera, near frame)."""
        indices = self.order[self.starts[query_index] : self.stops[query_index]]
        is_near = np.abs(self.gallery_frames[indices] - self.query_frames[query_index]) < self.frame_gaps[query_index]
        is_ignored = is_near | (self.gallery_cameras[indices] == self.query_cameras[query_index])
        return indices[~is_ignored], indices[is_ignored]

    def find_unmatched_queries(self) -> list[int]:
        """Return the indices of the queries that have no positive."""
        return [index for index in range(len(self.starts)) if not len(self.get_positive_and_ignored_indices(index)[0])]

    def count_negative_pairs(self) -> int:
        """Return the number of (query, gallery) pairs with different identities."""
        return int((len(self.order) - (self.stops - self.starts)).sum())
