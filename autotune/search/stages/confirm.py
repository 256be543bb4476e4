"""Confirmation: runs of the frozen recipe, on seeds that played no part in choosing it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from autotune.core.recipe import Recipe
from autotune.core.trial import Plan, Purpose
from autotune.search.confirmation import Confirmation
from autotune.search.plans import is_probed, other_seeds
from autotune.search.state import State, Status


def _lengths(state: State, recipe: Recipe, begun: list[Plan]) -> list[int | None]:
    """Where each confirming run that has yet to begin is to end. None stands for a full run."""
    seen = state.assessment.confirming(recipe)
    short_begun = sum(plan.until is not None for plan in begun)
    full_begun = len(begun) - short_begun
    full, short = max(0, seen.full_left - full_begun), max(0, seen.short_left - short_begun)
    if seen.obstacle or full + short > state.budget.trials:  # A budget of few trials is better spent on full runs.
        # Once the result is close, spare workers take all the seeds that it may need.
        wanted = seen.fewest if len(seen.full) < seen.fewest else seen.most
        return [None] * (wanted - len(seen.full) - full_begun)
    return [None] * full + [seen.until] * (short if seen.until else 0)


def confirm(state: State, recipe: Recipe) -> Iterator[Plan]:
    problem, seen = state.problem, state.assessment.confirming(recipe)
    if not problem.can_confirm or seen.result is not Confirmation.OPEN:
        return
    begun = [t.plan for t in state.runs.running if t.plan.recipe == recipe and t.plan.purpose is Purpose.CONFIRM]
    again = [
        replace(plan, why="a confirming run again, on the seed that gave no result")
        for plan in state.runs.unfinished.values()
        if plan.recipe == recipe and plan not in begun
    ]
    again += [
        replace(run.plan, until=None, stop_if_behind=False, why=f"the seed of {run.name} in full, since it trailed")
        for run in seen.doubtful
        if (recipe, run.seed) not in state.runs.unfinished
    ]
    yield from begun + again
    fresh = other_seeds(problem, {trial.plan.seed for trial in state.history})
    # Once a full run has passed, a slow start proves nothing, so no later full run is stopped for one.
    unproven = state.assessment.status(recipe) is not Status.PASSED and not begun
    for place, until in enumerate(_lengths(state, recipe, begun + again)):
        why = f"a {'short ' * bool(until)}confirming run, on {'your own seed' if problem.same_seed else 'a fresh seed'}"
        if not until and seen.obstacle and (seen.full or begun or place):
            why += f": {seen.obstacle}"
        seed, probe = None if problem.same_seed else next(fresh), is_probed(state, recipe, Purpose.CONFIRM)
        may_stop = bool(until) or (unproven and not place)
        yield Plan(recipe, seed, Purpose.CONFIRM, why, until, probe=probe, stop_if_behind=may_stop)
