"""Turns the positions that a log prints into steps counted from the start of the run."""

from __future__ import annotations

import math
from collections import deque

from autotune.logs.prefix import rank_in

_RANK_LAG = 3  # records by which one rank's output may trail another's, where the lines do not name their rank
_MOST_EPOCHS = 10_000


class StepCounter:
    def __init__(self) -> None:
        self.step = 0  # of the latest record
        self._front: deque[int] = deque(maxlen=_RANK_LAG)  # the highest steps so far
        self._front_prefix = ""
        self._offsets: dict[int, int] = {}  # by epoch, where an epoch's length is not printed
        self._offset = self._epoch = self._within = self._gap = 0

    def across_epochs(self, epoch: int, step: int, regular: bool) -> int:
        """For a log that does not say how long an epoch is, nor whether its steps start again with each.

        An epoch's last steps may go unprinted, so a `regular` record is taken to come at the usual interval.
        """
        if epoch not in self._offsets:
            starts_again = self._offsets and epoch > self._epoch and (step <= self._within or self._offset)
            if len(self._offsets) == _MOST_EPOCHS:
                del self._offsets[next(iter(self._offsets))]
            gap = max(step, self._gap if regular else 0, 1)
            self._offsets[epoch] = max(self._front, default=0) + gap - step if starts_again else 0
        self._offset, self._epoch, self._within = self._offsets[epoch], epoch, step
        return self._offset + step

    def move_to(self, step: int, prefix: str) -> bool:
        """Whether the job has started again. A step that goes back may also be a slower rank's."""
        self.step, front = step, self._front
        if front and step > front[-1]:
            self._gap, self._front_prefix = step - front[-1], prefix
            front.append(step)
            return False
        restarted = bool(front) and step < front[-1] and not self._trails(step, prefix)
        if restarted:
            front.clear()
            self._offsets = {epoch: offset for epoch, offset in self._offsets.items() if epoch <= self._epoch}
        if not front:
            front.append(step)
            self._front_prefix = prefix
        return restarted

    def _trails(self, step: int, prefix: str) -> bool:
        rank, leader = rank_in(prefix), rank_in(self._front_prefix)
        if rank and leader:
            return rank != leader
        return step >= self._front[0]


class ProgressBar:
    """Hugging Face's records have no step, but follow a tqdm bar that has. An evaluation draws a bar of its own."""

    def __init__(self) -> None:
        self.total: int | None = None
        self._count = self._drawn_total = 0
        self._skips = False  # tqdm draws ten times a second at most
        self._redraw_is_due = False
        self._true_step = self._interval = 0  # of the previous record
        self._step, self._epoch = 0, 0.0

    def draw(self, count: int, total: int, rate: str) -> None:
        self._count, self._drawn_total = count, total
        self._skips = rate.endswith("it/s") and (rate[0] == "?" or float(rate[:-4]) > 10)
        if self._redraw_is_due:  # the bar is drawn again after each record, with that record's step
            self._interval, self._true_step = max(0, count - self._true_step), count
            self._redraw_is_due = False

    @property
    def count(self) -> int:
        """Steps trained so far, or 0 if the bar last drawn may be another."""
        return self._count if self._drawn_total == self.total else 0

    def step_of_record(self, epoch: float | None) -> int:
        if self._drawn_total >= self._step:
            self.total = self._drawn_total or None
        if epoch is not None and math.isfinite(epoch) and 0 <= epoch < self._epoch:
            self._step = max(1, self.count or round(self._step * epoch / self._epoch))
            self._true_step, self._interval = self._step, 0
        else:
            foreseen = min(self._true_step + self._interval, self.total or 0) if self._skips else 0
            self._step = max(self._step + 1, self.count, foreseen)
        if epoch is not None and math.isfinite(epoch):
            self._epoch = epoch
        self._redraw_is_due = True
        return self._step
