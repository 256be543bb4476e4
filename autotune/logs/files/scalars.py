"""Named series of numbers, as tables and trackers hold them, and which of them are the loss and the metrics."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autotune.core.errors import BadInputError
from autotune.core.events import Event, Length, Loss, LossScale, Metric, Origin, Restart, Reward, Standing, Unit
from autotune.logs.best import is_best_so_far
from autotune.logs.names import (
    EVALUATED,
    Role,
    choose_loss,
    is_adversarial,
    is_named,
    names_of,
    phase_of,
    raw_name,
    role_of,
)

_BESIDE_THE_LOSS: tuple[Role, ...] = ("reward", "scale", "norm", "lr")
_NAME_THEM = "To choose, name them in the target file: `reference.columns: {loss: NAME, metric: NAME}`"


def plain(name: str) -> str:
    """A name without its case, its punctuation, or the run's name that W&B puts before it."""
    return re.sub(r"[\W_]", "", _less_the_run(name).lower())


def _less_the_run(name: str) -> str:
    return name.rpartition(" - ")[2]


def find_name(wanted: str, names: Sequence[str]) -> str | None:
    alike = [name for name in names if plain(name) == plain(wanted)]
    return wanted if wanted in names else alike[0] if len(alike) == 1 else None


def require_name(path: Path, key: str, wanted: str, names: Sequence[str]) -> str:
    name = find_name(wanted, names)
    if name is None:
        raise BadInputError(f"{path}: has no {wanted!r} for reference.columns.{key}. It has {_listed(names)}")
    return name


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:40])) or "no numbers"


@dataclass(frozen=True)
class Row:
    step: int
    values: Mapping[str, float]
    time: float | None = None


@dataclass
class Scalars:
    format: str
    rows: list[Row] = field(default_factory=list)
    steps: int | None = None
    unit: Unit = "step"
    marks_evaluations: bool = False  # by their names, so that any other score is a training batch's

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.values))


class ScalarLog:
    prints_overflows = False

    def __init__(self, path: Path, scalars: Scalars, metric: str | None, columns: Mapping[str, str]) -> None:
        self.format, self.unit, self._scalars = scalars.format, scalars.unit, scalars
        names = scalars.names
        chosen = {key: require_name(path, key, columns[key], names) for key in ("loss", "metric") if key in columns}
        # W&B exports each series with its range.
        own = {name: _less_the_run(name) for name in names if not name.endswith(("__MIN", "__MAX"))}
        own = {name: short for name, short in own.items() if not is_best_so_far(f"{short} ")}
        training = {name: role_of(short) for name, short in own.items() if phase_of(short) in (None, "train")}
        scored = chosen.get("metric") or (metric and find_name(metric, names))
        losses = [name for name, role in training.items() if role == "loss" and (name != scored or "loss" in name)]
        self._losses = [losses[index] for index in choose_loss([own[name] for name in losses])[0]]
        self._losses = [chosen["loss"]] if "loss" in chosen else self._losses
        self._shows_progress = not any(map(is_adversarial, self._losses))
        self._by_role = {role: name for name, role in reversed(training.items())}
        self._metrics = {name: name for name in _results_among(own, scalars) if name not in self._losses}
        self._synonyms = dict.fromkeys(names_of(metric), metric or "")
        if scored:
            self._metrics.pop(metric or "", None)
            self._metrics[scored] = metric or scored
        if not self._losses and not self._metrics:
            raise BadInputError(
                f"{path}: cannot tell which is the loss or the metric among {_listed(names)}. {_NAME_THEM}"
            )
        is_a_guess = len(losses) > 1 and "loss" not in chosen
        self.notes = (f"Took `{' + '.join(self._losses)}` as the loss. {_NAME_THEM}",) * is_a_guess

    def __iter__(self) -> Iterator[Event]:
        if self._scalars.steps:
            yield Length(self._scalars.steps)
        followed = {*self._losses, *self._metrics}
        latest: dict[str, int] = {}
        for row in self._scalars.rows:
            names = followed & row.values.keys()
            if any(row.step < latest.get(name, row.step) for name in names):
                latest.clear()
                yield Restart(row.step)
            latest |= dict.fromkeys(names, row.step)
            yield from self._events_of(row)

    def _events_of(self, row: Row) -> Iterator[Event]:
        reward, scale, norm, lr = (row.values.get(self._by_role.get(role, "")) for role in _BESIDE_THE_LOSS)
        if reward is not None:
            yield Reward(row.step, reward)
        if self._losses and all(name in row.values for name in self._losses):
            yield Loss(
                row.step, sum(row.values[name] for name in self._losses), row.time, norm, lr, self._shows_progress
            )
        if scale is not None:
            yield LossScale(row.step, scale)
        for name, value in row.values.items():
            if name in self._metrics:
                own = self._metrics[name]
                is_average = raw_name(own) != own
                origin = Origin(
                    self._synonyms.get(raw_name(own), raw_name(own)),
                    (name, 0),
                    row.step + 1,
                    name,
                    len(name),
                    Standing.NAMED,
                    is_average,
                )
                yield Metric(row.step, own, value, row.time, origin)


def _results_among(names: Mapping[str, str], scalars: Scalars) -> Iterator[str]:
    """The names that hold an evaluation's results. Of `acc` and `val_acc`, only the second does."""
    evaluated = [short for short in names.values() if phase_of(short) in EVALUATED]
    for name, short in names.items():
        role = role_of(short)
        if short in evaluated:
            is_result = role in ("loss", "score", "reward", "unknown")
        else:
            is_unmarked = not (phase_of(short) or scalars.marks_evaluations)
            is_result = is_unmarked and (role == "score" or (role == "unknown" and "metric" in short.lower()))
            is_result &= not any(is_named(other, short) for other in evaluated)
        if is_result:
            yield name
