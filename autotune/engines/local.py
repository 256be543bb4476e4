"""Trials on this machine, without Ray: one thread watches each."""

from __future__ import annotations

import threading

from autotune.core.errors import BrokenSetupError
from autotune.core.spec import Ended, JobSpec, LaunchSpec, NodeFacts, Progress, Request
from autotune.core.trial import Ending, Fault, Outcome
from autotune.engines.devices import Cards, Node, capacity, choose_cards, needs
from autotune.engines.engine import WAITING, Engine, always_ending, broken
from autotune.worker import Placement, run_trial


class LocalEngine(Engine):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node
        self._changed = threading.Condition()
        self._cancels: dict[int, threading.Event] = {}  # of every trial that has not ended
        self._granted: dict[int, tuple[Request, Cards]] = {}

    def capacity(self, request: Request) -> int:
        return capacity([self._node], request)

    def inspect(self, launch: LaunchSpec | None) -> tuple[NodeFacts, ...]:
        return (self._node.facts(launch),)

    def start(self, spec: JobSpec) -> None:
        with self._changed:
            self._cancels[spec.number] = threading.Event()
            try:
                threading.Thread(target=self._run_to_end, args=(spec,), daemon=True).start()
            except BaseException:  # as Ctrl-C can: `close` must not wait for a thread that never ran
                self._cancels.pop(spec.number).set()
                raise

    def cancel(self, number: int) -> None:
        with self._changed:
            if number in self._cancels:
                self._cancels[number].set()
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            for number in self._cancels:
                self.cancel(number)
            self._changed.wait_for(lambda: not self._cancels)

    def _run_to_end(self, spec: JobSpec) -> None:
        outcome = always_ending(lambda: self._run(spec))
        with self._changed:
            self._granted.pop(spec.number, None)
            self._cancels.pop(spec.number, None)
            self._messages.put(Ended(spec.number, outcome))
            self._changed.notify_all()

    def _run(self, spec: JobSpec) -> Outcome:
        try:
            self.capacity(spec.launch.request)
        except BrokenSetupError as error:
            return broken(Fault.SETUP, str(error))
        with self._changed:
            cancel = self._cancels[spec.number]
            if self._room_for(spec.launch.request) is None:
                self._messages.put(Progress(spec.number, note=WAITING))
            while (cards := self._room_for(spec.launch.request)) is None and not cancel.is_set():
                self._changed.wait()
            if cards is None or cancel.is_set():
                return Outcome(Ending.CANCELLED)
            self._granted[spec.number] = (spec.launch.request, cards)
        return run_trial(spec, self._messages.put, cancel.is_set, Placement(self._node.name, cards))

    def _room_for(self, request: Request) -> Cards | None:
        left = dict(self._node.resources)
        free = set(self._node.cards.get(request.device, ()))
        for other, cards in self._granted.values():
            for name, amount in needs(other).items():
                left[name] -= amount
            if other.device == request.device:
                free -= set(cards)
        rest = Node(self._node.name, left, {request.device: tuple(free)}, chip=self._node.chip)
        return choose_cards(free, request, rest.chip) if rest.slots(request) else None
