"""The contract between the driver and the places where trials run."""

from __future__ import annotations

import queue
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from autotune.core.spec import Ended, JobSpec, LaunchSpec, NodeFacts, Progress, Request
from autotune.core.trial import Ending, Fault, Outcome
from autotune.worker.failures import cause_of
from autotune.worker.outcomes import failed

Message = Progress | Ended

WAITING = "waiting for devices"


class Engine(AbstractContextManager["Engine"], ABC):
    """Used from one thread. Every job that is started gets exactly one `Ended`, and no news after it."""

    def __init__(self) -> None:
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()

    @abstractmethod
    def capacity(self, request: Request) -> int:
        """How many such trials can run at once, as the nodes stand now. Raises BrokenSetupError if none can."""

    @abstractmethod
    def inspect(self, launch: LaunchSpec | None) -> tuple[NodeFacts, ...]:
        """Every node. Those that are large enough for `launch` also say whether it can run there."""

    @abstractmethod
    def start(self, spec: JobSpec) -> None:
        """Returns at once. The trial waits if there is no room for it yet."""

    @abstractmethod
    def cancel(self, number: int) -> None:
        """Returns at once. A trial that has already ended is left as it is."""

    @abstractmethod
    def close(self) -> None:
        """Cancel every trial and wait. `poll` still gives their endings.

        Called again after an interruption, it waits only for this machine's processes.
        """

    def poll(self, timeout: float) -> list[Message]:
        """All news so far, as soon as there is any."""
        news = []
        with suppress(queue.Empty):
            news.append(self._messages.get(timeout=timeout))
            while True:
                news.append(self._messages.get_nowait())
        return news

    def __exit__(self, *_: object) -> None:
        try:
            self.close()
        except KeyboardInterrupt:  # a second Ctrl-C must not return the prompt while trainers are on their cards
            self.close()
            raise


def broken(fault: Fault, detail: str, nodes: tuple[str, ...] = ()) -> Outcome:
    return Outcome(Ending.INFRASTRUCTURE, fault=fault, detail=detail, nodes=nodes)


def always_ending(run: Callable[[], Outcome]) -> Outcome:
    """The driver waits for an ending, so even a fault of our own must give one."""
    try:
        return run()
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # Ray's timeouts are OSErrors too, but have no number
            return failed(cause_of(error))
        return broken(Fault.LOST, f"its worker failed: {type(error).__name__}: {error}")
