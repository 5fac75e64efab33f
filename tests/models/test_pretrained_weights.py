"""Tests that a weights file covers the whole backbone, and that invalid backbone settings are rejected."""

import collections
import pickle
import types

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from reid_dist import UserError
from reid_dist.config.schema import ModelConfig
from reid_dist.models.backbone import create_backbone
from reid_dist.models.network import ReidNetwork
from reid_dist.models.state_dicts import read_weight_file

SIZE = 64, 32


def load_constant_weights(path, backbone_name, source, prefix=""):
    save_file({prefix + key: torch.full_like(value, 7) for key, value in source.state_dict().items()}, path)
    return create_backbone(ModelConfig(name="baseline", backbone=backbone_name).architecture, SIZE, str(path))


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet", "test_convnext"])
def test_every_parameter_of_a_timm_backbone_is_loaded(tmp_path, name):
    backbone = load_constant_weights(tmp_path / "w.safetensors", name, timm.create_model(name))
    parameters = [parameter for part in backbone.parts for parameter in part.parameters()]
    assert parameters
    assert all(torch.allclose(parameter, torch.tensor(7.0)) for parameter in parameters)


@pytest.mark.parametrize(
    ("source_name", "options", "message"),
    [
        ("test_resnet", {}, "cls_token: expected"),
        ("test_vit", {"depth": 5}, r"blocks\.5\..*found no tensor"),
        ("test_vit", {"depth": 7}, r"blocks\.6\..*expected no tensor"),
    ],
)
@pytest.mark.slow
def test_weights_of_another_network_are_rejected(tmp_path, source_name, options, message):
    with pytest.raises(UserError, match=message):
        load_constant_weights(tmp_path / "w.safetensors", "test_vit", timm.create_model(source_name, **options))


@pytest.mark.parametrize("name", ["test_vit2", "gmlp_ti16_224"])
def test_token_pooling_requires_a_class_token(name):
    config = ModelConfig(name="baseline", backbone=name, pooling="token")
    with pytest.raises(UserError, match="has no class token"):
        ReidNetwork(config.architecture, SIZE).prepare_for_training()


@pytest.mark.parametrize(("name", "prefix"), [("test_vit", "base."), ("test_resnet", "module.model.encoder.")])
def test_key_prefix_is_removed(tmp_path, name, prefix):
    backbone = load_constant_weights(tmp_path / "w.safetensors", name, timm.create_model(name), prefix)
    assert torch.allclose(next(backbone.parts[0].parameters()), torch.tensor(7.0))


def test_file_with_two_networks_is_rejected(tmp_path):
    networks = torch.nn.ModuleDict({name: timm.create_model("test_resnet") for name in ("student", "teacher")})
    with pytest.raises(UserError, match=r"several networks.*student.*teacher"):
        load_constant_weights(tmp_path / "w.safetensors", "test_resnet", networks)


class CfgNode(dict):
    def __init__(self):
        super().__init__(MODEL={"LAST_STRIDE": 1})
        self.is_frozen = True


class PrintOnLoad:
    def __reduce__(self):
        return print, ("the file executed code",)


@pytest.mark.parametrize("is_zip", [True, False])
def test_objects_beside_the_state_dict_are_not_constructed(tmp_path, capfd, is_zip):
    objects = {
        "cfg": CfgNode(),
        "hook": PrintOnLoad(),
        "cmc": np.ones(3),
        "state": collections.defaultdict(list, a=[1]),
    }
    path = tmp_path / "model.pth"
    torch.save({"model": {"weight": torch.ones(2)}, **objects}, path, _use_new_zipfile_serialization=is_zip)
    assert read_weight_file(path).tensors["weight"].tolist() == [1, 1]
    assert not capfd.readouterr().out
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(UserError, match="is corrupt"):
        read_weight_file(path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_archive_and_pickled_module_are_rejected(tmp_path):
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(str(tmp_path / "script.pt"))
    torch.save(torch.nn.Linear(1, 1), tmp_path / "module.pt")
    for name in "script.pt", "module.pt":
        with pytest.raises(UserError, match=r"state_dict\(\) instead"):
            read_weight_file(tmp_path / name)


def test_python_2_checkpoint_is_readable(tmp_path):
    class Python2Pickler(pickle._Pickler):
        def save_as_str(self, content):
            self.write(pickle.SHORT_BINSTRING + bytes([len(content)]) + content)

        dispatch = pickle._Pickler.dispatch | {bytes: save_as_str}

    module = types.SimpleNamespace(Pickler=Python2Pickler, dump=pickle.dump, __name__="python2_pickle")
    content = {"state_dict": {"conv1.weight": torch.ones(2)}, "rank1": np.float32(0.88)}
    torch.save(content, tmp_path / "model.pth.tar", pickle_module=module, _use_new_zipfile_serialization=False)
    assert read_weight_file(str(tmp_path / "model.pth.tar")).tensors["conv1.weight"].tolist() == [1, 1]
