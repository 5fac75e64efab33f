"""Test that files of every released format version load without data loss.

Each archive contains synthetic images, interrupted runs on them, their features, and the losses after resuming.
The archive in unsplit/ contains a run with an automatic split. Version 2 also has a run with validation, a fine-tuned
run, an ONNX export and an interrupted sweep. Most of its backbone's weights are zero, so that it compresses well.
Never regenerate an archive: add one for each new format version.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import REID_DIST, REPO, read_losses, read_result, skip_unless

import reid_dist
from reid_dist import UserError
from reid_dist.config.recipes import load_recipe
from reid_dist.data.datasets.layouts import read_dataset_index
from reid_dist.errors import is_installed


@pytest.mark.slow
def test_format_1_files_load_and_run_resumes(tmp_path, monkeypatch):
    shutil.unpack_archive(REPO / "tests/formats/version-1.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    queries = sorted((tmp_path / "data/query").iterdir())
    saved = np.load("features.npz")
    options = {"device": "cpu", "precision": "fp32"}
    np.testing.assert_allclose(reid_dist.load("run", **options).embed(queries), saved["features"], atol=1e-4)
    matches = reid_dist.search("run", queries[3], "features.npz", **options)
    assert {match["path"]: match["similarity"] for match in matches}[saved["paths"][3]] == pytest.approx(1, abs=1e-4)

    Path("run/model.safetensors").rename("model.backup")
    checkpoint_model = reid_dist.load(max(Path("run/checkpoints").iterdir()), **options)
    np.testing.assert_allclose(checkpoint_model.embed(queries), saved["features"], atol=1e-4)

    reid_dist.train("run/config.yaml", train={"max_steps": None})
    expected = dict(enumerate(json.loads((tmp_path / "losses.json").read_text()), 1))
    assert read_losses(tmp_path / "run") == pytest.approx(
        {step: expected[step] for step in expected if step > 2}, rel=1e-3
    )
    assert len(read_losses(tmp_path / "run")) > 2


@pytest.fixture
def format_1_results(tmp_path, monkeypatch):
    """Unpack a format 1 run (seed=3, unsplit dataset, stopped at step 2) and return its expected final results."""
    shutil.unpack_archive(REPO / "tests/formats/unsplit/version-1.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


def read_test_identities(run_directory):
    return sorted(set(read_dataset_index(f"{run_directory}/split.csv").splits["gallery"].identities))


@pytest.mark.slow
@pytest.mark.parametrize("config", ["run/config.yaml", "recipe.yaml"])
def test_format_1_run_keeps_its_split(format_1_results, config):
    shutil.copy("run/split.csv", ".")  # its image paths are relative to the working directory
    assert reid_dist.evaluate("run", "people") == reid_dist.evaluate("run", "split.csv")
    for max_steps in 3, None:
        result = reid_dist.train(config, train={"max_steps": max_steps})
    assert result["resumed_from_step"] == 3
    assert read_losses(Path("run"))[result["steps"]] == pytest.approx(format_1_results["last_loss"], rel=1e-3)
    assert reid_dist.evaluate("run", "people").items() <= result.items()
    reid_dist.train("run/config.yaml", out="reseeded", seed=9, train={"max_steps": 1})
    assert read_test_identities("reseeded") == format_1_results["held_out"]


@pytest.mark.usefixtures("format_1_results")
def test_null_split_seed_is_accepted_only_in_a_stored_recipe():
    assert load_recipe("run/config.yaml", {"seed": 9}).data.split_seed == 3
    Path("run/custom.yaml").write_text("data: {split_seed: null}")
    copied_path = shutil.copy("run/config.yaml", ".")
    for arguments in [copied_path], ["run/custom.yaml"], ["run/config.yaml", {"data.split_seed": None}]:
        with pytest.raises(UserError, match=r"set data\.split_seed to the value of seed"):
            load_recipe(*arguments)


@pytest.mark.slow
def test_format_1_run_identifies_its_training_images(format_1_results, caplog):
    finetune_settings = {"model.pretrained": "run", "seed": 1, "train.max_steps": 1}
    reid_dist.train("recipe.yaml", out="tuned", **finetune_settings, data={"split_seed": 1})
    assert read_test_identities("tuned") == format_1_results["held_out"]
    shutil.copytree("people", "renamed")
    for index, directory in enumerate(sorted(Path("renamed").iterdir())):
        directory.rename(f"renamed/visitor {index}")
    with pytest.raises(UserError, match="trained on these images"):
        reid_dist.evaluate("run", "renamed")
    reid_dist.train(
        "recipe.yaml",
        out="from_model_file",
        **finetune_settings | {"model.pretrained": shutil.copy("run/model.safetensors", ".")},
    )
    assert read_test_identities("from_model_file") == format_1_results["held_out"]
    assert "stores no training image hashes" in caplog.text


@pytest.fixture
def format_2_results(tmp_path, monkeypatch):
    """Unpack the format 2 archive into the working directory and return each run's expected results after resuming."""
    shutil.unpack_archive(REPO / "tests/formats/version-2.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    for path in tmp_path.rglob("*"):
        if path.suffix in (".yaml", ".csv", ".json"):
            path.write_bytes(path.read_bytes().replace(b"/fixture", bytes(tmp_path)))
    return json.loads(Path("expected.json").read_text())


def assert_run_resumed(run_directory, expected):
    assert read_result(run_directory)["resumed_from_step"] == expected["step"]
    assert read_losses(run_directory) == pytest.approx(dict(enumerate(expected["losses"], 1)), rel=1e-3)


@pytest.mark.usefixtures("format_2_results")
def test_format_2_models_and_features_open():
    queries = sorted(Path("data/query").iterdir())
    expected = dict(np.load("expected-features.npz"))
    expected["run/checkpoints/step-000000002.safetensors"] = expected["run"]
    models = {path: reid_dist.load(path, device="cpu", precision="fp32") for path in expected}
    for path, model in models.items():
        np.testing.assert_allclose(model.embed(queries), expected[path], atol=1e-4, err_msg=path)

    embedded, enrolled = (reid_dist.Gallery.load(path, models["run"]) for path in ("features.npz", "gallery.npz"))
    np.testing.assert_allclose(embedded.features, expected["run"], atol=1e-4)
    assert [Path(path).name for path in embedded.paths] == [path.name for path in queries]
    np.testing.assert_allclose(enrolled.features, expected["run"][:4], atol=1e-4)
    assert list(enrolled.identities) == ["Zoë", 7, "7", None]
    with pytest.raises(UserError, match="another model"):
        reid_dist.Gallery.load("gallery.npz", models["tuned"])
    enrolled.save("gallery.npz")  # stored outputs are still recognized, and so can be replaced
    reid_dist.embed(models["run"], "data/query", "features.npz")


@pytest.mark.usefixtures("format_2_results")
def test_format_2_onnx_export_and_its_features_open():
    skip_unless(is_installed("onnxruntime"), "the onnx extra")
    model = reid_dist.load("model.onnx", device="cpu")
    expected = np.load("expected-features.npz")["run"]
    np.testing.assert_allclose(model.embed(sorted(Path("data/query").iterdir())), expected, atol=1e-3)
    np.testing.assert_allclose(reid_dist.Gallery.load("onnx-features.npz", model).features, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("run_name", ["run", "validated", "tuned"])
def test_format_2_run_resumes(format_2_results, tmp_path, run_name):
    result = reid_dist.train(f"{run_name}/config.yaml", train={"max_steps": None})
    expected = format_2_results[run_name]
    assert_run_resumed(tmp_path / run_name, expected)
    assert result["queries"] == expected["result"]["queries"]
    assert result["mAP"] == pytest.approx(expected["result"]["mAP"], abs=1)
    assert result.get("best", {}).get("epoch") == expected["result"].get("best", {}).get("epoch")


@pytest.mark.usefixtures("format_2_results")
def test_format_2_fine_tuned_model_keeps_its_training_history():
    for split_name, directory_name in ("finetuning", "people"), ("inherited", "data/bounding_box_train"):
        paths = sorted(Path(directory_name).rglob("*.jpg"))
        with pytest.raises(UserError, match="trained on"):
            reid_dist.evaluate("tuned", write_test_manifest(Path(f"{split_name}.csv"), paths))


def write_test_manifest(manifest_path, image_paths):
    """Write a manifest with one identity per 4 consecutive images, alternating between query and gallery."""
    rows = (f"{path},{index // 4},{('query', 'gallery')[index % 2]}\n" for index, path in enumerate(image_paths))
    manifest_path.write_text("path,identity,split\n" + "".join(rows))
    return manifest_path


@pytest.mark.slow
def test_format_2_sweep_resumes(format_2_results, tmp_path, processes):
    skip_unless(is_installed("ray"), "the ray extra")
    finished_record = Path("sweep/trials/0000/trial.json").read_text()
    expected = format_2_results["sweep"]
    job = processes.run(*REID_DIST, "sweep", "--config=space.yaml", "--out=sweep", "--cpus_per_trial=1", "--json")
    assert_run_resumed(tmp_path / "sweep/trials/0001/seed-0", expected)
    assert Path("sweep/trials/0000/trial.json").read_text() == finished_record
    assert json.loads(job.read_stdout()).items() >= expected["result"].items()
