"""Fast, reproducible, distributed training of person re-identification (re-ID) models."""

from typing import TYPE_CHECKING, Any

from reid_dist.api import demo, doctor, embed, evaluate, export, inspect, load, manifest, report, search, sweep, train
from reid_dist.errors import Interrupted, RunError, UserError

if TYPE_CHECKING:
    from reid_dist.inference.gallery import Gallery

__version__ = "0.1.0"
__all__ = [
    "Gallery",
    "Interrupted",
    "RunError",
    "UserError",
    "demo",
    "doctor",
    "embed",
    "evaluate",
    "export",
    "inspect",
    "load",
    "manifest",
    "report",
    "search",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import `Gallery` lazily, because it imports torch."""
    if name != "Gallery":
        raise AttributeError(f"module 'reid_dist' has no attribute '{name}'")
    from reid_dist.inference.gallery import Gallery

    return Gallery
