"""From a trial's text to its curve, and to the decision to stop it. It touches no file, clock or process.

The decision rests on the text alone, so a trial is judged alike whether or not the trainer has exited meanwhile.
"""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Hashable

from autotune import divergence, logs
from autotune.values.curve import Curve, CurveRecorder
from autotune.values.events import Event, GaveUp, Length, Loss, Metric, Restart
from autotune.values.findings import Finding
from autotune.values.spec import TrialSpec
from autotune.values.trial import Ending, Probe

_MOST_KEPT = 10_000
_NO_STEP = -1


class Reading:
    def __init__(self, spec: TrialSpec) -> None:
        self._spec = spec
        self.probe: Probe | None = None
        self.stop: Ending | None = None  # DIVERGED or CUT_SHORT, once the trial should end
        self._readers: dict[Hashable, logs.LogReader] = {}
        self._kit_leads = False
        self._kit_line = ""
        self._kit_step = 0
        self._kit_counts_steps = False
        self._before_kit_loss: deque[Event] = deque(maxlen=_MOST_KEPT)
        self._begin()

    def _begin(self) -> None:
        spec = self._spec
        self._watch = divergence.Watch(spec.reference, steps=spec.steps, stop_if_behind=spec.plan.stop_if_behind)
        self._recorder = CurveRecorder(spec.reference.metric)
        self._latest: dict[tuple[type, str], tuple[int, Hashable]] = {}  # for each kind of event, its step and source
        self._log_steps: int | None = None
        self.first_step: int | None = None
        self.step = 0  # goes on counting after a stop, since those steps were paid for
        self.last_loss: Loss | None = None
        self.metric: float | None = None
        self.news: list[tuple[int, float]] = []  # losses, until the caller takes them

    def feed(self, source: Hashable, text: str) -> None:
        """Any chunk of the console's text, or of one log file's."""
        if source not in self._readers:
            spec = self._spec
            self._readers[source] = logs.LogReader(spec.patterns, format=spec.log_format, metric=spec.reference.metric)
        self._take_logged(source, self._readers[source].feed(text))

    def feed_kit(self, text: str) -> None:
        *lines, self._kit_line = (self._kit_line + text).split("\n")
        for line in lines:
            read = logs.read_kit_line(line, self._spec.reference.metric, step=_NO_STEP)
            if isinstance(read, Probe):
                self.probe = read
                continue
            for event in read:
                if not isinstance(event, Length) and event.step == _NO_STEP:
                    if isinstance(event, Loss) and not self._kit_counts_steps:
                        self._kit_step += 1  # the record's number
                    event = dataclasses.replace(event, step=self._kit_step or self.step)
                elif not isinstance(event, Length):
                    self._kit_step, self._kit_counts_steps = event.step, True
                self._take_from_kit(event)

    def close(self, *, exited_cleanly: bool) -> None:
        """Only a trainer that ended by itself has surely finished its last line."""
        for source, reader in self._readers.items():
            self._take_logged(source, [*reader.feed("\n" * exited_cleanly), *reader.close()])

    @property
    def curve(self) -> Curve:
        return self._recorder.curve()

    @property
    def kit_time(self) -> float | None:
        return self.last_loss.time if self._kit_leads and self.last_loss else None

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self._watch.findings

    @property
    def steps(self) -> int | None:
        """Of a full run, in the units of `step`. The log's word and the user's may differ: either will do."""
        own = self._log_steps if self._kit_counts_steps or not self._kit_leads else None
        lengths = [own, self._spec.steps if self._counts_steps else None]
        return min(filter(None, lengths), default=None)

    @property
    def unmatched(self) -> tuple[str, ...]:
        given = [key for key, pattern in dataclasses.asdict(self._spec.patterns).items() if pattern]
        missing = [key for key in given if all(key in reader.unmatched for reader in self._readers.values())]
        return tuple(key for key in missing if not self._kit_leads or (key == "metric" and self.metric is None))

    @property
    def _counts_steps(self) -> bool:
        """False when `step` is only the number of a record."""
        return self._kit_counts_steps if self._kit_leads else any(reader.has_steps for reader in self._readers.values())

    def _take_from_kit(self, event: Event) -> None:
        if not self._kit_leads and isinstance(event, Loss) and not self.stop:
            self._kit_leads = True
            self._begin()
            for earlier in self._before_kit_loss:
                self._take(earlier)
        elif not self._kit_leads:
            self._before_kit_loss.append(event)
        self._take(event)

    def _take_logged(self, source: Hashable, events: list[Event]) -> None:
        for event in events:
            if not self._kit_leads:
                if self._is_news(source, event):
                    self._take(event)
            elif isinstance(event, GaveUp) or (isinstance(event, Metric) and self._spec.patterns.metric):
                self._take(dataclasses.replace(event, step=self.step))

    def _is_news(self, source: Hashable, event: Event) -> bool:
        """Every rank's file may tell the same steps, and those of one are read after those of another."""
        if isinstance(event, Length | GaveUp):
            return True
        if isinstance(event, Restart):
            return self._latest.get((Loss, ""), (0, source))[1] == source
        if isinstance(event, Loss):
            if not math.isfinite(event.value):
                return True
            # The earlier stages of a pipeline have no loss, and print 0.
            apart = bool(self._spec.log_files) or self._spec.request.nodes > 1
            if apart and event.value == 0 and self._latest.get((Loss, ""), (0, ()))[1] != source:
                return False
        kind = (type(event), event.name if isinstance(event, Metric) else "")
        step, teller = self._latest.get(kind, (0, source))
        if teller != source and event.step <= step:
            return False
        self._latest[kind] = (event.step, source)
        return True

    def _take(self, event: Event) -> None:
        if isinstance(event, Length):
            self._log_steps = event.steps
        elif isinstance(event, Loss | Metric):
            self.step = max(self.step, event.step)
            self.first_step = event.step if self.first_step is None else self.first_step
        if self.stop:
            return
        self._recorder.feed(event)
        if isinstance(event, Loss):
            self.last_loss = event
            self.news.append((event.step, event.value))
        elif isinstance(event, Metric) and event.name == self._spec.reference.metric:
            self.metric = event.value
        self._decide(event)

    def _decide(self, event: Event) -> None:
        until = self._spec.plan.until
        if self._watch.feed(event):
            self.stop = Ending.DIVERGED
        elif until is not None and isinstance(event, Loss) and until <= event.step < (self.steps or math.inf):
            self.stop = Ending.CUT_SHORT
