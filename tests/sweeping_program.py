"""Starts a separate Ray instance before and after it sweeps a search space twice."""

import sys

import ray

import reid_dist


def run_separate_ray_instance():
    with ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20):
        assert ray.get(ray.put(1)) == 1


run_separate_ray_instance()
for output_directory in "first", "second":
    reid_dist.sweep(sys.argv[1], out=output_directory)
run_separate_ray_instance()
