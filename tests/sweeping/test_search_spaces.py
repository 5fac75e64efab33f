import json

import numpy as np
import pytest
from support import skip_unless

from reid_dist import UserError
from reid_dist.config.recipes import apply_overrides, list_builtin_names
from reid_dist.errors import is_installed
from reid_dist.retrieval.significance import compute_group_means, compute_standard_error
from reid_dist.sweeping.driver import _find_trials_within_noise
from reid_dist.sweeping.space import BUILTIN_SPACE_DIRECTORY, load_sweep
from reid_dist.sweeping.trials import Trial


def collect_proposals(sweep, compute_score=lambda settings: 50.0):
    skip_unless(is_installed("optuna"), "the ray extra")
    from reid_dist.sweeping.proposals import propose_settings

    trials = []
    for number in range(sweep.trial_count):
        settings = propose_settings(sweep, trials)
        trials.append(Trial(number, settings, "finished", scores=[{"mAP": compute_score(settings)}]))
    return [trial.settings for trial in trials]


@pytest.mark.parametrize("name", list_builtin_names(BUILTIN_SPACE_DIRECTORY))
def test_builtin_space_proposes_distinct_trials(name):
    settings = collect_proposals(load_sweep(name, {"out": "x"}))
    assert len({str(proposal) for proposal in settings}) == len(settings) > 3
    assert settings[0].get("loss.gabor_weight", 0) == 0


def test_builtin_grids_match_the_paper():
    assert collect_proposals(load_sweep("classifiers", {"out": "x"})) == [{"model.classifiers": n} for n in range(1, 7)]
    assert collect_proposals(load_sweep("reduction", {"out": "x"})) == [{"model.reduction": r} for r in (2, 4, 8, 16)]


def test_optuna_samples_near_optimum_more_often_than_random_search():
    def count_near_optimum(search):
        sweep = load_sweep("gabor_weight", {"out": "x", "search": search, "trials": 30})
        proposals = collect_proposals(sweep, lambda settings: -abs(settings["loss.gabor_weight"] ** 0.1 - 0.01**0.1))
        return sum(0.003 < settings["loss.gabor_weight"] < 0.03 for settings in proposals[10:])

    assert count_near_optimum("optuna") > count_near_optimum("random") + 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("space: {loss.gabor_weight: [0, 1]}", "no effect: model.gabor selects no Gabor layer"),
        ("model.name: resnet\nspace: {model.reduction: [2, 4]}", "no effect: the model has no self attention"),
        ("space: {loss.cosine_margin: [0, 0.2]}", "no effect: loss.cosine_scale is 0"),
        ("space: {data.loader: [dali, torch]}", "no effect"),
        ("space: {model.classifier: [1, 2]}", "Did you mean model.classifiers"),
        ("space: {model.classifiers: [0, 2]}", "model.classifiers must be between"),
        ("space: {model.classifiers: 2}", "requires a list"),
        ("space: {seed: [0, 1]}", "under 'seeds'"),
        ("space: {data.validation: [0.1, 0.2]}", "different images"),
        ("space: {train.lr: {low: 1e-4, high: 1e-2}}", "A grid requires a list"),
        ("search: random\nspace: {train.lr: {low: 0, high: 1, log: true}}", r"include: \[0\]"),
        ("train.lr: 1\nspace: {train: {lr: [1, 2]}}", "is swept"),
        ("search: bayes\nspace: {train.lr: [1, 2]}", "grid or random or optuna"),
        ("data.test: true\nspace: {train.lr: [1, 2]}", "does not support data.test=true"),
        ("data.validation: 0\nspace: {train.lr: [1, 2]}", "does not support data.validation=0"),
        ("asha_after: 2\ntrain.eval_every: 0\nspace: {train.lr: [1, 2]}", "does not support train.eval_every=0"),
        ("recipe: cadnet_cpu", "requires a 'space' section"),
        ("rows: {A: {}}\nspace: {train.lr: [1, 2]}", "or else a 'rows' section"),
        ("rows: {A: {}, B: {data.test_share: 0.5}}", "different images"),
        ("rows: {A: {}, B: {data.root: other}}", "no effect"),
        ("rows: {A: {}, B: {model.classifier: 1}}", "row 'B'.*Did you mean"),
        ("rows: {A: [1]}", "Expected a mapping such as"),
        ("asha_after: 2\nrows: {A: {}}", "trains every row to completion"),
        ("device: cuda:1\nrows: {A: {}}", "Ray assigns"),
    ],
)
def test_invalid_search_space_is_rejected(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_sweep(tmp_path / "s.yaml", {"out": "x"})


def test_extra_losses_and_backbones_can_be_swept(tmp_path):
    (tmp_path / "s.yaml").write_text("space: {loss.extra.circle: [0, 1], model.backbone: [resnet18, osnet_x1_0]}")
    sweep = load_sweep(tmp_path / "s.yaml", {"out": "x"})
    assert apply_overrides(sweep.base, collect_proposals(sweep)[-1]).loss.extra == {"circle": 1}


def test_key_that_affects_only_some_trials_can_be_swept(tmp_path):
    (tmp_path / "s.yaml").write_text("space: {model.gabor: [none, stem], loss.gabor_weight: [0, 1]}")
    assert load_sweep(tmp_path / "s.yaml", {"out": "x"}).trial_count == 4


def test_standard_error_matches_std_over_validation_sets():
    """Simulate a large per-identity effect that is common to both models, and a small model-specific one."""
    rng = np.random.default_rng(0)
    differences = []
    errors = []
    for _ in range(400):
        groups = np.repeat(np.arange(75), rng.integers(2, 7, 75))
        identity_effect = rng.uniform(0.2, 0.8, 75)[groups]
        a, b = (identity_effect + rng.normal(0, 0.05, 75)[groups] + rng.normal(0, 0.05, len(groups)) for _ in "ab")
        differences.append(100 * (a.mean() - b.mean()))
        errors.append(compute_standard_error([compute_group_means(groups, a)], [compute_group_means(groups, b)]))
    assert np.mean(errors) == pytest.approx(np.std(differences), rel=0.1)


def test_trials_within_sampling_noise_of_best_are_listed(tmp_path):
    trials = []
    for number, scores in enumerate([[90, 50, 70, 60], [50, 85, 60, 70], [87, 47, 67, 57]]):
        trials.append(trial := Trial(number, {}, "finished", scores=[{"mAP": np.mean(scores)}]))
        (run := trial.get_directory(tmp_path) / "seed-0").mkdir(parents=True)
        (run / "result.json").write_text(json.dumps({"validation_groups": {"sizes": [4] * 4, "scores": scores}}))
    assert _find_trials_within_noise(trials[0], trials, "mAP", tmp_path) == [1]
