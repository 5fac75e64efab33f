"""Reads and writes CSV manifests, including spreadsheet exports and hand-edited files."""

import csv
import os
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TextIO
from urllib.parse import quote, unquote_to_bytes

from reid_dist.data.datasets.dataset_index import NO_FRAME, NO_TRACK, UNSPLIT, DatasetIndex, ImageSet, create_image_set
from reid_dist.data.datasets.directories import IMAGE_SUFFIXES
from reid_dist.data.datasets.label_checks import parse_track_label
from reid_dist.errors import UserError
from reid_dist.storage.csv_files import unescape_cell, write_csv

MAX_BYTES = 2_000_000_000
COLUMNS = ("path", "identity", "camera", "split", "frame")
_ENCODED_COLUMN = "percent_encoded"  # marks the rows whose cells are percent-encoded
_SPLITS = ("train", "query", "gallery", "test")
# Normalized aliases of each column, in groups of descending priority. Two matches in one group are an error.
_COLUMN_ALIASES = {
    "path": [
        "path",
        "imgpath imagepath filepath relpath fullpath",
        "filename file imagename imgname imagefile image img",
    ],
    "identity": ["identity", "pid personid person vehicleid individualid individual animalid", "label id"],
    "camera": ["camera", "cam camid cameraid cameras camerano cameranumber cameraname camname"],
    "split": ["split", "splits"],
    "frame": ["frame", "frameid frameindex frameidx frameno framenum framenumber"],
    "track": ["track", "trackid trackerid trackingid tracklet trackletid trackno tracknumber"],
}
_BOX_COLUMN = re.compile(r"bbox(es)?|box|boundingbox|(bbox|box)?(xywh|xyxy|ltwh|ltrb|tlwh|tlbr)")
_COORDINATE_COLUMN = re.compile(
    r"(bbox|box|bb)?([xy]([012c]|min|max|tl|br|cent(er|re))?|(c|min|max|center)[xy]|w|h|width|height|left|top|right|bottom)"
)
_MAX_HEADER_LINE = 100
_FRAME_NUMBER = re.compile(r"(\d{1,18})(?:[.,]0{1,2})?")  # 1.000 may have a thousands separator
# A cell may span several lines, but an image suffix after a line break indicates rows inside an unclosed quote.
_EMBEDDED_ROW = re.compile(rf"(?is)[\r\n].*({'|'.join(map(re.escape, IMAGE_SUFFIXES))})")

_Columns = tuple[list[str], list[str], list[str], list[int], list[int]]


