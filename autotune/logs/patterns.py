"""The user's own regular expressions, which win over our own reading for the roles that they name."""

from __future__ import annotations

import dataclasses
import math
import re
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

from autotune.core.errors import BadInputError
from autotune.core.events import LogPatterns
from autotune.logs.best import is_best_so_far
from autotune.logs.lines import LONGEST_LINE
from autotune.logs.prefix import LAUNCHER

if TYPE_CHECKING:
    import regex

ONLY_THE_LATEST = "A best score so far counts only if you put `best` in the pattern"
_PATIENCE = 0.2  # CPU seconds for one pattern on one line
_FORGIVEN = 2
_MOST_SCORES = 8  # on one line

NUMBER = (
    r"[-+]?(?:(?:\d{1,310}(?:\.\d{0,50})?|\.\d{1,50})(?:[eE][-+]?\d{1,3})?(?!\.?\d)"  # never part of a number
    r"|(?i:nan|inf(?:inity)?)(?!(?!epoch|xx)[a-z]))"  # nor of a word, unless a lost line break joined them
)
_CAPTURED = re.compile(rf"[\s'\"\[(]{{0,20}}(?:[\w.]{{1,16}}\()?({NUMBER})")
_FLAGS = {"True": "1", "true": "1", "False": "0", "false": "0"}
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}(?!\d)")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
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
        self.has_matched = self.has_scored = False
        self.timeouts = 0
        self._asks_for_best = bool(re.search(r"(?i)(?<!!)best|highest|lowest|(?<![a-z])m(?:ax|in)[ _\\]", text))
        self._anchored = text.startswith("^")
        self._harmless, self._longest = _harmless_length(text), LONGEST_LINE
        self._search_quickly = _quicker(text) or self._regex.search

    def find(self, line: str, start: int = 0) -> tuple[str, int, int] | None:
        """The first number captured, and where its match starts and ends."""
        match = self._search_quickly(line, start) if len(line) <= self._harmless else self._search_in_time(line, start)
        if match is None:
            tag = LAUNCHER.match(line) if self._anchored and not start else None
            found = self.find(line[tag.end() :]) if tag and not LAUNCHER.match(line, tag.end()) else None
            return (found[0], found[1] + tag.end(), found[2] + tag.end()) if found and tag else None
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

    def find_all(self, line: str, start: int = 0) -> Iterator[tuple[str, int, int]]:
        while (found := self.find(line, start)) and found[2] > start:
            yield found
            start = found[2]

    def scores_in(self, line: str) -> Iterator[tuple[str, int]]:
        """Each number with its place, less any best score so far, unless the pattern itself asks for the best."""
        line = line[:LONGEST_LINE]
        for text, start, end in self.find_all(line):
            place = line.rfind(text, start, end)
            if self._asks_for_best or not is_best_so_far(line[: end if place < 0 else place]):
                self.has_scored = True
                yield text, max(start, place)


class UserPatterns:
    """Reads each line with all of the user's patterns."""

    def __init__(self, patterns: LogPatterns) -> None:
        texts = dataclasses.asdict(patterns)
        self._by_key = {key: UserPattern(text, f"trial.log.{key}") for key, text in texts.items() if text is not None}
        self._by_role = {key.removeprefix("loss_"): pattern for key, pattern in self._by_key.items()}
        self.roles = tuple(self._by_role)
        self.loss = self._by_role.get("loss")
        self._step: str | None = None  # the latest printed, which may be on a line of its own

    @property
    def unmatched(self) -> tuple[str, ...]:
        found = {key: each.has_scored if key == "metric" else each.has_matched for key, each in self._by_key.items()}
        return tuple(key for key, is_found in found.items() if not is_found)

    @property
    def have_matched(self) -> bool:
        return len(self.unmatched) < len(self.roles)

    @property
    def notes(self) -> list[str]:
        only_best = f"matched no latest score. {ONLY_THE_LATEST}."
        slow = "took too long on some lines, which it passed over. Simplify its repeats."
        notes = [(key, only_best if self._by_key[key].has_matched else "matched no line.") for key in self.unmatched]
        notes += [(key, slow) for key, pattern in self._by_key.items() if pattern.timeouts]
        return [f"trial.log.{key} {note}" for key, note in notes]

    def read(self, line: str) -> list[tuple[str, dict[str, str]]]:
        """The line, or each piece of it, with its numbers by role."""
        values, repeats = self._read(line)
        return [(piece, self._read(piece)[0]) for piece in self._split(line)] if repeats else [(line, values)]

    def scores_in(self, line: str) -> Iterator[tuple[str, int]]:
        return islice(self._by_role["metric"].scores_in(line), _MOST_SCORES)

    def overrule(self, values: dict[str, str], own: dict[str, str]) -> None:
        """Puts what the patterns found in place of what was read by its name."""
        step, had_loss = values.get("step"), "loss" in values
        for role in self.roles:
            values.pop(role, None)
        values |= own
        if "step" in self._by_role:
            self._step = own.get("step", self._step)
            if self._step and (had_loss or "loss" in own):
                values["step"] = self._step
            if step != values.get("step"):
                values.pop("of", None)

    def _split(self, line: str) -> list[str]:
        """A line holds several records if the step and the loss both come again and again in it."""
        step = self._by_role.get("step")
        starts: list[int] = []
        end = 0
        while self.loss and step and (found := self.loss.find(line, end)) and found[2] > end:
            if (position := step.find(line, end)) is None:
                break
            starts.append(min(found[1], position[1]))
            end = max(found[2], position[2])
        if len(starts) < 2:
            return [line]
        return [line[start:stop] for start, stop in zip([0, *starts[1:]], [*starts[1:], None], strict=True)]

    def _read(self, line: str) -> tuple[dict[str, str], bool]:
        """The first record's numbers, and whether the line may hold another."""
        values = {}
        repeats = False
        for role, pattern in self._by_role.items():
            found = pattern.find(line)
            if found and (text := (next(pattern.scores_in(line), ("",)) if role == "metric" else found)[0]):
                values[role] = text
                if role == "loss" and 2 * (len(line) - found[2]) > found[2] - found[1]:  # with room for another
                    repeats = pattern.find(line, found[2]) is not None
        return values, repeats
