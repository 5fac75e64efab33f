"""Runs one training step on fake CUDA tensors, which follow CUDA's device and autocast rules."""

import pytest
import torch
from support import TINY
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reid_dist.config.recipes import load_recipe
from reid_dist.data.pipeline.batches import Batch
from reid_dist.distributed.context import DistributedContext
from reid_dist.training import model_with_loss as model_with_loss_module
from reid_dist.training.engines.ddp import DdpEngine
from reid_dist.training.model_with_loss import ModelWithLoss
from reid_dist.training.optimizer import get_optimizer_state_names
from reid_dist.training.runtime_settings import RuntimeSettings
from reid_dist.training.state import TrainState

CUDA = torch.device("cuda", 0)
COSFACE = {"loss.cosine_scale": 64, "model.pooling": "gem", "model.width": None}
CASES = {
    "cadnet": {},
    "cosface": COSFACE,
    "pseudo-labels": {"data.labels": "clustered"},
    "fp16": {"train.precision": "fp16", "model.name": "gabor_resnet"},
    "sgd with grouped BatchNorm": {
        "train.optimizer": "sgd",
        "train.freeze_epochs": 1,
        "train.norm_batch": 8,
        "loss.extra": {"circle": 1, "soft_triplet": 1, "custom_code:learned_centers": 1},
    },
    "vit": {"model.name": "baseline", "model.backbone": "test_vit", "model.pooling": "token", "data.size": [32, 32]},
}


class GraphSafetyChecker(TorchDispatchMode):
    """Records operators that a CUDA graph cannot replay: host-device copies, host reads and random numbers."""

    def __init__(self):
        super().__init__()
        self.violations = []
        self.operator_names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = str(operator)
        self.operator_names.add(name)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(part in name for part in ("_fused_sgd", "_fused_adam", "_amp_")):  # these have no fake kernels
            if not all(tensor.is_cuda for tensor in inputs):
                self.violations.append(name)
            return args[0] if "update_scale" in name else None
        if any(part in name for part in ("_local_scalar_dense", "lift_fresh", "rand", "bernoulli", "dropout")):
            raise RuntimeError(f"{name} cannot be replayed")
        output = operator(*args, **(kwargs or {}))
        tensors = inputs + [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        if not name.startswith("prim.") and len({tensor.device.type for tensor in tensors if tensor.dim()}) > 1:
            self.violations.append(name)
        return output


def move_to_fake_device(module, device, memory_format):
    """Replaces `Module.to`, which cannot swap real tensors for fake ones."""
    for layer in module.modules():
        for tensors in layer._parameters, layer._buffers:
            for name, tensor in tensors.items():
                if tensor is not None:
                    layout = memory_format if tensor.dim() == 4 else torch.contiguous_format
                    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device, memory_format=layout)
                    is_parameter = tensors is layer._parameters
                    tensors[name] = torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake
    return module


@pytest.fixture
def run_fake_step(monkeypatch):
    """Return a function that runs `DdpEngine.run_step`. The autograd engine needs a driver, so it is bypassed."""
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *args, **kwargs: True)
    for name in "_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check":
        monkeypatch.setattr(torch.optim.Optimizer, name, lambda optimizer: None, raising=False)
    monkeypatch.setattr(ModelWithLoss, "to", move_to_fake_device)

    def run_step(overrides):
        recipe = load_recipe(None, TINY | {"train.precision": "bf16"} | overrides)
        model_with_loss = ModelWithLoss(recipe, 12, DistributedContext(CUDA))
        get_optimizer_state_names(recipe.train)  # caches the result of a step on real tensors

        def allocate_gradients(loss):
            for parameter in model_with_loss.parameters():
                parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None

        with FakeTensorMode(allow_non_fake_inputs=True), monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "backward", allocate_gradients)
            settings = RuntimeSettings(recipe.train.precision, "torch", cached=True, compile=False, cuda_graph=False)
            engine = DdpEngine(model_with_loss, TrainState({}), recipe, settings, DistributedContext(CUDA))
            network = model_with_loss.network
            batch = Batch(
                torch.empty(16, *recipe.data.size, 3, dtype=torch.uint8, device=CUDA),
                torch.empty(16, dtype=torch.long, device=CUDA),
                torch.empty(16, len(network.branches), network.width, dtype=torch.bool, device=CUDA),
            )
            with GraphSafetyChecker() as checker:
                terms = engine.run_step(batch, 1e-3, 1e-4)
        if checker.violations:
            raise RuntimeError(f"{checker.violations} mix devices")
        return terms, checker.operator_names

    return run_step


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_training_step_stays_on_the_gpu(run_fake_step, case):
    terms, operator_names = run_fake_step(CASES[case])
    assert (terms.device, terms.dtype) == (CUDA, torch.float32)
    assert any("_fused_" in name for name in operator_names)


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (lambda logits, labels: logits + torch.arange(logits.shape[-1]), "device"),
        (lambda logits, labels: logits * (1 if labels.max() > 0 else 2), "_local_scalar_dense"),
        (lambda logits, labels: logits + torch.ones(logits.shape[-1]).to(logits.device), "_to_copy"),
        (lambda logits, labels: logits + torch.rand_like(logits), "rand_like"),
    ],
    ids=["CPU tensor", "host read", "host-to-device copy", "random numbers"],
)
def test_injected_fault_is_detected(run_fake_step, monkeypatch, inject_fault, message):
    monkeypatch.setattr(
        model_with_loss_module, "compute_cosface_logits", lambda logits, labels, *_: inject_fault(logits, labels)
    )
    with pytest.raises(RuntimeError, match=message):
        run_fake_step(COSFACE)
