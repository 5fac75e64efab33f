"""Runs train.sbatch and sweep.sbatch jobs, which save and requeue at the time limit or on preemption."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from reid_dist.cli.torchrun import exec_torchrun
from reid_dist.distributed.launcher import expand_slurm_nodes, get_slurm_address, get_slurm_port, run_scontrol
from reid_dist.sweeping.slurm_ray import start_ray_cluster

_PYTHON = os.environ.get("PYTHON") or sys.executable


def main(command: str, *arguments: str) -> int:
    """Run `command`: "train", "sweep", or "node", which "train" starts on each node. Return the exit status."""
    job_id = os.environ["SLURM_JOB_ID"]
    nodes = expand_slurm_nodes(os.environ["SLURM_JOB_NODELIST"])
    if job_id == os.environ.get("SLURM_ARRAY_JOB_ID"):  # this task's job ID would address the whole array
        job_id += f"_{os.environ['SLURM_ARRAY_TASK_ID']}"
    if command == "node":
        node = os.environ["SLURMD_NODENAME"]
        endpoint = f"{get_slurm_address(nodes[0])}:{get_slurm_port()}"
        exec_torchrun(["train", *arguments], str(len(nodes)), endpoint, get_slurm_address(node), node == nodes[0])
    # In some SLURM versions, srun does not inherit --cpus-per-task.
    os.environ["SRUN_CPUS_PER_TASK"] = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"]
    if command == "train":
        srun = "srun", f"--ntasks={len(nodes)}", "--ntasks-per-node=1", "--export=ALL"
        step = [*srun, _PYTHON, "-m", "reid_dist.cli.slurm", "node", *arguments]
        return _run_with_requeue(job_id, step, lambda _: subprocess.run(["scancel", "--signal=USR1", job_id]))
    with start_ray_cluster(nodes, _PYTHON) as address:
        sweep = [_PYTHON, "-m", "reid_dist", "sweep", "--address", address, *arguments]
        return _run_with_requeue(job_id, sweep, lambda process: process.send_signal(signal.SIGUSR1))


def _run_with_requeue(job_id: str, command: Sequence[str], stop: Callable[[subprocess.Popen[bytes]], object]) -> int:
    process = subprocess.Popen(command)
    signals = []

    def handle_time_limit_signal(signal_number: int, _: object) -> None:
        signals.append(signal_number)
        stop(process)

    signal.signal(signal.SIGUSR1, handle_time_limit_signal)
    signal.signal(signal.SIGTERM, lambda *_: None)  # SLURM signals the workers too; wait until they have saved
    status = process.wait()
    may_requeue = int(os.environ.get("SLURM_RESTART_COUNT", 0)) < int(os.environ.get("MAX_REQUEUES") or 100)
    if status and may_requeue and (signals or re.search(r"\bPreemptTime=\d", run_scontrol("show", "job", job_id))):
        print(f"Requeueing job {job_id}. It will resume from the last checkpoint.", flush=True)
        with suppress(subprocess.CalledProcessError):  # SLURM may already have requeued a preempted job
            run_scontrol("requeue", job_id)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
