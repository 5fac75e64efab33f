"""Tests custom loss terms that have parameters."""

import custom_code
import pytest
from support import assert_same_run, read_checkpoint

import reid_dist


@pytest.mark.slow
def test_loss_module_parameters_are_trained_and_resumed(tiny_recipe, tmp_path):
    settings = {"loss.extra.custom_code:learned_centers": 1}
    reid_dist.train(tiny_recipe, out=tmp_path / "uninterrupted", **settings, train={"max_steps": 4})
    for max_steps in 2, 4:
        reid_dist.train(tiny_recipe, out=tmp_path / "resumed", **settings, train={"max_steps": max_steps})
    assert read_checkpoint(tmp_path / "uninterrupted", "model")["model/loss_modules.0.centers"].abs().max() > 1e-4
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")
    assert not custom_code.learned_centers.centers.any()


@pytest.mark.parametrize(
    ("name", "message"),
    [("scale_with_global_parameter", "not the parameters of an nn.Module"), ("CenterLoss", "is a class")],
)
def test_loss_whose_parameters_would_not_train_is_rejected(tiny_recipe, tmp_path, name, message):
    with pytest.raises(reid_dist.UserError, match=message):
        reid_dist.train(tiny_recipe, out=tmp_path / "run", loss={"extra": {f"custom_code:{name}": 1}})
