"""Tests the structure, gradients, compilation and initialization of `ReidNetwork` and `ModelWithLoss`."""

import os

import pytest
import timm
import torch
from support import TINY, compute_relative_error
from torch import nn
from torch._subclasses import FakeTensorMode

from reid_dist import UserError
from reid_dist.config.recipes import load_recipe
from reid_dist.config.schema import ModelConfig, TrainConfig
from reid_dist.distributed.context import DistributedContext
from reid_dist.inference.folding import fuse_modules
from reid_dist.models.attention import ChannelAttention, SelfAttention, SpectralLinear
from reid_dist.models.gabor import GaborConv2d
from reid_dist.models.network import ReidNetwork
from reid_dist.training.model_with_loss import ModelWithLoss
from reid_dist.training.optimizer import create_optimizer

# Model settings, and the expected ChannelAttention, SelfAttention, GaborConv2d and branch counts with a ResNet-18.
VARIANTS = {
    "baseline": ({"name": "resnet", "classifiers": 1}, (0, 0, 0, 1)),
    "four classifiers": ({"name": "resnet"}, (0, 0, 0, 1)),
    "SCAN without self attention": ({"channel_attention": "block", "branches": "residual"}, (8, 0, 0, 1)),
    "SCAN without channel attention": ({"channel_attention": "none", "branches": "attentive"}, (0, 1, 0, 1)),
    "SCAN": ({"channel_attention": "block", "branches": "attentive"}, (8, 1, 0, 1)),
    "residual branch": ({"branches": "residual"}, (4, 0, 0, 1)),
    "attentive branch": ({"branches": "attentive"}, (4, 1, 0, 1)),
    "CadNet": ({}, (5, 1, 0, 2)),
    "CadNet with a Gabor stem": ({"gabor": "stem"}, (5, 1, 1, 2)),
    "GeM": ({"pooling": "gem"}, (5, 1, 0, 2)),
    "Gabor-ResNet": ({"name": "gabor_resnet"}, (0, 0, 1, 1)),
    "Gabor stage 1": ({"name": "gabor_resnet", "gabor": "stage1", "gabor_part": "imaginary"}, (0, 0, 5, 1)),
}


def build_baseline(backbone, pretrained=False):
    return ReidNetwork(ModelConfig("baseline", backbone).architecture, (64, 32), pretrained)


def count_modules(network, module_type):
    return sum(isinstance(module, module_type) for module in network.modules())


