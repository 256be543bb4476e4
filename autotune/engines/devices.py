"""This machine's devices, found without opening any of them."""

from __future__ import annotations

import os
import socket
import subprocess
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path

from autotune.core.errors import BadInputError
from autotune.core.spec import MASKS
from autotune.engines.nodes import Cards, Node
from autotune.worker.node_info import chip_of

_DEVICE_FILES = Path("/dev")
_MOST = 4096  # of one kind on one machine


def this_machine(declared: Mapping[str, float] | None = None) -> Node:
    """What is declared replaces what would be detected, one kind at a time."""
    declared = declared or {}
    for kind, count in declared.items():
        if not 0 <= count <= _MOST or count % 1:
            raise BadInputError(f"--resources {kind}={count:g}: give a whole number from 0 to {_MOST}.")
    cards = {kind: _declared_cards(kind, declared[kind]) if kind in declared else _found_cards(kind) for kind in MASKS}
    resources = {"CPU": len(os.sched_getaffinity(0)), **declared, **{kind: len(ids) for kind, ids in cards.items()}}
    offered = {name: amount for name, amount in resources.items() if amount}
    return Node(socket.gethostname(), offered, cards, chip=npu_name())


def npu_name() -> str:
    return chip_of(os.environ).get("chip", "") if _count_npus() else ""


def visible(kind: str, mask: str | None, count: int) -> Cards:
    """The cards that a mask names, or without one the first `count`. A mask ends at its first invalid entry."""
    if mask is None:
        return tuple(map(str, range(count)))
    entries = (entry.strip() for entry in mask.split(","))
    valid = takewhile(lambda entry: entry.isdecimal() or (kind == "GPU" and entry[:4] in ("GPU-", "MIG-")), entries)
    return tuple(dict.fromkeys(valid))


def _declared_cards(kind: str, count: float) -> Cards:
    mask = os.environ.get(MASKS[kind])
    cards = visible(kind, mask, int(count))
    if len(cards) < count:
        raise BadInputError(
            f"--resources {kind}={count:g}, but {MASKS[kind]}={mask} shows only {len(cards)}. "
            "Declare fewer, or change that variable."
        )
    return cards[: int(count)]


def _found_cards(kind: str) -> Cards:
    count = _count_npus() if kind == "NPU" else _count_gpus()
    cards = visible(kind, os.environ.get(MASKS[kind]), count) if count else ()
    return tuple(card for card in cards if not card.isdecimal() or int(card) < count)


def _count_npus() -> int:
    # The files carry slot numbers, which can have gaps; a mask counts from 0.
    return len(list(_DEVICE_FILES.glob("davinci[0-9]*")))


def _count_gpus() -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    return sum(line.startswith(b"GPU ") for line in listing.splitlines())
