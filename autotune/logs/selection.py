"""Chooses, by how they behave, which lines hold the training loss and which numbers are an evaluation's."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from autotune.core.curve import MOST_POINTS
from autotune.logs.layout import Layout, Score
from autotune.logs.names import EVALUATED, WHOLE_LOSS, Phase, is_named, main_metric, raw_name, role_of
from autotune.logs.records import Record
from autotune.logs.steps import count_in, number_in, place_of

MOST_METRICS = 500  # names in one log
_SETTLED = 3  # lines of one series, after which another is taken for a summary or a second print of it
_MOST_SERIES = 50


class LossSelector:
    """Follows one print statement. Settings, summaries, evaluations and second callbacks mention a loss too."""

    def __init__(self, expected: str | None) -> None:
        self.followed: Layout | None = None
        self._series: str | None = None
        self._count = 0  # of the followed lines
        self._expected = expected
        self._waiting: dict[str | None, deque[Record]] = {}
        self._beside: set[str | None] = set()  # series that came between two followed lines

    @property
    def is_settled(self) -> bool:
        return self._count >= _SETTLED

    @property
    def unread(self) -> Record | None:
        """The latest line of a series that began after the followed one's last line, and may be another stage's."""
        later = (lines for series, lines in self._waiting.items() if series not in self._beside and self.followed)
        return next((lines[-1] for lines in later if len({place_of(line) for line in lines}) == _SETTLED), None)

    def select(self, record: Record, latest: Record | None) -> tuple[list[Record], bool]:
        """This record and any that waited for it, if its series is the one to follow.

        Also whether they put another loss in place of the `latest` one, while the run's count goes on.
        """
        layout, followed = record.layout, self.followed
        if followed and layout.series == self._series:
            self._count += 1
            self._beside.update(self._waiting if len(self._beside) < _MOST_SERIES else ())
            self._waiting.clear()
            if layout.format is not followed.format and self._rank(layout) > self._rank(followed):
                self.followed = layout
            return [record], False
        is_vouched_for = layout.names.get("loss", "").lower() != "total" and layout.slots.keys() & {"step", "epoch"}
        if record.values["loss"].isdecimal() and not (layout.format or is_vouched_for):
            return [], False  # a setting, a count, or a traceback's code
        if len(self._waiting) == _MOST_SERIES:
            self._waiting.clear()
        waiting = self._waiting.setdefault(layout.series, deque(maxlen=_SETTLED))
        waiting.append(record)
        if latest and self._is_next_stage(waiting, latest):
            return self._follow(waiting), place_of(waiting[0]) > place_of(latest)
        is_training = _has_position(record) or _is_repeated(waiting)
        return self._follow(waiting) if is_training and self._takes_over(layout, len(waiting)) else [], False

    def close(self) -> list[Record]:
        """Falls back on the wanted metric from training lines, or on the scores of a log with no loss."""
        waiting = self._waiting.values()
        lone = [each for each in waiting if each[0].layout.loss_rank == WHOLE_LOSS or place_of(each[0]) != (-1, -1)]
        return self._follow(lone[0]) if lone and not self.followed else []

    def _follow(self, records: deque[Record]) -> list[Record]:
        self.followed, self._count = records[-1].layout, len(records)
        self._series = self.followed.series
        self._waiting.clear()
        return list(records)

    def _is_next_stage(self, records: deque[Record], latest: Record) -> bool:
        """The followed lines have ceased, and new ones count on from them, or count epochs anew."""
        new, old = records[0].layout, latest.layout
        if not self.is_settled or new.format or old.format or new.series in self._beside:
            return False
        (epoch, step), places = place_of(latest), {place_of(record) for record in records}
        if len(places) < _SETTLED or new.names.get("step") != old.names.get("step"):
            return False
        return all(place[0] not in (epoch, -1) or (place[0] == epoch and place[1] > step) for place in places)

    def _takes_over(self, layout: Layout, lines: int) -> bool:
        """`lines` are those of its series since the last one that was followed."""
        if self.followed is None:
            return True
        new, old = self._rank(layout), self._rank(self.followed)
        if new > old:
            return new[:2] > old[:2] or not self.is_settled or lines == _SETTLED
        return new == old and self._count == 1 and lines == _SETTLED

    def _rank(self, layout: Layout) -> tuple[bool, bool, bool, int, bool]:
        known = layout.format
        has_steps = "step" in layout.slots or bool(known and known.steps_from_bar)
        is_expected = bool(known and known.name == self._expected)
        return (
            is_expected and has_steps,
            bool(known) and has_steps,
            has_steps,
            layout.loss_rank,
            "epoch" in layout.slots,
        )


def _has_position(record: Record) -> bool:
    """A heading's position does not vouch for one part of a loss: the whole may be on a later line."""
    layout = record.layout
    known = record.values if layout.loss_rank == WHOLE_LOSS or layout.loss_parts else layout.slots
    return bool(layout.format) or "step" in known or "epoch" in known


