"""Turns a log's lines into events, and recognises its format as it goes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from autotune.core.curve import CurveRecorder, Rival
from autotune.core.errors import BadInputError
from autotune.core.events import Event, GaveUp, Length, LogPatterns, Metric, MissingLoss, Notice, Restart, Reward, Unit
from autotune.logs.fields import number_in
from autotune.logs.formats import FORMAT_NAMES, GENERIC, Format, Rule
from autotune.logs.layout import Layout, Values
from autotune.logs.lines import LineBuffer
from autotune.logs.losses import Headings, LossSelector, RangeTest
from autotune.logs.metrics import MetricSelector, Origins
from autotune.logs.patterns import UserPatterns
from autotune.logs.records import Record, RecordFinder
from autotune.logs.timeline import Timeline

NO_PATTERNS = LogPatterns()
_NO_LAYOUT = Layout()
_LONGEST_QUOTE = 600
_ROLES = {
    "loss": "the loss",
    "epoch": "the epoch",
    "step": "the step",
    "metric": "the metric",
    "batch metric": "the metric, from the training lines as no evaluation prints it",
    "scale": "the loss scale",
    "norm": "the gradient norm",
}


class LogReader:
    """A line's events depend on it and the lines before it alone, and come as soon as it is clear what it is.

    `format` is the one to expect: the training lines of any other are followed until one of that format comes.
    `metric` is the name of the one that is wanted.
    """

    def __init__(
        self, patterns: LogPatterns = NO_PATTERNS, *, format: str | None = None, metric: str | None = None
    ) -> None:
        if format is not None and format not in FORMAT_NAMES:
            raise BadInputError(f"There is no log format {format!r}. The formats are {', '.join(FORMAT_NAMES)}")
        self.patterns, self.metric, self._expected = UserPatterns(patterns), metric, format
        self._finder = RecordFinder(metric)
        self._lines = LineBuffer(self.patterns.boundaries if patterns.loss else self._finder.boundaries)
        self._timeline, self._range_test, self._headings = Timeline([]), RangeTest(), Headings()
        self._losses, self._metrics, self._origins = LossSelector(format), MetricSelector(metric), Origins(metric)
        self._trainer: Layout | None = None  # of the training lines
        self._seen: dict[Format, bool] = {}  # the known formats, and whether by more than a library's message
        self._headers: dict[Format, Values] = {}
        self._has_results = self._counts_own_overflows = False

    def feed(self, text: str) -> list[Event]:
        self._read(self._lines.feed(text))
        events, self._timeline.events = self._timeline.events, []
        return events

    def close(self) -> list[Event]:
        """Reads a last line that has no line break. If that line is known to be whole, feed a line break first."""
        self._read(self._lines.close())
        for record in self._range_test.release():
            self._add(record)
        for record in self._losses.close():
            self._add_training(record)
        timeline = self._timeline
        timeline.release_held()
        if unread := self._losses.unread:
            timeline.events.append(Notice(timeline.step or 0, "unread-loss", unread.line[:_LONGEST_QUOTE]))
        for step, name, value in self._metrics.close(has_loss=bool(timeline.latest)):
            self._has_results = True
            timeline.events.append(Metric(step or timeline.now(name), name, value, timeline.elapsed))
        return self.feed("")

    @property
    def format(self) -> str | None:
        """The format of the lines so far: `custom` if only the user's patterns fit, `generic` if only the names do."""
        trainer = self._trainer
        others = [format for format, is_own in self._seen.items() if not (trainer and is_own)]
        main = (
            trainer.format
            if trainer and trainer.format.is_known
            else max(others, key=self._seen.__getitem__, default=None)
        )
        if main:
            return next((format.name for format in self._seen if format.wraps == main.name), main.name)
        has_matched = len(self.unmatched) < len(self.patterns.roles)
        return "custom" if has_matched else GENERIC.name if trainer or self._has_results else None

    @property
    def unit(self) -> Unit:
        return self._timeline.unit

    @property
    def has_steps(self) -> bool:
        """False while an event's `step` is only an epoch's or a record's number."""
        return self.unit == "step"

    @property
    def has_range_test(self) -> bool:
        """Whether the job began with a range test of the learning rate, or seems to be in one."""
        return self._range_test.was_found or bool(self._range_test.held)

    @property
    def unmatched(self) -> tuple[str, ...]:
        """The keys of the user's patterns that have matched no line."""
        return self.patterns.unmatched

    @property
    def prints_overflows(self) -> bool:
        """Whether the format has a line for each overflow, so that no such line means no overflow."""
        return (self._trainer or _NO_LAYOUT).format.prints_overflows

    @property
    def guesses(self) -> dict[str, str]:
        """The printed names, by role, that were chosen with no pattern and no known format to go by."""
        trainer = self._trainer
        if trainer.format.is_known if trainer else self.format not in (GENERIC.name, "custom"):
            return {}
        names = dict(trainer.names) if trainer else {}
        names["batch metric" if self._metrics.took_batches else "metric"] = self._metrics.main_name or ""
        return {role: name for role, name in names.items() if name and role not in self.patterns.roles}

    def _read(self, lines: Iterable[str]) -> None:
        for line in filter(str.strip, lines):
            if self.patterns.roles:
                for piece, own in self.patterns.read(line):
                    self._add_with_patterns(piece, own)
            else:
                for record in self._finder.read(line):
                    self._add(record)

    def _add(self, record: Record, *, is_past_range_test: bool = False) -> None:
        if self._range_test.may_be_running and not is_past_range_test:
            records = self._range_test.filter(record)
            if self._range_test.was_found:
                events = [*self._timeline.events, Length(0), Restart(0, after_range_test=True)]
                self._timeline, self._losses, self._trainer = Timeline(events), LossSelector(self._expected), None
            for each in records:
                self._add(each, is_past_range_test=True)
            return
        layout, format, timeline = record.layout, record.layout.format, self._timeline
        if format.is_known and not self._seen.get(format) and not (layout.rule and layout.rule.is_header):
            self._seen[format] = not layout.rule
        if "loss" in record.values:
            if not (format.is_known or self._headings.apply_to(record)):
                return
            selected, is_new = ([record], False) if self.patterns.loss else self._losses.select(record, timeline.latest)
            if is_new:  # The new loss's level says nothing beside the earlier one's.
                timeline.events.append(Restart(timeline.counter.step + 1))
            for each in selected:
                self._add_training(each)
        elif layout.rule:
            self._add_by_rule(record, layout.rule)
        else:
            self._add_other(record)
        if layout.scores and not self.patterns.metric:
            self._add_results(record)

    def _add_training(self, record: Record) -> None:
        if record.layout is not self._trainer:
            self._follow(self._losses.followed or record.layout)
        if not record.layout.scores:
            self._metrics.has_plain_lines = True
        self._timeline.add_loss(record)

    def _follow(self, trainer: Layout) -> None:
        if trainer is not self._trainer and trainer.format.is_known >= (self._trainer or _NO_LAYOUT).format.is_known:
            self._trainer, self._timeline.positions.stated = trainer, self._headers.get(trainer.format, {})
            self._counts_own_overflows |= "overflows" in trainer.slots

    def _add_by_rule(self, record: Record, rule: Rule) -> None:
        values, timeline = record.values, self._timeline
        if "bar" in values or "lapse" in values:
            timeline.keep_time(values)
        elif rule.topic:
            if rule.topic != "crash" or timeline.step is not None:
                timeline.events.append(Notice(timeline.step or 0, rule.topic, _quote(record.line, rule)))
        elif rule.is_header:
            self._headers[record.layout.format] = self._headers.get(record.layout.format, {}) | values
        elif rule.gave_up or "step" in values:
            timeline.move(record)
            if rule.gave_up:
                timeline.events.append(GaveUp(timeline.now("ending"), rule.gave_up, _quote(record.line, rule)))
        elif not self._counts_own_overflows:  # Megatron counts the very steps that DeepSpeed reports.
            timeline.add_scaling(values)

    def _add_other(self, record: Record) -> None:
        """Reads a line with no training loss, which may give a position or report a skipped step."""
        format, values, timeline = record.layout.format, record.values, self._timeline
        if "reward" in values:
            timeline.events.append(Reward(timeline.counter.step, number_in(values["reward"])))
        if not math.isfinite(number_in(values.get("norm", "0"))):
            timeline.events.append(Notice(timeline.step or 0, "nan-gradient", record.line[:_LONGEST_QUOTE]))
        if "step" in values and "overflows" in values:
            self._counts_own_overflows = True
            timeline.move(record)
            if format.omits_nan and values["overflows"] == "0" and not self.patterns.loss:
                timeline.events.append(MissingLoss(timeline.counter.step))
        if "step" in values:
            timeline.add_scaling(values)
            if timeline.unit == "step" or not timeline.latest:
                self._headings.note_step(record)
        if "epoch" in values:
            self._headings.note_epoch(record, timeline.latest)

    def _add_results(self, record: Record) -> None:
        timeline = self._timeline
        timeline.release_held()
        if timeline.positions.is_of_another_loop(record.layout, record.values):
            results = self._metrics.select_last_batch(record)
        else:
            results = self._metrics.select(record, self._trainer, timeline.counter.step, timeline.length)
        if results and not timeline.latest:
            self._has_results = True
            timeline.move(record)
        for name, score in results:
            text, time = record.values[score.key], record.time or timeline.elapsed
            origin = self._origins.of_score(record, timeline, score.name, score.phase, text)
            timeline.events.append(Metric(timeline.now(name), name, number_in(text), time, origin))

    def _add_with_patterns(self, line: str, own: Values) -> None:
        """Adds a line's records, with what the user's patterns found in it in place of our own reading."""
        records = self._finder.read(line)
        host = records[0] if len(records) == 1 else max(records, key=_likeness_to_training, default=None)
        if host is None or (host.layout.rule and "loss" not in host.values):
            records.append(host := Record(_NO_LAYOUT, {}, host.time if host else None, line))
        for record in records:
            self.patterns.overrule(record.values, own if record is host else {})
            if "loss" not in record.values:
                if record.layout.series and record.layout.format.is_known:  # The user's loss is on another line.
                    self._follow(record.layout)
                    self._timeline.move(record)
                if record is host and "step" not in record.values:
                    self._timeline.add_scaling(own)
            self._add(record)
        timeline = self._timeline
        for index, (text, at) in enumerate(self.patterns.metric.scores_in(line) if self.patterns.metric else ()):
            if not (index or timeline.latest):
                timeline.move(host)
            origin = self._origins.of_match(replace(host, line=line), timeline, at, text)
            name = f"{origin.metric} ({index + 1})" if index else origin.metric
            timeline.events.append(Metric(timeline.now(name), name, float(text), host.time or timeline.elapsed, origin))


