"""Where the reference's runs stood at each point of their training."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise

from autotune.core.curve import Curve, Points, is_measured
from autotune.core.events import Loss, LossScale, Metric, Overflows
from autotune.core.reference import Reference
from autotune.divergence.stats import mean, upper_quartile

CUSHION = 2.0  # tolerances added to each gap, since a ratio of small gaps is all noise
SLACK = 0.25  # of the reference's loss: a higher learning rate holds a good run's loss up until it decays
_SAME_TIME = 0.002  # of a run: two logs may number one evaluation a step apart


def log_gap(reference: Reference, shortfall: float) -> float:
    """On this scale "twice as far to go" is the same distance early and late, and for any metric."""
    return math.log(max(shortfall, 0) / reference.tolerance + CUSHION)


@dataclass(frozen=True)
class Series:
    """One run's values, by position: the fraction of its training that was done."""

    positions: tuple[float, ...]
    values: tuple[float, ...]

    @classmethod
    def of(cls, points: Iterable[tuple[int, float]], curve: Curve) -> Series:
        length, kept = max(curve.steps or 0, curve.last_step, 1), tuple(points)
        return cls(tuple(step / length for step, _ in kept), tuple(value for _, value in kept))

    def between(self, start: float, end: float) -> tuple[float, ...]:
        """The values in this stretch, or else the last one before it."""
        stop = bisect_right(self.positions, end + _SAME_TIME)
        return self.values[max(min(bisect_left(self.positions, start), stop - 1), 0) : stop]

    def around(self, start: float, end: float) -> tuple[float, ...]:
        """The values in this stretch, and the first one after it."""
        return self.values[bisect_left(self.positions, start) : bisect_left(self.positions, end) + 1]

    def at(self, position: float) -> float:
        """Interpolated, and level beyond either end."""
        after = bisect_left(self.positions, position)
        if after in (0, len(self.values)):
            return self.values[max(after - 1, 0)]
        (start, end), (low, high) = self.positions[after - 1 : after + 1], self.values[after - 1 : after + 1]
        return low + (high - low) * (position - start) / (end - start)


class ReferenceCurves:
    def __init__(self, reference: Reference) -> None:
        curves = [curve for curve in reference.curves if not curve.is_later_stage]  # any first stage would trail it
        self.steps = max((max(curve.steps or 0, curve.last_step) for curve in curves), default=0)
        self.losses = [series for curve in curves if (series := Series.of(_measured(curve.loss), curve)).values]
        metrics = [series for curve in curves if (series := Series.of(_finite(curve.metric), curve)).values]
        # Logs that end above the stated value set a pace that a run need not keep.
        surplus = max(0.0, -mean([reference.shortfall(series.values[-1]) for series in metrics] or [0]))
        self.shortfalls: list[Series] = []  # each at the better of two evaluations, or the best so far, as a run's is
        setbacks: list[float] = []
        for series in metrics:
            each = [reference.shortfall(value) + surplus for value in series.values]
            kept = accumulate(each, min) if reference.take == "best" else map(min, [each[0], *each], each)
            self.shortfalls.append(Series(series.positions, tuple(kept)))
            setbacks += [max(log_gap(reference, b) - log_gap(reference, a), 0) for a, b in pairwise(each)]
        self.setback = mean(setbacks or [0])  # by how much a log gap grows from one evaluation to the next, on average
        self.metrics = metrics
        # NaN from which a run came back, as when a scale settles or a score is still 0/0.
        self._passing_nans = [
            Series.of(points, curve)
            for curve in curves
            for points in (curve.loss, curve.metric)
            if points and math.isfinite(points[-1][1])
        ]

    def position(self, step: int, steps: int | None) -> float:
        """The point of the reference that a run of this length is held to.

        A longer run is held to the same fraction of training. A shorter one is held to the same step, because it may
        be the start of the reference's schedule, and stretching it would make any run look behind.
        """
        return step / max(steps or 0, self.steps, 1)

    def has_risen_to(self, loss: float, position: float) -> bool:
        """Whether a run's loss has just risen as high, as at a second stage. Its next line may be the first to tell."""
        for run in self.losses:
            if here := run.around(position, position):
                level = max(here[0], upper_quartile(run.around(0.75 * position, position)))
                slack = SLACK * abs(level)
                if min(run.between(0, position), default=level) + slack < level and loss <= level + slack:
                    return True
        return False

    def has_passing_nan(self, position: float) -> bool:
        return not all(math.isfinite(v) for series in self._passing_nans for v in series.between(position, position))


def events_of(curve: Curve, metric: str) -> list[Loss | Metric | Overflows | LossScale]:
    """A stored curve as the events that a live run would give."""
    events: list[Loss | Metric | Overflows | LossScale] = [
        *(Overflows(step, round(count)) for step, count in curve.overflows),
        *(LossScale(step, scale) for step, scale in curve.loss_scale),
        *(Loss(step, loss) for step, loss in curve.loss),
        *(Metric(step, metric, value) for step, value in curve.metric),
    ]
    return sorted(events, key=lambda event: event.step)


def _finite(points: Points) -> Points:
    return tuple(point for point in points if math.isfinite(point[1]))


def _measured(losses: Points) -> Points:
    return tuple(point for point in losses if is_measured(point[1]))
