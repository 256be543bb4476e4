"""The recipes that have not failed, in order of preference."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean

from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.core.trial import Purpose
from autotune.search.assessment import Assessment, Status
from autotune.search.noninferiority import FEWEST_RUNS, Confirmation, has_stalled, room
from autotune.search.observations import NEAR, Observations
from autotune.search.space import SearchSpace, Size

_ROOM = 0.6  # tolerances that new hyperparameters may miss by on their first run
_CLEARLY = 0.3  # tolerances between two sets of hyperparameters


@dataclass(frozen=True)
class Ranking:
    candidates: list[Recipe]  # the smallest first
    leader: Recipe | None  # the first of them that has passed a full run
    shortfall: Callable[[Recipe], float]  # of a recipe's hyperparameters, at any precision
    # Whether we moved the hyperparameters, and not far enough to leave room: they would be slow to confirm, if ever.
    is_marginal: Callable[[Recipe], bool]


def _mean_shortfalls(runs: Observations) -> dict[Recipe, float]:
    """Of each set of hyperparameters, over its full runs that came near."""
    means = {}
    for hyperparameters, related in runs.by_hyperparameters.items():
        # Of two runs on one seed, the better shows what the hyperparameters can do.
        near = sorted((run for run in related if run.shortfall < NEAR), key=lambda run: -run.shortfall)
        if by_seed := {run.seed: run.shortfall for run in near}:
            means[hyperparameters] = fmean(by_seed.values())
    return means


def _stalled(problem: Problem, space: SearchSpace, runs: Observations) -> set[Recipe]:
    """Hyperparameters of ours under which confirmation is going nowhere."""
    most = problem.full_confirming_runs + FEWEST_RUNS
    shortfalls = {recipe: [run.shortfall for run in runs.confirming(recipe)] for recipe in runs.by_recipe}
    stalled = (recipe for recipe in shortfalls if has_stalled(problem.reference, shortfalls[recipe], most))
    return set(map(space.hyperparameters, stalled)) - {space.start}


def _marginal(problem: Problem, space: SearchSpace, runs: Observations, means: Mapping[Recipe, float]) -> set[Recipe]:
    moved = means.keys() - {space.start}
    limit = room(problem.reference, problem.full_confirming_runs + FEWEST_RUNS) if moved else 0.0
    # Once confirmation has begun, looking elsewhere costs more.
    begun = {space.hyperparameters(run.recipe) for run in runs.all if run.confirms}
    return {key for key in moved if means[key] > (limit + _CLEARLY / 2 if key in begun else min(limit, _ROOM))}


def _is_overtaken(space: SearchSpace, runs: Observations, assessment: Assessment, recipe: Recipe) -> bool:
    """Whether the safest precision has failed with these hyperparameters since the recipe last ran to the end."""
    # A spare worker may have begun to shrink the control before that failed.
    is_guess = all(run.plan.purpose is Purpose.SHRINK and not run.is_full_run for run in runs.of(recipe))
    if (space.is_safest(recipe) and not is_guess) or assessment.confirmation(recipe) is Confirmation.CONFIRMED:
        return False
    last = max((run.number for run in runs.of(recipe) if run.is_full_run), default=-math.inf)
    later = (run.recipe for run in runs.same_hyperparameters(recipe) if run.number > last and run.failed)
    return any(space.is_safest(other) and assessment.status(other) is Status.FAILED for other in later)


def rank(problem: Problem, space: SearchSpace, runs: Observations, assessment: Assessment) -> Ranking:
    means, stalled = _mean_shortfalls(runs), _stalled(problem, space, runs)
    marginal = _marginal(problem, space, runs, means) | stalled

    def shortfall(recipe: Recipe) -> float:
        return means.get(space.hyperparameters(recipe), 0.0)

    def is_marginal(recipe: Recipe) -> bool:
        return space.hyperparameters(recipe) in marginal

    good = (r for r in runs.by_recipe if assessment.status(r) in (Status.PASSED, Status.SURVIVED))
    usable = [r for r in good if space.offers(r) and space.allows(r) and not _is_overtaken(space, runs, assessment, r)]
    least, all_are_marginal = min(map(shortfall, usable), default=0.0), all(map(is_marginal, usable))

    def preference(recipe: Recipe) -> tuple[bool, bool, Size, bool]:
        if assessment.confirmation(recipe) is Confirmation.CONFIRMED:
            return False, False, space.size(recipe), False
        is_stalled = space.hyperparameters(recipe) in stalled and (not all_are_marginal or shortfall(recipe) > least)
        is_outclassed = is_marginal(recipe) and shortfall(recipe) > least + _CLEARLY
        return is_stalled, is_outclassed, space.size(recipe), True

    candidates = sorted(usable, key=preference)
    leader = next((recipe for recipe in candidates if assessment.status(recipe) is Status.PASSED), None)
    return Ranking(candidates, leader, shortfall, is_marginal)
