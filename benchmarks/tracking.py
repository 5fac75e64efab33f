"""Measures per-frame embedding latency against boxmot, and search latency on a large gallery."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import reid_dist
from benchmarks.harness import BenchmarkRun, get_device, measure_call_rate
from benchmarks.inference import save_untrained_model
from benchmarks.retrieval import create_clustered_features
from reid_dist.config.recipes import load_recipe
from reid_dist.errors import is_installed

# The layers of boxmot's and torchreid's OSNets.
OSNET_SETTINGS = {"model.name": "baseline", "model.pooling": "avg", "model.width": 512}
OSNETS = "osnet_x0_25", "osnet_x1_0"
GALLERY_SIZE = 1_000_000


def benchmark_tracking(benchmark: BenchmarkRun) -> None:
    """Measure milliseconds per call. Weights are random, since they do not affect speed."""
    seconds = benchmark.seconds / 3
    for count in 1, 16, 64:
        case = f"a frame with {count} boxes"
        for name in (*OSNETS, "tracker"):
            benchmark.measure_case(
                f"{case}, {name}: ours", "ms", measure_embed_milliseconds, name, count, seconds, False
            )
            if is_installed("onnxruntime"):
                benchmark.measure_case(
                    f"{case}, {name}: ours as ONNX", "ms", measure_embed_milliseconds, name, count, seconds, True
                )
            if name in OSNETS and is_installed("boxmot"):
                benchmark.measure_case(
                    f"{case}, {name}: boxmot", "ms", measure_boxmot_milliseconds, name, count, seconds
                )
    for queries in 1, 16, 64:
        case = f"search {GALLERY_SIZE:,} features for {queries} queries, over one matrix product"
        benchmark.measure_case(case, "x", measure_search_ratio, queries, seconds)


def measure_embed_milliseconds(name: str, count: int, seconds: float, exported: bool) -> float:
    recipe = load_recipe(None, OSNET_SETTINGS | {"model.backbone": name}) if name in OSNETS else load_recipe(name)
    with tempfile.TemporaryDirectory() as directory:
        file = save_untrained_model(recipe, directory)
        model = reid_dist.load(reid_dist.export(file, f"{directory}/model.onnx")["out"] if exported else file)
    return _measure_frame_milliseconds(lambda frame, boxes: model.embed(frame, boxes, color="BGR"), count, seconds)


def measure_boxmot_milliseconds(name: str, count: int, seconds: float) -> float:
    from boxmot.reid.core.registry import ReIDModelRegistry
    from boxmot.reid.core.runtime import ReID

    with tempfile.TemporaryDirectory() as directory:  # given no weights, it would download some
        file = f"{directory}/{name}_market1501.pt"
        torch.save(ReIDModelRegistry.build_model(name, file, num_classes=751, pretrained=False).state_dict(), file)
        backend = ReID(file, device=get_device()).model
    return _measure_frame_milliseconds(lambda frame, boxes: backend.get_features(boxes, frame), count, seconds)


def measure_search_ratio(queries: int, seconds: float) -> float:
    with tempfile.TemporaryDirectory() as directory:
        gallery = reid_dist.Gallery(reid_dist.load(save_untrained_model(load_recipe("tracker"), directory)))
    query, stored = create_clustered_features((queries, GALLERY_SIZE, gallery.model.dimensions))
    gallery.add_features(stored.vectors)
    del stored
    products = (lambda: query.vectors @ gallery.features.T, lambda: gallery.features @ query.vectors.T)
    fastest = max(measure_call_rate(product, seconds) for product in products)
    return fastest / measure_call_rate(lambda: gallery.search_features(query.vectors), seconds)


def _measure_frame_milliseconds(embed: Callable[[Any, Any], object], count: int, seconds: float) -> float:
    """Return the milliseconds to embed `count` boxes of 100 to 400 pixels in height from a 1080p frame."""
    rng = np.random.default_rng(0)
    frame = rng.integers(256, size=(1080, 1920, 3), dtype=np.uint8)
    corners = rng.uniform(0, [1700, 680], (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(100, 400, (count, 1)) * [0.4, 1]])
    return 1000 / measure_call_rate(lambda: embed(frame, boxes), seconds)
