"""Plays a log's events to the detectors, as a live trial does, and gathers the answer."""

from __future__ import annotations

import math
import os
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from autotune.core.errors import BadInputError
from autotune.core.events import Epoch, Event, GaveUp, Loss, LossScale, Metric, Notice, Overflows, Restart, Topic, Unit
from autotune.core.findings import BEHIND_REFERENCE, NON_FINITE_GRADIENT, Finding
from autotune.diagnosis.advice import NO_GRADIENT, Evidence, advise
from autotune.diagnosis.comparison import compare
from autotune.diagnosis.context import Context, RawLoss, load_context
from autotune.diagnosis.recovery import has_recovered, never_scored
from autotune.diagnosis.result import DiagnosedLog, Diagnosis
from autotune.diagnosis.spread import RunResult, run_of, spread_of
from autotune.diagnosis.time_saved import Stopwatch
from autotune.divergence.judge import RunJudge
from autotune.logs import files as log_files

PathLike = str | os.PathLike[str]

_MOST_RUNS = 50  # in one log
_MEASURES = (Loss, Metric)


def diagnose(
    log: PathLike, *, reference: PathLike | Sequence[PathLike] | None = None, target: PathLike | None = None
) -> Diagnosis:
    """Say what went wrong in a log, beside one or more `reference` logs or a `target` file's reference.

    Raises BadInputError for a file that cannot be read.
    """
    references = [reference] if isinstance(reference, str | os.PathLike) else reference or []
    context = load_context([Path(path) for path in references], Path(target) if target else None)
    return analyze(os.fspath(log), context.open(Path(log)), context).diagnosis


def analyze(name: str, log: log_files.Log, context: Context, *, keep_values: bool = True) -> DiagnosedLog:
    analysis = Analysis(context, keep_values=keep_values)
    for event in log:
        analysis.feed(event)
    result = analysis.result(name, log)
    if not (result.survey.curve.loss or result.survey.metrics or result.diagnosis.findings):
        raise BadInputError(
            " ".join([f"{name}: has no loss and no evaluation, so there is nothing to judge.", *log.notes])
        )
    return result


class Analysis:
    """Gathers one log's answer from its events. Without `keep_values`, its memory does not grow with the log."""

    def __init__(self, context: Context, *, keep_values: bool = True) -> None:
        # A reference log from another stack may name a metric that this log never prints.
        self.judge = RunJudge(context.reference, steps=context.steps, metric_may_be_absent=not context.is_stated)
        self._context, self._keep_values = context, keep_values
        self._surveyor, self._stopwatch, self._raw_loss = log_files.Surveyor(context.metric), Stopwatch(), RawLoss()
        self._loss = array("d")
        self._metrics: dict[str, array[float]] = {}
        self._notices: dict[Topic, Notice] = {}  # the latest of each topic
        self._gave_up: GaveUp | None = None
        self._overflows: int | None = None
        self._first_step: int | None = None
        self._first_epoch = self._restarts = self._restarted_at = 0
        self._earlier: deque[log_files.Survey] = deque(maxlen=_MOST_RUNS)

    def feed(self, event: Event) -> None:
        if not isinstance(event, Loss):
            self._note(event)
        elif self._keep_values:
            self._loss.append(event.value)
        if isinstance(event, _MEASURES):
            if self._first_step is None:
                self._first_step = event.step
            if event.time is not None:
                self._stopwatch.tick(event.step, event.time)
        if self.judge.feed(event):
            self._stopwatch.stop()
        if self._context.raw_losses:
            self._raw_loss.feed(event)

    def result(self, log: str, source: log_files.Log) -> DiagnosedLog:
        context, judge = self._context, self.judge
        if judge.end():
            self._stopwatch.stop()
        stop, survey = judge.stop, self._surveyor.survey(source.format, judge.curve)
        curve, metric = survey.curve, survey.shown_metric(context.metric)
        comparison = compare(curve, self._raw_loss, context)
        went_on = bool(stop) and not self._gave_up
        is_cleared = bool(comparison and comparison.is_as_good) and not self._gave_up
        recovered = went_on and has_recovered(judge.findings, curve.loss, metric, survey.points_of(metric))
        overflows = 0 if self._overflows is None and source.prints_overflows else self._overflows
        runs = () if stop and stop.kind != BEHIND_REFERENCE else self._runs(survey)
        found = (*judge.findings, *self._noticed()) or tuple(
            filter(None, [never_scored(metric, survey.points_of(metric))])
        )
        evidence = Evidence(curve, overflows, judge.began_late, self._notices.keys(), self._gave_up)
        doubts = tuple(self._doubts(source.unit))
        diagnosis = Diagnosis(
            log,
            source.format,
            self._loss,
            self._metrics,
            overflows,
            found,
            stop.step if stop else None,
            None if is_cleared else advise(found, evidence),
            # After a trainer gave up, the rest of the run was never going to be paid for.
            None if is_cleared else self._stopwatch.saving(None if self._gave_up else judge.steps),
            comparison,
            spread_of(runs, context.reference),
            (*filter(None, [judge.too_little]), *doubts, *source.notes, *self._notes(survey, source.unit)),
        )
        should_stop = bool(stop) and not is_cleared
        return DiagnosedLog(diagnosis, survey, runs, source.unit, judge.too_little, recovered, should_stop, doubts)

    def _note(self, event: Event) -> None:
        match event:
            case LossScale():
                return
            case Metric() if self._keep_values:
                self._metrics.setdefault(event.name, array("d")).append(event.value)
            case Overflows():
                self._overflows = (self._overflows or 0) + event.count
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
                self._stopwatch.restart()
                self._notices.pop("crash", None)
        self._surveyor.feed(event)

    def _last_words(self, topic: Topic) -> Notice | None:
        """A notice that no training followed."""
        notice = self._notices.get(topic)
        return notice if notice and notice.step >= self.judge.step and not self._gave_up else None

    def _noticed(self) -> Iterator[Finding]:
        is_known = any(finding.kind == NON_FINITE_GRADIENT for finding in self.judge.findings)
        if not is_known and (notice := self._last_words("nan-gradient")):
            yield Finding(NON_FINITE_GRADIENT, notice.step, f"The gradient norm is not finite: {notice.line}")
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

    def _runs(self, survey: log_files.Survey) -> tuple[RunResult, ...]:
        surveys = [*(replace(earlier, format=survey.format) for earlier in self._earlier), survey]
        return tuple(filter(None, (run_of(each, self._context) for each in surveys)))

    def _notes(self, survey: log_files.Survey, unit: Unit) -> Iterator[str]:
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
