"""Runs each measurement in a separate process, and writes the results after each one."""

import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from reid_dist.distributed import hardware
from reid_dist.storage.files import write_json, write_text
from reid_dist.storage.ownership import MARKER


@dataclass
class BenchmarkRun:
    """Holds the options and results of one benchmark run."""

    data: Path
    out: Path
    recipes: list[str]
    seconds: float
    """Sets the duration of each rate measurement, excluding warm-up."""
    match: str = ""
    rows: list[dict[str, Any]] = field(default_factory=list)

    def includes_case(self, case: str) -> bool:
        """Return whether `case` matches the `--match` expression."""
        return bool(re.search(self.match, case))

    def measure_case(self, case: str, unit: str, function: Callable[..., float], *arguments: Any) -> None:
        """Record what `function` returns in a fresh process, with that process's peak memory."""
        if not self.includes_case(case):
            return
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            value, peak = process.submit(_call_with_peak_memory, function, *arguments).result()
        self.record_result(case, unit, value, peak)

    def record_result(self, case: str, unit: str, value: float, peak: float | None = None) -> None:
        """Add a row, and rewrite results.json and results.md."""
        self.rows.append({"case": case, "value": value, "unit": unit, "peak_gb": peak})
        environment = {"device": hardware.get_device_name(get_device()), "versions": hardware.get_package_versions()}
        self.out.mkdir(parents=True, exist_ok=True)
        write_json(self.out / "results.json", environment | {"rows": self.rows})
        lines = [
            f"| {row['case']} | {row['value']:.4g} {row['unit']} | {_format_gb(row['peak_gb'])} |" for row in self.rows
        ]
        header = [f"<!-- {MARKER} -->", environment["device"], "", "| Case | Result | Peak GB |", "|---|---|---|"]
        write_text(self.out / "results.md", "\n".join(map(str, [*header, *lines, ""])))
        print(lines[-1], flush=True)


def get_device() -> torch.device:
    """Return the GPU if one is available, otherwise the CPU."""
    return hardware.select_device("auto")


def measure_call_rate(
    call: Callable[[], object], seconds: float, warmup_calls: int | None = None, min_calls: int = 2
) -> float:
    """Return the calls per second. On a GPU the default warm-up covers compilation, autotuning and graph capture."""
    for _ in range(warmup_calls if warmup_calls is not None else 20 if get_device().type == "cuda" else 2):
        call()
    _synchronize_device()
    start, call_count = time.perf_counter(), 0
    while call_count < min_calls or time.perf_counter() - start < seconds:
        call()
        call_count += 1
    _synchronize_device()
    return call_count / (time.perf_counter() - start)


def measure_seconds(call: Callable[[], object]) -> float:
    """Return the duration of one call in seconds."""
    start = time.perf_counter()
    call()
    _synchronize_device()
    return time.perf_counter() - start


def read_peak_memory_gb(pid: int) -> float:
    """Return the peak resident memory of process `pid` in GB."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) * 1024 / 1e9


def _synchronize_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _call_with_peak_memory(function: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    value = function(*arguments)
    if torch.cuda.is_initialized():
        return value, torch.cuda.max_memory_reserved() / 1e9
    return value, read_peak_memory_gb(os.getpid())


def _format_gb(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
