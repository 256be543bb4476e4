"""An epoch or a step on a line of its own, which holds for the losses below it."""

from __future__ import annotations

from autotune.logs.layout import Values
from autotune.logs.names import EVALUATED, role_of, words_of
from autotune.logs.records import Record
from autotune.logs.steps import count_in

_STEP_NAMES = ("step", "iter", "iteration", "global step")


class Headings:
    def __init__(self) -> None:
        self._epoch: Values = {}
        self._step: Values = {}
        self._have_the_step: set[str | None] = set()  # each print statement takes it once
        self._in_validation = False

    def __bool__(self) -> bool:
        return bool(self._epoch or self._step)

    def note_epoch(self, record: Record, last_loss: Record | None) -> None:
        """Settings and checkpoints mention epochs too, so one counts if it is the next or says of how many."""
        name, values = record.layout.names["epoch"], record.values
        epoch, latest = count_in(values["epoch"]), count_in(self._epoch.get("epoch"))
        is_first = epoch in (0, 1) and (latest is None or " " not in name)
        is_next = latest is not None and epoch == latest + 1
        step, of = (count_in(last_loss and last_loss.values.get(key)) or 0 for key in ("step", "of"))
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

    def is_of_validation(self, record: Record) -> bool:
        self._in_validation &= not any(score.phase in EVALUATED for score in record.layout.scores)
        return self._in_validation

    def add_to(self, record: Record) -> None:
        values, series = record.values, record.layout.series
        if self._step and "step" not in values and series not in self._have_the_step:
            self._have_the_step.add(series)
            values |= self._step | values
        if "epoch" not in values:
            values |= self._epoch
