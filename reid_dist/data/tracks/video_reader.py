"""Decodes a video once and in order with PyAV, and matches OpenCV's frame indices and rotation."""

from collections.abc import Sequence
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from reid_dist.data.tracks.cropping import MissingFrameError, Rectangle
from reid_dist.errors import UserError

_ALIGNMENT = 32  # a multiple of every chroma subsampling factor, and of the SIMD width of the RGB conversion


class VideoReader:
    """Reads regions of frames by index, which counts the decoder's output and is independent of timestamps."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._container = av.open(path)
            stream = self._container.streams.video[0]
            stream.codec_context.thread_type = "AUTO"
            self._frames = self._container.decode(stream)
            self._frame, self._index = next(self._frames), 0
        except (av.FFmpegError, IndexError, StopIteration, AttributeError) as error:
            reason = getattr(error, "strerror", "it has no decodable video frame")
            raise UserError(f"Cannot read the video {path}: {reason}. It may be truncated or corrupt.") from error
        self.frame_count = stream.frames  # from the header: 0 if unknown, and too high with an edit list
        self._turn_count = round(self._frame.rotation / 90) % 4  # counterclockwise
        self._coded_size = width, height = self._frame.width, self._frame.height
        self.size = (height, width) if self._turn_count % 2 else (width, height)
        self._reformatter = VideoReformatter()

    def close(self) -> None:
        self._container.close()

    def get_frame_path(self, index: int) -> Path:
        return self.path

    def read_regions(self, index: int, rectangles: Sequence[Rectangle]) -> list[Image.Image]:
        """Return `rectangles` of the upright frame `index`, which must increase with each call."""
        frame = self._decode_frame(index)
        rectangles = [self._undo_rotation(rectangle) for rectangle in rectangles]
        # Converting a whole frame to RGB costs a large part of decoding it, so convert only the enclosing region.
        lefts, tops, rights, bottoms = zip(*rectangles, strict=True)
        x, y = (min(values) // _ALIGNMENT * _ALIGNMENT for values in (lefts, tops))
        x_end, y_end = (max(values) + -max(values) % _ALIGNMENT for values in (rights, bottoms))
        frame.crop_left, frame.crop_right = x, max(0, frame.width - x_end)
        frame.crop_top, frame.crop_bottom = y, max(0, frame.height - y_end)
        frame.apply_cropping(unaligned=True)
        pixels = self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        regions = (pixels[top - y : bottom - y, left - x : right - x] for left, top, right, bottom in rectangles)
        return [Image.fromarray(np.ascontiguousarray(np.rot90(region, self._turn_count))) for region in regions]

    def _decode_frame(self, index: int) -> av.VideoFrame:
        """Return frame `index`. Raise `MissingFrameError` if the video has no such frame."""
        try:
            while self._index < index:
                self._frame = next(self._frames)
                self._index += 1
        except (av.FFmpegError, StopIteration) as error:
            cause = f" ({error.strerror})" if isinstance(error, av.FFmpegError) else ""
            raise MissingFrameError(f"decoding ends after {self._index + 1:,} frames{cause}") from error
        if (self._frame.width, self._frame.height) != self._coded_size:
            raise UserError(f"The resolution of {self.path} changes by frame index {index}. Re-encode it at one size.")
        return self._frame

    def _undo_rotation(self, rectangle: Rectangle) -> Rectangle:
        (left, top, right, bottom), (width, height) = rectangle, self.size
        for _ in range(self._turn_count):
            left, top, right, bottom, width, height = height - bottom, left, height - top, right, height, width
        return left, top, right, bottom
