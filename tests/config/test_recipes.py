import re
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reid_dist import UserError
from reid_dist.config.recipes import (
    BUILTIN_RECIPE_DIRECTORY,
    KEY_TYPES,
    describe_keys,
    dump_recipe,
    list_builtin_names,
    load_recipe,
)
from reid_dist.config.schema import AugmentConfig, Recipe, TrainConfig
from reid_dist.training.optimizer import compute_lr

ANCHORS = "[&a0 [x, x], " + ", ".join(f"&a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)) + "]"


@pytest.mark.parametrize("name", list_builtin_names(BUILTIN_RECIPE_DIRECTORY))
def test_builtin_recipe_round_trips_through_yaml(name, tmp_path):
    (tmp_path / "copy.yaml").write_text(dump_recipe(load_recipe(name)))
    assert load_recipe(tmp_path / "copy.yaml") == load_recipe(name)


def test_published_recipe_equals_defaults_with_weaker_color_jitter():
    recipe = load_recipe("cadnet_market1501")
    assert recipe == Recipe(augment=AugmentConfig(brightness=0.15, contrast=0.15, saturation=0.1))
    train = recipe.train
    assert (train.lr, train.epochs, train.drop_epochs) == (3e-4, 140, (80,))
    assert (train.batch_size, train.weight_decay) == (64, 5e-4)
    assert load_recipe("gabor_market1501") == replace(recipe, model=replace(recipe.model, name="gabor_resnet"))


@pytest.mark.parametrize(
    "content",
    [
        b"train:\n  lr: 5e-4\n  compile: false\nout: 2024\n",
        b"\xef\xbb\xbftrain:\r\n  lr: 0.0005 \r\n  compile: False\r\nout: '2024'\r\n",
        "train: {lr: 5.0E-4, compile: false}\nout: 2024".encode("utf-16"),
        b"---\ntrain.lr: '5e-4'  # dotted\ntrain.compile: false\nout: 2024\nmodel:\n  # name: resnet\n",
    ],
)
def test_recipe_loads_in_common_encodings_and_yaml_styles(content, tmp_path):
    (tmp_path / "r.yaml").write_bytes(content)
    assert load_recipe(tmp_path / "r.yaml") == Recipe(out="2024", train=TrainConfig(lr=5e-4, compile=False))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  epoch: 3", r"Unknown key 'train.epoch' in .*r.yaml. Did you mean train.epochs\?"),
        ("lr: 1", r"Did you mean train.lr\?"),
        ("train:\n  lr: 1\ntrain:\n  epochs: 2", "'train' appears twice.*line 3"),
        ("train:\n  lr: 1\ntrain.lr: 2", "train.lr is set twice"),
        ("train:\n\tlr: 1", "Cannot read .*line 2"),
        ("train:\n  lr:\N{NO-BREAK SPACE}1\n  epochs: 2", "contains no-break spaces"),
        ("train: 3", "is a section"),
        ("train:\n  lr: 0,001", "train.lr .* must be a number, not '0,001'"),
        ("train:\n  lr: null", "train.lr .* must be a number"),
        ("train:\n  lr: .nan", "train.lr"),
        ("train:\n  epochs: 2.5", "whole number"),
        ("data:\n  size: [256]", "two whole numbers"),
        ("model:\n  name: cadnett", "cadnet or gabor_resnet or resnet"),
        ("model:\n  dropout: 1", "model.dropout must be between"),
        ("train:\n  batch_size: 30", "multiple of train.images_per_identity"),
        ("train:\n  norm_batch: 48", "must divide"),
        ("train:\n  eval_every: 2", "data.validation"),
        ("task: classification\nloss.cosine_scale: 64", r"loss.cosine_scale \(64.0\) requires task reid"),
        ("seed: !!python/object/apply:os.getpid []", "whole number"),
        ("", "key: value"),
        pytest.param(f"data.extra: {ANCHORS}", "more than 20,000 values", id="anchors"),
        pytest.param(f"data.extra: '{ANCHORS}'", "more than 20,000 values", id="anchors in text"),
        pytest.param(f"data.extra: [&a {'x' * 200_000}{', *a' * 999}]", "more than 20,000 values", id="long anchor"),
        ("data.extra: &a [*a]", "more than 20,000 values"),
        pytest.param("seed: " + "[" * 2000 + "]" * 2000, "nested more than 20", id="brackets"),
        pytest.param("seed: '" + "{a: " * 2000 + "'", "nested more than 20", id="brackets in text"),
        ("- 1", "key: value"),
    ],
)
def test_invalid_recipe_is_rejected(text, message, tmp_path):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "r.yaml")


@pytest.mark.slow
@given(st.sampled_from(sorted(KEY_TYPES)), st.one_of(st.text(max_size=8), st.floats(), st.integers(), st.none()))
def test_value_is_accepted_or_error_names_its_key(key, value):
    try:
        load_recipe(None, {key: value})
    except UserError as error:
        assert key in str(error)


def test_invalid_cli_arguments_are_rejected(run_cli_expecting_error):
    assert "Did you mean train.epochs?" in run_cli_expecting_error("train", "--train.epoch", "3")
    assert "train.lr must be a number" in run_cli_expecting_error("train", "--train.lr=fast")
    assert "cadnet_cpu" in run_cli_expecting_error("train", "--config", "cadnet_gpu")
    assert "--out" in run_cli_expecting_error("train", "--data.root", "x")
    assert "either --model and --data" in run_cli_expecting_error("evaluate", "--model", "x")


def test_every_key_has_description():
    assert all(re.match(r"\w.*\. \(", text) for text in describe_keys().values())


def test_help_imports_no_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "reid_dist", "train", "--help"], capture_output=True
    )
    assert b"--train.lr" in result.stdout
    assert not re.search(rb"\| +(torch|numpy)\n", result.stderr)


def test_compute_lr_follows_step_and_cosine_schedules():
    step_config = TrainConfig()
    rates = [compute_lr(step_config, 200, step) for step in (1, 1000, 2000, 16000, 16001, 28000)]
    assert rates == pytest.approx([3e-4 / 2000, 1.5e-4, 3e-4, 3e-4, 3e-5, 3e-5])
    cosine_config = TrainConfig(lr=1, epochs=5, warmup_epochs=1, schedule="cosine")
    rates = [compute_lr(cosine_config, 10, step) for step in (5, 10, 11, 31, 51)]
    assert rates == pytest.approx([0.5, 1, 1, 0.5, 0])


def test_run_directory_as_recipe_suggests_config_file(finished_run):
    with pytest.raises(UserError, match=re.escape(f"such as {finished_run / 'config.yaml'}")):
        load_recipe(finished_run)
