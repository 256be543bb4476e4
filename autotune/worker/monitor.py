"""From a trial's text to its curve, and to the decision to stop it. It touches no file, clock or process.

The decision rests on the text alone, so a trial is judged alike whether or not the trainer has exited meanwhile.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections import deque
from collections.abc import Hashable

from autotune import divergence, logs, scoring
from autotune.core.attach import AttachReport
from autotune.core.curve import Curve, Points
from autotune.core.events import Event, GaveUp, Length, Loss, LossScale, Metric, Overflows, Restart, UpdateError
from autotune.core.findings import PRECISION_ERROR, Finding
from autotune.core.probe import Probe
from autotune.core.spec import TrialSpec
from autotune.core.trial import Ending
from autotune.worker.attach import announced_updates

_MOST_KEPT = 30_000
_NO_STEP = -1
_LONGEST_LAST_LINE = 200
_SPARE_STEPS = 20


class Account:
    """The run as one source tells it, in that source's own steps: the log, or the kit inside the process."""

    def __init__(self, spec: TrialSpec, earlier: Curve | None, *, stop_if_behind: bool) -> None:
        """`earlier` is the curve of the interrupted attempt that this one goes on from."""
        self._spec, self._earlier = spec, earlier
        self.judge = divergence.RunJudge(spec.reference, steps=spec.steps, stop_if_behind=stop_if_behind)
        self.ending: Ending | None = None  # once the trial should end, if this account is the one that counts
        self.counts_steps = False  # False while `step` only numbers the records
        self.stated_steps: int | None = None
        self.first_losses: Points = ()  # two at most
        self.first_step: int | None = None
        self.step = self.steps_repeated = 0  # The step goes on counting after the ending, as those were paid for.
        self.last_loss: Loss | None = None
        self.metric: float | None = None
        self.new_losses: list[tuple[int, float]] = []  # until the caller takes them
        self._at_ending: tuple[Curve, tuple[Finding, ...]] | None = None
        self._unjoined: list[Metric] | None = (
            None if earlier is None else []
        )  # metrics that wait until the first loss shows where it resumed

    @property
    def result(self) -> tuple[Curve, tuple[Finding, ...]]:
        return self._at_ending or (self.judge.curve, self.judge.findings)

    @property
    def steps(self) -> int | None:
        """A full run's length, in the units of `step`. Where the source and the user differ, the shorter one counts."""
        return min(filter(None, [self.stated_steps, self.counts_steps and self._spec.steps]), default=None)

    def take(self, event: Event) -> None:
        if self._unjoined is not None and isinstance(event, Metric):
            self._unjoined.append(event)
            return
        if self._unjoined is not None and isinstance(event, Loss | Overflows | LossScale):
            self._join(event.step)
        if isinstance(event, Length):
            self.stated_steps = event.steps
        elif isinstance(event, Restart) and event.after_range_test:
            self.step = 0
        elif isinstance(event, Loss | Metric):
            self.step = max(self.step, event.step)
            self.first_step = event.step if self.first_step is None else self.first_step
        self._record(event)
        if self.ending:
            return
        if isinstance(event, Loss):
            self.last_loss = event
            self.new_losses.append((event.step, event.value))
        elif isinstance(event, Metric) and event.may_be(self._spec.reference.metric):
            self.metric = event.value
        self.end(self._ending_at(event))

    def end(self, ending: Ending | None) -> None:
        if ending and not self.ending:
            self.ending, self._at_ending = ending, self.result

    def close(self) -> None:
        if self._earlier and (metrics := self._unjoined) is not None:  # The checkpoint was its last, or unreadable.
            self._join(self._earlier.last_step + 1)
            for metric in metrics:
                self.take(dataclasses.replace(metric, step=self.step))

    def _join(self, step: int) -> None:
        """Takes in the earlier attempt's curve, up to the step from which this one reports."""
        assert self._earlier is not None
        self._unjoined = None
        for event in divergence.events_of(self._earlier, self._spec.reference.metric):
            if event.step < step:
                self._record(event)
                self.step = event.step
        self.steps_repeated = max(0, self._earlier.last_step - self.step)

    def _record(self, event: Event) -> None:
        self.judge.feed(event)
        if isinstance(event, Loss) and len(self.first_losses) < 2 and event.step not in dict(self.first_losses):
            self.first_losses += ((event.step, event.value),)

    def _ending_at(self, event: Event) -> Ending | None:
        until, window = self._spec.plan.until, self._spec.reference.window
        if self.judge.stop:
            return Ending.DIVERGED
        if window and isinstance(event, Loss) and event.step >= window[1]:
            return Ending.FINISHED
        if until is not None and isinstance(event, Loss) and until <= event.step < (self.steps or math.inf):
            return Ending.CUT_SHORT
        return None


