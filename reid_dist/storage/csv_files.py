"""Writes CSV files that a spreadsheet application can open safely."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from reid_dist.storage.files import write_atomically
from reid_dist.storage.ownership import check_overwrite_allowed

_FORMULA = re.compile(r"'*[-=+@\t\r]")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write `path` atomically, and prefix an apostrophe to cells that a spreadsheet would run as a formula."""
    check_overwrite_allowed(path, marker=f"\ufeff{header[0]},")  # CSV has no comments, so the header is the marker
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in row] for row in rows)


def unescape_cell(cell: str) -> str:
    """Return `cell` without the apostrophe that `write_csv` added."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
