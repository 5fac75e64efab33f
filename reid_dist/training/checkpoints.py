"""Saves and loads the checkpoints and the best model of a run."""

import logging
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from reid_dist.errors import RunError, UserError
from reid_dist.models.model_file import ModelMetadata, TrainedModel, save_model
from reid_dist.storage import ownership, run_layout
from reid_dist.storage.tensor_file import CorruptFileError, read_tensors, write_tensors
from reid_dist.storage.training_history import pop_history
from reid_dist.training.state import TrainState

log = logging.getLogger(__name__)


class CheckpointManager:
    """Writes checkpoints in a background thread. Keeps the newest two, in case one is corrupt."""

    def __init__(self, run_directory: Path) -> None:
        self.run_directory = run_directory
        self.directory = run_directory / run_layout.CHECKPOINTS
        self.saved_step = 0
        self._executor = ThreadPoolExecutor(1, "reid-dist-save")
        self._pending_write: Future[OSError | None] | None = None

    def list_paths(self) -> list[Path]:
        """Return the checkpoint paths in order of step."""
        return list(run_layout.list_checkpoints(self.run_directory).values())

    def load_latest(self) -> TrainState | None:
        """Return the newest valid state and set `saved_step` to its step, or return None if there is no checkpoint."""
        corrupt_paths: list[Path] = []
        for path in reversed(self.list_paths()):
            try:
                tensors, metadata = read_tensors(path, "checkpoint")
            except CorruptFileError as error:
                log.warning("%s Trying the previous checkpoint.", error)
                corrupt_paths.append(path)
                continue
            for corrupt_path in corrupt_paths:
                corrupt_path.rename(corrupt_path.with_suffix(".damaged"))
            self.saved_step = metadata["step"]
            pop_history(tensors, metadata)
            return TrainState.unflatten_tensors(tensors)
        if corrupt_paths:
            raise UserError(f"Every checkpoint in {self.directory} is corrupt. Delete them to restart from step 0.")
        return None

    def save_state(self, step: int, state: TrainState, model_metadata: ModelMetadata) -> None:
        """Start writing a checkpoint, which `model_metadata` makes loadable as a model. An `OSError` is only logged."""
        self.wait_for_write()
        self._pending_write = self._executor.submit(self._write_checkpoint, step, state, model_metadata)

    def wait_for_write(self) -> OSError | None:
        """Wait for the pending write, and return its error if it failed."""
        return self._pending_write.result() if self._pending_write else None

    def require_saved_checkpoint(self) -> None:
        """Wait for the pending write, and raise `RunError` if it failed."""
        if error := self.wait_for_write():
            raise RunError(f"Cannot save in {self.directory}: {error}. {self.describe_last_checkpoint()}")

    def describe_last_checkpoint(self) -> str:
        step = self.saved_step
        return f"The checkpoint of step {step} is kept." if step else "There is no checkpoint yet."

    def _write_checkpoint(self, step: int, state: TrainState, model_metadata: ModelMetadata) -> OSError | None:
        try:
            self.directory.mkdir(exist_ok=True)
            for temporary_path in self.directory.glob(f"*{ownership.TEMPORARY_SUFFIX}"):  # left by a killed write
                ownership.remove_generated_files(temporary_path)
            tensors = state.flatten_tensors() | model_metadata.tensors
            metadata = {"step": step, **model_metadata.metadata}
            write_tensors(self.directory / f"step-{step:09d}.safetensors", "checkpoint", tensors, metadata)
            self.saved_step = step
            for old_path in self.list_paths()[:-2]:
                ownership.remove_generated_files(old_path)
        except OSError as error:
            log.warning("Could not save step %d: %s. %s", step, error, self.describe_last_checkpoint())
            return error
        return None


class BestModelSaver:
    """Tracks the model with the highest validation score, which its file stores. On a tie the earlier one is kept.

    The file is written only with a checkpoint, so that it never holds a step that a resumed run discards.
    """

    def __init__(self, path: Path, resumed_epoch: float) -> None:
        self.path = path
        self.best_entry: dict[str, Any] | None = None
        self._unsaved_model: TrainedModel | None = None
        with suppress(CorruptFileError):
            self.best_entry = read_tensors(path, "model")[1].get("best")
        if self.best_entry and self.best_entry["epoch"] > resumed_epoch:  # its checkpoint is missing or corrupt
            self.best_entry = None
            path.unlink()

    def update_model(self, model: TrainedModel, epoch: float, scores: Mapping[str, Any]) -> None:
        """Keep `model` if its score is higher. A model from a complete epoch outranks one from a partial epoch."""
        metric = "mAP" if "mAP" in scores else "top1"

        def get_sort_key(entry: Mapping[str, Any]) -> tuple[bool, float]:
            return entry["epoch"].is_integer(), entry["validation"][metric]

        entry = {"epoch": epoch, "validation": dict(scores)}
        if self.best_entry is None or get_sort_key(entry) > get_sort_key(self.best_entry):
            self.best_entry = entry
            self._unsaved_model = model

    def flush_model(self) -> None:
        """Write the best model if it has changed since the last successful write."""
        if self._unsaved_model:
            try:
                save_model(self.path, self._unsaved_model, best=self.best_entry)
                self._unsaved_model = None
            except OSError as error:
                log.warning("Could not save %s: %s. Training continues.", self.path, error)
