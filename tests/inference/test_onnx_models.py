"""Test evaluation, embedding and search with third-party ONNX models."""

import base64
import copy
import hashlib
import json
import pickle
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import skip_unless

import reid_dist
from reid_dist import Gallery, UserError
from reid_dist.errors import is_installed

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@pytest.fixture
def write_onnx_model(tmp_path):
    """Return a function that writes a model whose features are the normalized mean colors of 4 horizontal stripes."""
    skip_unless(is_installed("onnxruntime"), "the onnx extra")
    from onnx import TensorProto, helper, numpy_helper, save

    def write_model(shape=("N", 3, 32, 16), pixel_format="imagenet"):
        scale = {"imagenet": None, "0-1": 1, "0-255": 255}[pixel_format]
        statistics = {"mean": scale * MEAN, "std": scale * STD} if scale else {}
        constants = [numpy_helper.from_array(value.reshape(1, 3, 1, 1), name) for name, value in statistics.items()]
        node_specs = [("Transpose", [], {"perm": [0, 3, 1, 2]})] * (shape[3] == 3)
        node_specs += [("Sub", ["mean"], {}), ("Div", ["std"], {})] * bool(scale)
        node_specs += [("AveragePool", [], {"kernel_shape": [8, 16], "strides": [8, 16]})]
        nodes = [
            helper.make_node(operator, [f"x{index}", *constant_names], [f"x{index + 1}"], **attributes)
            for index, (operator, constant_names, attributes) in enumerate(node_specs)
        ]
        graph_input = helper.make_tensor_value_info("x0", TensorProto.FLOAT, shape)
        graph_output = helper.make_tensor_value_info(f"x{len(nodes)}", TensorProto.FLOAT, None)
        graph = helper.make_graph(nodes, "stripes", [graph_input], [graph_output], constants)
        save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), tmp_path / "x.onnx")
        return tmp_path / "x.onnx"

    return write_model


def compute_stripe_features(paths):
    pixels = np.stack([Image.open(path).resize((16, 32), Image.Resampling.BILINEAR) for path in paths])
    features = ((pixels / 255 - MEAN) / STD).reshape(-1, 4, 128, 3).mean(2).transpose(0, 2, 1).reshape(-1, 12)
    return features / np.linalg.norm(features, axis=1, keepdims=True)


@pytest.mark.parametrize("pixel_format", ["imagenet", "0-1", "0-255"])
@pytest.mark.parametrize("shape", [("N", 3, 32, 16), (1, 3, 32, 16), (4, 32, 16, 3), ("N", 3, "H", "W")], ids=str)
def test_shape_is_read_from_the_graph(write_onnx_model, data, shape, pixel_format):
    paths = sorted((data / "query").iterdir())[:7]
    model = reid_dist.load(
        write_onnx_model(shape, pixel_format), pixels=pixel_format, size=(32, 16) if "H" in shape else None
    )
    np.testing.assert_allclose(model.embed(paths), compute_stripe_features(paths), atol=1e-5)


@pytest.mark.parametrize("pixel_format", ["imagenet", "0-255"])
def test_normalization_must_be_specified(write_onnx_model, data, run_cli_expecting_error, pixel_format):
    assert "Pass --pixels" in run_cli_expecting_error(
        "evaluate", "--model", write_onnx_model(pixel_format=pixel_format), "--data", data
    )


@pytest.mark.parametrize(
    ("pixel_format", "options"),
    [
        ("0-1", {"pixels": "unit"}),
        ("imagenet", {"mean": MEAN, "std": STD}),
        ("imagenet", {"mean": 255 * MEAN, "std": 255 * STD, "pixels": "0-255"}),
    ],
)
def test_equivalent_normalization_options_produce_equal_features(write_onnx_model, data, pixel_format, options):
    paths = sorted((data / "query").iterdir())[:3]
    np.testing.assert_allclose(
        reid_dist.load(write_onnx_model(pixel_format=pixel_format), **options).embed(paths),
        compute_stripe_features(paths),
        atol=1e-5,
    )


