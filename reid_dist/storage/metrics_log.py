"""Reads and appends to metrics.jsonl."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reid_dist.storage.files import write_text

log = logging.getLogger(__name__)

FILE_NAME = "metrics.jsonl"


def read_metrics(run_directory: Path) -> list[dict[str, Any]]:
    """Return the records of metrics.jsonl in `run_directory`, up to the first truncated line."""
    records = []
    path = run_directory / FILE_NAME
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            records.append(json.loads(line))
        except ValueError:
            break
    return records


class MetricsLog:
    """Appends one record per step. Records after `from_step` are dropped, since a resumed run repeats those steps."""

    def __init__(self, run_directory: Path, from_step: int) -> None:
        self.path = run_directory / FILE_NAME
        self._pending_bytes = b""
        self.records = [record for record in read_metrics(run_directory) if record["step"] <= from_step]
        write_text(self.path, "".join(json.dumps(record) + "\n" for record in self.records))

    def append_record(self, record: Mapping[str, float]) -> None:
        """Append `record`. If the write fails, as on a full disk, the next call retries it."""
        self.records.append(dict(record))
        was_failing = bool(self._pending_bytes)
        self._pending_bytes += f"{json.dumps(record)}\n".encode()
        try:
            with self.path.open("ab", buffering=0) as file:
                while self._pending_bytes:
                    self._pending_bytes = self._pending_bytes[file.write(self._pending_bytes) :]
        except OSError as error:
            if not was_failing:
                log.warning("Cannot write %s: %s. Training continues and retries the write.", self.path, error.strerror)
