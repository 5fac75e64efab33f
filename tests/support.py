"""Provides the constants and helpers that several test files use. Fixtures are in conftest.py."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from reid_dist.storage.metrics_log import read_metrics
from reid_dist.storage.tensor_file import read_tensors
from reid_dist.training import loop

REPO = Path(__file__).parent.parent
REID_DIST = [sys.executable, "-m", "reid_dist"]
FORKSERVER = REPO / "tests/forkserver"
FORKSERVER_VARIABLE = "REID_DIST_TEST_FORKSERVER"
FORKED_PYTHON = [sys.executable, "-X", "forkserver"]  # starts with torch imported
COLD_START = {FORKSERVER_VARIABLE: ""}  # in `env`, disables the forkserver for a job and its descendants
# Jobs share the cores. MKL_NUM_THREADS limits torch even when a sweep raises a trial's OMP_NUM_THREADS.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
TINY = {
    "device": "cpu",
    "report": "none",
    "data.size": [32, 16],
    "augment.pad": 2,
    "model.backbone": "test_resnet",
    "model.pretrained": False,
    "model.width": 32,
    "model.reduction": 4,
    "model.channel_reduction": 4,
    "train.batch_size": 16,
    "train.epochs": 3,
    "train.warmup_epochs": 1,
    "train.drop_epochs": [2],
    "train.precision": "fp32",
    "train.log_every": 1,
}


def skip_unless(is_available, requirement):
    """Skip the test if `requirement` is unavailable, or fail it in CI, which must provide every requirement."""
    if not is_available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {requirement}")


def build_python_path(directory):
    """Return PYTHONPATH with `directory` prepended. Keep the existing entries, which some imports may need."""
    return os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH"), str(FORKSERVER)]))


@contextmanager
def start_forkserver():
    """Yield the server's directory, which is the value for `FORKSERVER_VARIABLE`."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:  # a short socket path
        command = sys.executable, "-u", FORKSERVER / "server.py", directory
        environment = os.environ | ONE_THREAD | {"PYTHONPATH": build_python_path(REPO)}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as server:
            assert server.stdout.readline() == b"listening\n"
            yield directory


def resolve_proxy(process):
    """Return the fork for which `process` is a proxy, or else `process` itself."""
    if directory := os.environ.get(FORKSERVER_VARIABLE):
        with suppress(FileNotFoundError, psutil.NoSuchProcess):
            return psutil.Process(int(Path(directory, str(process.pid)).readlink().name))
    return process


def list_descendants(process):
    """Return the descendants of `process`, including the forks of proxies, whose parent is the forkserver."""
    descendants = psutil.Process.children(process, recursive=True)
    for member in [process, *descendants]:
        if (fork := resolve_proxy(member)) is not member:
            with suppress(psutil.NoSuchProcess):
                descendants += [fork, *list_descendants(fork)]
    return descendants


def build_torchrun_command(ranks):
    return [
        *(*FORKED_PYTHON, "-m", "torch.distributed.run", "--nproc-per-node", ranks),
        *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
    ]


def copy_to_identity_directories(paths, root, rename=lambda name: name[5:].replace("_", " ")):
    """Copy synthetic images into one directory per identity. The default file names encode no camera."""
    for path in paths:
        (root / f"person {path.name[:4]}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / f"person {path.name[:4]}" / rename(path.name))
    return root


def call_at_step(monkeypatch, step, action):
    """Call `action` at the start of `step`. A truthy return value replaces the learning rate."""
    compute_lr = loop.compute_lr
    monkeypatch.setattr(loop, "compute_lr", lambda *args: (args[-1] == step and action()) or compute_lr(*args))


def read_losses(run):
    return {record["step"]: record["loss"] for record in read_metrics(run)}


def read_last_step(run):
    return max(read_losses(run), default=0)


def read_result(run):
    return json.loads((run / "result.json").read_text())


def read_checkpoint(run, prefix):
    tensors, _ = read_tensors(max((run / "checkpoints").glob("*.safetensors")), "checkpoint")
    return {name: tensor.double() for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}


def compute_relative_error(actual, expected):
    assert {name: t.shape for name, t in actual.items()} == {name: t.shape for name, t in expected.items()}
    actual, expected = (torch.cat([tensors[name].flatten() for name in expected]) for tensors in (actual, expected))
    return ((actual - expected).norm() / expected.norm()).item()


def assert_same_run(first, second):
    """Assert that two runs have bitwise equal models, optimizer states, logged steps and losses."""
    assert [record["step"] for record in read_metrics(first)] == [record["step"] for record in read_metrics(second)]
    assert read_losses(first) == read_losses(second)
    last_checkpoint = max((first / "checkpoints").glob("step-*.safetensors")).relative_to(first)
    for name in "model.safetensors", last_checkpoint:
        assert (first / name).read_bytes() == (second / name).read_bytes(), name


def wait_until(condition, description, seconds=180, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out after {seconds} s waiting for {description}"
        time.sleep(pause)
    return value


@contextmanager
def create_network_namespace(label):
    """Yield the command prefix that enters a new namespace, which has only a loopback device."""
    name = f"reid-{os.getpid()}-{label}"
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        subprocess.run(["ip", "-n", name, "link", "set", "lo", "up"], check=True)
        subprocess.run(["ip", "-n", name, "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)  # for SLURM
        yield ["nsenter", f"--net=/run/netns/{name}"]  # `ip netns exec` would hide the cgroups that SLURM needs
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


class Job(psutil.Popen):
    """Runs a process whose stdout and stderr are redirected to files."""

    def read_stdout(self):
        return self.logs[0].read_text()

    def read_stderr(self):
        return self.logs[1].read_text()

    def children(self, recursive=False):
        return list_descendants(self) if recursive else psutil.Process.children(resolve_proxy(self))

    def send_signal(self, number):
        """Send SIGKILL and SIGSTOP directly to the fork, because a proxy cannot forward them."""
        psutil.Process.send_signal(resolve_proxy(self) if number in (signal.SIGKILL, signal.SIGSTOP) else self, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def find_worker(self, local_rank):
        return next(child for child in self.children() if child.environ().get("LOCAL_RANK") == str(local_rank))

    def wait_for_step(self, run, step):
        wait_until(lambda: read_last_step(run) >= step or self.poll() is not None, f"step {step}")
        assert read_last_step(run) >= step, self.read_stderr()


class Processes:
    """Starts processes, and kills any that are still running on exit, with their descendants."""

    def __init__(self, directory, prefix):
        self.directory = directory
        self.prefix = prefix
        self.jobs = []

    def start(self, *command, env=None, prefix=None, cwd=None):
        logs = [self.directory / f"job{len(self.jobs)}.{stream}" for stream in ("out", "err")]
        environment = os.environ | ONE_THREAD | {"PYTHON": sys.executable, "PYTHONPATH": build_python_path(REPO)}
        environment |= {name: str(value) for name, value in (env or {}).items()}
        with logs[0].open("w") as stdout, logs[1].open("w") as stderr:
            command = [*(self.prefix if prefix is None else prefix), *map(str, command)]
            cwd = cwd or self.directory
            job = Job(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=environment, cwd=cwd)
        job.logs = logs
        self.jobs.append(job)
        return job

    def run(self, *command, status=0, **options):
        job = self.start(*command, **options)
        assert job.wait(900) == status, job.read_stderr()[-5000:] + job.read_stdout()[-2000:]
        return job

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for job in self.jobs:
            if job.poll() is None:
                for process in [*job.children(recursive=True), job]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                job.wait()


PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


def extract_code_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
