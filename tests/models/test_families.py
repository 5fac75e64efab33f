"""Tests each backbone family for world-size independence, exact resuming, layer fusion, reports and ONNX export."""

import json

import numpy as np
import pytest
import torch
from families_worker import use_shallow_osnet
from smooth_operators import use_smooth_operators
from support import (
    REPO,
    Processes,
    assert_same_run,
    build_torchrun_command,
    compute_relative_error,
    read_checkpoint,
    read_losses,
    skip_unless,
)

import reid_dist
from reid_dist.errors import is_installed
from reid_dist.models.model_file import load_model

pytestmark = pytest.mark.slow

BASELINE = {"model.name": "baseline"}
SGD = {"train.optimizer": "sgd", "train.lr": 1e-3}
FAMILIES = {
    "resnet": {"train.optimizer": "adamw", "loss.extra": {"circle": 0.1, "soft_triplet": 1}},
    "ibn": BASELINE | {"model.backbone": "resnet18_ibn_a"},
    "osnet": BASELINE | SGD | {"model.backbone": "osnet_x0_25", "model.pooling": "avg"},
    "osnet_ain": {"model.backbone": "osnet_ain_x0_25", "model.branches": "attentive"},
    "clip": {"model.backbone": "test_byobnet", "train.freeze_epochs": 0.5},
    "convnext": {"model.backbone": "test_convnext", "model.gabor": "stem", "model.width": None},
    "mobilenet": {"model.backbone": "mobilenetv3_small_050", "model.gabor": "stem"},
    "vit": BASELINE | {"model.backbone": "test_vit", "model.pooling": "token", "train.backbone_lr_scale": 0.1},
    "custom": BASELINE
    | SGD
    | {
        "model.backbone": "custom_code:create_irregular_backbone",
        "loss.extra.custom_code:compute_spread_loss": 1,
        "augment.extra": "custom_code:scale_brightness",
    },
}
ENGINES = {"ddp": {}, "zero3": {"engine": "deepspeed", "deepspeed.zero_stage": 3}}
COMMON_SETTINGS = {"model.pretrained": False, "data.size": [64, 32], "train.weight_decay": 0}


@pytest.fixture(autouse=True)
def shallow_osnet():
    """Use the shallow OSNet in this process too. test_deployment.py trains and exports the full depth."""
    with use_shallow_osnet():
        yield


@pytest.fixture(scope="module")
def two_rank_directory(tiny_recipe, tmp_path_factory, loopback_only):
    """Train each family under each engine with smooth operators, to step 1 and then, resumed, to step 2."""
    skip_unless(is_installed("deepspeed"), "DeepSpeed")
    directory = tmp_path_factory.mktemp("families")
    worker_settings = {"config": tiny_recipe, "stops": [1, 2], "data.test": False, "smooth_operators": True}
    cases = [
        COMMON_SETTINGS | settings | ENGINES[engine] | worker_settings | {"out": directory / f"{family} {engine}"}
        for family, settings in FAMILIES.items()
        for engine in ENGINES
    ]
    (directory / "cases.json").write_text(json.dumps(cases, default=str))
    with Processes(directory, loopback_only) as processes:
        processes.run(*build_torchrun_command(2), REPO / "tests/families_worker.py", directory / "cases.json")
    return directory


@pytest.mark.parametrize("family", FAMILIES)
def test_two_rank_gradient_and_loss_match_single_rank(
    family, two_rank_directory, tiny_recipe, tmp_path, record_property
):
    settings = COMMON_SETTINGS | FAMILIES[family] | {"data.test": False}
    state_name = "momentum_buffer" if settings.get("train.optimizer") == "sgd" else "exp_avg"
    with use_smooth_operators():
        reid_dist.train(tiny_recipe, out=tmp_path, **settings, train={"max_steps": 1})
        expected = read_checkpoint(tmp_path, state_name)
        reid_dist.train(tiny_recipe, out=tmp_path, **settings, train={"max_steps": 2})
    for engine in ENGINES:
        actual = read_checkpoint(two_rank_directory / f"{family} {engine} at 1", state_name)
        error = compute_relative_error(actual, expected)
        record_property(engine, error)
        assert error < 1e-4, engine
        actual_loss = read_losses(two_rank_directory / f"{family} {engine} at 2")[2]
        assert actual_loss == pytest.approx(read_losses(tmp_path)[2], rel=1e-2)


@pytest.mark.parametrize("family", FAMILIES)
def test_family_supports_exact_resume_report_fusion_and_onnx_export(family, tiny_recipe, tmp_path):
    skip_unless(is_installed("onnxruntime"), "the onnx extra")
    settings = COMMON_SETTINGS | FAMILIES[family]
    resumed_run = tmp_path / "resumed"
    load_options = {"backbone": settings["model.backbone"]} if family == "custom" else {}

    reid_dist.train(tiny_recipe, out=resumed_run, **settings, train={"max_steps": 1})
    reid_dist.train(tiny_recipe, out=resumed_run, **settings, train={"max_steps": 3})
    reid_dist.train(tiny_recipe, out=tmp_path / "uninterrupted", **settings, train={"max_steps": 3}, report="full")
    assert_same_run(resumed_run, tmp_path / "uninterrupted")
    assert "Activation maps" in (tmp_path / "uninterrupted/report.html").read_text()

    pixels = torch.randint(256, (5, 64, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    unfused_network = load_model(resumed_run, **load_options).network
    expected = torch.nn.functional.normalize(unfused_network(pixels).flatten(1)).detach().numpy()
    fp32_features = reid_dist.load(resumed_run, precision="fp32", **load_options).embed(pixels)
    np.testing.assert_allclose(fp32_features, expected, atol=1e-4)
    bf16_features = reid_dist.load(resumed_run, precision="bf16", **load_options).embed(pixels)
    assert (bf16_features * expected).sum(1).min() > 0.99

    reid_dist.export(resumed_run, tmp_path / "model.onnx", **load_options)
    import onnxruntime

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, {"images": pixels.numpy()})[0], expected, atol=1e-4)
