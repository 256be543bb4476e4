"""A bounded summary of a loss, and the robust statistics that the rules read from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

_MOST_BLOCKS = 64


class Trace:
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
            self.from_the_start = self.first_step <= max(2 * (step - self.first_step), 50)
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


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def lower_quartile(values: Sequence[float]) -> float:
    return sorted(values)[(len(values) - 1) // 4]


def jitter(values: Sequence[float]) -> float:
    """About one standard deviation of the noise, from second differences, which a steady trend does not enter."""
    bends = [abs(b - a) for a, b in pairwise(b - a for a, b in pairwise(values))]
    return mean(bends) / 2 if bends else 0.0


def drift(values: Sequence[float]) -> tuple[float, float]:
    """How far the later half lies above the earlier half, and the standard error of that."""
    half = len(values) // 2
    return median(values[-half:]) - median(values[:half]), jitter(values) * math.sqrt(3 / half)
