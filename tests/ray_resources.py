"""Prints a trial's resource request on several cluster types. Ray's GPUs are logical, so no device is needed."""

import json

import ray
from ray.core.generated.autoscaler_pb2 import ClusterConfig

from reid_dist.sweeping.resources import compute_trial_resources
from reid_dist.sweeping.space import load_sweep

sweep = load_sweep("reduction", {"out": "unused"})
requests = {}
options = {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 100 << 20}
with ray.init("local", num_gpus=4, **options):
    requests["one core for four GPUs"], _ = compute_trial_resources(sweep, is_local=False)
with ray.init("local", num_gpus=0, **options):
    requests["no GPU"], _ = compute_trial_resources(sweep, is_local=False)
    config = ClusterConfig(node_group_configs=[{"name": "gpu", "resources": {"CPU": 8, "GPU": 1}, "max_count": 4}])
    ray.experimental.internal_kv.internal_kv_get_gcs_client().report_cluster_config(config.SerializeToString())
    requests["autoscaled GPU"], _ = compute_trial_resources(sweep, is_local=False)
print(json.dumps(requests))
