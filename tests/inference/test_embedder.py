import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import REPO
from torchvision.transforms.functional import pil_to_tensor, to_tensor

import reid_dist
from reid_dist import Gallery, UserError
from reid_dist.models.model_file import load_model, restore_network, save_model
from reid_dist.storage.tensor_file import FORMAT_VERSION


@pytest.fixture(scope="module")
def paths(data):
    return sorted((data / "query").iterdir())[:5]


@pytest.fixture(scope="module")
def model(finished_run):
    return reid_dist.load(finished_run, device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def gabor_run(tiny_recipe, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("gabor")
    settings = {"name": "gabor_resnet", "pretrained": False, "pooling": "gem", "width": None}
    reid_dist.train(tiny_recipe, out=run_directory, model=settings, data={"test": False}, train={"max_steps": 1})
    return run_directory


def test_embed_matches_normalized_network_output(model, finished_run, paths):
    pixels = np.stack([Image.open(path).resize((16, 32), Image.Resampling.BILINEAR) for path in paths])
    expected = load_model(finished_run).network(torch.from_numpy(pixels)).flatten(1).detach()
    np.testing.assert_allclose(model.embed(paths), expected / expected.norm(dim=1, keepdim=True), atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_default_precision_is_close_to_fp32(model, finished_run, paths, device):
    assert (reid_dist.load(finished_run, device=device).embed(paths) * model.embed(paths)).sum(1).min() > 0.999


def test_stem_is_exact_in_any_precision(model, finished_run):
    inputs = torch.randn(2, 3, 32, 16)
    bf16_model = reid_dist.load(finished_run, device="cpu", precision="bf16")
    with torch.autocast("cpu", torch.bfloat16):
        actual = bf16_model.inference.network.stem(inputs)
    assert torch.equal(actual, model.inference.network.stem(inputs))


def test_embed_returns_equal_features_for_all_input_types(model, paths):
    images = [Image.open(path) for path in paths]
    expected = model.embed(paths)
    batches = [
        map(str, paths),
        images,
        list(map(np.asarray, images)),
        np.stack(images),
        torch.from_numpy(np.stack(images)),
    ]
    for batch in [*batches, torch.stack(list(map(pil_to_tensor, images))), torch.stack(list(map(to_tensor, images)))]:
        np.testing.assert_array_equal(model.embed(batch), expected)
    for image in paths[0], str(paths[0]), images[0], np.asarray(images[0]), to_tensor(images[0]):
        np.testing.assert_allclose(model.embed(image), expected[:1], atol=1e-5)
    assert model.embed([]).shape == (0, 64)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.randn(3, 8, 8), "Pass unnormalized pixels"),
        (np.zeros((8, 8, 7), np.uint8), "shape"),
        ([None], "NoneType"),
        ("no.jpg", "no.jpg"),
    ],
)
def test_embed_rejects_invalid_images(model, image, message):
    with pytest.raises(UserError, match=message):
        model.embed(image)


@pytest.mark.parametrize("batch_size", [2, 4, 5])
def test_grayscale_batch_returns_one_feature_per_image(model, paths, batch_size):
    grayscale_images = [np.asarray(Image.open(path).convert("L")) for path in paths[:batch_size]]
    for batch in np.stack(grayscale_images), torch.from_numpy(np.stack(grayscale_images)) / 255:
        np.testing.assert_array_equal(model.embed(batch), model.embed(grayscale_images))


def test_four_channel_tensor_is_accepted_only_with_opaque_alpha(model, paths):
    rgba = pil_to_tensor(Image.open(paths[0]).convert("RGBA"))
    np.testing.assert_array_equal(model.embed(rgba), model.embed(paths[0]))
    rgba[3, :9] = 0
    with pytest.raises(UserError, match="one RGBA or four grayscale images"):
        model.embed(rgba)


def test_flip_averaging_is_invariant_to_horizontal_flip(model, finished_run, paths):
    pair = [image := Image.open(paths[0]), ImageOps.mirror(image)]
    np.testing.assert_allclose(
        *reid_dist.load(finished_run, device="cpu", precision="fp32", flip=True).embed(pair), atol=1e-5
    )
    assert not np.allclose(*model.embed(pair), atol=1e-3)


