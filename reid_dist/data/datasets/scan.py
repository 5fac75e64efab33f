"""Decodes and hashes every image before a run starts."""

import hashlib
import logging
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reid_dist.data.datasets.dataset_index import NO_CAMERA, NO_TRACK, ImageSet, encode_labels
from reid_dist.data.datasets.perceptual_hash import create_thumbnail, hash_thumbnails
from reid_dist.data.datasets.scan_cache import open_scan_cache
from reid_dist.data.images import convert_to_rgb, create_decode_pool, open_image, resize_to_array
from reid_dist.data.jpeg import strip_jpeg_metadata
from reid_dist.errors import RunError, UserError

log = logging.getLogger(__name__)

_MIN_FILE_AGE_NS = 2_000_000_000  # the coarsest timestamp resolution: a newer file can change with the same stat key
_CHUNK_SIZE = 256


@dataclass(frozen=True)
class ScannedImages(ImageSet):
    """Extends `ImageSet` with the per-image results of decoding."""

    digests: np.ndarray
    """Holds the hash of each file's bytes."""
    pixel_digests: np.ndarray
    """Holds the hash of each image's pixels, which is invariant to metadata changes and lossless conversion."""
    perceptual_hashes: np.ndarray
    """Holds a byte row per image that is invariant to recompression and resizing, or zeros for a featureless image."""
    mean_luminance: np.ndarray
    """Holds each image's mean luminance, which is the fixed point of contrast jitter."""
    dali_decodable: np.ndarray
    """Is True for each image that DALI may decode."""
    errors: np.ndarray
    """Holds the error message of each unreadable file, and an empty string for the others."""

    def read_bytes(self, index: int) -> bytes:
        """Return the bytes of image `index`. Raise `RunError` if the file is unreadable or changed after the scan."""
        path = self.paths[index]
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise RunError(f"Cannot read {path}, which the dataset scan accepted: {error.strerror}.") from error
        if hash_bytes(content) != self.digests[index]:
            raise RunError(f"{path} has changed since the dataset scan. Restore the original file.")
        return content

    def decode_pixels(self, index: int, size: tuple[int, int], interpolation: str = "bilinear") -> np.ndarray:
        return resize_to_array(open_image(self.read_bytes(index)), size, interpolation)

    def compute_fingerprint(self) -> str:
        """Return the image and identity counts with a hash of the contents and labels, independent of the paths."""
        labels = [encode_labels(self.identities)[1], encode_labels(self.cameras)[1]]
        if self.cameras.dtype == object and (self.cameras == NO_CAMERA).any():
            labels[1][:] = 0  # stored fingerprints include the cameras only if every image has one
        labels += [self.frames] if self.has_frames() else []
        labels += [self.tracks] if (self.tracks != NO_TRACK).any() else []
        content = hash_bytes(b"".join(array.astype("<u8").tobytes() for array in (self.digests, *labels)))
        return "{images} images of {identities} identities".format(**self.compute_counts()) + f" (hash {content:016x})"


def deduplicate_images(splits: Mapping[str, ScannedImages]) -> tuple[ScannedImages, dict[str, np.ndarray]]:
    """Return one image per distinct digest in `splits`, and each split's indices into those images."""
    columns = zip(*(vars(images).values() for images in splits.values()), strict=True)
    joined = ScannedImages(*map(np.concatenate, columns))
    _, first_indices, indices = np.unique(joined.digests, return_index=True, return_inverse=True)
    ends = np.cumsum([len(images) for images in splits.values()])
    return joined.select_rows(first_indices), dict(zip(splits, np.split(indices, ends[:-1]), strict=True))


def scan_images(splits: Mapping[str, ImageSet]) -> dict[str, ScannedImages]:
    """Scan each split of `splits`, decoding only the files that have no current entry in the scan cache."""
    scanned = {}
    for name, images in splits.items():
        errors = np.full(len(images), "", dtype=object)
        records = _scan_files(images.paths, name, errors)
        labels = images.paths, images.identities, images.cameras, images.frames, images.tracks
        hashes = records["digest"], records["pixels"], records["hash"]
        scanned[name] = ScannedImages(*labels, *hashes, records["grey"], records["plain"], errors)
    return scanned


def _scan_files(paths: np.ndarray, name: str, errors: np.ndarray) -> np.ndarray:
    cutoff_ns = time.time_ns() - _MIN_FILE_AGE_NS
    stat_keys: np.ndarray = np.fromiter(map(_get_stat_key, paths), np.dtype((np.uint64, 4)), len(paths))
    with open_scan_cache(hash_bytes(os.fsencode(chr(0).join(paths))), stat_keys) as (records, save_cache):
        if not len(stale := np.flatnonzero((stat_keys != records["stamp"]).any(1) | ~stat_keys.any(1))):
            return records
        log.info("Checking %s %s images", f"{len(stale):,}", name)
        records["stamp"] = np.where(stat_keys[:, 3:] < cutoff_ns, stat_keys, 0)
        with create_decode_pool() as pool:
            chunks = np.split(stale, range(_CHUNK_SIZE, len(stale), _CHUNK_SIZE))
            list(pool.map(lambda chunk: _scan_chunk(paths, chunk, records, errors), chunks))
        save_cache()
        return records


def _scan_chunk(paths: np.ndarray, indices: np.ndarray, records: np.ndarray, errors: np.ndarray) -> None:
    thumbnails = {}
    for index in indices:
        try:
            content = Path(paths[index]).read_bytes()
            if (digest := hash_bytes(content)) == records["digest"][index]:
                continue  # the cached record has the same content
            image = open_image(content)
            rgb = convert_to_rgb(image)
            luminance = np.asarray(rgb.convert("L")).mean()
            pixel_digest = hash_bytes(b"%d %d " % rgb.size + rgb.tobytes())
            dali_decodable = rgb is image and strip_jpeg_metadata(content) is not None
            records[index] = (records["stamp"][index], digest, pixel_digest, luminance, dali_decodable, 0)
            thumbnails[index] = create_thumbnail(rgb)
        except (OSError, ValueError, UserError) as error:
            records[index] = np.zeros((), records.dtype)
            errors[index] = str(getattr(error, "strerror", error))
    records["hash"][list(thumbnails)] = hash_thumbnails(list(thumbnails.values()))


def _get_stat_key(path: str) -> tuple[int, int, int, int]:
    try:
        status = os.stat(path)  # noqa: PTH116  (a Path for each of a million files is slow)
    except (OSError, ValueError):
        return 0, 0, 0, 0
    return status.st_size, status.st_ino, status.st_mtime_ns % 2**64, status.st_ctime_ns


def hash_bytes(content: bytes) -> int:
    """Return the first 64 bits of the SHA-256 of `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
