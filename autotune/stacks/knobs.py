"""The kinds of knob that most repos share, the loss scale among them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from autotune.core.recipe import AMP_LEVEL, DYNAMIC, LOSS_SCALE, LOSS_SCALE_START, LOSS_SCALE_WINDOW, Recipe, Value
from autotune.stacks.resolved_args import ResolvedArgs, as_number

EMA = "ema"
PRECISION_MODE = "precision_mode"
OPTIMIZER_LOSS_SCALE = "optimizer_loss_scale"  # what the optimizer divides by, after the train step has unscaled
USUAL_START = 65536  # A dynamic scale that starts at 1 takes 16 windows to get here.
O_LEVELS = ("O0", "O1", "O2", "O3")
HALF_TYPES = ("fp32", "bf16", "fp16")
_MINDSPORE_VARIABLE = "MS_ASCEND_CHECK_OVERFLOW_MODE"

Name = str | Callable[[ResolvedArgs], str]  # a setting, or the way to tell which one a job uses
WhyNot = Callable[[ResolvedArgs], str | None]


def needs_config(args: ResolvedArgs) -> str | None:
    return None if args.job.config else "it has no flag, so name the config as trial.config"


@dataclass(frozen=True)
class Knob:
    read: Callable[[ResolvedArgs], Value]
    write: Callable[[ResolvedArgs, Value, Recipe], None]  # the recipe, for settings that two knobs share
    why_not: WhyNot | None = None  # why this job cannot set it


def number(name: Name, *, whole: bool = False, why_not: WhyNot | None = None) -> Knob:
    def setting(args: ResolvedArgs) -> str:
        return name if isinstance(name, str) else name(args)

    def write(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
        amount = as_number(value)
        args.set(setting(args), round(amount) if whole and amount is not None else value)

    return Knob(lambda args: args.number(setting(args)), write, why_not)


def word(name: str, *, why_not: WhyNot | None = None) -> Knob:
    return Knob(lambda args: args.text(name) or None, lambda args, v, _: args.set(name, v), why_not)


def switch(name: str, *, inverted: bool = False) -> Knob:
    return Knob(
        lambda args: args.is_on(name) != inverted,
        lambda args, value, _: args.set(name, bool(value) != inverted),
    )


def _write_mindspore_overflow_mode(args: ResolvedArgs, mode: Value, recipe: Recipe) -> None:
    if mode is not None:  # Otherwise the chip's own default holds.
        args.env[_MINDSPORE_VARIABLE] = str(mode)


MINDSPORE_OVERFLOW_MODE = Knob(lambda args: args.job.env.get(_MINDSPORE_VARIABLE), _write_mindspore_overflow_mode)


def _write_torch_overflow_mode(args: ResolvedArgs, mode: Value, recipe: Recipe) -> None:
    saturates = mode == "SATURATION_MODE"
    args.env["INF_NAN_MODE_ENABLE"] = "0" if saturates else "1"
    if saturates:
        args.env["INF_NAN_MODE_FORCE_DISABLE"] = "1"  # torch_npu refuses saturation without this.


TORCH_OVERFLOW_MODE = Knob(
    lambda args: {"0": "SATURATION_MODE", "1": "INFNAN_MODE"}.get(args.job.env.get("INF_NAN_MODE_ENABLE", "")),
    _write_torch_overflow_mode,
)


@dataclass(frozen=True)
class Fixed:
    """A scale of 1 is no scaling."""

    scale: float

    def __str__(self) -> str:
        return "no loss scale" if self.scale == 1 else f"a fixed loss scale of {self.scale:.12g}"


@dataclass(frozen=True)
class Dynamic:
    """`None` leaves a field to the repo."""

    start: float | None = None
    window: float | None = None

    def __str__(self) -> str:
        return "a dynamic loss scale"


Policy = Fixed | Dynamic


def policy_of(recipe: Recipe) -> Policy | None:
    scale = recipe.get(LOSS_SCALE)
    if scale == DYNAMIC:
        return Dynamic(_tidy(recipe.get(LOSS_SCALE_START)), _tidy(recipe.get(LOSS_SCALE_WINDOW)))
    fixed = 1 if scale == "none" else _tidy(scale)
    return None if fixed is None else Fixed(fixed)


def _tidy(value: object) -> int | float | None:
    """A whole number becomes an integer, because some repos refuse 1024.0 as a flag."""
    number = as_number(value)
    return int(number) if number is not None and number == int(number) else number


def scale_knobs(
    read: Callable[[ResolvedArgs], Policy | None],
    write: Callable[[ResolvedArgs, Policy], None],
    *,
    start: bool = True,
    window: bool = True,
    why_not: WhyNot | None = None,
) -> dict[str, Knob]:
    """The knobs `loss_scale`, and its start and window where the repo has them. Each writes the whole policy."""

    def values(args: ResolvedArgs) -> dict[str, Value]:
        policy = read(args)
        if isinstance(policy, Dynamic):
            return {LOSS_SCALE: DYNAMIC, LOSS_SCALE_START: _tidy(policy.start), LOSS_SCALE_WINDOW: _tidy(policy.window)}
        return {LOSS_SCALE: _tidy(policy.scale) if policy else None}

    def write_policy(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
        if policy := policy_of(recipe):
            write(args, policy)

    def knob(name: str) -> Knob:
        return Knob(lambda args: values(args).get(name), write_policy, why_not)

    offered = {LOSS_SCALE: True, LOSS_SCALE_START: start, LOSS_SCALE_WINDOW: window}
    return {name: knob(name) for name, is_offered in offered.items() if is_offered}


def use_first_card(args: ResolvedArgs, name: str) -> None:
    """A trial's cards are numbered from 0, whichever they are."""
    if args.number(name):
        args.set(name, 0)


def read_half_switches(args: ResolvedArgs) -> str:
    return next(filter(args.is_on, ("fp16", "bf16")), "fp32")


def fp16_scale_rules(recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if recipe.get(AMP_LEVEL) != "fp16" and any(knob.startswith(LOSS_SCALE) for knob in changed):
        yield "only fp16 uses a loss scale here"
