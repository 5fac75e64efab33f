"""Checks that a recipe can resume the run in a directory."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from reid_dist.config.recipes import EPOCH_KEYS, apply_overrides, diff_settings
from reid_dist.errors import UserError, format_item_list
from reid_dist.storage import run_layout
from reid_dist.training.optimizer import compute_backbone_lr_scale, compute_lr
from reid_dist.training.training_data import TrainingData

_SCHEDULE_KEYS = ("train.epochs", "train.schedule", *EPOCH_KEYS)


def read_stored_settings(run_directory: Path, keys: Collection[str]) -> dict[str, Any]:
    """Return the stored values of `keys` for the run in `run_directory`, or {} if it has no checkpoint."""
    if not run_layout.list_checkpoints(run_directory):
        return {}
    definition = run_layout.read_definition(run_directory / run_layout.DEFINITION)
    return {key: definition[key] for key in keys}


def check_resume_compatibility(directory: Path, inputs: TrainingData) -> None:
    """Raise `UserError` if the run in `directory` was started with another recipe or dataset than `inputs`.

    `data.test` may become false, and the schedule may change for steps that have not run yet.
    """
    if not run_layout.has_started(directory):
        return
    stored = run_layout.read_definition(directory / run_layout.DEFINITION)
    current = inputs.definition
    stored |= {} if current["data.test"] else {"data.test": False}
    if diff_settings(stored, {key: value for key, value in current.items() if key not in _SCHEDULE_KEYS}):
        raise UserError(
            f"{directory} contains a run with another recipe or dataset. To resume it, revert these changes or pass "
            f"--config {directory / run_layout.RECIPE}. For a new run, choose another --out:"
            f"{format_item_list(diff_settings(stored, current))}"
        )
    if changes := diff_settings(stored, {key: current[key] for key in _SCHEDULE_KEYS}):
        stored_schedule = {key: stored[key] for key in _SCHEDULE_KEYS}
        last_step = max(run_layout.list_checkpoints(directory), default=0)
        if reason := _find_schedule_conflict(inputs, stored_schedule, last_step):
            raise UserError(
                f"{directory} cannot resume with this schedule: {reason}. For a new run, choose another --out. To "
                f"start it from this model add --model.pretrained {directory}. The changes:{format_item_list(changes)}"
            )


def _find_schedule_conflict(inputs: TrainingData, stored_schedule: dict[str, object], last_step: int) -> str:
    steps_per_epoch = inputs.sampler.steps_per_epoch
    schedules = apply_overrides(inputs.recipe, stored_schedule).train, inputs.recipe.train
    if last_step > inputs.recipe.train.epochs * steps_per_epoch:
        return f"it is already at epoch {last_step / steps_per_epoch:.1f}"
    for step in range(1, last_step + 1):
        old_lr, new_lr = (compute_lr(train, steps_per_epoch, step) for train in schedules)
        if old_lr != new_lr:
            is_cosine = all(train.schedule == "cosine" for train in schedules)
            cause = ", since a cosine schedule stretches with train.epochs" if is_cosine else ""
            return f"step {step} had the learning rate {old_lr:.9g} and would have had {new_lr:.9g}{cause}"
        if len({compute_backbone_lr_scale(train, steps_per_epoch, step) for train in schedules}) > 1:
            return f"train.freeze_epochs changes whether the backbone is frozen in step {step}"
    return ""
