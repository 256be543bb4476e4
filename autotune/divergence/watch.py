"""Hands each event to the rules, and decides which of their findings is reason enough to stop."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from autotune.divergence import trend
from autotune.divergence.arithmetic import BadLosses, Explosion, Scaler
from autotune.divergence.behind import MetricRace, Pace, loss_behind
from autotune.divergence.compare import mode_of
from autotune.divergence.drift import LossDrift
from autotune.divergence.length import patience
from autotune.divergence.metric import MetricSigns
from autotune.divergence.trace import Trace
from autotune.values import findings
from autotune.values.curve import Curve
from autotune.values.events import Event, GaveUp, Length, Loss, LossScale, Metric, Overflows, Restart
from autotune.values.findings import Finding
from autotune.values.reference import Mode, Reference

_SHAPES = frozenset({findings.LOSS_RISE, findings.FLAT_LOSS, findings.CHANCE_LOSS})
_WORTH_STOPPING_UNTIL = 0.9  # of a run that is only behind: after that, its score is worth more than the rest costs


class Watch:
    """Follows one run. `steps` is the length of a full run, unless the log states it."""

    def __init__(
        self, reference: Reference | None = None, *, steps: int | None = None, stop_if_behind: bool = True
    ) -> None:
        self._reference = reference
        self._goal = reference if reference and reference.metric and reference.take != "curve" else None
        self._steps = steps
        self._stop_if_behind = stop_if_behind
        self._known = _study(reference) if reference else None
        self._found: dict[str, Finding] = {}
        self._stop: Finding | None = None
        self._begin()

    def _begin(self) -> None:
        self._step = 0
        self._loss_step = -1
        self._trace = Trace()
        self._scaler, self._bad, self._explosion = Scaler(), BadLosses(), Explosion()
        self._metrics: dict[Mode | None, MetricSigns] = {}
        self._is_met = False
        reference, known = self._reference, self._known
        self._race = MetricRace(self._goal, known.pace) if self._goal and known else None
        self._drift = LossDrift(reference) if reference and reference.take == "curve" and reference.curves else None

    @property
    def stop(self) -> Finding | None:
        """The finding on which the run was to be stopped."""
        return self._stop

    @property
    def findings(self) -> tuple[Finding, ...]:
        """One of each kind, the stopping one first."""
        found = {self._stop.kind: self._stop} if self._stop else {}
        still_flat = trend.flat(self._trace) if len(self._trace.levels) >= 20 and not self._is_met else None
        for finding in (*self._found.values(), self._bad.remark(), still_flat, self._scaler.remark(self._step)):
            if finding:
                found.setdefault(finding.kind, finding)
        return tuple(found.values())

    def feed(self, event: Event) -> Finding | None:
        """A finding means "stop now", and comes at most once. Later events may still add to `findings`."""
        before = self._stop
        if isinstance(event, Loss):
            self._on_loss(event.step, event.value)
        elif isinstance(event, Metric):
            self._on_metric(event.step, event.name, event.value)
        elif isinstance(event, Overflows):
            self._step = max(self._step, event.step)
            self._weigh(self._scaler.overflows(event.step, event.count))
        elif isinstance(event, LossScale):
            self._weigh(self._scaler.scale(event.step, event.value))
        elif isinstance(event, Length):
            self._steps = event.steps if event.steps > 0 else self._steps
        elif isinstance(event, Restart):
            self._begin()
        elif isinstance(event, GaveUp):
            finding = Finding(event.kind, event.step, f"The trainer gave up at step {event.step}: {event.line.strip()}")
            self._found.setdefault(finding.kind, finding)
            self._stop = self._stop or finding
        return None if before else self._stop

    @property
    def _length(self) -> int | None:
        """A run that has gone well past its stated length has some other one."""
        return self._steps if self._steps and self._step <= self._steps * 1.05 else None

    def _fraction(self, step: int) -> float | None:
        length = self._steps or (self._known.pace.steps if self._known else None)
        return step / length if length and step <= length else None

    def _is_last(self, step: int) -> bool:
        length = self._length
        return length is not None and step >= length * 0.995

    def _on_loss(self, step: int, value: float) -> None:
        if step > self._step:
            self._step = step
            self._scaler.note_loss()
        if value == 0 or not math.isfinite(value):
            found = self._bad.non_finite(step, value, is_last=self._is_last(step)) if value else self._bad.zero(step)
            if not self._scaler.is_backing_off:
                self._weigh(found)
            return
        self._bad.note_good(step, value)
        if step <= self._loss_step:  # another rank's report of a step that is already judged
            return
        self._loss_step = step
        if exploded := self._explosion.feed(step, value):
            self._weigh(exploded)
        if self._drift:
            self._weigh(self._drift.feed(step, value, self._steps))
        if self._trace.add(step, value):
            self._weigh(trend.rise(self._trace, self._length))
            self._weigh(self._stuck(step))
            fraction = self._fraction(step)
            # The metric is what counts, so the loss speaks only until the metric can be compared.
            if self._known and fraction and not (self._race and self._race.has_compared):
                self._weigh(loss_behind(self._trace, fraction, self._known.pace))

    def _stuck(self, step: int) -> Finding | None:
        """A flat loss may be a slow start, until it has lasted or something else agrees with it."""
        if step >= patience(self._length, 0.25) or self._scaler.always_overflows:
            return trend.flat(self._trace)
        if any(signs.has_not_started(self._length) for signs in self._metrics.values()):
            found = trend.flat(self._trace)
            return found if found and found.kind == findings.CHANCE_LOSS else None
        return None

    def _on_metric(self, step: int, name: str, value: float) -> None:
        signs = self._signs_of(name)
        if signs is None or (step <= signs.step and (value == signs.latest or not math.isfinite(value))):
            return  # not ours, or another rank's report of the same evaluation
        self._step = max(self._step, step)
        if not math.isfinite(value):
            corroborated = self._bad.is_suspect or (self._goal is not None and self._is_last(step))
            self._is_met = False
            self._weigh(signs.non_finite(step, value, corroborated=corroborated))
            return
        if goal := self._goal:
            self._is_met = goal.is_met_by(value) or (self._is_met and goal.take == "best")
        self._weigh(signs.feed(step, value, self._length, self._trace))
        if self._race and (fraction := self._fraction(step)):
            self._weigh(self._race.feed(step, fraction, value))

    def _signs_of(self, name: str) -> MetricSigns | None:
        """Follows the reference's metric; or else the first of each direction, as the rest are often per-class."""
        goal = self._goal
        if goal and name != goal.metric:
            return None
        mode = goal.mode if goal else mode_of(name)
        if mode not in self._metrics:
            self._metrics[mode] = MetricSigns(name, mode, goal.value if goal else None)
        signs = self._metrics[mode]
        return signs if signs.name == name else None

    def _weigh(self, finding: Finding | None) -> None:
        if finding is None or (self._known and finding.kind in self._known.habits):
            return
        if finding.kind != findings.NON_FINITE and self._is_doing_well(finding):
            return
        self._found.setdefault(finding.kind, finding)
        if self._stop is None and self._is_worth_stopping(finding):
            self._stop = finding

    def _is_doing_well(self, finding: Finding) -> bool:
        """The metric outranks the loss: a curriculum or a stronger augmentation raises a good run's loss."""
        if self._is_met and self._goal and (self._goal.take == "best" or finding.kind in _SHAPES):
            return True
        if self._is_met and finding.kind in (findings.FROZEN_METRIC, findings.BEHIND_REFERENCE):
            return True
        lately = finding.step * 0.8
        return finding.kind in _SHAPES and any(
            signs.improved_at == signs.step >= lately for signs in self._metrics.values()
        )

    def _is_worth_stopping(self, finding: Finding) -> bool:
        if finding.kind == findings.BEHIND_REFERENCE:
            length = self._length
            return self._stop_if_behind and (length is None or finding.step <= _WORTH_STOPPING_UNTIL * length)
        return finding.kind == findings.NON_FINITE or not self._is_last(finding.step)


@dataclass(frozen=True)
class _Known:
    pace: Pace
    habits: frozenset[str]  # kinds of finding that the reference's own runs show, and that are thus no fault


@lru_cache(maxsize=4)
def _study(reference: Reference) -> _Known:
    habits = {finding.kind for curve in reference.curves for finding in _replay(curve, reference).findings}
    if habits & {findings.FLAT_LOSS, findings.CHANCE_LOSS}:
        habits |= {findings.FLAT_LOSS, findings.CHANCE_LOSS}
    return _Known(Pace(reference), frozenset(habits - {findings.NON_FINITE}))


def _replay(curve: Curve, reference: Reference) -> Watch:
    watch = Watch(steps=curve.steps or curve.last_step)
    events: list[Loss | Metric] = [Loss(*point) for point in curve.loss]
    events += [Metric(step, reference.metric, value) for step, value in curve.metric]
    for event in sorted(events, key=lambda event: event.step):
        watch.feed(event)
    return watch
