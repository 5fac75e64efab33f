"""Formats evaluation and training results as human-readable text."""

from collections.abc import Mapping
from typing import Any

Result = Mapping[str, Any]


def format_scores(result: Result) -> str:
    if "top1" in result:
        return "top-1 {top1:.2f}  ({images} images)".format(**result)
    text = (
        "mAP {mAP:.1f}  rank-1 {rank1:.1f}  rank-5 {rank5:.1f}  rank-10 {rank10:.1f}  mINP {mINP:.1f}  "
        "trapezoid mAP {mAP_trapezoid:.1f}  ({queries} queries, {queries_skipped} skipped)"
    )
    if "protocol" in result:  # a stored result of format 1 or 2 has none
        text += "  {protocol}"
    if "threshold" in result:
        text += (
            "\nA similarity of {threshold:.5f} or more accepts {true_match_rate:.2%} of {protocol} true matches "
            "and {false_match_rate:.4%} of negative pairs."
        )
    return text.format(**result)


def format_train_result(result: Result) -> str:
    lines = [format_scores(result)] if result.keys() & {"mAP", "top1"} else []
    if "starting_model" in result:
        lines.append(f"starting model: {format_scores(result['starting_model'])}")
    if "validation" in result:
        lines.append(f"validation: {format_scores(result['validation'])}")
    if best := result.get("best"):
        lines.append(f"best.safetensors, of epoch {best['epoch']:g}: {format_scores(best['validation'])}")
    return "\n".join(lines) or f"Trained {result['steps']} steps, with no validation or test set."
