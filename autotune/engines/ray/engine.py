"""Trials on Ray, as the driver sees them.

Ray sets signal handlers, prints, and ends its process outright when it loses the cluster's head. So a broker process
speaks to it (`broker.py`), and the driver outlives whatever happens there.
"""

from __future__ import annotations

import os
import queue
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from autotune.core.errors import BadInputError, BrokenSetupError
from autotune.core.spec import Ended, JobSpec, LaunchSpec, NodeFacts, Request
from autotune.core.trial import Fault
from autotune.engines.devices import Node, capacity
from autotune.engines.engine import Engine, broken
from autotune.engines.ray.broker_process import BrokerProcess, Cancel, Inspect, Inspected, Members, Open, Report
from autotune.worker import sweep

_ANSWER_SECONDS = 600


class RayEngine(Engine):
    def __init__(self, where: str | Node, patience: float = 120) -> None:
        super().__init__()
        self._opening = Open(where, dict(os.environ), patience)
        self._lock = threading.Lock()
        self._running: dict[int, JobSpec] = {}
        self._nodes: tuple[Node, ...] = ()
        self._checked = False
        self._connect()

    def capacity(self, request: Request) -> int:
        self._reconnect()
        if not self._checked:  # later on, such a node is only left out: the study must not end because one joins
            unfit = [f"{node.name}: {node.problem}" for node in self._nodes if node.problem and node.slots(request)]
            if unfit:
                raise BrokenSetupError("\n".join(unfit))
            self._checked = True
        return capacity(self._nodes, request)

    def inspect(self, launch: LaunchSpec | None) -> tuple[NodeFacts, ...]:
        if isinstance(self._opening.where, Node):
            return (self._opening.where.facts(launch),)
        self._reconnect()
        self._broker.send(Inspect(launch))
        answer = self._answer()
        assert isinstance(answer, Inspected)
        return answer.facts

    def start(self, spec: JobSpec) -> None:
        while True:
            self._reconnect()
            with self._lock:
                if self._connected:
                    self._running[spec.number] = spec
                    break
        self._broker.send(spec)

    def cancel(self, number: int) -> None:
        self._broker.send(Cancel(number))

    def close(self) -> None:
        self._broker.stop(has_trials=bool(self._running))
        self._listener.join()
        self._broker.connection.close()

    def _connect(self) -> None:
        if isinstance(self._opening.where, str):
            _require_reachable(self._opening.where)
        else:
            with suppress(BrokenSetupError):  # Ray allows itself 30 s, which a busy machine with a cold disk can miss
                return self._start_broker()
        return self._start_broker()

    def _start_broker(self) -> None:
        self._answers: queue.SimpleQueue[Members | Inspected | BrokenSetupError] = queue.SimpleQueue()
        self._broker = BrokerProcess(self._opening)
        self._connected = True
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        try:
            self._answer()
        except BaseException:
            self.close()
            raise

    def _reconnect(self) -> None:
        """An embedded Ray that has died is replaced, and a cluster whose head came back is joined again."""
        if not self._connected:
            self.close()
            self._connect()

    def _answer(self) -> Members | Inspected:
        try:
            answer = self._answers.get(timeout=_ANSWER_SECONDS)
        except queue.Empty:
            raise BrokenSetupError(f"Ray gave no answer in {_ANSWER_SECONDS} s.") from None
        if isinstance(answer, BrokenSetupError):
            raise answer
        return answer

    def _listen(self) -> None:
        ready = False
        while not isinstance(report := self._receive(), BrokenSetupError):
            if isinstance(report, Members):
                self._nodes = report.nodes
                if not ready:
                    self._answers.put(report)
                ready = True
            elif isinstance(report, Inspected):
                self._answers.put(report)
            else:
                if isinstance(report, Ended):
                    self._running.pop(report.number, None)
                self._messages.put(report)
        self._lose_all(report)

    def _receive(self) -> Report:
        try:
            report: Report = self._broker.connection.recv()
        except (EOFError, OSError):
            return BrokenSetupError(f"Ray ended: {self._broker.last_message()}")
        return report

    def _lose_all(self, failure: BrokenSetupError) -> None:
        with self._lock:
            self._connected = False
            lost, self._running = self._running, {}
        self._answers.put(failure)
        for spec in lost.values():
            outcome = broken(Fault.LOST, str(failure))
            try:
                sweep(spec.launch.folder)
            except BrokenSetupError as error:
                outcome = broken(Fault.SETUP, str(error))
            self._messages.put(Ended(spec.number, outcome))


def _require_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or "/" in address:
        raise BadInputError(
            f"--address {address}: give the head's HOST:PORT, as in 10.0.0.5:6379, or auto, "
            "and run autotune on one of the cluster's nodes."
        )
    try:
        socket.create_connection((host, port), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise BrokenSetupError(
            f"No Ray cluster answers at {address} ({error}). Check the address and that the head has started, "
            "or leave out --address to run on this machine alone."
        ) from None
