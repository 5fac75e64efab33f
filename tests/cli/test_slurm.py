import shutil
import sys

import pytest
from support import REID_DIST, REPO, assert_same_run, read_last_step, read_result, wait_until

from reid_dist.config.recipes import dump_recipe, load_recipe

pytestmark = pytest.mark.slow


def submit_training_job(slurm, log_path, *options):
    return slurm("sbatch", "--parsable", "--nodes=2", f"--output={log_path}", REPO / "launch/train.sbatch", *options)


def test_signalled_and_preempted_job_matches_direct_srun(slurm, tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "1")  # otherwise each node imports torch at each start, to count its GPUs
    run = tmp_path / "a run's directory"
    log_path = tmp_path / "job log.txt"
    options = "--config", (recipe := shutil.copy(tiny_recipe, tmp_path / "recipe.yaml")), "--train.epochs", 9999
    job = submit_training_job(slurm, log_path, *options, "--out", run)

    wait_until(lambda: read_last_step(run) >= 3, "training")
    slurm("scancel", "--batch", "--signal=USR1", job)  # simulates --signal=B:USR1@180 before the time limit
    slurm.wait_for_field(job, "Restarts", "1")
    slurm.start_requeued_job(job)
    saved_step = read_last_step(run)
    assert f"Stopped by SIGUSR1 and saved step {saved_step}." in log_path.read_text()

    wait_until(lambda: read_last_step(run) >= saved_step + 3, "training to resume")
    slurm("sbatch", "--partition=urgent", "--nodes=2", f"--output={tmp_path}/urgent.txt", "--wrap=true")
    slurm.wait_for_field(job, "Restarts", "2")
    slurm.wait_for_field(job, "JobState", "PENDING")
    saved_step = read_last_step(run)
    assert f"Stopped by SIGTERM and saved step {saved_step}." in log_path.read_text()

    # Set train.max_steps only now, so that the job cannot finish before it is preempted.
    recipe.write_text(dump_recipe(load_recipe(tiny_recipe, {"train.max_steps": saved_step + 10})))
    slurm.start_requeued_job(job)
    slurm.wait_for_field(job, "JobState", "COMPLETED", "FAILED")
    assert slurm.get_job_field(job, "JobState") == "COMPLETED", log_path.read_text()
    assert (read_result(run)["resumed_from_step"], read_result(run)["hardware"]["ranks"]) == (saved_step, 2)

    slurm("srun", "--nodes=2", "--ntasks=2", *REID_DIST, "train", *options, "--out", tmp_path / "direct")
    assert_same_run(tmp_path / "direct", run)


def test_cancelled_job_saves_checkpoint_and_is_not_requeued(slurm, tiny_recipe, tmp_path):
    run = tmp_path / "run"
    log_path = tmp_path / "log.txt"
    job = submit_training_job(slurm, log_path, "--config", tiny_recipe, "--train.epochs", 9999, "--out", run)
    wait_until(lambda: read_last_step(run) >= 3, "training")
    slurm("scancel", job)
    slurm.wait_for_field(job, "JobState", "CANCELLED")
    assert slurm.get_job_field(job, "Restarts") == "0"
    assert (run / f"checkpoints/step-{read_last_step(run):09d}.safetensors").exists()


def test_signal_requeues_only_the_signalled_array_task(slurm, tmp_path):
    (worker := tmp_path / "worker.sh").write_text('#!/bin/sh\necho "$SLURM_JOB_ID"\nexec sleep 300\n')
    worker.chmod(0o755)
    command = f"PYTHON={worker} exec {sys.executable} -m reid_dist.cli.slurm train"
    array_id = slurm("sbatch", "--parsable", "--array=0-1", "--requeue", f"--output={tmp_path}/%a", "--wrap", command)
    logs = [tmp_path / "0", tmp_path / "1"]
    wait_until(lambda: all(log.exists() and log.read_text() for log in logs), "both tasks")
    assert logs[1].read_text().split() == [array_id]  # the last task's job ID is also the array's

    slurm("scancel", "--batch", "--signal=USR1", f"{array_id}_1")
    slurm.wait_for_field(f"{array_id}_1", "Restarts", "1")
    assert [slurm.get_job_field(f"{array_id}_0", name) for name in ("JobState", "Restarts")] == ["RUNNING", "0"]
    assert len(logs[0].read_text().splitlines()) == 1
    slurm("scancel", "--full", "--signal=KILL", array_id)
