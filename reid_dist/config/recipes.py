"""Reads, writes and compares recipes."""

import difflib
import functools
import json
import os
import typing
from argparse import ArgumentError
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from docstring_parser import parse_from_object
from jsonargparse import ArgumentParser

from reid_dist.config.migrations import NULL_VALUES, SPLIT_SEED_KEY, migrate_recipe
from reid_dist.config.schema import OPERATIONAL_KEYS, Recipe, TrainConfig
from reid_dist.config.yaml_files import check_yaml_limits, read_yaml
from reid_dist.errors import UserError

BUILTIN_RECIPE_DIRECTORY = Path(__file__).parent.parent / "configs"
_LOSS_PREFIX = "loss.extra."
PathLike = str | os.PathLike[str]

EPOCH_KEYS = ("train.warmup_epochs", "train.freeze_epochs", "train.drop_epochs")
_DEFAULTS = {f"train.{field.name}": field.default for field in fields(TrainConfig)}

_SECTIONS: dict[str, Any] = {field.name: field.type for field in fields(Recipe) if is_dataclass(field.type)}
KEY_TYPES: dict[str, Any] = {
    **{field.name: field.type for field in fields(Recipe) if field.name not in _SECTIONS},
    **{f"{name}.{field.name}": field.type for name, section in _SECTIONS.items() for field in fields(section)},
}


