"""Tests single-process training: output files, resuming, stop signals and errors."""

import json
import re
import shutil
import signal
import threading
from types import SimpleNamespace

import pytest
import torch
from support import (
    COLD_START,
    REID_DIST,
    assert_same_run,
    call_at_step,
    read_checkpoint,
    read_losses,
    read_result,
    wait_until,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reid_dist
from reid_dist import RunError, UserError
from reid_dist.config.recipes import load_recipe
from reid_dist.data.datasets.scan import ScannedImages
from reid_dist.storage.metrics_log import read_metrics
from reid_dist.storage.tensor_file import read_tensors
from reid_dist.training import loop, progress, signals


def list_checkpoint_steps(run_directory):
    return [int(path.stem[5:]) for path in sorted((run_directory / "checkpoints").glob("*.safetensors"))]


def test_run_directory_contains_config_metrics_checkpoint_and_model(finished_run, tiny_recipe, data, run_cli):
    assert load_recipe(finished_run / "config.yaml") == load_recipe(
        tiny_recipe, {"out": finished_run, "data.split_seed": 0, "model.inherit": "none"}
    )
    records = read_metrics(finished_run)
    assert [record["step"] for record in records] == list(range(1, 13))
    for record in records:
        assert record["loss"] == pytest.approx(record["identity"] + record["triplet"] + record["gabor"])
        assert record["images_per_s"] > 0
        assert 0 <= record["data_wait"] <= 1
    assert [records[step - 1]["lr"] for step in (1, 4, 8, 9)] == pytest.approx([7.5e-5, 3e-4, 3e-4, 3e-5])
    assert list_checkpoint_steps(finished_run) == [12]
    for model in finished_run, finished_run / "model.safetensors":
        scores = json.loads(run_cli("evaluate", "--model", model, "--data", data, "--json", "--device", "cpu")[1])
        assert scores["queries"] == 36
        assert scores.items() <= read_result(finished_run).items()


def test_saved_recipe_reproduces_the_run(finished_run, tmp_path, run_cli):
    status, stdout, stderr = run_cli("train", "--config", finished_run / "config.yaml", "--out", tmp_path)
    assert (status, stdout[:4]) == (0, "mAP "), stderr
    assert_same_run(finished_run, tmp_path)


def test_log_file_shows_progress_between_logged_steps(tiny_recipe, tmp_path, monkeypatch, caplog):
    """With a fake clock, startup takes 3600 s and each step takes 20 s."""
    clock = SimpleNamespace(seconds=0.0)

    def advance_clock(train, steps_per_epoch, step):
        clock.seconds = 3600 + 20 * step
        return 1e-3

    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(loop, "compute_lr", advance_clock)
    reid_dist.train(tiny_recipe, out=tmp_path, train={"max_steps": 6, "log_every": 50})
    lines = [re.sub(r"loss [\d.]+|[\d,]+ images/s", "x", line) for line in caplog.messages if line.startswith("step")]
    assert lines == [
        "step 1/6: epoch 0.2, x",
        "step 3/6: 01:00 left",
        "step 5/6: 00:20 left",
        "step 6/6: epoch 1.5, x, x, 00:00 left",
    ]


def test_different_seed_changes_the_loss(finished_run, tiny_recipe, tmp_path):
    reid_dist.train(tiny_recipe, out=tmp_path, seed=1, train={"max_steps": 1})
    assert read_losses(tmp_path)[1] != read_losses(finished_run)[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cadnet", "gabor_resnet"])
def test_training_improves_map(tiny_recipe, tmp_path, name):
    settings = {"model.name": name, "model.pretrained": False, "train.lr": 5e-3, "train.drop_epochs": [50]}
    initial_result = reid_dist.train(tiny_recipe, out=tmp_path, train={"epochs": 60, "max_steps": 1}, **settings)
    final_result = reid_dist.train(tiny_recipe, out=tmp_path, train={"epochs": 60}, **settings)
    assert final_result["mAP"] > initial_result["mAP"] + 15


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train.precision": "bf16", "train.norm_batch": 4},
        {"train.precision": "fp16"},
        {"train.precision": "fp16", "train.optimizer": "sgd"},
        {"model.gabor": "stem", "model.pretrained": False},
        {"model.pooling": "gem", "model.width": None, "loss.cosine_scale": 48, "loss.triplet_weight": 0},
    ],
    ids=str,
)
def test_resumed_run_equals_an_uninterrupted_run(tiny_recipe, tmp_path, settings):
    reid_dist.train(tiny_recipe, out=tmp_path / "uninterrupted", **settings)
    for max_steps, cache_gb in (5, 1), (9, 0), (None, 1):
        reid_dist.train(
            tiny_recipe,
            out=tmp_path / "resumed",
            **settings,
            train={"max_steps": max_steps},
            data={"cache_gb": cache_gb},
        )
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
def test_signal_saves_and_stops(finished_run, tiny_recipe, tmp_path, monkeypatch, run_cli, signal_number):
    handler = signal.getsignal(signal_number)
    call_at_step(monkeypatch, 6, lambda: signal.raise_signal(signal_number))
    status, _, stderr = run_cli("train", "--config", tiny_recipe, "--out", tmp_path)
    assert (status, list_checkpoint_steps(tmp_path)) == (128 + signal_number, [6])
    assert f"Stopped by {signal_number.name} and saved step 6" in stderr
    assert signal.getsignal(signal_number) == handler
    reid_dist.train(tiny_recipe, out=tmp_path)
    assert_same_run(finished_run, tmp_path)


