"""Reads and writes track files in the MOTChallenge text format."""

import csv
import math
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from reid_dist.data.tracks.box_table import UNSET, Box, BoxTable
from reid_dist.errors import UserError
from reid_dist.storage.files import write_atomically
from reid_dist.storage.ownership import MARKER

_REQUIRED_COLUMNS = ("frame", "id", "left", "top", "width", "height")
_MAX_COLUMN_COUNT = 12  # confidence, class, visibility and three world coordinates may follow
_MOT15_COLUMN_COUNT = 10
# A comma is the delimiter only where no other character separates the fields.
_DELIMITERS = {";": ";", "\t": r"[^,\s] *\t+ *[^,\s]", " ": r"\d +[-\d]"}
_THOUSANDS_PATTERN = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


class TrackFile(NamedTuple):
    """Stores the boxes of a track file and the metadata that defines their class IDs."""

    path: Path
    boxes: BoxTable
    class_names: dict[int, str]
    """Maps class IDs to the names in labels.txt in the same directory, which CVAT and Datumaro write."""
    is_ground_truth: bool
    """Is true if the columns follow MOT16 ground truth: a confidence of 0 or 1, and class IDs that start at 1."""


def read_track_file(path: Path) -> TrackFile:
    """Read ground truth or tracker output from `path`. Fields of absent columns are `UNSET` in each box."""
    labels_path = path.with_name("labels.txt")
    names = [line.strip() for _, line in iterate_lines(labels_path)] if labels_path.is_file() else []
    class_names = dict(enumerate(names, 1))
    boxes = BoxTable(rows := _RowParser(path))
    is_mot15 = rows.column_count == _MOT15_COLUMN_COUNT and not class_names
    is_ground_truth = bool(class_names) or not (
        is_mot15 or boxes.find_box(f"confidence NOT IN (0, 1, {UNSET}) OR class_id = 0")
    )
    if is_mot15 and boxes.find_box("typeof(class_id) != 'integer'"):  # world coordinates
        boxes.update_boxes(f"class_id = {UNSET}, visibility = {UNSET}")
    elif not (is_ground_truth or boxes.find_box("visibility != round(visibility)")):  # boxmot's detection index
        boxes.update_boxes(f"visibility = {UNSET}", f"visibility != {UNSET}")
    has_extra_columns = rows.column_count > _MOT15_COLUMN_COUNT
    for field, name, condition, expected in (
        ("frame", "frame", "typeof(frame) != 'integer' OR frame < 0", "a non-negative integer"),
        ("track_id", "id", "typeof(track_id) != 'integer'", "an integer"),
        ("class_id", "class (column 8)", "typeof(class_id) != 'integer'", "an integer"),
        ("visibility", "visibility (column 9)", "visibility > 1.005", "between 0 and 1"),
        ("confidence", "confidence (column 7)", f"{has_extra_columns} AND confidence > 1", "at most 1"),
    ):
        if box := boxes.find_box(condition):
            value = getattr(box, field)
            raise UserError(f"{path}, line {box.line_number}: the {name} is {value:g}, but must be {expected}.")
    return TrackFile(path, boxes, class_names, is_ground_truth)


def write_track_file(path: Path, boxes: BoxTable) -> None:
    """Write `boxes` as `frame,id,left,top,width,height,confidence,-1,-1,-1`, unless `path` has that content."""

    def format_lines() -> Iterator[bytes]:
        yield f"# {MARKER}\n".encode()
        yield from (b"%d,%d,%.8g,%.8g,%.8g,%.8g,%.8g,-1,-1,-1\n" % box[1:8] for box in boxes)

    if path.is_file():
        with path.open("rb") as existing_file:
            if all(old == new for old, new in zip_longest(existing_file, format_lines())):
                return
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(format_lines())


def iterate_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line number and text of each non-blank line of `path`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if not line.isspace())
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


class _RowParser:
    """Yields the fields of a `Box` for each row of `path`, and then validates the file as a whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.column_count = 0  # without empty trailing columns; final after iteration

    def __iter__(self) -> Iterator[list[float]]:
        first_line_by_shape: dict[tuple[int, int], int] = {}
        padding = [UNSET] * _MAX_COLUMN_COUNT
        is_from_spreadsheet = False
        for line_number, line in iterate_lines(self.path):
            try:  # the fast path, for finite comma-separated numbers
                values = list(map(float, line.split(",")))
            except ValueError:
                values = []
            shape = len(values), len(values)
            if len(values) < len(_REQUIRED_COLUMNS) or not math.isfinite(sum(values)):
                if not (cells := self._split_line(line_number, line)):
                    continue
                values = _parse_row(cells, f"{self.path}, line {line_number}")
                shape = len(cells), max(index for index, cell in enumerate(cells, 1) if cell)
                # Only spreadsheets write thousands separators: with a comma in a field, or with semicolons.
                is_from_spreadsheet |= ";" in line or "," in "".join(cells)
            first_line_by_shape.setdefault(shape, line_number)
            yield [line_number, *values, *padding][: len(Box._fields)]
        self.column_count = max((filled_count for _, filled_count in first_line_by_shape), default=0)
        for (cell_count, filled_count), line_number in first_line_by_shape.items():
            if cell_count < self.column_count or filled_count > _MAX_COLUMN_COUNT:
                raise UserError(
                    f"{self.path}, line {line_number}: there are {cell_count} fields, and {self.column_count} in the "
                    f"longest line. All lines require the same count, at most {_MAX_COLUMN_COUNT}. "
                    "Decimal commas require semicolons or tabs as the delimiter."
                )
        if is_from_spreadsheet:
            self._check_thousands_separators()

    def _split_line(self, line_number: int, line: str) -> list[str]:
        """Return the cells of `line`, or no cells for a comment or an empty row."""
        if not line.strip(' \t\n\xa0,;"') or line.startswith("#"):
            return []
        delimiter = next((key for key, regex in _DELIMITERS.items() if re.search(regex, line)), ",")
        try:
            cells = next(csv.reader([line.strip(" \n")], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise UserError(f"{self.path}, line {line_number}: {error}.") from error
        return [cell.strip() for cell in cells]

    def _check_thousands_separators(self) -> None:
        uses_comma, first_ambiguous, has_decimal_cell = set(), None, False
        for line_number, line in iterate_lines(self.path):
            for cell in self._split_line(line_number, line):
                if "," in cell or "." in cell:
                    uses_comma.add("," in cell)
                    if _THOUSANDS_PATTERN.fullmatch(cell):
                        first_ambiguous = first_ambiguous or f"line {line_number}: '{cell}'"
                    else:
                        has_decimal_cell = True
        if first_ambiguous and (len(uses_comma) > 1 or not has_decimal_cell):
            raise UserError(
                f"{self.path}, {first_ambiguous} may have a decimal or a thousands separator. "
                "Save the file comma-delimited, with decimal points and without thousands separators."
            )


def _parse_row(cells: list[str], location: str) -> list[float]:
    values = []
    for index, cell in enumerate(cells + [""] * (_MAX_COLUMN_COUNT - len(cells))):
        is_missing = index >= len(_REQUIRED_COLUMNS) and cell.lower() in ("", "nan")
        try:
            value = float(UNSET if is_missing else cell.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(
                f"{location}: column {index + 1} is {repr(cell[:40]) if cell else 'empty'}, not a number. "
                f"Each line must start with the numbers {','.join(_REQUIRED_COLUMNS)}, with no header or title."
            )
        values.append(value)
    return values
