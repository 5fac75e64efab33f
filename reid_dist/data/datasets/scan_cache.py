"""Caches image scan results, with one cache file and lock for each copy of a dataset.

Nodes with a shared home directory may have different local copies of a dataset at the same path.
"""

import hashlib
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from reid_dist.data.datasets.perceptual_hash import HASH_BYTES
from reid_dist.storage.files import get_cache_directory, write_atomically
from reid_dist.storage.locks import acquire_lock

# The stat key in "stamp" is a file's size, inode, mtime and ctime. Programs cannot reset the ctime.
_RECORD = np.dtype(
    [("stamp", "u8", 4), ("digest", "u8"), ("pixels", "u8"), ("grey", "f4"), ("plain", "?"), ("hash", "u1", HASH_BYTES)]
)
_RECORD_VERSION = 2  # in the directory name, so that releases with different records can share a cache
_MAX_CACHE_FILES = 256
_MAX_CANDIDATES = 4


@contextmanager
def open_scan_cache(paths_hash: int, stat_keys: np.ndarray) -> Iterator[tuple[np.ndarray, Callable[[], None]]]:
    """Yield the cached records that match the most `stat_keys`, and a function that saves the updated records."""
    directory = get_cache_directory() / "scans" / f"{paths_hash:016x}-{_RECORD_VERSION}"
    cache_path = directory / f"{hashlib.sha256(stat_keys.tobytes()).hexdigest()[:16]}.scan"

    def count_hits(cached_records: np.ndarray) -> int:
        return int((cached_records["stamp"] == stat_keys).all(1).sum())

    def save_records() -> None:
        with suppress(OSError):
            with write_atomically(cache_path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, records=records)
            outdated = [source_path] if is_same_copy and source_path != cache_path else []
            for path in (*outdated, *_list_files_by_mtime(directory)[_MAX_CACHE_FILES:]):
                path.unlink()
                path.with_suffix(".lock").unlink()

    with ExitStack() as stack:
        candidates = [cache_path]
        with suppress(OSError):  # the cache is optional, so a read-only cache directory is not an error
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(acquire_lock(cache_path.with_suffix(".lock")))  # only one rank decodes the images
            if not cache_path.exists():
                candidates = _list_files_by_mtime(directory)[:_MAX_CANDIDATES] or candidates
        loaded = ((path, _load_records(path, len(stat_keys))) for path in candidates)
        source_path, records = max(loaded, key=lambda item: count_hits(item[1]))
        is_same_copy = count_hits(records) > 0
        yield records, save_records


def _list_files_by_mtime(directory: Path) -> list[Path]:
    return sorted(directory.glob("*.scan"), key=lambda path: -path.stat().st_mtime_ns)


def _load_records(path: Path, record_count: int) -> np.ndarray:
    records = np.zeros(record_count, _RECORD)
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as saved:
        records[:] = saved["records"]
    return records
