"""Measures losses and throughput, and copies them from the device only on demand."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from reid_dist.config.schema import Recipe
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import DivergenceError, RunError
from reid_dist.training.model_with_loss import get_loss_names

MAX_QUEUED_STEPS = 2
PEER_CHECK_INTERVAL_SECONDS = 1


class StepMeter:
    """Collects each step's loss terms and timing."""

    def __init__(self, context: DistributedContext, recipe: Recipe) -> None:
        self.context = context
        self.names = get_loss_names(recipe)
        self.batch_size = recipe.train.batch_size
        self.timeout = recipe.train.timeout
        self.pending_terms: dict[int, Tensor] = {}
        self.latest_terms: dict[str, float] = {}
        self.events: deque[torch.cuda.Event] = deque()
        self._reset_interval()

    @contextmanager
    def measure_data_wait(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.wait_seconds += time.perf_counter() - start

    def add_step(self, step: int, terms: Tensor) -> None:
        """Record the loss `terms` of `step`, which the device may still be computing."""
        self.pending_terms[step] = terms
        self.steps += 1
        if terms.is_cuda:
            # A bounded queue keeps the GPU busy. With an unbounded one, GPU time would be measured as data wait.
            self.events.append(torch.cuda.current_stream().record_event())
            self._wait_for_queue(MAX_QUEUED_STEPS)

    def check_losses(self) -> None:
        """Raise `DivergenceError`, on every rank, unless all losses so far are finite."""
        if not self.pending_terms:
            return
        self._wait_for_queue(0)
        local_values = torch.stack(list(self.pending_terms.values())).cpu()
        values = self.context.all_reduce_sum(local_values) / self.context.world_size
        for step, is_finite in zip(self.pending_terms, values.isfinite().all(1).tolist(), strict=True):
            if not is_finite:
                raise DivergenceError(f"The loss is not finite at step {step}.")
        self.latest_terms = dict(zip(self.names, values[-1].tolist(), strict=True))
        self.pending_terms.clear()

    def read_metrics(self) -> dict[str, float]:
        """Return the latest step's loss terms over the global batch, and the throughput since the previous call."""
        self.check_losses()
        seconds = time.perf_counter() - self.start_time
        speed = {"images_per_s": self.steps * self.batch_size / seconds, "data_wait": self.wait_seconds / seconds}
        self._reset_interval()
        return self.latest_terms | speed

    def _reset_interval(self) -> None:
        self.start_time = time.perf_counter()
        self.steps = 0
        self.wait_seconds = 0.0

    def _wait_for_queue(self, max_length: int) -> None:
        # This polls, because NCCL detects neither a timeout nor a dead rank in collectives that a CUDA graph replays.
        start = last_check_time = time.monotonic()
        while len(self.events) > max_length:
            if self.events[0].query():
                self.events.popleft()
            elif (now := time.monotonic()) > start + self.timeout:
                raise RunError(f"The GPU finished no step in {self.timeout:g} s (train.timeout): a rank has stalled.")
            elif now > last_check_time + PEER_CHECK_INTERVAL_SECONDS:
                self.context.check_peers()
                last_check_time = now
            else:
                time.sleep(1e-4)
