"""Computes similarity thresholds that separate positive (same identity) from negative (different identity) pairs."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from reid_dist.data.datasets.dataset_index import encode_labels
from reid_dist.data.datasets.matches import CROSS_CAMERA, LabelledSet, Matches

_BIN_COUNT = 1 << 16
_REPORT_BIN_COUNT = 128
_SELF_SIMILARITY = 1 - 1e-5  # a higher similarity means that the gallery image is the query image


class PairCounts:
    """Accumulates cosine similarity histograms, indexed by (cross-camera, same-camera) x (positive, negative).

    Positive pairs that are close in time count as same-camera pairs.
    """

    def __init__(self, query: LabelledSet, gallery: LabelledSet) -> None:
        self.matches = Matches(query, gallery)
        self.counts = np.zeros((2, 2, _BIN_COUNT), np.int64)
        _, cameras = encode_labels(np.concatenate([query.cameras, gallery.cameras]))
        self.query_cameras, self.gallery_cameras = np.split(cameras, [len(query.cameras)])

    def count_rows(self, rows: Iterable[tuple[int, np.ndarray]]) -> Iterator[tuple[int, np.ndarray]]:
        """Add each (query, similarities) pair in `rows` to the histograms, and yield it unchanged."""
        for query, similarity in rows:
            bins = np.floor(similarity * (_BIN_COUNT // 2)).clip(-_BIN_COUNT // 2, _BIN_COUNT // 2 - 1).astype(np.intp)
            positives, ignored = self.matches.get_positive_and_ignored_indices(query)
            is_within_camera = self.gallery_cameras == self.query_cameras[query]
            is_within_camera[ignored] = True
            bins += np.where(is_within_camera, 7, 3) * (_BIN_COUNT // 2)
            bins[positives] -= _BIN_COUNT
            bins[ignored] -= _BIN_COUNT
            np.add.at(self.counts.reshape(-1), bins, 1)
            np.subtract.at(self.counts.reshape(-1), bins[ignored[similarity[ignored] > _SELF_SIMILARITY]], 1)
            yield query, similarity


def is_measurable(false_match_rate: float, negative_count: int) -> bool:
    """Return whether `false_match_rate` corresponds to at least one of `negative_count` pairs."""
    return false_match_rate * negative_count >= 1


def compute_operating_points(counts: np.ndarray, false_match_rates: Iterable[float]) -> list[dict[str, float]]:
    """Return the lowest threshold that does not exceed each of `false_match_rates`, with its exact rates.

    `counts` holds the similarity histograms of the positive and the negative pairs.
    """
    accepted = np.pad(counts[:, ::-1].cumsum(1)[:, ::-1], [(0, 0), (0, 1)])
    true_rate, false_rate = accepted / np.maximum(accepted[:, :1], 1)
    thresholds = 2 * np.arange(_BIN_COUNT + 1) / _BIN_COUNT - 1
    columns = {"threshold": thresholds, "true_match_rate": true_rate, "false_match_rate": false_rate}
    bin_indices = (np.argmax(false_rate <= rate) for rate in false_match_rates)
    return [{name: values[index].item() for name, values in columns.items()} for index in bin_indices]


def describe_thresholds(counts: np.ndarray, protocol: str = CROSS_CAMERA) -> dict[str, Any]:
    """Summarize `PairCounts.counts` for the report: coarse histograms, the ROC curve and measurable thresholds."""
    summaries = {}
    names = [protocol, "within a camera"] if protocol == CROSS_CAMERA else [protocol]
    for name, histograms in zip(names, counts, strict=False):
        positive_count, negative_count = histograms.sum(1).tolist()
        if positive_count and negative_count:
            curve = compute_operating_points(histograms, np.geomspace(1 / negative_count, 1, 40))
            rates = [10.0**-n for n in range(1, 12) if is_measurable(10.0**-n, negative_count)]
            points = compute_operating_points(histograms, rates)
            summaries[name] = {
                "pairs": [positive_count, negative_count],
                "histograms": histograms.reshape(2, _REPORT_BIN_COUNT, -1).sum(2).tolist(),
                "roc": [[point["false_match_rate"], point["true_match_rate"]] for point in curve],
                "points": [{"wanted": rate, **point} for rate, point in zip(rates, points, strict=True)],
            }
    return summaries
