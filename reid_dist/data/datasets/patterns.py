"""Compiles and applies path patterns, which extract the identity, camera and split from a file path."""

import functools
import os
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from reid_dist.data.datasets.dataset_index import JUNK, NO_CAMERA, UNSPLIT, ImageSet, create_image_set
from reid_dist.data.datasets.directories import describe_skipped_files
from reid_dist.errors import UserError

# Directory names of each split, in descending priority.
SPLIT_NAMES = {
    "train": ("train", "training", "bounding_box_train", "image_train", "bbox_train"),
    "query": ("query", "image_query", "probe"),
    "gallery": ("gallery", "bounding_box_test", "image_test"),
    "test": ("test", "testing", "bbox_test", "val", "valid", "validation"),
}
SPLIT_BY_NAME = {name: split for split, names in SPLIT_NAMES.items() for name in names}
# File names that encode labels: Market-1501's (also DukeMTMC-reID's, CUHK03-NP's and VeRi-776's), LTCC's and MARS's.
LABELLED_NAMES = ("{identity:d}_c{camera:d}*", "{identity:d}_{:d}_c{camera:d}_*", "{identity:d}c{camera:d}t{:d}f*")
_TOKEN = re.compile(r"(\*\*/|\*+|\{[^{}/]*\})")
_MAX_WILDCARDS = 6  # per path component, because matching time is exponential in the wildcard count


@dataclass(frozen=True)
class Pattern:
    """Stores a compiled path pattern. The values of a repeated field are joined with '/'."""

    regex: re.Pattern[str]
    fields: tuple[tuple[str, bool], ...]
    """Contains (field name, is numeric) for each regex group."""
    split: str
    """Names the split of every match if the pattern has a prefix such as `query=`, and is empty otherwise."""
    has_identity_in_file_name: bool


@dataclass(frozen=True)
class PatternMatchResult:
    """Stores the labelled splits, unmatched paths and notes from `apply_patterns`."""

    splits: dict[str, ImageSet]
    unmatched: list[str]
    notes: list[str]


@functools.cache
def compile_pattern(text: str) -> Pattern:
    """Compile `text` into a case-insensitive regex. Raise `UserError` if the pattern is invalid.

    `*` matches within a path component, `**/` any directories, `{field}` text, and `{field:d}` or `{:d}` an integer.
    """
    prefix = re.match(rf"({'|'.join(SPLIT_NAMES)})=", text)
    path = text[prefix.end() if prefix else 0 :].replace("\\", "/").removeprefix("./")
    if path.startswith(("/", "../")):
        raise UserError(f"The pattern '{text}' must be relative to the dataset directory, and inside it.")
    if any(len(_TOKEN.findall(name)) > _MAX_WILDCARDS for name in path.split("/")) or path.count("**/") > 2:
        raise UserError(f"The pattern '{text}' has more than {_MAX_WILDCARDS} wildcards in one name, or over two '**'.")
    parts = [part for part in _TOKEN.split(path) if part]
    fields = []
    regex = ""
    for part, next_part in zip(parts, [*parts[1:], ""], strict=True):
        if part.startswith("*"):
            regex += "(?:[^/]+/)*" if part == "**/" else "[^/]*"
        elif part == "{:d}":
            regex += r"(?:0*-)?\d++"
        elif field := re.fullmatch(r"\{(identity|camera|split)(:d)?\}", part):
            fields.append((field[1], bool(field[2])))
            # A field that is directly followed by a wildcard ends at a boundary between digits and letters.
            text_regex = r"(-?\d++|[^\W\d_]++)" if _TOKEN.fullmatch(next_part) else "([^/]+?)"
            names = "|".join(sorted(SPLIT_BY_NAME, key=len, reverse=True))
            regex += f"({names})" if field[1] == "split" else r"((?:0*-)?\d{1,18}+)(?!\d)" if field[2] else text_regex
        elif "{" in part or "}" in part:
            raise UserError(
                f"The pattern '{text}' has the invalid field '{part}'. Use {{identity}}, {{camera}}, {{split}}."
            )
        else:
            regex += re.escape(part)
    if not any(name == "identity" for name, _ in fields):
        raise UserError(f"The pattern '{text}' requires {{identity}}, as in '{{identity}}/*.jpg'.")
    in_name = "{identity" in path.rpartition("/")[2]
    return Pattern(re.compile(regex, re.IGNORECASE | re.DOTALL), tuple(fields), prefix[1] if prefix else "", in_name)


