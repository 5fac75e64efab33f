"""Defines the files of a run directory, which belongs to one recipe and dataset and to one job at a time."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from reid_dist.config.migrations import migrate_definition
from reid_dist.config.recipes import apply_overrides, dump_recipe, get_result_affecting_settings, make_paths_absolute
from reid_dist.config.schema import Recipe
from reid_dist.errors import UserError
from reid_dist.storage import metrics_log, ownership
from reid_dist.storage.files import read_json, write_json, write_text
from reid_dist.storage.locks import acquire_lock

RECIPE = "config.yaml"
DEFINITION = "run.json"
RESULT = "result.json"
CHECKPOINTS = "checkpoints"
REPORT = "report.html"
RETRIEVAL = "retrieval.json"
SPLIT = "split.csv"
GABOR_START = "gabor_start.safetensors"
MODEL = "model.safetensors"
BEST = "best.safetensors"
TRACE = "trace.json"
INHERITED = "inherited.safetensors"
CLUSTERS = "clusters.json"
START_SCORES = "start_scores.json"
_LABEL_FREE_OUTPUTS = (CLUSTERS, START_SCORES)
_OUTPUTS = (RECIPE, RESULT, CHECKPOINTS, REPORT, RETRIEVAL, SPLIT, GABOR_START, TRACE, INHERITED, MODEL, BEST)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. The lock is also released if the process is killed."""
    ownership.check_overwrite_allowed(directory / ".lock")  # locking would truncate the file
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(acquire_lock(directory / ".lock", timeout=2))
        except TimeoutError:
            raise UserError(f"Another job is writing to {directory}. Stop it, or choose another --out.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {directory}: {error.strerror}.") from error
        for stale_path in directory.glob(f".?*{ownership.TEMPORARY_SUFFIX}"):  # left by a killed writer
            ownership.remove_generated_files(stale_path)
        yield


def has_started(directory: Path) -> bool:
    """Return whether the run in `directory` has a logged step, a checkpoint or a model."""
    if not ownership.is_generated_file(directory / DEFINITION):
        return False
    has_checkpoint = any(directory.glob(f"{CHECKPOINTS}/step-*"))
    return has_checkpoint or (directory / MODEL).exists() or bool(metrics_log.read_metrics(directory))


def check_run_directory(directory: Path, is_clustered: bool = False) -> None:
    """Raise `UserError` if a run in `directory` would replace a user's file."""
    outputs = (*_OUTPUTS, metrics_log.FILE_NAME, *_LABEL_FREE_OUTPUTS * is_clustered)
    ownership.check_output_directory(directory, "run", DEFINITION, outputs)


def list_checkpoints(directory: Path) -> dict[int, Path]:
    """Return the checkpoint paths of the run in `directory` by step, in ascending order."""
    paths = sorted((directory / CHECKPOINTS).glob(f"step-{'[0-9]' * 9}.safetensors"))
    return {int(path.stem.removeprefix("step-")): path for path in paths}


def get_run_directory(model_path: Path) -> Path:
    """Return the directory of the model file or checkpoint `model_path`, or the parent of checkpoints/."""
    directory = model_path.absolute().parent
    return directory.parent if directory.name == CHECKPOINTS else directory


def resolve_output_directory(recipe: Recipe, config_path: Path) -> Recipe:
    """Set `out` to the run directory that holds `config_path`, so that it resumes from any working directory."""
    run_directory = config_path.absolute().parent.resolve()
    if config_path.name != RECIPE or not (run_directory / DEFINITION).is_file():
        return recipe
    stored = Path(recipe.out or "").expanduser()
    if stored.resolve() != run_directory and (stored.is_absolute() or stored.name not in ("", run_directory.name)):
        raise UserError(
            f"{config_path} belongs to the run in {run_directory}, but has out={recipe.out}. "
            f"To resume that run, pass --out {run_directory}. To start a new one, pass another --out."
        )
    return apply_overrides(recipe, {"out": str(run_directory)})


def record_start(directory: Path, recipe: Recipe, definition: Mapping[str, Any]) -> None:
    write_json(directory / DEFINITION, definition)
    write_recipe(directory / RECIPE, recipe)


def write_recipe(path: Path, recipe: Recipe) -> None:
    """Write `recipe` to `path` with absolute data paths, so that it loads from any working directory."""
    write_text(path, dump_recipe(make_paths_absolute(recipe)))


def read_definition(path: Path) -> dict[str, Any]:
    """Read run.json or sweep.json. A missing key gets its default, which reproduces the earlier behavior."""
    return get_result_affecting_settings(Recipe()) | migrate_definition(read_json(path))
