"""Tests and measures the GPU path in stages, each with a timeout and a saved result.

Run it again with the same --out to resume: finished stages are skipped, and training resumes from its checkpoint.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from reid_dist.storage.files import read_json, write_json

SAVE_TIMEOUT_SECONDS = 20
FAMILIES: dict[str, list[object]] = {
    "cadnet": ["cadnet_market1501"],
    "gabor": ["gabor_market1501"],
    "ibn": ["cadnet_fast", "--model.backbone", "resnet50_ibn_a"],
    "osnet": ["tracker", "--model.backbone", "osnet_x1_0", "--model.pretrained", "false"],
    "mobilenet": ["tracker"],
    "vit": ["vit_small"],
    "deepspeed": ["cadnet_fast", "--engine", "deepspeed"],
}

Stages = dict[str, list[object]]


def build_queue(data: Path, out: Path, rehearse: bool) -> list[Stages]:
    """Return groups of concurrent stages in order of priority, with each stage's Python arguments.

    A stage that is timed shares the card with nothing but a compile. A rehearsal is small enough for a CPU.
    """
    rehearsal_options = ["--model.backbone=test_resnet", "--model.pretrained=false", "--train.max_steps=2"]
    rehearsal_options += ["--train.compile=false", "--data.size=[32, 16]", "--model.pooling=gem", "--report=none"]

    def build_benchmark_command(*options: object) -> list[object]:
        recipe_options = ["--recipes", "demo", "--seconds", 0.5] if rehearse else ["--recipes", "cadnet_market1501"]
        return ["-m", "benchmarks", "--data", data, *recipe_options, "--groups", *options]

    def build_command(command: str, config: object, *options: object) -> list[object]:
        sweep_options = ["--gpus_per_trial=0", "--seeds=[0]"] if command == "sweep" else []
        rehearsal = rehearsal_options + sweep_options if rehearse else []
        return ["-m", "reid_dist", command, "--config", config, "--data.root", data, *options, *rehearsal]

    smoke_options = "--train.max_steps", 30, "--data.test", "false", "--report", "none"
    ablation_options = "--train.epochs=12", "--train.warmup_epochs=1", "--train.schedule=cosine"
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1"
    tests = "-m", "pytest", "-m", "gpu", "-v", "-k"
    groups: list[Stages] = [
        {
            "tests": [*tests, "not torchrun and not deepspeed"],
            "tests-ranks": [*tests, "torchrun or deepspeed"],
            "compile-paper": build_command("train", "cadnet_market1501", *smoke_options, "--train.compile", "true"),
            "sweep": build_command("sweep", "reduction", "--train.max_steps", 30, "--gpus_per_trial", 0.25),
        },
        {f"family-{name}": build_command("train", *options, *smoke_options) for name, options in FAMILIES.items()},
        {"fast-cold": build_command("train", "cadnet_fast", "--seed", 2)},  # nothing before it compiles this step
        {"fast-seed-0": build_command("train", "cadnet_fast")},
        {"fast-seed-1": build_command("train", "cadnet_fast", "--seed", 1)},
        {"fast-torchrun": [*torchrun, *build_command("train", "cadnet_fast")]},
        {
            "paper": build_command("train", "cadnet_market1501"),
            "compile-best": build_command("train", "cadnet_best", *smoke_options, "--train.compile", "true"),
        },
        {
            "speed": build_benchmark_command(
                "training", "--seconds", 0.5 if rehearse else 5, "--match", "(1501|demo): (st|.*(dali|Z))"
            )
        },
        {"best": build_command("train", "cadnet_best")},
        {"levers": build_command("sweep", "levers", "--trials", 1 if rehearse else 24, "--gpus_per_trial", 0.33)},
        {
            "inference": build_benchmark_command(
                "inference", "tracking", "--match", "1 at.*demo" if rehearse else "embed.*ours|frame"
            )
        },
        {
            "gabor": build_command("train", "gabor_market1501"),
            "resnet": build_command("train", "gabor_market1501", "--model.name", "resnet"),
            "gabor-unregularized": build_command("train", "gabor_market1501", "--loss.gabor_weight", 0),
        },
        {
            "ablation": build_command(
                "sweep",
                "ablation",
                *ablation_options,
                "--train.compile=false",
                "--data.test",
                "true",
                "--gpus_per_trial",
                0.33,
            )
        },
        {"tracker": build_command("train", "tracker"), "vit": build_command("train", "vit_small")},
    ]
    return [{n: [*a] if "pytest" in a else [*a, "--out", out / n] for n, a in group.items()} for group in groups]


def run_stage(arguments: list[object], log: Path, limit: float) -> dict[str, object]:
    """Run one stage. At the limit, `timeout` sends it and its children SIGTERM, on which training saves."""
    start = time.perf_counter()
    command = [
        "timeout",
        f"--kill-after={SAVE_TIMEOUT_SECONDS}",
        str(limit - SAVE_TIMEOUT_SECONDS),
        sys.executable,
        *map(str, arguments),
    ]
    with log.open("a") as file:
        status = subprocess.run(command, stdout=file, stderr=file, cwd=Path(__file__).parent.parent).returncode
    outcome = {0: "done", 124: "out of time"}.get(status, "failed")
    return {"outcome": outcome, "seconds": round(time.perf_counter() - start, 1)}


def read_stage_results(directory: Path) -> dict[str, object]:
    """Return the result files in the output directory of a stage."""
    tables = {path.name: path.read_text("utf-8-sig").splitlines() for path in directory.glob("trials.csv")}
    return {**{path.name: read_json(path) for path in directory.glob("result*.json")}, **tables}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    names = [name for group in build_queue(Path(), Path(), False) for name in group]
    parser.add_argument("stage", nargs="*", help="default: all of " + ", ".join(names))
    parser.add_argument("--data", type=Path, required=True, help="Market-1501")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--copy-to", type=Path, help="after each stage, copy summary.json and the stage's log here")
    parser.add_argument("--limit", type=float, default=520, help="seconds for each stage")
    parser.add_argument("--rehearse", action="store_true", help="tiny models and a few steps, to try this script")
    options = parser.parse_args()
    out = options.out.absolute()
    groups = build_queue(options.data.absolute(), out, options.rehearse)
    if unknown := set(options.stage) - set(names):
        parser.error(f"no such stage: {', '.join(unknown)}")
    out.mkdir(parents=True, exist_ok=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(out / "compiled")  # empty at first, so that fast-cold is cold
    summary_file = out / "summary.json"
    summary = read_json(summary_file) if summary_file.exists() else {}
    status = 0
    for group in groups:
        done = {name for name, entry in summary.items() if entry["attempts"][-1]["outcome"] == "done"}
        pending = [name for name in group if name not in done and name in (options.stage or group)]
        with ThreadPoolExecutor(len(group)) as pool:
            running = {
                name: pool.submit(run_stage, group[name], out / f"{name}.log", options.limit) for name in pending
            }
            for name, attempt in ((name, future.result()) for name, future in running.items()):
                summary.setdefault(name, {"attempts": []})["attempts"].append(attempt)
                summary[name] |= read_stage_results(out / name)
                write_json(summary_file, summary)
                log = out / f"{name}.log"
                for path in (summary_file, log) if options.copy_to else ():
                    shutil.copy(path, options.copy_to)
                print(f"{name}: {attempt}", *log.read_text().splitlines()[-12:], sep="\n  ", flush=True)
                status |= attempt["outcome"] != "done"
        if any(name.startswith("tests") and future.result()["outcome"] != "done" for name, future in running.items()):
            break  # there is no use in timing what is wrong
    return status


if __name__ == "__main__":
    sys.exit(main())
