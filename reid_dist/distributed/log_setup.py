"""Configures logging to standard error."""

import logging
import sys
from contextlib import suppress

from reid_dist.distributed.launcher import get_rank_info


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a closed terminal must not prevent saving the checkpoint
            tqdm.write(prefix + self.format(record), file=sys.stderr)  # above the progress bar, if there is one


def configure_logging() -> None:
    """Log on rank 0 only, unless the application has already configured the `reid_dist` logger."""
    logger = logging.getLogger("reid_dist")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO if get_rank_info().rank == 0 else logging.ERROR)
    if not logger.hasHandlers():
        logger.addHandler(_TqdmHandler())
        logger.propagate = False  # some libraries add a root handler later, which would repeat every line
