"""Tests the demo, the documentation examples that use its run, and its model in a tracker."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from support import (
    FORKED_PYTHON,
    PAGES,
    REID_DIST,
    REPO,
    Processes,
    build_python_path,
    extract_code_blocks,
    read_result,
    skip_unless,
)

import reid_dist
from reid_dist.errors import is_installed
from reid_dist.storage.metrics_log import read_metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory, loopback_only):
    """Run the demo and return its working directory, where job0.out holds its standard output."""
    with Processes(directory := tmp_path_factory.mktemp("demo"), loopback_only) as processes:
        processes.run(*REID_DIST, "demo")
    return directory


@pytest.fixture(scope="module")
def nchw_export(demo_directory):
    skip_unless(is_installed("onnxruntime") and is_installed("boxmot"), "the onnx and dev extras")
    reid_dist.export(demo_directory / "runs/demo", path := demo_directory / "nchw.onnx", input="nchw")
    return path


def test_demo_improves_map_and_documentation_examples_run(demo_directory, processes, data, tmp_path):
    skip_unless(is_installed("onnxruntime") and is_installed("boxmot"), "the onnx and dev extras")
    shutil.copytree(demo_directory / "runs", tmp_path / "runs")
    heading, untrained_line, trained_line = (demo_directory / "job0.out").read_text().splitlines()
    assert "synthetic" in heading
    assert float(trained_line.split()[3]) > float(untrained_line.split()[3]) + 40

    for index, path in enumerate(sorted((data / "bounding_box_train").iterdir())):
        (directory := tmp_path / f"crops/visitor {path.name[:4]}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory / f"IMG_{index}.JPG")
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for _, code in extract_code_blocks(REPO / "docs/extending.md"):
        if file_name_match := re.match(r"# (\w+\.py)\n", code):
            assert code.count("\n") < 20
            (tmp_path / file_name_match[1]).write_text(code)
    env["PYTHONPATH"] = build_python_path(REPO / "tests")
    for language, code in (block for page in PAGES for block in extract_code_blocks(page) if "runs/demo" in block[1]):
        if "from boxmot" in code:
            code = f"import clients\n{code}"  # this import prevents boxmot from installing packages
        processes.run(*{"bash": ["bash", "-ec"], "python": [*FORKED_PYTHON, "-c"]}[language], code, env=env)
    assert read_metrics(tmp_path / "runs/own")[-1]["my_losses:center"] > 0
    assert read_result(tmp_path / "runs/mine")["queries"] == 8
    for output_name in "runs/mine/report.html", "mine.onnx", "gallery.npz", "shareable.html", "own.onnx":
        assert (tmp_path / output_name).exists()


def test_deployment_examples_match_embed_on_a_rotated_image(demo_directory, nchw_export, processes, tmp_path):
    image = Image.open(min((demo_directory / "runs/demo/synthetic-data/query").iterdir())).resize((300, 600))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    image.rotate(90, expand=True).save(tmp_path / "crop.jpg", exif=exif, quality=95)
    reid_dist.export(demo_directory / "runs/demo", tmp_path / "model.onnx", input="nhwc")
    shutil.copy(nchw_export, tmp_path / "reid.onnx")
    model = reid_dist.load(demo_directory / "runs/demo", device="cpu", precision="fp32")
    assert model.embed(tmp_path / "crop.jpg") @ model.embed(image).T > 0.999
    examples = [code for _, code in extract_code_blocks(REPO / "docs/deployment.md") if '"crop.jpg"' in code]
    assert len(examples) == 2
    for code in examples:
        features = json.loads(processes.run(sys.executable, "-c", f"{code}\nprint(features.tolist())").read_stdout())
        assert (features * model.embed(tmp_path / "crop.jpg")).sum() > 0.999


def test_tracker_preserves_identities_after_occlusion_and_reentry(run_client, demo_directory, nchw_export):
    """Two tracks converge and reverse, and a third re-enters at another position, so motion-only matching fails."""
    directory = demo_directory / "runs/demo/synthetic-data/bounding_box_test"
    crops = [[np.asarray(Image.open(path)) for path in sorted(directory.glob(f"010{n}_c1*"))] for n in (1, 2, 3)]
    frames = np.full((50, 300, 480, 3), 90, np.uint8)
    boxes = []
    for index, frame in enumerate(frames):
        gap = 8 * abs(index - 20)
        positions = [(208 - gap // 2, 10), (208 + gap // 2, 10), (20 + index if index < 15 else 440 - index, 160)]
        is_occluded = [gap < 64, gap < 64, 15 <= index < 30]
        for identity, (left, top) in enumerate(positions):
            if not is_occluded[identity]:
                frame[top : top + 128, left : left + 64] = crops[identity][index % 2][..., ::-1]
                boxes.append([index, identity, left, top, left + 64, top + 128])
    tracks = run_client("tracks", nchw_export, frames=frames, boxes=np.array(boxes))
    pairs = {name: set(map(tuple, rows.tolist())) for name, rows in tracks.items()}
    assert len(tracks["appearance"]) == len(boxes)
    assert pairs["appearance"] == {(0, 0), (1, 1), (2, 2)}
    motion_identities = [identity for identity, _ in pairs["motion"]]
    assert all(motion_identities.count(identity) > 1 for identity in range(3))
