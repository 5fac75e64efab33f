"""Implements P x K sampling: every batch contains P distinct identities with K images each."""

import numpy as np


def sample_epoch_batches(labels: np.ndarray, steps: int, p: int, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return (steps, p * k) image indices, given `labels` that are contiguous integers from 0.

    Identities are sampled in proportion to their image counts. An image repeats only once its identity is exhausted.
    """
    counts = np.bincount(labels)
    appearances = _allocate_counts(counts, steps * p, steps, rng)

    # A group is one appearance of one identity: the next k images of its shuffled list, which wraps around.
    order = rng.permutation(len(counts))
    identity = np.repeat(order, appearances[order])
    ordinal = np.arange(steps * p) - np.repeat(np.cumsum(appearances[order]) - appearances[order], appearances[order])
    shuffled = rng.permutation(len(labels))
    shuffled = shuffled[np.argsort(labels[shuffled], kind="stable")]
    first_image = np.cumsum(counts) - counts
    groups = shuffled[first_image[identity, None] + (ordinal[:, None] * k + np.arange(k)) % counts[identity, None]]

    # Arrange the groups in p rows with one column per step. An identity has at most `steps` consecutive groups, so they
    # are in distinct columns. Only identities that cannot extend into an adjacent row are shuffled within a row.
    rows = np.arange(steps * p).reshape(p, steps)
    for row in rows:
        is_interior = (identity[row] != identity[row[0]]) & (identity[row] != identity[row[-1]])
        row[is_interior] = rng.permutation(row[is_interior])
    return groups[rows.T[rng.permutation(steps)]].reshape(steps, p * k)


def sample_balanced_batches(
    labels: np.ndarray, groups: np.ndarray, steps: int, batch_size: int, k: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (steps, batch_size) image indices, in which the `k` images of a label are spread evenly over its `groups`.

    `groups` are subsets of labels, such as their cameras. If there are too few labels, each one supplies more images.
    """
    p = min(batch_size // k, labels.max() + 1)
    k = -(-batch_size // p)
    drawn_labels = labels[sample_epoch_batches(labels, steps, p, 1, rng)][..., None]
    # Each group has a total weight of 1, and each of the k draws falls into its own stratum of the label's weight.
    order = rng.permutation(len(labels))
    order = order[np.lexsort([rng.permutation(groups.max() + 1)[groups[order]], labels[order]])]
    cumulative_weights = np.append(0, np.cumsum(1 / np.bincount(groups)[groups[order]]))
    starts = np.append(0, np.cumsum(np.bincount(labels)))
    low, high = cumulative_weights[starts[drawn_labels]], cumulative_weights[starts[drawn_labels + 1]]
    targets = low + (high - low) * (np.arange(k) + rng.random((steps, p, k))) / k
    positions = np.searchsorted(cumulative_weights, targets, "right") - 1
    return order[positions.clip(starts[drawn_labels], starts[drawn_labels + 1] - 1)].reshape(steps, -1)[:, :batch_size]


def _allocate_counts(weights: np.ndarray, total: int, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return integers of at most `max_count` that sum to `total` and are proportional to `weights` in expectation."""
    capped = np.zeros(len(weights), dtype=bool)
    while True:
        remaining = total - max_count * capped.sum()
        weight_sum = weights[~capped].sum()
        exceeds_cap = ~capped & (weights * remaining > max_count * weight_sum)
        if not exceeds_cap.any():
            break
        capped |= exceeds_cap
    # Systematic sampling in integers rounds each count up with a probability equal to its fractional part.
    order = rng.permutation(np.flatnonzero(~capped))
    counts = np.full(len(weights), max_count)
    counts[order] = np.diff((np.cumsum(weights[order]) * remaining + rng.integers(weight_sum)) // weight_sum, prepend=0)
    return counts
