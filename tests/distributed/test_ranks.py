"""Tests that results are independent of the world size and the engine, with real processes on gloo."""

import json
import shutil

import pytest
import torch
from support import (
    REPO,
    Processes,
    assert_same_run,
    build_torchrun_command,
    compute_relative_error,
    read_checkpoint,
    read_losses,
    read_result,
    skip_unless,
)

import reid_dist
from reid_dist.config.recipes import load_recipe
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import is_installed
from reid_dist.models.model_file import TrainedModel, save_model
from reid_dist.storage.training_history import NO_HISTORY
from reid_dist.training.model_with_loss import ModelWithLoss

pytestmark = pytest.mark.slow

ENGINES = {"ddp": {}} | {f"zero{n}": {"engine": "deepspeed", "deepspeed.zero_stage": n} for n in range(4)}
# The per-rank batch size is 24, 12 or 6, so groups of 8 lie within a rank or span ranks, and 12 and 6 fit exactly.
# Maps world size to (engine, norm_batch). Covers all value pairs among world size, engine and norm_batch 24 or 8.
CASES = {
    1: [("ddp", 24), ("ddp", 12), ("ddp", 8), ("ddp", 6), ("zero0", 24), ("zero1", 24), ("zero2", 24), ("zero3", 8)],
    2: [*((engine, 8) for engine in ENGINES), ("ddp", 24), ("ddp", 12), ("zero2", 12)],
    4: [("ddp", 8), ("zero0", 6), ("zero1", 24), ("zero2", 12), ("zero3", 24)],
}
# CadNet with a Gabor stem has every kind of layer. With no decay, Adam's first moment is a tenth of the gradient.
COMMON_OVERRIDES = {"train.batch_size": 24, "train.weight_decay": 0, "model.gabor": "stem"}


def train_cases(processes, ranks, cases):
    (processes.directory / "cases.json").write_text(json.dumps(cases, default=str))
    processes.run(*build_torchrun_command(ranks), REPO / "tests/parity_worker.py", processes.directory / "cases.json")


def save_initial_model(recipe, directory):
    """Save the initial network of `recipe` and return its path. Runs that load it skip fitting a Gabor stem."""
    network = ModelWithLoss(recipe, 12, DistributedContext(torch.device("cpu")), recipe.model.pretrained).network
    save_model(path := directory / "model.safetensors", TrainedModel(network, recipe.data.size, history=NO_HISTORY))
    return path


@pytest.fixture(scope="module")
def base_options(tiny_recipe, tmp_path_factory):
    """Return `COMMON_OVERRIDES` with a model whose Gabor stem is already fitted: fitting is slower than a run."""
    model_path = save_initial_model(load_recipe(tiny_recipe, COMMON_OVERRIDES), tmp_path_factory.mktemp("start"))
    return COMMON_OVERRIDES | {"config": tiny_recipe, "model.pretrained": model_path, "data.test": False}


@pytest.fixture(scope="module")
def get_run_snapshot(base_options, tmp_path_factory, loopback_only):
    """Return a function that gives the snapshot at `step` of a run that was stopped at steps 1 and 3."""
    skip_unless(is_installed("deepspeed"), "DeepSpeed")
    output_directory = tmp_path_factory.mktemp("ranks")

    def get_snapshot(ranks, engine, norm_batch, step):
        if not (output_directory / str(ranks)).exists():
            options = base_options | {"stops": [1, 3]}
            cases = [
                options
                | ENGINES[engine]
                | {"train.norm_batch": norm_batch, "out": output_directory / f"{ranks}/{engine} {norm_batch}"}
                for engine, norm_batch in CASES[ranks]
            ]
            with Processes(output_directory, loopback_only) as processes:
                train_cases(processes, ranks, cases)
        return output_directory / f"{ranks}/{engine} {norm_batch} at {step}"

    return get_snapshot


