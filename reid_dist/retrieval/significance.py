"""Estimates how much the score difference between two models depends on the choice of validation identities."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

GroupScores = dict[str, list[float]]
"""Holds the `sizes` and mean `scores`, in percent, of independent groups of queries."""


def compute_group_means(groups: np.ndarray, scores: ArrayLike) -> GroupScores:
    """Return the size and mean score of each group, given each query's 0-based group index and score in [0, 1]."""
    sizes = np.bincount(groups)
    return {"sizes": sizes.tolist(), "scores": (100 * np.bincount(groups, scores) / sizes).round(4).tolist()}


def compute_standard_error(first: Sequence[GroupScores], second: Sequence[GroupScores]) -> float:
    """Return the standard error of the mean score difference, given per-seed scores on the same groups.

    The variance is the sum of the paired variance across groups and the variance across seeds.
    """
    weights = np.array(first[0]["sizes"]) / sum(first[0]["sizes"])
    runs = [np.array([seed["scores"] for seed in setting]) for setting in (first, second)]
    differences = runs[0].mean(0) - runs[1].mean(0)
    residuals = differences - weights @ differences
    variance = np.square(weights * residuals).sum() * len(weights) / max(1, len(weights) - 1)
    return float(np.sqrt(variance + sum((run @ weights).var(ddof=1) / len(run) for run in runs if len(run) > 1)))
