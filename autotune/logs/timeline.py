"""Records in, events out: gives each number its step and its time."""

from __future__ import annotations

import math
from collections import Counter

from autotune.core.events import (
    Epoch,
    Event,
    GaveUp,
    Length,
    Loss,
    LossScale,
    Metric,
    MissingLoss,
    Notice,
    Origin,
    Overflows,
    Restart,
    Reward,
    Topic,
    Unit,
)
from autotune.logs.layout import Values
from autotune.logs.records import Record
from autotune.logs.steps import Positions, ProgressBar, StepCounter, count_in, number_in, place_of

_LONGEST_LAG = 120  # seconds between two ranks' reports of one step


class Timeline:
    def __init__(self, events: list[Event]) -> None:
        self.events = events
        self.counter = StepCounter()
        self.positions = Positions(self.counter)
        self.length: int | None = None
        self.unit: Unit = "record"  # that an event's `step` counts
        self.has_loss = False
        self.ranks = self._repeats = 1  # the most lines that one step has had, and those of the latest
        self._bar = ProgressBar()
        self._bar_lags = False
        self._held: Record | None = None  # until the bar shows its step
        self._has_position = False
        self._records: Counter[str] = Counter()
        self._elapsed: float | None = None  # stands in for a time on the line
        self.latest: Record | None = None  # with a loss
        self._loss_step = 0  # its step
        self._late_norm: str | None = None
        self._printed_epoch: str | None = None

    def add_loss(self, record: Record) -> None:
        """Runs for nearly every line of a log, so it makes few calls."""
        layout, values, time, line = record
        if not self.has_loss and record is not self._held:
            self.release_held()
            if self._bar.hides_first_step and layout.format and layout.format.steps_from_bar and "step" not in values:
                self._held = record
                return
        loss, counter, before = number_in(values["loss"]), self.counter, self.counter.step
        if "step" not in values and self._is_printed_again(record, loss):
            self._late_norm = values.get("norm")
            return
        if "of" in values and self.is_of_another_loop(record):
            return
        if (onward := self.positions.advance(values, loss)) is None:
            self.move(record, loss)
        else:
            counter.move_to(onward, line)
        if layout.in_bar and "step" in values and self._is_drawn_again(values, has_moved=counter.step != before):
            return
        if not self._has_position:
            counter.step += 1
        elif onward is None and "." not in values.get("epoch", ""):
            is_repeat = self.latest and self.latest.layout is layout and place_of(self.latest) == place_of(record)
            self._repeats = self._repeats + 1 if is_repeat and not layout.in_bar and place_of(record) != (-1, -1) else 1
            self.ranks = max(self.ranks, self._repeats)
        else:
            self._repeats = 1
        if "reward" in values:
            self.add_reward(values)
        norm, lr = values.get("norm") or self._late_norm, values.get("lr")
        self.has_loss, self.latest, self._loss_step, self._late_norm = True, record, counter.step, None
        measures = None if norm is None else number_in(norm), None if lr is None else number_in(lr)
        self.events.append(Loss(counter.step, loss, time or self._elapsed, *measures, layout.loss_shows_progress))
        if "overflows" in values or "scale" in values:
            self.add_scaling(values, counter.step)

    def release_held(self) -> None:
        if self._held:
            self.add_loss(self._held)
            self._held = None

    def is_of_another_loop(self, record: Record) -> bool:
        values = record.values
        is_like_training = "loss" in values and "of" in values and "step" in values and not record.layout.format
        return is_like_training and self.positions.is_of_another_loop(values)

    def add_scaling(self, values: Values, step: int | None = None) -> None:
        if (count := count_in(values.get("overflows"))) is not None:
            self.events.append(Overflows(self._now("overflows") if step is None else step, count))
        if "scale" in values:
            self.events.append(LossScale(self._now("scale") if step is None else step, number_in(values["scale"])))

    def add_reward(self, values: Values) -> None:
        self.events.append(Reward(self.counter.step, number_in(values["reward"])))

    def add_notice(self, topic: Topic, line: str) -> None:
        if topic != "crash" or self.step is not None:
            self.events.append(Notice(self.step or 0, topic, line))

    def add_missing_loss(self) -> None:
        self.events.append(MissingLoss(self.counter.step))

    def add_metric(self, name: str, value: float, time: float | None, origin: Origin | None, step: int = 0) -> None:
        self.events.append(Metric(step or self._now(name), name, value, time or self._elapsed, origin))

    def _add_epoch(self, values: Values) -> None:
        self._printed_epoch = values["epoch"]
        epoch = count_in(self._printed_epoch)
        if epoch is not None and "." not in self._printed_epoch:
            epochs = count_in(values.get("epochs") or self.positions.stated.get("epochs"))
            self.events.append(Epoch(self.counter.step, epoch + 1 - self.positions.first_epoch, epochs))

    def give_up(self, kind: str, line: str) -> None:
        self.events.append(GaveUp(self._now("ending"), kind, line))

    def move(self, record: Record, loss: float | None = None) -> None:
        """Moves to the record's position, if it has one."""
        layout, values, time, line = record
        self.positions.note_first_epoch(layout, values)
        if "step" not in values and (
            "." in values.get("epoch", "") or (layout.format and layout.format.steps_from_bar)
        ):
            if loss is None:
                return
            epoch = number_in(values["epoch"]) if "epoch" in values else None
            step: int | None = self._bar.step_of_record(epoch)
            length = self._bar.total
            unit: Unit = "step" if length else "record"
        else:
            step, length = self.positions.locate(layout, values, loss)
            by_epoch: Unit = "record" if length == 0 else "epoch"
            unit = "step" if "step" in values or "per_epoch" in self.positions.stated else by_epoch
        if step is None:
            return
        self._has_position = True
        if values.get("epoch", self._printed_epoch) != self._printed_epoch:
            self._add_epoch(values)
        if self.unit != "step":
            self.unit = unit
        if length is not None and length != (self.length or 0):
            self.length = length
            self.events.append(Length(length))
        previous = self.latest and self.latest.time
        after_a_pause = bool(
            time and previous and time - previous > _LONGEST_LAG and loss is not None and "step" in values
        )
        if not after_a_pause and self.counter.finds_turns(step):
            self.add_notice("ranks-take-turns", line)
        if self.counter.move_to(step, line, after_a_pause=after_a_pause):
            self.positions.restart()
            self.events.append(Restart(step))

    def keep_time(self, values: Values) -> None:
        """Takes the time from a progress bar or an epoch's duration, which stand in for a clock."""
        if "lapse" in values:
            self._elapsed = (self._elapsed or 0.0) + number_in(values["lapse"]) / 1000
            return
        total, rate = count_in(values["steps"]) or 0, values.get("rate", "0" if "period" in values else "inf")
        drawing = count_in(values["bar"]) or 0, total, number_in(rate)
        self._bar.draw(*drawing)
        if self._held:
            self.release_held()
            self._bar.draw(*drawing)
        if self._bar.total in (None, total):
            minutes = number_in(values.get("hours", "0")) * 60 + number_in(values["minutes"])
            self._elapsed = minutes * 60 + number_in(values["seconds"])

    def _is_drawn_again(self, values: Values, *, has_moved: bool) -> bool:
        """Many bars are drawn twice in a step, at first with the loss of the step before."""
        if self.latest is None:
            return False
        is_new = values["loss"] != self.latest.values["loss"]
        self._bar_lags |= is_new and not has_moved
        is_second = not has_moved and values["step"] != values.get("of")  # a full bar is drawn once more to close it
        is_due = self.counter.step != self._loss_step and (is_second if self._bar_lags else has_moved)
        return not (is_new or is_due)

    def _is_printed_again(self, record: Record, loss: float) -> bool:
        """Whether a second callback is printing the latest loss, with other names beside it or other rounding."""
        previous = self.latest
        if previous is None or previous.layout.all_names == record.layout.all_names:
            return False
        earlier = number_in(previous.values["loss"])
        epoch, earlier_epoch = (number_in(each.values.get("epoch", "0")) for each in (record, previous))
        is_same_loss = math.isclose(loss, earlier, rel_tol=1e-3) or (math.isnan(loss) and math.isnan(earlier))
        return is_same_loss and math.isclose(epoch, earlier_epoch, abs_tol=0.005)

    @property
    def step(self) -> int | None:
        """The latest, or None in a log that has shown none."""
        return max(self.counter.step, self._bar.count) if self._has_position or self.has_loss else None

    def _now(self, series: str) -> int:
        """The latest step; in a log that has shown none, the record's number in its series."""
        self._records[series] += 1
        return self._records[series] if self.step is None else self.step
