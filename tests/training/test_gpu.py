"""Tests the training code that requires a GPU. The GPU tests of loaders and metrics are with their CPU tests."""

import pytest
import torch
from support import (
    build_torchrun_command,
    compute_relative_error,
    read_checkpoint,
    read_losses,
    read_result,
    skip_unless,
)

import reid_dist
from reid_dist.config.recipes import load_recipe
from reid_dist.data.pipeline.batches import iterate_batches
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import is_installed
from reid_dist.storage.tensor_file import read_tensors
from reid_dist.training.engines.factory import create_engine
from reid_dist.training.model_with_loss import ModelWithLoss
from reid_dist.training.runtime_settings import select_runtime_settings
from reid_dist.training.state import TrainState
from reid_dist.training.training_data import load_training_data

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# 40 steps. The learning rate drops after step 32, when a first run and one resumed at step 16 both replay a graph.
GPU_SETTINGS = {
    "device": "cuda",
    "train.epochs": 10,
    "train.drop_epochs": [8],
    "train.lr": 1e-4,
    "model.gabor": "stem",
    "model.pretrained": False,
}
EAGER = {"train.cuda_graph": False, "train.compile": False}


@pytest.fixture(autouse=True)
def disable_tf32(monkeypatch):
    """Disable TF32, whose rounding would mask small errors."""
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def compute_update_norm(run_directory):
    """Return the L2 norm of the weight difference between the last two checkpoints."""
    before, after = (read_tensors(path, "checkpoint")[0] for path in sorted((run_directory / "checkpoints").iterdir()))
    names = [name for name in after if name.startswith("model/") and name.endswith(".weight")]
    return torch.cat([(after[name] - before[name]).flatten() for name in names]).norm().item()


@pytest.mark.parametrize(
    ("precision", "compiled", "tolerance"), [("fp32", False, 1e-2), ("fp16", False, 5e-2), ("bf16", True, 5e-2)]
)
def test_graph_replay_matches_eager_across_an_lr_drop_and_a_resume(
    tiny_recipe, tmp_path, precision, compiled, tolerance
):
    settings = GPU_SETTINGS | {"train.precision": precision, "train.checkpoint_every": 16}
    reid_dist.train(tiny_recipe, out=tmp_path / "eager", **settings, **EAGER)
    for max_steps in 16, None:
        train = {"cuda_graph": True, "compile": compiled, "max_steps": max_steps}
        assert reid_dist.train(tiny_recipe, out=tmp_path / "graph", **settings, train=train)["settings"]["cuda_graph"]
    assert read_losses(tmp_path / "graph") == pytest.approx(read_losses(tmp_path / "eager"), rel=tolerance)
    # A learning rate captured as a constant would make the weight update 10 times larger after the drop.
    assert compute_update_norm(tmp_path / "graph") == pytest.approx(compute_update_norm(tmp_path / "eager"), rel=0.2)


@pytest.mark.parametrize("compiled", [False, True])
def test_graph_replay_follows_the_pseudo_labels_of_each_round(tiny_recipe, finished_run, tmp_path, compiled):
    # The learning rate is too low to change the clusters, which would amplify rounding errors.
    settings = {
        "device": "cuda",
        "data.labels": "clustered",
        "model.pretrained": finished_run,
        "train.lr": 1e-7,
        "train.epochs": 6,
    }
    reid_dist.train(tiny_recipe, out=tmp_path / "eager", **settings, **EAGER)
    train = {"cuda_graph": True, "compile": compiled}
    assert reid_dist.train(tiny_recipe, out=tmp_path / "graph", **settings, train=train)["settings"]["cuda_graph"]
    assert read_losses(tmp_path / "graph") == pytest.approx(read_losses(tmp_path / "eager"), rel=1e-2)


