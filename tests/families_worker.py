"""Run under torchrun: executes `parity_worker.py` with a shallow OSNet."""

import runpy
from unittest.mock import patch

from reid_dist.models import osnet


def use_shallow_osnet():
    """Limit stream depths to 1 and 2, which keeps every layer type and halves ZeRO-3's per-parameter collectives."""
    return patch.object(osnet, "_DEPTHS", (1, 2))


if __name__ == "__main__":
    with use_shallow_osnet():
        runpy.run_module("parity_worker", run_name="__main__")
