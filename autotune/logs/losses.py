"""Chooses the lines that hold the training loss, among settings, summaries, evaluations and range tests."""

from __future__ import annotations

import re
from collections import deque

from autotune.logs.fields import count_in, number_in
from autotune.logs.layout import Layout, Values
from autotune.logs.names import EVALUATED, WHOLE_LOSS, role_of, words_of
from autotune.logs.records import Record

_SETTLED = 3  # lines of one series, after which another is taken for a summary or a second print of it
_MOST_SERIES = 50
_NOWHERE = (-1, -1)
_STEP_NAMES = ("step", "iter", "iteration", "global step")
_RANGE_TEST = re.compile(r"(?i)\b(?:lr|learning.rate)[ _-]?(?:find|range.test)|finding.{0,20}\b(?:lr|learning.rate)\b")
_LONGEST_RANGE_TEST = 1000  # reports


class LossSelector:
    """Follows the print statement of the training loss, which is that of the `expected` format if there is one."""

    def __init__(self, expected: str | None) -> None:
        self.followed: Layout | None = None
        self._count = 0  # of the followed lines
        self._expected = expected
        self._waiting: dict[str | None, deque[Record]] = {}  # the lines of other series since the last followed one
        self._beside: set[str | None] = set()  # the series that came between two followed lines

    @property
    def unread(self) -> Record | None:
        """The latest line of a series that began after the followed one's last line, and may be another stage's."""
        later = (lines for series, lines in self._waiting.items() if series not in self._beside and self.followed)
        return next((lines[-1] for lines in later if len({line.place for line in lines}) == _SETTLED), None)

    def select(self, record: Record, latest: Record | None) -> tuple[list[Record], bool]:
        """This record and any that waited for it, if its series is the one to follow.

        The flag says that they put another loss in place of the `latest` one, while the run's count goes on.
        """
        layout, followed = record.layout, self.followed
        if followed and (layout is followed or layout.series == followed.series):
            self._count += 1
            if self._waiting:
                self._beside.update(self._waiting if len(self._beside) < _MOST_SERIES else ())
                self._waiting.clear()
            if layout.format is not followed.format and self._rank(layout) > self._rank(followed):
                self.followed = layout
            return [record], False
        is_vouched_for = layout.names.get("loss", "").lower() != "total" and layout.slots.keys() & {"step", "epoch"}
        if record.values["loss"].isdecimal() and not is_vouched_for:
            return [], False  # The number is a setting, a count, or in a traceback's code.
        if len(self._waiting) == _MOST_SERIES:
            self._waiting.clear()
        waiting = self._waiting.setdefault(layout.series, deque(maxlen=_SETTLED))
        waiting.append(record)
        if latest and self._is_next_stage(waiting, latest):
            return self._follow(waiting), waiting[0].place > latest.place
        return self._follow(waiting) if _is_training(waiting) and self._takes_over(layout, len(waiting)) else [], False

    def close(self) -> list[Record]:
        """If no series was followed, the first that has a whole loss or a position is taken after all."""
        series = self._waiting.values()
        lone = [lines for lines in series if lines[0].layout.loss_rank == WHOLE_LOSS or lines[0].place != _NOWHERE]
        return self._follow(lone[0]) if lone and not self.followed else []

    def _follow(self, records: deque[Record]) -> list[Record]:
        self.followed, self._count = records[-1].layout, len(records)
        self._waiting.clear()
        return list(records)

    def _is_next_stage(self, records: deque[Record], latest: Record) -> bool:
        """Whether the followed lines have ceased, and new ones count on from them, or count epochs anew."""
        new, old = records[0].layout, latest.layout
        if self._count < _SETTLED or new.format.is_known or old.format.is_known or new.series in self._beside:
            return False
        (epoch, step), places = latest.place, {record.place for record in records}
        if len(places) < _SETTLED or new.names.get("step") != old.names.get("step"):
            return False
        return all(place[0] not in (epoch, -1) or (place[0] == epoch and place[1] > step) for place in places)

    def _takes_over(self, layout: Layout, lines: int) -> bool:
        """Whether to follow this series, of which so many lines have come since the last followed one."""
        if self.followed is None:
            return True
        new, old = self._rank(layout), self._rank(self.followed)
        if new > old:
            return new[:2] > old[:2] or self._count < _SETTLED or lines == _SETTLED
        return new == old and self._count == 1 and lines == _SETTLED

    def _rank(self, layout: Layout) -> tuple[int, ...]:
        format, has_steps = layout.format, "step" in layout.slots or layout.format.steps_from_bar
        by_format = has_steps and format.name == self._expected, has_steps and format.is_known
        return *by_format, has_steps, layout.loss_rank, "epoch" in layout.slots


