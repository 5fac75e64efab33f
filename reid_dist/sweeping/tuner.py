"""Submits trials to Ray Tune and records their results."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from reid_dist.storage.ownership import TEMPORARY_SUFFIX
from reid_dist.sweeping.proposals import propose_settings
from reid_dist.sweeping.resources import compute_trial_resources
from reid_dist.sweeping.space import Sweep
from reid_dist.sweeping.trials import Trial
from reid_dist.sweeping.worker import TrialWorker

log = logging.getLogger(__name__)
TrialListener = Callable[[Trial], None]


def run_trials(sweep: Sweep, trials: list[Trial], directory: Path, is_local: bool, on_change: TrialListener) -> None:
    """Run the `trials` that have not ended, then new trials, which are appended to `trials`."""
    resources, rank_count = compute_trial_resources(sweep, is_local)
    node_count = sum(node["Alive"] for node in ray.nodes())
    plural = "s" * (node_count > 1)
    log.info("Ray has %d node%s. A trial takes %g CPUs and %g GPUs.", node_count, plural, *resources.values())
    environment = {"OMP_NUM_THREADS": str(max(1, int(resources["cpu"]) // rank_count))}
    if not resources["gpu"] and sweep.base.device == "auto":
        environment["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves all GPUs visible to a trial that requests none
    job = {"rank_count": rank_count, "environment": environment, "cwd": str(Path.cwd())}
    searcher = _TrialSearcher(sweep, trials, directory, job, on_change)
    scheduler = _create_scheduler(sweep, trials)
    config = tune.TuneConfig(search_alg=searcher, scheduler=scheduler, num_samples=-1, reuse_actors=True)
    run_config = tune.RunConfig(
        name="ray",
        storage_path=str(directory / TEMPORARY_SUFFIX),
        verbose=0,
        callbacks=[_TrialCallback(searcher)],
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
    )
    tune.Tuner(tune.with_resources(TrialWorker, resources), tune_config=config, run_config=run_config).fit()


def _create_scheduler(sweep: Sweep, trials: list[Trial]) -> ASHAScheduler | None:
    search = sweep.search
    if not search.asha_after:
        return None
    scheduler = ASHAScheduler("epoch", "score", "max", 1 << 20, search.asha_after, search.asha_factor)
    for trial in (trial for trial in trials if trial.has_ended):  # replay previous results to restore ASHA's state
        stub = SimpleNamespace(trial_id=f"earlier {trial.number}")
        scheduler.on_trial_add(None, stub)
        for epoch, score in trial.history:
            scheduler.on_trial_result(None, stub, {"epoch": epoch, "score": score})
    return scheduler


@dataclass(eq=False, repr=False)
class _TrialSearcher(Searcher):
    """Supplies trials to Tune and updates their records."""

    sweep: Sweep
    trials: list[Trial]
    directory: Path
    job: dict[str, Any]
    on_change: TrialListener

    def __post_init__(self) -> None:
        super().__init__(metric="score", mode="max")
        self.unfinished = [trial for trial in self.trials if not trial.has_ended]
        self.trials_by_id: dict[str, Trial] = {}

    def suggest(self, trial_id: str) -> Any:
        if self.unfinished:
            trial = self.unfinished.pop(0)
            trial.history, trial.scores = [], []  # the worker reports both again
        elif len(self.trials) < self.sweep.trial_count:
            self.trials.append(trial := Trial(len(self.trials), propose_settings(self.sweep, self.trials)))
        else:
            return Searcher.FINISHED
        self.trials_by_id[trial_id] = trial
        self.update_status(trial, "waiting")
        settings = self.sweep.expand_settings(trial.settings)
        options = [f"--{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in settings.items()]
        trial_job = {
            "seeds": self.sweep.seeds,
            "uses_test_set": self.sweep.uses_test_set,
            "directory": str(trial.get_directory(self.directory)),
            "options": [f"--config={self.directory / 'trial.yaml'}", *options],
            "metric_key": f"val_{self.sweep.metric}",
            "epochs": trial.settings.get("train.epochs", self.sweep.base.train.epochs),
        }
        return {"job": json.dumps(self.job | trial_job)}

    def update_status(self, trial: Trial, status: str, reason: str = "") -> None:
        trial.status = status
        trial.reason = reason
        trial.save_record(self.directory)
        self.on_change(trial)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: `_TrialCallback` handles completion, because it receives more detail."""

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles the searcher for Tuner.restore, which is never called


class _TrialCallback(tune.Callback):
    def __init__(self, searcher: _TrialSearcher) -> None:
        self.searcher = searcher
        self.last_event_times: dict[str, float] = {}

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.last_event_times[trial.trial_id] = time.monotonic()
        self.searcher.update_status(self._get_trial_record(trial), "running")

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        if "idle" in result:
            return
        record = self._get_trial_record(trial)
        if "score" in result:
            record.history.append((result["epoch"], result["score"]))
        if "seed_scores" in result:
            record.scores.append(json.loads(result["seed_scores"]))
        self.searcher.update_status(record, "running")

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        record = self._get_trial_record(trial)
        if trial.last_result.get("interrupted"):
            self.searcher.update_status(record, "waiting", "Interrupted by a signal.")
        elif failure := trial.last_result.get("failure"):
            self.searcher.update_status(record, "failed", failure)
        elif len(record.scores) == len(self.searcher.sweep.seeds):
            self.searcher.update_status(record, "finished")
        else:
            self.searcher.update_status(record, "stopped", f"Stopped by ASHA after epoch {record.history[-1][0]:g}.")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        lines = str(trial.get_error() or "").strip().splitlines()
        # The loss of a worker or node is unrelated to the trial's settings, so a resumed sweep retries the trial.
        reason = f"The Ray worker was lost. {' '.join(lines[-1:])}"
        self.searcher.update_status(self._get_trial_record(trial), "waiting", reason)

    def _get_trial_record(self, trial: Any) -> Trial:
        """Return the record of the Tune `trial`, after adding the elapsed time to its `seconds`."""
        record = self.searcher.trials_by_id[trial.trial_id]
        event_time = time.monotonic()
        record.seconds += event_time - self.last_event_times.get(trial.trial_id, event_time)
        self.last_event_times[trial.trial_id] = event_time
        return record
