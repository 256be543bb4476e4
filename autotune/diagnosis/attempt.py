"""One attempt at a run, judged as a live trial would be."""

from __future__ import annotations

from dataclasses import replace

from autotune.core.events import Event, GaveUp, Length, Loss, Metric, Restart
from autotune.core.findings import Finding
from autotune.diagnosis.context import Context
from autotune.diagnosis.time_saved import Saving, Stopwatch
from autotune.divergence import Detector
from autotune.logs import files as log_files

_MEASURES = (Loss, Metric)


class Attempt:
    def __init__(self, context: Context) -> None:
        steps = context.steps
        self.detector = Detector(context.reference, steps=steps)
        self.stop: Finding | None = None
        self.step, self.steps = 0, steps
        self.gave_up = False
        self._given_steps = context.steps
        self._names = log_files.names_of(context.metric)
        # A reference log from another stack may name a metric that this log never prints.
        self._own_metrics = Detector(steps=steps) if context.metric and not context.is_stated else None
        self._stopwatch = Stopwatch()

    @property
    def has_reached_the_end(self) -> bool:
        return self.steps is not None and self.step >= self.steps

    @property
    def findings(self) -> tuple[Finding, ...]:
        """One of each kind, the stopping one first."""
        by_kind = {self.stop.kind: self.stop} if self.stop else {}
        for finding in (*self.detector.findings, *(self._own_metrics.findings if self._own_metrics else ())):
            by_kind.setdefault(finding.kind, finding)
        return tuple(by_kind.values())

    @property
    def saving(self) -> Saving | None:
        """After a trainer gave up, the rest of the run was never going to be paid for."""
        return self._stopwatch.saving(None if self.gave_up else self.steps)

    def feed(self, event: Event) -> None:
        if isinstance(event, _MEASURES):
            self.step = event.step
            if event.time is not None:
                self._stopwatch.tick(event.step, event.time)
        else:
            self._note(event)
        if finding := self._judge_metric(event) if isinstance(event, Metric) else self.detector.feed(event):
            self._stop_for(finding)

    def end(self) -> None:
        if finding := self.detector.end():
            self._stop_for(finding)

    def _judge_metric(self, event: Metric) -> Finding | None:
        if event.name in self._names:
            self._own_metrics = None
            return self.detector.feed(replace(event, name=self._names[0]))
        return (self._own_metrics or self.detector).feed(event)

    def _note(self, event: Event) -> None:
        self.gave_up |= isinstance(event, GaveUp)
        if isinstance(event, Length):
            self.steps = event.steps or self._given_steps
        elif isinstance(event, Restart):
            self._stopwatch.restart()
        if self._own_metrics and isinstance(event, Length | Restart):
            self._own_metrics.feed(event)

    def _stop_for(self, finding: Finding) -> None:
        if not self.stop:
            self.stop = finding
            self._stopwatch.stop()
