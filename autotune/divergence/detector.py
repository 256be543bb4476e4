"""Hands each event to the rules, and decides which of their findings is reason enough to stop."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import product

from autotune.core import events, findings
from autotune.core.curve import Curve, CurveRecorder
from autotune.core.events import Event, Loss, Metric
from autotune.core.findings import Finding
from autotune.core.reference import Reference
from autotune.divergence import loss_shape, numerics
from autotune.divergence.behind import CurveError, LossGap, MetricProgress
from autotune.divergence.metric import Metrics
from autotune.divergence.reference_curves import ReferenceCurves, events_of
from autotune.divergence.stats import SLOW_START, begins_late, patience

_STUCK = frozenset({findings.FLAT_LOSS, findings.CHANCE_LOSS})
_SHAPES = _STUCK | {findings.LOSS_RISE}
_WORTH_STOPPING_UNTIL = 0.9  # of a run that is only behind: after that, its score is worth more than the rest costs
_FEWEST_LOSSES = 3  # with fewer, no rule for a finite loss could have spoken
_NO_REFERENCE = Reference("", "min", (0.0,), 1.0)


class Detector:
    """Follows one run. `steps` is the length of a full run, unless the log states it.

    With `metric_may_be_absent`, the run's own metrics are judged until it prints the reference's.
    """

    def __init__(
        self,
        reference: Reference | None = None,
        *,
        steps: int | None = None,
        stop_if_behind: bool = True,
        metric_may_be_absent: bool = False,
    ) -> None:
        self._reference = reference = reference or _NO_REFERENCE
        self._wanted = reference.metric if reference.take != "curve" else ""
        self._goal = reference if self._wanted and not metric_may_be_absent else None
        self.steps = self._given_steps = steps
        self.stop: Finding | None = None  # the finding on which the run was to be stopped
        self._stop_if_behind = stop_if_behind
        self._curves, self._symptoms = _learn_from(reference)
        self._found: dict[str, Finding] = {}
        self._first_steps: list[int] = []  # of the log's first two training reports
        self._losses_read = self._epochs_begun = 0
        self._has_reward = False
        self.began_late = False  # The log is an excerpt, or a resumed run's, so nothing is known of how the run began.
        self._begin()

    def _begin(self) -> None:
        self.step = 0
        self._loss_step = -1
        self._loss, self._warm_up = loss_shape.SmoothedLoss(), loss_shape.WarmUp()
        self._updates, self._explosion = numerics.UpdateMonitor(), numerics.Explosion()
        self._invalid, self._gradients = numerics.InvalidLosses(began_late=self.began_late), numerics.InvalidGradients()
        self._begin_metrics(None)
        reference = self._reference
        is_by_curve = reference.take == "curve" and reference.curves and not reference.curves[0].is_later_stage
        self._curve_error = CurveError(reference) if is_by_curve else None

    def _begin_metrics(self, followed: tuple[int, str] | None) -> None:
        self._followed = followed  # the rank and the printed name of the series that is taken as the goal's
        self._metrics = Metrics(self._goal)
        self._is_met = False
        self._progress = MetricProgress(self._goal, self._curves) if self._goal else None

    @property
    def findings(self) -> tuple[Finding, ...]:
        """One finding of each kind, with the one that stops the run first."""
        found = {self.stop.kind: self.stop} if self.stop else {}
        for finding in (*self._found.values(), *self._remarks()):
            if finding:
                found.setdefault(finding.kind, finding)
        return tuple(found.values())

    @property
    def too_little(self) -> str | None:
        """Why the lack of a stop says nothing of this run, in one sentence; None if there was enough to judge."""
        count = self._losses_read
        if self.stop or count >= _FEWEST_LOSSES or findings.SCALE_COLLAPSE in self._found:
            return None
        if not self._first_steps:
            return "No loss was read."
        usable = ("no usable loss was", "only one usable loss was", f"only {count} usable losses were")[min(count, 2)]
        return f"There is too little to judge: {usable} read."

    def _remarks(self) -> Iterator[Finding | None]:
        """Findings on how the log ends that are no reason to stop, or not yet."""
        yield self._invalid.remark()
        if not self._updates.is_backing_off:
            yield self._gradients.remark()
        if self._loss.levels and not self._is_met and not self._is_level:
            yield LossGap(self._loss, self._curves, self.steps).of_another_order()
            yield self._flat() if len(self._loss.levels) >= 20 else None
        yield self._updates.remark(self._first_steps[0] if self.began_late else 0, self.step)

    def feed(self, event: Event) -> Finding | None:
        """A finding means "stop now", and comes at most once. Later events may still add to `findings`."""
        before = self.stop
        if isinstance(event, Loss):  # Most events are, and `match` is slow.
            self._on_report(event.step)
            self._on_loss(event)
            return None if before else self.stop
        match event:
            case events.Overflows():
                self.step = max(self.step, event.step)
                self._consider(self._updates.overflows(event.step, event.count))
            case events.LossScale():
                self._consider(self._updates.scale(event.step, event.value))
            case Metric() if name := self._followed_name(event):
                self._on_metric(event.step, name, event.value)
            case events.UpdateError():
                self._updates.error = event
            case events.MissingLoss():
                self._on_report(event.step)
                found = self._invalid.non_finite(event.step, None, is_last=self._is_last(event.step))
                self._consider_unless_skipped(found)
            case events.Reward():
                self._has_reward = True
            case events.Length():
                self.steps = event.steps if event.steps > 0 else self._given_steps
            case events.Epoch():
                self._epochs_begun = event.number
            case events.Restart():
                self._begin()
            case events.GaveUp():
                found = Finding(event.kind, event.step, f"The trainer gave up at step {event.step}: {event.line}")
                self._found.setdefault(found.kind, found)
                self.stop = self.stop or found
        return None if before else self.stop

    def end(self) -> Finding | None:
        """Ends a saved log, where no later report can excuse its last one. The answer is as that of `feed`."""
        before = self.stop
        self._consider_unless_skipped(self._invalid.remark())
        for remark in (None if self._updates.is_backing_off else self._gradients.remark(1), self._updates.fall()):
            if remark:
                self._found.setdefault(remark.kind, remark)
        return None if before else self.stop

    @property
    def _length(self) -> int | None:
        """The stated length, unless the run has gone well past it."""
        return self.steps if self.steps and self.step <= self.steps * 1.05 else None

    @property
    def _is_level(self) -> bool:
        """Whether the metric kept up with the reference's in the later half of the run so far. It outranks the loss."""
        return self._progress is not None and self._progress.is_level and 2 * self._progress.compared_at >= self.step

    def _is_last(self, step: int) -> bool:
        length = self._length
        return length is not None and step >= length * 0.995

    def _on_report(self, step: int) -> None:
        if len(self._first_steps) < 2 and step not in self._first_steps:
            self._first_steps.append(step)
            self.began_late = self._invalid.began_late = begins_late(self._first_steps[0], step)
        if step > self.step:
            self.step = step
            self._updates.note_loss()

    def _on_loss(self, loss: Loss) -> None:
        step, value, norm = loss.step, loss.value, loss.grad_norm
        if not math.isfinite(value) or (value == 0 and not math.isfinite(norm or 0)):
            self._consider_unless_skipped(self._invalid.non_finite(step, value, is_last=self._is_last(step)))
            return
        if norm is not None:
            self._consider_unless_skipped(self._gradients.feed(step, value, norm))
        # A policy's loss is no measure of its progress: it starts at 0, and grows as the policy leaves its start.
        is_policy = self._has_reward or self._invalid.starts_at_zero
        if value == 0 and not is_policy:
            self._consider_unless_skipped(self._invalid.zero(step, norm))
            return
        self._invalid.note_good(step, value)
        if step <= self._loss_step:  # Another rank has already reported this step.
            return
        self._loss_step = step
        if value == 0:
            return
        self._losses_read += 1
        if self._curve_error:
            self._consider(self._curve_error.feed(step, value, self.steps))
        # Late in a run a sound loss is flat, so inside a window only the reference can tell its shape.
        if not is_policy and not (self._curve_error and self._reference.window):
            self._on_measured(loss)

    def _on_measured(self, loss: Loss) -> None:
        step = loss.step
        is_warming_up = not self._warm_up.is_ruled_out and self._warm_up.feed(loss, self.steps)
        has_new_level = loss.shows_progress and self._loss.add(step, loss.value)
        if exploded := self._explosion.feed(step, loss.value, is_warming_up=is_warming_up):
            self._consider_rise(exploded, loss.value)
        if not has_new_level:
            return
        self._consider(loss_shape.back_at_chance(self._loss) or self._lasting_flat(step))
        if self._is_level:
            return
        if not is_warming_up and (risen := loss_shape.rise(self._loss, self._length, self._warm_up.until)):
            self._consider_rise(risen, min(self._loss.levels[-3:]))
        # Where the metric is compared often, comparing the loss adds false stops and little else.
        if not self._progress or self._progress.compared_at < 0.75 * step:
            self._consider(LossGap(self._loss, self._curves, self.steps).finding(self._updates.fault(step)))

    @property
    def may_have_begun_on_a_plateau(self) -> bool:
        """Whether a flat loss says nothing: with one line an epoch, all of its fall may precede the first line."""
        is_by_epoch = self._losses_read <= self._epochs_begun
        has_witness = bool(self._curves.losses) or self._updates.always_overflows
        return is_by_epoch and not has_witness and loss_shape.may_be_a_plateau(self._loss)

    def _flat(self) -> Finding | None:
        return None if self.may_have_begun_on_a_plateau else loss_shape.flat(self._loss)

    def _lasting_flat(self, step: int) -> Finding | None:
        """A flat loss may be a slow start, until it has lasted or something else agrees with it."""
        if step >= patience(self._length, SLOW_START) or self._updates.always_overflows:
            return self._flat()
        if any(health.has_not_started(self._length) for health in self._metrics.followed.values()):
            found = loss_shape.flat(self._loss)
            return found if found and found.kind == findings.CHANCE_LOSS else None
        return None

    def _followed_name(self, event: Metric) -> str | None:
        """The name to judge a score under, or None if another series outranks it."""
        goal, origin = self._reference, event.origin or events.Origin("")
        if not (self._wanted and event.may_be(self._wanted)):
            return event.name
        # An average of the weights lags, so it is followed only if the reference's score is of one too.
        has_average = any(curve.rivals and curve.rivals[0].is_average for curve in goal.curves)
        rank = origin.rank if has_average else origin.standing - 10 * origin.is_average
        if self._followed is None or rank > self._followed[0]:
            self._goal = goal
            self._begin_metrics((rank, event.name))
        return goal.metric if (rank, event.name) == self._followed else None

    def _on_metric(self, step: int, name: str, value: float) -> None:
        health = self._metrics.health_of(name)
        if health is None or (step <= health.step and (value == health.latest or not math.isfinite(value))):
            return  # It is not followed, or another rank has already reported this evaluation.
        self.step = max(self.step, step)
        if not math.isfinite(value):
            corroborated = self._invalid.is_suspect or (self._goal is not None and self._is_last(step))
            self._is_met = False
            self._consider(health.non_finite(step, value, corroborated=corroborated))
            return
        if goal := self._goal:
            self._is_met = goal.is_met_by(value) or (self._is_met and goal.take == "best")
        found = health.feed(step, value, self._length, self._loss)
        if found and self._metrics.speaks_for_the_run(health):
            self._consider(found)
        steps = self.steps or self._curves.steps
        if self._progress and 0 < step <= steps:
            self._consider(self._progress.feed(step, steps, value, self._updates.fault(step)))

    def _consider_rise(self, finding: Finding, level: float) -> None:
        if not self._curves.has_risen_to(level, self._curves.position(finding.step, self.steps)):
            self._consider(finding)

    def _consider_unless_skipped(self, finding: Finding | None) -> None:
        if finding and not self._updates.is_backing_off:
            self._consider(finding)

    def _consider(self, finding: Finding | None) -> None:
        if finding is None or finding.kind in self._symptoms:
            return
        if finding.kind == findings.NON_FINITE:
            if self._curves.has_passing_nan(self._curves.position(finding.step, self.steps)):
                return
        elif self._is_doing_well(finding):
            return
        self._found.setdefault(finding.kind, finding)
        if finding.kind == findings.BEHIND_REFERENCE:
            is_worth_it = self._stop_if_behind and finding.step <= _WORTH_STOPPING_UNTIL * (self._length or math.inf)
        else:
            is_worth_it = finding.kind == findings.NON_FINITE or not self._is_last(finding.step)
        self.stop = self.stop or (finding if is_worth_it else None)

    def _is_doing_well(self, finding: Finding) -> bool:
        """The metric outranks the loss: a curriculum or a stronger augmentation raises a good run's loss."""
        if self._is_met and self._goal and (self._goal.take == "best" or finding.kind in _SHAPES):
            return True
        if self._is_met and finding.kind in (findings.FROZEN_METRIC, findings.BEHIND_REFERENCE):
            return True
        lately = finding.step * 0.8
        return finding.kind in _SHAPES and any(
            health.improved_at == health.step >= lately for health in self._metrics.followed.values()
        )


