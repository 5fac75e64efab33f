"""Stores boxes in a temporary SQLite database, so that memory use is independent of the length of a track file."""

import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

UNSET = -1  # the MOT format's value for a field that does not apply


class Box(NamedTuple):
    """Stores one row of a track file, in pixels."""

    line_number: int
    frame: int
    track_id: int
    left: float
    top: float
    width: float
    height: float
    confidence: float
    """Holds the tracker's score or, in ground truth, 1 for a valid box and 0 for an ignored one."""
    class_id: int
    visibility: float


class BoxTable:
    """Iterates over boxes in frame order. Conditions and expressions are SQL over the fields of `Box`."""

    def __init__(self, rows: Iterable[Sequence[float]]) -> None:
        # The empty name selects a private database that spills to an unlinked file.
        self._connection = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._connection.close)
        columns = (f"{name} {'INTEGER' if kind is int else 'REAL'}" for name, kind in Box.__annotations__.items())
        self._connection.execute(f"CREATE TABLE boxes ({', '.join(columns)})")
        self._connection.executemany(f"INSERT INTO boxes VALUES ({', '.join('?' * len(Box._fields))})", rows)

    def __iter__(self) -> Iterator[Box]:
        return self.iterate_boxes("TRUE")

    def __len__(self) -> int:
        return self.select_values("count(*)")[0]

    def iterate_boxes(self, condition: str) -> Iterator[Box]:
        """Yield the boxes that satisfy `condition`, ordered by frame and line number."""
        query = f"SELECT * FROM boxes WHERE {condition} ORDER BY frame, line_number"
        yield from map(partial(tuple.__new__, Box), self._connection.execute(query))

    def find_box(self, condition: str) -> Box | None:
        """Return the first inserted box that satisfies `condition`, or None."""
        row = self._connection.execute(f"SELECT * FROM boxes WHERE {condition} LIMIT 1").fetchone()
        return Box(*row) if row else None

    def select_values(self, expression: str, condition: str = "TRUE") -> list[Any]:
        """Return the distinct values of `expression` over the boxes that satisfy `condition`."""
        query = f"SELECT DISTINCT {expression} FROM boxes WHERE {condition}"
        return [value for (value,) in self._connection.execute(query)]

    def update_boxes(self, assignments: str, condition: str = "TRUE") -> None:
        """Apply the SQL `assignments` to the boxes that satisfy `condition`."""
        self._connection.execute(f"UPDATE boxes SET {assignments} WHERE {condition}")
