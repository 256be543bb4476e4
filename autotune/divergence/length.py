"""The phases of a run, and so how long a symptom must last before it is more than a phase."""

from __future__ import annotations

import math

from autotune.core.events import Loss

LONG_PHASE = 2000  # steps: a usual warm-up, and the usual window of a dynamic loss scale
SLOW_START = 0.25  # of a short run
_JUMP = 3  # times the highest loss so far: a warm-up moves the learning rate, and so the loss, by small steps
_CEILING = 100  # times the first loss
_FALLEN = 0.8  # of the first loss: a run that had begun to learn has no such excuse


def begins_late(first: int, second: int | None) -> bool:
    """Whether a log whose first reports have these steps is an excerpt, or a run that resumed from a checkpoint."""
    return first > max(2 * ((second or first) - first), 50)


def patience(steps: int | None, share: float) -> float:
    """How many steps a symptom must last: this share of a short run, but only a twentieth of a long one."""
    if steps is None:
        return 3 * LONG_PHASE  # longer than ImageNet's first epoch, which some schedules spend at a rate near 0
    return min(share * steps, max(LONG_PHASE, steps / 20))


def is_under_way(steps: int | None, step: int, evaluations: int) -> bool:
    """Whether the run has made enough updates for a working model to have changed at all."""
    counts_epochs = step <= evaluations
    return steps is None or counts_epochs or step >= min(steps / 4, LONG_PHASE)


class WarmUp:
    """A loss that climbs from its first report may only be following the warm-up, as some detectors' losses do."""

    def __init__(self) -> None:
        self.until = -1  # the last step at which a climb was excused
        self._first = self._highest = self._lr = math.nan
        self._lr_rose_at = -1
        self._is_ruled_out = False

    def feed(self, loss: Loss, steps: int | None) -> None:
        if self._is_ruled_out:
            return
        if math.isnan(self._first):
            self._first = self._highest = loss.value
        if not _FALLEN * self._first <= loss.value <= min(_JUMP * self._highest, _CEILING * self._first):
            self._is_ruled_out = True
            return
        self._highest = max(self._highest, loss.value)
        if loss.lr is not None:
            self._lr_rose_at = loss.step if loss.lr > self._lr else self._lr_rose_at
            self._lr = loss.lr
        # Some schedules raise the rate only once in an epoch.
        if loss.step <= 2 * self._lr_rose_at or (steps and loss.step <= patience(steps, SLOW_START)):
            self.until = loss.step
