"""Loads and validates search spaces. Does not import Ray, so that invalid input fails fast."""

import itertools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from reid_dist.config import recipes
from reid_dist.config.recipes import apply_overrides, convert_value, flatten_recipe, flatten_settings, load_recipe
from reid_dist.config.schema import OPERATIONAL_KEYS, Recipe, parse_gpu_index
from reid_dist.config.yaml_files import read_yaml
from reid_dist.errors import UserError

BUILTIN_SPACE_DIRECTORY = Path(__file__).parent.parent / "spaces"
MAX_TRIALS = 10_000
DEFAULT_VALIDATION = 0.1
_SPLIT_DEFINING_KEYS = ("task", "data.test", "data.test_share", "data.split_seed", "data.validation")


@dataclass(frozen=True)
class Search:
    """Stores the keys of a search space file other than `recipe`, `space` and `rows`."""

    search: Literal["grid", "random", "optuna"] = "grid"
    """Selects the search algorithm: every combination (grid), random sampling, or Optuna's TPE."""
    trials: int = 20
    """Sets the number of trials of a random or Optuna search."""
    seeds: tuple[int, ...] = ()
    """Trains each trial once per listed seed and ranks by the mean score; empty uses the recipe's seed."""
    asha_after: int = 0
    """Sets the first epoch at which ASHA stops low-scoring trials; 0 disables ASHA."""
    asha_factor: int = 2
    """Sets ASHA's reduction factor N: it keeps 1 in N trials each time the epoch count grows N-fold."""
    gpus_per_trial: float | None = None
    """Sets the GPUs per trial; a fraction shares a GPU; null is 1 if GPUs exist or an autoscaler can add them."""
    ranks_per_trial: int | None = None
    """Sets the number of processes per trial; null is one per GPU."""
    cpus_per_trial: int | None = None
    """Sets the number of CPU cores per trial; null is one per rank."""

    def __post_init__(self) -> None:
        minimums = {"trials": 1, "asha_after": 0, "asha_factor": 2}
        minimums |= {"gpus_per_trial": 0, "ranks_per_trial": 1, "cpus_per_trial": 1}
        for name, low in minimums.items():
            if (value := getattr(self, name)) is not None and not low <= value <= MAX_TRIALS:
                raise UserError(f"{name} must be between {low} and {MAX_TRIALS}, not {value}.")
        if (gpus := self.gpus_per_trial) and gpus > 1 and gpus % 1:
            raise UserError(f"gpus_per_trial must be a fraction of one GPU or an integer, not {gpus}.")
        if len(set(self.seeds)) < len(self.seeds):
            raise UserError(f"seeds contains a duplicate: {list(self.seeds)}.")


@dataclass(frozen=True)
class Range:
    """Describes the interval from `low` to `high`. The first trials use `include`, whose values may lie outside it."""

    low: float
    high: float
    log: bool = False
    include: tuple[float, ...] = ()


Space = dict[str, list[Any] | Range]


@dataclass(frozen=True)
class Sweep:
    """Stores a base recipe, the keys to vary, and the search settings."""

    base: Recipe
    space: Space
    search: Search
    given_keys: frozenset[str] = frozenset()
    """Lists the recipe keys set by the search space file or the overrides, rather than by the base recipe."""
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Maps row names to settings. Replaces `space` if not empty."""

    @property
    def points(self) -> list[dict[str, Any]]:
        """Return the settings of each row or grid point. In a grid search, these are the trials."""
        return list(self.rows.values()) or enumerate_grid_points(self.space)

    @property
    def uses_test_set(self) -> bool:
        """Return whether trials are evaluated on the test set, in which case no best trial is selected."""
        return self.base.data.test and "data.test" in self.given_keys

    @property
    def seeds(self) -> tuple[int, ...]:
        return self.search.seeds or (self.base.seed,)

    @property
    def metric(self) -> str:
        """Return the name of the metric that ranks the trials."""
        return "mAP" if self.base.task == "reid" else "top1"

    @property
    def trial_count(self) -> int:
        """Return the total number of trials, including those that have ended."""
        return len(self.points) if self.search.search == "grid" else self.search.trials

    def expand_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return a trial's `settings` with the schedule scaled to a shorter `train.epochs`, except for given keys."""
        base = flatten_recipe(self.base)
        given_schedule = {key: base[key] for key in self.given_keys.intersection(recipes.EPOCH_KEYS)}
        return recipes.scale_schedule(base, given_schedule | dict(settings))


