"""Measures scoring, re-ranking, search and clustering on random features, against torchreid if it is installed."""

import tempfile
from typing import Any

import numpy as np
import torch

import reid_dist
from benchmarks.harness import BenchmarkRun, get_device, measure_seconds
from benchmarks.inference import save_untrained_model
from reid_dist.config.recipes import load_recipe
from reid_dist.data.datasets.dataset_index import NO_FRAME
from reid_dist.data.datasets.matches import Matches
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import is_installed
from reid_dist.inference.gallery import Gallery
from reid_dist.retrieval.clustering import cluster_images
from reid_dist.retrieval.features import Features
from reid_dist.retrieval.metrics import rank_rows, summarize_ranks
from reid_dist.retrieval.scores import EvaluationOptions, rank_gallery

Shape = tuple[int, int, int]  # queries, gallery images, dimensions
MARKET, ODD_SHAPE, MSMT17, MILLION = (3368, 15913, 2048), (777, 9001, 384), (11659, 82161, 128), (1000, 1_000_000, 128)


def benchmark_retrieval(benchmark: BenchmarkRun) -> None:
    """Measure seconds per task. Peak memory includes the features and the imported libraries."""
    for shape in MARKET, ODD_SHAPE:
        for task in "ranking from distances", "features to scores", "re-ranking":
            benchmark.measure_case(f"{task}, {_format_shape(shape)}: ours", "s", measure_scoring_seconds, task, shape)
            if is_installed("torchreid"):
                benchmark.measure_case(
                    f"{task}, {_format_shape(shape)}: torchreid", "s", measure_torchreid_seconds, task, shape
                )
    benchmark.measure_case(
        f"re-ranking, {_format_shape(MSMT17)}: ours", "s", measure_scoring_seconds, "re-ranking", MSMT17
    )
    benchmark.measure_case(
        f"only making the features, {_format_shape(MILLION)}", "s", measure_scoring_seconds, "nothing", MILLION
    )
    benchmark.measure_case(
        f"features to scores, {_format_shape(MILLION)}: ours",
        "s",
        measure_scoring_seconds,
        "features to scores",
        MILLION,
    )
    for images in 1000, 200_000:
        benchmark.measure_case(
            f"search a file of {images:,} features, loading included", "s", measure_search_seconds, images
        )
    for images in 20_000, 200_000:
        benchmark.measure_case(f"clustering, {images:,} x 512", "s", measure_clustering_seconds, images)


def _format_shape(shape: Shape) -> str:
    return "{:,} x {:,} x {}".format(*shape)


def create_clustered_features(shape: Shape) -> tuple[Features, Features]:
    """Return query and gallery features with about 20 gallery images per identity and a realistic mAP."""
    queries, images, dimensions = shape
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((images // 20, dimensions), np.float32) * (4.5 / dimensions**0.5) ** 0.5

    def sample_features(count: int) -> Features:
        identities = rng.integers(len(centers), size=count)
        vectors = rng.standard_normal((count, dimensions), np.float32)
        for start in range(0, count, 1000):
            block = vectors[start : start + 1000]
            block += centers[identities[start : start + 1000]]
            block /= np.linalg.norm(block, axis=1, keepdims=True)
        return Features(vectors, identities, rng.integers(6, size=count))

    return sample_features(queries), sample_features(images)


def measure_scoring_seconds(task: str, shape: Shape) -> float:
    query, gallery = create_clustered_features(shape)
    if task == "nothing":
        return 0.0
    if task == "ranking from distances":
        distances = 1 - query.vectors @ gallery.vectors.T
        rows = ((index, -row) for index, row in enumerate(distances))
        return measure_seconds(lambda: print(summarize_ranks(rank_rows(rows, Matches(query, gallery)), shape[0])))
    return measure_seconds(
        lambda: print(
            rank_gallery(
                query, gallery, DistributedContext(get_device()), EvaluationOptions(task == "re-ranking")
            ).scores
        )
    )


def measure_clustering_seconds(images: int) -> float:
    """Time the clustering of a round without tracks, which is its largest case."""
    features = create_clustered_features((1, images, 512))[1]
    labels = np.arange(images), features.cameras, np.full(images, NO_FRAME)
    context = DistributedContext(get_device())
    return measure_seconds(lambda: print(cluster_images(features.vectors, *labels, context)[0].max() + 1, "clusters"))


def measure_torchreid_seconds(task: str, shape: Shape) -> float:
    from torchreid import metrics, utils

    assert metrics.rank.IS_CYTHON_AVAI, "build torchreid's Cython, or the comparison is unfair to it"
    query, gallery = create_clustered_features(shape)

    def compute_distances(a: Features, b: Features) -> Any:
        return metrics.compute_distance_matrix(torch.from_numpy(a.vectors), torch.from_numpy(b.vectors)).numpy()

    def print_scores(matrix: Any) -> None:
        labels = query.identities, gallery.identities, query.cameras, gallery.cameras
        print("mAP", 100 * metrics.evaluate_rank(matrix, *labels)[1])

    if task == "ranking from distances":
        matrix = compute_distances(query, gallery)
        return measure_seconds(lambda: print_scores(matrix))
    if task == "features to scores":
        return measure_seconds(lambda: print_scores(compute_distances(query, gallery)))
    pairs = (query, gallery), (query, query), (gallery, gallery)
    # Its re-ranking squares what it is given, so it gets plain distances.
    return measure_seconds(
        lambda: print_scores(utils.re_ranking(*(np.sqrt(compute_distances(*pair).clip(0)) for pair in pairs)))
    )


def measure_search_seconds(images: int) -> float:
    recipe = load_recipe("cadnet_cpu")
    with tempfile.TemporaryDirectory() as directory:
        gallery = Gallery(reid_dist.load(model := save_untrained_model(recipe, directory)))
        gallery.add_features(create_clustered_features((1, images, gallery.model.dimensions))[1].vectors)
        gallery.save(file := f"{directory}/gallery.npz")
        del gallery
        return measure_seconds(lambda: reid_dist.search(model, np.zeros((128, 64, 3), np.uint8), file))
