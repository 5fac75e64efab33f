"""Decodes and resizes images with Pillow, for evaluation, the torch loader and files that DALI cannot decode."""

import io
import os
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from reid_dist.data.bit_depth import convert_to_8_bits, decode_with_depth_check
from reid_dist.errors import UserError

MAX_PIXELS = 80_000_000
FORMAT_NAMES = "JPEG, PNG, WebP, BMP, TIFF, AVIF, GIF or PPM"
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "GIF", "PPM")
_TRANSPOSE_METHODS = {  # keyed by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(content: bytes) -> Image.Image:
    """Decode `content`, or raise a `UserError` with the reason. The caller adds the file name."""
    size_message = f"the image has more than {MAX_PIXELS:,} pixels"
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise UserError(size_message)
        return decode_with_depth_check(image)
    except Image.DecompressionBombError as error:
        raise UserError(size_message) from error
    except UnidentifiedImageError as error:
        raise UserError(f"the file is not a {FORMAT_NAMES} image" if content else "the file is empty") from error
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each Pillow decoder raises different exception types
        raise UserError(f"the file is corrupt ({error})") from error


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """Decode the image file at `path`, or raise a `UserError` with the path and the reason."""
    try:
        return open_image(Path(path).read_bytes())
    except (OSError, UserError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation and convert to 8-bit RGB, alpha-compositing over a black background.

    Return `image` itself if nothing changes.
    """
    if (method := _TRANSPOSE_METHODS.get(_get_orientation(image))) is not None:
        image = image.transpose(method)  # exif_transpose also rewrites the tags, and fails on a mistyped tag
    if image.mode.startswith(("I", "F")):  # grayscale of more than 8 bits, which convert() would clip
        image = Image.fromarray(convert_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def resize_to_array(image: Image.Image, size: tuple[int, int], interpolation: str = "bilinear") -> np.ndarray:
    """Return `image` as a (height, width, 3) uint8 array, resized to `size` = (height, width)."""
    return np.asarray(convert_to_rgb(image).resize(size[::-1], Image.Resampling[interpolation.upper()]))


def get_decode_thread_count() -> int:
    """Return the available CPU count, capped at 8 because further threads only contend for the GIL."""
    return min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def create_decode_pool() -> ThreadPoolExecutor:
    """Create a thread pool for reading and decoding. Pillow releases the GIL while it decodes and resizes."""
    return ThreadPoolExecutor(get_decode_thread_count(), "reid-dist-decode")


def iterate_decoded_batches(
    decode_image: Callable[[int], np.ndarray], batches: list[range], size: tuple[int, int]
) -> Generator[np.ndarray]:
    """Yield a (n, height, width, 3) array per batch, prefetching one. Each array is valid until the next iteration."""
    if sum(map(len, batches)) <= 1:  # starting a thread takes longer than decoding one crop
        yield from (np.stack([decode_image(batch[0])]) for batch in batches)
        return
    thread_count = get_decode_thread_count()
    buffers = np.empty((2, len(batches[0]), *size, 3), np.uint8)  # reused, because new buffers incur page faults

    def fill_rows(batch_index: int, first_row: int) -> None:
        for row in range(first_row, len(batches[batch_index]), thread_count):
            buffers[batch_index % 2, row] = decode_image(batches[batch_index][row])

    with create_decode_pool() as pool:
        tasks = (pool.map(fill_rows, [index] * thread_count, range(thread_count)) for index in range(len(batches)))
        pending = next(tasks)
        for batch_index, batch in enumerate(batches):
            list(pending)
            pending = next(tasks, iter([]))
            yield buffers[batch_index % 2, : len(batch)]


def _get_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # like image viewers, ignore invalid metadata
        return 1
