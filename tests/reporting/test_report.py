"""Tests the HTML report of one run and the comparison of several runs."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import reid_dist
from reid_dist.reporting.activation_maps import compute_grad_cam

UNESCAPED_RUN_NAME = "<b>$x^$ & run"


@pytest.fixture(scope="module")
def reported_run(tiny_recipe, tmp_path_factory):
    out = tmp_path_factory.mktemp("report") / UNESCAPED_RUN_NAME
    reid_dist.train(tiny_recipe, out=out, report="full", model={"width": 192, "gabor": "stem", "pretrained": False})
    return out


def test_report_is_self_contained_and_has_every_section(reported_run):
    page = (reported_run / "report.html").read_text()
    result = json.loads((reported_run / "result.json").read_text())
    for section in (
        "CMC curve",
        "Loss",
        "Speed",
        "The worst queries",
        "Grad-CAM of the pair's similarity",
        "Augmentation",
        "Gabor kernels",
    ):
        assert section in page
    assert f"mAP<b>{result['mAP']:.1f}</b>" in page
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert UNESCAPED_RUN_NAME not in page
    assert str(reported_run.parent.parent) not in page


def test_report_has_activation_maps_without_test_set_or_checkpoint(tiny_recipe, tmp_path):
    model = {"width": None, "pooling": "gem"}
    reid_dist.train(tiny_recipe, out=tmp_path, model=model, data={"test": False}, train={"max_steps": 1})
    shutil.rmtree(tmp_path / "checkpoints")
    assert "Grad-CAM of their similarity" in Path(reid_dist.report(tmp_path)).read_text()


def test_retrieval_examples_are_consistent_with_scores(reported_run):
    retrieval, result = (json.loads((reported_run / name).read_text()) for name in ("retrieval.json", "result.json"))
    assert [retrieval["cmc"][k - 1] for k in (1, 5, 10)] == pytest.approx([result[f"rank{k}"] for k in (1, 5, 10)])
    for example in retrieval["typical"] + retrieval["worst"]:
        identity = example["path"][-23:-19]
        camera = example["path"][-18:-16]
        assert identity.isdigit()
        for rank, neighbor in enumerate(example["results"], 1):
            assert neighbor["right"] == (f"/{identity}_" in neighbor["path"])
            assert f"/{identity}_{camera}" not in neighbor["path"]
            assert rank >= example["first_match"] or not neighbor["right"]


@pytest.mark.slow
def test_report_omits_images_with_no_people_or_missing_dataset(tiny_recipe, dataset_copy, tmp_path, run_cli):
    reid_dist.train(tiny_recipe, data=dataset_copy, out=tmp_path / "run", report="full")
    page = tmp_path / "run/report.html"
    assert "Grad-CAM" in page.read_text()
    assert run_cli("report", tmp_path / "run", "--no-people")[0] == 0
    assert "image/jpeg" not in page.read_text()
    shutil.rmtree(dataset_copy)
    assert run_cli("report", tmp_path / "run")[0] == 0
    assert "The report has no images" in page.read_text()


def test_comparison_lists_only_differing_settings(reported_run, finished_run, tmp_path, run_cli_expecting_error):
    reid_dist.report([reported_run, finished_run], tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text()
    assert "<td>model.width</td><td>192</td><td>32</td>" in page
    assert "train.lr" not in page
    assert "is not a finished run" in run_cli_expecting_error("report", tmp_path)


def test_grad_cam_highlights_positive_contributions_to_score():
    """The score is mean(channel 0) - mean(channel 1), so only channel 0 contributes positively."""
    network = SimpleNamespace(
        is_staged=True,
        normalize_images=lambda x: x,
        forward_trunk=lambda x: x.clone(),
        forward_branches=lambda x: x.mean((2, 3)),
    )
    maps = torch.zeros(1, 3, 2, 2)
    maps[0, 0, 0, 0], maps[0, 1, 1, 1], maps[0, 2] = 8, 4, 100
    heatmaps = compute_grad_cam(network, maps, lambda features: features[:, 0] - features[:, 1])
    assert heatmaps.tolist() == [[[2, 0], [0, 0]]]


@pytest.mark.slow
def test_no_people_applies_to_a_finished_run(tiny_recipe, tmp_path):
    page = tmp_path / "report.html"
    reid_dist.train(tiny_recipe, out=tmp_path, report="full", train={"max_steps": 1})
    assert "image/jpeg" in page.read_text()
    reid_dist.train(tiny_recipe, out=tmp_path, report="no_people", train={"max_steps": 1})
    assert "image/jpeg" not in page.read_text()
    reid_dist.report(tmp_path)
    assert "image/jpeg" not in page.read_text()
    reid_dist.report(tmp_path, people=True)
    assert "image/jpeg" in page.read_text()


@pytest.mark.slow
def test_report_contains_no_absolute_path(finished_run, tiny_recipe, dataset_copy, tmp_path):
    run = tmp_path / "my runs/run"
    reid_dist.train(tiny_recipe, data=dataset_copy, out=run, model={"pretrained": finished_run}, train={"max_steps": 1})
    shutil.rmtree(dataset_copy)
    for runs in [run], [run, finished_run]:
        page = Path(reid_dist.report(runs, tmp_path / "page.html")).read_text()
        assert f"<td>{dataset_copy.name}</td>" in page
        assert tmp_path.parent.name not in page
