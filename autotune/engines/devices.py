"""What a machine offers, found without opening any device, and how many trials fit on it."""

from __future__ import annotations

import os
import re
import socket
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from autotune.core.errors import BadInputError, BrokenSetupError
from autotune.core.spec import MASKS, LaunchSpec, NodeFacts, Request
from autotune.worker.node_info import chip_of, inspect_node

Cards = tuple[str, ...]  # as a mask names them: numbers, or a GPU's UUID

_FIRST_GENERATION = re.compile(r"(Ascend)?910(Pro|Premium)?[AB]")  # A plain "910" may be an A3.
_LATER_GENERATION = re.compile(r"(Ascend)?910(B\d|_93)\w*")
_DEVICE_FILES = Path("/dev")
_MOST = 4096  # of one kind on one machine


@dataclass(frozen=True)
class Node:
    name: str
    resources: Mapping[str, float]
    cards: Mapping[str, Cards] = field(default_factory=dict)  # for each of NPU and GPU
    problem: str = ""  # why no trial can run there
    set_aside: bool = False  # it keeps failing, or lacks the command: used only if nothing else will do
    chip: str = ""  # as npu-smi names it, if it is known
    ray_id: str = ""
    address: str = "127.0.0.1"

    def slots(self, request: Request) -> int:
        """How many such trials it can hold at once."""
        # 0.3 / 0.1 is just under 3 in binary.
        fits = [int(self.resources.get(name, 0) / amount + 1e-9) for name, amount in needs(request).items()]
        if count := cards_needed(request):
            groups = _groups(self.cards.get(request.device, ()), request, self.chip)
            fits.append(sum(len(group) // count for group in groups))
        return min(fits)

    def facts(self, launch: LaunchSpec | None) -> NodeFacts:
        """Call it on this node. It checks the command only if the node is large enough for it."""
        found = inspect_node(launch if launch and self.slots(launch.request) else None)
        return replace(found, name=self.name, resources=self.resources)


def needs(request: Request) -> dict[str, float]:
    """What a trial takes of each of its nodes. One that names only cards is not limited by CPUs."""
    return {name: amount for name, amount in request.resources.items() if amount > 0} or {"CPU": 1}


def cards_needed(request: Request) -> int:
    return int(needs(request)[request.device]) if request.device in MASKS else 0


def choose_cards(free: Iterable[str], request: Request, chip: str = "") -> Cards | None:
    """Cards that can work together, ascending. The fullest group is used first, to keep the others whole."""
    count = cards_needed(request)
    if not count:
        return ()
    roomy = [group for group in _groups(free, request, chip) if len(group) >= count]
    return tuple(min(roomy, key=len)[:count]) if roomy else None


def _groups(cards: Iterable[str], request: Request, chip: str) -> list[list[str]]:
    """On a first-generation 910, two or four NPUs must lie within 0-3 or 4-7. An unknown chip may be one."""
    count = cards_needed(request)
    if _refuses_count(chip, request):
        return []
    is_free = request.device != "NPU" or not 1 < count <= 8 or _LATER_GENERATION.fullmatch(chip)
    width = 0 if is_free else 4 if count in (2, 4) else 8
    groups: dict[int, list[str]] = {}
    for card in sorted(cards, key=lambda card: (len(card), card)):
        groups.setdefault(int(card) // width if width else 0, []).append(card)
    return list(groups.values())


def _refuses_count(chip: str, request: Request) -> bool:
    is_limited = request.device == "NPU" and _FIRST_GENERATION.fullmatch(chip)
    return bool(is_limited) and cards_needed(request) not in (1, 2, 4, 8)


def usable(nodes: Sequence[Node], request: Request) -> list[Node]:
    """The nodes to run on. Raises BrokenSetupError if there are too few."""
    able = [node for node in nodes if not node.problem and node.slots(request)]
    if len(able) < request.nodes:
        raise BrokenSetupError(_shortage(nodes, request))
    trusted = [node for node in able if not node.set_aside]
    return trusted if len(trusted) >= request.nodes else able


def capacity(nodes: Sequence[Node], request: Request) -> int:
    slots = [node.slots(request) for node in usable(nodes, request)]
    trials = sum(slots) // request.nodes
    while sum(min(count, trials) for count in slots) < trials * request.nodes:  # a trial takes a node only once
        trials -= 1
    return trials


def _shortage(nodes: Sequence[Node], request: Request) -> str:
    where = "one node" if request.nodes == 1 else f"each of {request.nodes} nodes"
    lines = [f"A trial needs {_show(needs(request))} on {where}, but there is only:"]
    for node in nodes:
        remark = node.problem
        if not remark and _refuses_count(node.chip, request):
            remark = f"the cards of a {node.chip} work together only as 1, 2, 4 or 8"
        if not remark and not node.slots(request) and node.resources.get("NPU", 0) >= cards_needed(request) > 1:
            remark = f"NPUs {','.join(node.cards['NPU'])}; two or four must lie within 0-3 or within 4-7"
        lines.append(f"  {node.name}: {_show(node.resources)}" + (f" ({remark})" if remark else ""))
    if not nodes:
        lines.append("  no node that answers")
    lines.append(
        "Change trial.resources or trial.nodes, join a larger cluster with --address, "
        "or declare devices that were not detected, as in --resources NPU=8."
    )
    return "\n".join(lines)


def _show(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items() if amount) or "nothing"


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
