"""Before the search gives up: every recipe that is left, an Optuna sampler's choices, and more seeds."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations, product
from statistics import fmean

from autotune.core.decisions import Explore
from autotune.core.recipe import AMP_LEVEL, FP32_OPS, FULL_PRECISION, Recipe, Value, number
from autotune.core.space import Choices, Dimension, Range, Space, Subset
from autotune.core.trial import Plan, Purpose
from autotune.search.confirmation import FEWEST_RUNS, not_ruled_out
from autotune.search.observations import NEAR, Grade
from autotune.search.plans import can_change_seed, new_trials, trial
from autotune.search.space import SCALING, SPEED
from autotune.search.stages.coordinate_search import is_better, penalty
from autotune.search.stages.remedies import scale_is_settled
from autotune.search.state import State

_MOST_LISTED = 2000  # recipes
_NEARBY = 10.0  # times the best LR, either way
_TRIALS_PER_UNFAMILIAR_KNOB = 3
_DRAWS = 200


def _every_value(dimension: Dimension, own: Value) -> Sequence[Value] | None:
    if isinstance(dimension, Choices):
        return dimension.choices
    if isinstance(dimension, Subset):
        names = dimension.subset_of
        parts = (part for size in range(len(names) + 1) for part in combinations(names, size))
        return [dimension.added_to(own, part) for part in parts] if 2 ** len(names) <= _MOST_LISTED else None
    if dimension.integer and dimension.high - dimension.low <= _MOST_LISTED:
        return range(math.ceil(dimension.low), math.floor(dimension.high) + 1)
    return None


def _every_recipe(state: State, base: Recipe, space: Space) -> list[Recipe] | None:
    """`base` with every mix of the space's values, or None if those are too many to list."""
    lists = []
    for knob, dimension in space.items():
        if (values := _every_value(dimension, state.start.get(knob))) is None:
            return None
        lists.append(dict.fromkeys([state.start.get(knob), *values]))
    if math.prod(map(len, lists)) > _MOST_LISTED:
        return None
    return [base | dict(zip(space, values, strict=True)) for values in product(*lists)]


def untried_recipes(state: State) -> list[Recipe] | None:
    """Every recipe that has no result yet, or None if the space is too large to list."""
    start = state.start
    if (recipes := _every_recipe(state, start, state.space.dimensions)) is None:
        return None
    # A pin changes nothing in full precision.
    distinct = (r for r in recipes if r.get(AMP_LEVEL) not in FULL_PRECISION or r.get(FP32_OPS) == start.get(FP32_OPS))
    return list(filter(state.is_open, distinct))


def _exhaustive(state: State, centre: Recipe) -> Iterator[Plan]:
    """Knobs that do nothing alone may cure together. The recipes most like the best so far come first."""
    recipes = untried_recipes(state) or []
    if len(recipes) <= state.budget.trials + len(state.runs.running):
        recipes.sort(key=lambda recipe: (len(recipe.changes_from(centre)), state.space.size(recipe)))
        why = "the space is small enough to try every recipe"
        yield from new_trials(state, Purpose.EXPLORE, ((recipe, why) for recipe in recipes), short=False)


def _draw(dimension: Dimension, own: Value, dice: random.Random) -> Value:
    if isinstance(dimension, Choices):
        return dice.choice((*dimension.choices, own))
    if isinstance(dimension, Subset):
        return dimension.added_to(own, (name for name in dimension.subset_of if dice.random() < 0.5))
    low, high = dimension.low, dimension.high
    x = math.exp(dice.uniform(math.log(low), math.log(high))) if dimension.log else dice.uniform(low, high)
    return round(x) if dimension.integer else min(high, max(low, float(f"{x:.3g}")))