def enumerate_grid_points(space: Space) -> list[dict[str, Any]]:
    """Return the Cartesian product of the listed values and range endpoints, truncated to `MAX_TRIALS` + 1 points."""
    values = [[v.low, v.high, *v.include] if isinstance(v, Range) else v for v in space.values()]
    points = itertools.islice(itertools.product(*values), MAX_TRIALS + 1)
    return [dict(zip(space, point, strict=True)) for point in points]


def load_sweep(config: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Sweep:
    """Load the search space `config`, a built-in name or a path. `overrides` may contain search and recipe keys."""
    path = recipes.find_config_file(config, BUILTIN_SPACE_DIRECTORY, "search space")
    content = read_yaml(path)
    explicit = dict(flatten_settings(overrides))
    ranges, named_rows = (content.pop(section, None) or {} for section in ("space", "rows"))
    if not isinstance(ranges, dict) or not isinstance(named_rows, dict) or bool(ranges) == bool(named_rows):
        raise UserError(
            f"{path} requires a 'space' section, with a list or a range of values for each key to sweep, or else a "
            "'rows' section, with the settings of each named row."
        )
    space = {key: _read_values(key, values, f" in {path}") for key, values in flatten_settings(ranges)}
    rows = {str(name): _read_row(row, f" in row '{name}' of {path}") for name, row in named_rows.items()}
    recipe = content.pop("recipe", None)
    if recipe is not None and (path.parent / str(recipe)).is_file():
        recipe = path.parent / recipe
    settings = dict(flatten_settings(content)) | explicit
    search = {f.name: convert_value(settings.pop(f.name), f.type, f.name) for f in fields(Search) if f.name in settings}
    row_conflicts = [key for row in rows.values() for key in row if key in explicit]  # rows may override the file
    if conflicts := [key for key in space if key in settings] + row_conflicts:
        raise UserError(f"{conflicts[0]} is swept, so it cannot also have a fixed value.")
    sweep = Sweep(load_recipe(recipe and str(recipe), settings), space, Search(**search), frozenset(settings), rows)
    _validate_sweep(sweep)
    return sweep


def _get_swept_type(key: str, location: str) -> Any:
    if key == "seed":
        raise UserError(f"To repeat trials with several seeds, list them under 'seeds', not as seed{location}.")
    if key in _SPLIT_DEFINING_KEYS:
        raise UserError(f"{key}{location} cannot be swept: its trials would be scored on different images.")
    return recipes.get_key_type(key, location)


def _read_row(row: Any, location: str) -> dict[str, Any]:
    """Convert the settings of `row`. An empty row uses the base recipe unchanged."""
    if not isinstance(row := row or {}, dict):
        raise UserError(f"Expected a mapping such as {{model.classifiers: 1}}{location}, not {row!r}.")
    settings = flatten_settings(row)
    return {key: convert_value(value, _get_swept_type(key, location), key + location) for key, value in settings}


def _read_values(key: str, values: Any, location: str) -> list[Any] | Range:
    kind = _get_swept_type(key, location)
    name = f"{key}{location}"
    if isinstance(values, list) and values:
        choices = [convert_value(value, kind, name) for value in values]
        if len(set(map(repr, choices))) < len(choices):
            raise UserError(f"{name} contains a duplicate: {choices}.")
        return choices
    if not isinstance(values, dict) or not {"low", "high"} <= values.keys() <= {"low", "high", "log", "include"}:
        raise UserError(
            f"{name} requires a list such as [1, 2, 4] or a range such as {{low: 0.01, high: 1, log: true}}."
        )
    if kind not in (int, float, int | None):
        raise UserError(f"{name} requires a list of values, not a range.")
    kind = float if kind is float else int
    low, high = (convert_value(values[end], kind, name) for end in ("low", "high"))
    include = convert_value(values.get("include", []), tuple[kind, ...], f"include of {name}")  # type: ignore[valid-type]
    value_range = Range(low, high, convert_value(values.get("log", False), bool, f"log of {name}"), include)
    if not (0 if value_range.log else -math.inf) < low < high:
        raise UserError(f"{name} requires low={low} < high={high}, and low > 0 with log. To try 0, add include: [0].")
    return value_range


def _validate_sweep(sweep: Sweep) -> None:
    if parse_gpu_index(sweep.base.device) is not None:
        raise UserError(f"Ray assigns GPUs to trials. Set CUDA_VISIBLE_DEVICES instead of device {sweep.base.device}.")
    if not sweep.base.out:
        raise UserError("--out is required. Set it to the sweep's output directory.")
    data = sweep.base.data
    train = sweep.base.train
    violations = {
        "data.test": data.test and not sweep.rows and "a search never reads test images. Train best.yaml to test",
        "data.validation": not (data.validation or sweep.uses_test_set) and "trials are ranked on the validation set",
        "train.eval_every": sweep.search.asha_after and train.eval_every == 0 and "ASHA needs intermediate scores",
    }
    for key, reason in violations.items():
        if reason and key in sweep.given_keys:
            raise UserError(f"A sweep does not support {key}={json.dumps(flatten_recipe(sweep.base)[key])}: {reason}.")
    if sweep.rows and (sweep.search.search != "grid" or sweep.search.asha_after):
        raise UserError("'rows' trains every row to completion, so search must be grid and asha_after must be 0.")
    if sweep.search.search == "grid":
        if ranges := [key for key, values in sweep.space.items() if isinstance(values, Range)]:
            raise UserError(
                f"A grid requires a list of values for {ranges[0]}. For a range, use search random or optuna."
            )
        if sweep.trial_count > MAX_TRIALS:
            raise UserError(f"The grid has more than {MAX_TRIALS:,} points. Set search to random or optuna.")
    variants = [apply_overrides(sweep.base, point) for point in sweep.points]
    for seed in sweep.seeds:
        apply_overrides(sweep.base, {"seed": seed})
    for key in dict.fromkeys(key for point in sweep.points for key in point):
        if all(reasons := [_explain_unused_key(key, recipe) for recipe in variants]):
            raise UserError(f"Sweeping {key} would have no effect: {reasons[0]}.")


def _explain_unused_key(key: str, recipe: Recipe) -> str:
    """Return the reason why `key` has no effect on the results of `recipe`, or "" if it has an effect."""
    model = recipe.model.architecture
    triplet_keys = ["loss.triplet_weight", "loss.triplet_margin", "train.images_per_identity"]
    if key in OPERATIONAL_KEYS - {"train.max_steps"}:
        return "it is an operational key, which does not affect the results"
    rules = [
        (["model.reduction"], "attentive" not in model.branches, "the model has no self attention"),
        (["model.channel_reduction"], model.channel_attention == "none", "the model has no channel attention"),
        (["loss.gabor_weight", "model.gabor_part"], model.gabor == "none", "model.gabor selects no Gabor layer"),
        (["loss.cosine_margin"], not recipe.loss.cosine_scale, "loss.cosine_scale is 0"),
        (["train.drop_epochs"], recipe.train.schedule != "step", "train.schedule is not step"),
        (["loss.triplet_margin"], not recipe.loss.triplet_weight, "loss.triplet_weight is 0"),
        (triplet_keys, recipe.task == "classification", "classification uses no triplets"),
    ]
    return next((reason for keys, applies, reason in rules if key in keys and applies), "")
