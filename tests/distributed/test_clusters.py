"""Tests cluster conditions: drivers, NCCL errors, node-local copies, locks and network interfaces."""

import errno
import fcntl
import logging
import os
import shutil
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from support import FORKED_PYTHON, REID_DIST, REPO, read_result, wait_until

import reid_dist
from reid_dist import RunError, UserError
from reid_dist.data.datasets import scan
from reid_dist.data.datasets.layouts import read_dataset_index
from reid_dist.distributed import hardware
from reid_dist.distributed.failures import translate_distributed_error
from reid_dist.storage import locks


@pytest.fixture
def install_nvidia_smi(tmp_path, monkeypatch):
    """Hide the GPUs from torch, and return a function that installs a stub nvidia-smi on PATH."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def write_script(output, status=0):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'\nexit {status}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return write_script


@pytest.mark.parametrize(
    ("output", "status", "hint"),
    [
        ("| NVIDIA-SMI 550.54.15    Driver Version: 550.54.15    CUDA Version: 12.4  |", 0, "the cu126 build"),
        ("| NVIDIA-SMI 470.57.02    Driver Version: 470.57.02    CUDA Version: 11.4  |", 0, "Update the NVIDIA driver"),
        ("Failed to initialize NVML: Driver/library version mismatch", 18, "Reboot"),
    ],
)
def test_unusable_gpu_is_rejected_with_hint(
    install_nvidia_smi, tiny_recipe, tmp_path, run_cli_expecting_error, monkeypatch, output, status, hint
):
    install_nvidia_smi(output, status)
    assert hint in run_cli_expecting_error(
        "train", "--config", tiny_recipe, "--out", tmp_path / "run", "--device", "auto"
    )
    assert not (tmp_path / "run").exists()
    assert hardware.select_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.select_device("auto").type == "cpu"


def test_auto_device_is_cpu_with_nvidia_smi_but_no_gpu(install_nvidia_smi):
    install_nvidia_smi("No devices were found", 6)
    assert hardware.select_device("auto").type == "cpu"


def test_select_device_validates_gpu_index(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert hardware.select_device("cuda:1") == torch.device("cuda", 1)
    for setting, message in ("cuda:2", "highest available GPU index is cuda:1"), ("gpu", "such as cuda:1"):
        with pytest.raises(UserError, match=message):
            hardware.select_device(setting)
    monkeypatch.setattr(os, "environ", os.environ | {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"})
    assert hardware.select_device("cuda") == torch.device("cuda", 1)
    with pytest.raises(UserError, match="one GPU for 2 ranks"):
        hardware.select_device("cuda:0")


@pytest.mark.parametrize(
    ("code", "cause", "is_connected", "expected_type", "expected_text"),
    [
        ("ncclInvalidUsage", "Multiple Ranks are using the same GPU/Partition.", False, UserError, "share one GPU"),
        ("ncclInvalidUsage", "Duplicate GPU detected : rank 1 and rank 0", False, UserError, "share one GPU"),
        ("ncclUnhandledCudaError", "Cuda failure 101 'invalid device ordinal'", True, UserError, "--gpus-per-node"),
        ("ncclSystemError", "Error while creating shared memory segment", False, RunError, "NCCL_DEBUG=INFO"),
        ("ncclRemoteError", "socketStartConnect: Connection refused", False, RunError, "NCCL_DEBUG=INFO"),
        ("ncclRemoteError", "Connection closed by remote peer", True, RunError, "a peer exited"),
    ],
)
def test_translated_nccl_error_includes_cause(code, cause, is_connected, expected_type, expected_text):
    error = dist.DistBackendError(
        f"NCCL error in: NCCLUtils.cpp:94, NCCL version 2.30\n{code}: A.\nLast error:\n{cause}"
    )
    translated = translate_distributed_error(error, 0, is_connected, 600)
    assert (type(translated), expected_text in str(translated)) == (expected_type, True)
    assert str(translated).endswith(f"Cause: {cause}")
    assert translate_distributed_error(RuntimeError("a shape is wrong"), 0, is_connected, 600) is None


def test_scan_cache_retains_node_local_copies_with_same_path(data, tmp_path, monkeypatch, caplog):
    """Simulate each node's disk with a directory, and their common mount point with a symlink."""
    monkeypatch.setattr(scan, "_MIN_FILE_AGE_NS", 0)
    caplog.set_level(logging.INFO, "reid_dist")
    for node in "ab":
        shutil.copytree(data, tmp_path / node)
    decode_calls = []
    observations = []
    open_image = scan.open_image
    monkeypatch.setattr(scan, "open_image", lambda content: decode_calls.append(1) or open_image(content))
    (tmp_path / "local").symlink_to("a")
    splits = {"train": read_dataset_index(tmp_path / "local").splits["train"]}
    for node in "abab":
        (tmp_path / "local").unlink()
        (tmp_path / "local").symlink_to(node)
        caplog.clear()
        fingerprint = scan.scan_images(splits)["train"].compute_fingerprint()
        observations.append((len(decode_calls), "Checking" in caplog.text, fingerprint))
    assert observations == [(72, is_scanned, fingerprint) for is_scanned in (True, True, False, False)]