def test_ignored_sighup_does_not_stop_training(finished_run, tiny_recipe, tmp_path, monkeypatch):
    call_at_step(monkeypatch, 6, lambda: signal.raise_signal(signal.SIGHUP))
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        reid_dist.train(tiny_recipe, out=tmp_path)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert_same_run(finished_run, tmp_path)


def test_checkpoint_interval_is_time_based_by_default(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "SAVE_INTERVAL_SECONDS", 0)
    reid_dist.train(tiny_recipe, out=tmp_path)
    assert list_checkpoint_steps(tmp_path) == [11, 12]


@pytest.mark.slow
@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:-99] + bytes([content[-99] ^ 1]) + content[-98:],
    ],
    ids=["truncated", "bit flip"],
)
def test_corrupt_checkpoint_falls_back_to_the_previous_one(finished_run, tiny_recipe, tmp_path, caplog, corrupt_bytes):
    reid_dist.train(tiny_recipe, out=tmp_path, train={"max_steps": 8, "checkpoint_every": 4})
    newest_path = max((tmp_path / "checkpoints").iterdir())
    newest_path.write_bytes(corrupt_bytes(newest_path.read_bytes()))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    reid_dist.train(tiny_recipe, out=tmp_path)
    assert f"{newest_path} is corrupt" in caplog.text
    assert "Resuming after step 4" in caplog.text
    assert_same_run(finished_run, tmp_path)
    loss_events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in loss_events] == list(read_losses(finished_run).items())


@pytest.mark.parametrize(
    ("diverging_step", "message"), [(6, "loss is not finite at step 7"), (8, "weights are not finite")]
)
def test_divergence_keeps_the_last_finite_checkpoint(tiny_recipe, tmp_path, monkeypatch, diverging_step, message):
    call_at_step(monkeypatch, diverging_step, lambda: float("inf"))
    with pytest.raises(RunError, match=f"{message}.*step 4 is kept"):
        reid_dist.train(tiny_recipe, out=tmp_path, train={"checkpoint_every": 4, "log_every": 50})
    assert list_checkpoint_steps(tmp_path) == [4]
    tensors, _ = read_tensors(max((tmp_path / "checkpoints").iterdir()), "checkpoint")
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.slow
def test_validation_does_not_affect_training(tiny_recipe, tmp_path):
    result = reid_dist.train(tiny_recipe, out=tmp_path / "a", data={"validation": 0.25}, train={"eval_every": 1})
    map_by_step = {record["step"]: record["val_mAP"] for record in read_metrics(tmp_path / "a") if "val_mAP" in record}
    assert list(map_by_step) == [3, 6, 9]
    assert (result["validation"]["mAP"], result["validation"]["queries"]) == (map_by_step[9], 9)
    reid_dist.train(tiny_recipe, out=tmp_path / "b", data={"validation": 0.25}, train={"eval_every": 0})
    assert not any("val_mAP" in record for record in read_metrics(tmp_path / "b"))
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(("cache_gb", "preloaded_count"), [(1, 72), (10.5 * 32 * 16 * 3e-9, 10)])
def test_test_images_are_decoded_during_training(
    finished_run, tiny_recipe, tmp_path, monkeypatch, cache_gb, preloaded_count
):
    reader_threads = []
    read_bytes = ScannedImages.read_bytes

    def record_read(images, index):
        if "bounding_box_train" not in images.paths[index]:
            reader_threads.append(threading.current_thread().name)
        return read_bytes(images, index)

    monkeypatch.setattr(ScannedImages, "read_bytes", record_read)
    call_at_step(
        monkeypatch,
        12,
        lambda: not wait_until(lambda: len(reader_threads) == preloaded_count, "the test images", seconds=20),
    )
    assert (
        reid_dist.train(tiny_recipe, out=tmp_path, data={"cache_gb": cache_gb})["mAP"]
        == read_result(finished_run)["mAP"]
    )
    assert (len(reader_threads), reader_threads.count("reid-dist-preload")) == (72, preloaded_count)


