"""The user's own regular expressions, which win over a known format for the fields that they name."""

from __future__ import annotations

import dataclasses
import math
import re
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from autotune.logs.lines import LONGEST_LINE
from autotune.logs.prefix import LAUNCHER
from autotune.logs.rules import NUMBER
from autotune.values.errors import BadInputError
from autotune.values.events import LogPatterns

if TYPE_CHECKING:
    import regex

_PATIENCE = 0.2  # CPU seconds for one pattern on one line
_FORGIVEN = 2

_CAPTURED = re.compile(rf"[\s'\"\[(]{{0,20}}(?:[\w.]{{1,16}}\()?({NUMBER})")
_FLAGS = {"True": "1", "true": "1", "False": "0", "false": "0"}
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}(?!\d)")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_EPOCH = re.compile(r"[Ee](?<![A-Za-z].)[Pp](?:och|OCH)?\W{0,6}(\d{1,9})")
_MOST_TRIES = 5e6


def _harmless_length(pattern: str) -> int:
    """The longest line on which a pattern cannot take long. Such lines need no time limit, which triples the cost."""
    if re.search(r"\)\s*[*+{]|\(\?(?![:=!<]|P<|i\))|\\[1-9gX]|\{[^\d,]", pattern):
        return 0  # repeated groups, recursion, back references and fuzzy matching
    repeats, choices = sum(map(pattern.count, "*+{")) + 1, sum(map(pattern.count, "?|"))
    lengths = range(0, 1000, 20)
    return max((n for n in lengths if math.comb(n + repeats, repeats) * 2**choices <= _MOST_TRIES), default=0)


def _quicker(pattern: str) -> Callable[[str, int], re.Match[str] | None] | None:
    """The standard library's search costs half as much, but lacks some of the syntax."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # it warns of [[:digit:]], which it would read differently
        try:
            return re.compile(pattern).search
        except (re.error, Warning, RecursionError, OverflowError):
            return None


class UserPattern:
    """One expression, in Python's syntax, whose first group captures a number. It cannot stall on any line."""

    def __init__(self, text: str, key: str = "the pattern") -> None:
        import regex  # unlike `re`, it can be given a time limit

        try:
            self._regex = regex.compile(text)
        except (regex.error, RecursionError, OverflowError) as error:
            raise BadInputError(f"{key}: '{text}' is not a regular expression: {error}") from None
        if not self._regex.groups:
            raise BadInputError(f"{key}: '{text}' has no group. Put the number in parentheses, as in 'loss (\\S+)'")
        self.has_matched = False
        self.timeouts = 0
        self._anchored = text.startswith("^")
        self._harmless, self._longest = _harmless_length(text), LONGEST_LINE
        self._search_quickly = _quicker(text) or self._regex.search

    def find(self, line: str, start: int = 0) -> tuple[str, int, int] | None:
        """The first number captured, and where its match starts and ends."""
        match = self._search_quickly(line, start) if len(line) <= self._harmless else self._search_in_time(line, start)
        if match is None:
            tag = LAUNCHER.match(line) if self._anchored and not start else None
            return self.find(line[tag.end() :]) if tag and not LAUNCHER.match(line, tag.end()) else None
        text = match[1] or next((group for group in match.groups() if group), "")
        if not text.replace(".", "", 1).isdecimal():
            text = _FLAGS.get(text.rstrip(",;"), text)
            number = _CAPTURED.match(_THOUSANDS.sub("", text) if _GROUPED.match(text) else text)
            if number is None:
                return None
            text = number[1]
        self.has_matched = True
        return text, match.start(), match.end()

    def _search_in_time(self, line: str, start: int) -> regex.Match[str] | None:
        if len(line) > self._longest:
            return None
        try:
            return self._regex.search(line, start, concurrent=False, timeout=_PATIENCE)
        except TimeoutError:
            self.timeouts += 1
            if self.timeouts > _FORGIVEN:
                self._longest = len(line) // 2
            return None

    def number_in(self, line: str) -> float | None:
        found = self.find(line[:LONGEST_LINE])
        return float(found[0]) if found else None


def _count(text: str) -> str | None:
    if text.isdecimal() and len(text) < 16:
        return text
    return str(int(value)) if 0 <= (value := float(text)) < 1e15 else None


class UserRecords:
    """Reads each line with all of the user's patterns."""

    def __init__(self, patterns: LogPatterns) -> None:
        texts = dataclasses.asdict(patterns)
        self.patterns = {key: UserPattern(text, f"trial.log.{key}") for key, text in texts.items() if text is not None}
        self._step: int | None = None  # the latest printed, which may be on a line of its own
        self._printed_epoch: str | None = None
        self._first: tuple[int, float] | None = None
        self._last = (0, 0.0)
        self._has_loss = False
        self._guessed_epoch = self._records_in_epoch = 0

    def records_in(self, line: str) -> list[tuple[str, dict[str, str | None]]]:
        """The line, or each piece of it, with its fields."""
        if not line:
            return []
        fields, repeats = self._read(line)
        return [(piece, self._read(piece)[0]) for piece in self._split(line)] if repeats else [(line, fields)]

    def _split(self, line: str) -> list[str]:
        """A line holds several records if the step and the loss both come again and again in it."""
        step, loss = self.patterns.get("step"), self.patterns.get("loss")
        starts: list[int] = []
        end = 0
        while loss and (found := loss.find(line, end)) and found[2] > end:
            position = step.find(line, end) if step else None
            if position is None:
                break
            starts.append(min(found[1], position[1]))
            end = max(found[2], position[2])
        if len(starts) < 2:
            return [line]
        return [line[start:stop] for start, stop in zip([0, *starts[1:]], [*starts[1:], None], strict=True)]

    def _read(self, line: str) -> tuple[dict[str, str | None], bool]:
        """The first record's fields, and whether the line may hold another."""
        fields: dict[str, str | None] = {}
        repeats = False
        for key, pattern in self.patterns.items():
            if found := pattern.find(line):
                if key == "loss":
                    fields[key], repeats = found[0], pattern.find(line, found[2]) is not None
                elif key in ("step", "overflows"):
                    fields[key] = _count(found[0])
                else:
                    fields["scale" if key == "loss_scale" else key] = found[0]
        return fields, repeats

    def locate(self, fields: dict[str, str | None], line: str) -> None:
        """Gives a training record the latest step, and an epoch if that step may start again with each."""
        if "step" not in self.patterns:
            return
        if step := fields.pop("step", None):
            self._step = int(step)
        if epoch := _EPOCH.search(line):
            self._printed_epoch = epoch[1]
        loss = fields.get("loss")
        if self._step is None or not (loss or (step and fields)):
            return
        if loss:
            self._has_loss = True
            if not self._printed_epoch:
                self._guess_epoch(self._step, float(loss))
        elif self._has_loss:
            return
        fields["step"], fields["epoch"] = str(self._step), self._printed_epoch or str(self._guessed_epoch)

    def _guess_epoch(self, step: int, loss: float) -> None:
        """Where no epoch is printed, steps that start again with the loss carrying on are a new epoch."""
        first_step, first_loss = self._first = self._first or (step, loss)
        last_step, last_loss = self._last
        if step <= first_step < last_step and self._records_in_epoch > 2:
            carries_on = not math.isfinite(loss) or abs(loss - last_loss) <= abs(loss - first_loss)
            self._guessed_epoch = self._guessed_epoch + 1 if carries_on else 0
            self._records_in_epoch = 0
        self._records_in_epoch += step != last_step
        self._last = step, loss
