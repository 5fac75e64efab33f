"""Tests that the package works outside the checkout, with no extra installed."""

import shutil
import subprocess
import sys

import pytest
from support import COLD_START, REPO, build_python_path, read_result, skip_unless

from reid_dist.storage.metrics_log import read_metrics

pytestmark = pytest.mark.slow

EXTRAS = ["nvidia.dali", "deepspeed", "ray", "optuna", "onnx", "onnxscript", "onnxruntime"]


@pytest.fixture
def git_clone(tmp_path):
    skip_unless((REPO / ".git").exists(), "a git checkout")
    file_names = subprocess.check_output(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=REPO, text=True
    )
    for name in filter(lambda name: name and (REPO / name).exists(), file_names.split("\0")):
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPO / name, tmp_path / "clone" / name, follow_symlinks=False)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in ["init", "-q"], ["add", "."], [*author, "commit", "-qm", "test"]:
        subprocess.run(["git", *command], cwd=tmp_path / "clone", check=True)
    return tmp_path / "clone"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_trains_a_recipe_by_name(source, git_clone, data, tmp_path, processes):
    if source == "wheel":  # built from the source distribution, so that is checked too
        processes.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", git_clone)
    requirement = next((tmp_path / "dist").glob("*.whl")) if source == "wheel" else f"git+{git_clone.as_uri()}"
    site = tmp_path / "site"
    offline_options = "--no-deps", "--no-index", "--no-build-isolation"
    processes.run(sys.executable, "-m", "pip", "install", *offline_options, "--target", site, requirement)
    shutil.rmtree(git_clone)
    (site / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}))")

    env = COLD_START | {"PYTHONPATH": build_python_path(site)}
    code = "from reid_dist.config import recipes; print(recipes.BUILTIN_RECIPE_DIRECTORY)"
    assert processes.run(sys.executable, "-c", code, env=env).read_stdout().startswith(str(site))
    train_command = site / "bin/reid-dist", "train", "--config", "demo", "--data.root", data, "--train.batch_size", 16
    processes.run(*train_command, "--train.max_steps", 2, "--out", tmp_path / "run", env=env)
    assert read_result(tmp_path / "run")["steps"] == 2
    assert (tmp_path / "run/report.html").exists()
    job = processes.run(site / "bin/reid-dist", "sweep", "--config", "cpu_demo", "--out", "s", env=env, status=2)
    assert "pip install '.[ray]'" in job.read_stderr()
    job = processes.run(*train_command, "--data.loader", "dali", "--out", tmp_path / "other", env=env, status=2)
    assert "pip install '.[dali]'" in job.read_stderr()


def test_launch_script_preserves_pythonpath(tiny_recipe, tmp_path, processes, monkeypatch):
    """Train with a loss whose module is importable only through PYTHONPATH."""
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra/not_installed.py").write_text("def compute_loss(features, _): return features.sum() * 0 + 7")
    monkeypatch.setenv("PYTHONPATH", build_python_path(tmp_path / "extra"))
    options = "--config", tiny_recipe, "--out", tmp_path / "run", "--train.max_steps", 1
    options += "--loss.extra", '{"not_installed:compute_loss": 1}'
    processes.run(REPO / "launch/torchrun.sh", "train", *options, env={"NPROC_PER_NODE": 1, "MAX_RESTARTS": 0})
    assert read_metrics(tmp_path / "run")[0]["not_installed:compute_loss"] == 7
