"""Records in, events out: gives each number its step and its time."""

from __future__ import annotations

import math
from collections import Counter

from autotune.core.events import Epoch, Event, Length, Loss, LossScale, Notice, Overflows, Restart, Reward, Unit
from autotune.logs.fields import count_in, number_in
from autotune.logs.layout import Values
from autotune.logs.records import Record
from autotune.logs.steps import Positions, ProgressBar, StepCounter

_LONGEST_LAG = 120  # seconds between two ranks' reports of one step


class Timeline:
    def __init__(self, events: list[Event]) -> None:
        self.events = events
        self.counter = StepCounter()
        self.positions = Positions(self.counter)
        self.length: int | None = None
        self.unit: Unit = "record"  # what an event's `step` counts
        self.latest: Record | None = None  # the latest with a training loss
        self.elapsed: float | None = None  # It stands in for a time on the line.
        self.ranks = self._repeats = 1  # the most lines that one step has had, and those of the latest
        self._bar = ProgressBar()
        self._bar_lags = self._has_position = False
        self._held: Record | None = None  # the first record, until the bar shows its step
        self._records: Counter[str] = Counter()
        self._loss_step = 0
        self._late_norm: float | None = None  # from a second print of the previous loss
        self._printed_epoch: str | None = None

    @property
    def step(self) -> int | None:
        """The latest step, or None in a log that has shown none."""
        return max(self.counter.step, self._bar.count) if self._has_position or self.latest else None

    def now(self, series: str) -> int:
        """The latest step; in a log that has shown none, the record's number in its series."""
        self._records[series] += 1
        return self._records[series] if self.step is None else self.step

    def add_loss(self, record: Record) -> None:
        """This runs for nearly every line of a log, so it makes few calls."""
        layout, values, latest = record.layout, record.values, self.latest
        if not latest and record is not self._held:
            self.release_held()
            if self._bar.hides_first_step and layout.format.steps_from_bar and "step" not in values:
                self._held = record
                return
            latest = self.latest
        loss, counter, before = number_in(values["loss"]), self.counter, self.counter.step
        if "step" not in values and latest and _is_printed_again(record, latest):
            self._late_norm = number_in(values["norm"]) if "norm" in values else None
            return
        onward = self.positions.advance(values, loss) if "step" in values else None
        if onward is not None:
            counter.move_to(onward, record.line)
        elif "of" in values and self.positions.is_of_another_loop(layout, values):
            return
        else:
            self.move(record, loss)
        if layout.in_bar and "step" in values and latest and self._is_drawn_again(values, latest, before):
            return
        if not self._has_position:
            counter.step += 1
        elif onward is None and latest and latest.layout is layout and "." not in values.get("epoch", ""):
            self._repeats = self._repeats + 1 if latest.place == record.place != (-1, -1) and not layout.in_bar else 1
            self.ranks = max(self.ranks, self._repeats)
        else:
            self._repeats = 1
        if "reward" in values:
            self.events.append(Reward(counter.step, number_in(values["reward"])))
        norm = number_in(values["norm"]) if "norm" in values else self._late_norm
        lr = number_in(values["lr"]) if "lr" in values else None
        self.latest, self._loss_step, self._late_norm = record, counter.step, None
        self.events.append(Loss(counter.step, loss, record.time or self.elapsed, norm, lr, layout.loss_shows_progress))
        if "overflows" in values or "scale" in values:
            self.add_scaling(values, counter.step)

    def release_held(self) -> None:
        if self._held:
            self.add_loss(self._held)
            self._held = None

    def add_scaling(self, values: Values, step: int | None = None) -> None:
        if (count := count_in(values.get("overflows"))) is not None:
            self.events.append(Overflows(self.now("overflows") if step is None else step, count))
        if "scale" in values:
            self.events.append(LossScale(self.now("scale") if step is None else step, number_in(values["scale"])))

    def move(self, record: Record, loss: float | None = None) -> None:
        """Moves to the record's position, if it has one."""
        layout, values, positions = record.layout, record.values, self.positions
        epoch = values.get("epoch", "")
        if not layout.format.counts_from or (epoch and not epoch.strip("0.")):
            positions.first_epoch = 0
        if "step" not in values and ("." in epoch or layout.format.steps_from_bar):
            step = None if loss is None else self._bar.step_of_record(number_in(epoch or "nan"))
            length = self._bar.total
            unit: Unit = "step" if length else "record"
        else:
            step, length = positions.locate(layout, values, loss)
            unit = (
                "step" if "step" in values or "per_epoch" in positions.stated else "record" if length == 0 else "epoch"
            )
        if step is None:
            return
        self._has_position, self.unit = True, "step" if self.unit == "step" else unit
        if epoch and epoch != self._printed_epoch:
            self._printed_epoch = epoch
            if "." not in epoch and (number := count_in(epoch)) is not None:
                epochs = count_in(values.get("epochs") or positions.stated.get("epochs"))
                self.events.append(Epoch(self.counter.step, number + 1 - positions.first_epoch, epochs))
        if length is not None and length != (self.length or 0):
            self.length = length
            self.events.append(Length(length))
        pause = record.time - self.latest.time if record.time and self.latest and self.latest.time else 0
        after_a_pause = pause > _LONGEST_LAG and loss is not None and "step" in values
        if not after_a_pause and self.counter.finds_turns(step):
            self.events.append(Notice(self.step or 0, "ranks-take-turns", record.line))
        if self.counter.move_to(step, record.line, after_a_pause=after_a_pause):
            positions.restart()
            self.events.append(Restart(step))

    def keep_time(self, values: Values) -> None:
        """Takes the time from a progress bar or an epoch's duration, which stand in for a clock."""
        if "lapse" in values:
            self.elapsed = (self.elapsed or 0.0) + number_in(values["lapse"]) / 1000
            return
        total, rate = count_in(values["steps"]) or 0, values.get("rate", "0" if "period" in values else "inf")
        drawing = count_in(values["bar"]) or 0, total, number_in(rate)
        self._bar.draw(*drawing)
        if self._held:
            self.release_held()
            self._bar.draw(*drawing)
        if self._bar.total in (None, total):
            minutes = number_in(values.get("hours", "0")) * 60 + number_in(values["minutes"])
            self.elapsed = minutes * 60 + number_in(values["seconds"])

    def _is_drawn_again(self, values: Values, latest: Record, step_before: int) -> bool:
        """Many bars are drawn twice in a step, at first with the loss of the step before."""
        is_new, has_moved = values["loss"] != latest.values["loss"], self.counter.step != step_before
        self._bar_lags |= is_new and not has_moved
        is_second = not has_moved and values["step"] != values.get("of")  # A full bar is drawn once more to close it.
        is_due = self.counter.step != self._loss_step and (is_second if self._bar_lags else has_moved)
        return not (is_new or is_due)


def _is_printed_again(record: Record, previous: Record) -> bool:
    """Whether a second callback is printing the latest loss, with other names beside it or other rounding."""
    if previous.layout.all_names == record.layout.all_names:
        return False
    loss, earlier = (number_in(each.values["loss"]) for each in (record, previous))
    epoch, earlier_epoch = (number_in(each.values.get("epoch", "0")) for each in (record, previous))
    is_same_loss = math.isclose(loss, earlier, rel_tol=1e-3) or (math.isnan(loss) and math.isnan(earlier))
    return is_same_loss and math.isclose(epoch, earlier_epoch, abs_tol=0.005)