def test_finished_run_is_not_modified(finished_run, tiny_recipe):
    def read_mtimes():
        return {path: path.stat().st_mtime_ns for path in finished_run.rglob("*.*") if path.name != ".lock"}

    expected_mtimes = read_mtimes()
    assert reid_dist.train(tiny_recipe, out=finished_run) == read_result(finished_run)
    assert read_mtimes() == expected_mtimes


def test_changed_recipe_or_data_is_rejected_but_moved_data_is_accepted(
    finished_run, tiny_recipe, dataset_copy, tmp_path, run_cli_expecting_error
):
    run_directory = shutil.copytree(finished_run, tmp_path / "run")
    assert reid_dist.train(tiny_recipe, out=run_directory, data=dataset_copy) == read_result(finished_run)
    min((dataset_copy / "bounding_box_train").iterdir()).unlink()
    error_message = run_cli_expecting_error(
        "train",
        "--config",
        tiny_recipe,
        "--out",
        run_directory,
        "--data.root",
        dataset_copy,
        "--train.lr",
        "1e-3",
        "--seed",
        2,
    )
    for change in "train.lr: 0.0003 -> 0.001", "seed: 0 -> 2", "train set: 72 images", "-> 71 images":
        assert change in error_message
    assert "past train.max_steps" in run_cli_expecting_error(
        "train", "--config", tiny_recipe, "--out", run_directory, "--train.max_steps", 3
    )
    assert_same_run(finished_run, run_directory)


def test_user_files_are_not_overwritten(tiny_recipe, tmp_path):
    (tmp_path / "model.safetensors").write_text("user content")
    with pytest.raises(UserError, match=r"is not a run directory but contains model\.safetensors"):
        reid_dist.train(tiny_recipe, out=tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "user content"


def test_second_job_in_a_locked_run_directory_is_rejected(
    finished_run, tiny_recipe, tmp_path, monkeypatch, run_cli_expecting_error
):
    error_messages = []
    call_at_step(
        monkeypatch,
        3,
        lambda: error_messages.append(run_cli_expecting_error("train", "--config", tiny_recipe, "--out", tmp_path)),
    )
    reid_dist.train(tiny_recipe, out=tmp_path)
    assert "Another job is writing" in error_messages[0]
    assert_same_run(finished_run, tmp_path)


@pytest.mark.slow
def test_log_shows_runtime_settings_and_progress_without_a_terminal(tiny_recipe, tmp_path, processes):
    options = "--config", tiny_recipe, "--out", tmp_path / "run", "--train.max_steps", 2, "--data.cache_gb", 0
    stderr = processes.run(*REID_DIST, "train", *options, env=COLD_START).read_stderr()
    assert "Chose precision fp32, loader torch, images streamed, compile off, CUDA graph off" in stderr
    assert re.search(r"^step 2/2: .* images/s, 00:00 left$", stderr, re.MULTILINE)


def test_profiler_traces_five_steps_without_affecting_training(finished_run, tiny_recipe, tmp_path):
    reid_dist.train(tiny_recipe, out=tmp_path, train={"profile": True})
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "Optimizer.step#Adam.step" for event in events) == 5
    assert_same_run(finished_run, tmp_path)


def test_compiling_without_a_compiler_is_rejected_early(tiny_recipe, tmp_path, monkeypatch, run_cli_expecting_error):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert "train.compile=true requires g++ or clang++" in run_cli_expecting_error(
        "train", "--config", tiny_recipe, "--out", tmp_path, "--train.compile", "true"
    )


def test_training_preserves_the_global_rng_state(tiny_recipe, tmp_path):
    expected_state = torch.get_rng_state()
    reid_dist.train(tiny_recipe, out=tmp_path, train={"max_steps": 1})
    assert torch.equal(torch.get_rng_state(), expected_state)


@pytest.mark.slow
def test_failed_download_is_an_error(tiny_recipe, tmp_path, processes):
    options = "--model.backbone", "resnet18.tv_in1k", "--model.pretrained", "true"
    job = processes.run(*REID_DIST, "train", "--config", tiny_recipe, "--out", tmp_path / "run", *options, status=2)
    assert "Cannot load the ImageNet weights of resnet18.tv_in1k" in job.read_stderr()
    assert "Traceback" not in job.read_stderr()


@pytest.mark.slow
def test_sgd_has_no_momentum_after_a_step_that_overflowed(tiny_recipe, tmp_path):
    settings = {"train.precision": "fp16", "train.optimizer": "sgd", "train.max_steps": 1, "loss.triplet_weight": 1e4}
    reid_dist.train(tiny_recipe, out=tmp_path, **settings)
    assert read_checkpoint(tmp_path, "counters")["counters/loss_scale"] == 2**15
    assert not any(tensor.any() for tensor in read_checkpoint(tmp_path, "momentum_buffer").values())
