"""Connects the ranks of a ProcessGroupHCCL."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

_RANK_BYTES = 4
_SEND_BUFFER_BYTES = 2**21


def _network() -> str:
    """Equal for two processes only if they can reach each other on loopback."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/net').readlink()}"
    except OSError:
        return os.urandom(16).hex()


def _link(
    share: Callable[[str, str], list[bytes]], rank: int, size: int, timeout: timedelta
) -> list[int]:
    """A socket to each other rank. Ranks connect to those below them."""
    with ExitStack() as stack:
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.settimeout(timeout.total_seconds() or None)
        name = f"torch_npu_sim-{os.urandom(16).hex()}"
        server.bind(f"\0{name}")  # An abstract name, which leaves no file behind.
        server.listen(size)
        links = {}
        for peer, address in enumerate(share("socket", name)[:rank]):
            links[peer] = stack.enter_context(socket.socket(socket.AF_UNIX))
            links[peer].connect(b"\0" + address)
            links[peer].sendall(rank.to_bytes(_RANK_BYTES, "little"))
        for _ in range(rank + 1, size):
            link = stack.enter_context(server.accept()[0])
            links[int.from_bytes(link.recv(_RANK_BYTES, socket.MSG_WAITALL), "little")] = link
        for link in links.values():
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        return [-1 if peer == rank else links[peer].detach() for peer in range(size)]


def _gloo_on_loopback(store: dist.Store, rank: int, size: int, timeout: timedelta) -> object:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timeout
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    return gloo(store, rank, size, options)


def connect(
    store: dist.Store, rank: int, size: int, timeout: timedelta
) -> tuple[object, list[int]]:
    """A Gloo backend and, if the ranks are on one node, their sockets."""
    # A launcher's store outlives the group, and a second group of this name must not read its keys.
    store = dist.PrefixStore(f"hccl{(store.add('hccl/joined', 1) - 1) // size}", store)

    def share(name: str, own: str) -> list[bytes]:
        keys = [f"{name}{each}" for each in range(size)]
        store.set(keys[rank], own)
        store.wait(keys, timeout)
        return [store.get(key) for key in keys]

    one_machine = len(set(share("network", _network()))) == 1
    # Nodes that one machine only plays at talk as real ones would.
    one_node = one_machine and len(set(share("node", os.environ.get("GROUP_RANK", "0")))) == 1
    on_loopback = one_machine and not os.environ.get("GLOO_SOCKET_IFNAME")
    gloo = (_gloo_on_loopback if on_loopback else dist.ProcessGroupGloo)(store, rank, size, timeout)
    return gloo, _link(share, rank, size, timeout) if one_node else []
