"""Builds the ranking and threshold sections of a report, and writes the report of `evaluate --report`."""

from pathlib import Path
from typing import Any

import numpy as np

from reid_dist.data.images import read_image, resize_to_array
from reid_dist.reporting.page import write_page
from reid_dist.reporting.plots import create_chart, encode_image_uri, render_line_chart
from reid_dist.retrieval.metrics import CMC_RANKS
from reid_dist.retrieval.summary import Result

SCORE_LABELS = {"mAP": "mAP", **{f"rank{k}": f"Rank-{k}" for k in CMC_RANKS}, "mINP": "mINP", "top1": "Top-1"}


def write_evaluation_report(
    path: Path, name: str, scores: Result, retrieval: Result, size: tuple[int, int], reranked: bool
) -> None:
    """Write the evaluation report to `path`. `retrieval` has the structure of retrieval.json."""
    cmc = {name: (range(1, len(retrieval["cmc"]) + 1), retrieval["cmc"])}
    sections = {
        "charts": {"CMC curve": render_line_chart(cmc, "rank", "queries matched (%)")},
        "rankings": build_ranking_section(retrieval, size),
        "thresholds": build_threshold_section(retrieval),
        "score_labels": SCORE_LABELS,
    }
    write_page(path, "evaluation.html", name=name, scores=scores, reranked=reranked, **sections)


def build_ranking_section(retrieval: Result, size: tuple[int, int]) -> dict[str, Any]:
    """Return the example queries of `retrieval` and their results, with file names and images resized to `size`."""

    def attach_image(item: dict[str, Any]) -> dict[str, Any]:
        uri = encode_image_uri(resize_to_array(read_image(item["path"]), size))
        return item | {"name": Path(item["path"]).name, "uri": uri}

    def attach_images(query: dict[str, Any]) -> dict[str, Any]:
        return attach_image(query) | {"results": list(map(attach_image, query["results"]))}

    return {kind: list(map(attach_images, retrieval.get(kind, []))) for kind in ("typical", "worst")}


def build_threshold_section(retrieval: Result) -> dict[str, Any]:
    """Return the threshold charts and tables, or an empty dictionary if `retrieval` has no thresholds."""
    if not (tables := retrieval.get("thresholds")):
        return {}
    charts = {}
    for name, table in tables.items():
        with create_chart("cosine similarity", "pairs (%)") as chart:
            edges = np.linspace(-1, 1, len(table["histograms"][0]) + 1)
            for label, counts in zip(("positive pairs", "negative pairs"), np.array(table["histograms"]), strict=True):
                chart.axes.stairs(100 * counts / counts.sum(), edges, fill=True, alpha=0.6, label=label)
            chart.axes.set_xlim(edges[np.any(table["histograms"], 0).argmax()], 1)
            chart.axes.legend()
        charts[f"Similarities {name}"] = chart.uri
    with create_chart("false-match rate", "true matches accepted (%)") as chart:
        for name, table in tables.items():
            false_rate, true_rate = np.array(table["roc"]).T
            chart.axes.plot(false_rate[false_rate > 0], 100 * true_rate[false_rate > 0], label=name)
        chart.axes.set_xscale("log")
        chart.axes.xaxis.set_major_formatter("{x:g}")
        chart.axes.xaxis.set_minor_formatter("")
        chart.axes.legend()
    return {"charts": charts | {"ROC curve": chart.uri}, "tables": tables}
