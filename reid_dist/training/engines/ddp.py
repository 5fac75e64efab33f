"""Implements the default engine: a fused optimizer under DDP, with optional compilation and CUDA graph replay."""

import warnings
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from reid_dist.config.schema import Recipe
from reid_dist.data.pipeline.batches import Batch
from reid_dist.distributed.context import DistributedContext
from reid_dist.training import optimizer
from reid_dist.training.engines import compile_cache
from reid_dist.training.engines.cuda_graph import CudaGraphCapturer, GraphedStep
from reid_dist.training.model_with_loss import ModelWithLoss
from reid_dist.training.optimizer import create_optimizer
from reid_dist.training.runtime_settings import RuntimeSettings
from reid_dist.training.state import TrainState, copy_to_cpu


class DdpEngine:
    """Implements `Engine` for one or more processes."""

    def __init__(
        self,
        model: ModelWithLoss,
        state: TrainState,
        recipe: Recipe,
        settings: RuntimeSettings,
        context: DistributedContext,
    ) -> None:
        self.device = context.device
        self.train_config = recipe.train
        self.model_with_loss = model.to(self.device, memory_format=model.network.memory_format)  # type: ignore[call-overload]
        self.optimizer = create_optimizer(model, recipe.train, capturable=settings.cuda_graph)
        for group in self.optimizer.param_groups:  # a captured graph reads the learning rate at each replay
            group["lr"] = torch.tensor(group["lr"], device=self.device)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=settings.precision == "fp16")
        self._restore_state(state)

        self.module: nn.Module = model
        if settings.compile:
            compile_cache.configure_cache(self.device)
            fullgraph = model.network.is_builtin and not recipe.loss.extra
            model.compile(fullgraph=fullgraph, dynamic=False)
        # DDP cannot recover from a backward pass that a failed capture has interrupted.
        optional = recipe.train.cuda_graph == "auto" and context.cpu_group is None
        capturer = CudaGraphCapturer(self.device) if settings.cuda_graph else None
        self.graph = GraphedStep(self._run_update, capturer, optional) if capturer else None
        if context.cpu_group is not None:
            with capturer.use_capture_stream() if capturer else nullcontext(), warnings.catch_warnings():
                # The replacement option is missing in torch 2.11 and would overwrite each rank's buffers at startup.
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
                self.module = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)

    @property
    def uses_graph(self) -> bool:
        return self.graph is not None and not self.graph.failed

    def step(self, batch: Batch, lr: float, backbone_lr: float) -> Tensor:
        for group in self.optimizer.param_groups:
            group["lr"].fill_(backbone_lr if group["backbone"] else lr)
        return self.graph(batch) if self.graph else self._run_update(batch)

    def _run_update(self, batch: Batch) -> Tensor:
        self.optimizer.zero_grad()
        loss, losses = self.module(*batch)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)  # a fused optimizer skips the step on overflow, without a host sync
        self.scaler.update()
        return losses

    def snapshot_state(self) -> TrainState:
        parameters = optimizer.get_trainable_parameters(self.model_with_loss)
        counters = optimizer.get_optimizer_counters(self.optimizer, self.train_config)
        if scaler := self.scaler.state_dict():
            counters["loss_scale"] = torch.tensor(scaler["scale"])
            counters["good_steps"] = torch.tensor(scaler["_growth_tracker"])
        weights = {name: copy_to_cpu(tensor) for name, tensor in self.model_with_loss.state_dict().items()}
        slots = {
            slot: {name: copy_to_cpu(self.optimizer.state[weight][slot]) for name, weight in parameters.items()}
            for slot in optimizer.get_optimizer_state_names(self.train_config)[0]
        }
        return TrainState(weights, slots, counters)

    def _restore_state(self, state: TrainState) -> None:
        parameters = optimizer.get_trainable_parameters(self.model_with_loss)
        optimizer.allocate_state(self.optimizer, self.train_config, parameters.values(), state.counters)
        for slot, saved in state.optimizer.items():
            for name, parameter in parameters.items():
                self.optimizer.state[parameter][slot].copy_(saved[name])
        if "loss_scale" in state.counters:
            scale = state.counters["loss_scale"].item()
            growth_tracker = state.counters["good_steps"].item()
            self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": scale, "_growth_tracker": growth_tracker})

    def close(self) -> None:
        if self.graph:
            self.graph.release()
