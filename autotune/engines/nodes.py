"""What a machine offers, and how many trials fit on it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from autotune.core.errors import BrokenSetupError
from autotune.core.spec import MASKS, Request

Cards = tuple[str, ...]  # as a mask names them: numbers, or a GPU's UUID

_FIRST_GENERATION = re.compile(r"(Ascend)?910(Pro|Premium)?[AB]")  # A plain "910" may be an A3.
_LATER_GENERATION = re.compile(r"(Ascend)?910(B\d|_93)\w*")


@dataclass(frozen=True)
class Node:
    name: str
    resources: Mapping[str, float]
    cards: Mapping[str, Cards] = field(default_factory=dict)  # for each of NPU and GPU
    problem: str = ""  # why no trial can run there
    set_aside: bool = False  # it keeps failing, or lacks the command: used only if nothing else will do
    chip: str = ""  # as npu-smi names it, if it is known

    def slots(self, request: Request) -> int:
        """How many such trials it can hold at once."""
        # 0.3 / 0.1 is just under 3 in binary.
        fits = [int(self.resources.get(name, 0) / amount + 1e-9) for name, amount in needs(request).items()]
        if count := cards_needed(request):
            groups = _groups(self.cards.get(request.device, ()), request, self.chip)
            fits.append(sum(len(group) // count for group in groups))
        return min(fits)


def needs(request: Request) -> dict[str, float]:
    """On each node. A trial that names only cards is not limited by CPUs."""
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
