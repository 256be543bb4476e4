"""Finds the records in a log, and recognises its format from them as it goes."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from autotune.core.errors import BadInputError
from autotune.core.events import Event, Length, LogPatterns, Metric, Restart, Unit
from autotune.core.rivals import MetricRecorder, Rival
from autotune.logs.formats import FORMAT_NAMES, Format, Rule
from autotune.logs.headings import Headings
from autotune.logs.layout import Layout, Values
from autotune.logs.lines import LineBuffer
from autotune.logs.origins import Origins
from autotune.logs.patterns import UserPatterns
from autotune.logs.range_test import RangeTest
from autotune.logs.records import Record, RecordFinder
from autotune.logs.selection import LossSelector, MetricSelector
from autotune.logs.steps import number_in
from autotune.logs.timeline import Timeline

GENERIC, CUSTOM = "generic", "custom"
_NO_PATTERNS = LogPatterns()
_NO_LAYOUT = Layout()
_LONGEST_QUOTE = 600
_LONGEST_RECORD = 2000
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
        self, patterns: LogPatterns = _NO_PATTERNS, *, format: str | None = None, metric: str | None = None
    ) -> None:
        if format is not None and format not in FORMAT_NAMES:
            raise BadInputError(f"There is no log format {format!r}. The formats are {', '.join(FORMAT_NAMES)}")
        self.patterns = UserPatterns(patterns)
        self._metric, self._format = metric, format
        self._lines = LineBuffer(self._cut)
        self._finder = RecordFinder(metric)
        self._timeline, self._range_test = Timeline([]), RangeTest()
        self._losses, self._metrics = LossSelector(format), MetricSelector(metric)
        self._origins = Origins(metric)
        self._trainer: Layout | None = None  # of the training lines
        self._usual: Layout | None = None  # a training line that needs nothing but its place on the timeline
        self._seen: dict[Format, bool] = {}  # and whether by more than a library's message
        self._has_generic_results = False
        self._headers: dict[Rule, Values] = {}
        self._headings = Headings()
        self._counts_own_overflows = False

    def feed(self, text: str) -> list[Event]:
        for block in self._lines.feed(text):
            self._read(block)
        return self._take_events()

    def close(self) -> list[Event]:
        """Reads a last line that has no line break. If that line is known to be whole, feed a line break first."""
        self._read(self._lines.close())
        for record in self._range_test.release():
            self._add_record(record)
        for record in self._losses.close():
            self._add_training(record)
        self._timeline.release_held()
        if unread := self._losses.unread:
            self._timeline.add_notice("unread-loss", unread.line[:_LONGEST_QUOTE])
        for step, name, value in self._metrics.close(has_loss=self._timeline.has_loss):
            self._has_generic_results = True
            self._timeline.add_metric(name, value, None, None, step)
        return self._take_events()

    @property
    def format(self) -> str | None:
        """The format of the lines so far: `custom` if only the user's patterns fit, `generic` if only the names do."""
        trainer = self._trainer
        others = [known for known, is_own in self._seen.items() if not (trainer and is_own)]
        main = (trainer and trainer.format) or max(others, key=self._seen.__getitem__, default=None)
        if main:
            return next((known.name for known in self._seen if known.wraps == main.name), main.name)
        return CUSTOM if self.patterns.have_matched else GENERIC if trainer or self._has_generic_results else None

    @property
    def has_steps(self) -> bool:
        """False while an event's `step` is only an epoch's or a record's number."""
        return self.unit == "step"

    @property
    def has_range_test(self) -> bool:
        """Whether the job began with a range test of the learning rate, or seems to be in one."""
        return self._range_test.is_seen

    @property
    def unit(self) -> Unit:
        return self._timeline.unit

    @property
    def unmatched(self) -> tuple[str, ...]:
        """The keys of the user's patterns that have matched no line."""
        return self.patterns.unmatched

    @property
    def prints_overflows(self) -> bool:
        """Whether the format has a line for each overflow, so that no such line means no overflow."""
        return bool(self._trainer and self._trainer.format and self._trainer.format.prints_overflows)

    @property
    def guesses(self) -> dict[str, str]:
        """The printed names, by role, that were chosen with no pattern and no known format to go by."""
        trainer = self._trainer
        if trainer.format if trainer else self.format not in (GENERIC, CUSTOM):
            return {}
        names = dict(trainer.names) if trainer else {}
        names["batch metric" if self._metrics.took_batches else "metric"] = self._metrics.main_name or ""
        return {role: name for role, name in names.items() if name and role not in self.patterns.roles}

    def _take_events(self) -> list[Event]:
        events, self._timeline.events = self._timeline.events, []
        return events

    def _read(self, block: str) -> None:
        if not self.patterns.roles:
            for record in self._finder.in_block(block):
                (self._timeline.add_loss if record.layout is self._usual else self._add)(record)
            return
        for line in filter(None, block.split("\n")):
            for piece, own in self.patterns.read(line):
                records = list(self._finder.in_block(piece))
                if len(records) == 1 and records[0].layout is self._usual and "loss" in own and "metric" not in own:
                    self.patterns.overrule(records[0].values, own)
                    self._timeline.add_loss(records[0])
                else:
                    self._add_with(own, records, piece)

    def _add(self, record: Record) -> None:
        test = self._range_test
        if not test.may_be_running:
            self._add_record(record)
            return
        records = test.filter(record)
        if test.was_found:
            events = [*self._timeline.events, Length(0), Restart(0, after_range_test=True)]
            self._timeline, self._losses, self._trainer = Timeline(events), LossSelector(self._format), None
        for each in records:
            self._add_record(each)

    def _add_record(self, record: Record) -> None:
        layout, values = record.layout, record.values
        if layout.format and not self._seen.get(layout.format) and not (layout.rule and layout.rule.is_header):
            self._seen[layout.format] = not layout.rule
        if "loss" in values:
            self._usual = None
            if not layout.format:
                if self._headings.is_of_validation(record):
                    return
                self._headings.add_to(record)
            timeline = self._timeline
            selected, is_new = ([record], False) if self.patterns.loss else self._losses.select(record, timeline.latest)
            if is_new:  # its level says nothing beside the earlier loss's
                timeline.events.append(Restart(timeline.counter.step + 1))
            for each in selected:
                self._add_training(each)
        elif layout.rule:
            self._add_by_rule(record, layout.rule)
        else:
            self._add_other(record)
        if layout.scores and "metric" not in self.patterns.roles:
            self._add_results(record)

    def _add_training(self, record: Record) -> None:
        layout = record.layout
        if layout is not self._trainer:
            self._follow(self._losses.followed or layout)
        self._metrics.has_plain_lines |= not layout.scores
        self._timeline.add_loss(record)
        if (self._losses.is_settled or self.patterns.loss) and self._is_usual(layout):
            self._usual = layout

    def _is_usual(self, layout: Layout) -> bool:
        return not (layout.scores or self._range_test.may_be_running) and bool(layout.format or not self._headings)

    def _follow(self, trainer: Layout) -> None:
        if trainer is not self._trainer and (trainer.format or not (self._trainer and self._trainer.format)):
            self._trainer, self._usual = trainer, None
            self._counts_own_overflows |= "overflows" in trainer.slots
            headers = [self._headers.get(rule, {}) for rule in (trainer.format.rules if trainer.format else ())]
            self._timeline.positions.stated = {key: text for values in headers for key, text in values.items()}

    def _add_by_rule(self, record: Record, rule: Rule) -> None:
        values, timeline = record.values, self._timeline
        if "bar" in values or "lapse" in values:
            timeline.keep_time(values)
        elif rule.topic:
            timeline.add_notice(rule.topic, _quote(record.line, rule))
        elif rule.is_header:
            self._headers[rule] = values
        elif rule.gave_up or "step" in values:
            timeline.move(record)
            if rule.gave_up:
                timeline.give_up(rule.gave_up, _quote(record.line, rule))
        elif not self._counts_own_overflows:  # Megatron counts the very steps that DeepSpeed reports
            timeline.add_scaling(values)

    def _add_other(self, record: Record) -> None:
        """A line with no training loss: a position, or a step that was skipped."""
        layout, values, timeline = record.layout, record.values, self._timeline
        if "reward" in values:
            timeline.add_reward(values)
        if not math.isfinite(number_in(values.get("norm", "0"))):
            timeline.add_notice("nan-gradient", record.line[:_LONGEST_QUOTE])
        if "step" in values and "overflows" in values:
            self._counts_own_overflows = True
            timeline.move(record)
            if layout.format and layout.format.omits_nan and values["overflows"] == "0" and not self.patterns.loss:
                timeline.add_missing_loss()
        if "step" in values:
            timeline.add_scaling(values)
        if layout.format:
            return
        if "step" in values and (timeline.unit == "step" or not timeline.has_loss):
            self._headings.note_step(record)
        if "epoch" in values:
            self._headings.note_epoch(record, timeline.latest)
        if self._usual and not self._is_usual(self._usual):
            self._usual = None

    def _add_results(self, record: Record) -> None:
        timeline = self._timeline
        timeline.release_held()
        if timeline.is_of_another_loop(record):
            results = self._metrics.select_last_batch(record)
        else:
            results = self._metrics.select(record, self._trainer, timeline.counter.step, timeline.length)
        if results and not timeline.has_loss:
            self._has_generic_results = True
            timeline.move(record)
        for name, score in results:
            text = record.values[score.key]
            origin = self._origins.of_score(record, timeline, score.name, score.phase, text)
            timeline.add_metric(name, number_in(text), record.time, origin)

    def _add_with(self, own: Values, records: list[Record], line: str) -> None:
        """A line's records, with what the user's patterns found in it in place of our own reading."""
        timeline, metric = self._timeline, own.pop("metric", None)
        host = records[0] if len(records) == 1 else max(records, key=_likeness_to_training, default=None)
        if host is None or (host.layout.rule and "loss" not in host.values):
            records.append(host := Record(_NO_LAYOUT, {}, host and host.time, line))
        for record in records:
            layout, values = record.layout, record.values
            self.patterns.overrule(values, own if record is host else {})
            if layout.series and layout.format and "loss" not in values:  # the user's loss is on another line
                self._follow(layout)
                timeline.move(record)
            if record is host and own and "loss" not in values and "step" not in values:
                timeline.add_scaling(own)
            self._add(record)
        if metric:
            timeline = self._timeline
            if not timeline.has_loss:
                timeline.move(host)
            for index, (text, at) in enumerate(self.patterns.scores_in(line)):
                origin = self._origins.of_match(host._replace(line=line), timeline, at, text)
                name = f"{origin.metric} ({index + 1})" if index else origin.metric
                timeline.add_metric(name, float(text), host.time, origin)

    def _cut(self, line: str) -> int:
        """Where an overlong line can be divided: between records, well before the end of what has arrived."""
        start = len(line) - 3 * _LONGEST_RECORD
        if self.patterns.loss:
            ends = [end for _, _, end in self.patterns.loss.find_all(line, start)]
        else:
            ends = [start + place for place in self._finder.starts_in(line[start:])]
        middle, limit = start + _LONGEST_RECORD, start + 2 * _LONGEST_RECORD
        return max(
            (end for end in ends if middle <= end <= limit), default=line.rfind(" ", start, middle) + 1 or middle
        )


