"""Validates a scanned dataset before training and evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from reid_dist.data.datasets.dataset_index import NO_TRACK, convert_labels_to_text, encode_labels
from reid_dist.data.datasets.label_checks import ImageSets, find_label_problems, find_match_problems
from reid_dist.data.datasets.leak_detection import compute_trained_mask, match_by_identity
from reid_dist.data.datasets.matches import CAMERA_FREE, CROSS_CAMERA, TIME_SEPARATED, select_protocol
from reid_dist.data.datasets.problems import Problem, filter_problems
from reid_dist.data.datasets.scan import ScannedImages
from reid_dist.storage.training_history import NO_HISTORY, TrainingHistory

Splits = Mapping[str, ScannedImages]

_MATCH_RULES = {
    CROSS_CAMERA: "its identity from another camera",
    CAMERA_FREE: "another image of its identity",
    TIME_SEPARATED: "its identity in a distant frame",
}


def get_query_and_gallery(splits: Splits) -> tuple[ScannedImages, ScannedImages]:
    """Return the sets to evaluate. Unless the protocol is cross-camera, pixel digests replace the cameras."""
    query, gallery = splits["query"], splits["gallery"]
    if select_protocol(query, gallery) == CROSS_CAMERA:
        return query.drop_frames(), gallery.drop_frames()
    return replace(query, cameras=query.pixel_digests), replace(gallery, cameras=gallery.pixel_digests)


def find_problems(
    splits: Splits,
    history: TrainingHistory = NO_HISTORY,
    sources: Sequence[ImageSets] = (),
    allow_near_duplicates: bool = False,
) -> list[Problem]:
    """Return the problems in `splits`, fatal ones first. `history` identifies the model's earlier training images.

    If `splits` concatenates several datasets, `sources` contains each dataset with its original labels.
    With `allow_near_duplicates`, near-duplicates of training images in the test splits are not fatal.
    """
    problems = [find_unreadable_images(splits)]
    if not any((images.errors == "").any() for images in splits.values()):
        summary = "No image can be read. Manifest paths are relative to the manifest's directory. First errors"
        return [Problem(True, summary, problems[0].items[:3])]
    problems += [problem for source in sources or [splits] for problem in find_label_problems(source)]
    readable = {name: images.select_rows(images.errors == "") for name, images in splits.items()}
    test_sets = [images for name, images in readable.items() if name != "train"]
    task = "classification" if "test" in splits else "reid"
    leaked = {path for images in test_sets for path in images.paths[compute_trained_mask(history, images, task)]}
    summary = "The model, or one that it was fine-tuned from, trained on these images, which would inflate the scores"
    problems.append(Problem(True, summary, sorted(leaked)))
    if "train" in splits:
        problems += _find_training_problems(readable["train"], test_sets, task)
        near_duplicates = _list_near_duplicates(readable["train"], test_sets, task)
        summary = "These test images are recompressed or resized training images, which would inflate the scores"
        problems.append(Problem(not allow_near_duplicates, summary, near_duplicates))
    if "query" in splits:
        rule = _MATCH_RULES[select_protocol(splits["query"], splits["gallery"])]
        problems += find_match_problems(*get_query_and_gallery(splits), rule)
        problems.append(_find_test_duplicates(readable["query"], readable["gallery"]))
    return filter_problems(problems)


def find_unreadable_images(splits: Splits) -> Problem:
    """Return a fatal problem that lists each file that cannot be decoded, with its error message."""
    failed = (images.select_rows(images.errors != "") for images in splits.values())
    lines = {f"{path}: {error}" for images in failed for path, error in zip(images.paths, images.errors, strict=True)}
    return Problem(True, "Remove or replace these unreadable images", sorted(lines))


def find_unknown_classes(test: ScannedImages, classes: Sequence[str]) -> Problem:
    """Return a fatal problem that lists the labels in `test` that are not in `classes` and cannot be predicted."""
    unknown_classes = set(convert_labels_to_text(test.identities)) - set(classes)
    return Problem(True, "These test classes have no training images", sorted(unknown_classes))


def _find_training_problems(train: ScannedImages, test_sets: list[ScannedImages], task: str) -> list[Problem]:
    leaked = {f"{test.paths[i]} = {train.paths[j]}" for test in test_sets for i, j in _find_duplicates(test, train)}
    train = train.select_rows(train.tracks == NO_TRACK)  # the other images' identities are ignored
    pairs = _find_duplicates(train, train)
    conflicts = [f"{train.paths[j]} = {train.paths[i]}" for i, j in pairs if train.identities[i] != train.identities[j]]
    identities, codes = encode_labels(convert_labels_to_text(train.identities))
    singletons = identities[np.bincount(codes) == 1].tolist()
    return [
        Problem(True, "These test images are also in training, which would inflate the scores", sorted(leaked)),
        Problem(False, "These identical training images have different labels", conflicts),
        find_unknown_classes(test_sets[0], identities.tolist())
        if task == "classification"
        else Problem(False, "These training identities have a single image", singletons),
    ]


def _list_near_duplicates(train: ScannedImages, test_sets: list[ScannedImages], task: str) -> list[str]:
    """Return a line for each test image that is a near-duplicate, but not an exact duplicate, of a training image."""
    lines = set()
    for test in test_sets:
        train_indices = match_by_identity(test, train.perceptual_hashes, task)
        indices = np.flatnonzero((train_indices >= 0) & ~np.isin(test.pixel_digests, train.pixel_digests))
        lines |= {f"{test.paths[index]} = {train.paths[train_indices[index]]}" for index in indices}
    return sorted(lines)


def _find_test_duplicates(query: ScannedImages, gallery: ScannedImages) -> Problem:
    """Find duplicates with another camera (a trivial true positive) or another identity (a certain false positive)."""
    lines = {
        f"{images.paths[i]} = {gallery.paths[j]}"
        for images in (query, gallery)
        for i, j in _find_duplicates(images, gallery)
        if (images.identities[i], images.cameras[i]) != (gallery.identities[j], gallery.cameras[j])
    }
    return Problem(True, "These identical test images have different identities or cameras. Keep one", sorted(lines))


def _find_duplicates(images: ScannedImages, references: ScannedImages) -> list[tuple[int, int]]:
    """Return (index in `images`, first index in `references`) for equal pixels. Featureless images are skipped."""
    digests, first_indices = np.unique(references.pixel_digests, return_index=True)
    indices = np.flatnonzero(np.isin(images.pixel_digests, digests) & images.perceptual_hashes.any(1))
    reference_indices = first_indices[np.searchsorted(digests, images.pixel_digests[indices])]
    is_self_match = (indices == reference_indices) & (images is references)
    return list(zip(indices[~is_self_match].tolist(), reference_indices[~is_self_match].tolist(), strict=True))
