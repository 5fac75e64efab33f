"""Represents and reports dataset validation problems."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from reid_dist.errors import UserError, format_problem

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    """Stores a problem and the affected files or labels. A `fatal` problem prevents training and evaluation."""

    fatal: bool
    summary: str
    items: list[str]

    def __str__(self) -> str:
        return format_problem(**vars(self))


def filter_problems(problems: Iterable[Problem]) -> list[Problem]:
    """Return the `problems` that have items, fatal ones first."""
    return sorted((problem for problem in problems if problem.items), key=lambda problem: not problem.fatal)


def raise_fatal_problems(problems: Iterable[Problem], prefix: str = "") -> None:
    """Raise one `UserError` that lists all fatal `problems` after `prefix`, if there are any."""
    if fatal := [str(problem) for problem in filter_problems(problems) if problem.fatal]:
        raise UserError(prefix + "\n".join(fatal))


def report_problems(problems: list[Problem], prefix: str = "") -> None:
    """Raise `UserError` if any of `problems` is fatal, and otherwise log them as warnings."""
    raise_fatal_problems(problems, prefix)
    for problem in filter_problems(problems):
        log.warning("%s", problem)
