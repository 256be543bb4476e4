"""The user's own regular expressions, which win over a known format for the fields that they name."""

from __future__ import annotations

import dataclasses
import math
import re

from autotune.logs.lines import LONGEST_LINE
from autotune.logs.prefix import LAUNCHER
from autotune.logs.rules import NUMBER
from autotune.values.errors import BadInputError
from autotune.values.events import LogPatterns

_PATIENCE = 0.2  # CPU seconds for one pattern on one line
_FORGIVEN = 2

_CAPTURED = re.compile(rf"[\s'\"\[(]{{0,20}}(?:[\w.]{{1,16}}\()?({NUMBER})")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_EPOCH = re.compile(r"(?<![a-z])ep(?:och)?[^\w\n]{0,6}(\d{1,9})", re.IGNORECASE)


class UserPattern:
    """One expression, in Python's syntax, whose first group captures a number. It cannot stall on any line."""

    def __init__(self, text: str, key: str = "the pattern") -> None:
        import regex  # unlike `re`, it can be given a time limit

        try:
            self._regex = regex.compile(text)
        except (regex.error, RecursionError, OverflowError) as error:
            raise BadInputError(f"{key}: {text!r} is not a regular expression: {error}") from None
        if not self._regex.groups:
            raise BadInputError(f"{key}: {text!r} has no group. Put the number in parentheses, as in 'loss (\\S+)'")
        self.has_matched = False
        self.timeouts = 0
        self._anchored = text.startswith("^")
        self._longest = LONGEST_LINE

    def find(self, line: str, start: int = 0) -> tuple[str, int, int] | None:
        """The first number captured, and where its match starts and ends."""
        if len(line) > self._longest:
            return None
        try:
            match = self._regex.search(line, start, None, False, False, _PATIENCE)
        except TimeoutError:
            self.timeouts += 1
            if self.timeouts > _FORGIVEN:
                self._longest = len(line) // 2
            return None
        if match is None:
            tag = LAUNCHER.match(line) if self._anchored and not start else None
            return self.find(line[tag.end() :]) if tag and not LAUNCHER.match(line, tag.end()) else None
        text = match[1] or next((group for group in match.groups() if group), "")
        number = _CAPTURED.match(_THOUSANDS.sub("", text) if "," in text else text)
        if number is None:
            return None
        self.has_matched = True
        return number[1], match.start(), match.end()

    def number_in(self, line: str) -> float | None:
        found = self.find(line[:LONGEST_LINE])
        return float(found[0]) if found else None


class UserRecords:
    """Reads each line with all of the user's patterns."""

    def __init__(self, patterns: LogPatterns) -> None:
        texts = dataclasses.asdict(patterns)
        self.patterns = {key: UserPattern(text, f"trial.log.{key}") for key, text in texts.items() if text is not None}
        self._step: int | None = None  # the latest printed, which may be on a line of its own
        self._printed_epoch: str | None = None
        self._first: tuple[int, float] | None = None
        self._last = (0, 0.0)
        self._guessed_epoch = self._records_in_epoch = 0

    def split(self, line: str) -> list[str]:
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

    def read(self, line: str) -> tuple[dict[str, str | None], bool]:
        """The first record's fields, and whether the line may hold another."""
        fields: dict[str, str | None] = {}
        repeats = False
        for key, pattern in self.patterns.items():
            if found := pattern.find(line):
                fields["scale" if key == "loss_scale" else key] = found[0]
                repeats = repeats or (key == "loss" and pattern.find(line, found[2]) is not None)
        for key in ("step", "overflows"):
            if (text := fields.get(key)) and not (text.isdigit() and len(text) < 19):
                fields[key] = str(int(value)) if 0 <= (value := float(text)) < 1e18 else None
        return fields, repeats

    def locate(self, fields: dict[str, str | None], line: str) -> None:
        """Gives a training record the latest step, and an epoch if that step may start again with each."""
        if step := fields.pop("step", None):
            self._step = int(step)
        if epoch := _EPOCH.search(line):
            self._printed_epoch = epoch[1]
        loss = fields.get("loss")
        if self._step is None or not (loss or (step and fields)):
            return
        if loss:
            self._guess_epoch(self._step, float(loss))
        elif self._first:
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
