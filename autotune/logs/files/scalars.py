"""Named series of numbers, as tables and trackers hold them, and which of them are the loss and the metrics."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from autotune.core.errors import BadInputError
from autotune.core.events import Event, Length, Loss, LossScale, Metric, Origin, Restart, Reward, Standing, Unit
from autotune.logs import names
from autotune.logs.files.text import Log
from autotune.logs.names import phase_of, role_of

_NAME_THEM = "To choose, name them in the target file: `reference.columns: {loss: NAME, metric: NAME}`"


class Row(NamedTuple):
    step: int
    values: dict[str, float]
    time: float | None = None


@dataclass(frozen=True)
class Scalars:
    format: str
    rows: list[Row]
    steps: int | None = None
    unit: Unit = "step"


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


def scalar_log(path: Path, scalars: Scalars, metric: str | None, columns: Mapping[str, str]) -> Log:
    """Chooses the loss and the metrics by their names, unless `columns` names them."""
    found = list(dict.fromkeys(name for row in scalars.rows for name in row.values))
    chosen = {key: require_name(path, key, columns[key], found) for key in ("loss", "metric") if key in columns}
    # W&B exports each series with its range, and with the run's name before it.
    own = {name: name.rpartition(" - ")[2] for name in found if not name.endswith(("__MIN", "__MAX"))}
    own = {name: short for name, short in own.items() if not names.is_best_so_far(f"{short} ")}
    training = {name: role_of(short) for name, short in own.items() if phase_of(short) in (None, "train")}
    scored = chosen.get("metric") or (metric and find_name(metric, found))
    losses = [name for name, role in training.items() if role == "loss" and (name != scored or "loss" in name)]
    likeliest = [losses[index] for index in names.choose_loss([own[name] for name in losses])[0]]
    parts = [chosen["loss"]] if "loss" in chosen else likeliest
    metrics = {name: name for name in _results_among(own, scalars.format) if name not in parts}
    if scored:
        metrics.pop(metric or "", None)
        metrics[scored] = metric or scored
    if not parts and not metrics:
        raise BadInputError(f"{path}: cannot tell which is the loss or the metric among {_listed(found)}. {_NAME_THEM}")

    def events() -> Generator[Event, None, None]:
        by_role: dict[str, str] = {role: name for name, role in reversed(training.items())}
        shows_progress, synonyms = not any(map(names.is_adversarial, parts)), names.names_of(metric)
        latest: dict[str, int] = {}
        if scalars.steps:
            yield Length(scalars.steps)
        for step, values, time in scalars.rows:
            followed = values.keys() & {*parts, *metrics}
            if any(step < latest.get(name, step) for name in followed):
                latest.clear()
                yield Restart(step)
            latest |= dict.fromkeys(followed, step)
            reward, scale, norm, lr = (values.get(by_role.get(role, "")) for role in ("reward", "scale", "norm", "lr"))
            if reward is not None:
                yield Reward(step, reward)
            if parts and all(name in values for name in parts):
                yield Loss(step, sum(values[name] for name in parts), time, norm, lr, shows_progress)
            if scale is not None:
                yield LossScale(step, scale)
            for name in filter(metrics.__contains__, values):
                raw = names.raw_name(metrics[name])
                measure = synonyms[0] if raw in synonyms else raw
                origin = Origin(measure, (name, 0), step + 1, name, len(name), Standing.NAMED, raw != metrics[name])
                yield Metric(step, metrics[name], values[name], time, origin)

    is_a_guess = len(losses) > 1 and "loss" not in chosen
    notes = (f"Took `{' + '.join(parts)}` as the loss. {_NAME_THEM}",) if is_a_guess else ()
    return Log(events(), scalars.format, scalars.unit, notes)


def _results_among(own: Mapping[str, str], format: str) -> Iterator[str]:
    """The names that hold an evaluation's results. Of `acc` and `val_acc`, only the second does."""
    evaluated = [short for short in own.values() if phase_of(short) in names.EVALUATED]
    for name, short in own.items():
        role = role_of(short)
        is_score = role == "score" or (role == "unknown" and "metric" in short.lower())
        # Hugging Face marks every evaluation's result by its name, so its other scores are a training batch's.
        is_unmarked = not phase_of(short) and format != "huggingface"
        is_lone_score = is_unmarked and is_score and not any(names.is_named(other, short) for other in evaluated)
        if is_lone_score or (short in evaluated and role in ("loss", "score", "reward", "unknown")):
            yield name
