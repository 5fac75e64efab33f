"""Builds the retrieval data for the report: CMC curve, thresholds, and results of typical and worst queries."""

from typing import Any

import numpy as np

from reid_dist.data.datasets.checks import Splits
from reid_dist.data.datasets.matches import Matches
from reid_dist.distributed.context import DistributedContext
from reid_dist.retrieval.features import Features
from reid_dist.retrieval.metrics import compute_query_scores
from reid_dist.retrieval.scores import Ranking
from reid_dist.retrieval.similarity import get_top_k_indices, iterate_similarity_rows
from reid_dist.retrieval.thresholds import describe_thresholds

CMC_LENGTH = 30
EXAMPLE_QUERY_COUNT = 5
EXAMPLE_RESULT_COUNT = 10


def describe_retrieval(
    query: Features, gallery: Features, ranking: Ranking, splits: Splits, context: DistributedContext
) -> dict[str, Any]:
    """Return the content of retrieval.json. It has no examples if `splits` is empty, as for saved features."""
    ranks = ranking.ranks
    assert ranking.pair_counts is not None
    precision = {index: 100 * float(compute_query_scores(ranks[index])[0]) for index in ranks}
    by_precision = sorted(precision, key=lambda index: (precision[index], index))
    quantiles = np.linspace(0.7, 0.3, EXAMPLE_QUERY_COUNT)
    typical = dict.fromkeys(by_precision[int(quantile * len(ranks))] for quantile in quantiles)
    matches = Matches(query, gallery)
    local_context = DistributedContext(context.device)

    def build_example(index: int) -> dict[str, Any]:
        ((_, similarity),) = iterate_similarity_rows(query.vectors[[index]], gallery.vectors, local_context)
        positives, ignored = matches.get_positive_and_ignored_indices(index)
        similarity[ignored] = -np.inf
        results = [
            {"path": splits["gallery"].paths[row], "right": row in positives, "similarity": similarity[row].item()}
            for row in get_top_k_indices(similarity, min(EXAMPLE_RESULT_COUNT, len(similarity) - len(ignored)))
        ]
        path = splits["query"].paths[index]
        return {"path": path, "precision": precision[index], "first_match": int(ranks[index][0]), "results": results}

    first_ranks = np.array([match_ranks[0] for match_ranks in ranks.values()])
    return {
        "cmc": [100 * np.mean(first_ranks <= k).item() for k in range(1, CMC_LENGTH + 1)],
        "typical": [build_example(index) for index in typical if splits],
        "worst": [build_example(index) for index in by_precision[:EXAMPLE_QUERY_COUNT] if splits],
        "thresholds": describe_thresholds(ranking.pair_counts, query.protocol),
    }
