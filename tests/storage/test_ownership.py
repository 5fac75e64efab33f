"""No command replaces or deletes a file that reid-dist did not write."""

import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import skip_unless

import reid_dist
from reid_dist import UserError
from reid_dist.errors import is_installed
from reid_dist.storage.csv_files import write_csv
from reid_dist.storage.files import read_json, write_json, write_text
from reid_dist.storage.ownership import MARKER, is_generated_file

USER_FILE_CONTENTS = [b"user", b'{"user": 1}', b"train:\n  lr: 1\n", b"<title>user</title>", b"PK\x05\x06" + bytes(18)]
USER_FILE_NAMES = [
    *("run.json", "config.yaml", "result.json", "retrieval.json", "metrics.jsonl", "report.html", "split.csv"),
    *("model.safetensors", "gabor_start.safetensors", "inherited.safetensors", "trace.json", ".lock", "notes.txt"),
    *(".model.safetensors.partial", "tensorboard/events.out.tfevents.1", "checkpoints/.notes", "checkpoints/best.pth"),
    *("checkpoints/step-1.safetensors", "features.npz", "page.html"),
]


@pytest.fixture(scope="module")
def interrupted_run(tiny_recipe, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("interrupted_run")
    reid_dist.train(
        tiny_recipe,
        out=run_directory,
        train={"max_steps": 6, "checkpoint_every": 1, "profile": True},
        report="no_people",
    )
    return run_directory


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.dictionaries(st.sampled_from(USER_FILE_NAMES), st.sampled_from(USER_FILE_CONTENTS), min_size=1, max_size=3),
    st.booleans(),
)
def test_commands_do_not_modify_user_files(
    tiny_recipe, data, finished_run, interrupted_run, tmp_path_factory, user_files, is_run_directory
):
    output_directory = tmp_path_factory.mktemp("user") / "out"
    shutil.copytree(interrupted_run, output_directory) if is_run_directory else output_directory.mkdir()
    for name, content in user_files.items():
        (output_directory / name).parent.mkdir(exist_ok=True)
        (output_directory / name).write_bytes(content)
    commands = [
        lambda: reid_dist.train(tiny_recipe, out=output_directory, train={"max_steps": 8, "checkpoint_every": 1}),
        lambda: reid_dist.embed(finished_run, data / "query", output_directory / "features.npz"),
        *[
            lambda name=name: reid_dist.report(finished_run, output_directory / name)
            for name in user_files
            if name.endswith("html")
        ],
    ]
    for command in commands:
        with suppress(UserError):
            command()
    assert {name: (output_directory / name).read_bytes() for name in user_files} == user_files
    shutil.rmtree(output_directory)


def test_outputs_are_recognized_as_generated_and_can_be_overwritten(interrupted_run, data, tmp_path):
    for _ in range(2):
        reid_dist.embed(interrupted_run, data / "query", tmp_path / "features.npz")
        reid_dist.report([interrupted_run, interrupted_run], tmp_path / "page.html")
    assert all(is_generated_file(path) for path in [*interrupted_run.rglob("*"), *tmp_path.iterdir()] if path.is_file())


@pytest.mark.parametrize(
    ("name", "write_output"),
    [
        ("new.json", lambda path: write_json(path, {"score": 1})),
        ("new.csv", lambda path: write_csv(path, ["score", "step"], [[1, 2]])),
        ("new.svg", lambda path: write_text(path, f"<!-- {MARKER} -->")),
    ],
)
def test_new_output_type_is_protected_without_registration(tmp_path, name, write_output):
    for _ in range(2):
        write_output(path := tmp_path / name)
    assert name != "new.json" or read_json(path) == {"score": 1}
    path.write_text("user content")
    with pytest.raises(UserError, match="was not written by reid-dist"):
        write_output(path)
    assert path.read_text() == "user content"


@pytest.mark.parametrize("name", ["third_party.onnx", "thesis.html", "dangling.html"])
def test_export_and_report_do_not_overwrite_user_files(finished_run, tmp_path, run_cli_expecting_error, name):
    path = tmp_path / name
    path.symlink_to("missing_target") if "dangling" in name else path.write_text("user")
    command = ("export", "--model") if name.endswith("onnx") else ("report",)
    assert f"{path} exists and was not written by reid-dist" in run_cli_expecting_error(
        *command, finished_run, "--out", path
    )


def test_sweep_does_not_overwrite_user_config_named_sweep_json(tiny_recipe, tmp_path, run_cli_expecting_error):
    skip_unless(is_installed("ray"), "the ray extra")
    config_text = f'{{"recipe": "{tiny_recipe}", "space": {{"train.lr": [1]}}}}'
    (config_path := tmp_path / "sweep.json").write_text(config_text)
    assert "directory but contains sweep.json" in run_cli_expecting_error(
        "sweep", "--config", config_path, "--out", tmp_path
    )
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(config_path, config_text)]