def parse_identity_from_name(name: str) -> str | None:
    """Return the identity in the file name `name`, or None if it matches no pattern in `LABELLED_NAMES`."""
    for text in LABELLED_NAMES:
        if match := compile_pattern(text).regex.fullmatch(name):
            return match[1].lstrip("0") or "0"
    return None


def apply_patterns(root: Path, files: Iterable[str], texts: Sequence[str]) -> PatternMatchResult:
    """Label each of `files`, which are relative to `root`, by the first pattern in `texts` that matches it."""
    patterns = [compile_pattern(text) for text in texts]
    prefix = os.path.join(root, "")  # noqa: PTH118
    rows: dict[str, list[tuple[str, Any, Any]]] = defaultdict(list)
    label_caches: list[dict[tuple[str, ...], tuple[Any, Any, str]]] = [{} for _ in patterns]
    unmatched = []
    junk_count = 0
    for file in files:
        for pattern, cache in zip(patterns, label_caches, strict=True):
            if match := pattern.regex.fullmatch(file):
                if (groups := match.groups()) not in cache:
                    cache[groups] = _parse_labels(pattern, groups)
                identity, camera, split = cache[groups]
                if identity in (JUNK, "-1", "00-1") and (camera != NO_CAMERA or pattern.has_identity_in_file_name):
                    junk_count += 1
                else:
                    rows[split].append((prefix + file, identity, camera))
                break
        else:
            unmatched.append(prefix + file)
    if UNSPLIT in rows and len(rows) > 1:
        raise UserError(f"Only some patterns in {list(texts)} set a split. Add {{split}} or a prefix such as train=.")
    selected = select_splits(rows)
    unused = [path for name in rows if name not in selected.values() for path, _, _ in rows[name]]
    notes = describe_skipped_files(unused, "are in an unused split")
    notes += [f"Identity -1 is junk, and is skipped ({junk_count:,} images)."] if junk_count else []
    splits = _create_image_sets({split: rows[name] for split, name in selected.items()})
    if "query" not in splits and any(pattern.has_identity_in_file_name for pattern in patterns):
        splits = {split: _drop_distractors(images, notes) for split, images in splits.items()}
    return PatternMatchResult(splits, unmatched, notes)


def select_splits(names: Iterable[str]) -> dict[str, str]:
    """Map each split to one of the lowercase directory `names`. If `query` is present, `test` is the gallery."""
    present = set(names)
    selected = {split: name for split, aliases in SPLIT_NAMES.items() for name in aliases[::-1] if name in present}
    if "test" in selected and "query" in selected:
        selected.setdefault("gallery", selected.pop("test"))
    return {UNSPLIT: UNSPLIT} if UNSPLIT in present else selected


def _parse_labels(pattern: Pattern, groups: tuple[str, ...]) -> tuple[Any, Any, str]:
    values: dict[str, list[Any]] = {"identity": [], "camera": [], "split": [pattern.split or UNSPLIT]}
    for (name, is_number), text in zip(pattern.fields, groups, strict=True):
        values[name].append(int(re.sub("^0*-", "-", text)) if is_number else unicodedata.normalize("NFC", text))
    identity, camera = (
        parts[0] if len(parts) == 1 else sys.intern("/".join(map(str, parts)))
        for parts in (values["identity"], values["camera"])
    )
    return identity, camera, pattern.split or values["split"][-1].lower()


def _create_image_sets(rows: dict[str, list[tuple[str, Any, Any]]]) -> dict[str, ImageSet]:
    """Convert (path, identity, camera) `rows` to image sets. A label column with mixed types becomes strings."""
    tables = {split: list(zip(*rows[split], strict=True)) for split in rows}
    for index in 1, 2:
        if len({type(label) for columns in tables.values() for label in set(columns[index])}) > 1:
            for columns in tables.values():
                columns[index] = tuple(map(str, columns[index]))
    return {split: create_image_set(*columns) for split, columns in tables.items()}


def _drop_distractors(images: ImageSet, notes: list[str]) -> ImageSet:
    """Drop identity 0, Market-1501's label for false detections, if it has at least 10 times the median image count."""
    counts = Counter(images.identities.tolist())
    label = next((label for label in counts if not str(label).strip("0")), None)
    if label is None or counts[label] < 10 * median(counts.values()):
        return images
    notes.append(f"Identity {label} has {counts[label]:,} images, so it is skipped as Market-1501's distractors.")
    return images.select_rows(images.identities != label)
