"""Runs under torchrun, trains each case of a JSON list and copies the run directory after each step in `stops`."""

import json
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from smooth_operators import use_smooth_operators

import reid_dist
from reid_dist.distributed.launcher import get_rank_info
from reid_dist.training.model_with_loss import ModelWithLoss


def check_alignment(module, inputs):
    """Assert the 16-byte weight alignment that GPU kernels require and CPU kernels do not."""
    misaligned = [name for name, weight in module.named_parameters(recurse=False) if weight.data_ptr() % 16]
    assert not misaligned, f"{misaligned} of {type(module).__name__} are not 16-byte aligned"


def forward_with_checks(self, *batch):
    """Register the alignment hooks on the first call, so that they run after ZeRO-3's weight-gathering hooks."""
    if not torch.compiler.is_compiling() and not hasattr(self, "alignment_hooks"):
        self.alignment_hooks = [module.register_forward_pre_hook(check_alignment) for module in self.modules()]
    return original_forward(self, *batch)


original_forward = ModelWithLoss.forward
ModelWithLoss.forward = forward_with_checks
torch.set_printoptions(threshold=1, edgeitems=1)  # ZeRO-3 formats tensors for debug messages that it discards

for case in json.loads(Path(sys.argv[1]).read_text()):
    operator_context = use_smooth_operators if case.pop("smooth_operators", False) else nullcontext
    for stop_step in case.pop("stops"):
        with operator_context():
            reid_dist.train(**case, train={"max_steps": stop_step})
        if get_rank_info().rank == 0:
            shutil.copytree(case["out"], f"{case['out']} at {stop_step}")
