"""Simulates a rank that is blocked in a replayed collective: its step finishes once `step_finished` exists."""

from pathlib import Path
from types import SimpleNamespace

import torch

from reid_dist.config.schema import Recipe
from reid_dist.distributed.context import init_distributed
from reid_dist.training.meter import StepMeter

with init_distributed("cpu") as context:
    meter = StepMeter(context, Recipe())
    meter.add_step(1, torch.ones(4))
    meter.events.append(SimpleNamespace(query=Path("step_finished").exists))
    print("waiting", flush=True)
    assert meter.read_metrics()["loss"] == 1
