"""Plays a log's events to the detectors, as a live trial does, and gathers the answer."""

from __future__ import annotations

import math
import os
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from autotune.core import findings
from autotune.core.curve import Curve, Points, is_measured
from autotune.core.errors import BadInputError
from autotune.core.events import Epoch, Event, GaveUp, Loss, LossScale, Metric, Notice, Overflows, Restart, Topic, Unit
from autotune.core.findings import Finding
from autotune.diagnosis.advice import NO_GRADIENT, advise
from autotune.diagnosis.comparison import RunResult, compare, ending, run_of, spread_of
from autotune.diagnosis.context import Context, RawLoss, load_context
from autotune.diagnosis.result import Diagnosis, Saving
from autotune.divergence import RunJudge
from autotune.logs import files, named_mode

PathLike = str | os.PathLike[str]

_MOST_RUNS = 50  # in one log
_NOTHING = "has no loss and no evaluation, so there is nothing to judge."
# Of the way to a perfect result. A dead model still learns its biases, which lowers its loss more than its error.
_SCORE_GAIN, _LOSS_GAIN = 0.25, 0.5
_NEAR_ZERO, _FEWEST_SCORES = 0.01, 5
_IN_THE_METRIC = {findings.FROZEN_METRIC, findings.METRIC_COLLAPSE}


def diagnose(
    log: PathLike, *, reference: PathLike | Sequence[PathLike] | None = None, target: PathLike | None = None
) -> Diagnosis:
    """Say what went wrong in a log, beside one or more `reference` logs or a `target` file's reference.

    Raises BadInputError for a file that cannot be read.
    """
    references = [reference] if isinstance(reference, str | os.PathLike) else reference or []
    context = load_context([Path(path) for path in references], Path(target) if target else None)
    return analyze(os.fspath(log), files.open_log(Path(log), context.reader(), {}), context).diagnosis


@dataclass(frozen=True)
class DiagnosedLog:
    """A diagnosis, with what it takes to draw it and to set it beside other runs."""

    diagnosis: Diagnosis
    curve: Curve  # with the metric to show, which is the reference's if the log has it
    metric: str | None
    runs: tuple[RunResult, ...]
    unit: Unit
    is_too_little: bool  # The lack of a stop says nothing of the run.
    has_recovered: bool  # from what a live trial would have been stopped for
    should_stop: bool  # It is false of a run that ended as well as the reference, even if a live trial would be lost.
    doubts: tuple[str, ...]  # sentences that stand against an all-clear


def analyze(name: str, log: files.Log, context: Context, *, keep_values: bool = True) -> DiagnosedLog:
    analysis = Analysis(context, keep_values=keep_values)
    for event in log.events:
        analysis.feed(event)
    result = analysis.result(name, log)
    if not (result.curve.loss or result.metric or result.diagnosis.findings):
        raise BadInputError(" ".join([f"{name}: {_NOTHING}", *log.notes]))
    return result


