"""What a stage is given: the status of each recipe, and the recipes that have not failed in order of preference."""

from __future__ import annotations

import math
from enum import Enum, auto
from statistics import fmean

from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.core.trial import History, Purpose
from autotune.search.confirmation import FEWEST_RUNS, LIMIT, Confirmation, ConfirmingRuns, room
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


class State:
    def __init__(self, problem: Problem, history: History) -> None:
        self.problem, self.history, self.start = problem, history, problem.start
        self.space, self.budget = SearchSpace(problem, history), RemainingBudget(problem, history)
        self.runs = Observations(problem, history, self.space)
        self._confirming: dict[Recipe, ConfirmingRuns] = {}
        self._statuses = {recipe: self._status(recipe) for recipe in self.runs.by_recipe}
        good = (recipe for recipe, status in self._statuses.items() if status in (Status.PASSED, Status.SURVIVED))
        usable = [r for r in good if self.space.offers(r) and self.space.allows(r) and not self._is_overtaken(r)]
        least = min(map(self.shortfall, usable), default=0.0)

        def preference(recipe: Recipe) -> tuple[bool, Size, bool]:
            is_unconfirmed = self.confirmation(recipe) is not Confirmation.CONFIRMED
            is_outclassed = self.is_marginal(recipe) and self.shortfall(recipe) > least + _CLEARLY
            return is_unconfirmed and is_outclassed, self.space.size(recipe), is_unconfirmed

        self.candidates = sorted(usable, key=preference)
        # A recipe whose confirmation is still open may have missed in every run so far.
        met = {run.recipe for run in self.runs.all if run.is_full_run and not run.failed}
        self.leader = next((r for r in self.candidates if r in met and self.status(r) is Status.PASSED), None)

    def status(self, recipe: Recipe) -> Status:
        return self._statuses.get(recipe, Status.UNKNOWN)

    def failure(self, recipe: Recipe | None) -> Observation | None:
        """The latest run that shows why the recipe has failed, if it has."""
        runs = self.runs.of(recipe) if recipe is not None and self.status(recipe) is Status.FAILED else []
        return next((run for run in reversed(runs) if run.failed or run.grade is Grade.INVALID), None)

    def is_open(self, recipe: Recipe) -> bool:
        """Whether the recipe has no result yet and may be proposed. A recipe that is running is still open."""
        return self.status(recipe) is Status.UNKNOWN and self.may_run(recipe)

    def may_run(self, recipe: Recipe) -> bool:
        is_barred = self.runs.has(recipe, Grade.INVALID) or recipe in self.runs.cancelled_by_user
        return not (is_barred or self.hides_a_fault(recipe)) and self.space.allows(recipe)

    def hides_a_fault(self, recipe: Recipe) -> bool:
        """Whether the recipe changes a knob that can only mask the probe's fault, and is not seen to cure it."""
        space = self.space
        if not (space.masking and space.masking & recipe.changes_from(self.start).keys()):
            return False
        rest = space.restored(recipe, *space.masking)
        probes = [run.outcome.probe for run in self.runs.of(rest) if run.outcome.probe]
        if probes and not any(probe in space.faults for probe in probes):
            return False
        # The control cures any fault of precision, so if it has failed, something else is wrong too.
        failed = (run.recipe for run in self.runs.same_hyperparameters(self.start) if run.failed)
        return space.has_wrong_kernel or not any(map(space.is_control, (rest, *failed)))

    def confirming(self, recipe: Recipe) -> ConfirmingRuns:
        if recipe not in self._confirming:
            self._confirming[recipe] = ConfirmingRuns(self.problem, self.space, self.runs, recipe)
        return self._confirming[recipe]

    def confirmation(self, recipe: Recipe) -> Confirmation:
        return self.confirming(recipe).result if self.runs.confirming(recipe) else Confirmation.OPEN

    def shortfall(self, recipe: Recipe) -> float:
        """The mean shortfall of the recipe's hyperparameters, at any precision, over the runs that came near."""
        near = (run for run in self.runs.same_hyperparameters(recipe) if run.shortfall < NEAR)
        # Of two runs on one seed, the better shows what the hyperparameters can do.
        by_seed = {run.seed: run.shortfall for run in sorted(near, key=lambda run: -run.shortfall)}
        return fmean(by_seed.values() or [0])

    def is_marginal(self, recipe: Recipe) -> bool:
        """Whether the recipe has a schedule of ours that passes so narrowly that it would be slow to confirm."""
        if self.space.hyperparameters(recipe) == self.start:
            return False
        limit = room(self.problem.reference, self.problem.full_confirming_runs + FEWEST_RUNS)
        # Once confirmation has begun, looking elsewhere costs more.
        has_begun = any(run.confirms for run in self.runs.same_hyperparameters(recipe))
        return self.shortfall(recipe) > (limit + _CLEARLY / 2 if has_begun else min(limit, _ROOM))

    def _status(self, recipe: Recipe) -> Status:
        if self.runs.confirming(recipe) and self.confirming(recipe).full:
            return Status.FAILED if self.confirmation(recipe) is Confirmation.REFUTED else Status.PASSED
        runs = list(filter(self._counts, self.runs.of(recipe)))
        if not runs:
            return Status.UNKNOWN
        # Outcomes are noisy, so a recipe that was run again goes by the majority, and by the last run on a tie.
        votes = [run.is_full_run or run.grade is Grade.SURVIVED for run in runs]
        # A control is run again on a seed that another recipe has failed, so its failure there is the second.
        fails_again = any(r.plan.purpose is Purpose.CONTROL and r.failed and r.shortfall > NEAR for r in runs[1:])
        if fails_again or 2 * sum(votes) + votes[-1] <= len(votes):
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
            return not self.runs.checkpoint_misleads
        return run.plan.purpose is not Purpose.TRIED and run.recipe != self.start

    def _is_overtaken(self, recipe: Recipe) -> bool:
        """Whether the control has failed with these hyperparameters since the recipe last ran to the end."""
        if self.space.is_safest(recipe) and self.status(recipe) is Status.PASSED:
            return False
        last = max((run.number for run in self.runs.of(recipe) if run.is_full_run), default=-math.inf)
        later = (run.recipe for run in self.runs.same_hyperparameters(recipe) if run.number > last and run.failed)
        has_failed = any(self.space.is_control(other) and self.failure(other) for other in later)
        return has_failed and self.confirmation(recipe) is not Confirmation.CONFIRMED
