"""How fast a run goes, and when its silence is a hang. Times are passed in."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Callable

_PAUSES = 5  # a silence may be this many times the longest so far
_IDLE_SECONDS = 30 * 60  # silent, and using no CPU
_BUSY_SECONDS = 2 * 3600  # silent but computing: a long evaluation, or ranks that spin on a dead peer
_COMPILING_SECONDS = 12 * 3600  # the same before two steps are seen: compilation, or a whole epoch in sink mode
_RANK_DIED_SECONDS = 30  # after a rank has died, and its peers may wait half an hour for it
_IDLE_CORES = 0.02
_CPU_SAMPLE_SECONDS = 60
# Lines are timed when we read them, which may be in bursts: only longer spans can be trusted.
_SHORTEST_SPAN_SECONDS = 0.5
_FEWEST_SPANS = 3


class Watchdog:
    def __init__(self, now: float, *, hang_minutes: float | None, alone: bool) -> None:
        self._limit = None if hang_minutes is None else hang_minutes * 60
        self._alone = alone
        self._heard = now
        self._longest_pause = 0.0
        self.step = 0
        self._span: tuple[int, float] | None = None  # the step at which it began, and when
        self._step_seconds: deque[float] = deque(maxlen=1000)
        self._cpu: tuple[float, float] | None = None  # seconds used, and when
        self._computed = now

    def hear(self, now: float, step: int = 0, trainers_time: float | None = None) -> None:
        """Notes some output. The trainer's own clock, if it has one, times the steps, as it leaves out the probe."""
        self._longest_pause = max(self._longest_pause, now - self._heard)
        self._heard = self._computed = now
        self._cpu = None
        if step <= self.step:
            return
        self.step = step
        at = now if trainers_time is None else trainers_time
        if self._span and trainers_time is None and now - self._span[1] < _SHORTEST_SPAN_SECONDS:
            return
        if self._span:
            self._step_seconds.append((at - self._span[1]) / (step - self._span[0]))
        self._span = (step, at)

    @property
    def step_seconds(self) -> float | None:
        return statistics.median(self._step_seconds) if len(self._step_seconds) >= _FEWEST_SPANS else None

    def silence(self, now: float) -> float:
        return now - self._heard

    def is_stalled(self, now: float) -> bool:
        """Whether the silence is long enough to count as a hang, given that a rank has died."""
        return self.silence(now) > max(_RANK_DIED_SECONDS, _PAUSES * self._longest_pause)

    def hangs(self, now: float, cpu_seconds: Callable[[], float]) -> bool:
        silence = self.silence(now)
        # Of a trial's several nodes only one may print, so the others' silence alone says nothing.
        speaks = self._alone or self.step > 0
        if self._limit is not None and speaks:
            return silence > self._limit
        idle_limit = self._limit or max(_IDLE_SECONDS, _PAUSES * self._longest_pause)
        self._sample(now, cpu_seconds, min(_CPU_SAMPLE_SECONDS, idle_limit / 4))
        if now - self._computed > idle_limit:
            return True
        busy_limit = _BUSY_SECONDS if self._step_seconds else _COMPILING_SECONDS
        return speaks and silence > max(busy_limit, _PAUSES * self._longest_pause)

    def _sample(self, now: float, cpu_seconds: Callable[[], float], interval: float) -> None:
        if now - (self._cpu[1] if self._cpu else self._heard) < interval:
            return
        used = cpu_seconds()
        # The total also falls, when a process ends: that is no idleness either.
        if self._cpu and abs(used - self._cpu[0]) > _IDLE_CORES * (now - self._cpu[1]):
            self._computed = now
        self._cpu = (used, now)
