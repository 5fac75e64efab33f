"""Displays a sweep's trials as a live terminal table and writes them to trials.csv."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from reid_dist.storage.csv_files import write_csv
from reid_dist.sweeping.space import Sweep
from reid_dist.sweeping.trials import Trial

log = logging.getLogger(__name__)


def get_score_names(sweep: Sweep) -> list[str]:
    """Return the names of the displayed metrics, with the ranking metric first."""
    return ["mAP", "rank1"] if sweep.metric == "mAP" else [sweep.metric]


def build_trial_row(sweep: Sweep, trial: Trial) -> dict[str, Any]:
    """Return a table row with the mean scores over seeds or, if `trial` is unfinished, its last intermediate score."""
    finished = trial.status == "finished"
    epoch, last_score = trial.history[-1] if trial.history and not finished else (None, None)
    return {
        "trial": trial.number,
        **({"row": list(sweep.rows)[trial.number]} if sweep.rows else trial.settings),
        **{name: trial.compute_mean(name) if finished else None for name in get_score_names(sweep)},
        **{f"{name}_std": trial.compute_std(name) if finished else None for name in get_score_names(sweep)},
        "last_epoch": epoch,
        f"last_{sweep.metric}": last_score,
        "seconds": round(trial.seconds),
        "status": trial.status,
        "reason": trial.reason,
    }


def format_cell(value: Any) -> str:
    """Format `value` for display, with four significant digits for a float."""
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


@contextmanager
def display_trial_table(sweep: Sweep, trials: Sequence[Trial], csv_path: Path) -> Iterator[Callable[[Trial], None]]:
    """Yield a callback that updates the display and `csv_path` after a trial has changed."""
    console = Console(stderr=True)

    def render_table() -> Table:
        rows = [build_trial_row(sweep, trial) for trial in trials][-max(1, console.height - 8) :]
        columns = [name for name in next(iter(rows), {}) if any(row[name] not in (None, "") for row in rows)]
        ended_count = sum(trial.has_ended for trial in trials)
        table = Table(*columns, box=None, caption=f"{ended_count} of {sweep.trial_count} trials ended")
        for row in rows:
            table.add_row(*(Text(format_cell(row[name])) for name in columns))
        return table

    def update_table(trial: Trial) -> None:
        rows = [build_trial_row(sweep, other) for other in trials]
        write_csv(csv_path, list(rows[0]), (row.values() for row in rows))
        if console.is_terminal:
            live.update(render_table(), refresh=True)
        elif trial.has_ended:
            cells = {name: format_cell(value) for name, value in build_trial_row(sweep, trial).items()}
            log.info("%s", ", ".join(f"{name} {cell}" for name, cell in cells.items() if cell))

    with Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        yield update_table
