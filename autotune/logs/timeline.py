"""Records in, events out: gives each number its step and its time."""

from __future__ import annotations

from collections import Counter

from autotune.logs.prefix import time_in
from autotune.logs.rules import Fields, Rule, results_in
from autotune.logs.steps import ProgressBar, StepCounter
from autotune.values.events import Event, GaveUp, Length, Loss, LossScale, Metric, Overflows, Restart

MOST_METRICS = 500  # names in one log
_COUNTS = {"": 1, "True": 1, "False": 0}


class Timeline:
    def __init__(self, metric: str) -> None:
        self.events: list[Event] = []
        self.stated: Fields = {}  # lengths from the log's header
        self._metric = metric  # the name for what the user's own pattern finds
        self._counter = StepCounter()
        self._bar = ProgressBar()
        self._has_position = self._has_loss = self._has_step_lines = False
        self.counts_steps = False  # rather than epochs or records
        self._first_epoch = 1
        self._records: Counter[str] = Counter()
        self._length: int | None = None
        self._elapsed: float | None = None  # stands in for a time on the line

    def add(self, rule: Rule, fields: Fields, prefix: str) -> None:
        """Runs for nearly every line of a log, so it makes few calls."""
        if "bar" in fields or "lapse" in fields:
            self._keep_time(fields)
            return
        if rule.epoch_mean and self._has_step_lines:
            return
        loss, events, counter = fields.get("loss"), self.events, self._counter
        evaluates = rule.evaluates or "metric" in fields
        if loss or not (evaluates and self._has_loss):
            step, length = self._position(rule, fields)
            if step is not None:
                if not self.counts_steps or (length and length != self._length):
                    self._note_position(fields, length)
                if counter.move_to(step, prefix):
                    events.append(Restart(step))
        if loss:
            self._has_loss = True
            if not self._has_position:
                counter.step += 1
            events.append(Loss(counter.step, float(loss), (prefix and time_in(prefix)) or self._elapsed))
        if "overflows" in fields and (count := fields["overflows"]) is not None:
            step = counter.step if loss else self._now("overflows")
            events.append(Overflows(step, _COUNTS[count] if count in _COUNTS else int(count)))
        if "scale" in fields and (scale := fields["scale"]):
            events.append(LossScale(counter.step if loss else self._now("scale"), float(scale)))
        if evaluates:
            self._add_results(fields, time_in(prefix) or self._elapsed)

    def give_up(self, kind: str, line: str) -> None:
        self.events.append(GaveUp(self._now("ending"), kind, line))

    def _add_results(self, fields: Fields, time: float | None) -> None:
        own = fields.get("metric")
        for name, value in [(self._metric, float(own))] if own else results_in(fields):
            if name in self._records or len(self._records) < MOST_METRICS:
                self.events.append(Metric(self._now(name), name, value, time))

    def _keep_time(self, fields: Fields) -> None:
        if lapse := fields.get("lapse"):
            self._elapsed = (self._elapsed or 0.0) + float(lapse) / 1000
            return
        count, total, elapsed, rate = (fields.get(key) or "0" for key in ("bar", "total", "elapsed", "rate"))
        self._bar.draw(int(count), int(total), rate)
        if self._bar.total in (None, int(total)):
            self._elapsed = sum(int(part) * 60**i for i, part in enumerate(reversed(elapsed.split(":"))))

    def _now(self, series: str) -> int:
        """The latest step; in a log that has shown none, the record's number in its series."""
        self._records[series] += 1
        if self._has_position or self._has_loss:
            return max(self._counter.step, self._bar.count)
        return self._records[series]

    def _note_position(self, fields: Fields, length: int | None) -> None:
        if not self.counts_steps:
            self._has_position = True
            self.counts_steps = bool(fields.get("step") or self.stated.get("per_epoch") or self._bar.total)
        if length and length != self._length:
            self._length = length
            self.events.append(Length(length))

    def _position(self, rule: Rule, fields: Fields) -> tuple[int | None, int | None]:
        """The record's step, and the run's length, as far as the record tells them."""
        stated = self.stated
        step, epoch = fields.get("step"), fields.get("epoch")
        if not epoch:
            if step:
                return int(step), int(fields.get("total") or stated.get("total") or 0)
            if "fraction" in fields:
                fraction = fields["fraction"]
                return self._bar.step_of_record(float(fraction) if fraction else None), self._bar.total
            return None, None
        number = int(epoch)
        if not (number and rule.counts_from):
            self._first_epoch = 0
        printed = fields.get("per_epoch") or stated.get("per_epoch")
        per_epoch = int(printed) if printed else 0
        if step:
            self._has_step_lines = True
            if not per_epoch:
                return self._counter.across_epochs(number, int(step), not rule.gave_up), None
        earlier = number - self._first_epoch
        epochs = int(fields.get("epochs") or stated.get("epochs") or 0)
        if step:
            return earlier * per_epoch + int(step) + 1 - rule.counts_from, epochs * per_epoch
        return (earlier + 1) * (per_epoch or 1), epochs * (per_epoch or 1)
