"""Executes a run: validates the data, starts or resumes, trains, then saves and evaluates the model."""

import logging
import time
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from reid_dist.config.recipes import apply_overrides
from reid_dist.config.schema import Recipe
from reid_dist.data.images import create_decode_pool
from reid_dist.data.pipeline.batches import BatchLoader
from reid_dist.data.pipeline.step_sampler import PseudoLabelSampler
from reid_dist.distributed import hardware
from reid_dist.distributed.batch_norm import describe_syncbn_cost
from reid_dist.distributed.context import DistributedContext, init_distributed
from reid_dist.errors import DivergenceError, RunError, UserError
from reid_dist.models import model_file
from reid_dist.models.pretrained import Pretrained, ReidModel, read_pretrained
from reid_dist.retrieval.summary import format_scores
from reid_dist.storage import run_layout
from reid_dist.storage.files import read_json, write_json
from reid_dist.training.centroid_memory import CentroidMemory
from reid_dist.training.centroids import compute_centroid_weights
from reid_dist.training.checkpoints import CheckpointManager
from reid_dist.training.engines import compile_cache
from reid_dist.training.engines.factory import create_engine
from reid_dist.training.evaluator import Evaluator, build_model_from_state
from reid_dist.training.finetuning import broadcast_starting_model, load_classifier_weights
from reid_dist.training.loop import run_training_loop
from reid_dist.training.model_with_loss import ModelWithLoss
from reid_dist.training.pseudo_labels import PseudoLabeler, select_sample_clusters
from reid_dist.training.resuming import check_resume_compatibility, read_stored_settings
from reid_dist.training.runtime_settings import RuntimeSettings, check_launch, select_runtime_settings
from reid_dist.training.state import TrainState
from reid_dist.training.training_data import TrainingData, load_training_data
from reid_dist.training.writers import RunWriters

log = logging.getLogger(__name__)


def train_recipe(recipe: Recipe, derived_keys: Collection[str] = ()) -> dict[str, Any]:
    """Train or resume in `recipe.out`, and return the content of result.json on every rank.

    A resumed run keeps its stored values for `derived_keys`.
    """
    if not recipe.out:
        raise UserError("--out is required: pass the path of the run directory.")
    start_time = time.perf_counter()
    directory = Path(recipe.out).expanduser().absolute()
    with init_distributed(recipe.device, recipe.train.timeout, needs_group=recipe.engine == "deepspeed") as context:
        stored_settings = {}
        with context.propagate_errors():
            check_launch(recipe, context)
            if context.is_main_process:
                run_layout.check_run_directory(directory, recipe.is_clustered)
                stored_settings = read_stored_settings(directory, derived_keys)
        recipe = apply_overrides(recipe, context.broadcast_object(stored_settings))
        data = load_training_data(recipe, context, directory)
        try:
            with ExitStack() as exit_stack:
                with context.propagate_errors():
                    if context.is_main_process:
                        exit_stack.enter_context(run_layout.lock_directory(directory))
                        check_resume_compatibility(directory, data)
                return Trainer(data, context, directory).run_training(exit_stack, start_time)
        except OSError as error:
            raise RunError(f"{error}. Resolve this OS error, then rerun the command to resume.") from error
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"CUDA out of memory with a per-rank batch size of {recipe.train.batch_size // context.world_size} "
                f"(train.batch_size={recipe.train.batch_size}, world_size={context.world_size}). Use more GPUs."
            ) from error


