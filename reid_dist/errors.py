"""Defines the exceptions that the CLI reports as a message instead of a traceback."""

import importlib.util
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class UserError(Exception):
    """Reports an invalid recipe, dataset or command line, detected before any work starts."""


class RunError(Exception):
    """Reports a failure during a run. The last valid checkpoint is intact."""


class DivergenceError(RunError):
    """Reports a non-finite loss or non-finite weights."""


class Interrupted(Exception):
    """Reports that a signal stopped the run after it saved its state. Repeating the call resumes the run."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (*self.args, self.signal_number), self.__dict__


def format_item_list(items: Sequence[str], max_count: int = 50) -> str:
    """Format `items` as indented lines, truncated to `max_count` items, to append to a message."""
    overflow_lines = [f"... and {len(items) - max_count} more"] if len(items) > max_count else []
    return "".join(f"\n  {item}" for item in [*items[:max_count], *overflow_lines])


def format_problem(fatal: bool, summary: str, items: Sequence[str]) -> str:
    """Format a dataset problem with up to 1,000 `items` if it is `fatal`, otherwise up to 5."""
    return f"{summary} ({len(items):,}):{format_item_list(items, 1000 if fatal else 5)}"


def is_installed(module: str) -> bool:
    """Return whether `module` is importable, without importing it."""
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False


def format_install_command(extra: str) -> str:
    return f"pip install '.[{extra}]' (in a clone of reid-dist)"


def require_extra(module: str, extra: str, required_by: str) -> None:
    """Raise `UserError` with the install command for `extra` if `module` is not installed."""
    if not is_installed(module):
        raise UserError(
            f"{required_by} requires {module}, which is not installed. Run: {format_install_command(extra)}"
        )


@contextmanager
def translate_oom_errors(hint: str = "") -> Iterator[None]:
    """Convert the out-of-memory errors of each library to a `RunError` that includes `hint`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        regex = r"(?i)can.{1,3}t allocate|bad_alloc|out of memory|could not create a primitive$|can't start new thread"
        if not (isinstance(error, MemoryError) or re.search(regex, str(error))):
            raise
        cause = str(error).partition("\n")[0] or "an allocation failed"
        raise RunError(f"Out of memory. {hint}{' ' * bool(hint)}Cause: {cause}") from error
