"""Implements `inspect`, which reports the counts, samples and problems of a dataset."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from reid_dist.config.schema import DataConfig, Recipe, TrainConfig
from reid_dist.data.datasets.checks import Splits, find_problems
from reid_dist.data.datasets.dataset_index import LABEL_FREE_HINT, NO_TRACK, DatasetIndex, ImageSet, create_image_set
from reid_dist.data.datasets.layouts import read_dataset_index
from reid_dist.data.datasets.matches import CAMERA_FREE, TIME_SEPARATED, Matches, select_protocol
from reid_dist.data.datasets.problems import Problem
from reid_dist.data.datasets.scan import scan_images
from reid_dist.data.datasets.splits import Splitter, get_training_images, is_unsplit
from reid_dist.data.datasets.training_datasets import read_training_datasets

_MIN_TEST_IDENTITIES = 20
# Maps path regexes to public datasets whose official evaluation protocol is not implemented.
_UNSUPPORTED_PROTOCOLS = {
    r"/\d{4}C\dT\d{4}F\d+\.": ("MARS", "matches tracklets, not single frames"),
    r"(?i)ltcc|/\d{3}_\d+_c\d+_\d{6}\.png": ("LTCC", "also scores with same-clothes matches excluded"),
    r"(?i)prcc|cropped_rgb\d+\.": ("PRCC", "scores same and changed clothes separately, on single-shot galleries"),
    r"(?i)vehicle_?id": ("VehicleID", "averages over random single-shot galleries"),
    r"(?i)sysu-?mm|regdb": ("This dataset", "matches infrared against visible images, over random galleries"),
}
_SAMPLES_PER_SPLIT = 3


def inspect_data(data: str | os.PathLike[str], splitter: Splitter) -> dict[str, Any]:
    """Describe the splits that training would use or, for a test-only dataset, that `evaluate` would use."""
    dataset = read_dataset_index(data, splitter.task)
    has_train = is_unsplit(dataset) or "train" in dataset.splits
    if is_unlabelled := has_train and not get_training_images(dataset).has_identities():
        datasets = read_training_datasets(Recipe(data=DataConfig(os.fspath(data), labels="clustered")))
        dataset, splits = datasets.index, scan_images(datasets.splits)
    else:
        splits = scan_images(splitter.create_splits(dataset, needs_train=has_train))
    problems = find_problems(splits)
    notes = build_dataset_notes(dataset, splits, splitter)
    counts = {name: images.compute_counts() for name, images in ({"train": create_image_set([], [])} | splits).items()}
    identity_count = counts["train"]["identities"]
    batch_identity_count = TrainConfig().identities_per_batch
    if not has_train:
        notes.append("The dataset has no training images, so it can only be used for evaluation.")
    elif is_unlabelled:
        notes.append(f"The training images have no identities. {LABEL_FREE_HINT}")
    elif identity_count < 2:
        summary = "Training requires 2 identities or more. The identity count of the train split is"
        problems.insert(0, Problem(True, summary, [str(identity_count)]))
    elif identity_count < batch_identity_count and splitter.task == "reid":
        notes.append(f"The default batch needs {batch_identity_count} training identities, so lower train.batch_size.")
    findings = {"samples": select_samples(splits), "notes": notes, "problems": list(map(asdict, problems))}
    return {"root": str(dataset.root), "layout": dataset.layout, **counts, **findings}


def select_samples(splits: Mapping[str, ImageSet]) -> list[dict[str, str]]:
    """Return the path and labels of up to `_SAMPLES_PER_SPLIT` evenly spaced images of each split."""
    return [
        {"path": split.paths[i], "identity": str(split.identities[i]), "camera": str(split.cameras[i]), "split": name}
        for name, split in splits.items()
        for i in np.unique(np.linspace(0, len(split) - 1, min(_SAMPLES_PER_SPLIT, len(split))).astype(int))
    ]


def build_dataset_notes(dataset: DatasetIndex, splits: Splits, splitter: Splitter | None) -> list[str]:
    """Return a note for each automatic decision about `dataset`. `splitter` created its test splits, if any."""
    notes = list(dataset.notes)
    if "train" in splits and len(tracks := splits["train"].tracks[splits["train"].tracks != NO_TRACK]):
        notes.append(
            f"The {len(tracks):,} images to cluster are in {track_count:,} tracks."
            if (track_count := tracks.max() + 1) < len(tracks)
            else "The images to cluster have no tracks. A manifest's track and camera columns improve the clusters."
        )
    if splitter and is_unsplit(dataset) and splits.keys() - {"train"}:
        unit = "images" if splitter.task == "classification" else "identities"
        notes.append(f"{dataset.root} has no test split, so some {unit} are held out by split seed {splitter.seed}.")
    if "query" in splits and "query" not in dataset.splits:
        notes.append(
            "There is no query split, so queries are chosen from the gallery, and no query matches its own image. "
            "Published scores are not comparable."
        )
    protocol = select_protocol(splits["query"], splits["gallery"]) if "query" in splits else None
    if protocol == TIME_SEPARATED:
        gaps = Matches(splits["query"], splits["gallery"]).frame_gaps
        notes.append(
            "The images have frame numbers, so scoring is time-separated: depending on its track's duration, a match "
            f"must be at least {gaps.min()} to {gaps.max()} frames from its query."
        )
    if protocol == CAMERA_FREE:
        notes.append("With fewer than 2 cameras, scoring is camera-free: any other image of an identity is a match.")
    if "gallery" in splits and (count := splits["gallery"].compute_counts()["identities"]) < _MIN_TEST_IDENTITIES:
        notes.append(f"The test set has only {count} identities, so scores are noisy, and higher than on a larger set.")
    for regex, (name, difference) in _UNSUPPORTED_PROTOCOLS.items():
        if "gallery" in splits and re.search(regex, splits["gallery"].paths[-1]):
            notes.append(f"{name}'s official protocol {difference}, so published scores are not comparable.")
    return notes
