"""Notes where each score was printed, so that two series under one name can be told apart and ranked."""

from __future__ import annotations

import re
from collections import Counter

from autotune.core.events import Origin, Standing
from autotune.logs.names import (
    AVERAGE,
    EVALUATED,
    Phase,
    is_named,
    is_same_measure,
    names_of,
    phase_of,
    raw_name,
    words_of,
)
from autotune.logs.prefix import rank_in
from autotune.logs.records import Record
from autotune.logs.timeline import Timeline

_REACH = 200  # characters on each side of a score
_PROCESS = re.compile(r"(?i)(?:rank|worker|proc(?:ess)?|device|[gn]pu|cuda)(?:.id)?\W{0,3}\d+")
_MEASURED = re.compile(r"[^\s\d:=][^\s:=]*[:= ]+-?\d*\.\d+")  # another number on the line, with its name


class Origins:
    def __init__(self, wanted: str | None) -> None:
        self._wanted = wanted
        self._evaluation, self._step = 1, 0
        self._place: dict[str, str] = {}
        self._printed: Counter[tuple[str, str | None]] = Counter()  # in this evaluation, by words and process

    def of_score(self, record: Record, timeline: Timeline, name: str, phase: Phase | None, text: str) -> Origin:
        """The origin of a score that was read by its name."""
        wanted, raw = self._wanted, raw_name(name)
        is_marked = phase in EVALUATED
        standing = Standing.EVALUATION if is_marked else Standing.UNMARKED
        if not is_marked and "loss" in record.values:
            standing = Standing.BESIDE_THE_LOSS
        elif words_of(wanted or "") in (words_of(name), words_of(raw)):
            standing = Standing.NAMED_EVALUATION if is_marked else Standing.NAMED
        if wanted and (is_named(name, wanted) or is_named(raw, wanted) or raw in names_of(wanted)):
            raw = wanted
        elif (
            wanted
            and (is_marked or raw != name or AVERAGE.search(words_of(record.line[:_REACH])))
            and is_same_measure(raw, phase, wanted)
        ):
            raw, standing = wanted, min(standing, Standing.UNMARKED)
        at = record.line.find(text, max(0, record.line.find(name.partition(" (")[0])))
        return self._origin(record, timeline, raw, standing, (max(0, at), len(text)), name)

    def of_match(self, record: Record, timeline: Timeline, at: int, text: str) -> Origin:
        """The origin of a number that the user's pattern captured, which may be no evaluation's result at all."""
        values = record.values
        words = words_of(record.line[max(0, at - _REACH) : at]).split()
        phase = next(filter(None, map(phase_of, reversed(words))), None)
        is_under_way = "done" in values or re.search(r"\bbatch \d", " ".join(words))
        if is_under_way and not ("loss" in values or phase == "train"):
            standing = Standing.RUNNING_MEAN
        elif phase in EVALUATED:
            standing = Standing.EVALUATION
        elif phase == "train" or ("loss" in values and "step" in values):
            standing = Standing.TRAINING
        else:
            standing = Standing.BESIDE_THE_LOSS if "loss" in values else Standing.UNMARKED
        return self._origin(record, timeline, self._wanted or "metric", standing, (at, len(text)), "")

    def _origin(
        self, record: Record, timeline: Timeline, metric: str, standing: Standing, span: tuple[int, int], name: str
    ) -> Origin:
        (at, length), values, step = span, record.values, timeline.step
        start = max(0, at - _REACH)
        before, after = record.line[start:at], record.line[at + length : at + _REACH]
        own = words_of(f"{_MEASURED.sub(' ', before)} {name} {'' if re.search('[0-9]', after) else after}")
        words = " ".join(re.findall(r"\b(?!nan\b|inf\b)[^\W\d]+", f"{name} {before} at {after}"))
        key = words, rank_in(record.line) or (process[0] if (process := _PROCESS.search(before)) else None)
        place: dict[str, str] = {role: values[role] for role in ("epoch", "step") if role in values}
        has_moved = any(self._place.get(role, text) != text for role, text in place.items())
        if has_moved or (self._printed[key] if step is None else step != self._step):
            self._evaluation, self._step, self._place, self._printed = self._evaluation + 1, step or 0, {}, Counter()
        self._place |= place
        # Where every rank prints, each may score its own share of the data, and that is still one series.
        repeat = self._printed[key] // (1 if key[1] else timeline.ranks)
        self._printed[key] += values.get("done") == values.get("batches")
        if re.search(r"\b(?:class|category)\b", own) and "class" not in words_of(metric):
            standing = Standing.RUNNING_MEAN
        is_average = standing != Standing.TRAINING and bool(AVERAGE.search(own))
        is_final = bool(re.search(r"\b(?:final|best|loaded|restored)\b", own))
        line = record.line[start : at + _REACH]
        return Origin(metric, (words, repeat), self._evaluation, line, at - start, standing, is_average, is_final)
