"""More seeds before giving up: one unlucky run rules nothing out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from autotune.core.recipe import Recipe
from autotune.core.trial import Plan, Purpose
from autotune.search.noninferiority import FEWEST_RUNS, not_ruled_out
from autotune.search.observations import NEAR, Grade
from autotune.search.seeds import can_change_seed
from autotune.search.short_runs import trial
from autotune.search.state import State


def _repeat(state: State, recipe: Recipe, why: str) -> Plan:
    return replace(trial(state, recipe, Purpose.REMEDY, why), stop_if_behind=False)


def repeat_closest(state: State, recipe: Recipe) -> Iterator[Plan]:
    """On the same seed, only a run that was cut off or only just missed can end otherwise."""
    runs = state.runs.of(recipe)
    if len(runs) != 1 or not runs[0].failed or runs[0].plan.from_checkpoint or not state.assessment.may_run(recipe):
        return
    if recipe == state.start and runs[0].grade is Grade.BROKE:  # no other seed can clear it of breaking on its own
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
    """Each crash is repeated, and each near miss until it passes, is ruled out or has had all its seeds."""
    yield from (t.plan for t in state.runs.crashed_once.values() if state.assessment.is_open(t.plan.recipe))
    recipes, most = near_misses(state), state.problem.full_confirming_runs + FEWEST_RUNS
    if can_change_seed(state.problem) and all(len(state.runs.of(recipe)) < most for recipe in recipes):
        for recipe in filter(state.assessment.may_run, recipes):
            yield _repeat(state, recipe, "another seed, since it missed by less than seeds may differ")
