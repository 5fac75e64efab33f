"""Selects the device and precision, and describes the hardware and installed packages."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from contextlib import AbstractContextManager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from reid_dist.config.schema import parse_gpu_index
from reid_dist.distributed.launcher import get_rank_info
from reid_dist.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PACKAGES = ("reid-dist", "torch", "timm", "numpy", "pillow", "nvidia-dali-cuda130", "nvidia-dali-cuda120", "deepspeed")


def select_device(setting: str) -> torch.device:
    """Return the device for `setting`. Ranks share GPUs if there are more ranks than GPUs."""
    rank_info = get_rank_info()
    index = parse_gpu_index(setting)
    if index is not None and rank_info.world_size > 1:
        raise UserError(f"device {setting} selects one GPU for {rank_info.world_size} ranks. Use CUDA_VISIBLE_DEVICES.")
    if setting == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if problem := diagnose_cuda_unavailable():
            raise UserError(f"{problem}\nTo use the CPU, pass --device cpu.")
        if setting != "auto":
            raise UserError(f"device is {setting}, but torch detects no GPU.")
        return torch.device("cpu")
    if (index or 0) >= (gpu_count := torch.cuda.device_count()):
        raise UserError(f"device is {setting}, but the highest available GPU index is cuda:{gpu_count - 1}.")
    return torch.device("cuda", rank_info.local_rank % gpu_count if index is None else index)


def diagnose_cuda_unavailable() -> str:
    """Explain why torch cannot use a GPU that nvidia-smi lists. Return "" if there is none or it is masked."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles") or not shutil.which("nvidia-smi"):
        return ""
    process = subprocess.run(["nvidia-smi"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if "version mismatch" in process.stdout:
        return "The NVIDIA driver and its libraries differ in version. Reboot after updating the driver."
    if process.returncode or not (match := re.search(r"CUDA (?:UMD )?Version: *(\d+)\.\d+", process.stdout)):
        return ""
    cuda_major = int(match[1])
    problem = f"This machine has a GPU ({match[0]} at most), which torch {torch.__version__} cannot use."
    if torch.version.cuda and cuda_major >= int(torch.version.cuda.split(".")[0]):
        return f"{problem} Check CUDA_VISIBLE_DEVICES, and the GPU's state in nvidia-smi."
    if cuda_major < 12:
        return f"{problem} Update the NVIDIA driver."
    build, dali = ("cu126", "dali-cuda12") if cuda_major == 12 else ("cu130", "dali")
    install = f"pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{build}"
    return f"{problem} Install the {build} build, whose DALI is the extra {dali}:\n  {install}"


def select_precision(setting: str, device: torch.device) -> str:
    """Resolve `setting` to a key of `DTYPES`. "auto" avoids emulated bf16, which is slower than fp32."""
    if setting in DTYPES:
        return setting
    if setting != "auto":
        raise UserError(f"precision must be auto, fp32, bf16 or fp16, not '{setting}'.")
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def uses_cpu_bf16(device: torch.device, precision: str) -> bool:
    return device.type == "cpu" and precision == select_precision("auto", device) == "bf16"


def create_autocast_context(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    """Return an autocast context with the cast cache disabled, because a CUDA graph cannot capture that cache."""
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32", cache_enabled=False)


def configure_backends(device: torch.device) -> None:
    """Configure cuDNN or glibc's allocator for repeated batches of a fixed shape."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    elif platform.libc_ver()[0] == "glibc":
        # By default glibc maps and unmaps every large tensor, which causes page faults in each step.
        libc = ctypes.CDLL(None)
        libc.mallopt(-4, 0)  # M_MMAP_MAX
        libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD


def find_missing_compile_dependency(device: torch.device) -> str:
    """Return the first missing dependency of torch.compile on `device`, or ""."""
    variable, compilers = ("CC", ["gcc", "clang"]) if device.type == "cuda" else ("CXX", ["g++", "clang++"])
    if not (os.environ.get(variable) or any(map(shutil.which, compilers))):
        return " or ".join(compilers)
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's header files (python3-dev)"
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        return "" if has_triton() else "a Triton that supports this GPU"
    return ""


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{model} CPU, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"


def get_package_versions() -> dict[str, str]:
    """Return the versions of Python and of each installed package that affects results or speed."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
