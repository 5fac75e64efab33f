"""Tests that the torch and DALI loaders return the sampled batches, with and without caching."""

import os
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import skip_unless

from reid_dist import RunError, UserError
from reid_dist.config.recipes import load_recipe
from reid_dist.data.datasets import scan
from reid_dist.data.pipeline.batches import iterate_batches
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import is_installed
from reid_dist.training.training_data import load_training_data

CPU = torch.device("cpu")


@pytest.fixture(params=["torch", "dali"])
def loader(request):
    skip_unless(request.param == "torch" or is_installed("nvidia.dali"), "DALI")
    return request.param


def create_sampler(recipe, root, **overrides):
    return load_training_data(load_recipe(recipe, overrides | {"data.root": root}), DistributedContext(CPU)).sampler


def load_batches(sampler, loader, cached=False, device=CPU, step_count=8):
    batches = iterate_batches(sampler, range(1, step_count + 1), DistributedContext(device), loader, cached)
    return torch.stack([batch.images for batch in batches]).cpu()


def compute_max_image_error(actual, expected):
    """Return the maximum over images of the mean absolute pixel error."""
    return (actual.float() - expected.float()).abs().mean((-1, -2, -3)).max().item()


def test_loader_applies_the_sampled_augmentation(tiny_recipe, data, loader):
    sampler = create_sampler(tiny_recipe, data, **{"data.size": [128, 64], "augment.pad": 6})
    batch_spec = sampler.sample_batch(1)
    augmentation = batch_spec.augmentation
    for index, actual in enumerate(load_batches(sampler, loader, step_count=1)[0].numpy()):
        expected = np.asarray(Image.open(sampler.images.paths[batch_spec.indices[index]]), float)
        expected = np.rint(expected @ augmentation.color_matrix[index].T + augmentation.color_offset[index]).clip(
            0, 255
        )
        expected = np.pad(expected[:, ::-1] if augmentation.flip[index] else expected, [(6, 6), (6, 6), (0, 0)])
        expected = expected[6 + augmentation.shift[index, 0] :, 6 + augmentation.shift[index, 1] :][:128, :64]
        (top, left), (height, width) = augmentation.erase_corner[index], augmentation.erase_size[index]
        expected[top : top + height, left : left + width] = 124, 116, 104
        assert np.abs(actual - expected).max() <= 1


@pytest.mark.parametrize("size", [[256, 128], [128, 64], [48, 20], [100, 100]])
def test_dali_and_torch_loaders_return_the_same_batch(tiny_recipe, data, size):
    skip_unless(is_installed("nvidia.dali"), "DALI")
    sampler = create_sampler(tiny_recipe, data, **{"data.size": size})
    assert (
        compute_max_image_error(
            load_batches(sampler, "dali", step_count=2), load_batches(sampler, "torch", step_count=2)
        )
        < 0.5
    )


def test_cached_batches_equal_uncached_batches(tiny_recipe, data, loader):
    sampler = create_sampler(tiny_recipe, data)
    assert torch.equal(load_batches(sampler, loader, cached=True), load_batches(sampler, loader, cached=False))


def test_runs_share_decoded_images_through_the_cache_directory(
    tiny_recipe, dataset_copy, loader, tmp_path, monkeypatch
):
    def load_with_shared_cache():
        sampler = create_sampler(tiny_recipe, dataset_copy, **{"data.cache_dir": tmp_path / "decoded"})
        return load_batches(sampler, loader, cached=True)

    first_batches = load_with_shared_cache()
    assert torch.equal(first_batches, load_batches(create_sampler(tiny_recipe, dataset_copy), loader))
    with monkeypatch.context() as patch:
        patch.delattr(scan.ScannedImages, "read_bytes")
        assert torch.equal(load_with_shared_cache(), first_batches)
    Image.new("RGB", (64, 128), "white").save(min((dataset_copy / "bounding_box_train").iterdir()))
    assert torch.equal(load_with_shared_cache(), load_batches(create_sampler(tiny_recipe, dataset_copy), loader))
    assert not torch.equal(load_with_shared_cache(), first_batches)


def test_cached_images_are_read_once(tiny_recipe, data, loader, monkeypatch):
    sampler = create_sampler(tiny_recipe, data)
    read_indices = []
    original_read = scan.ScannedImages.read_bytes
    monkeypatch.setattr(
        scan.ScannedImages, "read_bytes", lambda self, index: read_indices.append(index) or original_read(self, index)
    )
    load_batches(sampler, loader, cached=True, step_count=20)
    assert sorted(read_indices) == list(range(72))


def save_rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, "JPEG", exif=exif, quality=100, subsampling=0)


