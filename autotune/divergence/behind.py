"""Signs that a healthy-looking run will miss: it trails the reference's curves, or gains too slowly to arrive.

Runs are aligned by the fraction of training done. A metric is read as its gap to the reference's result, on a log
scale, so that "twice as far to go" means the same early and late, and for any metric.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import deque
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

from autotune.divergence.trace import Trace, jitter, lower_quartile, mean
from autotune.values.curve import Curve, Points
from autotune.values.findings import BEHIND_REFERENCE, Finding
from autotune.values.reference import Reference

_SAME_TIME = 0.002  # of a run: two logs may number one evaluation a step apart


@dataclass(frozen=True)
class Margins:
    """How far behind is too far, as the log of a ratio of gaps. `benchmarks/stops.py` checks them on unseen models."""

    cushion: float = 4.0  # tolerances added to each gap, since a ratio of small gaps is all noise
    at_end: float = 0.25
    per_run_left: float = 0.5  # another schedule may be behind early and catch up
    noise: float = 3.5  # standard errors


MARGINS = Margins()


def _log_gap(reference: Reference, shortfall: float) -> float:
    return math.log(max(shortfall, 0) / reference.tolerance + MARGINS.cushion)


@dataclass(frozen=True)
class _Series:
    fractions: tuple[float, ...]
    values: tuple[float, ...]

    @classmethod
    def of(cls, points: Points, curve: Curve) -> _Series:
        length = max(curve.steps or 0, curve.last_step, 1)
        finite = [(step / length, value) for step, value in points if math.isfinite(value)]
        return cls(tuple(at for at, _ in finite), tuple(value for _, value in finite))

    def between(self, start: float, end: float) -> tuple[float, ...]:
        """The values in this stretch, or else the last one before it."""
        stop = bisect_right(self.fractions, end + _SAME_TIME)
        return self.values[max(min(bisect_left(self.fractions, start), stop - 1), 0) : stop]


class Pace:
    """Where the reference's runs stood at each fraction of their training."""

    def __init__(self, reference: Reference) -> None:
        self.steps = max((curve.steps or curve.last_step for curve in reference.curves), default=0) or None
        self.losses = [_Series.of(curve.loss, curve) for curve in reference.curves]
        self.losses = [series for series in self.losses if len(series.values) >= 3]
        metrics = [series for curve in reference.curves if (series := _Series.of(curve.metric, curve)).values]
        best = max if reference.mode == "max" else min
        self.bests = [_Series(series.fractions, tuple(accumulate(series.values, best))) for series in metrics]
        # Logs that end above the stated value set a pace that a run need not keep.
        self.surplus = max(0.0, -mean([reference.shortfall(series.values[-1]) for series in metrics] or [0]))
        gaps = [[_log_gap(reference, reference.shortfall(v) + self.surplus) for v in s.values] for s in metrics]
        self.noise = mean([jitter(series) for series in gaps if len(series) >= 4] or [0.2])


