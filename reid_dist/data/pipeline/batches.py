"""Loads the batches that a `StepSampler` specifies onto the device, in a prefetch thread."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.cuda import Stream

from reid_dist.config.imports import import_function
from reid_dist.data.images import create_decode_pool
from reid_dist.data.pipeline.image_cache import Loader, MemmapImageCache, MemoryImageCache
from reid_dist.data.pipeline.step_sampler import StepSampler
from reid_dist.data.pipeline.torch_loader import TorchLoader
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import UserError

PREFETCH_DEPTH = 4
# Held while a batch loads, until its GPU work completes. Another thread acquires it to pause all loaders.
LOADER_LOCK = threading.Lock()


class Batch(NamedTuple):
    """Stores one rank's input for one step. `BatchSpec` documents `labels` and `dropout_mask`."""

    images: Tensor
    labels: Tensor
    dropout_mask: Tensor


class BatchLoader:
    """Loads this rank's batches. Its pipelines and image cache persist across calls."""

    def __init__(
        self, sampler: StepSampler, context: DistributedContext, name: str, cached: bool, pool: Executor
    ) -> None:
        self.sampler = sampler
        self.device = device = context.device
        recipe = sampler.recipe
        self.rank_slice = context.get_rank_slice(recipe.train.batch_size)
        batch_size = recipe.train.batch_size // context.world_size
        self.loader = loader = _get_loader_class(name)(sampler.images, recipe.data.size, device, pool, batch_size)
        self.source: Loader | MemoryImageCache | MemmapImageCache = loader
        if cached and recipe.data.cache_dir:
            cache_directory = Path(recipe.data.cache_dir).expanduser()
            self.source = MemmapImageCache(loader, sampler.images, recipe.data.size, device, cache_directory)
        elif cached:
            self.source = MemoryImageCache(loader, len(sampler.images), recipe.data.size, device)
        self.custom_augment = recipe.augment.extra and import_function(recipe.augment.extra, "augment.extra")
        self.side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def iterate_batches(self, steps: range) -> Generator[Batch]:
        """Yield the batches of `steps`. Nothing of a round is loaded until its first batch is requested."""
        for round_steps in self.sampler.split_rounds(steps):
            load_batch: Callable[[int], Batch] = self._load_batch
            if self.side_stream:
                torch.cuda.synchronize(self.device)  # earlier work on the main stream may still use the cache's memory
                streams = self.side_stream, torch.cuda.current_stream(self.device)
                load_batch = functools.partial(_load_on_side_stream, load_batch, *streams)
            yield from _prefetch_batches(load_batch, round_steps)

    def decode_images(self, indices: np.ndarray) -> Tensor:
        """Return the pixels of the images at `indices`, without augmentation. Call it only between rounds."""
        chunks = np.split(indices, range(self.loader.batch_size, len(indices), self.loader.batch_size))
        return torch.cat([self.source.decode_images(chunk) for chunk in chunks])

    def _load_batch(self, step: int) -> Batch:
        spec = self.sampler.sample_batch(step, self.rank_slice)
        images = self.loader.augment_images(self.source.decode_images(spec.indices), spec.augmentation)
        if self.custom_augment:
            shape = tuple(images.shape)
            random_numbers = torch.from_numpy(self.sampler.sample_custom_random_numbers(step, self.rank_slice))
            images = self.custom_augment(images, random_numbers.to(self.device))
            if not isinstance(images, Tensor) or (images.shape, images.dtype) != (shape, torch.uint8):
                raise UserError(f"augment.extra must return uint8 images of the input shape, {shape}.")
        return Batch(images, *(torch.from_numpy(array).to(self.device) for array in (spec.labels, spec.dropout_mask)))


def iterate_batches(
    sampler: StepSampler, steps: range, context: DistributedContext, loader_name: str, cached: bool
) -> Generator[Batch]:
    """Yield this rank's batches for `steps`. Close the generator to stop the loader threads."""
    with create_decode_pool() as pool:
        yield from BatchLoader(sampler, context, loader_name, cached, pool).iterate_batches(steps)


def _get_loader_class(name: str) -> Callable[..., Loader]:
    if name == "torch":
        return TorchLoader
    from reid_dist.data.pipeline.dali_loader import DaliLoader

    return DaliLoader


def _load_on_side_stream(load_batch: Callable[[int], Batch], side: Stream, main: Stream, step: int) -> Batch:
    torch.cuda.set_device(side.device)  # a new thread starts on GPU 0
    with torch.cuda.stream(side):
        batch = load_batch(step)
    side.synchronize()
    for tensor in batch:
        tensor.record_stream(main)  # prevents reuse of the memory before a queued step has read it
    return batch


def _prefetch_batches(load_batch: Callable[[int], Batch], steps: range) -> Generator[Batch]:
    executor = ThreadPoolExecutor(1, "reid-dist-load")
    # A second OpenMP thread pool would slow the training step. The thread count is per thread from the thread's first
    # torch call, but setting it also changes the default for later threads, so it is restored afterwards.
    thread_count = torch.get_num_threads()
    executor.submit(torch.get_num_threads)
    executor.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(thread_count)

    def load_with_lock(step: int) -> Batch:
        with LOADER_LOCK:
            return load_batch(step)

    futures = (executor.submit(load_with_lock, step) for step in steps)
    try:
        queue = deque(islice(futures, PREFETCH_DEPTH))
        while queue:
            batch = queue.popleft().result()
            queue.extend(islice(futures, 1))
            yield batch
    finally:
        executor.shutdown(cancel_futures=True)
