"""Upgrades the files of earlier releases when they are read. docs/architecture.md lists the format versions."""

import re
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from reid_dist.errors import UserError

SPLIT_SEED_KEY = "data.split_seed"
INHERIT_KEY = "model.inherit"
NULL_VALUES = (None, "null", "Null", "NULL", "~", "")
# Outputs whose content was released without `ownership.MARKER`. This list is closed: new outputs contain the marker.
_RELEASED_OUTPUTS = {
    ("run.json", "sweep.json"): (b'"train set": "', b" identities (hash "),
    ("config.yaml", "trial.yaml", "best.yaml"): (b"task: ", b"\naugment:", b"\ndeepspeed:", b" zero_stage: "),
    ("result.json",): (b'"resumed_from_step": ',),
    ("retrieval.json",): (b'{\n  "cmc": [',),
    ("trial.json",): (b'{\n  "number": ', b'\n  "settings": '),
    ("mlflow-run.json", "wandb-run.json"): (b'"reid_dist_run_id"',),
    ("trace.json",): (b'"traceEvents": [',),
    ("split.csv",): (b"\xef\xbb\xbfpath,identity,camera,split",),
    ("trials.csv",): (b"\xef\xbb\xbftrial,",),
    ("events.out.tfevents.*",): (b"brain.Event",),
    ("seed-[0-9]*.log",): (),
    ("*.safetensors",): (b'{"__metadata__":{"reid_dist":',),
    ("*.jpg",): (b"reid-dist crop ",),
    ("*.html",): (" · reid-dist</title>".encode(),),
    ("*.onnx",): (b"reid_dist_model",),
}


def is_released_output(name: str, content: bytes) -> bool:
    """Return whether `content` identifies a file called `name` as a released kind of output."""
    name = name.lower()
    if name == ".lock":
        return not content
    if name == "metrics.jsonl":  # a crash may truncate the first line
        return b'{"step":'.startswith(content.rstrip(b"\0")[:8])
    if name.endswith(".npz"):  # a user's array would follow format_version in the zip directory
        return b"model.npy" in content and content.rpartition(b".npy")[0].endswith(b"format_version")
    return any(
        any(fnmatchcase(name, pattern) for pattern in patterns) and all(literal in content for literal in literals)
        for patterns, literals in _RELEASED_OUTPUTS.items()
    )


def migrate_tensors(tensors: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return `tensors` under the current names. Format 1 named the Gabor parameters and the Adam step differently."""
    if format_version > 1:
        return tensors
    renamed = {re.sub(r"\bwaves$", "kernel_parameters", name): tensor for name, tensor in tensors.items()}
    return {name.replace("counters/adam_steps", "counters/step"): tensor for name, tensor in renamed.items()}


def migrate_definition(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the flat `settings` of a run or sweep with the keys whose defaults differ from the earlier behavior.

    Format 1 split the data with `seed`, and a run without `model.inherit` loaded only a third party's backbone.
    """
    settings = {INHERIT_KEY: "none"} | settings
    is_missing = settings.get(SPLIT_SEED_KEY) in NULL_VALUES
    return settings | {SPLIT_SEED_KEY: settings.get("seed", 0)} if is_missing else settings


def migrate_recipe(settings: list[tuple[str, Any]], path: Path) -> list[tuple[str, Any]]:
    """Return the flat `settings` of the recipe file `path`, migrated if a run or sweep stored that file."""
    has_definition = any(path.with_name(name).is_file() for name in ("run.json", "sweep.json"))
    if not (has_definition and is_released_output(path.name, path.read_bytes())):
        return settings
    migrated = migrate_definition(dict(settings))
    keys = SPLIT_SEED_KEY, INHERIT_KEY
    return [item for item in settings if item[0] not in keys] + [(key, migrated[key]) for key in keys]


def rebuild_checkpoint_metadata(path: Path, recipe_path: Path) -> dict[str, Any]:
    """Return the model metadata that the format 1 checkpoint `path` lacks, from the run's recipe at `recipe_path`."""
    from reid_dist.config.recipes import load_recipe  # that module imports this one

    if not recipe_path.exists() or (recipe := load_recipe(recipe_path)).task != "reid":
        raise UserError(f"{path} has format 1, which stores no architecture. Open it in its finished run directory.")
    split = {"task": recipe.task, "share": recipe.data.test_share, "seed": recipe.data.split_seed}
    metadata = {"architecture": asdict(recipe.model.architecture), "preprocessing": {"size": recipe.data.size}}
    return metadata | {"split": split, "classes": []}
