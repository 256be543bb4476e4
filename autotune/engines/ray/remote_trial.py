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
from autotune.core.errors import BrokenSetupError
from autotune.core.files import write_atomically
from autotune.core.layout import TrialFolder
from autotune.core.serialize import to_json
from autotune.core.spec import Progress, TrialSpec
from autotune.core.trial import Cost, Ending, Fault, Outcome
from autotune.engines.endings import WAITING, broken
from autotune.engines.nodes import Node
from autotune.engines.ray.actor import Update
from autotune.engines.ray.allocation import Allocator, CancelledError, LostError, Part
from autotune.engines.ray.file_sync import write_chunks
from autotune.engines.ray.messages import Open
from autotune.engines.ray.node_pool import NodePool
from autotune.worker import Placement


class RemoteTrial:
    def __init__(self, spec: TrialSpec, pool: NodePool, opening: Open, emit: Callable[[Progress], None]) -> None:
        self._spec = spec
        self._pool = pool
        self._opening = opening
        self._emit = emit
        self._cancelled = threading.Event()
        self._allocator = Allocator(spec, pool, opening.patience, self._cancelled, self._say_waiting)
        self._said_waiting = False
        self._began = math.inf
        self._step = self._steps_before = 0  # a trial may begin at a checkpoint
        self._reporter: int | None = None  # the node whose progress is passed on

    def cancel(self) -> None:
        self._cancelled.set()

    def run(self) -> Outcome:
        try:
            with self._allocator.parts() as parts:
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
            port = self._allocator.answer_of(first, first.actor.lease_port.remote(first.name))
            master = first.member.address
        if self._cancelled.is_set():
            raise CancelledError
        self._began = time.monotonic()
        starts = [
            part.actor.start.remote(self._spec, Placement(part.name, part.cards, rank, master, port, environ))
            for rank, part in enumerate(parts)
        ]
        for part, start in zip(parts, starts, strict=True):
            self._allocator.answer_of(part, start)

    def _find_who_shares_folder(self, parts: list[Part]) -> None:
        mark = self._spec.launch.folder / f".driver-{uuid.uuid4().hex}"
        mark.mkdir(parents=True)
        try:
            self._allocator.ask_each(parts, lambda actor: actor.prepare.remote(mark))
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
                    part.actor.cancel.remote()
        return [outcomes[rank] for rank in range(len(parts))]

    def _take(self, part: Part, rank: int, answer: Any) -> Outcome | None:
        try:
            next_update: Update = self._allocator.answer_of(part, answer)
        except LostError as error:
            return self._lost(error)
        write_chunks(self._spec.launch.folder, next_update.chunks)
        for progress in next_update.progress:
            if self._reporter is None and progress.loss:
                self._reporter, self._steps_before = rank, max(0, progress.loss[0][0] - 1)
            if rank == (self._reporter or 0):
                self._step = max(self._step, progress.step)
                self._emit(progress)
        return next_update.outcome

    def _conclude(self, parts: list[Part], outcomes: list[Outcome]) -> Outcome:
        outcome = worker.combine(self._spec, outcomes)
        with suppress(OSError):  # the driver still gets it
            write_atomically(TrialFolder(self._spec.launch.folder).outcome, to_json(outcome))
        reachable = [part for part, own in zip(parts, outcomes, strict=True) if own.fault is not Fault.LOST]
        with suppress(LostError):
            self._allocator.ask_each(reachable, lambda actor: actor.clean_up.remote(self._spec, outcome))
        return outcome

    def _lost(self, error: LostError) -> Outcome:
        seconds = max(0.0, time.monotonic() - self._began)
        cost = Cost(self._step - self._steps_before, seconds, self._spec.launch.request.devices)
        if isinstance(self._opening.where, Node):  # elsewhere its supervisor keeps the cards until they are free
            worker.sweep(self._spec.launch.folder)
        return replace(broken(Fault.LOST, str(error), (error.node,)), cost=cost)

    def _recorded(self, outcome: Outcome, names: list[str]) -> Outcome:
        aside = self._pool.record(self._spec.plan, outcome, names)
        if not aside:
            return outcome
        return replace(outcome, detail=f"{outcome.detail}; {' and '.join(aside)} keeps failing and is set aside")
