"""Implements a searchable set of features with their image paths and identities."""

import copy
import functools
import logging
import math
import os
import threading
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from reid_dist.data.datasets.checks import find_unreadable_images
from reid_dist.data.datasets.dataset_index import ImageSet
from reid_dist.data.datasets.directories import describe_skipped_files, list_images_recursively
from reid_dist.data.datasets.problems import raise_fatal_problems
from reid_dist.data.datasets.scan import scan_images
from reid_dist.data.images import FORMAT_NAMES
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import UserError
from reid_dist.inference.embedder import Embedder
from reid_dist.inference.fingerprints import is_same_model
from reid_dist.inference.image_inputs import ImageLike, convert_to_image_list
from reid_dist.retrieval.features import check_vectors, read_arrays, scale_to_float32_range
from reid_dist.retrieval.similarity import compute_inverse_norms, find_nearest_neighbors
from reid_dist.storage.files import validate_output_path, write_atomically

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # version 1 has only the base of the model's fingerprint
_IDENTITY_ARRAYS = ("identities", "identity_types")

Identity = str | int | None
Identities = Identity | Iterable[Identity]
Images = ImageLike | Iterable[ImageLike]
Results = list[list[dict[str, Any]]]


class Gallery:
    """Stores features computed by `model`, with optional str or int identities. All methods are thread-safe."""

    def __init__(self, model: Embedder) -> None:
        if not isinstance(model, Embedder):
            raise UserError(f"model must be the object that reid_dist.load returns, not {type(model).__name__}.")
        self.model = model
        self.paths: list[str] = []
        self.identities: list[Identity] = []
        self._rows = np.empty((0, model.dimensions), np.float32)  # may have unused rows for appending
        # Entries are only appended in place. `remove` replaces the containers, so earlier references stay consistent.
        self._lock, self._save_lock = threading.RLock(), threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            entries = {"paths": self.paths[:], "identities": self.identities[:], "_rows": self.features}
        return {"model": self.model, **entries}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.RLock(), _save_lock=threading.Lock())

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def features(self) -> np.ndarray:
        """Return the (n, dimensions) L2-normalized float32 features."""
        with self._lock:
            return self._rows[: len(self)]

    def add(self, images: Images, identities: Identities = None, **options: Any) -> None:
        """Embed and add `images`, with one shared identity or one per image. `options` are passed to `embed`."""
        has_boxes = options.get("boxes") is not None
        image_list: Any = [images] if has_boxes else convert_to_image_list(images)
        features = self.model.embed(images if has_boxes else image_list, **options)
        paths = [os.fspath(image) if isinstance(image, str | os.PathLike) else "" for image in image_list]
        self._append_entries(features, identities, paths if len(paths) == len(features) else paths * len(features))

    def add_features(self, features: ArrayLike, identities: Identities = None) -> None:
        self._append_entries(vectors := self._normalize_features(features), identities, [""] * len(vectors))

    def add_folder(
        self, folder: str | os.PathLike[str], skip_unreadable: bool = False, context: DistributedContext | None = None
    ) -> list[str]:
        """Add the images under directory `folder`, recursively. Return the paths that `skip_unreadable` skipped."""
        root = Path(folder).expanduser().absolute()
        context = context or DistributedContext(self.model.device)
        skipped_files: list[str] = []
        with context.propagate_errors():
            if not root.is_dir():
                raise UserError(f"There is no directory {root}.")
            paths = np.array(list_images_recursively(root, skipped_files), dtype=object)
            splits = scan_images({"input": ImageSet(paths, *np.zeros((4, len(paths)), int))})
            images = splits["input"].select_rows(splits["input"].errors == "")
            problem = find_unreadable_images(splits)
            if not (skip_unreadable and len(images)):
                raise_fatal_problems([replace(problem, summary=f"{problem.summary}, or pass --skip-unreadable")])
            if not len(images):
                raise UserError(f"There are no {FORMAT_NAMES} images in {root}.")
        for message in describe_skipped_files(skipped_files) + describe_skipped_files(problem.items, "cannot be read"):
            log.warning("%s", message)
        log.info("Embedding %s images", f"{len(images):,}")
        self._append_entries(self.model.embed_distributed(images, context), None, images.paths.tolist())
        return paths[splits["input"].errors != ""].tolist()

    def remove(self, identities: Identities = (), *, paths: Any = (), indices: Any = ()) -> int:
        """Remove the entries with any of the given `identities`, `paths` or `indices`, and return their count.

        `indices` are integers, which count from the end if negative, or a boolean mask.
        """
        labels = set(map(_parse_identity, _convert_to_scalars(identities)))
        files = _convert_to_scalars(paths)
        if invalid := [file for file in files if not (isinstance(file, str | os.PathLike) and os.fspath(file))]:
            raise UserError(f"paths must be file paths, not {invalid[0]!r}. Remove entries without a path by indices.")
        resolved_files = set(_resolve_paths(files))
        selection = _convert_to_scalars(indices)
        with self._lock:
            mask = np.array([identity in labels for identity in self.identities], bool)
            if resolved_files:
                mask |= np.array([path in resolved_files for path in _resolve_paths(self.paths)], bool)
            try:
                mask[selection] = True
            except (IndexError, ValueError, OverflowError) as error:
                raise UserError(f"indices must be integers or a mask for {len(self)} entries: {error}") from error
            if mask.any():
                remaining = np.flatnonzero(~mask).tolist()
                self._rows = self._rows[remaining]
                self.paths = [self.paths[n] for n in remaining]
                self.identities = [self.identities[n] for n in remaining]
        return int(mask.sum())

    def search(self, images: Images, *, top: int = 10, threshold: float | None = None, **options: Any) -> Results:
        """Return the `top` entries with similarity >= `threshold` for each image, in descending order."""
        return self.search_features(self.model.embed(images, **options), top=top, threshold=threshold)

    def search_features(self, features: ArrayLike, *, top: int = 10, threshold: float | None = None) -> Results:
        """Run `search` on `features`. Each result contains `index`, `path`, `identity` and cosine `similarity`."""
        if top < 1:
            raise UserError(f"--top must be at least 1, not {top}.")
        if threshold is not None and not -1 <= threshold <= 1:
            raise UserError(f"--threshold must be a cosine similarity from -1 to 1, not {threshold}.")
        with self._lock:
            rows, paths, identities = self.features, self.paths, self.identities
        return [
            [{"index": n, "path": paths[n], "identity": identities[n], "similarity": value} for n, value in neighbors]
            for neighbors in find_nearest_neighbors(self._normalize_features(features), rows, top, threshold)
        ]

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write the gallery to `file` in the .npz format of the `embed` command."""
        with self._save_lock:  # an older snapshot must not replace a newer one
            snapshot = copy.copy(self)
            arrays: dict[str, Any] = {"features": snapshot.features, "paths": np.array(snapshot.paths, str)}
            if any(identity is not None for identity in snapshot.identities):
                arrays["identities"] = np.array(["" if i is None else str(i) for i in snapshot.identities], str)
                arrays["identity_types"] = np.array([type(label).__name__ for label in snapshot.identities], str)
            with write_atomically(validate_output_path(file, ".npz")) as temp_path, temp_path.open("wb") as stream:
                np.savez(stream, **arrays, model=self.model.fingerprint, format_version=FORMAT_VERSION)

    @classmethod
    def load(cls, file: str | os.PathLike[str], model: Embedder) -> Self:
        """Load a gallery from `file`. Raise UserError unless its features were computed by `model`."""
        gallery = cls(model)
        arrays = read_arrays(file, ["features", "paths", "model", "format_version"], optional=_IDENTITY_ARRAYS)
        if (version := arrays["format_version"].tolist()) not in range(1, FORMAT_VERSION + 1):
            raise UserError(f"{file} has format version {version}, which requires a newer reid-dist.")
        if not is_same_model(str(arrays["model"]), model.fingerprint):
            raise UserError(
                f"The features in {file} were computed by another model, or with other preprocessing options. "
                "Load that model, or embed the images again with this one."
            )
        features, paths = arrays["features"], arrays["paths"]
        if paths.ndim != 1 or features.shape != (len(paths), model.dimensions):
            raise UserError(f"{file} contains {paths.size} paths for features of shape {features.shape}.")
        if len(paths):
            vectors = check_vectors(features, f"features in {file}").astype(np.float32, copy=False)
            gallery._append_entries(vectors, _decode_identities(arrays, file), paths.tolist())
        return gallery

    def _normalize_features(self, features: Any) -> np.ndarray:
        vectors = np.atleast_2d(features.detach().float().cpu() if hasattr(features, "detach") else features)
        if vectors.shape[1:] != (self.model.dimensions,):
            raise UserError(f"features must have {self.model.dimensions} dimensions, not the shape {vectors.shape}.")
        if len(vectors):
            vectors = scale_to_float32_range(check_vectors(vectors, "features"), np.arange(len(vectors)), "features")
        return np.multiply(vectors, compute_inverse_norms(vectors)[:, None], dtype=np.float32)

    def _append_entries(self, features: np.ndarray, identities: Identities, paths: list[str]) -> None:
        labels = [_parse_identity(value) for value in _convert_to_scalars(identities)]
        labels *= 1 if _is_collection(identities) else len(features)
        if len(labels) != len(features):
            raise UserError(f"Got {len(labels)} identities for {len(features)} features. Pass one, or one per feature.")
        with self._lock:
            if not len(self):
                self._rows = features
            else:
                if len(self) + len(features) > len(self._rows):
                    self._rows = np.pad(self.features, [(0, max(len(features), len(self) // 2)), (0, 0)])
                self._rows[len(self) : len(self) + len(features)] = features
            self.identities += labels
            self.paths += paths


def check_not_enrolled(path: Path) -> None:
    """Raise UserError if the file at `path` has entries that embedding a directory cannot recreate."""
    if path.exists():
        arrays = read_arrays(path, ["paths"], optional=["identities"])
        paths = arrays["paths"].tolist()
        if "identities" in arrays or len(set(paths) - {""}) < len(paths):
            raise UserError(
                f"{path} is a gallery with enrolled identities, boxes or features, which embed would overwrite. "
                "Choose another --out, or extend it with Gallery.load, add_folder and save."
            )


def _resolve_paths(paths: Iterable[Any]) -> list[tuple[str, str]]:
    """Return (real directory, file name) pairs, which are equal for the relative and absolute paths of one file."""
    resolve_directory = functools.cache(lambda directory: os.path.realpath(Path(directory).expanduser()))
    return [(resolve_directory(directory), name) for directory, name in map(os.path.split, paths)]


def _decode_identities(arrays: dict[str, np.ndarray], file: str | os.PathLike[str]) -> list[Identity] | None:
    if "identities" not in arrays:
        return None
    try:
        pairs = zip(*(arrays[name].tolist() for name in _IDENTITY_ARRAYS), strict=True)
        # Version 1 may name a subclass of str or int, such as an enum. Its string value is used.
        return [int(text) if dtype == "int" else None if dtype == "NoneType" else text for text, dtype in pairs]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"The identities in {file} are corrupt.") from error


def _is_collection(values: Any) -> bool:
    is_scalar = isinstance(values, str | bytes | int) or getattr(values, "ndim", 1) == 0  # an IntFlag is iterable
    return isinstance(values, Iterable) and not is_scalar


def _convert_to_scalars(values: Any) -> list[Any]:
    """Convert one value or a collection to a list, and NumPy and torch scalars to Python scalars."""
    items = values if _is_collection(values) else [values]
    return [item.item() if hasattr(item, "item") and math.prod(item.shape) == 1 else item for item in items]


def _parse_identity(value: Any) -> Identity:
    """Convert `value` to exactly str, int or None. Integral floats are accepted, because trackers return them."""
    if value is None or isinstance(value, str):
        return value if value is None else str.__str__(value)  # str() of an enum member may be its name
    if (isinstance(value, int) and not isinstance(value, bool)) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise UserError(f"An identity must be a string, an integer or None, not {value!r}.")
