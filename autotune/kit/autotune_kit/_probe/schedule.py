"""Which updates and evaluations of a trial are probed."""

from __future__ import annotations

import math
from collections import deque
from statistics import median

FIRST_UPDATES = 4
AFTER_OVERFLOW = 100  # updates that are probed at most, since an overflow may strike one batch in many
RISE = 10  # times the losses' usual spread
RECENT_LOSSES = 20


class Schedule:
    def __init__(self, first: int | None = None) -> None:
        """With `first`, every update from that one on is probed, and no other."""
        self._first, self._until = first, FIRST_UPDATES
        self._losses: deque[float] = deque(maxlen=RECENT_LOSSES)
        self._has_risen = False
        self.overflow_step: int | None = None  # the first whose loss was not finite

    def is_due(self, step: int) -> bool:
        """Later updates come in pairs, as an error must show twice, and end at each power of two."""
        if self._first:
            return step >= self._first
        return step <= self._until or is_power_of_two(step) or is_power_of_two(step + 1)

    def see_loss(self, step: int, loss: float) -> None:
        """The first loss that is not finite, and the first that rises sharply, have the next updates probed."""
        if not math.isfinite(loss):
            if self.overflow_step is None:
                self.overflow_step, self._until = step, step + AFTER_OVERFLOW
            return
        if not self._has_risen and len(self._losses) == RECENT_LOSSES:
            usual = median(self._losses)
            if loss - usual > max(RISE * median(abs(each - usual) for each in self._losses), abs(usual) / 2):
                self._has_risen, self._until = True, max(self._until, step + FIRST_UPDATES)
        self._losses.append(loss)

    def stop_following(self) -> None:
        """The overflow has been explained, or the weights are ruined, so more updates would add nothing."""
        self._until = FIRST_UPDATES


def is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0
