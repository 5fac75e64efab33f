"""Tests loading and fine-tuning the checkpoints of torchreid, boxmot and fast-reid, and hf-hub: names."""

import json
import re
import shutil

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import reid_dist
from reid_dist import UserError
from reid_dist.config.recipes import load_recipe
from reid_dist.models import model_file, osnet
from reid_dist.models.converters import ConvertedModel, convert_checkpoint
from reid_dist.models.model_file import load_model
from reid_dist.models.pretrained import read_pretrained
from reid_dist.models.state_dicts import WeightFile, read_weight_file
from reid_dist.training.finetuning import find_lineage

SIZE = 64, 32
MEAN, STD = (255 * torch.tensor(values).view(1, 3, 1, 1) for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
IMAGES = [Image.fromarray(pixels) for pixels in np.random.default_rng(0).integers(256, size=(2, 12, 6, 3), dtype="u1")]
TORCHREID_KEY_REPLACEMENTS = [
    (r"^stem\.0", "conv1.conv"),
    (r"^stem\.1", "conv1.bn"),
    (r"^stage(\d)\.0\.0", r"conv\1.2.0.conv"),
    (r"^stage(\d)\.0\.1", r"conv\1.2.0.bn"),
    (r"^stage([123])\.([12])", lambda m: f"conv{int(m[1]) + 1}.{int(m[2]) - 1}"),
    (r"streams\.0\.0", "conv2a"),
    (r"streams\.(\d)", lambda m: f"conv2{'abcd'[int(m[1])]}"),
    ("^stage4", "conv5"),
    ("pointwise|reduce", "conv1"),
    ("depthwise", "conv2"),
    ("expand", "conv3"),
    ("shortcut", "downsample"),
    ("output_norm", "IN"),
    ("norm", "bn"),
    (r"gate\.(\d)", lambda m: f"gate.fc{int(m[1]) // 2 + 1}"),
]


def randomize_module(module):
    generator = torch.Generator().manual_seed(0)
    for key, tensor in module.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(*((0.5, 1) if key.endswith(("weight", "var")) else (-0.2, 0.2)), generator=generator)
    return module.eval()


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def build_torchreid_osnet(name="osnet_x0_25", class_count=7):
    """Return a module that computes torchreid's features, and its state dict under torchreid's keys."""
    backbone, fc = osnet.OSNet(name), nn.Sequential(nn.Linear(128, 48), nn.BatchNorm1d(48), nn.ReLU())
    reference = randomize_module(nn.Sequential(backbone, nn.AdaptiveAvgPool2d(1), nn.Flatten(), fc))
    state = backbone.state_dict()
    for pattern, replacement in TORCHREID_KEY_REPLACEMENTS:
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return reference, state | add_prefix("fc.", fc.state_dict()) | {"classifier.weight": torch.ones(class_count, 48)}


def create_meta_state(name):
    with torch.device("meta"):
        return timm.create_model(name, num_classes=0).state_dict()


def assert_features_match(path, reference, resampling=Image.Resampling.BILINEAR):
    pixels = torch.from_numpy(np.stack([image.resize(SIZE[::-1], resampling) for image in IMAGES]))
    with torch.no_grad():
        expected = F.normalize(reference((pixels.permute(0, 3, 1, 2) - MEAN) / STD))
    embedder = reid_dist.load(path, device="cpu", precision="fp32", size=SIZE)
    np.testing.assert_allclose(embedder.embed(IMAGES), expected, atol=1e-5)
    return embedder


def resolve_model_config(**model):
    recipe = load_recipe(None, {"model": model})
    return find_lineage(recipe, None).resolve_recipe(recipe).model


@pytest.fixture(scope="module")
def osnet_path(tmp_path_factory):
    torch.save(build_torchreid_osnet()[1], path := tmp_path_factory.mktemp("torchreid") / "osnet.pth")
    return path


@pytest.mark.parametrize(("name", "prefix"), [("osnet_x0_25", "module."), ("osnet_ibn_x0_25", "_orig_mod.model.")])
def test_osnet_features_include_the_fc_layers(tmp_path, name, prefix):
    reference, state = build_torchreid_osnet(name)
    torch.save({"state_dict": add_prefix(prefix, state), "rank1": np.float32(0.9)}, tmp_path / "model.pth.tar-60")
    assert_features_match(tmp_path / "model.pth.tar-60", reference)


def test_fast_reid_features_include_non_local_blocks_and_learned_gem(tmp_path):
    resnet = randomize_module(timm.create_model("resnet18", num_classes=0))
    resnet.layer4[0].conv1.stride = resnet.layer4[0].downsample[0].stride = (1, 1)
    neck = randomize_module(nn.Sequential(nn.Conv2d(512, 16, 1, bias=False), nn.BatchNorm2d(16)))
    state = add_prefix("backbone.", resnet.state_dict()) | add_prefix("heads.bottleneck.", neck.state_dict())
    blocks = {}
    for stage, index, channels in (2, 0, 128), (2, 1, 128), (3, 0, 256), (3, 1, 256):
        block = nn.ModuleDict({name: nn.Conv2d(channels, 1, 1) for name in ("theta", "phi", "g")})
        block["W"] = nn.Sequential(nn.Conv2d(1, channels, 1), nn.BatchNorm2d(channels))
        blocks[stage, index] = randomize_module(block)
        state |= add_prefix(f"backbone.NL_{stage}.{index}.", block.state_dict())
    state |= {"heads.pool_layer.p": torch.tensor([2.5]), "pixel_mean": MEAN + STD, "pixel_std": STD}
    torch.save({"model": state}, path := tmp_path / "model_final.pth")

    def compute_features(x):
        x = resnet.layer1(F.max_pool2d(resnet.bn1(resnet.conv1(x - 1)).relu(), 3, 2, ceil_mode=True))
        for (stage, index), block in blocks.items():
            x = getattr(resnet, f"layer{stage}")[index](x)
            theta, phi, g = (block[name](x).flatten(2) for name in ("theta", "phi", "g"))
            x = x + block["W"]((theta.mT @ phi / g.shape[2] @ g.mT).view(len(x), 1, *x.shape[2:]))
        return neck(resnet.layer4(x).clamp_min(1e-6).pow(2.5).mean((2, 3), keepdim=True).pow(0.4)).flatten(1)

    embedder = assert_features_match(path, compute_features, Image.Resampling.BICUBIC)
    box_features = embedder.embed(IMAGES[0], [[0, 0, 6, 12]])
    np.testing.assert_allclose(box_features, embedder.embed(IMAGES[:1]), atol=2e-3)
    assert convert_checkpoint(read_weight_file(path)).size == (384, 128)


@pytest.mark.parametrize(("width", "last_stride", "neck"), [(None, 2, "none"), (512, 1, "bn_relu")])
def test_torchreid_resnet50_gets_its_default_stride(tmp_path, width, last_stride, neck):
    fc = nn.Sequential(nn.Linear(2048, width), nn.BatchNorm1d(width)).state_dict() if width else {}
    state = create_meta_state("resnet50") | add_prefix("fc.", fc) | {"classifier.weight": torch.ones(7, 2)}
    architecture = convert_checkpoint(WeightFile(tmp_path, state)).architecture
    assert (architecture.width, architecture.last_stride, architecture.neck) == (width, last_stride, neck)


@pytest.mark.parametrize(("class_count", "pooling", "size"), [(751, "avg", (256, 128)), (13164, "gem", (256, 256))])
def test_fast_reid_baseline_gets_its_default_pooling_and_size(tmp_path, class_count, pooling, size):
    heads = add_prefix("bnneck.", nn.BatchNorm2d(512).state_dict()) | {"classifier.weight": torch.ones(class_count, 2)}
    state = add_prefix("backbone.", create_meta_state("resnet18")) | add_prefix("heads.", heads)
    model = convert_checkpoint(WeightFile(tmp_path, state))
    assert (model.architecture.pooling, model.size) == (pooling, size)


def test_resnet_without_a_head_is_a_model_only_with_boxmot_metadata(tmp_path):
    state = create_meta_state("resnet18")
    model = convert_checkpoint(WeightFile(tmp_path, state, {"model_name": "resnet18", "img_size": [384, 128]}))
    assert (model.architecture.neck, model.size) == ("none", (384, 128))
    with pytest.raises(UserError, match="no head of torchreid"):
        convert_checkpoint(WeightFile(tmp_path, state))


def test_boxmot_checkpoint_sets_the_size_and_is_scored_with_a_warning(osnet_path, data, tmp_path, caplog):
    state = {key: value.half() for key, value in torch.load(osnet_path).items()}
    torch.save({"state_dict": state, "model": {"family": "cnn"}, "img_size": [32, 16]}, tmp_path / "best.pt")
    assert reid_dist.evaluate(tmp_path / "best.pt", data, precision="fp32")["training_data_unknown"]
    assert caplog.text.count("resizing to 32x16") == caplog.text.count("is unknown") == 1


@pytest.mark.parametrize(
    ("extra_tensors", "metadata", "message"),
    [
        ({"fc.3.weight": torch.ones(2, 48)}, {}, r"fc\.3\.weight: expected no tensor"),
        ({"fc.1.running_var": torch.ones(3)}, {}, r"running_var: expected \[48\], found \[3\]"),
        ({}, {"preprocess": "resize_pad"}, "preprocess=resize_pad"),
        ({}, {"img_size": [1, 2]}, "img_size must be two integers"),
    ],
)
def test_checkpoint_that_would_give_other_features_is_rejected(osnet_path, tmp_path, extra_tensors, metadata, message):
    with pytest.raises(UserError, match=message):
        convert_checkpoint(WeightFile(tmp_path, torch.load(osnet_path) | extra_tensors, metadata))


def test_ambiguous_head_is_rejected_unless_inherit_is_none(tmp_path):
    backbone = {key: torch.zeros(()).expand(value.shape) for key, value in create_meta_state("resnet18").items()}
    torch.save(backbone | {"fc.0.weight": torch.ones(4, 512)}, path := tmp_path / "model.pth")
    with pytest.raises(UserError, match=r"(?s)last stride .* is unknown.*model\.inherit to none"):
        read_pretrained(str(path))
    assert isinstance(read_pretrained(str(path), "none"), WeightFile)


def test_imagenet_weights_initialize_only_the_backbone(osnet_path, tmp_path):
    torch.save(torch.load(osnet_path) | {"classifier.weight": torch.ones(1000, 48)}, path := tmp_path / "imagenet.pth")
    model = resolve_model_config(backbone="auto", pretrained=path)
    assert (model.backbone, model.inherit, model.width, model.name) == ("osnet_x0_25", "none", 1024, "cadnet")
    assert resolve_model_config(backbone="auto").backbone == "resnet50.tv_in1k"


def test_explicit_backbone_keeps_the_head_and_the_recipe_components(osnet_path):
    model = resolve_model_config(backbone="osnet_x0_25", pretrained=osnet_path)
    assert (model.inherit, model.width, model.pooling, model.name) == ("head", 48, "avg", "cadnet")


def test_finetuning_keeps_the_head_and_resumes_without_the_file(osnet_path, tiny_recipe, tmp_path):
    parent = read_pretrained(path := shutil.copy(osnet_path, tmp_path))
    assert isinstance(parent, ConvertedModel)
    settings = {"model.backbone": "auto", "model.pretrained": path, "train.lr": 1e-12, "data.test": False}
    for max_steps in 1, 2:
        reid_dist.train(tiny_recipe, out=tmp_path / "run", **settings | {"train.max_steps": max_steps})
        (tmp_path / osnet_path.name).unlink(missing_ok=True)
    model = load_model(tmp_path / "run")
    assert model.network.architecture == parent.architecture
    assert not model.history.is_complete
    for name, parameter in model.network.named_parameters():
        torch.testing.assert_close(parameter, parent.weights[name])


def test_run_without_the_inherit_key_resumes_without_the_head(osnet_path, tiny_recipe, tmp_path):
    settings = {"model.name": "baseline", "model.backbone": "osnet_x0_25", "model.pretrained": osnet_path}
    settings |= {"out": tmp_path, "data.test": False}
    reid_dist.train(tiny_recipe, **settings | {"model.inherit": "none", "train.max_steps": 1})
    for path in tmp_path / "run.json", tmp_path / "config.yaml":
        path.write_text(re.sub(r".*\b(inherit|neck|non_local)\b.*\n", "", path.read_text()))
    assert load_recipe(tmp_path / "config.yaml").model.inherit == "none"
    assert reid_dist.train(tiny_recipe, **settings | {"train.max_steps": 2})["resumed_from_step"] == 1
    assert load_model(tmp_path).network.width == 32


def test_auto_backbone_follows_a_run_whose_model_is_read_once(finished_run, tiny_recipe, tmp_path, monkeypatch):
    paths, read_tensors = [], model_file.read_tensors
    monkeypatch.setattr(model_file, "read_tensors", lambda *args: paths.append(args[0]) or read_tensors(*args))
    model = {"name": "baseline", "backbone": "auto", "width": 8, "pretrained": finished_run}
    reid_dist.train(tiny_recipe, out=tmp_path, model=model, train={"max_steps": 1}, data={"test": False})
    assert paths.count(finished_run / "model.safetensors") == 1
    assert load_model(tmp_path).network.architecture == load_model(finished_run).network.architecture


@pytest.fixture
def hub_directory(tmp_path, monkeypatch):
    """Serve the returned directory as every Hugging Face Hub repository."""
    (directory := tmp_path / "hub").mkdir()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file, revision: (directory / file).resolve(True))
    return directory


