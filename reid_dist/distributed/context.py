"""Initializes the process group and provides collective operations."""

import atexit
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from reid_dist.distributed import hardware, interfaces, launcher
from reid_dist.distributed.failures import translate_distributed_error
from reid_dist.errors import RunError, UserError

T = TypeVar("T")
_PROBE_TAG = 1


@dataclass(frozen=True)
class DistributedContext:
    """Stores this process's device and rank. All ranks must call the collective methods in the same order."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    cpu_group: Any = None
    """Carries CPU collectives over gloo, which never wait for a GPU. Is None without a process group."""

    @property
    def is_main_process(self) -> bool:
        """Return whether this is rank 0, the only rank that reads and writes the run directory."""
        return self.rank == 0

    def get_rank_slice(self, total: int) -> slice:
        """Return this rank's slice of `total` items, partitioned evenly."""
        return slice(self.rank * total // self.world_size, (self.rank + 1) * total // self.world_size)

    def all_gather_object(self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.cpu_group)
        return values

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        objects = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(objects, 0, group=self.cpu_group)
        return objects[0]

    def broadcast_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return rank 0's CPU `tensors` on every rank."""
        layout = self.broadcast_object({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})
        buffers = {
            name: tensors[name].contiguous() if self.is_main_process else torch.empty(shape, dtype=dtype)
            for name, (shape, dtype) in layout.items()
        }
        if self.world_size > 1:
            for tensor in buffers.values():
                dist.broadcast(tensor, 0, group=self.cpu_group)
        return buffers

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum the CPU `tensor` across ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self.cpu_group)
        return tensor

    def check_peers(self) -> None:
        """Raise gloo's error if a peer process has exited. Any rank may call this at any time."""
        for peer in set(range(self.world_size)) - {self.rank}:
            # No rank sends with _PROBE_TAG, but irecv fails immediately on a closed connection.
            dist.irecv(torch.zeros(1), peer, self.cpu_group, _PROBE_TAG)

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Re-raise a `UserError` or `RunError` from any rank on all ranks, to prevent a deadlock."""
        error: Exception | None = None
        try:
            yield
        except (UserError, RunError) as caught:
            error = caught
        for rank, rank_error in enumerate(self.all_gather_object(error)):
            if rank_error is not None:
                prefix = f"On rank {rank}: " if rank else ""
                raise type(rank_error)(f"{prefix}{rank_error}") from error


@contextmanager
def init_distributed(
    device_setting: str = "auto", timeout: float = 600.0, *, needs_group: bool = False
) -> Iterator[DistributedContext]:
    """Yield the context, with a process group if a launcher or `needs_group` requires one. Translate its errors."""
    rank_info = launcher.get_rank_info()
    device = hardware.select_device(device_setting)
    hardware.configure_backends(device)
    if not (rank_info.launcher or needs_group):
        yield DistributedContext(device)
        return
    is_connected = False
    try:
        if not dist.is_initialized():
            _start_process_group(rank_info, device, timedelta(seconds=timeout))
        context = DistributedContext(device, rank_info.rank, rank_info.world_size, _get_cpu_group(timeout))
        is_connected = True
        yield context
    except (RuntimeError, RunError) as error:
        if dist.is_initialized() and dist.get_backend() == "nccl":
            atexit.register(_abort_process_group)  # runs before _destroy_process_group, which would hang
        if translated := translate_distributed_error(error, rank_info.rank, is_connected, timeout):
            raise translated from error
        raise


def _start_process_group(rank_info: launcher.RankInfo, device: torch.device, timeout: timedelta) -> None:
    if rank_info.launcher == "srun" and "MASTER_ADDR" not in os.environ:
        os.environ.update(launcher.get_slurm_rendezvous())
    store: dist.Store = dist.HashStore()
    if rendezvous_file := os.environ.get(launcher.RENDEZVOUS_FILE):
        store = dist.FileStore(rendezvous_file, rank_info.world_size)
    elif rank_info.launcher:
        store, _, _ = next(dist.rendezvous("env://", rank_info.rank, rank_info.world_size, timeout=timeout))
        store = dist.PrefixStore("reid-dist", store)
    store.set_timeout(timeout)
    if sys.platform == "linux":
        interfaces.configure_socket_interface(rank_info, store)
    # NCCL does not support two ranks on one GPU.
    use_nccl = device.type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
    dist.init_process_group(
        "nccl" if use_nccl else "gloo",
        store=store,
        rank=rank_info.rank,
        world_size=rank_info.world_size,
        timeout=timeout,
        device_id=device if use_nccl else None,
    )
    # A second rendezvous is unreliable, so later calls in this process reuse the group.
    atexit.register(_destroy_process_group)


@functools.cache
def _get_cpu_group(timeout: float) -> Any:
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))


def _abort_process_group() -> None:
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group()


def _destroy_process_group() -> None:
    _get_cpu_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Return the differentiable sum of `tensor` across ranks."""
    return _AllReduceSum.apply(tensor)


def gather_batch(tensor: Tensor, rank: int, world_size: int) -> Tensor:
    """Concatenate each rank's (n, ...) `tensor` to (world_size * n, ...), for a loss that is identical on all ranks."""
    return _AllGather.apply(tensor, rank, world_size) if world_size > 1 else tensor


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return _all_reduce_copy(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _all_reduce_copy(grad)


def _all_reduce_copy(tensor: Tensor) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total.clone()  # under torch 2.11's compiler, an in-place result gets a zero gradient (pytorch#180642)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, rank: int, world_size: int) -> Tensor:
        ctx.rank = rank
        ctx.world_size = world_size
        # All-reduce zero-padded slices, because gloo's compiled all-gather rejects CUDA tensors.
        zeros = torch.zeros_like(tensor)
        return _all_reduce_copy(torch.cat([tensor if index == rank else zeros for index in range(world_size)]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # `grad` is identical on all ranks, so the sum needs no communication.
        return grad.chunk(ctx.world_size)[ctx.rank] * ctx.world_size, None, None
