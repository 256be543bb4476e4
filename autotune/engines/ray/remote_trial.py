"""One trial on Ray, from asking for devices to giving them back."""

from __future__ import annotations

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from autotune.core.errors import BrokenSetupError
from autotune.core.files import write_atomically
from autotune.core.layout import TrialFolder
from autotune.core.serialize import to_json
from autotune.core.spec import JobSpec, Progress, TrialSpec
from autotune.core.trial import Cost, Ending, Fault, Outcome
from autotune.engines.devices import Cards, Node, choose_cards, needs, usable
from autotune.engines.engine import WAITING, broken
from autotune.engines.ray.actor import TrialActor, Update, write_chunks
from autotune.engines.ray.broker_process import Open
from autotune.engines.ray.node_pool import NodePool
from autotune.worker import Placement, sweep
from autotune.worker.outcomes import combine

_PREFERENCE_SECONDS = 3.0  # to wait for better devices than a trial must have
_RETRY_SECONDS = 15.0
_ANSWER_SECONDS = 120  # for a call to an actor, whose process may have to start first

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

    rank: int
    node: Node
    actor: Any
    cards: Cards | None = None  # those of its grant that can work together


class RemoteTrial:
    def __init__(self, spec: JobSpec, pool: NodePool, opening: Open, emit: Callable[[Progress], None]) -> None:
        self._spec = spec
        self._pool = pool
        self._opening = opening
        self._emit = emit
        self._cancelled = threading.Event()
        self._run_key = (spec.plan.recipe, spec.plan.seed) if isinstance(spec, TrialSpec) else None
        self._said_waiting = False
        self._began = math.inf
        self._step = self._steps_before = 0  # a trial may begin at a checkpoint
        self._reporter: int | None = None  # the node whose progress is passed on

    def cancel(self) -> None:
        self._cancelled.set()

    def run(self) -> Outcome:
        try:
            with self._allocated() as parts:
                self._launch(parts)
                outcomes = self._follow(parts)
                outcome = outcomes[0] if len(parts) == 1 else self._conclude(parts, outcomes)
        except CancelledError:
            return Outcome(Ending.CANCELLED)
        except BrokenSetupError as error:
            return broken(Fault.SETUP, str(error))
        except LostError as error:
            return self._recorded(self._lost(error), [error.node])
        # A node that was only stopped for another's sake is not to blame.
        fault = outcome.fault if outcome.ending is Ending.INFRASTRUCTURE else None
        names = [part.node.name for part, own in zip(parts, outcomes, strict=True) if fault in (None, own.fault)]
        return self._recorded(outcome, names)

    @contextmanager
    def _allocated(self) -> Iterator[list[Part]]:
        """Holds devices on all nodes or on none. Raises BrokenSetupError once too few live nodes are large enough."""
        request = self._spec.launch.request
        avoid, spare = self._pool.health.failed_on(self._run_key), 0
        misaligned: set[str] = set()
        while True:
            with ExitStack() as held:
                parts = self._reserve(held, avoid, spare)
                granted = self._ask_each(parts, lambda part: part.actor.granted.remote(request.device))
                for part, cards in zip(parts, granted, strict=True):
                    part.cards = choose_cards(cards, request, part.node.chip)
                if parts and all(part.cards is not None for part in parts):
                    yield parts
                    return
            if parts:  # Ray knows nothing of a server's halves, but among more cards there may be a whole group
                misaligned |= {part.node.name for part in parts if part.cards is None}
                spare += 1
            else:
                if spare and avoid:  # no whole group anywhere, and each attempt starts a process on a node
                    self._say_waiting()
                    self._cancelled.wait(_RETRY_SECONDS)
                avoid, misaligned, spare = misaligned, set(), 0

    def _ask_each(self, parts: Sequence[Part], call: Callable[[Part], Any]) -> list[Any]:
        answers = [call(part) for part in parts]
        return [self._answer_of(part, answer) for part, answer in zip(parts, answers, strict=True)]

    def _answer_of(self, part: Part, answer: Any) -> Any:
        try:
            return ray.get(answer, timeout=_ANSWER_SECONDS)
        except RayError as error:
            cause = getattr(error, "cause", None)
            how = f"failed: {cause}" if cause else "died, or its node did"
            raise LostError(part.node.name, "stopped answering" if isinstance(error, TimeoutError) else how) from None

    def _reserve(self, held: ExitStack, avoid: set[str], spare: int) -> list[Part]:
        """Asks Ray for the parts. It gives up if the nodes change meanwhile, or `avoid` or `spare` takes long."""
        request = self._spec.launch.request
        members = self._usable()
        wanted = [node.ray_id for node in members.values() if node.name not in avoid]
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
            late = time.monotonic() - began > _PREFERENCE_SECONDS
            if self._usable().keys() != members.keys() or (late and (spare or len(wanted) < len(members))):
                return []
            if late:
                self._say_waiting()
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
            parts.append(Part(rank, members[node_ids[rank]], actor))
        return parts

    def _usable(self) -> dict[str, Node]:
        if self._cancelled.is_set():
            raise CancelledError
        return {node.ray_id: node for node in usable(self._pool.members(), self._spec.launch.request)}

    def _say_waiting(self) -> None:
        if not self._said_waiting:
            self._emit(Progress(self._spec.number, note=WAITING))
        self._said_waiting = True

    def _launch(self, parts: list[Part]) -> None:
        environ = self._opening.environ if isinstance(self._opening.where, Node) else None
        if environ is None:
            self._find_who_shares_folder(parts)
        first, port, master = parts[0].node, None, "127.0.0.1"
        if len(parts) > 1:
            port, master = self._answer_of(parts[0], parts[0].actor.lease_port.remote(first.name)), first.address
        if self._cancelled.is_set():
            raise CancelledError
        self._began = time.monotonic()
        places = [Placement(part.node.name, part.cards or (), part.rank, master, port, environ) for part in parts]
        self._ask_each(parts, lambda part: part.actor.start.remote(self._spec, places[part.rank]))

    def _find_who_shares_folder(self, parts: list[Part]) -> None:
        mark = self._spec.launch.folder / f".driver-{uuid.uuid4().hex}"
        mark.mkdir(parents=True)
        try:
            self._ask_each(parts, lambda part: part.actor.prepare.remote(mark))
        finally:
            mark.rmdir()

    def _follow(self, parts: list[Part]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        asked: dict[Any, tuple[int, float]] = {}
        stopping = False
        while len(outcomes) < len(parts):
            for rank in set(range(len(parts))) - set(outcomes) - {rank for rank, _ in asked.values()}:
                asked[parts[rank].actor.next_update.remote()] = (rank, time.monotonic())
            for answer in ray.wait(list(asked), timeout=0.2)[0]:
                rank, _ = asked.pop(answer)
                if outcome := self._take(parts[rank], answer):
                    outcomes[rank] = outcome
            for answer, (rank, since) in list(asked.items()):
                if time.monotonic() - since > self._opening.patience and not ray.wait([answer], timeout=1)[0]:
                    del asked[answer]
                    outcomes[rank] = self._lost(LostError(parts[rank].node.name, "stopped answering"))
            failed = any(outcome.ending is not Ending.FINISHED for outcome in outcomes.values())
            if not stopping and (failed or self._cancelled.is_set()):
                stopping = True
                for part in parts:
                    part.actor.cancel.remote()
        return [outcomes[rank] for rank in range(len(parts))]

    def _take(self, part: Part, answer: Any) -> Outcome | None:
        try:
            update: Update = self._answer_of(part, answer)
        except LostError as error:
            return self._lost(error)
        write_chunks(self._spec.launch.folder, update.chunks)
        for progress in update.progress:
            if self._reporter is None and progress.loss:
                self._reporter, self._steps_before = part.rank, max(0, progress.loss[0][0] - 1)
            if part.rank == (self._reporter or 0):
                self._step = max(self._step, progress.step)
                self._emit(progress)
        return update.outcome

    def _conclude(self, parts: list[Part], outcomes: list[Outcome]) -> Outcome:
        outcome = combine(self._spec, outcomes)
        with suppress(OSError):  # the driver still gets it
            write_atomically(TrialFolder(self._spec.launch.folder).outcome, to_json(outcome))
        reachable = [part for part, own in zip(parts, outcomes, strict=True) if own.fault is not Fault.LOST]
        with suppress(LostError):
            self._ask_each(reachable, lambda part: part.actor.clean_up.remote(self._spec, outcome))
        return outcome

    def _lost(self, error: LostError) -> Outcome:
        seconds = max(0.0, time.monotonic() - self._began)
        cost = Cost(self._step - self._steps_before, seconds, self._spec.launch.request.devices)
        if isinstance(self._opening.where, Node):  # elsewhere its supervisor keeps the cards until they are free
            sweep(self._spec.launch.folder)
        return replace(broken(Fault.LOST, str(error), (error.node,)), cost=cost)

    def _recorded(self, outcome: Outcome, names: list[str]) -> Outcome:
        aside = self._pool.record(self._run_key, outcome, names)
        if not aside:
            return outcome
        return replace(outcome, detail=f"{outcome.detail}; {' and '.join(aside)} keeps failing and is set aside")
