"""Suggests path patterns for a directory whose layout is ambiguous."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from reid_dist.data.datasets import layout_heuristics
from reid_dist.data.datasets.label_checks import ImageSets
from reid_dist.data.datasets.layout_heuristics import CAMERA, OBJECT_CLASS, PERSON, RECORDING, TRACK, matches_majority
from reid_dist.data.datasets.patterns import LABELLED_NAMES, SPLIT_BY_NAME, apply_patterns, compile_pattern

_MAX_SHAPES = 6
_MIN_IDENTITY_COUNT = 9  # a level with fewer names may contain cameras or classes

Shape = tuple[str, ...]
"""Has one element per parent directory of a file: the directory name if it is a split, and otherwise ''."""


def suggest_patterns(root: Path, files: Sequence[str]) -> str:
    """Return a hint with up to two `reid-dist manifest` commands for `files`, and the counts that each produces."""
    options = {shape: _rank_patterns(shape, paths) for shape, paths in _group_by_shape(files).items()}
    commands: dict[str, str] = {}  # keyed by their counts, to skip equivalent patterns
    for patterns in _combine_patterns({shape: patterns for shape, patterns in options.items() if patterns}):
        result = apply_patterns(root, files, patterns)
        has_matches = any(len(images) > images.compute_counts()["identities"] for images in result.splits.values())
        if has_matches and len(commands) < 2:
            flags = " ".join(f"--pattern {shlex.quote(pattern)}" for pattern in patterns)
            command = f"reid-dist manifest {shlex.quote(str(root))} {flags} --out data.csv"
            commands.setdefault(_format_counts(result.splits, len(result.unmatched)), command)
    if not commands:
        return "Specify the label positions with 'reid-dist manifest --pattern', or list the labels in a CSV file."
    entries = "".join(f"\n  {command}\n    {counts}" for counts, command in commands.items())
    return f"Write a manifest with the correct pattern, and pass that file instead:{entries}"


def _group_by_shape(files: Sequence[str]) -> dict[Shape, list[list[str]]]:
    """Group the path components of `files` by `Shape`, omitting the splits that would not be used."""
    paths = [file.split("/") for file in files]
    directories = {tuple(parts[:-1]) for parts in paths}
    children = defaultdict(list)
    for node in {directory[: level + 1] for directory in directories for level in range(len(directory))}:
        children[node[:-1]].append(node[-1].lower() in SPLIT_BY_NAME)
    # A name such as Val is a split only if at least half of the names in its parent directory are splits.
    split_parents = {parent for parent, is_split in children.items() if 2 * sum(is_split) >= len(is_split)}
    shapes = {}
    for directory in directories:
        mask = [directory[:i] in split_parents and name.lower() in SPLIT_BY_NAME for i, name in enumerate(directory)]
        shapes[directory] = tuple(name if mask[i] else "" for i, name in enumerate(directory))
    grouped: dict[Shape, list[list[str]]] = defaultdict(list)
    for parts in paths:
        grouped[shapes[tuple(parts[:-1])]].append(parts)
    if any(map(any, grouped)):
        has_test = any("test" in name.lower() for shape in grouped for name in shape)
        unused = {shape for shape in grouped if has_test and any(name.lower().startswith("val") for name in shape)}
        grouped = {shape: group for shape, group in grouped.items() if any(shape) and shape not in unused}
    return dict(sorted(grouped.items(), key=lambda item: -len(item[1]))[:_MAX_SHAPES])


def _combine_patterns(options: dict[Shape, list[str]]) -> list[list[str]]:
    """Return up to 3 pattern lists, of which list i contains the i-th best pattern of every shape in `options`."""
    candidates = []
    for rank in range(min(3, max(map(len, options.values()), default=0))):
        selected = {shape: patterns[min(rank, len(patterns) - 1)] for shape, patterns in sorted(options.items())}
        generic = {_substitute_splits(pattern, shape, "{split}") for shape, pattern in selected.items()}
        if len(generic) == 1 or not any(map(any, selected)):
            candidates.append(sorted(generic))
        else:
            candidates.append([_prefix_split(pattern, shape) for shape, pattern in selected.items()])
    return [patterns for patterns in candidates if len({"{camera" in pattern for pattern in patterns}) == 1]


def _rank_patterns(shape: Shape, paths: list[list[str]]) -> list[str]:
    """Return patterns for `paths`, most likely first. A placeholder such as `<0>` marks a split directory's level."""
    names = [parts[-1] for parts in paths]
    levels = {level: {parts[level] for parts in paths} for level, split in enumerate(shape) if not split}
    cameras = [level for level, values in levels.items() if len(values) > 1 and matches_majority(CAMERA, values)]
    unassigned = [level for level, values in levels.items() if len(values) > 1 and level not in cameras]
    classes = [level for level in unassigned if any(map(OBJECT_CLASS.fullmatch, levels[level]))]
    recordings = [level for level in unassigned if level in classes or matches_majority(RECORDING, levels[level])]
    numbered = [level for level in unassigned if all(map(str.isdecimal, levels[level]))]  # may be class indices
    prefixes = [level for level in unassigned if all(parts[-1].startswith(parts[level]) for parts in paths)]
    confirmed = [level for level in unassigned if level in prefixes or matches_majority(PERSON, levels[level])]
    suffix = suffixes.pop() if len(suffixes := {Path(name).suffix.lower() for name in names}) == 1 else ""
    labelled = next((name for name in LABELLED_NAMES if all(map(compile_pattern(name).regex.fullmatch, names))), "")

    def build_pattern(identity_levels: Sequence[int], name: str, labels: Sequence[str]) -> str:
        # If no level is named like cameras, infer one that has few names, under which the identities repeat.
        identity_count = len(set(labels))
        inferred = [
            level
            for level in unassigned
            if level not in (*identity_levels, *confirmed, *recordings, *numbered)
            and not matches_majority(TRACK, levels[level])
            and len(levels[level]) < max(identity_count, _MIN_IDENTITY_COUNT)
            and len(set(zip(labels, (parts[level] for parts in paths), strict=True))) >= 1.5 * identity_count
        ]
        camera_levels = [] if "{camera" in name else (cameras or inferred)[:1]
        fields = dict.fromkeys(camera_levels, "{camera}") | dict.fromkeys(identity_levels, "{identity}")
        components = [f"<{level}>" if split else fields.get(level, "*") for level, split in enumerate(shape)]
        return "/".join([*components, name])

    ranked: list[tuple[float, str]] = []
    name_pattern = labelled.replace("{identity:d}", "{:d}") or "*"
    tokens = layout_heuristics.extract_name_labels(names)
    if not tokens and not unassigned and all("_" in name for name in names):
        tokens = [name.partition("_")[0] for name in names]
    if labelled:
        ranked.append((4, build_pattern([], labelled + suffix, names)))
    elif all(PERSON.fullmatch(Path(name).stem) for name in names):
        ranked.append((3, build_pattern([], "{identity}" + (suffix or ".*"), names)))
    elif all(PERSON.fullmatch("_".join(name.split("_")[:2])) for name in names):
        labels = [name.split("_")[1] for name in names]
        ranked.append((3, build_pattern([], names[0].split("_")[0] + "_{identity}_*" + suffix, labels)))
    elif len(set(tokens)) > 1:
        ranked.append((1 - 1 / len(set(tokens)), build_pattern([], "{identity}_*" + suffix, tokens)))
    elif not unassigned:
        ranked.append((0, build_pattern([], "{identity}" + (suffix or ".*"), names)))
    for level in (level for level in unassigned if level not in recordings):
        values = levels[level]
        labels = [parts[level] for parts in paths]
        if level in numbered and len(values) < min(_MIN_IDENTITY_COUNT, len(levels.get(level + 1, ()))):
            continue  # a few class indices, one level above the track IDs
        score = 2 * (level in confirmed) - matches_majority(TRACK, values) + 1 - 1 / len(values)
        ranked.append((score, build_pattern([level], name_pattern + suffix, labels)))
        # Trackers restart their IDs for each video, and some for each class.
        if outer_levels := [other for other in {*recordings, *numbered} - {*confirmed} if other < level]:
            ranked.append((score + 0.01, build_pattern([*outer_levels, level], name_pattern + suffix, labels)))
    return [pattern for _, pattern in sorted(ranked, key=lambda item: -item[0])]


def _substitute_splits(pattern: str, shape: Shape, placeholder: str = "") -> str:
    """Replace the `<level>` markers in `pattern` with the split names, or the innermost with `placeholder` if set."""
    levels = [level for level, name in enumerate(shape) if name]
    for level in levels:
        pattern = pattern.replace(f"<{level}>", placeholder if placeholder and level == levels[-1] else shape[level])
    return pattern


def _prefix_split(pattern: str, shape: Shape) -> str:
    split = SPLIT_BY_NAME[[name for name in shape if name][-1].lower()]
    return f"{split}={_substitute_splits(pattern, shape)}"


def _format_counts(splits: ImageSets, unmatched_count: int) -> str:
    text = "{images:,} images of {identities:,} identities, {cameras} cameras"
    parts = [f"{split}: {text.format(**images.compute_counts())}" for split, images in splits.items()]
    parts += [f"{unmatched_count:,} files do not match"] * bool(unmatched_count)
    test_labels = {label for split, images in splits.items() if split != "train" for label in images.identities}
    has_identity_overlap = "train" in splits and not test_labels.isdisjoint(splits["train"].identities)
    hint = "training and test share identities: add --separate-identities if they are different people"
    return "; ".join(parts + [hint] * has_identity_overlap)
