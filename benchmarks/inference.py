"""Measures embedding from image files against torchreid's feature extractor and onnxruntime."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import reid_dist
from benchmarks.baselines import TORCHREID_SETTINGS
from benchmarks.harness import BenchmarkRun, get_device, measure_call_rate
from reid_dist.config.recipes import load_recipe
from reid_dist.config.schema import Recipe
from reid_dist.data.datasets.layouts import read_dataset_index
from reid_dist.data.datasets.scan import scan_images
from reid_dist.data.datasets.splits import get_training_images
from reid_dist.data.images import read_image, resize_to_array
from reid_dist.errors import is_installed
from reid_dist.inference.embedder import Embedder
from reid_dist.models.model_file import TrainedModel, save_model
from reid_dist.models.network import ReidNetwork


def benchmark_inference(benchmark: BenchmarkRun) -> None:
    """Measure images per second from files to features. Weights are random, since they do not affect speed."""
    paths = get_training_images(read_dataset_index(benchmark.data)).paths[:256].tolist()
    recipes = {name: load_recipe(name) for name in benchmark.recipes} | {
        "ResNet-50": load_recipe(None, TORCHREID_SETTINGS)
    }
    for batch in paths[:1], paths:
        case, arguments = f"embed {len(batch)} at a time", (batch, benchmark.seconds / 3)
        for name, recipe in recipes.items():
            benchmark.measure_case(f"{case}, {name}: ours", "images/s", measure_embed_speed, recipe, *arguments)
        if is_installed("torchreid"):
            benchmark.measure_case(f"{case}, ResNet-50: torchreid", "images/s", measure_torchreid_speed, *arguments)
        if is_installed("onnxruntime"):
            benchmark.measure_case(
                f"{case}, ResNet-50: ONNX on the CPU", "images/s", measure_onnx_speed, recipes["ResNet-50"], *arguments
            )
    for source in "files", "decoded ahead":
        host_arguments = (
            load_recipe(benchmark.recipes[0], {"data.root": benchmark.data}),
            source != "files",
            benchmark.seconds / 3,
        )
        benchmark.measure_case(f"embed with no network, from {source}", "images/s", measure_host_speed, *host_arguments)


def save_untrained_model(recipe: Recipe, directory: str | Path) -> Path:
    """Save a randomly initialized model in `directory` and return its path."""
    save_model(
        path := Path(directory, "model.safetensors"),
        TrainedModel(ReidNetwork(recipe.model.architecture, recipe.data.size), recipe.data.size),
    )
    return path


def measure_embed_speed(recipe: Recipe, paths: list[str], seconds: float) -> float:
    with tempfile.TemporaryDirectory() as directory:
        return _measure_image_rate(reid_dist.load(save_untrained_model(recipe, directory)).embed, paths, seconds)


def measure_host_speed(recipe: Recipe, decoded_ahead: bool, seconds: float) -> float:
    """Return the images per second that the host decodes and batches, with the network replaced by a constant."""
    train_images = get_training_images(read_dataset_index(recipe.data.root or ""))
    (images,) = scan_images({"train": train_images.select_rows(np.arange(len(train_images))[:4096])}).values()
    size = recipe.data.size
    decoded = {
        digest: images.decode_pixels(i, size) for i, digest in enumerate(images.digests.tolist()) if decoded_ahead
    }
    embedder = Embedder(
        TrainedModel(ReidNetwork(recipe.model.architecture, recipe.data.size), size), get_device(), decoded=decoded
    )
    embedder._embed_batch = lambda pixels: torch.ones(len(pixels), embedder.dimensions)  # type: ignore[method-assign]
    return len(images) * measure_call_rate(lambda: embedder.embed(images), seconds, warmup_calls=1)


def measure_torchreid_speed(paths: list[str], seconds: float) -> float:
    import torchreid

    with tempfile.TemporaryDirectory() as directory:  # given no weights, it would download some
        torch.save(
            torchreid.models.build_model("resnet50_fc512", 1, pretrained=False).state_dict(), f"{directory}/w.pth"
        )
        extractor = torchreid.utils.FeatureExtractor(
            "resnet50_fc512", f"{directory}/w.pth", device=get_device().type, verbose=False
        )
    return _measure_image_rate(lambda batch: extractor(batch).cpu(), paths, seconds)


def measure_onnx_speed(recipe: Recipe, paths: list[str], seconds: float) -> float:
    with tempfile.TemporaryDirectory() as directory:
        reid_dist.export(save_untrained_model(recipe, directory), f"{directory}/model.onnx")
        import onnxruntime

        session = onnxruntime.InferenceSession(f"{directory}/model.onnx", providers=["CPUExecutionProvider"])

    def embed_paths(batch: list[str]) -> Any:
        return session.run(
            None, {"images": np.stack([resize_to_array(read_image(path), recipe.data.size) for path in batch])}
        )

    return _measure_image_rate(embed_paths, paths, seconds)


def _measure_image_rate(embed: Callable[[list[str]], object], paths: list[str], seconds: float) -> float:
    return len(paths) * measure_call_rate(lambda: embed(paths), seconds, warmup_calls=1)
