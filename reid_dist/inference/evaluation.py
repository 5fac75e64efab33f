"""Scores a model on a dataset, with the work distributed across the ranks."""

import logging
import os
from typing import Any

import numpy as np

from reid_dist.data.datasets.checks import Splits, find_problems, find_unknown_classes, get_query_and_gallery
from reid_dist.data.datasets.dataset_index import ImageSet, convert_labels_to_text, encode_labels
from reid_dist.data.datasets.inspection import build_dataset_notes
from reid_dist.data.datasets.label_checks import find_label_problems, normalize_label
from reid_dist.data.datasets.layouts import read_dataset_index
from reid_dist.data.datasets.leak_detection import compute_trained_mask
from reid_dist.data.datasets.matches import select_protocol
from reid_dist.data.datasets.problems import Problem, report_problems
from reid_dist.data.datasets.scan import deduplicate_images, scan_images
from reid_dist.data.datasets.splits import Splitter, get_training_images, is_unsplit
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import UserError
from reid_dist.inference.embedder import Embedder
from reid_dist.retrieval.features import Features
from reid_dist.retrieval.metrics import compute_query_scores
from reid_dist.retrieval.scores import DEFAULT_OPTIONS, EvaluationOptions, rank_gallery
from reid_dist.retrieval.significance import GroupScores, compute_group_means
from reid_dist.storage.training_history import UNKNOWN_DATA_WARNING, TrainingHistory

log = logging.getLogger(__name__)


def embed_splits(embedder: Embedder, splits: Splits, context: DistributedContext) -> tuple[Features, Features]:
    log.info("Scoring %s queries against %s images", f"{len(splits['query']):,}", f"{len(splits['gallery']):,}")
    # Copies of an image share one feature, so that they tie exactly.
    unique_images, indices = deduplicate_images(splits)
    vectors = embedder.embed_distributed(unique_images, context)
    protocol = select_protocol(splits["query"], splits["gallery"])
    query, gallery = (
        Features(vectors[indices[name]], images.identities, images.cameras, images.frames, protocol)
        for name, images in zip(("query", "gallery"), get_query_and_gallery(splits), strict=True)
    )
    return query, gallery


def score_model(
    embedder: Embedder, splits: Splits, context: DistributedContext, options: EvaluationOptions = DEFAULT_OPTIONS
) -> dict[str, Any]:
    """Return retrieval scores for query and gallery splits, or the top-1 accuracy for a test split."""
    return score_by_group(embedder, splits, context, options)[0]


def score_by_group(
    embedder: Embedder, splits: Splits, context: DistributedContext, options: EvaluationOptions = DEFAULT_OPTIONS
) -> tuple[dict[str, Any], GroupScores]:
    """Return the scores of `score_model`, and the mAP per identity or the accuracy per group of images."""
    if "test" not in splits:
        query, gallery = embed_splits(embedder, splits, context)
        ranking = rank_gallery(query, gallery, context, options)
        query_indices = sorted(ranking.ranks)
        precisions = [compute_query_scores(ranking.ranks[index])[0] for index in query_indices]
        return ranking.scores, compute_group_means(encode_labels(query.identities[query_indices])[1], precisions)
    if options != DEFAULT_OPTIONS:
        raise UserError("Re-ranking and thresholds apply to re-identification, and the model has task=classification.")
    test = splits["test"]
    unique_images, indices = deduplicate_images(splits)
    predictions = np.array(embedder.classify(unique_images, context), dtype=object)[indices["test"]]
    is_correct = predictions == convert_labels_to_text(test.identities)
    scores = {"top1": 100 * is_correct.mean().item(), "images": len(test)}
    return scores, compute_group_means(np.arange(len(test)) % 100, is_correct)


def read_test_splits(data: str | os.PathLike[str], model: Embedder, history: TrainingHistory) -> Splits:
    """Read and validate the test splits of the dataset `data` for `model`, whose training images are `history`."""
    splitter = Splitter(**model.split)
    if splitter.task == "classification" and not model.classes:
        raise UserError("An exported classifier outputs no class logits. Evaluate its run directory instead.")
    dataset = read_dataset_index(data, splitter.task, "unused")
    # If the model stores no image hashes, as in an export, only its stored split can exclude its training images.
    lacks_hashes = model.train_image_hashes is None
    uses_stored_split = lacks_hashes and is_unsplit(dataset) and splitter.is_possible_source_dataset(dataset)
    if is_unsplit(dataset) and not uses_stored_split:
        splits = scan_images(splitter.select_unseen_splits(dataset, history))
        if excluded_count := len(get_training_images(dataset)) - len(splits.get("gallery", splits.get("test", ()))):
            log.info("Leaving out %s images that the model trained on, by image or identity.", f"{excluded_count:,}")
    else:
        splits = scan_images(splitter.create_splits(dataset, needs_train=False))
    problems = find_problems(splits, history)
    if "test" in splits:
        problems.append(find_unknown_classes(splits["test"], model.classes))
    elif "train" in dataset.splits and not is_unsplit(dataset):
        problems += _find_identity_overlap(dataset.splits["train"], splits, history)
    report_problems(list({str(problem): problem for problem in problems}.values()))
    for note in build_dataset_notes(dataset, splits, splitter if uses_stored_split else None):
        log.info("%s", note)
    if not history.is_complete:
        log.warning(UNKNOWN_DATA_WARNING)
    return splits


def _find_identity_overlap(train: ImageSet, splits: Splits, history: TrainingHistory) -> list[Problem]:
    """Return the label problems between `splits` and the images of `train` that the model may have trained on."""
    test_labels = {label for images in splits.values() for label in convert_labels_to_text(images.identities)}
    normalized_labels = set(map(normalize_label, test_labels))
    labels, codes = encode_labels(convert_labels_to_text(train.identities))
    overlap = train.select_rows(
        np.array([normalize_label(label) in normalized_labels for label in labels], bool)[codes]
    )
    if len(history.digests) and len(overlap):
        overlap = overlap.select_rows(compute_trained_mask(history, scan_images({"train": overlap})["train"], "reid"))
    return find_label_problems({"train": overlap, **splits}) if len(overlap) else []