class Analysis:
    """Gathers one log's answer from its events. Without `keep_values`, its memory does not grow with the log."""

    def __init__(self, context: Context, *, keep_values: bool = True) -> None:
        # A reference log from another stack may name a metric that this log never prints.
        self.judge = RunJudge(context.reference, steps=context.steps, metric_may_be_absent=not context.is_stated)
        self._context, self._keep_values = context, keep_values
        self._surveyor, self._stopwatch, self._raw_loss = files.Surveyor(context.metric), _Stopwatch(), RawLoss()
        self._loss = array("d")
        self._metrics: dict[str, array[float]] = {}
        self._notices: dict[Topic, Notice] = {}  # the latest of each topic
        self._gave_up: GaveUp | None = None
        self._overflows: int | None = None
        self._first_step: int | None = None
        self._first_epoch = self._restarts = self._restarted_at = 0
        self._earlier: deque[files.Survey] = deque(maxlen=_MOST_RUNS)

    def feed(self, event: Event) -> None:
        if isinstance(event, Loss):
            if self._keep_values:
                self._loss.append(event.value)
        elif not isinstance(event, LossScale):
            self._note(event)
        if isinstance(event, (Loss, Metric)):
            if self._first_step is None:
                self._first_step = event.step
            if event.time is not None and math.isfinite(event.time) and not self._stopwatch.is_over:
                self._stopwatch.tick(event.step, event.time)
        if self.judge.feed(event):
            self._stopwatch.stopped_at = self._stopwatch.elapsed
        if self._context.raw_losses:
            self._raw_loss.feed(event)

    def result(self, name: str, log: files.Log) -> DiagnosedLog:
        context, judge, gave_up = self._context, self.judge, self._gave_up
        if judge.end():
            self._stopwatch.stopped_at = self._stopwatch.elapsed
        stop, survey = judge.stop, self._surveyor.survey(log.format, judge.curve)
        metric = context.metric if survey.curve_of(context.metric).metric else survey.main_metric
        curve, comparison = survey.curve_of(metric), compare(survey.curve, self._raw_loss, context)
        is_cleared = bool(comparison and comparison.is_as_good) and not gave_up
        has_recovered = bool(stop) and not gave_up and _has_recovered(judge.findings, curve, metric or "")
        overflows = 0 if self._overflows is None and log.prints_overflows else self._overflows
        surveys = [*(replace(earlier, format=log.format) for earlier in self._earlier), survey]
        has_results = not stop or stop.kind == findings.BEHIND_REFERENCE
        runs = tuple(run for each in surveys if has_results and (run := run_of(each, context)))
        found = (*judge.findings, *self._noticed()) or _never_scored(metric or "", curve.metric)
        advice = advise(found, curve, overflows, gave_up, self._notices, began_late=judge.began_late)
        doubts = tuple(self._doubts(log.unit))
        diagnosis = Diagnosis(
            name,
            log.format,
            self._loss,
            self._metrics,
            overflows,
            found,
            stop.step if stop else None,
            None if is_cleared else advice,
            # After a trainer gave up, the rest of the run was never going to be paid for.
            None if is_cleared else self._stopwatch.saving(None if gave_up else judge.steps),
            comparison,
            spread_of(runs, context.reference),
            (*filter(None, [judge.too_little]), *doubts, *log.notes, *self._notes(survey, log.unit)),
        )
        is_too_little, should_stop = bool(judge.too_little), bool(stop) and not is_cleared
        return DiagnosedLog(diagnosis, curve, metric, runs, log.unit, is_too_little, has_recovered, should_stop, doubts)

    def _note(self, event: Event) -> None:
        match event:
            case Overflows():
                self._overflows = (self._overflows or 0) + event.count
            case Metric() if self._keep_values:
                self._metrics.setdefault(event.name, array("d")).append(event.value)
            case Epoch():
                self._first_epoch = self._first_epoch or event.number
            case GaveUp():
                self._gave_up = event
            case Notice(topic="ranks-take-turns"):
                self._restarts = 0
                self._earlier.clear()
            case Notice():
                self._notices[event.topic] = event
            case Restart(after_range_test=True):
                self._first_step = None
                del self._loss[:]
            case Restart():
                if self._is_the_beginning(event.step):
                    self._earlier.append(self._surveyor.survey(None, self.judge.curve))
                self._restarts, self._restarted_at = self._restarts + 1, event.step
                self._stopwatch = replace(self._stopwatch, is_over=True) if self.judge.stop else _Stopwatch()
                self._notices.pop("crash", None)
        self._surveyor.feed(event)

    def _last_words(self, topic: Topic) -> Notice | None:
        """The notice on this topic, if no training followed it."""
        notice = self._notices.get(topic)
        return notice if notice and notice.step >= self.judge.step and not self._gave_up else None

    def _noticed(self) -> Iterator[Finding]:
        is_known = any(finding.kind == findings.NON_FINITE_GRADIENT for finding in self.judge.findings)
        if not is_known and (notice := self._last_words("nan-gradient")):
            yield Finding(findings.NON_FINITE_GRADIENT, notice.step, f"The gradient norm is not finite: {notice.line}")
        if notice := self._notices.get("no-gradient"):
            yield Finding(NO_GRADIENT, notice.step, f"An operator may pass no gradient back: {notice.line}")

    def _doubts(self, unit: Unit) -> Iterator[str]:
        """What keeps the lack of a finding from being an all-clear."""
        judge = self.judge
        if crash := self._last_words("crash"):
            yield f"The log ends with an error after {unit} {crash.step}: {crash.line}"
        if unread := self._notices.get("unread-loss"):
            yield f"The log goes on with another loss, which was not judged: {unread.line}"
        if judge.may_have_begun_on_a_plateau:
            yield "The loss is level from the first epoch on, and only a reference can tell if it fell in that one."

    def _is_the_beginning(self, step: int) -> bool:
        return self._first_step is not None and step <= self._first_step

    def _notes(self, survey: files.Survey, unit: Unit) -> Iterator[str]:
        context = self._context
        if self.judge.began_late and self._first_epoch > 1:
            yield f"The log begins in epoch {self._first_epoch}, so what came before is unknown."
        if self._restarts:
            times = "once," if self._restarts == 1 else f"{self._restarts} times, the last time"
            place = "the beginning" if self._is_the_beginning(self._restarted_at) else f"{unit} {self._restarted_at}"
            yield f"The job started again {times} from {place}."
        if context.metric and survey.metrics and not survey.curve.metric:
            names = ", ".join(list(survey.metrics)[:10])
            yield f"The reference's {context.metric} is not in this log, which has {names}."
        nan = self._notices.get("nan") if self.judge.too_little else self._last_words("nan")
        if nan and not self.judge.findings and "nan-gradient" not in self._notices:
            yield f"A number other than the loss is NaN where the log ends: {nan.line}"
        if rivals := survey.curve.rivals:
            others = " and ".join(f"`{rival.label}` at {rival.points[-1][1]:.5g}" for rival in rivals[1:4])
            yield f"The metric was read from `{rivals[0].label}`. The log also ends with {others}."
        curves = context.reference.curves if context.reference else ()
        if any(not math.isfinite(value) for curve in curves for _, value in curve.loss[-1:]):
            yield "The reference's own loss ends in NaN or infinity, so it is no good run and excuses none."


