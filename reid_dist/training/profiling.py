"""Records a trace of a few training steps, for Perfetto or chrome://tracing."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from reid_dist.storage.files import write_atomically

log = logging.getLogger(__name__)

SKIPPED_STEPS = 20  # covers compilation and graph capture
TRACED_STEPS = 5


@contextmanager
def profile_steps(trace_path: Path | None, step_count: int) -> Iterator[Callable[[], None]]:
    """Yield the function to call after each step. It has no effect if `trace_path` is None."""
    if trace_path is None:
        yield lambda: None
        return

    def write_trace(profiler: torch.profiler.profile) -> None:
        with write_atomically(trace_path) as temporary_path:
            profiler.export_chrome_trace(str(temporary_path))
        log.info("The trace is %s. Open it in ui.perfetto.dev or chrome://tracing.", trace_path)

    skipped = min(SKIPPED_STEPS, max(0, step_count - TRACED_STEPS))
    schedule = torch.profiler.schedule(wait=max(0, skipped - 1), warmup=min(1, skipped), active=TRACED_STEPS, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write_trace) as profiler:
        yield profiler.step