@pytest.mark.parametrize(
    ("ranks", "engine", "norm_batch"), [(ranks, *case) for ranks in CASES for case in CASES[ranks]]
)
def test_gradients_and_losses_do_not_depend_on_ranks_or_engine(
    get_run_snapshot, ranks, engine, norm_batch, record_property
):
    snapshots = get_run_snapshot(ranks, engine, norm_batch, 1), get_run_snapshot(1, "ddp", norm_batch, 1)
    gradient_error = compute_relative_error(*(read_checkpoint(run, "exp_avg") for run in snapshots))
    actual = read_losses(get_run_snapshot(ranks, engine, norm_batch, 3))
    expected = read_losses(get_run_snapshot(1, "ddp", norm_batch, 3))
    record_property("errors", (gradient_error, max(abs(actual[step] / expected[step] - 1) for step in (1, 2, 3))))
    assert gradient_error < 1e-4
    assert actual == pytest.approx(expected, rel=1e-3)

    def read_running_stats(run):
        return {name: tensor for name, tensor in read_checkpoint(run, "model").items() if "running" in name}

    assert compute_relative_error(*map(read_running_stats, snapshots)) < 1e-5


def test_cosface_with_gem_does_not_depend_on_ranks_or_engine(tiny_recipe, tmp_path, processes):
    skip_unless(is_installed("deepspeed"), "DeepSpeed")
    options = COMMON_OVERRIDES | {
        "config": tiny_recipe,
        "loss.cosine_scale": 64,
        "model.pooling": "gem",
        "model.width": None,
    }
    reid_dist.train(**options, out=tmp_path / "single", train={"max_steps": 1})
    engines = "ddp", "zero3"
    cases = [options | ENGINES[engine] | {"stops": [1], "out": tmp_path / engine} for engine in engines]
    train_cases(processes, 2, cases)
    for engine in engines:
        moments = [read_checkpoint(tmp_path / run, "exp_avg") for run in (engine, "single")]
        assert compute_relative_error(*moments) < 1e-4


@pytest.mark.parametrize("ranks", [1, 2])
def test_odd_sized_weights_are_aligned_and_saved_completely(base_options, tmp_path, processes, ranks):
    """Rely on parity_worker.py, which asserts each weight's alignment in a forward pre-hook."""
    skip_unless(is_installed("deepspeed"), "DeepSpeed")
    options = base_options | {"model.width": 7, "model.classifiers": 1, "model.reduction": 9, "stops": [2]}
    train_cases(processes, ranks, [options | ENGINES[engine] | {"out": tmp_path / engine} for engine in ENGINES])
    for engine in ENGINES:
        assert compute_relative_error(*(read_checkpoint(tmp_path / run, "model") for run in (engine, "ddp"))) < 1e-3


def test_norm_batch_changes_gradients(get_run_snapshot):
    snapshots = [get_run_snapshot(1, "ddp", norm_batch, 1) for norm_batch in (8, 24)]
    assert compute_relative_error(*(read_checkpoint(run, "exp_avg") for run in snapshots)) > 0.1


def test_resuming_on_two_ranks_is_exact_under_every_engine(get_run_snapshot, base_options, tmp_path, processes):
    cases = [(engine, 8) for engine in ENGINES] + [("ddp", 12), ("zero2", 12)]
    options = base_options | {"stops": [3]}
    train_cases(
        processes,
        2,
        [
            options | ENGINES[engine] | {"train.norm_batch": norm_batch, "out": tmp_path / f"{engine} {norm_batch}"}
            for engine, norm_batch in cases
        ],
    )
    for engine, norm_batch in cases:
        assert_same_run(tmp_path / f"{engine} {norm_batch}", get_run_snapshot(2, engine, norm_batch, 3))


def test_run_resumes_with_different_engine_and_world_size(get_run_snapshot, base_options, tmp_path, processes):
    options = base_options | {"train.norm_batch": 8}
    for engine in ENGINES:
        shutil.copytree(get_run_snapshot(2, engine, 8, 1), tmp_path / f"from {engine}")
        reid_dist.train(**options, out=tmp_path / f"from {engine}", train={"max_steps": 3})
        shutil.copytree(get_run_snapshot(1, "ddp", 8, 1), tmp_path / f"to {engine}")
    cases = [options | ENGINES[engine] | {"stops": [3], "out": tmp_path / f"to {engine}"} for engine in ENGINES]
    train_cases(processes, 2, cases)

    expected = get_run_snapshot(1, "ddp", 8, 3)
    for run in (tmp_path / f"{direction} {engine}" for direction in ("from", "to") for engine in ENGINES):
        assert read_result(run)["resumed_from_step"] == 1
        assert read_losses(run) == pytest.approx(read_losses(expected), rel=1e-3)
        assert read_checkpoint(run, "counters") == {"counters/step": 3}
        for moment in "exp_avg", "exp_avg_sq":  # a lost first step would leave errors of tens of percent
            assert compute_relative_error(read_checkpoint(run, moment), read_checkpoint(expected, moment)) < 2e-2


