"""Time reid-dist on this machine, on its GPU if it has one. Writes results.md and results.json."""

import argparse
from pathlib import Path

from benchmarks import commands, inference, interfaces, retrieval, tracking, training, video
from benchmarks.harness import BenchmarkRun

GROUPS = {
    group.__name__.removeprefix("benchmark_"): group
    for group in (
        training.benchmark_training,
        training.benchmark_loaders,
        inference.benchmark_inference,
        retrieval.benchmark_retrieval,
        tracking.benchmark_tracking,
        video.benchmark_video,
        commands.benchmark_commands,
        interfaces.benchmark_interfaces,
        commands.benchmark_scale,
        commands.benchmark_sweeps,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="Market-1501, or another dataset")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--recipes", nargs="+", default=["cadnet_market1501", "gabor_market1501", "cadnet_cpu"])
    parser.add_argument("--match", default="", help="run only the cases that match this regular expression")
    parser.add_argument("--seconds", type=float, default=15, help="how long each rate is timed for")
    options = vars(parser.parse_args())
    groups = options.pop("groups")
    benchmark = BenchmarkRun(**options)
    for name in groups:
        GROUPS[name](benchmark)
