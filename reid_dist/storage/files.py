"""Writes files atomically, so that a crash never leaves a truncated file."""

import fcntl
import json
import os
import shutil
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

from reid_dist.errors import UserError
from reid_dist.storage import ownership
from reid_dist.storage.ownership import MARKER, TEMPORARY_SUFFIX

# `write_csv` and the manifest command check .csv and .sha256 files themselves. The other suffixes are not outputs.
_UNCHECKED_SUFFIXES = (".scan", ".csv", ".sha256", "")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced and renamed to `path` unless the block raises.

    A user's file at `path` raises `UserError`. The target of a symlink is replaced and keeps its permissions.
    Among concurrent writers, the last rename takes effect.
    """
    target = _resolve_target(path)
    with _create_temporary_directory(target.parent, target.name) as directory:
        yield (temporary_path := directory / path.name)
        _sync_file(temporary_path)
        _replace_file(temporary_path, target)


@contextmanager
def write_many_atomically(directory: Path) -> Iterator[Callable[[Path], Path]]:
    """Yield a thread-safe function that maps a path under `directory` to a temporary path, as `write_atomically` does.

    The files are synced concurrently, so that the file system can commit many in one journal transaction.
    """
    temporary_paths: dict[Path, Path] = {}
    mutex = threading.Lock()
    with ExitStack() as stack:

        @cache  # created on first use, since `directory` may be complete and read-only
        def get_temporary_directory() -> Path:
            directory.mkdir(parents=True, exist_ok=True)
            return stack.enter_context(_create_temporary_directory(directory, ""))

        def get_temporary_path(path: Path) -> Path:
            target = _resolve_target(path)
            with mutex:
                return temporary_paths.setdefault(target, get_temporary_directory() / f"{uuid4().hex}{path.suffix}")

        yield get_temporary_path
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(_sync_file, temporary_paths.values()))
        for parent in {target.parent for target in temporary_paths}:
            parent.mkdir(parents=True, exist_ok=True)
        for target, temporary_path in temporary_paths.items():
            _replace_file(temporary_path, target)


@contextmanager
def _create_temporary_directory(parent: Path, target_name: str) -> Iterator[Path]:
    """Yield a private directory, after deleting the directories of killed writers of `target_name` in `parent`.

    A live writer holds flock on a file in its directory. If the file system has no flock, nothing is deleted.
    """
    prefix = f".{zlib.crc32(os.fsencode(target_name)):08x}-"
    for lock_path in list(parent.glob(f"{prefix}*{TEMPORARY_SUFFIX}/{TEMPORARY_SUFFIX}")):
        with suppress(OSError):
            with lock_path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ownership.remove_generated_files(lock_path.parent)
    with (
        tempfile.TemporaryDirectory(TEMPORARY_SUFFIX, prefix, parent, ignore_cleanup_errors=True) as directory,
        Path(directory, "lock").open("wb") as file,
    ):
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
            Path(file.name).rename(Path(directory, TEMPORARY_SUFFIX))  # other writers see the file only once locked
        yield Path(directory)


def _resolve_target(path: Path) -> Path:
    if path.suffix.lower() not in _UNCHECKED_SUFFIXES or (path.exists() and not path.is_file()):
        ownership.check_overwrite_allowed(path)
    return Path(os.path.realpath(path))


def _sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file)


def _replace_file(source: Path, target: Path) -> None:
    with suppress(OSError):  # `target` may be new, and the file system or the user's privileges may reject a call
        shutil.copystat(target, source)  # the mode and the ACL
        os.utime(source)
        status = target.stat()
        os.chown(source, -1, status.st_gid)
        os.chown(source, status.st_uid, -1)
    source.replace(target)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` to `path` atomically, with a `generator` key if nothing else identifies the file."""
    text = json.dumps(content, indent=2)
    if not ownership.has_marker(path.name, text.encode()):
        text = json.dumps({"generator": MARKER, **content}, indent=2)
    write_text(path, text + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Return the `content` that `write_json` wrote to `path`."""
    try:
        return json.loads(path.read_bytes(), object_hook=_remove_marker)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _remove_marker(content: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if (key, value) != ("generator", MARKER)}


def validate_output_path(out: str | os.PathLike[str], suffix: str) -> Path:
    """Return `out` as a path. Raise `UserError` unless it ends in `suffix` and can be written."""
    path = Path(out).expanduser()
    if path.suffix.lower() != suffix or path.is_dir():
        raise UserError(f"The output must be a file whose name ends in {suffix}, not {path}.")
    directory = _resolve_target(path).parent
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UserError(f"Cannot write to {directory}: {error.strerror}.") from error
    return path


def get_cache_directory() -> Path:
    """Return the directory that caches recomputable results between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reid-dist"
