"""Tests repeated command-line options and unknown keywords."""

import pytest

import reid_dist
from reid_dist import UserError
from reid_dist.cli.parser import parse_arguments


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("evaluate --model m --data a --data b", "--data"),
        ("evaluate --model m --data a --size 1 2 --size 3 4", "--size"),
        ("evaluate --model m --data a --people --no-people", "--people/--no-people"),
        ("embed --model m --images a --images=b --out f.npz", "--images"),
        ("search --model m --query q --gallery g --threshold 0 --threshold 1", "--threshold"),
        ("export --model a --model b --out m.onnx", "--model"),
        ("train --config a --config b", "--config"),
        ("train --data.root a --data.root b", "--data.root"),
        ("train --data.extra a --data.extra b", "--data.extra"),
        ("train --out a --out b", "--out"),
        ("sweep --config c --data.root a --data.root b", "--data.root"),
        ("sweep --config c --out a --out b", "--out"),
    ],
)
def test_repeated_option_is_rejected(run_cli_expecting_error, command, option):
    assert f"{option}: may be given only once" in run_cli_expecting_error(*command.split())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train --train.epochs 1 --train.epochs 2", {"train.epochs": "2"}),
        ("manifest d --out m.csv --pattern a --pattern b", {"pattern": ["a", "b"]}),
        ("manifest d --out m.csv --classes 1 --classes 2 7", {"classes": ["1", "2", "7"]}),
        ("evaluate --no-people", {"people": False}),
        ("evaluate --people", {"people": True}),
    ],
)
def test_valid_options_are_parsed(command, expected):
    assert expected.items() <= parse_arguments(command.split()).items()


@pytest.mark.parametrize(("name", "argument_count"), [("load", 1), ("embed", 3), ("search", 3)])
def test_unknown_keyword_is_rejected(name, argument_count):
    with pytest.raises(UserError, match=f"Unknown keyword 'flipped' for {name}.*flip"):
        getattr(reid_dist, name)(*["missing"] * argument_count, flipped=True)
