"""Derives the architecture, history, split seed and classifiers that a run inherits from `model.pretrained`."""

import hashlib
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from reid_dist.config.imports import is_import_path
from reid_dist.config.recipes import apply_overrides, diff_settings, flatten_recipe, load_recipe
from reid_dist.config.schema import DEFAULT_BACKBONE, INHERITED_FIELDS, ModelConfig, Recipe, get_model_settings
from reid_dist.data.datasets.leak_detection import extend_history
from reid_dist.data.datasets.scan import scan_images
from reid_dist.data.datasets.training_datasets import read_training_datasets
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import UserError, format_item_list
from reid_dist.models.converters import ConvertedModel
from reid_dist.models.hub import is_hub_name, read_timm_config
from reid_dist.models.model_file import StoredModel, TrainedModel, is_trained_model_path, read_model, restore_network
from reid_dist.models.pretrained import Pretrained, ReidModel, read_pretrained
from reid_dist.models.resnets import DILATED_RESNEST
from reid_dist.models.state_dicts import WeightFile
from reid_dist.models.weight_files import identify_backbone
from reid_dist.storage import run_layout
from reid_dist.storage.tensor_file import read_tensors, write_tensors
from reid_dist.storage.training_history import NO_HISTORY, UNKNOWN_HISTORY, TrainingHistory, pop_history

log = logging.getLogger(__name__)

_FILE_KIND = "list of image digests"
SPLIT_VERSION = "split version"  # a key in run.json, which legacy runs lack


@dataclass(frozen=True)
class Lineage:
    """Holds the state that a run inherits, which is determined before the dataset is read."""

    auto_settings: dict[str, Any] = field(default_factory=lambda: {"data.split_seed": 0})
    """Maps each setting that follows the pretrained model to the value that replaces `auto`."""
    history: TrainingHistory = NO_HISTORY
    """Identifies the training images of the pretrained model."""
    excluded_history: TrainingHistory = NO_HISTORY
    """Identifies the images excluded from the validation and test splits. It equals `history` unless `is_legacy`."""
    is_legacy: bool = False
    """Is True if run.json has no `SPLIT_VERSION`, in which case the run keeps the earlier splitting rules."""
    inherited_settings: dict[str, Any] = field(default_factory=dict)
    """Maps the settings that `model.inherit` selects to the values that replace those of the recipe."""
    pretrained: Pretrained | None = None
    """Holds the content of `model.pretrained`. It is None for a started run, and on ranks other than 0."""

    def resolve_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with `inherited_settings`, and with `auto_settings` for the keys that are `auto`."""
        settings = flatten_recipe(recipe)
        auto_settings = {key: value for key, value in self.auto_settings.items() if settings[key] == "auto"}
        return apply_overrides(recipe, auto_settings | self.inherited_settings)


def find_lineage(recipe: Recipe, run_directory: Path | None) -> Lineage:
    """Return the lineage of the run in `run_directory` or, if no run has started there, of a new run of `recipe`."""
    hub_settings = _expand_hub_backbone(recipe.model)
    model = apply_overrides(recipe, hub_settings).model
    if run_directory and run_layout.has_started(run_directory):
        lineage = _read_lineage(model, run_directory)
    else:
        parent = read_pretrained(model.pretrained, model.inherit)
        auto_settings, inherited_settings = _derive_model_settings(model, parent)
        if isinstance(parent, StoredModel):
            history = complete_history(parent.history, parent.path)
            lineage = Lineage({"data.split_seed": parent.metadata["split"].get("seed", 0)}, history, history)
        else:
            lineage = Lineage(history=NO_HISTORY if isinstance(parent, bool) else UNKNOWN_HISTORY)
        auto_settings |= lineage.auto_settings
        lineage = replace(
            lineage, auto_settings=auto_settings, inherited_settings=inherited_settings, pretrained=parent
        )
    return replace(lineage, inherited_settings=hub_settings | lineage.inherited_settings)


def _expand_hub_backbone(model: ModelConfig) -> dict[str, Any]:
    """Return the settings that an hf-hub: name in `model.backbone` implies, without accessing the network."""
    if not is_hub_name(model.backbone):
        return {}
    if match := re.fullmatch(r"hf.hub:timm/([\w.]+)", model.backbone):
        return {"model.backbone": match[1]}
    return {"model.pretrained": model.backbone} if model.pretrained is True else {}


def _derive_model_settings(model: ModelConfig, parent: Pretrained) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `auto_settings` and the `inherited_settings` that `parent` determines for `model`."""
    settings, inherit = {"backbone": DEFAULT_BACKBONE}, "none"
    if isinstance(parent, ReidModel):
        settings = get_model_settings(parent.architecture)
        default = "all" if model.backbone == "auto" else "none" if isinstance(parent, StoredModel) else "head"
        inherit = default if model.inherit == "auto" else model.inherit
    elif isinstance(parent, WeightFile):
        settings["backbone"] = parent.timm_config.get("architecture") or identify_backbone(parent)[0]
        settings |= (
            {"stem_pool": "ceil"} if parent.is_from_fast_reid and settings["backbone"] != DILATED_RESNEST else {}
        )
    if model.backbone == "auto" and (not settings["backbone"] or is_import_path(settings["backbone"])):
        raise UserError(
            f"model.backbone is auto, but the backbone of {model.pretrained} is {settings['backbone'] or 'unknown'}. "
            "Set model.backbone to its name. Custom code is imported only if you name it."
        )
    inherited = {f"model.{name}": settings[name] for name in INHERITED_FIELDS[inherit]}
    configured = {f"model.{name}": value for name, value in asdict(model).items()}
    if changes := diff_settings(
        configured, {key: value for key, value in inherited.items() if configured[key] != "auto"}
    ):
        log.info(
            "model.inherit is %s, so model.pretrained replaces these settings:%s", inherit, format_item_list(changes)
        )
    if is_hub_name(model.backbone):  # the run stores the architecture's name, so that it opens without the network
        inherited["model.backbone"] = read_timm_config(model.backbone)["architecture"]
    auto_settings = {f"model.{name}": settings[name] for name in ("backbone", "stem_pool") if name in settings}
    return auto_settings, inherited | {"model.inherit": inherit}


