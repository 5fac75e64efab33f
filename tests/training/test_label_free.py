"""Tests training on pseudo-labels, and classifiers that start from centroids."""

import csv
import json
import shutil
import signal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import (
    FORKED_PYTHON,
    REPO,
    assert_same_run,
    build_torchrun_command,
    read_checkpoint,
    read_losses,
    skip_unless,
)

import reid_dist
from reid_dist.config.recipes import dump_recipe, load_recipe
from reid_dist.data.pipeline import step_sampler
from reid_dist.data.pipeline.sampling import sample_balanced_batches
from reid_dist.errors import RunError, UserError, is_installed
from reid_dist.storage.metrics_log import read_metrics
from reid_dist.training import run
from reid_dist.training.centroid_memory import CentroidMemory

TRACK_COLUMNS = ("path", "camera", "track", "frame")


def list_track_rows(data):
    """Return a row for each training image. A track is a person in a camera, and no two tracks overlap in time."""
    paths = sorted((data / "bounding_box_train").iterdir())
    return [(path, path.name[6], int(path.name[:4]), index) for index, path in enumerate(paths)]


def write_rows(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


@pytest.fixture(scope="module")
def recipe(data, tiny_recipe, finished_run, tmp_path_factory):
    """Write a recipe that fine-tunes `finished_run` on tracks, in 3 rounds of 4 steps, with a labelled test set."""
    directory = tmp_path_factory.mktemp("tracks")
    rows = [(*row, "", "train") for row in list_track_rows(data)]
    for name, split in ("query", "query"), ("bounding_box_test", "gallery"):
        rows += [(path, path.name[6], "", "", path.name[:4], split) for path in (data / name).iterdir()]
    manifest = write_rows(directory / "tracks.csv", (*TRACK_COLUMNS, "identity", "split"), rows)
    settings = {"data.root": manifest, "data.labels": "clustered", "model.pretrained": finished_run}
    (directory / "recipe.yaml").write_text(dump_recipe(load_recipe(tiny_recipe, settings)))
    return directory / "recipe.yaml"


@pytest.fixture(scope="module")
def clustered_run(recipe):
    reid_dist.train(recipe, out=recipe.with_name("run"), report="full")
    return recipe.with_name("run")


def read_cluster_counts(run_directory):
    return {record["step"]: record["clusters"] for record in read_metrics(run_directory) if "clusters" in record}


def read_image_clusters(run_directory):
    labels = read_checkpoint(run_directory, "pseudo_labels")
    return labels["pseudo_labels/clusters"][labels["pseudo_labels/proxies"].long()].numpy()


def test_result_and_report_compare_with_the_starting_model(recipe, clustered_run, finished_run):
    result = json.loads((clustered_run / "result.json").read_text())
    manifest = recipe.with_name("tracks.csv")
    assert result["starting_model"]["mAP"] == pytest.approx(reid_dist.evaluate(finished_run, manifest)["mAP"])
    assert result["mAP"] == pytest.approx(reid_dist.evaluate(clustered_run, manifest)["mAP"])
    assert list(counts := read_cluster_counts(clustered_run)) == [1, 5, 9]
    page = (clustered_run / "report.html").read_text()
    assert f"<th>Starting model</th><td>{result['starting_model']['mAP']:.1f}</td>" in page
    assert f"Clusters by round: {counts[1]}, {counts[5]}, {counts[9]}." in page
    assert "Sample clusters (model-labelled)" in page and 'alt="cluster member"' in page


def test_flat_directory_trains_with_the_shipped_recipe_and_has_no_score(data, finished_run, tmp_path, run_cli):
    (crops := tmp_path / "crops").mkdir()
    for index, path in enumerate(sorted((data / "bounding_box_train").iterdir())):
        shutil.copy(path, crops / f"crop {index}.jpg")
    options = "--data.root", crops, "--model.pretrained", finished_run, "--data.size", "[32, 16]", "--train.epochs", 2
    status, stdout, stderr = run_cli(
        "train", "--config", "label_free", *options, "--report", "no_people", "--out", tmp_path / "run"
    )
    assert (status, stdout) == (0, "Trained 2 steps, with no validation or test set.\n"), stderr
    assert "mAP" not in (tmp_path / "run/result.json").read_text()
    page = (tmp_path / "run/report.html").read_text()
    assert "there is no mAP" in page and "Clusters by round" in page and "data:image/jpeg" not in page


def test_given_identities_change_nothing(data, recipe, clustered_run, tmp_path):
    rows = [(*row, index % 5) for index, row in enumerate(list_track_rows(data))]
    manifest = write_rows(tmp_path / "tracks.csv", ("File Name", "cam", "Track ID", "frame", "identity"), rows[::-1])
    assert "mAP" not in reid_dist.train(recipe, data=manifest, out=tmp_path / "run")
    assert read_losses(tmp_path / "run") == read_losses(clustered_run)


def test_simultaneous_tracks_of_one_camera_get_different_labels(data, recipe, tmp_path):
    rows = [(path, "door", index // 2, index % 2) for index, (path, *_) in enumerate(list_track_rows(data))]
    reid_dist.train(
        recipe, data=write_rows(tmp_path / "m.csv", TRACK_COLUMNS, rows), out=tmp_path / "run", train={"max_steps": 1}
    )
    for frame in 0, 1:
        assert len(set(read_image_clusters(tmp_path / "run")[frame::2])) == len(rows) // 2


@pytest.mark.parametrize("stop_step", [2, 4, 7])
def test_stopped_run_resumes_exactly(recipe, clustered_run, tmp_path, stop_step):
    for max_steps in stop_step, None:
        result = reid_dist.train(recipe, out=tmp_path, train={"max_steps": max_steps})
    assert_same_run(clustered_run, tmp_path)
    assert result["starting_model"] == json.loads((clustered_run / "result.json").read_text())["starting_model"]


@pytest.mark.slow
def test_killed_run_resumes_exactly(recipe, clustered_run, tmp_path, processes):
    options = "--config", recipe, "--out", tmp_path / "run", "--train.checkpoint_every", 3
    job = processes.start(*FORKED_PYTHON, "-m", "reid_dist", "train", *options)
    job.wait_for_step(tmp_path / "run", 7)
    job.kill()
    assert job.wait() == -signal.SIGKILL
    assert reid_dist.train(recipe, out=tmp_path / "run")["resumed_from_step"] > 0
    assert_same_run(clustered_run, tmp_path / "run")


@pytest.mark.slow
def test_two_ranks_match_the_first_round_of_one_rank(recipe, tmp_path, processes):
    skip_unless(is_installed("deepspeed") and is_installed("nvidia.dali"), "DeepSpeed and DALI")
    variants = {"ddp": {}, "zero3": {"engine": "deepspeed", "deepspeed.zero_stage": 3}, "dali": {"data.loader": "dali"}}
    options = {"config": recipe, "train.lr": 1e-5, "data.test": False}
    cases = [options | extra | {"out": tmp_path / name, "stops": [4, 6]} for name, extra in variants.items()]
    (tmp_path / "cases.json").write_text(json.dumps(cases, default=str))
    processes.run(*build_torchrun_command(2), REPO / "tests/parity_worker.py", tmp_path / "cases.json")
    reid_dist.train(**options, out=tmp_path / "one", train={"max_steps": 4})
    for name in variants:
        assert np.array_equal(read_image_clusters(tmp_path / f"{name} at 4"), read_image_clusters(tmp_path / "one"))
        expected = pytest.approx(read_losses(tmp_path / "one"), rel=2e-2 if name == "dali" else 1e-4)
        assert read_losses(tmp_path / f"{name} at 4") == expected
        assert list(read_cluster_counts(tmp_path / f"{name} at 6")) == [1, 5]


def test_extra_dataset_keeps_its_identities_and_provides_validation(data, recipe, weights, tmp_path):
    paths = sorted((data / "bounding_box_test").iterdir()) + sorted((data / "query").iterdir())
    extra = write_rows(
        tmp_path / "extra.csv", ("path", "identity", "camera"), [(p, p.name[:4], p.name[6]) for p in paths]
    )
    root = write_rows(tmp_path / "tracks.csv", TRACK_COLUMNS, list_track_rows(data))
    settings = {"data.root": root, "data.extra": [extra], "data.validation": 0.25, "model.pretrained": weights}
    result = reid_dist.train(recipe, out=tmp_path / "run", train={"max_steps": 2}, **settings)
    assert result["validation"]["queries"] == 3 * 3
    clusters = read_image_clusters(tmp_path / "run")
    assert len(clusters) == 72 + 9 * 6 and not set(clusters[:72]) & set(clusters[72:])
    assert np.unique(clusters[72:], return_counts=True)[1].tolist() == [6] * 9


def test_clusters_past_the_capacity_are_skipped_whole(recipe, clustered_run, tmp_path, monkeypatch):
    monkeypatch.setattr(step_sampler, "MAX_CLASS_COUNT", 20)
    reid_dist.train(recipe, out=tmp_path, train={"max_steps": 2})
    labels = read_checkpoint(tmp_path, "pseudo_labels")
    assert 10 < len(labels["pseudo_labels/clusters"]) <= 20
    assert labels["pseudo_labels/proxies"].unique().tolist() == list(range(-1, len(labels["pseudo_labels/clusters"])))


def test_identical_images_stop_with_the_cause(recipe, tmp_path):
    (crops := tmp_path / "crops").mkdir()
    for index in range(20):
        Image.new("RGB", (16, 32), "gray").save(crops / f"{index}.png")
    with pytest.raises(RunError, match=r"same feature in round 1\. Check that the images differ"):
        reid_dist.train(recipe, data=crops, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("convert_rows", "settings", "error", "message"),
    [
        (list, {"data.labels": "given"}, UserError, "have no identity labels. To train .* --config label_free"),
        (list, {"data.validation": 0.2}, UserError, "holds out labelled identities, but .* has none"),
        (lambda rows: [(*rows[0][:2], "1.2E+11", 0)], {}, UserError, "line 2: the track is .* a rounded number"),
        (lambda rows: rows[:10], {}, UserError, "requires 8 or more tracks, .* has 5"),
        (lambda rows: [(row[0], 1, row[2], row[3] % 2) for row in rows], {}, UserError, "same camera, track and frame"),
        (lambda rows: [(row[0], 1, row[3], 0) for row in rows], {}, RunError, "No two images share a cluster"),
    ],
)
def test_unusable_tracks_stop_with_the_cause(data, recipe, tmp_path, convert_rows, settings, error, message):
    manifest = write_rows(tmp_path / "tracks.csv", TRACK_COLUMNS, convert_rows(list_track_rows(data)))
    with pytest.raises(error, match=message):
        reid_dist.train(recipe, data=manifest, out=tmp_path / "run", **settings)


def test_track_manifest_is_inspected_but_never_scored(data, finished_run, tmp_path):
    rows = [
        (path, camera, -1 if frame < 4 else f"{track}.0" if frame % 2 else track, frame)
        for path, camera, track, frame in list_track_rows(data)
    ]
    manifest = write_rows(tmp_path / "tracks.csv", TRACK_COLUMNS, rows)
    result = reid_dist.inspect(manifest)
    assert result["train"] == {"images": 72, "identities": 0, "cameras": 3} and not result["problems"]
    assert "The 72 images to cluster are in 38 tracks." in result["notes"]
    with pytest.raises(UserError, match="has no identity labels, so it cannot be scored"):
        reid_dist.evaluate(finished_run, manifest)


@given(st.integers(2, 12), st.integers(0, 999))
def test_balanced_batches_spread_each_label_over_its_groups(label_count, seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.arange(2 * label_count).repeat(rng.integers(1, 30, 2 * label_count)))
    batches = sample_balanced_batches(groups // 2, groups, 5, 16, 4, rng)
    assert batches.shape == (5, 16)
    for batch in groups[batches]:
        assert len(set(batch // 2)) == min(4, label_count)
        assert label_count == 3 or set(np.unique(batch, return_counts=True)[1]) == {8 // min(4, label_count)}


def test_memory_loss_and_update_match_their_definitions():
    generator = torch.Generator().manual_seed(0)
    centroids, proxies, features = (
        torch.nn.functional.normalize(torch.randn(n, 8, generator=generator)) for n in (3, 4, 2)
    )
    memory = CentroidMemory(8, capacity=6)
    memory.load_round(centroids, proxies, torch.tensor([0, 0, 1, 2]), torch.tensor([0, 1, 0, 1]))
    loss = memory(3 * features[:, None], torch.tensor([0, 0]), scale=20)
    # Cluster 2 is not a negative in camera 0, and both proxies of cluster 0 are positives.
    cluster_loss = -(20 * features @ centroids[:2].T).log_softmax(1)[:, 0].mean()
    proxy_loss = -(14 * features @ proxies.T).log_softmax(1)[:, :2].mean()
    assert loss.item() == pytest.approx((cluster_loss + 0.5 * proxy_loss).item(), rel=1e-5)
    for actual, initial in (memory.centroids, centroids), (memory.proxies, proxies):
        expected = 0.2 * initial[0] + 0.8 * features.sum(0) / features.sum(0).norm()
        torch.testing.assert_close(actual[: len(initial)], torch.cat([expected[None] / expected.norm(), initial[1:]]))


@pytest.mark.parametrize("cosine_scale", [0, 20])
def test_fine_tuned_classifiers_start_from_centroids(tiny_recipe, finished_run, tmp_path, monkeypatch, cosine_scale):
    rng = np.random.default_rng(0)
    for identity, pattern in enumerate(rng.integers(0, 250, (4, 8, 4, 3))):
        (directory := tmp_path / f"crops/person {identity}").mkdir(parents=True)
        for index in range(4):
            Image.fromarray(np.uint8(pattern + rng.integers(0, 6, pattern.shape))).resize((16, 32)).save(
                directory / f"{index}.png"
            )
    settings = {"model.pretrained": finished_run, "model.classifiers": 2, "model.dropout": 0, "train.max_steps": 1}
    settings |= {"data.root": tmp_path / "crops", "data.test_share": 0, "model.name": "baseline"}
    settings |= {"loss.cosine_scale": cosine_scale, "loss.cosine_margin": 0, "data.test": False}
    settings |= {
        f"augment.{name}": 0 for name in ("brightness", "contrast", "saturation", "lighting", "erase", "pad", "flip")
    }
    reid_dist.train(tiny_recipe, out=tmp_path / "centroids", **settings)
    monkeypatch.setattr(run, "compute_centroid_weights", lambda *arguments: {})
    reid_dist.train(tiny_recipe, out=tmp_path / "random", **settings)
    centroid_loss, random_loss = (read_metrics(tmp_path / name)[0]["identity"] for name in ("centroids", "random"))
    assert centroid_loss < 0.1 * random_loss


def test_compiled_memory_has_the_eager_gradient_and_update():
    outputs = []
    for is_compiled in False, True:
        generator = torch.Generator().manual_seed(0)
        memory = CentroidMemory(8, capacity=6)
        rows = (torch.randn(count, 8, generator=generator) / 3 for count in (3, 4))
        memory.load_round(*rows, torch.tensor([0, 0, 1, 2]), torch.tensor([0, 1, 0, 1]))
        features = torch.randn(3, 2, 4, generator=generator, requires_grad=True)
        forward = torch.compile(memory, fullgraph=True, backend="aot_eager") if is_compiled else memory
        forward(features, torch.tensor([0, 3, 0]), 20).backward()
        outputs.append([features.grad, memory.state_dict()])
    torch.testing.assert_close(*outputs)
