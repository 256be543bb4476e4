"""What the search reads from a trial's curves, beyond the findings that stopped it."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

from autotune.values.curve import Curve, Points

_STANDARD_ERRORS = 4
_SHARE_OF_THE_FALL = 0.1  # less than this may be another seed's luck


def _latter_half(points: Points, step: int) -> list[float]:
    first, last = (bisect_right(points, at, key=lambda point: point[0]) for at in (step / 2, step))
    return [value for _, value in points[first:last]]


class Yardstick:
    """The loss of runs that passed. A short run has no score, so it is held against these."""

    def __init__(self, passed: Sequence[Curve]) -> None:
        self._losses = [curve.loss for curve in passed if len(curve.loss) > 3]
        self._ceilings: dict[int, float] = {}

    def _ceiling(self, step: int) -> float:
        ceilings = []
        for loss in self._losses:
            if len(now := _latter_half(loss, step)) < 2:
                return math.inf
            noise = sum(abs(b - a) for a, b in pairwise(now)) / (len(now) - 1) / math.sqrt(len(now))
            fall = abs(loss[0][1] - loss[-1][1])
            ceilings.append(sum(now) / len(now) + _STANDARD_ERRORS * noise + _SHARE_OF_THE_FALL * fall)
        return max(ceilings, default=math.inf)

    def is_ahead_of(self, curve: Curve, step: int) -> bool:
        """Whether, by `step`, the curve's loss is beyond doubt higher."""
        if step not in self._ceilings:
            self._ceilings[step] = self._ceiling(step)
        now = _latter_half(curve.loss, step) if math.isfinite(self._ceilings[step]) else []
        return bool(now) and sum(now) / len(now) > self._ceilings[step]

    def parts_from(self, curve: Curve) -> int | None:
        """The step from which the curve stays behind."""
        step, parted = curve.last_step, None
        while step and self.is_ahead_of(curve, step):
            step, parted = step * 3 // 4, step
        return parted


def overflow_share(curve: Curve) -> float | None:
    """Of the later steps, once a dynamic scale has come down from its start. None where overflows are not logged."""
    points = curve.overflows
    if len(points) < 2:
        return None
    middle = (len(points) - 1) // 2
    return min(1.0, sum(count for _, count in points[middle + 1 :]) / max(1, points[-1][0] - points[middle][0]))


def are_identical(a: Curve, b: Curve) -> bool:
    """To the last digit, over enough points that it is no accident."""
    losses = list(zip(a.loss, b.loss, strict=False))
    if any(x != y for x, y in losses) or any(x != y for x, y in zip(a.metric, b.metric, strict=False)):
        return False
    return len({x[1] for x, _ in losses}) >= 3
