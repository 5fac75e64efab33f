"""Measures each feature on a small and a large input, from the shell, from Python and on two ranks."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import reid_dist
from benchmarks import synthetic_inputs
from benchmarks.commands import COMMAND, build_torchrun_command, measure_command_seconds
from benchmarks.harness import BenchmarkRun, measure_seconds
from benchmarks.inference import save_untrained_model
from reid_dist.config.recipes import load_recipe
from reid_dist.data.datasets.layouts import read_dataset_index
from reid_dist.data.synthetic import draw_dataset
from reid_dist.distributed.launcher import patch_environment
from reid_dist.storage.run_layout import list_checkpoints

Case = tuple[str, str, dict[str, Any]]  # its name, the command and the options
SIZES: dict[str, dict[str, Any]] = {
    "small": {"files": 1000, "frames": 20, "exported": "demo"},
    "large": {"files": 1_000_000, "frames": 600, "exported": "cadnet_market1501"},
}
SHORT_RUN: dict[str, Any] = {
    "config": "demo",
    "train.max_steps": 20,
    "train.log_every": 1,
    "data.test": False,
    "report": "none",
}
BASELINE = {"model.name": "baseline"}
TRAINING: dict[str, dict[str, Any]] = {
    "plain": {},
    "with validation": {"data.validation": 0.1},
    "with MLflow": {"train.mlflow": True},
    "with W&B": {"train.wandb": True},
    "with Circle and soft triplet loss": {"loss.extra.circle": 0.1, "loss.extra.soft_triplet": 1},
    "with SGD and a frozen backbone": {"train.optimizer": "sgd", "train.freeze_epochs": 1},
    "with an own loss and augmentation": {
        "loss.extra.benchmarks.synthetic_inputs:compute_norm_loss": 0.1,
        "augment.extra": "benchmarks.synthetic_inputs:invert_colors",
    },
    "an own backbone": {"model.backbone": "benchmarks.synthetic_inputs:create_backbone"},
    "OSNet": BASELINE | {"model.backbone": "osnet_x0_25"},
    "ResNet-IBN": BASELINE | {"model.backbone": "resnet18_ibn_a"},
    "a ViT": BASELINE | {"model.backbone": "vit_tiny_patch16_224", "model.pooling": "token"},
}
_POSITIONAL = {"inspect": "data", "manifest": "folder", "report": "runs"}
_DISTRIBUTED_COMMANDS = ("train", "evaluate", "embed")


def benchmark_interfaces(benchmark: BenchmarkRun) -> None:
    """Time each command with warm caches and the demo's network. Only commands include interpreter start-up."""
    with tempfile.TemporaryDirectory() as name:
        draw_dataset(small := Path(name, "drawn"), identities=30)
        for size, data in ("small", small), ("large", benchmark.data):
            (directory := Path(name, size)).mkdir()
            for case, command, options in _iterate_cases(size, data, directory, benchmark):
                if benchmark.includes_case(case := f"{case}, {size}"):
                    for interface in "command", "Python", *["torchrun"] * (command in _DISTRIBUTED_COMMANDS):
                        benchmark.record_result(
                            f"{case}: {interface}", "s", _measure_case_seconds(interface, command, options)
                        )


def _iterate_cases(size: str, data: Path, directory: Path, benchmark: BenchmarkRun) -> Iterator[Case]:
    """Yield the cases. Output paths are relative to each measurement's temporary directory."""
    short_run = SHORT_RUN | {"data.root": data}
    test_settings: dict[str, Any] = short_run | {"data.test": True}
    reid_dist.train(**test_settings, out=(run := directory / "run"))
    exported = reid_dist.export(run, directory / "model.onnx", input="nchw")["out"]
    query, gallery = (Path(read_dataset_index(data).splits[split].paths[0]) for split in ("query", "gallery"))

    yield "inspect", "inspect", {"data": data}
    if benchmark.includes_case(f"manifest, {size}"):
        tree = synthetic_inputs.create_empty_files(directory / "tree", SIZES[size]["files"])
        yield "manifest", "manifest", {"folder": tree, "pattern": "{camera}/{identity}/*.jpg", "out": Path("data.csv")}
    if benchmark.includes_case(f"manifest of a MOT sequence, {size}"):
        sequence = synthetic_inputs.create_mot_sequence(directory / "sequence", SIZES[size]["frames"])
        crop_options = {"folder": sequence, "crops": Path("crops"), "out": Path("data.csv")}
        yield "manifest of a MOT sequence", "manifest", crop_options

    for name, settings in (TRAINING | {"from a trained run": {"model.pretrained": run}}).items():
        yield f"train {name}", "train", short_run | settings | {"out": Path("run")}
    (rows := directory / "rows.yaml").write_text("recipe: demo\nrows: {Four: {}, One: {model.classifiers: 1}}")
    yield "sweep two rows", "sweep", short_run | {"config": rows, "out": Path("sweep")}

    yield "evaluate", "evaluate", {"model": run, "data": data}
    yield "evaluate a checkpoint", "evaluate", {"model": max(list_checkpoints(run).values()), "data": data}
    yield "evaluate ONNX with a report", "evaluate", {"model": exported, "data": data, "report": Path("page.html")}
    yield "report", "report", {"runs": run, "out": Path("page.html")}
    model = save_untrained_model(load_recipe(SIZES[size]["exported"]), directory)
    yield "export", "export", {"model": model, "input": "nchw", "out": Path("model.onnx")}
    yield "embed ONNX", "embed", {"model": exported, "images": gallery.parent, "out": Path("gallery.npz")}
    if benchmark.includes_case(f"search ONNX, {size}"):
        saved = reid_dist.embed(exported, gallery.parent, directory / "gallery.npz")["out"]
        yield "search ONNX", "search", {"model": exported, "query": query, "gallery": saved}


def _measure_case_seconds(interface: str, command: str, options: dict[str, Any]) -> float:
    with (
        tempfile.TemporaryDirectory() as directory,
        patch_environment({"MLFLOW_TRACKING_URI": f"sqlite:///{directory}/mlflow.db", "WANDB_MODE": "offline"}),
    ):
        resolved_options = {
            name: directory / value if isinstance(value, Path) else value for name, value in options.items()
        }
        if interface == "Python":
            return measure_seconds(lambda: getattr(reid_dist, command)(**resolved_options))
        arguments = [
            str(v) if name == _POSITIONAL.get(command) else f"--{name}={v}" for name, v in resolved_options.items()
        ]
        return measure_command_seconds(
            *(build_torchrun_command(2) if interface == "torchrun" else COMMAND), command, *arguments
        )
