"""Writes sweep.html, which plots the held-out score against each swept key."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean

from reid_dist.reporting.page import redact_paths, write_page
from reid_dist.reporting.plots import COLORS, create_chart
from reid_dist.sweeping.space import Range, Sweep
from reid_dist.sweeping.table import build_trial_row, format_cell, get_score_names
from reid_dist.sweeping.trials import Trial


def write_sweep_page(path: Path, sweep: Sweep, trials: Sequence[Trial], best: Trial | None, tied: list[int]) -> None:
    """Write the page. `tied` lists the trials within two standard errors of `best`."""
    finished = [trial for trial in trials if trial.status == "finished"]  # the others trained for fewer epochs
    chart_keys = product(sweep.space, get_score_names(sweep))
    charts = {f"{name} against {key}": _plot_scores(sweep, finished, key, name) for key, name in chart_keys}
    trial_rows = (build_trial_row(sweep, trial) for trial in trials)
    rows = [{name: format_cell(redact_paths(value)) for name, value in row.items()} for row in trial_rows]
    for row, name in zip(rows, sweep.rows, strict=False):
        row["row"] = name  # not redacted: a row name is not a path, even if it contains a slash
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    table = {"rows": rows, "columns": columns, "best": best, "tied": tied}
    write_page(path, "sweep.html", name=path.parent.name, sweep=sweep, charts=charts, **table)


def _plot_scores(sweep: Sweep, trials: Sequence[Trial], key: str, name: str) -> str:
    values = sweep.space[key]
    choices = [] if isinstance(values, Range) else values
    labels = [format_cell(list(v) if isinstance(v, tuple) else v) for v in choices]
    scores: dict[float, list[float]] = {}
    for trial in trials:
        x = labels.index(format_cell(trial.settings[key])) if labels else trial.settings[key]
        scores.setdefault(x, []).extend(seed[name] for seed in trial.scores)
    xs = sorted(scores)
    with create_chart(key, f"held-out {name} (%)") as chart:
        axes = chart.axes
        color = COLORS[0]
        axes.vlines(xs, [min(scores[x]) for x in xs], [max(scores[x]) for x in xs], color=color, alpha=0.3, lw=5)
        axes.plot(*zip(*((x, y) for x in xs for y in scores[x]), strict=True), ".", color=color, ms=4)
        axes.plot(xs, [fmean(scores[x]) for x in xs], "o-" if labels else "o", color=color)
        if labels:
            axes.set_xticks(range(len(labels)), [format_cell(redact_paths(v)) for v in choices])
        elif isinstance(values, Range) and values.log:
            axes.set_xscale("symlog", linthresh=values.low)  # unlike "log", it can display 0
            axes.xaxis.set_major_formatter("{x:g}")
    return chart.uri
