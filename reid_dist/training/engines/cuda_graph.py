"""Replays a whole training step as one CUDA graph, to eliminate kernel launch overhead."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from reid_dist.data.pipeline.batches import LOADER_LOCK, Batch
from reid_dist.errors import RunError

log = logging.getLogger(__name__)

# DDP rebuilds its buckets and records timings in its first 10 steps, which also cover compilation and cuDNN tuning.
EAGER_STEPS = 11

UpdateFunction = Callable[[Batch], Tensor]


class CudaGraphCapturer:
    """Wraps the stream and graph capture calls that require a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)

    @contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        """Run the block on the capture stream, synchronized with the caller's: autograd binds nodes to a stream."""
        caller_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(caller_stream)
        with torch.cuda.stream(self.stream):
            yield
        caller_stream.wait_stream(self.stream)

    def capture_graph(self, update: UpdateFunction, inputs: Batch) -> tuple[Callable[[], None], Tensor]:
        """Capture `update` without running it. Return the replay function and its output tensor."""
        graph = torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle()
        caller_stream = torch.cuda.current_stream(self.device)
        try:
            # "thread_local" lets NCCL's watchdog continue polling its events.
            with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
                losses = update(inputs)
        except RuntimeError:
            # A failed capture leaves its stream current and the allocator retaining freed memory.
            torch.cuda.set_stream(caller_stream)
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, pool)
            raise
        return graph.replay, losses


class GraphedStep:
    """Wraps `update`: each call runs one training step. If `optional`, a failed capture falls back to eager mode."""

    def __init__(self, update: UpdateFunction, capturer: CudaGraphCapturer, optional: bool) -> None:
        self.update = update
        self.capturer = capturer
        self.optional = optional
        self.call_count = 0
        self.failed = False
        self.captured: tuple[Batch, Callable[[], None], Tensor] | None = None

    def __call__(self, batch: Batch) -> Tensor:
        self.call_count += 1
        if self.call_count <= EAGER_STEPS or self.failed:
            return self._run_eager_step(batch)
        if self.captured is None:
            inputs = Batch(*(tensor.clone() for tensor in batch))
            try:
                with LOADER_LOCK:  # DALI's GPU calls invalidate a capture, even from another thread
                    self.captured = inputs, *self.capturer.capture_graph(self.update, inputs)
            except RuntimeError as error:
                return self._handle_capture_failure(batch, str(error).partition("\n")[0])
        inputs, replay, losses = self.captured
        for static_input, tensor in zip(inputs, batch, strict=True):
            static_input.copy_(tensor)
        replay()
        return losses.clone()  # the next replay overwrites `losses`

    def release_graph(self) -> None:
        """Free the graph, because captured collectives block the destruction of their process group."""
        self.captured = None

    def _run_eager_step(self, batch: Batch) -> Tensor:
        with self.capturer.use_capture_stream(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*capturable=True")  # Adam warns about the steps before capture
            return self.update(batch)

    def _handle_capture_failure(self, batch: Batch, cause: str) -> Tensor:
        self.failed = True
        if self.optional:
            with suppress(RuntimeError):
                losses = self._run_eager_step(batch)
                losses.cpu()  # synchronize, so that an unrecoverable CUDA error is raised here
                log.warning("Training continues without a CUDA graph, which could not be captured: %s", cause)
                return losses
        raise RunError(f"CUDA graph capture failed: {cause}\nRerun with --train.cuda_graph false.")