class TrialMonitor:
    """Keeps the log's account of the run and the process's apart. `leader` chooses the one that counts."""

    def __init__(self, spec: TrialSpec, earlier: Curve | None = None) -> None:
        """`earlier` is the curve of the interrupted attempt that this one goes on from."""
        self._spec, self._is_continued = spec, earlier is not None
        self.probe: Probe | None = None
        self.attach = None if spec.launch.attach is None else AttachReport()
        self.logged_losses = 0
        self.stages = 1
        self._forecast: Finding | None = None
        self._readers: dict[Hashable, logs.LogReader] = {}
        self._last_line = spec.resume.last_line if spec.resume and earlier else None
        self._recent: dict[Hashable, str] = {}  # the end of each source's text, since a chunk may cut that line
        self._latest: dict[tuple[type, str], tuple[int, Hashable]] = {}  # for each kind of event, its step and source
        self._kit_line = ""
        self._kit_step = self._late_polls = 0
        self._kit_counts_steps = self._is_log_silent = False
        self._scaling: deque[Overflows | LossScale | UpdateError] = deque(maxlen=_MOST_KEPT)  # not yet given to the log
        # A reference's curve is of the loss that the script prints. The loss that attach sees may have other terms.
        starts = [curve.loss[0][0] for curve in spec.reference.curves if curve.loss and self.attach]
        self._log_is_due = 2 * max(starts) + _SPARE_STEPS if starts else None
        self._log = Account(spec, earlier, stop_if_behind=spec.plan.stop_if_behind)
        self._process = Account(spec, earlier, stop_if_behind=spec.plan.stop_if_behind and not starts)
        self._decided: Account | None = None  # the account that ended the trial, which then stays the leader

    @property
    def leader(self) -> Account:
        if self._decided:
            return self._decided
        is_detached = self.attach and self.attach.detached and not self._process.ending
        # Attach cannot tell a range test of the learning rate from training.
        has_range_test = self.attach and any(reader.has_range_test for reader in self._readers.values())
        is_log_wanted = self._log_is_due is not None and not self._is_log_silent
        has_loss = self._process.last_loss is not None
        return self._process if has_loss and not (is_detached or has_range_test or is_log_wanted) else self._log

    def feed(self, source: Hashable, text: str) -> None:
        """Takes any chunk of the console's text, or of one log file's."""
        if source not in self._readers:
            read, metric = self._spec.read, self._spec.reference.metric
            self._readers[source] = logs.LogReader(read.patterns, format=read.log_format, metric=metric)
        for part in text.splitlines(keepends=True) if self._last_line else (text,):
            self._take_logged(source, self._readers[source].feed(part))
            if self._last_line:
                self._recent[source] = (self._recent.get(source, "") + part)[-_LONGEST_LAST_LINE:]
                self.leader.end(Ending.FINISHED if re.search(self._last_line, self._recent[source]) else None)

    def feed_kit(self, text: str) -> None:
        """Call it before `feed` in each poll. The log counts as silent only when two polls have found it overdue."""
        self._late_polls += self._log_is_due is not None and self._kit_step > self._log_is_due
        self._settle(is_log_late=self._late_polls > 1)
        *lines, self._kit_line = (self._kit_line + text).split("\n")
        for line in lines:
            read = logs.read_kit_line(line, self._spec.reference.metric, step=_NO_STEP)
            if isinstance(read, Probe):
                self.probe, self._forecast = read, self._forecast or self._too_large_an_error(read)
                if read.has_fault:
                    self._take_from_kit(
                        UpdateError(self._process.step, read.gradient_error or 0, read.lost_updates or 0)
                    )
                continue
            if not read and self.attach:
                self.attach = logs.read_attach_line(line, self.attach)
            for event in read:
                self._take_from_kit(event if isinstance(event, Length) else self._placed(event))

    def close(self, *, exited_cleanly: bool) -> None:
        """Takes in what is left. An unfinished last line counts only if the trainer ended by itself."""
        self._settle(is_log_late=False)
        for source, reader in self._readers.items():
            self._take_logged(source, [*reader.feed("\n" * exited_cleanly), *reader.close()])
        self._settle(is_log_late=True)
        leader = self.leader
        if self.attach and leader is self._process and leader.counts_steps and self._log.counts_steps:
            leader.take(Length(announced_updates(self._log.judge.curve, leader.step) or 0))
        leader.close()

    def _too_large_an_error(self, probe: Probe) -> Finding | None:
        gradients, lost, limit = probe.gradient_error or 0, probe.lost_updates or 0, self._spec.plan.most_error
        if limit is None or self.stop or not probe.has_fault or max(gradients, lost) <= limit:
            return None
        error = "over 100%" if gradients >= 1 else f"{gradients:.0%}"
        what = f"{lost:.0%} of each update rounded away" if lost > gradients else f"the gradients {error} off"
        return Finding(PRECISION_ERROR, probe.step, f"The probe found {what}.")

    def _settle(self, *, is_log_late: bool) -> None:
        self._decided = self.leader if self.leader.ending else None
        self._is_log_silent |= is_log_late and not self.logged_losses

    @property
    def stop(self) -> Ending | None:
        """The trial's ending, once it should be stopped."""
        return Ending.DIVERGED if self._forecast else self.leader.ending

    def take_new_losses(self) -> list[tuple[int, float]]:
        losses = self.leader.new_losses
        self._log.new_losses, self._process.new_losses = [], []
        return losses

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*filter(None, [self._forecast]), *self.leader.result[1])

    @property
    def curve(self) -> Curve:
        leader = self.leader
        curve = dataclasses.replace(leader.result[0], steps=leader.judge.curve.steps)
        kinds = (Loss, ""), (Metric, self._spec.reference.metric)
        sources = {self._latest[kind][1] for kind in kinds if kind in self._latest and leader is self._log}
        return scoring.with_metric(curve, curve.metric) if len(sources) > 1 else curve

    @property
    def whole_curve(self) -> Curve:
        """For files that are read long after they were written, so that nothing tells at which update a line came."""
        curve, logged = self.leader.judge.curve, self._log.judge.curve
        if self.leader is self._log or not (logged.metric and self._takes_logged_metric):
            return curve
        return dataclasses.replace(scoring.with_metric(curve, logged.metric), rivals=logged.rivals)

    @property
    def _takes_logged_metric(self) -> bool:
        return bool(self._spec.read.patterns.metric or self.attach)

    @property
    def kit_time(self) -> float | None:
        return loss.time if self.leader is self._process and (loss := self._process.last_loss) else None

    @property
    def unmatched(self) -> tuple[str, ...]:
        given = [key for key, pattern in dataclasses.asdict(self._spec.read.patterns).items() if pattern]
        missing = [key for key in given if all(key in reader.unmatched for reader in self._readers.values())]
        return tuple(
            key for key in missing if self.leader is self._log or (key == "metric" and self.leader.metric is None)
        )

    @property
    def reading(self) -> str:
        guesses = {role: name for reader in self._readers.values() for role, name in reader.guesses.items()}
        reading, rivals = logs.describe_guesses(guesses) if self.leader is self._log else "", self.curve.rivals
        if rivals and rivals[0].is_average:
            return (
                f"{reading} The job averages its weights, so it is judged on their score, `{rivals[0].label}`.".strip()
            )
        return reading

    @property
    def _steps_before_attach(self) -> int | None:
        """The updates made before this process began. None for a resumed optimizer that keeps no count."""
        spec, observed = self._spec, self.attach and self.attach.observed
        is_resumed = self._is_continued or spec.plan.from_checkpoint or spec.reference.window
        return observed.optimizer_step if observed and is_resumed else 0

    def _placed(self, event: Event) -> Event:
        """Gives a kit's event its step, counted from the start of the run."""
        assert not isinstance(event, Length)
        if event.step != _NO_STEP:
            self._kit_step, self._kit_counts_steps = event.step, True
        elif isinstance(event, Loss) and not self._kit_counts_steps:
            self._kit_step += 1  # the record's number
        before = self._steps_before_attach
        self._process.counts_steps = self._kit_counts_steps and before is not None
        step = (self._kit_step or self.leader.step) if event.step == _NO_STEP else event.step
        return dataclasses.replace(event, step=step + (before or 0))

    def _take_from_kit(self, event: Event) -> None:
        """The log's account gets what only the process can tell, though never its loss."""
        self._process.take(event)
        if isinstance(event, Loss) and not self._kit_counts_steps:
            self._process.stated_steps = None  # A number of steps says nothing of a number of records.
        elif self.attach and isinstance(event, Overflows | LossScale | UpdateError):
            self._scaling.append(event)
        elif isinstance(event, Metric) or not (self.attach or self._process.last_loss):
            self._log.take(event)

    def _take_logged(self, source: Hashable, events: list[Event]) -> None:
        """The process's account gets the results and the complaints that only the log can tell."""
        log, process = self._log, self._process
        log.counts_steps = any(reader.has_steps for reader in self._readers.values())
        has_metric = self._takes_logged_metric
        attach_counts = self.attach and self.attach.observed and not self.attach.detached
        for event in events:
            self.logged_losses += isinstance(event, Loss)
            self.stages += isinstance(event, Restart)
            if process.last_loss and (isinstance(event, GaveUp) or (isinstance(event, Metric) and has_metric)):
                process.take(dataclasses.replace(event, step=process.step))
            if self._is_new(source, event) and not (attach_counts and isinstance(event, Overflows | LossScale)):
                for each in self._scaling_until(event.step) if isinstance(event, Loss) else ():
                    log.take(each)
                log.take(event)

    def _scaling_until(self, step: int) -> list[Event]:
        """What attach has counted and measured, as one report at this step of the log."""
        due = []
        while self._scaling and self._scaling[0].step <= step:
            due.append(self._scaling.popleft())
        count = sum(event.count for event in due if isinstance(event, Overflows))
        latest = {type(event): dataclasses.replace(event, step=step) for event in due}
        return [Overflows(step, count) if kind is Overflows else event for kind, event in latest.items()]

    def _is_new(self, source: Hashable, event: Event) -> bool:
        """Whether no other file has reported this. Every rank's file may tell the same steps, one after another."""
        if isinstance(event, Length | GaveUp):
            return True
        if isinstance(event, Restart):
            return self._latest.get((Loss, ""), (0, source))[1] == source
        if isinstance(event, Loss):
            if not math.isfinite(event.value):
                return True
            # The earlier stages of a pipeline have no loss, and print 0.
            apart = bool(self._spec.read.log_files) or self._spec.launch.request.nodes > 1
            if apart and event.value == 0 and self._latest.get((Loss, ""), (0, ()))[1] != source:
                return False
        kind = (type(event), event.name if isinstance(event, Metric) else "")
        step, reporter = self._latest.get(kind, (0, source))
        if reporter != source and event.step <= step:
            return False
        self._latest[kind] = (event.step, source)
        return True
