"""Tests how a resumed run restores its output directory, schedule and best model."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import call_at_step

import reid_dist
from reid_dist.config.recipes import apply_overrides, load_recipe
from reid_dist.storage.metrics_log import read_metrics
from reid_dist.storage.tensor_file import read_tensors
from reid_dist.sweeping.space import load_sweep
from reid_dist.training.optimizer import compute_lr


def test_config_file_resumes_its_run_from_any_working_directory(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reid_dist.train(tiny_recipe, out="runs/a", train={"max_steps": 2})
    monkeypatch.chdir(tmp_path / "runs")
    assert reid_dist.train("a/config.yaml", train={"max_steps": 3})["resumed_from_step"] == 2
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["a"]
    shutil.move("a", "renamed")
    with pytest.raises(reid_dist.UserError, match=r"To resume that run, pass --out .*renamed"):
        reid_dist.train("renamed/config.yaml")


@given(epochs=st.integers(1, 139))
def test_shortened_schedule_reaches_the_peak_learning_rate_and_drops(epochs):
    train = load_recipe("cadnet_market1501", {"train.epochs": epochs}).train
    assert train.warmup_epochs == pytest.approx(epochs / 14, abs=1e-6)
    assert compute_lr(train, 100, 20 * epochs) == train.lr
    assert compute_lr(train, 100, 100 * epochs) == pytest.approx(train.lr / 10)


def test_explicit_values_and_longer_schedules_are_not_scaled(tmp_path):
    train = load_recipe("cadnet_market1501", {"train.epochs": 14, "train.warmup_epochs": 5}).train
    assert (train.warmup_epochs, train.drop_epochs) == (5, (8,))
    assert load_recipe("cadnet_market1501", {"train.epochs": 280}).train.warmup_epochs == 10
    (tmp_path / "short.yaml").write_text("train: {epochs: 14, freeze_epochs: 4}")
    train = load_recipe(tmp_path / "short.yaml", {"train.epochs": 7}).train
    assert (train.warmup_epochs, train.freeze_epochs, train.drop_epochs) == (0.5, 2, (4,))


def test_extended_run_keeps_its_scaled_schedule(tiny_recipe, tmp_path):
    reid_dist.train(tiny_recipe, out=tmp_path, train={"epochs": 1})
    assert reid_dist.train(tiny_recipe, out=tmp_path, train={"epochs": 2})["resumed_from_step"] == 4
    assert load_recipe(tmp_path / "config.yaml").train.warmup_epochs == pytest.approx(1 / 3, abs=1e-6)


def raise_system_exit():
    raise SystemExit


@pytest.mark.slow
@pytest.mark.parametrize("deletes_checkpoints", [False, True])
def test_best_model_never_belongs_to_discarded_steps(tiny_recipe, tmp_path, monkeypatch, deletes_checkpoints):
    settings = {"out": tmp_path, "data.validation": 0.3, "train.lr": 3e-3, "train.drop_epochs": []}
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        call_at_step(patch, 20, raise_system_exit)
        reid_dist.train(
            tiny_recipe, **settings, train={"epochs": 9, "checkpoint_every": 18 if deletes_checkpoints else 99}
        )
    assert max(read_metrics(tmp_path), key=lambda record: record.get("val_mAP", 0))["epoch"] > 1
    shutil.rmtree(tmp_path / "checkpoints", ignore_errors=True)
    result = reid_dist.train(tiny_recipe, **settings, train={"epochs": 1})
    assert result["best"] == {"epoch": 1, "validation": result["validation"]}
    assert read_tensors(tmp_path / "best.safetensors", "model")[1]["best"] == result["best"]


def test_swept_epochs_scale_the_schedule_except_for_explicit_keys(tmp_path):
    (tmp_path / "space.yaml").write_text("space: {train.epochs: [14, 140]}")
    sweep = load_sweep(tmp_path / "space.yaml", {"out": "unused", "train.warmup_epochs": 3})
    short, full = (apply_overrides(sweep.base, sweep.expand_settings(point)).train for point in sweep.points)
    assert (short.warmup_epochs, short.drop_epochs, full.drop_epochs) == (3, (8,), (80,))
