"""Prepares a run that needs no dataset, download or GPU."""

import logging
from pathlib import Path
from typing import Any

from reid_dist.config.recipes import load_recipe
from reid_dist.data.synthetic import draw_dataset
from reid_dist.distributed.context import DistributedContext, init_distributed
from reid_dist.inference.embedder import Embedder
from reid_dist.inference.evaluation import score_model
from reid_dist.models.model_file import TrainedModel
from reid_dist.storage import run_layout
from reid_dist.storage.ownership import TEMPORARY_SUFFIX
from reid_dist.training.model_with_loss import ModelWithLoss
from reid_dist.training.training_data import load_training_data

log = logging.getLogger(__name__)


def prepare_demo(out: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Generate the dataset, and return the settings that train on it and the scores of the untrained network."""
    dataset_root = out / "synthetic-data"
    settings = {"out": out, "data.root": dataset_root}
    recipe = load_recipe("demo", settings)
    with init_distributed(recipe.device) as context:
        with context.propagate_errors():
            if context.is_main_process and not dataset_root.exists():
                log.info("Drawing synthetic pedestrians in %s", dataset_root)
                run_layout.check_run_directory(out)
                with run_layout.lock_directory(out):
                    draw_dataset(out / TEMPORARY_SUFFIX)
                    (out / TEMPORARY_SUFFIX).rename(dataset_root)
        inputs = load_training_data(recipe, context)
        network = ModelWithLoss(recipe, len(inputs.sampler.identities), DistributedContext(context.device)).network
        embedder = Embedder(TrainedModel(network, recipe.data.size), context.device)
        return settings, score_model(embedder, inputs.test, context)
