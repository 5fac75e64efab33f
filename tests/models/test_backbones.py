"""Tests non-ResNet backbones, third-party checkpoints, and custom backbones and losses."""

import sys
from collections import Counter

import numpy as np
import pytest
import timm
import torch
from support import read_checkpoint
from timm.layers import BatchNormAct2d
from torch import nn

import reid_dist
from reid_dist import UserError
from reid_dist.config.recipes import load_recipe
from reid_dist.config.schema import ModelConfig
from reid_dist.distributed.batch_norm import GroupedSyncBatchNorm, convert_sync_batchnorm
from reid_dist.distributed.context import DistributedContext
from reid_dist.inference.folding import fuse_modules
from reid_dist.models import osnet
from reid_dist.models.model_file import load_model
from reid_dist.models.network import ReidNetwork
from reid_dist.models.probing import create_probe_images
from reid_dist.storage.metrics_log import read_metrics

SIZE = 64, 32


def build_network(backbone, pretrained=False, **model):
    config = ModelConfig(**{"name": "baseline", "backbone": backbone} | model)
    return ReidNetwork(config.architecture, SIZE, pretrained).eval()


def compute_feature_map(reid_network, images):
    return reid_network.branches["residual"][0](reid_network.forward_trunk(images))


def randomize_batch_norm(model):
    """Randomize the parameters and running statistics so that no BatchNorm is close to the identity function."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor, lower_bound in (
                (layer.weight, 0.5),
                (layer.running_var, 0.5),
                (layer.bias, -0.5),
                (layer.running_mean, -0.5),
            ):
                nn.init.uniform_(tensor, lower_bound, lower_bound + 1)
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_staged"),
    [
        ("test_efficientnet", True),
        ("test_convnext", True),
        ("test_nfnet", True),
        ("tf_mobilenetv3_small_minimal_100", True),
        ("regnetx_002", True),
        ("test_vit", False),
        ("test_mambaout", False),
    ],
)
def test_timm_backbone_preserves_features_and_normalization(name, is_staged, tmp_path):
    model = randomize_batch_norm(timm.create_model(name, **({"img_size": SIZE} if "vit" in name else {})))
    torch.save(model.state_dict(), tmp_path / "w.pth")
    reid_network = build_network(name, str(tmp_path / "w.pth"))
    images = create_probe_images(SIZE)
    expected = model.forward_features(images)
    if name == "test_vit":
        expected = expected[:, 1:].mT[..., None]
    elif name == "test_mambaout":
        expected = expected.permute(0, 3, 1, 2)
    assert reid_network.is_staged == is_staged
    for candidate in reid_network, fuse_modules(reid_network):
        torch.testing.assert_close(compute_feature_map(candidate, images), expected, atol=1e-4, rtol=1e-3)
    assert (reid_network.mean / 255).tolist() == pytest.approx(model.pretrained_cfg["mean"])
    assert not any(isinstance(layer, BatchNormAct2d) for layer in fuse_modules(reid_network).modules())


def test_grouped_batch_norm_uses_running_statistics_in_eval_mode():
    batch_norm = torch.nn.BatchNorm2d(3)
    batch_norm.running_mean.fill_(2)
    grouped = GroupedSyncBatchNorm(batch_norm, 8, 4, DistributedContext(torch.device("cpu"))).eval()
    maps = torch.randn(5, 3, 2, 2)
    torch.testing.assert_close(grouped(maps), batch_norm.eval()(maps))
    assert grouped.running_mean.tolist() == [2, 2, 2]


def test_grouped_batch_norm_preserves_timm_fused_activation():
    batch_norm = nn.Sequential(BatchNormAct2d(3, act_layer=nn.PReLU))
    x = torch.randn(8, 3, 4, 2)
    expected = torch.cat([batch_norm(half) for half in x.chunk(2)])
    expected_keys = list(batch_norm.state_dict())
    convert_sync_batchnorm(batch_norm, 8, 4, DistributedContext(torch.device("cpu")))
    torch.testing.assert_close(batch_norm(x), expected)
    assert list(batch_norm.state_dict()) == expected_keys


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            {"backbone": "test_vit"},
            "four stages, which model.backbone test_vit is not: its output is not a feature map",
        ),
        ({"backbone": "test_vit", "name": "gabor_resnet"}, "Set model.name to baseline"),
        ({"backbone": "test_convnext", "channel_attention": "block"}, "block requires a ResNet, not test_convnext"),
        (
            {"backbone": "tf_mobilenetv3_small_minimal_100", "gabor": "stem"},
            "requires a square, undilated, zero-padded nn.Conv2d",
        ),
        ({"backbone": "resnet18", "pooling": "token"}, "no class token"),
        ({"backbone": "custom_code:AlwaysNoisy", "name": "baseline"}, "must not use the RNG in eval mode"),
    ],
)
def test_unsupported_backbone_configuration_is_rejected(model, message):
    with pytest.raises(UserError, match=message):
        build_network(**{"name": "cadnet"} | model).prepare_for_training()


def test_cadnet_supports_custom_sequential_backbone():
    reid_network = build_network(
        "custom_code:create_staged_backbone", name="cadnet", reduction=2, channel_reduction=2, gabor="stem"
    )
    assert reid_network.forward_trunk(create_probe_images(SIZE)).shape == (2, 24, 4, 2)
    assert reid_network.run_probe().shape == (2, 2, 1024)


@pytest.mark.parametrize(
    ("name", "expected_millions"),
    [("osnet_x1_0", 2.2), ("osnet_x0_75", 1.3), ("osnet_x0_5", 0.6), ("osnet_x0_25", 0.2)],
)
def test_osnet_parameter_count_matches_paper(name, expected_millions):
    model = osnet.OSNet(name)
    last_linear_parameter_count = model.channels[-1] * 512
    assert (
        round((sum(p.numel() for p in model.parameters()) + last_linear_parameter_count) / 1e6, 1) == expected_millions
    )
    assert model(torch.zeros(1, 3, 256, 128)).shape[2:] == (16, 8)


@pytest.mark.parametrize(
    ("torchreid_key", "expected_key"),
    [
        ("conv1.bn.weight", "stem.1.weight"),
        ("conv2.2.0.conv.weight", "stage2.0.0.weight"),
        ("pool3.0.bn.bias", "stage3.0.1.bias"),
        ("conv3.1.conv2a.conv2.weight", "stage2.2.streams.0.0.depthwise.weight"),
        ("conv4.0.conv2d.3.conv1.weight", "stage3.1.streams.3.3.pointwise.weight"),
        ("conv2.0.conv2.1.layers.1.bn.weight", "stage1.1.streams.1.1.norm.weight"),
        ("conv2.0.gate.fc2.bias", "stage1.1.gate.2.bias"),
        ("conv4.0.IN.weight", "stage3.1.expand.norm.weight"),
    ],
)
def test_torchreid_osnet_keys_are_remapped(torchreid_key, expected_key):
    assert osnet.remap_checkpoint_key(torchreid_key) == expected_key in osnet.OSNet("osnet_ain_x0_25").state_dict()


def test_ibn_normalizes_half_the_channels_by_instance():
    reid_network = build_network("resnet18_ibn_a")
    x = torch.randn(3, 64, 4, 4) * 3 + 5
    y = reid_network.stage1[0].bn1(x).detach()
    assert y[:, :32].mean((2, 3)).abs().max() < 1e-5
    torch.testing.assert_close(y[:, 32:], x[:, 32:], atol=1e-3, rtol=1e-3)
    assert sum(isinstance(layer, nn.InstanceNorm2d) for layer in reid_network.modules()) == 6


class CodeExecutingScheduler:
    def __reduce__(self):
        return print, ("the file executed code",)


def build_third_party_checkpoints(backbone_state):
    torchreid = {
        f"module.{key}": value for key, value in (backbone_state | {"classifier.weight": torch.zeros(9, 9)}).items()
    }
    training_state = {
        "rank1": np.float32(0.9),
        "scheduler": {"milestones": Counter([20]), "other": CodeExecutingScheduler()},
    }
    fast_reid = {f"backbone.{key}": value for key, value in backbone_state.items()} | {
        "heads.weight": torch.zeros(9, 9)
    }
    return {"torchreid": {"state_dict": torchreid, **training_state}, "fast-reid": {"model": fast_reid, "epoch": 3}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "dropped_key", "stem_pool"),
    [("torchreid", "classifier.weight", "auto"), ("fast-reid", "heads.weight", "ceil")],
)
def test_train_initializes_from_third_party_checkpoint(
    tiny_recipe, tmp_path, caplog, capfd, library, dropped_key, stem_pool
):
    backbone_state = timm.create_model("test_resnet", num_classes=0).state_dict()
    torch.save(build_third_party_checkpoints(backbone_state)[library], path := tmp_path / "model.pth.tar-60")
    for max_steps in 1, 2:
        reid_dist.train(
            tiny_recipe,
            out=tmp_path / "run",
            data={"test": False},
            model={"pretrained": path},
            train={"max_steps": max_steps, "freeze_epochs": 1},
        )
        path.unlink(missing_ok=True)
    trained = load_model(tmp_path / "run").network
    assert torch.equal(trained.stage2[0].conv1.weight, backbone_state["layer2.0.conv1.weight"])
    assert trained.stem[-1].ceil_mode == (stem_pool == "ceil")
    assert load_recipe(tmp_path / "run/config.yaml").model.stem_pool == stem_pool
    assert f"These weights are dropped:\n  {dropped_key}" in caplog.text
    assert "executed code" not in capfd.readouterr().out


@pytest.mark.slow
def test_mismatched_checkpoint_error_names_matching_backbone(tmp_path):
    torch.save(
        build_third_party_checkpoints(timm.create_model("resnet34").state_dict())["fast-reid"], tmp_path / "w.pth"
    )
    with pytest.raises(UserError, match=r"It matches model\.backbone resnet34"):
        build_network("resnet18", str(tmp_path / "w.pth"))


@pytest.mark.slow
def test_loading_never_imports_backbone_named_in_model_file(
    tiny_recipe, data, tmp_path, monkeypatch, run_cli, run_cli_expecting_error
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "untrusted.py").write_text(
        "from custom_code import compute_spread_loss, create_staged_backbone, scale_brightness"
    )
    custom_settings = {
        "model.backbone": "untrusted:create_staged_backbone",
        "model.width": None,
        "augment.extra": "untrusted:scale_brightness",
        "loss.extra.untrusted:compute_spread_loss": 1,
    }
    reid_dist.train(
        tiny_recipe,
        out="run",
        model={"name": "baseline", "pretrained": False},
        train={"max_steps": 1},
        **custom_settings,
    )
    del sys.modules["untrusted"]
    commands = (
        ("evaluate", "--model", "run", "--data", data),
        ("report", "run"),
        ("embed", "--model", "run", "--images", data, "--out", "f.npz"),
    )
    for command in commands:
        assert "pass it as --backbone" in run_cli_expecting_error(*command)
        assert run_cli(*command, "--backbone", "custom_code:create_staged_backbone")[0] == 0
    assert "Augmentation" in (tmp_path / "run/report.html").read_text()
    assert "untrusted" not in sys.modules
    assert "do not match the backbone custom_code:create_irregular_backbone" in run_cli_expecting_error(
        *commands[0], "--backbone", "custom_code:create_irregular_backbone"
    )


def test_extra_losses_are_weighted_logged_and_configurable_from_cli(
    tiny_recipe, tmp_path, run_cli, run_cli_expecting_error
):
    command = "train", "--config", tiny_recipe, "--train.max_steps", 1, "--data.test", "false", "--out"
    assert (
        run_cli(*command, tmp_path / "a", "--loss.extra", "{circle: 1, 'custom_code:compute_spread_loss': 2}")[0] == 0
    )
    assert (
        run_cli(*command, tmp_path / "b", "--loss.extra.circle", 0.5, "--loss.extra.custom_code:compute_spread_loss=2")[
            0
        ]
        == 0
    )
    (metrics,), (halved,) = (read_metrics(tmp_path / name) for name in "ab")
    assert (halved["circle"], halved["custom_code:compute_spread_loss"]) == (
        metrics["circle"] / 2,
        metrics["custom_code:compute_spread_loss"],
    )
    loss_names = "identity", "triplet", "circle", "custom_code:compute_spread_loss"
    assert metrics["loss"] == pytest.approx(sum(metrics[name] for name in loss_names))
    assert "loss.extra:" in run_cli_expecting_error(*command, tmp_path / "a", "--loss.extra.circle", 1)
    assert "must be soft_triplet, circle or module:function" in run_cli_expecting_error(
        *command, tmp_path / "c", "--loss.extra.circel", 1
    )


def test_backbone_is_frozen_for_freeze_epochs_then_uses_backbone_lr_scale(tiny_recipe, tmp_path):
    def train_and_read_weights(step, **train):
        reid_dist.train(
            tiny_recipe,
            out=tmp_path / str(train),
            data={"test": False},
            train={"optimizer": "sgd", "max_steps": step, "freeze_epochs": 0.5} | train,
        )
        tensors = read_checkpoint(tmp_path / str(train), "model")
        return [tensors[f"model/network.{name}.weight"] for name in ("stage2.0.conv1", "stage2.attention.w1")]

    (backbone1, attention1), (backbone2, attention2), (backbone3, attention3) = (
        train_and_read_weights(step, lr=0.1) for step in (1, 2, 3)
    )
    assert torch.equal(backbone1, backbone2)
    assert not torch.equal(attention1, attention2)
    scaled_backbone, scaled_attention = train_and_read_weights(3, lr=0.1, backbone_lr_scale=0.25)
    assert (scaled_backbone - backbone2).norm() / (backbone3 - backbone2).norm() == pytest.approx(0.25, rel=1e-3)
    assert torch.equal(scaled_attention, attention3)
