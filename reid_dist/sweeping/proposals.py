"""Selects the settings of the next trial by grid, random or TPE search."""

import json
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from reid_dist.sweeping.space import Range, Sweep
from reid_dist.sweeping.trials import Trial

STARTUP_TRIAL_COUNT = 5


def propose_settings(sweep: Sweep, previous: Sequence[Trial]) -> dict[str, Any]:
    """Return the next trial's settings. They depend only on `sweep` and `previous`, so resuming is deterministic."""
    number = len(previous)
    settings = dict(sweep.points[number]) if sweep.search.search == "grid" else _sample_settings(sweep, previous)
    for key, values in sweep.space.items():
        if isinstance(values, Range) and number < len(values.include):
            settings[key] = values.include[number]
    return json.loads(json.dumps(settings))  # the same types as after reading trial.json


def _sample_settings(sweep: Sweep, previous: Sequence[Trial]) -> dict[str, Any]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # Choices are JSON-encoded because Optuna does not accept list values, such as those of data.size.
    distributions = {key: _create_distribution(values) for key, values in sweep.space.items()}
    seed = (sweep.base.seed * 10_007 + len(previous)) % 2**32
    if sweep.search.search == "random":
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    else:
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=STARTUP_TRIAL_COUNT)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial in (trial for trial in previous if trial.has_ended):
            params = {key: _convert_to_param(trial.settings[key], values) for key, values in sweep.space.items()}
            # A failed trial scores 0, so that TPE avoids settings that diverge.
            last_score = trial.history[-1][1] if trial.status == "stopped" else 0.0
            score = trial.compute_mean(sweep.metric) if trial.status == "finished" else last_score
            study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=score))
    previous_settings = [trial.settings for trial in previous]
    for _ in range(50):  # resample duplicates, which would repeat identical runs
        params = study.ask(distributions).params
        settings = {key: json.loads(value) if isinstance(value, str) else value for key, value in params.items()}
        if settings not in previous_settings:
            break
    return settings


def _create_distribution(values: list[Any] | Range) -> BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution([json.dumps(value) for value in values])
    if isinstance(values.low, int) and isinstance(values.high, int):
        return IntDistribution(values.low, values.high, values.log)
    return FloatDistribution(values.low, values.high, values.log)


def _convert_to_param(value: Any, values: list[Any] | Range) -> Any:
    return min(max(value, values.low), values.high) if isinstance(values, Range) else json.dumps(value)
