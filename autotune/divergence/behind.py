"""Signs in the metric that a healthy-looking run will miss: it trails the reference's runs, or gains too slowly."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from autotune.core.findings import BEHIND_REFERENCE, Finding
from autotune.core.reference import Reference
from autotune.divergence.length import SLOW_START
from autotune.divergence.reference_curves import CUSHION, ReferenceCurves, Series, log_gap
from autotune.divergence.stats import mean

_WARM_UP = 0.05  # of a run: until then the warm-up decides who leads
_LEVEL = math.log((1 + CUSHION) / CUSHION)  # a run that stays this far behind ends just at the tolerance
_MOST_KEPT = 256  # evaluations


@dataclass(frozen=True)
class Margins:
    """The thresholds that are fitted to recorded runs. `benchmarks/stops.py` fits them without each model in turn."""

    lag: float = 0.06  # of a run: a longer warm-up delays it, so it is compared with the reference this much earlier
    catch_up: float = 0.3  # the log gap that another schedule may make up over a whole run
    first: float = 0.4  # and by which it may trail at its first evaluation, which may fall in a longer warm-up
    time_left: float = 3.0  # tolerances that any run may close in each stretch as long as it has trained so far
    setbacks: float = 4.0  # a run that jumps about gains this many of its mean setbacks as its learning rate decays
    lead: float = 2.0  # a run that once led the reference by some log gap may later trail by this many times that
    speed_up: float = 3.0  # learning slows down, so this multiple of the recent pace is a generous forecast


MARGINS = Margins()
# A run whose updates are faulty does not trail because of its schedule, so it gets none of the allowances for one.
_WITH_A_FAULT = Margins(lag=0, catch_up=0, first=0, time_left=0, setbacks=2, lead=0)
_RECENT = 0.75  # of the run so far: its pace is measured from here on


class MetricProgress:
    """Judges a run by the better of its last two evaluations, so that one bad evaluation costs it nothing."""

    def __init__(self, reference: Reference, curves: ReferenceCurves) -> None:
        self._reference, self._curves = reference, curves
        self._history: deque[tuple[float, float]] = deque(maxlen=_MOST_KEPT)  # fraction, shortfall
        self._count, self._setbacks, self._lead = 0, 0.0, 0.0
        self._latest = self._best = self._worst = self._judged = math.nan
        self.compared_at = -1  # the step of the latest evaluation that the reference's runs could be compared with
        self.is_level = False  # whether that one kept up with them

    def feed(self, step: int, steps: int, value: float, fault: str | None) -> Finding | None:
        """`fault` is a sentence on what is wrong with the latest updates, if anything."""
        reference, fraction = self._reference, step / steps
        shortfall = reference.shortfall
        previous, self._latest = self._latest, value
        self._best = min(value, self._best, key=shortfall)
        self._worst = max(value, self._worst, key=shortfall) if self._count else value
        self._judged = self._best if reference.take == "best" else min(value, previous, key=shortfall)
        self._setbacks += max(self._gap(value) - self._gap(previous), 0)
        self._count += 1
        if not self._history or fraction - self._history[-1][0] >= 1 / _MOST_KEPT:
            self._history.append((fraction, shortfall(value)))
        position = self._curves.position(step, steps)
        return self._trailing(step, fraction, position, fault) or self._too_slow(step, fraction, position)

    def _gap(self, value: float) -> float:
        return log_gap(self._reference, self._reference.shortfall(value))

    def _lagged_gap(self, run: Series, position: float, lag: float) -> float:
        """The run's widest gap over the stretch by which ours may lag."""
        start = position - lag
        return log_gap(self._reference, max(run.at(start), *run.between(start, position)))

    def _trailing(self, step: int, fraction: float, position: float, fault: str | None) -> Finding | None:
        reference, curves, margins = self._reference, self._curves, _WITH_A_FAULT if fault else MARGINS
        runs = [run for run in curves.shortfalls if run.between(position, position)]
        theirs = [self._lagged_gap(run, position, margins.lag) for run in runs]
        if not theirs:
            return None
        ours = self._gap(self._judged)
        self.compared_at, self.is_level = step, ours - mean(theirs) <= _LEVEL
        # A run that has led them all has a higher learning rate, which then holds it back until it decays.
        fastest = min(left for run in curves.shortfalls for left in run.between(position, position))
        self._lead = max(self._lead, log_gap(reference, fastest) - ours)
        setback = (self._setbacks + 2 * curves.setback) / (self._count + 1)  # the reference's counts as two of ours
        margin = _LEVEL + margins.catch_up * (1 - fraction) + margins.setbacks * setback + margins.lead * self._lead
        if self._count == 1 and fraction < SLOW_START:
            margin += margins.first
        # A reference that is done early leaves time to spare, and its small gap is no standard for a slower start.
        left = reference.shortfall(self._judged) / reference.tolerance
        has_time = left * fraction <= margins.time_left * (1 - fraction)
        if fraction < _WARM_UP or has_time or ours <= max(mean(theirs) + margin, *theirs):
            return None
        reached = mean([values[0] for run in curves.metrics if (values := run.between(position, position))])
        so_far, final = f"{reached:.4g}", f"{reference.value:.4g}"
        evidence = (
            f"At {fraction:.0%} of training {reference.metric} is {self._judged:.4g}, "
            f"where the reference had reached {so_far}{'' if so_far == final else f' on its way to {final}'}."
        )
        return Finding(BEHIND_REFERENCE, step, f"{evidence} {fault}" if fault else evidence)

    def _too_slow(self, step: int, fraction: float, position: float) -> Finding | None:
        if len(self._history) < 3 or fraction < max(SLOW_START, self._history[-1][0]):
            return None
        reference = self._reference
        recent = list(self._history)[-max(3, sum(at >= _RECENT * fraction for at, _ in self._history)) :]
        since, shortfalls = recent[0][0], [reference.shortfall(self._latest), *(value for _, value in recent)]
        moved = max(shortfalls) - min(shortfalls)
        gain = MARGINS.speed_up * moved * (1 - fraction) / (fraction - since) + self._late_gain(position)
        if reference.shortfall(self._best) - gain <= reference.tolerance:
            return None
        evidence = (
            f"At {fraction:.0%} of training the best {reference.metric} is {self._best:.4g} and it has moved by "
            f"{moved:.2g} since {since:.0%}, too slowly to reach {reference.value:.4g}."
        )
        return Finding(BEHIND_REFERENCE, step, evidence)

    def _late_gain(self, position: float) -> float:
        """What a drop in the learning rate might still bring to a run on a plateau."""
        # Skipped steps delay a schedule, so the drop may come a little late.
        theirs = [left for run in self._curves.shortfalls for left in run.between(position - _WARM_UP, position)]
        if theirs:
            return max(0.0, *theirs)
        return max(abs(self._worst - self._best), abs(self._reference.value) / 10)
