"""Loads and validates a run's data before any file is written."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from reid_dist.config.recipes import diff_settings, flatten_recipe, get_result_affecting_settings
from reid_dist.config.schema import Recipe
from reid_dist.data.datasets.checks import Splits, find_problems
from reid_dist.data.datasets.dataset_index import NO_IDENTITY
from reid_dist.data.datasets.inspection import build_dataset_notes
from reid_dist.data.datasets.problems import raise_fatal_problems
from reid_dist.data.datasets.scan import scan_images
from reid_dist.data.datasets.training_datasets import TrainingDatasets, read_training_datasets
from reid_dist.data.pipeline.step_sampler import PseudoLabelSampler, StepSampler
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import UserError, format_item_list
from reid_dist.models.network import get_feature_width
from reid_dist.storage.training_history import UNKNOWN_DATA_WARNING
from reid_dist.training.finetuning import SPLIT_VERSION, Lineage, find_lineage

log = logging.getLogger(__name__)

_RANK_LOCAL_KEYS = ("out", "data.root", "data.extra", "data.cache_gb", "data.cache_dir")


@dataclass(frozen=True)
class TrainingData:
    """Holds the resolved recipe, the training sampler and the test and validation splits of a run."""

    recipe: Recipe
    sampler: StepSampler
    test: Splits
    validation: Splits
    datasets: TrainingDatasets
    lineage: Lineage
    definition: dict[str, Any]
    """Holds the settings and dataset fingerprints that determine the run's results."""
    log_messages: list[tuple[int, str]]
    """Lists the (level, message) pairs to log when training starts."""


def load_training_data(recipe: Recipe, context: DistributedContext, directory: Path | None = None) -> TrainingData:
    """Read and validate the data on every rank, and raise `UserError` if the ranks disagree.

    `directory` may contain a started run. In the returned `recipe`, the lineage's values replace `auto`.
    """
    with context.propagate_errors():
        lineage = find_lineage(recipe, directory) if context.is_main_process else Lineage()
    lineage = replace(context.broadcast_object(replace(lineage, pretrained=None)), pretrained=lineage.pretrained)
    recipe = lineage.resolve_recipe(recipe)
    with context.propagate_errors():
        inputs = _read_training_data(recipe, lineage)
    if directory and not lineage.is_legacy:
        inputs.definition[SPLIT_VERSION] = 2
    local_settings = {key: value for key, value in flatten_recipe(recipe).items() if key not in _RANK_LOCAL_KEYS}
    gathered_settings = context.all_gather_object(local_settings | inputs.definition)
    for rank, remote_settings in enumerate(gathered_settings):
        if differences := diff_settings(gathered_settings[0], remote_settings):
            raise UserError(f"Rank 0 and rank {rank} differ in recipe or data:{format_item_list(differences)}")
    return inputs


def _read_training_data(recipe: Recipe, lineage: Lineage) -> TrainingData:
    datasets = read_training_datasets(recipe, lineage.excluded_history, lineage.is_legacy)
    splits = scan_images(datasets.concatenate_splits())
    problems = find_problems(splits, lineage.history, datasets.list_splits(), allow_near_duplicates=lineage.is_legacy)
    raise_fatal_problems(problems)
    notes = build_dataset_notes(datasets.index, splits, datasets.splitter)
    notes += [note for dataset in datasets.extra for note in dataset.notes]
    messages = [(logging.INFO, note) for note in notes] + [(logging.WARNING, str(problem)) for problem in problems]
    messages += [] if lineage.history.is_complete else [(logging.WARNING, UNKNOWN_DATA_WARNING)]
    definition = get_result_affecting_settings(recipe)
    definition |= {f"{name} set": images.compute_fingerprint() for name, images in splits.items()}

    images = splits.pop("train")
    validation: Splits = {}
    if fraction := recipe.data.validation:
        if not (is_labelled := images.identities.astype(object) != NO_IDENTITY).any():
            raise UserError(
                f"data.validation={fraction} holds out labelled identities, but {recipe.data.root} has none. "
                "Add a labelled dataset as data.extra. A sweep can instead score its trials with --data.test true."
            )
        labelled, validation = datasets.splitter.create_holdout_splits(
            images.select_rows(is_labelled), fraction, lineage.excluded_history
        )
        images = (
            labelled if is_labelled.all() else images.select_rows(~np.isin(images.paths, validation["gallery"].paths))
        )
        validation_splits = {"train": images, **validation}
        problems = find_problems(validation_splits, lineage.history, allow_near_duplicates=lineage.is_legacy)
        raise_fatal_problems(problems, "With data.validation as the test set: ")
    sampler_class = PseudoLabelSampler if recipe.is_clustered else StepSampler
    sampler = sampler_class(recipe, images, get_feature_width(recipe.model.architecture, recipe.data.size))
    return TrainingData(recipe, sampler, splits, validation, datasets, lineage, definition, messages)
