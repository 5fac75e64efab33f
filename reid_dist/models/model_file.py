"""Defines `TrainedModel`, and reads and writes model.safetensors."""

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid_dist.config.imports import is_import_path
from reid_dist.config.migrations import rebuild_checkpoint_metadata
from reid_dist.config.schema import Architecture
from reid_dist.errors import UserError
from reid_dist.models.converters import convert_checkpoint, validate_size
from reid_dist.models.hub import download_hub_file, is_hub_name
from reid_dist.models.network import ReidNetwork
from reid_dist.models.state_dicts import read_weight_file
from reid_dist.storage.ownership import is_generated_file
from reid_dist.storage.run_layout import MODEL, RECIPE, get_run_directory, list_checkpoints
from reid_dist.storage.tensor_file import extract_by_prefix, read_tensors, write_tensors
from reid_dist.storage.training_history import NO_HISTORY, UNKNOWN_HISTORY, TrainingHistory, pop_history

log = logging.getLogger(__name__)

_CLASSIFIER_KEY = "classifier"


@dataclass(frozen=True)
class TrainedModel:
    """Holds a network with the input size and metadata that inference and evaluation need."""

    network: ReidNetwork
    size: tuple[int, int]
    split: dict[str, Any] = field(default_factory=dict)
    """Holds the fields of the `Splitter` that was used in training."""
    classes: list[str] = field(default_factory=list)
    """Lists the class names. It is empty, and `classifier` is None, unless the task is classification."""
    classifier: Tensor | None = None
    """Holds the mean classifier weights, with the mean bias in the last column. The shape is (classes, width + 1)."""
    history: TrainingHistory | None = None
    """Is None if the file stores no hashes of the training images."""
    path: Path | None = None
    """Is the file that the model was loaded from."""
    interpolation: str = "bilinear"
    """Names the antialiased filter that resizes images to `size`."""

    @property
    def train_image_hashes(self) -> np.ndarray | None:
        return self.history.digests if self.history else None

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return logits of shape (N, classes) for `features` of shape (N, branches, width)."""
        assert self.classifier is not None
        return F.linear(features.relu().mean(1), self.classifier[:, :-1], self.classifier[:, -1])


def restore_network(architecture: Architecture, size: tuple[int, int], weights: Mapping[str, Tensor]) -> ReidNetwork:
    """Build a network in evaluation mode and load `weights` into it."""
    with torch.random.fork_rng(devices=[]):  # weight initialization must not advance the caller's RNG
        network = ReidNetwork(architecture, size)
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(f"The weights do not match the backbone {architecture.backbone}: {str(error)[:600]}") from error
    return network.eval()


@dataclass(frozen=True)
class ModelMetadata:
    """Holds the metadata and history tensors that model files and checkpoints store beside the weights."""

    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def build_model_metadata(model: TrainedModel) -> ModelMetadata:
    """Return the stored description of `model`, which is constant during training."""
    network = model.network
    image_format = {"size": model.size, "resize": f"{model.interpolation}, antialiased", "channels": "RGB"}
    preprocessing = image_format | {"mean": network.mean.tolist(), "std": network.std.tolist()}
    metadata: dict[str, Any] = {"architecture": asdict(network.architecture), "preprocessing": preprocessing}
    metadata |= {"split": model.split, "classes": model.classes, **(model.history or NO_HISTORY).get_metadata()}
    return ModelMetadata(metadata, model.history.get_tensors() if model.history else {})


def save_model(path: Path, model: TrainedModel, **extra_metadata: Any) -> None:
    tensors = model.network.state_dict() | ({} if model.classifier is None else {_CLASSIFIER_KEY: model.classifier})
    description = build_model_metadata(model)
    write_tensors(path, "model", tensors | description.tensors, description.metadata | extra_metadata)


def average_classifiers(classifiers: Mapping[str, Tensor], class_count: int) -> Tensor:
    """Compute `TrainedModel.classifier` from `classifiers`, the state dict of a `LinearClassifierHead`."""
    stacked = torch.column_stack([classifiers[f"linear.{part}"] for part in ("weight", "bias")])
    return stacked.unflatten(0, (-1, class_count)).mean(0)


def resolve_model_path(run_or_file: str | os.PathLike[str]) -> Path:
    """Return model.safetensors in the run directory `run_or_file`, or `run_or_file` if it is a file."""
    path = Path(run_or_file).expanduser()
    if not path.exists() or path.suffix.lower() == ".onnx":
        raise UserError(f"There is no run directory or .safetensors file at {path}.")
    if path.is_dir() and not (path / MODEL).exists():
        hints = [f" Until then, give a checkpoint: {file}" for file in list_checkpoints(path).values()][-1:]
        raise UserError(f"There is no {path / MODEL}. A run writes it when it finishes.{''.join(hints)}")
    return path / MODEL if path.is_dir() else path


def is_trained_model_path(pretrained: bool | str) -> bool:
    """Return whether the `model.pretrained` value `pretrained` is a run directory or a reid-dist model file."""
    path = Path(str(pretrained)).expanduser()
    return isinstance(pretrained, str) and (path.is_dir() or is_generated_file(path, MODEL))


@dataclass(frozen=True)
class StoredModel:
    """Holds the content of a model file. Reading it builds no network and imports no backbone."""

    architecture: Architecture
    weights: dict[str, Tensor]
    metadata: dict[str, Any]
    classifier: Tensor | None
    history: TrainingHistory | None
    classifiers: dict[str, Tensor]
    """Holds the state dict of the training classifiers, and is empty unless the file is a checkpoint."""
    path: Path


def read_model(run_or_file: str | os.PathLike[str]) -> StoredModel:
    """Read the run directory, model file or checkpoint `run_or_file`."""
    weights, metadata = read_tensors(path := resolve_model_path(run_or_file), "model", "checkpoint")
    classifier = weights.pop(_CLASSIFIER_KEY, None)
    history = pop_history(weights, metadata)
    classifiers = extract_by_prefix("model/classifiers.", weights)
    if metadata["kind"] == "checkpoint":
        weights = extract_by_prefix("model/network.", weights)
        if "architecture" not in metadata and (get_run_directory(path) / MODEL).exists():
            metadata = read_tensors(get_run_directory(path) / MODEL, "model")[1]
        elif "architecture" not in metadata:
            metadata = rebuild_checkpoint_metadata(path, get_run_directory(path) / RECIPE)
        classifier = average_classifiers(classifiers, len(metadata["classes"])) if metadata["classes"] else None
    architecture = Architecture(**metadata["architecture"] | {"branches": tuple(metadata["architecture"]["branches"])})
    return StoredModel(architecture, weights, metadata, classifier, history, classifiers, path)


def load_model(
    run_or_file: str | os.PathLike[str], backbone: str | None = None, size: tuple[int, int] | None = None
) -> TrainedModel:
    """Load the model in `run_or_file`. A custom backbone is imported from `backbone`, never from the stored name.

    `size` replaces the default input size of a third-party checkpoint.
    """
    path = download_hub_file(str(run_or_file)) if is_hub_name(str(run_or_file)) else Path(run_or_file).expanduser()
    if path.is_file() and path.suffix.lower() != ".onnx" and not is_trained_model_path(str(path)):
        return _load_third_party_model(path, size)
    if size:
        raise UserError(f"--size applies only to ONNX files and third-party checkpoints, not to {path}.")
    stored = read_model(path)
    architecture = stored.architecture
    size = tuple(stored.metadata["preprocessing"]["size"])
    if is_import_path(architecture.backbone):
        if not backbone:
            raise UserError(
                f"{run_or_file} has the custom backbone {architecture.backbone!r}, which is not imported "
                "automatically. If you trust that code, pass it as --backbone."
            )
        architecture = replace(architecture, backbone=backbone)
    network = restore_network(architecture, size, stored.weights)
    path = stored.path.absolute()
    metadata = stored.metadata
    return TrainedModel(network, size, metadata["split"], metadata["classes"], stored.classifier, stored.history, path)


def _load_third_party_model(path: Path, size: tuple[int, int] | None) -> TrainedModel:
    file = read_weight_file(path)
    try:
        model = convert_checkpoint(file)
    except UserError as error:
        raise UserError(
            f"{path} is not a reid-dist model or a supported re-ID checkpoint: {error}\nTo use it unchanged, export it "
            "to ONNX with the project that trained it, and pass the .onnx file with --pixels. To train from its "
            "backbone, pass it to train as --model.pretrained, with its --model.backbone and --model.inherit none."
        ) from error
    model = replace(model, size=validate_size(size, "--size")) if size else model
    log.info("%s", model.describe_assumptions())
    network = restore_network(model.architecture, model.size, model.weights)
    trained = TrainedModel(network, model.size, {"share": 0}, history=UNKNOWN_HISTORY, path=path.absolute())
    return replace(trained, interpolation=model.interpolation)
