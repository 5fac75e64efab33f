"""Usage: server.py DIRECTORY. Imports the slow libraries once, then forks for each client (`sitecustomize.py`).

A fork takes the client's arguments, environment, sys.path, standard streams, working directory and network namespace.
Its PID is in DIRECTORY/CLIENT_PID while it runs. The server exits when its standard input closes.
"""

import atexit
import builtins
import ctypes
import gc
import importlib
import io
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from sitecustomize import get_import_state

# Excludes reid_dist, whose import order is under test, and Ray, which reads its network settings on import.
PRELOADED_MODULES = [
    *("torch", "torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.run", "timm", "deepspeed"),
    *("jsonargparse", "docstring_parser", "matplotlib.figure", "scipy.sparse", "torch.utils.tensorboard"),
    *("matplotlib.backends.backend_svg", "torch.onnx._internal.exporter._compat", "onnxscript.optimizer"),
    *("torch.onnx._internal.exporter._torchlib.ops", "onnxscript.function_libs.torch_lib.ops"),
]


def preload_modules():
    gc.disable()
    os.environ["DS_ACCELERATOR"] = "cpu"
    for name in PRELOADED_MODULES:
        with suppress(ModuleNotFoundError):
            importlib.import_module(name)
    gc.freeze()  # otherwise each fork's collector would copy every page
    gc.set_threshold(50_000)  # tracing allocates many long-lived objects
    gc.enable()


def accept_requests(directory):
    """Return (request, descriptors) in each fork. The server process never returns."""
    import_state = get_import_state()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(directory / "socket"))
    listener.listen(64)
    print("listening", flush=True)
    os.dup2(2, 1)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if "torch" not in sys.modules:
            preload_modules()
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            _, descriptors, *_ = socket.recv_fds(connection, 1, 5)
            with connection.makefile("rb") as stream:
                request = json.loads(stream.readline())
            if request["import_state"] != import_state:
                os._exit(0)
            if pid := os.fork():
                supervise_fork(pid, connection, directory / str(request["pid"]))
            connection.close()
            return request, descriptors
        connection.close()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def supervise_fork(pid, connection, pid_file):
    """Relay the client's signals to `pid` and its exit status to the client. If the client dies, kill `pid`."""

    def relay_signals():
        with suppress(OSError):
            while number := connection.recv(1):
                os.kill(pid, number[0])
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    try:
        pid_file.symlink_to(str(pid))
        with suppress(OSError):
            connection.sendall(b"forked\n")
        threading.Thread(target=relay_signals, daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        pid_file.unlink()
        connection.sendall(b"%d\n" % status)
    finally:
        os._exit(0)


def adopt_client_state(request, descriptors):
    *streams, working_directory, namespace = descriptors
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    os.fchdir(working_directory)
    is_other_namespace = os.fstat(namespace).st_ino != Path("/proc/self/ns/net").stat().st_ino
    if is_other_namespace and ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "setns failed for the client's network namespace")
    for descriptor in descriptors:
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv, sys.path[:] = request["argv"], request["path"]
    sys.stdin = io.TextIOWrapper(io.FileIO(0, closefd=False))
    tempfile.tempdir = None
    importlib.invalidate_caches()
    # Cold processes have distinct default seeds. Equal ones would hide a missing seed on several ranks.
    sys.modules["torch"].default_generator.seed()
    importlib.import_module("numpy.random").seed()


def run_target(mode, target):
    if mode == "-m":
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif mode == "-c":
        sys.path.insert(0, "")
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__builtins__ = builtins
        exec(compile(target, "<string>", "exec"), vars(main))
    else:
        sys.path.insert(0, str(Path(target).resolve().parent))
        runpy.run_path(target, run_name="__main__")


def exit_without_teardown(status):
    """Join threads, run exit handlers and flush, but skip the second that it takes to destroy torch's modules."""
    threading._shutdown()
    atexit._run_exitfuncs()
    gc.collect()
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    request, descriptors = accept_requests(Path(sys.argv[1]))
    adopt_client_state(request, descriptors)
    try:
        run_target(request["argv"][0], request["target"])
    except SystemExit as error:
        if not isinstance(error.code, int):
            raise
        exit_without_teardown(error.code)
    exit_without_teardown(0)
