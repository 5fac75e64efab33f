"""Compares each layer and loss with an independent reference implementation of its equation."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from reid_dist.distributed.batch_norm import GroupedSyncBatchNorm
from reid_dist.distributed.context import DistributedContext
from reid_dist.losses import (
    compute_circle_loss,
    compute_cosface_logits,
    compute_identity_loss,
    compute_soft_triplet_loss,
    compute_triplet_loss,
)
from reid_dist.models.attention import ChannelAttention, SelfAttention, SpectralLinear
from reid_dist.models.gabor import GaborConv2d, compute_gabor_kernels
from reid_dist.models.heads import CosineClassifierHead, EmbeddingHead, LinearClassifierHead


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def converge_power_iteration(module, x):
    for _ in range(300):
        module(x)
    return module.eval()


def compute_normalized_weight(layer):
    weight = layer.weight.detach().double().numpy()
    return weight / np.linalg.svd(weight, compute_uv=False)[0]


def test_spectral_norm_gradient_matches_reference():
    layer = SpectralLinear(7, 5)
    x = torch.randn(3, 7)
    converge_power_iteration(layer, x)(x).square().sum().backward()
    weight = layer.weight.detach().requires_grad_()
    (x @ weight.T / torch.linalg.matrix_norm(weight, 2)).square().sum().backward()
    torch.testing.assert_close(layer.weight.grad, weight.grad, atol=1e-4, rtol=1e-4)


def test_power_iteration_advances_only_in_training():
    layer = SpectralLinear(7, 5).eval()
    nn.init.normal_(layer.weight)
    initial_u = layer.u.clone()
    layer(torch.randn(1, 7))
    assert torch.equal(layer.u, initial_u)
    layer.train()(torch.randn(1, 7))
    assert not torch.equal(layer.u, initial_u)


def test_channel_attention_matches_reference():
    x = torch.randn(2, 12, 4, 3) + 1
    module = converge_power_iteration(ChannelAttention(12, 3), x)
    for image, actual in zip(x.numpy(), module(x).detach(), strict=True):
        z = image.sum((1, 2)) / 12
        n = 1 / (
            1 + np.exp(-compute_normalized_weight(module.w2) @ np.maximum(compute_normalized_weight(module.w1) @ z, 0))
        )
        np.testing.assert_allclose(actual, n[:, None, None] * image, atol=1e-5)


def test_self_attention_matches_reference():
    maps = torch.randn(2, 12, 4, 3)
    module = converge_power_iteration(SelfAttention(12, 3), maps)
    assert torch.equal(module(maps), maps)  # gamma starts at 0
    nn.init.constant_(module.gamma, 0.7)
    f, g, h, v = (compute_normalized_weight(layer) for layer in (module.f, module.g, module.h, module.v))
    for x, y in zip(maps.flatten(2).numpy(), module(maps).flatten(2).detach(), strict=True):
        for j in range(12):
            s = np.array([(f @ x[:, i]) @ (g @ x[:, j]) for i in range(12)])
            alpha = np.exp(s) / np.exp(s).sum()
            o = v @ sum(alpha[i] * h @ x[:, i] for i in range(12))
            np.testing.assert_allclose(y[:, j], 0.7 * o + x[:, j], atol=1e-4)


@pytest.mark.parametrize(("imaginary", "carrier"), [(False, math.cos), (True, math.sin)])
def test_gabor_kernel_matches_reference(imaginary, carrier):
    wavelength, theta, phi, sigma, gamma = parameters = 5.0, 0.6, -1.0, 2.0, 0.5
    kernel = compute_gabor_kernels(torch.tensor(parameters), 7, imaginary)
    for y, x in itertools.product(range(-3, 4), repeat=2):
        u, v = x * math.cos(theta) + y * math.sin(theta), -x * math.sin(theta) + y * math.cos(theta)
        expected = math.exp(-(u**2 + gamma**2 * v**2) / (2 * sigma**2)) * carrier(2 * math.pi * u / wavelength + phi)
        assert kernel[y + 3, x + 3].item() == pytest.approx(expected, abs=1e-6)


@given(st.lists(st.sampled_from([0.0, 1e-30, -1e-3, -2.0, 1.0, 1e3]), min_size=5, max_size=5))
def test_gabor_kernel_is_finite_for_out_of_range_parameters(values):
    parameters = torch.tensor(values, requires_grad=True)
    kernel = compute_gabor_kernels(parameters, 7, False)
    kernel.sum().backward()
    assert kernel.isfinite().all()
    assert parameters.grad.isfinite().all()


def test_gabor_regularizer_sums_range_violations():
    layer = GaborConv2d(nn.Conv2d(1, 2, 7), imaginary=False)
    assert layer.compute_range_violation().sum() == 0
    layer.kernel_parameters.data[:, 0, 0] = torch.tensor([21.0, -0.25, 0.0, 0.0, 2.9])
    assert layer.compute_range_violation().sum().item() == pytest.approx(1 + 0.25 + 0 + 0.5 + 0.9)
    assert layer.compute_max_range_excess() == pytest.approx(0.9 / 1.8)


@pytest.mark.parametrize(("size", "imaginary"), [(7, False), (7, True), (3, False)])
def test_gabor_fit_recovers_gabor_kernels(size, imaginary):
    target = GaborConv2d(nn.Conv2d(2, 4, size), imaginary).compute_effective_weight().detach()
    layer = GaborConv2d(nn.Conv2d(2, 4, size), imaginary)
    layer.fit_kernels(target)
    assert (layer.compute_effective_weight() - target).square().sum() < 0.01 * target.square().sum()
    assert layer.compute_max_range_excess() < 1e-6


def test_embedding_and_classifier_heads_match_reference():
    maps = torch.randn(5, 6, 3, 2)
    dropout_mask = torch.rand(5, 1, 4) > 0.25
    embedding_head = EmbeddingHead(6, 4)
    classifiers = LinearClassifierHead(4, identities=7, count=3, dropout=0.25)
    reduced = maps.numpy().max((2, 3)) @ embedding_head.linear.weight.detach().numpy().T
    features = (reduced - reduced.mean(0)) / np.sqrt(reduced.var(0) + 1e-5)
    np.testing.assert_allclose(embedding_head(maps).detach(), features, atol=1e-4)
    logits = classifiers(embedding_head(maps)[:, None], dropout_mask).detach()
    weights, biases = (p.detach().unflatten(0, (3, 7)).numpy() for p in classifiers.linear.parameters())
    for index in range(3):
        expected = (np.maximum(features, 0) * dropout_mask[:, 0].numpy() / 0.75) @ weights[index].T + biases[index]
        np.testing.assert_allclose(logits[:, 0, index], expected, atol=1e-4)


def test_gem_pooling_without_linear_layer_matches_reference():
    maps = torch.randn(5, 6, 3, 2).relu()
    head = EmbeddingHead(6, None, "gem")
    pooled = np.cbrt((maps.numpy() ** 3).sum((2, 3)) / 6)
    np.testing.assert_allclose(
        head(maps).detach(), (pooled - pooled.mean(0)) / np.sqrt(pooled.var(0) + 1e-5), atol=1e-4
    )
    assert [name for name, _ in head.named_parameters()] == ["bn.weight", "bn.bias"]
    head(zero_maps := torch.zeros(5, 6, 3, 2, requires_grad=True)).square().sum().backward()
    assert zero_maps.grad.isfinite().all()


def test_cosface_logits_use_fp32_under_autocast():
    classifiers = CosineClassifierHead(6, identities=5, count=3)
    labels = torch.tensor([4, 0, 4])
    features = torch.randn(3, 2, 6)
    dropout_mask = torch.rand(3, 2, 6) > 0.3
    with torch.autocast("cpu", torch.bfloat16):
        logits = compute_cosface_logits(classifiers(features, dropout_mask), labels, scale=64, margin=0.35)
    weights = classifiers.linear.weight.detach().numpy().reshape(3, 5, 6)
    for image, branch, classifier, identity in np.ndindex(3, 2, 3, 5):
        x = (features * dropout_mask)[image, branch].numpy()
        w = weights[classifier, identity]
        expected = 64 * (x @ w / math.hypot(*x) / math.hypot(*w) - 0.35 * (identity == labels[image].item()))
        assert logits[image, branch, classifier, identity].item() == pytest.approx(expected, abs=1e-4)


def test_identity_loss_sums_over_branches_and_classifiers():
    logits = torch.randn(6, 2, 4, 5)
    labels = torch.tensor([0, 1, 2, 3, 4, 0])
    expected = sum(
        math.log(sum(map(math.exp, logits[n, b, c].tolist()))) - logits[n, b, c, labels[n]].item()
        for n, b, c in itertools.product(range(6), range(2), range(4))
    )
    assert compute_identity_loss(logits, labels).item() == pytest.approx(expected / 6, rel=1e-5)


def test_triplet_loss_mines_hardest_pairs():
    features = torch.randn(9, 2, 5)
    labels = [0, 0, 0, 1, 1, 1, 2, 2, 2]
    features[:3] += 4  # so that some anchors satisfy the margin and have zero loss
    hinge_losses = []
    for branch, anchor in itertools.product(range(2), range(9)):
        distance = [math.dist(features[anchor, branch], other) for other in features[:, branch]]
        positive = max(d for d, label in zip(distance, labels, strict=True) if label == labels[anchor])
        negative = min(d for d, label in zip(distance, labels, strict=True) if label != labels[anchor])
        hinge_losses.append(max(0, positive - negative + 0.3))
    assert 0 in hinge_losses
    assert compute_triplet_loss(features, torch.tensor(labels), 0.3).item() == pytest.approx(
        sum(hinge_losses) / 9, rel=1e-5
    )


def test_soft_triplet_and_circle_losses_match_reference():
    features = torch.randn(6, 1, 5, dtype=torch.float64)
    labels = [0, 0, 0, 1, 1, 2]
    soft_triplet_losses, circle_losses = [], []
    for anchor, x in enumerate(features[:, 0]):
        positives = [y for other, y in enumerate(features[:, 0]) if labels[other] == labels[anchor] and other != anchor]
        negatives = [y for other, y in enumerate(features[:, 0]) if labels[other] != labels[anchor]]
        distance_difference = max((math.dist(x, y) for y in positives), default=0) - min(
            math.dist(x, y) for y in negatives
        )
        soft_triplet_losses.append(math.log(1 + math.exp(distance_difference)))
        s_p, s_n = ([(x @ y / x.norm() / y.norm()).item() for y in group] for group in (positives, negatives))
        positive = sum(math.exp(-8 * max(1.25 - s, 0) * (s - 0.75)) for s in s_p)
        circle_losses.append(math.log(1 + positive * sum(math.exp(8 * max(s + 0.25, 0) * (s - 0.25)) for s in s_n)))
    assert compute_soft_triplet_loss(features, torch.tensor(labels)).item() == pytest.approx(
        np.mean(soft_triplet_losses), rel=1e-3
    )
    assert compute_circle_loss(features, torch.tensor(labels), gamma=8).item() == pytest.approx(np.mean(circle_losses))


def test_triplet_loss_gradient_is_finite_for_identical_features():
    features = torch.ones(4, 1, 3, requires_grad=True)
    compute_triplet_loss(features, torch.tensor([0, 0, 1, 1]), 0.3).backward()
    assert features.grad.isfinite().all()


@pytest.mark.parametrize(("norm_class", "shape"), [(nn.BatchNorm2d, (12, 3, 4, 2)), (nn.BatchNorm1d, (12, 3))])
def test_grouped_batch_norm_equals_batch_norm_per_group(norm_class, shape):
    x = (torch.randn(shape) + 5).requires_grad_()
    output_gradient = torch.randn(shape)
    reference_norms = [norm_class(3) for _ in range(3)]
    grouped = GroupedSyncBatchNorm(reference_norms[0], 12, 4, DistributedContext(torch.device("cpu")))
    expected = torch.cat([norm(group) for norm, group in zip(reference_norms, x.chunk(3), strict=True)])
    actual = grouped(x)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, x, output_gradient) for y in (actual, expected)), atol=1e-4, rtol=1e-4
    )
    for name in "running_mean", "running_var":
        torch.testing.assert_close(
            getattr(grouped, name), torch.stack([getattr(norm, name) for norm in reference_norms]).mean(0)
        )
