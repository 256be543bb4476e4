"""What a stage is given: the status of each recipe, and the recipes that have not failed in order of preference."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from statistics import fmean

from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.core.trial import History, Purpose
from autotune.search.confirmation import FEWEST_RUNS, LIMIT, Confirmation, ConfirmingRuns, confirming_runs, room
from autotune.search.cost import RemainingBudget
from autotune.search.observations import NEAR, Grade, Observation, Observations
from autotune.search.space import SearchSpace, Size

_ROOM = 0.6  # tolerances that new hyperparameters may miss by on their first run
_CLEARLY = 0.3  # tolerances between two sets of hyperparameters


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
        self._confirming: dict[Recipe, ConfirmingRuns] = {}
        own_schedule = runs.same_hyperparameters(space.start)
        self._control_has_failed = any(run.failed and space.is_control(run.recipe) for run in own_schedule)
        self._statuses = {recipe: self._status(recipe) for recipe in runs.by_recipe}

    def status(self, recipe: Recipe) -> Status:
        return self._statuses.get(recipe, Status.UNKNOWN)

    def failure(self, recipe: Recipe | None) -> Observation | None:
        """The latest run that shows why the recipe has failed, if it has."""
        runs = self._runs.of(recipe) if recipe is not None and self.status(recipe) is Status.FAILED else []
        return next((run for run in reversed(runs) if run.failed or run.grade is Grade.INVALID), None)

    def is_open(self, recipe: Recipe) -> bool:
        """Whether the recipe has no result yet and may be proposed. A recipe that is running is still open."""
        return self.status(recipe) is Status.UNKNOWN and self.may_run(recipe)

    def may_run(self, recipe: Recipe) -> bool:
        refused = any(run.grade is Grade.INVALID for run in self._runs.of(recipe))
        if self._space.hides_the_fault(recipe) and not self._control_has_failed:
            return False
        return not refused and recipe not in self._runs.cancelled_by_user and self._space.allows(recipe)

    def confirming(self, recipe: Recipe) -> ConfirmingRuns:
        if recipe not in self._confirming:
            self._confirming[recipe] = confirming_runs(self._problem, self._space, self._runs, recipe)
        return self._confirming[recipe]

    def confirmation(self, recipe: Recipe) -> Confirmation:
        return self.confirming(recipe).result if self._runs.confirming(recipe) else Confirmation.OPEN

    def _status(self, recipe: Recipe) -> Status:
        if self._runs.confirming(recipe) and self.confirming(recipe).full:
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
        if run.confirms or run.grade is not Grade.SURVIVED:
            return not run.confirms
        if run.plan.from_checkpoint:
            return not self._runs.checkpoint_misleads
        return run.plan.purpose is not Purpose.TRIED and run.recipe != self._space.start


@dataclass(frozen=True)
class Ranking:
    candidates: list[Recipe]  # the smallest first
    leader: Recipe | None  # the first of them that has passed a full run
    shortfall: Callable[[Recipe], float]  # of a recipe's hyperparameters, at any precision
    # A marginal recipe has a schedule of ours that passes so narrowly that it would be slow to confirm.
    is_marginal: Callable[[Recipe], bool]


def _mean_shortfalls(runs: Observations) -> dict[Recipe, float]:
    """The mean shortfall of each set of hyperparameters, over its full runs that came near the reference."""
    means = {}
    for hyperparameters, related in runs.by_hyperparameters.items():
        # Of two runs on one seed, the better shows what the hyperparameters can do.
        near = sorted((run for run in related if run.shortfall < NEAR), key=lambda run: -run.shortfall)
        if by_seed := {run.seed: run.shortfall for run in near}:
            means[hyperparameters] = fmean(by_seed.values())
    return means


def _marginal(problem: Problem, space: SearchSpace, runs: Observations, means: Mapping[Recipe, float]) -> set[Recipe]:
    moved = means.keys() - {space.start}
    limit = room(problem.reference, problem.full_confirming_runs + FEWEST_RUNS) if moved else 0.0
    # Once confirmation has begun, looking elsewhere costs more.
    begun = {space.hyperparameters(run.recipe) for run in runs.all if run.confirms}
    return {key for key in moved if means[key] > (limit + _CLEARLY / 2 if key in begun else min(limit, _ROOM))}


def _is_overtaken(space: SearchSpace, runs: Observations, assessment: Assessment, recipe: Recipe) -> bool:
    """Whether the control has failed with these hyperparameters since the recipe last ran to the end."""
    # A spare worker may have begun to shrink the control before that failed.
    is_guess = all(run.plan.purpose is Purpose.SHRINK and not run.is_full_run for run in runs.of(recipe))
    if (space.is_safest(recipe) and not is_guess) or assessment.confirmation(recipe) is Confirmation.CONFIRMED:
        return False
    last = max((run.number for run in runs.of(recipe) if run.is_full_run), default=-math.inf)
    later = (run.recipe for run in runs.same_hyperparameters(recipe) if run.number > last and run.failed)
    return any(space.is_control(other) and assessment.status(other) is Status.FAILED for other in later)


def rank(problem: Problem, space: SearchSpace, runs: Observations, assessment: Assessment) -> Ranking:
    means = _mean_shortfalls(runs)
    marginal = _marginal(problem, space, runs, means)

    def shortfall(recipe: Recipe) -> float:
        return means.get(space.hyperparameters(recipe), 0.0)

    def is_marginal(recipe: Recipe) -> bool:
        return space.hyperparameters(recipe) in marginal

    good = (r for r in runs.by_recipe if assessment.status(r) in (Status.PASSED, Status.SURVIVED))
    usable = [r for r in good if space.offers(r) and space.allows(r) and not _is_overtaken(space, runs, assessment, r)]
    least = min(map(shortfall, usable), default=0.0)

    def preference(recipe: Recipe) -> tuple[bool, Size, bool]:
        if assessment.confirmation(recipe) is Confirmation.CONFIRMED:
            return False, space.size(recipe), False
        is_outclassed = is_marginal(recipe) and shortfall(recipe) > least + _CLEARLY
        return is_outclassed, space.size(recipe), True

    candidates = sorted(usable, key=preference)
    leader = next((recipe for recipe in candidates if assessment.status(recipe) is Status.PASSED), None)
    return Ranking(candidates, leader, shortfall, is_marginal)


@dataclass(frozen=True)
class State:
    problem: Problem
    history: History
    start: Recipe  # the user's config
    space: SearchSpace
    budget: RemainingBudget
    runs: Observations
    assessment: Assessment
    ranking: Ranking


def state_of(problem: Problem, history: History) -> State:
    space, budget = SearchSpace(problem, history), RemainingBudget(problem, history)
    runs = Observations(problem, history, space)
    assessment = Assessment(problem, space, runs)
    ranking = rank(problem, space, runs, assessment)
    return State(problem, history, problem.start, space, budget, runs, assessment, ranking)
