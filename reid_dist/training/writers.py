"""Writes the files of a run directory. Only rank 0 uses this module."""

import logging
from dataclasses import replace
from pathlib import Path

from reid_dist.data.datasets.manifest import write_manifest
from reid_dist.data.datasets.splits import is_unsplit
from reid_dist.errors import RunError
from reid_dist.models.model_file import TrainedModel, build_model_metadata, save_model
from reid_dist.storage import run_layout
from reid_dist.storage.metrics_log import MetricsLog
from reid_dist.storage.ownership import remove_generated_files
from reid_dist.storage.tensor_file import write_tensors
from reid_dist.training.checkpoints import BestModelSaver, CheckpointManager
from reid_dist.training.evaluator import attach_run_metadata
from reid_dist.training.finetuning import hash_identities, save_lineage
from reid_dist.training.loggers import AsyncLoggers
from reid_dist.training.model_with_loss import ModelWithLoss
from reid_dist.training.state import TrainState
from reid_dist.training.training_data import TrainingData

log = logging.getLogger(__name__)


class RunWriters:
    """Records the run's definition, and opens its outputs at the step of the latest checkpoint."""

    def __init__(self, data: TrainingData, model: ModelWithLoss, checkpoints: CheckpointManager) -> None:
        self.directory = directory = checkpoints.run_directory
        self.checkpoints = checkpoints
        step = checkpoints.saved_step
        _record_start(directory, data)
        if model.gabor and not step:
            write_tensors(directory / run_layout.GABOR_START, "Gabor layer", model.gabor[0].state_dict(), {})
        self.trace_path = directory / run_layout.TRACE if data.recipe.train.profile else None
        stored = build_model_metadata(attach_run_metadata(model.network, data))
        identities = {"identities": hash_identities(data.sampler.identities.tolist())}
        self.model_metadata = replace(stored, metadata=stored.metadata | identities)
        self.metrics = MetricsLog(directory, step)
        self.best = BestModelSaver(directory / run_layout.BEST, step / data.sampler.steps_per_epoch)
        self.loggers = AsyncLoggers(directory, data.recipe, self.metrics.records, step)

    def save_checkpoint(self, step: int, state: TrainState) -> None:
        """Write the best model, then start writing the checkpoint in the background."""
        self.best.flush_model()
        self.checkpoints.save_state(step, state, self.model_metadata)

    def save_final_model(self, model: TrainedModel) -> None:
        """Replace model.safetensors, and delete the results of the previous model."""
        for name in run_layout.RESULT, run_layout.RETRIEVAL, run_layout.REPORT:
            remove_generated_files(self.directory / name)
        try:
            save_model(self.directory / run_layout.MODEL, model)
        except OSError as error:
            hint = self.checkpoints.describe_last_checkpoint()
            raise RunError(f"Cannot save in {self.directory}: {error}. {hint}") from error


def _record_start(directory: Path, data: TrainingData) -> None:
    is_new = not run_layout.has_started(directory)
    run_layout.record_start(directory, data.recipe, data.definition)
    if not is_new:
        return
    for name in run_layout.INHERITED, run_layout.SPLIT, run_layout.BEST:  # a failed start may have written these
        remove_generated_files(directory / name)
    save_lineage(directory, data.lineage)
    if is_unsplit(data.datasets.index) and len(data.datasets.splits) > 1:
        write_manifest(directory / run_layout.SPLIT, data.datasets.splits)
        log.info("The split is saved in the manifest %s.", directory / run_layout.SPLIT)
