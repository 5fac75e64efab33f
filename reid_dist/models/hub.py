"""Downloads the weights and the timm configuration that an hf-hub:owner/name[@revision][/file] name refers to."""

import json
import re
from pathlib import Path
from typing import Any

import timm

from reid_dist.errors import UserError

HUB_PREFIXES = ("hf-hub:", "hf_hub:")
_DEFAULT_FILES = ("model.safetensors", "pytorch_model.bin")
_IGNORED_MODEL_ARGS = re.compile(r"img_size|num_classes|global_pool|.*drop.*")  # the recipe determines these


def is_hub_name(name: object) -> bool:
    return isinstance(name, str) and name.startswith(HUB_PREFIXES)


def download_hub_file(name: str, default_files: tuple[str, ...] = _DEFAULT_FILES) -> Path:
    """Return the cached path of the file in `name` or, if it has none, of the first of `default_files` that exists."""
    from huggingface_hub import hf_hub_download

    if not (match := re.fullmatch(r"hf.hub:([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?:/(.+))?", name)):
        raise UserError(f"A Hugging Face Hub name must be hf-hub:owner/name or hf-hub:owner/name/file, not '{name}'.")
    repository, revision, file = match.groups()
    errors = []
    for candidate in [file] if file else default_files:
        try:
            return Path(hf_hub_download(repository, candidate, revision=revision))
        except Exception as error:  # huggingface_hub and its HTTP client raise unrelated exception types
            errors.append(f"{candidate} of {name}: {str(error).strip().partition(chr(10))[0]}")
    raise UserError(f"Cannot download {errors[0]}")


def read_timm_config(name: str) -> dict[str, Any]:
    """Return the `architecture` of the timm repository `name`, and its `mean` and `std` if it states them."""
    path = download_hub_file(name, ("config.json",))
    try:
        config = json.loads(path.read_bytes())
        architecture, preprocessing = config["architecture"], config.get("pretrained_cfg", config)
        arguments = [key for key in config.get("model_args") or {} if not _IGNORED_MODEL_ARGS.fullmatch(key)]
        statistics = {key: tuple(map(float, preprocessing[key])) for key in ("mean", "std") if key in preprocessing}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{name} is not a timm model: its config.json has no valid architecture entry.") from error
    if not (re.fullmatch(r"\w+", str(architecture)) and timm.is_model(str(architecture))):
        raise UserError(f"{name} has the architecture {architecture!r}, which timm {timm.__version__} does not define.")
    if arguments or any(len(values) != 3 for values in statistics.values()):
        raise UserError(
            f"{name} is not an unmodified RGB {architecture}: its config.json sets {arguments or statistics}."
        )
    return {"architecture": architecture, **statistics}
