"""Test non-ASCII paths and labels, and write and encoding errors on standard output."""

import base64
import os
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from support import REID_DIST, REPO, assert_same_run, copy_to_identity_directories

import reid_dist
from reid_dist.reporting.plots import render_line_chart
from reid_dist.sweeping.paper_table import _escape_latex

LATIN_1_NAME = os.fsdecode(b"caf\xe9")


@pytest.mark.slow
def test_run_in_a_non_utf8_directory_resumes_and_loads(tiny_recipe, finished_run, tmp_path):
    run_directory = tmp_path / LATIN_1_NAME
    reid_dist.train(tiny_recipe, out=run_directory, train={"max_steps": 2})
    assert reid_dist.train(run_directory / "config.yaml", train={"max_steps": None})["resumed_from_step"] == 2
    assert_same_run(finished_run, run_directory)
    assert reid_dist.load(run_directory).fingerprint == reid_dist.load(finished_run).fingerprint


def run_inspect(data_directory, output_path, encoding):
    with open(output_path, "w") as output_file:  # noqa: PTH123
        command = [*REID_DIST, "inspect", data_directory]
        environment = os.environ | {"PYTHONIOENCODING": encoding}
        return subprocess.run(command, stdout=output_file, stderr=subprocess.PIPE, text=True, env=environment, cwd=REPO)


def test_enospc_on_standard_output_is_reported(data):
    process = run_inspect(data, "/dev/full", "utf-8")
    assert process.returncode == 1
    assert process.stderr.endswith("error: Cannot write to standard output: No space left on device.\n")


def test_characters_outside_the_output_encoding_are_escaped(data, tmp_path):
    dataset_directory = copy_to_identity_directories((data / "bounding_box_train").iterdir(), tmp_path / "identities")
    for directory in list(dataset_directory.iterdir()):
        directory.rename(dataset_directory / f"Łé {directory.name}")
    process = run_inspect(dataset_directory, tmp_path / "output.txt", "cp1252")
    assert process.returncode == 0, process.stderr
    assert "\\u0141é" in (tmp_path / "output.txt").read_text("cp1252")


def test_non_utf8_dataset_path_is_logged_to_tensorboard(tiny_recipe, data, tmp_path, caplog):
    dataset_directory = shutil.copytree(data, tmp_path / LATIN_1_NAME)
    reid_dist.train(tiny_recipe, data=dataset_directory, out=tmp_path / "run", train={"max_steps": 1})
    assert "Cannot log" not in caplog.text


@pytest.mark.filterwarnings("error")
def test_legend_labels_are_svg_text():
    uri = render_line_chart({name: ([1, 2], [1, 2]) for name in ("基线", "a<b & $c$", LATIN_1_NAME)}, "epoch", "mAP")
    svg = ElementTree.fromstring(base64.b64decode(uri.partition(",")[2]))
    assert {"基线", "a<b & $c$", "caf?"} <= {element.text for element in svg.findall(".//{*}text")}


@pytest.mark.parametrize(
    ("label", "expected", "needs_unicode_engine"),
    [
        ("λ = 0.3", r"$\lambda$ = 0.3", False),
        ("Δ ≤ 10³, L₂", r"$\Delta$ $\leq$ 10$^3$, L$_2$", False),
        ("cafe\N{COMBINING ACUTE ACCENT}", "café", False),
        ("基线", "基线", True),
    ],
)
def test_latex_cell_uses_commands_for_symbols(label, expected, needs_unicode_engine, caplog):
    assert _escape_latex(label) == expected
    assert ("XeLaTeX" in caplog.text) == needs_unicode_engine