def test_mean_and_std_are_in_rgb_order_for_a_bgr_model(write_onnx_model, tmp_path, run_cli):
    (tmp_path / "images").mkdir()
    Image.new("RGB", (16, 32), (255, 0, 51)).save(tmp_path / "images/solid.png")
    onnx_path = write_onnx_model()
    command = "embed", "--model", onnx_path, "--images", tmp_path / "images", "--out", tmp_path / "features.npz"
    assert run_cli(*command, "--mean", 0.5, 0.25, 0.1, "--std", 0.5, 0.125, 0.05, "--channels", "bgr")[0] == 0
    expected = np.repeat([2, -2, 1], 4) / 6  # blue, green and red, for each of four stripes
    np.testing.assert_allclose(np.load(tmp_path / "features.npz")["features"][0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pixels": "raw"}, "must be one of"),
        ({"mean": MEAN}, "each require three numbers"),
        ({"mean": MEAN, "std": [1, 0, 1]}, "must be positive"),
        ({"mean": 255 * MEAN, "std": 255 * STD}, "require --pixels 0-255"),
        ({"mean": MEAN, "std": STD, "pixels": "imagenet"}, "already defines"),
        ({"pixels": "0-1", "channels": "YUV"}, "RGB or BGR"),
    ],
)
def test_invalid_preprocessing_is_rejected(write_onnx_model, options, message):
    with pytest.raises(UserError, match=message):
        reid_dist.load(write_onnx_model(), **options)


