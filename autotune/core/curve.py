"""A run's curves, of bounded size however long the run is."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import chain

from autotune.core.events import Epoch, Event, Length, Loss, LossScale, Metric, Overflows, Restart
from autotune.core.rivals import MOST_POINTS as MOST_POINTS
from autotune.core.rivals import MetricRecorder
from autotune.core.rivals import Points as Points
from autotune.core.rivals import Rival as Rival


@dataclass(frozen=True)
class Curve:
    """(step, value) pairs in order of step. `metric` is the one that the reference names."""

    loss: Points = ()
    metric: Points = ()
    overflows: Points = ()  # since the previous point
    loss_scale: Points = ()
    steps: int | None = None  # of a full run, where the log says so
    step_seconds: float | None = None  # on average, where the log has times
    epochs: tuple[int, int] | None = None  # the last that was begun and those of a full run, where the log says so
    is_later_stage: bool = False  # The steps began again while the loss carried on, as when layers are unfrozen.
    rivals: tuple[Rival, ...] = ()  # none, or at least two, of which the first is the one that `metric` holds
    grad_norm: Points = ()

    @property
    def last_step(self) -> int:
        return max((points[-1][0] for points in (self.loss, self.metric) if points), default=0)

    @property
    def ends_with_evaluation(self) -> bool:
        return bool(self.metric) and self.metric[-1][0] == self.last_step


def is_measured(loss: float) -> bool:
    """Whether a loss is a real value. A skipped step prints NaN or 0."""
    return math.isfinite(loss) and loss != 0


def are_identical(a: Curve, b: Curve) -> bool:
    """Whether two curves agree to the last digit as far as both go, over enough points that it is no accident."""
    seen = set()
    for (_, x), (_, y) in chain(zip(a.loss, b.loss, strict=False), zip(a.metric, b.metric, strict=False)):
        if repr(x) != repr(y):  # so that NaN equals NaN
            return False
        seen.add(repr(x))
    return len(seen) >= 3


class _Buckets:
    """Sums of equally many values; neighbours merge whenever there are too many."""

    def __init__(self) -> None:
        self._width = 1
        self.last_step = 0
        self._buckets: list[tuple[int, float, int]] = []  # last step, sum, count

    def add(self, step: int, value: float) -> None:
        buckets = self._buckets
        if step > self.last_step or not buckets:
            self.last_step = step
        if buckets and (buckets[-1][2] < self._width or step <= buckets[-1][0]):  # Ranks repeat a step.
            _, total, count = buckets[-1]
            buckets[-1] = (self.last_step, total + value, count + 1)
            return
        if len(buckets) == MOST_POINTS:
            pairs = zip(buckets[::2], buckets[1::2], strict=True)
            buckets[:] = [(b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs]
            self._width *= 2
        buckets.append((step, value, 1))

    def rewind(self, step: int) -> None:
        while self._buckets and self._buckets[-1][0] >= step:
            self._buckets.pop()
        self.last_step = self._buckets[-1][0] if self._buckets else 0

    def means(self) -> Points:
        return tuple((step, total / count) for step, total, count in self._buckets)

    def sums(self) -> Points:
        return tuple((step, total) for step, total, _ in self._buckets)


class CurveRecorder:
    """Events in, a curve out. With `metric` left out, it follows the first metric that it sees."""

    def __init__(self, metric: str | None = None) -> None:
        self._loss, self._norm, self._overflows, self._scale = _Buckets(), _Buckets(), _Buckets(), _Buckets()
        self._metric = MetricRecorder(metric) if metric else None
        self._steps: int | None = None
        self._epochs: tuple[int, int] | None = None
        self._first_timed: tuple[int, float] | None = None  # a step and its time
        self._last_timed = (0, 0.0)
        self._before_restart: tuple[float, float] | None = None  # the first and the last loss of what was taken back
        self._is_later_stage = False

    def feed(self, event: Event) -> None:
        if isinstance(event, Loss):
            self._add_loss(event)
        elif isinstance(event, Overflows):
            self._overflows.add(event.step, event.count)
        elif isinstance(event, LossScale):
            self._scale.add(event.step, event.value)
        elif isinstance(event, Metric):
            self._metric = self._metric or MetricRecorder(event.name)
            self._metric.add(event)
        elif isinstance(event, Length):
            self._steps = event.steps or None
        elif isinstance(event, Epoch) and event.epochs:
            self._epochs = event.number, event.epochs
        elif isinstance(event, Restart):
            self._first_timed = None  # The pause between two attempts is no training time.
            if (losses := self._loss.means()) and event.step <= losses[0][0] and not event.after_range_test:
                self._before_restart = losses[0][1], losses[-1][1]
            for series in (self._loss, self._norm, self._overflows, self._scale, self._metric):
                if series:
                    series.rewind(event.step)

    def _add_loss(self, event: Loss) -> None:
        if self._before_restart:
            (first, last), self._before_restart = self._before_restart, None
            self._is_later_stage |= abs(event.value - last) < abs(event.value - first)
        if event.step >= self._loss.last_step or not math.isfinite(event.value):  # Otherwise a slower rank printed it.
            self._loss.add(event.step, event.value)
            if event.grad_norm is not None:
                self._norm.add(event.step, event.grad_norm)
            if event.time is not None:
                self._last_timed = event.step, event.time
                self._first_timed = self._first_timed or self._last_timed

    def curve(self) -> Curve:
        metric, rivals = self._metric.result() if self._metric else ((), ())
        series = self._loss.means(), metric, self._overflows.sums(), self._scale.means()
        (first, began), (last, ended) = self._first_timed or self._last_timed, self._last_timed
        step_seconds = (ended - began) / (last - first) if last > first and ended > began else None
        return Curve(*series, self._steps, step_seconds, self._epochs, self._is_later_stage, rivals, self._norm.means())
