"""Starts a Ray cluster within one SLURM allocation."""

import os
import secrets
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from reid_dist.distributed.launcher import get_slurm_address, get_slurm_port
from reid_dist.sweeping.ray_environment import RAY_OFFLINE_ENVIRONMENT, create_private_home

STARTUP_TIMEOUT_SECONDS = 120


@contextmanager
def start_ray_cluster(nodes: list[str], python: str) -> Iterator[str]:
    """Start Ray on `nodes`, with the head on this node, and yield its address. SLURM terminates it with the job."""
    # Require a token, because other users share the cluster network.
    os.environ.update(RAY_OFFLINE_ENVIRONMENT, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    head = os.environ["SLURMD_NODENAME"]
    ray_cli = (python, "-m", "ray.scripts.scripts")
    address = f"{get_slurm_address(head)}:{get_slurm_port()}"

    def start_node(node: str, variables: dict[str, str], *role_options: str) -> None:
        srun = "srun", "--nodes=1", "--ntasks=1", f"--nodelist={node}", "--export=ALL"
        resources = f"--node-ip-address={get_slurm_address(node)}", f"--num-cpus={os.environ['SRUN_CPUS_PER_TASK']}"
        ray = *ray_cli, "start", "--block", *role_options, *resources, "--min-worker-port=0", "--max-worker-port=0"
        subprocess.Popen([*srun, *ray], stdout=subprocess.DEVNULL, env=os.environ | variables)

    with create_private_home() as head_variables:
        start_node(head, head_variables, "--head", f"--port={get_slurm_port()}", "--include-dashboard=false")
        health_check = [*ray_cli, "health-check", "--address", address]
        _wait_until(lambda: not subprocess.run(health_check, capture_output=True).returncode)
        for node in set(nodes) - {head}:
            start_node(node, {}, "--address", address)
        import ray

        with ray.init(address, logging_level="ERROR"):
            _wait_until(lambda: len(ray.nodes()) >= len(nodes))
        yield address


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.5)
