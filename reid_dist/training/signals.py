"""Makes all ranks save or stop at the same step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from reid_dist.distributed.context import DistributedContext
from reid_dist.distributed.launcher import STOP_SIGNALS

SAVE_INTERVAL_SECONDS = 180


class Decision(NamedTuple):
    """Specifies what all ranks do after the current step."""

    signal: int = 0
    """Is the number of the stop signal that any rank received, or 0."""
    is_save_due: bool = False
    """Is true if `SAVE_INTERVAL_SECONDS` have passed on rank 0."""


class SignalMonitor:
    """Reduces the signals and timers of the ranks to one `Decision`."""

    def __init__(self, context: DistributedContext) -> None:
        self.context = context
        self.received_signal = 0
        self.last_save_time = time.monotonic()
        self._pending: tuple[Any, torch.Tensor] | None = None

    def poll_decision(self) -> Decision:
        """Return the decision. With several ranks it lags one step, so that no step waits for the all-reduce."""
        is_save_due = self.context.is_main_process and time.monotonic() - self.last_save_time >= SAVE_INTERVAL_SECONDS
        if is_save_due:
            self.last_save_time = time.monotonic()
        if self.context.world_size == 1:
            return Decision(self.received_signal, is_save_due)
        previous_decision = self.wait_for_decision()
        local_values = torch.tensor([self.received_signal, is_save_due])
        work = dist.all_reduce(local_values, dist.ReduceOp.MAX, self.context.cpu_group, async_op=True)
        self._pending = work, local_values
        return previous_decision

    def wait_for_decision(self) -> Decision:
        if self._pending is None:
            return Decision()
        work, values = self._pending
        self._pending = None
        work.wait()
        return Decision(int(values[0]), bool(values[1]))

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        if number == self.received_signal == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self.received_signal = number

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Record the stop signals during the block, instead of terminating."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        ignores_sighup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = set(STOP_SIGNALS) - ({signal.SIGHUP} if ignores_sighup else set()) if is_main_thread else set()
        previous_handlers = {number: signal.signal(number, self._record_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)
