"""Which updates and evaluations of a trial are probed."""

from __future__ import annotations

import math
from collections import deque
from statistics import median

FIRST_UPDATES = 4
AFTER_OVERFLOW = 100  # Up to this many updates are probed, since an overflow may strike one batch in many.
RISE = 10  # A loss rises sharply if it does so by this many times the usual spread.
RECENT_LOSSES = 20


class ProbeSchedule:
    def __init__(self, first: int | None = None) -> None:
        """With `first`, every update from that one on is probed, and no other."""
        self._first, self._until = first, FIRST_UPDATES
        self._losses: deque[float] = deque(maxlen=RECENT_LOSSES)
        self._has_risen = False
        self._has_overflowed = False
        self._calls = self._evaluations = 0  # the module calls without gradients in this step, and the evaluations
        self._usual_calls = math.inf  # Every step of training makes this many such calls, as to a teacher.

    def is_due(self, step: int) -> bool:
        """Later updates come in pairs, as an error must show twice, and end at each power of two."""
        if self._first:
            return step >= self._first
        return step <= self._until or is_power_of_two(step) or is_power_of_two(step + 1)

    def see_loss(self, step: int, loss: float) -> None:
        """The first loss that is not finite, and the first that rises sharply, have the next updates probed."""
        if not math.isfinite(loss):
            if not self._has_overflowed:
                self._has_overflowed, self._until = True, step + AFTER_OVERFLOW
            return
        if not self._has_risen and len(self._losses) == RECENT_LOSSES:
            usual = median(self._losses)
            if loss - usual > max(RISE * median(abs(each - usual) for each in self._losses), abs(usual) / 2):
                self._has_risen, self._until = True, max(self._until, step + FIRST_UPDATES)
        self._losses.append(loss)

    def begins_evaluation(self) -> bool:
        """Counts a module call without gradients. Returns whether it begins the 1st, 2nd, 4th... evaluation."""
        self._calls += 1
        self._evaluations += self._calls == self._usual_calls + 1
        return self._calls == self._usual_calls + 1 and is_power_of_two(self._evaluations)

    def end_step(self, is_counted: bool, is_explained: bool) -> None:
        """An update that a dynamic scale skips is made up for. Once an overflow is explained, no more are needed."""
        self._usual_calls, self._calls = min(self._usual_calls, self._calls), 0
        self._until = FIRST_UPDATES if is_explained else self._until + (not is_counted)


def is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0
