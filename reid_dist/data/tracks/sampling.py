"""Samples a bounded number of boxes per track, spread over time, and prefers large, unoccluded boxes."""

from collections.abc import Iterable, Iterator, Mapping

from reid_dist.data.tracks.box_table import Box
from reid_dist.data.tracks.cropping import clip_box, group_by_frame


def sample_boxes(
    boxes: Iterable[Box],
    spans: Mapping[int, tuple[int, int]],
    size: tuple[int, int],
    max_count: int,
    min_visibility: float,
) -> Iterator[Box]:
    """Yield each track's first and last box, and the best box of each of `max_count` - 2 intervals between them.

    `boxes` are ordered by frame, but the result is not. `spans` maps track IDs to their first and last frame.
    """
    candidates: dict[int, tuple[int, float, Box]] = {}  # the interval index, score and box of each active track
    for frame_boxes in group_by_frame(boxes):
        for box in frame_boxes:
            first, last = spans.get(box.track_id, (-1, -1))
            if box.frame in (first, last):
                yield box
                if candidate := candidates.pop(box.track_id, None):
                    yield candidate[2]
            elif first < box.frame < last and max_count > 2 and not 0 <= box.visibility < min_visibility:
                interval = (box.frame - first - 1) * (max_count - 2) // (last - first - 1)
                best_interval, best_score, best_box = candidates.get(box.track_id, (interval, -1.0, box))
                if interval != best_interval:
                    yield best_box
                    del candidates[box.track_id]
                    best_score = -1.0
                if box.width * box.height > best_score:  # the area is an upper bound of the score
                    score = _score_box(box, frame_boxes, size, min_visibility)
                    if score > best_score:
                        candidates[box.track_id] = interval, score, box


def _score_box(box: Box, frame_boxes: list[Box], size: tuple[int, int], min_inside: float) -> float:
    """Return the area of `box` times the square of its visible fraction, or -1 if `clip_box` rejects it."""
    if not (rectangle := clip_box(box, size, min_inside)):
        return -1
    left, top, right, bottom = rectangle
    overlap_area = 0.0
    for other in frame_boxes:
        if other.left < right and other.left + other.width > left and other is not box:
            width = min(right, other.left + other.width) - max(left, other.left)
            overlap_area += width * max(0, min(bottom, other.top + other.height) - max(top, other.top))
    area = box.width * box.height
    visible_fraction = max(0, (right - left) * (bottom - top) - overlap_area) / area
    return area * min(visible_fraction, box.visibility if box.visibility >= 0 else 1) ** 2
