"""Runs under torchrun, and prints the distributed gradient's relative error against one eager process."""

import json

import torch
from support import TINY
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from reid_dist.config.recipes import load_recipe
from reid_dist.distributed.context import DistributedContext, init_distributed
from reid_dist.training.model_with_loss import ModelWithLoss

RECIPE = load_recipe(None, TINY | {"model.name": "resnet", "loss.extra": {"custom_code:learned_centers": 1}})
IMAGES = torch.randint(256, (16, 32, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def compute_gradient(context, is_compiled):
    model_with_loss = ModelWithLoss(RECIPE, 12, context)
    for module in model_with_loss.modules():
        if isinstance(module, _BatchNorm):
            torch.nn.init.ones_(module.weight)  # timm zeroes each block's last scale, and so its branch's gradients
    if is_compiled:
        model_with_loss.compile(fullgraph=True, dynamic=False, backend="aot_eager")
    module = DistributedDataParallel(model_with_loss) if context.world_size > 1 else model_with_loss
    images = IMAGES[context.get_rank_slice(16)].clone()
    module(images, torch.arange(16) // 4, torch.ones(len(images), 1, 32, dtype=torch.bool))[0].backward()
    return torch.cat([parameter.grad.flatten() for parameter in model_with_loss.parameters()])


with init_distributed("cpu") as context:
    expected = compute_gradient(DistributedContext(context.device), is_compiled=False)
    errors = {
        name: ((compute_gradient(context, name == "compiled") - expected).norm() / expected.norm()).item()
        for name in ("eager", "compiled")
    }
    if context.is_main_process:
        print(json.dumps(errors))
