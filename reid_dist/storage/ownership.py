"""Protects the user's files: a file of any name is replaced or deleted only if its content identifies reid-dist.

A new kind of output has `MARKER` in its first 64 bytes. `write_json` adds the marker itself.
"""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from reid_dist.config.migrations import is_released_output
from reid_dist.errors import UserError

MARKER = "Written by reid-dist"
TEMPORARY_SUFFIX = ".reid-dist-scratch"  # marks a directory that contains only temporary files
_WINDOW_BYTES = 1 << 16


def has_marker(name: str, content: bytes, marker: str = MARKER) -> bool:
    """Return whether `content` identifies a file called `name` as an output of reid-dist."""
    return marker.encode() in content[:64] or is_released_output(name, content)


def is_generated_file(path: Path, name: str | None = None, marker: str = MARKER) -> bool:
    """Return whether reid-dist wrote the file `path`, under `name` if that is given."""
    if not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        head = file.read(_WINDOW_BYTES)
        file.seek(max(len(head), file.seek(0, os.SEEK_END) - _WINDOW_BYTES))  # another writer may replace `path`
        return has_marker(name or path.name, head + file.read(_WINDOW_BYTES), marker)
    return False


def check_overwrite_allowed(path: Path, marker: str = MARKER) -> None:
    """Raise `UserError` if `path` exists and is not a file that reid-dist wrote."""
    if os.path.lexists(path) and not is_generated_file(path, marker=marker):
        raise UserError(f"{path} exists and was not written by reid-dist. Move it, or choose another --out.")


def check_output_directory(directory: Path, kind: str, definition: str, outputs: Iterable[str]) -> None:
    """Raise `UserError` if `directory` has any of `outputs` from a user, or without the generated file `definition`."""
    names = [name for name in (definition, *outputs) if os.path.lexists(directory / name)]
    if names and not is_generated_file(directory / definition):
        raise UserError(f"{directory} is not a {kind} directory but contains {', '.join(names)}. Choose another --out.")
    for name in names:
        if Path(name).suffix:  # the other outputs are subdirectories
            check_overwrite_allowed(directory / name)


def remove_generated_files(path: Path) -> None:
    """Delete the files at or under `path` that reid-dist wrote, and then the empty directories."""
    if path.is_symlink():
        return
    if path.name.endswith(TEMPORARY_SUFFIX):
        shutil.rmtree(path, ignore_errors=True)
    elif path.is_dir():
        for child in list(path.iterdir()):
            remove_generated_files(child)
        with suppress(OSError):
            path.rmdir()
    elif is_generated_file(path):
        path.unlink(missing_ok=True)
