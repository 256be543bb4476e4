"""Turns the positions that a log prints into steps counted from the start of the run."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping

from autotune.logs.fields import count_in
from autotune.logs.layout import Layout, Values
from autotune.logs.lines import rank_in

_RANK_LAG = 3  # records by which one rank's output may trail another's, where the lines do not name their rank
_EPOCH_ROUNDING = 0.005  # Hugging Face prints two decimals.
_MOST_EPOCHS = 10_000


class StepCounter:
    """Follows the run's step, and tells a restart from a slower rank."""

    def __init__(self) -> None:
        self.step = 0  # of the latest record
        self.gap = 0  # between the latest two
        self.highest = 0
        self._front: deque[int] = deque(maxlen=_RANK_LAG)  # the highest steps so far
        self._front_line = ""
        self._abandoned: int | None = None  # the highest step before the latest restart
        self._ranks_take_turns = False

    def finds_turns(self, step: int) -> bool:
        """Ranks that flush their buffers in turn go back to just after where they had stopped. True the first time."""
        abandoned = self._abandoned
        if self._ranks_take_turns or abandoned is None or not abandoned < step <= abandoned + self.gap:
            return False
        self._ranks_take_turns = step < self._front[0]
        return self._ranks_take_turns

    def move_to(self, step: int, line: str, *, after_a_pause: bool = False) -> bool:
        """Moves to a record's step, and says whether the job has started again."""
        self.step, front = step, self._front
        restarted = False
        if front and step > self.highest:
            self.gap = step - self.highest
        elif front:
            restarted = after_a_pause or (step < self.highest and not self._trails(step, line))
            if not restarted:
                return False
            self._abandoned = None if after_a_pause else self.highest
            front.clear()
        self.highest, self._front_line = step, line
        front.append(step)
        return restarted

    def _trails(self, step: int, line: str) -> bool:
        rank, leader = rank_in(line), rank_in(self._front_line)
        if rank and leader:
            return rank != leader
        return self._ranks_take_turns or step >= self._front[0]


class Positions:
    """Turns a record's epoch and step into the run's step and length. A length of 0 withdraws an earlier one."""

    def __init__(self, counter: StepCounter) -> None:
        self.stated: Mapping[str, str] = {}  # lengths from the log's header
        self._counter = counter
        self.first_epoch = 1
        self._offsets: dict[int, int] = {}  # by epoch, the steps before it
        self._offset = self._epoch = self._within = self._per_epoch = 0  # of the latest record
        self._frame: tuple[str | None, str | None] | None = None  # its epoch and length, as printed
        self._shift = 0  # from its printed step to the run's
        self._extra = 0  # records beyond one an epoch, in a log with no steps
        self._records_in_epoch = 0
        self._first: tuple[int, float] | None = None
        self._last_loss = math.nan

    def advance(self, values: Values, loss: float) -> int | None:
        """The run's step, if this is a later step of the same epoch. Nearly every line is, and `locate` is slow."""
        printed = values["step"]
        if not (printed.isdecimal() and len(printed) < 16 and (values.get("epoch"), values.get("of")) == self._frame):
            return None
        step = int(printed)
        if step + self._shift <= self._counter.highest:
            return None
        self._within, self._last_loss = step, loss
        self._records_in_epoch += 1
        return step + self._shift

    def locate(self, layout: Layout, values: Values, loss: float | None) -> tuple[int | None, int | None]:
        step, length = self._locate(layout, values, loss)
        if step is not None and loss is not None and (printed := count_in(values.get("step"))) is not None:
            self._frame, self._shift = (values.get("epoch"), values.get("of")), step - printed
        return step, length

    def _locate(self, layout: Layout, values: Values, loss: float | None) -> tuple[int | None, int | None]:
        step, epoch, out_of = count_in(values.get("step")), count_in(values.get("epoch")), count_in(values.get("of"))
        format, stated = layout.format, self.stated
        if step is not None and (layout.step_is_global or format.steps_from_bar or (format.is_known and epoch is None)):
            return step, out_of or count_in(values.get("steps") or stated.get("steps"))
        epochs = count_in(values.get("epochs") or stated.get("epochs"))
        per_epoch = out_of or count_in(stated.get("per_epoch"))
        if step is None:
            return (None, None) if epoch is None else self._by_epoch(layout, epoch, epochs, per_epoch or 1, loss)
        if format.is_known and per_epoch and epoch is not None:
            step += (epoch - self.first_epoch) * per_epoch + 1 - format.counts_from
            return step, epochs and epochs * per_epoch
        if epoch is None or "." in values["epoch"]:
            return self._without_epoch(layout, step, out_of, count_in(values.get("steps")), loss)
        if not self._offsets:
            self._offsets[epoch] = self._steps_before(layout, epoch, epochs, step, per_epoch or 0)
        step = self._across_epochs(epoch, step, per_epoch or 0, is_regular=loss is not None)
        runs_on = not self._offset and epoch > self.first_epoch
        length = out_of if runs_on else (per_epoch or 0) * (epochs or 0)
        return step, count_in(values.get("steps")) or length

    def _steps_before(self, layout: Layout, epoch: int, epochs: int | None, step: int, out_of: int) -> int:
        """Where a log begins after its first epoch, `step 440/1000` counts the run's steps unless that cannot be."""
        earlier = max(0, epoch - self.first_epoch)
        fits = not epochs or (earlier - 1) * out_of <= step * epochs <= (earlier + 2) * out_of
        return 0 if layout.step_is_of_the_run and fits else earlier * out_of

    def is_of_another_loop(self, layout: Layout, values: Values) -> bool:
        """An evaluation may print as training does, but with its own number of batches."""
        is_like_training = not layout.format.is_known and values.keys() >= {"loss", "step", "of"}
        is_same_epoch = is_like_training and self._per_epoch and count_in(values.get("epoch")) == self._epoch
        return bool(is_same_epoch) and count_in(values["of"]) != self._per_epoch

    def restart(self) -> None:
        self._offsets = {epoch: offset for epoch, offset in self._offsets.items() if epoch <= self._epoch}

    def _by_epoch(
        self, layout: Layout, epoch: int, epochs: int | None, per_epoch: int, loss: float | None
    ) -> tuple[int, int | None]:
        if loss is not None and not layout.format.is_known:
            is_another = self._records_in_epoch and epoch == self._epoch and loss != self._last_loss
            self._extra = 0 if epoch < self._epoch else self._extra + bool(is_another)
            self._epoch, self._last_loss, self._records_in_epoch = epoch, loss, 1
        step = (epoch - self.first_epoch + 1) * per_epoch + self._extra
        return step, 0 if self._extra else epochs and epochs * per_epoch

    def _without_epoch(
        self, layout: Layout, step: int, out_of: int | None, steps: int | None, loss: float | None
    ) -> tuple[int, int | None]:
        """Steps that start again with the loss carrying on are a new epoch."""
        epoch = self._epoch
        if loss is not None:
            first_step, first_loss = self._first = self._first or (step, loss)
            if step < self._within and step <= first_step + self._counter.gap and self._records_in_epoch > 1:
                carries_on = not math.isfinite(loss) or abs(loss - self._last_loss) <= abs(loss - first_loss)
                ended = self._within + self._counter.gap >= out_of if out_of else self._records_in_epoch > 2
                if ended and (out_of or step <= first_step):
                    epoch = epoch + 1 if carries_on or (not layout.step_is_of_the_run and out_of) else 0
                self._records_in_epoch = 0 if epoch != self._epoch else self._records_in_epoch
            self._records_in_epoch += step != self._within
            self._last_loss = loss
        step = self._across_epochs(epoch, step, out_of or 0, is_regular=True)
        return step, steps or (0 if self._offset else out_of if layout.step_is_of_the_run else None)

    def _across_epochs(self, epoch: int, step: int, per_epoch: int, *, is_regular: bool) -> int:
        """The run's step, in a log that does not say whether its steps start again with each epoch.

        An epoch's last steps may go unprinted, so a regular record is taken to come at the usual interval.
        """
        if epoch not in self._offsets:
            if not self._offsets or epoch < self._epoch or not (step <= self._within or self._offset):
                offset = 0
            elif self._per_epoch >= max(1, self._within):
                offset = self._offset + (epoch - self._epoch) * self._per_epoch
            else:
                offset = self._counter.highest + max(step, self._counter.gap if is_regular else 0, 1) - step
            if len(self._offsets) == _MOST_EPOCHS:
                del self._offsets[next(iter(self._offsets))]
            self._offsets[epoch] = offset
        self._offset, self._epoch, self._within, self._per_epoch = self._offsets[epoch], epoch, step, per_epoch
        return self._offset + step


