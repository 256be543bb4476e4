"""Hand the choice to an Optuna sampler: near what is known, or over the whole space if the user asked for that."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from autotune.core.decisions import Explore
from autotune.core.recipe import Recipe, Value, number
from autotune.core.space import Choices, Dimension, Range, Space, Subset
from autotune.core.trial import Plan, Purpose
from autotune.search.curve_checks import overflow_share
from autotune.search.observations import NEAR
from autotune.search.short_runs import trial
from autotune.search.space import SCALING, SPEED
from autotune.search.stages.coordinate_search import is_better, penalty
from autotune.search.stages.remedies import overflowed
from autotune.search.state import State

_NEARBY = 10.0  # times the best LR, either way
_TRIALS_PER_UNFAMILIAR_KNOB = 3
_LISTABLE, _DRAWS = 2000, 200


def _draw(dimension: Dimension, own: Value, dice: random.Random) -> Value:
    if isinstance(dimension, Choices):
        return dice.choice((*dimension.choices, own))
    if isinstance(dimension, Subset):
        return dimension.added_to(own, (name for name in dimension.subset_of if dice.random() < 0.5))
    low, high = dimension.low, dimension.high
    x = math.exp(dice.uniform(math.log(low), math.log(high))) if dimension.log else dice.uniform(low, high)
    return round(x) if dimension.integer else min(high, max(low, float(f"{x:.3g}")))


def _untried(state: State, base: Recipe, space: Space) -> Recipe | None:
    """One recipe to fall back on, which also shows that the space is not used up."""
    start, dice = state.start, random.Random(f"{state.problem.seed} {len(state.history)}")
    lists = [(*d.choices, start.get(knob)) for knob, d in space.items() if isinstance(d, Choices)]

    def recipes() -> Iterator[Recipe]:
        for _ in range(_DRAWS):
            yield base | {knob: _draw(dimension, start.get(knob), dice) for knob, dimension in space.items()}
        if len(lists) == len(space) and math.prod(map(len, lists)) <= _LISTABLE:
            yield from (base | dict(zip(space, values, strict=True)) for values in product(*lists))

    return next((r for r in recipes() if state.assessment.is_open(r) and not state.runs.is_running(r)), None)


def explore(state: State, base: Recipe, space: Space, why: str) -> Iterator[Plan | Explore]:
    yield from (t.plan for t in state.runs.running if t.plan.purpose is Purpose.EXPLORE)
    if (recipe := _untried(state, base, space)) is None:
        return
    plan = trial(state, recipe, Purpose.EXPLORE, why)
    if plan.from_checkpoint and state.runs.checkpoint_misleads:
        plan = replace(plan, from_checkpoint=False, until=None)
    yield Explore(plan, space)


def scale_is_settled(state: State, centre: Recipe) -> bool:
    """Whether a dynamic scale is known to have run without trouble."""
    runs = state.runs.of(centre)
    counted = any(overflow_share(run.outcome.curve) is not None for run in runs)
    return centre == state.space.with_dynamic_scale(centre) and counted and not any(map(overflowed, runs))


def near(state: State, centre: Recipe) -> dict[str, Dimension]:
    """The knobs that may still matter at the centre's precision."""
    fixed = (*SPEED, *(SCALING if scale_is_settled(state, centre) else ()))
    space = {knob: dimension for knob, dimension in state.space.dimensions.items() if knob not in fixed}
    lr, span = number(centre.get(state.space.lr)), space.get(state.space.lr)
    if lr and any(run.is_full_run for run in state.runs.of(centre)):
        low, high = lr / _NEARBY, lr * _NEARBY
        if isinstance(span, Range) and max(low, span.low) < min(high, span.high):
            space[state.space.lr] = replace(span, low=max(low, span.low), high=min(high, span.high))
        elif isinstance(span, Choices):
            space[state.space.lr] = Choices(tuple(v for v in span.choices if low <= (number(v) or lr) <= high))
    return space


def patience(state: State, centre: Recipe) -> int:
    """The sampler's trials left before it is time to say `not-recovered`. A clear improvement renews them.

    The schedule has been bracketed by now, so it gets few. Knobs that we know nothing of may matter only together.
    """
    space = near(state, centre)
    allowed = len(space) - 1
    allowed += _TRIALS_PER_UNFAMILIAR_KNOB * len(state.space.unfamiliar)
    least, used = math.inf, 0
    for recipe, runs in state.runs.by_recipe.items():
        used += runs[0].plan.purpose is Purpose.EXPLORE
        if is_better(value := penalty(state.runs, recipe), least):
            least, used = value, 0
    running = sum(t.plan.purpose is Purpose.EXPLORE for t in state.runs.running)
    return max(1, allowed) * (3 if least < NEAR else 1) - used - running
