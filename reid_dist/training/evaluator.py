"""Builds a model from a training state, and evaluates it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from reid_dist.data.datasets.leak_detection import extend_history
from reid_dist.data.datasets.scan import deduplicate_images
from reid_dist.data.datasets.splits import hash_test_identities
from reid_dist.data.pipeline.preloading import DecodedImages, preload_images
from reid_dist.distributed.context import DistributedContext
from reid_dist.inference.embedder import Embedder, get_rank_batches
from reid_dist.inference.evaluation import embed_splits, score_by_group, score_model
from reid_dist.models import model_file
from reid_dist.models.gabor import list_gabor_layers
from reid_dist.models.network import ReidNetwork
from reid_dist.retrieval.examples import describe_retrieval
from reid_dist.retrieval.scores import rank_gallery
from reid_dist.retrieval.significance import GroupScores
from reid_dist.storage import run_layout
from reid_dist.storage.files import write_json
from reid_dist.storage.tensor_file import extract_by_prefix
from reid_dist.training.state import TrainState
from reid_dist.training.training_data import TrainingData


def build_model_from_state(state: TrainState, data: TrainingData) -> model_file.TrainedModel:
    """Build an eval-mode `TrainedModel` from `state`, without the optimizer state."""
    recipe = data.recipe
    network_weights = extract_by_prefix("network.", state.model)
    network = model_file.restore_network(recipe.model.architecture, recipe.data.size, network_weights)
    if not (model := attach_run_metadata(network, data)).classes:
        return model
    weights = extract_by_prefix("classifiers.", state.model)
    return replace(model, classifier=model_file.average_classifiers(weights, len(model.classes)))


def attach_run_metadata(network: ReidNetwork, data: TrainingData) -> model_file.TrainedModel:
    """Return `network` with the classes, split and training history of the run."""
    sampler = data.sampler
    classes = [] if data.recipe.task == "reid" else list(map(str, sampler.identities.tolist()))
    splitter = replace(data.datasets.splitter, test_digest=hash_test_identities(data.datasets.splits))
    history = extend_history(data.lineage.history, sampler.images)
    return model_file.TrainedModel(network, data.recipe.data.size, asdict(splitter), classes, history=history)


class Evaluator:
    """Scores a run's models. Every rank must call the methods in the same order."""

    def __init__(self, data: TrainingData, context: DistributedContext) -> None:
        self.data = data
        self.context = context
        self._decoded: DecodedImages = {}
        self._validated: dict[int, tuple[dict[str, Any], GroupScores]] = {}

    @contextmanager
    def preload_images(self) -> Iterator[None]:
        """During the block, decode the validation and test images that this rank will embed."""
        config = self.data.recipe.data
        image_sets = []
        for splits in filter(None, (self.data.validation, self.data.test)):
            unique_images, _ = deduplicate_images(splits)
            batches = get_rank_batches(len(unique_images), config.size, self.context)
            rank_indices = [index for batch in batches for index in batch]
            image_sets.append(unique_images.select_rows(np.array(rank_indices, int)))
        with preload_images(image_sets, config.size, config.cache_gb * 1e9) as self._decoded:
            yield

    def validate_model(self, model: model_file.TrainedModel, step: int) -> tuple[dict[str, Any], GroupScores]:
        """Return the overall and per-group validation scores of `model`, cached by `step`."""
        if step not in self._validated:
            self._validated = {step: score_by_group(self._create_embedder(model), self.data.validation, self.context)}
        return self._validated[step]

    def score_test_set(self, model: model_file.TrainedModel) -> dict[str, Any]:
        return score_model(self._create_embedder(model), self.data.test, self.context)

    def compute_final_scores(self, model: model_file.TrainedModel, step: int, directory: Path) -> dict[str, Any]:
        """Return the test and validation scores, and write retrieval.json to `directory`."""
        test = self.data.test
        context = self.context
        result = {}
        if "query" in test:
            query, gallery = embed_splits(self._create_embedder(model), test, context)
            ranking = rank_gallery(query, gallery, context, count_pairs=True)
            result = ranking.scores
            if context.is_main_process:
                write_json(directory / run_layout.RETRIEVAL, describe_retrieval(query, gallery, ranking, test, context))
        elif test:
            result = self.score_test_set(model)
        if self.data.validation:
            result["validation"], result["validation_groups"] = self.validate_model(model, step)
        if layers := list_gabor_layers(model.network):
            result["gabor_range_excess"] = 100 * max(layer.compute_max_range_excess() for layer in layers)
        return result | self.data.lineage.history.get_metadata()

    def _create_embedder(self, model: model_file.TrainedModel) -> Embedder:
        is_preloaded = (model.size, model.interpolation) == (self.data.recipe.data.size, "bilinear")
        return Embedder(model, self.context.device, decoded=self._decoded if is_preloaded else None)
