"""The kinds of knob that most repos share, the loss scale among them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from autotune.core.recipe import DYNAMIC, LOSS_SCALE, LOSS_SCALE_START, LOSS_SCALE_WINDOW, Recipe, Value
from autotune.stacks.job import ResolvedArgs, as_number

EMA = "ema"
OPTIMIZER_SCALE = "optimizer_scale"  # what the optimizer divides by, after the train step has unscaled
USUAL_START = 65536  # A dynamic scale that starts at 1 takes 16 windows to get here.
OF_DYNAMIC_SCALE = (LOSS_SCALE_START, LOSS_SCALE_WINDOW)
O_LEVELS = ("O0", "O1", "O2", "O3")
HALF_TYPES = ("fp32", "bf16", "fp16")

Settings = Mapping[str, object]  # A value may be a function of the job's `ResolvedArgs`.
WhyNot = Callable[[ResolvedArgs], str | None]


@dataclass(frozen=True)
class Knob:
    read: Callable[[ResolvedArgs], Value]
    write: Callable[[ResolvedArgs, Value, Recipe], None]  # Knobs may share a setting, so this gets the recipe.
    why_not: WhyNot | None = None  # why a job cannot set it
    choices: tuple[str, ...] = ()  # the only values that the repo takes, if they are few


def number(name: str | Callable[[ResolvedArgs], str], *, whole: bool = False, why_not: WhyNot | None = None) -> Knob:
    """A number in one setting. `name` may be a function that tells which setting a job uses."""
    setting = (lambda args: name) if isinstance(name, str) else name

    def write(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
        amount = as_number(value)
        args.set(setting(args), round(amount) if whole and amount is not None else value)

    return Knob(lambda args: args.number(setting(args)), write, why_not)


def word(name: str, choices: tuple[str, ...] = (), *, why_not: WhyNot | None = None) -> Knob:
    return Knob(lambda args: args.text(name) or None, lambda args, text, _: args.set(name, text), why_not, choices)


def switch(name: str, *, inverted: bool = False) -> Knob:
    return Knob(lambda args: args.is_on(name) != inverted, lambda args, on, _: args.set(name, bool(on) != inverted))


def by_settings(read: Callable[[ResolvedArgs], Value], choices: Mapping[str, Settings]) -> Knob:
    """A knob whose values each stand for several settings."""
    return Knob(read, lambda args, value, _: args.update(choices.get(str(value), {})), choices=tuple(choices))


def _by_variables(modes: Mapping[Value, Mapping[str, str]]) -> Knob:
    """A knob whose values each set some variables, of which the first tells the value."""

    def read(args: ResolvedArgs) -> Value:
        return next((mode for mode, env in modes.items() if next(iter(env.items())) in args.env.items()), None)

    return Knob(read, lambda args, mode, _: args.env.update(modes.get(mode, {})))


_OVERFLOW_MODES = ("SATURATION_MODE", "INFNAN_MODE")
_SATURATES = {"INF_NAN_MODE_ENABLE": "0", "INF_NAN_MODE_FORCE_DISABLE": "1"}  # torch_npu refuses the first alone.
MINDSPORE_OVERFLOW_MODE = _by_variables({mode: {"MS_ASCEND_CHECK_OVERFLOW_MODE": mode} for mode in _OVERFLOW_MODES})
TORCH_OVERFLOW_MODE = _by_variables({"SATURATION_MODE": _SATURATES, "INFNAN_MODE": {"INF_NAN_MODE_ENABLE": "1"}})


def unless(why_not: WhyNot, knobs: Mapping[str, Knob]) -> dict[str, Knob]:
    """These knobs, none of which a job can set if `why_not` gives a reason."""
    return {name: replace(knob, why_not=why_not) for name, knob in knobs.items()}


def needs_config(args: ResolvedArgs) -> str | None:
    return None if args.job.config else "it has no flag, so name the config as trial.config"


@dataclass(frozen=True)
class Fixed:
    """A fixed loss scale. A scale of 1 is no scaling."""

    scale: float

    def __str__(self) -> str:
        return "no loss scale" if self.scale == 1 else f"a fixed loss scale of {self.scale:.12g}"


@dataclass(frozen=True)
class Dynamic:
    """A dynamic loss scale. A field that is `None` is left to the repo."""

    start: float | None = None
    window: float | None = None

    def __str__(self) -> str:
        return "a dynamic loss scale"


Policy = Fixed | Dynamic


def policy_of(recipe: Mapping[str, Value]) -> Policy | None:
    scale = recipe.get(LOSS_SCALE)
    if scale == DYNAMIC:
        return Dynamic(_tidy(recipe.get(LOSS_SCALE_START)), _tidy(recipe.get(LOSS_SCALE_WINDOW)))
    fixed = 1 if scale == "none" else _tidy(scale)
    return None if fixed is None else Fixed(fixed)


def _tidy(value: object) -> int | float | None:
    """Makes a whole number an integer, because some repos refuse 1024.0 as a flag."""
    number = as_number(value)
    return int(number) if number is not None and number == int(number) else number


def scale_knobs(
    read: Callable[[ResolvedArgs], Policy | None],
    write: Callable[[ResolvedArgs, Policy], None],
    parts: Collection[str] = OF_DYNAMIC_SCALE,
) -> dict[str, Knob]:
    """The knob `loss_scale`, and those `parts` of a dynamic scale that the repo has. Each writes the whole policy."""

    def read_knob(name: str, args: ResolvedArgs) -> Value:
        if isinstance(policy := read(args), Dynamic):
            return DYNAMIC if name == LOSS_SCALE else _tidy(policy.start if name == LOSS_SCALE_START else policy.window)
        return _tidy(policy.scale) if policy and name == LOSS_SCALE else None

    def write_policy(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
        if policy := policy_of(recipe):
            write(args, policy)

    return {name: Knob(partial(read_knob, name), write_policy) for name in (LOSS_SCALE, *parts)}


@dataclass(frozen=True)
class ScaleSettings:
    """A loss scale that a repo keeps as a kind and a number. The number is also where a dynamic scale starts."""

    kind: str
    value: str
    window: str | None = None
    fixed_kind: str = "static"

    def read(self, args: ResolvedArgs) -> Policy | None:
        kind, scale = args.text(self.kind).lower(), args.number(self.value)
        if kind == DYNAMIC:
            return Dynamic(scale, args.number(self.window) if self.window else None)
        return Fixed(1) if kind == "none" or not args.text(self.value) else None if scale is None else Fixed(scale)

    def write(self, args: ResolvedArgs, policy: Policy) -> None:
        args.set(self.kind, self.fixed_kind if isinstance(policy, Fixed) else DYNAMIC)
        args.set(self.value, policy.scale if isinstance(policy, Fixed) else policy.start or USUAL_START)
        if self.window and isinstance(policy, Dynamic) and policy.window:
            args.set(self.window, policy.window)

    def knobs(self) -> dict[str, Knob]:
        return scale_knobs(self.read, self.write, OF_DYNAMIC_SCALE if self.window else [LOSS_SCALE_START])
