"""Formats a sweep's named rows as a results table in Markdown and LaTeX."""
# ruff: noqa: RUF001

import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from reid_dist.reporting.retrieval import SCORE_LABELS
from reid_dist.storage.files import write_text
from reid_dist.sweeping.space import Sweep
from reid_dist.sweeping.table import get_score_names
from reid_dist.sweeping.trials import Trial

log = logging.getLogger(__name__)

MARKDOWN_FILE = "table.md"
LATEX_FILE = "table.tex"
TABLE_FILES = (MARKDOWN_FILE, LATEX_FILE)
# The characters that pdfLaTeX cannot typeset with its default font encoding.
_UNSUPPORTED_BY_PDFLATEX = re.compile(r"[^\0-ž‐-‖‘’“”†‡•…]|[«»ÐÞðþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų]")
_MATH_COMMANDS = {
    "αβγδεζηθικλμ": "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu",
    "νξπρςστυφχψωϵϕ": "nu xi pi rho varsigma sigma tau upsilon varphi chi psi omega epsilon phi",
    "ΓΔΘΛΞΠΣΥΦΨΩ": "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega",
    "±×·≤≥≠≈∞→←↑↓↔∈∑∆ℓ⊕⊗": "pm times cdot leq geq neq approx infty to gets uparrow downarrow leftrightarrow in sum "
    "Delta ell oplus otimes",
}
_LATEX_ESCAPES = {
    **{
        symbol: f"$\\{command}$"
        for symbols, commands in _MATH_COMMANDS.items()
        for symbol, command in zip(symbols, commands.split(), strict=True)
    },
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)),  # LaTeX has no commands for these Greek letters
    **{symbol: f"$_{digit}$" for digit, symbol in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{symbol: f"$^{digit}$" for digit, symbol in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\N{MINUS SIGN}": "$-$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
}


def write_paper_table(directory: Path, sweep: Sweep, trials: Sequence[Trial]) -> str:
    """Write table.md and table.tex to `directory`, and return the Markdown text."""
    names = get_score_names(sweep)
    table = [["Model", *(SCORE_LABELS[name] for name in names)]]
    table += [
        [" ".join(row.split()), *(_format_score(trial, name) for name in names)]
        for row, trial in zip(sweep.rows, trials, strict=True)
    ]
    spread = f"mean ± standard deviation over {len(sweep.seeds)} seeds" if len(sweep.seeds) > 1 else "one seed"
    caption = f"Percent on the {'test' if sweep.uses_test_set else 'validation'} set; {spread}."

    header, *body = (f"| {' | '.join(map(_escape_markdown, row))} |" for row in table)
    markdown = "\n".join([header, "|---" * len(table[0]) + "|", *body, "", caption])
    write_text(directory / MARKDOWN_FILE, f"<!-- Written by reid-dist -->\n\n{markdown}\n")

    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in table)
    rows = [r"\hline", header, r"\hline", *body, r"\hline"]
    tabular = [rf"\begin{{tabular}}{{l{'c' * len(names)}}}", *rows, r"\end{tabular}"]
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{_escape_latex(caption)}}}", *tabular, r"\end{table}"]
    write_text(directory / LATEX_FILE, "\n".join(["% Written by reid-dist", *lines, ""]))
    return markdown


def _format_score(trial: Trial, name: str) -> str:
    if trial.status != "finished":
        return trial.status
    std = trial.compute_std(name)
    return f"{trial.compute_mean(name):.1f}" + ("" if std is None else f" ± {std:.1f}")


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)


def _escape_latex(text: str) -> str:
    escaped = "".join(_LATEX_ESCAPES.get(char, char) for char in unicodedata.normalize("NFC", text))
    if unsupported := _UNSUPPORTED_BY_PDFLATEX.findall(escaped):
        log.warning("%s contains %s, so compile it with XeLaTeX or LuaLaTeX.", LATEX_FILE, "".join(unsupported))
    return escaped
