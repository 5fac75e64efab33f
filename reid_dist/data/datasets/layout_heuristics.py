"""Infers from directory and file names whether the subdirectories of a dataset are identities."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from reid_dist.data.datasets.patterns import SPLIT_BY_NAME, parse_identity_from_name
from reid_dist.storage.ownership import is_generated_file

CAMERA = re.compile(
    r"(?i)(cam|camera|cctv|view|channel)([ _.-]*\d+\w?|[ _-]+\w+)|(c|ch)[_-]?\d{1,3}"
    r"|(?-i:[Cc]am[A-Z])|\w+[ _-]cam(era)?"
)
RECORDING = re.compile(
    r"(?i)(seq|sequence|scen|scene|video|vid|clip|day|session|batch|part|site|take)[ _.-]*\d+|mot\d+-\d+(-[a-z]+)?"
    r"|(19|20)\d\d[_.-]?[01]\d[_.-]?[0-3]\d([ _t-][\d_.-]+)?|.+\.(mp4|avi|mov|mkv)"
)
TRACK = re.compile(r"(?i)(track|tracklet|trk|t)[ _.-]*\d+")
PERSON = re.compile(r"(?i)(person|pid|id|subject|ped|pedestrian|p)[ _-]*\d+")
OBJECT_CLASS = re.compile(r"person|pedestrian|people|car|truck|bus|bicycle|motorcycle")
_IMAGE_TYPE = re.compile(
    r"(?i)images?|imgs?|img1|frames|rgb|ir|thermal|visible|depth|masks?|labels|detected|labeled|gt_bbox"
)
_ANNOTATIONS = re.compile(
    r"(?i).*\.(csv|tsv|json|jsonl|xml|mat|xlsx)|seqinfo\.ini|.*(gt|label|anno|list|train|test).*\.txt"
)


def find_layout_conflict(files: Sequence[str], other_files: Iterable[str]) -> str:
    """Return why the top-level directories of `files` may not be identities, or "" if there is no conflict."""
    paths = [parts for file in files if len(parts := file.split("/")) > 1]
    directories = sorted({parts[0] for parts in paths})
    if 2 * len(paths) <= len(files):
        return "its images are not in a directory for each identity"
    pairs = [(parts[0], identity) for parts in paths if (identity := parse_identity_from_name(parts[-1]))]
    if (conflict := _find_identity_conflict(set(pairs))) or 2 * len(pairs) > len(paths):
        return conflict  # if empty, the file names confirm the directories
    conflict = _find_directory_conflict(directories) or _find_subdirectory_conflict(paths, directories)
    if conflict := conflict or _find_file_name_conflict(paths, directories):
        return conflict
    for path in map(Path, other_files):
        if _ANNOTATIONS.fullmatch(path.name) and not is_generated_file(path):
            return f"{path} may contain its labels (if it is a manifest, pass that file)"
    return ""


def matches_majority(regex: re.Pattern[str], names: Collection[str]) -> bool:
    """Return whether `regex` matches at least half of `names`."""
    return 2 * sum(bool(regex.fullmatch(name)) for name in names) >= len(names) > 0


def extract_name_labels(names: Sequence[str]) -> list[str]:
    """Return each name's prefix before the first underscore if the prefixes vary and repeat like identities, or []."""
    labels = [name.partition("_")[0] for name in names if "_" in name]
    unique = set(labels)
    camera_or_time = re.compile(rf"(?i)c\d+s\d+|\d{{8,}}|{CAMERA.pattern[4:]}|{RECORDING.pattern[4:]}")
    is_plausible = len(labels) == len(names) and len(unique) > 1 and not matches_majority(camera_or_time, unique)
    return labels if is_plausible and len(labels) >= 1.5 * len(unique) else []


def _find_identity_conflict(pairs: set[tuple[str, str]]) -> str:
    """Describe the first of the (directory, file name identity) `pairs` that is not one-to-one, or return ""."""
    identity_by_directory: dict[str, str] = {}
    directory_by_identity: dict[str, str] = {}
    for directory, identity in sorted(pairs):
        if (first_identity := identity_by_directory.setdefault(directory, identity)) != identity:
            return f"the file names in {directory} give several identities, such as {first_identity} and {identity}"
        if (first_directory := directory_by_identity.setdefault(identity, directory)) != directory:
            return f"the file names in both {first_directory} and {directory} give identity {identity}"
    return ""


def _find_directory_conflict(directories: list[str]) -> str:
    for name in directories:
        if name.lower() in SPLIT_BY_NAME and not (name == "Val" and len(directories) > 2):  # Val is also a given name
            return f"{name} is named like a split"
    if classes := list(filter(OBJECT_CLASS.fullmatch, directories)):
        return f"{classes[0]} is named like a detector's object class, which contains many identities"
    for regex, kind in (CAMERA, "cameras"), (RECORDING, "recordings"), (_IMAGE_TYPE, "image types"):
        if matches_majority(regex, directories):
            return f"directories such as {next(filter(regex.fullmatch, directories))} are named like {kind}"
    return ""


def _find_subdirectory_conflict(paths: list[list[str]], directories: list[str]) -> str:
    parents = defaultdict(set)
    for parts in paths:
        if len(parts) > 2:
            parents[parts[1]].add(parts[0])
    if repeated := sorted(name for name in parents if len(parents[name]) > 1):
        return f"the name {repeated[0]} is repeated one level down, in {' and '.join(sorted(parents[repeated[0]])[:2])}"
    is_nested = 2 * len({parts[0] for parts in paths if len(parts) == 2}) < len(directories)
    if is_nested and not matches_majority(RECORDING, parents) and not matches_majority(TRACK, parents):
        return f"the images are nested one level deeper, in directories such as {min(parents)}"
    if matches_majority(PERSON, parents):
        return f"subdirectories such as {min(parents)} are named like identities"
    return ""


def _find_file_name_conflict(paths: list[list[str]], directories: list[str]) -> str:
    names = [parts[-1] for parts in paths]
    person_labels = [match[0] if (match := PERSON.match(name)) else "" for name in names]
    for labels in extract_name_labels(names), person_labels if all(person_labels) else []:
        if len(set(labels)) > len(directories):
            return f"the file names start with more labels, such as {labels[0]}, than there are directories"
    return ""
