"""Implements `evaluate`: scores a model or saved features, and optionally writes the HTML report."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reid_dist.config.recipes import load_recipe
from reid_dist.data.datasets.checks import Splits
from reid_dist.distributed.context import DistributedContext
from reid_dist.errors import UserError
from reid_dist.retrieval.examples import describe_retrieval
from reid_dist.retrieval.features import read_features
from reid_dist.retrieval.scores import EvaluationOptions, rank_gallery
from reid_dist.retrieval.summary import Result
from reid_dist.storage import run_layout
from reid_dist.storage.ownership import is_generated_file
from reid_dist.storage.training_history import UNKNOWN_HISTORY, TrainingHistory

if TYPE_CHECKING:
    from reid_dist.inference.embedder import Embedder


@dataclass(frozen=True)
class ReportRequest:
    """Specifies the evaluation report to write."""

    path: Path
    inputs: list[Path]
    """Lists the model, dataset and features arguments that were given as paths."""
    include_images: bool | None
    """Enables dataset images in the report. If None, the `report` setting of the model's run applies."""


def evaluate_features(
    file: str | os.PathLike[str], context: DistributedContext, options: EvaluationOptions, request: ReportRequest | None
) -> dict[str, Any]:
    query, gallery = read_features(file)
    ranking = rank_gallery(query, gallery, context, options, count_pairs=bool(request))
    if request and context.is_main_process:
        _write_report(request, ranking.scores, describe_retrieval(query, gallery, ranking, {}, context), options.rerank)
    return ranking.scores


def evaluate_model(
    embedder: "Embedder",
    data: str | os.PathLike[str],
    context: DistributedContext,
    options: EvaluationOptions,
    request: ReportRequest | None,
) -> dict[str, Any]:
    """Return the scores of `embedder` on the images of `data` that it was not trained on."""
    from reid_dist.inference.evaluation import embed_splits, read_test_splits, score_model

    with context.propagate_errors():
        history = _get_history(embedder)
        splits = read_test_splits(data, embedder, history)
        # Without splits there are no examples, so the report has no images or file names.
        example_splits: Splits = splits if request and _should_include_images(request, embedder) else {}
    if "test" in splits:
        if request:
            raise UserError("--report requires a re-identification model, but this is a classifier. Omit --report.")
        return score_model(embedder, splits, context, options) | history.get_metadata()
    options.check_measurable(splits["query"], splits["gallery"])  # fail before the slow embedding step
    query, gallery = embed_splits(embedder, splits, context)
    ranking = rank_gallery(query, gallery, context, options, count_pairs=bool(request))
    scores = ranking.scores | history.get_metadata()
    if request and context.is_main_process:
        retrieval = describe_retrieval(query, gallery, ranking, example_splits, context)
        _write_report(request, scores, retrieval, options.rerank, embedder.size)
    return scores


def _get_model_path(embedder: "Embedder") -> Path | None:
    """Return the path of the model's .safetensors file, or None for an ONNX model."""
    from reid_dist.inference.onnx_embedder import OnnxEmbedder

    return None if isinstance(embedder, OnnxEmbedder) else embedder.model.path


def _get_history(embedder: "Embedder") -> TrainingHistory:
    if path := _get_model_path(embedder):
        from reid_dist.training.finetuning import complete_history

        return complete_history(embedder.model.history, path)
    return UNKNOWN_HISTORY if embedder.train_image_hashes is None else TrainingHistory(embedder.train_image_hashes)


def _should_include_images(request: ReportRequest, embedder: "Embedder") -> bool:
    """Return `request.include_images` or, if it is None, False only for a model in a run with `report: no_people`."""
    if request.include_images is not None:
        return request.include_images
    path = _get_model_path(embedder) or request.inputs[0]
    directories = {run_layout.get_run_directory(path), run_layout.get_run_directory(path.resolve())}
    run_directories = [directory for directory in directories if is_generated_file(directory / run_layout.DEFINITION)]
    return all(load_recipe(directory / run_layout.RECIPE).report != "no_people" for directory in run_directories)


def _write_report(
    request: ReportRequest, scores: Result, retrieval: Result, reranked: bool, image_size: tuple[int, int] = (0, 0)
) -> None:
    from reid_dist.reporting.retrieval import write_evaluation_report  # imports matplotlib

    name = " on ".join(path.resolve().name for path in request.inputs)
    write_evaluation_report(request.path, name, scores, retrieval, image_size, reranked)