class Trainer:
    """Trains one run. Only rank 0 accesses the run directory and downloads weights."""

    def __init__(self, data: TrainingData, context: DistributedContext, directory: Path) -> None:
        self.recipe = recipe = data.recipe
        self.data = data
        self.context = context
        self.directory = directory
        self.checkpoints = CheckpointManager(directory)
        self.evaluator = Evaluator(data, context)
        self.writers: RunWriters | None = None
        self.starting_model: model_file.TrainedModel | None = None
        self.needs_centroids = False
        scheduled_steps = recipe.train.epochs * data.sampler.steps_per_epoch
        self.last_step = min(scheduled_steps, recipe.train.max_steps or scheduled_steps)

    def run_training(self, exit_stack: ExitStack, start_time: float) -> dict[str, Any]:
        """Run the remaining steps and return the result. `exit_stack` closes the loggers."""
        context = self.context
        checkpoint = result = None
        with context.propagate_errors():
            if context.is_main_process:
                result = self._read_finished_result()
                checkpoint = None if result else self._load_checkpoint()
        if result := context.broadcast_object(result):
            log.info("%s is already finished.", self.directory)
            return result

        model, state = self._create_model(checkpoint)
        steps = range(context.broadcast_object(self.checkpoints.saved_step) + 1, self.last_step + 1)
        settings = select_runtime_settings(self.recipe, self.data.sampler, context, len(steps))
        if context.is_main_process:
            self.writers = RunWriters(self.data, model, self.checkpoints)
            exit_stack.callback(self.writers.loggers.close)
        train_time = time.perf_counter()
        with self.evaluator.preload_images():
            if self.recipe.is_clustered and steps.start == 1:
                self._score_starting_model(state)
            if steps:
                state, settings = self._train_steps(model, state, steps, settings)
        evaluate_time = time.perf_counter()
        result = self._save_and_evaluate(state) | {"steps": self.last_step, "resumed_from_step": steps.start - 1}
        seconds = {"start": train_time - start_time, "train": evaluate_time - train_time}
        result["seconds"] = seconds | {"evaluate": time.perf_counter() - evaluate_time}
        result["settings"] = asdict(settings)
        result["hardware"] = {"device": hardware.get_device_name(context.device), "ranks": context.world_size}
        result["versions"] = hardware.get_package_versions()
        if self.writers:
            write_json(self.directory / run_layout.RESULT, result)
            self.writers.loggers.set_final_metrics(result)
        return context.broadcast_object(result)

    def _read_finished_result(self) -> dict[str, Any] | None:
        if not all((self.directory / name).exists() for name in (run_layout.RESULT, run_layout.MODEL)):
            return None
        result = read_json(self.directory / run_layout.RESULT)
        return result if result["steps"] == self.last_step else None

    def _load_checkpoint(self) -> TrainState | None:
        state = self.checkpoints.load_latest()
        if (step := self.checkpoints.saved_step) > self.last_step:
            raise UserError(f"{self.directory} is at step {step}, past train.max_steps={self.last_step}.")
        if state is None and (self.directory / run_layout.MODEL).exists():
            raise UserError(f"{self.directory} contains a model but no checkpoint to resume. Choose another --out.")
        return state

    def _create_model(self, checkpoint: TrainState | None) -> tuple[ModelWithLoss, TrainState]:
        """Return the model and rank 0's initial state, from `checkpoint` or from `model.pretrained`."""
        sampler = self.data.sampler
        with self.context.propagate_errors():
            pretrained: Pretrained = False
            if self.context.is_main_process and checkpoint is None:
                config = self.recipe.model
                pretrained = self.data.lineage.pretrained or read_pretrained(config.pretrained, config.inherit)
            model = ModelWithLoss(self.recipe, sampler.class_count, self.context, pretrained)
            needs_centroids = isinstance(pretrained, ReidModel) and self.recipe.task == "reid"
            if isinstance(pretrained, model_file.StoredModel) and not self.recipe.is_clustered:
                identities = sampler.identities.tolist()
                needs_centroids &= not load_classifier_weights(model.classifiers, pretrained, identities)
        self.needs_centroids = not self.recipe.is_clustered and self.context.broadcast_object(needs_centroids)
        if self.recipe.is_clustered:
            self.starting_model = broadcast_starting_model(pretrained, self.recipe, self.context)
        state = checkpoint or TrainState(model.state_dict())
        return model, TrainState.unflatten_tensors(self.context.broadcast_tensors(state.flatten_tensors()))

    def _score_starting_model(self, state: TrainState) -> None:
        """Save the test scores of the pretrained re-ID model as it is or, without one, of the initial `state`."""
        if self.data.test:
            scores = self.evaluator.score_test_set(self.starting_model or build_model_from_state(state, self.data))
            log.info("The starting model scores %s", format_scores(scores))
            if self.writers:
                write_json(self.directory / run_layout.START_SCORES, scores)

    def _train_steps(
        self, model: ModelWithLoss, state: TrainState, steps: range, settings: RuntimeSettings
    ) -> tuple[TrainState, RuntimeSettings]:
        """Return the state after `steps`, and `settings` with the CUDA graph's final status."""
        recipe = self.recipe
        context = self.context
        sampler = self.data.sampler
        for level, message in self.data.log_messages:
            log.log(level, "%s", message)
        labels = "with pseudo-labels" if recipe.is_clustered else f"of {len(sampler.identities):,} identities"
        log.info(
            "Training the model %s (%s) on %s images %s: %d x %s, engine %s",
            *(recipe.model.name, recipe.model.backbone, f"{len(sampler.images):,}", labels),
            *(context.world_size, hardware.get_device_name(context.device), recipe.engine),
        )
        log.info("Chose %s", settings)
        if cost := describe_syncbn_cost(model):
            log.info("%s", cost)
        if steps.start > 1:
            log.info("Resuming after step %d. The model and result files are replaced at the end.", steps.start - 1)
        try:
            with create_decode_pool() as pool:
                loader = BatchLoader(sampler, context, settings.loader, settings.cached, pool)
                if self.needs_centroids:
                    log.info("The classifiers start from the centroids of the identities.")
                    weights = compute_centroid_weights(build_model_from_state(state, self.data), loader, context)
                    weights = {f"classifiers.{name}": tensor for name, tensor in weights.items()}
                    state = replace(state, model=state.model | context.broadcast_tensors(weights))
                labeler = None
                if isinstance(sampler, PseudoLabelSampler) and isinstance(model.classifiers, CentroidMemory):
                    labeler = PseudoLabeler(sampler, model.classifiers, state, self.starting_model, context)
                with closing(create_engine(model, state, recipe, settings, context)) as engine:
                    state = run_training_loop(engine, steps, loader, labeler, self.evaluator, self.writers)
            if settings.compile:
                compile_cache.write_warm_marker(recipe, sampler.class_count, context)
            return state, replace(settings, cuda_graph=engine.uses_graph)
        except DivergenceError as error:
            if self.writers:
                self.writers.best.flush_model()
            self.checkpoints.wait_for_write()
            hint = context.broadcast_object(self.checkpoints.describe_last_checkpoint())
            raise DivergenceError(f"{error} {hint} Try a lower train.lr or a longer warm-up in a new run.") from None
        finally:
            self.checkpoints.wait_for_write()  # the last write must finish before the directory lock is released

    def _save_and_evaluate(self, state: TrainState) -> dict[str, Any]:
        model = build_model_from_state(state, self.data)
        with self.context.propagate_errors():
            if self.writers:
                self.writers.save_final_model(model)
        scores = self.evaluator.compute_final_scores(model, self.last_step, self.directory)
        if self.writers and self.recipe.epochs_between_validations:
            best = self.writers.best
            best.update_model(model, self.last_step / self.data.sampler.steps_per_epoch, scores["validation"])
            best.flush_model()
            scores["best"] = best.best_entry
        if self.writers and state.pseudo_labels:
            samples = select_sample_clusters(self.data.sampler.images, state.pseudo_labels)
            write_json(self.directory / run_layout.CLUSTERS, {"model_labelled_samples": samples})
            if self.data.test and (path := self.directory / run_layout.START_SCORES).exists():
                scores["starting_model"] = read_json(path)
        return scores
