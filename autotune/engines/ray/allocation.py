"""Getting a trial its devices from Ray: on all of its nodes, or on none."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from autotune.core.spec import TrialSpec
from autotune.engines.nodes import Cards, choose_cards, needs, usable
from autotune.engines.ray.actor import TrialActor
from autotune.engines.ray.node_pool import Member, NodePool

_BRIEFLY = 3.0  # seconds to wait for better devices than a trial must have
_BETWEEN_LOOKS = 15.0

_RemoteActor: Any = ray.remote(TrialActor)


class CancelledError(Exception):
    pass


class LostError(Exception):
    def __init__(self, node: str, how: str) -> None:
        super().__init__(f"its worker on {node} {how}")
        self.node = node


@dataclass
class Part:
    """A trial's share of one node."""

    member: Member
    actor: Any
    cards: Cards = ()

    @property
    def name(self) -> str:
        return self.member.node.name


@dataclass(frozen=True)
class Allocator:
    spec: TrialSpec
    pool: NodePool
    patience: float
    cancelled: threading.Event
    on_waiting: Callable[[], None]

    @contextmanager
    def parts(self) -> Iterator[list[Part]]:
        """In order of node rank. Raises BrokenSetupError as soon as the live nodes are too few or too small."""
        request = self.spec.launch.request
        avoid, spare = self.pool.failed_on(self.spec.plan), 0
        misaligned: set[str] = set()
        while True:
            with ExitStack() as held:
                parts = self._ask(held, avoid, spare)
                granted = self.ask_each(parts, lambda actor: actor.granted.remote(request.device))
                chosen = [choose_cards(c, request, p.member.node.chip) for p, c in zip(parts, granted, strict=True)]
                if parts and None not in chosen:
                    yield [Part(p.member, p.actor, cards or ()) for p, cards in zip(parts, chosen, strict=True)]
                    return
            if parts:  # Ray knows nothing of a server's halves, but among more cards there may be a whole group
                misaligned |= {part.name for part, cards in zip(parts, chosen, strict=True) if cards is None}
                spare += 1
            else:
                if spare and avoid:  # no whole group anywhere, and each look starts a process on a node
                    self.on_waiting()
                    self.cancelled.wait(_BETWEEN_LOOKS)
                avoid, misaligned, spare = misaligned, set(), 0

    def ask_each(self, parts: Sequence[Part], call: Callable[[Any], Any]) -> list[Any]:
        answers = [call(part.actor) for part in parts]
        return [self.answer_of(part, answer) for part, answer in zip(parts, answers, strict=True)]

    def answer_of(self, part: Part, answer: Any) -> Any:
        try:
            return ray.get(answer, timeout=self.patience)
        except RayError as error:
            raise lost(part, error) from None

    def _ask(self, held: ExitStack, avoid: set[str], spare: int) -> list[Part]:
        """Nothing if the nodes change meanwhile, or if a wish (`avoid`, `spare`) is not met soon."""
        request = self.spec.launch.request
        members = self._usable()
        wanted = [member.id for member in members.values() if member.node.name not in avoid]
        if len(wanted) < request.nodes:
            wanted = list(members)
        bundle = needs(request)
        bundle[request.device] = bundle.get(request.device, 0) + spare
        group = placement_group(
            [bundle] * request.nodes,
            strategy="STRICT_SPREAD",
            bundle_label_selector=[{"ray.io/node-id": f"in({','.join(wanted)})"}] * request.nodes,
        )
        held.callback(remove_placement_group, group)
        began, ready = time.monotonic(), group.ready()
        while not ray.wait([ready], timeout=0.2)[0]:
            late = time.monotonic() - began > _BRIEFLY
            if self._usable().keys() != members.keys() or (late and (spare or len(wanted) < len(members))):
                return []
            if late:
                self.on_waiting()
        node_ids = placement_group_table(group)["bundles_to_node_id"]
        if not all(node_id in members for node_id in node_ids.values()):
            return []  # one has died since
        others = {name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU")}
        parts = []
        for rank in range(request.nodes):
            actor = _RemoteActor.options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                resources=others,
                max_concurrency=2,  # a cancel must pass a call that waits for news
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            ).remote()
            held.callback(ray.kill, actor)
            parts.append(Part(members[node_ids[rank]], actor))
        return parts

    def _usable(self) -> dict[str, Member]:
        if self.cancelled.is_set():
            raise CancelledError
        members = self.pool.members()
        names = {node.name for node in usable([member.node for member in members], self.spec.launch.request)}
        return {member.id: member for member in members if member.node.name in names}


def lost(part: Part, error: RayError) -> LostError:
    if isinstance(error, TimeoutError):
        return LostError(part.name, "stopped answering")
    if cause := getattr(error, "cause", None):
        return LostError(part.name, f"failed: {cause}")
    return LostError(part.name, "died, or its node did")
