"""The kinds of knob that most repos share, the loss scale among them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from autotune.core.recipe import AMP_LEVEL, DYNAMIC, LOSS_SCALE, LOSS_SCALE_START, LOSS_SCALE_WINDOW, Recipe, Value
from autotune.stacks.resolved_args import ResolvedArgs, as_number

EMA = "ema"
PRECISION_MODE = "precision_mode"
OPTIMIZER_SCALE = "optimizer_scale"  # what the optimizer divides by, after the train step has unscaled
USUAL_START = 65536  # A dynamic scale that starts at 1 takes 16 windows to get here.
_OVERFLOW_MODES = ("SATURATION_MODE", "INFNAN_MODE")
OF_DYNAMIC_SCALE = (LOSS_SCALE_START, LOSS_SCALE_WINDOW)
START_ONLY = (LOSS_SCALE_START,)  # for a repo that fixes the window
O_LEVELS = ("O0", "O1", "O2", "O3")
HALF_TYPES = ("fp32", "bf16", "fp16")

Name = str | Callable[[ResolvedArgs], str]  # a setting, or the way to tell which one a job uses
WhyNot = Callable[[ResolvedArgs], str | None]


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
    return Knob(lambda args: args.is_on(name) != inverted, lambda args, on, _: args.set(name, bool(on) != inverted))


def by_variables(modes: Mapping[Value, Mapping[str, str]]) -> Knob:
    """A knob whose values each set some variables. The first variable tells the value."""

    def read(args: ResolvedArgs) -> Value:
        return next((mode for mode, env in modes.items() if next(iter(env.items())) in args.job.env.items()), None)

    return Knob(read, lambda args, mode, _: args.env.update(modes.get(mode, {})))


MINDSPORE_OVERFLOW_MODE = by_variables({mode: {"MS_ASCEND_CHECK_OVERFLOW_MODE": mode} for mode in _OVERFLOW_MODES})
_SATURATES = {"INF_NAN_MODE_ENABLE": "0", "INF_NAN_MODE_FORCE_DISABLE": "1"}  # torch_npu refuses the first alone.
TORCH_OVERFLOW_MODE = by_variables({"SATURATION_MODE": _SATURATES, "INFNAN_MODE": {"INF_NAN_MODE_ENABLE": "1"}})


def needs(name: str) -> WhyNot:
    return lambda args: None if args.has(name) else f"the config has no {name}"


def needs_config(args: ResolvedArgs) -> str | None:
    return None if args.job.config else "it has no flag, so name the config as trial.config"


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
    parts: Collection[str] = OF_DYNAMIC_SCALE,
    why_not: WhyNot | None = None,
) -> dict[str, Knob]:
    """The knob `loss_scale`, and those `parts` of a dynamic scale that the repo has. Each writes the whole policy."""

    def read_knob(name: str, args: ResolvedArgs) -> Value:
        if isinstance(policy := read(args), Dynamic):
            return DYNAMIC if name == LOSS_SCALE else _tidy(policy.start if name == LOSS_SCALE_START else policy.window)
        return _tidy(policy.scale) if policy and name == LOSS_SCALE else None

    def write_policy(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
        if policy := policy_of(recipe):
            write(args, policy)

    return {name: Knob(partial(read_knob, name), write_policy, why_not) for name in (LOSS_SCALE, *parts)}


def scale_rules(recipe: Recipe, changed: Mapping[str, Value]) -> Iterator[str]:
    policy = policy_of(recipe)
    if LOSS_SCALE in changed and not (isinstance(policy, Dynamic) or (policy and policy.scale >= 1)):
        yield f"a loss scale is a number that is not below 1, `dynamic` or `none`, and not {recipe[LOSS_SCALE]}"
    for knob in (knob for knob in OF_DYNAMIC_SCALE if changed.get(knob) is not None):
        if not isinstance(policy, Dynamic):
            yield f"{knob} does nothing unless the loss scale is dynamic"
        if (as_number(changed[knob]) or 0) < 1:
            yield f"{knob} must be a number, 1 or more"


def fp16_scale_rules(recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if recipe.get(AMP_LEVEL) != "fp16" and any(knob.startswith(LOSS_SCALE) for knob in changed):
        yield "only fp16 uses a loss scale here"
