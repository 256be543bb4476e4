"""Signs that a healthy-looking run will miss: its metric or its loss trails the reference's, or it gains too slowly."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from statistics import median

from autotune.core.curve import CurveRecorder
from autotune.core.events import Loss
from autotune.core.findings import BEHIND_REFERENCE, Finding
from autotune.core.reference import Reference
from autotune.divergence.loss_difference import loss_error, window_error
from autotune.divergence.loss_shape import SmoothedLoss
from autotune.divergence.reference_curves import CUSHION, SLACK, ReferenceCurves, log_gap
from autotune.divergence.stats import CLEAR, SLOW_START, VANISHED, jitter, lower_quartile, mean

_WARM_UP = 0.05  # of a run: until then the warm-up decides who leads
_LEVEL = math.log((1 + CUSHION) / CUSHION)  # a run that stays this far behind ends just at the tolerance
_MOST_KEPT = 256  # evaluations
_JUDGED_FROM = 0.1  # of a run, for the loss: warm-ups differ
_LAG = 0.5  # a training loss says less than a metric, so it must trail the reference with half the training
_ANOTHER_ORDER = 30  # single batches of a well-trained model vary tenfold
_STEADY = 1.5  # a ratio of two first losses is known no better than this
_CHECKS = 50  # of a curve's error, in a full run or in a window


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

    def _trailing(self, step: int, fraction: float, position: float, fault: str | None) -> Finding | None:
        reference, curves, margins = self._reference, self._curves, _WITH_A_FAULT if fault else MARGINS
        runs = [run for run in curves.shortfalls if run.between(position, position)]
        start = position - margins.lag  # Each run counts at its widest gap over the stretch by which ours may lag.
        theirs = [log_gap(reference, max(run.at(start), *run.between(start, position))) for run in runs]
        if not theirs:
            return None
        ours = self._gap(self._judged)
        self.compared_at, self.is_level = step, ours - mean(theirs) <= _LEVEL
        # A run that has led them all has a higher learning rate, which then holds it back until it decays.
        fastest = min(left for run in curves.shortfalls for left in run.between(position, position))
        self._lead = max(self._lead, log_gap(reference, fastest) - ours)
        setback = (self._setbacks + 2 * curves.setback) / (self._count + 1)  # The reference's counts as two.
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
        # A drop in the learning rate may still lift a run off a plateau. Skipped steps make that drop a little late.
        theirs = [left for run in self._curves.shortfalls for left in run.between(position - _WARM_UP, position)]
        late_gain = max(0.0, *theirs) if theirs else max(abs(self._worst - self._best), abs(reference.value) / 10)
        gain = MARGINS.speed_up * moved * (1 - fraction) / (fraction - since) + late_gain
        if reference.shortfall(self._best) - gain <= reference.tolerance:
            return None
        evidence = (
            f"At {fraction:.0%} of training the best {reference.metric} is {self._best:.4g} and it has moved by "
            f"{moved:.2g} since {since:.0%}, too slowly to reach {reference.value:.4g}."
        )
        return Finding(BEHIND_REFERENCE, step, evidence)


class LossGap:
    """One reading of a run's loss, as it stands, beside the reference's."""

    def __init__(self, loss: SmoothedLoss, curves: ReferenceCurves, steps: int | None) -> None:
        self._loss, self._runs, self._per_step = loss, curves.losses, curves.position(1, steps)
        self._position = self._at(-1)

    def _at(self, block: int) -> float:
        return self._loss.steps[block] * self._per_step

    def finding(self, fault: str | None) -> Finding | None:
        """Finds a loss that trails, or one of another order that outlasts a spike and is not merely in other units."""
        loss, runs = self._loss, self._runs
        if not runs or not _JUDGED_FROM <= self._position <= 1:
            return None
        first = max(run.at(loss.first_step * self._per_step) for run in runs)
        if found := self.of_another_order(max(3, len(loss.levels) // 6)):
            # A loss that is summed over a batch, or printed with its scale, keeps its ratio to the reference's.
            latest = [(loss.levels[block], max(run.at(self._at(block)) for run in runs)) for block in (-2, -1)]
            if not loss.from_the_start or all(ours * first > _STEADY * loss.first * theirs for ours, theirs in latest):
                return found
        # A loss that was higher from its first step is defined otherwise: summed over ranks, or smoothed.
        return self._trailing(max(0.0, loss.first - first) if loss.from_the_start else 0.0, fault)

    def of_another_order(self, count: int = 1) -> Finding | None:
        """Finds that the last losses are each dozens of times the reference's, which a short log is enough to show."""
        loss = self._loss
        if len(loss.levels) < count:
            return None
        for block in range(-count, 0):
            nearby = [v for run in self._runs for v in run.between(self._at(block) * _LAG, self._at(block))]
            if not nearby or min(nearby) <= 0 or loss.levels[block] < _ANOTHER_ORDER * max(nearby):
                return None
        if loss.levels[-1] < VANISHED * max(run.values[0] for run in self._runs):
            return None
        theirs = max(v for run in self._runs for v in run.between(self._position, self._position))
        evidence = (
            f"The loss is {loss.levels[-1]:.4g} at step {loss.steps[-1]}, "
            f"{loss.levels[-1] / theirs:.0f} times the reference's {theirs:.4g} at the same point of training."
        )
        return Finding(BEHIND_REFERENCE, loss.steps[-1], evidence)

    def _trailing(self, offset: float, fault: str | None) -> Finding | None:
        """Finds that, over the last third of the run so far, the loss is clearly above every reference run's."""
        loss, end, lag = self._loss, self._position, 1 if fault else _LAG  # A run with faulty updates may not lag.
        count = max(4, len(loss.levels) // 3)
        if len(loss.levels) < count + 2:
            return None
        recent, start = loss.levels[-count:], self._at(-count)
        for run in self._runs:
            if not (now := run.between(start, end)):
                return None
            earlier = run.between(start * lag, end * lag) or run.values[:3]
            level = max(median(earlier), median(now), *run.around(end, end))
            excess = lower_quartile(recent) - offset - level - SLACK * abs(level)
            if not (excess > 0 and excess > CLEAR * jitter(earlier + now) / math.sqrt(len(earlier))):
                return None
        theirs = mean([median(run.between(start, end)) for run in self._runs])
        evidence = (
            f"The loss is about {median(recent):.4g} at step {loss.steps[-1]}, "
            f"far behind the reference's {theirs:.4g} at the same point of training."
        )
        return Finding(BEHIND_REFERENCE, loss.steps[-1], f"{evidence} {fault}" if fault else evidence)


class CurveError:
    """Under `take: curve`, stops once the error so far would exceed the tolerance even if the rest matched exactly."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._recorder = CurveRecorder()
        self._next_check = float(reference.window[0] if reference.window else 0)

    def feed(self, step: int, value: float, steps: int | None) -> Finding | None:
        self._recorder.feed(Loss(step, value))
        reference, window, theirs = self._reference, self._reference.window, self._reference.curves[0]
        # The score stretches one run over the other, and a mismatch of lengths is no fault of the recipe.
        is_stretched = steps and theirs.steps and steps != theirs.steps
        if step < self._next_check or (step >= window[1] if window else is_stretched):
            return None
        first, last = window or (0, min(theirs.last_step, steps or theirs.last_step))
        self._next_check = step + (max(last, step) - first) / _CHECKS
        ours = self._recorder.curve()
        if window:
            error = window_error(ours.loss, reference) or 0.0
        else:
            error = difference.mean if (difference := loss_error(ours, theirs)) else 0.0
        since = max(ours.loss[0][0], first if window or not theirs.loss else theirs.loss[0][0])
        if last <= first or error * min(1.0, (step - since) / (last - first)) <= 1.25 * reference.tolerance:
            return None
        evidence = (
            f"The loss differs from the reference's by {error:.2%} on average from step {since} to step {step}, "
            f"too much for the {'window' if window else 'whole run'} to stay within {reference.tolerance:.2%}."
        )
        return Finding(BEHIND_REFERENCE, step, evidence)
