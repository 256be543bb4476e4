"""Finds the records in a log, and recognises its format from them as it goes."""

from __future__ import annotations

import re
from collections.abc import Iterator

from autotune.logs.formats import FORMAT_NAMES, FORMATS
from autotune.logs.lines import Lines
from autotune.logs.patterns import UserRecords
from autotune.logs.prefix import LONGEST_PREFIX
from autotune.logs.rules import Fields, Format, Rule
from autotune.logs.timeline import Timeline
from autotune.values.errors import BadInputError
from autotune.values.events import Event, LogPatterns

_LONGEST_RECORD = 4000
_USERS_RULE = Rule("")
_NO_PATTERNS = LogPatterns()
# What a known format may not supply once the user has a pattern for it.
_OVERRULED = {
    "step": ("step", "epoch", "epochs", "per_epoch", "total", "fraction"),
    "loss": ("loss",),
    "metric": ("pairs", "name", "value"),
    "overflows": ("overflows",),
    "loss_scale": ("scale",),
}

_Match = tuple[int, int, re.Match[str], Rule, Format]  # sorts by position, then by precedence


class LogReader:
    """Each line's events come as soon as it is complete, and depend on it and the lines before it alone.

    `format` is the one to expect. The first training line of any other is followed until one of that format comes.
    """

    def __init__(
        self, patterns: LogPatterns = _NO_PATTERNS, *, format: str | None = None, metric: str | None = None
    ) -> None:
        if format is not None and format not in FORMAT_NAMES:
            raise BadInputError(f"There is no log format {format!r}. The formats are {', '.join(FORMAT_NAMES)}")
        self._expected = next((known for known in FORMATS if known.name == format), None)
        self._user = UserRecords(patterns)
        self._overruled = {field for key in self._user.patterns for field in _OVERRULED[key]}
        self._lines = Lines(self._cut)
        self._timeline = Timeline(metric or "metric")
        self._trainer: Format | None = None  # whose training lines we follow
        self._seen: dict[Format, None] = {}
        self._headers: dict[Rule, Fields] = {}
        self._counts_own_overflows = False
        self._rules = self._rules_in_play()

    def feed(self, text: str) -> list[Event]:
        for block in self._lines.feed(text):
            self._read(block)
        return self._take_events()

    def close(self) -> list[Event]:
        """Reads a last line that has no line break. If that line is known to be whole, feed a line break first."""
        self._read(self._lines.close())
        return self._take_events()

    @property
    def format(self) -> str | None:
        """The format of the lines read so far: `custom` if only the user's patterns have matched."""
        libraries_last = sorted(self._seen, key=lambda known: any(rule.anywhere for rule in known.rules))
        main = self._trainer or next(iter(libraries_last), None)
        if main is None:
            return "custom" if len(self.unmatched) < len(self._user.patterns) else None
        return next((known.name for known in self._seen if known.wraps == main.name), main.name)

    @property
    def has_steps(self) -> bool:
        """False while an event's `step` is only an epoch's or a record's number."""
        return self._timeline.counts_steps

    @property
    def unmatched(self) -> tuple[str, ...]:
        """The keys of the user's patterns that have matched no line."""
        return tuple(key for key, pattern in self._user.patterns.items() if not pattern.has_matched)

    @property
    def too_slow(self) -> tuple[str, ...]:
        """The keys of the user's patterns that ran out of time on some line, and so passed over it."""
        return tuple(key for key, pattern in self._user.patterns.items() if pattern.timeouts)

    @property
    def prints_overflows(self) -> bool:
        """Whether the format has a line for each overflow, so that no such line means no overflow."""
        return self._trainer is not None and self._trainer.prints_overflows

    def _take_events(self) -> list[Event]:
        events, self._timeline.events = self._timeline.events, []
        return events

    def _rules_in_play(self) -> dict[Rule, Format]:
        rules: dict[Rule, Format] = {}
        for known in (self._trainer, self._expected, *FORMATS):
            if known is None:
                continue
            for rule in known.rules:
                if self._trainer is None or known in (self._trainer, self._expected) or rule.anywhere:
                    rules.setdefault(rule, known)
        return rules

    def _matches(self, text: str) -> Iterator[tuple[re.Match[str], Rule, Format]]:
        """The records of known formats, in order. Of two that overlap, the first."""
        end = 0
        while True:
            rules = self._rules
            clues = {clue for clue in {rule.clue for rule in rules} if clue in text}  # many rules share one
            found: list[_Match] = [
                (match.start(), precedence, match, rule, known)
                for precedence, (rule, known) in enumerate(rules.items())
                if not (rule.weak and self._trainer is None) and rule.clue in clues
                for match in rule.regex.finditer(text, end)
            ]
            found.sort()
            for start, _, match, rule, known in found:
                if start >= end:
                    end = match.end()
                    yield match, rule, known
                    if self._rules is not rules:
                        break  # that record settled the format
            else:
                return

    def _read(self, block: str) -> None:
        if self._user.patterns:
            self._read_with_patterns(block)
            return
        for match, rule, known in self._matches(block):
            self._add(match, rule, known, match.groupdict())

    def _read_with_patterns(self, block: str) -> None:
        matches = self._matches(block)
        upcoming = next(matches, None)
        end = 0
        user = self._user
        for line in block.split("\n"):
            for piece, own in user.records_in(line):
                end += len(piece)
                while upcoming and upcoming[0].start() < end:
                    match, rule, known = upcoming
                    fields = {key: text for key, text in match.groupdict().items() if key not in self._overruled}
                    if rule.trains and not (rule.epoch_mean and own):
                        fields, own = fields | own, {}
                        user.locate(fields, piece)
                    self._add(match, rule, known, fields)
                    upcoming = next(matches, None)
                user.locate(own, piece)
                if own:
                    self._timeline.add(_USERS_RULE, own, piece[:LONGEST_PREFIX])
            end += 1

    def _add(self, match: re.Match[str], rule: Rule, known: Format, fields: Fields) -> None:
        if rule.header:
            self._headers[rule] = fields
            return
        if known is not self._trainer:
            self._recognise(rule, known)
        if rule.anywhere and self._counts_own_overflows and not rule.gave_up:
            return  # Megatron counts the very steps that DeepSpeed reports
        text, start = match.string, match.start()
        earliest = start - LONGEST_PREFIX if start > LONGEST_PREFIX else 0
        prefix = text[text.rfind("\n", earliest, start) + 1 or earliest : start]
        self._timeline.add(rule, fields, prefix)
        if rule.gave_up:
            line = prefix + text[start : match.end() + LONGEST_PREFIX].partition("\n")[0]
            self._timeline.give_up(rule.gave_up, line.strip())

    def _recognise(self, rule: Rule, known: Format) -> None:
        if rule.is_telling:
            self._seen[known] = None
        if rule.trains:
            self._trainer = known
            self._rules = self._rules_in_play()
            self._counts_own_overflows = "<overflows>" in rule.pattern
            stated = [self._headers.get(header, {}) for header in known.rules]
            self._timeline.stated = {key: text for fields in stated for key, text in fields.items()}

    def _cut(self, line: str) -> int:
        """Where an overlong line can be divided: after a record, well before the end of what has arrived."""
        limit = len(line) - _LONGEST_RECORD
        start = max(0, limit - 2 * _LONGEST_RECORD)
        ends = [start + match.end() for match, _, _ in self._matches(line[start:])]
        if loss := self._user.patterns.get("loss"):
            end = start
            while (found := loss.find(line, end)) and found[2] > end:
                ends.append(end := found[2])
        between = max(0, limit - _LONGEST_RECORD)
        return max(
            (end for end in ends if between <= end <= limit), default=line.rfind(" ", start, between) + 1 or between
        )
