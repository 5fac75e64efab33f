"""Tests that imports follow the layer order, and that each optional library is confined to one module or package."""

import ast
import subprocess
import sys

import pytest
from support import REPO

LAYERS = [
    ["__main__", "cli"],
    ["__init__", "api"],
    ["sweeping", "diagnostics"],
    ["reporting"],
    ["training"],
    ["inference"],
    ["retrieval"],
    ["data", "models", "losses"],
    ["storage", "distributed"],
    ["config"],
    ["errors"],
]
LAYER_INDEX = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def iterate_imports():
    """Yield (path within the package, imported dotted name) pairs, including imports within functions."""
    for path in (REPO / "reid_dist").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.relative_to(REPO / "reid_dist"), prefix + alias.name) for alias in node.names)


@pytest.fixture(scope="module")
def package_imports():
    return list(iterate_imports())


def test_modules_import_only_lower_layers(package_imports):
    pairs = {
        (path.parts[0].removesuffix(".py"), name.split(".")[1])
        for path, name in package_imports
        if name.startswith("reid_dist.")
    }
    violations = [
        (importer, imported)
        for importer, imported in pairs
        if importer not in (imported, "__main__", "__init__") and LAYER_INDEX[imported] <= LAYER_INDEX[importer]
    ]
    assert violations == []


@pytest.mark.parametrize(
    ("library", "path_prefix"),
    [("nvidia", "data/pipeline/dali_loader.py"), ("deepspeed", "training/engines/deepspeed.py"), ("ray", "sweeping/")],
)
def test_optional_library_is_imported_only_under_path_prefix(package_imports, library, path_prefix):
    importers = [path for path, name in package_imports if name.split(".")[0] == library]
    assert {str(path).startswith(path_prefix) for path in importers} == {True}


def test_storage_and_datasets_do_not_import_torch():
    names = [f"reid_dist.storage.{path.stem}" for path in (REPO / "reid_dist/storage").glob("[a-z]*.py")]
    code = f"import sys, reid_dist.data.datasets.inspection, {', '.join(names)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=REPO) == "False\n"