def read_manifest(path: Path, is_clustered: bool = False) -> DatasetIndex:
    """Parse the manifest at `path`. Raise `UserError` if it is malformed.

    Training rows may lack identities. With `is_clustered`, their tracks are read, numbered across all cameras.
    """
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than the manifest size limit of {MAX_BYTES // 10**9} GB.")
    columns: dict[str, _Columns] = defaultdict(lambda: ([], [], [], [], []))
    track_indices: dict[tuple[str, str], int] = {}
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for image, identity, camera, split, frame, track in _parse_rows(file, path, is_clustered):
                paths, identities, cameras, frames, tracks = columns[split]
                paths.append(image)
                identities.append(sys.intern(identity))
                cameras.append(sys.intern(camera))
                frames.append(frame)
                tracks.append(track_indices.setdefault((camera, track), len(track_indices)) if track else NO_TRACK)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it from your spreadsheet as 'CSV UTF-8'.") from error
    if not columns:
        raise UserError(f"{path} lists no images.")
    if "test" in columns and columns.keys() & {"query", "gallery"}:
        raise UserError(f"{path} uses the split test together with query or gallery. Use one form or the other.")
    splits = {split: create_image_set(*lists) for split, lists in columns.items()}
    return DatasetIndex(path, "manifest", splits, {split: f"row of {path} whose split is {split}" for split in _SPLITS})


def write_manifest(path: Path, splits: Mapping[str, ImageSet]) -> None:
    """Write `splits` to `path` so that `read_manifest` restores them exactly."""
    has_frames = all(NO_FRAME not in images.frames for images in splits.values())
    header = COLUMNS if has_frames else COLUMNS[:-1]
    rows = [
        (image, str(identity), str(camera), split, str(frame))[: len(header)]
        for split, images in splits.items()
        for image, identity, camera, frame in zip(
            images.paths, images.identities, images.cameras, images.frames, strict=True
        )
    ]
    if all(map(_is_round_trip_safe, rows)):
        write_csv(path, header, rows)
    else:
        encoded = (row if _is_round_trip_safe(row) else (*map(quote, map(os.fsencode, row)), "yes") for row in rows)
        write_csv(path, (*header, _ENCODED_COLUMN), encoded)


def _is_round_trip_safe(row: tuple[str, ...]) -> bool:
    """Return whether `row` is unchanged by the cell normalization in `read_manifest`."""
    return all(cell.isprintable() and "\\" not in cell and cell == _normalize_text(cell.strip()) for cell in row)


def _parse_rows(file: TextIO, manifest: Path, is_clustered: bool) -> Iterator[tuple[str, str, str, str, int, str]]:
    header_line, delimiter, header, raw_header = _find_header(file, manifest, is_clustered)
    box_indices = _find_box_columns(header)
    column_indices = [header.index(column) if column in header else None for column in (*COLUMNS, "track")]
    has_tracks = bool(_find_column_indices(header, "track"))
    encoded_index = header.index(name) if (name := _ENCODED_COLUMN.replace("_", "")) in header else len(header)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    directory = os.fspath(manifest.parent)
    expected_filled = None
    first_identities: dict[str, str] = {}
    first_frames: dict[bool, str] = {}
    line = header_line

    def create_error(message: str) -> UserError:
        return UserError(f"{manifest}, line {line}: {message}")

    try:
        for row in reader:
            previous_line, line = line, header_line + reader.line_num
            if not "".join(row).strip():
                continue
            if "".join(row[len(header) :]).strip():
                raise create_error(f"there are more cells than columns. Quote any cell that contains '{delimiter}'.")
            cells = [unescape_cell(row[i].strip()) if i is not None and i < len(row) else "" for i in column_indices]
            image, identity, camera, split, frame, track = cells
            if (
                "." not in image
                and _is_column_alias(image, "path")
                and (not identity or _is_column_alias(identity, "identity"))
            ):
                continue  # a repeated header, from concatenated files
            if line > previous_line + 1 and ("\n" in "".join(cells) or any(map(_EMBEDDED_ROW.search, row))):
                raise create_error("a cell spans several lines. Check the preceding lines for an unclosed quote.")
            is_train = split.lower() in ("", "train")
            expected_filled = expected_filled or [True, True, bool(camera), bool(split), bool(frame)]
            if is_train and (is_clustered or has_tracks or split):  # training rows may lack identities
                expected_filled[1] = bool(
                    identity if is_clustered else first_identities.setdefault(split.lower(), identity)
                )
            else:
                expected_filled[1] = True
            if has_tracks:  # only the training rows may come from video
                expected_filled[4] = bool(first_frames.setdefault(is_train, frame))
            for column, cell, expected in zip(COLUMNS, cells, expected_filled, strict=False):
                if bool(cell) != expected:
                    state = "empty" if expected else "given, but is empty in the first row"
                    raise create_error(f"the {column} is {state}. A column must be filled in every row or in none.")
            if split and split.lower() not in _SPLITS:
                raise create_error(f"the split is '{split}', not one of {', '.join(_SPLITS)}.")
            if box_indices and any(cell.strip() for index, cell in enumerate(row) if index in box_indices):
                raise create_error(
                    f"there is a bounding box in {', '.join(repr(raw_header[index]) for index in box_indices)}, but a "
                    "manifest's images are not cropped. Crop the images, if they are not crops yet, and remove or "
                    "rename the box columns."
                )
            if not (frame_match := _FRAME_NUMBER.fullmatch(frame)) and frame:
                raise create_error(
                    f"the frame is '{frame}', not a non-negative integer. "
                    "Rename the column if it does not contain video frame numbers."
                )
            image = image.replace("\\", "/")
            if os.name != "nt" and image[1:3] == ":/":
                raise create_error(f"{cells[0]} is on a Windows drive. Use paths relative to the manifest.")
            identity, camera = _normalize_text(identity), _normalize_text(camera)
            if encoded_index < len(row) and row[encoded_index].strip():
                image, identity, camera = (os.fsdecode(unquote_to_bytes(cell)) for cell in (image, identity, camera))
            image = os.path.join(directory, image.removeprefix("./"))  # noqa: PTH118  (a Path for each row is slow)
            if not image.lower().endswith(IMAGE_SUFFIXES) and not Path(image).is_file():
                for column, cell in zip(raw_header, row, strict=False):
                    if cell.strip().lower().endswith(IMAGE_SUFFIXES):
                        raise create_error(
                            f"the path '{cells[0]}' is not an image file, and the file name is in '{column}'. "
                            "Write the full path, relative to the manifest, in one column."
                        )
            if (track_label := parse_track_label(track) if is_clustered and is_train else "") is None:
                raise create_error(f"the track is '{track}', a spreadsheet error or a rounded number. Restore it.")
            frame_number = int(frame_match[1]) if frame_match else NO_FRAME
            yield image, identity, camera, split.lower() or UNSPLIT, frame_number, track_label
    except csv.Error as error:
        raise create_error(f"{error}. Check for an unclosed quote.") from error


def _find_header(file: TextIO, manifest: Path, is_clustered: bool) -> tuple[int, str, list[str], list[str]]:
    """Read `file` through the header. Return its line number, delimiter, and normalized and raw column names."""
    longest_row: list[str] = []
    for line_number, line in enumerate(islice(iter(lambda: file.readline(100_000), ""), _MAX_HEADER_LINE), 1):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            longest_row = max(longest_row, cells, key=len)
            names = [_normalize_header(cell) for cell in cells]
            indices_by_column = {column: _find_column_indices(names, column) for column in _COLUMN_ALIASES}
            has_tracks = bool(indices_by_column["track"] if is_clustered else indices_by_column.pop("track"))
            if indices_by_column["path"] and (indices_by_column["identity"] or has_tracks or is_clustered):
                for column, indices in indices_by_column.items():
                    if len(indices) > 1:
                        duplicates = " and ".join(repr(cells[index]) for index in indices)
                        message = f"there are two {column} columns, {duplicates}. Rename one."
                        raise UserError(f"{manifest}, line {line_number}: {message}")
                    if indices:
                        names[indices[0]] = column
                return line_number, delimiter, names, cells
    actual_columns = ", ".join(repr(cell[:40]) for cell in longest_row[:20]) or "nothing"
    required_columns = "column path" if is_clustered else "columns path and identity"
    raise UserError(
        f"{manifest} has no header with the {required_columns}, separated by commas, semicolons or tabs. "
        f"Found: {actual_columns}."
    )


def _find_box_columns(names: list[str]) -> list[int]:
    """Return the bounding box column indices. Fewer than 4 coordinates, such as width and height, are not a box."""
    box_indices = [index for index, name in enumerate(names) if _BOX_COLUMN.fullmatch(name)]
    coordinate_indices = [index for index, name in enumerate(names) if _COORDINATE_COLUMN.fullmatch(name)]
    return box_indices or (coordinate_indices if len(coordinate_indices) >= 4 else [])


def _find_column_indices(names: list[str], column: str) -> list[int]:
    """Return the indices of the `names` that are in the highest-priority matching alias group of `column`."""
    matches = ([i for i, name in enumerate(names) if name in aliases.split()] for aliases in _COLUMN_ALIASES[column])
    return next(filter(None, matches), [])


def _is_column_alias(cell: str, column: str) -> bool:
    return bool(_find_column_indices([_normalize_header(cell)], column))


def _normalize_header(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()


def _normalize_text(cell: str) -> str:
    return cell if cell.isascii() else unicodedata.normalize("NFC", cell.replace("\N{NO-BREAK SPACE}", " "))
