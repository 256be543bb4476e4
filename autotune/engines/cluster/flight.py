"""One trial on Ray, from asking for devices to giving them back."""

from __future__ import annotations

import math
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray

from autotune import worker
from autotune.engines.cluster.grant import CancelledError, Grantor, LostError, Part
from autotune.engines.cluster.roster import Roster
from autotune.engines.cluster.runner import Bulletin
from autotune.engines.endings import WAITING, broken
from autotune.engines.messages import Open
from autotune.engines.mirror import write_pieces
from autotune.engines.nodes import Node
from autotune.values.errors import BrokenSetupError
from autotune.values.layout import TrialFolder
from autotune.values.spec import Progress, TrialSpec
from autotune.values.stored import to_json, write_atomically
from autotune.values.trial import Cost, Ending, Fault, Outcome
from autotune.worker import Placement


class Flight:
    def __init__(self, spec: TrialSpec, roster: Roster, opening: Open, emit: Callable[[Progress], None]) -> None:
        self._spec = spec
        self._roster = roster
        self._opening = opening
        self._emit = emit
        self._cancelled = threading.Event()
        self._grantor = Grantor(spec, roster, opening.patience, self._cancelled, self._say_waiting)
        self._said_waiting = False
        self._began = math.inf
        self._step = 0
        self._speaker: int | None = None  # the node whose progress is passed on

    def cancel(self) -> None:
        self._cancelled.set()

    def run(self) -> Outcome:
        try:
            with self._grantor.parts() as parts:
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
        names = [part.name for part, own in zip(parts, outcomes, strict=True) if fault in (None, own.fault)]
        return self._recorded(outcome, names)

    def _say_waiting(self) -> None:
        if not self._said_waiting:
            self._emit(Progress(self._spec.number, note=WAITING))
        self._said_waiting = True

    def _launch(self, parts: list[Part]) -> None:
        environ = self._opening.environ if isinstance(self._opening.where, Node) else None
        if environ is None:
            self._find_who_shares_folder(parts)
        first, port, master = parts[0], None, "127.0.0.1"
        if len(parts) > 1:
            port = self._grantor.answer_of(first, first.runner.lease_port.remote(first.name))
            master = first.member.address
        if self._cancelled.is_set():
            raise CancelledError
        self._began = time.monotonic()
        starts = [
            part.runner.start.remote(self._spec, Placement(part.name, part.cards, rank, master, port, environ))
            for rank, part in enumerate(parts)
        ]
        for part, start in zip(parts, starts, strict=True):
            self._grantor.answer_of(part, start)

    def _find_who_shares_folder(self, parts: list[Part]) -> None:
        mark = self._spec.folder / f".driver-{uuid.uuid4().hex}"
        mark.mkdir(parents=True)
        try:
            self._grantor.ask_each(parts, lambda runner: runner.prepare.remote(mark))
        finally:
            mark.rmdir()

    def _follow(self, parts: list[Part]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        asked: dict[Any, tuple[int, float]] = {}
        stopping = False
        while len(outcomes) < len(parts):
            for rank in set(range(len(parts))) - set(outcomes) - {rank for rank, _ in asked.values()}:
                asked[parts[rank].runner.bulletin.remote()] = (rank, time.monotonic())
            for answer in ray.wait(list(asked), timeout=0.2)[0]:
                rank, _ = asked.pop(answer)
                if outcome := self._take(parts[rank], rank, answer):
                    outcomes[rank] = outcome
            for answer, (rank, since) in list(asked.items()):
                if time.monotonic() - since > self._opening.patience and not ray.wait([answer], timeout=1)[0]:
                    del asked[answer]
                    outcomes[rank] = self._lost(LostError(parts[rank].name, "stopped answering"))
            failed = any(outcome.ending is not Ending.FINISHED for outcome in outcomes.values())
            if not stopping and (failed or self._cancelled.is_set()):
                stopping = True
                for part in parts:
                    part.runner.cancel.remote()
        return [outcomes[rank] for rank in range(len(parts))]

    def _take(self, part: Part, rank: int, answer: Any) -> Outcome | None:
        try:
            bulletin: Bulletin = self._grantor.answer_of(part, answer)
        except LostError as error:
            return self._lost(error)
        write_pieces(self._spec.folder, bulletin.pieces)
        for progress in bulletin.progress:
            if self._speaker is None and progress.loss:
                self._speaker = rank
            if rank == (self._speaker or 0):
                self._step = max(self._step, progress.step)
                self._emit(progress)
        return bulletin.outcome

    def _conclude(self, parts: list[Part], outcomes: list[Outcome]) -> Outcome:
        outcome = worker.combine(self._spec, outcomes)
        with suppress(OSError):  # the driver still gets it
            write_atomically(TrialFolder(self._spec.folder).outcome, to_json(outcome))
        reachable = [part for part, own in zip(parts, outcomes, strict=True) if own.fault is not Fault.LOST]
        with suppress(LostError):
            self._grantor.ask_each(reachable, lambda runner: runner.clean_up.remote(self._spec, outcome))
        return outcome

    def _lost(self, error: LostError) -> Outcome:
        cost = Cost(self._step, max(0.0, time.monotonic() - self._began), self._spec.request.devices)
        if isinstance(self._opening.where, Node):  # elsewhere its guardian keeps the cards until they are free
            worker.sweep(self._spec.folder)
        return replace(broken(Fault.LOST, str(error), (error.node,)), cost=cost)

    def _recorded(self, outcome: Outcome, names: list[str]) -> Outcome:
        aside = self._roster.record(self._spec.plan, outcome, names)
        if not aside:
            return outcome
        return replace(outcome, detail=f"{outcome.detail}; {' and '.join(aside)} keeps failing and is set aside")
