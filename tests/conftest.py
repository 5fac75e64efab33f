import gc
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import timm
import torch
import yaml
from hypothesis import settings
from safetensors.torch import save_file
from slurm_cluster import start_slurm_cluster
from support import (
    FORKED_PYTHON,
    FORKSERVER_VARIABLE,
    REPO,
    TINY,
    Processes,
    create_network_namespace,
    skip_unless,
    start_forkserver,
)

import reid_dist
from reid_dist.cli.main import main
from reid_dist.data.synthetic import draw_dataset
from reid_dist.errors import is_installed

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


signal.signal(signal.SIGHUP, signal.SIG_DFL)  # some tests send it, and may be run under nohup

# Jobs inherit this policy. Under the default one, gloo's I/O thread preempts the holder of its mutex and then spins,
# which doubles the CPU time of a collective when ranks outnumber cores.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_modifyitems(items):
    """Run modules marked slow first, then those that contain a slow test, so that no core is idle at the end."""
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(
        key=lambda item: (not item.getparent(pytest.Module).get_closest_marker("slow"), item.path not in slow_paths)
    )


def pytest_collection_finish():
    """Prevent the garbage collector from repeatedly scanning the imported libraries."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # jobs share the cores, so their threads must not spin
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def forkserver(private_cache):
    """Start the forkserver, unless `FORKSERVER_VARIABLE` is empty or a GPU is present: imports may initialize CUDA."""
    if sys.platform != "linux" or torch.cuda.is_available() or os.environ.get(FORKSERVER_VARIABLE) == "":
        yield
        return
    with start_forkserver() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv(FORKSERVER_VARIABLE, directory)
        yield


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Create a dataset of 12 training and 12 test identities, 3 cameras and 2 shots, with a space in its path."""
    root = tmp_path_factory.mktemp("data") / "tiny set"
    draw_dataset(root, identities=12, cameras=3, shots=2)
    return root


@pytest.fixture
def dataset_copy(data, tmp_path):
    """Return a copy of `data` that a test may modify."""
    return shutil.copytree(data, tmp_path / "dataset copy")


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Save backbone weights without timm's zero initialization, which zeroes the residual branches' gradients."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "backbone.safetensors"
    save_file(timm.create_model(TINY["model.backbone"], zero_init_last=False).state_dict(), path)
    return path


@pytest.fixture(scope="session")
def tiny_recipe(data, weights, tmp_path_factory):
    """Write a recipe that trains in a second (3 epochs of 4 steps), and return its path.

    It omits default values, since each key is parsed on every load. It sets all `EPOCH_KEYS`, so none is derived.
    """
    path = tmp_path_factory.mktemp("recipe") / "tiny recipe.yaml"
    settings = TINY | {"data.root": str(data), "model.pretrained": str(weights), "train.freeze_epochs": 0.0}
    path.write_text(yaml.safe_dump(settings))
    return path


@pytest.fixture(scope="session")
def finished_run(tiny_recipe, tmp_path_factory):
    """Return the directory of an uninterrupted run of `tiny_recipe`."""
    run_directory = tmp_path_factory.mktemp("finished") / "run"
    reid_dist.train(tiny_recipe, out=run_directory)
    return run_directory


@pytest.fixture
def run_cli(capfd):
    """Return a function that runs a command in this process and returns (exit status, stdout, stderr)."""

    def run_command(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return run_command


@pytest.fixture
def run_cli_expecting_error(run_cli):
    """Return a function that runs a command, asserts exit status 2 (`UserError`) and returns the message."""

    def run_command(*arguments):
        status, stdout, stderr = run_cli(*arguments)
        assert (status, stdout) == (2, ""), stderr
        assert "Traceback" not in stderr
        return stderr[stderr.index("error: ") :]

    return run_command


@pytest.fixture
def root():
    skip_unless(os.geteuid() == 0 and shutil.which("ip"), "root and iproute2")


@pytest.fixture(scope="session")
def loopback_only():
    """Yield a command prefix that enters a loopback-only network namespace, or [] if namespaces are unavailable."""
    if os.geteuid() or not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"]).returncode:
        yield []
        return
    with create_network_namespace("main") as prefix:
        yield prefix


@pytest.fixture
def two_nodes(root):
    """Connect two network namespaces with a veth pair, and yield {address: command prefix}."""
    with create_network_namespace("node0") as first, create_network_namespace("node1") as second:
        nodes = {"192.0.2.1": first, "192.0.2.2": second}
        peer = second[-1].rpartition("/")[2]
        subprocess.run([*first, *f"ip link add eth0 type veth peer name eth0 netns {peer}".split()], check=True)
        for address, node in nodes.items():
            subprocess.run([*node, "ip", "address", "add", f"{address}/24", "dev", "eth0"], check=True)
            subprocess.run([*node, "ip", "link", "set", "eth0", "up"], check=True)
        yield nodes


@pytest.fixture
def processes(tmp_path, loopback_only):
    with Processes(tmp_path, loopback_only) as process_manager:
        yield process_manager


@pytest.fixture(scope="module")
def slurm(loopback_only):
    with start_slurm_cluster(loopback_only) as cluster:
        yield cluster


@pytest.fixture
def run_client(processes, tmp_path):
    skip_unless(all(map(is_installed, ["onnxruntime", "openvino", "boxmot"])), "the onnx and dev extras")

    def run_command(task, file, **inputs):
        np.savez(tmp_path / "inputs.npz", **inputs)
        processes.run(*FORKED_PYTHON, REPO / "tests/clients.py", task, file, "inputs.npz", "outputs.npz")
        return dict(np.load(tmp_path / "outputs.npz"))

    return run_command
