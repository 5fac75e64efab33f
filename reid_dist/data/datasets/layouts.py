"""Detects and reads a dataset's layout. Directories are treated as identities only if no heuristic conflicts."""

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Literal

from reid_dist.data.datasets import patterns
from reid_dist.data.datasets.dataset_index import (
    LABEL_FREE_HINT,
    NO_IDENTITY,
    UNSPLIT,
    DatasetIndex,
    convert_labels_to_text,
    create_image_set,
)
from reid_dist.data.datasets.directories import (
    describe_skipped_files,
    list_images,
    list_images_recursively,
    list_relative_images,
    list_subdirectories,
)
from reid_dist.data.datasets.layout_heuristics import CAMERA, find_layout_conflict, matches_majority
from reid_dist.data.datasets.manifest import read_manifest
from reid_dist.data.datasets.mot import find_sequences
from reid_dist.data.datasets.patterns import SPLIT_NAMES, parse_identity_from_name
from reid_dist.data.datasets.suggestions import suggest_patterns
from reid_dist.errors import UserError, format_item_list

MARKET_DIRECTORIES = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
_VERI_DIRECTORIES = {"train": "image_train", "query": "image_query", "gallery": "image_test"}
# Path patterns of each layout, relative to the split directory if there is one.
BY_NAME, BY_DIRECTORY = "Market-1501", "folder per identity"
LAYOUTS = {
    BY_NAME: [f"**/{name}" for name in patterns.LABELLED_NAMES],
    BY_DIRECTORY: ["{identity}/**/" + name.replace("{identity:d}", "{:d}") for name in (*patterns.LABELLED_NAMES, "*")],
}
_MAX_DATASETS = 50  # a directory with more subdirectories contains identities, not datasets


TrainLabels = Literal["given", "unused", "clustered"]
"""Selects which training directories are read without identities, if their file names have none: no directory
(given), a flat train split (unused, as in evaluation), or every directory (clustered)."""


def read_dataset_index(
    data: str | os.PathLike[str], task: str = "reid", train_labels: TrainLabels = "given"
) -> DatasetIndex:
    """Index `data`, which is a manifest, a dataset directory or a parent of one dataset, without opening images."""
    root = Path(data).expanduser().absolute()
    try:
        if root.is_file():
            return read_manifest(root, train_labels == "clustered")
        if not root.is_dir():
            raise UserError(f"There is no directory or manifest {root}.")
        if not (roots := _find_dataset_roots(root, depth=2)):
            return _read_unsplit_dataset(root, task, train_labels)
        if len(roots) > 1:
            _check_no_mot_sequences(root)
            raise UserError(f"{root} contains several datasets. Pass one:{format_item_list(list(map(str, roots)))}")
        if (roots[0] / "list_train.txt").is_file():
            return _read_msmt17(roots[0])
        return _read_directories(roots[0], _find_split_directories(roots[0]), task, train_labels)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _find_dataset_roots(directory: Path, depth: int, is_top: bool = True) -> list[Path]:
    """Return the directories that contain splits. A test split alone is a dataset only if `is_top`."""
    splits = _find_split_directories(directory)
    if (directory / "list_train.txt").is_file() or (splits and (is_top or splits.keys() != {"test"})):
        return [directory]
    if depth == 0 or len(children := list_subdirectories(directory)) > _MAX_DATASETS:
        return []
    return [root for child in children for root in _find_dataset_roots(child, depth - 1, is_top and len(children) == 1)]


def _find_split_directories(root: Path) -> dict[str, Path]:
    """Return each split's directory, or {} if other image directories outnumber them.

    In that case a directory name such as `Val` may be an identity label.
    """
    children = {child.name.lower(): child for child in list_subdirectories(root)}
    splits = {split: children[name] for split, name in patterns.select_splits(children.keys() - {UNSPLIT}).items()}
    if not splits or len(splits) > 2 or any("_" in directory.name for directory in splits.values()):
        return splits
    others = [child for child in children.values() if child not in splits.values()][:_MAX_DATASETS]
    return splits if sum(bool(list_images_recursively(other, [])) for other in others) <= len(splits) else {}


def _read_unsplit_dataset(root: Path, task: str, train_labels: TrainLabels) -> DatasetIndex:
    # Skip the single-child parent directories that archive extraction creates.
    while len(paths := list_subdirectories(root)) == 1 and list_subdirectories(paths[0]) and not list_images(root):
        root = paths[0]
    return _read_directories(root, {UNSPLIT: root}, task, train_labels)