SAVE_FUNCTIONS = {
    "rotated": save_rotated,
    "cmyk": lambda image, path: image.convert("CMYK").save(path, "JPEG", quality=100),
    "grayscale": lambda image, path: image.convert("L").save(path, "JPEG", quality=100),
    "alpha": lambda image, path: image.convert("RGBA").save(path, "PNG"),
    "palette": lambda image, path: image.convert("L").convert("P").save(path, "PNG"),
    "16-bit": lambda image, path: Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257).save(path, "PNG"),
    "webp": lambda image, path: image.save(path, "WEBP", lossless=True),
    "bmp": lambda image, path: image.save(path, "BMP"),
    "progressive": lambda image, path: image.save(path, "JPEG", quality=100, progressive=True),
}


@pytest.mark.slow
def test_all_image_encodings_decode_to_the_same_pixels(tiny_recipe, dataset_copy, loader):
    paths = sorted((dataset_copy / "bounding_box_train").iterdir())
    grayscale_images = [ImageOps.grayscale(Image.open(path)).convert("RGB") for path in paths]
    for image, path in zip(grayscale_images, paths, strict=True):
        image.save(path, "PNG")
    expected = load_batches(create_sampler(tiny_recipe, dataset_copy), "torch")
    for image, path, save_image in zip(grayscale_images, paths, list(SAVE_FUNCTIONS.values()) * 8, strict=True):
        save_image(image, path)
    assert compute_max_image_error(load_batches(create_sampler(tiny_recipe, dataset_copy), loader), expected) < 0.5


def test_modified_image_invalidates_the_caches(tiny_recipe, dataset_copy, loader, monkeypatch):
    monkeypatch.setattr(scan, "_MIN_FILE_AGE_NS", 0)
    old_sampler = create_sampler(tiny_recipe, dataset_copy)
    path = dataset_copy / old_sampler.images.paths[old_sampler.sample_batch(1).indices[0]]
    old_stat = path.stat()
    old_batches = load_batches(old_sampler, loader, cached=True)
    Image.new("RGB", (64, 128), "white").save(path)
    os.truncate(path, old_stat.st_size)  # restore the file size and modification time
    os.utime(path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))

    new_sampler = create_sampler(tiny_recipe, dataset_copy)
    assert new_sampler.images.compute_fingerprint() != old_sampler.images.compute_fingerprint()
    assert not torch.equal(load_batches(new_sampler, loader, cached=True)[0, 0], old_batches[0, 0])
    with pytest.raises(RunError, match=f"{path.name} has changed"):
        load_batches(old_sampler, loader)
    path.write_bytes(b"x" * old_stat.st_size)
    for _ in range(2):
        with pytest.raises(UserError, match=path.name):
            create_sampler(tiny_recipe, dataset_copy)


def test_second_scan_decodes_nothing(tiny_recipe, dataset_copy, monkeypatch):
    monkeypatch.setattr(scan, "_MIN_FILE_AGE_NS", 0)
    expected = create_sampler(tiny_recipe, dataset_copy).images.compute_fingerprint()
    monkeypatch.delattr(scan, "open_image")
    assert create_sampler(tiny_recipe, dataset_copy).images.compute_fingerprint() == expected


def test_dali_gpu_pipelines_serialize():
    skip_unless(is_installed("nvidia.dali"), "DALI")
    from reid_dist.data.pipeline.dali_loader import build_augment_pipeline, build_decode_pipeline

    assert b"mixed" in build_decode_pipeline(64, (256, 128), torch.device("cuda")).serialize()
    assert b"gpu" in build_augment_pipeline(64, (256, 128), torch.device("cuda")).serialize()


@pytest.mark.gpu
@pytest.mark.parametrize("cached", [False, True])
def test_loaders_on_the_gpu_match_the_cpu(tiny_recipe, data, loader, cached):
    sampler = create_sampler(tiny_recipe, data, **{"data.size": [256, 128]})
    gpu_batches = load_batches(sampler, loader, cached, torch.device("cuda", 0), step_count=30)
    assert (gpu_batches.float() - load_batches(sampler, "torch", step_count=30)).abs().mean((2, 3, 4)).mean(1).max() < 1


@pytest.mark.gpu
def test_batches_are_not_overwritten_while_the_gpu_is_busy(tiny_recipe, data, loader):
    sampler = create_sampler(tiny_recipe, data)
    gpu = torch.device("cuda", 0)
    expected = load_batches(sampler, loader, True, gpu, step_count=30)
    copies = []
    with closing(iterate_batches(sampler, range(1, 31), DistributedContext(gpu), loader, True)) as batches:
        for batch in batches:
            torch.cuda._sleep(20_000_000)
            copies.append(batch.images.clone())
    assert torch.equal(torch.stack(copies).cpu(), expected)
