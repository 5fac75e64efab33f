"""Displays training progress as a bar on a terminal, and as log lines otherwise."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 30


class ProgressDisplay:
    """Shows the loss, throughput and remaining time. The estimate excludes the first step, which includes start-up."""

    def __init__(self, bar: tqdm, steps: range) -> None:
        self.bar = bar
        self.steps = steps
        self.step_count = 0
        self.first_step_time = self.last_log_time = time.monotonic()

    def count_step(self) -> None:
        """Advance the bar, or log a line if `LOG_INTERVAL_SECONDS` have passed."""
        self.bar.update()
        self.step_count += 1
        if self.step_count == 1:
            self.first_step_time = self.last_log_time = time.monotonic()
        elif self.bar.disable and time.monotonic() - self.last_log_time >= LOG_INTERVAL_SECONDS:
            self._log_line([])

    def show_record(self, record: Mapping[str, float]) -> None:
        fields = [f"epoch {record['epoch']:.1f}", f"loss {record['loss']:.3f}"]
        fields += [f"{record['images_per_s']:,.0f} images/s"] * (self.step_count > 1)
        if self.bar.disable:
            self._log_line(fields)
        else:
            self.bar.set_postfix_str(", ".join(fields), refresh=False)
        if scores := [f"{key} {record[key]:.1f}" for key in ("val_mAP", "val_rank1", "val_top1") if key in record]:
            log.info("step %d: %s", record["step"], ", ".join(scores))

    def _log_line(self, fields: list[str]) -> None:
        self.last_log_time = time.monotonic()
        if self.step_count > 1:
            step_seconds = (self.last_log_time - self.first_step_time) / (self.step_count - 1)
            remaining = tqdm.format_interval(step_seconds * (len(self.steps) - self.step_count))
            fields = [*fields, f"{remaining} left"]
        log.info("step %d/%d: %s", self.steps[self.step_count - 1], self.steps[-1], ", ".join(fields))


@contextmanager
def display_progress(steps: range) -> Iterator[ProgressDisplay]:
    """Yield the display for `steps`. It has no bar if INFO logging is disabled or stderr is not a terminal."""
    with tqdm(
        initial=steps[0] - 1,
        total=steps[-1],
        disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
        bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}, {remaining} left",
        dynamic_ncols=True,
    ) as bar:
        yield ProgressDisplay(bar, steps)
