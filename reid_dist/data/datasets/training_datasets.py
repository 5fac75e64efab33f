"""Lists and splits the datasets of a recipe."""

from dataclasses import dataclass, replace

import numpy as np

from reid_dist.config.schema import Recipe
from reid_dist.data.datasets import dataset_index
from reid_dist.data.datasets.dataset_index import (
    LABEL_FREE_HINT,
    NO_IDENTITY,
    UNSPLIT,
    DatasetIndex,
    ImageSet,
    create_image_set,
    index_tracks,
)
from reid_dist.data.datasets.label_checks import find_label_problems
from reid_dist.data.datasets.layouts import read_dataset_index
from reid_dist.data.datasets.problems import raise_fatal_problems
from reid_dist.data.datasets.splits import Splitter, get_training_images, is_unsplit
from reid_dist.errors import UserError
from reid_dist.storage.training_history import NO_HISTORY, TrainingHistory


@dataclass(frozen=True)
class TrainingDatasets:
    """Holds the index and `splits` of `data.root`, and the indexes of `data.extra`."""

    index: DatasetIndex
    splitter: Splitter
    splits: dict[str, ImageSet]
    extra: list[DatasetIndex]
    has_test_set: bool

    def list_splits(self) -> list[dict[str, ImageSet]]:
        """Return the splits that the run uses from each dataset, with that dataset's original labels."""
        root_splits = self.splits if self.has_test_set else {"train": self.splits["train"]}
        return [root_splits, *({"train": get_training_images(dataset)} for dataset in self.extra)]

    def concatenate_splits(self) -> dict[str, ImageSet]:
        sources = self.list_splits()
        if len(sources) == 1:
            return sources[0]
        sets_by_split = {name: [splits[name] for splits in sources if name in splits] for name in sources[0]}
        return {name: dataset_index.concatenate_image_sets(sets) for name, sets in sets_by_split.items()}


def read_training_datasets(
    recipe: Recipe, excluded_history: TrainingHistory = NO_HISTORY, is_legacy: bool = False
) -> TrainingDatasets:
    """Read and split the datasets of `recipe`, holding out only images that are not in `excluded_history`.

    `is_legacy` reproduces a legacy run's split: it ignores frame numbers, and data.test_share if a test split exists.
    """
    data = recipe.data
    if not data.root:
        raise UserError("data.root is not set. Pass the dataset path as --data.root.")
    if data.extra and recipe.task == "classification":
        raise UserError("data.extra requires task=reid, got task=classification.")
    splitter = Splitter(recipe.task, data.test_share, data.split_seed if isinstance(data.split_seed, int) else 0)
    dataset = read_dataset_index(data.root, recipe.task, data.labels)
    extra = [read_dataset_index(path, recipe.task) for path in data.extra]
    is_clustered = recipe.is_clustered
    for index in extra if is_clustered else (dataset, *extra):
        if not get_training_images(index).has_identities():
            hint = LABEL_FREE_HINT if index is dataset else "data.extra requires them."
            raise UserError(f"The training images of {index.root} have no identity labels. {hint}")
    if is_legacy:
        dataset, *extra = (
            replace(index, splits={name: images.drop_frames() for name, images in index.splits.items()})
            for index in (dataset, *extra)
        )
    elif not data.test_share and not is_unsplit(dataset):
        if data.validation and not data.test:  # as in a sweep's trials, which never open a test image
            note = "data.test_share 0 leaves the test split unused, as data.validation is set and data.test is false."
            dataset = replace(dataset, notes=(*dataset.notes, note))
        else:
            dataset = _merge_splits(dataset, splitter, is_clustered)
    if is_unsplit(dataset) and (is_clustered or not data.test_share):  # ignored identities cannot form a test set
        splits = {"train": get_training_images(dataset)}
    else:
        splits = splitter.create_splits(dataset, history=excluded_history)
    if is_clustered:
        train = index_tracks(splits["train"])
        splits["train"] = (
            train if train.has_identities() else replace(train, identities=np.full(len(train), NO_IDENTITY, object))
        )
    return TrainingDatasets(dataset, splitter, splits, extra, data.test)


def _merge_splits(dataset: DatasetIndex, splitter: Splitter, is_clustered: bool) -> DatasetIndex:
    """Merge the splits of `dataset`, except gallery identities with no query: a distractor label mixes identities."""
    splits = splitter.create_splits(dataset)
    if not is_clustered:
        raise_fatal_problems(find_label_problems(splits), "data.test_share 0 merges the splits. ")
    note = "data.test_share is 0, so training includes the test images and there is no test score."
    if "query" in dataset.splits:
        query_identities = set(splits["query"].identities.tolist())
        has_query = np.array([identity in query_identities for identity in splits["gallery"].identities.tolist()])
        splits["gallery"] = splits["gallery"].select_rows(has_query)
        if distractor_count := np.count_nonzero(~has_query):
            note += f" {distractor_count:,} gallery images of identities with no query are left out as distractors."
    if not splits["train"].has_identities():  # the labels of all splits must have one type
        splits = {name: dataset_index.convert_image_labels_to_text(images) for name, images in splits.items()}
    rows = {row for images in splits.values() for row in zip(*(c.tolist() for c in vars(images).values()), strict=True)}
    return replace(dataset, splits={UNSPLIT: create_image_set(*zip(*rows, strict=True))}, notes=(*dataset.notes, note))
