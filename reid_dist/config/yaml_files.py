"""Reads YAML settings files, with limits on file size, nesting depth and alias expansion."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from reid_dist.errors import UserError

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 20_000
MAX_DEPTH = 20


class _TextLoader(yaml.BaseLoader):
    """Loads scalars as strings, so that they are converted like command-line values. Rejects duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        keys = set()
        for key, _ in node.value:
            if key.value in keys:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' appears twice", problem_mark=key.start_mark)
            keys.add(key.value)
        return mapping


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the top-level mapping of the YAML file `path`, with all scalars as strings."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB, the limit for a settings file.")
    hint = ""
    try:
        check_yaml_limits(content := path.read_bytes(), str(path))
        if "\N{NO-BREAK SPACE}".encode() in content:
            hint = " The file contains no-break spaces (U+00A0). Replace them with spaces."
        documents = [document for document in yaml.load_all(content, _TextLoader) if document]
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {' '.join(str(error).split())}{hint}") from error
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise UserError(f"{path} must contain exactly one YAML mapping of 'key: value' lines.")
    return documents[0]


def check_yaml_limits(text: str | bytes, name: str) -> None:
    """Raise `UserError` if `text` exceeds `MAX_DEPTH`, or `MAX_VALUES` after alias expansion, without loading it."""
    value_count = 0
    anchor_sizes: dict[str | None, int] = {}
    stack: list[tuple[str | None, int]] = []
    with suppress(yaml.YAMLError):  # the caller reports syntax errors when it loads the text
        for event in yaml.parse(text, _TextLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append((event.anchor, value_count))
                anchor_sizes[event.anchor] = MAX_VALUES  # a recursive alias expands infinitely
                value_count += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, start_count = stack.pop()
                anchor_sizes[anchor] = value_count - start_count
            elif isinstance(event, yaml.ScalarEvent):
                anchor_sizes[event.anchor] = 1 + len(event.value) // 100
                value_count += anchor_sizes[event.anchor]
            elif isinstance(event, yaml.AliasEvent):
                value_count += anchor_sizes.get(event.anchor, 1)
            if len(stack) > MAX_DEPTH:
                raise UserError(f"{name} is nested more than {MAX_DEPTH} levels deep.")
            if value_count > MAX_VALUES:
                raise UserError(f"{name} contains more than {MAX_VALUES:,} values after expanding YAML aliases.")
