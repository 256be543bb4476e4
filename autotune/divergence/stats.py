"""The robust statistics that the rules read from a curve, and how long a symptom must last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

CLEAR = 4  # standard deviations: a rule is tested at every report, and noise seldom goes this far in any of them
VANISHED = 0.01  # of the first loss: below this, ratios and zeros are only rounding
LONG_PHASE = 2000  # steps: a usual warm-up, and the usual window of a dynamic loss scale
SLOW_START = 0.25  # of a short run


def begins_late(first: int, second: int | None) -> bool:
    """Whether a log whose first reports have these steps is an excerpt, or a run that resumed from a checkpoint."""
    return first > max(2 * ((second or first) - first), 50)


def patience(steps: int | None, share: float) -> float:
    """How many steps a symptom must last: this share of a short run, but only a twentieth of a long one."""
    if steps is None:
        return 3 * LONG_PHASE  # longer than ImageNet's first epoch, which some schedules spend at a rate near 0
    return min(share * steps, max(LONG_PHASE, steps / 20))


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
