"""Implements the DeepSpeed engine for ZeRO stages 0 to 3, with the same `TrainState` as DDP."""

import os
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_dist.config.schema import Recipe
from reid_dist.data.pipeline.batches import Batch
from reid_dist.distributed.context import DistributedContext
from reid_dist.distributed.launcher import patch_environment
from reid_dist.training import optimizer
from reid_dist.training.model_with_loss import ModelWithLoss
from reid_dist.training.state import TrainState, copy_to_cpu


class DeepSpeedEngine:
    """Implements `Engine` with optional sharding of optimizer state, gradients and weights across ranks."""

    uses_graph = False

    def __init__(self, model: ModelWithLoss, state: TrainState, recipe: Recipe, context: DistributedContext) -> None:
        self.deepspeed = import_deepspeed(context.device)
        self.model_with_loss = model.to(context.device)
        self.context = context
        self.stage = recipe.deepspeed.zero_stage
        if self.stage == 3 and context.world_size == 1:
            # With one rank, stage 3 shards nothing and computes directly from a flat buffer with unaligned weights.
            self.stage = 2
        self.optimizer = optimizer.create_optimizer(model, recipe.train)
        self.train_config = recipe.train
        # The model stays fp32: `ModelWithLoss` applies autocast, and gradients are averaged in fp32 as under DDP.
        config = {
            "train_batch_size": recipe.train.batch_size,
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,  # for SGD, which this project's tests cover
            # The gradient norm and the throughput timer would each force a host sync in every step.
            "zero_optimization": {
                "stage": self.stage,
                "parameter_alignment": True,  # GPU kernels need every weight to start on a 16-byte boundary
                "reduce_bucket_size": 1 << 24,
                "compute_grad_norm": self.stage not in (1, 2),  # the other stages require it
            },
            "timers": {"throughput": {"enabled": False}},
        }
        with ExitStack() as stack:
            # DeepSpeed uses LOCAL_RANK as the GPU index, which is wrong if a rank has one visible GPU or shares it.
            stack.enter_context(patch_environment({"LOCAL_RANK": str(context.device.index or 0)}))
            self.engine, *_ = self.deepspeed.initialize(model=model, optimizer=self.optimizer, config=config)
            stack.callback(self.engine.destroy)
            self._allocate_state(state.counters)
            if state.optimizer:
                self._restore_state(state)
            self.exit_stack = stack.pop_all()

    def step(self, batch: Batch, lr: float, backbone_lr: float) -> Tensor:
        for group in self.optimizer.param_groups:
            group["lr"] = backbone_lr if group["backbone"] else lr
        loss, losses = self.engine(*batch)
        self.engine.backward(loss)
        self.engine.step()
        return losses

    def snapshot_state(self) -> TrainState:
        utils = self.deepspeed.utils
        parameters = dict(self.model_with_loss.named_parameters(remove_duplicate=False))

        def gather_parameter(parameter: Tensor) -> Tensor:
            if self.stage == 3 and parameter.requires_grad:
                return copy_to_cpu(utils.safe_get_full_fp32_param(parameter))
            with self.deepspeed.zero.GatheredParameters([parameter], enabled=self.stage == 3):
                return copy_to_cpu(parameter)

        def gather_slot(parameter: Tensor, slot: str) -> Tensor:
            gathered = utils.safe_get_full_optimizer_state(parameter, slot) if self.stage else None
            return copy_to_cpu(self.optimizer.state[parameter][slot] if gathered is None else gathered)

        weights = {
            name: gather_parameter(parameters[name]) if name in parameters else copy_to_cpu(tensor)
            for name, tensor in self.model_with_loss.state_dict().items()
        }
        trainable = optimizer.get_trainable_parameters(self.model_with_loss)
        slots = {
            slot: {name: gather_slot(parameter, slot) for name, parameter in trainable.items()}
            for slot in optimizer.get_optimizer_state_names(self.train_config)[0]
        }
        return TrainState(weights, slots, optimizer.get_optimizer_counters(self.optimizer, self.train_config))

    def _allocate_state(self, counters: dict[str, Tensor]) -> None:
        zero = self.engine.optimizer
        shards = (shard for group in self.optimizer.param_groups for shard in group["params"])
        parameters = zero.fp32_partitioned_groups_flat if self.stage == 3 else shards
        optimizer.allocate_state(self.optimizer, self.train_config, parameters, counters)
        if self.stage in (1, 2):
            # By default DeepSpeed links moments to parameters after the first group's first step, which is
            # too late for loading a checkpoint and too early for the second group.
            zero._lazy_init_hp_params_optimizer_state()

    def _restore_state(self, state: TrainState) -> None:
        utils = self.deepspeed.utils
        for name, parameter in optimizer.get_trainable_parameters(self.model_with_loss).items():
            for slot, tensors in state.optimizer.items():
                saved = tensors[name].to(self.context.device)
                if self.stage == 3:  # safe_set_full_* fails in stage 3 unless world_size divides numel()
                    padded = F.pad(saved.flatten(), (0, -saved.numel() % self.context.world_size))
                    shard = padded[self.context.get_rank_slice(len(padded))]
                    utils.safe_set_local_optimizer_state(parameter, shard, slot)
                elif self.stage:
                    utils.safe_set_full_optimizer_state(parameter, saved, slot)
                else:
                    self.optimizer.state[parameter][slot].copy_(saved)

    def close(self) -> None:
        self.exit_stack.close()


def import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type  # read on import; the default is any visible GPU
    import deepspeed

    # On a CPU, DeepSpeed would compile this inference-only operator, which requires a toolchain.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
