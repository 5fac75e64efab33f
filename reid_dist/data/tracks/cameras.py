"""Finds the videos or frame directories under a path, and reads the track file or label files of each."""

import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from reid_dist.data.datasets.directories import list_images, list_subdirectories
from reid_dist.data.tracks.frame_directory import FrameDirectoryReader
from reid_dist.data.tracks.track_file import TrackFile, read_track_file
from reid_dist.data.tracks.ultralytics_labels import read_label_files
from reid_dist.errors import UserError, require_extra

if TYPE_CHECKING:
    from reid_dist.data.tracks.video_reader import VideoReader

FrameReader: TypeAlias = "VideoReader | FrameDirectoryReader"
VIDEO_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".ts",
    ".mts",
    ".wmv",
    ".asf",
    ".flv",
)
_TRACK_FILE_NAMES = ("{}.txt", "{}.csv", "{}/tracks.txt", "{}/gt/gt.txt")


def find_cameras(root: Path) -> dict[str, Path]:
    """Map camera names to the video `root`, the videos in it, its frame directory, or those of its subdirectories."""
    if root.is_file():
        return {root.stem: root}
    if not root.is_dir():
        raise UserError(f"There is no video or directory {root}.")
    cameras: dict[str, Path] = {}
    for path in sorted(root.glob("[!.]*")):
        if path.suffix.lower() in VIDEO_SUFFIXES and cameras.setdefault(path.stem, path) != path:
            raise UserError(f"{cameras[path.stem]} and {path} have the same camera name '{path.stem}'. Rename one.")
    cameras = cameras or _find_frame_directories([root]) or _find_frame_directories(list_subdirectories(root))
    if not cameras:
        raise UserError(f"{root} contains no video ({', '.join(VIDEO_SUFFIXES)}) and no directory of frame images.")
    return cameras


def open_frame_reader(path: Path) -> FrameReader:
    """Return the reader of the video or frame directory `path`."""
    if path.is_dir():
        return FrameDirectoryReader(path)
    require_extra("av", "video", "Reading a video")
    from reid_dist.data.tracks.video_reader import VideoReader

    return VideoReader(path)


def read_camera_tracks(tracks: Path, camera: str, reader: FrameReader, is_only_camera: bool) -> TrackFile:
    """Read the boxes of `camera` from the file `tracks`, or from its MOT file or label files in that directory."""
    if tracks.is_file():
        if not is_only_camera:
            raise UserError(f"--tracks {tracks} is one file, but there are several videos. Pass a directory.")
        return read_track_file(tracks)
    if not tracks.is_dir():
        raise UserError(f"There is no track file or directory {tracks}.")
    names = [name.format(camera) for name in _TRACK_FILE_NAMES]
    if path := next((tracks / name for name in names if (tracks / name).is_file()), None):
        return read_track_file(path)
    for directory in filter(Path.is_dir, (tracks / camera / "labels", tracks / camera, tracks / "labels", tracks)):
        # Image names repeat between cameras, so they identify label files only in a directory of one camera.
        files = _find_label_files(
            directory, camera, reader, is_only_camera or directory.is_relative_to(tracks / camera)
        )
        if first_file := next(files, None):
            return read_label_files(directory, chain([first_file], files), reader.size)
    raise UserError(
        f"{tracks} has no tracks for {reader.path}. Expected one of {', '.join(names)}, or Ultralytics label files "
        f"such as {camera}_1.txt. If the video has no tracks, create an empty {names[0]}."
    )


def _find_frame_directories(directories: list[Path]) -> dict[str, Path]:
    cameras = {}
    for directory in directories:
        if list_images(frames := directory / "img1" if (directory / "img1").is_dir() else directory):
            normalized_path = Path(os.path.normpath(frames))
            cameras[(normalized_path.parent if frames.name == "img1" else normalized_path).name] = frames
    return cameras


def _find_label_files(directory: Path, camera: str, reader: FrameReader, use_stems: bool) -> Iterator[tuple[int, Path]]:
    """Yield the frame number and path of each file that is named CAMERA_FRAME.txt or, if `use_stems`, IMAGE.txt."""
    number_by_name = {}
    if use_stems and isinstance(reader, FrameDirectoryReader):
        number_by_name = {f"{stem}.txt": number for stem, number in zip(reader.stems, reader.numbers, strict=True)}
    pattern = re.compile(rf"{re.escape(camera)}_(\d{{1,18}})\.txt")
    with os.scandir(directory) as entries:  # an hour of video has 100,000 files, so they are not listed in memory
        for entry in entries:
            if entry.name in number_by_name:
                yield number_by_name[entry.name], Path(entry.path)
            elif match := pattern.fullmatch(entry.name):
                yield int(match[1]), Path(entry.path)
