"""Tests best-model selection, checkpoints as models, schedule changes and fine-tuning."""

import gc
import shutil
import weakref

import numpy as np
import pytest
from support import assert_same_run, compute_relative_error, copy_to_identity_directories, read_checkpoint, read_result

import reid_dist
from reid_dist import UserError
from reid_dist.storage.metrics_log import read_metrics
from reid_dist.training import evaluator, loop

VALIDATION_SETTINGS = {"data.validation": 0.34, "train.epochs": 8}


@pytest.mark.slow
def test_best_model_is_saved_and_unaffected_by_interruptions(tiny_recipe, data, tmp_path, monkeypatch):
    # A learning rate of 1.0 after step 18 degrades the last epochs.
    monkeypatch.setattr(loop, "compute_lr", lambda train, steps_per_epoch, step: 3e-3 if step <= 18 else 1.0)
    result = reid_dist.train(tiny_recipe, out=tmp_path / "run", **VALIDATION_SETTINGS)
    validated_records = [record for record in read_metrics(tmp_path / "run") if "val_mAP" in record]
    best = max(validated_records, key=lambda record: record["val_mAP"])
    assert len(validated_records) == 8
    assert best is not validated_records[-1]
    assert (result["best"]["epoch"], result["best"]["validation"]["mAP"]) == (best["epoch"], best["val_mAP"])

    for max_steps in sorted({1, best["step"], best["step"] + 1, 99}):
        reid_dist.train(tiny_recipe, out=tmp_path / "resumed", **VALIDATION_SETTINGS, train={"max_steps": max_steps})
        if max_steps == best["step"]:
            assert reid_dist.evaluate(tmp_path / "resumed", data) == reid_dist.evaluate(
                tmp_path / "run/best.safetensors", data
            )
    assert (tmp_path / "resumed/best.safetensors").read_bytes() == (tmp_path / "run/best.safetensors").read_bytes()


def test_each_epoch_is_validated_once_and_frees_its_network(tiny_recipe, tmp_path, monkeypatch):
    """The CLI rarely runs the garbage collector, so a reference cycle to a network would leak GPU memory."""
    score_by_group = evaluator.score_by_group
    network_references = []
    live_network_counts = []

    def count_networks_and_score(embedder, *arguments):
        live_network_counts.append(sum(reference() is not None for reference in network_references))
        network_references.append(weakref.ref(next(embedder.inference.parameters())))
        return score_by_group(embedder, *arguments)

    monkeypatch.setattr(evaluator, "score_by_group", count_networks_and_score)
    gc.disable()
    try:
        result = reid_dist.train(tiny_recipe, out=tmp_path, data={"validation": 0.34})
    finally:
        gc.enable()
    assert live_network_counts == [0, 0, 0]
    assert result["validation"]["mAP"] == read_metrics(tmp_path)[-1]["val_mAP"]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["reid", "classification"])
