"""Tests that the manual's commands parse, its links resolve and its key table matches the schema."""

import re
import shlex

import pytest
from support import PAGES, REPO, extract_code_blocks

from reid_dist.cli.parser import parse_arguments
from reid_dist.config.recipes import (
    BUILTIN_RECIPE_DIRECTORY,
    KEY_TYPES,
    describe_keys,
    flatten_recipe,
    list_builtin_names,
    load_recipe,
)
from reid_dist.config.schema import OPERATIONAL_KEYS, Recipe
from reid_dist.sweeping.space import load_sweep


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page, tmp_path):
    for language, code in extract_code_blocks(page):
        if language == "yaml":
            (tmp_path / "example.yaml").write_text(code)
            (load_sweep if "recipe:" in code else load_recipe)(tmp_path / "example.yaml", {"out": "x"})
        for command in re.findall(r"(?:reid-dist|torchrun.sh|-m reid_dist) (\w.*)", code.replace("\\\n", " ")):
            options = parse_arguments(shlex.split(command, comments=True))
            if options["call"].__name__ == "train" and "/" not in options["config"]:
                load_recipe(options["config"], {key: value for key, value in options.items() if key in KEY_TYPES})
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target_path = page.parent / target if target else page
        assert target_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_key_and_recipe_is_documented():
    page = (REPO / "docs/recipes.md").read_text()
    assert re.findall(r"^\| `([\w.]+)` \| `", page, re.MULTILINE) == list(flatten_recipe(Recipe()))
    for key, description in describe_keys().items():
        meaning, default = re.fullmatch(r"(.*) \(.*; default (.*)\)", description).groups()
        assert f"| `{key}` | `{default}` | {meaning}" in page
    assert all(f"`{name}`" in page for name in list_builtin_names(BUILTIN_RECIPE_DIRECTORY))
    training_page = (REPO / "docs/training.md").read_text()
    assert all(
        f"`{key.removeprefix('train.')}`" in training_page
        for key in OPERATIONAL_KEYS - {"out", "data.root", "data.extra"}
    )