@dataclass
class _Stopwatch:
    """Times one attempt by the log's own clock."""

    elapsed: float = 0.0
    stopped_at: float | None = None
    is_over: bool = False  # The stopped attempt has given way to another, which is not its cost.
    first_step: int = 0
    step: int = 0
    time: float | None = None

    def tick(self, step: int, time: float) -> None:
        if self.time is None:
            self.first_step, self.step, self.time = step, step, time
        elif not 0 <= self.time - time < 3600:  # A slower rank is a little behind; more is a new year or a set clock.
            self.elapsed, self.step, self.time = self.elapsed + max(0, time - self.time), step, time

    def saving(self, steps: int | None) -> Saving | None:
        if self.stopped_at is None or not self.elapsed:
            return None
        done, left = self.step - self.first_step, (steps or 0) - self.step
        unlogged = left * self.elapsed / done if min(done, left) > 0 else None
        return Saving(self.elapsed - self.stopped_at, self.elapsed, unlogged)


def _has_recovered(found: Sequence[Finding], curve: Curve, metric: str) -> bool:
    """Whether the run ends with a sound loss, and clearly better than it ever was before its last finding."""
    faults = [finding for finding in found if finding.kind != findings.OVERFLOWS]
    kinds, step, mode = {fault.kind for fault in faults}, max(fault.step for fault in faults), named_mode(metric)
    if findings.BEHIND_REFERENCE in kinds or not all(map(is_measured, ending(curve.loss))):
        return False
    perfect = 0 if mode == "min" else 100 if any(score > 1 for _, score in curve.metric) else 1
    if mode and _ends_better(tuple((at, abs(perfect - score)) for at, score in curve.metric), step, _SCORE_GAIN):
        return True
    return _ends_better(curve.loss, step, _LOSS_GAIN) and not kinds & _IN_THE_METRIC


def _ends_better(errors: Points, step: int, gain: float) -> bool:
    measured = [(at, value) for at, value in errors if is_measured(value)]
    if not measured or not all(map(math.isfinite, ending(errors))):
        return False
    best = min((value for at, value in measured if at <= step), default=measured[0][1])
    return best > 0 and median(ending(errors)) <= (1 - gain) * best


def _never_scored(metric: str, scores: Points) -> tuple[Finding, ...]:
    """Finds a score that stayed near 0 and lost its gains. A slow start looks the same, so it stops no run."""
    values = [value for _, value in scores if math.isfinite(value)]
    if len(values) < _FEWEST_SCORES or named_mode(metric) != "max":
        return ()
    if not 0 < max(values) < _NEAR_ZERO or max(values[-3:]) > max(values) / 2:
        return ()
    evidence = f"{metric} has stayed near 0 for {len(values)} evaluations, at {max(values):.4g} at most."
    return (Finding(findings.FROZEN_METRIC, scores[-1][0], evidence),)
