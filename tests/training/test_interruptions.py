"""Tests SIGKILL, stop signals, stalled ranks and full disks, with real processes."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import termios
import time

import pytest
from support import (
    COLD_START,
    REID_DIST,
    REPO,
    Processes,
    assert_same_run,
    build_torchrun_command,
    read_last_step,
    read_result,
    wait_until,
)

import reid_dist
from reid_dist.storage.metrics_log import MetricsLog, read_metrics

pytestmark = pytest.mark.slow

KILL_COUNT = int(os.environ.get("REID_DIST_TEST_KILLS", 8))
LAUNCH_SCRIPT = REPO / "launch/torchrun.sh"


def build_train_arguments(tiny_recipe, run_directory, epochs=16):
    return "train", "--config", tiny_recipe, "--out", run_directory, "--train.epochs", epochs, "--train.norm_batch", 8


@pytest.fixture(scope="module")
def two_rank_reference_run(tiny_recipe, tmp_path_factory, loopback_only):
    directory = tmp_path_factory.mktemp("uninterrupted")
    with Processes(directory, loopback_only) as processes:
        processes.run(
            *build_torchrun_command(2), "-m", "reid_dist", *build_train_arguments(tiny_recipe, directory / "run")
        )
    return directory / "run"


def start_ranks(processes, *commands):
    """Start one rank per command without a launcher, so that only the ranks can detect a peer's failure."""
    env = {"WORLD_SIZE": len(commands), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 20000 + os.getpid() % 9999}
    env |= COLD_START  # so that their exit status includes the interpreter's teardown
    return [processes.start(*REID_DIST, *command, env=env | {"RANK": rank}) for rank, command in enumerate(commands)]


def test_run_resumes_exactly_after_sigkill_at_random_times(tiny_recipe, tmp_path):
    context = multiprocessing.get_context("forkserver")  # so that a restart need not import torch again
    context.set_forkserver_preload(["reid_dist.training.run"])
    rng = random.Random(0)
    run_directory = tmp_path / "killed"
    kills_during_save = 0

    def start_training(out):
        settings = {"out": out, "train.epochs": 4 * KILL_COUNT, "train.checkpoint_every": 3}
        process = context.Process(target=reid_dist.train, args=(tiny_recipe,), kwargs=settings)
        process.start()
        return process

    def list_temporary_files():
        return set((run_directory / "checkpoints").glob(".*"))

    for kill_index in range(KILL_COUNT):
        target_step = read_last_step(run_directory) + rng.randint(1, 5)
        process = start_training(run_directory)
        if kill_index % 4 == 3:
            time.sleep(rng.uniform(0, 0.2))  # kill during startup
        else:
            wait_until(
                lambda target_step=target_step: read_last_step(run_directory) >= target_step, "progress", pause=0.002
            )
            if kill_index % 2 == 0:
                wait_until(list_temporary_files, "a save", pause=0)
            else:
                time.sleep(rng.uniform(0, 0.05))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        kills_during_save += kill_index % 2 == 0 and bool(list_temporary_files())
    print(f"{KILL_COUNT} kills, {kills_during_save} of them during a save")
    assert kills_during_save
    for out in run_directory, tmp_path / "uninterrupted":
        start_training(out).join()
    assert_same_run(tmp_path / "uninterrupted", run_directory)
    assert not list_temporary_files()


def test_signals_under_the_launch_script_stop_all_ranks_at_one_step(
    two_rank_reference_run, tiny_recipe, tmp_path, processes
):
    run_directory = tmp_path / "a run"
    env = {"NPROC_PER_NODE": 2, "MAX_RESTARTS": 0}
    for signal_number, to_one_worker in (signal.SIGUSR1, False), (signal.SIGINT, False), (signal.SIGTERM, True):
        start_mode = COLD_START if signal_number == signal.SIGUSR1 else {}  # torchrun itself always starts cold here
        job = processes.start(LAUNCH_SCRIPT, *build_train_arguments(tiny_recipe, run_directory), env=env | start_mode)
        job.wait_for_step(run_directory, read_last_step(run_directory) + 3)
        (job.find_worker(1) if to_one_worker else job).send_signal(signal_number)
        assert job.wait(120) != 0
        assert f"Stopped by {signal_number.name} and saved step {read_last_step(run_directory)}." in job.read_stderr()
    processes.run(LAUNCH_SCRIPT, *build_train_arguments(tiny_recipe, run_directory), env=env)
    assert_same_run(two_rank_reference_run, run_directory)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_dead_or_stalled_rank_ends_the_job(tiny_recipe, tmp_path, processes, signal_number):
    command = *build_train_arguments(tiny_recipe, tmp_path / "run", epochs=9999), "--train.timeout", 10
    rank0, rank1 = start_ranks(processes, command, command)
    rank0.wait_for_step(tmp_path / "run", 3)
    rank1.send_signal(signal_number)
    assert rank0.wait(120) == 1
    assert "Rank 0 lost the connection: a peer exited or timed out after 10 s" in rank0.read_stderr()
    assert "Traceback" not in rank0.read_stderr()


