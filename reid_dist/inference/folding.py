"""Folds reparametrized weights and BatchNorm layers into standard layers for inference."""

import copy
from collections import Counter, defaultdict
from typing import Any, cast

import torch
from timm.layers import Conv2dSame
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from reid_dist.distributed.batch_norm import get_fused_activation
from reid_dist.models.attention import SpectralLinear
from reid_dist.models.gabor import GaborConv2d
from reid_dist.models.network import ReidNetwork
from reid_dist.models.probing import count_autograd_consumers, register_forward_hooks


@torch.inference_mode(False)
@torch.no_grad()
def fuse_modules(trained: ReidNetwork) -> ReidNetwork:
    """Return an equivalent copy of `trained` with precomputed spectral norms and Gabor kernels, and fused BatchNorm."""
    network = copy.deepcopy(trained).eval().requires_grad_(False)
    for name, module in list(network.named_modules()):
        if isinstance(module, SpectralLinear | GaborConv2d):
            network.set_submodule(name, _create_static_layer(module).eval())
    for layer_name, norm_name in _find_fusable_pairs(network):
        layer, norm = cast(Any, map(network.get_submodule, (layer_name, norm_name)))
        fuse = fuse_linear_bn_eval if isinstance(layer, nn.Linear) else fuse_conv_bn_eval
        network.set_submodule(layer_name, fuse(layer, norm))
        network.set_submodule(norm_name, get_fused_activation(norm) or nn.Identity())
    return network.eval().requires_grad_(False)


def _find_fusable_pairs(network: ReidNetwork) -> list[tuple[str, str]]:
    """Return the (layer, BatchNorm) name pairs in which the BatchNorm is the only consumer of the layer's output."""
    names = defaultdict(list)
    calls = Counter[nn.Module]()
    producers, norm_inputs = {}, {}
    for name, module in network.named_modules(remove_duplicate=False):
        names[module].append(name)

    def record_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        calls[module] += 1
        if not (isinstance(module, _BatchNorm) and module.track_running_stats and module.affine):
            return
        if get_fused_activation(module) is not None:
            norm_inputs[module] = inputs[0].grad_fn

    def record_output(module: nn.Module, inputs: Any, output: Tensor) -> None:
        if type(module) in (nn.Conv2d, Conv2dSame) or (type(module) is nn.Linear and output.dim() == 2):
            producers[output.grad_fn] = module

    with torch.enable_grad(), register_forward_hooks(network, record_input, record_output):
        consumers = count_autograd_consumers(network.run_probe())
    pairs = [(producers.get(node), norm) for norm, node in norm_inputs.items() if consumers[node] == 1]
    unshared = {module for module, count in calls.items() if count == len(names[module]) == 1}
    return [(names[layer][0], names[norm][0]) for layer, norm in pairs if layer in unshared and norm in unshared]


def _create_static_layer(module: SpectralLinear | GaborConv2d) -> nn.Module:
    weight = module.compute_effective_weight()
    out_channels, in_channels = weight.shape[:2]
    layer: nn.Linear | nn.Conv2d
    if isinstance(module, SpectralLinear):
        layer = nn.Linear(in_channels, out_channels, bias=False, device="meta")
    else:
        geometry = module.size, module.stride, module.padding
        layer = nn.Conv2d(in_channels * module.groups, out_channels, *geometry, groups=module.groups, device="meta")
    layer.weight, layer.bias = nn.Parameter(weight), module.bias
    return layer
