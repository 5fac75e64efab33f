"""Analyzes a module's autograd graph and random number use by running it on synthetic images."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Size = tuple[int, int]
Hook = Callable[..., None]


def extract_features(model: Any, images: Tensor) -> Any:
    """Call `model.forward_features` if it exists, as in timm models, and otherwise `model`."""
    return getattr(model, "forward_features", model)(images)


def create_probe_images(size: Size) -> Tensor:
    """Return normalized random images of shape (2, 3, H, W), without advancing the global RNG."""
    return torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))


def count_autograd_consumers(output: Tensor) -> Counter[Any]:
    """Count the operations that consume each node of the autograd graph of `output`."""
    counts = Counter[Any]()
    unvisited = [output.grad_fn] if output.grad_fn else []
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None:
                counts[node] += 1
                unvisited += [node] if counts[node] == 1 else []
    return counts


def find_used_parameters(model: nn.Module, output: Tensor) -> set[Tensor]:
    """Return the parameters of `model` that receive a gradient from `output`."""
    leaves = {node.variable for node in count_autograd_consumers(output) if hasattr(node, "variable")}
    return leaves & set(model.parameters())


@contextmanager
def register_forward_hooks(model: nn.Module, pre_hook: Hook, post_hook: Hook) -> Iterator[None]:
    """Call `pre_hook(module, inputs)` and `post_hook(module, inputs, output)` around each module's forward pass."""
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(pre_hook))
            hooks.enter_context(module.register_forward_hook(post_hook))
        yield


def find_stochastic_modules(model: nn.Module, run_forward: Callable[[], object]) -> list[nn.Module]:
    """Return the modules that advance the RNG in `run_forward`, not counting calls within their submodules."""
    modules = []
    states = list[Tensor]()

    def check_rng_state(module: nn.Module, *_: Any) -> None:
        if not torch.equal(state := states.pop(), torch.get_rng_state()):
            modules.append(module)
            torch.set_rng_state(state)  # prevents attributing the RNG use to parent modules

    with register_forward_hooks(model, lambda *_: states.append(torch.get_rng_state()), check_rng_state):
        run_forward()
    return modules
