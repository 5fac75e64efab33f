"""Builds the report sections that show dataset images."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reid_dist.config.recipes import apply_overrides
from reid_dist.config.schema import Recipe
from reid_dist.data.images import read_image, resize_to_array
from reid_dist.data.pipeline.batches import iterate_batches
from reid_dist.data.pipeline.step_sampler import StepSampler
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import UserError
from reid_dist.models.model_file import TrainedModel
from reid_dist.reporting.activation_maps import compute_class_maps, compute_similarity_maps
from reid_dist.reporting.plots import encode_image_uri, overlay_heatmap
from reid_dist.reporting.retrieval import build_ranking_section
from reid_dist.storage import run_layout
from reid_dist.storage.files import read_json
from reid_dist.training.training_data import load_training_data

_CPU_CONTEXT = DistributedContext(torch.device("cpu"))
_SAMPLE_COUNT = 12


def build_image_sections(path: Path, recipe: Recipe, model: TrainedModel, retrieval: dict[str, Any]) -> dict[str, Any]:
    """Build the image sections of the run at `path`. Raise `UserError` if its dataset has changed since training."""
    # Never import code that only the run directory's recipe specifies.
    overrides = {"model.backbone": model.network.architecture.backbone, "augment.extra": None}
    data = load_training_data(apply_overrides(recipe, overrides), _CPU_CONTEXT, path)
    definition = read_json(path / run_layout.DEFINITION)
    if any(definition.get(key) != value for key, value in data.definition.items() if key.endswith(" set")):
        raise UserError(f"The dataset at data.root={recipe.data.root} has changed since the run was trained.")
    rankings = build_ranking_section(retrieval, model.size)
    sections: dict[str, Any] = {"rankings": rankings, "augmentation": _build_augmentation_section(data.sampler)}
    sections["clusters"] = _build_cluster_section(path / run_layout.CLUSTERS, model.size) if recipe.is_clustered else []
    return sections | _build_grad_cam_section(retrieval, data.sampler, model)


def _read_pixels(paths: Any, size: tuple[int, int]) -> np.ndarray:
    return np.stack([resize_to_array(read_image(path), size) for path in paths])


def _encode_pairs(originals: np.ndarray, variants: Iterable[np.ndarray]) -> list[tuple[str, str]]:
    return list(zip(map(encode_image_uri, originals), map(encode_image_uri, variants), strict=True))


def _build_cluster_section(path: Path, size: tuple[int, int]) -> list[dict[str, Any]]:
    clusters = read_json(path)["model_labelled_samples"]
    return [
        cluster | {"uris": list(map(encode_image_uri, _read_pixels(cluster["paths"], size)))} for cluster in clusters
    ]


def _build_augmentation_section(sampler: StepSampler) -> list[tuple[str, str]]:
    with closing(iterate_batches(sampler, range(1, 2), _CPU_CONTEXT, "torch", cached=False)) as batches:
        augmented = next(batches).images[:_SAMPLE_COUNT].numpy()
    paths = sampler.images.paths[sampler.sample_batch(1).indices[:_SAMPLE_COUNT]]
    return _encode_pairs(_read_pixels(paths, sampler.recipe.data.size), augmented)


def _build_grad_cam_section(retrieval: dict[str, Any], sampler: StepSampler, model: TrainedModel) -> dict[str, Any]:
    """Build Grad-CAM overlays for typical queries and their top results or, without any, the first training batch."""
    paths = sampler.images.paths[sampler.sample_batch(1).indices]
    if model.classes:
        pixels = _read_pixels(paths[:_SAMPLE_COUNT], model.size)
        kind = "class"
        maps = compute_class_maps(model, torch.from_numpy(pixels))
    else:
        test_pairs = [(example["path"], example["results"][0]["path"]) for example in retrieval.get("typical", [])]
        pairs = test_pairs or paths.reshape(-1, sampler.recipe.train.images_per_identity)[: _SAMPLE_COUNT // 2, :2]
        images = torch.from_numpy(pixels := _read_pixels([path for pair in pairs for path in pair], model.size))
        paired_images = images.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
        kind = "test" if test_pairs else "train"
        maps = compute_similarity_maps(model.network, images, paired_images)
    return {"maps_kind": kind, "maps": _encode_pairs(pixels, map(overlay_heatmap, pixels, maps))}
