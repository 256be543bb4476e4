"""The contract between the driver and the places where trials run."""

from __future__ import annotations

import queue
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, suppress

from autotune.core.spec import Ended, LaunchSpec, NodeFacts, Progress, Request, TrialSpec

Message = Progress | Ended


class Engine(AbstractContextManager["Engine"], ABC):
    """Used from one thread. Every trial that is started gets exactly one `Ended`, and no news after it."""

    def __init__(self) -> None:
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()

    @abstractmethod
    def capacity(self, request: Request) -> int:
        """How many such trials can run at once, as the nodes stand now. Raises BrokenSetupError if none can."""

    @abstractmethod
    def inspect(self, launch: LaunchSpec | None) -> tuple[NodeFacts, ...]:
        """Every node. Those that are large enough for `launch` also say whether it can run there."""

    @abstractmethod
    def start(self, spec: TrialSpec) -> None:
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
