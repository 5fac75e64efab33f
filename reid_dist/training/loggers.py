"""Copies the metrics log to TensorBoard, MLflow and W&B in background threads, so an outage cannot block training."""

import functools
import json
import logging
import os
import secrets
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

from reid_dist.config.recipes import dump_recipe, flatten_recipe
from reid_dist.config.schema import Recipe
from reid_dist.retrieval.metrics import SCORE_NAMES
from reid_dist.storage.files import read_json, write_json

log = logging.getLogger(__name__)

Records = Sequence[Mapping[str, Any]]
PROJECT = "reid-dist"
WRITE_INTERVAL_SECONDS = 1
RETRY_INTERVAL_SECONDS = 30
CLOSE_TIMEOUT_SECONDS = 30
_SCORES = (*SCORE_NAMES, "top1")
_RUN_ID_KEY = "reid_dist_run_id"


class Logger(Protocol):
    """Connects to one tracking backend. Any method may raise or block."""

    def open(self, directory: Path, recipe: Recipe, step: int) -> int:
        """Create or resume the backend's run at `step`, and return the last step that it has stored."""

    def write(self, records: Records) -> None:
        """Append records of the metrics log."""

    def close(self, scores: Mapping[str, float] | None, step: int) -> None:
        """Close the connection. `scores` is None if the run did not finish."""


def create_loggers(recipe: Recipe) -> dict[str, Logger]:
    """Return the enabled loggers by name. This imports their libraries, but opens no connection."""
    factories: dict[str, tuple[bool, Callable[[], Logger]]] = {
        "TensorBoard": (True, _TensorBoard),
        "MLflow": (recipe.train.mlflow, _MLflow),
        "W&B": (recipe.train.wandb, _WeightsAndBiases),
    }
    return {name: factory() for name, (is_enabled, factory) in factories.items() if is_enabled}


class _TensorBoard:
    def __init__(self) -> None:
        from torch.utils import tensorboard

        self.library = tensorboard

    def open(self, directory: Path, recipe: Recipe, step: int) -> int:
        self.recipe = recipe
        self.writer = self.library.SummaryWriter(directory / "tensorboard", purge_step=step + 1)
        self.writer.add_text("settings", "    " + dump_recipe(recipe).replace("\n", "\n    "), step + 1)
        return step

    def write(self, records: Records) -> None:
        for record in records:
            for name, value in _get_metric_values(record).items():
                self.writer.add_scalar(name, value, record["step"])
        self.writer.flush()

    def close(self, scores: Mapping[str, float] | None, step: int) -> None:
        self.writer.flush()
        if scores is not None:
            self.writer.add_hparams(_serialize_settings(self.recipe), dict(scores), run_name=".", global_step=step)
        self.writer.close()