def test_checkpoint_loads_as_a_model_outside_its_run_directory(tiny_recipe, data, tmp_path, task):
    dataset_root = copy_to_identity_directories((data / "bounding_box_train").iterdir(), tmp_path / "identities")
    settings = {"task": task, "data.root": dataset_root, "train.checkpoint_every": 2}
    reid_dist.train(tiny_recipe, out=tmp_path / "short", **settings, train={"max_steps": 2})
    reid_dist.train(tiny_recipe, out=tmp_path / "long", **settings, train={"max_steps": 4})
    checkpoint_copy = shutil.copy(tmp_path / "long/checkpoints/step-000000002.safetensors", tmp_path)
    shutil.rmtree(tmp_path / "long")
    assert reid_dist.evaluate(checkpoint_copy, dataset_root) == reid_dist.evaluate(tmp_path / "short", dataset_root)
    np.testing.assert_array_equal(
        reid_dist.load(checkpoint_copy).train_image_hashes, reid_dist.load(tmp_path / "short").train_image_hashes
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("initial_schedule", "new_schedule"),
    [
        ({"epochs": 2}, {"epochs": 4}),
        ({"epochs": 2, "drop_epochs": [2]}, {"epochs": 4, "drop_epochs": [3]}),
        ({"epochs": 2, "schedule": "cosine", "max_steps": 5}, {"epochs": 4, "schedule": "cosine"}),
        ({"epochs": 9, "max_steps": 5}, {"epochs": 2}),
    ],
    ids=str,
)
def test_schedule_may_change_for_remaining_steps(tiny_recipe, tmp_path, initial_schedule, new_schedule):
    explicit_keys = {"warmup_epochs": 1, "drop_epochs": [2]}  # otherwise a shorter train.epochs scales these
    initial_schedule = explicit_keys | initial_schedule
    new_schedule = explicit_keys | new_schedule
    initial_result = reid_dist.train(tiny_recipe, out=tmp_path / "extended", train=initial_schedule)
    assert (
        reid_dist.train(tiny_recipe, out=tmp_path / "extended", train=new_schedule)["resumed_from_step"]
        == initial_result["steps"]
    )
    reid_dist.train(tiny_recipe, out=tmp_path / "uninterrupted", train=new_schedule)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "extended")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("initial_schedule", "new_schedule", "message"),
    [
        ({"schedule": "cosine"}, {"schedule": "cosine", "epochs": 5}, "step 6 had the learning rate.*cosine"),
        ({}, {"epochs": 5, "drop_epochs": [4]}, "step 9 had the learning rate 3e-05 and would have had 0.0003"),
        ({}, {"epochs": 2}, "already at epoch 3"),
    ],
)
def test_schedule_change_that_affects_completed_steps_is_rejected(
    tiny_recipe, tmp_path, initial_schedule, new_schedule, message
):
    result = reid_dist.train(tiny_recipe, out=tmp_path, train=initial_schedule)
    with pytest.raises(UserError, match=message):
        reid_dist.train(tiny_recipe, out=tmp_path, train=new_schedule)
    assert reid_dist.train(tmp_path / "config.yaml") == result


@pytest.mark.slow
def test_fine_tuning_keeps_the_classifiers_of_the_same_identities(
    finished_run, tiny_recipe, dataset_copy, tmp_path, caplog
):
    def compute_classifier_error(name, pretrained):
        settings = {"model.pretrained": pretrained, "train.max_steps": 1, "train.lr": 1e-9, "seed": 1}
        reid_dist.train(tiny_recipe, data=dataset_copy, out=tmp_path / name, **settings)
        states = (read_checkpoint(run, "model") for run in (tmp_path / name, finished_run))
        return compute_relative_error(*({key: state[key] for key in state if "classifiers" in key} for state in states))

    min((dataset_copy / "bounding_box_train").iterdir()).unlink()
    for index, pretrained in enumerate(
        [finished_run, finished_run / "model.safetensors", *finished_run.glob("checkpoints/step-*")]
    ):
        assert compute_classifier_error(f"same {index}", pretrained) < 1e-6
    assert caplog.text.count("the classifiers are kept") == 3
    for path in (dataset_copy / "bounding_box_train").glob("0001_*"):
        path.rename(path.with_name(f"0999{path.name[4:]}"))
    assert compute_classifier_error("other identities", finished_run) > 1
    assert "the identities differ" in caplog.text


def test_comparison_shows_validation_scores(finished_run, tiny_recipe, tmp_path):
    reid_dist.train(
        tiny_recipe, out=tmp_path / "trial", data={"validation": 0.34, "test": False}, train={"max_steps": 1}
    )
    reid_dist.report([tmp_path / "trial", finished_run], tmp_path / "both.html")
    row = f"<th>Validation mAP</th><td>{read_result(tmp_path / 'trial')['validation']['mAP']:.1f}</td><td></td>"
    assert row in (tmp_path / "both.html").read_text()