def explore(state: State, base: Recipe, space: Space, why: str) -> Iterator[Plan | Explore]:
    """The plan holds one untried recipe to fall back on, which also shows that the space is not used up."""
    yield from state.runs.running_for(Purpose.EXPLORE)
    dice = random.Random(f"{state.problem.seed} {len(state.history)}")
    drawn = (base | {knob: _draw(d, state.start.get(knob), dice) for knob, d in space.items()} for _ in range(_DRAWS))
    for recipe in chain(drawn, _every_recipe(state, base, space) or ()):
        if state.is_open(recipe) and not state.runs.is_running(recipe):
            yield Explore(trial(state, recipe, Purpose.EXPLORE, why), space, state.may_run)
            return


def _near(state: State, centre: Recipe) -> dict[str, Dimension]:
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


def _patience(state: State, centre: Recipe) -> int:
    """The sampler's trials left before it is time to say `not-recovered`. A clear improvement renews them.

    The schedule has been bracketed by now, so it gets few. Knobs that we know nothing of may matter only together.
    """
    allowed = len(_near(state, centre)) - 1 + _TRIALS_PER_UNFAMILIAR_KNOB * len(state.space.unfamiliar)
    least, used = math.inf, 0
    for recipe, runs in state.runs.by_recipe.items():
        used += runs[0].plan.purpose is Purpose.EXPLORE
        if is_better(value := penalty(state.runs, recipe), least):
            least, used = value, 0
    return max(1, allowed) * (3 if least < NEAR else 1) - used - len(state.runs.running_for(Purpose.EXPLORE))


def _repeat(state: State, recipe: Recipe, why: str) -> Plan:
    return replace(trial(state, recipe, Purpose.REMEDY, why), stop_if_behind=False)


def _repeat_closest(state: State, recipe: Recipe) -> Iterator[Plan]:
    """On the same seed, only a run that was cut off or only just missed can end otherwise."""
    runs = state.runs.of(recipe)
    if len(runs) != 1 or not runs[0].failed or runs[0].plan.from_checkpoint or not state.may_run(recipe):
        return
    if recipe == state.start and runs[0].grade is Grade.BROKE:  # No other seed can clear it.
        return
    if can_change_seed(state.problem) or runs[0].grade is Grade.BEHIND or runs[0].shortfall < NEAR:
        told = runs[0].describe(state.problem.reference)
        yield _repeat(state, recipe, f"a second opinion on the closest recipe, which {told}")


def near_misses(state: State) -> list[Recipe]:
    """The recipes whose full runs fell short by no more than luck with seeds can explain, the closest first."""
    if state.problem.same_seed:
        return []
    shortfalls = {
        recipe: [run.shortfall for run in runs if run.is_full_run]
        for recipe, runs in state.runs.by_recipe.items()
        if state.space.offers(recipe) and state.space.allows(recipe)
        if any(run.is_full_run for run in runs) and not any(run.grade in (Grade.BROKE, Grade.INVALID) for run in runs)
    }
    return sorted(not_ruled_out(state.problem.reference, shortfalls), key=lambda recipe: fmean(shortfalls[recipe]))


def last_repeats(state: State) -> Iterator[Plan]:
    """A crash, a stop by the probe and a near miss rule nothing out until they have been repeated."""
    yield from (t.plan for t in state.runs.crashed_once.values() if state.is_open(t.plan.recipe))
    for recipe, runs in state.runs.by_recipe.items():
        if all(run.was_stopped_by_probe for run in runs) and state.may_run(recipe):
            yield _repeat(state, recipe, "a full run, since only the probe's reading speaks against it")
    recipes, most = near_misses(state), state.problem.full_confirming_runs + FEWEST_RUNS
    if can_change_seed(state.problem) and all(len(state.runs.of(recipe)) < most for recipe in recipes):
        for recipe in filter(state.may_run, recipes):
            yield _repeat(state, recipe, "another seed, since it missed by less than seeds may differ")


def rounds(state: State, centre: Recipe) -> Iterator[Iterable[Plan | Explore]]:
    yield _repeat_closest(state, centre)
    yield _exhaustive(state, centre)
    if _patience(state, centre) > 0:
        yield explore(state, centre, _near(state, centre), "the sampler's choice near the best recipe so far")
    yield state.runs.running_for(Purpose.EXPLORE)
    yield last_repeats(state)
