"""Writes the report of one run, or the comparison of several runs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reid_dist.config.recipes import apply_overrides, flatten_recipe, load_recipe
from reid_dist.config.schema import Recipe
from reid_dist.errors import UserError
from reid_dist.models.gabor import list_gabor_layers
from reid_dist.models.model_file import load_model
from reid_dist.reporting.image_sections import build_image_sections
from reid_dist.reporting.kernels import build_gabor_section
from reid_dist.reporting.page import redact_paths, write_page
from reid_dist.reporting.plots import render_line_chart
from reid_dist.reporting.retrieval import SCORE_LABELS, build_threshold_section
from reid_dist.storage import run_layout
from reid_dist.storage.files import read_json
from reid_dist.storage.metrics_log import read_metrics
from reid_dist.storage.tensor_file import read_tensors
from reid_dist.training.model_with_loss import get_loss_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """Stores the contents of a finished run's directory."""

    directory: Path
    name: str
    recipe: Recipe
    result: dict[str, Any]
    metrics: list[dict[str, Any]]
    retrieval: dict[str, Any]

    def get_curve(self, key: str) -> tuple[list[float], list[float]]:
        """Return the epochs and logged values of `key`. Step 1's throughput is omitted because it measures startup."""
        records = [r for r in self.metrics if key in r and (key != "images_per_s" or r["step"] > 1)]
        return [record["epoch"] for record in records], [record[key] for record in records]


def write_report(directories: Sequence[Path], path: Path, include_images: bool | None, backbone: str | None) -> None:
    """Write the report of one run or compare several. If `include_images` is None, the run's recipe applies."""
    runs = []
    has_unique_names = len({directory.name for directory in directories}) == len(directories)
    for number, directory in enumerate(directories, 1):
        name = directory.name if has_unique_names else f"{number}. {directory.parent.name}/{directory.name}"
        runs.append(_read_run(directory, name))
    settings = [flatten_recipe(run.recipe) | {"out": None} for run in runs]
    content: dict[str, Any] = {"runs": runs, "charts": _render_charts(runs), "score_labels": SCORE_LABELS}
    if len(runs) > 1:
        differing_keys = [key for key, value in settings[0].items() if any(row[key] != value for row in settings)]
        content["settings"] = {key: [redact_paths(row[key]) for row in settings] for key in differing_keys}
        write_page(path, "comparison.html", **content)
        return

    (run,) = runs
    model = load_model(run.directory, backbone)
    content |= {"images": {}, "is_dataset_unavailable": False, "gabor": None}
    try:
        if include_images or (include_images is None and run.recipe.report != "no_people"):
            content["images"] = build_image_sections(run.directory, run.recipe, model, run.retrieval)
    except UserError as error:
        content["is_dataset_unavailable"] = True
        log.warning("The report has no images: %s", str(error).splitlines()[0])
    if (layers := list_gabor_layers(model.network)) and (file := run.directory / run_layout.GABOR_START).exists():
        content["gabor"] = build_gabor_section(layers[0], read_tensors(file, "Gabor layer")[0])
    content["settings"] = {key: redact_paths(value) for key, value in settings[0].items() if key != "out"}
    content["thresholds"] = build_threshold_section(run.retrieval)
    write_page(path, "run.html", **content, run=run, data_name=Path(run.recipe.data.root or "").name)


def is_report_outdated(directory: Path, setting: str) -> bool:
    """Return whether the `report` value `setting` requires a new report, and save `no_people` in the run's recipe."""
    path = directory / run_layout.REPORT
    if setting != "no_people":
        return setting == "full" and not path.exists()
    if (recipe := load_recipe(directory / run_layout.RECIPE)).report != setting:
        run_layout.write_recipe(directory / run_layout.RECIPE, apply_overrides(recipe, {"report": setting}))
    return not path.exists() or b"data:image/jpeg" in path.read_bytes()


def _read_run(directory: Path, name: str) -> Run:
    if not (directory / run_layout.RESULT).is_file():
        raise UserError(f"{directory} is not a finished run: it has no {run_layout.RESULT}.")
    retrieval = read_json(file) if (file := directory / run_layout.RETRIEVAL).exists() else {}
    result = read_json(directory / run_layout.RESULT)
    return Run(directory, name, load_recipe(directory / run_layout.RECIPE), result, read_metrics(directory), retrieval)


def _render_charts(runs: Sequence[Run]) -> dict[str, str]:
    def get_curves(key: str) -> dict[str, Any]:
        return {run.name: run.get_curve(key) for run in runs if run.get_curve(key)[0]}

    loss_curves = {name: runs[0].get_curve(name) for name in get_loss_names(runs[0].recipe)[1:]}
    terms = {name: curve for name, curve in loss_curves.items() if any(curve[1])}
    cmc = {run.name: (range(1, len(curve) + 1), curve) for run in runs if (curve := run.retrieval.get("cmc"))}
    chart_specs = {
        "CMC curve": (cmc, "rank", "queries matched (%)"),
        "Loss": (terms if len(runs) == 1 and len(terms) > 1 else get_curves("loss"), "epoch", "loss"),
        "Clusters by round (model-labelled)": (get_curves("clusters"), "epoch", "clusters"),
        "Validation mAP": (get_curves("val_mAP"), "epoch", "mAP"),
        "Validation accuracy": (get_curves("val_top1"), "epoch", "top-1 (%)"),
        "Speed": (get_curves("images_per_s"), "epoch", "images/s"),
    }
    return {title: render_line_chart(*arguments) for title, arguments in chart_specs.items() if arguments[0]}
