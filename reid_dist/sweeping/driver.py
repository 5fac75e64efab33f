"""Runs a sweep: validates the data, runs the remaining trials and selects the best trial."""

import json
import logging
import os
import signal
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from reid_dist.config.recipes import EPOCH_KEYS, apply_overrides, diff_settings
from reid_dist.config.schema import INHERITED_FIELDS, Recipe
from reid_dist.data.datasets.label_checks import find_label_problems
from reid_dist.data.datasets.problems import raise_fatal_problems
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import Interrupted, RunError, UserError, format_item_list
from reid_dist.retrieval.significance import GroupScores, compute_standard_error
from reid_dist.storage import ownership, run_layout
from reid_dist.storage.files import read_json, write_json
from reid_dist.sweeping.page import write_sweep_page
from reid_dist.sweeping.paper_table import TABLE_FILES, write_paper_table
from reid_dist.sweeping.ray_environment import connect_ray
from reid_dist.sweeping.space import DEFAULT_VALIDATION, Sweep
from reid_dist.sweeping.table import build_trial_row, display_trial_table
from reid_dist.sweeping.trials import Trial, read_trials
from reid_dist.training.training_data import TrainingData, load_training_data

log = logging.getLogger(__name__)

DEFINITION_FILE = "sweep.json"
CSV_FILE = "trials.csv"
BEST_FILE = "best.yaml"
HTML_FILE = "sweep.html"
_OUTPUTS = ("trials", "trial.yaml", CSV_FILE, BEST_FILE, HTML_FILE)


def run_sweep(sweep: Sweep, address: str | None) -> dict[str, Any]:
    """Run or resume the sweep in `sweep.base.out`, on the Ray cluster at `address` or on a local Ray instance."""
    directory = Path(sweep.base.out or "").expanduser().absolute()
    ownership.check_output_directory(directory, "sweep", DEFINITION_FILE, _OUTPUTS + TABLE_FILES * bool(sweep.rows))
    base = apply_overrides(sweep.base, {"out": None})
    if read_trials(directory):  # a resumed sweep keeps the values that were derived at its start
        derived_keys = ["data.split_seed"] if base.data.split_seed == "auto" else []
        sweeps_pretrained = any("model.pretrained" in point for point in sweep.points)
        derived_keys += ["model.inherit"] if base.model.inherit == "auto" and not sweeps_pretrained else []
        derived_keys += set(EPOCH_KEYS) - sweep.given_keys if "train.epochs" in sweep.given_keys else []
        stored = run_layout.read_definition(directory / DEFINITION_FILE)
        base = apply_overrides(base, {key: stored[key] for key in derived_keys})
    data = _load_and_check_data(sweep, _build_trial_recipe(sweep, base, directory))
    # Every trial, and the final run, must hold out the same identities.
    base = apply_overrides(base, {"data.split_seed": data.recipe.data.split_seed})
    with run_layout.lock_directory(directory):
        trials = _load_previous_trials(directory, data.definition | _build_search_definition(sweep))
        if not _is_complete(sweep, trials):
            run_layout.write_recipe(directory / "trial.yaml", replace(data.recipe, model=base.model))
            _run_remaining_trials(sweep, trials, directory, address or os.environ.get("RAY_ADDRESS"))
        for temporary_path in [directory / ownership.TEMPORARY_SUFFIX, *directory.glob("trials/*/seed-*/checkpoints")]:
            ownership.remove_generated_files(temporary_path)
        return _write_sweep_results(sweep, base, trials, directory)


def _load_and_check_data(sweep: Sweep, recipe: Recipe) -> TrainingData:
    """Load the trials' data with the checks of `train`. Also check the test labels, which best.yaml will use."""
    cpu = DistributedContext(torch.device("cpu"))
    data = load_training_data(recipe, cpu)
    if sweep.base.data.test:
        raise_fatal_problems(find_label_problems(data.datasets.splits))
    for level, message in data.log_messages:
        log.log(level, "%s", message)
    if sweep.uses_test_set and not data.test:
        raise UserError("data.test is true, but the dataset has no test images, or data.test_share is 0.")
    swept_keys = {key for point in sweep.points for key in point}
    keys = [key for name in INHERITED_FIELDS[data.recipe.model.inherit] if (key := f"model.{name}") in swept_keys]
    if keys and not swept_keys & {"model.inherit", "model.pretrained"}:
        raise UserError(f"Sweeping {keys[0]} would have no effect: model.inherit copies it from model.pretrained.")
    pretrained = {point.get("model.pretrained", recipe.model.pretrained) for point in sweep.points}
    recipes = (apply_overrides(data.recipe, {"model.pretrained": source}) for source in pretrained)
    variants = (load_training_data(variant, cpu) for variant in recipes if len(pretrained) > 1)
    eval_sets = ((*variant.validation.values(), *variant.test.values()) for variant in variants)
    if len({tuple(images.compute_fingerprint() for images in sets) for sets in eval_sets}) > 1:
        raise UserError(
            f"The models in model.pretrained ({', '.join(sorted(map(str, pretrained)))}) were trained on different "
            "splits, so their trials would be evaluated on different identities. Sweep them separately."
        )
    return data


