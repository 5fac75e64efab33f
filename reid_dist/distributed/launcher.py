"""Reads this process's rank from the launcher's environment variables, without importing torch."""

import os
import re
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
RENDEZVOUS_FILE = "REID_DIST_RENDEZVOUS_FILE"


@dataclass(frozen=True)
class RankInfo:
    """Stores a process's launcher, global and local rank, and world size."""

    launcher: str | None = None
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    is_single_node: bool = True


def get_rank_info() -> RankInfo:
    """Read torchrun's variables or, for a task that srun started directly, SLURM's."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        is_single_node = env.get("LOCAL_WORLD_SIZE") == env["WORLD_SIZE"]
        local_rank = int(env.get("LOCAL_RANK", 0))
        return RankInfo("torchrun", int(env["RANK"]), int(env["WORLD_SIZE"]), local_rank, is_single_node)
    # SLURM_NTASKS is unsuitable: it is also set in a batch script, which runs only once.
    if (task_count := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        is_single_node = env["SLURM_STEP_NUM_NODES"] == "1"
        return RankInfo("srun", int(env["SLURM_PROCID"]), task_count, int(env["SLURM_LOCALID"]), is_single_node)
    return RankInfo()


def build_rank_environment(rank: int, world_size: int, rendezvous_file: Path) -> dict[str, str]:
    """Return the variables for a local `rank`. The rendezvous is a file, as TCPStore listens on all interfaces."""
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    environment = {name: str(value) for name, value in variables.items()} | {RENDEZVOUS_FILE: str(rendezvous_file)}
    return environment if world_size > 1 else {}


@contextmanager
def patch_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the environment `variables` for the block, then restore their previous values."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous)


def get_slurm_rendezvous() -> dict[str, str]:
    address = get_slurm_address(expand_slurm_nodes(os.environ["SLURM_STEP_NODELIST"])[0])
    return {"MASTER_ADDR": address, "MASTER_PORT": str(get_slurm_port(int(os.environ["SLURM_STEP_ID"])))}


def expand_slurm_nodes(node_list: str) -> list[str]:
    """Expand a `node_list` such as n[1-2] to node names."""
    return run_scontrol("show", "hostnames", node_list).split()


def get_slurm_address(node: str) -> str:
    """Return the NodeAddr of `node`, because a SLURM node name may not resolve in DNS."""
    (address,) = re.findall(r"\bNodeAddr=(\S+)", run_scontrol("show", "node", node))
    return address


def get_slurm_port(step: int = 0) -> int:
    """Derive a port from the job ID and `step`, so that collisions with other jobs are unlikely."""
    return 20000 + (int(os.environ["SLURM_JOB_ID"]) * 31 + step) % 10000


def run_scontrol(*arguments: str) -> str:
    return subprocess.run(["scontrol", *arguments], check=True, capture_output=True, text=True).stdout
