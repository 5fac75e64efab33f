"""Decodes the evaluation images in a background thread during training."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from reid_dist.data.datasets.scan import ScannedImages
from reid_dist.errors import RunError

DecodedImages = dict[int, np.ndarray]
"""Maps the digest of an image file to its pixels at the model's input size."""


@contextmanager
def preload_images(sets: list[ScannedImages], size: tuple[int, int], max_bytes: float) -> Iterator[DecodedImages]:
    """Yield a dictionary that a background thread fills with up to `max_bytes` of images until the context exits.

    A single thread leaves the other cores to training. It never uses the GPU, so it cannot break a CUDA graph capture.
    """
    decoded: DecodedImages = {}
    max_count = max_bytes // (size[0] * size[1] * 3)
    stop_event = threading.Event()

    def decode_images() -> None:
        for images in sets:
            for index, digest in enumerate(images.digests.tolist()):
                if stop_event.is_set() or len(decoded) >= max_count:
                    return
                with suppress(RunError):  # evaluation reads the modified file again and reports the error
                    decoded[digest] = images.decode_pixels(index, size)

    thread = threading.Thread(target=decode_images, name="reid-dist-preload")
    thread.start()
    try:
        yield decoded
    finally:
        stop_event.set()
        thread.join()
