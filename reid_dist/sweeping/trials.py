"""Stores the trial records of a sweep. Resuming needs only these records, and no Ray state."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from reid_dist.storage.files import read_json, write_json


@dataclass
class Trial:
    """Stores one combination of swept values, with its status and scores."""

    number: int
    settings: dict[str, Any]
    status: str = "waiting"
    """Is "waiting" or "running", then "finished", "stopped" (by ASHA) or "failed"."""
    reason: str = ""
    seconds: float = 0.0
    history: list[tuple[float, float]] = field(default_factory=list)
    """Lists the first seed's (epoch, held-out score) pairs, which ASHA compares."""
    scores: list[dict[str, float]] = field(default_factory=list)
    """Lists the scores of each finished seed."""

    @property
    def has_ended(self) -> bool:
        """Return whether the status is final, so that a resumed sweep skips this trial."""
        return self.status not in ("waiting", "running")

    def compute_mean(self, metric: str) -> float:
        """Return the mean of `metric` over the seeds."""
        return fmean(scores[metric] for scores in self.scores)

    def compute_std(self, metric: str) -> float | None:
        """Return the sample standard deviation of `metric` over the seeds, or None for a single seed."""
        return stdev(scores[metric] for scores in self.scores) if len(self.scores) > 1 else None

    def get_directory(self, sweep_directory: Path) -> Path:
        """Return the directory that contains trial.json and one run directory per seed."""
        return sweep_directory / "trials" / f"{self.number:04d}"

    def list_run_directories(self, sweep_directory: Path) -> list[Path]:
        """Return the per-seed run directories that contain result.json."""
        return sorted(path.parent for path in self.get_directory(sweep_directory).glob("seed-*/result.json"))

    def save(self, sweep_directory: Path) -> None:
        self.get_directory(sweep_directory).mkdir(parents=True, exist_ok=True)
        write_json(self.get_directory(sweep_directory) / "trial.json", asdict(self))


def read_trials(sweep_directory: Path) -> list[Trial]:
    """Read the records of all started trials, sorted by trial number."""
    paths = sweep_directory.glob("trials/*/trial.json")
    return sorted((Trial(**read_json(path)) for path in paths), key=lambda trial: trial.number)
