"""Finds label errors that would invalidate metrics, in image datasets and in feature files."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

import numpy as np

from reid_dist.data.datasets.dataset_index import NO_CAMERA, NO_FRAME, NO_IDENTITY, NO_TRACK, ImageSet, encode_labels
from reid_dist.data.datasets.matches import Matches
from reid_dist.data.datasets.problems import Problem

# Matches spreadsheet error codes in any locale, column overflow (###), and long numbers in scientific notation.
_CORRUPT_LABEL = re.compile(r"#(N/A|NV|N/D|N/B|[^\W\d][\w/]*[!?]|#+)|Err:\d+|-?\d([.,]\d+)?[Ee]\+\d+")
_MISSING_LABELS = {"", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "<NA>", "None", "null", "NULL", "inf", "-inf", "\\N"}
_UNKNOWN_LABEL = re.compile(
    r"(?i)(.*/)?[\W_]*((un|not?[ _-]?)(known|labell?ed|identified|sorted|assigned|matched|sure)"
    r"|no[ _-]?(id|label|match)|unk|tbd|none|null|undefined|new[ _-]?(individual|whale|person)|\?|-)"
    r"([ _-]?(individual|person|id))?[\W_]*"
)
_SPREADSHEET_DIGITS = 15

ImageSets = Mapping[str, ImageSet]
Examples = dict[str, str]
"""Maps each label to the first file or row that has it."""


def find_label_problems(splits: ImageSets) -> list[Problem]:
    """Return the problems that are detectable from the labels of `splits`, without opening an image."""
    test_splits = {name: images for name, images in splits.items() if name != "train"}
    if "train" in splits and (splits["train"].tracks != NO_TRACK).any():
        return [*find_label_problems(test_splits), *_find_track_problems(splits["train"], test_splits)]
    train_labels = _collect_examples(splits, "identities", {"train"})
    test_labels = _collect_examples(splits, "identities", test_splits)
    labels = train_labels | test_labels
    is_classification = "test" in splits
    invalid = _find_corrupt_labels(labels) + ([] if is_classification else list(_MISSING_LABELS & labels.keys()))
    groups = _group_similar_labels(labels)
    test_groups = [_format_group(group, labels) for group in groups if test_labels.keys() & group]
    train_groups = [_format_group(group, labels) for group in groups if not test_labels.keys() & group]
    invalid_summary = "These identities are missing or corrupt, which merges different identities. Restore them"
    problems = [
        Problem(True, invalid_summary, _format_labels(invalid, labels)),
        Problem(True, "These identities differ only in formatting. Use one spelling, or rename one", test_groups),
        Problem(False, "These training identities differ only in formatting, but count as different", train_groups),
    ]
    if is_classification:
        return problems
    # Unknown identities are valid distractors in the gallery, but their images do not match each other.
    required = train_labels | _collect_examples(splits, "identities", {"query"})
    unknown = [label for label in required if _UNKNOWN_LABEL.fullmatch(label) and label not in _MISSING_LABELS]
    summary = "These training or query identities are placeholders for an unknown identity. Remove their images"
    problems.append(Problem(True, summary, _format_labels(unknown, required)))
    overlap = [label for label in train_labels if label in test_labels]
    leaks = [f"{label!r}: {train_labels[label]} and {test_labels[label]}" for label in overlap]
    summary = (
        "These identities are in both training and test, which would inflate the scores. Remove them from one split "
        "or, if they are different people, rename them in one. To hold out whole identities instead, list the images "
        "in a manifest with no split column; to score a closed set, use task classification"
    )
    return [*problems, Problem(True, summary, leaks), *find_camera_problems(test_splits)]


def find_camera_problems(splits: ImageSets) -> list[Problem]:
    """Find missing or inconsistent camera labels, which would let a query match its neighboring frames."""
    cameras = _collect_examples(splits, "cameras", splits)
    invalid = {*_find_corrupt_labels(cameras), *(label for label in cameras if label.lower() == "nan")}
    if len(cameras) > 1:  # the same placeholder on every image means that there are no cameras
        invalid |= {label for label in cameras if label in _MISSING_LABELS or _UNKNOWN_LABEL.fullmatch(label)}
    groups = [_format_group(group, cameras) for group in _group_similar_labels(cameras, "c(am(era)?)?[_-]?")]
    invalid.discard(NO_CAMERA)
    problems = [
        Problem(True, "These cameras are missing or corrupt. Restore them", _format_labels(invalid, cameras)),
        Problem(True, "These cameras differ only in formatting. Use one spelling", groups),
    ]
    if NO_CAMERA in cameras and len(cameras) > 1:
        unlabelled, labelled = set[str](), set[str]()
        for split, images in splits.items():
            unlabelled.update(_describe_rows(split, images, images.cameras == NO_CAMERA))
            labelled.update(_describe_rows(split, images, images.cameras != NO_CAMERA))
        state = "have no camera, and the others do" if len(unlabelled) <= len(labelled) else "alone have a camera"
        hint = "Start every file name like 0002_c1 or none, or list the cameras in a manifest"
        minority = min(unlabelled, labelled, key=len)
        problems.append(Problem(True, f"These images {state}. {hint}", sorted(minority)))
    return problems


def find_match_problems(query: ImageSet, gallery: ImageSet, rule: str) -> list[Problem]:
    """Find the queries that have no positive in `gallery`. `rule` defines a positive in the error message."""
    unmatched = _describe_rows("query", query, np.array(Matches(query, gallery).find_unmatched_queries(), int))
    if len(unmatched) == len(query):
        summary = f"No query has a match in the gallery, that is, {rule}"
        return [Problem(True, summary, unmatched[:5] or ["the query set is empty"])]
    return [Problem(False, "These queries have no match, and are not scored", unmatched)]


def parse_track_label(label: str) -> str | None:
    """Return the normalized track `label`, "" for a placeholder such as -1, or None if a spreadsheet corrupted it."""
    if _CORRUPT_LABEL.fullmatch(label):
        return None
    is_missing = label in _MISSING_LABELS or _UNKNOWN_LABEL.fullmatch(label) or normalize_label(label) == "-1"
    return "" if is_missing else normalize_label(label)


def normalize_label(label: str, prefixes: str = "") -> str:
    """Normalize case and character width, and remove spaces, leading zeros, a trailing '.0' and regex `prefixes`."""
    text = re.sub(r"[\s\u00ad\u200b-\u200f\u2060\ufeff]", "", unicodedata.normalize("NFKC", label).casefold())
    return re.sub(rf"^({prefixes})?0*(?=\d)|[.,]0*$", "", text)


def _find_track_problems(train: ImageSet, test_splits: ImageSets) -> list[Problem]:
    """Return the problems of the training images `train`, whose identities are left to clustering."""
    order = np.lexsort([train.frames, train.tracks])
    is_repeat = (np.diff(train.tracks[order]) == 0) & (np.diff(train.frames[order]) == 0)
    positions = np.flatnonzero(is_repeat & (train.frames[order][1:] != NO_FRAME))
    repeats = [f"{train.paths[order[i]]} and {train.paths[order[i + 1]]}" for i in positions]
    repeat_summary = "These images have the same camera, track and frame. Give each video its own camera name"
    train_labels = _collect_examples({"train": train}, "identities", {"train"})
    overlap = (train_labels.keys() & _collect_examples(test_splits, "identities", test_splits)) - {NO_IDENTITY}
    overlap_summary = (
        "These ignored training identities are in the test set. If they are the same people, scores are inflated"
    )
    return [
        Problem(True, repeat_summary, repeats),
        Problem(False, overlap_summary, _format_labels(overlap, train_labels)),
        *find_camera_problems({"train": train}),
    ]


def _describe_rows(split: str, images: ImageSet, indices: np.ndarray) -> list[str]:
    """Return the paths of the images at `indices` or, for a feature file, their row numbers."""
    return [path if isinstance(path, str) else f"{split} row {path}" for path in images.paths[indices].tolist()]


def _collect_examples(splits: ImageSets, column: str, split_names: Container[str]) -> Examples:
    examples: Examples = {}
    for split, images in splits.items():
        if split in split_names:
            labels, codes = encode_labels(getattr(images, column))
            first_rows = _describe_rows(split, images, np.unique(codes, return_index=True)[1])
            examples = dict(zip(map(str, labels.tolist()), first_rows, strict=True)) | examples
    return examples


def _find_corrupt_labels(labels: Examples) -> list[str]:
    # A spreadsheet replaces the digits after the 15th with zeros.
    long_numbers = [label for label in labels if label.isdigit() and len(label) > _SPREADSHEET_DIGITS]
    is_rounded = len(long_numbers) > 1 and not any(label[_SPREADSHEET_DIGITS:].strip("0") for label in long_numbers)
    return [label for label in labels if _CORRUPT_LABEL.fullmatch(label)] + (long_numbers if is_rounded else [])


def _group_similar_labels(labels: Examples, prefixes: str = "") -> list[list[str]]:
    groups = defaultdict(list)
    for label in sorted(labels):
        groups[normalize_label(label, prefixes)].append(label)
    return [group for group in groups.values() if len(group) > 1]


def _format_labels(labels: Iterable[str], examples: Examples) -> list[str]:
    return [f"{label!r} ({examples[label]})" for label in sorted(labels)]


def _format_group(group: list[str], examples: Examples) -> str:
    return " and ".join(_format_labels(group, examples))