def _read_lineage(model: ModelConfig, run_directory: Path) -> Lineage:
    """Return the lineage of the started run in `run_directory`, which does not require `model.pretrained` to exist."""
    definition = run_layout.read_definition(run_directory / run_layout.DEFINITION)
    auto_keys = ["data.split_seed", "model.stem_pool", "model.inherit"]
    auto_keys += [] if is_import_path(definition["model.backbone"]) else ["model.backbone"]
    # A run that started from backbone weights stores model.inherit=none, whatever its recipe requests.
    names = INHERITED_FIELDS[definition["model.inherit"]] or (("inherit",) if model.inherit != "none" else ())
    names += ("backbone",) if is_hub_name(model.backbone) and "model.backbone" in auto_keys else ()
    stored = run_directory / run_layout.INHERITED
    inherited = pop_history(*read_tensors(stored, _FILE_KIND)) if stored.exists() else None
    history = inherited or _find_ancestor_history(model.pretrained)
    lineage = Lineage({key: definition[key] for key in auto_keys}, history, history)
    lineage = replace(lineage, inherited_settings={f"model.{name}": definition[f"model.{name}"] for name in names})
    if SPLIT_VERSION in definition:
        return lineage
    history = TrainingHistory(history.digests, is_complete=history.is_complete)
    excluded_history = replace(inherited or NO_HISTORY, counts_featureless=True)
    return replace(lineage, history=history, excluded_history=excluded_history, is_legacy=True)


def save_lineage(run_directory: Path, lineage: Lineage) -> None:
    """Save `lineage.history` in `run_directory`, so that the run resumes without the pretrained model."""
    if isinstance(lineage.pretrained, StoredModel):
        history = lineage.history
        write_tensors(run_directory / run_layout.INHERITED, _FILE_KIND, history.get_tensors(), history.get_metadata())


