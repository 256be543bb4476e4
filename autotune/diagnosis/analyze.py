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
from autotune.core.events import Epoch, Event, Loss, Metric, Overflows, Restart, Unit
from autotune.core.findings import BEHIND_REFERENCE
from autotune.diagnosis.advice import advise
from autotune.diagnosis.attempt import Attempt
from autotune.diagnosis.comparison import compare
from autotune.diagnosis.context import Context, load_context
from autotune.diagnosis.raw_loss import RawLoss
from autotune.diagnosis.recovery import has_recovered, never_scored
from autotune.diagnosis.result import DiagnosedLog, Diagnosis
from autotune.diagnosis.spread import RunResult, run_of, spread_of
from autotune.logs import files as log_files

PathLike = str | os.PathLike[str]

_MOST_RUNS = 50  # in one log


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
    """Without `keep_values`, its memory does not grow with the log."""

    def __init__(self, context: Context, *, keep_values: bool = True) -> None:
        self.attempt = Attempt(context)
        self._context, self._keep_values = context, keep_values
        self._surveyor = log_files.Surveyor(context.metric)
        self._raw_loss = RawLoss()
        self._loss = array("d")
        self._metrics: dict[str, array[float]] = {}
        self._overflows: int | None = None
        self._first_step: int | None = None
        self._first_epoch = 0
        self._restarts, self._restarted_at = 0, 0
        self._earlier: deque[log_files.Survey] = deque(maxlen=_MOST_RUNS)

    def feed(self, event: Event) -> None:
        if isinstance(event, Loss):
            if self._keep_values:
                self._loss.append(event.value)
        else:
            self._note(event)
        if self._first_step is None and isinstance(event, Loss | Metric):
            self._first_step = event.step
        self.attempt.feed(event)
        self._surveyor.feed(event)
        if self._context.raw_losses:
            self._raw_loss.feed(event)

    def result(self, log: str, source: log_files.Log) -> DiagnosedLog:
        context, attempt, survey = self._context, self.attempt, self._surveyor.survey(source.format)
        attempt.end()
        stop, metric = attempt.stop, survey.shown_metric(context.metric)
        too_little = None if stop else attempt.detector.too_little
        went_on = bool(stop) and not attempt.gave_up
        recovered = went_on and has_recovered(attempt.findings, survey.curve.loss, metric, survey.points_of(metric))
        overflows = 0 if self._overflows is None and source.prints_overflows else self._overflows
        runs = () if stop and stop.kind != BEHIND_REFERENCE else self._runs(survey)
        found = attempt.findings or tuple(filter(None, [never_scored(metric, survey.points_of(metric))]))
        diagnosis = Diagnosis(
            log,
            source.format,
            self._loss,
            self._metrics,
            overflows,
            found,
            stop.step if stop else None,
            advise(found, survey.curve, overflows, began_late=attempt.detector.began_late),
            attempt.saving,
            compare(survey.curve, self._raw_loss, context),
            spread_of(runs, context.reference),
            (*filter(None, [too_little]), *source.notes, *self._notes(survey, source.unit)),
        )
        return DiagnosedLog(diagnosis, survey, runs, source.unit, too_little, recovered)

    def _note(self, event: Event) -> None:
        if isinstance(event, Metric) and self._keep_values:
            self._metrics.setdefault(event.name, array("d")).append(event.value)
        elif isinstance(event, Overflows):
            self._overflows = (self._overflows or 0) + event.count
        elif isinstance(event, Epoch):
            self._first_epoch = self._first_epoch or event.number
        elif isinstance(event, Restart) and event.after_range_test:
            self._first_step = None
            del self._loss[:]
        elif isinstance(event, Restart):
            self._on_restart(event.step)

    def _on_restart(self, step: int) -> None:
        if self._is_the_beginning(step):
            self._earlier.append(self._surveyor.survey(None))
        self._restarts, self._restarted_at = self._restarts + 1, step

    def _is_the_beginning(self, step: int) -> bool:
        return self._first_step is not None and step <= self._first_step

    def _runs(self, survey: log_files.Survey) -> tuple[RunResult, ...]:
        surveys = [*(replace(earlier, format=survey.format) for earlier in self._earlier), survey]
        return tuple(filter(None, (run_of(each, self._context) for each in surveys)))

    def _notes(self, survey: log_files.Survey, unit: Unit) -> Iterator[str]:
        context = self._context
        if self.attempt.detector.began_late and self._first_epoch > 1:
            yield f"The log begins in epoch {self._first_epoch}, so what came before is unknown."
        if self._restarts:
            times = "once," if self._restarts == 1 else f"{self._restarts} times, the last time"
            place = "the beginning" if self._is_the_beginning(self._restarted_at) else f"{unit} {self._restarted_at}"
            yield f"The job started again {times} from {place}."
        if context.metric and survey.metrics and not survey.curve.metric:
            names = ", ".join(list(survey.metrics)[:10])
            yield f"The reference's {context.metric} is not in this log, which has {names}."
        curves = context.reference.curves if context.reference else ()
        if any(not math.isfinite(value) for curve in curves for _, value in curve.loss[-1:]):
            yield "The reference's own loss ends in NaN or infinity, so it is no good run and excuses none."