class ProgressBar:
    """Hugging Face's records have no step, but follow a tqdm bar that has. An evaluation draws a bar of its own."""

    def __init__(self) -> None:
        self.total: int | None = None
        self._count = self._drawn_total = 0
        self._skips = False  # tqdm draws ten times a second at most.
        self._redraw_is_due = False
        self._true_step = self._interval = 0  # of the previous record
        self._step, self._epoch = 0, 0.0

    def draw(self, count: int, total: int, rate: float) -> None:
        self._count, self._drawn_total = count, total
        self._skips = rate > 10
        if self._redraw_is_due:  # The bar is drawn again after each record, with that record's step.
            self._interval, self._true_step = max(0, count - self._true_step), count
            self._redraw_is_due = False

    @property
    def count(self) -> int:
        """Steps trained so far, or 0 if the bar last drawn may be another."""
        return self._count if self._drawn_total == self.total else 0

    @property
    def hides_first_step(self) -> bool:
        """Whether the bar skips steps, so that only the drawing after the first record tells that record's step."""
        return self._skips and not self._step

    def step_of_record(self, epoch: float) -> int:
        """The step of a record that has just been printed. Its epoch is NaN if it has none."""
        if self._drawn_total >= self._step:
            self.total = self._drawn_total or None
        if 0 <= epoch < self._epoch:  # The job has started again.
            self._step = max(1, self.count or round(self._step * epoch / self._epoch))
            self._true_step, self._interval = self._step, 0
        else:
            self._step = max(self._step + 1, self.count, self._foreseen(epoch) if self._skips else 0)
        self._epoch, self._redraw_is_due = epoch if math.isfinite(epoch) else self._epoch, True
        return self._step

    def _foreseen(self, epoch: float) -> int:
        """A resumed run's first interval seems to reach back to step 0, so the epoch bounds it."""
        step: float = min(self._true_step + self._interval, self.total or 0)
        if self._interval == self._true_step and epoch > 0 and self._epoch > _EPOCH_ROUNDING:
            step = min(step, self._true_step * (epoch + _EPOCH_ROUNDING) / (self._epoch - _EPOCH_ROUNDING))
        return round(max(0, step))
