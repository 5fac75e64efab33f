"""Provides one function for each CLI command. Large libraries are imported lazily."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reid_dist.distributed.launcher import get_rank_info
from reid_dist.distributed.log_setup import configure_logging
from reid_dist.errors import UserError, require_extra, translate_oom_errors
from reid_dist.storage.files import validate_output_path

if TYPE_CHECKING:
    import numpy as np

    from reid_dist.inference.embedder import Embedder
    from reid_dist.inference.gallery import Gallery
    from reid_dist.inference.image_inputs import ImageLike

    ModelLike = str | os.PathLike[str] | Embedder

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


@translate_oom_errors("Lower train.batch_size, data.size or data.cache_gb.")
def train(config: PathLike | None = None, **settings: Any) -> dict[str, Any]:
    """Train, or resume training, and return the content of result.json.

    `config` is a built-in recipe's name or a YAML file. `settings` override it, nested or dotted, and `data` may be
    just the dataset's path: `train("cadnet_cpu", data="market1501", out="runs/a", train={"epochs": 10})`.
    """
    from reid_dist.config.recipes import resolve_recipe
    from reid_dist.storage.run_layout import resolve_output_directory

    recipe, derived_keys = resolve_recipe(config, _expand_data_root(settings))
    if config is not None and "out" not in settings:
        recipe = resolve_output_directory(recipe, Path(config).expanduser())
    configure_logging()
    from reid_dist.training import run

    result = run.train_recipe(recipe, derived_keys)
    if recipe.report != "none" and get_rank_info().rank == 0:
        from reid_dist.reporting.runs import is_report_outdated

        if is_report_outdated(run_directory := Path(recipe.out or "").expanduser(), recipe.report):
            headline = [f"{name} {result[name]:.1f}. " for name in ("mAP", "top1") if name in result]
            log.info("%sWriting the report.", "".join(headline))  # log the score first, as the report is slow
            report_path = report(run_directory, people=recipe.report == "full", backbone=recipe.model.backbone)
            log.info("The report is %s", report_path)
    return result


@translate_oom_errors()
def evaluate(
    model: "ModelLike | None" = None,
    data: PathLike | None = None,
    *,
    features: PathLike | None = None,
    rerank: bool = False,
    false_match_rate: float | None = None,
    report: PathLike | None = None,
    people: bool | None = None,
    device: str = "auto",
    **options: Any,
) -> dict[str, Any]:
    """Evaluate `model` on `data`, or the .npz file `features`. `options` are passed to `load`.

    `report` names an HTML file to write. `people` adds dataset images to it, with the same default as in `report`.
    """
    check_keywords(evaluate, options)
    if (model is None, data is None) != (features is not None,) * 2:
        raise UserError("Pass either --model and --data, or --features.")
    defaults = signature(load).parameters
    model_options = [name for name, value in options.items() if repr(value) != repr(defaults[name].default)]
    if features is not None and (model_options := model_options + ["people"] * (people is not None)):
        raise UserError(f"--{model_options[0]} has no effect with --features. It requires --model and --data.")
    configure_logging()
    from reid_dist.distributed.context import init_distributed
    from reid_dist.reporting.evaluation import ReportRequest, evaluate_features, evaluate_model
    from reid_dist.retrieval.scores import EvaluationOptions

    score_options = EvaluationOptions(rerank, false_match_rate)
    inputs = [Path(path).expanduser() for path in (model, data, features) if isinstance(path, str | os.PathLike)]
    request = ReportRequest(validate_output_path(report, ".html"), inputs, people) if report else None
    with init_distributed(device) as context:
        if features is not None:
            return evaluate_features(features, context, score_options, request)
        assert model is not None and data is not None
        with context.propagate_errors():
            embedder = load(model, device=device, **options)
        return evaluate_model(embedder, data, context, score_options, request)


@translate_oom_errors()
def load(
    model: "ModelLike",
    *,
    device: str = "auto",
    precision: str = "auto",
    flip: bool = False,
    backbone: str | None = None,
    pixels: str | None = None,
    size: tuple[int, int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    channels: str | None = None,
    **unknown_options: Any,
) -> "Embedder":
    """Load an `Embedder` from a run directory, a .safetensors or .onnx file, or a third-party checkpoint.

    For a model with a custom backbone, `backbone` names its module:function again. A third-party ONNX model requires
    `pixels` (imagenet, 0-1 or 0-255), or `mean` and `std` in RGB order. It also accepts `channels="BGR"` and `size`.
    For a torchreid, boxmot or fast-reid checkpoint, `size` replaces that library's default input size.
    """
    check_keywords(load, unknown_options)
    from reid_dist.distributed.hardware import select_device
    from reid_dist.inference.embedder import Embedder
    from reid_dist.inference.onnx_embedder import OnnxEmbedder

    onnx_options = pixels, size, mean, std, channels
    has_onnx_options = any(option is not None for option in onnx_options)
    if isinstance(model, Embedder):
        if has_onnx_options or (precision, flip, backbone) != ("auto", False, None):
            raise UserError("model is already loaded. Pass precision, flip, backbone and ONNX options when loading it.")
        return model
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"model must be a path or the result of reid_dist.load, not {type(model).__name__}.")
    path = Path(model).expanduser()
    torch_device = select_device(device)
    if path.suffix.lower() == ".onnx":
        return OnnxEmbedder(path, torch_device, flip, *onnx_options)
    if any(option is not None for option in (pixels, mean, std, channels)):
        raise UserError(f"--pixels, --mean, --std and --channels apply only to ONNX files, not to {path}.")
    from reid_dist.models.model_file import load_model  # deferred: ONNX models do not require timm

    return Embedder(load_model(path, backbone, size), torch_device, precision, flip)


@translate_oom_errors()
def embed(
    model: "ModelLike",
    images: PathLike,
    out: PathLike,
    *,
    skip_unreadable: bool = False,
    device: str = "auto",
    **options: Any,
) -> dict[str, Any]:
    """Save the features of the directory `images` to the .npz file `out`. `options` are passed to `load`."""
    check_keywords(embed, options)
    configure_logging()
    from reid_dist.distributed.context import init_distributed
    from reid_dist.inference.gallery import Gallery, check_not_enrolled

    with init_distributed(device) as context:
        with context.propagate_errors():
            path = validate_output_path(out, ".npz")
            gallery = Gallery(load(model, device=device, **options))
            check_not_enrolled(path)
        skipped = gallery.add_folder(images, skip_unreadable, context)
        if context.is_main_process:
            check_not_enrolled(path)  # another process may have written it during embedding
            gallery.save(path)
    return {"out": str(path), "images": len(gallery), "dimensions": gallery.model.dimensions, "skipped": skipped}


@translate_oom_errors()
def search(
    model: "ModelLike",
    query: "ImageLike",
    gallery: "PathLike | Gallery | np.ndarray",
    *,
    top: int = 10,
    threshold: float | None = None,
    skip_unreadable: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Return the `top` entries of `gallery` that are most similar to `query`.

    `gallery` is a directory, a file from `embed`, a `Gallery` or a feature array. `options` are passed to `load`.
    """
    check_keywords(search, options)
    configure_logging()
    from reid_dist.inference.fingerprints import is_same_model
    from reid_dist.inference.gallery import Gallery

    index = Gallery(embedder := load(model, **options))
    features = embedder.embed([query])
    index.search_features(features, top=top, threshold=threshold)  # validate the arguments before embedding `gallery`
    if isinstance(gallery, Gallery):
        if not is_same_model((index := gallery).model.fingerprint, embedder.fingerprint):
            raise UserError("gallery was embedded by another model. Pass gallery.model as model.")
    elif not isinstance(gallery, str | os.PathLike):
        index.add_features(gallery)
    elif Path(gallery).expanduser().is_dir():
        index.add_folder(gallery, skip_unreadable)
    else:
        index = Gallery.load(gallery, embedder)
    return index.search_features(features, top=top, threshold=threshold)[0]