def test_search_matches_for_embedded_file_and_image_directory(
    finished_run, gabor_run, paths, tmp_path, run_cli, run_cli_expecting_error
):
    (image_directory := tmp_path / "crops/nested").mkdir(parents=True)
    for index, path in enumerate(paths):
        Image.open(path).resize((40 + 9 * index, 90)).save(image_directory / f"{index}.png")
    features_path = tmp_path / "features.npz"
    assert run_cli("embed", "--model", finished_run, "--images", image_directory.parent, "--out", features_path)[0] == 0
    saved = np.load(features_path)
    assert saved["paths"].tolist() == [str(image_directory / f"{index}.png") for index in range(5)]
    np.testing.assert_allclose(saved["features"], reid_dist.load(finished_run).embed(saved["paths"]), atol=1e-6)

    search_command = "search", "--query", image_directory / "3.png", "--top", 4, "--json", "--gallery"
    file_matches, directory_matches = (
        json.loads(run_cli(*search_command, gallery, "--model", finished_run)[1])
        for gallery in (features_path, image_directory)
    )
    assert file_matches == directory_matches
    expected_indices = np.argsort(-saved["features"] @ saved["features"][3])[:4]
    assert [match["path"] for match in file_matches] == saved["paths"][expected_indices].tolist()
    assert file_matches[0]["similarity"] == pytest.approx(1, abs=1e-3)
    assert "computed by another model" in run_cli_expecting_error(*search_command, features_path, "--model", gabor_run)


def test_embed_preserves_user_files_and_reports_unreadable_images(
    finished_run, dataset_copy, tmp_path, run_cli_expecting_error
):
    np.savez(features_path := tmp_path / "user.npz", user_array=[1])
    command = "embed", "--model", finished_run, "--images", dataset_copy, "--out"
    assert "was not written by" in run_cli_expecting_error(*command, features_path)
    assert np.load(features_path)["user_array"] == [1]
    for name in "a.jpg", "b.jpg":
        (dataset_copy / name).touch()
    error_message = run_cli_expecting_error(*command, tmp_path / "new.npz")
    assert (error_message.count("the file is empty"), error_message.count("--skip-unreadable")) == (2, 1)
    result = reid_dist.embed(finished_run, dataset_copy, tmp_path / "new.npz", skip_unreadable=True)
    assert (result["images"], result["skipped"]) == (144, [str(dataset_copy / "a.jpg"), str(dataset_copy / "b.jpg")])


@pytest.mark.parametrize(
    ("corrupt_bytes", "message"),
    [
        (lambda content: content[:-10], "corrupt"),
        (lambda content: content[:-4] + b"abcd", "checksum"),
        (lambda content: content.replace(b'n\\": %d' % FORMAT_VERSION, b'n\\": %d' % (FORMAT_VERSION + 1), 1), "newer"),
    ],
)
def test_load_rejects_corrupt_or_newer_model_file(finished_run, tmp_path, corrupt_bytes, message):
    (tmp_path / "model.safetensors").write_bytes(corrupt_bytes((finished_run / "model.safetensors").read_bytes()))
    with pytest.raises(UserError, match=f"model.safetensors.*{message}"):
        reid_dist.load(tmp_path)


@pytest.mark.parametrize("setting", [{"pooling": "avg"}, {"last_stride": 2}], ids=str)
def test_gallery_rejects_equal_weights_in_another_architecture(model, tmp_path, setting):
    network = model.model.network
    network = restore_network(replace(network.architecture, **setting), model.size, network.state_dict())
    save_model(tmp_path / "model.safetensors", replace(model.model, network=network))
    Gallery(model).save(tmp_path / "gallery.npz")
    with pytest.raises(UserError, match="another model"):
        Gallery.load(tmp_path / "gallery.npz", reid_dist.load(tmp_path))


def test_fingerprint_definition_is_stable(tmp_path):
    """Feature files of format version 2 store this value."""
    shutil.unpack_archive(REPO / "tests/formats/version-1.tar.xz", tmp_path)
    format_1_fingerprint = str(np.load(tmp_path / "features.npz")["model"])
    assert reid_dist.load(tmp_path / "run").fingerprint == f"{format_1_fingerprint}-445434ffeaeec5636ed376e1fadffd13"


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorch_checkpoint_error_names_the_alternatives(tmp_path, is_zip):
    torch.save({"weight": torch.ones(3)}, path := tmp_path / "osnet.pth", _use_new_zipfile_serialization=is_zip)
    for function in reid_dist.load, lambda path: reid_dist.export(path, tmp_path / "model.onnx"):
        with pytest.raises(UserError, match=r"(?s)or a supported re-ID checkpoint.*ONNX.*model\.pretrained"):
            function(path)


def test_load_rejects_backbone_weights_file(weights):
    with pytest.raises(UserError, match="is not a reid-dist model"):
        reid_dist.load(weights)
