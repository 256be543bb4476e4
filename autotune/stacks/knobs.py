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


def needs_config(settings: Settings) -> str | None:
    return None if settings.job.config else "it has no flag, so name the config as trial.config"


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


def _write_torch_overflow_mode(settings: Settings, mode: Value, recipe: Recipe) -> None:
    saturates = mode == "SATURATION_MODE"
    settings.env["INF_NAN_MODE_ENABLE"] = "0" if saturates else "1"
    if saturates:
        settings.env["INF_NAN_MODE_FORCE_DISABLE"] = "1"  # torch_npu refuses the first without it


TORCH_OVERFLOW_MODE = Knob(
    lambda settings: {"0": "SATURATION_MODE", "1": "INFNAN_MODE"}.get(settings.job.env.get("INF_NAN_MODE_ENABLE", "")),
    _write_torch_overflow_mode,
)
TORCH_PRECISION_MODE = "torch_npu takes it only from code, through set_option"
