"""Where the `mp` executor's ranks find each other."""

import ipaddress
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from vllm.api import STORE_TIMEOUT, EngineConfig


def own_ranks(config: EngineConfig) -> range:
    """This machine's."""
    ranks, nodes = config.parallel_config.world_size, config.nodes_config
    if nodes is None:
        return range(ranks)
    share = ranks // nodes.nnodes
    return range(nodes.node_rank * share, (nodes.node_rank + 1) * share)


def network_defaults(config: EngineConfig) -> dict[str, str]:
    """Variables that keep ranks off the network, unless they have to use it."""
    if nodes := config.nodes_config:
        with suppress(OSError):
            address = socket.getaddrinfo(nodes.master_addr, None)[0][4][0]
            nodes = None if ipaddress.ip_address(address).is_loopback else nodes
    names = () if nodes else ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    return dict.fromkeys(names, socket.if_indextoname(1))


def meet(config: EngineConfig, rank: int, folder: Path) -> tuple[int, int, Any]:
    """A rank's device, how many of them this machine uses, and the store."""
    parallel = config.parallel_config
    if nodes := config.nodes_config:
        ranks = own_ranks(config)
        master = dist.TCPStore(nodes.master_addr, nodes.master_port, timeout=STORE_TIMEOUT)
        return ranks.index(rank), len(ranks), master
    store = dist.FileStore(str(folder / "store"), parallel.world_size)
    store.set_timeout(STORE_TIMEOUT)
    return (parallel.replica or 0) * parallel.world_size + rank, parallel.devices, store
