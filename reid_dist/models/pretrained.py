"""Initializes a network for training: randomly, from pretrained backbone weights or from a trained model."""

import logging
from dataclasses import replace

from reid_dist.config.imports import is_import_path
from reid_dist.config.schema import Architecture
from reid_dist.errors import UserError, format_item_list
from reid_dist.models.converters import ConvertedModel, NotReidModelError, convert_checkpoint
from reid_dist.models.hub import download_hub_file, is_hub_name, read_timm_config
from reid_dist.models.model_file import StoredModel, is_trained_model_path, read_model
from reid_dist.models.network import ReidNetwork
from reid_dist.models.probing import Size
from reid_dist.models.state_dicts import StateDict, WeightFile, read_weight_file

log = logging.getLogger(__name__)

_IMAGENET_CLASS_COUNT = 1000
ReidModel = StoredModel | ConvertedModel  # a complete trained re-ID model, unlike a backbone's `WeightFile`
Pretrained = bool | WeightFile | ReidModel


def read_pretrained(pretrained: bool | str, inherit: str = "auto") -> Pretrained:
    """Read the file that `model.pretrained` names. With `model.inherit: none`, a third-party file is not converted."""
    if isinstance(pretrained, bool):
        return pretrained
    path = str(download_hub_file(pretrained)) if is_hub_name(pretrained) else pretrained
    if is_trained_model_path(path):
        return read_model(path)
    file = read_weight_file(path)
    if is_hub_name(pretrained) and pretrained.count("/") == 1:  # a repository without a file name
        return replace(file, timm_config=read_timm_config(pretrained))
    try:
        model = None if inherit == "none" else convert_checkpoint(file)
        return model if model and model.class_count != _IMAGENET_CLASS_COUNT else file
    except NotReidModelError:
        return file
    except UserError as error:
        hint = "To load only its backbone, set model.inherit to none."
        raise UserError(f"Cannot keep the head of {file.path}: {error}\n{hint}") from error


def create_network(architecture: Architecture, size: Size, pretrained: str | Pretrained) -> ReidNetwork:
    """Create a network with the initial weights of `pretrained`: a path, or the result of `read_pretrained`."""
    pretrained = read_pretrained(pretrained) if isinstance(pretrained, str) else pretrained
    if isinstance(pretrained, ConvertedModel):
        return _create_from_converted_model(architecture, size, pretrained)
    if isinstance(pretrained, StoredModel):
        return _create_from_stored_model(architecture, size, pretrained)
    return ReidNetwork(architecture, size, pretrained)


def _create_from_converted_model(architecture: Architecture, size: Size, model: ConvertedModel) -> ReidNetwork:
    network = ReidNetwork(architecture, size, model.backbone_file)  # this also fits any Gabor kernels
    weights = model.weights | {key.replace(".residual.", ".attentive."): value for key, value in model.weights.items()}
    _load_matching_weights(network, weights)
    log.info("%s Fine-tuning it with its head, at data.size %s.", model.describe_assumptions(), list(size))
    return network


def _load_matching_weights(network: ReidNetwork, stored: StateDict) -> StateDict:
    """Load and return the tensors of `stored` whose key and shape match `network`."""
    initial = network.state_dict()
    loaded = {name: stored[name] for name in initial if name in stored and stored[name].shape == initial[name].shape}
    network.load_state_dict(loaded, strict=False)
    return loaded


def _create_from_stored_model(architecture: Architecture, size: Size, trained: StoredModel) -> ReidNetwork:
    path, source = trained.path, trained.architecture
    both_custom = is_import_path(source.backbone) and is_import_path(architecture.backbone)  # it may be renamed
    if not both_custom and source.backbone.split(".")[0] != architecture.backbone.split(".")[0]:
        raise UserError(f"To fine-tune {path}, set model.backbone={source.backbone}, not {architecture.backbone}.")
    if "none" not in (source.gabor, architecture.gabor) and source.gabor_part != architecture.gabor_part:
        raise UserError(f"To fine-tune {path}, set model.gabor_part={source.gabor_part} to match its Gabor kernels.")
    network = ReidNetwork(architecture, size)
    stored, initial = trained.weights, network.state_dict()
    loaded = _load_matching_weights(network, stored)
    skipped = [f"{name}: randomly initialized" for name in initial if name not in loaded]
    skipped += [f"{name}: not in this network" for name in stored if name not in initial]
    details = f" Weights that are not loaded:{format_item_list(skipped, 1000)}" if skipped else ""
    log.info("Fine-tuning %s.%s", path, details)
    return network