def read_result(text: str, pattern: str) -> tuple[float | None, tuple[Rival, ...]]:
    """The score that a pattern finds in an evaluation's output, chosen as in a training log, and any rival series."""
    recorder = CurveRecorder("metric")
    for event in LogReader(LogPatterns(metric=pattern), metric="metric").feed(text + "\n"):
        if isinstance(event, Metric):
            recorder.feed(event)
    curve = recorder.curve()
    return curve.metric[-1][1] if curve.metric else None, curve.rivals


def describe_guesses(names: Mapping[str, str]) -> str:
    taken = ", ".join(f"`{names[role]}` as {meaning}" for role, meaning in _ROLES.items() if role in names)
    return taken and f"Took {taken}. To override that, give patterns under trial.log in a target file."


def _likeness_to_training(record: Record) -> tuple[bool, bool, bool]:
    return not record.layout.rule or "loss" in record.values, "loss" in record.values, "step" in record.values


def _quote(line: str, rule: Rule) -> str:
    """The line, or of a long one the place where the rule's first word stands."""
    start = line.find(re.split(r"\W", rule.pattern)[0]) - _LONGEST_QUOTE // 4 if line[_LONGEST_QUOTE:] else 0
    return line[max(0, start) :][:_LONGEST_QUOTE].strip()
