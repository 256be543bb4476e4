"""A loss that climbs from its first report may only be following the warm-up, as some detectors' losses do."""

from __future__ import annotations

import math

from autotune.core.events import Loss
from autotune.divergence.length import SLOW_START, patience

_JUMP = 3  # times the highest loss so far: a warm-up moves the learning rate, and so the loss, by small steps
_CEILING = 100  # times the first loss
_FALLEN = 0.8  # of the first loss: a run that had begun to learn has no such excuse


class WarmUp:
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