class MetricRace:
    """Judges a run by its best evaluation so far, so that one bad evaluation costs it nothing."""

    _TRUSTED = 12  # evaluations: neighbours share their luck, so more of them tell little more

    def __init__(self, reference: Reference, pace: Pace) -> None:
        self._reference, self._pace = reference, pace
        self._recent: deque[tuple[float, float]] = deque(maxlen=256)  # fraction, shortfall
        self._gaps: deque[float] = deque(maxlen=self._TRUSTED)
        self._best = math.nan
        self._least, self._most = math.inf, -math.inf
        self.has_compared = False

    def feed(self, step: int, fraction: float, value: float) -> Finding | None:
        shortfall = self._reference.shortfall(value)
        if shortfall < self._least:
            self._best, self._least = value, shortfall
        self._most = max(self._most, shortfall)
        self._gaps.append(_log_gap(self._reference, shortfall))
        if not self._recent or fraction - self._recent[-1][0] >= 1 / 256:
            self._recent.append((fraction, shortfall))
        return self._trailing(step, fraction) or self._too_slow(step, fraction, shortfall)

    def _trailing(self, step: int, fraction: float) -> Finding | None:
        reference, pace = self._reference, self._pace
        # Skipped steps delay a schedule, so a drop in the learning rate may come a little late.
        theirs = [values[0] for series in pace.bests if (values := series.between(fraction - 0.03, fraction))]
        self.has_compared |= bool(theirs)
        if not theirs or fraction < 0.05:
            return None
        gaps = [_log_gap(reference, reference.shortfall(value) + pace.surplus) for value in theirs]
        # A run that jumps about has more to gain as its learning rate decays. The reference's noise is the prior.
        bends = max(len(self._gaps) - 2, 0)
        noise = (bends * jitter(list(self._gaps)) + 2 * pace.noise) / (bends + 2)
        margin = MARGINS.at_end + MARGINS.per_run_left * (1 - fraction)
        margin += MARGINS.noise * noise / math.sqrt(len(self._gaps))
        if _log_gap(reference, self._least) <= max(mean(gaps) + margin, max(gaps) + margin / 2):
            return None
        so_far, final = f"{mean(theirs):.4g}", f"{reference.value:.4g}"
        evidence = (
            f"At {fraction:.0%} of training the best {reference.metric} is {self._best:.4g}, "
            f"where the reference had reached {so_far}{'' if so_far == final else f' on its way to {final}'}."
        )
        return Finding(BEHIND_REFERENCE, step, evidence)

    def _too_slow(self, step: int, fraction: float, shortfall: float) -> Finding | None:
        """Learning slows down, so three times the recent pace, kept up to the end, is a generous forecast."""
        if fraction < 0.25 or len(self._recent) < 3:
            return None
        reference = self._reference
        window = max(3, sum(at >= 0.7 * fraction for at, _ in self._recent))
        recent = list(self._recent)[-window:]
        since, shortfalls = recent[0][0], [shortfall, *(value for _, value in recent)]
        moved = max(shortfalls) - min(shortfalls)
        forecast = 3 * moved * (1 - fraction) / (fraction - since) + self._late_gain(fraction)
        if self._least - forecast <= 2 * reference.tolerance:
            return None
        evidence = (
            f"At {fraction:.0%} of training the best {reference.metric} is {self._best:.4g} and it has moved by "
            f"{moved:.2g} since {since:.0%}, too slowly to reach {reference.value:.4g}."
        )
        return Finding(BEHIND_REFERENCE, step, evidence)

    def _late_gain(self, fraction: float) -> float:
        """What a drop in the learning rate might still bring to a run on a plateau."""
        reference = self._reference
        theirs = [values[0] for series in self._pace.bests if (values := series.between(fraction - 0.03, fraction))]
        if theirs:
            return max(0.0, *(reference.shortfall(value) + self._pace.surplus for value in theirs))
        return max(self._most - self._least, abs(reference.value) / 10)


def loss_behind(trace: Trace, fraction: float, pace: Pace) -> Finding | None:
    """The loss is clearly above where every reference run was with a quarter of the training."""
    if len(trace.levels) < 6 or not pace.losses or fraction < 0.1:
        return None
    recent = trace.levels[-max(4, len(trace.levels) // 3) :]
    ours, bars, levels = lower_quartile(recent), [], []
    for series in pace.losses:
        stretch = series.between(fraction / 4, fraction)
        if len(stretch) < 3:
            return None
        # A loss that was higher from its first step is defined otherwise: summed over ranks, or smoothed.
        offset = max(0.0, trace.first - series.values[0]) if trace.from_the_start else 0.0
        levels.append(median(stretch[-max(3, len(stretch) // 3) :]))
        highest = max(median(stretch[: max(3, len(stretch) // 8)]), levels[-1])
        bars.append(highest + offset + 4 * jitter(stretch) + abs(highest) / 10)
    if ours <= max(bars):
        return None
    evidence = (
        f"The loss is about {median(recent):.4g} at step {trace.steps[-1]}, "
        f"far behind the reference's {mean(levels):.4g} at the same point of training."
    )
    return Finding(BEHIND_REFERENCE, trace.steps[-1], evidence)