class _MLflow:
    def __init__(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self.library = mlflow

    def open(self, directory: Path, recipe: Recipe, step: int) -> int:
        state_path = directory / "mlflow-run.json"
        state = read_json(state_path) if state_path.exists() else {}
        # The default store is a database in the working directory, which may differ on resuming.
        uses_default_store = not self.library.is_tracking_uri_set()
        database = state.get("database", "")
        tracking_uri = f"sqlite:///{database}" if uses_default_store and Path(unquote(database)).is_file() else None
        self.client = client = self.library.MlflowClient(tracking_uri)
        self.run: str = state.get(_RUN_ID_KEY, "")
        if not (self.run and self._has_run(self.run)):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
            existing = client.get_experiment_by_name(name)
            experiment = existing.experiment_id if existing else client.create_experiment(name)
            self.run = client.create_run(experiment, run_name=directory.name).info.run_id
        if uses_default_store:  # a configured URI is never stored, since it may contain a password
            state["database"] = client.tracking_uri.removeprefix("sqlite:///")
        write_json(state_path, state | {_RUN_ID_KEY: self.run})
        client.update_run(self.run, "RUNNING")
        entities = self.library.entities
        logged = client.get_run(self.run).data.params
        settings = {key: str(value) for key, value in _serialize_settings(recipe).items()}
        params = [entities.Param(key, value) for key, value in settings.items() if key not in logged]
        # A parameter cannot change, so a setting that does on resuming becomes a tag.
        tags = [entities.RunTag(key, value) for key, value in settings.items() if logged.get(key, value) != value]
        client.log_batch(self.run, params=params, tags=tags)
        return max((metric.step for metric in client.get_metric_history(self.run, "loss")), default=0)

    def write(self, records: Records) -> None:
        create_metric = self.library.entities.Metric
        timestamp = int(1000 * time.time())
        for record in records:
            metrics = [create_metric(*item, timestamp, record["step"]) for item in _get_metric_values(record).items()]
            self.client.log_batch(self.run, metrics)

    def close(self, scores: Mapping[str, float] | None, step: int) -> None:
        self.write([{"step": step, **scores}] if scores else [])
        self.client.set_terminated(self.run, "KILLED" if scores is None else "FINISHED")

    def _has_run(self, run_id: str) -> bool:
        try:
            return self.client.get_run(run_id).info.lifecycle_stage == "active"
        except self.library.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False


class _WeightsAndBiases:
    def __init__(self) -> None:
        import wandb

        self.library = wandb
        self.run: Any = None

    def open(self, directory: Path, recipe: Recipe, step: int) -> int:
        if not (state_path := directory / "wandb-run.json").exists():
            write_json(state_path, {_RUN_ID_KEY: secrets.token_hex(8)})
        self.run = self.run or self.library.init(  # after a failed call the run is still open, and its ID in use
            id=read_json(state_path)[_RUN_ID_KEY],
            resume="allow",
            reinit="create_new",
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", directory.name),
            dir=directory,
            settings=self.library.Settings(console="off", quiet=True),
        )
        self.run.config.update(flatten_recipe(recipe), allow_val_change=True)
        return step if self.run.offline else self.run.step - 1

    def write(self, records: Records) -> None:
        for record in records:
            self.run.log(_get_metric_values(record), step=record["step"], commit=True)

    def close(self, scores: Mapping[str, float] | None, step: int) -> None:
        self.run.summary.update(dict(scores or {}))
        self.run.finish(exit_code=int(scores is None))


def _get_metric_values(record: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in record.items() if name != "step"}


def _serialize_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the settings as scalars, with JSON for other values and for paths that are not valid UTF-8."""
    return {
        key: v if isinstance(v, int | float) or (isinstance(v, str) and v.isprintable()) else json.dumps(v)
        for key, v in flatten_recipe(recipe).items()
    }


class AsyncLoggers:
    """Forwards the entries of `records` after `step` to the enabled loggers, as they are appended."""

    def __init__(self, directory: Path, recipe: Recipe, records: Records, step: int) -> None:
        loggers = create_loggers(recipe)
        self._threads = [_LoggerThread(*item, directory, recipe, records, step) for item in loggers.items()]
        self._hook = hook = threading.excepthook
        # TensorBoard's own thread would print a traceback for the error that its logger thread reports.
        threading.excepthook = lambda args: (
            None if type(args.thread).__module__.startswith("tensorboard") else hook(args)
        )

    def set_final_metrics(self, result: dict[str, Any]) -> None:
        """Store the final scores, which are logged by `close`."""
        splits = {"test": result, "validation": result.get("validation", {})}
        scores = {f"{split}/{key}": values[key] for split, values in splits.items() for key in _SCORES if key in values}
        for thread in self._threads:
            thread.scores = scores

    def close(self) -> None:
        """Wait up to `CLOSE_TIMEOUT_SECONDS` for the loggers to write the remaining records."""
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.stop_event.set()
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                log.warning("%s timed out after %d s. Its record is incomplete.", thread.name, CLOSE_TIMEOUT_SECONDS)
        threading.excepthook = self._hook


class _LoggerThread(threading.Thread):
    def __init__(self, name: str, logger: Logger, directory: Path, recipe: Recipe, records: Records, step: int) -> None:
        super().__init__(name=name, daemon=True)
        self.logger = logger
        self.open_logger = functools.partial(logger.open, directory, recipe)
        self.records = records
        self.last_sent_step = step
        self.scores: dict[str, float] | None = None
        self.stop_event = threading.Event()
        self.start()

    def run(self) -> None:
        has_warned = False
        while True:
            is_last_attempt = self.stop_event.is_set()
            try:
                return self._forward_records()
            except Exception as error:  # each library raises different types
                if is_last_attempt or not has_warned:
                    effect = "Its record is incomplete." if is_last_attempt else "Training continues, with retries."
                    log.warning("Cannot log to %s: %s. %s", self.name, str(error).partition("\n")[0], effect)
                if is_last_attempt:
                    return
                has_warned = True
                self.stop_event.wait(RETRY_INTERVAL_SECONDS)

    def _forward_records(self) -> None:
        self.last_sent_step = self.open_logger(self.last_sent_step)
        is_stopping = False
        while not is_stopping:
            is_stopping = self.stop_event.wait(WRITE_INTERVAL_SECONDS)
            start = bisect_right(self.records, self.last_sent_step, key=lambda record: record["step"])
            if new_records := self.records[start:]:
                self.logger.write(new_records)
                self.last_sent_step = new_records[-1]["step"]
        self.logger.close(self.scores, self.last_sent_step)