def test_hub_backbone_resumes_and_opens_offline(hub_directory, tiny_recipe, tmp_path):
    save_file(state := timm.create_model("test_resnet").state_dict(), hub_directory / "model.safetensors")
    config = {"architecture": "test_resnet", "pretrained_cfg": {"mean": [0.2] * 3, "std": [0.4] * 3}}
    (hub_directory / "config.json").write_text(json.dumps(config))
    settings = {"model.backbone": "hf-hub:owner/name", "model.pretrained": True, "train.lr": 1e-12, "data.test": False}
    for max_steps in 1, 2:
        reid_dist.train(tiny_recipe, out=tmp_path / "run", **settings | {"train.max_steps": max_steps})
        shutil.rmtree(hub_directory, ignore_errors=True)
    network = load_model(tmp_path / "run").network
    torch.testing.assert_close(network.stem[0].weight, state["conv1.0.weight"])
    assert network.mean.tolist() == pytest.approx([51] * 3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "os:getcwd"}, "does not define"),
        ({"architecture": "test_resnet", "model_args": {"act_layer": "gelu"}}, "act_layer"),
        ({"model_type": "bert"}, "not a timm model"),
    ],
)
def test_unsupported_hub_config_is_rejected(hub_directory, config, message):
    (hub_directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        resolve_model_config(backbone="hf-hub:owner/name", pretrained=False)


def test_hub_file_is_accepted_as_a_model(hub_directory, osnet_path):
    shutil.copy(osnet_path, hub_directory)
    assert load_model("hf-hub:owner/name/osnet.pth").network.width == 48
    with pytest.raises(UserError, match=r"Cannot download missing\.pth"):
        reid_dist.load("hf-hub:owner/name/missing.pth")
