"""Selects the network interface that the ranks listen on."""

import ipaddress
import os
import socket
from itertools import filterfalse

import psutil
import torch.distributed as dist

from reid_dist.distributed.launcher import RankInfo


def configure_socket_interface(rank_info: RankInfo, store: dist.Store) -> None:
    """Set defaults for *_SOCKET_IFNAME. Otherwise gloo binds to the host name's address, 127.0.1.1 on Ubuntu."""
    if rank_info.is_single_node:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        return
    local_address = _get_source_address(os.environ["MASTER_ADDR"])
    store.set(f"address of {rank_info.rank}", local_address)
    if _is_loopback(local_address):  # this is the master node, so use the route to another node
        rank_addresses = (store.get(f"address of {rank}").decode() for rank in range(rank_info.world_size))
        local_address = _get_source_address(next(filterfalse(_is_loopback, rank_addresses), local_address))
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == local_address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name.partition(":")[0])


def _get_source_address(host: str) -> str:
    candidates = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    family, socket_type, _, _, address = min(candidates, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, socket_type) as probe:
        probe.connect(address)  # a UDP connect only looks up the route and sends no packet
        return probe.getsockname()[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