def test_deepspeed_bf16_losses_match_ddp_for_both_networks_and_loaders(tiny_recipe, tmp_path, processes):
    skip_unless(is_installed("deepspeed") and is_installed("nvidia.dali"), "DeepSpeed and DALI")
    gabor_path = save_initial_model(load_recipe(tiny_recipe, {"model.name": "gabor_resnet"}), tmp_path)
    options_by_model = {
        "cadnet": {"data.loader": "dali"},
        "gabor_resnet": {"data.loader": "torch", "model.pretrained": gabor_path},
    }
    options = {"config": tiny_recipe, "train.precision": "bf16", "stops": [3], "data.test": False}
    cases = [
        options | ENGINES[engine] | model_options | {"model.name": name, "out": tmp_path / f"{name} {engine}"}
        for name, model_options in options_by_model.items()
        for engine in ENGINES
    ]
    train_cases(processes, 2, cases)
    for case in cases:
        assert read_losses(case["out"]) == pytest.approx(read_losses(tmp_path / f"{case['model.name']} ddp"), rel=1e-2)


def test_evaluation_scores_do_not_depend_on_world_size(tiny_recipe, data, tmp_path, processes):
    """Use 256x256 images for a batch size of 8, so that every rank gets a batch and the last one is incomplete."""
    reid_dist.train(tiny_recipe, out=tmp_path / "run", data={"size": [256, 256]}, train={"max_steps": 1})
    arguments = "-m", "reid_dist", "evaluate", "--model", tmp_path / "run", "--data", data, "--json", "--device", "cpu"
    jobs = [processes.run(*build_torchrun_command(ranks), *arguments) for ranks in (1, 2, 3)]
    results = [json.loads(job.read_stdout()) for job in jobs]
    assert results[0] == results[1] == results[2]
    assert results[0]["queries"] == 36


def test_compiled_step_on_two_ranks_matches_eager(tiny_recipe, tmp_path, processes):
    """Use a small network, because each SyncBN layer adds kernels to compile. Other tests compile CadNet."""
    options = {
        "config": tiny_recipe,
        "model.name": "baseline",
        "model.backbone": "custom_code:create_staged_backbone",
        "model.pretrained": False,
    }
    options |= {"train.batch_size": 24, "train.norm_batch": 24, "data.test": False}
    reid_dist.train(**options, out=tmp_path / "eager", train={"max_steps": 3})
    train_cases(processes, 2, [options | {"train.compile": True, "stops": [3], "out": tmp_path / "run"}])
    assert read_result(tmp_path / "run")["settings"]["compile"]
    assert read_losses(tmp_path / "run") == pytest.approx(read_losses(tmp_path / "eager"), rel=1e-3)


def test_batch_size_not_divisible_by_world_size_is_rejected(tiny_recipe, tmp_path, processes):
    arguments = "-m", "reid_dist", "train", "--config", tiny_recipe, "--out", tmp_path / "run"
    job = processes.run(*build_torchrun_command(3), *arguments, status=1)
    assert job.read_stderr().count("world_size=3 must divide train.batch_size=16. Use 1, 2, 4, 8, 16.") == 1
    assert not (tmp_path / "run").exists()


def test_doctor_checks_all_reduce_under_torchrun(processes):
    report = json.loads(processes.run(*build_torchrun_command(2), "-m", "reid_dist", "doctor", "--json").read_stdout())
    assert report["healthy"]
    assert "2 ranks summed" in report["checks"][-1]["detail"]