def build_model_and_batch(model, cosine_scale=0):
    settings = {key: value for key, value in TINY.items() if key.removeprefix("model.") not in model}
    recipe = load_recipe(None, settings | {"model": model, "loss.cosine_scale": cosine_scale})
    model_with_loss = ModelWithLoss(recipe, 4, DistributedContext(torch.device("cpu")))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model_with_loss.named_parameters():
        if name.endswith(("bn2.weight", "bn3.weight", "gamma")):  # zero-initialized, which zeroes upstream gradients
            nn.init.uniform_(parameter, 0.5, 1, generator)
    images = torch.randint(256, (16, 32, 16, 3), dtype=torch.uint8, generator=generator)
    network = model_with_loss.network
    dropout_mask = torch.rand(16, len(network.branches), network.width, generator=generator) > 0.5
    return model_with_loss, (images, torch.arange(16) // 4, dropout_mask)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_has_expected_modules_nonzero_gradients_and_equal_fused_output(variant):
    model, expected_counts = VARIANTS[variant]
    model_with_loss, batch = build_model_and_batch(model | {"backbone": "resnet18"})
    network = model_with_loss.network
    module_types = ChannelAttention, SelfAttention, GaborConv2d
    assert (
        *(count_modules(network, module_type) for module_type in module_types),
        len(network.branches),
    ) == expected_counts
    model_with_loss(*batch)[0].backward()
    assert [name for name, parameter in model_with_loss.named_parameters() if not parameter.grad.any()] == []

    fused = fuse_modules(network)
    assert count_modules(fused, nn.BatchNorm1d | nn.BatchNorm2d | SpectralLinear | GaborConv2d) == 0
    torch.testing.assert_close(fused(batch[0]), network.eval()(batch[0]), atol=1e-4, rtol=1e-4)


def test_feature_map_shapes_match_paper():
    network = ReidNetwork(ModelConfig().architecture, (64, 32)).eval()
    with torch.no_grad():
        stage3 = network.stage3(network.stage2(network.stage1(network.stem(torch.empty(2, 3, 256, 128)))))
        assert stage3.shape == (2, 1024, 16, 8)
        assert network.branches["residual"].stage4(stage3).shape == (2, 2048, 16, 8)
        assert network.branches["attentive"].attention.f.out_features == 64
        assert network(torch.empty(2, 256, 128, 3)).shape == (2, 2, 1024)


@pytest.mark.parametrize("name", ["resnet18d", "resnetblur18", "seresnet18", "resnext50_32x4d"])
def test_last_stage_has_stride_1_in_other_resnets(name):
    with torch.device("meta"):
        network = build_baseline(name)
        assert network.branches.residual.stage4(network.forward_trunk(torch.empty(2, 3, 64, 32))).shape[2:] == (4, 2)


@pytest.mark.parametrize(
    ("model", "precision", "scale"),
    [({}, "fp32", 0), ({"name": "gabor_resnet"}, "fp32", 0), ({"gabor": "stem"}, "bf16", 0), ({}, "bf16", 64)],
)
@pytest.mark.slow
def test_model_and_loss_compile_as_one_graph(model, precision, scale):
    eager, batch = build_model_and_batch(model, scale)
    compiled, _ = build_model_and_batch(model, scale)
    eager.precision = compiled.precision = precision
    torch.compiler.reset()
    compiled.compile(fullgraph=True, backend="aot_eager")
    for model_with_loss in eager, compiled:
        model_with_loss(*batch)[0].backward()
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
    actual, expected = ([parameter.grad for parameter in module.parameters()] for module in (compiled, eager))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_compiled_gradients_match_eager_in_bf16():
    """Uses Inductor, which keeps fp32 between fused operations and so rounds differently."""
    gradients = {}
    for mode in "fp32", "bf16", "compiled":
        model_with_loss, batch = build_model_and_batch({"gabor": "stem"})
        model_with_loss.precision = "fp32" if mode == "fp32" else "bf16"
        if mode == "compiled":
            torch.compiler.reset()
            model_with_loss.compile(fullgraph=True, dynamic=False)
        model_with_loss(*batch)[0].backward()
        gradients[mode] = {name: parameter.grad for name, parameter in model_with_loss.named_parameters()}
    rounding_error = compute_relative_error(gradients["bf16"], gradients["fp32"])
    assert compute_relative_error(gradients["compiled"], gradients["bf16"]) < 1.5 * rounding_error


@pytest.mark.parametrize(("model", "scale"), [({"gabor": "stem"}, 0), ({"pooling": "gem", "width": None}, 64)])
def test_backward_avoids_reductions_that_select_by_equality(model, scale):
    """Their backward divides by the number of inputs equal to the output, which can be 0 when compiled in bf16."""
    model_with_loss, batch = build_model_and_batch(model, scale)
    with torch.profiler.profile(record_shapes=False) as profile:
        model_with_loss(*batch)[0].backward()
    event_names = {event.name for event in profile.events()}
    assert {"MaxBackward0", "MinBackward0"} <= event_names  # from the triplet loss; these select by index
    assert not event_names & {"AmaxBackward0", "AminBackward0", "MedianBackward0", "MaxBackward1", "MinBackward1"}


@pytest.mark.parametrize("weight", [0, 2.5])
def test_triplet_weight_scales_only_triplet_loss(weight):
    _, batch = build_model_and_batch({})

    def compute_losses(triplet_weight):
        recipe = load_recipe(None, TINY | {"loss.triplet_weight": triplet_weight})
        return ModelWithLoss(recipe, 4, DistributedContext(torch.device("cpu")))(*batch)[1].tolist()

    unweighted = compute_losses(1)
    weighted = compute_losses(weight)
    assert unweighted[2] > 0
    assert weighted == pytest.approx([unweighted[1] + weight * unweighted[2], unweighted[1], weight * unweighted[2], 0])


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0, 64])
def test_forward_and_backward_never_read_tensor_values(scale):
    """Fake tensors have no values, so any operation that would synchronize with a GPU raises."""
    model_with_loss, batch = build_model_and_batch({"gabor": "stem"}, scale)
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss, losses = model_with_loss(*batch)
        loss.backward()
    assert losses.shape == (4,)


def test_only_gabor_parameters_are_excluded_from_weight_decay():
    model_with_loss, _ = build_model_and_batch({"name": "gabor_resnet"})
    weight_decays = {
        parameter: group["weight_decay"]
        for group in create_optimizer(model_with_loss, TrainConfig()).param_groups
        for parameter in group["params"]
    }
    assert all(
        weight_decays[parameter] == (0 if name.endswith("kernel_parameters") else 5e-4)
        for name, parameter in model_with_loss.named_parameters()
    )


@pytest.mark.parametrize("suffix", ["pth", "safetensors"])
def test_pretrained_weights_load_into_both_branches(weights, tmp_path, suffix):
    state = timm.models.load_state_dict(str(weights))
    torch.save({key: value for key, value in state.items() if "num_batches" not in key}, tmp_path / "w.pth")
    weights_path = tmp_path / "w.pth" if suffix == "pth" else weights
    network = ReidNetwork(load_recipe(None, TINY).model.architecture, (64, 32), str(weights_path))
    for branch in network.branches.values():
        assert torch.equal(branch.stage4[0].conv1.weight, state["layer4.0.conv1.weight"])


@pytest.mark.slow
def test_invalid_weight_files_are_rejected(weights, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save({"conv1.weight": Payload()}, tmp_path / "code.pth")
    with pytest.raises(UserError, match="contains only tensors"):
        build_baseline("resnet18", str(tmp_path / "code.pth"))
    assert not (tmp_path / "executed").exists()
    with pytest.raises(UserError, match="does not contain resnet18 weights"):
        build_baseline("resnet18", str(weights))
    with pytest.raises(UserError, match="there is no file"):
        build_baseline("resnet18", str(tmp_path / "missing.pth"))


@pytest.mark.parametrize(
    "name",
    [
        "resnet5O",
        "no_such_module:build",
        "os:no_such_function",
        "os:getcwd",
        "resnet50.nonsense",
        "hf-hub:someone/resnet50",
        "",
    ],
)
def test_unknown_backbones_are_rejected(name):
    with pytest.raises(UserError, match=r"model\.backbone"):
        build_baseline(name)
