"""Provides inter-process locks that are released when the holder exits, also on file systems without flock."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def acquire_lock(path: Path, timeout: float | None = None) -> Iterator[None]:
    """Hold the lock file `path`. Raise `TimeoutError` if another process holds it for `timeout` seconds.

    Without flock, the lock is a lease that expires `LEASE_SECONDS` after the holder's last renewal.
    """
    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(-1 if timeout is None else timeout)
    except OSError as error:
        if error.errno not in _NO_FLOCK_ERRNOS:
            raise
        lock = filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, on_compromise=_exit_on_lost_lease)
        lock.acquire(-1 if timeout is None else timeout + LEASE_SECONDS)
    try:
        yield
    finally:
        lock.release()


def _exit_on_lost_lease(compromise: filelock.LeaseCompromise) -> None:
    """Exit if another process took the lease while this one was suspended, so that only one of them writes."""
    if compromise.reason in ("owner-changed", "evicted"):
        log.error("Another job has taken over the lock %s, so this job exits.", compromise.lock_file)
        os._exit(1)
