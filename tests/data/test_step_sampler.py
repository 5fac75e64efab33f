"""Tests the sampling of batches, augmentation parameters and held-out identities."""

import itertools
from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reid_dist.config.recipes import load_recipe
from reid_dist.config.schema import AugmentConfig
from reid_dist.data.datasets.layouts import read_dataset_index
from reid_dist.data.datasets.scan import scan_images
from reid_dist.data.datasets.splits import Splitter
from reid_dist.data.pipeline.augmentation import compute_color_transform, sample_augmentation
from reid_dist.data.pipeline.sampling import sample_epoch_batches
from reid_dist.data.pipeline.step_sampler import StepSampler


@pytest.fixture(scope="module")
def images(data):
    return scan_images(read_dataset_index(data).splits)["train"]


def list_arrays(batch_spec):
    return [batch_spec.indices, batch_spec.dropout_mask, *astuple(batch_spec.augmentation)]


@given(st.lists(st.sampled_from([1, 2, 3, 5, 9, 200]), min_size=2, max_size=30), st.integers(2, 5), st.data())
def test_batches_contain_p_identities_with_k_images(image_counts, images_per_identity, data):
    identities_per_batch = data.draw(st.integers(2, len(image_counts)))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    labels = rng.permutation(np.repeat(np.arange(len(image_counts)), image_counts))
    batches = sample_epoch_batches(
        labels,
        max(1, len(labels) // (identities_per_batch * images_per_identity)),
        identities_per_batch,
        images_per_identity,
        rng,
    )
    for batch in batches:
        assert len(set(labels[batch])) == identities_per_batch
        for group in batch.reshape(identities_per_batch, images_per_identity):
            (identity,) = set(labels[group])
            assert len(set(group)) == min(images_per_identity, image_counts[identity])
    sample_counts = np.bincount(batches.ravel(), minlength=len(labels))
    assert all(np.ptp(sample_counts[labels == identity]) <= 1 for identity in range(len(image_counts)))


def test_identities_appear_in_proportion_to_their_images():
    image_counts = np.array([2, 6, 10, 14] * 10)
    labels = np.repeat(np.arange(40), image_counts)
    epochs = [sample_epoch_batches(labels, 20, 4, 4, np.random.default_rng(seed)) for seed in range(300)]
    assert np.bincount(labels[np.concatenate(epochs)].ravel()) / 300 == pytest.approx(image_counts, abs=0.4)


def test_batch_depends_only_on_seed_and_step(tiny_recipe, images):
    sequential_sampler = StepSampler(load_recipe(tiny_recipe), images, 32)
    new_sampler = StepSampler(load_recipe(tiny_recipe), images, 32)
    reseeded_sampler = StepSampler(load_recipe(tiny_recipe, {"seed": 1}), images, 32)
    expected = [sequential_sampler.sample_batch(step) for step in range(1, 11)][-1]
    for expected_array, actual_array in zip(
        list_arrays(expected), list_arrays(new_sampler.sample_batch(10)), strict=True
    ):
        np.testing.assert_array_equal(expected_array, actual_array)
    for other_spec in reseeded_sampler.sample_batch(10), sequential_sampler.sample_batch(6):
        assert not any(
            np.array_equal(expected_array, actual_array)
            for expected_array, actual_array in zip(list_arrays(expected), list_arrays(other_spec), strict=True)
        )


@pytest.mark.parametrize("world_size", [2, 4, 16])
def test_rank_slices_concatenate_to_the_global_batch(tiny_recipe, images, world_size):
    sampler = StepSampler(load_recipe(tiny_recipe), images, 32)
    rank_batch_size = 16 // world_size
    rank_arrays = [
        list_arrays(sampler.sample_batch(3, slice(start, start + rank_batch_size)))
        for start in range(0, 16, rank_batch_size)
    ]
    for global_array, *rank_slices in zip(list_arrays(sampler.sample_batch(3)), *rank_arrays, strict=True):
        np.testing.assert_array_equal(global_array, np.concatenate(rank_slices))


def test_dropout_mask_keeps_the_configured_fraction(tiny_recipe, images):
    sampler = StepSampler(load_recipe(tiny_recipe, {"model.dropout": 0.2}), images, 1024)
    assert sampler.sample_batch(1).dropout_mask.mean() == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_color_matrix_equals_the_distortions_in_any_order(order):
    image = np.random.default_rng(0).uniform(0, 255, (50, 3))

    def compute_luminance(pixels):
        return 0.299 * pixels[:, :1] + 0.587 * pixels[:, 1:2] + 0.114 * pixels[:, 2:]

    distortions = [
        lambda pixels: 1.3 * pixels,
        lambda pixels: 0.7 * pixels + 0.3 * compute_luminance(pixels).mean(),
        lambda pixels: 1.2 * pixels - 0.2 * compute_luminance(pixels),
    ]
    expected = image
    for index in order:
        expected = distortions[index](expected)
    matrix, offset = compute_color_transform(
        np.array([[1.3, 0.7, 1.2]]), np.zeros((1, 3)), compute_luminance(image).mean(0)
    )
    np.testing.assert_allclose(image @ matrix[0].T + offset, expected)


def test_first_lighting_component_offsets_all_channels_in_one_direction():
    _, offset = compute_color_transform(np.ones((1, 3)), np.array([[1.0, 0, 0]]), np.zeros(1))
    assert offset[0] == pytest.approx(255 * 0.2175 * np.array([-0.5675, -0.5808, -0.5836]))


def test_augmentation_has_the_configured_statistics():
    augmentation = sample_augmentation(AugmentConfig(pad=10), (256, 128), np.zeros(20000), np.random.default_rng(0))
    boxes = augmentation.erase_size[augmentation.erase_size.any(1)]
    area = boxes.prod(1) / (256 * 128)
    aspect = boxes[:, 0] / boxes[:, 1]
    assert (augmentation.flip.mean(), len(boxes) / 20000) == pytest.approx((0.5, 0.5), abs=0.01)
    assert (area.min(), area.max()) == pytest.approx((0.02, 0.4), abs=0.005)
    assert (aspect.min(), aspect.max()) == pytest.approx((0.3, 3.3), rel=0.04)
    assert augmentation.erase_corner.min() == 0
    assert (augmentation.erase_corner + augmentation.erase_size).max(0).tolist() == [256, 128]
    assert (augmentation.shift.min(), augmentation.shift.max()) == (-10, 10)


def test_held_out_identities_are_excluded_from_the_training_set(images):
    train, test_splits = Splitter(seed=0).create_holdout_splits(images, 0.25)
    query, gallery = test_splits["query"], test_splits["gallery"]
    assert (len(train), len(query), len(gallery)) == (9 * 6, 3 * 3, 3 * 6)
    assert not set(train.identities) & set(gallery.identities)
