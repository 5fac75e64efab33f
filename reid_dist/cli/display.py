"""Formats each command's result as human-readable text."""

from collections.abc import Sequence

from reid_dist.errors import format_problem
from reid_dist.retrieval.summary import Result, format_scores


def format_demo_result(result: Result) -> str:
    return (
        "Scores on synthetic pedestrians, which do not predict accuracy on real data:\n"
        f"  before training  {format_scores(result['before'])}\n"
        f"  after training   {format_scores(result['after'])}"
    )


def format_inspect_result(result: Result) -> str:
    """Format the counts, notes and warnings. The caller reports fatal problems as an error."""
    lines = [f"{result['root']} ({result['layout']} layout)", *_format_counts_and_samples(result)]
    warnings = [f"warning: {format_problem(**problem)}" for problem in result["problems"] if not problem["fatal"]]
    return "\n".join(lines + result["notes"] + warnings + ([] if result["problems"] else ["No problems found."]))


def format_manifest_result(result: Result) -> str:
    if "tracks" in result:
        summary = "Wrote {out} (images: {images:,}, tracks: {tracks:,}, cameras: {cameras:,})".format(**result)
        return "\n".join([*result["notes"], summary])
    return "\n".join([*_format_counts_and_samples(result), *result["notes"], f"Wrote {result['out']}"])


def _format_counts_and_samples(result: Result) -> list[str]:
    columns = ("images", "identities", "cameras")
    lines = [" " * 8 + "".join(f"{name:>12}" for name in columns)]
    for split in "all", "train", "query", "gallery", "test":
        if split in result:
            lines.append(f"{split:8}" + "".join(f"{result[split][name]:>12,}" for name in columns))
    template = "  {path}: identity {identity}, camera {camera}, split {split}"
    samples = [template.format(**sample | {"camera": sample["camera"] or "none"}) for sample in result["samples"]]
    return [*lines, "Parsed samples:", *samples]


def format_embed_result(result: Result) -> str:
    return "Wrote {images:,} features of {dimensions} dimensions to {out}".format(**result)


def format_search_result(matches: Sequence[Result]) -> str:
    lines = (
        f"{m['similarity']:.4f}  {m['path']}" + ("" if m["identity"] is None else f"  {m['identity']}") for m in matches
    )
    return "\n".join(lines) or "No gallery image reaches --threshold."


def format_export_result(result: Result) -> str:
    tensor = {
        "nhwc": "RGB uint8 images of shape (N, {size[0]}, {size[1]}, 3)",
        "nchw": "RGB floats of shape (N, 3, {size[0]}, {size[1]})",
    }[result["input"]]
    values = {
        "imagenet": "normalized as for ImageNet (for boxmot; Ultralytics requires --pixels unit)",
        "0-1": "from 0 to 1 (for Ultralytics; boxmot requires --pixels imagenet)",
        "0-255": "from 0 to 255",
    }[result["pixels"]]
    template = f"Wrote {{out}}, for {tensor}, {values}. It matches the PyTorch model (cosine {{cosine:.6f}})."
    return template.format(**result)


def format_sweep_result(result: Result) -> str:
    lines = [result["table"]] if "table" in result else []
    if "trial" in result:
        settings = ", ".join(f"{key} {value}" for key, value in result["settings"].items()) or "the recipe itself"
        lines.append("Best: trial {trial} ({0}), with a validation {metric} of {score:.1f}.".format(settings, **result))
        if tied_trials := ", ".join(map(str, result["within_noise"])):
            lines.append(f"Its score is within the validation set's sampling noise of these trials: {tied_trials}.")
        lines.append(f"To train it on all the data, pass --config {result['recipe']} and a new --out.")
    return "\n".join(lines)


def format_doctor_result(result: Result) -> str:
    lines = [", ".join(f"{name} {version}" for name, version in result["versions"].items())]
    for check in result["checks"]:
        lines.append("{status:7}{name}: {detail}".format(**check))
        lines += [" " * 7 + check["cure"]] if check["cure"] else []
    return "\n".join(lines)
