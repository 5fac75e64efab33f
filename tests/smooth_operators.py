"""Replaces the operators whose gradients are discontinuous.

Among a million activations some are within rounding error of a ReLU's threshold or of a tie for a maximum. The
selected branch depends on the summation order, so it changes with the world size and the CPU, and one such
activation can change the gradient by more than 1e-4. With smooth operators a difference of that size is a bug.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F

from reid_dist.models import heads


def apply_average_pool2d(
    inputs, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False
):
    return F.avg_pool2d(inputs, kernel_size, stride, padding, ceil_mode)


@contextmanager
def use_smooth_operators():
    replacements = [
        (F, "relu", F.silu),
        (F, "hardswish", F.silu),
        (F, "hardsigmoid", lambda inputs, inplace=False: inputs.sigmoid()),
        (F, "max_pool2d", apply_average_pool2d),
        (torch.Tensor, "relu", F.silu),
    ]
    with ExitStack() as stack:
        stack.enter_context(patch.dict(heads._POOLING, max=lambda maps: maps.flatten(2).logsumexp(2)))
        for target, name, replacement in replacements:
            stack.enter_context(patch.object(target, name, replacement))
        yield
