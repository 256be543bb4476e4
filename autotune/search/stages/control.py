"""The control run: the safest precision on the user's schedule. It tells which of the two is at fault."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.core.curve import are_identical
from autotune.core.recipe import AMP_LEVEL, Recipe
from autotune.search.observations import Grade
from autotune.search.state import State


def _safest_first(state: State) -> Iterator[Recipe]:
    space, start = state.space, state.start
    for level in reversed(space.levels):
        recipe = space.fully_pinned(start | {AMP_LEVEL: level} if AMP_LEVEL in start else start)
        if recipe != start:
            scaled = space.with_dynamic_scale(recipe)
            refused = any(run.grade is Grade.INVALID for run in state.runs.of(space.with_dynamic_scale(start)))
            for variant in [recipe] if refused else [scaled, recipe]:
                # A known pitfall would fail the control whatever the precision, so its cure is applied too.
                yield from (space.cured(variant), variant)


def changed_nothing(state: State, recipe: Recipe) -> bool:
    """Whether it failed with the very curve of the user's config, as it would if the trainer ignored the change."""
    pairs = (
        (a, b)
        for a in state.runs.of(recipe)
        for b in state.runs.of(state.start)
        if a.failed and a.grade is not Grade.BEHIND
    )
    return any(are_identical(a.outcome.curve, b.outcome.curve) for a, b in pairs)


def control(state: State) -> Recipe | None:
    """The safest recipe that the trainer can run; None if the space offers nothing safer than the user's config."""
    usable = [recipe for recipe in _safest_first(state) if state.assessment.may_run(recipe)]
    if usable and changed_nothing(state, usable[0]):
        own_level = (r for r in usable if r.get(AMP_LEVEL) == state.start.get(AMP_LEVEL))
        return next((r for r in own_level if not changed_nothing(state, r)), usable[0])
    return usable[0] if usable else None
