"""Runs a reid-dist command under torchrun for launch/torchrun.sh, with restarts and signal handling."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn


def exec_torchrun(
    arguments: Sequence[str], nodes: str, endpoint: str, address: str | None, is_host: bool | None
) -> NoReturn:
    """Replace this process with torchrun on one of `nodes`. If `address` is None, torchrun uses the host name."""
    if not (process_count := os.environ.get("NPROC_PER_NODE")):
        import torch

        process_count = str(torch.cuda.device_count() or 1)
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # otherwise restarted workers can read stale addresses
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "100")  # seconds to save after a signal
    options = {
        "nnodes": nodes,
        "nproc-per-node": process_count,
        "max-restarts": os.environ.get("MAX_RESTARTS") or "3",
        "signals-to-handle": "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
        "rdzv-backend": "c10d",
        "rdzv-id": "reid-dist",
        "rdzv-endpoint": endpoint,
        "local-addr": address,
        # By default, torchrun hosts the rendezvous on the node whose host name matches the endpoint.
        "rdzv-conf": None if is_host is None else f"is_host={int(is_host)}",
    }
    flags = [f"--{name}={value}" for name, value in options.items() if value]
    os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *flags, "-m", "reid_dist", *arguments])


def main(arguments: Sequence[str]) -> NoReturn:
    """Start torchrun as configured by NNODES, RDZV_ENDPOINT and NODE_ADDR."""
    if (nodes := os.environ.get("NNODES") or "1") == "1":
        exec_torchrun(arguments, nodes, "127.0.0.1:0", "127.0.0.1", is_host=True)
    if not (endpoint := os.environ.get("RDZV_ENDPOINT")):
        sys.exit(f"error: Set RDZV_ENDPOINT to HOST:PORT of one of the nodes (NNODES={nodes}).")
    address = os.environ.get("NODE_ADDR")
    exec_torchrun(arguments, nodes, endpoint, address, is_host=address == endpoint.rpartition(":")[0] or None)


if __name__ == "__main__":
    main(sys.argv[1:])
