"""Creates random generators that depend only on a seed, a stream and a counter, never on earlier draws."""

from enum import IntEnum

import numpy as np


class RngStream(IntEnum):
    """Identifies an independent random stream. Changing a value changes the results of every run."""

    SAMPLING = 1
    AUGMENTATION = 2
    DROPOUT = 3
    HOLD_OUT = 4
    CUSTOM_AUGMENTATION = 5
    CLUSTER_SELECTION = 6


def create_rng(seed: int, stream: RngStream, counter: int = 0, skip: int = 0) -> np.random.Generator:
    """Create the generator for (`seed`, `stream`, `counter`), advanced by `skip` float64 draws."""
    return np.random.Generator(np.random.PCG64([seed, int(stream), counter]).advance(skip))
