"""Resolves the `auto` settings from the hardware and the number of steps."""

import logging
from dataclasses import dataclass

import torch
import torch.distributed as dist

from reid_dist.config.imports import import_function
from reid_dist.config.schema import Recipe
from reid_dist.data.pipeline.step_sampler import StepSampler
from reid_dist.distributed import hardware
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import UserError, is_installed, require_extra
from reid_dist.losses import get_extra_loss
from reid_dist.training.engines import compile_cache

log = logging.getLogger(__name__)

# On an H200, compiling CadNet-50 saves 0.1 ms an image, and costs 8 s with a warm cache or 54 s with a cold one.
# A cold compile also warms the cache, so its cost is amortized over two runs. On a CPU it saves nothing.
MIN_IMAGES_TO_COMPILE = {"warm": 75_000, "cold": 250_000}
MIN_STEPS_TO_CAPTURE = 50


@dataclass(frozen=True)
class RuntimeSettings:
    """Holds the settings that affect speed but not results."""

    precision: str
    loader: str
    cached: bool
    compile: bool
    cuda_graph: bool

    def __str__(self) -> str:
        return (
            f"precision {self.precision}, loader {self.loader}, images {'cached' if self.cached else 'streamed'}, "
            f"compile {'on' if self.compile else 'off'}, CUDA graph {'on' if self.cuda_graph else 'off'}"
        )


def check_launch(recipe: Recipe, context: DistributedContext) -> None:
    """Raise `UserError` if `recipe` cannot run on this machine or with this world size."""
    batch_size = recipe.train.batch_size
    if batch_size % context.world_size:
        counts = ", ".join(str(count) for count in range(1, batch_size + 1) if batch_size % count == 0)
        raise UserError(f"world_size={context.world_size} must divide train.batch_size={batch_size}. Use {counts}.")
    for name in recipe.loss.extra:
        get_extra_loss(name)
    if recipe.augment.extra:
        import_function(recipe.augment.extra, "augment.extra")
    for name in ("mlflow", "wandb"):
        if getattr(recipe.train, name):
            require_extra(name, name, f"train.{name}")
    if recipe.data.loader == "dali":
        require_extra("nvidia.dali", "dali", "data.loader: dali")
    if recipe.engine == "deepspeed":
        require_extra("deepspeed", "deepspeed", "engine: deepspeed")
        if recipe.train.compile is True:
            raise UserError("train.compile=true requires engine=ddp, not engine=deepspeed.")
        if hardware.select_precision(recipe.train.precision, context.device) == "fp16":
            raise UserError("engine=deepspeed does not support train.precision=fp16. Use bf16, fp32 or engine=ddp.")
    if recipe.train.compile is True and (missing := hardware.find_missing_compile_dependency(context.device)):
        raise UserError(f"train.compile=true requires {missing}.")
    if recipe.train.cuda_graph is True and not _can_capture_graph(recipe, context):
        raise UserError("train.cuda_graph=true requires engine=ddp and one GPU per rank.")


def select_runtime_settings(
    recipe: Recipe, sampler: StepSampler, context: DistributedContext, step_count: int
) -> RuntimeSettings:
    """Return the fastest settings for `step_count` steps of `recipe`."""
    train = recipe.train
    data = recipe.data
    cache_bytes = data.cache_gb * 1e9
    if context.device.type == "cuda":
        cache_bytes = min(cache_bytes, torch.cuda.mem_get_info(context.device)[0] / 4)  # the model needs the remainder
    should_capture = _can_capture_graph(recipe, context) and step_count >= MIN_STEPS_TO_CAPTURE
    return RuntimeSettings(
        precision=hardware.select_precision(train.precision, context.device),
        loader=_select_loader(context.device) if data.loader == "auto" else data.loader,
        cached=len(sampler.images) * data.size[0] * data.size[1] * 3 <= cache_bytes,
        compile=_should_compile(recipe, sampler, context, step_count) if train.compile == "auto" else train.compile,
        cuda_graph=should_capture if train.cuda_graph == "auto" else train.cuda_graph,
    )


def _select_loader(device: torch.device) -> str:
    if device.type != "cuda" or not is_installed("nvidia.dali"):
        return "torch"
    try:
        from reid_dist.data.pipeline.dali_loader import decode_sample

        decode_sample(device)
    except (ImportError, OSError, RuntimeError) as error:  # usually a build for another CUDA version
        log.warning("DALI failed to decode a test image, so the torch loader is used: %s", str(error).splitlines()[0])
        return "torch"
    return "dali"


def _should_compile(recipe: Recipe, sampler: StepSampler, context: DistributedContext, step_count: int) -> bool:
    if not _can_capture_graph(recipe, context):
        return False
    is_warm = compile_cache.is_warm(recipe, sampler.class_count, context)
    cache = "warm" if all(context.all_gather_object(is_warm)) else "cold"
    if step_count * recipe.train.batch_size / context.world_size < MIN_IMAGES_TO_COMPILE[cache]:
        return False
    local_missing = hardware.find_missing_compile_dependency(context.device)
    if missing := next(filter(None, context.all_gather_object(local_missing)), ""):
        log.warning("train.compile=auto is disabled, because torch.compile requires %s.", missing)
    return not missing


def _can_capture_graph(recipe: Recipe, context: DistributedContext) -> bool:
    return context.device.type == "cuda" and recipe.engine == "ddp" and not _is_gpu_shared(context)


def _is_gpu_shared(context: DistributedContext) -> bool:
    """Return whether ranks share a GPU. They then use gloo, which a CUDA graph cannot capture."""
    return context.device.type == "cuda" and context.cpu_group is not None and dist.get_backend() == "gloo"