def _read_directories(root: Path, directories: dict[str, Path], task: str, train_labels: TrainLabels) -> DatasetIndex:
    skipped: list[str] = []
    files = {split: list_relative_images(directory, skipped) for split, directory in directories.items()}
    if not any(files.values()):
        raise UserError(
            f"{root} has no supported layout: it contains no images. Pass a directory with a subdirectory of images "
            "for each identity, a CSV file with the columns path and identity, or a dataset in the Market-1501 layout."
        )
    is_unsplit = UNSPLIT in directories
    unlabelled = {}
    if _is_unlabelled(files.get(name := UNSPLIT if is_unsplit else "train", []), is_unsplit, train_labels):
        _check_no_mot_sequences(root)
        paths = [f"{directories[name]}/{file}" for file in files.pop(name)]
        unlabelled[name] = create_image_set(paths, [NO_IDENTITY] * len(paths))
        if not files:
            return DatasetIndex(root, "unlabelled directory", unlabelled, notes=tuple(describe_skipped_files(skipped)))
    prefixes = {split: "" if is_unsplit else f"{directory.name}/" for split, directory in directories.items()}
    all_files = [prefixes[split] + file for split in files for file in files[split]]
    layout = BY_NAME if _is_labelled_by_name(files, directories) else BY_DIRECTORY
    if "query" in directories and "gallery" not in directories:
        _check_no_gallery_candidate(root, directories, LAYOUTS[layout][0] if layout == BY_NAME else "{identity}/**/*")
    if layout == BY_DIRECTORY and task == "reid":
        root_files = [] if is_unsplit else [str(path) for path in root.iterdir() if path.is_file()]
        for split in filter(files.get, files):
            if conflict := find_layout_conflict(files[split], skipped + root_files):
                _check_no_mot_sequences(root)
                hint = suggest_patterns(root, all_files)
                raise UserError(
                    f"The layout of {directories[split]} is ambiguous: {conflict}. {hint}\n{LABEL_FREE_HINT}"
                )

    layout_patterns = [text if is_unsplit else f"{{split}}/{text}" for text in LAYOUTS[layout]]
    result = patterns.apply_patterns(root, all_files, layout_patterns)
    splits = {split: result.splits.get(split, create_image_set([], [])) for split in directories} | unlabelled
    notes = describe_skipped_files(result.unmatched, "are outside the identity directories")
    notes += describe_skipped_files(skipped) + [note for note in result.notes if "junk" not in note]
    if layout == BY_DIRECTORY:
        for split, images in splits.items():
            splits[split] = replace(images, cameras=convert_labels_to_text(images.cameras))
        if not is_unsplit:
            notes += [f"The directory {path} is not used." for path in _list_unused_directories(root, directories)]
    actual_names = {directory.name for directory in directories.values()}
    conventions = MARKET_DIRECTORIES, _VERI_DIRECTORIES
    names = next((names for names in conventions if {names["train"], names["gallery"]} & actual_names), {})
    sources = {split: f"directory {directories.get(split, root / names.get(split, split))}" for split in SPLIT_NAMES}
    return DatasetIndex(root, "VeRi-776" if names is _VERI_DIRECTORIES else layout, splits, sources, tuple(notes))


def _is_unlabelled(files: list[str], is_unsplit: bool, train_labels: TrainLabels) -> bool:
    if train_labels == "given" or all(parse_identity_from_name(file.rpartition("/")[2]) for file in files):
        return False
    return train_labels == "clustered" or not (is_unsplit or any("/" in file for file in files))


def _list_unused_directories(root: Path, directories: dict[str, Path]) -> list[Path]:
    return sorted(set(list_subdirectories(root)) - set(directories.values()))


def _is_labelled_by_name(files: dict[str, list[str]], directories: dict[str, Path]) -> bool:
    """Return whether file names, not directories, encode the labels. Raise `UserError` if only a majority does."""
    paths = [(split, file) for split in files for file in files[split]]
    unlabelled = [(split, file) for split, file in paths if not parse_identity_from_name(file.rpartition("/")[2])]
    if 2 * len(unlabelled) > len(paths):
        return False
    nested = [[file for file in split_files if "/" in file] for split_files in files.values()]
    flat_count = len(paths) - sum(map(len, nested))
    is_by_camera = matches_majority(CAMERA, {file.partition("/")[0] for group in nested for file in group})
    is_consistent = flat_count > 0 and not any(find_layout_conflict(group, []) for group in nested if group)
    if not (2 * flat_count >= len(paths) or is_by_camera or (is_consistent and not unlabelled)):
        return False
    if unlabelled:
        item_list = format_item_list([str(directories[split] / file) for split, file in unlabelled])
        raise UserError(f"These file names do not start with an identity and camera, like 0002_c1:{item_list}")
    return True


def _check_no_gallery_candidate(root: Path, directories: dict[str, Path], pattern: str) -> None:
    """Raise `UserError` if an unused image directory may be the gallery, such as CVAT's bounding_box_default."""
    for directory in _list_unused_directories(root, directories):
        if list_images_recursively(directory, []):
            splits = (directories | {"gallery": directory}).items()
            options = " ".join(f"--pattern {shlex.quote(f'{split}={path.name}/{pattern}')}" for split, path in splits)
            raise UserError(
                f"{root} has queries, but no directory named like a gallery. If {directory.name} is the gallery, write "
                f"a manifest and pass that file instead:\n"
                f"  reid-dist manifest {shlex.quote(str(root))} {options} --out data.csv"
            )


def _check_no_mot_sequences(root: Path) -> None:
    if sequences := find_sequences(root):
        raise UserError(
            f"{root} contains uncropped frames, in MOT sequences such as {sequences[0].name}. Crop their boxes into a "
            f"directory, and pass the manifest instead:\n"
            f"  reid-dist manifest {shlex.quote(str(root))} --crops crops --out data.csv"
        )


def _read_msmt17(root: Path) -> DatasetIndex:
    train, test = ("mask_train_v2", "mask_test_v2") if (root / "mask_train_v2").is_dir() else ("train", "test")
    splits = {}
    for split, directory in {"train": train, "query": test, "gallery": test}.items():
        file = root / f"list_{split}.txt"
        paths, identities, cameras = [], [], []
        for line_number, line in enumerate(file.read_text("utf-8-sig", "replace").splitlines(), 1):
            if match := re.fullmatch(r"(\S*/\d+_\d+_(\d+)_\S+)\s+(\d+)", line.strip()):
                paths.append(f"{root}/{directory}/{match[1]}")
                identities.append(f"{directory}/{int(match[3])}")  # training and test identities both start at 0
                cameras.append(int(match[2]))
            elif line.strip():
                raise UserError(f"{file}, line {line_number}: expected an MSMT17 image and its identity, not '{line}'.")
        splits[split] = create_image_set(paths, identities, cameras)
    return DatasetIndex(root, "MSMT17", splits, {split: f"{root}/list_{split}.txt" for split in splits})
