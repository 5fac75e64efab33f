"""Tests that `evaluate` rejects unused keywords, and that its report respects the run's `report: no_people`."""

import pytest

import reid_dist
from reid_dist import UserError


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"re_rank": True}, "Unknown keyword 're_rank' for evaluate. Did you mean 'rerank'"),
        ({"xyz": None}, "Unknown keyword 'xyz' for evaluate. Valid"),
        ({"flip": True}, "flip has no effect with --features"),
        ({"precision": "fp32"}, "precision has no effect with --features"),
        ({"size": (8, 4)}, "size has no effect with --features"),
        ({"people": False}, "people has no effect with --features"),
    ],
)
def test_keyword_without_effect_on_features_is_rejected(keywords, message):
    with pytest.raises(UserError, match=message):
        reid_dist.evaluate(features="features.npz", **keywords)


def test_unknown_keyword_with_a_model_is_rejected():
    with pytest.raises(UserError, match="Did you mean 'precision'"):
        reid_dist.evaluate("run", "data", precison="fp32")


@pytest.fixture(scope="module")
def no_people_run(tiny_recipe, tmp_path_factory):
    run = tmp_path_factory.mktemp("no_people") / "run"
    reid_dist.train(tiny_recipe, out=run, report="no_people", train={"max_steps": 1})
    return run


@pytest.fixture
def report_has_images(data, tmp_path):
    def evaluate_and_check_images(model, **keywords):
        reid_dist.evaluate(model, data, report=tmp_path / "page.html", **keywords)
        page = (tmp_path / "page.html").read_text()
        assert ("data:image/jpeg" in page) == ("_00.jpg" in page)
        return "data:image/jpeg" in page

    return evaluate_and_check_images


@pytest.mark.slow
def test_report_of_a_no_people_run_has_no_images(no_people_run, report_has_images, monkeypatch, tmp_path):
    assert not report_has_images(no_people_run)
    assert not report_has_images(max((no_people_run / "checkpoints").iterdir()))
    monkeypatch.chdir(no_people_run)
    loaded_model = reid_dist.load("model.safetensors")
    monkeypatch.chdir(tmp_path)
    assert not report_has_images(loaded_model)


@pytest.mark.slow
def test_people_keyword_overrides_the_run_setting(no_people_run, finished_run, report_has_images):
    assert report_has_images(no_people_run, people=True)
    assert not report_has_images(finished_run, people=False)