def complete_history(stored: TrainingHistory | None, model_path: Path, depth: int = 10) -> TrainingHistory:
    """Return the history `stored` of the file `model_path`, with missing parts recovered from the run directory.

    Without perceptual hashes, `is_complete` is missing too. If `stored` is None, the training images are hashed again.
    """
    if stored and (len(stored.perceptual_hashes) or not stored.is_complete):
        return stored
    directory = run_layout.get_run_directory(model_path)
    with suppress(UserError, OSError):
        recipe = load_recipe(directory / run_layout.RECIPE)
        if stored:
            is_known = isinstance(recipe.model.pretrained, bool) or (directory / run_layout.INHERITED).exists()
            return replace(stored, is_complete=is_known)
        images = read_training_datasets(recipe, is_legacy=True).concatenate_splits()["train"]
        train = scan_images({"train": images})["train"]
        definition = run_layout.read_definition(directory / run_layout.DEFINITION)
        if train.compute_fingerprint() == definition.get("train set"):
            return extend_history(_find_ancestor_history(recipe.model.pretrained, depth), train)
    if stored:
        return stored
    log.warning("%s stores no training image hashes, and its run directory or training data is missing.", model_path)
    return UNKNOWN_HISTORY


def _find_ancestor_history(pretrained: bool | str, depth: int = 10) -> TrainingHistory:
    """Return the history of the weights `pretrained`, which is empty for ImageNet or random weights."""
    if depth and is_trained_model_path(pretrained):
        with suppress(UserError):
            ancestor = read_model(str(pretrained))
            return complete_history(ancestor.history, ancestor.path, depth - 1)
    return NO_HISTORY if isinstance(pretrained, bool) else UNKNOWN_HISTORY


def broadcast_starting_model(
    pretrained: Pretrained, recipe: Recipe, context: DistributedContext
) -> TrainedModel | None:
    """Return rank 0's `pretrained` re-ID model with its own preprocessing, or None if it is only a backbone."""
    parts: Any = None
    if isinstance(pretrained, ConvertedModel):
        parts = pretrained.architecture, pretrained.size, pretrained.weights, pretrained.interpolation
    elif isinstance(pretrained, StoredModel):
        architecture = replace(pretrained.architecture, backbone=recipe.model.backbone)  # never import a stored name
        parts = architecture, tuple(pretrained.metadata["preprocessing"]["size"]), pretrained.weights, "bilinear"
    if (parts := context.broadcast_object(parts)) is None:
        return None
    return TrainedModel(restore_network(*parts[:3]), parts[1], interpolation=parts[3])


def hash_identities(identities: Sequence[object]) -> str:
    """Return an order-dependent hash of the labels in `identities`."""
    return hashlib.sha256(ascii(list(map(str, identities))).encode()).hexdigest()[:32]


def load_classifier_weights(classifiers: nn.Module, pretrained: StoredModel, identities: Sequence[object]) -> bool:
    """Load `classifiers` from the run of `pretrained` if the identities and shapes match. Return whether they do."""
    stored = _find_matching_checkpoint(pretrained)
    shapes = {name: tensor.shape for name, tensor in classifiers.state_dict().items()}
    if stored is None or "identities" not in stored.metadata:
        log.info("The classifiers are new, since the model's run has no checkpoint that lists its identities.")
    elif stored.metadata["identities"] != hash_identities(identities):
        log.info("The classifiers are new, since the identities differ.")
    elif {name: tensor.shape for name, tensor in stored.classifiers.items()} != shapes:
        log.info("The classifiers are new, since their number, width or kind differs.")
    else:
        classifiers.load_state_dict(stored.classifiers)
        log.info("The identities are the same, so the classifiers are kept.")
        return True
    return False


def _find_matching_checkpoint(model: StoredModel) -> StoredModel | None:
    """Return `model` if it has classifiers, otherwise a checkpoint of its run with equal weights."""
    if model.classifiers:
        return model
    for candidate in reversed(run_layout.list_checkpoints(run_layout.get_run_directory(model.path)).values()):
        with suppress(UserError):
            weights = (checkpoint := read_model(candidate)).weights
            if all(name in weights and weights[name].equal(tensor) for name, tensor in model.weights.items()):
                return checkpoint
    return None
