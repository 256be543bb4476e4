"""The user's own regular expressions, which win over our reading for the roles that they name, and suggested ones."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from itertools import pairwise

from autotune.core.errors import BadInputError
from autotune.core.events import LogPatterns
from autotune.logs.fields import MARK, Field, fields_in, split_at_numbers
from autotune.logs.layout import Values
from autotune.logs.lines import LAUNCHER, LONGEST_LINE, clean
from autotune.logs.names import is_best_so_far

ONLY_THE_LATEST = "A best score so far counts only if you put `best` in the pattern"
_PATIENCE = 0.2  # CPU seconds for one pattern on one line
_FORGIVEN = 2  # timeouts, after which lines as long are passed over
_MOST_SCORES = 8  # on one line
_LONGEST_SHOWN = 200

_NUMBER = (
    r"[-+]?(?:(?:\d{1,310}(?:\.\d{0,50})?|\.\d{1,50})(?:[eE][-+]?\d{1,3})?(?!\.?\d)"  # never part of a number
    r"|(?i:nan|inf(?:inity)?)(?!(?!epoch|xx)[a-z]))"  # nor of a word, unless a lost line break joined them
)
_CAPTURED = re.compile(rf"[\s'\"\[(]{{0,20}}(?:[\w.]{{1,16}}\()?({_NUMBER})")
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


class UserPattern:
    """One expression, in Python's syntax, whose first group captures a number. It cannot stall on any line."""

    def __init__(self, text: str, key: str = "the pattern") -> None:
        import regex  # Unlike `re`, it can be given a time limit.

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

    def find(self, line: str, start: int = 0) -> tuple[str, int, int] | None:
        """The first number captured, and where its match starts and ends."""
        if len(line) > self._longest:
            return None
        patience = None if len(line) <= self._harmless else _PATIENCE
        try:
            match = self._regex.search(line, start, None, False, False, patience)  # Keywords slow it down.
        except TimeoutError:
            self.timeouts += 1
            self._longest = max(self._harmless, len(line) // 2) if self.timeouts > _FORGIVEN else self._longest
            return None
        if match is None:
            tag = LAUNCHER.match(line) if self._anchored and not start else None
            found = self.find(line[tag.end() :]) if tag and not LAUNCHER.match(line, tag.end()) else None
            return (found[0], found[1] + tag.end(), found[2] + tag.end()) if found and tag else None
        text = match[1] or next((group for group in match.groups() if group), "")
        if not text.replace(".", "", 1).isdecimal():
            text = _FLAGS.get(text.rstrip(",;"), text)
            if not (number := _CAPTURED.match(_THOUSANDS.sub("", text) if _GROUPED.match(text) else text)):
                return None
            text = number[1]
        self.has_matched = True
        return text, match.start(), match.end()

    def scores_in(self, line: str) -> list[tuple[str, int]]:
        """Each number with its place, less any best score so far, unless the pattern itself asks for the best."""
        scores: list[tuple[str, int]] = []
        end = 0
        while len(scores) < _MOST_SCORES and (found := self.find(line, end)) and found[2] > end:
            text, start, end = found
            place = line.rfind(text, start, end)
            if self._asks_for_best or not is_best_so_far(line[: end if place < 0 else place]):
                self.has_scored = True
                scores.append((text, max(start, place)))
        return scores


class UserPatterns:
    """Reads each line with all of the user's patterns."""

    def __init__(self, patterns: LogPatterns) -> None:
        texts = {key: text for key, text in vars(patterns).items() if text is not None}
        self._by_key = {key: UserPattern(text, f"trial.log.{key}") for key, text in texts.items()}
        self._by_role = {key.removeprefix("loss_"): pattern for key, pattern in self._by_key.items()}
        self.roles = tuple(self._by_role)
        self.loss, self.metric = self._by_role.get("loss"), self._by_role.pop("metric", None)
        self._step: str | None = None  # the latest printed, which may be on a line of its own

    @property
    def unmatched(self) -> tuple[str, ...]:
        found = {key: each.has_scored if key == "metric" else each.has_matched for key, each in self._by_key.items()}
        return tuple(key for key, is_found in found.items() if not is_found)

    @property
    def notes(self) -> list[str]:
        only_best = f"matched no latest score. {ONLY_THE_LATEST}."
        slow = "took too long on some lines, which it passed over. Simplify its repeats."
        notes = [(key, only_best if self._by_key[key].has_matched else "matched no line.") for key in self.unmatched]
        notes += [(key, slow) for key, pattern in self._by_key.items() if pattern.timeouts]
        return [f"trial.log.{key} {note}" for key, note in notes]

    def boundaries(self, line: str) -> list[int]:
        """Where each record of a line starts. It holds several if the step and the loss both come again and again."""
        patterns = [self._by_role[role] for role in ("step", "loss") if role in self._by_role]
        starts, end = [], 0
        while found := [each for pattern in patterns if (each := pattern.find(line, end)) and each[2] > end]:
            if len(found) < len(patterns):
                break
            starts.append(min(start for _, start, _ in found))
            end = max(stop for _, _, stop in found)
        return starts

    def read(self, line: str, *, may_split: bool = True) -> list[tuple[str, Values]]:
        """The line, or each record of a pasted one, with its numbers by role. Scores are left to `metric`."""
        values = {}
        for role, pattern in self._by_role.items():
            if found := pattern.find(line):
                values[role], start, end = found
                has_room_for_another = role == "loss" and 2 * (len(line) - end) > end - start
                if may_split and has_room_for_another and pattern.find(line, end) and "step" in self._by_role:
                    cuts = pairwise([0, *self.boundaries(line)[1:], len(line)])
                    return [each for start, end in cuts for each in self.read(line[start:end], may_split=False)]
        return [(line, values)]

    def overrule(self, values: Values, own: Values) -> None:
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


def suggest_pattern(text: str, *, least_lines: int = 1) -> str | None:
    """Suggests patterns for a number under an unknown name that behaves as a loss: it changes, or has a step."""
    by_template = defaultdict(list)
    for line in clean(text).splitlines():
        parts = split_at_numbers(line.strip()[:_LONGEST_SHOWN])
        by_template[MARK.join(parts[::2])].append(parts)
    for template, lines in sorted(by_template.items(), key=lambda each: -len(each[1])):
        named = [each for each in fields_in(template) if each.name and isinstance(each.value, int)]
        steps = [("step", _label(each, template) + r"(\d+)") for each in named if each.role == "step"]
        for each in named if len(lines) >= least_lines else ():
            first, last = (parts[2 * each.first + 1] for parts in (lines[0], lines[-1]))
            if each.role == "unknown" and not first.isdigit() and (steps or first != last):
                return _advice("".join(lines[0]), dict(steps[:1]) | {"loss": _label(each, template) + r"(\S+)"})
    return None


def _label(field: Field, template: str) -> str:
    word = field.name.split()[-1]
    gap = r"\s*".join(map(re.escape, re.split(r"\s+", field.text.rpartition(word)[2].removesuffix(MARK))))
    is_ambiguous = re.search(rf"\w{re.escape(word)}", template)
    return (r"\b" if is_ambiguous else "") + re.escape(word) + gap


def _advice(line: str, patterns: dict[str, str]) -> str:
    shown = "".join(char if char.isprintable() else " " for char in line)
    quoted = {key: pattern.replace("'", "''") for key, pattern in patterns.items()}
    keys = "".join(f"\n        {key}: '{pattern}'" for key, pattern in quoted.items())
    return (
        f"One of its lines is\n\n    {shown}\n\n"
        f"To read it, put this in your target file, or alone in a file for `diagnose --target`:\n\n"
        f"    trial:\n      log:{keys}"
    )
