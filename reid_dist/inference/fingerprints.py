"""Computes fingerprints, which identify the model that produced a set of features.

A fingerprint is BASE-EXTENSION. Features of format version 1 and earlier ONNX exports store only BASE. Both hashes are
stored in users' files, so their definitions must not change.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reid_dist.models.model_file import TrainedModel


def compute_fingerprint(base_chunks: Iterable[bytes], extension_chunks: Iterable[bytes]) -> str:
    hashes = hashlib.sha256(), hashlib.sha256()
    for sha256, chunks in zip(hashes, (base_chunks, extension_chunks), strict=True):
        for chunk in chunks:
            sha256.update(chunk)
    return "-".join(sha256.hexdigest()[:32] for sha256 in hashes)


def compute_model_fingerprint(model: "TrainedModel") -> str:
    """Hash the input size and the weights of `model` as BASE, and its architecture as EXTENSION."""
    weights = (tensor.contiguous().numpy().data for _, tensor in sorted(model.network.state_dict().items()))
    architecture = model.network.architecture
    # Default values are omitted, so that adding a field to Architecture does not change existing fingerprints.
    settings = {f.name: value for f in fields(architecture) if (value := getattr(architecture, f.name)) != f.default}
    size = "{}x{}".format(*model.size).encode()
    return compute_fingerprint([size, *weights], [json.dumps(settings, sort_keys=True).encode()])


def is_same_model(first: str, second: str) -> bool:
    """Return whether two fingerprints are equal, or one is the BASE of the other."""
    return first in (second, second.partition("-")[0]) or second == first.partition("-")[0]