def _is_complete(sweep: Sweep, trials: list[Trial]) -> bool:
    return len(trials) >= sweep.trial_count and all(trial.has_ended for trial in trials)


def _build_trial_recipe(sweep: Sweep, base: Recipe, directory: Path) -> Recipe:
    """Return the recipe that all trials share. The test set is disabled when the sweep selects a best trial."""
    overrides = {
        "report": base.report if "report" in sweep.given_keys else "none",
        "data.test": sweep.uses_test_set,
        "data.validation": base.data.validation or (0.0 if sweep.uses_test_set else DEFAULT_VALIDATION),
        "data.cache_dir": base.data.cache_dir or str(directory / ownership.TEMPORARY_SUFFIX / "decoded"),
        "train.eval_every": base.train.eval_every or sweep.search.asha_after,
    }
    return apply_overrides(base, overrides)


def _build_search_definition(sweep: Sweep) -> dict[str, Any]:
    """Return the search settings that must match on resume. The trial count and the resources may change."""
    space: dict[str, Any] = {
        f"space of {key}": values if isinstance(values, list) else asdict(values) for key, values in sweep.space.items()
    }
    space |= {"rows": sweep.points} if sweep.rows else {}
    search = {key: getattr(sweep.search, key) for key in ("search", "seeds", "asha_after", "asha_factor")}
    definition = space | search | {"swept": list(space), "train.max_steps": sweep.base.train.max_steps}
    return json.loads(json.dumps(definition))


def _load_previous_trials(directory: Path, definition: dict[str, Any]) -> list[Trial]:
    trials = read_trials(directory)
    if trials and all(trial.status == "failed" for trial in trials):
        log.info("All previous trials in %s failed, so the sweep restarts.", directory)
        ownership.remove_generated_files(directory / "trials")
        trials = []
    if trials and (differences := diff_settings(run_layout.read_definition(directory / DEFINITION_FILE), definition)):
        details = format_item_list(differences)
        raise UserError(f"{directory} contains a different sweep. Revert these settings or change --out:{details}")
    write_json(directory / DEFINITION_FILE, definition)
    return trials


def _run_remaining_trials(sweep: Sweep, trials: list[Trial], directory: Path, address: str | None) -> None:
    ended_count = sum(trial.has_ended for trial in trials)
    target = f"Ray at {address}" if address else "this machine"
    log.info("Running %d of %d trials on %s", sweep.trial_count - ended_count, sweep.trial_count, target)
    with connect_ray(address), display_trial_table(sweep, trials, directory / CSV_FILE) as on_change:
        from reid_dist.sweeping.tuner import run_trials

        run_trials(sweep, trials, directory, not address, on_change)
    if not _is_complete(sweep, trials):
        causes = [f"trial {trial.number}: {trial.reason}" for trial in trials if trial.reason and not trial.has_ended]
        message = f"The sweep was interrupted. Rerun the command to resume.{format_item_list(causes, 5)}"
        raise Interrupted(message, signal.SIGINT)


def _write_sweep_results(sweep: Sweep, base: Recipe, trials: list[Trial], directory: Path) -> dict[str, Any]:
    finished = [trial for trial in trials if trial.status == "finished"]
    if not finished:
        causes = [f"trial {trial.number}: {trial.reason}" for trial in trials]
        raise RunError(f"No trial finished:{format_item_list(causes, 10)}")
    table = {"table": write_paper_table(directory, sweep, trials)} if sweep.rows else {}
    file_names = (CSV_FILE, HTML_FILE, *TABLE_FILES * len(table))
    log.info("Trial results are in %s", ", ".join(str(directory / name) for name in file_names))
    if sweep.uses_test_set:
        write_sweep_page(directory / HTML_FILE, sweep, trials, None, [])
        return table | {"rows": [build_trial_row(sweep, trial) for trial in trials]}
    best = max(finished, key=lambda trial: trial.compute_mean(sweep.metric))
    overrides = sweep.expand_settings(best.settings) | {"data.validation": 0.0, "train.eval_every": None}
    run_layout.write_recipe(directory / BEST_FILE, apply_overrides(base, overrides))
    within_noise = _find_trials_within_noise(best, finished, sweep.metric, directory)
    write_sweep_page(directory / HTML_FILE, sweep, trials, best, within_noise)
    summary = {"metric": sweep.metric, "score": best.compute_mean(sweep.metric), "within_noise": within_noise}
    return {"trial": best.number, "settings": best.settings, **summary, "recipe": str(directory / BEST_FILE), **table}


def _find_trials_within_noise(best: Trial, finished: list[Trial], metric: str, directory: Path) -> list[int]:
    """Return the numbers of the trials whose mean `metric` is at most two standard errors below that of `best`."""

    def read_group_scores(trial: Trial) -> list[GroupScores]:
        results = (read_json(run / run_layout.RESULT) for run in trial.list_run_directories(directory))
        return [result["validation_groups"] for result in results if "validation_groups" in result]

    best_groups = read_group_scores(best)
    others = ((trial, read_group_scores(trial)) for trial in finished if trial is not best)
    return [
        trial.number
        for trial, groups in others
        if best_groups and groups
        if best.compute_mean(metric) - trial.compute_mean(metric) <= 2 * compute_standard_error(best_groups, groups)
    ]