def _is_repeated(records: deque[Record]) -> bool:
    """Whether a loss with no position has come often enough. The weights of its parts recur too, but never change."""
    values = {number_in(record.values["loss"]) for record in records}
    return len(records) > 1 if records[0].layout.loss_rank == WHOLE_LOSS else len(values) == _SETTLED


class MetricSelector:
    """Passes on the results of whole evaluations, and no setting, running mean or training batch's accuracy."""

    def __init__(self, wanted: str | None) -> None:
        self._printed_name: str | None = None  # of the wanted metric
        self.took_batches = False
        self.has_plain_lines = False  # training lines with no score, so that one with a score is an evaluation's
        self._wanted = wanted
        self._phases: dict[str, Phase | None] = {}
        self._of_batches: set[str] = set()
        self._in_bar: dict[str, str] = {}
        self._doubtful: deque[tuple[int, Score, float]] = deque(maxlen=MOST_POINTS)

    @property
    def main_name(self) -> str | None:
        """The printed name of the wanted metric, or with none wanted of the one that stands for the run."""
        return self._printed_name if self._wanted else main_metric(list(self._phases))

    def select(self, record: Record, trainer: Layout | None, step: int, length: int | None) -> list[tuple[str, Score]]:
        layout, values = record.layout, record.values
        if "done" in values and values["done"] != values["batches"] and count_in(values["batches"]) != length:
            return []  # an evaluation that is under way
        is_known = bool(layout.format or (trainer and trainer.format))
        has_company = len(layout.all_names) > 1 and (trainer or any(score.is_known for score in layout.scores))
        results = []
        for score in layout.scores:
            text = values[score.key]
            if layout.in_bar:  # which shows its latest result until there is another
                if self._in_bar.get(score.name) == text:
                    continue
                self._in_bar[score.name] = text
            is_error_rate = score.phase in EVALUATED and role_of(score.name) == "score"
            if not score.is_known and not (_is_measured(text, layout) and (is_known or has_company or is_error_rate)):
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
            if layout.series and len(self._of_batches) < MOST_METRICS:
                self._of_batches.add(score.name)
            return self.has_plain_lines and bool(layout.series) and not (layout.format or layout.in_bar)
        if layout.series and score.name in self._of_batches:
            return False  # their mean
        if layout.series and not layout.format and "epoch" not in record.values:
            return False  # beside the loss of a batch that has no number
        if layout.format:
            return not (layout.format.steps_from_bar and layout.series)
        if is_named(raw_name(score.name), self._wanted) or is_named(score.name, self._wanted):
            return True
        if trainer and trainer.format:
            return "epoch" in layout.slots
        return bool(trainer or layout.rule) or "epoch" in layout.slots or "step" in layout.slots

    def _name(self, score: Score, *, is_known: bool) -> str:
        """The printed name, unless two phases print the same name or it is the wanted one in other letters."""
        name = score.name
        if not is_known and self._phases.get(name, score.phase) != score.phase and score.phase in EVALUATED:
            name = f"{score.phase} {name}"
        if len(self._phases) < MOST_METRICS:
            self._phases.setdefault(name, score.phase)
        if self._wanted and not is_known and self._printed_name in (None, name) and is_named(name, self._wanted):
            self._printed_name, name = name, self._wanted
            self._phases.setdefault(name, score.phase)
        return name


def _is_measured(text: str, layout: Layout) -> bool:
    """Whether a number under an unknown name may be a score. A whole number is a count or a setting."""
    return bool(layout.format) or not text.replace(",", "").rstrip(".").isdecimal()