def save_with_external_data(source, directory, scale):
    import onnx

    model = onnx.load(source)
    for tensor in model.graph.initializer:
        tensor.raw_data = (scale * onnx.numpy_helper.to_array(tensor)).tobytes()
    directory.mkdir()
    onnx.save(model, directory / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return directory / "model.onnx"


def test_fingerprint_covers_external_data_and_preprocessing(write_onnx_model, tmp_path):
    first_path, second_path = (
        save_with_external_data(write_onnx_model(pixel_format="0-1"), tmp_path / str(scale), scale) for scale in (1, 2)
    )
    assert first_path.read_bytes() == second_path.read_bytes()
    Gallery(reid_dist.load(first_path, pixels="0-1")).save(features_path := tmp_path / "gallery.npz")
    Gallery.load(features_path, reid_dist.load(first_path, pixels="unit"))
    for path, options in (
        (second_path, {}),
        (first_path, {"channels": "BGR"}),
        (first_path, {"mean": MEAN, "std": [1, 1, 1]}),
    ):
        with pytest.raises(UserError, match="another model"):
            Gallery.load(features_path, reid_dist.load(path, pixels="0-1", **options))


def test_version_1_features_open_with_their_onnx_model(write_onnx_model, tmp_path):
    path = write_onnx_model()
    features_path = tmp_path / "features.npz"
    fingerprint = hashlib.sha256(b"(32, 16) imagenet" + path.read_bytes()).hexdigest()[:32]
    np.savez(features_path, features=np.eye(1, 12), paths=["a.jpg"], model=fingerprint, format_version=1)
    assert Gallery.load(features_path, reid_dist.load(path, pixels="imagenet")).paths == ["a.jpg"]
    with pytest.raises(UserError, match="another model"):
        Gallery.load(features_path, reid_dist.load(path, pixels="imagenet", channels="BGR"))


def test_model_can_be_pickled_after_its_files_are_deleted(write_onnx_model, data, tmp_path):
    paths = sorted((data / "query").iterdir())[:3]
    model = reid_dist.load(
        save_with_external_data(write_onnx_model(pixel_format="0-1"), tmp_path / "model", 1), pixels="0-1"
    )
    shutil.rmtree(tmp_path / "model")
    for duplicate in pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        np.testing.assert_allclose(duplicate.embed(paths), compute_stripe_features(paths), atol=1e-5)


def test_released_export_with_training_hashes_opens(write_onnx_model, tmp_path):
    import onnx

    model = onnx.load(path := write_onnx_model())
    training_history = {"split": {"share": 0}, "seen": base64.b64encode(np.array([3, 5], "<u8").tobytes()).decode()}
    metadata = {"preprocessing": '{"pixels": "imagenet"}', "reid_dist_history": json.dumps(training_history)}
    onnx.helper.set_model_props(model, metadata | {"reid_dist_model": "0" * 32})
    onnx.save(model, path)
    assert reid_dist.load(path).train_image_hashes.tolist() == [3, 5]
    fingerprint = f"{'0' * 32}-{'1' * 32}"  # the source model's fingerprint
    np.savez(tmp_path / "features.npz", features=np.eye(1, 12), paths=["a.jpg"], model=fingerprint, format_version=2)
    assert len(Gallery.load(tmp_path / "features.npz", reid_dist.load(path))) == 1
    with pytest.raises(UserError, match="states RGB pixels imagenet, not 0-1"):
        reid_dist.load(path, pixels="unit")


def test_evaluate_embed_and_search_commands_accept_onnx_model(
    write_onnx_model, data, tmp_path, run_cli, run_cli_expecting_error
):
    onnx_path = write_onnx_model((4, 3, 32, 16))
    arrays = {}
    for split, directory_name in ("query", "query"), ("gallery", "bounding_box_test"):
        paths = sorted((data / directory_name).iterdir())
        labels = {"ids": [int(path.name[:4]) for path in paths], "cameras": [int(path.name[6]) for path in paths]}
        arrays |= {
            f"{split}_{name}": values
            for name, values in (labels | {"features": compute_stripe_features(paths)}).items()
        }
    np.savez(tmp_path / "features.npz", **arrays)
    model_arguments = "--model", onnx_path, "--pixels", "imagenet"
    scores = json.loads(
        run_cli("evaluate", *model_arguments, "--data", data, "--json", "--report", tmp_path / "r.html")[1]
    )
    assert scores == pytest.approx(
        reid_dist.evaluate(features=tmp_path / "features.npz") | {"training_data_unknown": True}
    )
    report_html = (tmp_path / "r.html").read_text()
    for fragment in f"mAP<b>{scores['mAP']:.1f}</b>", "ROC curve", "Similarities within a camera", "The worst queries":
        assert fragment in report_html
    assert str(tmp_path.parent) not in report_html

    assert run_cli("embed", *model_arguments, "--images", paths[0].parent, "--out", tmp_path / "g.npz")[0] == 0
    search_command = "search", "--model", onnx_path, "--query", paths[5], "--gallery", tmp_path / "g.npz", "--json"
    assert json.loads(run_cli(*search_command, "--pixels", "imagenet")[1])[0]["path"] == str(paths[5])
    assert "another model" in run_cli_expecting_error(*search_command, "--pixels", "0-1")


def test_load_rejects_incompatible_input_shape_and_invalid_onnx_file(write_onnx_model, tmp_path):
    with pytest.raises(UserError, match="has the fixed input size 32x16"):
        reid_dist.load(write_onnx_model(), size=(64, 32))
    with pytest.raises(UserError, match="one batch of RGB images"):
        reid_dist.load(write_onnx_model(("N", 1, 32, 16)))
    (tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UserError, match=r"cannot load .*text\.onnx"):
        reid_dist.load(tmp_path / "text.onnx")


@pytest.mark.slow
def test_onnx_evaluation_does_not_import_timm(write_onnx_model, data, processes):
    code = "import sys, reid_dist; reid_dist.evaluate(*sys.argv[1:], pixels='0-1'); print('timm' in sys.modules)"
    assert processes.run(sys.executable, "-c", code, write_onnx_model(), data).read_stdout() == "False\n"


def test_onnx_session_uses_torch_thread_count(write_onnx_model, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert reid_dist.load(write_onnx_model(), pixels="0-1").session.get_session_options().intra_op_num_threads == 3
