"""Kills the processes of a local Ray instance when the sweep process is killed, since Ray's agents would remain."""

import select
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def start_ray_watchdog(ray_directory: str) -> Iterator[None]:
    """Kill the Ray instance that uses `ray_directory`, and delete the directory, if this process dies in the block."""
    command = [sys.executable, "-P", __file__, ray_directory]  # run by path to avoid importing reid_dist
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _monitor_parent(ray_directory: str) -> None:
    watchdog = psutil.Process()
    ray_processes: set[psutil.Process] = set()
    parent = psutil.Process(watchdog.ppid())
    while not select.select([sys.stdin], [], [], 0.5)[0]:  # stdin closes when the parent exits
        with suppress(psutil.Error):
            for child in parent.children():
                if child != watchdog and ray_directory in " ".join(child.cmdline()):
                    ray_processes |= {child, *child.children()}  # not recursive: trials must save a checkpoint
    for process in ray_processes:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(ray_directory, ignore_errors=True)


if __name__ == "__main__":
    _monitor_parent(*sys.argv[1:])
