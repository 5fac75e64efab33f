"""Defines labelled features, and reads the .npz file that stores query and gallery features."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reid_dist.data.datasets.dataset_index import JUNK, NO_FRAME, NO_TRACK, ImageSet
from reid_dist.data.datasets.label_checks import find_label_problems, find_match_problems
from reid_dist.data.datasets.matches import CROSS_CAMERA
from reid_dist.data.datasets.problems import report_problems
from reid_dist.errors import UserError

_MAX_MAGNITUDE = 1e30  # sums of larger values overflow in float32
_MAX_UNSCALED_PEAK = 1e15  # rows with a peak above this value or below its reciprocal are rescaled


@dataclass(frozen=True)
class Features:
    """Stores (n, dimensions) feature vectors with the identity and camera of each row."""

    vectors: np.ndarray
    identities: np.ndarray
    cameras: np.ndarray
    frames: np.ndarray | None = None
    protocol: str = CROSS_CAMERA
    """Names the evaluation protocol that `cameras` and `frames` encode."""


def read_arrays(file: str | os.PathLike[str], names: list[str], optional: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Read the arrays `names`, and the `optional` arrays that exist, from a .npz file without unpickling."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise UserError(f"The file {path} does not exist.")
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is corrupt or is not a .npz file. Write it with numpy.savez.")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            if missing := [name for name in names if name not in arrays]:
                raise UserError(f"{path} lacks {', '.join(missing)}. It contains {', '.join(arrays) or 'no arrays'}.")
            return {name: arrays[name] for name in (*names, *optional) if name in arrays}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. It must contain only numeric or string arrays.") from error


def check_vectors(vectors: np.ndarray, name: str) -> np.ndarray:
    """Return `vectors`, or raise `UserError` unless it is a non-empty 2-D array of finite numbers."""
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiu" or 0 in vectors.shape:
        raise UserError(f"{name} must be a numeric array with one row per image, not {vectors.dtype} {vectors.shape}.")
    if not np.abs(np.array([vectors.min(), vectors.max()], float)).max() < _MAX_MAGNITUDE:
        rows = np.flatnonzero(~(np.abs(vectors.astype(float)) < _MAX_MAGNITUDE).all(1))
        raise UserError(f"{name} has {len(rows)} rows that are not finite. The first is row {rows[0]}.")
    return vectors


def read_features(file: str | os.PathLike[str]) -> tuple[Features, Features]:
    """Read the query and gallery sets from a features file, dropping rows with the `JUNK` identity."""
    splits = "query", "gallery"
    columns = "features", "ids", "cameras"
    arrays = read_arrays(file, [f"{split}_{column}" for split in splits for column in columns])
    for split in splits:
        row_count = len(check_vectors(arrays[f"{split}_features"], f"{split}_features in {file}"))
        for name in f"{split}_ids", f"{split}_cameras":
            if arrays[name].shape != (row_count,):
                raise UserError(f"{name} in {file} has shape {arrays[name].shape}, expected ({row_count},).")
    if (widths := [arrays[f"{split}_features"].shape[1] for split in splits])[0] != widths[1]:
        raise UserError(f"In {file} the queries have {widths[0]} dimensions and the gallery has {widths[1]}.")
    for column in columns[1:]:
        if len({arrays[f"{split}_{column}"].dtype.kind in "US" for split in splits}) > 1:
            dtypes = " and ".join(f"{split}_{column} has dtype {arrays[f'{split}_{column}'].dtype}" for split in splits)
            raise UserError(f"In {file} {dtypes}: one is text and the other is numeric.")
    labels, vectors = {}, {}
    for split in splits:
        source = f"{split}_features in {file}"
        identities, cameras = (_convert_labels(arrays[f"{split}_{c}"], f"{split}_{c} in {file}") for c in columns[1:])
        mask = ~np.isin(identities, [str(JUNK), f"{JUNK}.0"])
        frames, tracks = np.full(len(mask), NO_FRAME), np.full(len(mask), NO_TRACK)
        labels[split] = ImageSet(np.arange(len(mask)), identities, cameras, frames, tracks).select_rows(mask)
        features = arrays.pop(f"{split}_features")
        vectors[split] = scale_to_float32_range(features if mask.all() else features[mask], labels[split].paths, source)
    rule = "its identity from another camera. If there are no cameras, give each image a unique camera number"
    problems = [*find_label_problems(labels), *find_match_problems(labels["query"], labels["gallery"], rule)]
    report_problems(problems, f"{file}: ")
    query, gallery = (Features(vectors[split], labels[split].identities, labels[split].cameras) for split in splits)
    return query, gallery


def _convert_labels(values: np.ndarray, name: str) -> np.ndarray:
    """Convert `values` to strings that are equal for equal labels of any dtype: 1 and 1.0, or bytes and str."""
    if values.dtype.kind not in "biufSU":
        raise UserError(f"{name} must be numbers or text, not {values.dtype}.")
    unique_values, codes = np.unique(values, return_inverse=True)
    labels = unique_values.tolist()
    if values.dtype.kind == "S":
        labels = [label.decode(errors="surrogateescape") for label in labels]
    elif values.dtype.kind == "f":
        if len(inexact := np.flatnonzero(np.abs(values.astype(float)) >= 2.0 ** (np.finfo(values.dtype).nmant + 1))):
            raise UserError(f"{name} is too large for {values.dtype}, first in row {inexact[0]}. Use an integer dtype.")
        labels = [int(label) if float(label).is_integer() else f"{label:.6f}" for label in labels]
    return np.array([str(label + 0 if isinstance(label, bool) else label) for label in labels], dtype=object)[codes]


def scale_to_float32_range(vectors: np.ndarray, rows: np.ndarray, name: str) -> np.ndarray:
    """Rescale the rows of `vectors` if their dot products could underflow or overflow in float32."""
    peaks = np.maximum(vectors.max(1).astype(np.longdouble), -vectors.min(1).astype(np.longdouble))
    if len(zeros := rows[peaks == 0]):
        raise UserError(f"{name} has {len(zeros)} rows of zeros, whose cosine is undefined (first: row {zeros[0]}).")
    if (peaks > 1 / _MAX_UNSCALED_PEAK).all() and (peaks < _MAX_UNSCALED_PEAK).all():
        return vectors
    return (vectors / peaks.astype(np.result_type(vectors, np.float32))[:, None]).astype(np.float32)
