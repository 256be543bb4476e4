"""Plays a log's events to the detectors, as a live trial does, and gathers the answer."""

from __future__ import annotations

import dataclasses
import os
from array import array
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from autotune import sources
from autotune.diagnosis.advice import advise
from autotune.diagnosis.comparison import compare
from autotune.diagnosis.exact import ExactLoss
from autotune.diagnosis.record import Case, Diagnosis
from autotune.diagnosis.spread import Run, run_of, spread_of
from autotune.diagnosis.standard import Standard, load_standard
from autotune.diagnosis.stopwatch import Stopwatch
from autotune.divergence import Watch
from autotune.values.events import Event, GaveUp, Length, Loss, Metric, Overflows, Restart
from autotune.values.findings import BEHIND_REFERENCE, Finding

PathLike = str | os.PathLike[str]

_MOST_RUNS = 50  # in one log


def diagnose(
    log: PathLike, *, reference: PathLike | Sequence[PathLike] | None = None, target: PathLike | None = None
) -> Diagnosis:
    """Say what went wrong in a log, beside one or more `reference` logs or a `target` file's reference.

    Raises BadInputError for a file that cannot be read.
    """
    references = [reference] if isinstance(reference, str | os.PathLike) else reference or []
    standard = load_standard([Path(path) for path in references], Path(target) if target else None)
    examination, source = Examination(standard), standard.open(Path(log))
    for event in source:
        examination.feed(event)
    return examination.case(os.fspath(log), source).diagnosis


class Examination:
    """Without `keep_values`, its memory does not grow with the log."""

    def __init__(self, standard: Standard, *, keep_values: bool = True) -> None:
        self.stop: Finding | None = None
        self._standard, self._keep_values = standard, keep_values
        self._watch = Watch(standard.reference, steps=standard.steps)
        self._names = sources.names_of(standard.metric) if standard.metric else ()
        # A reference log from another stack may name a metric that this log never prints.
        self._own_metrics = Watch() if standard.metric and not standard.is_stated else None
        self._surveyor = sources.Surveyor(standard.metric)
        self._exact = ExactLoss()
        self._stopwatch = Stopwatch()
        self._loss = array("d")
        self._metrics: dict[str, array[float]] = {}
        self._overflows: int | None = None
        self._steps = standard.steps
        self._first_step: int | None = None
        self._step = 0
        self._gave_up = False
        self._restarts, self._restarted_at = 0, 0
        self._earlier: deque[sources.Survey] = deque(maxlen=_MOST_RUNS)

    @property
    def has_reached_the_end(self) -> bool:
        return self._steps is not None and self._step >= self._steps

    def feed(self, event: Event) -> None:
        if isinstance(event, Loss):
            self._tick(event)
            if self._keep_values:
                self._loss.append(event.value)
            finding = self._watch.feed(event)
        elif isinstance(event, Metric):
            finding = self._on_metric(event)
        else:
            self._note(event)
            finding = self._watch.feed(event)
        self._surveyor.feed(event)
        if self._standard.exact_losses:
            self._exact.feed(event)
        if finding and not self.stop:
            self.stop = finding
            self._stopwatch.stop()

    def case(self, log: str, source: sources.Source) -> Case:
        standard, survey = self._standard, self._surveyor.survey(source.format)
        found = self._findings()
        has_diverged = self.stop is not None and self.stop.kind != BEHIND_REFERENCE
        runs = () if has_diverged else self._runs(survey)
        diagnosis = Diagnosis(
            log,
            source.format,
            self._loss,
            self._metrics,
            0 if self._overflows is None and source.prints_overflows else self._overflows,
            found,
            self.stop.step if self.stop else None,
            advise(found, survey.curve),
            self._stopwatch.saving(None if self._gave_up else self._steps),
            compare(survey.curve, self._exact, standard),
            spread_of(runs, standard.reference),
            (*source.notes, *self._notes(survey)),
        )
        return Case(diagnosis, survey, runs, source.has_steps)

    def _findings(self) -> tuple[Finding, ...]:
        by_kind = {self.stop.kind: self.stop} if self.stop else {}
        for finding in (*self._watch.findings, *(self._own_metrics.findings if self._own_metrics else ())):
            by_kind.setdefault(finding.kind, finding)
        return tuple(by_kind.values())

    def _tick(self, event: Loss | Metric) -> None:
        self._step = event.step
        if self._first_step is None:
            self._first_step = event.step
        if event.time is not None:
            self._stopwatch.tick(event.step, event.time)

    def _on_metric(self, event: Metric) -> Finding | None:
        self._tick(event)
        if self._keep_values:
            self._metrics.setdefault(event.name, array("d")).append(event.value)
        if event.name in self._names:
            self._own_metrics = None
            return self._watch.feed(dataclasses.replace(event, name=self._names[0]))
        return (self._own_metrics or self._watch).feed(event)

    def _note(self, event: Event) -> None:
        if isinstance(event, Overflows):
            self._overflows = (self._overflows or 0) + event.count
        elif isinstance(event, Length):
            self._steps = event.steps
        elif isinstance(event, GaveUp):
            self._gave_up = True  # so the rest of the run was never going to be paid for
        elif isinstance(event, Restart):
            self._restarts, self._restarted_at = self._restarts + 1, event.step
            self._stopwatch.restart()
            if self._first_step is not None and event.step <= self._first_step:
                self._earlier.append(self._surveyor.survey(None))
        if self._own_metrics and isinstance(event, Length | Restart):
            self._own_metrics.feed(event)

    def _runs(self, survey: sources.Survey) -> tuple[Run, ...]:
        surveys = [*(dataclasses.replace(earlier, format=survey.format) for earlier in self._earlier), survey]
        return tuple(filter(None, (run_of(each, self._standard) for each in surveys)))

    def _notes(self, survey: sources.Survey) -> list[str]:
        notes = []
        if self._restarts:
            times = "once," if self._restarts == 1 else f"{self._restarts} times, the last time"
            is_afresh = self._first_step is not None and self._restarted_at <= self._first_step
            place = "the beginning" if is_afresh else f"step {self._restarted_at}"
            notes.append(f"The job started again {times} from {place}.")
        if self._standard.metric and survey.metrics and not survey.curve.metric:
            names = ", ".join(list(survey.metrics)[:10])
            notes.append(f"The reference's {self._standard.metric} is not in this log, which has {names}.")
        return notes