class RunJudge(Detector):
    """A detector that also records the run. Trials, saved logs and stored curves are all judged by one."""

    @cached_property
    def _recorder(self) -> CurveRecorder:
        return CurveRecorder(self._reference.metric)

    @property
    def curve(self) -> Curve:
        return self._recorder.curve()

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def feed(self, event: Event) -> Finding | None:
        self._recorder.feed(event)
        return Detector.feed(self, event)  # `super()` would slow every line of a log.


def replay(curve: Curve, reference: Reference, *, steps: int | None, stop_if_behind: bool = True) -> RunJudge:
    """A stored curve, judged up to its stop as it would be if it were a live run."""
    judge = RunJudge(reference, steps=steps, stop_if_behind=stop_if_behind)
    judge.feed(events.Length(curve.steps or 0))
    if curve.epochs and len(curve.loss) <= curve.epochs[0]:
        judge.feed(events.Epoch(0, *curve.epochs))
    if not any(judge.feed(event) for event in events_of(curve, reference.metric)):
        judge.end()
    return judge


@lru_cache(maxsize=8)
def _learn_from(reference: Reference) -> tuple[ReferenceCurves, frozenset[str]]:
    """The reference's curves, and the kinds of finding that its own runs show, which are thus no fault."""
    symptoms = {kind for curve in reference.curves for kind in _symptoms_of(curve, reference)}
    if symptoms & _STUCK:
        symptoms |= _STUCK
    return ReferenceCurves(reference), frozenset(symptoms - {findings.NON_FINITE, findings.BEHIND_REFERENCE})


def _symptoms_of(curve: Curve, reference: Reference) -> Iterator[str]:
    """The findings of a reference run, with and without the goal and the length, since each enables other rules."""
    for goal, steps in product((None, replace(reference, curves=())), (None, curve.steps or curve.last_step)):
        detector = Detector(goal, steps=steps)
        for event in events_of(curve, reference.metric):
            detector.feed(event)
        yield from (finding.kind for finding in detector.findings)