def test_step_does_not_synchronize_with_the_host(tiny_recipe):
    recipe = load_recipe(tiny_recipe, GPU_SETTINGS | EAGER)
    context = DistributedContext(torch.device("cuda", 0))
    sampler = load_training_data(recipe, context).sampler
    model_with_loss = ModelWithLoss(recipe, 12, context)
    engine = create_engine(
        model_with_loss,
        TrainState(model_with_loss.state_dict()),
        recipe,
        select_runtime_settings(recipe, sampler, context, 2),
        context,
    )
    first_batch, second_batch = iterate_batches(sampler, range(1, 3), context, "torch", True)
    engine.run_step(first_batch, 1e-4, 1e-4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = engine.run_step(second_batch, 1e-4, 1e-4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert terms.isfinite().all()


@pytest.mark.parametrize(
    ("world_size", "overrides"),
    [
        (1, {"train.cuda_graph": True}),
        (1, {"train.cuda_graph": True, "train.compile": True}),
        (2, {}),  # uses NCCL with two GPUs, or gloo if the ranks share one
        (2, {"train.compile": True}),
    ],
    ids=str,
)
def test_torchrun_matches_one_eager_process(tiny_recipe, tmp_path, processes, world_size, overrides):
    reid_dist.train(tiny_recipe, out=tmp_path / "eager", **GPU_SETTINGS, **EAGER)
    options = [f"--{key}={value}" for key, value in (GPU_SETTINGS | overrides).items()]
    command = "-m", "reid_dist", "train", "--config", tiny_recipe, "--out", tmp_path / "run"
    processes.run(*build_torchrun_command(world_size), *command, *options)
    assert read_result(tmp_path / "run")["hardware"]["ranks"] == world_size
    assert read_losses(tmp_path / "run") == pytest.approx(read_losses(tmp_path / "eager"), rel=1e-2)


@pytest.mark.parametrize(("world_size", "stage"), [(1, 2), (1, 3), (2, 2), (2, 3)])
def test_deepspeed_gradients_match_one_eager_process(tiny_recipe, weights, tmp_path, processes, world_size, stage):
    """Training amplifies rounding errors, so only the first steps distinguish them from a bug.

    With no weight decay, Adam's first moment after one step is a tenth of the gradient.
    """
    skip_unless(is_installed("deepspeed"), "DeepSpeed")
    settings = GPU_SETTINGS | EAGER | {"model.pretrained": weights, "train.weight_decay": 0}
    eager_directory = tmp_path / "eager"
    deepspeed_directory = tmp_path / "run"
    options = [
        f"--{key}={value}" for key, value in (settings | {"engine": "deepspeed", "deepspeed.zero_stage": stage}).items()
    ]
    command = "-m", "reid_dist", "train", "--config", tiny_recipe, "--out", deepspeed_directory, *options
    for steps, tolerance in (1, 1e-4), (3, 2e-2):
        reid_dist.train(tiny_recipe, out=eager_directory, **settings, train={"max_steps": steps})
        processes.run(*build_torchrun_command(world_size), *command, "--train.max_steps", steps)
        actual, expected = (read_checkpoint(path, "exp_avg") for path in (deepspeed_directory, eager_directory))
        assert compute_relative_error(actual, expected) < tolerance
    assert read_losses(deepspeed_directory) == pytest.approx(read_losses(eager_directory), rel=1e-3)


def test_training_continues_after_a_failed_capture(tiny_recipe, tmp_path, monkeypatch, caplog):
    settings = GPU_SETTINGS | {"train.epochs": 15, "train.compile": False}
    reid_dist.train(tiny_recipe, out=tmp_path / "eager", **settings, train={"cuda_graph": False})
    forward = ModelWithLoss.forward
    monkeypatch.setattr(ModelWithLoss, "forward", lambda self, *batch: batch[1].cpu() is None or forward(self, *batch))
    assert not reid_dist.train(tiny_recipe, out=tmp_path / "auto", **settings)["settings"]["cuda_graph"]
    assert "Training continues without a CUDA graph" in caplog.text
    assert read_losses(tmp_path / "auto")[13] == pytest.approx(read_losses(tmp_path / "eager")[13], rel=1e-2)
