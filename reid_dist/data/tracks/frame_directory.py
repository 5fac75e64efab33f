"""Reads a directory of frame images through the same interface as `VideoReader`."""

import re
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from reid_dist.data.datasets.directories import list_images
from reid_dist.data.images import convert_to_rgb, read_image
from reid_dist.data.tracks.cropping import MissingFrameError, Rectangle
from reid_dist.errors import UserError


class FrameDirectoryReader:
    """Reads regions of frames by index, in the natural sort order of the file names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._paths = sorted(list_images(path), key=lambda name: re.sub(r"\d+", lambda run: run[0].zfill(20), name))
        self.is_padded = self._paths == sorted(self._paths)
        self.frame_count = len(self._paths)
        self.size = convert_to_rgb(read_image(self._paths[0])).size
        self.stems = [Path(name).stem for name in self._paths]
        numbers = [int(match[1]) for stem in self.stems if (match := re.search(r"(\d{1,18})\D*$", stem))]
        # These are the last numbers in the file names, or the positions from 1 if those are not unique.
        self.numbers = numbers if len(set(numbers)) == self.frame_count else list(range(1, self.frame_count + 1))

    def close(self) -> None:
        """Do nothing, since no file stays open."""

    def get_frame_path(self, index: int) -> Path:
        """Return the path of frame `index`. Raise `MissingFrameError` if there is no such frame."""
        if index >= self.frame_count:
            raise MissingFrameError(f"the directory has {self.frame_count:,} images")
        return Path(self._paths[index])

    def read_regions(self, index: int, rectangles: Sequence[Rectangle]) -> list[Image.Image]:
        """Return `rectangles` of the upright frame `index`."""
        image = convert_to_rgb(read_image(path := self.get_frame_path(index)))
        if image.size != self.size:
            raise UserError(f"The size of {path} is {image.size}, but that of {self._paths[0]} is {self.size}.")
        return [image.crop(rectangle) for rectangle in rectangles]
