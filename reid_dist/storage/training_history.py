"""Stores the hashes of a model's training images in model files, checkpoints and inherited.safetensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

UNKNOWN_DATA_WARNING = (
    "The training data of this model, or of the weights that it started from, is unknown. "
    "The scores are inflated if it included the identities that are scored."
)
_DIGESTS_KEY = "seen"
_HASHES_KEY = "seen_perceptual"
_UNKNOWN_KEY = "training_data_unknown"


@dataclass(frozen=True)
class TrainingHistory:
    """Identifies the training images of a model and of every model that it was fine-tuned from."""

    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Holds hashes of the pixels and of the file bytes, since another decoder may produce other pixels."""
    perceptual_hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    """Holds the concatenated perceptual hashes, and is empty if the file stores none."""
    is_complete: bool = True
    """Is False if the model or an ancestor also trained on unknown data."""
    counts_featureless: bool = False
    """Makes an exact copy of a featureless image count as a training image, as in legacy splits. It is not stored."""

    def get_metadata(self) -> dict[str, bool]:
        """Return the keys that this history adds to a file's metadata and to a result."""
        return {} if self.is_complete else {_UNKNOWN_KEY: True}

    def get_tensors(self) -> dict[str, Tensor]:
        import torch

        return {_DIGESTS_KEY: torch.from_numpy(self.digests), _HASHES_KEY: torch.from_numpy(self.perceptual_hashes)}


NO_HISTORY = TrainingHistory()
UNKNOWN_HISTORY = TrainingHistory(is_complete=False)


def pop_history(tensors: dict[str, Tensor], metadata: Mapping[str, Any]) -> TrainingHistory | None:
    """Remove the history from a file's `tensors` and return it, or return None if the file stores no history."""
    if _DIGESTS_KEY not in tensors:
        return None
    hashes = tensors.pop(_HASHES_KEY).numpy() if _HASHES_KEY in tensors else NO_HISTORY.perceptual_hashes
    return TrainingHistory(tensors.pop(_DIGESTS_KEY).numpy(), hashes, _UNKNOWN_KEY not in metadata)
