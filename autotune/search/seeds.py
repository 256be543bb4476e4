"""Which seed a trial takes. None is the user's own, which the job then sets as it always does."""

from __future__ import annotations

from collections.abc import Container, Iterator
from itertools import count

from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.search.observations import Grade, Observations


def can_change_seed(problem: Problem) -> bool:
    return problem.has_seed_knob and not problem.same_seed


def other_seeds(problem: Problem, used: Container[int | None]) -> Iterator[int]:
    """Never 0, which some trainers refuse and others take for "do not seed"."""
    return (seed for seed in count(problem.seed + 1) if seed != problem.own_seed and seed not in used)


def search_seed(problem: Problem, runs: Observations, recipe: Recipe, *, short: bool) -> int | None:
    """The user's own, on which the fault is known to show, so that runs compare. A repeat takes another.

    A short run takes a seed on which a confirming run broke, if there is one: that fault may be rare.
    """
    if not can_change_seed(problem):
        return None
    broke = (r.seed for r in runs.same_hyperparameters(recipe) if short and r.confirms and r.grade is Grade.BROKE)
    used = {run.seed for run in runs.of(recipe) if not run.plan.from_checkpoint}
    preferred = [seed for seed in (None, *broke) if seed not in used]
    return preferred[-1] if preferred else next(other_seeds(problem, used))
