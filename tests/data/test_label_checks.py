"""Every command rejects labels that would invalidate a score, with the same error message."""

import csv
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import call_at_step, copy_to_identity_directories, read_result, skip_unless

import reid_dist
from reid_dist import RunError, UserError
from reid_dist.data.datasets.dataset_index import create_image_set
from reid_dist.data.datasets.label_checks import find_label_problems
from reid_dist.errors import is_installed

SPLIT_BY_DIRECTORY = {"bounding_box_train": "train", "query": "query", "bounding_box_test": "gallery"}


def build_manifest_rows(data):
    return [
        {
            "path": path,
            "identity": str(int(path.name[:4])),
            "camera": path.name[6],
            "split": SPLIT_BY_DIRECTORY[path.parent.name],
        }
        for path in sorted(data.glob("*/*.jpg"))
    ]


def write_manifest_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture
def run_commands_expecting_error(finished_run, tiny_recipe, tmp_path, run_cli):
    """Return a function that asserts that all `commands` reject `data` with the same message, and returns it."""
    skip_unless(is_installed("ray"), "the ray extra")
    (space_path := tmp_path / "space.yaml").write_text(f"recipe: {tiny_recipe}\nspace: {{model.classifiers: [1]}}")

    def run_commands(data, commands=("inspect", "train", "evaluate", "sweep")):
        arguments = {
            "inspect": [data],
            "train": ["--config", tiny_recipe, "--data.root", data, "--out", tmp_path / "run"],
            "evaluate": ["--model", finished_run, "--data", data],
            "sweep": ["--config", space_path, "--data.root", data, "--out", tmp_path / "run"],
        }
        results = [run_cli(command, *arguments[command]) for command in commands]
        ((status, error_message),) = {(status, stderr[stderr.find("error: ") :]) for status, _, stderr in results}
        assert status == 2
        assert not (tmp_path / "run").exists()
        return error_message

    return run_commands


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "label", "message"),
    [
        *[
            ("camera", label, "cameras differ only in formatting")
            for label in ("1.0", "01", "C1", "cam_1", "1\u200b", "\uff11")
        ],
        *[("camera", label, "cameras are missing or corrupt") for label in ("nan", "#N/A", "None", "unknown")],
        *[("identity", label, "missing or corrupt") for label in ("#N/A", "#WERT!", "1.23457E+14", "1,2E+14", "NaN")],
        *[("identity", label, "identities differ only in formatting") for label in ("13.0", "013", "001")],
        ("identity", "Unknown", "are placeholders for an unknown identity"),
        ("identity", "1", "in both training and test"),
    ],
)
def test_single_invalid_label_is_rejected(data, tmp_path, run_commands_expecting_error, column, label, message):
    rows = build_manifest_rows(data)
    (row := next(row for row in rows if row["split"] == "query"))[column] = label
    error_message = run_commands_expecting_error(write_manifest_rows(tmp_path / "m.csv", rows))
    assert message in error_message
    assert str(row["path"]) in error_message


def get_fatal_summaries(**identities_by_split):
    splits = {
        split: create_image_set([f"{split}/{index}.jpg" for index in range(len(identities))], identities)
        for split, identities in identities_by_split.items()
    }
    return [problem.summary for problem in find_label_problems(splits) if problem.fatal and problem.items]


@pytest.mark.parametrize("label", ["unknown", "Unlabelled", "???", "-", "new_individual", "No ID", "train/unknown"])
def test_placeholder_identity_is_rejected_in_training(label):
    (summary,) = get_fatal_summaries(train=["a", label], query=["b"], gallery=["b"])
    assert "are placeholders for an unknown identity" in summary
    assert get_fatal_summaries(train=["a"], query=["b"], gallery=["b", label]) == []
    assert get_fatal_summaries(train=["a", label], test=["a", label]) == []  # a class in classification


def test_labels_that_resemble_placeholders_are_identities():
    assert get_fatal_summaries(train=["-1", "0", "unknown_7", "Newman", "Noid 2"], query=["b"], gallery=["b"]) == []


def test_closed_set_error_names_the_alternatives():
    (summary,) = get_fatal_summaries(train=["a", "b"], query=["a"], gallery=["a", "b"])
    assert "no split column" in summary
    assert "task classification" in summary


def test_identities_rounded_by_a_spreadsheet_are_rejected(data, tmp_path, run_commands_expecting_error):
    rows = build_manifest_rows(data)
    for row in (row for row in rows if row["split"] != "train"):
        row["identity"] = f"{123456789012300 + int(row['identity'])}000"
    assert "missing or corrupt" in run_commands_expecting_error(write_manifest_rows(tmp_path / "m.csv", rows))


@pytest.mark.parametrize("split", ["query", "gallery", ""])
def test_single_file_name_without_a_camera_is_rejected(data, tmp_path, run_commands_expecting_error, split):
    for directory_name, split_name in SPLIT_BY_DIRECTORY.items() if split else [("bounding_box_train", "")]:
        copy_to_identity_directories((data / directory_name).iterdir(), tmp_path / "dataset" / split_name, rename=str)
    path = max((tmp_path / "dataset" / split).glob("person*/*.jpg"))
    renamed_path = path.rename(path.with_name(f"Copy of {path.name}"))
    assert run_commands_expecting_error(tmp_path / "dataset").endswith(f"in a manifest (1):\n  {renamed_path}\n")


