"""Checks that this machine and, under a launcher, all ranks of the job can train."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from reid_dist.config.recipes import load_recipe
from reid_dist.distributed import hardware, launcher
from reid_dist.distributed.context import init_distributed
from reid_dist.errors import RunError, UserError, format_install_command, is_installed
from reid_dist.models.pretrained import create_network
from reid_dist.training.finetuning import find_lineage


@dataclass(frozen=True)
class Finding:
    """Stores the result of one check. The status "absent" marks a missing optional component."""

    name: str
    status: str  # ok, absent or failed
    detail: str
    cure: str = ""


def run_diagnostics(fetch: str | os.PathLike[str] | None, timeout: float) -> dict[str, Any]:
    """Run every check, and download the ImageNet weights of the recipe `fetch`."""
    findings = [_fetch_weights(fetch)] if fetch else []
    findings.append(_check_gpus())
    findings.append(_check_extra("DALI", "nvidia.dali", "dali", _probe_dali))
    findings.append(_check_extra("DeepSpeed", "deepspeed", "deepspeed", _probe_deepspeed))
    if launcher.get_rank_info().launcher:
        findings = _check_ranks(findings, timeout)
    healthy = all(finding.status != "failed" for finding in findings)
    return {"healthy": healthy, "versions": hardware.get_package_versions(), "checks": list(map(asdict, findings))}


def _fetch_weights(config: str | os.PathLike[str]) -> Finding:
    lineage = find_lineage(recipe := load_recipe(config), None)
    model = lineage.resolve_recipe(recipe).model
    create_network(model.architecture, recipe.data.size, lineage.pretrained or False)
    if not model.pretrained:
        return Finding("weights", "ok", f"{config} starts from random weights")
    return Finding("weights", "ok", f"{model.backbone} is on disk; set HF_HUB_OFFLINE=1 on nodes with no network")


def _check_gpus() -> Finding:
    if not torch.cuda.is_available():
        if problem := hardware.diagnose_cuda_unavailable():
            return Finding("GPUs", "failed", "torch detects no GPU", problem)
        return Finding("GPUs", "absent", f"training would use the {hardware.get_device_name(torch.device('cpu'))}")
    names = ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    try:
        torch.ones(8, 8, device=_get_local_device()).square().sum().item()
    except RuntimeError as error:
        return Finding("GPUs", "failed", f"{names}: {error}", "Install a torch build that supports this GPU.")
    if missing := hardware.find_missing_compile_dependency(_get_local_device()):
        return Finding("GPUs", "ok", f"{names}, but not with torch.compile", f"For full speed, install {missing}.")
    return Finding("GPUs", "ok", names)


def _get_local_device() -> torch.device:
    return hardware.select_device("cuda" if torch.cuda.is_available() else "cpu")


def _check_extra(name: str, module: str, extra: str, probe: Callable[[], str]) -> Finding:
    if not is_installed(module):
        return Finding(name, "absent", "not installed", format_install_command(extra))
    try:
        return Finding(name, "ok", probe())
    except Exception as error:  # a broken native library can raise anything
        hint = f"Reinstall it for this torch (CUDA {torch.version.cuda}): {format_install_command(extra)}"
        return Finding(name, "failed", f"{type(error).__name__}: {error}", hint)


def _probe_dali() -> str:
    from reid_dist.data.pipeline.dali_loader import decode_sample

    decode_sample(_get_local_device())
    return f"decodes on {_get_local_device()}"


def _probe_deepspeed() -> str:
    from reid_dist.training.engines.deepspeed import import_deepspeed

    return f"imports for {import_deepspeed(_get_local_device()).get_accelerator().device_name()}"


def _check_ranks(local_findings: list[Finding], timeout: float) -> list[Finding]:
    try:
        with init_distributed(_get_local_device().type, timeout) as context:
            values = torch.full((1 << 22,), context.rank + 1.0, device=context.device)
            dist.barrier(context.cpu_group)
            start = time.perf_counter()
            dist.all_reduce(values)
            is_correct = bool((values == context.world_size * (context.world_size + 1) / 2).all())
            seconds = time.perf_counter() - start
            detail = f"{context.world_size} ranks summed 16 MB over {dist.get_backend()} in {seconds:.2f} s"
            rank_findings = context.all_gather_object(local_findings)
            versions = context.all_gather_object(hardware.get_package_versions())
    except (RunError, UserError) as error:
        hint = "Open the ports between the nodes, and set the interface in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
        print(error, file=sys.stderr)  # rank 0, which prints the findings, may be unreachable
        return [*local_findings, Finding("ranks", "failed", str(error).rpartition("Cause: ")[2], hint)]
    findings = list(rank_findings[0])
    for rank in range(1, context.world_size):
        failures = [finding for finding in rank_findings[rank] if finding.status == "failed"]
        findings += [replace(finding, name=f"{finding.name} on rank {rank}") for finding in failures]
        if versions[rank] != versions[0]:
            findings.append(Finding(f"rank {rank}", "failed", str(versions[rank]), "Install rank 0's versions."))
    if not is_correct:
        hint = "The interconnect corrupts data. Try NCCL_P2P_DISABLE=1."
        return [*findings, Finding("ranks", "failed", f"{detail}, with an incorrect result", hint)]
    return [*findings, Finding("ranks", "ok", detail)]
