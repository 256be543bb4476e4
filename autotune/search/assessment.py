"""What its runs say of one recipe: its status, its confirmation, and whether it may run."""

from __future__ import annotations

import math
from enum import Enum, auto
from statistics import fmean

from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.core.trial import Purpose
from autotune.search.noninferiority import FEWEST_RUNS, LIMIT, Confirmation, decide, is_noisy
from autotune.search.observations import NEAR, Grade, Observation, Observations
from autotune.search.space import SearchSpace


class Status(Enum):
    UNKNOWN = auto()
    FAILED = auto()
    SURVIVED = auto()  # short runs only: enough to choose it, never to pass it
    PASSED = auto()


def _is_outvoted(runs: list[Observation]) -> bool:
    """Outcomes are noisy, so a recipe that was run again goes by the majority, and by the last run on a tie."""
    votes = [run.is_full_run or run.grade is Grade.SURVIVED for run in runs]
    return 2 * sum(votes) + votes[-1] <= len(votes)


def _failed_again_as_control(runs: list[Observation]) -> bool:
    """A control is run again on a seed that another recipe has failed, so its failure there is the second."""
    return any(run.plan.purpose is Purpose.CONTROL and run.failed and run.shortfall > NEAR for run in runs[1:])


class Assessment:
    def __init__(self, problem: Problem, space: SearchSpace, runs: Observations) -> None:
        self._problem, self._space, self._runs = problem, space, runs
        self._statuses = {recipe: self._status(recipe) for recipe in runs.by_recipe}

    def status(self, recipe: Recipe) -> Status:
        return self._statuses.get(recipe, Status.UNKNOWN)

    def failure(self, recipe: Recipe | None) -> Observation | None:
        """The latest run that shows why the recipe has failed, if it has."""
        runs = self._runs.of(recipe) if recipe is not None and self.status(recipe) is Status.FAILED else []
        return next((run for run in reversed(runs) if run.failed or run.grade is Grade.INVALID), None)

    def is_open(self, recipe: Recipe) -> bool:
        """Not yet judged, and fit to be proposed. A recipe that is running is still open."""
        return self.status(recipe) is Status.UNKNOWN and self.may_run(recipe)

    def may_run(self, recipe: Recipe) -> bool:
        refused = any(run.grade is Grade.INVALID for run in self._runs.of(recipe))
        return not refused and recipe not in self._runs.cancelled_by_user and self._space.allows(recipe)

    def confirmation(self, recipe: Recipe) -> Confirmation:
        shortfalls = [run.shortfall for run in self._runs.confirming(recipe)]
        if not shortfalls:
            return Confirmation.OPEN
        result = decide(self._problem.reference, shortfalls, *self.seeds_needed(recipe))
        is_pending = any(plan.recipe == recipe for plan in self._runs.unfinished.values())
        return Confirmation.OPEN if is_pending and result is not Confirmation.REFUTED else result

    def seeds_needed(self, recipe: Recipe) -> tuple[int, int]:
        """The fewest confirming runs, and the most."""
        asked = self._problem.full_confirming_runs
        if asked < FEWEST_RUNS:
            return asked, asked
        # Three seeds pass a recipe that blows up on one in five half of the time, so a warning sign calls for more.
        shortfalls = [run.shortfall for run in self._runs.of(recipe) if math.isfinite(run.shortfall)]
        is_unstable = self._runs.overflows_mostly(recipe) or self._breaks_at_random(recipe)
        is_unstable = is_unstable or is_noisy(self._problem.reference, shortfalls)
        has_missed = any(run.grade is Grade.MISSED for run in self._runs.confirming(recipe))
        return max(asked, FEWEST_RUNS + 2 * is_unstable + has_missed), asked + FEWEST_RUNS

    def _breaks_at_random(self, recipe: Recipe) -> bool:
        """Whether the recipe has broken before, or one that is no less safe has both passed and broken."""
        if any(run.grade is Grade.BROKE for run in self._runs.of(recipe)):
            return True
        related, size = self._runs.same_hyperparameters(recipe), self._space.size
        passed = {run.recipe for run in related if run.grade is Grade.PASSED}
        erratic = {run.recipe for run in related if run.recipe in passed and run.failed and run.shortfall > NEAR}
        return any(size(other).slowdown >= size(recipe).slowdown for other in erratic)

    def _status(self, recipe: Recipe) -> Status:
        if self._runs.confirming(recipe):
            return Status.FAILED if self.confirmation(recipe) is Confirmation.REFUTED else Status.PASSED
        runs = list(filter(self._counts, self._runs.of(recipe)))
        if not runs:
            return Status.UNKNOWN
        if _is_outvoted(runs) or _failed_again_as_control(runs):
            return Status.FAILED
        shortfalls = [run.shortfall for run in runs if run.is_full_run]
        if not shortfalls:
            return Status.SURVIVED
        return Status.FAILED if fmean(shortfalls) > LIMIT else Status.PASSED

    def _counts(self, run: Observation) -> bool:
        """A short run that showed nothing counts only if we chose its length, to outlast a known fault."""
        if run.grade is not Grade.SURVIVED:
            return True
        if run.plan.from_checkpoint:
            return not self._runs.checkpoint_misleads
        return run.plan.purpose is not Purpose.TRIED and run.recipe != self._space.start
