"""From a trial's text to its curve, and to the decision to stop it. It touches no file, clock or process.

The decision rests on the text alone, so a trial is judged alike whether or not the trainer has exited meanwhile.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections import deque
from collections.abc import Hashable

from autotune import divergence, logs
from autotune.core.attach import AttachReport
from autotune.core.curve import Curve, CurveRecorder, Points
from autotune.core.events import Event, GaveUp, Length, Loss, LossScale, Metric, Overflows, Restart
from autotune.core.findings import Finding
from autotune.core.probe import Probe
from autotune.core.spec import TrialSpec
from autotune.core.trial import Ending
from autotune.worker.attach import announced_updates
from autotune.worker.held_events import HeldEvents

_MOST_KEPT = 10_000
_NO_STEP = -1
_LONGEST_LAST_LINE = 200


class TrialMonitor:
    def __init__(self, spec: TrialSpec, earlier: Curve | None = None) -> None:
        """`earlier` is the curve of the interrupted attempt that this one goes on from."""
        self._spec, self._earlier = spec, earlier
        self.probe: Probe | None = None
        self.stop: Ending | None = None  # once the trial should end
        self._readers: dict[Hashable, logs.LogReader] = {}
        self._last_line = spec.resume.last_line if spec.resume and earlier else None
        self._recent: dict[Hashable, str] = {}  # the end of each source's text, since a chunk may cut that line
        self._kit_leads = False
        self._kit_line = ""
        self._kit_step = 0
        self._kit_counts_steps = False
        self._before_kit_loss: deque[Event] = deque(maxlen=_MOST_KEPT)
        self.attach = None if spec.attach is None else AttachReport()
        self.logged_losses = 0
        self._logged = CurveRecorder()  # in the log's own steps, whoever leads
        self._stop_if_behind = spec.plan.stop_if_behind
        has_reference_loss = any(curve.loss for curve in spec.reference.curves)
        self._held = HeldEvents(spec.reference) if self.attach and has_reference_loss else None
        self._begin()

    def _begin(self) -> None:
        spec = self._spec
        self._detector = divergence.Detector(spec.reference, steps=spec.steps, stop_if_behind=self._stop_if_behind)
        self._recorder = CurveRecorder(spec.reference.metric)
        self._latest: dict[tuple[type, str], tuple[int, Hashable]] = {}  # for each kind of event, its step and source
        self._log_steps: int | None = None
        self._unjoined: list[Metric] | None = None if self._earlier is None else []  # until the first loss
        self.first_losses: Points = ()  # two at most
        self.steps_repeated = 0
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
        for part in text.splitlines(keepends=True) if self._last_line else (text,):
            self._take_logged(source, self._readers[source].feed(part))
            if self._last_line and not self.stop:
                self._recent[source] = (self._recent.get(source, "") + part)[-_LONGEST_LAST_LINE:]
                self.stop = Ending.FINISHED if re.search(self._last_line, self._recent[source]) else None

    def feed_kit(self, text: str) -> None:
        if self._held and self._held.is_log_overdue():
            self._release_held()
        *lines, self._kit_line = (self._kit_line + text).split("\n")
        for line in lines:
            read = logs.read_kit_line(line, self._spec.reference.metric, step=_NO_STEP)
            if isinstance(read, Probe):
                self.probe = read
                continue
            if not read and self.attach:
                self._update_attach(logs.read_attach_line(line, self.attach))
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
        self._release_held()
        if self.attach and self._kit_leads and self.counts_steps and any(r.has_steps for r in self._readers.values()):
            self._log_steps = announced_updates(self._logged.curve(), self.step)
            self._recorder.feed(Length(self._log_steps or 0))
        if self._earlier and (metrics := self._unjoined) is not None:  # the checkpoint was its last, or unreadable
            self._join(self._earlier.last_step + 1)
            for metric in metrics:
                self._take(dataclasses.replace(metric, step=self.step))

    @property
    def curve(self) -> Curve:
        curve = self._recorder.curve()
        sources = {
            self._latest[kind][1]
            for kind in ((Loss, ""), (Metric, self._spec.reference.metric))
            if kind in self._latest
        }
        return divergence.with_metric(curve, curve.metric) if len(sources) > 1 else curve

    @property
    def kit_time(self) -> float | None:
        return self.last_loss.time if self._kit_leads and self.last_loss else None

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self._detector.findings

    @property
    def steps(self) -> int | None:
        """Of a full run, in the units of `step`. The log's word and the user's may differ: either will do."""
        own = self._log_steps if self._kit_counts_steps or not self._kit_leads else None
        lengths = [own, self._spec.steps if self.counts_steps else None]
        return min(filter(None, lengths), default=None)

    @property
    def unmatched(self) -> tuple[str, ...]:
        given = [key for key, pattern in dataclasses.asdict(self._spec.patterns).items() if pattern]
        missing = [key for key in given if all(key in reader.unmatched for reader in self._readers.values())]
        return tuple(key for key in missing if not self._kit_leads or (key == "metric" and self.metric is None))

    @property
    def reading(self) -> str:
        guesses = {role: name for reader in self._readers.values() for role, name in reader.guesses.items()}
        return "" if self._kit_leads else logs.describe_guesses(guesses)

    @property
    def counts_steps(self) -> bool:
        """False when `step` is only the number of a record."""
        if self._kit_leads:
            return self._kit_counts_steps and self._steps_before_attach is not None
        return any(reader.has_steps for reader in self._readers.values())

    @property
    def _steps_before_attach(self) -> int | None:
        """Attach counts the updates of this process. None for a resumed optimizer that keeps no count."""
        spec, observed = self._spec, self.attach and self.attach.observed
        is_resumed = self._earlier is not None or spec.plan.from_checkpoint or spec.reference.window
        return observed.optimizer_step if observed and is_resumed else 0

    def _update_attach(self, report: AttachReport) -> None:
        if report.detached and self._kit_leads and not self.stop:  # only the log can tell the rest
            self._kit_leads = False
            self._begin()
        self.attach = report

    def _release_held(self) -> None:
        if self._held and not self.logged_losses:
            events, self._held = self._held.release(), None
            self._stop_if_behind = False  # this loss may not be the reference's quantity
            for event in events:
                self._take_from_kit(event)

    def _take_from_kit(self, event: Event) -> None:
        if self._held and not isinstance(event, Metric):
            self._held.add(event)
            return
        if not isinstance(event, Length) and (before := self._steps_before_attach):
            event = dataclasses.replace(event, step=event.step + before)
        if not self._kit_leads and isinstance(event, Loss) and not self.stop:
            self._kit_leads = True
            self._begin()
            for earlier in self._before_kit_loss:
                self._take(earlier)
        elif not self._kit_leads:
            self._before_kit_loss.append(event)
        self._take(event)

    def _take_logged(self, source: Hashable, events: list[Event]) -> None:
        has_metric = bool(self._spec.patterns.metric or self.attach)
        for event in events:
            self.logged_losses += isinstance(event, Loss)
            self._logged.feed(event)
            if self._kit_leads:
                if isinstance(event, GaveUp) or (isinstance(event, Metric) and has_metric):
                    self._take(dataclasses.replace(event, step=self.step))
            elif self._is_new(source, event):
                self._take_with_held(event)

    def _take_with_held(self, event: Event) -> None:
        if self._held and self.attach and self.attach.observed:
            if isinstance(event, Overflows | LossScale):  # attach has counted them
                return
            for held in self._held.scaling_until(event.step) if isinstance(event, Loss) else ():
                self._take(held)
        self._take(event)

    def _is_new(self, source: Hashable, event: Event) -> bool:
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
        step, reporter = self._latest.get(kind, (0, source))
        if reporter != source and event.step <= step:
            return False
        self._latest[kind] = (event.step, source)
        return True

    def _join(self, step: int) -> None:
        """The earlier attempt's curve, up to the step from which this one reports."""
        assert self._earlier is not None
        self._unjoined = None
        for event in divergence.events_of(self._earlier, self._spec.reference.metric):
            if event.step < step:
                self._record(event)
                self._detector.feed(event)
                self.step = event.step
        self.steps_repeated = max(0, self._earlier.last_step - self.step)

    def _record(self, event: Event) -> None:
        self._recorder.feed(event)
        if isinstance(event, Loss) and len(self.first_losses) < 2 and event.step not in dict(self.first_losses):
            self.first_losses += ((event.step, event.value),)

    def _take(self, event: Event) -> None:
        if self._unjoined is not None and isinstance(event, Metric):
            self._unjoined.append(event)
            return
        if self._unjoined is not None and isinstance(event, Loss | Overflows | LossScale):
            self._join(event.step)
        if isinstance(event, Length):
            self._log_steps = event.steps
        elif isinstance(event, Loss | Metric):
            self.step = max(self.step, event.step)
            self.first_step = event.step if self.first_step is None else self.first_step
        if self.stop:
            return
        self._record(event)
        if isinstance(event, Loss):
            self.last_loss = event
            self.news.append((event.step, event.value))
        elif isinstance(event, Metric) and event.name == self._spec.reference.metric:
            self.metric = event.value
        self._decide(event)

    def _decide(self, event: Event) -> None:
        until, window = self._spec.plan.until, self._spec.reference.window
        if self._detector.feed(event):
            self.stop = Ending.DIVERGED
        elif window and isinstance(event, Loss) and event.step >= window[1]:
            self.stop = Ending.FINISHED
        elif until is not None and isinstance(event, Loss) and until <= event.step < (self.steps or math.inf):
            self.stop = Ending.CUT_SHORT
