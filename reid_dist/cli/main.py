"""Runs a CLI command. Does not import torch, so that help and usage errors appear immediately."""

import atexit
import gc
import json
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import NoReturn

from reid_dist import api
from reid_dist.cli.parser import parse_arguments
from reid_dist.distributed.launcher import get_rank_info
from reid_dist.errors import Interrupted, RunError, UserError, format_problem


def run() -> NoReturn:
    """Run the `reid-dist` console script and exit with the status of `main`."""
    # Importing torch and timm allocates many long-lived objects. Scanning them for cycles, during import and again
    # at exit, would take 20% of a short command's run time.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    sys.exit(main())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 on success, 2 for `UserError`, 1 for a failed run, or 128 + the signal number."""
    try:
        options = parse_arguments(arguments)
        handler = options.pop("call")
        formatter = options.pop("show")
        as_json = options.pop("json")
        with _reserve_stdout():
            result = handler(**options)
    except UserError as error:
        return _report_failure(f"error: {error}", 2, on_every_rank=True)
    except Interrupted as interruption:
        return _report_failure(str(interruption), 128 + interruption.signal_number, on_every_rank=True)
    except (RunError, OSError) as error:
        return _report_failure(f"error: {error}", 1)
    except KeyboardInterrupt:
        return _report_failure("Interrupted.", 128 + signal.SIGINT)
    if get_rank_info().rank == 0:
        text = json.dumps(result) if as_json else formatter(result)
        encoding = sys.stdout.encoding or "utf-8"
        try:
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # otherwise the flush at exit also fails
            if not isinstance(error, BrokenPipeError):  # a reader such as head may close the pipe early
                return _report_failure(f"error: Cannot write to standard output: {error.strerror}.", 1)
    problems = result["problems"] if handler is api.inspect else []
    if fatal := [format_problem(**problem) for problem in problems if problem["fatal"]]:
        return _report_failure("error: " + "\n".join(fatal), 2, on_every_rank=True)
    return 1 if handler is api.doctor and not result["healthy"] else 0


@contextmanager
def _reserve_stdout() -> Iterator[None]:
    """Redirect stdout to stderr, so that output from gloo, NCCL and DeepSpeed does not mix with the result."""
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)


def _report_failure(message: str, status: int, on_every_rank: bool = False) -> int:
    if on_every_rank and get_rank_info().local_rank != 0:
        time.sleep(1)  # let local rank 0 print: torchrun terminates a node's ranks as soon as one exits
    else:
        with suppress(OSError):  # after SIGHUP there may be no terminal
            print(message.encode(errors="backslashreplace").decode(), file=sys.stderr)
    return status
