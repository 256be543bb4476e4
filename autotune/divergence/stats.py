"""The robust statistics that the rules read from a curve."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

CLEAR = 4  # standard deviations: a rule is tested at every report, and noise seldom goes this far in any of them
VANISHED = 0.01  # of the first loss: below this, ratios and zeros are only rounding


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def lower_quartile(values: Sequence[float]) -> float:
    return sorted(values)[(len(values) - 1) // 4]


def upper_quartile(values: Sequence[float]) -> float:
    return sorted(values, reverse=True)[(len(values) - 1) // 4]


def jitter(values: Sequence[float]) -> float:
    """About one standard deviation of the noise, from second differences, which a steady trend does not enter."""
    bends = [abs(b - a) for a, b in pairwise(b - a for a, b in pairwise(values))]
    return mean(bends) / 2 if bends else 0.0


def shift(values: Sequence[float]) -> tuple[float, float]:
    """How far the later half lies above the earlier half, and the standard error of that."""
    half = len(values) // 2
    return median(values[-half:]) - median(values[:half]), jitter(values) * math.sqrt(3 / half)


class Streak:
    """Consecutive steps that share a symptom. Several ranks that report one step count once.

    One bad report proves little, since a loss scaler skips such a step, so each numerical rule waits for a streak.
    """

    def __init__(self) -> None:
        self.count = self.first = self.last = 0

    def extend(self, step: int) -> None:
        if not self.count:
            self.count, self.first, self.last = 1, step, step
        elif step > self.last:
            self.count, self.last = self.count + 1, step

    @property
    def span(self) -> int:
        return self.last - self.first

    @property
    def when(self) -> str:
        return f"from step {self.first} to step {self.last}" if self.span else f"at step {self.last}"
