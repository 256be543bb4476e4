"""How much time an early stop would have saved, by the log's own clock."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Saving:
    seconds: float  # that the log goes on for after the stop
    of_seconds: float  # from its first record to its last
    unlogged_seconds: float | None  # that the rest of a full run would take at the same pace


class Stopwatch:
    """Times the attempt that is stopped. The wait before a restart, and what follows one, are not its cost."""

    def __init__(self) -> None:
        self._stopped_at: float | None = None
        self._is_over = False
        self.restart()

    def restart(self) -> None:
        self._is_over = self._stopped_at is not None
        if not self._is_over:
            self._elapsed = 0.0
            self._latest: float | None = None
            self._first_step = self._step = 0

    def tick(self, step: int, time: float) -> None:
        if self._is_over or not math.isfinite(time):
            return
        if self._latest is None:
            self._first_step = step
        elif time > self._latest:
            self._elapsed += time - self._latest
        elif self._latest - time < 3600:
            return  # a slower rank; a longer way back is a new year, or a clock that was set
        self._latest, self._step = time, step

    def stop(self) -> None:
        self._stopped_at = self._elapsed

    def saving(self, steps: int | None) -> Saving | None:
        if self._stopped_at is None or not self._elapsed:
            return None
        unlogged = None
        if steps and self._first_step < self._step < steps:
            unlogged = (steps - self._step) * self._elapsed / (self._step - self._first_step)
        return Saving(self._elapsed - self._stopped_at, self._elapsed, unlogged)
