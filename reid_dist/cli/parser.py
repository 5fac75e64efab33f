"""Defines the CLI commands and their options."""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import reid_dist
from reid_dist import api
from reid_dist.cli import display
from reid_dist.config import recipes
from reid_dist.errors import UserError
from reid_dist.retrieval import summary
from reid_dist.sweeping import space

_PIXEL_FORMATS = ["imagenet", "0-1", "unit", "0-255"]
_SUBPARSER_OPTIONS: dict[str, Any] = {"allow_abbrev": False, "argument_default": argparse.SUPPRESS}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See '{self.prog} --help'.")


class _StoreOnce(argparse.Action):
    """Reject a repeated option. The default action keeps only the last value."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if getattr(namespace, self.dest, None) is not None:
            raise argparse.ArgumentError(self, "may be given only once")
        setattr(namespace, self.dest, values)


class _StoreBooleanOnce(_StoreOnce, argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        super().__call__(parser, namespace, not str(option_string).startswith("--no-"))


def _get_key_action(key: str) -> Any:
    """Return the action for `key`. Paths may not repeat; otherwise the last value applies, for wrapper scripts."""
    return _StoreOnce if key in ("out", "data.root", "data.extra") else "store"


def parse_arguments(arguments: Sequence[str] | None) -> dict[str, Any]:
    namespace, unknown = _build_parser().parse_known_args(arguments)
    options = vars(namespace)
    while unknown and "config" in options and unknown[0].startswith("--"):
        key, equals, value = unknown.pop(0).removeprefix("--").partition("=")
        recipes.get_key_type(key)  # raises for every key except the terms of loss.extra
        options[key] = value if equals or not unknown else unknown.pop(0)
    if unknown:
        raise UserError(f"unexpected {' '.join(unknown)}. See 'reid-dist {options['call'].__name__} --help'.")
    return options


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="reid-dist", description=reid_dist.__doc__)
    parser.add_argument("--version", action="version", version=reid_dist.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(handler: Callable[..., Any], formatter: Callable[[Any], str], description: str) -> _Parser:
        sub = commands.add_parser(handler.__name__, help=description, description=description, **_SUBPARSER_OPTIONS)
        sub.register("action", None, _StoreOnce)
        sub.set_defaults(call=handler, show=formatter)
        sub.add_argument("--json", action="store_true", default=False, help="print one JSON value and nothing else")
        return sub

    def add_backbone_option(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--backbone", metavar="MODULE:FUNCTION", help="the function that builds a custom backbone")

    def add_model_options(sub: argparse.ArgumentParser, required: bool = True) -> None:
        description = "a run directory, a .safetensors or third-party checkpoint, or an .onnx file (not for export)"
        sub.add_argument("--model", required=required, help=description)
        add_backbone_option(sub)
        description = "input size of a third-party checkpoint, or of an ONNX model with a dynamic size"
        sub.add_argument("--size", nargs=2, type=int, metavar=("H", "W"), help=description)
        sub.add_argument("--flip", action="store_true", help="average each image's features with its horizontal flip's")

    def add_device_options(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--device", help="auto (default), cpu, cuda, or one GPU such as cuda:1")
        sub.add_argument("--precision", choices=["auto", "fp32", "bf16", "fp16"])
        group = sub.add_argument_group("input of a third-party ONNX model", "Requires --pixels, or --mean and --std.")
        group.add_argument("--pixels", choices=_PIXEL_FORMATS, help="the normalization; unit is an alias of 0-1")
        for name, action in ("--mean", "subtracted from"), ("--std", "the divisor of"):
            description = f"{action} values from 0 to 1 or, with --pixels 0-255, from 0 to 255"
            group.add_argument(name, nargs=3, type=float, metavar=("R", "G", "B"), help=description)
        group.add_argument("--channels", type=str.upper, choices=["RGB", "BGR"], help="channel order (default: RGB)")

    def add_people_option(sub: argparse.ArgumentParser) -> None:
        description = "include dataset images (default: yes, unless the recipe sets report: no_people)"
        sub.add_argument("--people", action=_StoreBooleanOnce, help=description)

    def add_skip_option(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--skip-unreadable", action="store_true", help="skip images that cannot be decoded")

    def add_config_option(sub: argparse.ArgumentParser, directory: Path, **options: Any) -> None:
        names = ", ".join(recipes.list_builtin_names(directory))
        sub.add_argument("--config", metavar="NAME_OR_FILE", help=f"a YAML file, or one of {names}", **options)

    sub = add_command(api.demo, display.format_demo_result, "Train on synthetic images, with no dataset and no GPU.")
    sub.add_argument("--out", metavar="RUN", help="the run directory (default: runs/demo)")

    sub = add_command(api.inspect, display.format_inspect_result, "Show a dataset's statistics and problems.")
    sub.add_argument("data", metavar="DATA", help="a directory or a CSV manifest")
    sub.add_argument("--task", choices=["reid", "classification"])
    sub.add_argument("--seed", type=int, help="the data.split_seed to preview, if the dataset has no test split")

    sub = add_command(api.manifest, display.format_manifest_result, "Write a CSV manifest from paths or tracks.")
    sub.add_argument("folder", metavar="VIDEO_OR_DIR", help="images, MOT sequences or, with --tracks, videos or frames")
    sub.add_argument("--pattern", action="append", help="such as '{split}/{camera}/{identity}/*.jpg'; may be repeated")
    sub.add_argument("--out", required=True, metavar="FILE.csv")
    sub.add_argument("--separate-identities", action="store_true", help="train and test labels are independent")
    sub.add_argument("--crops", metavar="DIR", help="crop the boxes of MOT sequences or --tracks into this directory")
    sub.add_argument("--min-visibility", type=float, metavar="FRACTION", help="minimum for MOT boxes (default: 0.3)")
    sub.add_argument("--classes", nargs="+", action="extend", metavar="CLASS", help="MOT classes, by number or name")
    sub.add_argument("--tracks", metavar="FILE_OR_DIR", help="a tracker's output: MOT files or Ultralytics labels")
    sub.add_argument("--crops-per-track", type=int, metavar="N", help="maximum with --tracks (default: 8)")
    sub.add_argument("--first-frame", type=int, metavar="N", help="its number in --tracks (default: 0 if used, or 1)")
    sub.add_argument("--vid-stride", type=int, metavar="N", help="the tracker's frame stride (default: 1)")

    sub = add_command(api.train, summary.format_train_result, "Train a re-ID model, or resume a run.")
    sub.usage = "%(prog)s [--config NAME_OR_FILE] --data.root DATA --out RUN [--section.key VALUE ...]"
    add_config_option(sub, recipes.BUILTIN_RECIPE_DIRECTORY, default=None)
    sub.description = f"{sub.description} A recipe replaces the defaults below, and options override the recipe."
    get_group = functools.cache(lambda section: sub.add_argument_group(section or "run"))
    for key, description in recipes.describe_keys().items():
        group = get_group(key.rpartition(".")[0])
        group.add_argument(f"--{key}", action=_get_key_action(key), metavar="VALUE", help=description)

    sub = add_command(api.evaluate, summary.format_scores, "Compute mAP and CMC of a model or of saved features.")
    add_model_options(sub, required=False)
    sub.add_argument("--data", help="a directory or a CSV manifest")
    sub.add_argument("--features", metavar="FILE.npz", help="query and gallery features, instead of a model and data")
    sub.add_argument("--rerank", action="store_true", help="k-reciprocal re-ranking")
    sub.add_argument("--false-match-rate", type=float, metavar="RATE", help="compute the threshold for this rate")
    sub.add_argument("--report", metavar="FILE.html", help="write a page with curves, thresholds and ranked results")
    add_people_option(sub)
    add_device_options(sub)

    sub = add_command(api.embed, display.format_embed_result, "Extract features (embeddings) from an image directory.")
    add_model_options(sub)
    sub.add_argument("--images", required=True, metavar="DIR", help="an image directory, searched recursively")
    sub.add_argument("--out", required=True, metavar="FILE.npz")
    add_skip_option(sub)
    add_device_options(sub)

    sub = add_command(api.search, display.format_search_result, "Find the gallery images most similar to a query.")
    add_model_options(sub)
    sub.add_argument("--query", required=True, metavar="IMAGE")
    sub.add_argument("--gallery", required=True, metavar="DIR_OR_NPZ", help="a directory, or a file from embed")
    sub.add_argument("--top", type=int, metavar="K", help="number of results (default: 10)")
    sub.add_argument("--threshold", type=float, metavar="SIMILARITY", help="minimum similarity of a result")
    add_skip_option(sub)
    add_device_options(sub)

    sub = add_command(api.report, "Wrote {}".format, "Write a run's report, or compare several runs.")
    sub.add_argument("runs", nargs="+", metavar="RUN")
    sub.add_argument("--out", metavar="FILE.html", help="default: RUN/report.html, or comparison.html")
    add_backbone_option(sub)
    add_people_option(sub)

    sub = add_command(api.export, display.format_export_result, "Export a model to ONNX.")
    add_model_options(sub)
    sub.add_argument("--out", required=True, metavar="FILE.onnx")
    sub.add_argument("--input", choices=["nhwc", "nchw"], help="uint8 pixels (default), or floats for trackers")
    sub.add_argument("--pixels", choices=_PIXEL_FORMATS, help="imagenet (default for nchw), or unit for Ultralytics")

    sub = add_command(api.sweep, display.format_sweep_result, "Run a hyperparameter search or ablation with Ray Tune.")
    sub.usage = "%(prog)s --config NAME_OR_FILE --data.root DATA --out DIR [--KEY VALUE ...]"
    sub.epilog = "Every key of 'reid-dist train' is also accepted, and applies to all trials."
    add_config_option(sub, space.BUILTIN_SPACE_DIRECTORY, required=True)
    sub.add_argument("--address", help="a Ray cluster, such as auto (default: RAY_ADDRESS, or a private local Ray)")
    for key, description in recipes.describe_fields(space.Search).items():
        sub.add_argument(f"--{key}", action=_get_key_action(key), metavar="VALUE", help=description)
    for key in recipes.KEY_TYPES:
        sub.add_argument(f"--{key}", action=_get_key_action(key), help=argparse.SUPPRESS)

    sub = add_command(api.doctor, display.format_doctor_result, "Check this machine, or every rank of a launched job.")
    sub.add_argument("--fetch", metavar="RECIPE", help="download this recipe's ImageNet weights now")
    sub.add_argument("--timeout", type=float, metavar="SECONDS", help="timeout for the other ranks (default: 60)")
    return parser
