"""What the search reads from a trial's curves, beyond the findings that stopped it."""

from __future__ import annotations

import math
from bisect import bisect_right
from itertools import pairwise
from statistics import fmean

from autotune.core.curve import Curve, Points

_STANDARD_ERRORS = 4
_SHARE_OF_THE_FALL = 0.1  # less than this may be another seed's luck


def _window(points: Points, since: float, step: int) -> list[float]:
    first, last = (bisect_right(points, at, key=lambda point: point[0]) for at in (since, step))
    return [value for _, value in points[first:last]]


class PassingCurve:
    """The loss of a run that passed. A short run has no score, so it is held against this."""

    def __init__(self, passed: Curve) -> None:
        self._loss = passed.loss
        self._ceilings: dict[tuple[float, int], float] = {}

    def _ceiling(self, since: float, step: int) -> float:
        loss = self._loss
        now, around = _window(loss, since, step), _window(loss, step / 2, step * 3 // 2)
        if len(now) < 2 or not all(map(math.isfinite, around)):
            return math.inf
        noise = fmean(abs(b - a) for a, b in pairwise(around)) / math.sqrt(len(now))
        return fmean(now) + _STANDARD_ERRORS * noise + _SHARE_OF_THE_FALL * abs(loss[0][1] - loss[-1][1])

    def _is_above(self, curve: Curve, since: float, step: int, delay: int) -> bool:
        window = (since - delay, step - delay)
        if window not in self._ceilings:
            self._ceilings[window] = self._ceiling(*window)
        ceiling = self._ceilings[window]
        now = sorted(_window(curve.loss, since, step)) if math.isfinite(ceiling) else []
        return bool(now) and now[(len(now) - 1) // 2] > ceiling  # the median, so that one spike is not enough

    def is_ahead_of(self, curve: Curve, step: int, delay: int = 0) -> bool:
        """Whether the curve's loss is beyond doubt higher, in the last half or the last quarter before `step`.

        The curve may lag by `delay` steps.
        """
        return any(self._is_above(curve, step * share, step, delay) for share in (0.5, 0.75))

    def parts_from(self, curve: Curve, delay: int = 0) -> int | None:
        """The step from which the curve stays behind."""
        step, parted = curve.last_step, None
        while step and self.is_ahead_of(curve, step, delay):
            step, parted = step * 3 // 4, step
        return parted


def overflow_share(curve: Curve, last: float = 0.5) -> float | None:
    """The share of steps that overflow in the last part of the run, or None if overflows are not logged."""
    points = curve.overflows
    if len(points) < 2:
        return None
    cut = int((len(points) - 1) * (1 - last))
    return min(1.0, sum(count for _, count in points[cut + 1 :]) / max(1, points[-1][0] - points[cut][0]))
