"""Chooses the numbers that are an evaluation's results, and notes where each was printed."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace

from autotune.core.curve import MOST_POINTS
from autotune.core.events import Origin, Standing
from autotune.logs import names
from autotune.logs.fields import count_in, number_in
from autotune.logs.layout import Layout, Score
from autotune.logs.lines import rank_in
from autotune.logs.names import AVERAGE, EVALUATED, Phase, is_named, words_of
from autotune.logs.records import Record
from autotune.logs.timeline import Timeline

_MOST_METRICS = 500  # names in one log
_REACH = 200  # characters on each side of a score
_PROCESS = re.compile(r"(?i)(?:rank|worker|proc(?:ess)?|device|[gn]pu|cuda)(?:.id)?\W{0,3}\d+")
_MEASURED = re.compile(r"[^\s\d:=][^\s:=]*[:= ]+-?\d*\.\d+")  # another number on the line, with its name


class MetricSelector:
    """Passes on the results of whole evaluations, and no setting, running mean or training batch's accuracy."""

    def __init__(self, wanted: str | None) -> None:
        self._printed_name: str | None = None  # of the wanted metric
        self.took_batches = False
        self.has_plain_lines = False  # If training lines have no score, one with a score is an evaluation's.
        self._wanted = wanted
        self._phases: dict[str, Phase | None] = {}
        self._of_batches: set[str] = set()
        self._in_bar: dict[str, str] = {}
        self._doubtful: deque[tuple[int, Score, float]] = deque(maxlen=MOST_POINTS)

    @property
    def main_name(self) -> str | None:
        """The printed name of the wanted metric, or with none wanted of the one that stands for the run."""
        return self._printed_name if self._wanted else names.main_metric(list(self._phases))

    def select(self, record: Record, trainer: Layout | None, step: int, length: int | None) -> list[tuple[str, Score]]:
        layout, values = record.layout, record.values
        if "done" in values and values["done"] != values["batches"] and count_in(values["batches"]) != length:
            return []  # The evaluation is still under way.
        is_known = layout.format.is_known or bool(trainer and trainer.format.is_known)
        has_company = len(layout.all_names) > 1 and (trainer or any(score.is_known for score in layout.scores))
        results = []
        for score in layout.scores:
            text = values[score.key]
            if layout.in_bar:  # A bar shows its latest result until there is another.
                if self._in_bar.get(score.name) == text:
                    continue
                self._in_bar[score.name] = text
            is_error_rate = score.phase in EVALUATED and names.role_of(score.name) == "score"
            # Under an unknown name, a whole number is a count or a setting.
            is_measured = layout.format.is_known or not text.replace(",", "").rstrip(".").isdecimal()
            if not score.is_known and not (is_measured and (is_known or has_company or is_error_rate)):
                continue
            if self._is_result(score, record, trainer):
                results.append((self._name(score, is_known=is_known), score))
            elif not is_known and score.phase != "train" and (not trainer or is_named(score.name, self._wanted)):
                self._doubtful.append((step, score, number_in(text)))
        return [(name, score) for name, score in results if name in self._phases]

    def select_last_batch(self, record: Record) -> list[tuple[str, Score]]:
        """The results of an evaluation that prints as training does, which are its last running means."""
        values = record.values
        if values["step"] != values["of"]:
            return []
        scores = (replace(score, phase=score.phase or "val") for score in record.layout.scores if score.is_known)
        return [(self._name(score, is_known=False), score) for score in scores]

    def close(self, *, has_loss: bool) -> Iterator[tuple[int, str, float]]:
        """Falls back on the wanted metric from training lines, or on the scores of a log with no loss."""
        values: dict[str, set[float]] = {}
        for _, score, value in self._doubtful:
            values.setdefault(score.name, set()).add(value)
        lacks_wanted = self._wanted not in self._phases
        for step, score, value in self._doubtful:
            is_wanted = is_named(score.name, self._wanted)
            if lacks_wanted if is_wanted else not has_loss and len(values[score.name]) > 1:
                self.took_batches |= is_wanted
                yield step, self._name(score, is_known=False), value

    def _is_result(self, score: Score, record: Record, trainer: Layout | None) -> bool:
        layout = record.layout
        if score.phase in EVALUATED or (score.phase == "result" and not score.is_of_a_batch):
            return True
        if score.phase == "train":
            return False
        if score.is_of_a_batch:
            if layout.series and len(self._of_batches) < _MOST_METRICS:
                self._of_batches.add(score.name)
            return self.has_plain_lines and bool(layout.series) and not (layout.format.is_known or layout.in_bar)
        if layout.series and score.name in self._of_batches:
            return False  # It is the mean of the batches' scores.
        if layout.format.is_known:
            return not (layout.format.steps_from_bar and layout.series)
        if layout.series and "epoch" not in record.values:
            return False  # It stands beside the loss of a batch that has no number.
        if is_named(names.raw_name(score.name), self._wanted) or is_named(score.name, self._wanted):
            return True
        if trainer and trainer.format.is_known:
            return "epoch" in layout.slots
        return bool(trainer or layout.rule) or "epoch" in layout.slots or "step" in layout.slots

    def _name(self, score: Score, *, is_known: bool) -> str:
        """The printed name, unless two phases print the same name or it is the wanted one in other letters."""
        name = score.name
        if not is_known and self._phases.get(name, score.phase) != score.phase and score.phase in EVALUATED:
            name = f"{score.phase} {name}"
        if len(self._phases) < _MOST_METRICS:
            self._phases.setdefault(name, score.phase)
        if self._wanted and not is_known and self._printed_name in (None, name) and is_named(name, self._wanted):
            self._printed_name, name = name, self._wanted
            self._phases.setdefault(name, score.phase)
        return name


class Origins:
    """Notes where each score was printed, so that two series under one name can be told apart and ranked."""

    def __init__(self, wanted: str | None) -> None:
        self._wanted = wanted
        self._evaluation, self._step = 1, 0
        self._place: dict[str, str] = {}
        self._printed: Counter[tuple[str, str | None]] = Counter()  # in this evaluation, by words and process

    def of_score(self, record: Record, timeline: Timeline, name: str, phase: Phase | None, text: str) -> Origin:
        """The origin of a score that was read by its name."""
        wanted, raw = self._wanted, names.raw_name(name)
        is_marked = phase in EVALUATED
        standing = Standing.EVALUATION if is_marked else Standing.UNMARKED
        if not is_marked and "loss" in record.values:
            standing = Standing.BESIDE_THE_LOSS
        elif words_of(wanted or "") in (words_of(name), words_of(raw)):
            standing = Standing.NAMED_EVALUATION if is_marked else Standing.NAMED
        is_set_apart = is_marked or raw != name or AVERAGE.search(words_of(record.line[:_REACH]))
        if wanted and (is_named(name, wanted) or is_named(raw, wanted) or raw in names.names_of(wanted)):
            raw = wanted
        elif wanted and is_set_apart and names.is_same_measure(raw, phase, wanted):
            raw, standing = wanted, min(standing, Standing.UNMARKED)
        at = record.line.find(text, max(0, record.line.find(name.partition(" (")[0])))
        return self._origin(record, timeline, raw, standing, (max(0, at), len(text)), name)

    def of_match(self, record: Record, timeline: Timeline, at: int, text: str) -> Origin:
        """The origin of a number that the user's pattern captured, which may be no evaluation's result at all."""
        values = record.values
        words = words_of(record.line[max(0, at - _REACH) : at]).split()
        phase = next(filter(None, map(names.phase_of, reversed(words))), None)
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