def test_ranks_with_different_data_or_recipes_are_rejected(tiny_recipe, dataset_copy, tmp_path, processes):
    min((dataset_copy / "bounding_box_train").iterdir()).unlink()
    command = build_train_arguments(tiny_recipe, tmp_path / "run")
    for job in start_ranks(processes, command, (*command, "--data.root", dataset_copy, "--seed", 5)):
        assert job.wait(120) == 2
        for part in "Rank 0 and rank 1 differ in recipe or data", "seed: 0 -> 5", "-> 71 images":
            assert part in job.read_stderr()


def test_two_nodes_restart_and_finish_after_a_worker_is_killed(
    two_nodes, two_rank_reference_run, tiny_recipe, tmp_path, processes
):
    run_directory = tmp_path / "run"
    env = {"NNODES": 2, "NPROC_PER_NODE": 1, "RDZV_ENDPOINT": "192.0.2.1:29400"}
    command = LAUNCH_SCRIPT, *build_train_arguments(tiny_recipe, run_directory), "--train.checkpoint_every", 10
    jobs = [
        processes.start(*command, prefix=node, env=env | {"NODE_ADDR": address}) for address, node in two_nodes.items()
    ]
    jobs[0].wait_for_step(run_directory, 25)
    jobs[1].find_worker(0).kill()
    for job in jobs:
        assert job.wait(300) == 0, job.read_stderr()
    assert read_result(run_directory)["resumed_from_step"] >= 10
    assert_same_run(two_rank_reference_run, run_directory)


@pytest.fixture
def small_disk(root, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_full_disk_keeps_the_previous_checkpoint(finished_run, tiny_recipe, small_disk, run_cli, caplog):
    run_directory = small_disk / "run"
    reid_dist.train(tiny_recipe, out=run_directory, train={"max_steps": 4})
    disk_stats = os.statvfs(small_disk)
    (small_disk / "filler").write_bytes(bytes(disk_stats.f_bavail * disk_stats.f_frsize - 100_000))
    status, _, stderr = run_cli("train", "--config", tiny_recipe, "--out", run_directory, "--train.checkpoint_every", 4)
    assert status == 1
    assert "Could not save step 8" in caplog.text
    assert "No space left on device" in stderr.splitlines()[-1]
    assert "The checkpoint of step 4 is kept" in stderr.splitlines()[-1]
    (small_disk / "filler").unlink()
    reid_dist.train(tiny_recipe, out=run_directory)
    assert_same_run(finished_run, run_directory)


def test_metrics_log_writes_pending_records_after_disk_space_is_freed(small_disk):
    metrics = MetricsLog(small_disk, from_step=0)
    subprocess.run(
        [sys.executable, "-c", "open('filler', 'wb').write(bytes(1 << 27))"], cwd=small_disk, capture_output=True
    )
    metrics.append_record({"step": 1})
    assert read_metrics(small_disk) == []
    (small_disk / "filler").unlink()
    metrics.append_record({"step": 2})
    assert read_metrics(small_disk) == [{"step": 1}, {"step": 2}]


def test_model_is_written_when_the_last_checkpoint_does_not_fit(finished_run, tiny_recipe, small_disk, caplog):
    disk_stats = os.statvfs(small_disk)
    model = finished_run / "model.safetensors"
    (small_disk / "filler").write_bytes(bytes(disk_stats.f_bavail * disk_stats.f_frsize - 2 * model.stat().st_size))
    assert reid_dist.train(tiny_recipe, out=small_disk / "run")["mAP"] == read_result(finished_run)["mAP"]
    assert "Could not save step 12" in caplog.text
    assert (small_disk / "run/model.safetensors").read_bytes() == model.read_bytes()


def test_terminal_hangup_saves_a_checkpoint(tiny_recipe, tmp_path):
    master_fd, terminal_fd = os.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 80))
    command = [*REID_DIST, *map(str, build_train_arguments(tiny_recipe, tmp_path, epochs=9999))]
    with subprocess.Popen(
        ["setsid", "--ctty", *command], stdin=terminal_fd, stdout=terminal_fd, stderr=terminal_fd
    ) as job:
        os.close(terminal_fd)
        try:
            wait_until(lambda: read_last_step(tmp_path) >= 3, "step 3")
            os.close(master_fd)
            job.wait(60)
        finally:
            job.kill()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [
        f"step-{read_last_step(tmp_path):09d}.safetensors"
    ]


def test_allocation_failure_is_reported_without_a_traceback(tiny_recipe, tmp_path, processes):
    options = "--data.size", "[2048, 2048]", "--data.cache_gb", 0
    command = *REID_DIST, "train", "--config", tiny_recipe, "--out", tmp_path / "run"
    job = processes.run("prlimit", f"--as={6 << 30}", *command, *options, status=1)
    assert "error: Out of memory. Lower train.batch_size" in job.read_stderr()
    assert "Traceback" not in job.read_stderr()
