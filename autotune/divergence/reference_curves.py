"""Where the reference's runs stood at each point of their training."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise

from autotune.core.curve import Curve, Points, is_measured
from autotune.core.events import Loss, LossScale, Measurement, Metric, Overflows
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
    """One run's values by position, which is the step as a fraction of some length."""

    positions: tuple[float, ...]
    values: tuple[float, ...]

    @classmethod
    def of(cls, points: Points, length: int = 1, keep: Callable[[float], bool] = lambda _: True) -> Series:
        kept = [point for point in points if keep(point[1])]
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
        if after in (0, len(self.values)) or self.positions[after] == position:
            return self.values[min(after, len(self.values) - 1)]
        (start, end), (low, high) = self.positions[after - 1 : after + 1], self.values[after - 1 : after + 1]
        return low + (high - low) * (position - start) / (end - start)


class ReferenceCurves:
    def __init__(self, reference: Reference) -> None:
        # Any first stage would trail a reference's later stage.
        runs = [(run, max(run.steps or 0, run.last_step)) for run in reference.curves if not run.is_later_stage]
        self.steps = max((steps for _, steps in runs), default=0)
        self.losses = [each for run, steps in runs if (each := Series.of(run.loss, steps or 1, is_measured)).values]
        metrics = [each for run, steps in runs if (each := Series.of(run.metric, steps or 1, math.isfinite)).values]
        # Logs that end above the stated value set a pace that a run need not keep.
        surplus = max(0.0, -mean([reference.shortfall(series.values[-1]) for series in metrics] or [0]))
        self.shortfalls: list[Series] = []  # each at the better of two evaluations, or the best so far, as a run's is
        setbacks: list[float] = []
        for series in metrics:
            left = [reference.shortfall(value) + surplus for value in series.values]
            kept = accumulate(left, min) if reference.take == "best" else map(min, [left[0], *left], left)
            self.shortfalls.append(Series(series.positions, tuple(kept)))
            setbacks += [max(log_gap(reference, b) - log_gap(reference, a), 0) for a, b in pairwise(left)]
        self.setback = mean(setbacks or [0])  # by how much a log gap grows from one evaluation to the next, on average
        self.metrics = metrics
        # NaN from which a run came back, as when a scale settles or a score is still 0/0.
        everything = (Series.of(points, steps or 1) for run, steps in runs for points in (run.loss, run.metric))
        self._passing_nans = [series for series in everything if series.values and math.isfinite(series.values[-1])]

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


def events_of(curve: Curve, metric: str) -> list[Measurement]:
    """A stored curve as the events that a live run would give."""
    events: list[Measurement] = [
        *(Overflows(step, round(count)) for step, count in curve.overflows),
        *(LossScale(step, scale) for step, scale in curve.loss_scale),
        *(Loss(step, loss) for step, loss in curve.loss),
        *(Metric(step, metric, value) for step, value in curve.metric),
    ]
    return sorted(events, key=lambda event: event.step)
