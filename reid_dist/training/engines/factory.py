"""Creates the engine that a recipe selects."""

from reid_dist.config.schema import Recipe
from reid_dist.distributed import hardware
from reid_dist.distributed.context import DistributedContext
from reid_dist.inference.cpu_convolutions import convert_small_map_convolutions
from reid_dist.training.engines.ddp import DdpEngine
from reid_dist.training.model_with_loss import ModelWithLoss
from reid_dist.training.runtime_settings import RuntimeSettings
from reid_dist.training.state import Engine, TrainState


def create_engine(
    model: ModelWithLoss, state: TrainState, recipe: Recipe, settings: RuntimeSettings, context: DistributedContext
) -> Engine:
    """Load `state` into `model`, and return the engine of `recipe.engine`."""
    model.load_state_dict(state.get_rank_state_dict(context))
    if hardware.uses_cpu_bf16(context.device, settings.precision):
        convert_small_map_convolutions(model)
    if recipe.engine == "ddp":
        return DdpEngine(model, state, recipe, settings, context)
    from reid_dist.training.engines.deepspeed import DeepSpeedEngine

    return DeepSpeedEngine(model, state, recipe, context)