@translate_oom_errors()
def export(
    model: PathLike,
    out: PathLike,
    *,
    input: str | None = None,
    pixels: str | None = None,
    flip: bool = False,
    backbone: str | None = None,
    size: tuple[int, int] | None = None,
) -> dict[str, Any]:
    """Write an ONNX model to `out` that computes the same features as `embed`.

    It takes RGB uint8 images (N, height, width, 3) or, with `input="nchw"`, ImageNet-normalized floats (N, 3, H, W).
    With `pixels="unit"` it takes (N, 3, H, W) floats from 0 to 1, as Ultralytics requires.
    """
    configure_logging()
    from reid_dist.inference.onnx_export import export_onnx, resolve_input_format
    from reid_dist.models.model_file import load_model

    input, pixels = resolve_input_format(input, pixels)
    trained_model = load_model(model, backbone, size)
    cosine = export_onnx(trained_model, path := validate_output_path(out, ".onnx"), flip, input, pixels)
    return {"out": str(path), "input": input, "pixels": pixels, "size": list(trained_model.size), "cosine": cosine}


@translate_oom_errors()
def report(
    runs: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    people: bool | None = None,
    backbone: str | None = None,
) -> str:
    """Write a run's report.html, or comparison.html for several runs, and return its path.

    `people` includes dataset images. The default is true unless the run's recipe sets `report: no_people`.
    """
    configure_logging()
    from reid_dist.reporting.runs import write_report
    from reid_dist.storage.run_layout import REPORT

    run_paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    directories = [Path(run).expanduser().resolve() for run in run_paths]
    if missing := [directory for directory in directories if not directory.is_dir()]:
        raise UserError(f"The run directory {missing[0]} does not exist.")
    default_path = directories[0] / REPORT if len(directories) == 1 else "comparison.html"
    path = validate_output_path(out or default_path, ".html")
    write_report(directories, path, people, backbone)
    return str(path)


