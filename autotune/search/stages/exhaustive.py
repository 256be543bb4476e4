"""Every recipe that is left, when the budget holds them all: knobs that do nothing singly may cure together."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, product

from autotune.core.recipe import AMP_LEVEL, FP32_OPS, FULL_PRECISION, Recipe, Value
from autotune.core.space import Choices, Dimension, Subset
from autotune.core.trial import Plan, Purpose
from autotune.search.short_runs import new_trials
from autotune.search.state import State

_MOST_LISTED = 2000  # recipes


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


def untried_recipes(state: State) -> list[Recipe] | None:
    """None if the space is too large to list."""
    start, lists = state.start, {}
    for knob, dimension in state.space.dimensions.items():
        if (values := _every_value(dimension, start.get(knob))) is None:
            return None
        lists[knob] = list(dict.fromkeys([start.get(knob), *values]))
    if math.prod(map(len, lists.values())) > _MOST_LISTED:
        return None
    recipes = (start | dict(zip(lists, values, strict=True)) for values in product(*lists.values()))
    # A pin changes nothing in full precision.
    distinct = (r for r in recipes if r.get(AMP_LEVEL) not in FULL_PRECISION or r.get(FP32_OPS) == start.get(FP32_OPS))
    return list(filter(state.assessment.is_open, distinct))


def exhaustive(state: State, centre: Recipe) -> Iterator[Plan]:
    """Those most like the best recipe so far come first."""
    recipes = untried_recipes(state) or []
    if len(recipes) <= state.budget.trials + len(state.runs.running):
        recipes.sort(key=lambda recipe: (len(recipe.changes_from(centre)), state.space.size(recipe)))
        why = "the space is small enough to try every recipe"
        yield from new_trials(state, Purpose.EXPLORE, ((recipe, why) for recipe in recipes), short=False)
