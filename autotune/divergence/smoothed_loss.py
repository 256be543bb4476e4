"""A loss in bounded memory, at one resolution however long the run is."""

from __future__ import annotations

import math
from bisect import bisect_right
from copy import copy

from autotune.divergence.length import begins_late

_MOST_BLOCKS = 64


class SmoothedLoss:
    """Means of equally many reports. Neighbours merge as the run grows, so a rule sees any run at one resolution."""

    def __init__(self) -> None:
        self.steps: list[int] = []  # the last of each block
        self.levels: list[float] = []
        self.width = 1
        self.first_step = 0
        self.first = math.nan
        self.from_the_start = False  # and not from a checkpoint, or the middle of a log
        self._sum = 0.0
        self._count = 0

    def add(self, step: int, value: float) -> bool:
        """Whether this report completed a block."""
        if not self.levels:
            self.first_step, self.first = step, value
        elif len(self.levels) == 1:
            self.from_the_start = not begins_late(self.first_step, step)
        self._sum += value / self.width
        self._count += 1
        if self._count < self.width:
            return False
        self.steps.append(step)
        self.levels.append(self._sum)
        self._sum, self._count = 0.0, 0
        if len(self.levels) == _MOST_BLOCKS:
            self.steps = self.steps[1::2]
            self.levels = [a / 2 + b / 2 for a, b in zip(self.levels[::2], self.levels[1::2], strict=True)]
            self.width *= 2
        return True

    def after_warm_up(self, until: int) -> SmoothedLoss:
        """The loss from the peak of its warm-up on, if it has halved since: its low start is then irrelevant."""
        climb = self.levels[: bisect_right(self.steps, until)]
        peak = climb.index(max(climb)) if climb else 0
        if not peak or min(self.levels[peak:]) > self.levels[peak] / 2:
            return self
        rest = copy(self)
        rest.steps, rest.levels, rest.first = self.steps[peak:], self.levels[peak:], self.levels[peak]
        return rest
