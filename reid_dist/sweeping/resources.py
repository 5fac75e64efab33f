"""Computes the resources that each trial requests from Ray."""

import logging
import math

import ray

from reid_dist.errors import UserError
from reid_dist.sweeping.space import Sweep

log = logging.getLogger(__name__)


def compute_trial_resources(sweep: Sweep, is_local: bool) -> tuple[dict[str, float], int]:
    """Return one trial's resource request, as {"cpu": count, "gpu": count}, and its rank count."""
    search = sweep.search
    device = sweep.base.device
    available = ray.cluster_resources()
    gpus = search.gpus_per_trial
    if gpus is None:
        gpus = int(device == "cuda" or (device == "auto" and ("GPU" in available or _can_add_gpus())))
        if not (gpus or is_local) and device == "auto":
            log.warning("This Ray cluster has no GPU, so trials use CPUs. To wait for GPUs, give --gpus_per_trial 1.")
    rank_count = search.ranks_per_trial or max(1, math.ceil(gpus))
    cpus: float = search.cpus_per_trial or rank_count
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    cpu_limit = min((gpus * node.get("CPU", 0) / node["GPU"] for node in nodes), default=cpus)
    if gpus and cpu_limit < cpus and not search.cpus_per_trial:  # requesting more CPUs would leave GPUs idle
        cpus = math.floor(cpu_limit) or math.floor(cpu_limit * 1000) / 1000
        log.warning("Only %g CPUs for %d ranks will slow each trial. Raise sbatch --cpus-per-task.", cpus, rank_count)
    requested = {"cpu": cpus, "gpu": gpus}
    for kind, count in requested.items():
        if is_local and count > (capacity := available.get(kind.upper(), 0)):  # a remote cluster may autoscale
            raise UserError(
                f"A trial requires {count:g} {kind.upper()}s ({kind}s_per_trial), but Ray has {capacity:g}."
            )
    return requested, rank_count


def _can_add_gpus() -> bool:
    """Return whether the autoscaler has a node type with GPUs. Ray has no public API for this."""
    from ray._private.state import state

    return bool((state.get_max_resources_from_cluster_config() or {}).get("GPU"))
