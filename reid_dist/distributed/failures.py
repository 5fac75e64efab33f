"""Translates torch.distributed errors into `UserError` and `RunError`."""

import re

import torch.distributed as dist

from reid_dist.errors import RunError, UserError


def translate_distributed_error(error: Exception, rank: int, is_connected: bool, timeout: float) -> Exception | None:
    """Return the exception to raise instead of `error`, or None if `error` is not a communication failure."""
    message = str(error)
    if isinstance(error, RunError) or not (isinstance(error, dist.DistError) or re.search(r"gloo[/\]]|NCCL", message)):
        return None
    # For NCCL, torch starts with a source location and ends with the cause.
    summary, _, last_error = message.partition("Last error:")
    cause = " ".join(last_error.split()) or " ".join(summary.splitlines()[: 1 + ("NCCL error" in message)])
    if re.search(r"Duplicate GPU|using the same GPU", message):
        return UserError(f"Several ranks share one GPU. Start one task for each GPU. Cause: {cause}")
    if re.search(r"invalid device ordinal|nvmlDeviceGetHandleByPciBusId", message):
        return UserError(
            "NCCL cannot see the other GPUs of this node. With srun, pass --gpus-per-node instead of --gpus-per-task, "
            f"or add --gpu-bind=none. Cause: {cause}"
        )
    if "NCCL error" in message and not (is_connected and "ncclRemoteError" in message):
        return RunError(f"NCCL failed on rank {rank}. For details, run again with NCCL_DEBUG=INFO. Cause: {cause}")
    if not is_connected:
        return RunError(
            f"Rank {rank} could not join the other ranks within {timeout:g} s (train.timeout). Check that all have "
            f"started, and that their nodes can reach each other. Cause: {cause}"
        )
    return RunError(
        f"Rank {rank} lost the connection: a peer exited or timed out after {timeout:g} s (train.timeout). "
        f"Rerun the command to resume from the last checkpoint. Cause: {cause}"
    )