def test_query_duplicate_with_another_camera_is_rejected(dataset_copy, run_commands_expecting_error):
    query_path = min((dataset_copy / "query").iterdir())
    Image.open(query_path).save(copy_path := dataset_copy / "bounding_box_test/0013_c2s1_000009_00.png")
    assert f"{query_path} = {copy_path}" in run_commands_expecting_error(dataset_copy, ("inspect", "train", "evaluate"))


def test_evaluate_logs_the_same_warnings_as_inspect(dataset_copy, finished_run, run_cli, caplog):
    Image.effect_noise((64, 128), 40).save(dataset_copy / "query/0099_c1s1_000009_00.jpg")
    reid_dist.evaluate(finished_run, dataset_copy)
    warning, history_warning = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert "is unknown" in history_warning  # the model started from a weights file
    assert "have no match" in warning
    assert warning in run_cli("inspect", dataset_copy)[1]


def test_evaluate_ignores_label_overlap_with_an_unused_training_split(data, finished_run, tmp_path):
    Image.effect_noise((64, 128), 40).save(tmp_path / "other.jpg")
    rows = [
        *build_manifest_rows(data),
        {"path": tmp_path / "other.jpg", "identity": "13", "camera": "1", "split": "train"},
    ]
    scores = reid_dist.evaluate(finished_run, write_manifest_rows(tmp_path / "m.csv", rows))
    assert scores.items() <= read_result(finished_run).items()


def test_training_labels_that_differ_only_in_formatting_only_warn(data, tmp_path):
    rows = build_manifest_rows(data)
    for row in [row for row in rows if row["identity"] == "7"][:2]:
        row["identity"] = "007"
    (problem,) = reid_dist.inspect(write_manifest_rows(tmp_path / "m.csv", rows))["problems"]
    assert not problem["fatal"]
    assert problem["items"][0].startswith(f"'007' ({data}/bounding_box_train/0007_c1s1_000000_00.jpg) and '7' (")


@pytest.mark.slow
@settings(max_examples=25)
@given(st.randoms(use_true_random=False), st.sampled_from(["{}", "{}.0", "0{}", " {}", "c{}", "#N/A", "nan"]))
def test_label_formatting_errors_never_increase_a_score(data, finished_run, tmp_path_factory, random, cell_format):
    """Apply `cell_format` to some cells of one column, add a distractor to the gallery, and shuffle the rows."""
    directory = tmp_path_factory.getbasetemp()
    rows = build_manifest_rows(data)
    column = random.choice(["camera", "camera", "identity"])
    for row in random.sample(rows, random.choice([1, 20, len(rows)])):
        row[column] = (cell_format.replace("c", "") if column == "identity" else cell_format).format(row[column])
    Image.new("RGB", (64, 128), tuple(random.choices(range(256), k=3))).save(directory / "distractor.png")
    rows.append(rows[-1] | {"path": directory / "distractor.png", "identity": "distractor", "split": "gallery"})
    random.shuffle(rows)
    try:
        scores = reid_dist.evaluate(finished_run, write_manifest_rows(directory / "reformatted.csv", rows))
    except UserError as error:
        assert cell_format.strip() != "{}", error
    else:
        metrics = {name: score for name, score in scores.items() if name != "protocol"}
        assert all(score <= read_result(finished_run)[name] + 1e-9 for name, score in metrics.items())


@pytest.mark.slow
def test_query_image_modified_during_training_is_not_scored(
    finished_run, tiny_recipe, dataset_copy, data, tmp_path, monkeypatch
):
    path = min((dataset_copy / "query").iterdir())
    options = {"data": dataset_copy, "out": tmp_path / "run", "data.cache_gb": 0}
    with monkeypatch.context() as patch, pytest.raises(RunError, match=f"{path.name} has changed"):
        call_at_step(patch, 2, lambda: Image.new("RGB", (64, 128)).save(path))
        reid_dist.train(tiny_recipe, **options)
    assert (tmp_path / "run/model.safetensors").exists()
    shutil.copy(data / "query" / path.name, path)
    assert reid_dist.train(tiny_recipe, **options)["mAP"] == read_result(finished_run)["mAP"]


def test_run_with_a_corrupt_test_set_resumes_with_testing_disabled(tiny_recipe, dataset_copy, tmp_path):
    options = {"data": dataset_copy, "out": tmp_path / "run", "model.name": "baseline"}
    reid_dist.train(tiny_recipe, train={"max_steps": 2}, **options)
    min((dataset_copy / "query").iterdir()).write_text("corrupt")
    result = reid_dist.train(tiny_recipe, **options | {"data.test": False})
    assert (result["resumed_from_step"], "mAP" in result) == (2, False)
