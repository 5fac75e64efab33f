"""Caches decoded training images, so that each image is decoded only once."""

from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from reid_dist.data.datasets.scan import ScannedImages, hash_bytes
from reid_dist.data.pipeline.augmentation import Augmentation
from reid_dist.storage.files import write_atomically
from reid_dist.storage.locks import acquire_lock


class Loader(Protocol):
    """Defines the interface of `DaliLoader` and `TorchLoader`. Pixels are (n, height, width, 3) uint8 tensors."""

    batch_size: int
    """Limits the number of images in one `decode` or `augment` call."""

    def decode(self, indices: np.ndarray) -> Tensor: ...

    def augment(self, pixels: Tensor, augmentation: Augmentation) -> Tensor: ...


class MemoryImageCache:
    """Decodes each image on first use and keeps it in memory on `device` for the duration of the run."""

    def __init__(self, loader: Loader, image_count: int, size: tuple[int, int], device: torch.device) -> None:
        self.loader = loader
        self.pixels = torch.empty(image_count, *size, 3, dtype=torch.uint8, device=device)
        self.is_cached = np.zeros(image_count, dtype=bool)

    def decode(self, indices: np.ndarray) -> Tensor:
        if len(missing := np.unique(indices[~self.is_cached[indices]])):
            self.pixels.index_copy_(0, torch.from_numpy(missing).to(self.pixels.device), self.loader.decode(missing))
            self.is_cached[missing] = True
        return self.pixels.index_select(0, torch.from_numpy(indices).to(self.pixels.device))


class MemmapImageCache:
    """Stores all decoded images in a content-addressed file. CPU runs also share the memory-mapped pages."""

    def __init__(
        self, loader: Loader, images: ScannedImages, size: tuple[int, int], device: torch.device, directory: Path
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        decoder = f"{type(loader).__name__}-{device.type}"  # decoders round differently
        path = directory / f"{hash_bytes(images.digests.tobytes()):016x}-{size[0]}x{size[1]}-{decoder}.npy"
        with acquire_lock(path.with_suffix(".lock")):
            if not path.exists():
                with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                    header = {"descr": "|u1", "fortran_order": False, "shape": (len(images), *size, 3)}
                    np.lib.format.write_array_header_1_0(file, header)
                    boundaries = range(loader.batch_size, len(images), loader.batch_size)
                    for chunk in np.split(np.arange(len(images)), boundaries):
                        file.write(loader.decode(chunk).cpu().numpy().data)
        self.pixels = torch.from_numpy(np.load(path, mmap_mode="c")).to(device)

    def decode(self, indices: np.ndarray) -> Tensor:
        return self.pixels.index_select(0, torch.from_numpy(indices).to(self.pixels.device))