@pytest.mark.slow
def test_lease_expires_after_remote_lock_holder_is_killed(
    tiny_recipe, tmp_path, processes, monkeypatch, run_cli_expecting_error
):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    remote_job_code = (
        "import errno, fcntl, os, socket, sys\n"
        "def raise_unsupported(*_): raise OSError(errno.ENOLCK, 'No locks available')\n"
        "fcntl.flock, socket.gethostname = raise_unsupported, lambda: 'another-node'\n"
        "from reid_dist.cli.main import main; from reid_dist.storage import locks\n"
        "locks.LEASE_SECONDS = 3.0; main(sys.argv[1:])"
    )
    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3.0)
    command = "train", "--config", tiny_recipe, "--out", tmp_path / "run", "--train.checkpoint_every", 2
    job = processes.start(*FORKED_PYTHON, "-c", remote_job_code, *command, "--train.epochs", 9999)
    job.wait_for_step(tmp_path / "run", 5)
    assert "Another job is writing" in run_cli_expecting_error(*command)
    job.kill()
    assert "host=another-node" in (tmp_path / "run/.lock.lease").read_text()
    checkpoint_step = int(max((tmp_path / "run/checkpoints").glob("step-*")).stem[5:])
    result = reid_dist.train(
        tiny_recipe, out=tmp_path / "run", train={"epochs": 9999, "max_steps": checkpoint_step + 4}
    )
    assert result["resumed_from_step"] >= checkpoint_step


@pytest.mark.slow
def test_rendezvous_succeeds_with_loopback_master_address(two_nodes, tiny_recipe, tmp_path, processes):
    """Reproduce Ubuntu, which resolves the local hostname to 127.0.1.1."""
    command = *REID_DIST, "train", "--config", tiny_recipe, "--out", tmp_path / "run", "--train.timeout", 60
    common_env = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": 29500}
    jobs = [
        processes.start(*command, prefix=node, env=common_env | {"RANK": rank, "MASTER_ADDR": master})
        for rank, (node, master) in enumerate(zip(two_nodes.values(), ["127.0.1.1", "192.0.2.1"], strict=True))
    ]
    assert [job.wait(200) for job in jobs] == [0, 0], [job.read_stderr() for job in jobs]
    assert read_result(tmp_path / "run")["hardware"]["ranks"] == 2
    assert "blocking all-reduces to each step. --train.norm_batch 8 avoids them" in jobs[0].read_stderr()


@pytest.mark.slow
@pytest.mark.parametrize("kill_peer", [True, False])
def test_gpu_wait_fails_only_if_peer_exits(tmp_path, processes, kill_peer):
    common_env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 20000 + os.getpid() % 9999}
    jobs = [
        processes.start(sys.executable, REPO / "tests/stuck_worker.py", env=common_env | {"RANK": n}) for n in (0, 1)
    ]
    wait_until(lambda: all("waiting" in job.read_stdout() for job in jobs), "both ranks")
    time.sleep(2.5)
    assert [job.poll() for job in jobs] == [None, None]
    if kill_peer:
        jobs[1].send_signal(signal.SIGKILL)
        assert jobs[0].wait(60) == 1  # train.timeout is 600 s
        assert "Rank 0 lost the connection" in jobs[0].read_stderr()
    else:
        (tmp_path / "step_finished").touch()
        assert [job.wait(60) for job in jobs] == [0, 0]
