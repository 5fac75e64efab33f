"""Lists images and subdirectories, ignoring hidden files and file manager metadata."""

import os
from pathlib import Path

from reid_dist.errors import format_item_list

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"),
    *(".avif", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"),
)
_FILE_MANAGER_FILES = ("thumbs.db", "desktop.ini")


def list_images(directory: Path) -> list[str]:
    """Return the sorted paths of the images in `directory`, without recursion."""
    return [entry.path for entry in _list_visible_entries(directory) if _is_image(entry)]


def list_images_recursively(directory: Path, skipped: list[str], ancestors: tuple[Path, ...] = ()) -> list[str]:
    """Return the image paths under `directory`, and append other files to `skipped`. Symlink cycles are ignored."""
    if (resolved := directory.resolve()) in ancestors:
        return []
    paths = []
    for entry in _list_visible_entries(directory):
        if entry.is_dir():
            paths += list_images_recursively(Path(entry.path), skipped, (*ancestors, resolved))
        elif _is_image(entry):
            paths.append(entry.path)
        elif entry.name.lower() not in _FILE_MANAGER_FILES:
            skipped.append(entry.path)
    return paths


def list_relative_images(directory: Path, skipped: list[str]) -> list[str]:
    """Return the paths from `list_images_recursively`, relative to `directory`."""
    prefix_length = len(os.path.join(directory, ""))  # noqa: PTH118
    return [path[prefix_length:] for path in list_images_recursively(directory, skipped)]


def describe_skipped_files(paths: list[str], reason: str = "are not in a supported image format") -> list[str]:
    """Return one note that lists `paths` with `reason`, or no note if `paths` is empty."""
    return [f"These files {reason}, and are skipped ({len(paths):,}):{format_item_list(paths, 5)}"] if paths else []


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted paths of the visible subdirectories of `directory`."""
    return [Path(entry.path) for entry in _list_visible_entries(directory) if entry.is_dir()]


def _list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(visible, key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(IMAGE_SUFFIXES) and not entry.is_dir()
