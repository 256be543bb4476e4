"""The kinds of knob that most repos share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from autotune.core.recipe import Recipe, Value
from autotune.stacks.resolved_args import ResolvedArgs, as_number

EMA = "ema"
OVERFLOW_MODE = "overflow_mode"
PRECISION_MODE = "precision_mode"
_MINDSPORE_VARIABLE = "MS_ASCEND_CHECK_OVERFLOW_MODE"

Name = str | Callable[[ResolvedArgs], str]  # a setting, or the way to tell which one a job uses
WhyNot = Callable[[ResolvedArgs], str | None]


def always_available(args: ResolvedArgs) -> str | None:
    return None


def needs_config(args: ResolvedArgs) -> str | None:
    return None if args.job.config else "it has no flag, so name the config as trial.config"


@dataclass(frozen=True)
class Knob:
    read: Callable[[ResolvedArgs], Value]
    write: Callable[[ResolvedArgs, Value, Recipe], None]  # the recipe, for settings that two knobs share
    why_not: WhyNot = always_available  # why this job cannot set it


def _setting(name: Name, args: ResolvedArgs) -> str:
    return name if isinstance(name, str) else name(args)


def number(name: Name, *, whole: bool = False, why_not: WhyNot = always_available) -> Knob:
    def write(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
        amount = as_number(value)
        args.set(_setting(name, args), round(amount) if whole and amount is not None else value)

    return Knob(lambda args: args.number(_setting(name, args)), write, why_not)


def word(name: str, *, why_not: WhyNot = always_available) -> Knob:
    return Knob(lambda args: args.text(name) or None, lambda args, v, _: args.set(name, v), why_not)


def switch(name: str, *, inverted: bool = False) -> Knob:
    return Knob(
        lambda args: args.is_on(name) != inverted,
        lambda args, value, _: args.set(name, bool(value) != inverted),
    )


def _write_mindspore_overflow_mode(args: ResolvedArgs, mode: Value, recipe: Recipe) -> None:
    if mode is not None:  # else the default holds, which depends on the chip
        args.env[_MINDSPORE_VARIABLE] = str(mode)


MINDSPORE_OVERFLOW_MODE = Knob(lambda args: args.job.env.get(_MINDSPORE_VARIABLE), _write_mindspore_overflow_mode)


def _write_torch_overflow_mode(args: ResolvedArgs, mode: Value, recipe: Recipe) -> None:
    saturates = mode == "SATURATION_MODE"
    args.env["INF_NAN_MODE_ENABLE"] = "0" if saturates else "1"
    if saturates:
        args.env["INF_NAN_MODE_FORCE_DISABLE"] = "1"  # torch_npu refuses the first without it


TORCH_OVERFLOW_MODE = Knob(
    lambda args: {"0": "SATURATION_MODE", "1": "INFNAN_MODE"}.get(args.job.env.get("INF_NAN_MODE_ENABLE", "")),
    _write_torch_overflow_mode,
)
