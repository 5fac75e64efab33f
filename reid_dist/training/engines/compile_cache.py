"""Configures torch.compile's persistent cache and records which training steps it contains."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import torch

from reid_dist.config.schema import Recipe
from reid_dist.distributed import hardware
from reid_dist.distributed.context import DistributedContext
from reid_dist.storage.files import get_cache_directory

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def configure_cache(device: torch.device) -> None:
    """Move the Inductor cache out of the temporary directory, which clusters clear after each job."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    if os.environ.get(_CACHE_VARIABLE) != (directory := str(_get_compile_directory())):
        # Keep Triton's cache node-local: concurrent writes from several nodes to a shared home directory fail.
        os.environ["TRITON_CACHE_DIR"] = triton_cache_dir(device.index or 0)
        os.environ[_CACHE_VARIABLE] = directory
    torch.compiler.reset()  # earlier runs in this process would count towards the limit on recompiling


def is_warm(recipe: Recipe, identity_count: int, context: DistributedContext) -> bool:
    """Return whether an earlier run has compiled this rank's training step."""
    return _get_marker_path(recipe, identity_count, context).exists()


def write_warm_marker(recipe: Recipe, identity_count: int, context: DistributedContext) -> None:
    """Create the marker file for this step inside the cache, so that deleting the cache also deletes the marker."""
    with suppress(OSError):
        (marker := _get_marker_path(recipe, identity_count, context)).parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _get_compile_directory() -> Path:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Importing Inductor sets the variable to its default, so only a different value is a user setting.
    configured = os.environ.get(_CACHE_VARIABLE, default_cache_dir())
    return get_cache_directory() / "compiled" if configured == default_cache_dir() else Path(configured)


def _get_marker_path(recipe: Recipe, identity_count: int, context: DistributedContext) -> Path:
    """Return a path that hashes the compiled shapes and constants, which exclude learning rates and loss weights."""
    model = recipe.model
    loss = recipe.loss
    train = recipe.train
    device_name = hardware.get_device_name(context.device)
    cache_key = (
        (hardware.get_package_versions(), device_name, context.rank, context.world_size, context.cpu_group is None),
        (recipe.task, recipe.data.size, identity_count, train.batch_size, train.norm_batch, train.precision),
        (model.architecture, model.classifiers, model.dropout),
        (loss.triplet_weight > 0, loss.triplet_margin, loss.cosine_scale, loss.cosine_margin, list(loss.extra)),
        (recipe.data.labels, loss.cluster_scale),
    )
    return _get_compile_directory() / "reid-dist-steps" / hashlib.sha256(repr(cache_key).encode()).hexdigest()[:32]
