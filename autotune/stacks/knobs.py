"""The kinds of knob that most repos share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from autotune.stacks.settings import Settings, as_number
from autotune.values.recipe import Recipe, Value

EMA = "ema"
OVERFLOW_MODE = "overflow_mode"
PRECISION_MODE = "precision_mode"

Name = str | Callable[[Settings], str]  # a setting, or the way to tell which one a job uses
Obstacle = Callable[[Settings], str | None]


def no_obstacle(settings: Settings) -> str | None:
    return None


@dataclass(frozen=True)
class Knob:
    read: Callable[[Settings], Value]
    write: Callable[[Settings, Value, Recipe], None]  # the recipe, for settings that two knobs share
    obstacle: Obstacle = no_obstacle  # why this job cannot set it


def _setting(name: Name, settings: Settings) -> str:
    return name if isinstance(name, str) else name(settings)


def number(name: Name, *, whole: bool = False, obstacle: Obstacle = no_obstacle) -> Knob:
    def write(settings: Settings, value: Value, recipe: Recipe) -> None:
        amount = as_number(value)
        settings.set(_setting(name, settings), round(amount) if whole and amount is not None else value)

    return Knob(lambda settings: settings.number(_setting(name, settings)), write, obstacle)


def word(name: str, *, obstacle: Obstacle = no_obstacle) -> Knob:
    return Knob(lambda settings: settings.text(name) or None, lambda settings, v, _: settings.set(name, v), obstacle)


def switch(name: str, *, inverted: bool = False) -> Knob:
    return Knob(
        lambda settings: settings.is_on(name) != inverted,
        lambda settings, value, _: settings.set(name, bool(value) != inverted),
    )


def variable(name: str) -> Knob:
    """Unset unless the target sets it: the default depends on the chip."""

    def write(settings: Settings, value: Value, recipe: Recipe) -> None:
        if value is not None:
            settings.env[name] = str(value)

    return Knob(lambda settings: settings.job.env.get(name), write)


def names_in(value: Value) -> tuple[str, ...]:
    return tuple(map(str, value)) if isinstance(value, tuple) else ()


MINDSPORE_OVERFLOW_MODE = variable("MS_ASCEND_CHECK_OVERFLOW_MODE")
