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
from ray.exceptions import AuthenticationError

from autotune.core.errors import BrokenSetupError
from autotune.core.spec import Ended, ReplaySpec, TrialSpec
from autotune.engines.devices import Node
from autotune.engines.engine import always_ending
from autotune.engines.ray.broker_process import Cancel, Inspect, Inspected, Open, Order, Report
from autotune.engines.ray.embedded import EmbeddedRay
from autotune.engines.ray.node_pool import NodePool
from autotune.engines.ray.remote_trial import RemoteTrial
from autotune.worker.orphans import kill_session

_JOIN_SECONDS = 60


def main() -> None:
    connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Ray's processes must not hold the connection open
    Broker(connection).run()


class Broker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._opening: Open = connection.recv()
        self._folder = Path.cwd()
        self._outbox: queue.Queue[Report] = queue.Queue()  # a stopped driver must not hold up the trials
        self._pool = NodePool(self._opening, self._outbox.put)
        self._trials: dict[int, RemoteTrial] = {}
        self._embedded: EmbeddedRay | None = None
        self._closing = False

    def run(self) -> NoReturn:
        for job in (self._take_orders, self._send_reports):
            threading.Thread(target=job, daemon=True).start()
        try:
            self._start_ray()
            signal.signal(signal.SIGTERM, self._begin_closing)
            threading.Thread(target=self._pool.keep_current, daemon=True).start()
            while not self._closing or self._trials:
                self._check_ray()
                for trial in list(self._trials.values()) if self._closing else ():
                    trial.cancel()
                time.sleep(0.1)
        except BrokenSetupError as error:
            self._give_up(str(error))
        except Exception as error:
            self._give_up(f"Ray failed: {type(error).__name__}: {error}")
        self._outbox.join()
        self._exit()

    def _start_ray(self) -> None:
        where = self._opening.where
        if isinstance(where, Node):
            self._embedded = EmbeddedRay(where, self._folder)
            ray.init(self._embedded.address, _temp_dir=str(self._folder), log_to_driver=False)
        else:
            self._join(where)
        self._pool.discover()

    def _join(self, address: str) -> None:
        advice = (
            "Give the head's own port (6379 by default), and run autotune on one of the cluster's nodes, "
            "with the same Ray and Python and the cluster's token."
        )
        # Ray may neither join nor fail.
        timer = threading.Timer(
            _JOIN_SECONDS, self._give_up, [f"Could not join {address} in {_JOIN_SECONDS} s. {advice}"]
        )
        timer.start()
        try:
            ray.init(address, log_to_driver=False)
        except AuthenticationError:
            raise BrokenSetupError(
                f"The Ray cluster at {address} needs its token, and this machine has none or another one. "
                "Copy ~/.ray/auth_token from the head, or name the file in RAY_AUTH_TOKEN_PATH."
            ) from None
        except Exception as error:
            raise BrokenSetupError(f"Could not join {address}: {error}\n{advice}") from None
        finally:
            timer.cancel()

    def _check_ray(self) -> None:
        if self._embedded:
            for name, _ in self._embedded.dead_processes():  # type: ignore[no-untyped-call]
                raise BrokenSetupError(f"the embedded Ray's {name} died")
        elif self._pool.silence() > self._opening.patience:
            raise BrokenSetupError(f"The Ray cluster at {self._opening.where} has stopped answering.")

    def _begin_closing(self, *_: object) -> None:
        self._closing = True

    def _give_up(self, reason: str) -> NoReturn:
        self._outbox.put(BrokenSetupError(reason))
        self._outbox.join()
        self._exit()

    def _exit(self) -> NoReturn:
        """Kills our Ray. Each supervisor has a session of its own, and ends its trial when its worker goes."""
        kill_session(os.getpid())
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(0)

    def _take_orders(self) -> None:
        try:
            while True:
                self._handle(self._connection.recv())
        finally:
            self._exit()  # as a rule, the driver has died

    def _handle(self, order: Order) -> None:
        if isinstance(order, TrialSpec | ReplaySpec):
            self._trials[order.number] = RemoteTrial(order, self._pool, self._opening, self._outbox.put)
            threading.Thread(target=self._run_to_end, args=(order.number,), daemon=True).start()
        elif isinstance(order, Inspect):
            inspect = self._pool.inspect
            threading.Thread(target=lambda: self._outbox.put(Inspected(inspect(order.launch))), daemon=True).start()
        elif isinstance(order, Cancel) and (trial := self._trials.get(order.number)):
            trial.cancel()

    def _run_to_end(self, number: int) -> None:
        self._outbox.put(Ended(number, always_ending(self._trials[number].run)))
        del self._trials[number]

    def _send_reports(self) -> None:
        while True:
            with suppress(OSError):
                self._connection.send(self._outbox.get())
            self._outbox.task_done()
