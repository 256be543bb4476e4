"""What an engine grants a trial on one node, and the leases that keep its cards and ports from any other.

A lease is a bound name among Linux's abstract sockets. Nothing listens on it. Like a file lock it lasts as long as any
process holds its descriptor, but it needs no folder that all users can write to, and no room on a disk.
"""

from __future__ import annotations

import errno
import hashlib
import random
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autotune.core.errors import BrokenSetupError

HCCL_PORTS = 32
# Above Ray's worker ports, and below torchrun's default, Kubernetes' node ports and the ephemeral range.
# A block is HCCL's ports, then `{port}`, then spare ones for a launcher that counts up from it.
_BLOCK = 64
_PORTS = range(20000 + HCCL_PORTS, 29400, _BLOCK)


@dataclass(frozen=True)
class Placement:
    node: str = field(default_factory=socket.gethostname)
    cards: tuple[int | str, ...] = ()
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    port: int | None = None  # from `lease_ports` on node 0, when several nodes must agree; else the worker leases one
    environ: Mapping[str, str] | None = field(default=None, repr=False)  # to inherit; None means this node's own

    @property
    def ascending_cards(self) -> list[str]:
        return sorted(map(str, self.cards), key=lambda card: (len(card), card))


@dataclass(frozen=True)
class Lease:
    sockets: tuple[socket.socket, ...] = ()
    port: int = 0  # of a block of ports: what `{port}` means

    @property
    def descriptors(self) -> list[int]:
        return [held.fileno() for held in self.sockets]

    def close(self) -> None:
        for held in self.sockets:
            held.close()


def lease_cards(place: Placement, kind: str) -> Lease | None:
    """Leases all of the cards, or none while a process of another trial is still on one of them."""
    return _lease(f"{place.node}/{kind}/{card}" for card in place.ascending_cards)


def lease_ports(node: str) -> Lease:
    """Leases a block that nothing uses. It is drawn at random, so that a retry does not meet the same clash."""
    used = _ports_in_use()
    for port in random.Random().sample(_PORTS, len(_PORTS)):
        # The name without a node keeps apart nodes that share a machine.
        if used.isdisjoint(_block(port)) and (lease := _lease([f"{node}/port/{port}", f"port/{port}"], port)):
            return lease
    raise BrokenSetupError(f"{node} has no block of {_BLOCK} free ports between 20000 and {_PORTS.stop}")


def ports_for(place: Placement) -> Lease:
    """A block of its own, or the one that node 0 has leased for all nodes of the trial."""
    if place.port is None:
        return lease_ports(place.node)
    if lease := _lease([f"{place.node}/port/{place.port}"] if place.node_rank else [], place.port):
        return lease
    raise BrokenSetupError(f"another trial on {place.node} has port {place.port}")


def _block(port: int) -> range:
    return range(port - HCCL_PORTS, port - HCCL_PORTS + _BLOCK)


def _ports_in_use() -> set[int]:
    tables = [table.read_text().splitlines()[1:] for table in Path("/proc/net").glob("tcp*")]
    return {int(row.split()[1].rpartition(":")[2], 16) for rows in tables for row in rows}


def _lease(names: Iterable[str], port: int = 0) -> Lease | None:
    sockets: list[socket.socket] = []
    try:
        for name in names:
            sockets.append(socket.socket(socket.AF_UNIX))
            sockets[-1].bind(f"\0autotune/{hashlib.sha256(name.encode()).hexdigest()}")
    except OSError as error:
        Lease(tuple(sockets)).close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return Lease(tuple(sockets), port)
