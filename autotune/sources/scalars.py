"""Named series of numbers, as tables and trackers hold them, and which of them are the loss and the metrics."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autotune.values.errors import BadInputError
from autotune.values.events import Event, Length, Loss, Metric, Restart

_LOSS_NAMES = ("loss", "trainloss", "trainingloss", "losstrain", "lmloss", "trainlossstep", "totalloss", "lossloss")
_RESULT = re.compile(r"(?i)eval|val(?!ue)|test|acc|top.?\d|map|iou|f1|auc|psnr|ssim|ppl|bleu|score|metric|recall|prec")
_NOT_A_RESULT = re.compile(r"(?i)train|time|per_second|samples|tokens|__m(?:in|ax)$")


def plain(name: str) -> str:
    """A name without its case, its punctuation, or the run's name that W&B puts before it."""
    return re.sub(r"[\W_]", "", name.rpartition(" - ")[2].lower())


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
    has_steps: bool = True

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.values))


class ScalarSource:
    prints_overflows = False
    notes: tuple[str, ...] = ()

    def __init__(self, path: Path, scalars: Scalars, metric: str | None, columns: Mapping[str, str]) -> None:
        self.format, self.has_steps, self._scalars = scalars.format, scalars.has_steps, scalars
        names = scalars.names
        chosen = {key: require_name(path, key, columns[key], names) for key in ("loss", "metric") if key in columns}
        self._loss = chosen.get("loss") or next(filter(None, (find_name(name, names) for name in _LOSS_NAMES)), None)
        self._metrics = {name: name for name in names if _RESULT.search(name) and not _NOT_A_RESULT.search(name)}
        self._metrics.pop(self._loss or "", None)
        if scored := chosen.get("metric") or (metric and find_name(metric, names)):
            self._metrics.pop(metric or "", None)
            self._metrics[scored] = metric or scored
        if not self._loss and not self._metrics:
            raise BadInputError(
                f"{path}: cannot tell which is the loss or the metric among {_listed(names)}. "
                "Name them in the target file: `reference.columns: {loss: NAME, metric: NAME}`"
            )

    def __iter__(self) -> Iterator[Event]:
        if self._scalars.steps:
            yield Length(self._scalars.steps)
        latest: dict[str, int] = {}
        for row in self._scalars.rows:
            values = {name: value for name, value in row.values.items() if name == self._loss or name in self._metrics}
            if any(row.step < latest.get(name, row.step) for name in values):
                latest.clear()
                yield Restart(row.step)
            for name, value in values.items():
                latest[name] = row.step
                if name == self._loss:
                    yield Loss(row.step, value, row.time)
                if name in self._metrics:
                    yield Metric(row.step, self._metrics[name], value, row.time)
