"""Measures whole commands: start-up, checkpointing, large datasets and sweep overhead."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.harness import BenchmarkRun, measure_seconds, read_peak_memory_gb
from benchmarks.inference import save_untrained_model
from reid_dist.config.recipes import load_recipe
from reid_dist.config.schema import Recipe
from reid_dist.data.datasets.dataset_index import create_image_set
from reid_dist.data.datasets.layouts import read_dataset_index
from reid_dist.data.datasets.manifest import write_manifest
from reid_dist.data.datasets.splits import get_training_images
from reid_dist.distributed.context import init_distributed
from reid_dist.errors import is_installed
from reid_dist.models.model_file import ModelMetadata
from reid_dist.storage.metrics_log import read_metrics
from reid_dist.training.checkpoints import CheckpointManager
from reid_dist.training.engines.ddp import DdpEngine
from reid_dist.training.model_with_loss import ModelWithLoss
from reid_dist.training.optimizer import get_optimizer_state_names
from reid_dist.training.runtime_settings import RuntimeSettings
from reid_dist.training.state import TrainState

COMMAND = [sys.executable, "-m", "reid_dist"]


def build_torchrun_command(ranks: int) -> list[str]:
    """Return the command that runs `COMMAND` under torchrun with `ranks` local processes."""
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    return [sys.executable, "-m", "torch.distributed.run", *options, *COMMAND[1:]]


INTERFACES = {
    "command": [*COMMAND, "train"],
    "Python": [
        sys.executable,
        "-c",
        "import sys, reid_dist; reid_dist.train(**dict(a[2:].split('=') for a in sys.argv[1:]))",
    ],
    "torchrun": [*build_torchrun_command(1), "train"],
}


def benchmark_commands(benchmark: BenchmarkRun) -> None:
    """Measure the seconds to the end of the first step. A cold run starts with an empty scan cache."""
    if benchmark.includes_case(case := "--help"):
        benchmark.record_result(case, "s", min(measure_command_seconds(*COMMAND, "--help") for _ in range(3)))
    for name in benchmark.recipes:
        with tempfile.TemporaryDirectory() as cache:
            for case, interface in [("cold, command", "command"), *((f"warm, {item}", item) for item in INTERFACES)]:
                if benchmark.includes_case(case := f"first step of {name}: {case}"):
                    benchmark.record_result(
                        case, "s", *_measure_until_step(1, name, benchmark.data, cache, interface)[:2]
                    )
        for part in "training waits", "in the background", "reading":
            benchmark.measure_case(
                f"checkpoint of {name}: {part}", "s", measure_checkpoint_seconds, load_recipe(name), part
            )
    paths = get_training_images(read_dataset_index(benchmark.data)).paths
    for count in 1, 1000:
        if benchmark.includes_case(case := f"embed command with {benchmark.recipes[0]}, {count:,} new images"):
            benchmark.record_result(case, "s", _measure_embed_seconds(load_recipe(benchmark.recipes[0]), paths[:count]))
    if benchmark.includes_case(case := f"data wait of {benchmark.recipes[-1]}, steps 2 to 40"):
        benchmark.record_result(
            case, "%", 100 * _measure_until_step(40, benchmark.recipes[-1], benchmark.data, None)[2]
        )


def benchmark_scale(benchmark: BenchmarkRun) -> None:
    """Measure start-up on ten copies of the training set. The million-row manifest repeats those copies."""
    images = get_training_images(read_dataset_index(benchmark.data))
    recipe = benchmark.recipes[-1]
    with tempfile.TemporaryDirectory() as directory:
        paths = [
            str(shutil.copy(path, f"{directory}/{n}-{i}{Path(path).suffix}"))
            for n in range(10)
            for i, path in enumerate(images.paths)
        ]
        time.sleep(2)  # files younger than this are checked every time
        labels = np.unique(images.identities, return_inverse=True)[1]
        for rows in len(images), len(paths), 1_000_000:
            if not benchmark.includes_case(case := f"first step on a manifest of {rows:,} images"):
                continue
            index = np.arange(rows)
            identities = labels[index % len(images)] + index // len(images) % 10 * (labels.max() + 1)
            manifest_images = create_image_set(
                [paths[i % len(paths)] for i in index],
                identities.tolist(),
                images.cameras[index % len(images)].tolist(),
            )
            write_manifest(manifest := Path(directory, f"{rows}.csv"), {"train": manifest_images})
            for state in "cold", "warm":
                benchmark.record_result(
                    f"{case}: {state}",
                    "s",
                    *_measure_until_step(1, recipe, manifest, directory, options=["--data.test=false"])[:2],
                )


def benchmark_sweeps(benchmark: BenchmarkRun) -> None:
    """Measure a serial sweep of four short trials, including the start of Ray, against four train commands."""
    if not is_installed("ray"):
        return
    common_options = [
        f"--data.root={benchmark.data}",
        "--train.max_steps=10",
        "--data.validation=0.02",
        "--data.test=false",
        "--report=none",
    ]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "space.yaml").write_text(
            f"recipe: {benchmark.recipes[-1]}\nspace: {{model.classifiers: [1, 2, 3, 4]}}"
        )
        train = [*COMMAND, "train", f"--config={benchmark.recipes[-1]}", *common_options]
        train_seconds = [
            measure_command_seconds(*train, f"--model.classifiers={n}", f"--out={directory}/{n}")
            for n in (5, 1, 2, 3, 4)
        ][1:]
        serial_option = f"--cpus_per_trial={len(os.sched_getaffinity(0))}"
        sweep_seconds = measure_command_seconds(
            *COMMAND,
            "sweep",
            f"--config={directory}/space.yaml",
            *common_options,
            serial_option,
            f"--out={directory}/sweep",
        )
    benchmark.record_result("a short run by itself", "s", fmean(train_seconds))
    benchmark.record_result("sweep overhead for each trial", "s", sweep_seconds / 4 - fmean(train_seconds))


def measure_checkpoint_seconds(recipe: Recipe, part: str) -> float:
    with init_distributed() as context, tempfile.TemporaryDirectory() as directory:
        model_with_loss = ModelWithLoss(recipe, 751, context)
        weights = {name: parameter.detach() for name, parameter in model_with_loss.named_parameters()}
        start = TrainState(
            model_with_loss.state_dict(), dict.fromkeys(get_optimizer_state_names(recipe.train)[0], weights)
        )
        engine = DdpEngine(
            model_with_loss, start, recipe, RuntimeSettings("fp32", "torch", False, False, False), context
        )
        checkpoints = CheckpointManager(Path(directory))

        def save_checkpoint() -> None:
            state = engine.snapshot_state()
            assert state.is_finite()
            checkpoints.save_state(1, state, ModelMetadata({}, {}))

        seconds = {
            "training waits": measure_seconds(save_checkpoint),
            "in the background": measure_seconds(checkpoints.require_saved_checkpoint),
        }
        return (seconds | {"reading": measure_seconds(checkpoints.load_latest)})[part]


def _measure_embed_seconds(recipe: Recipe, paths: np.ndarray) -> float:
    with tempfile.TemporaryDirectory() as directory:
        for number, path in enumerate(paths):
            shutil.copy(path, f"{directory}/{number}{Path(path).suffix}")
        model = save_untrained_model(recipe, directory)
        return measure_command_seconds(
            *COMMAND, "embed", f"--model={model}", f"--images={directory}", f"--out={directory}/features.npz"
        )


def measure_command_seconds(*command: str) -> float:
    return measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def _measure_until_step(
    step: int, recipe: str, data: Path, cache: str | None, interface: str = "command", options: list[str] | None = None
) -> tuple[float, float | None, float]:
    """Return the seconds until `step` is logged, the peak memory until then, and the logged data wait."""
    # Moving the cache would hide the downloaded weights too.
    weights = os.environ.get("HF_HOME", f"{os.environ.get('XDG_CACHE_HOME', Path.home() / '.cache')}/huggingface")
    environment = os.environ | ({"XDG_CACHE_HOME": cache, "HF_HOME": weights} if cache else {})
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as log:
        arguments = [
            f"--config={recipe}",
            f"--data.root={data}",
            f"--out={out}",
            f"--train.log_every={step}",
            *(options or []),
        ]
        start = time.perf_counter()
        with subprocess.Popen([*INTERFACES[interface], *arguments], env=environment, stdout=log, stderr=log) as process:
            while not (logged := [record for record in read_metrics(Path(out)) if record["step"] == step]):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(log.read())
                time.sleep(0.05)
            seconds = time.perf_counter() - start
            peak = None if interface == "torchrun" else read_peak_memory_gb(process.pid)
            process.terminate()
    return seconds, peak, logged[0]["data_wait"]
