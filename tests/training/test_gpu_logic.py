"""Tests on a CPU when train.compile=auto compiles, and how graph capture is ordered with batch loading."""

import threading
import time
from contextlib import nullcontext

import pytest
import torch
from support import assert_same_run, skip_unless

import reid_dist
from reid_dist import RunError
from reid_dist.config.recipes import load_recipe
from reid_dist.data.pipeline import batches
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import is_installed
from reid_dist.training import runtime_settings
from reid_dist.training.engines import compile_cache, ddp
from reid_dist.training.training_data import load_training_data

CPU_CONTEXT = DistributedContext(torch.device("cpu"))


@pytest.fixture
def enable_graph_capture(monkeypatch):
    monkeypatch.setattr(runtime_settings, "_can_capture_graph", lambda recipe, context: True)
    monkeypatch.setattr(runtime_settings, "MIN_STEPS_TO_CAPTURE", 1)


@pytest.fixture
def stub_capture(monkeypatch, enable_graph_capture):
    """Return a function that stubs CUDA: a capture calls `on_capture`, and a replay runs the step eagerly."""

    def install_capturer(on_capture):
        class FakeCapturer:
            def __init__(self, device):
                self.use_capture_stream = nullcontext

            def capture_graph(self, update, inputs):
                on_capture()
                terms = torch.zeros(4)
                return lambda: terms.copy_(update(inputs)), terms

        create_optimizer = ddp.create_optimizer
        monkeypatch.setattr(ddp, "CudaGraphCapturer", FakeCapturer)
        monkeypatch.setattr(ddp, "create_optimizer", lambda *arguments, capturable: create_optimizer(*arguments))

    return install_capturer


def raise_capture_error(*_):
    raise RuntimeError("operation failed due to a previous error during capture\nadvice on debugging")


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["torch", "dali"])
def test_no_batch_is_loaded_during_graph_capture(tiny_recipe, tmp_path, monkeypatch, stub_capture, loader):
    skip_unless(loader == "torch" or is_installed("nvidia.dali"), "DALI")
    settings = {"data.loader": loader, "train.epochs": 5}
    reid_dist.train(tiny_recipe, out=tmp_path / "eager", **settings, train={"cuda_graph": False})
    events = []
    loading = threading.Event()
    prefetch_batches = batches._prefetch_batches

    def add_delay(load_batch):
        def load_batch_with_delay(step):
            events.append("batch starts")
            loading.set()
            time.sleep(0.15 * (step > 11))  # so that a batch is still loading when the capture is due
            batch = load_batch(step)
            loading.clear()
            events.append("batch ends")
            return batch

        return load_batch_with_delay

    def record_capture():
        events.append("capture starts")
        loading.wait(0.4)
        events.append("capture ends")

    monkeypatch.setattr(
        batches, "_prefetch_batches", lambda load_batch, steps: prefetch_batches(add_delay(load_batch), steps)
    )
    stub_capture(record_capture)
    assert reid_dist.train(tiny_recipe, out=tmp_path / "graph", **settings)["settings"]["cuda_graph"]
    capture_index = events.index("capture starts")
    assert events[capture_index - 1 : capture_index + 3] == [
        "batch ends",
        "capture starts",
        "capture ends",
        "batch starts",
    ]
    assert_same_run(tmp_path / "eager", tmp_path / "graph")


def test_failed_capture_with_auto_falls_back_to_eager_mode(finished_run, tiny_recipe, tmp_path, stub_capture, caplog):
    stub_capture(raise_capture_error)
    assert not reid_dist.train(tiny_recipe, out=tmp_path)["settings"]["cuda_graph"]
    assert "Training continues without a CUDA graph, which could not be captured: operation failed" in caplog.text
    assert_same_run(finished_run, tmp_path)


@pytest.mark.parametrize("setting", ["auto", True])
def test_fatal_capture_error_names_the_flag(tiny_recipe, tmp_path, monkeypatch, stub_capture, setting):
    def simulate_unrecoverable_error():
        monkeypatch.setattr(torch.Tensor, "backward", raise_capture_error)
        raise_capture_error()

    stub_capture(simulate_unrecoverable_error if setting == "auto" else raise_capture_error)
    with pytest.raises(RunError, match=r"during capture\nRerun with --train.cuda_graph false"):
        reid_dist.train(tiny_recipe, out=tmp_path, train={"cuda_graph": setting})


def test_auto_compile_depends_on_image_count_and_cache_state(tiny_recipe, tmp_path, monkeypatch, enable_graph_capture):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def should_compile(image_count, **overrides):
        recipe = load_recipe(tiny_recipe, overrides)
        sampler = load_training_data(recipe, CPU_CONTEXT).sampler
        return runtime_settings.select_runtime_settings(recipe, sampler, CPU_CONTEXT, image_count // 16).compile

    assert should_compile(20 * 101 * 128)  # cadnet_fast on Market-1501
    assert not should_compile(100_000)
    compile_cache.write_warm_marker(load_recipe(tiny_recipe), 12, CPU_CONTEXT)
    assert should_compile(100_000)
    assert should_compile(100_000, seed=1, train={"lr": 1e-2})
    assert not should_compile(100_000, model={"width": 64})
    assert not should_compile(20_000)
