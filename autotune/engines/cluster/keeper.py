"""The process that speaks to Ray for one driver, and owns the embedded Ray. Its standard input is the connection."""

from __future__ import annotations

import os
import queue
import shutil
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import ray

from autotune.engines.cluster.embedded import EmbeddedRay
from autotune.engines.cluster.flight import Flight
from autotune.engines.cluster.joining import join
from autotune.engines.cluster.roster import Roster
from autotune.engines.endings import always_ending
from autotune.engines.messages import Cancel, Failed, Inspect, Inspected, Open, Order, Report
from autotune.engines.nodes import Node
from autotune.values.errors import BrokenSetupError
from autotune.values.spec import Ended, TrialSpec
from autotune.worker import guardian


def main() -> None:
    connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Ray's processes must not hold the connection open
    Keeper(connection).run()


class Keeper:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._opening: Open = connection.recv()
        self._folder = Path.cwd()
        self._outbox: queue.Queue[Report] = queue.Queue()  # a stopped driver must not hold up the trials
        self._roster = Roster(self._opening, self._outbox.put)
        self._flights: dict[int, Flight] = {}
        self._embedded: EmbeddedRay | None = None
        self._closing = False

    def run(self) -> NoReturn:
        for job in (self._take_orders, self._send_reports):
            threading.Thread(target=job, daemon=True).start()
        try:
            self._start_ray()
            signal.signal(signal.SIGTERM, self._begin_closing)
            threading.Thread(target=self._roster.keep_current, daemon=True).start()
            while not self._closing or self._flights:
                self._check_ray()
                for flight in list(self._flights.values()) if self._closing else ():
                    flight.cancel()
                time.sleep(0.1)
        except BrokenSetupError as error:
            self._outbox.put(Failed(str(error)))
        except Exception as error:
            self._outbox.put(Failed(f"Ray failed: {type(error).__name__}: {error}"))
        self._outbox.join()
        self._vanish()

    def _start_ray(self) -> None:
        where = self._opening.where
        if isinstance(where, Node):
            self._embedded = EmbeddedRay(where, self._folder)
            ray.init(self._embedded.address, _temp_dir=str(self._folder), log_to_driver=False)
        else:
            join(where, self._give_up)
        self._roster.call_roll()

    def _check_ray(self) -> None:
        if self._embedded:
            for name, _ in self._embedded.dead_processes():  # type: ignore[no-untyped-call]
                raise BrokenSetupError(f"the embedded Ray's {name} died")
        elif self._roster.silence() > self._opening.patience:
            raise BrokenSetupError(f"The Ray cluster at {self._opening.where} has stopped answering.")

    def _begin_closing(self, *_: object) -> None:
        self._closing = True

    def _give_up(self, reason: str) -> NoReturn:
        self._outbox.put(Failed(reason))
        self._outbox.join()
        self._vanish()

    def _vanish(self) -> NoReturn:
        """Each trial's guardian is outside this family, and ends its trial when the worker goes."""
        family = set(guardian.descendants(os.getpid()))
        for pid in family:
            guardian.send(pid, signal.SIGKILL)
        deadline = time.monotonic() + 10
        while any(map(guardian.is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.01)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(0)

    def _take_orders(self) -> None:
        try:
            while True:
                self._obey(self._connection.recv())
        finally:
            self._vanish()  # as a rule, the driver has died

    def _obey(self, order: Order) -> None:
        if isinstance(order, TrialSpec):
            self._flights[order.number] = Flight(order, self._roster, self._opening, self._outbox.put)
            threading.Thread(target=self._see_through, args=(order.number,), daemon=True).start()
        elif isinstance(order, Inspect):
            inspect = self._roster.inspect
            threading.Thread(target=lambda: self._outbox.put(Inspected(inspect(order.spec))), daemon=True).start()
        elif isinstance(order, Cancel) and (flight := self._flights.get(order.number)):
            flight.cancel()

    def _see_through(self, number: int) -> None:
        self._outbox.put(Ended(number, always_ending(self._flights[number].run)))
        del self._flights[number]

    def _send_reports(self) -> None:
        while True:
            with suppress(OSError):
                self._connection.send(self._outbox.get())
            self._outbox.task_done()
