"""A loss-scale policy, and the knobs that spell one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from autotune.core.recipe import DYNAMIC, LOSS_SCALE, LOSS_SCALE_START, LOSS_SCALE_WINDOW, Recipe, Value, show_value
from autotune.stacks.knob_types import Knob, WhyNot, always_available
from autotune.stacks.resolved_args import ResolvedArgs, as_number

NO_SCALE = "none"
USUAL_START = 65536  # a fixed scale is a poor start: from 1, it takes 16 windows to get here


@dataclass(frozen=True)
class Fixed:
    """A scale of 1 is no scaling."""

    scale: float

    def __str__(self) -> str:
        return "no loss scale" if self.scale == 1 else f"a fixed loss scale of {show_value(self.scale)}"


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
    fixed = 1 if scale == NO_SCALE else _tidy(scale)
    return None if fixed is None else Fixed(fixed)


def _tidy(value: object) -> int | float | None:
    """1024, not 1024.0: some repos parse the flag as an integer."""
    number = as_number(value)
    return int(number) if number is not None and number == int(number) else number


def scale_knobs(
    read: Callable[[ResolvedArgs], Policy | None],
    write: Callable[[ResolvedArgs, Policy], None],
    *,
    start: bool = True,
    window: bool = True,
    why_not: WhyNot = always_available,
) -> dict[str, Knob]:
    """`loss_scale`, and its start and window where the repo has them. Any of them writes the whole policy."""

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
