"""The loss against the reference's: it trails, or it is of another order of magnitude."""

from __future__ import annotations

import math
from statistics import median

from autotune.core.findings import BEHIND_REFERENCE, Finding
from autotune.divergence.reference_curves import SLACK, ReferenceCurves, Series
from autotune.divergence.smoothed_loss import SmoothedLoss
from autotune.divergence.stats import CLEAR, VANISHED, jitter, lower_quartile, mean

_JUDGED_FROM = 0.1  # of a run: warm-ups differ
_LAG = 0.5  # a training loss says less than a metric, so it must trail the reference with half the training
_ANOTHER_ORDER = 30  # single batches of a well-trained model vary tenfold
_STEADY = 1.5  # a ratio of two first losses is known no better than this


class LossGap:
    """One reading of a run's loss, as it stands, beside the reference's."""

    def __init__(self, loss: SmoothedLoss, curves: ReferenceCurves, steps: int | None) -> None:
        self._loss, self._runs = loss, curves.losses
        self._per_step = curves.position(1, steps)
        self._position = loss.steps[-1] * self._per_step
        self._can_judge = bool(self._runs) and _JUDGED_FROM <= self._position <= 1

    def _at(self, block: int) -> float:
        return self._loss.steps[block] * self._per_step

    def stays_of_another_order(self) -> Finding | None:
        """Finds a loss of another order that outlasts a spike and is not merely defined differently."""
        found = self.of_another_order(max(3, len(self._loss.levels) // 6)) if self._can_judge else None
        return found if found and not self._may_be_in_other_units() else None

    def of_another_order(self, count: int = 1) -> Finding | None:
        """The last few losses are each dozens of times the reference's, which a short log is enough to show."""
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

    def _reference_at(self, position: float) -> float:
        return max(run.at(position) for run in self._runs)

    def _may_be_in_other_units(self) -> bool:
        """A loss that is summed over a batch, or printed with its scale, keeps its ratio to the reference's."""
        loss = self._loss
        first = self._first_of_reference()
        return loss.from_the_start and any(
            loss.levels[block] * first <= _STEADY * loss.first * self._reference_at(self._at(block))
            for block in (-2, -1)
        )

    def _first_of_reference(self) -> float:
        return self._reference_at(self._loss.first_step * self._per_step)

    def trailing(self, fault: str | None) -> Finding | None:
        """Over the last third of the run so far, the loss is clearly above every reference run's, now and earlier.

        A run whose updates have a `fault` is not allowed to lag.
        """
        loss = self._loss
        count = max(4, len(loss.levels) // 3)
        if not self._can_judge or len(loss.levels) < count + 2:
            return None
        recent, start = loss.levels[-count:], self._at(-count)
        # A loss that was higher from its first step is defined otherwise: summed over ranks, or smoothed.
        offset = max(0.0, loss.first - self._first_of_reference()) if loss.from_the_start else 0.0
        ours = lower_quartile(recent) - offset
        if not all(self._is_above(run, ours, start, 1 if fault else _LAG) for run in self._runs):
            return None
        theirs = mean([median(run.between(start, self._position)) for run in self._runs])
        evidence = (
            f"The loss is about {median(recent):.4g} at step {loss.steps[-1]}, "
            f"far behind the reference's {theirs:.4g} at the same point of training."
        )
        return Finding(BEHIND_REFERENCE, loss.steps[-1], f"{evidence} {fault}" if fault else evidence)

    def _is_above(self, run: Series, ours: float, start: float, lag: float) -> bool:
        now = run.between(start, self._position)
        if not now:
            return False
        earlier = run.between(start * lag, self._position * lag) or run.values[:3]
        level = max(median(earlier), median(now), *run.around(self._position, self._position))
        excess = ours - level - SLACK * abs(level)
        return excess > 0 and excess > CLEAR * jitter(earlier + now) / math.sqrt(len(earlier))