def load_recipe(config: PathLike | None = None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Apply the built-in recipe or YAML file `config`, then `overrides` (nested or dotted keys), to the defaults."""
    return resolve_recipe(config, overrides)[0]


def resolve_recipe(config: PathLike | None, overrides: Mapping[str, Any] | None) -> tuple[Recipe, set[str]]:
    """Return the recipe of `load_recipe`, and the schedule keys that were not given together with `train.epochs`.

    Those keys are scaled with a shortened `train.epochs`. A resumed run keeps its stored values for them.
    """
    layers = []
    if config is not None:
        path = find_config_file(config, BUILTIN_RECIPE_DIRECTORY, "recipe")
        layers.append(_convert_settings(migrate_recipe(list(flatten_settings(read_yaml(path))), path), f" in {path}"))
    layers.append(_convert_settings(flatten_settings(overrides or {}), ""))
    settings: dict[str, Any] = {}
    derived_keys = set[str]()
    for layer in layers:
        derived_keys = (set(EPOCH_KEYS) if "train.epochs" in layer else derived_keys) - layer.keys()
        settings |= scale_schedule(_DEFAULTS | settings, layer)
    return apply_overrides(Recipe(), settings), derived_keys


def scale_schedule(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `overrides`, plus the `EPOCH_KEYS` of the flat settings `base` scaled to a shorter `train.epochs`."""
    if not 0 < (epochs := overrides.get("train.epochs", 0)) < base["train.epochs"]:
        return dict(overrides)

    def scale_epochs(value: Any) -> Any:
        is_sequence = isinstance(value, list | tuple)
        return list(map(scale_epochs, value)) if is_sequence else round(value * epochs / base["train.epochs"], 6)

    has_drops = {**base, **overrides}["train.schedule"] == "step"
    keys = [key for key in EPOCH_KEYS if has_drops or key != "train.drop_epochs"]
    return {key: scale_epochs(base[key]) for key in keys} | dict(overrides)


def apply_overrides(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """Return `recipe` with `settings` applied, whose keys are dotted and whose values are already converted."""
    terms = {key.removeprefix(_LOSS_PREFIX): weight for key, weight in settings.items() if key.startswith(_LOSS_PREFIX)}
    settings = {key: value for key, value in settings.items() if not key.startswith(_LOSS_PREFIX)}
    settings["loss.extra"] = settings.get("loss.extra", recipe.loss.extra) | terms
    values: dict[str, dict[str, Any]] = {section: {} for section in ("", *_SECTIONS)}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        values.setdefault(section, {})[name] = tuple(value) if isinstance(value, list) else value
    return replace(recipe, **values[""], **{name: replace(getattr(recipe, name), **values[name]) for name in _SECTIONS})


def list_builtin_names(directory: Path) -> list[str]:
    return sorted(path.stem for path in directory.glob("*.yaml"))


def find_config_file(name_or_path: PathLike, builtin_directory: Path, kind: str) -> Path:
    """Return the file `name_or_path` if it exists, otherwise the YAML file of that name in `builtin_directory`."""
    for path in Path(name_or_path).expanduser(), builtin_directory / f"{name_or_path}.yaml":
        if path.is_file():
            return path
    if yaml_paths := sorted(Path(name_or_path).expanduser().glob("*.yaml")):
        raise UserError(f"'{name_or_path}' is a directory. Pass a file, such as {yaml_paths[0]}.")
    names = ", ".join(list_builtin_names(builtin_directory))
    raise UserError(f"'{name_or_path}' is neither a file nor a shipped {kind} ({names}).")


def flatten_settings(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting of `nested` as a dotted key and a value."""
    for key, value in nested.items():
        if isinstance(value, Mapping) and f"{prefix}{key}" in _SECTIONS:
            yield from flatten_settings(value, f"{prefix}{key}.")
        elif not (key in _SECTIONS and value == ""):  # a section with all its lines commented out
            yield f"{prefix}{key}", _stringify_paths(value)


def _stringify_paths(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_stringify_paths(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def get_key_type(key: str, location: str = "") -> Any:
    """Return the type of `key`. Raise `UserError` with the closest valid key if `key` is unknown."""
    if key.startswith(_LOSS_PREFIX):
        return float
    if key in _SECTIONS:
        example = f"{key}.{fields(_SECTIONS[key])[0].name}"
        raise UserError(f"'{key}'{location} is a section: set its keys, such as {example}.")
    if key not in KEY_TYPES:
        suffix_matches = [known for known in KEY_TYPES if known.split(".")[-1] == key.split(".")[-1]]
        suggestions = suffix_matches or difflib.get_close_matches(key, KEY_TYPES, n=1)
        hint = f"Did you mean {suggestions[0]}?" if suggestions else "'reid-dist train --help' lists the keys."
        raise UserError(f"Unknown key '{key}'{location}. {hint}")
    return KEY_TYPES[key]


def _convert_settings(settings: Iterable[tuple[str, Any]], location: str) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    for key, value in settings:
        if key in converted:
            raise UserError(f"{key} is set twice{location}.")
        if key == SPLIT_SEED_KEY and value in NULL_VALUES:
            raise UserError(f"{key}{location} cannot be null. To split by seed, set {key} to the value of seed.")
        converted[key] = convert_value(value, get_key_type(key, location), f"{key}{location}")
    return converted


def convert_value(value: Any, value_type: Any, name: str) -> Any:
    """Convert `value`, which may be a string, to `value_type`. `name` identifies the setting in errors."""
    for text in value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]:
        if isinstance(text, str):
            check_yaml_limits(text, name)  # the parser reads text as YAML
    try:
        converted = _get_parser(value_type).parse_object({"value": value}).value
    except ArgumentError as error:
        raise UserError(f"{name} must be {_describe_type(value_type)}, not '{str(value)[:200]}'.") from error
    if converted is None and type(None) not in typing.get_args(value_type):
        raise UserError(f"{name} must be {_describe_type(value_type)}, not null.")
    return converted


@functools.cache
def _get_parser(value_type: Any) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=value_type)
    return parser


def _describe_type(value_type: Any) -> str:
    labels = {int: "a whole number", float: "a number", str: "text", bool: "true or false", type(None): "null"}
    parts = typing.get_args(value_type)
    if value_type == dict[str, float]:
        return "names with weights, such as {circle: 0.5}"
    if value_type == tuple[str, ...]:
        return "a list, such as [first, second]"
    if typing.get_origin(value_type) is tuple:
        return "a list of numbers, such as [40, 70]" if ... in parts else "two whole numbers, such as [256, 128]"
    return " or ".join(map(_describe_type, parts)) if parts else labels.get(value_type, value_type)


def describe_keys() -> dict[str, str]:
    """Return the help text of every dotted recipe key."""
    sections = {"": Recipe} | {f"{name}.": section for name, section in _SECTIONS.items()}
    return {prefix + key: text for prefix, cls in sections.items() for key, text in describe_fields(cls).items()}


@functools.cache
def describe_fields(section: Any) -> dict[str, str]:
    """Return the docstring, type and default of each field of the dataclass `section` that is not a section."""
    defaults = {name: json.dumps(value).strip('"') for name, value in asdict(section()).items()}
    docstrings = {field.arg_name: field.description for field in parse_from_object(section).params}
    return {
        f.name: f"{docstrings[f.name]} ({_describe_type(f.type)}; default {defaults[f.name]})"
        for f in fields(section)
        if not is_dataclass(f.type)
    }


def flatten_recipe(recipe: Recipe) -> dict[str, Any]:
    """Return the settings of `recipe` by dotted key, with JSON types (lists instead of tuples)."""
    return dict(flatten_settings(json.loads(json.dumps(asdict(recipe)))))


def dump_recipe(recipe: Recipe) -> str:
    """Serialize `recipe` to YAML that `load_recipe` can read."""
    return yaml.safe_dump(asdict(recipe), sort_keys=False, allow_unicode=True)


def make_paths_absolute(recipe: Recipe) -> Recipe:
    root, *extra = (str(Path(path).expanduser().absolute()) for path in (recipe.data.root or "", *recipe.data.extra))
    return apply_overrides(recipe, {"data.root": root, "data.extra": extra})


def get_result_affecting_settings(recipe: Recipe) -> dict[str, Any]:
    return {key: value for key, value in flatten_recipe(recipe).items() if key not in OPERATIONAL_KEYS}


def diff_settings(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return a line `key: old -> new` for each key of `second` whose value differs in `first`."""
    return [f"{key}: {first.get(key)} -> {value}" for key, value in second.items() if first.get(key) != value]
