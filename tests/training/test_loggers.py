"""Tests logging to TensorBoard, a local MLflow store and W&B's offline mode."""

import json
import signal
import socket
import sys
import threading

import pytest
from support import REID_DIST, assert_same_run, call_at_step, read_losses, read_result, skip_unless
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reid_dist
from reid_dist.config.schema import Recipe
from reid_dist.errors import is_installed
from reid_dist.training import loggers


def test_tensorboard_has_the_settings_and_final_scores(finished_run):
    events = EventAccumulator(str(finished_run / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("test/mAP")] == [
        (12, pytest.approx(read_result(finished_run)["mAP"]))
    ]
    assert b"backbone: test_resnet" in events.Tensors("settings/text_summary")[0].tensor_proto.string_val[0]
    assert b"model.backbone" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert not [*finished_run.glob("mlflow*"), *finished_run.glob("wandb*")]


@pytest.mark.slow
def test_mlflow_run_resumes_and_backfills_missing_steps(tiny_recipe, tmp_path, monkeypatch):
    skip_unless(is_installed("mlflow"), "the mlflow extra")
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    client = mlflow.MlflowClient()
    run_directory = tmp_path / "run"
    reid_dist.train(tiny_recipe, out=run_directory, train={"max_steps": 2})
    with monkeypatch.context() as patch, pytest.raises(reid_dist.Interrupted):
        call_at_step(patch, 6, lambda: signal.raise_signal(signal.SIGTERM))
        reid_dist.train(tiny_recipe, out=run_directory, train={"mlflow": True})
    result = reid_dist.train(tiny_recipe, out=run_directory, train={"mlflow": True, "epochs": 4})

    (mlflow_run,) = client.search_runs([client.get_experiment_by_name("reid-dist").experiment_id])
    logged = sorted((metric.step, metric.value) for metric in client.get_metric_history(mlflow_run.info.run_id, "loss"))
    assert logged == list(read_losses(run_directory).items())
    assert (mlflow_run.info.status, mlflow_run.data.metrics["test/mAP"]) == ("FINISHED", result["mAP"])
    assert (mlflow_run.data.params["train.epochs"], mlflow_run.data.tags["train.epochs"]) == ("3", "4")

    client.delete_run(mlflow_run.info.run_id)
    for stale_id in mlflow_run.info.run_id, "0" * 32:  # deleted from the store, or unknown to it
        (run_directory / "mlflow-run.json").write_text(json.dumps({"reid_dist_run_id": stale_id}))
        assert loggers._MLflow().open_run(run_directory, Recipe(), 16) == 0  # so every step is sent to the new run
        assert client.get_run(
            json.loads((run_directory / "mlflow-run.json").read_text())["reid_dist_run_id"]
        ).data.params


@pytest.mark.slow
def test_mlflow_run_resumes_after_a_change_of_working_directory(tmp_path, processes):
    skip_unless(is_installed("mlflow"), "the mlflow extra")
    # MLflow resolves its default store on import, so each working directory needs a process.
    code = """if True:
        import pathlib, sys
        from reid_dist.config.schema import Recipe
        from reid_dist.training.loggers import _MLflow
        logger = _MLflow()
        step = logger.open_run(pathlib.Path(sys.argv[1]), Recipe(), 0) + 1
        logger.write_records([{"step": step, "loss": 1.0, "my.losses:center": 2.0}])
        print([metric.step for metric in logger.client.get_metric_history(logger.run, "my.losses:center")])
    """

    def log_next_step(directory_name):
        (working_directory := tmp_path / directory_name).mkdir(exist_ok=True)
        return json.loads(processes.run(sys.executable, "-c", code, tmp_path, cwd=working_directory).read_stdout())

    assert log_next_step("first é") == [1]
    assert log_next_step("second") == [1, 2]
    assert not (tmp_path / "second/mlflow.db").exists()


@pytest.mark.slow
def test_unresponsive_mlflow_server_does_not_stop_training(finished_run, tiny_recipe, tmp_path, monkeypatch, caplog):
    skip_unless(is_installed("mlflow"), "the mlflow extra")
    monkeypatch.setattr(loggers, "CLOSE_TIMEOUT_SECONDS", 2)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        reid_dist.train(tiny_recipe, out=tmp_path, train={"mlflow": True})
    for thread in (thread for thread in threading.enumerate() if thread.name == "MLflow"):
        thread.join(60)
    assert "MLflow timed out after 2 s" in caplog.text
    assert_same_run(finished_run, tmp_path)


def test_logger_receives_every_step_once_after_a_transient_failure(
    finished_run, tiny_recipe, tmp_path, monkeypatch, caplog
):
    write = loggers._TensorBoard.write_records
    failures = [OSError("disk unavailable")]

    def write_or_fail(logger, records):
        if failures:
            raise failures.pop()
        write(logger, records)

    monkeypatch.setattr(loggers._TensorBoard, "write_records", write_or_fail)
    reid_dist.train(tiny_recipe, out=tmp_path)
    assert "Cannot log to TensorBoard: disk unavailable" in caplog.text
    loss_events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in loss_events] == list(read_losses(finished_run).items())


@pytest.mark.slow
def test_wandb_run_resumes(tiny_recipe, tmp_path, processes):
    skip_unless(is_installed("wandb"), "the wandb extra")
    from wandb.proto.wandb_internal_pb2 import Record

    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": tmp_path}
    for steps in 5, 12:
        options = "--config", tiny_recipe, "--out", tmp_path / "run", "--train.max_steps", steps
        job = processes.run(*REID_DIST, "train", *options, "--train.wandb", "true", "--json", env=env)
    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert len(files) == 2
    assert files[0].name == files[1].name  # the run's ID
    history = {}
    summary = {}
    for record in (Record.FromString(content) for file in files for content in parse_wandb_records(file.read_bytes())):
        if row := {"".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}:
            history[row["_step"]] = row["loss"]
        summary |= {item.key: json.loads(item.value_json) for item in record.summary.update}
    assert history == read_losses(tmp_path / "run")
    assert summary["test/mAP"] == json.loads(job.read_stdout())["mAP"]


@pytest.mark.slow
def test_wandb_run_reopens_after_a_failed_call(tmp_path, monkeypatch):
    skip_unless(is_installed("wandb"), "the wandb extra")
    from wandb.proto.wandb_internal_pb2 import Record

    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    logger = loggers._WeightsAndBiases()
    try:
        for step in 1, 2:
            assert logger.open_run(tmp_path, Recipe(), step - 1) == step - 1
            logger.write_records([{"step": step, "loss": 1.0}])
        logger.close({}, 2)
    finally:
        logger.library.teardown()
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = map(Record.FromString, parse_wandb_records(path.read_bytes()))
    assert [record.history.step.num for record in records if record.history.item] == [1, 2]


def parse_wandb_records(content):
    """Yield the records of a LevelDB log: a 7-byte header, then 32 KB blocks of (checksum, length, type, data)."""
    offset = 7
    record = b""
    while offset + 7 <= len(content):
        length = int.from_bytes(content[offset + 4 : offset + 6], "little")
        fragment_type = content[offset + 6]
        record += content[offset + 7 : offset + 7 + length]
        offset += 7 + length
        offset += -offset % 32768 if -offset % 32768 < 7 else 0
        if fragment_type in (1, 4):
            yield record
            record = b""
