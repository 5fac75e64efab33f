"""Runs a trial as one `train` command per seed, in subprocesses that isolate crashes and CUDA errors."""

import ctypes
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ray import tune

from reid_dist.distributed.launcher import STOP_SIGNALS, build_rank_environment
from reid_dist.storage import ownership
from reid_dist.storage.files import read_json
from reid_dist.storage.locks import acquire_lock
from reid_dist.sweeping.ray_environment import USER_HOME_VARIABLE

STOP_TIMEOUT_SECONDS = 60
_PR_SET_PDEATHSIG = 1
_INTERRUPT_EXIT_CODES = {exit_code for number in STOP_SIGNALS for exit_code in (128 + number, -number)}

RankProcesses = list[subprocess.Popen[bytes]]


class TrialWorker(tune.Trainable):
    """Reports one event per `step`: a held-out score, a finished seed, the end of the trial, or idle.

    Ray calls `cleanup` only between steps, and kills an unresponsive worker before its trial can save a checkpoint.
    """

    def setup(self, config: dict[str, Any]) -> None:
        self.events = _run_seeds(json.loads(config["job"]))

    def step(self) -> dict[str, Any]:
        return next(self.events)

    def cleanup(self) -> None:
        self.events.close()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True


def _run_seeds(job: dict[str, Any]) -> Generator[dict[str, Any]]:
    for index, seed in enumerate(job["seeds"]):
        run_directory = Path(job["directory"]) / f"seed-{seed}"
        run_directory.mkdir(exist_ok=True)
        with acquire_lock(run_directory / ".lock", timeout=2 * STOP_TIMEOUT_SECONDS):
            pass  # wait for an interrupted sweep's trial to save its checkpoint
        log_path = run_directory.with_suffix(".log")
        with _launch_ranks(job, seed, run_directory, log_path) as ranks:
            metric_key = job["metric_key"] if index == 0 else None
            yield from _poll_metrics(ranks, run_directory / "metrics.jsonl", metric_key, job["epochs"])
            exit_code = next((rank.returncode for rank in ranks if rank.returncode), 0)  # before terminating the others
        if exit_code in _INTERRUPT_EXIT_CODES:
            yield {"done": True, "interrupted": True}
        elif exit_code:
            yield {"done": True, "failure": _read_failure_reason(log_path, exit_code)}
        ownership.remove_generated_files(run_directory / "checkpoints")
        result = read_json(run_directory / "result.json")
        scores = result if job["uses_test_set"] else result["validation"]
        yield {"seed_scores": json.dumps({name: v for name, v in scores.items() if isinstance(v, int | float)})}
    yield {"done": True}


@contextmanager
def _launch_ranks(job: dict[str, Any], seed: int, run_directory: Path, log_path: Path) -> Iterator[RankProcesses]:
    command = [sys.executable, "-m", "reid_dist", "train", *job["options"], f"--seed={seed}", f"--out={run_directory}"]
    # Under SLURM, Ray itself is an srun task, and the trial must not inherit its SLURM_STEP_* variables.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_STEP_")}
    if home := inherited.pop(USER_HOME_VARIABLE, None):
        inherited["HOME"] = home
    with log_path.open("wb") as file, tempfile.TemporaryDirectory() as temp_directory, ExitStack() as stack:
        ranks: RankProcesses = []
        stack.callback(_terminate_ranks, ranks)
        for rank in range(job["rank_count"]):
            rank_variables = build_rank_environment(rank, job["rank_count"], Path(temp_directory, "ranks"))
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                cwd=job["cwd"] if Path(job["cwd"]).is_dir() else None,
                env=inherited | job["environment"] | rank_variables,
                preexec_fn=_set_parent_death_signal if sys.platform == "linux" else None,
            )
            ranks.append(process)
        yield ranks


def _set_parent_death_signal() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _poll_metrics(ranks: RankProcesses, metrics_path: Path, key: str | None, epochs: int) -> Generator[dict[str, Any]]:
    last_epoch = 0.0
    file_size = -1
    for tick in itertools.count(1):
        exit_codes = [rank.poll() for rank in ranks]
        if key and metrics_path.exists() and file_size != (file_size := metrics_path.stat().st_size):
            for line in metrics_path.read_bytes().split(b"\n")[:-1]:
                # Skip the final epoch: stopping a trial there would save no time.
                if key.encode() in line and last_epoch < (record := json.loads(line))["epoch"] < epochs:
                    last_epoch = record["epoch"]
                    yield {"epoch": last_epoch, "score": record[key]}
        if any(exit_codes) or None not in exit_codes:
            return
        time.sleep(0.1)
        if tick % 10 == 0:
            yield {"idle": True}


def _terminate_ranks(ranks: RankProcesses) -> None:
    for rank in ranks:
        rank.terminate()
    for rank in ranks:
        with suppress(subprocess.TimeoutExpired):
            rank.wait(STOP_TIMEOUT_SECONDS)
        rank.kill()
        rank.wait()


def _read_failure_reason(log_path: Path, exit_code: int) -> str:
    text = log_path.read_text(errors="replace")
    match = re.search(r"^(?:error: |(?:\[rank\d+\]: )?(?=[\w.]+Error: ))(.+)", text, re.MULTILINE)
    return match[1] if match else f"The train command exited with status {exit_code}. See {log_path}."
