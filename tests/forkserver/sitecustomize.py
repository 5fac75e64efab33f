"""Implements the forkserver's client. Python imports it at startup if this directory is on PYTHONPATH.

A process that would import torch asks `server.py` for a fork that has imported it already, and becomes a proxy: it
forwards signals to the fork and exits as the fork does. These commands are forked:

- `python -m reid_dist` and `reid-dist`, with a subcommand in `FORKED_SUBCOMMANDS`;
- scripts named `*_worker.py`;
- any module, script or `-c` code under `python -X forkserver`.

Every other command starts cold, as does any process whose `get_import_state()` differs from the server's.
"""

import os
import sys

DIRECTORY_VARIABLE = "REID_DIST_TEST_FORKSERVER"
FORKED_SUBCOMMANDS = {"train", "evaluate", "embed", "search", "export", "report", "sweep", "demo", "doctor"}
IMPORT_VARIABLE_PREFIXES = ("HF_", "MKL_", "LD_", "XDG_", "MPL", "TORCHINDUCTOR_", "TORCH_LOGS", "CXX", "PYTHONHASH")


def get_import_state():
    """Return the settings that libraries read on import or that a fork would inherit from the server."""
    import resource
    import signal
    from importlib.util import find_spec

    variables = {name: value for name, value in os.environ.items() if name.startswith(IMPORT_VARIABLE_PREFIXES)}
    variables.pop("TORCHINDUCTOR_CACHE_DIR", None)  # set by importing torch._dynamo, and read on each use
    return [
        variables,
        getattr(find_spec("torch"), "origin", None),
        [list(resource.getrlimit(limit)) for limit in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE)],
        [os.geteuid(), sorted(os.sched_getaffinity(0)), os.stat("/proc/self/ns/mnt").st_ino],  # noqa: PTH116
        signal.getsignal(signal.SIGHUP) == signal.SIG_IGN,
    ]


def get_forkable_target():
    """Return the module, code or script that this process is about to run, or None if it must start cold."""
    mode, *arguments = sys.argv
    target = sys.orig_argv[-len(sys.argv)]
    is_cli = (mode, target) == ("-m", "reid_dist") or mode.endswith("/reid-dist")
    is_forked_subcommand = is_cli and arguments and arguments[0] in FORKED_SUBCOMMANDS and "--help" not in arguments
    return target if is_forked_subcommand or mode.endswith("_worker.py") or "forkserver" in sys._xoptions else None


def run_in_fork(directory, target):
    """Exit with the fork's status. Return only if the server rejects the request."""
    import json
    import signal
    import socket

    request = {
        "pid": os.getpid(),
        "target": target,
        "argv": sys.argv,
        "path": sys.path,
        "environment": dict(os.environ),
        "import_state": get_import_state(),
    }
    descriptors = [os.open(path, os.O_RDONLY) for path in (".", "/proc/self/ns/net")]
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
        connection.connect(f"{directory}/socket")
        socket.send_fds(connection, [b"\n"], [0, 1, 2, *descriptors])
        for descriptor in descriptors:
            os.close(descriptor)
        connection.sendall(json.dumps(request).encode() + b"\n")
        if replies.readline() != b"forked\n":
            return
        for name in "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2":
            signal.signal(signal.Signals[name], lambda number, _: connection.send(bytes([number])))
        status = int(replies.readline() or 1)
        if status < 0:
            if status != -signal.SIGKILL:
                signal.signal(-status, signal.SIG_DFL)
            signal.raise_signal(-status)
        os._exit(status)


if os.environ.get(DIRECTORY_VARIABLE) and get_forkable_target():
    run_in_fork(os.environ[DIRECTORY_VARIABLE], get_forkable_target())