def read_result(text: str, pattern: str) -> tuple[float | None, tuple[Rival, ...]]:
    """The score that a pattern finds in an evaluation's output, chosen as in a training log, and any rival series."""
    reader, recorder = LogReader(LogPatterns(metric=pattern), metric="metric"), MetricRecorder("metric")
    for event in reader.feed(text + "\n"):
        if isinstance(event, Metric):
            recorder.add(event)
    points, rivals = recorder.result()
    return points[-1][1] if points else None, rivals


def describe_guesses(names: Mapping[str, str]) -> str:
    taken = ", ".join(f"`{names[role]}` as {meaning}" for role, meaning in _ROLES.items() if role in names)
    return taken and f"Took {taken}. To override that, give patterns under trial.log in a target file."


def _likeness_to_training(record: Record) -> tuple[bool, bool, bool]:
    values = record.values
    return not record.layout.rule or "loss" in values, "loss" in values, "step" in values


def _quote(line: str, rule: Rule) -> str:
    """The line, or of a pasted log the place where the rule's first word stands."""
    word = re.match(r"\w*", rule.pattern)
    start = max(0, line.find(word[0] if word else "") - _LONGEST_QUOTE // 4) if len(line) > _LONGEST_QUOTE else 0
    return line[start : start + _LONGEST_QUOTE].strip()
