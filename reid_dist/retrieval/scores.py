"""Scores query features against gallery features, with the queries distributed across the ranks."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from reid_dist.data.datasets.matches import LabelledSet, Matches
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import UserError
from reid_dist.retrieval.features import Features
from reid_dist.retrieval.metrics import rank_rows, summarize_ranks
from reid_dist.retrieval.similarity import iterate_similarity_rows
from reid_dist.retrieval.thresholds import PairCounts, compute_operating_points, is_measurable


@dataclass(frozen=True)
class EvaluationOptions:
    """Selects re-ranking and the false-match rate at which to report a threshold."""

    rerank: bool = False
    false_match_rate: float | None = None

    def __post_init__(self) -> None:
        if self.false_match_rate is not None and not 0 < self.false_match_rate < 1:
            raise UserError(f"The false-match rate must be in (0, 1), such as 0.001, not {self.false_match_rate}.")

    def check_measurable(self, query: LabelledSet, gallery: LabelledSet) -> None:
        """Raise `UserError` if `false_match_rate` corresponds to less than one negative pair."""
        rate = self.false_match_rate
        if rate and not is_measurable(rate, pair_count := Matches(query, gallery).count_negative_pairs()):
            raise UserError(
                f"Measuring a false-match rate of {rate:g} requires {math.ceil(1 / rate):,} negative pairs "
                f"(different identities), but the data has {pair_count:,}. Choose a higher rate."
            )


DEFAULT_OPTIONS = EvaluationOptions()


@dataclass(frozen=True)
class Ranking:
    """Stores the result of `rank_gallery`, which is identical in every process."""

    scores: dict[str, Any]
    ranks: dict[int, np.ndarray]
    """Maps each query index to the sorted ranks of its positives."""
    pair_counts: np.ndarray | None
    """Holds the `PairCounts` histograms, computed without re-ranking."""


def rank_gallery(
    query: Features,
    gallery: Features,
    context: DistributedContext,
    options: EvaluationOptions = DEFAULT_OPTIONS,
    count_pairs: bool = False,
) -> Ranking:
    """Rank the gallery for each query, by cosine similarity or by re-ranking."""
    options.check_measurable(query, gallery)
    pairs = PairCounts(query, gallery) if count_pairs or options.false_match_rate else None
    rows = iterate_similarity_rows(query.vectors, gallery.vectors, context)
    rows = pairs.count_rows(rows) if pairs else rows
    if options.rerank:
        from reid_dist.retrieval.reranking import iterate_reranked_rows

        deque(rows if pairs else (), maxlen=0)  # consumes the rows, to fill the histograms
        rows = iterate_reranked_rows(query.vectors, gallery.vectors, context)
    gathered_ranks = context.all_gather_object(rank_rows(rows, Matches(query, gallery)))
    ranks = {index: match_ranks for shard in gathered_ranks for index, match_ranks in shard.items()}
    scores = summarize_ranks(ranks, len(query.vectors))
    counts = np.sum(context.all_gather_object(pairs.counts), 0) if pairs else None
    scores["protocol"] = query.protocol
    if options.false_match_rate and counts is not None:
        scores |= compute_operating_points(np.stack([counts[0, 0], counts[:, 1].sum(0)]), [options.false_match_rate])[0]
    return Ranking(scores, ranks, counts)
