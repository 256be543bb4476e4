"""Confirmation: full runs of the frozen recipe, on seeds that played no part in choosing it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from autotune.core.recipe import Recipe
from autotune.core.trial import Ending, Plan, Purpose, Trial
from autotune.search.assessment import Status
from autotune.search.noninferiority import Confirmation
from autotune.search.seeds import other_seeds
from autotune.search.state import State


def _uses_up_its_seed(trial: Trial, recipe: Recipe) -> bool:
    """A confirming run that the search itself cancelled leaves its seed fresh for the same recipe."""
    is_ours = trial.plan.recipe == recipe and trial.plan.purpose is Purpose.CONFIRM
    return not (is_ours and trial.outcome and trial.outcome.ending is Ending.CANCELLED and not trial.outcome.fault)


def runs_left(state: State, recipe: Recipe) -> int:
    """The confirming runs that the recipe needs yet, if they all go well."""
    if not state.problem.can_confirm or state.assessment.confirmation(recipe) is not Confirmation.OPEN:
        return 0
    return max(1, state.assessment.seeds_needed(recipe)[0] - len(state.runs.confirming(recipe)))


def confirm(state: State, recipe: Recipe) -> Iterator[Plan]:
    if not (left := runs_left(state, recipe)):
        return
    running = [t.plan for t in state.runs.running if t.plan.recipe == recipe and t.plan.purpose is Purpose.CONFIRM]
    yield from running
    again = [plan for plan in state.runs.unfinished.values() if plan.recipe == recipe and plan not in running]
    yield from (replace(plan, why="a confirming run again, on the seed that gave no result") for plan in again)
    running += again
    fresh = other_seeds(state.problem, {trial.plan.seed for trial in state.history if _uses_up_its_seed(trial, recipe)})
    done = len(state.runs.confirming(recipe))
    fewest, most = state.assessment.seeds_needed(recipe)
    # Once the result is close, spare workers take all the seeds that it may need.
    for place in range(done + len(running) + 1, (done + left if done < fewest else most) + 1):
        why = f"a confirming run, on {'your own seed' if state.problem.same_seed else 'a fresh seed'}"
        if place > state.problem.full_confirming_runs:
            is_close = place > fewest or any(run.failed for run in state.runs.confirming(recipe))
            why += ": the result is close" if is_close else ": its runs are unsteady"
        # Once a full run has passed, a slow start proves nothing, and stopping on one would refute a good recipe.
        unproven = state.assessment.status(recipe) is not Status.PASSED and place == 1
        seed = None if state.problem.same_seed else next(fresh)
        yield Plan(recipe, seed, Purpose.CONFIRM, why, stop_if_behind=unproven)
