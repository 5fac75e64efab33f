"""Measures training speed against the stock baseline, and the loaders in isolation."""

from contextlib import closing
from itertools import repeat

from benchmarks.baselines import (
    MIN_STEPS,
    TORCHREID_SETTINGS,
    create_baseline_loader,
    measure_baseline_speed,
    measure_torchreid_speed,
)
from benchmarks.harness import BenchmarkRun, get_device, measure_call_rate
from reid_dist.config.recipes import apply_overrides, load_recipe
from reid_dist.config.schema import Recipe
from reid_dist.data.pipeline.batches import iterate_batches
from reid_dist.distributed import hardware
from reid_dist.distributed.context import DistributedContext, init_distributed
from reid_dist.errors import is_installed
from reid_dist.training.engines.factory import create_engine
from reid_dist.training.meter import StepMeter
from reid_dist.training.model_with_loss import ModelWithLoss
from reid_dist.training.runtime_settings import select_runtime_settings
from reid_dist.training.state import TrainState
from reid_dist.training.training_data import load_training_data

LOADERS = ["torch", "dali"] if is_installed("nvidia.dali") else ["torch"]
UNBOUNDED_STEPS = range(1, 10**9)
ODD_SIZE = (200, 88)  # nothing is tuned to it


def benchmark_training(benchmark: BenchmarkRun) -> None:
    """Measure training images per second, including data loading unless the case name excludes it."""
    for name in benchmark.recipes:
        recipe = load_recipe(name, {"data.root": benchmark.data})
        variants = {f"{loader} loader": apply_overrides(recipe, {"data.loader": loader}) for loader in LOADERS}
        if is_installed("deepspeed"):
            variants["DeepSpeed ZeRO-2"] = apply_overrides(recipe, {"engine": "deepspeed"})
        benchmark.measure_case(
            f"train {name}: stock", "images/s", measure_baseline_speed, recipe, benchmark.seconds, False
        )
        if hardware.uses_cpu_bf16(get_device(), hardware.select_precision("auto", get_device())):
            benchmark.measure_case(
                f"train {name}: stock, bf16",
                "images/s",
                measure_baseline_speed,
                recipe,
                benchmark.seconds,
                False,
                "bf16",
            )
        for case, variant in variants.items():
            benchmark.measure_case(
                f"train {name}: ours, {case}", "images/s", measure_training_speed, variant, benchmark.seconds, True
            )
        benchmark.measure_case(
            f"train {name}: ours, no data cost", "images/s", measure_training_speed, recipe, benchmark.seconds, False
        )
        benchmark.measure_case(
            f"train {name}: stock, compiled", "images/s", measure_baseline_speed, recipe, benchmark.seconds, True
        )
    odd_recipe = load_recipe(
        benchmark.recipes[-1], {"data.root": benchmark.data, "data.size": ODD_SIZE, "train.batch_size": 40}
    )
    case = f"train {benchmark.recipes[-1]} at an odd size and batch"
    benchmark.measure_case(f"{case}: stock", "images/s", measure_baseline_speed, odd_recipe, benchmark.seconds, False)
    benchmark.measure_case(f"{case}: ours", "images/s", measure_training_speed, odd_recipe, benchmark.seconds, True)
    if is_installed("torchreid") and (benchmark.data / "bounding_box_train").is_dir():
        torchreid_recipe = load_recipe(None, TORCHREID_SETTINGS | {"data.root": benchmark.data})
        benchmark.measure_case(
            "train ResNet-50: stock", "images/s", measure_baseline_speed, torchreid_recipe, benchmark.seconds, False
        )
        benchmark.measure_case(
            "train ResNet-50: torchreid", "images/s", measure_torchreid_speed, benchmark.data, benchmark.seconds
        )


def benchmark_loaders(benchmark: BenchmarkRun) -> None:
    """Measure augmented images per second without training, at the recipe sizes and at `ODD_SIZE`."""
    for size in sorted({load_recipe(name).data.size for name in benchmark.recipes} | {ODD_SIZE}):
        recipe, case = load_recipe(None, {"data.root": benchmark.data, "data.size": size}), f"load {size[0]}x{size[1]}"
        benchmark.measure_case(
            f"{case}: stock", "images/s", measure_baseline_loader_speed, recipe, benchmark.seconds / 4
        )
        for loader in LOADERS:
            for mode in "streamed", "cached":
                arguments = recipe, benchmark.seconds / 4, loader, mode == "cached"
                benchmark.measure_case(f"{case}: {loader}, {mode}", "images/s", measure_loader_speed, *arguments)


def measure_training_speed(recipe: Recipe, seconds: float, with_data: bool) -> float:
    """Return training images per second with the runtime settings that the full recipe would select."""
    with init_distributed(needs_group=recipe.engine == "deepspeed") as context:
        sampler = load_training_data(recipe, context).sampler
        settings = select_runtime_settings(recipe, sampler, context, recipe.train.epochs * sampler.steps_per_epoch)
        model_with_loss = ModelWithLoss(recipe, len(sampler.identities), context, recipe.model.pretrained)
        engine = create_engine(model_with_loss, TrainState(model_with_loss.state_dict()), recipe, settings, context)
        lr = recipe.train.lr
        meter = StepMeter(context, recipe)
        with (
            closing(engine),
            closing(iterate_batches(sampler, UNBOUNDED_STEPS, context, settings.loader, settings.cached)) as loader,
        ):
            source = loader if with_data else repeat(next(loader))
            warmup_calls = (
                max(20, sampler.steps_per_epoch) if context.device.type == "cuda" else None
            )  # fills the cache
            rate = measure_call_rate(
                lambda: meter.add_step(0, engine.run_step(next(source), lr, lr)), seconds, warmup_calls, MIN_STEPS
            )
            meter.check_losses()
    return rate * recipe.train.batch_size


def measure_loader_speed(recipe: Recipe, seconds: float, loader: str, cached: bool) -> float:
    """Return augmented images per second. A cached loader is timed on 1,000 images after its cache is filled."""
    with init_distributed() as context:
        sampler = load_training_data(recipe, context).sampler
        if cached:
            sampler = type(sampler)(recipe, sampler.images.select_rows(sampler.labels.argsort()[:1000]), sampler.width)
        with closing(iterate_batches(sampler, UNBOUNDED_STEPS, context, loader, cached)) as batch_iterator:
            return (
                measure_call_rate(lambda: next(batch_iterator), seconds, warmup_calls=40 if cached else 5)
                * recipe.train.batch_size
            )


def measure_baseline_loader_speed(recipe: Recipe, seconds: float) -> float:
    """Return the images per second of the stock DataLoader with all workers."""
    batch_iterator = iter(create_baseline_loader(load_training_data(recipe, DistributedContext(get_device())).sampler))
    return measure_call_rate(lambda: next(batch_iterator), seconds, warmup_calls=30) * recipe.train.batch_size
