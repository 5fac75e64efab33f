"""Run exported models in onnxruntime, OpenCV, OpenVINO, boxmot and Ultralytics."""

import json

import numpy as np
import pytest
from PIL import Image
from support import skip_unless

import reid_dist
from reid_dist.config.schema import ModelConfig
from reid_dist.errors import is_installed
from reid_dist.models.model_file import TrainedModel, save_model
from reid_dist.models.network import ReidNetwork
from reid_dist.storage.ownership import is_generated_file

pytestmark = pytest.mark.slow

# onnxruntime assigns these operators and their consumers to the CPU, which boxmot forbids with device=cuda.
SHAPE_OPERATORS = {"Shape", "Size", "Range", "ConstantOfShape"}


@pytest.mark.parametrize(
    ("model_settings", "flip"),
    [
        ({}, True),
        # This backbone's mean and std differ from ImageNet's.
        ({"name": "resnet", "pooling": "gem", "width": None, "backbone": "test_efficientnet_gn"}, False),
        ({"name": "baseline", "pooling": "avg", "backbone": "osnet_x0_25"}, False),
        ({"name": "baseline", "pooling": "gem", "backbone": "mobilenetv3_small_050"}, False),
    ],
    ids=["cadnet", "non-ImageNet normalization", "osnet", "mobilenet"],
)
def test_export_matches_embed_in_every_client(run_client, tiny_recipe, data, tmp_path, model_settings, flip):
    import onnx

    run_directory = tmp_path / "run"
    onnx_path = tmp_path / "model.onnx"
    settings = {
        "data.size": [64, 32],
        "data.test": False,
        "train.epochs": 10,
        "train.drop_epochs": [],
        "train.lr": 2e-3,
    }
    reid_dist.train(tiny_recipe, out=run_directory, model=model_settings | {"pretrained": False}, **settings)
    reid_dist.export(run_directory, onnx_path, input="nchw", flip=flip)
    crops = [Image.open(path).resize((32, 64)) for path in sorted((data / "query").iterdir())[::7]]
    boxes = np.array([[32 * index, 0, 32 * index + 32, 64] for index in range(len(crops))])
    features_by_client = run_client("features", onnx_path, frame=np.hstack(crops)[..., ::-1], boxes=boxes)
    expected = reid_dist.load(run_directory, device="cpu", precision="fp32", flip=flip).embed(crops)
    assert (expected @ expected.T).min() < 0.99  # identical features would pass the comparison below trivially
    assert len(features_by_client) == 8
    for client, features in features_by_client.items():
        assert features.shape == (batch_size := int(client.split()[1]), expected.shape[1]), client
        assert (features * expected[:batch_size]).sum(1).min() > 0.999, client

    exported = onnx.load(onnx_path)
    assert {node.domain for node in exported.graph.node} == {""}
    assert not {node.op_type for node in exported.graph.node} & SHAPE_OPERATORS
    metadata = json.loads({entry.key: entry.value for entry in exported.metadata_props}["preprocessing"])
    assert (metadata["size"], metadata["layout"], metadata["mean"]) == ([64, 32], "nchw", [0.485, 0.456, 0.406])


def test_unit_export_matches_embed_in_ultralytics(run_client, finished_run, data, tmp_path, run_cli):
    skip_unless(is_installed("ultralytics"), "the dev extra")
    onnx_path = tmp_path / "model.onnx"
    assert run_cli("export", "--model", finished_run, "--out", onnx_path, "--pixels", "unit")[0] == 0
    crops = [Image.open(path).resize((16, 32)) for path in sorted((data / "query").iterdir())[::7]]
    # Ultralytics enlarges each box by 2% and 10 pixels, and truncates. These boxes then cover exactly one crop.
    boxes = np.array([[16 * index + 8.4, 16.4, 6, 22] for index in range(len(crops))])
    actual = run_client("ultralytics", onnx_path, frame=np.hstack(crops)[..., ::-1], boxes=boxes)["features"]
    expected = reid_dist.load(finished_run, device="cpu", precision="fp32").embed(crops)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    np.testing.assert_allclose(reid_dist.load(onnx_path).embed(crops), expected, atol=1e-4)


def test_uint8_export_rejects_normalized_pixels(finished_run, tmp_path, run_cli_expecting_error):
    command = "export", "--model", finished_run, "--out", tmp_path / "model.onnx"
    assert "requires --input nchw" in run_cli_expecting_error(*command, "--input", "nhwc", "--pixels", "unit")


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({"name": "baseline", "backbone": "test_vit", "pooling": "token"}, "nhwc"),
        ({"backbone": "test_convnext"}, "nchw"),
    ],
    ids=["class token", "channels_last pooling"],
)
def test_export_has_no_shape_arithmetic(tmp_path, settings, layout):
    skip_unless(is_installed("onnxruntime"), "the onnx extra")
    import onnx

    architecture = ModelConfig(**settings, width=None).architecture
    save_model(tmp_path / "model.safetensors", TrainedModel(ReidNetwork(architecture, (32, 32)).eval(), (32, 32)))
    assert reid_dist.export(tmp_path, onnx_path := tmp_path / "model.onnx", input=layout)["cosine"] > 0.9999
    assert not {node.op_type for node in onnx.load(onnx_path).graph.node} & SHAPE_OPERATORS


def test_default_export_only_casts_uint8_input_and_matches_source_model(finished_run, data, tmp_path):
    skip_unless(is_installed("onnxruntime"), "the onnx extra")
    import onnx

    reid_dist.export(finished_run, onnx_path := tmp_path / "model.onnx", flip=True)
    assert [node.op_type for node in onnx.load(onnx_path).graph.node if "images" in node.input] == ["Cast"]
    assert onnx.load(onnx_path).ir_version == 8  # the minimum for opset 18
    onnx.checker.check_model(onnx_path, full_check=True)
    assert is_generated_file(onnx_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert b"site-packages" not in onnx_path.read_bytes()

    paths = sorted((data / "query").iterdir())
    source_model = reid_dist.load(finished_run, device="cpu", precision="fp32", flip=True)
    np.testing.assert_allclose(reid_dist.load(onnx_path).embed(paths), source_model.embed(paths), atol=1e-4)
    assert reid_dist.evaluate(onnx_path, data) == pytest.approx(reid_dist.evaluate(source_model, data), abs=0.1)
    assert reid_dist.load(onnx_path).fingerprint == source_model.fingerprint
    assert source_model.train_image_hashes is not None
    assert reid_dist.load(onnx_path).train_image_hashes is None