@translate_oom_errors()
def inspect(data: PathLike, *, task: str = "reid", seed: int = 0) -> dict[str, Any]:
    """Return the split counts that training would use for `data`, with parsing `notes` and `problems`."""
    configure_logging()
    from reid_dist.data.datasets.inspection import inspect_data
    from reid_dist.data.datasets.splits import Splitter

    return inspect_data(data, Splitter(task, seed=seed))


@translate_oom_errors()
def manifest(
    folder: PathLike,
    out: PathLike,
    *,
    pattern: str | Sequence[str] = (),
    crops: PathLike | None = None,
    min_visibility: float = 0.3,
    separate_identities: bool = False,
    classes: Sequence[str | int] = (),
    tracks: PathLike | None = None,
    crops_per_track: int | None = None,
    first_frame: int | None = None,
    vid_stride: int | None = None,
) -> dict[str, Any]:
    """Write a CSV manifest of the images in `folder`, labelled by `pattern`, or of MOT sequences cropped to `crops`.

    With `tracks`, a tracker's output, `folder` is a video, a frame directory or a directory of either. Each track gets
    up to `crops_per_track` crops (default: 8). `first_frame` is the number of the first frame in `tracks` (default:
    0 if it occurs, otherwise 1), and `vid_stride` is the tracker's option of that name.
    """
    configure_logging()
    from reid_dist.data.datasets.manifest_command import create_manifest, create_track_manifest
    from reid_dist.data.tracks.camera_crops import CropOptions

    root, path = (Path(argument).expanduser().absolute() for argument in (folder, out))
    crop_directory = Path(crops).expanduser().absolute() if crops else None
    patterns = [pattern] if isinstance(pattern, str) else pattern
    classes = [classes] if isinstance(classes, str) else classes
    if not 0 <= min_visibility <= 1:
        raise UserError(f"--min-visibility must be between 0 and 1, not {min_visibility}.")
    track_options = {"crops_per_track": crops_per_track, "first_frame": first_frame, "vid_stride": vid_stride}
    given_options = {name: value for name, value in track_options.items() if value is not None}
    if tracks is None:
        if given_options:
            raise UserError(f"--{min(given_options).replace('_', '-')} requires --tracks.")
        return create_manifest(root, path, patterns, crop_directory, min_visibility, separate_identities, classes)
    if not crop_directory or patterns or separate_identities:
        raise UserError("--tracks requires --crops, and accepts neither --pattern nor --separate-identities.")
    options = CropOptions(classes, min_visibility, **given_options)
    return create_track_manifest(root, Path(tracks).expanduser().absolute(), path, crop_directory, options)


@translate_oom_errors()
def sweep(config: PathLike, **settings: Any) -> dict[str, Any]:
    """Search hyperparameters with Ray Tune, or resume the search. Return the best trial, or a table of rows.

    `config` is a built-in search space's name or a YAML file. `settings` are recipe keys, as for `train`, and the
    sweep-specific keys, such as `trials` and `gpus_per_trial`. `address` names a Ray cluster to run on.
    """
    from reid_dist.sweeping.space import load_sweep

    address = settings.pop("address", None)
    definition = load_sweep(config, _expand_data_root(settings))
    for module in "ray", "optuna", "rich":
        require_extra(module, "ray", "sweep")
    configure_logging()
    from reid_dist.sweeping.driver import run_sweep

    return run_sweep(definition, address)


def doctor(fetch: PathLike | None = None, *, timeout: float = 60.0) -> dict[str, Any]:
    """Check the GPUs, the extras and the ranks' connection. Download the weights of the recipe `fetch`, if set."""
    from reid_dist.diagnostics import run_diagnostics

    return run_diagnostics(fetch, timeout)


def demo(out: PathLike = "runs/demo") -> dict[str, Any]:
    """Generate a small synthetic dataset and train on it. Return the scores `before` and `after`."""
    configure_logging()
    from reid_dist.training.demo import prepare_demo

    settings, initial_scores = prepare_demo(Path(out).expanduser())
    return {"before": initial_scores, "after": train("demo", **settings)}


def check_keywords(function: Callable[..., Any], options: Mapping[str, Any]) -> None:
    """Raise UserError for a key of `options` that is not a keyword-only parameter of `function` or of `load`."""
    parameters = signature(function).parameters | signature(load).parameters
    keywords = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    if unknown := [name for name in options if name not in keywords]:
        suggestions = [match for name in unknown for match in get_close_matches(name, keywords, 1)]
        hint = f" Did you mean {suggestions[0]!r}?" if suggestions else ""
        problem = f"Unknown keyword {', '.join(map(repr, unknown))} for {function.__name__}."
        raise UserError(f"{problem}{hint} Valid keywords: {', '.join(keywords)}.")


def _expand_data_root(settings: dict[str, Any]) -> dict[str, Any]:
    if "data" in settings and not isinstance(settings["data"], Mapping):
        return settings | {"data": {"root": settings["data"]}}
    return settings