def _is_training(records: deque[Record]) -> bool:
    """Whether a series has a position, or else has come often enough to be no setting."""
    layout, is_whole = records[-1].layout, records[-1].layout.loss_rank == WHOLE_LOSS
    # A heading's position does not vouch for one part of a loss: the whole may be on a later line.
    known = records[-1].values if is_whole or layout.loss_parts else layout.slots
    if layout.format.is_known or "step" in known or "epoch" in known:
        return True
    # The weights of a loss's parts recur too, but never change.
    return len(records) > 1 if is_whole else len({number_in(record.values["loss"]) for record in records}) == _SETTLED


class Headings:
    """Remembers an epoch or a step on a line of its own, which holds for the losses below it."""

    def __init__(self) -> None:
        self._epoch: Values = {}
        self._step: Values = {}
        self._have_the_step: set[str | None] = set()  # Each print statement takes it once.
        self._in_validation = False

    def note_epoch(self, record: Record, last_loss: Record | None) -> None:
        """Settings and checkpoints mention epochs too, so one counts if it is the next or says of how many."""
        name, values = record.layout.names["epoch"], record.values
        epoch, latest = count_in(values["epoch"]), count_in(self._epoch.get("epoch"))
        is_first = epoch in (0, 1) and (latest is None or " " not in name)
        is_next = latest is not None and epoch == latest + 1
        step, of = (count_in(last_loss.values.get(key) if last_loss else None) or 0 for key in ("step", "of"))
        # Some releases of Keras print `Epoch 1/9` again above each validation bar, just before an epoch's last line.
        self._in_validation = epoch == 1 and latest is not None and "epochs" in values and 0.9 * of <= step < of
        if not (self._in_validation or name.lower().endswith("s")) and ("epochs" in values or is_first or is_next):
            self._epoch = {key: values[key] for key in ("epoch", "epochs") if key in values}

    def note_step(self, record: Record) -> None:
        """Remembers a step that begins its line, unless that line is an evaluation's."""
        layout = record.layout
        names = [name for name in layout.all_names if not name.lower().endswith(("pid", "rank"))]
        leads = any(role_of(name) in ("step", "epoch") for name in names[:1])
        if leads and words_of(layout.names.get("step", "")) in _STEP_NAMES and not layout.scores:
            self._step = {key: record.values[key] for key in ("step", "of", "epoch") if key in record.values}
            self._have_the_step.clear()

    def apply_to(self, record: Record) -> bool:
        """Gives a loss the position that it lacks. False if it is in a validation's progress bar."""
        values, layout = record.values, record.layout
        if self._in_validation and not any(score.phase in EVALUATED for score in layout.scores):
            return False
        self._in_validation = False
        if self._step and "step" not in values and layout.series not in self._have_the_step:
            self._have_the_step.add(layout.series)
            values |= self._step | values
        if "epoch" not in values:
            values |= self._epoch
        return True


class RangeTest:
    """Leaves out a range test of the learning rate, which raises it until the loss explodes and then starts training.

    A log's first losses are held back while their rate grows by a constant factor, or their lines name such a test.
    A warm-up can grow like that too. It is let through, a little late, once training carries on from it.
    """

    def __init__(self) -> None:
        self.may_be_running = True
        self.was_found = False
        self._rates: list[float] = []
        self._latest: Record | None = None
        self.held: list[Record] = []

    def filter(self, record: Record) -> list[Record]:
        """The records that are now known not to be a test's."""
        if "loss" not in record.values:
            return [*self.release(), record] if self.held and record.layout.scores else [record]
        latest, rates, rate = self._latest, self._rates, number_in(record.values.get("lr", "nan"))
        self._latest, is_named = record, bool(_RANGE_TEST.search(record.line[:200]))
        if latest and self.held and not is_named:
            is_other = record.layout.series != latest.layout.series or _RANGE_TEST.search(latest.line[:200])
            if is_other or record.place < latest.place or rate < rates[-1] / 3:
                self.was_found, self.held = True, []
                return [*self.release(), record]
        if not (latest and record.place == latest.place != _NOWHERE):  # Otherwise it is another rank's.
            rates.append(rate)
        if len(self.held) == _LONGEST_RANGE_TEST or not (is_named or _grows_by_a_factor(rates)):
            return [*self.release(), record]
        if is_named or len(rates) > 2:
            self.held.append(record)
            return []
        return [record]

    def release(self) -> list[Record]:
        held, self.held, self.may_be_running = self.held, [], False
        return held


def _grows_by_a_factor(rates: list[float]) -> bool:
    """Whether the rates so far lie nearer to a geometric series than to a straight line."""
    if len(rates) < 2 or not 0 < rates[-2] < rates[-1]:
        return len(rates) < 2 and rates[0] > 0
    half = (len(rates) - 1) // 2
    first, middle, last = rates[-1 - 2 * half], rates[-1 - half], rates[-1]
    return not half or abs(last - middle * middle / first) < abs(last - 2 * middle + first)
