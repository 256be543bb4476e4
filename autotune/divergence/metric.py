"""Signs in an evaluation metric by itself: NaN, frozen, at chance, collapsed."""

from __future__ import annotations

import math

from autotune.core import findings
from autotune.core.findings import Finding
from autotune.core.reference import Mode, Reference
from autotune.divergence.loss_shape import SmoothedLoss
from autotune.divergence.stats import LONG_PHASE, patience
from autotune.logs import main_metric, named_mode

_FROZEN_AFTER = 5  # evaluations


class MetricHealth:
    """`mode` is None where nobody knows which way is better, and `goal` where there is no reference."""

    def __init__(self, name: str, mode: Mode | None, goal: float | None) -> None:
        self.name = name
        self._mode, self._goal = mode, goal
        self.step = -1
        self.latest = math.nan
        self.improved_at = -1  # the step of the latest clear new best
        self._first = self._best = math.nan
        self._count = self._same = self._non_finite = self._collapsed = 0

    def non_finite(self, step: int, value: float, *, corroborated: bool) -> Finding | None:
        self.step, self.latest = step, value
        self._non_finite += 1
        # Precision and its like are 0/0 until the model predicts something.
        if not corroborated and self._non_finite < (2 if self._count else _FROZEN_AFTER):
            return None
        before = f", after a best of {self._best:.4g}" if self._count else ""
        return Finding(findings.NON_FINITE, step, f"{self.name} is {value} at step {step}{before}.")

    def feed(self, step: int, value: float, steps: int | None, loss: SmoothedLoss) -> Finding | None:
        self._same = self._same + 1 if value == self.latest else 1
        self.step, self.latest, self._non_finite = step, value, 0
        self._count += 1
        if self._count == 1:
            self._first = self._best = value
        gain = self._best - value if self._mode == "min" else value - self._best
        if gain > 0:
            self.improved_at = step if gain > abs(self._best) / 100 else self.improved_at
            self._best = value
        return self._collapse() or self._frozen(steps, loss) or self._at_chance(steps, loss)

    def has_not_started(self, steps: int | None) -> bool:
        """Whether there have been several evaluations, and none of them much above the first."""
        enough = self._count >= _FROZEN_AFTER and self._is_under_way(steps)
        return enough and self._mode == "max" and self._best <= 1.5 * self._first

    def _collapse(self) -> Finding | None:
        best, value = self._best, self.latest
        if self._mode == "max":
            # Early scores near 0 come and go, and are no height to fall from.
            fallen = best >= (0.1 if self._goal is None else self._goal / 4) and 0 <= value < best / 4
        else:
            # A validation loss may grow as a good model overfits, so it is judged only where it is the goal.
            fallen = self._goal is not None and best > 0 and value > 4 * best and value >= self._first
        self._collapsed = self._collapsed + 1 if fallen else 0
        if self._collapsed < (2 if self._same > 1 else 3):
            return None
        evidence = f"{self.name} collapsed from {best:.4g} to {value:.4g} for {self._collapsed} evaluations in a row."
        return Finding(findings.METRIC_COLLAPSE, self.step, evidence)

    def _frozen(self, steps: int | None, loss: SmoothedLoss) -> Finding | None:
        if self._same < _FROZEN_AFTER or not self._is_under_way(steps) or self._has_converged(loss):
            return None
        if self.latest == 0 and not self._is_past_slow_start(steps):
            return None
        evidence = f"{self.name} has been exactly {self.latest:.4g} for {self._same} evaluations in a row."
        return Finding(findings.FROZEN_METRIC, self.step, evidence)

    def _has_converged(self, loss: SmoothedLoss) -> bool:
        """A metric also stops moving once it has learnt all that it can, or while it waits for a lower rate."""
        value = self.latest
        if self._mode != "max":
            return value < self._first or value == 0 or (self._mode is None and value != self._first)
        if value > self._first * 1.1 or (value > self._first and value >= self._best * 0.9):
            return True
        if self._goal is not None:
            return value > self._goal * 0.9
        resumed = len(loss.levels) > 1 and not loss.from_the_start
        return 0.9 <= value <= 1 or value >= 90 or (resumed and value > 0)

    def _is_under_way(self, steps: int | None) -> bool:
        """Whether the run has made enough updates for a working model to have changed at all."""
        counts_epochs = self.step <= self._count
        return steps is None or counts_epochs or self.step >= min(steps / 4, LONG_PHASE)

    def _is_past_slow_start(self, steps: int | None) -> bool:
        """Exact-match scores, detectors and averaged weights all start with several evaluations at the floor."""
        if steps is None:
            return self._count >= 2 * _FROZEN_AFTER
        return self._count >= _FROZEN_AFTER and self.step >= patience(steps, 0.4)

    def _at_chance(self, steps: int | None, loss: SmoothedLoss) -> Finding | None:
        """An untrained classifier's loss is ln(classes), which tells us what chance is."""
        if self._mode != "max" or not loss.from_the_start or not 2 <= loss.first <= 12:
            return None
        chance = math.exp(-loss.first) * (100 if max(self._best, self._goal or 0) > 1 else 1)
        if not chance / 2 <= self._best <= 2 * chance or (self._goal is not None and self._goal <= 3 * chance):
            return None
        if self._best > 1.5 * self._first or loss.levels[-1] > loss.first / 2 or not self._is_past_slow_start(steps):
            return None
        evidence = (
            f"{self.name} is still at chance ({self.latest:.4g}) after {self._count} evaluations, "
            f"while the loss fell from {loss.first:.4g} to {loss.levels[-1]:.4g}."
        )
        return Finding(findings.FROZEN_METRIC, self.step, evidence)


class Metrics:
    """Follows the reference's metric, or else the main one of each direction, since the rest may be per-class."""

    def __init__(self, goal: Reference | None) -> None:
        self._goal = goal
        self.followed: dict[Mode | None, MetricHealth] = {}

    def health_of(self, name: str) -> MetricHealth | None:
        """The state of this metric, or None if it is not followed."""
        goal = self._goal
        if goal and name != goal.metric:
            return None
        mode = goal.mode if goal else named_mode(name)
        health = self.followed.get(mode)
        if health is None or (name != health.name and name == main_metric([health.name, name])):
            health = self.followed[mode] = MetricHealth(name, mode, goal.value if goal else None)
        return health if health.name == name else None

    def speaks_for_the_run(self, health: MetricHealth) -> bool:
        """A secondary metric may stand still in a good run, and so may any while the validation loss improves."""
        others = [each for each in self.followed.values() if each is not health]
        if any("loss" in each.name.lower() and each.improved_at >= 0.8 * health.step for each in others):
            return False
        return health.name == main_metric([each.name for each in self.followed.values()])
